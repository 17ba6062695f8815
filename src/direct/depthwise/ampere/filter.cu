// Depthwise backward-filter.
//
// A block owns a tile of channels and a batch of segments, and walks over its share of the tiles of x and dy, one at a
// time in shared memory. Each core keeps its sums apart until the end, and then adds them in a fixed order.
#include "direct/depthwise/ampere/strips.cuh"
#include "direct/depthwise/kernels.h"
#include "runtime/launch.h"

namespace convprim::depthwise {
namespace {

// A block's part of the job.
struct Share {
  const Job& job;
  const Reduction& reduction;
  const Segment* segments;
  int segment_count;
};

// A thread owns one channel, some of its strips, and all the segments. Those of fewer than kTaps run on, to no effect.
template <class T, int kStrip, int kTaps>
struct ScalarCore {
  static constexpr int kSegments = scalar_batch_segments(kTaps);
  int channel, sharer;
  float sums[kSegments][kTaps] = {};

  DEVICE explicit ScalarCore(const Share& share) {
    // Neighbouring lanes read neighbouring elements.
    const int thread = int(threadIdx.x), channels = share.job.units.size;
    if (share.job.channel_side == 0) {
      sharer = thread / channels, channel = thread - sharer * channels;
    } else {
      channel = thread, sharer = share.reduction.sharers.peel(channel);
    }
  }
  DEVICE bool is_idle(const Share& share) const {
    return channel >= share.job.units.size || sharer >= share.reduction.sharers.value;
  }

  DEVICE void add_tile(const Share& share) {
    const Job& job = share.job;
    if (is_idle(share)) return;
    const Place unit = job.units.locate(channel);
    for (int strip = sharer; strip < job.strips.size; strip += share.reduction.sharers.value) {
      const Place place = job.strips.locate(strip);
      float gradients[kStrip];
#pragma unroll
      for (int row = 0; row < kStrip; ++row)
        gradients[row] = float(shared_at<T>(unit.out + place.out + job.phases[0].out + row * job.out_pitch));
#pragma unroll
      for (int s = 0; s < kSegments; ++s) {
        if (s == share.segment_count) break;
        const int in = unit.in + place.in + share.segments[s].in;
#pragma unroll
        for (int row = 0; row < kStrip + kTaps - 1; ++row) {
          const auto value = float(shared_at<T>(in + row * job.in_pitch));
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
      (&shared_at<float>(0))[(i * share.job.units.size + channel) * pitch + sharer] = sums[i / kTaps][i % kTaps];
    }
  }
  DEVICE static float total(const Share& share, int channel, int segment, int t, int /*column*/) {
    const int sharers = share.reduction.sharers.value;
    const float* sums = &shared_at<float>(0) + ((segment * kTaps + t) * share.job.units.size + channel) * (sharers | 1);
    float sum = 0;
    for (int i = 0; i < sharers; ++i) sum += sums[i];
    return sum;
  }
};

// The depth of a product is a group of strips: x is operand A and dy operand B, both transposed as they are loaded.
template <int kStrip>
struct Operands {
  int in;
  uint32_t gradients[kStrip][2];

  // `second_half` leads from rows 0 to 7 of A to rows 8 to 15.
  DEVICE Operands(const Job& job, const Place& unit, int group, int second_half) {
    const int lane = lane_index(), strip = group * kGroupStrips + lane % kGroupStrips;
    const bool exists = strip < job.strips.size;
    const Place place = job.strips.locate(exists ? strip : 0);
    in = __shfl_sync(~0U, unit.in + place.in, lane % kOctet + lane / kGroupStrips * kOctet) +
         lane / kOctet % 2 * second_half;
    const int out = exists ? unit.out + place.out + job.phases[0].out : 0, pitch = exists ? job.out_pitch : 0;
#pragma unroll
    for (int row = 0; row < kStrip; ++row) load_matrices_at<true>(gradients[row], out + row * pitch);
  }
};

// A warp takes an octet of channels and a segment at a time. A's rows are the octet at two neighbouring places along
// the strip, so a product has two taps on its diagonals. They go to [segment][tap][channel] in shared memory.
template <class T, int kStrip>
struct DiagonalCore {
  DEVICE explicit DiagonalCore(const Share& /*share*/) {}

  DEVICE static float& sum_at(const Share& share, int channel, int segment, int t) {
    return (&shared_at<float>(
        share.reduction.sums_offset))[(segment * kSegmentTaps + t) * share.job.tile_channels + channel];
  }

  template <int kTaps>
  DEVICE static void add_segment(const Share& share, const Place& unit, int segment) {
    const Job& job = share.job;
    float sums[kTaps + 1][4] = {};  // sums[t] has taps t - 1 and t
    for (int group = 0; group < job.groups.value; ++group) {
      const Operands<kStrip> operands(job, unit, group, job.in_pitch);
#pragma unroll
      for (int row = 0; row < kStrip + kTaps - 1; row += 2) {
        uint32_t inputs[4];
        load_matrices_at<true>(inputs, operands.in + (share.segments[segment].in + row * job.in_pitch));
#pragma unroll
        for (int t = -1; t < kTaps; ++t)
          if (row - t >= 0 && row - t < kStrip)
            mma<T>(sums[t + 1], inputs, operands.gradients[row - t][0], operands.gradients[row - t][1]);
      }
    }
    const int row = lane_index() / 4;
    if (row / 2 != lane_index() % 4) return;
#pragma unroll
    for (int t = 0; t < kTaps; ++t)
      sum_at(share, unit.channel + row, segment, t) +=
          row % 2 == 0 ? sums[t + 1][0] + sums[t][2] : sums[t + 1][1] + sums[t][3];
  }

  DEVICE void add_tile(const Share& share) const {
    const int octets = share.job.units.size;
    for (int item = warp_index(); item < octets * share.segment_count; item += warp_count()) {
      const int segment = item / octets;
      const Place unit = share.job.units.locate(item - segment * octets);
      with_taps(share.segments[segment].taps, [&](auto taps) { add_segment<taps.value>(share, unit, segment); });
    }
  }

  DEVICE void publish(const Share& /*share*/) const {}
  DEVICE static float total(const Share& share, int channel, int segment, int t, int /*column*/) {
    return sum_at(share, channel, segment, t);
  }
};

// A warp owns one channel, one segment and some of the groups. A product holds every column of a window of x against
// every column of an octet of dy, and a tap is the sum along one of its diagonals.
template <class T, int kStrip>
struct BandedCore {
  static constexpr int kProduct = kWindow * kOctet;
  int sharer, segment, channel;
  float sums[kSegmentTaps][4] = {};

  DEVICE explicit BandedCore(const Share& share) {
    int warp = warp_index();
    sharer = share.reduction.sharers.peel(warp);
    channel = warp / share.reduction.batch_segments, segment = warp % share.reduction.batch_segments;
  }

  template <int kTaps>
  DEVICE void add_segment(const Share& share) {
    const Job& job = share.job;
    const Place unit = job.units.locate(channel);
    float recent[kTaps][4] = {};  // tensor cores truncate, so their sums are kept short
    for (int group = sharer; group < job.groups.value; group += share.reduction.sharers.value) {
      const Operands<kStrip> operands(job, unit, group, kOctet * sizeof(T));
#pragma unroll
      for (int row = 0; row < kStrip + kTaps - 1; ++row) {
        uint32_t inputs[4];
        load_matrices_at<true>(inputs, operands.in + (share.segments[segment].in + row * job.in_pitch));
#pragma unroll
        for (int t = 0; t < kTaps; ++t)
          if (row - t >= 0 && row - t < kStrip)
            mma<T>(recent[t], inputs, operands.gradients[row - t][0], operands.gradients[row - t][1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kTaps * 4; ++i) sums[i / 4][i % 4] += recent[i / 4][i % 4];
  }

  DEVICE void add_tile(const Share& share) {
    if (channel >= share.job.units.size || segment >= share.segment_count) return;
    with_taps(share.segments[segment].taps, [&](auto taps) { add_segment<taps.value>(share); });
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
    const Band& band = share.job.band;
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
DEVICE void write_taps(const Share& share, int first_channel, int split, void* target,
                       const Epilogue<float>& epilogue) {
  const Job& job = share.job;
  const Reduction& reduction = share.reduction;
  const int channels = min(job.tile_channels, job.channels - first_channel);
  const int rows = share.segment_count / job.band.windows * kSegmentTaps;
  for (int index = int(threadIdx.x); index < channels * job.band.taps * rows; index += int(blockDim.x)) {
    const int channel = index % channels, column = index / channels % job.band.taps;
    const int row = index / channels / job.band.taps, t = row % kSegmentTaps;
    const int segment = row / kSegmentTaps * job.band.windows;
    if (t >= share.segments[segment].taps) continue;
    const float sum = Core::total(share, channel, segment, t, column);

    int tap = share.segments[segment].tap + t * job.tap_step + column;
    const int s = reduction.filter_width.peel(tap), r = reduction.filter_height.peel(tap);
    const int64_t offset =
        int64_t(split) * job.channels * reduction.taps + reduction.target.offset(first_channel + channel, 0, tap, r, s);
    auto write = [&](auto* to) {
      using Out = std::remove_pointer_t<decltype(to)>;
      const auto* residual = static_cast<const Out*>(epilogue.residual);
      to[offset] = Out(epilogue.alpha * sum + (residual != nullptr ? epilogue.beta * float(residual[offset]) : 0));
    };
    if (reduction.target.type == DataType::kFloat) {
      write(static_cast<float*>(target));
    } else {
      write(static_cast<T*>(target));
    }
  }
}

template <class T, class Core>
__global__ void __launch_bounds__(kMostThreads, 2)
    depthwise_filter_kernel(const __grid_constant__ Job job, const __grid_constant__ Reduction reduction, const void* x,
                            const void* dy, void* target, const __grid_constant__ Epilogue<float> epilogue) {
  int split = int(blockIdx.x);
  const int first_segment = reduction.batches.peel(split) * reduction.batch_segments;
  const int channel_tile = reduction.channel_tiles.peel(split);
  const Share share{job, reduction, job.segments + first_segment,
                    min(reduction.batch_segments, job.segment_count - first_segment)};
  clear_shared(job.cleared_bytes);
  Core core(share);
  for (int number = split; number < reduction.tiles; number += reduction.splits) {
    Tile tile = Tile::numbered(job, number);
    if (job.channel_side == 0) {
      tile.index[0] = channel_tile;
    } else {
      tile.index[kSpatialRank] = channel_tile;
    }
    load_box<T>(job.in, tile, x);
    load_box<T>(job.out, tile, dy);
    wait_for_boxes();
    core.add_tile(share);
    __syncthreads();
  }
  core.publish(share);
  __syncthreads();
  write_taps<T, Core>(share, channel_tile * job.tile_channels, split, target, epilogue);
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

void launch_filter(Context& context, const Launch& how, const Job& job, const Reduction& reduction, const void* x,
                   const void* dy, void* target, const Epilogue<float>& epilogue) {
  const auto kernel = how.type == DataType::kHalf       ? filter_kernel<Half, 7>(how)
                      : how.type == DataType::kBfloat16 ? filter_kernel<Bfloat16, 7>(how)
                      : how.strip == 7                  ? filter_kernel<float, 7>(how)
                                                        : filter_kernel<float, 14>(how);
  launch(context, kernel, {unsigned(how.blocks), how.threads, how.shared_bytes}, job, reduction, x, dy, target,
         epilogue);
}

}  // namespace convprim::depthwise
