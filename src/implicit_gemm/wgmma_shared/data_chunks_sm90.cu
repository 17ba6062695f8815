// The store of data_pipeline.cuh for a channels-last output that has more to it than a scale, a bias and a ReLU.
//
// One rolled loop over the tile's chunks (chunk.cuh) holds all the arithmetic. Unrolled, it would outgrow the
// instruction cache, and a warp that runs through code once waits several cycles for each instruction.
//
// A consumer's staging memory is a ring of slots, each with one chunk of every tensor that is read. The first slots
// load during the main loop. The result takes the place of the first operand, and when a thread has stored its pieces
// of that, it loads its pieces of a later chunk there. So one barrier to a chunk is enough.
//
//   a slot:  | operand, then output | up to two more operands | the preactivation |
#include "implicit_gemm/wgmma_shared/data_pipeline.cuh"
#include "implicit_gemm/wgmma_shared/row_sums.cuh"

namespace convprim::wgmma_shared {
namespace {

// One tile's way through the ring.
template <int kAcross>
struct Operands {
  const Tail& tail;
  Places places;
  int end_row, chunks;

  DEVICE Pieces pieces(int chunk) const {
    const int block = int(chunk >= kAcross);
    return {places, end_row, block, chunk - block * kAcross};
  }

  // Makes a group of copies even past the last chunk, so that the count of those in flight stays the same.
  DEVICE void load(int chunk, int slot) const {
    if (chunk < chunks) {
      const Pieces own = pieces(chunk);
#pragma unroll
      for (int i = 0; i < kMostOperands; ++i)
        if (i == 0 || i < tail.operand_count) own.load(places.piece + slot + i * kChunkBytes, tail.operands[i]);
    }
    commit_copies();
  }

  // Fills the ring, and brings the other chunks into L2.
  DEVICE void start() const {
#pragma unroll 1
    for (int chunk = 0; chunk < tail.slots; ++chunk) load(chunk, chunk * tail.slot_bytes);
#pragma unroll 1
    for (int chunk = tail.slots; chunk < chunks; ++chunk) {
      const Pieces own = pieces(chunk);
#pragma unroll
      for (int i = 0; i < kMostOperands; ++i)
        if (i == 0 || i < tail.operand_count) own.prefetch(tail.operands[i]);
    }
  }

  // For the two oldest chunks in the ring.
  DEVICE void wait() const {
    if (tail.slots < kMostTailSlots) wait_for_copies<0>();
    wait_for_copies<kMostTailSlots - 2>();
  }
};

DEVICE void differentiate(Values& values, const Activation<float>& activation, const Values& inputs) {
  with_common_mode(activation, [&](const Activation<float>& known) {
    values.update([&](float dy, int i) { return gradient_quickly(known, dy, inputs.at[i]); });
  });
}

// All that the store of a tile needs beside its sums.
template <int kBlocks, int kAcross>
struct Tile {
  const DataParameters& parameters;
  const ChannelStaging& staging;
  Operands<kAcross> operands;
  RowTerms<kBlocks> terms;
  NormTerms norm;
  int part;    // of the norm's partial results
  bool masks;  // some columns do not exist, and must be kept out of those
};

// A branch that is taken costs as much as 20 instructions, so the tiles with the least time to spare have a loop
// without most of them.
enum class Form { kAlone, kWithTensors, kGradient };

template <class T, Form kForm, int kBlocks, int kCount>
DEVICE void store_tile(const float (&d)[kBlocks][kCount], const Tile<kBlocks, kCount / kChunkValues>& tile) {
  constexpr int kAcross = kCount / kChunkValues;
  const Destination& destination = tile.parameters.destination;
  const Partials& partials = tile.parameters.partials;
  const Tail& tail = tile.parameters.tail;
  const ChannelStaging& staging = tile.staging;
  const Places& places = tile.operands.places;
  constexpr bool kDifferentiates = kForm == Form::kGradient;
  const bool reads = kDifferentiates || (kForm == Form::kWithTensors && tail.operand_count > 0);
  const bool writes = kForm == Form::kWithTensors && tail.preactivation != nullptr, reduces = partials.pairs != nullptr;
  if (reads) {
    tile.operands.wait();
    sync_threads(staging.barrier);
  }
#pragma unroll 1
  for (int block = 0; block * kAcross < tile.operands.chunks; ++block) {
    float scales[2], biases[2];
    NormTerms::Row norms[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = destination.epilogue.alpha * tile.terms.scale(2 * block + half);
      biases[half] = tile.terms.bias(2 * block + half, destination);
      if (kDifferentiates && reduces) norms[half] = tile.norm.template row<T>(tail, 2 * block + half);
    }
    RowStatistics statistics;
    RowSums gradient_sums;
#pragma unroll 1
    for (int across = 0; across < kAcross; ++across) {
      const int chunk = block * kAcross + across;
      const int slot = (chunk & (tail.slots - 1)) * tail.slot_bytes;
      const uint32_t fragment = places.fragment + slot;
      const int* const columns = staging.columns + across * kStoreColumns;
      const Pieces pieces(places, staging.end_row, block, across);
      Values values;
      scale_chunk<0, kBlocks * kAcross>(values, d, chunk, scales, biases);
      auto add_residual = [&] {
        const Values residual = Rounded<T>(fragment).widened();
        values.update([&](float value, int i) { return value + destination.epilogue.beta * residual.at[i]; });
      };

      if (reads && tail.adds_early) add_residual();
      if constexpr (kDifferentiates) {
        Values inputs = Rounded<T>(fragment + tail.saved_at).widened();
        if (!tail.has_saved)
          inputs.update([&](float x, int i) {
            const NormTerms::Row& row = norms[half_of(i)];
            return (x - row.mean) * row.slope + row.bias;
          });
        differentiate(values, tail.activation, inputs);
        if (reduces) {
          Values centred = Rounded<T>(fragment + tail.norm_input_at).widened();
          centred.update([&](float x, int i) { return x - norms[half_of(i)].mean; });
          if (tile.masks) values.mask(columns);
          gradient_sums.add(values, centred);
        }
      } else {
        if (writes) Rounded<T>(values).store(fragment + tail.preactivation_at);
        if (tail.activation.mode != ActivationMode::kIdentity && !activate_if_common(tail.activation, values.at))
          activate_linearly(tail.activation, values.at);
      }
      if (reads && tail.adds_late) add_residual();
      const Rounded<T> result(values);
      result.store(fragment);
      if (!kDifferentiates && reduces) statistics.add(result.widened(), across == 0, tile.masks, columns);

      if (reads) tile.operands.wait();
      sync_threads(staging.barrier);
      pieces.store(places.piece + slot, destination.data);
      if (writes) pieces.store(places.piece + slot + tail.preactivation_at, tail.preactivation);
      if (reads) tile.operands.load(chunk + tail.slots, slot);
    }
    if (!reduces) continue;
    if constexpr (kDifferentiates) {
      gradient_sums.write(staging, block, partials, tile.part, [&](float sum, float moment) {
        return float2{sum, moment * tile.norm.inverse_deviation(tail)};
      });
    } else {
      const int count = tile.masks ? count_columns(staging.columns, 2 * kCount) : 2 * kCount;
      statistics.write(staging, block, partials, tile.part, float(count));
    }
  }
}

struct ChunkStore : SixteenBitStore {
  static constexpr bool serves(TileSize size) { return stores_chunks(size); }

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    constexpr int kAcross = kPixels / kStoreColumns;
    const Schedule& schedule = parameters.schedule;
    const Tail& tail = parameters.tail;
    for_each_tile(schedule, [&](int item, int phase) CONVPRIM_INLINE {
      const Work work = schedule.work(item, phase);
      const Reduction reduction(parameters, work);
      if (!pipeline.owns(reduction.patches, reduction.patches * reduction.steps)) return;
      const auto staging = staging_of<ChannelStaging>(parameters, shared, work, pipeline.group);
      const int chunks = (kBlocks > 1 && staging.end_row - staging.first_row > kBlock ? 2 : 1) * kAcross;
      Tile<kBlocks, kAcross> tile{
          parameters, staging, {tail, Places(staging), staging.end_row, chunks}, RowTerms<kBlocks>(staging)};
      if (parameters.partials.pairs != nullptr) {
        if (tail.differentiates) tile.norm = NormTerms(tail, staging, schedule.tiles.pixel(work.pixel_tile, 0).n);
        tile.part = work.pixel_tile * schedule.phases + phase;
        tile.masks = tail.has_ragged_phases || !parameters.output.contains(output_pixel(schedule, work, kPixels - 1));
      }
      fill_column_table(column_table(shared, pipeline.group), parameters, work, pipeline.group);
      if (tail.operand_count > 0) tile.operands.start();

      float d[kBlocks][kPixels / 2];
      sum_tile<false>(d, parameters, item, phase, reduction, pipeline);
      auto store = [&](auto zero) CONVPRIM_INLINE {
        using T = decltype(zero);
        if (tail.differentiates) return store_tile<T, Form::kGradient>(d, tile);
        if (tail.operand_count > 0 || tail.preactivation != nullptr) return store_tile<T, Form::kWithTensors>(d, tile);
        store_tile<T, Form::kAlone>(d, tile);
      };
      parameters.destination.type == DataType::kHalf ? store(Half{}) : store(Bfloat16{});
    });
  }
};

}  // namespace

void launch_chunks_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<ChunkStore>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
