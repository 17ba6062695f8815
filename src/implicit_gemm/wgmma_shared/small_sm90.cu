// The forward pass of a layer whose time is latency: half and bfloat16, channels last.
//
// The blocks of a cluster split a tile's reduction so far that each has room for all its operands. So there is no ring.
// A block works out its addresses while the kernel before it still runs, and then starts every load at once, those of
// the epilogue too. Pixels are wgmma's rows. Each block sends its sums to the blocks that own their rows, and those add
// them in the order of the ranks. The code is short, since a network fetches it anew for each layer.
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm90/send.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_shared/load.cuh"
#include "implicit_gemm/wgmma_shared/small_kernel.h"
#include "transform/pack.cuh"

namespace convprim::wgmma_shared {
namespace {

constexpr int kSmallThreads = 256;  // the first warpgroup multiplies, the second loads, and both finish

// One step's loads, which one thread starts.
struct Step {
  int channel, tap, offsets[kSpatialRank];
  Pixel start;

  DEVICE Step(const SmallParameters& parameters, int pixel_tile, int index)
      : start(parameters.tiles.pixel(pixel_tile, 0)) {
    channel = parameters.channel_blocks.peel(index) * kBlock;
    tap = index;
#pragma unroll
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      offsets[i] = parameters.taps[i].peel(index) * parameters.dilation[i];
      start.at[i] = start.at[i] * parameters.stride[i] + parameters.lower[i];
    }
  }
};

// A unit is four sums: two neighbouring channels of a pair of rows. A thread finishes two units at a time.
template <class T>
struct Units {
  static constexpr int kCount = 2;
  using Pair = gpu::Pack<T, 2>;
  float (&sums)[kCount][4];
  const float2 (&terms)[2];  // each channel's scale and bias
  const Pair* residuals[kCount];

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>&, Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) visit(sums[i / 4][i % 4], terms[i % 2].x, terms[i % 2].y);
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>&, Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) visit(sums[i / 4][i % 4], residuals[i / 4][i / 2 % 2][i % 2]);
  }
  DEVICE bool takes_over(const Activation<float>& activation) {
    return __builtin_expect(!activation.is_piecewise_linear(), 0) &&
           (activate_if_common(activation, sums) || activate_in_a_loop(activation, sums));
  }
};

template <class T, int kFilters>
__global__ void __launch_bounds__(kSmallThreads, 2) convolve_small(const __grid_constant__ SmallParameters parameters) {
  extern __shared__ __align__(kSwizzlePeriod) uint8_t shared[];
  using Pair = typename Units<T>::Pair;
  constexpr int kSlotBytes = (kBlock + kFilters) * kRowBytes, kRowUnits = kFilters / 2;
  const int thread = int(threadIdx.x), warp = warp_index(), blocks = parameters.cluster.value;
  int pixel_tile = int(blockIdx.x);
  const int rank = parameters.cluster.peel(pixel_tile),
            first_filter = parameters.filter_tiles.peel(pixel_tile) * kFilters;
  int first_step = parameters.steps * rank, steps = first_step + parameters.steps;
  parameters.cluster.peel(first_step);
  parameters.cluster.peel(steps);
  steps -= first_step;
  const uint32_t barriers = shared_address(shared), arrival = barriers + 8 * kMostSmallSteps,
                 slots = barriers + kBarrierBytes;
  const int first_pair = rank * parameters.share.value;
  const int units = min(parameters.share.value, kRowPairs - first_pair) * kRowUnits;

  const int own_step = thread % 32 * 4 + warp - 4;
  const bool loads = warp >= 4 && own_step < steps;
  const Step step(parameters, pixel_tile, first_step + own_step);
  if (loads || thread == 0) {
    const uint32_t barrier = loads ? barriers + 8 * own_step : arrival;
    barrier_init(barrier, 1);
    barrier_expect_bytes(barrier, loads ? kSlotBytes : blocks * units * int(sizeof(float4)));
    barrier_init_fence();
    prefetch_map(loads ? parameters.input_map : parameters.filter_map);
  }
  if (warp == 1) prefetch(parameters.lookahead);

  // All of a thread's units have the same channels.
  const int filter = first_filter + thread % kRowUnits * 2;
  // Calls visit(half, offset) for the rows of a unit that exist.
  auto for_each_row = [&](int unit, auto visit) {
    const int pair = first_pair + unit / kRowUnits, pixel = pixel_tile * kBlock + pair / 8 * 16 + pair % 8;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (unit < units && filter < parameters.filters && pixel + 8 * half < parameters.pixels)
        visit(half, (pixel + 8 * half) * parameters.pixel_stride + filter);
  };
  const Epilogue<float> epilogue = parameters.epilogue;
  auto* const terms = reinterpret_cast<float2*>(shared + kBarrierBytes) - kFilters;
  auto* const inbox = reinterpret_cast<float4*>(shared + parameters.inbox_at(kFilters));
  auto* const residuals = reinterpret_cast<Pair*>(shared + parameters.residual_at(kFilters));
  __syncthreads();
  if (blocks > 1) meet_cluster();
  follow_previous_kernel();

  if (loads) {
    const uint32_t slot = slots + own_step * kSlotBytes, full = barriers + 8 * own_step;
    tma_load(slot + kBoxBytes, parameters.filter_map, full, {step.channel, step.tap, first_filter, 0});
    load_im2col(slot, parameters.input_map, parameters.im2col_rank, full, step.channel, step.start, step.offsets[0],
                step.offsets[1], step.offsets[2], Receivers::kOwn);
  }
  __syncwarp();
  if (epilogue.residual != nullptr) {
#pragma unroll 1
    for (int unit = thread; unit < units; unit += kSmallThreads)
      for_each_row(unit, [&](int half, int offset) {
        copy_async<sizeof(Pair)>(shared_address(residuals + 2 * unit + half),
                                 static_cast<const T*>(epilogue.residual) + offset);
      });
  }
  commit_copies();
  if (const int column = kSmallThreads - 1 - thread; column < kFilters) {
    const int channel = min(first_filter + column, parameters.filters - 1);
    terms[column] = {epilogue.scale_of<T>(channel), epilogue.bias_of<T>(channel)};
  }

  if (warp < 4) {
    float d[1][kFilters / 2] = {};
#pragma unroll 1
    for (int i = 0; i < steps; ++i) {
      barrier_wait(barriers + 8 * i, 0);
      const uint64_t a = shared_operand(slots + i * kSlotBytes);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) wgmma<T>(d[0], a + 2 * k, a + (kBoxBytes / 16 + 2 * k), true);
      wgmma_commit();
    }
    wgmma_wait<0>();
    pin_sums(d);
    int owner = thread / 4;
    const int pair = parameters.share.peel(owner);
    float4* const to = inbox + (rank * parameters.share.value + pair) * kRowUnits + thread % 4;
#pragma unroll
    for (int j = 0; j < kFilters / 8; ++j) {
      const float4 unit{d[0][4 * j], d[0][4 * j + 1], d[0][4 * j + 2], d[0][4 * j + 3]};
      if (blocks > 1) send_to_block(owner, shared_address(to + 4 * j), arrival, unit);
      if (blocks == 1) to[4 * j] = unit;
    }
  }
  wait_for_copies<0>();
  __syncthreads();
  const float2 own_terms[] = {terms[filter - first_filter], terms[filter - first_filter + 1]};
  if (blocks > 1) barrier_wait(arrival, 0);

  constexpr int kCount = Units<T>::kCount;
#pragma unroll 1
  for (int first = thread; first < units; first += kCount * kSmallThreads) {
    const int own[kCount] = {first, first + kSmallThreads < units ? first + kSmallThreads : first};
    float sums[kCount][4] = {};
#pragma unroll 2
    for (int from = 0; from < blocks; ++from)
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float4 unit = inbox[from * parameters.share.value * kRowUnits + own[i]];
        sums[i][0] += unit.x;
        sums[i][1] += unit.y;
        sums[i][2] += unit.z;
        sums[i][3] += unit.w;
      }
    apply_epilogue(epilogue, Units<T>{sums, own_terms, {residuals + 2 * own[0], residuals + 2 * own[1]}});
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      for_each_row(first + i * kSmallThreads, [&](int half, int offset) {
        const float values[] = {sums[i][2 * half], sums[i][2 * half + 1]};
        Pair::rounded(values).store(static_cast<T*>(parameters.output) + offset);
      });
  }
}

}  // namespace

void launch_small_kernel(Context& context, int size, DataType type, int blocks, const SmallParameters& parameters) {
  with_index<int(std::size(kSmallFilters))>(size, [&](auto index) {
    constexpr int kFilters = kSmallFilters[index];
    launch(context, type == DataType::kHalf ? convolve_small<Half, kFilters> : convolve_small<Bfloat16, kFilters>,
           overlapping(dim3(blocks), kSmallThreads, parameters.shared_bytes(kFilters), parameters.cluster.value),
           parameters);
  });
}

}  // namespace convprim::wgmma_shared
