// Depthwise forward and backward-data.
//
// A block owns a tile of the output. Shared memory holds the input under it, its filters, and the output itself, which
// starts as the residual and leaves in whole chunks. A warp takes a group of strips at a time, through every segment.
#include "direct/depthwise/ampere/strips.cuh"
#include "direct/depthwise/kernels.h"
#include "runtime/launch.h"

namespace convprim::depthwise {
namespace {

// Each core has `sums`, of kStrip x kWidth values for a lane: kRuns runs of neighbours in the output.

template <class T, int kStrip>
struct ScalarCore {
  static constexpr int kLength = kStrip, kWidth = 1, kRuns = 1;
  using Run = T;
  Place place;
  bool exists;
  float sums[kStrip][kWidth];

  DEVICE ScalarCore(const Job& job, int item) {
    const int strip = item * kWarp + lane_index();
    exists = strip < job.strips.size;
    place = job.strips.locate(min(strip, job.strips.size - 1));
  }
  DEVICE int channel(int /*column*/) const { return place.channel; }
  DEVICE int out_offset(int /*run*/) const { return exists ? place.out : -1; }
  DEVICE static Run round(const float* values) { return T(*values); }

  template <int kTaps>
  DEVICE void add(const Job& job, const Segment& segment) {
    const int w = job.w_offset + place.channel * job.w_pitch;
    float weights[kTaps];
#pragma unroll
    for (int t = 0; t < kTaps; ++t) weights[t] = float(shared_at<T>(w + (segment.tap + t * job.tap_step) * sizeof(T)));
#pragma unroll
    for (int row = 0; row < kStrip + kTaps - 1; ++row) {
      const auto value = float(shared_at<T>(place.in + (segment.in + row * job.in_pitch)));
#pragma unroll
      for (int t = 0; t < kTaps; ++t)
        if (row - t >= 0 && row - t < kStrip) sums[row - t][0] += value * weights[t];
    }
  }
};

// The inputs are operand A, with a strip for each row. A lane addresses strip lane % 16 and holds sums of two others.
template <class T, int kStrip>
struct TensorCore {
  static constexpr int kLength = kStrip, kWidth = 4, kRuns = 2;
  using Run = uint32_t;
  Place unit;
  int in, outs[kRuns];
  float sums[kStrip][kWidth];

  DEVICE TensorCore(const Job& job, int item) {
    const int strip = job.groups.peel(item) * kGroupStrips + lane_index() % kGroupStrips;
    unit = job.units.locate(item);
    const Place place = job.strips.locate(min(strip, job.strips.size - 1));
    in = unit.in + place.in;
    const int out = strip < job.strips.size ? unit.out + place.out : -kOctet * int(sizeof(T));
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      outs[run] = __shfl_sync(~0U, out, lane_index() / 4 + run * kOctet) + lane_index() % 4 * int(sizeof(Run));
  }
  DEVICE int out_offset(int run) const { return outs[run]; }
  DEVICE static Run round(const float* values) { return pack_pair<T>(values[0], values[1]); }
};

// The depth of a product is 8 channels at two neighbouring places along the strip.
template <class T, int kStrip>
struct DiagonalCore : TensorCore<T, kStrip> {
  using TensorCore<T, kStrip>::TensorCore;
  DEVICE int channel(int column) const { return this->unit.channel + lane_index() % 4 * 2 + column % 2; }

  template <int kTaps>
  DEVICE void add(const Job& job, const Segment& segment) {
    constexpr int kRows = kStrip + kTaps - 1;
    const int lane = lane_index(), column = lane / 4;
    const uint32_t on_diagonal = column / 2 == lane % 4 ? 1U << (column % 2 * 16) : 0;
    const int w = job.w_offset + (this->unit.channel + column) * job.w_pitch;
    uint32_t weights[kTaps];
#pragma unroll
    for (int t = 0; t < kTaps; ++t)
      weights[t] = shared_at<uint16_t>(w + (segment.tap + t * job.tap_step) * sizeof(T)) * on_diagonal;

    const int in = this->in + lane / kGroupStrips * job.in_pitch;
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      uint32_t inputs[4];
      if (row + 1 < kRows) {
        load_matrices_at(inputs, in + (segment.in + row * job.in_pitch));
      } else {
        load_matrices_at(reinterpret_cast<uint32_t(&)[2]>(inputs), this->in + (segment.in + row * job.in_pitch));
      }
#pragma unroll
      for (int t = -1; t < kTaps; ++t) {
        if (row - t < 0 || row - t >= kStrip) continue;
        if (t == -1) {
          half_mma<T>(this->sums[row - t], inputs[2], inputs[3], weights[0]);
        } else if (t == kTaps - 1) {
          half_mma<T>(this->sums[row - t], inputs[0], inputs[1], weights[t]);
        } else {
          mma<T>(this->sums[row - t], inputs, weights[t], weights[t + 1]);
        }
      }
    }
  }
};

// The depth of a product is a window of 16 columns of one row.
template <class T, int kStrip>
struct BandedCore : TensorCore<T, kStrip> {
  using TensorCore<T, kStrip>::TensorCore;
  DEVICE int channel(int /*column*/) const { return this->unit.channel; }

  template <int kTaps>
  DEVICE void add(const Job& job, const Segment& segment) {
    const int lane = lane_index();
    const int w = job.w_offset + this->unit.channel * job.w_pitch + segment.tap * int(sizeof(T));
    uint32_t weights[kTaps][2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int tap = job.band.tap(segment, lane % 4 * 2 + i % 2 + i / 2 * kOctet, lane / 4);
      const uint32_t in_band = tap >= 0 ? 1U << (i % 2 * 16) : 0;
#pragma unroll
      for (int t = 0; t < kTaps; ++t)
        weights[t][i / 2] += shared_at<uint16_t>(w + max(tap, 0) * sizeof(T) + t * job.tap_step * sizeof(T)) * in_band;
    }

    const int in = this->in + lane / kGroupStrips * kOctet * int(sizeof(T));
#pragma unroll
    for (int row = 0; row < kStrip + kTaps - 1; ++row) {
      uint32_t inputs[4];
      load_matrices_at(inputs, in + (segment.in + row * job.in_pitch));
#pragma unroll
      for (int t = 0; t < kTaps; ++t)
        if (row - t >= 0 && row - t < kStrip) mma<T>(this->sums[row - t], inputs, weights[t][0], weights[t][1]);
    }
  }
};

// Everything after alpha, on the sums in place.
template <class T, class Core>
DEVICE void apply_epilogue(const Job& job, const Epilogue<float>& epilogue, int first_channel, int out, Core& core) {
  constexpr int kRunWidth = Core::kWidth / Core::kRuns, kSums = Core::kLength * Core::kWidth;
#pragma unroll
  for (int column = 0; column < Core::kWidth; ++column) {
    const float bias = epilogue.bias_of<T>(min(first_channel + core.channel(column), job.channels - 1));
    const int residual = out + max(core.out_offset(column / kRunWidth), 0) + column % kRunWidth * int(sizeof(T));
#pragma unroll
    for (int row = 0; row < Core::kLength; ++row) {
      float& value = core.sums[row][column];
      if (epilogue.residual != nullptr) value += epilogue.beta * float(shared_at<T>(residual + row * job.out_pitch));
      value += bias;
    }
  }
  if (epilogue.activation.mode == ActivationMode::kIdentity) return;
  if (epilogue.activation.is_piecewise_linear()) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      float& value = core.sums[i / Core::kWidth][i % Core::kWidth];
      value = epilogue.activation.piecewise_linear(value);
    }
    return;
  }
  float values[kSums];  // in local memory, so that the long functions appear once
#pragma unroll
  for (int i = 0; i < kSums; ++i) values[i] = core.sums[i / Core::kWidth][i % Core::kWidth];
#pragma unroll 1
  for (float& value : values) value = epilogue.activation.smooth(value);
#pragma unroll
  for (int i = 0; i < kSums; ++i) core.sums[i / Core::kWidth][i % Core::kWidth] = values[i];
}

template <class T, class Core>
DEVICE void finish_strips(const Job& job, const Epilogue<float>& epilogue, int first_channel, int out, Core& core) {
#pragma unroll
  for (auto& row : core.sums)
#pragma unroll
    for (float& sum : row) sum *= epilogue.alpha;
  if (!epilogue.only_scales()) apply_epilogue<T>(job, epilogue, first_channel, out, core);
#pragma unroll
  for (int run = 0; run < Core::kRuns; ++run) {
    if (core.out_offset(run) < 0) continue;
#pragma unroll
    for (int row = 0; row < Core::kLength; ++row)
      shared_at<typename Core::Run>(core.out_offset(run) + (out + row * job.out_pitch)) =
          Core::round(&core.sums[row][run * Core::kWidth / Core::kRuns]);
  }
}

template <class T, class Core>
__global__ void __launch_bounds__(kMostThreads, 3)
    depthwise_data_kernel(const __grid_constant__ Job job, const void* in, const void* w, void* out,
                          const __grid_constant__ Epilogue<float> epilogue) {
  const Tile tile = Tile::numbered(job, int(blockIdx.x));
  const int channel_tile = job.channel_side == 0 ? tile.index[0] : tile.index[kSpatialRank];
  clear_shared(job.cleared_bytes);
  load_box<T>(job.in, tile, in);
  if (epilogue.residual != nullptr) load_box<T>(job.out, tile, epilogue.residual);
  load_box<T>(job.w, {{0, 0, 0, channel_tile, 0}}, w);
  wait_for_boxes();

  const int items = job.units.size * job.groups.value;
  for (int item = warp_index(); item < items; item += warp_count()) {
    Core core(job, item);
    for (int phase = 0, next = 0; phase < job.phase_count; ++phase) {
#pragma unroll
      for (auto& row : core.sums)
#pragma unroll
        for (float& sum : row) sum = 0;
      for (; next < job.phases[phase].end; ++next) {
        const Segment& segment = job.segments[next];
        with_taps(segment.taps, [&](auto taps) { core.template add<taps.value>(job, segment); });
      }
      finish_strips<T>(job, epilogue, channel_tile * job.tile_channels, job.phases[phase].out, core);
    }
  }
  __syncthreads();
  store_box<T>(job.out, tile, out);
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

void launch_data(Context& context, const Launch& how, const Job& job, const void* in, const void* w, void* out,
                 const Epilogue<float>& epilogue) {
  const auto kernel = how.type == DataType::kHalf       ? data_kernel<Half, 7>(how.core)
                      : how.type == DataType::kBfloat16 ? data_kernel<Bfloat16, 7>(how.core)
                      : how.strip == 7                  ? data_kernel<float, 7>(how.core)
                                                        : data_kernel<float, 14>(how.core);
  launch(context, kernel, {unsigned(how.blocks), how.threads, how.shared_bytes}, job, in, w, out, epilogue);
}

}  // namespace convprim::depthwise
