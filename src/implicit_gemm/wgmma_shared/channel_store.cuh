// The store of a tile into an aligned 16-bit channels-last output, with a light epilogue. A consumer applies that to
// all its sums in their registers, and stores them by TMA where the tile is a box of the output.
#pragma once
#include "implicit_gemm/wgmma_shared/data_pipeline.cuh"

namespace convprim::wgmma_shared {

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

// What the store reads, it starts to load before sum() makes the sums.
template <int kBlocks, int kCount, class Sum>
DEVICE void store_channels(float (&d)[kBlocks][kCount], const DataParameters& parameters, uint8_t* shared,
                           const Work& work, int group, int& buffer, Sum sum, const float* more_scales = nullptr) {
  const auto staging = staging_of<ChannelStaging>(parameters, shared, work, group);
  const RowTerms<kBlocks> terms(staging, more_scales);
  const bool adds = parameters.destination.epilogue.residual != nullptr;
  if (adds || !parameters.stores_by_tma) fill_column_table(column_table(shared, group), parameters, work, group);
  if (adds) ResidualBatches<kBlocks, 2 * kCount>::start(staging);
  sum();
  finish(d, staging, terms);
  uint32_t words[kBlocks][kCount / 2];
  round_sums(words, d, parameters.destination.type);
  parameters.stores_by_tma ? store_by_tma(words, parameters, work.pixel_tile, staging, buffer) : staging.store(words);
}

}  // namespace convprim::wgmma_shared
