// The store of data_pipeline.cuh for an aligned channels-last output and a light epilogue. A consumer applies that to
// all its sums in their registers, and stores them by TMA where the tile is a box of the output.
#include "implicit_gemm/wgmma_shared/data_pipeline.cuh"

namespace convprim::wgmma_shared {
namespace {

// Short chunks go through a ring of buffers to TMA.
template <int kBlocks, int kWords>
DEVICE void store_by_tma(const uint32_t (&words)[kBlocks][kWords], const DataParameters& parameters, int pixel_tile,
                         const ChannelStaging& staging, int& buffer) {
  const int ring_bytes = min(parameters.staging_bytes, 4 * kChunkBytes);
  const PixelTiles& tiles = parameters.schedule.tiles;

  const bool leader = threadIdx.x % 128 == 0, strip = tiles.shape == TileShape::kStrip;
  const Pixel origin =
      tiles.shape == TileShape::kRun ? Pixel{0, {0, 0, pixel_tile * tiles.pixels}} : tiles.pixel(pixel_tile, 0);
#pragma unroll
  for (int m = 0; m < kBlocks; ++m)
#pragma unroll
    for (int column = 0; column < 4 * kWords; column += kStoreColumns) {
      if (m > 0 && staging.first_row + m * kBlock >= staging.end_row) return;
      const uint32_t chunk = shared_address(staging.memory) + buffer;
#pragma unroll
      for (int j = 0; j < kStoreColumns / 16; ++j)
        store_fragment(chunk + fragment_offset(true, j), true, &words[m][column / 4 + 4 * j]);
      async_proxy_fence();
      // The wait frees the next buffer, so one barrier to a chunk is enough.
      if (leader && ring_bytes == 2 * kChunkBytes) wait_for_stores_to_read<0>();
      if (leader) wait_for_stores_to_read<2>();
      sync_threads(staging.barrier);
      if (leader) {
        tma_store(chunk, parameters.output_map,
                  {staging.first_row + m * kBlock, origin.at[2] + (strip ? 0 : column),
                   origin.at[1] + (strip ? column / kStripWidth : 0), origin.at[0], origin.n});
        commit_stores();
      }
      buffer = (buffer + kChunkBytes) & (ring_bytes - 1);
    }
}

struct ChannelStore {
  static constexpr bool serves(TileSize /*size*/) { return true; }

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    const Schedule& schedule = parameters.schedule;
    int buffer = 0;
    for_each_tile(schedule, [&](int item, int phase) CONVPRIM_INLINE {
      const Work work = schedule.work(item, phase);
      const Reduction reduction(parameters, work);
      if (!pipeline.owns(reduction.patches, reduction.patches * reduction.steps)) return;
      const auto staging = staging_of<ChannelStaging>(parameters, shared, work, pipeline.group);
      const RowTerms<kBlocks> terms(staging);
      const bool adds = parameters.destination.epilogue.residual != nullptr;
      if (adds || !parameters.stores_by_tma)
        fill_column_table(column_table(shared, pipeline.group), parameters, work, pipeline.group);
      if (adds) ResidualBatches<kBlocks, kPixels>::start(staging);

      float d[kBlocks][kPixels / 2];
      sum_tile<true>(d, parameters, item, phase, reduction, pipeline);
      finish(d, staging, terms);
      uint32_t words[kBlocks][kPixels / 4];
      round_sums(words, d, parameters.destination.type);
      parameters.stores_by_tma ? store_by_tma(words, parameters, work.pixel_tile, staging, buffer)
                               : staging.store(words);
    });
    if (threadIdx.x % 128 == 0) wait_for_stores_to_read();  // shared memory must outlive them
  }
};

}  // namespace

void launch_channels_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<ChannelStore>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
