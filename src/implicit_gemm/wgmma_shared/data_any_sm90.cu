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
DEVICE void consume_pairs(const DataParameters& parameters, int* columns, uint8_t* staging, Pipeline pipeline) {
  const Schedule& schedule = parameters.schedule;
  for_each_tile(schedule, [&](int item, int phase) CONVPRIM_INLINE {
    if (phase % 2 != 0) return;
    const Work work = schedule.work(item, phase);
    const Reduction first = parameters.reduction_of(work),
                    second = parameters.reduction_of(schedule.work(item, phase + 1));
    if (!pipeline.owns(parameters.has_halo ? first.blocks + second.blocks : 0, first.steps() + second.steps())) return;
    fill_column_table(columns, parameters, work, pipeline.group);

    uint32_t even[kBlocks][kPixels / 4], odd[kBlocks][kPixels / 4];
    auto sum = [&](auto& words, const Reduction& reduction, Turn turn) {
      float d[kBlocks][kPixels / 2];
      if (start_sums(d, reduction)) {
        parameters.destination.type == DataType::kHalf
            ? multiply<Half, true>(d, parameters, reduction, pipeline, turn)
            : multiply<Bfloat16, true>(d, parameters, reduction, pipeline, turn);
      }
      round_sums(words, d, parameters.destination.type, parameters.destination.epilogue.alpha);
    };
    sum(even, first, {true, second.blocks == 0});
    sum(odd, second, {first.blocks == 0, true});
    const int group_start = work.group * parameters.group_filters;
    store_pairs(even, odd, parameters.destination, staging, columns, group_start + work.first_filter,
                group_start + parameters.group_filters);
  });
}

struct AnyStore : StoreDefaults {
  static constexpr bool kMayReadPlanes = true, kMayPad = true;

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    const int group = pipeline.group;
    int* const columns = head_of(shared).columns[group];
    if constexpr (can_pair(kPixels, kBlocks * kBlock)) {
      if (parameters.stores_pairs)
        return consume_pairs<kPixels, kBlocks>(parameters, columns, staging_memory(parameters, shared, group),
                                               pipeline);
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
      staging.store(words);
    });
  }
};

}  // namespace

void launch_data_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<AnyStore>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
