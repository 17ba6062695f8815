// A first layer and the max pooling after it, for 16-bit data with the channels last. The unpooled tensor never leaves
// the registers.
//
// A warpgroup goes down a strip of the image, one row at a time. The four lanes of a quad have the first two columns of
// a pooling window, and keep their maxima over the window's rows. The third column is the next quad's first.
//
//   columns  0 1 2 3 4 5 .. 14 15     the next warp begins at column 14
//   quad     0 0 1 1 2 2 ..  7  7
//   windows  `-0-'   `-2-'
//                `-1-'
#include "implicit_gemm/wgmma_stem/data_block.cuh"

namespace convprim::wgmma_stem {
namespace {

template <class T, int kFilters>
__global__ void __launch_bounds__(kDataGroups* kGroupThreads, 1)
    pooled_kernel(const __grid_constant__ DataArguments arguments) {
  constexpr int kWords = kFilters / 4;  // word 2 j + i has two filters of the thread's column i
  const Geometry& geometry = arguments.geometry;
  const Block<T, kFilters> block(arguments);
  const int quad = int(threadIdx.x % 32 / 4), warp_windows = pooled_columns_of_warp(geometry.shared_columns);
  const int own_window = block.warp % 4 * warp_windows + quad;
  block.for_each_tile([&](const Corner& corner, const uint8_t* patch) {
    auto has_column = [&](int i) {
      return unsigned(corner.left + 2 * own_window + i) < unsigned(geometry.columns.wide);
    };
    const int column = (corner.left - geometry.first_column) / 2 + own_window;
    int row = (corner.top - geometry.first_row) / 2;
    const uint8_t* windows[2] = {patch + 2 * own_window * geometry.column_bytes()};
    windows[1] = windows[0] + geometry.column_bytes();
    uint32_t maxima[kWords];
#pragma unroll
    for (uint32_t& word : maxima) word = kLowestPair<T>;

#pragma unroll 1
    for (int line = 0; line < geometry.tile_rows && row < arguments.pooled_rows; ++line) {
      float sums[1][kFilters / 2];
      const Fragment<T, kFilters> fragment = block.fragment(sums);
      uint32_t words[kWords];
      if (unsigned(corner.top + line) < unsigned(geometry.rows.wide)) {
        block.multiply(sums, windows);
        fragment.visit_terms(arguments.epilogue, [](float& sum, float scale, float bias) { sum = scale * sum + bias; });
        activate_linearly(arguments.epilogue.activation, sums);
#pragma unroll
        for (int i = 0; i < kWords; ++i) words[i] = pack_pair<T>(sums[0][2 * i], sums[0][2 * i + 1]);
      } else {
#pragma unroll
        for (uint32_t& word : words) word = kLowestPair<T>;
      }
#pragma unroll
      for (int i = 0; i < kWords; ++i) maxima[i] = larger_pair<T>(maxima[i], words[i]);
      for (const uint8_t*& window : windows) window += geometry.row_bytes();
      if (line == 0 || line % 2 == geometry.shared_rows) continue;

      T* const to = static_cast<T*>(arguments.wide) + block.own_filter() + corner.image * geometry.wide_image +
                    corner.plane * geometry.depth.wide_stride + row * geometry.rows.wide_stride;
#pragma unroll
      for (int round = 0; round < kFilters / kRoundFilters; ++round) {
        uint32_t octet[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint32_t first = has_column(0) ? maxima[8 * round + 2 * j] : kLowestPair<T>;
          const uint32_t second = has_column(1) ? maxima[8 * round + 2 * j + 1] : kLowestPair<T>;
          const uint32_t third = __shfl_down_sync(~0U, first, 4 * geometry.shared_columns);
          octet[j] = larger_pair<T>(larger_pair<T>(first, second), third);
        }
        if (quad < warp_windows && column < arguments.pooled_columns && round * kRoundFilters < fragment.filters)
          bit_cast<gpu::Pack<T>>(octet).store(to + column * geometry.columns.wide_stride + round * kRoundFilters);
      }
#pragma unroll
      for (int i = 0; i < kWords; ++i) maxima[i] = geometry.shared_rows > 0 ? words[i] : kLowestPair<T>;
      ++row;
    }
  });
}

}  // namespace

void launch_pooled(Context& context, DataType type, const DataArguments& arguments) {
  with_index<kMostPooledFilters / kRoundFilters>(arguments.block_filters / kRoundFilters - 1, [&](auto index) {
    constexpr int kFilters = (index + 1) * kRoundFilters;
    launch(context, type == DataType::kHalf ? pooled_kernel<Half, kFilters> : pooled_kernel<Bfloat16, kFilters>,
           arguments.grid(), arguments);
  });
}

}  // namespace convprim::wgmma_stem
