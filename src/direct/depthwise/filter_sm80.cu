// Depthwise backward-filter.
//
// A block owns a tile of channels and a batch of segments, and streams its share of the tiles of x and dy through
// shared memory. Each core keeps its sums apart until the end, and then adds them in a fixed order.
#include "direct/depthwise/kernels.h"
#include "direct/depthwise/strips.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"

namespace convprim::depthwise {
namespace {

// A block's batch of segments.
struct Share {
  const Arguments& arguments;
  const Reduction& reduction;
  const Segment* segments;
  int segment_count;
};

// A thread owns one channel, some of its strips, and all the segments. Those of fewer than kTaps run on, to no effect.
template <class T, int kStrip, int kTaps>
struct ScalarCore {
  static constexpr int kRegisters = kTaps > 5 ? 96 : kStrip > 7 && kTaps == 3 ? 72 : 64;
  static constexpr int kSegments = scalar_batch_segments(kTaps), kGroup = kWarp;
  int channel, sharer;
  float sums[kSegments][kTaps] = {};

  DEVICE explicit ScalarCore(const Share& share) {
    // Neighbouring lanes read neighbouring elements.
    const int thread = int(threadIdx.x), channels = share.arguments.units.size;
    if (share.arguments.channel_side == 0) {
      sharer = thread / channels;
      channel = thread - sharer * channels;
    } else {
      channel = thread;
      sharer = share.reduction.sharers.peel(channel);
    }
  }
  DEVICE bool is_idle(const Share& share) const {
    return channel >= share.arguments.units.size || sharer >= share.reduction.sharers.value;
  }

  DEVICE void add_tile(const Share& share, int stage) {
    const Arguments& arguments = share.arguments;
    // Every lane makes every round, so that offsets can stay in the warp's uniform registers.
    const PackedPlace unit = place_at(arguments.unit_table, is_idle(share) ? 0 : channel);
    for (int first = 0; first < arguments.strips.size; first += share.reduction.sharers.value) {
      const bool exists = !is_idle(share) && first + sharer < arguments.strips.size;
      if (!__any_sync(~0U, exists)) break;
      const PackedPlace place = place_at(arguments.strip_table, exists ? first + sharer : 0);
      const Rows outs(stage + unit.out() + place.out() + arguments.phases[0].out);
      float gradients[kStrip];
#pragma unroll
      for (int row = 0; row < kStrip; ++row) gradients[row] = exists ? float(outs.at<T>(arguments.out_rows[row])) : 0;
#pragma unroll
      for (int s = 0; s < kSegments; ++s) {
        if (s == share.segment_count) break;
        const Rows rows(stage + unit.in + place.in + share.segments[s].in);
#pragma unroll
        for (int row = 0; row < kStrip + kTaps - 1; ++row) {
          const auto value = float(rows.at<T>(arguments.in_rows[row]));
#pragma unroll
          for (int t = 0; t < kTaps; ++t)
            if (row - t >= 0 && row - t < kStrip) sums[s][t] += value * gradients[row - t];
        }
      }
    }
  }

  // Shared memory gets [segment][tap][channel][sharer], with an odd pitch.
  DEVICE void publish(const Share& share) const {
    if (is_idle(share)) return;
    const int pitch = share.reduction.sharers.value | 1;
#pragma unroll
    for (int i = 0; i < kSegments * kTaps; ++i) {
      if (i / kTaps == share.segment_count) break;
      (&shared_at<float>(0))[(i * share.arguments.units.size + channel) * pitch + sharer] = sums[i / kTaps][i % kTaps];
    }
  }
  DEVICE static float total(const Share& share, int channel, int segment, int t, int /*column*/) {
    const int sharers = share.reduction.sharers.value;
    const float* sums =
        &shared_at<float>(0) + ((segment * kTaps + t) * share.arguments.units.size + channel) * (sharers | 1);
    float sum = 0;
    for (int i = 0; i < sharers; ++i) sum += sums[i];
    return sum;
  }
};

// The depth of a product is a group of strips: x is operand A and dy operand B, both transposed as they are loaded.
template <int kStrip>
struct Operands {
  Rows inputs;
  uint32_t gradients[kStrip][2];

  // `in` and `out` are those of the first strip. Lanes 8 to 15 and 24 to 31 address the second half of A's rows.
  DEVICE Operands(const Arguments& arguments, int in, int out, int group)
      : inputs(in + place_at(arguments.strip_table,
                             group * kGroupStrips + lane_index() % kOctet + lane_index() / kGroupStrips * kOctet)
                        .in) {
    const PackedPlace place = place_at(arguments.strip_table, group * kGroupStrips + lane_index() % kGroupStrips);
    const Rows rows(place.exists() ? out + place.out() : 0);
    const int pitch = place.exists() ? arguments.out_rows[1] : 0;
#pragma unroll
    for (int row = 0; row < kStrip; ++row) rows.load<true>(gradients[row], row * pitch);
  }
};

DEVICE int operand_half() { return lane_index() / kOctet % 2; }

// A warp takes an octet of channels and a segment at a time. A's rows are the octet at two neighbouring places along
// the strip, so a product has two taps on its diagonals. They go to [octet][segment][channel][tap] in shared memory.
template <class T, int kStrip>
struct DiagonalCore {
  static constexpr int kRegisters = 128;
  static constexpr int kGroup = kGroupStrips;

  DEVICE explicit DiagonalCore(const Share& /*share*/) {}

  DEVICE static float* sums_of(const Arguments& arguments, int item, int channel) {
    return &shared_at<float>(arguments.weight_table) + (item * kOctet + channel) * (kSegmentTaps + 1);
  }

  template <int kTaps>
  DEVICE static void add_segment(const Arguments& arguments, int in, int out, int item) {
    float sums[kTaps + 1][4] = {};  // sums[t] has taps t - 1 and t
#pragma unroll 1
    for (int group = 0; group < arguments.groups.value; ++group) {
      const Operands<kStrip> operands(arguments, in + operand_half() * arguments.in_rows[1], out, group);
#pragma unroll
      for (int row = 0; row < kStrip + kTaps - 1; row += 2) {
        uint32_t inputs[4];
        operands.inputs.template load<true>(inputs, arguments.in_rows[row]);
#pragma unroll
        for (int t = -1; t < kTaps; ++t)
          if (row - t >= 0 && row - t < kStrip)
            mma<T>(sums[t + 1], inputs, operands.gradients[row - t][0], operands.gradients[row - t][1]);
      }
    }
    const int row = lane_index() / 4;
    if (row / 2 != lane_index() % 4) return;
    auto tap = [&](int t) {
      return t >= kTaps ? 0 : row % 2 == 0 ? sums[t + 1][0] + sums[t][2] : sums[t + 1][1] + sums[t][3];
    };
    auto* totals = reinterpret_cast<float4*>(sums_of(arguments, item, row));
#pragma unroll
    for (int t = 0; t < kTaps; t += 4) {
      const float4 before = totals[t / 4];
      totals[t / 4] = {before.x + tap(t), before.y + tap(t + 1), before.z + tap(t + 2), before.w + tap(t + 3)};
    }
  }

  DEVICE void add_tile(const Share& share, int stage) const {
    const Arguments& arguments = share.arguments;
    for (int item = warp_index(); item < arguments.units.size * arguments.segment_count.value; item += warp_count()) {
      int octet = item;
      const Segment& segment = arguments.segments[arguments.segment_count.peel(octet)];
      const int unit = stage + octet * kOctet * int(sizeof(T));
      with_taps(segment.taps, [&](auto taps) {
        add_segment<taps.value>(arguments, unit + segment.in, unit + arguments.phases[0].out, item);
      });
    }
  }

  DEVICE void publish(const Share& /*share*/) const {}
  DEVICE static float total(const Share& share, int channel, int segment, int t, int /*column*/) {
    return sums_of(share.arguments, channel / kOctet * share.segment_count + segment, channel % kOctet)[t];
  }
};

// A warp owns one channel, one segment and some of the groups. A product holds every column of a window of x against
// every column of an octet of dy, and a tap is the sum along one of its diagonals.
template <class T, int kStrip>
struct BandedCore {
  static constexpr int kRegisters = 128;
  static constexpr int kProduct = kWindow * kOctet, kGroup = kGroupStrips;
  int sharer, segment, channel;
  float sums[kSegmentTaps][4] = {};

  DEVICE explicit BandedCore(const Share& share) {
    int warp = warp_index();
    sharer = share.reduction.sharers.peel(warp);
    channel = warp / share.reduction.batch_segments;
    segment = warp % share.reduction.batch_segments;
  }

  template <int kTaps>
  DEVICE void add_segment(const Share& share, int stage) {
    const Arguments& arguments = share.arguments;
    const PackedPlace unit = place_at(arguments.unit_table, channel);
    const int in = stage + unit.in + share.segments[segment].in + operand_half() * kOctet * int(sizeof(T));
    float recent[kTaps][4] = {};  // tensor cores truncate, so their sums are kept short
#pragma unroll 1
    for (int group = sharer; group < arguments.groups.value; group += share.reduction.sharers.value) {
      const Operands<kStrip> operands(arguments, in, stage + unit.out() + arguments.phases[0].out, group);
#pragma unroll
      for (int row = 0; row < kStrip + kTaps - 1; ++row) {
        uint32_t inputs[4];
        operands.inputs.template load<true>(inputs, arguments.in_rows[row]);
#pragma unroll
        for (int t = 0; t < kTaps; ++t)
          if (row - t >= 0 && row - t < kStrip)
            mma<T>(recent[t], inputs, operands.gradients[row - t][0], operands.gradients[row - t][1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kTaps * 4; ++i) sums[i / 4][i % 4] += recent[i / 4][i % 4];
  }

  DEVICE void add_tile(const Share& share, int stage) {
    if (channel >= share.arguments.units.size || segment >= share.segment_count) return;
    with_taps(share.segments[segment].taps, [&](auto taps) { add_segment<taps.value>(share, stage); });
  }

  // Shared memory gets [warp][tap][column of x][column of dy].
  DEVICE void publish(const Share& /*share*/) const {
    auto* to = &shared_at<float2>(0) + warp_index() * kSegmentTaps * kProduct / 2 + lane_index();
#pragma unroll
    for (int t = 0; t < kSegmentTaps; ++t) {
      to[t * kProduct / 2] = {sums[t][0], sums[t][1]};
      to[t * kProduct / 2 + kWarp] = {sums[t][2], sums[t][3]};
    }
  }
  DEVICE static float total(const Share& share, int channel, int segment, int t, int column) {
    const Band& band = share.arguments.band;
    const int sharers = share.reduction.sharers.value;
    float sum = 0;
    for (int n = 0; n < kOctet; ++n) {
      const int k = column * band.dilation.value - n * band.n_step - share.segments[segment].band;
      const int warp = (channel * share.reduction.batch_segments + segment + k / kWindow) * sharers;
      const float* sums = &shared_at<float>(0) + (warp * kSegmentTaps + t) * kProduct + k % kWindow * kOctet + n;
      for (int i = 0; i < sharers; ++i) sum += sums[i * kSegmentTaps * kProduct];
    }
    return sum;
  }
};

template <class T, class Core>
DEVICE void write_taps(const Share& share, int first_channel, int split, void* target, const Epilogue<float>& epilogue,
                       const PlainSum& plain) {
  const Arguments& arguments = share.arguments;
  const Reduction& reduction = share.reduction;
  const int channels = min(arguments.tile_channels, arguments.channels - first_channel);
  const int rows = share.segment_count / arguments.band.windows * kSegmentTaps;
  for (int index = int(threadIdx.x); index < channels * arguments.band.taps * rows; index += int(blockDim.x)) {
    const int channel = index % channels, column = index / channels % arguments.band.taps;
    const int row = index / channels / arguments.band.taps, t = row % kSegmentTaps;
    const int segment = row / kSegmentTaps * arguments.band.windows;
    if (t >= share.segments[segment].taps) continue;
    const int64_t offset = split * reduction.split_elements +
                           int64_t(first_channel + channel) * arguments.w_channel_stride + share.segments[segment].w +
                           t * arguments.w_tap_stride + column * arguments.w_column_stride;
    float sum = Core::total(share, channel, segment, t, column);
    if (plain) sum = mended<T>(plain, offset, sum);
    auto write = [&](auto* to) {
      using Out = std::remove_pointer_t<decltype(to)>;
      const auto* residual = static_cast<const Out*>(epilogue.residual);
      to[offset] = Out(epilogue.alpha * sum + (residual != nullptr ? epilogue.beta * float(residual[offset]) : 0));
    };
    if (reduction.writes_float) {
      write(static_cast<float*>(target));
    } else {
      write(static_cast<T*>(target));
    }
  }
}

// A core says how many registers it needs, or the call that mends a sum would take more.
template <class T, class Core>
__global__ void __maxnreg__(Core::kRegisters)
    depthwise_filter_kernel(const __grid_constant__ Arguments arguments, const __grid_constant__ Reduction reduction,
                            const void* x, const void* dy, void* target,
                            const __grid_constant__ Epilogue<float> epilogue, const __grid_constant__ PlainSum plain) {
  const Block block(arguments);
  const int first_segment = block.batch * reduction.batch_segments;
  const Share share{arguments, reduction, arguments.segments + first_segment,
                    min(reduction.batch_segments, arguments.segment_count.value - first_segment)};
  Core core(share);
  auto load = [&](int tile, int stage) {
    load_box<T>(arguments.boxes[0], tile, x, stage);
    load_box<T>(arguments.boxes[1], tile, dy, stage);
  };
  stream_tiles(
      arguments, block, Core::kGroup, false, load, [] {}, [&](int /*tile*/, int stage) { core.add_tile(share, stage); },
      [](int) {});
  core.publish(share);
  __syncthreads();
  write_taps<T, Core>(share, block.channel_tile * arguments.tile_channels, block.split, target, epilogue, plain);
}

template <class T, int kStrip>
auto filter_kernel(const Launch& how) {
  if constexpr (sizeof(T) == 2) {
    if (how.core == Core::kDiagonal) return depthwise_filter_kernel<T, DiagonalCore<T, kStrip>>;
    if (how.core == Core::kBanded) return depthwise_filter_kernel<T, BandedCore<T, kStrip>>;
    return depthwise_filter_kernel<T, ScalarCore<T, kStrip, 3>>;
  } else {
    return how.taps == 3   ? depthwise_filter_kernel<T, ScalarCore<T, kStrip, 3>>
           : how.taps == 5 ? depthwise_filter_kernel<T, ScalarCore<T, kStrip, 5>>
                           : depthwise_filter_kernel<T, ScalarCore<T, kStrip, 7>>;
  }
}

}  // namespace

void launch_filter(Context& context, const Launch& how, const Arguments& arguments, const Reduction& reduction,
                   const void* x, const void* dy, void* target, const Epilogue<float>& epilogue,
                   const PlainSum& plain) {
  const auto kernel = how.type == DataType::kHalf       ? filter_kernel<Half, 7>(how)
                      : how.type == DataType::kBfloat16 ? filter_kernel<Bfloat16, 7>(how)
                      : how.strip == 7                  ? filter_kernel<float, 7>(how)
                                                        : filter_kernel<float, 14>(how);
  launch(context, kernel, overlapping(unsigned(how.blocks), how.threads, how.shared_bytes), arguments, reduction, x, dy,
         target, epilogue, plain);
}

}  // namespace convprim::depthwise
