// out = alpha * f(a, b) + beta * out. A thread owns a run of elements that are neighbours in the output's order, and
// moves it with one instruction in each tensor where it is contiguous and aligned.
#pragma once
#include <algorithm>

#include "gpu/overlap.cuh"
#include "transform/operands.h"
#include "transform/pack.cuh"
#include "transform/walk.h"

namespace convprim::gpu {

constexpr int kElementwiseThreads = 256;

// How a thread reaches its run in one tensor.
enum class Access { kAbsent, kFlat, kContiguous, kScattered };

struct Elementwise {
  Walk walk;  // of out, a and b
  Access access[Walk::kOperands];
  int run;  // never longer than the innermost axis, so a run lies in two rows at most
  bool all_flat;
};

// One thread's elements.
template <int kLanes>
class Run {
 public:
  DEVICE Run(const Elementwise& arguments, int64_t index) : arguments_(arguments), index_(index) {
    count_ = int(min(int64_t(arguments.run), arguments.walk.elements - index));
    if (arguments.all_flat && count_ == kLanes) return;
    place_ = arguments.walk.locate(index);
    in_row_ = int(min(int64_t(count_), arguments.walk.size(0) - place_.inner[0]));
    if (in_row_ < count_) next_ = arguments.walk.locate(index + in_row_);
  }

  template <int kOperand, class T>
  DEVICE Pack<T, kLanes> load(const T* data) const {
    if (is_whole<kOperand>()) return Pack<T, kLanes>::load(data + start<kOperand>());
    Pack<T, kLanes> pack{};
    if (arguments_.access[kOperand] == Access::kAbsent) return pack;
    if (arguments_.walk.axes[0].strides[kOperand] == 0) {
      const T first = data[place_.offsets[kOperand]], second = data[next_.offsets[kOperand]];
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) pack.lanes[lane] = lane < in_row_ ? first : second;
      return pack;
    }
    for_each_lane<kOperand>(data, [&](int lane, const T* element) { pack.lanes[lane] = *element; });
    return pack;
  }

  template <class T>
  DEVICE void store(T* data, const Pack<T, kLanes>& pack) const {
    if (is_whole<0>()) return pack.store(data + start<0>());
    for_each_lane<0>(data, [&](int lane, T* element) { *element = pack.lanes[lane]; });
  }

 private:
  template <int kOperand>
  DEVICE bool is_whole() const {
    const Access access = arguments_.access[kOperand];
    return count_ == kLanes && (access == Access::kFlat || access == Access::kContiguous);
  }
  template <int kOperand>
  DEVICE int64_t start() const {
    return arguments_.access[kOperand] == Access::kFlat ? index_ : place_.offsets[kOperand];
  }
  template <int kOperand, class T, class Visit>
  DEVICE void for_each_lane(T* data, const Visit& visit) const {
    T* element = data + place_.offsets[kOperand];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane, element += arguments_.walk.axes[0].strides[kOperand]) {
      if (lane == in_row_) element = data + next_.offsets[kOperand];
      if (lane < count_) visit(lane, element);
    }
  }

  const Elementwise& arguments_;
  int64_t index_;
  int count_, in_row_ = kLanes;
  Walk::Place place_, next_;
};

// operation(a, b) takes arrays of Real and leaves f in `a`. Operation::kInputs says whether there is a `b`.
template <class From, class To, class Real, int kLanes, class Operation>
__global__ void __launch_bounds__(kElementwiseThreads)
    elementwise_kernel(const __grid_constant__ Elementwise arguments, To* out, const From* a, const From* b, Real alpha,
                       Real beta, const Operation operation) {
  follow_previous_kernel();
  const int64_t index = (int64_t(blockIdx.x) * kElementwiseThreads + threadIdx.x) * arguments.run;
  if (index >= arguments.walk.elements) return;
  const Run<kLanes> run(arguments, index);
  Pack<From, kLanes> second{};
  Pack<To, kLanes> prior{};
  if (beta != 0) prior = run.template load<0>(out);
  const Pack<From, kLanes> first = run.template load<1>(a);
  if constexpr (Operation::kInputs == 2) second = run.template load<2>(b);

  Real values[kLanes], others[kLanes];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    values[i] = first[i];
    others[i] = second[i];
  }
  operation(values, others);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) values[i] *= alpha;
  if (beta != 0) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] += beta * prior[i];
  }
  run.store(out, Pack<To, kLanes>::rounded(values));
}

// Null data reads as zeros.
template <class From, class To, class Operation>
void elementwise(Context& context, const Output& out, const Input& a, const Input& b, const Operation& operation) {
  using Real = decltype(Accumulator<From>() + Accumulator<To>());
  constexpr int kLanes = std::min(kPackLanes<From>, kPackLanes<To>);
  Elementwise arguments{{out.tensor, a.tensor, b.tensor}};
  const Walk& walk = arguments.walk;
  arguments.run = int(std::min<int64_t>(kLanes, walk.size(0)));
  arguments.all_flat = true;
  const void* pointers[] = {out.data, a.data, b.data};
  for (int i = 0; i < Walk::kOperands; ++i) {
    const bool aligned = is_aligned(pointers[i], kLanes * (i == 0 ? sizeof(To) : sizeof(From)));
    arguments.access[i] = pointers[i] == nullptr                ? Access::kAbsent
                          : aligned && walk.is_flat(i)          ? Access::kFlat
                          : aligned && walk.has_runs(i, kLanes) ? Access::kContiguous
                                                                : Access::kScattered;
    arguments.all_flat = arguments.all_flat && arguments.access[i] <= Access::kFlat;
  }
  const auto blocks = unsigned(ceil_div(walk.elements, int64_t(arguments.run) * kElementwiseThreads));
  launch(context, elementwise_kernel<From, To, Real, kLanes, Operation>, overlapping(blocks, kElementwiseThreads),
         arguments, static_cast<To*>(out.data), static_cast<const From*>(a.data), static_cast<const From*>(b.data),
         Real(out.alpha), Real(out.beta), operation);
}

}  // namespace convprim::gpu
