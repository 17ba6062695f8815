// Pooling on the host, and the choice of device. A task owns a few channels of one image. It gathers them into a buffer
// with a vector for each pixel, whatever the layout, so that a window is pooled for all of them at once.
#include <limits>

#include "relu_pool/gpu.h"
#include "relu_pool/window.h"
#include "transform/host_blocks.h"

namespace convprim {
namespace {

struct Task {
  int64_t image, channel, channels, lanes;

  int64_t origin(const Tensor& tensor) const { return tensor.offset(image, channel, 0, 0, 0); }

  // Calls move(block, offset in the buffer) until the task's part of the tensor is covered.
  template <class Move>
  void for_each_block(const Tensor& tensor, const Move& move) const {
    const bool flat = tensor.is_flat_from(kD);
    const int64_t length = flat ? tensor.pixels() : tensor.dims[kW];
    const int64_t stride = flat ? tensor.pixel_stride() : tensor.strides[kW];
    for (int64_t row = 0; row * length < tensor.pixels(); ++row) {
      const int64_t offset = origin(tensor) + tensor.offset(0, 0, row / tensor.dims[kH], row % tensor.dims[kH], 0);
      move(lanes == 1 ? Block{offset, 1, 0, length, stride, 1}
                      : Block{offset, length, stride, channels, tensor.strides[kC], lanes},
           row * length * lanes);
    }
  }
  template <class Real>
  void read(const Input& input, Real* buffer) const {
    for_each_block(input.tensor, [&](const Block& block, int64_t at) { read_block(input, block, buffer + at); });
  }
  template <class Real>
  void write(const Output& output, const Real* buffer) const {
    for_each_block(output.tensor, [&](const Block& block, int64_t at) { write_block(output, block, buffer + at); });
  }
};

// The buffers of a task, and the arithmetic on them.
template <class Real, int kLanes>
class Planes {
 public:
  using V = typename cpu::VectorOf<Real, kLanes>::Type;

  Planes(const Pooling& pooling, Real* x) : pooling_(pooling), x_(x) {}

  // Calls visit(window, pixel, d, h, w) for each output.
  template <class Visit>
  void for_each_window(const Visit& visit) const {
    int64_t pixel = 0;
    for (int64_t d = 0; d < pooling_.axes[0].output; ++d)
      for (int64_t h = 0; h < pooling_.axes[1].output; ++h)
        for (int64_t w = 0; w < pooling_.axes[2].output; ++w) visit(Window(pooling_, d, h, w), pixel++, d, h, w);
  }

  int64_t at(int64_t d, int64_t h, int64_t w) const {
    return ((d * pooling_.axes[1].input + h) * pooling_.axes[2].input + w) * kLanes;
  }

  // Plain loops, because a choice between vectors would be taken apart before the instruction set is known.
  template <bool kFindsWinners>
  void maximum(const Window& window, Real* __restrict best, int32_t* __restrict winners) const {
    std::fill_n(best, kLanes, -std::numeric_limits<Real>::infinity());
    std::fill_n(winners, kLanes, window.first_tap());
    window.for_each_tap([&](int32_t tap, int64_t d, int64_t h, int64_t w) {
      const Real* values = x_ + at(d, h, w);
#pragma omp simd simdlen(kLanes)
      for (int lane = 0; lane < kLanes; ++lane) {
        const Real value = values[lane], old = best[lane];
        const int32_t winner = winners[lane];
        if (kFindsWinners) winners[lane] = beats(value, old) ? tap : winner;
        best[lane] = beats(value, old) ? value : old;
      }
    });
  }

  // Adds each lane's gradient to its winner, or to every tap if there are no winners.
  void spread(const Window& window, const Real* gradients, const int32_t* winners, Real* sums) const {
    const V share = cpu::load<V>(gradients) / Real(winners == nullptr ? window.divisor() : 1);
    window.for_each_tap([&](int32_t tap, int64_t d, int64_t h, int64_t w) {
      Real* sum = sums + at(d, h, w);
      if (winners == nullptr) return cpu::store(sum, cpu::load<V>(sum) + share);
#pragma omp simd simdlen(kLanes)
      for (int lane = 0; lane < kLanes; ++lane) {
        const Real gradient = gradients[lane];
        sum[lane] += winners[lane] == tap ? gradient : 0;
      }
    });
  }

  // In two levels, because a window may be a whole image.
  void average(const Window& window, Real* mean) const {
    constexpr int kShortSum = 64;
    V sum{}, part{};
    int terms = 0;
    window.for_each_tap([&](int32_t /*tap*/, int64_t d, int64_t h, int64_t w) {
      part += cpu::load<V>(x_ + at(d, h, w));
      if (++terms % kShortSum == 0) sum += part, part = V{};
    });
    cpu::store(mean, (sum + part) / Real(window.divisor()));
  }

 private:
  const Pooling& pooling_;
  Real* x_;
};

// Calls body(task, planes, scratch) for each task, where `planes` reads x from the start of the scratch, which has room
// for `pixels` vectors.
template <class Body>
void for_each_task(Context& context, const Pooling& pooling, const Tensor& x, int64_t pixels, const Body& body) {
  constexpr int64_t kMostVectorPixels = 1 << 20;  // keeps a thread's buffers within 128 MB, or two channels
  auto run = [&](auto real, auto lanes) {
    using Real = decltype(real);
    const int64_t groups = ceil_div(x.dims[kC], lanes()), elements = pixels * lanes;
    run_tasks(context, x.dims[kN] * groups, x.elements(), elements * sizeof(Real),
              [&](int64_t begin, int64_t end, char* memory) {
                auto* scratch = reinterpret_cast<Real*>(memory);
                // Lanes past the last channel are computed too, and stray subnormals there would be slow.
                if (x.dims[kC] % lanes != 0) std::fill_n(scratch, elements, Real(0));
                for (int64_t index = begin; index < end; ++index) {
                  const int64_t channel = index % groups * lanes;
                  body(Task{index / groups, channel, std::min<int64_t>(lanes, x.dims[kC] - channel), lanes},
                       Planes<Real, lanes>(pooling, scratch), scratch);
                }
              });
  };
  if (x.type == DataType::kDouble) return run(double{}, std::integral_constant<int, 1>{});
  if (x.dims[kC] == 1 || pixels > kMostVectorPixels) return run(float{}, std::integral_constant<int, 1>{});
  run(float{}, std::integral_constant<int, kBlockLanes>{});
}

}  // namespace

void pooling_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y, int32_t* indices) {
  if (y.tensor.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::pooling_forward(context, pooling, x, y, indices);
#endif
  const int64_t pixels = x.tensor.pixels() + y.tensor.pixels();
  for_each_task(context, pooling, x.tensor, pixels, [&](const Task& task, auto planes, auto* scratch) {
    auto* results = scratch + x.tensor.pixels() * task.lanes;
    task.read(x, scratch);
    cpu::with_vectors(cpu::best_instruction_set(), [&](auto /*set*/) {
      planes.for_each_window([&](const Window& window, int64_t pixel, int64_t d, int64_t h, int64_t w) {
        auto* result = results + pixel * task.lanes;
        int32_t winners[kBlockLanes] = {};
        if (pooling.mode != PoolingMode::kMax) return planes.average(window, result);
        if (indices == nullptr) return planes.template maximum<false>(window, result, winners);
        planes.template maximum<true>(window, result, winners);
        for (int64_t lane = 0; lane < task.channels; ++lane)
          indices[y.tensor.offset(task.image, task.channel + lane, d, h, w)] = winners[lane];
      });
    });
    task.write(y, results);
  });
}

void pooling_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x, const int32_t* indices,
                      const Output& dx) {
  if (dx.tensor.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::pooling_backward(context, pooling, dy, x, indices, dx);
#endif
  const bool is_max = pooling.mode == PoolingMode::kMax, reads_x = is_max && indices == nullptr;
  const int64_t inputs = dx.tensor.pixels(), pixels = (reads_x ? 2 : 1) * inputs + dy.tensor.pixels();
  for_each_task(context, pooling, dx.tensor, pixels, [&](const Task& task, auto planes, auto* scratch) {
    auto* sums = scratch + (reads_x ? inputs * task.lanes : 0);
    auto* gradients = sums + inputs * task.lanes;
    if (reads_x) task.read(x, scratch);
    task.read(dy, gradients);
    std::fill(sums, gradients, 0);
    cpu::with_vectors(cpu::best_instruction_set(), [&](auto /*set*/) {
      planes.for_each_window([&](const Window& window, int64_t pixel, int64_t d, int64_t h, int64_t w) {
        std::decay_t<decltype(*scratch)> best[kBlockLanes];
        int32_t winners[kBlockLanes] = {};
        if (reads_x) planes.template maximum<true>(window, best, winners);
        for (int64_t lane = 0; indices != nullptr && lane < task.channels; ++lane)
          winners[lane] = indices[dy.tensor.offset(task.image, task.channel + lane, d, h, w)];
        planes.spread(window, gradients + pixel * task.lanes, is_max ? winners : nullptr, sums);
      });
    });
    task.write(dx, sums);
  });
}

}  // namespace convprim
