// A consumer's half of the store into an aligned 16-bit channels-last output. chunk_mover.cuh has the other half.
//
// One loop over the tile's chunks (chunk.cuh) holds all the arithmetic. It is unrolled only for a scale, a bias and a
// ReLU. With more, even with statistics alone, it would outgrow the instruction cache and be slower.
#pragma once
#include "implicit_gemm/wgmma_shared/chunk_mover.cuh"
#include "implicit_gemm/wgmma_shared/row_sums.cuh"

namespace convprim::wgmma_shared {

// A branch that is taken costs as much as 20 instructions, so each of these has a loop of its own.
enum class Form { kPlain, kForward, kGradient };

// What a kernel takes of a Tail: a residual and an activation that is piecewise linear, all but a gradient, or all.
enum class TailParts { kLight, kForward, kAll };

template <int kPixels, int kBlocks, TailParts kParts>
class ChunkStore {
 public:
  using Sums = float[kBlocks][kPixels / 2];

  DEVICE ChunkStore(const DataParameters& parameters, uint8_t* shared, int group)
      : parameters_(parameters),
        shared_(shared),
        group_(group),
        ring_(chunk_ring(parameters, head_of(shared), group)) {}

  // What the store reads for each channel, it starts to load before sum() makes the sums.
  template <class Sum>
  DEVICE void store_tile(const Sums& d, const Work& work, int phase, Sum sum, const float* more_scales = nullptr) {
    const Schedule& schedule = parameters_.schedule;
    const Tail& tail = parameters_.tail;

    const AnyStaging staging = staging_of(parameters_, shared_, work, group_);
    auto image = [&] { return min(schedule.tiles.pixel(work.pixel_tile, 0).n, parameters_.output.dims[kN] - 1); };
    const int first_bias = kFuses && tail.bias_image_stride != 0 ? image() * tail.bias_image_stride : 0;
    wait_for_previous_kernel();
    Tile tile{
        staging, RowTerms<kBlocks>(staging, more_scales, first_bias), {}, work.pixel_tile * schedule.phases + phase};
    if (reduces() && parameters_.stores_by_tma) {
      tile.may_lack_columns = !parameters_.output.contains(output_pixel(schedule, work, kPixels - 1));
      if (tile.may_lack_columns) fill_column_table(head_of(shared_).columns[group_], parameters_, work, group_);
    }
    if (kDifferentiates && tail.differentiates && reduces()) tile.norm = NormTerms(tail, staging, image());
    sum();
    auto store = [&](auto zero) CONVPRIM_INLINE {
      using T = decltype(zero);
      if constexpr (kDifferentiates) {
        if (tail.differentiates) return store_chunks<T, Form::kGradient>(d, tile);
      }
      if constexpr (kParts == TailParts::kAll) {
        if (tail.operand_count == 0 && !tail.has_rare_parts && !reduces())
          return store_chunks<T, Form::kPlain>(d, tile);
      }
      store_chunks<T, Form::kForward>(d, tile);
    };
    parameters_.destination.type == DataType::kHalf ? store(Half{}) : store(Bfloat16{});
  }

 private:
  static constexpr int kAcross = kPixels / kStoreColumns;
  static constexpr bool kFuses = kParts != TailParts::kLight;
  static constexpr bool kDifferentiates = kParts == TailParts::kAll && can_differentiate(kPixels, kBlocks* kBlock);

  struct Tile {
    const AnyStaging& staging;
    RowTerms<kBlocks> terms;
    NormTerms norm;
    int part;  // of the norm's partial results
    bool may_lack_columns = true;
  };

  DEVICE bool reduces() const { return kFuses && parameters_.partials.pairs != nullptr; }

  template <class T>
  DEVICE void add_residual(Values& values, uint32_t fragment) const {
    const Values residual = Rounded<T>(fragment).widened();
    values.update([&](float value, int i) { return value + parameters_.destination.epilogue.beta * residual.at[i]; });
  }

  template <class T>
  DEVICE void apply_rare_parts(Values& values, uint32_t fragment) const {
    const Tail& tail = parameters_.tail;
    if (kFuses && tail.preactivation != nullptr) Rounded<T>(values).store(fragment + tail.preactivation_at);
    if (!kFuses || !activate_if_common(tail.activation, values.at)) activate_linearly(tail.activation, values.at);
    if (__builtin_expect(kFuses && tail.adds_late, 0)) add_residual<T>(values, fragment);
  }

  template <class T>
  DEVICE void differentiate(Values& values, uint32_t fragment, const NormTerms::Row (&norms)[2]) const {
    const Tail& tail = parameters_.tail;
    Values inputs = Rounded<T>(fragment + tail.saved_at).widened();
    if (!tail.has_saved)
      inputs.update([&](float x, int i) {
        const NormTerms::Row& row = norms[half_of(i)];
        return (x - row.mean) * row.slope + row.bias;
      });
    with_common_mode(tail.activation, [&](const Activation<float>& known) {
      values.update([&](float dy, int i) { return gradient_quickly(known, dy, inputs.at[i]); });
    });
  }

  template <class T, Form kForm>
  DEVICE void store_chunks(const Sums& d, const Tile& tile) {
    const Destination& destination = parameters_.destination;
    const Tail& tail = parameters_.tail;
    const AnyStaging& staging = tile.staging;
    constexpr bool kIsUnrolled = kForm == Form::kPlain;
    const bool sums = !kIsUnrolled && reduces();
    const uint32_t first_fragment = settled(shared_address(staging.memory) + fragment_offset(true, 0));
    int count = kPixels;  // the other columns do not exist, and must be kept out of a norm's sums
    if (sums && tile.may_lack_columns) {
      ring_.wait_full();  // the mover has then filled the table, if that is its job
      count = count_columns(staging.columns, kPixels);
    }
    constexpr int kUnrolledBlocks = kIsUnrolled ? kBlocks : 1, kUnrolledAcross = kIsUnrolled ? kAcross : 1;
#pragma unroll kUnrolledBlocks
    for (int block = 0; block < kBlocks; ++block) {
      if (block > 0 && staging.first_row + block * kBlock >= staging.end_row) break;
      float scales[2], biases[2];
      NormTerms::Row norms[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales[half] = destination.epilogue.alpha * tile.terms.scale(2 * block + half);
        biases[half] = tile.terms.bias(2 * block + half, destination);
        if (kForm == Form::kGradient && sums) norms[half] = tile.norm.template row<T>(tail, 2 * block + half);
      }
      RowStatistics statistics;
      RowSums gradient_sums;
#pragma unroll kUnrolledAcross
      for (int across = 0; across < kAcross; ++across, ring_.next()) {
        const uint32_t fragment = first_fragment + ring_.slot * tail.slot_bytes;
        const int* const columns = staging.columns + across * kStoreColumns;
        Values values;
        scale_chunk(values, d, block * kAcross + across, scales, biases);
        ring_.wait_full();
        if (!kIsUnrolled && tail.adds_early) add_residual<T>(values, fragment);
        if (kForm == Form::kForward && tail.has_rare_parts) apply_rare_parts<T>(values, fragment);
        if constexpr (kForm == Form::kGradient) {
          differentiate<T>(values, fragment, norms);
          if (sums) {
            Values centred = Rounded<T>(fragment + tail.norm_input_at).widened();
            centred.update([&](float x, int i) { return x - norms[half_of(i)].mean; });
            if (__builtin_expect(count < kPixels, 0)) values.mask(columns);
            gradient_sums.add(values, centred);
          }
          if (__builtin_expect(tail.adds_late, 0)) add_residual<T>(values, fragment);
        }
        Rounded<T> result(values);
        if (kForm != Form::kGradient) result.rectify_if(tail.rectifies);
        result.store(fragment);
        if (kForm != Form::kGradient && sums) statistics.add(result.widened(), across == 0, count < kPixels, columns);
        ring_.release(ring_.slot);
      }
      if (!sums) continue;
      if constexpr (kForm == Form::kGradient) {
        gradient_sums.write(staging, block, parameters_.partials, tile.part, [&](float sum, float moment) {
          return float2{sum, moment * tile.norm.inverse_deviation(tail)};
        });
      } else {
        statistics.write(staging, block, parameters_.partials, tile.part, float(count));
      }
    }
  }

  const DataParameters& parameters_;
  uint8_t* shared_;
  int group_;
  Ring ring_;
};

}  // namespace convprim::wgmma_shared
