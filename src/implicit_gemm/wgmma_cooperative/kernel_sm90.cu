// A pass as a product of matrices that TMA loads, with all the consumers of a block on one tile.
//
// A layer of a few waves spends much of its time on filling and draining the card. Here each consumer warpgroup has 64
// of a tile's rows, so the first tile starts on all tensor cores and the last is stored by all warps. The rows are
// shared out in steps of 16, which fills the last wave. A block keeps its columns, and goes down the rows.
//
//   shared memory:  | barriers, terms | slots of rows | slots of columns | the warps' batches |
//
// Two more warps load (load.cuh). The blocks of a cluster may share their loads, or split the sum. In that case each
// warp's rows belong to one of the blocks, which adds the others' sums to its own in the order of their ranks.
#include <array>

#include "gpu/sm90/send.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_cooperative/load.cuh"
#include "implicit_gemm/wgmma_cooperative/store.cuh"

namespace convprim::wgmma_cooperative {
namespace {

using wgmma_shared::kSlice;

// A warp releases a slot in each block with which it has a split in common, and a lane arrives at each. Of four blocks,
// two that share no operand must hear of each other too, or one could get a lap ahead and arrive twice.
class Releases {
 public:
  template <Form kForm>
  DEVICE Releases(const Parameters& parameters, const Place<kForm>& place, const Ring& ring) {
    const int lane = int(threadIdx.x % 32);
    const int across = lane % 2, down = lane / 2;
    arrives_ = across < parameters.across.value && down < parameters.down.value;
    first_ = in_block(arrives_ ? rank_in_cluster(parameters, place.across ^ across, place.down ^ down, place.deep) : 0,
                      ring.empty(0));
  }

  DEVICE void release(int slot) const {
    if (arrives_ && slot >= 0) barrier_arrive_in_cluster(first_ + slot * Ring::kSlotBytes);
  }

 private:
  bool arrives_;
  uint32_t first_;
};

// A step of a ragged layer may hold channels of the pixels before and after, which must not even meet a zero of the
// filter. Each warp clears those in its own rows. `first` is the channel that starts the step.
DEVICE void clear_strangers(uint32_t rows, int first, int channels, int group) {
  first += lane() % 8 * kOctet;
  if (first < 0 || first + kOctet > channels) {
    auto half = [&](int i) { return unsigned(first + i) < unsigned(channels) ? 0xffffU : 0; };
    auto kept = [&](int word) { return half(2 * word) | half(2 * word + 1) << 16; };
#pragma unroll
    for (int i = 0; i < kWarpRows; i += 4) {
      const int row = int(threadIdx.x / 32 % 4) * kWarpRows + i + lane() / 8;
      uint4& vector = *in_shared<uint4>(rows + row * kRowBytes + (lane() ^ row) % 8 * kVectorBytes);
      vector = {vector.x & kept(0), vector.y & kept(1), vector.z & kept(2), vector.w & kept(3)};
    }
  }
  async_proxy_fence();
  sync_threads(kFirstConsumerBarrier + group);
}

template <class T, bool kMnMajorA, bool kMnMajorB, int kCount, Form kForm>
DEVICE void multiply(float (&d)[1][kCount], const Parameters& parameters, const Place<kForm>& place, uint32_t shared,
                     Ring& ring, const Releases& releases, int group) {
  const uint64_t rows = shared_operand(shared + kHeadBytes + group * kBoxBytes);
  const uint64_t columns = shared_operand(shared + parameters.columns_at, 8 * kRowBytes, kMnMajorB ? kBoxBytes : 0);
  const Phase& phase = place.phase_in(parameters);
  int step = place.first_step, previous = -1;
#pragma unroll 1
  do {
    const uint64_t a = moved_operand(rows, ring.slot * (parameters.row_bytes >> 4));
    const uint64_t b =
        moved_operand(columns, (parameters.resident ? step : ring.slot) * (parameters.column_bytes >> 4));
    auto multiply_slices = [&](int first, int count) {
      wgmma_fence();
#pragma unroll
      for (int k = first; k < first + count; ++k)
        wgmma<T, kMnMajorA, kMnMajorB>(d[0], moved_operand(a, k * (kMnMajorA ? kRowBytes : 2)),
                                       moved_operand(b, k * (kMnMajorB ? kRowBytes : 2)), k > 0 || previous >= 0);
      wgmma_commit();
    };
    ring.wait_full();
    if (kForm == Form::kScattered && parameters.residues.value > 1) {
      const int first = step * kBlock - place.row_shift;
      if (first < 0 || first + kBlock > parameters.row_channels)
        clear_strangers(shared + kHeadBytes + group * kBoxBytes + ring.slot * parameters.row_bytes, first,
                        parameters.row_channels, group);
    }
    if (kForm == Form::kGradient || __builtin_expect(step < phase.whole_steps, 1)) {
      multiply_slices(0, kBlock / kSlice);
    } else {  // a group of products cannot span a branch
      multiply_slices(0, 1);
      if (parameters.channels.short_size > kSlice) multiply_slices(1, 1);
      if (parameters.channels.short_size > 2 * kSlice) multiply_slices(2, 1);
    }
    wgmma_wait<1>();  // the step before has left its slot
    releases.release(previous);
    previous = ring.slot;
    ring.next();
  } while ((step += place.splits) < phase.steps);
  wgmma_wait<0>();
  pin_sums(d);
  releases.release(previous);
}

// An operand is MN-major where its tensor's contiguous axis is not the one that is summed.
template <Form kForm, class Sums, class... Arguments>
DEVICE void multiply_as(Sums& d, const Parameters& parameters, Arguments&&... arguments) {
  auto in_type = [&](auto zero) {
    using T = decltype(zero);
    if constexpr (kForm == Form::kGradient) {
      if (parameters.feed == Feed::kPlanes) return multiply<T, false, false>(d, parameters, arguments...);
      multiply<T, true, true>(d, parameters, arguments...);
    } else {
      if (parameters.is_backward) return multiply<T, kForm == Form::kPlanes, true>(d, parameters, arguments...);
      multiply<T, kForm == Form::kPlanes, false>(d, parameters, arguments...);
    }
  };
  if constexpr (kForm == Form::kGradient) {
    if (parameters.type == DataType::kFloat) return multiply<float, false, false>(d, parameters, arguments...);
  }
  parameters.type == DataType::kHalf ? in_type(Half{}) : in_type(Bfloat16{});
}

// Returns whether this warp has the totals. `inbox` is the memory of the warp that has them, in the block `owner`.
template <int kCount, Form kForm>
DEVICE bool add_across_cluster(float (&d)[kCount], const Parameters& parameters, const Place<kForm>& place, int owner,
                               uint32_t inbox, uint32_t arrival) {
  constexpr int kSumsBytes = sums_bytes(2 * kCount), kUnitBytes = 32 * sizeof(float4);
  inbox += threadIdx.x % 32 * sizeof(float4);
  meet_cluster();  // the slots are no longer read, and the producers have ended
  if (owner != place.deep) {
    const int rank = rank_in_cluster(parameters, place.across, place.down, owner);
    inbox += (place.deep - int(place.deep > owner)) * kSumsBytes;
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      send_to_block(rank, inbox + i / 4 * kUnitBytes, arrival, float4{d[i], d[i + 1], d[i + 2], d[i + 3]});
    return false;
  }
  barrier_wait(arrival, 0);
#pragma unroll 1
  for (int others = 1; others < parameters.deep.value; ++others, inbox += kSumsBytes)
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 unit = *in_shared<const float4>(inbox + i / 4 * kUnitBytes);
      d[i] += unit.x;
      d[i + 1] += unit.y;
      d[i + 2] += unit.z;
      d[i + 3] += unit.w;
    }
  return true;
}

template <int kWidth, Form kForm>
DEVICE void consume(const Parameters& parameters, const Place<kForm>& place, Head& head, Ring ring, int warp,
                    int warps) {
  constexpr bool kIsGradient = kForm == Form::kGradient;
  const uint32_t shared = uniform(shared_address(&head)), arrival = shared + offsetof(Head, arrival);
  const Releases releases(parameters, place, ring);
  int own = warp;
  const int owner = kForm != Form::kPlanes ? parameters.deep.peel(own) : 0;
  const int deep = kForm != Form::kPlanes ? parameters.deep.value : 1;
  const uint32_t memory = shared + parameters.staging_at + own * parameters.warp_bytes;
  Store<kWidth, kForm> store(parameters, place, head, warp, memory);
  if (threadIdx.x == 0 && deep > 1)
    barrier_expect_bytes(arrival,
                         parameters.deep.quotient(warps - place.deep + deep - 1) * (deep - 1) * sums_bytes(kWidth));
  follow_previous_kernel();  // any sooner, the small blocks of several layers would crowd some multiprocessors
  const Epilogue<float>& epilogue = parameters.epilogue;
#pragma unroll 1
  for (int i = int(threadIdx.x); i < kWidth; i += 32 * warps) {
    const int column = max(0, min(place.first_column + i, parameters.columns - 1));
    head.terms[i] = kIsGradient ? float2{epilogue.alpha, 0}
                                : float2{epilogue.scale_of<Half>(column), parameters.type == DataType::kHalf
                                                                              ? epilogue.bias_of<Half>(column)
                                                                              : epilogue.bias_of<Bfloat16>(column)};
  }
  sync_threads(kAllConsumersBarrier, 32 * warps);

  place.for_each_tile(parameters, [&](int first_row, bool /*is_first*/) CONVPRIM_INLINE {
    float d[1][kWidth / 2];
    multiply_as<kForm>(d, parameters, place, shared, ring, releases, warp / 4);
    if (deep > 1) {
      if (!add_across_cluster(d[0], parameters, place, owner, memory, arrival)) return;
    } else if (parameters.staging_is_ring) {
      sync_threads(kAllConsumersBarrier, 32 * warps);
    }
    store.store(d[0], first_row);
  });
  if (threadIdx.x % 32 == 0) wait_for_stores_to_read();
}

// A large block starts only when one of the previous kernel has ended, so the way to its first load is all lost time.
// The consumers therefore set up the barriers while the producers find their place.
template <int kWidth, Form kForm>
__global__ void __launch_bounds__(threads_of(most_consumers(kWidth)), 1)
    convolve_together(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Head& head = *reinterpret_cast<Head*>(shared);
  const int warp = warp_index(), warps = int(blockDim.x / 32) - 2;  // of the consumers
  const int sharers = parameters.across.value * parameters.down.value;
  const bool in_cluster = sharers * parameters.deep.value > 1;

  if (warp >= warps) {
    const bool loads_rows = warp == warps;
    const uint32_t start = uniform(shared_address(shared));  // or each step would work it out anew
    const Ring ring{start + uint32_t(offsetof(Head, ring)), parameters.slots, sharers > 1};
    if (in_cluster) arrive_in_cluster();
    if (elect_one()) prefetch_map(loads_rows ? parameters.row_maps[0] : parameters.column_maps[0][0]);
    const Place<kForm> place(parameters, kWidth);
    sync_threads(kSetUpBarrier, int(blockDim.x));
    if (in_cluster) wait_for_cluster();
    if (elect_one()) produce<kForm>(parameters, place, loads_rows, start, ring);
    return;
  }
  const Ring ring{shared_address(head.ring), parameters.slots};
  if (warp == warps - 1 && elect_one()) barrier_init(shared_address(&head.arrival), 1);
#pragma unroll 1
  for (int slot = warp; slot < ring.slots; slot += warps) {
    if (!elect_one()) continue;
    barrier_init(ring.full(slot), 1);
    barrier_init(ring.empty(slot), warps * sharers);
  }
  barrier_init_fence();
  __syncwarp();
  if (in_cluster) arrive_in_cluster();
  sync_threads(kSetUpBarrier, int(blockDim.x));
  const Place<kForm> place(parameters, kWidth);
  if (kForm != Form::kGradient && warp == 0) prefetch(parameters.lookahead);
  if (warp == 1 && elect_one()) {
    if (place.stores_by_tma(parameters)) prefetch_map(parameters.output_map);
    prefetch_short_maps(parameters.row_maps, parameters.channels);
    prefetch_short_maps(parameters.column_maps[0], parameters.tile_columns);
    if (kForm != Form::kGradient && parameters.channels.kinds() > 1) {
      prefetch_map(parameters.column_maps[1][0]);
      prefetch_short_maps(parameters.column_maps[1], parameters.tile_columns);
    }
  }
  __syncwarp();
  if (in_cluster) wait_for_cluster();
  consume<kWidth, kForm>(parameters, place, head, ring, warp, warps);
}

}  // namespace

void launch_kernel(Context& context, Form form, int width, int consumers, int blocks, int shared_bytes,
                   const Parameters& parameters) {
  const int cluster = parameters.across.value * parameters.down.value * parameters.deep.value;
  with_index<int(Form::kGradient) + 1>(int(form), [&](auto form_index) {
    with_index<int(std::size(kWidths))>(width, [&](auto index) {
      launch(context, convolve_together<kWidths[index], Form(decltype(form_index)::value)>,
             overlapping(dim3(blocks), threads_of(consumers), shared_bytes, cluster), parameters);
    });
  });
}

}  // namespace convprim::wgmma_cooperative
