// data_pipeline.cuh with the store of channel_store.cuh.
#include "implicit_gemm/wgmma_shared/channel_store.cuh"

namespace convprim::wgmma_shared {
namespace {

struct ChannelStore : SixteenBitStore {
  static constexpr bool serves(TileSize /*size*/) { return true; }

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    const Schedule& schedule = parameters.schedule;
    int buffer = 0;
    for_each_tile(schedule, [&](int item, int phase) CONVPRIM_INLINE {
      const Work work = schedule.work(item, phase);
      const Reduction reduction(parameters, work);
      if (!pipeline.owns(reduction.patches, reduction.patches * reduction.steps)) return;
      float d[kBlocks][kPixels / 2];
      store_channels(d, parameters, shared, work, pipeline.group, buffer,
                     [&]() CONVPRIM_INLINE { sum_tile<true>(d, parameters, item, phase, reduction, pipeline); });
    });
    if (threadIdx.x % 128 == 0) wait_for_stores_to_read();  // shared memory must outlive them
  }
};

}  // namespace

void launch_channels_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<ChannelStore>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
