// Depthwise forward and backward-data.
//
// Shared memory holds a block's weights in the form that its core multiplies by, a ring of input tiles, and one output
// tile, which starts as the residual and leaves in whole chunks, or as the maxima of its squares. A warp takes a group
// of strips at a time, through every segment.
#include "direct/depthwise/kernels.h"
#include "direct/depthwise/strips.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"
#include "transform/pack.cuh"

namespace convprim::depthwise {
namespace {

// The filter of one of a block's channels, or zeros past the last.
template <class T>
struct Filter {
  const T* w;
  bool exists;

  DEVICE Filter(const Arguments& arguments, const void* filters, int channel)
      : w(static_cast<const T*>(filters) + int64_t(channel) * arguments.w_channel_stride),
        exists(channel < arguments.channels) {}
  DEVICE T tap(const Arguments& arguments, const Segment& segment, int t, int column = 0) const {
    const bool is_tap = exists && t < segment.taps && column >= 0;
    return is_tap ? w[segment.w + t * arguments.w_tap_stride + column * arguments.w_column_stride] : T{};
  }
};

DEVICE uint32_t join(uint16_t low, uint16_t high) { return low | uint32_t(high) << 16; }

// Each core has `sums`, of kStrip x kWidth values for a lane: kRuns runs of neighbours in the output.
// list_weights fills the table for a channel and a segment, and is called kWeightLanes times for each.

template <class T, int kStrip>
struct ScalarCore {
  static constexpr int kLength = kStrip, kWidth = 1, kRuns = 1, kGroup = kWarp, kWeightLanes = 1;
  using Run = T;
  PackedPlace place;
  int in, weights;
  float sums[kStrip][kWidth];

  DEVICE static void list_weights(const Arguments& arguments, const Filter<T>& filter, int channel,
                                  const Segment& segment, int /*lane*/) {
    float taps[kSegmentTaps];
#pragma unroll
    for (int t = 0; t < kSegmentTaps; ++t) taps[t] = float(filter.tap(arguments, segment, t));
    auto* to = &shared_at<float4>(arguments.weight_table + channel * arguments.weight_pitch + segment.weights);
    to[0] = {taps[0], taps[1], taps[2], taps[3]};
    if (segment.taps > 4) to[1] = {taps[4], taps[5], taps[6], 0};
  }

  DEVICE ScalarCore(const Arguments& arguments, int item, int stage)
      : place(place_at(arguments.strip_table, item * kWarp + lane_index())),
        in(place.in + stage),
        weights(arguments.weight_table + place.channel() * arguments.weight_pitch) {}
  DEVICE int channel(int /*column*/) const { return place.channel(); }
  DEVICE bool exists(int /*run*/) const { return place.exists(); }
  DEVICE int out_offset(int /*run*/) const { return place.out(); }
  DEVICE static Run round(const float* values) { return T(*values); }

  template <int kTaps>
  DEVICE void add(const Arguments& arguments, const Segment& segment) {
    const auto* vectors = &shared_at<float4>(weights + segment.weights);
    const float4 low = vectors[0], high = kTaps > 4 ? vectors[1] : float4{};
    const float taps[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z};
    const Rows rows(in + segment.in);
#pragma unroll
    for (int row = 0; row < kStrip + kTaps - 1; ++row) {
      const auto value = float(rows.at<T>(arguments.in_rows[row]));
#pragma unroll
      for (int t = 0; t < kTaps; ++t)
        if (row - t >= 0 && row - t < kStrip) sums[row - t][0] += value * taps[t];
    }
  }
};

// The inputs are operand A, with a strip for each row. A lane addresses strip lane % 16 and holds sums of two others.
template <class T, int kStrip>
struct TensorCore {
  static constexpr int kLength = kStrip, kWidth = 4, kRuns = 2, kGroup = kGroupStrips;
  using Run = uint32_t;
  PackedPlace unit;
  int first_strip, in, weights;
  const Arguments& arguments;
  float sums[kStrip][kWidth];

  DEVICE TensorCore(const Arguments& arguments, int item, int stage)
      : first_strip(arguments.groups.peel(item) * kGroupStrips), arguments(arguments) {
    unit = place_at(arguments.unit_table, item);
    in = stage + unit.in + place_at(arguments.strip_table, first_strip + lane_index() % kGroupStrips).in;
    weights = arguments.weight_table + item * arguments.weight_pitch;
  }
  DEVICE PackedPlace held(int run) const {
    return place_at(arguments.strip_table, first_strip + lane_index() / 4 + run * kOctet);
  }
  DEVICE bool exists(int run) const { return held(run).exists(); }
  DEVICE int out_offset(int run) const { return unit.out() + held(run).out() + lane_index() % 4 * int(sizeof(Run)); }
  DEVICE static Run round(const float* values) { return pack_pair<T>(values[0], values[1]); }
};

// The depth of a product is 8 channels at two neighbouring places along the strip.
template <class T, int kStrip>
struct DiagonalCore : TensorCore<T, kStrip> {
  static constexpr int kWeightLanes = 1;
  using TensorCore<T, kStrip>::TensorCore;

  DEVICE static void list_weights(const Arguments& arguments, const Filter<T>& filter, int channel,
                                  const Segment& segment, int /*lane*/) {
    auto pair = [&](int t) {
      return join(filter.tap(arguments, segment, t).bits, filter.tap(arguments, segment, t + 1).bits);
    };
    shared_at<uint4>(arguments.weight_table + channel / kOctet * arguments.weight_pitch + segment.weights +
                     channel % kOctet * 16) = {pair(0), pair(2), pair(4), pair(6)};
  }
  DEVICE int channel(int column) const { return this->unit.channel() + lane_index() % 4 * 2 + column % 2; }

  template <int kTaps>
  DEVICE void add(const Arguments& arguments, const Segment& segment) {
    constexpr int kRows = kStrip + kTaps - 1;
    const int lane = lane_index(), column = lane / 4;
    // Byte selectors that put the low half of a word where this lane meets the diagonal, if it does, among zeros.
    const uint32_t low = column / 2 != lane % 4 ? 0x4444 : column % 2 == 0 ? 0x4410 : 0x1044;
    const uint4 vector = shared_at<uint4>(this->weights + column * 16 + segment.weights);
    const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
    // A tap is in two of B's register pairs. Made once, it would be moved into place for each product.
    const uint32_t selectors[2][2] = {{low, low | 0x2222},
                                      {low | (low >> 2 & 0x1111), low | (low >> 2 & 0x1111) | 0x2222}};
    auto tap = [&](int t, int half) { return __byte_perm(pairs[t / 2], 0, selectors[half][t % 2]); };

    const Rows first(this->in + segment.in), both(this->in + lane / kGroupStrips * arguments.in_rows[1] + segment.in);
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      uint32_t inputs[4];
      if (row + 1 < kRows) {
        both.load(inputs, arguments.in_rows[row]);
      } else {
        first.load(reinterpret_cast<uint32_t(&)[2]>(inputs), arguments.in_rows[row]);
      }
#pragma unroll
      for (int t = -1; t < kTaps; ++t) {
        if (row - t < 0 || row - t >= kStrip) continue;
        if (t == -1) {
          half_mma<T>(this->sums[row - t], inputs[2], inputs[3], tap(0, 0));
        } else if (t == kTaps - 1) {
          half_mma<T>(this->sums[row - t], inputs[0], inputs[1], tap(t, kTaps > 1));
        } else {
          mma<T>(this->sums[row - t], inputs, tap(t, 0), tap(t + 1, 1));
        }
      }
    }
  }
};

// The depth of a product is a window of 16 columns of one row.
template <class T, int kStrip>
struct BandedCore : TensorCore<T, kStrip> {
  static constexpr int kWeightLanes = kWarp;
  using TensorCore<T, kStrip>::TensorCore;

  DEVICE static void list_weights(const Arguments& arguments, const Filter<T>& filter, int channel,
                                  const Segment& segment, int lane) {
    int columns[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      columns[i] = arguments.band.tap(segment, lane % 4 * 2 + i % 2 + i / 2 * kOctet, lane / 4);
    uint2 operands[kSegmentTaps];
#pragma unroll
    for (int t = 0; t < kSegmentTaps; ++t) {
      auto bits = [&](int i) { return filter.tap(arguments, segment, t, columns[i]).bits; };
      operands[t] = {join(bits(0), bits(1)), join(bits(2), bits(3))};
    }
    auto* to = &shared_at<uint2>(arguments.weight_table + channel * arguments.weight_pitch + segment.weights) + lane;
#pragma unroll
    for (int t = 0; t < kSegmentTaps; ++t)
      if (t < segment.taps) to[t * kWarp] = operands[t];
  }
  DEVICE int channel(int /*column*/) const { return this->unit.channel(); }

  template <int kTaps>
  DEVICE void add(const Arguments& arguments, const Segment& segment) {
    const int lane = lane_index();
    uint2 taps[kTaps];
#pragma unroll
    for (int t = 0; t < kTaps; ++t) taps[t] = (&shared_at<uint2>(this->weights + segment.weights))[t * kWarp + lane];
    const Rows rows(this->in + lane / kGroupStrips * kOctet * int(sizeof(T)) + segment.in);
#pragma unroll
    for (int row = 0; row < kStrip + kTaps - 1; ++row) {
      uint32_t inputs[4];
      rows.load(inputs, arguments.in_rows[row]);
#pragma unroll
      for (int t = 0; t < kTaps; ++t)
        if (row - t >= 0 && row - t < kStrip) mma<T>(this->sums[row - t], inputs, taps[t].x, taps[t].y);
    }
  }
};

// The coordinates of the output that lies `place` bytes into shared memory, in the block's tile number `tile`.
DEVICE void locate_output(const Arguments& arguments, int tile, int place, int64_t (&at)[kRank]) {
  const Block block(arguments);
  int number = block.split + tile * arguments.splits.value;
#pragma unroll 1
  for (int side = 0; side < kRank; ++side)
    at[arguments.out_axes[side].dim] =
        (side == arguments.channel_side ? block.channel_tile : arguments.tiles[side].peel(number)) *
        arguments.out_axes[side].step;
  place -= arguments.out_start;
#pragma unroll 1
  for (int side = kRank - 1; side >= 0; --side) {
    const OutAxis& axis = arguments.out_axes[side];
    const int steps = axis.stride.quotient(place);
    at[axis.dim] += steps;
    place -= steps * axis.stride.value;
  }
}

// The tensor cores multiply other channels or columns by zeros. An input spoils both sums of a run, or neither.
template <class T, class Core>
DEVICE void mend_strips(const Arguments& arguments, const PlainSum& plain, int tile, int out, Core& core) {
  mend_sums<T>(
      plain, core.sums, [](int i) { return i % 2 == 0; },
      [&](int i, int64_t(&at)[kRank]) {
        const int run = i / 2 % 2;
        if (!core.exists(run)) return false;
        locate_output(arguments, tile,
                      out + core.out_offset(run) + arguments.out_rows[i / Core::kWidth] + i % 2 * int(sizeof(T)), at);
        return plain.contains(at);
      });
}

// A core's sums as a fragment. The residual lies in shared memory, where the outputs will go.
template <class T, class Core>
struct Strips {
  static constexpr int kRunWidth = Core::kWidth / Core::kRuns;
  const Arguments& arguments;
  const Core& core;
  decltype(Core::sums)& sums;
  int first_channel, out;

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& epilogue, Visit visit) {
#pragma unroll
    for (int column = 0; column < Core::kWidth; ++column) {
      const int channel = min(first_channel + core.channel(column), arguments.channels - 1);
      const float scale = epilogue.scale_of<T>(channel), bias = epilogue.bias_of<T>(channel);
#pragma unroll
      for (auto& row : sums) visit(row[column], scale, bias);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>&, Visit visit) {
#pragma unroll
    for (int run = 0; run < Core::kRuns; ++run) {
      if (!core.exists(run)) continue;
      const Rows rows(out + core.out_offset(run));
#pragma unroll
      for (int row = 0; row < Core::kLength; ++row) {
        const auto residual = bit_cast<gpu::Pack<T, kRunWidth>>(rows.at<typename Core::Run>(arguments.out_rows[row]));
#pragma unroll
        for (int i = 0; i < kRunWidth; ++i) visit(sums[row][run * kRunWidth + i], residual[i]);
      }
    }
  }
  DEVICE bool takes_over(const Activation<float>& activation) { return activate_if_smooth<T>(activation, sums); }
};

template <class Core>
DEVICE void write_strips(const Arguments& arguments, int out, const Core& core) {
#pragma unroll
  for (int run = 0; run < Core::kRuns; ++run) {
    if (!core.exists(run)) continue;
    const Rows rows(out + core.out_offset(run));
#pragma unroll
    for (int row = 0; row < Core::kLength; ++row)
      rows.at<typename Core::Run>(arguments.out_rows[row]) =
          Core::round(&core.sums[row][run * Core::kWidth / Core::kRuns]);
  }
}

template <class T, class Core>
DEVICE void compute_tile(const Arguments& arguments, const Epilogue<float>& epilogue, const PlainSum& plain,
                         bool has_epilogue, int first_channel, int tile, int stage) {
  for (int item = warp_index(); item < arguments.units.size * arguments.groups.value; item += warp_count()) {
    Core core(arguments, item, stage);
    for (int phase = 0, next = 0; phase < arguments.phase_count; ++phase) {
#pragma unroll
      for (auto& row : core.sums)
#pragma unroll
        for (float& sum : row) sum = 0;
      const int end = arguments.phases[phase].end;
      while (next < end) {
        with_taps(arguments.segments[next].taps, [&](auto taps) {
#pragma unroll 1
          for (const int last = arguments.segments[next].last_alike; next <= last; ++next)
            core.template add<taps.value>(arguments, arguments.segments[next]);
        });
      }
      if constexpr (Core::kRuns > 1) mend_strips<T>(arguments, plain, tile, arguments.phases[phase].out, core);
      if (has_epilogue)
        apply_epilogue(epilogue,
                       Strips<T, Core>{arguments, core, core.sums, first_channel, arguments.phases[phase].out});
      write_strips(arguments, arguments.phases[phase].out, core);
    }
  }
}

template <class T, class Core>
__global__ void __launch_bounds__(kMostThreads, sizeof(T) == 2 ? 3 : 4)
    depthwise_data_kernel(const __grid_constant__ Arguments arguments, const void* in, const void* w, void* out,
                          const __grid_constant__ Epilogue<float> epilogue, bool has_epilogue,
                          const __grid_constant__ PlainSum plain, const __grid_constant__ Lookahead lookahead) {
  if (threadIdx.x < 32) prefetch(lookahead);
  const Block block(arguments);
  const int first_channel = block.channel_tile * arguments.tile_channels;
  auto load = [&](int tile, int stage) { load_box<T>(arguments.boxes[0], tile, in, stage); };
  auto list_weights = [&] {
#pragma unroll 1
    for (int i = int(threadIdx.x); i < arguments.tile_channels * arguments.segment_count.value * Core::kWeightLanes;
         i += int(blockDim.x)) {
      int channel = i / Core::kWeightLanes;
      const Segment segment = arguments.segments[arguments.segment_count.peel(channel)];
      Core::list_weights(arguments, Filter<T>(arguments, w, first_channel + channel), channel, segment,
                         i % Core::kWeightLanes);
    }
  };
  auto compute = [&](int tile, int stage) {
    compute_tile<T, Core>(arguments, epilogue, plain, has_epilogue, first_channel, tile, stage);
  };
  // A thread loads the next residual into just the chunks that it has stored, so no barrier lies between.
  auto store = [&](int tile) {
    if (tile >= 0)
      arguments.corner_below > 0 ? store_maxima<T>(arguments, tile, out) : store_box<T>(arguments.boxes[1], tile, out);
    if (epilogue.residual != nullptr && tile + 1 < block.tiles)
      load_box<T, 1>(arguments.boxes[1], tile + 1, epilogue.residual, 0);
  };
  stream_tiles(arguments, block, Core::kGroup, epilogue.residual != nullptr, load, list_weights, compute, store);
}

template <class T, int kStrip>
auto data_kernel(Core core) {
  if constexpr (sizeof(T) == 2) {
    if (core == Core::kDiagonal) return depthwise_data_kernel<T, DiagonalCore<T, kStrip>>;
    if (core == Core::kBanded) return depthwise_data_kernel<T, BandedCore<T, kStrip>>;
  }
  return depthwise_data_kernel<T, ScalarCore<T, kStrip>>;
}

}  // namespace

void launch_data(Context& context, const Launch& how, const Arguments& arguments, const void* in, const void* w,
                 void* out, const Epilogue<float>& epilogue, const PlainSum& plain, const Lookahead& lookahead) {
  const auto kernel = how.type == DataType::kHalf       ? data_kernel<Half, 7>(how.core)
                      : how.type == DataType::kBfloat16 ? data_kernel<Bfloat16, 7>(how.core)
                      : how.strip == 7                  ? data_kernel<float, 7>(how.core)
                                                        : data_kernel<float, 14>(how.core);
  launch(context, kernel, overlapping(unsigned(how.blocks), how.threads, how.shared_bytes), arguments, in, w, out,
         epilogue, !epilogue.only_scales() || epilogue.alpha != 1, plain, lookahead);
}

}  // namespace convprim::depthwise
