// Any pass of a layer whose time is latency: half and bfloat16, channels last.
//
// A block has one tile, or the blocks of a cluster split its reduction, often so far that each has room for all its
// operands. A block works out its addresses while the kernel before it still runs, and then starts a load into every
// slot at once, and those of the epilogue too. Each block sends its sums to the blocks that own their rows, and those
// add them in the order of the ranks. The code is short, since a network fetches it anew for each layer.
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm90/send.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_shared/load.cuh"
#include "implicit_gemm/wgmma_shared/small_kernel.h"
#include "transform/pack.cuh"

namespace convprim::wgmma_shared {
namespace {

constexpr int kSmallThreads = 256;  // the first warpgroup multiplies, the second loads, and both finish

struct Tile {
  int first_row, first_column, tap;
};

// One step's loads, which one thread starts.
template <Pass kPass, int kColumns>
struct Step {
  static constexpr bool kReducesPixels = kPass == Pass::kBackwardFilter;
  int depth, tap = 0, offsets[kSpatialRank];
  Pixel start;

  DEVICE Step(const SmallParameters& parameters, const Tile& tile, int index)
      : depth(kReducesPixels ? kBlock * index
                             : min(kBlock * parameters.channel_blocks.peel(index), parameters.last_block)),
        start(parameters.pixels.run_pixel(kReducesPixels ? depth : tile.first_row)) {
    if (kReducesPixels) index = tile.tap;
#pragma unroll
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      const SmallAxis& axis = parameters.axes[i];
      const int own = axis.taps.peel(index);
      tap += axis.first_tap + own * axis.tap_step;
      offsets[i] = axis.first_offset + own * axis.dilation;
      start.at[i] = start.at[i] * axis.stride + axis.lower;
    }
  }

  DEVICE void load(const SmallParameters& parameters, const Tile& tile, uint32_t slot, uint32_t full) const {
    auto load_image = [&](uint32_t to, int channel) {
      load_im2col(to, parameters.image_map, parameters.im2col_rank, full, channel, start, offsets[0], offsets[1],
                  offsets[2], Receivers::kOwn);
    };
    if (kPass == Pass::kForward)
      tma_load(slot + kBoxBytes, parameters.matrix_map, full, {depth, tap, tile.first_column, 0});
    if (kReducesPixels) tma_load(slot, parameters.matrix_map, full, {tile.first_row, depth, 0, 0, 0});
    if (!kReducesPixels) load_image(slot, depth);
#pragma unroll
    for (int column = 0; kPass != Pass::kForward && column < kColumns; column += kBlock) {
      const uint32_t to = slot + kBoxBytes + column * kRowBytes;
      if (kReducesPixels) load_image(to, tile.first_column + column);
      if (!kReducesPixels) tma_load(to, parameters.matrix_map, full, {tile.first_column + column, tap, depth, 0});
    }
  }
};

// The head of shared memory.
struct Head {
  uint64_t full[kMostSmallSlots], empty[kMostSmallSlots], arrival;
  float2 terms[kSmallColumns[std::size(kSmallColumns) - 1]];  // each column's scale and bias
};
static_assert(sizeof(Head) <= kSmallHeadBytes);

template <class T, Pass kPass, int kCount>
DEVICE void multiply(float (&d)[1][kCount], const SmallParameters& parameters, const Head& head, uint32_t slots,
                     int first_step, int steps) {
  const int slot_count = parameters.slots, blocks = parameters.channel_blocks.value;
  const int half_block = kPass != Pass::kBackwardFilter && parameters.last_block % kBlock != 0 ? blocks - 1 : -1;
  constexpr bool kMnMajorA = kPass == Pass::kBackwardFilter, kMnMajorB = kPass != Pass::kForward;
  constexpr int kSlotBytes = (kBlock + 2 * kCount) * kRowBytes;
#pragma unroll 1
  for (int step = 0, slot = 0, phase = 0, block = parameters.channel_blocks.peel(first_step); step < steps; ++step) {
    barrier_wait(shared_address(head.full + slot), phase);
    const uint64_t a = shared_operand(slots + slot * kSlotBytes);
    const uint64_t b = shared_operand(slots + slot * kSlotBytes + kBoxBytes, 8 * kRowBytes, kMnMajorB ? kBoxBytes : 0);
    auto multiply_from = [&](auto first_slice) {
      wgmma_fence();
#pragma unroll
      for (int k = first_slice; k < 4; ++k)
        wgmma<T, kMnMajorA, kMnMajorB>(d[0], a + k * (kMnMajorA ? kRowBytes : 2), b + k * (kMnMajorB ? kRowBytes : 2),
                                       true);
      wgmma_commit();
    };
    block == half_block ? multiply_from(std::integral_constant<int, 2>())
                        : multiply_from(std::integral_constant<int, 0>());
    if (++block == blocks) block = 0;
    if (step + slot_count < steps) {
      wgmma_wait<0>();
      if (threadIdx.x % 32 == 31) barrier_arrive(shared_address(head.empty + slot));
    }
    if (++slot == slot_count) {
      slot = 0;
      phase ^= 1;
    }
  }
  wgmma_wait<0>();
  pin_sums(d);
}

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

// A filter's gradient has only alpha and beta, and may be float.
template <class Output>
DEVICE void store_gradient(const SmallParameters& parameters, int offset, float first, float second) {
  using Pair = gpu::Pack<Output, 2>;
  const Epilogue<float>& epilogue = parameters.epilogue;
  const Pair prior =
      Pair::load_if(epilogue.residual != nullptr, static_cast<const Output*>(epilogue.residual) + offset);
  const float values[] = {epilogue.alpha * first + epilogue.beta * prior[0],
                          epilogue.alpha * second + epilogue.beta * prior[1]};
  Pair::rounded(values).store(static_cast<Output*>(parameters.output) + offset);
}

template <class T, Pass kPass, int kColumns>
__global__ void __launch_bounds__(kSmallThreads, 2) convolve_small(const __grid_constant__ SmallParameters parameters) {
  extern __shared__ __align__(kSwizzlePeriod) uint8_t shared[];
  using Pair = typename Units<T>::Pair;
  constexpr bool kIsGradient = kPass == Pass::kBackwardFilter;
  constexpr int kSlotBytes = (kBlock + kColumns) * kRowBytes, kRowUnits = kColumns / 2;
  const int thread = int(threadIdx.x), warp = warp_index(), blocks = parameters.cluster.value;
  Tile tile{0, 0, int(blockIdx.x)};
  const int rank = parameters.cluster.peel(tile.tap);
  tile.first_column = parameters.column_tiles.peel(tile.tap) * parameters.column_step;
  tile.first_row = (kIsGradient ? parameters.row_tiles.peel(tile.tap) : tile.tap) * kBlock;
  const int first_step = parameters.cluster.quotient(parameters.steps * rank);
  const int steps = parameters.cluster.quotient(parameters.steps * (rank + 1)) - first_step;
  Head& head = *reinterpret_cast<Head*>(shared);
  const uint32_t arrival = shared_address(&head.arrival), slots = shared_address(shared) + kSmallHeadBytes;
  const int first_pair = rank * parameters.share.value;
  const int units = min(parameters.share.value, kRowPairs - first_pair) * kRowUnits;

  const int step_bytes = (kBlock + parameters.column_step) * kRowBytes, own_slot = thread % 32 * 4 + warp - 4;
  const bool loads = warp >= 4 && own_slot < min(steps, parameters.slots);
  const Step<kPass, kColumns> step(parameters, tile, first_step + own_slot);
  if (loads || thread == 0) {
    const uint32_t barrier = loads ? shared_address(head.full + own_slot) : arrival;
    barrier_init(barrier, 1);
    barrier_expect_bytes(barrier, loads ? step_bytes : blocks * units * int(sizeof(float4)));
    if (loads) barrier_init(shared_address(head.empty + own_slot), 4);
    barrier_init_fence();
    prefetch_map(loads ? parameters.image_map : parameters.matrix_map);
  }
  if (!kIsGradient && warp == 1) prefetch(parameters.lookahead);

  // All of a thread's units have the same columns.
  const int column = tile.first_column + thread % kRowUnits * 2;
  const int origin = column + (kIsGradient ? tile.tap * parameters.tap_stride : 0);
  const bool has_column = column < min(parameters.columns, tile.first_column + parameters.column_step);
  // Calls visit(half, offset) for the rows of a unit that exist.
  auto for_each_row = [&](int unit, auto visit) {
    const int pair = first_pair + unit / kRowUnits, row = tile.first_row + pair / 8 * 16 + pair % 8;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (unit < units && has_column && row + 8 * half < parameters.rows)
        visit(half, (row + 8 * half) * parameters.row_stride + origin);
  };
  const Epilogue<float> epilogue = parameters.epilogue;
  auto* const inbox = reinterpret_cast<float4*>(shared + parameters.inbox_at(kColumns));
  auto* const residuals = reinterpret_cast<Pair*>(shared + parameters.residual_at(kColumns));
  __syncthreads();
  if (blocks > 1) meet_cluster();
  follow_previous_kernel();

  if (loads) step.load(parameters, tile, slots + own_slot * kSlotBytes, shared_address(head.full + own_slot));
  __syncwarp();
  if (!kIsGradient && epilogue.residual != nullptr) {
#pragma unroll 1
    for (int unit = thread; unit < units; unit += kSmallThreads)
      for_each_row(unit, [&](int half, int offset) {
        copy_async<sizeof(Pair)>(shared_address(residuals + 2 * unit + half),
                                 static_cast<const T*>(epilogue.residual) + offset);
      });
  }
  commit_copies();
  if (const int own = kSmallThreads - 1 - thread; !kIsGradient && own < kColumns) {
    const int channel = min(tile.first_column + own, parameters.columns - 1);
    head.terms[own] = {epilogue.scale_of<T>(channel), epilogue.bias_of<T>(channel)};
  }

  if (warp < 4) {
    float d[1][kColumns / 2] = {};
    multiply<T, kPass>(d, parameters, head, slots, first_step, steps);
    int owner = thread / 4;
    const int pair = parameters.share.peel(owner);
    float4* const to = inbox + (rank * parameters.share.value + pair) * kRowUnits + thread % 4;
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const float4 unit{d[0][4 * j], d[0][4 * j + 1], d[0][4 * j + 2], d[0][4 * j + 3]};
      if (blocks > 1) send_to_block(owner, shared_address(to + 4 * j), arrival, unit);
      if (blocks == 1) to[4 * j] = unit;
    }
  } else if (steps > parameters.slots && warp < 4 + kRefillWarps && elect_one()) {
#pragma unroll 1
    for (int slot = warp - 4, phase = 0, later = parameters.slots + slot; later < steps; later += kRefillWarps) {
      const Step<kPass, kColumns> next(parameters, tile, first_step + later);
      barrier_wait(shared_address(head.empty + slot), phase);
      barrier_expect_bytes(shared_address(head.full + slot), step_bytes);
      next.load(parameters, tile, slots + slot * kSlotBytes, shared_address(head.full + slot));
      if ((slot += kRefillWarps) < parameters.slots) continue;
      slot -= parameters.slots;
      phase ^= 1;
    }
  }
  wait_for_copies<0>();
  __syncthreads();
  const float2 own_terms[] = {head.terms[column - tile.first_column], head.terms[column - tile.first_column + 1]};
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
    if (!kIsGradient)
      apply_epilogue(epilogue, Units<T>{sums, own_terms, {residuals + 2 * own[0], residuals + 2 * own[1]}});
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      for_each_row(first + i * kSmallThreads, [&](int half, int offset) {
        const float values[] = {sums[i][2 * half], sums[i][2 * half + 1]};
        if (!kIsGradient) return Pair::rounded(values).store(static_cast<T*>(parameters.output) + offset);
        (parameters.writes_floats ? store_gradient<float>(parameters, offset, values[0], values[1])
                                  : store_gradient<T>(parameters, offset, values[0], values[1]));
      });
  }
}

}  // namespace

void launch_small_kernel(Context& context, Pass pass, int size, DataType type, int blocks,
                         const SmallParameters& parameters) {
  with_index<3>(int(pass), [&](auto pass_index) {
    with_index<int(std::size(kSmallColumns))>(size, [&](auto index) {
      constexpr auto kPass = Pass(decltype(pass_index)::value);
      constexpr int kColumns = kSmallColumns[index];
      if constexpr (kPass == Pass::kForward || kColumns >= kBlock) {
        const int bytes = parameters.shared_bytes(kColumns, parameters.epilogue.residual != nullptr);
        launch(
            context,
            type == DataType::kHalf ? convolve_small<Half, kPass, kColumns> : convolve_small<Bfloat16, kPass, kColumns>,
            overlapping(dim3(blocks), kSmallThreads, bytes, parameters.cluster.value), parameters);
      }
    });
  });
}

}  // namespace convprim::wgmma_shared
