// The store of data_pipeline.cuh for any output and any epilogue. A consumer applies the epilogue to its sums in their
// registers, and stores them through a staging buffer: as they are, as pairs of phases, or as maxima.
#include "implicit_gemm/wgmma_shared/data_pipeline.cuh"
#include "implicit_gemm/wgmma_shared/maxima.cuh"
#include "implicit_gemm/wgmma_shared/pair_store.cuh"

namespace convprim::wgmma_shared {
namespace {

template <int kBlocks, int kCount>
DEVICE void store_maxima(const float (&d)[kBlocks][kCount], const DataParameters& parameters, int pixel_tile,
                         const AnyStaging& staging, int* columns, int group) {
  constexpr int kRoom = round_up(kCount / 4, 8);  // whole fragments of 16 columns
  const PixelTiles& tiles = parameters.schedule.tiles;
  float maxima[kBlocks][kRoom] = {};
  uint32_t words[kBlocks][kRoom / 2];
  take_maxima(maxima, d, tiles.width);
  round_sums(words, maxima, parameters.maxima.type);
  fill_column_table(columns, kCount / 2, parameters.pooled, group,
                    [&](int column) { return window_of(tiles, pixel_tile, column); });
  AnyStaging{parameters.maxima, staging.memory,  staging.bytes,  columns,
             staging.first_row, staging.end_row, staging.barrier}
      .store(words);
}

template <int kPixels, int kBlocks>
DEVICE void consume_pairs(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
  const int count = parameters.joint_phases;
  for_each_tile(parameters.schedule, [&](int item, int first) CONVPRIM_INLINE {
    if ((first & (count - 1)) != 0) return;
    int blocks = 0, steps = 0;
#pragma unroll 1
    for (int phase = first; phase < first + count; ++phase) {
      const Reduction reduction = reduction_of(parameters, item, phase);
      blocks += reduction.blocks;
      steps += reduction.steps();
    }
    if (!pipeline.owns(parameters.has_halo ? blocks : 0, steps)) return;
    const Work work = parameters.schedule.work(item, first + count - 2);
    fill_column_table(head_of(shared).columns[pipeline.group], parameters, work, pipeline.group);

    uint32_t phases[4][kBlocks][kPixels / 4] = {};
    int done = 0;
#pragma unroll 1
    for (int phase = first; phase < first + count; ++phase) {
      const Reduction reduction = reduction_of(parameters, item, phase);
      const Turn turn{done == 0, done + reduction.blocks == blocks};
      done += reduction.blocks;
#pragma unroll
      for (int i = 0; i < 3; ++i)
#pragma unroll
        for (int j = 0; j < kBlocks * kPixels / 4; ++j)
          phases[i][j % kBlocks][j / kBlocks] = phases[i + 1][j % kBlocks][j / kBlocks];
      float d[kBlocks][kPixels / 2];
      if (start_sums(d, reduction)) {
        parameters.destination.type == DataType::kHalf
            ? multiply<Half, true>(d, parameters, reduction, pipeline, turn)
            : multiply<Bfloat16, true>(d, parameters, reduction, pipeline, turn);
      }
      round_sums(phases[3], d, parameters.destination.type, parameters.destination.epilogue.alpha);
    }
    store_pairs(phases, staging_of(parameters, shared, work, pipeline.group),
                count > 2 ? parameters.output.strides[kH] : 0);
  });
}

struct AnyStore : StoreDefaults {
  static constexpr bool kMayReadPlanes = true, kMayPad = true;

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    const int group = pipeline.group;
    int* const columns = head_of(shared).columns[group];
    if constexpr (can_pair(kPixels, kBlocks * kBlock)) {
      if (parameters.joint_phases > 0) return consume_pairs<kPixels, kBlocks>(parameters, shared, pipeline);
    }
    for_own_tiles(parameters, pipeline, [&](int item, int phase, const Reduction& reduction) CONVPRIM_INLINE {
      const Work work = parameters.schedule.work(item, phase);
      const AnyStaging staging = staging_of(parameters, shared, work, group);
      const RowTerms<kBlocks> terms(staging);
      const bool adds = parameters.destination.epilogue.residual != nullptr;
      if (adds || !parameters.pools) fill_column_table(columns, parameters, work, group);
      if (adds) ResidualBatches<kBlocks, kPixels>::start(staging);

      float d[kBlocks][kPixels / 2];
      // Beside the loop for pairs, sums that start undefined would make the assembler run the products one by one.
      if constexpr (can_pair(kPixels, kBlocks * kBlock)) start_sums(d, reduction);
      sum_tile<true>(d, parameters, item, phase, reduction, pipeline);
      finish(d, staging, terms);
      if (parameters.pools) return store_maxima(d, parameters, work.pixel_tile, staging, columns, group);
      uint32_t words[kBlocks][kPixels / 4];
      round_sums(words, d, parameters.destination.type);
      staging.store(words, parameters.gaps);
    });
  }
};

}  // namespace

void launch_data_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<AnyStore>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
