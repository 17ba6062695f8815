#include "quantized/quantized.h"

#include <mutex>

#include "cpu/parallel.h"
#include "quantized/passes.h"

namespace convprim::quantized {
namespace {

template <class Pass>
void run(Context& context, int64_t count, const Pass& pass, float* largest = nullptr) {
  if (count == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::run(context, count, pass, largest);
#endif
  std::mutex mutex;
  cpu::parallel_runs(context, count, 0, [&](int64_t begin, int64_t end, char* /*scratch*/) {
    float own = 0;
    for (int64_t index = begin; index < end; ++index) own = greater(own, pass(index));
    const std::lock_guard lock(mutex);
    if (largest != nullptr) *largest = greater(*largest, own);
  });
}

bool has_lanes(const Operand& operand, int lane_dim) {
  const Tensor& tensor = operand.tensor;
  int64_t bits = tensor.dims[lane_dim];
  for (int dim = 0; dim < kRank; ++dim) bits |= dim == lane_dim ? 0 : tensor.strides[dim];
  return tensor.strides[lane_dim] == 1 && bits % kWideLanes == 0 && uintptr_t(operand.data) % kVectorBytes == 0;
}

// Calls function(lanes, the pass's common part, its count).
template <class Function>
void with_lanes(const Operand& from, const Operand& to, double alpha, double beta, int lane_dim, bool may_be_wide,
                const Function& function) {
  if (to.tensor.elements() == 0) return;
  auto call = [&](auto lanes) {
    Tensor places = to.tensor;
    places.dims[lane_dim] /= lanes;
    function(lanes, Rescale{from, to, alpha, beta, Coordinates(places), lane_dim}, places.elements());
  };
  if (may_be_wide && has_lanes(from, lane_dim) && has_lanes(to, lane_dim))
    return call(std::integral_constant<int, kWideLanes>());
  call(std::integral_constant<int, 1>());
}

int spread(DataType type, int zero_point) {
  return std::max(zero_point - lowest(type), lowest(type) + 255 - zero_point);
}

}  // namespace

void convert(Context& context, const Operand& from, const Operand& to, double alpha, double beta) {
  auto outgrows_float = [](const Operand& operand) {
    return operand.tensor.type == DataType::kDouble || operand.tensor.type == DataType::kInt32;
  };
  const bool in_double = outgrows_float(from) || outgrows_float(to);
  const int lane_dim = to.tensor.nearest_layout() == Layout::kChannelsLast ? kC : kW;
  with_lanes(from, to, alpha, beta, lane_dim, !in_double, [&](auto lanes, const Rescale& pass, int64_t count) {
    if (in_double) return run(context, count, Convert<double, 1>{pass});
    run(context, count, Convert<float, lanes>{pass});
  });
}

void pool(Context& context, const Pooling& pooling, const Operand& x, const Operand& y, double alpha, double beta) {
  with_lanes(x, y, alpha, beta, kC, true, [&](auto lanes, const Rescale& pass, int64_t count) {
    run(context, count, Pool<lanes>{pass, pooling});
  });
}

void finish(Context& context, const Operand& sums, const Tensor& output, const Target& target) {
  run(context, output.elements(), Finish{sums, output, target, Coordinates(output)}, target.largest);
}

void clear_largest([[maybe_unused]] Context& context, float* largest) {
  if (largest == nullptr) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::clear(context, largest);
#endif
  *largest = 0;
}

double largest_sum(const Problem& problem) {
  if (problem.w.type == DataType::kFloat8) return 0;
  const int64_t channels = problem.pass == Pass::kForward ? problem.group_channels() : problem.group_filters();
  return double(channels) * double(problem.taps()) * spread(problem.input().type, problem.input_zero) *
         spread(problem.w.type, problem.filter_zero);
}

Refusal refuse_operands(const Problem& problem) {
  if (problem.w.type == DataType::kUint8 || problem.filter_zero != 0)
    return "needs a filter of int8 or fp8, with no zero point";
  return largest_sum(problem) > INT32_MAX ? "needs sums that fit 32 bits" : nullptr;
}

}  // namespace convprim::quantized
