#include "transform/transform.h"

#include <vector>

#include "transform/gpu.h"
#include "transform/host_blocks.h"

namespace convprim {
namespace {

// The bias gradient's blocks fit the first cache, and its tasks are enough for a large host.
constexpr int64_t kRows = 32, kMostColumns = 128, kWantedTasks = 64;

// Adds a block's rows, in Real for so few terms, to sums in double.
template <class Real>
void add_rows(const Real* buffer, const Block& block, double* sums) {
  cpu::with_vectors(cpu::best_instruction_set(), [&](auto /*set*/) {
    for (int64_t first = 0; first < block.columns; first += kBlockLanes) {
      Real partial[kBlockLanes] = {};
      for (int64_t row = 0; row < block.rows; ++row)
        for (int lane = 0; lane < kBlockLanes; ++lane) partial[lane] += buffer[row * block.pitch + first + lane];
      for (int lane = 0; lane < kBlockLanes; ++lane) sums[first + lane] += partial[lane];
    }
  });
}

// A task sums some channels over one split of the pixels. The splits do not depend on the number of threads.
template <class Real>
void host_bias_backward(Context& context, const Input& dy, const Output& dbias) {
  Tensor one_channel = dy.tensor;
  one_channel.dims[kC] = 1;
  const Walk pixels{one_channel}, tiles = pixels.in_tiles(kRows, 1, 1);
  const int64_t channels = dy.tensor.dims[kC], padded = round_up(channels, kBlockLanes);
  const int64_t pitch = dy.tensor.strides[kC] == 1 ? std::min(padded, kMostColumns) : kBlockLanes;
  const int64_t groups = ceil_div(channels, pitch), share = ceil_div(tiles.elements, ceil_div(kWantedTasks, groups));
  const int64_t splits = ceil_div(tiles.elements, share);
  std::vector<double> sums(splits * padded);
  run_tasks(context, groups * splits, dy.tensor.elements(), 0, [&](int64_t begin, int64_t end, char* /*scratch*/) {
    alignas(cpu::kCacheLineBytes) Real buffer[kRows * kMostColumns] = {};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t split = task / groups, channel = task % groups * pitch;
      for (int64_t tile = split * share; tile < std::min((split + 1) * share, tiles.elements); ++tile) {
        const Walk::Place place = tiles.locate(tile);
        const Block block{place.offsets[0] + channel * dy.tensor.strides[kC],
                          std::min(kRows, pixels.size(0) - place.inner[0] * kRows),
                          pixels.axes[0].strides[0],
                          std::min(pitch, channels - channel),
                          dy.tensor.strides[kC],
                          pitch};
        read_block(dy, block, buffer);
        add_rows(buffer, block, &sums[split * padded + channel]);
      }
    }
  });
  for (int64_t i = padded; i < splits * padded; ++i) sums[i % padded] += sums[i];
  write_block(dbias, {0, 1, 0, channels, dbias.tensor.strides[kC], channels}, sums.data());
}

}  // namespace

void convert(Context& context, const Tensor& from_tensor, const void* from, const Tensor& to_tensor, void* to,
             double alpha, double beta) {
  if (to_tensor.elements() == 0) return;
  const Input input{from_tensor, from};
  const Output output{to_tensor, to, alpha, beta};
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::convert(context, input, output);
#endif
  with_real(from_tensor.type, to_tensor.type, [&](auto real) {
    host_elementwise<decltype(real)>(context, output, input, nullptr, [](auto... /*values stay*/) {});
  });
}

void scale(Context& context, const Tensor& tensor, void* data, double beta) {
  if (beta != 1) convert(context, tensor, beta == 0 ? nullptr : data, tensor, data, beta, 0);
}

void bias_backward(Context& context, const Tensor& dy_tensor, const void* dy, const Tensor& dbias_tensor, void* dbias,
                   double alpha, double beta) {
  if (dy_tensor.elements() == 0) return scale(context, dbias_tensor, dbias, beta);
  const Input input{dy_tensor, dy};
  const Output output{dbias_tensor, dbias, alpha, beta};
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::sum(context, input, output);
#endif
  with_real(dy_tensor.type, dy_tensor.type,
            [&](auto real) { host_bias_backward<decltype(real)>(context, input, output); });
}

}  // namespace convprim
