// The pass that writes the wide tensor from the narrow one, on wgmma. A warpgroup goes
// along the rows of a tile. data_block.cuh has the rest.
#include "implicit_gemm/wgmma_stem/data_block.cuh"

namespace convprim::wgmma_stem {
namespace {

template <class T, int kFilters>
__global__ void __launch_bounds__(kDataGroups* kGroupThreads, 1)
    data_kernel(const __grid_constant__ DataArguments arguments) {
  const Geometry& geometry = arguments.geometry;
  const Epilogue<float>& epilogue = arguments.epilogue;
  const Block<T, kFilters> block(arguments);
  const Staging<T> staging(arguments, block.staging(), 1 + block.group);
  block.for_each_piece([&](auto& sums, const int(&offsets)[2], const Corner& corner, int first) {
    Fragment<T, kFilters> fragment = block.fragment(sums);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      fragment.offsets[i] =
          offsets[i] >= 0 && fragment.filters > 0 ? offsets[i] + block.own_filter() * geometry.wide_channel : -1;
    if (!epilogue.only_scales() || epilogue.alpha != 1) apply_epilogue(epilogue, fragment);
    arguments.store_bytes == 0 ? fragment.store_filters() : staging.store(sums[0], corner, first, block.first_filter);
  });
}

}  // namespace

void pack_filter(Context& context, DataType type, const DataArguments& arguments, const void* w, void* to) {
  with_operand(type,
               [&](auto zero) { pack_as<decltype(zero)>(context, arguments, w, to, AsTheyAre<decltype(zero)>{}); });
}

void launch_data(Context& context, DataType type, const DataArguments& arguments) {
  with_operand(type, [&](auto zero) {
    with_index<kMostDataFilters / kRoundFilters>(arguments.block_filters / kRoundFilters - 1, [&](auto index) {
      launch(context, data_kernel<decltype(zero), (index + 1) * kRoundFilters>, arguments.grid(), arguments);
    });
  });
}

}  // namespace convprim::wgmma_stem
