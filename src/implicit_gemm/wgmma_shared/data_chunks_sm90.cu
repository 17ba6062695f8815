// data_pipeline.cuh with the store of chunk_store.cuh.
#include "implicit_gemm/wgmma_shared/chunk_store.cuh"

namespace convprim::wgmma_shared {
namespace {

struct InChunks : StoreDefaults {
  static constexpr bool kWaitsInStore = true, kMayPad = true;

  template <int kPixels, int kBlocks>
  static DEVICE void help(const DataParameters& parameters, uint8_t* shared, int group) {
    move_chunks<kPixels, kBlocks, true>(parameters, shared, group);
  }

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    ChunkStore<kPixels, kBlocks, TailParts::kAll> store(parameters, shared, pipeline.group);
    for_own_tiles(parameters, pipeline, [&](int item, int phase, const Reduction& reduction) CONVPRIM_INLINE {
      float d[kBlocks][kPixels / 2];
      store.store_tile(d, parameters.schedule.work(item, phase), phase,
                       [&]() CONVPRIM_INLINE { sum_tile<false>(d, parameters, item, phase, reduction, pipeline); });
    });
  }
};

}  // namespace

void launch_chunks_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<InChunks>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
