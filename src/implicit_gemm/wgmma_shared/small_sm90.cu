// Any pass of a layer whose time is latency: half and bfloat16, channels last.
//
// A block has one tile, or the blocks of a cluster split its reduction, often so far that each has room for all its
// operands. A block works out its addresses while the kernel before it still runs, and then starts a load into every
// slot at once, and those of the epilogue too. Each block sends its sums to the blocks that own their rows, and those
// add them in the order of the ranks. The code is short, since a network fetches it anew for each layer.
//
// The compiler would move each address's arithmetic down to its use, which is behind a wait. settled() keeps it ahead.

#include <array>

#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm90/pipeline.cuh"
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
template <Pass kPass, int kColumns, int kKinds>
struct Step {
  static constexpr bool kReducesPixels = kPass == Pass::kBackwardFilter;
  int depth;
  Pixel start;
  Tap tap;
  int boxes = ceil_div(kColumns, kBlock);  // of the columns
  int image_kind = 0, matrix_kind = 0;     // of the last box; the second has a bit for each axis
  int bytes;

  DEVICE Step(const SmallParameters& parameters, const Tile& tile, int index)
      : depth(kBlock * (kReducesPixels ? index : parameters.channel_blocks.peel(index))),
        start(parameters.windows.start(kReducesPixels ? depth : tile.first_row)) {
    if (kReducesPixels) index = tile.tap;
    tap = parameters.windows.peel_tap(index);
    bytes = (kBlock + parameters.column_step) * kRowBytes;
    if constexpr (kKinds > 1) shorten(parameters, tile);
  }

  DEVICE void shorten(const SmallParameters& parameters, const Tile& tile) {
    const BoxCut &channels = parameters.image_channels, &outputs = parameters.outputs;
    const int columns = kPass == Pass::kForward
                            ? parameters.column_step
                            : min((kReducesPixels ? channels : outputs).end - tile.first_column, kColumns);
    boxes = kPass != Pass::kForward && kColumns > kBlock && columns > kBlock ? 2 : 1;
    const int last_column = tile.first_column + (boxes - 1) * kBlock;
    image_kind = channels.kind_at(kReducesPixels ? last_column : depth);
    matrix_kind = kReducesPixels
                      ? outputs.kind_at(tile.first_row)
                      : kBoxKinds * image_kind + (kPass == Pass::kForward ? 0 : outputs.kind_at(last_column));
    bytes = kReducesPixels ? (outputs.size_at(tile.first_row) + columns) * kRowBytes
                           : (kBlock + columns) * 2 * channels.size_at(depth);
  }

  static DEVICE const CUtensorMap& matrix_map(const SmallMaps<kKinds>& maps, unsigned kind) {
    return maps.matrix[kind / kKinds][kind % kKinds];
  }

  // By a whole warp.
  DEVICE void settle() {
    for (int* value : {&depth, &tap.index, &start.n}) *value = settled(*value);
    if constexpr (kKinds > 1) {
      for (int* value : {&image_kind, &matrix_kind}) *value = settled(*value);
    }
#pragma unroll
    for (int i = 0; i < kSpatialRank; ++i) {
      tap.offsets[i] = settled(tap.offsets[i]);
      start.at[i] = settled(start.at[i]);
    }
  }

  DEVICE void load(const SmallParameters& parameters, const SmallMaps<kKinds>& maps, const Tile& tile, uint32_t slot,
                   uint32_t full) const {
    auto load_image = [&](uint32_t to, int channel, int kind) {
      load_im2col(to, maps.image[kind], parameters.windows.im2col_rank, full, channel, start, tap.offsets[0],
                  tap.offsets[1], tap.offsets[2], Receivers::kOwn);
    };
    const CUtensorMap& map = matrix_map(maps, matrix_kind);
    if (kPass == Pass::kForward) tma_load(slot + kBoxBytes, map, full, {depth, tap.index, tile.first_column, 0});
    if (kReducesPixels) tma_load(slot, map, full, {tile.first_row, depth});
    if (!kReducesPixels) load_image(slot, depth, image_kind);
#pragma unroll
    for (int box = 0; kPass != Pass::kForward && box < kColumns / kBlock && box < boxes; ++box) {
      const uint32_t to = slot + (1 + box) * kBoxBytes;
      const int first = tile.first_column + box * kBlock, mask = box + 1 == boxes ? ~0 : ~1;
      if (kReducesPixels) load_image(to, first, image_kind & mask);
      if (!kReducesPixels) tma_load(to, matrix_map(maps, matrix_kind & mask), full, {first, tap.index, depth, 0});
    }
  }
};

// The head of shared memory.
struct Head {
  uint64_t full[kMostSmallSlots], empty[kMostSmallSlots], arrival;
  float2 terms[kSmallColumns[std::size(kSmallColumns) - 1]];  // each column's scale and bias
};
static_assert(sizeof(Head) <= kSmallHeadBytes);

// So many slices from `first` on.
template <class T, Pass kPass, int kSlices, int kCount>
DEVICE void multiply_slices(float (&d)[kCount], uint32_t slot, int first = 0) {
  constexpr bool kMnMajorA = kPass == Pass::kBackwardFilter, kMnMajorB = kPass != Pass::kForward;
  const uint64_t a = shared_operand(slot),
                 b = shared_operand(slot + kBoxBytes, 8 * kRowBytes, kMnMajorB ? kBoxBytes : 0);
  wgmma_fence();
#pragma unroll
  for (int k = first; k < first + kSlices; ++k)
    wgmma<T, kMnMajorA, kMnMajorB>(d, a + k * (kMnMajorA ? kRowBytes : 2), b + k * (kMnMajorB ? kRowBytes : 2), true);
  wgmma_commit();
}

// `head` is the address of shared memory. A step's products take less time than a few branches, so the usual case,
// with a slot for each step and whole blocks of channels, has a loop without them.
template <class T, Pass kPass, int kKinds, int kCount>
DEVICE void multiply(float (&d)[1][kCount], const SmallParameters& parameters, uint32_t head, int first_step,
                     int steps) {
  constexpr int kSlotBytes = (kBlock + 2 * kCount) * kRowBytes;
  const int slot_count = parameters.slots, blocks = parameters.channel_blocks.value;
  const int short_size = kKinds == 1 || kPass == Pass::kBackwardFilter ? 0 : parameters.image_channels.short_size;
  const uint32_t full = head + offsetof(Head, full), empty = head + offsetof(Head, empty),
                 slots = head + kSmallHeadBytes;
  if (__builtin_expect(steps <= slot_count && short_size == 0, 1)) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      barrier_wait(full + step * sizeof(uint64_t), 0);
      multiply_slices<T, kPass, kBlock / kSlice>(d[0], slots + step * kSlotBytes);
    }
  } else {
#pragma unroll 1
    for (int step = 0, slot = 0, phase = 0, block = parameters.channel_blocks.peel(first_step); step < steps; ++step) {
      barrier_wait(full + slot * sizeof(uint64_t), phase);
      if (short_size > 0 && block == blocks - 1) {
#pragma unroll 1
        for (int slice = 0; slice * kSlice < short_size; ++slice)
          multiply_slices<T, kPass, 1>(d[0], slots + slot * kSlotBytes, slice);
      } else {
        multiply_slices<T, kPass, kBlock / kSlice>(d[0], slots + slot * kSlotBytes);
      }
      if (++block == blocks) block = 0;
      if (step + slot_count < steps) {
        wgmma_wait<0>();
        if (threadIdx.x % 32 == 31) barrier_arrive(empty + slot * sizeof(uint64_t));
      }
      if (++slot == slot_count) {
        slot = 0;
        phase ^= 1;
      }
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
    return __builtin_expect(!activation.is_piecewise_linear(), 0) && activate_if_smooth<T>(activation, sums);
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

template <class T, Pass kPass, int kColumns, int kKinds>
__global__ void __launch_bounds__(kSmallThreads, 2)
    convolve_small(const __grid_constant__ SmallParameters parameters, const __grid_constant__ SmallMaps<kKinds> maps) {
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
  const uint32_t base = uniform(shared_address(shared));
  const uint32_t arrival = base + offsetof(Head, arrival), slots = base + kSmallHeadBytes;
  const int first_pair = rank * parameters.share.value;
  const int units = min(parameters.share.value, kRowPairs - first_pair) * kRowUnits;

  const int own_slot = thread % 32 * 4 + warp - 4;
  const bool loads = warp >= 4 && own_slot < min(steps, parameters.slots);
  Step<kPass, kColumns, kKinds> step(parameters, tile, first_step + own_slot);
  step.settle();
  const uint32_t own_full = settled(shared_address(head.full + own_slot)),
                 own_memory = settled(slots + own_slot * kSlotBytes);
  if (loads || thread == 0) {
    const uint32_t barrier = loads ? own_full : arrival;
    barrier_init(barrier, 1);
    barrier_expect_bytes(barrier, loads ? step.bytes : blocks * units * int(sizeof(float4)));
    if (loads) barrier_init(shared_address(head.empty + own_slot), 4);
    barrier_init_fence();
    prefetch_map(loads ? maps.image[step.image_kind] : maps.matrix[0][0]);
    if (loads && step.matrix_kind > 0) prefetch_map(step.matrix_map(maps, step.matrix_kind));
  }
  if (!kIsGradient && warp == 1) prefetch(parameters.lookahead);

  // All of a thread's units have the same columns.
  const int column = tile.first_column + thread % kRowUnits * 2;
  const int origin = column + (kIsGradient ? tile.tap * parameters.tap_stride : 0);
  const bool has_column = column < min(parameters.columns, tile.first_column + parameters.column_step);
  // Of one of a unit's two rows, or kNoOffset.
  auto offset_of = [&](int unit, int half) {
    const unsigned pair = first_pair + unsigned(unit) / kRowUnits;
    const int row = tile.first_row + int(pair / 8 * 16 + pair % 8) + 8 * half;
    return unit < units && has_column && row < parameters.rows ? row * parameters.row_stride + origin : kNoOffset;
  };
  constexpr int kCount = Units<T>::kCount;
  int offsets[kCount][2];
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i)
    offsets[i / 2][i % 2] = settled(offset_of(thread + i / 2 * kSmallThreads, i % 2));
  const Epilogue<float> epilogue = parameters.epilogue;
  const uint32_t inbox = uniform(base + parameters.inbox_at(kColumns)),
                 residuals = uniform(base + parameters.residual_at(kColumns));
  const uint32_t share_bytes = uniform(parameters.share.value * kRowUnits * sizeof(float4));
  int owner = thread / 4;
  const int pair = parameters.share.peel(owner);
  const uint32_t outbox = settled(inbox + rank * share_bytes + (pair * kRowUnits + thread % 4) * sizeof(float4));
  owner = settled(owner);
  __syncthreads();
  if (blocks > 1) meet_cluster();
  follow_previous_kernel();

  if (loads) step.load(parameters, maps, tile, own_memory, own_full);
  __syncwarp();
  if (!kIsGradient && epilogue.residual != nullptr) {
#pragma unroll 1
    for (int unit = thread; unit < units; unit += kSmallThreads)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (const int offset = offset_of(unit, half); offset != kNoOffset)
          copy_async<sizeof(Pair)>(residuals + (2 * unit + half) * sizeof(Pair),
                                   static_cast<const T*>(epilogue.residual) + offset);
  }
  commit_copies();
  if (const int own = kSmallThreads - 1 - thread; !kIsGradient && own < kColumns) {
    const int channel = min(tile.first_column + own, parameters.columns - 1);
    head.terms[own] = {epilogue.scale_of<T>(channel), epilogue.bias_of<T>(channel)};
  }

  if (warp < 4) {
    float d[1][kColumns / 2] = {};
    multiply<T, kPass, kKinds>(d, parameters, base, first_step, steps);
    auto for_each_unit = [&](auto put) {
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j)
        put(outbox + 4 * j * sizeof(float4), float4{d[0][4 * j], d[0][4 * j + 1], d[0][4 * j + 2], d[0][4 * j + 3]});
    };
    if (blocks > 1) {
      for_each_unit([&](uint32_t to, const float4& unit) { send_to_block(owner, to, arrival, unit); });
    } else {
      for_each_unit([](uint32_t to, const float4& unit) { store_shared_vector(to, bit_cast<uint4>(unit)); });
    }
  } else if (steps > parameters.slots && warp < 4 + kRefillWarps && elect_one()) {
#pragma unroll 1
    for (int slot = warp - 4, phase = 0, later = parameters.slots + slot; later < steps; later += kRefillWarps) {
      const Step<kPass, kColumns, kKinds> next(parameters, tile, first_step + later);
      barrier_wait(shared_address(head.empty + slot), phase);
      barrier_expect_bytes(shared_address(head.full + slot), next.bytes);
      next.load(parameters, maps, tile, slots + slot * kSlotBytes, shared_address(head.full + slot));
      slot += kRefillWarps;
      if (slot < parameters.slots) continue;
      slot -= parameters.slots;
      phase ^= 1;
    }
  }
  wait_for_copies<0>();
  __syncthreads();
  const float2 own_terms[] = {head.terms[column - tile.first_column], head.terms[column - tile.first_column + 1]};
  if (blocks > 1) barrier_wait(arrival, 0);

#pragma unroll 1
  for (int first = thread; first < units;) {
    const int own[kCount] = {first, first + kSmallThreads < units ? first + kSmallThreads : first};
    float sums[kCount][4] = {};
#pragma unroll
    for (int from = 0; from < kMostSmallCluster; ++from) {
      if (from > 0 && from % 2 == 0 && from >= blocks) break;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float4 unit{};
        if (from == 0 || from < blocks) unit = *in_shared<float4>(inbox + from * share_bytes + own[i] * sizeof(float4));
        sums[i][0] += unit.x;
        sums[i][1] += unit.y;
        sums[i][2] += unit.z;
        sums[i][3] += unit.w;
      }
    }
    const Pair* const added = in_shared<Pair>(residuals);
    if (!kIsGradient) apply_epilogue(epilogue, Units<T>{sums, own_terms, {added + 2 * own[0], added + 2 * own[1]}});
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int offset = offsets[i / 2][i % 2];
      const float values[] = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
      if (offset == kNoOffset) continue;
      if (!kIsGradient) {
        Pair::rounded(values).store(static_cast<T*>(parameters.output) + offset);
      } else if (parameters.writes_floats) {
        store_gradient<float>(parameters, offset, values[0], values[1]);
      } else {
        store_gradient<T>(parameters, offset, values[0], values[1]);
      }
    }
    first += kCount * kSmallThreads;
    if (first >= units) return;
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) offsets[i / 2][i % 2] = offset_of(first + i / 2 * kSmallThreads, i % 2);
  }
}

template <int kKinds>
void launch_with_maps(Context& context, Pass pass, int size, DataType type, int blocks,
                      const SmallParameters& parameters, const SmallMaps<kKinds>& maps) {
  with_index<3>(int(pass), [&](auto pass_index) {
    with_index<int(std::size(kSmallColumns))>(size, [&](auto index) {
      constexpr auto kPass = Pass(decltype(pass_index)::value);
      constexpr int kColumns = kSmallColumns[index];
      if constexpr (kPass == Pass::kForward || kColumns >= kBlock) {
        const int bytes = parameters.shared_bytes(kColumns, parameters.epilogue.residual != nullptr);
        launch(context,
               type == DataType::kHalf ? convolve_small<Half, kPass, kColumns, kKinds>
                                       : convolve_small<Bfloat16, kPass, kColumns, kKinds>,
               overlapping(dim3(blocks), kSmallThreads, bytes, parameters.cluster.value), parameters, maps);
      }
    });
  });
}

}  // namespace

void launch_small_kernel(Context& context, Pass pass, int size, DataType type, int blocks,
                         const SmallParameters& parameters, const SmallMaps<kBoxKinds>& maps) {
  if (parameters.has_short_boxes()) return launch_with_maps(context, pass, size, type, blocks, parameters, maps);
  launch_with_maps(context, pass, size, type, blocks, parameters, SmallMaps<1>{{maps.image[0]}, {{maps.matrix[0][0]}}});
}

}  // namespace convprim::wgmma_shared
