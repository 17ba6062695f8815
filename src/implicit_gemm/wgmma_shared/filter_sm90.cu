// Backward-filter on wgmma, for half and bfloat16: dw[k][tap][c] = the sum over pixels of dy[pixel][k] x[pixel +
// tap][c].
//
// The first warpgroup fills a ring whose slots hold dy and x for one step of pixels. Pixels are the reduction, so a
// channels-last tensor is an MN-major operand just as TMA lands it, and a channels-first one is K-major.
// Each of the other warpgroups holds 64 filters by a few units. In a square tile a consumer's three taps are one wgmma
// over a single patch of x: the descriptor's blocks lie one tap apart.
#include <array>

#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_shared/filter_kernel.h"
#include "implicit_gemm/wgmma_shared/fragment.cuh"
#include "implicit_gemm/wgmma_shared/load.cuh"
#include "implicit_gemm/wgmma_shared/stream.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"
#include "transform/pack.cuh"

namespace convprim::wgmma_shared {
namespace {

template <int kSize>
struct Configuration {
  static constexpr FilterTile kTile = kFilterTiles[kSize];
  static constexpr int kUnits = kTile.units, kPixels = kTile.pixels, kFilters = kTile.filters();
  static constexpr int kConsumers = kTile.consumers, kThreads = 128 * (1 + kConsumers);
  static constexpr int kDyBytes = kTile.dy_bytes();
  static constexpr bool kSquare = kTile.square;
};

struct Item {
  int first_filter, first_unit, group, split;  // the filter counts within the group
  int output;                                  // the partial sum that it goes into
};

template <class C, class Body>
DEVICE void for_each_item(const FilterParameters& parameters, Body body) {
#pragma unroll 1
  for (int item = int(blockIdx.x); item < parameters.items; item += int(gridDim.x)) {
    const int adds = int(parameters.pairing == Pairing::kAdds);
    int index = item >> adds, unit_tile = 0;
    if (parameters.pairing == Pairing::kSharesDy) unit_tile = parameters.unit_tiles.peel(index);
    const int filter_tile = parameters.filter_tiles.peel(index);
    if (parameters.pairing != Pairing::kSharesDy) unit_tile = parameters.unit_tiles.peel(index);
    const int group = parameters.groups.peel(index);
    body(Item{filter_tile * C::kFilters, unit_tile * (C::kSquare ? 1 : C::kUnits), group, index << adds | (item & adds),
              index});
  }
}

// What TMA loads for each step of an item.
template <class C, int kCount>
DEVICE int step_bytes(const FilterParameters& parameters, const Item& item, const Unit (&units)[kCount]) {
  const int filters = min(parameters.filters.end - item.first_filter, C::kFilters);
  int channels = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) channels += max(parameters.channels.size_at(units[i].channel), 0);
  return 2 * ((parameters.dy_planes.vector == 0 ? filters * C::kPixels : 0) +
              (parameters.x_planes.vector == 0 ? channels * (C::kSquare ? parameters.patch_pixels : kBlock) : 0));
}

// Everything of a step that TMA loads.
template <class C, Pairing kPairing, int kCount>
DEVICE void load_by_map(const FilterParameters& parameters, uint32_t slots, const Ring& ring, int step,
                        const Item& item, const Unit (&units)[kCount]) {
  const uint32_t slot = slots + ring.slot * parameters.slot_bytes, full = ring.full(ring.slot);
  auto receivers = [&](Pairing shares) { return kPairing == shares ? ring.turn_in_pair() : Receivers::kOwn; };
  const bool loads_dy = parameters.dy_planes.vector == 0, loads_x = parameters.x_planes.vector == 0;
  Pixel start = parameters.steps.pixel(step, 0);
  if (loads_dy) {
    const Pixel at = C::kSquare ? start : Pixel{0, {0, 0, step * C::kPixels}};
#pragma unroll
    for (int i = 0; i < C::kFilters / kBlock; ++i)
      if (const int filter = item.first_filter + i * kBlock; i == 0 || filter < parameters.filters.end)
        tma_load(slot + i * kBoxBytes, parameters.dy_maps[parameters.filters.kind_at(filter)], full,
                 {item.group * parameters.group_filters + filter, at.at[2], at.at[1], at.at[0], at.n},
                 receivers(Pairing::kSharesDy));
  }
  if (!loads_x) return;
#pragma unroll
  for (int i = 0; i < kSpatialRank; ++i) start.at[i] = start.at[i] * parameters.stride[i] - parameters.pad[i];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i > 0 && units[i].channel >= parameters.channels.end) break;
    const CUtensorMap& map = parameters.x_maps[parameters.channels.kind_at(units[i].channel)];
    const TapBlock block = C::kSquare ? parameters.block : TapBlock{1, 1};
    const int d = units[i].tap[0] * parameters.dilation[0], h = units[i].tap[1] * block.height * parameters.dilation[1];
    const int w = units[i].tap[2] * block.width * parameters.dilation[2];
    const int channel = item.group * parameters.group_channels + units[i].channel;
    const uint32_t to = slot + C::kDyBytes + i * kBoxBytes;
    if constexpr (C::kSquare) {
      tma_load(to, map, full, {channel, start.at[2] + w, start.at[1] + h, start.at[0] + d, start.n},
               receivers(Pairing::kSharesX));
    } else {
      load_im2col(to, map, parameters.im2col_rank, full, channel, start, d, h, w, receivers(Pairing::kSharesX));
    }
  }
}

// One warp needs longer than a step to issue its loads, so the loaders take steps in turn. The ring has at least as
// many slots as there are of them, so none can get a lap ahead.
template <class C, Pairing kPairing>
DEVICE void produce_by_map(const FilterParameters& parameters, uint32_t slots, Ring ring, int loader) {
  int ready = parameters.streams.early_groups, wait = loader;
  for_each_item<C>(parameters, [&](const Item& item) {
    Unit units[C::kSquare ? 1 : C::kUnits];
#pragma unroll
    for (int i = 0; i < int(std::size(units)); ++i) units[i] = parameters.unit(item.first_unit + i);
    const int bytes = step_bytes<C>(parameters, item, units);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int step = item.split; step < int(parameters.steps.count); step += parameters.splits, ring.next()) {
      if (wait-- > 0) continue;
      wait = parameters.loaders - 1;
      __syncwarp();
      if (parameters.streams.boxes > 0) {
        const Pixel last = parameters.steps.pixel(step, C::kPixels - 1);
        const auto& [x, dy] = parameters.streams.inputs;
        wait_for_streams(parameters.streams, max(last_ticket(x, last), last_ticket(dy, last)), ready);
      }
      if (!elect_one()) continue;
      ring.acquire(bytes);
      load_by_map<C, kPairing>(parameters, slots, ring, step, item, units);
    }
  });
  __syncwarp();
  if (wait == parameters.loaders - 1) ring.drain();  // by the one that had the last step
}

// The plane warps take steps in turn too.
template <class C>
DEVICE void produce_by_planes(const FilterParameters& parameters, uint32_t slots, Ring ring, int warp) {
  int wait = warp;
  for_each_item<C>(parameters, [&](const Item& item) {
    const int filters = item.group * parameters.group_filters, channels = item.group * parameters.group_channels;
#pragma unroll 1
    for (int step = item.split; step < int(parameters.steps.count); step += parameters.splits, ring.next()) {
      if (wait-- > 0) continue;
      wait = kHelperWarps - 1;
      const uint32_t slot = slots + ring.slot * parameters.slot_bytes;
      ring.wait_empty();
#pragma unroll 1
      for (int column = 0; column < C::kPixels; column += kBlock)
        load_planes(slot + column * kRowBytes, parameters.dy_planes, parameters.steps, step, column,
                    filters + item.first_filter, filters + parameters.group_filters, C::kFilters);
      if (!C::kSquare && parameters.x_planes.vector > 0) {
        load_planes(slot + C::kDyBytes, parameters.x_planes, parameters.steps, step, 0,
                    channels + item.first_unit * kBlock, channels + parameters.group_channels, C::kUnits * kBlock);
      }
      barrier_arrive_after_copies(ring.full(ring.slot));
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its copies
}

// The bias's gradient. The items that have the same dy take its steps in turn, and the summing warps its pixels.
template <class C, class T>
DEVICE void sum_dy(const FilterParameters& parameters, uint32_t slots, Ring ring, int warp) {
  constexpr int kBoxes = C::kFilters / kBlock;
  const int octet = int(threadIdx.x % 8), turns = parameters.unit_tiles.value;
  for_each_item<C>(parameters, [&](const Item& item) {
    const int turn = item.first_unit / (C::kSquare ? 1 : C::kUnits);
    float sums[kBoxes][8] = {};
    int wait = turn;
#pragma unroll 1
    for (int step = item.split; step < int(parameters.steps.count); step += parameters.splits, ring.next()) {
      ring.wait_full();
      if (wait-- == 0) {
        wait = turns - 1;
#pragma unroll 2
        for (int pixel = int(threadIdx.x / 8); pixel < C::kPixels; pixel += 4 * kSumWarps) {
          const uint32_t address =
              slots + ring.slot * parameters.slot_bytes + pixel * kRowBytes + (octet ^ pixel % 8) * 16;
#pragma unroll
          for (int box = 0; box < kBoxes; ++box) {
            const auto values = gpu::Pack<T>::load(in_shared<const T>(address + box * kBoxBytes));
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[box][i] += values[i];
          }
        }
      }
      ring.release(ring.slot);
    }
    const int64_t part = (int64_t(item.split) * turns + turn) * kSumWarps + warp;
    float* const own = parameters.biases + (part * parameters.groups.value + item.group) * parameters.group_filters;
#pragma unroll
    for (int i = 0; i < 8 * kBoxes; ++i) {
      float sum = sums[i / 8][i % 8];
      sum += __shfl_xor_sync(~0U, sum, 8);
      sum += __shfl_xor_sync(~0U, sum, 16);
      const int filter = item.first_filter + i / 8 * kBlock + octet * 8 + i % 8;
      if (threadIdx.x % 32 < 8 && filter < parameters.group_filters) own[filter] = sum;
    }
  });
}

template <class C, class T, bool kDyPlanes, bool kXPlanes>
DEVICE void multiply(float (&d)[1][C::kUnits * kBlock / 2], const FilterParameters& parameters, int step,
                     uint32_t slots, Ring& ring, int group) {
  const int dy_offset = C::kSquare ? 0 : group * kBoxBytes;
  const int x_offset = C::kDyBytes + (C::kSquare ? group * parameters.consumer_bytes : 0);
  const int group_bytes = C::kSquare ? parameters.group_bytes : 8 * kRowBytes;
  const int unit_bytes = kXPlanes ? 0 : C::kSquare ? parameters.dilation[2] * kRowBytes : kBoxBytes;
  int previous = -1;
#pragma unroll 1
  do {  // no split is empty
    ring.wait_full();
    if constexpr (kDyPlanes || kXPlanes) async_proxy_fence();
    const uint32_t slot = slots + ring.slot * parameters.slot_bytes;
    const uint64_t a = shared_operand(slot + dy_offset), b = shared_operand(slot + x_offset, group_bytes, unit_bytes);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kPixels / 16; ++i) {
      const int dy_slice = kDyPlanes ? i / 4 * kBoxBytes + i % 4 * 32 : i * 16 * kRowBytes;
      const int x_slice = i * (kXPlanes ? 32 : 2 * group_bytes);
      wgmma<T, !kDyPlanes, !kXPlanes>(d[0], a + dy_slice / 16, b + (x_slice >> 4), i > 0 || previous >= 0);
    }
    wgmma_commit();
    wgmma_wait<1>();  // this step stays in flight, and the one before has left its slot
    if (previous >= 0) ring.release(previous);
    previous = ring.slot;
    ring.next();
  } while ((step += parameters.splits) < int(parameters.steps.count));
  wgmma_wait<0>();
  pin_sums(d);
  ring.release(previous);
}

template <class C, class T, class... Arguments>
DEVICE void multiply_as(const FilterParameters& parameters, Arguments&&... arguments) {
  if constexpr (!C::kSquare) {
    if (parameters.x_planes.vector > 0) return multiply<C, T, true, true>(arguments...);
  }
  if (parameters.dy_planes.vector > 0) return multiply<C, T, true, false>(arguments...);
  multiply<C, T, false, false>(arguments...);
}

template <class C>
DEVICE void fill_column_table(int* columns, const FilterParameters& parameters, const Item& item, int group) {
  sync_threads(1 + group);  // every warp has finished with the last item's table
#pragma unroll 1
  for (int column = int(threadIdx.x % 128); column < C::kUnits * kBlock; column += 128) {
    const Unit unit = parameters.unit(item.first_unit + (C::kSquare ? 0 : column / kBlock));
    Pixel tap{0, {unit.tap[0], unit.tap[1], unit.tap[2]}};
    if (C::kSquare) {
      const TapBlock& block = parameters.block;
      tap.at[1] = tap.at[1] * block.height + (block.is_line() ? 0 : group);
      tap.at[2] = tap.at[2] * block.width + (block.is_line() ? group * kSquareSide : 0) + column / kBlock;
    }
    const int channel = unit.channel + column % kBlock;
    const int offset =
        item.output * parameters.split_stride + parameters.output.offset(tap) + channel * parameters.output.strides[kC];
    columns[column] = parameters.output.contains(tap) && channel < parameters.group_channels ? offset : kNoOffset;
  }
  sync_threads(1 + group);
}

// Straight from the registers: a quad of lanes fills a sector.
template <int kCount>
DEVICE void store_partial_sums(const float (&d)[kCount], const Destination& destination, const int* columns,
                               int first_row, int end_row) {
  const int lane = int(threadIdx.x % 32), row = first_row + own_row();
  float* const upper = static_cast<float*>(destination.data) + int64_t(row) * destination.row_stride;
  float* const lower = upper + 8 * destination.row_stride;
#pragma unroll
  for (int j = 0; j < kCount / 4; ++j) {
    const int offset = columns[8 * j + lane % 4 * 2];
    if (offset != kNoOffset && row < end_row) *reinterpret_cast<float2*>(upper + offset) = {d[4 * j], d[4 * j + 1]};
    if (offset != kNoOffset && row + 8 < end_row)
      *reinterpret_cast<float2*>(lower + offset) = {d[4 * j + 2], d[4 * j + 3]};
  }
}

// The pixels of a square that overhang dy meet x with zeros. An input spoils its whole column.
template <int kCount>
DEVICE void mend_square(float (&d)[kCount], const FilterParameters& parameters, const int* columns, int first_row,
                        int end_row) {
  mend_sums<Half, Bfloat16>(
      parameters.plain, d, [](int i) { return i % 4 < 2; },
      [&](int i, int64_t(&at)[kRank]) {
        const int row = first_row + own_row() + i / 2 % 2 * 8,
                  offset = columns[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
        return offset != kNoOffset && row < end_row &&
               parameters.plain.locate(offset + row * parameters.destination.row_stride, at);
      });
}

// Consumers with even numbers get the totals in the pair's first block, and the others in the second. Returns whether
// this one has them.
template <int kCount>
DEVICE bool add_across_pair(float (&d)[kCount], uint32_t slots, int group) {
  const bool receives = (group ^ blockIdx.x) % 2 == 0;
  const uint32_t inbox = slots + (group / 2 * kCount / 4 * 128 + threadIdx.x % 128) * sizeof(float4);
  meet_cluster();  // the rings are no longer read
  if (!receives) {
    const uint32_t to = in_other_block(inbox);
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to + i * 128 * 4), "f"(d[i]),
                   "f"(d[i + 1]), "f"(d[i + 2]), "f"(d[i + 3])
                   : "memory");
  }
  sync_cluster();
  if (!receives) return false;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 other = *in_shared<const float4>(inbox + i * 128 * 4);
    d[i] += other.x;
    d[i + 1] += other.y;
    d[i + 2] += other.z;
    d[i + 3] += other.w;
  }
  return true;
}

template <class C>
DEVICE void consume(const FilterParameters& parameters, uint8_t* shared, uint32_t slots, Ring ring, int group) {
  int* const columns = reinterpret_cast<int*>(shared + kBarrierBytes + group * kTableBytes);
  uint8_t* const memory = shared + kHeadBytes + group * kBoxBytes;
  for_each_item<C>(parameters, [&](const Item& item) {
    fill_column_table<C>(columns, parameters, item, group);
    wait_for_previous_kernel();
    float d[1][C::kUnits * kBlock / 2];
    if (parameters.input_type == DataType::kHalf) {
      multiply_as<C, Half>(parameters, d, parameters, item.split, slots, ring, group);
    } else {
      multiply_as<C, Bfloat16>(parameters, d, parameters, item.split, slots, ring, group);
    }
    if (parameters.pairing == Pairing::kAdds && !add_across_pair(d[0], slots, group)) return;
    const int start = item.group * parameters.group_filters, end_row = start + parameters.group_filters;
    const int first_row = start + item.first_filter + (C::kSquare ? 0 : group * kBlock);
    if (parameters.destination.type == DataType::kFloat) {
      store_partial_sums(d[0], parameters.destination, columns, first_row, end_row);
    } else {
      if constexpr (C::kSquare) mend_square(d[0], parameters, columns, first_row, end_row);
      const Staging<Lines::kOfFilter> staging{
          parameters.destination, memory, kBoxBytes, columns, first_row, end_row, 1 + group};
      if (parameters.destination.epilogue.residual != nullptr) ResidualBatches<1, C::kUnits * kBlock>::start(staging);
      finish(d, staging);
      uint32_t words[1][C::kUnits * kBlock / 4];
      round_sums(words, d, parameters.destination.type);
      staging.store(words);
    }
  });
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) convolve_filter(const __grid_constant__ FilterParameters parameters) {
  extern __shared__ __align__(kSwizzlePeriod) uint8_t shared[];
  constexpr FilterTile kTile = C::kTile;
  const Pairing pairing = parameters.pairing;
  const Ring ring{shared_address(shared), parameters.slots,
                  pairing == Pairing::kSharesX || pairing == Pairing::kSharesDy};
  const uint32_t slots = shared_address(shared) + filter_fixed_bytes(kTile, parameters.streams.boxes > 0);
  const int warp = warp_index();
  const bool by_planes = parameters.dy_planes.vector > 0;

  if (warp == 0 && elect_one()) {
    if (parameters.x_planes.vector == 0) prefetch_map(parameters.x_maps[0]);
    if (!by_planes) prefetch_map(parameters.dy_maps[0]);
  }
  __syncwarp();
  ring.init(4 * C::kConsumers + (parameters.biases != nullptr ? kSumWarps : 0), by_planes ? 33 : 1);
  if (parameters.streams.boxes > 0)
    share_among_warps(kHelperWarps, [&](int i) { barrier_init(ring.end() + 8 * i, 1); });
  barrier_init_fence();
  __syncthreads();
  if (ring.is_shared) meet_cluster();
  allow_next_kernel();
  if (warp == 4 && elect_one()) {
    if (parameters.x_planes.vector == 0) prefetch_last_map(parameters.x_maps, parameters.channels);
    if (!by_planes) prefetch_last_map(parameters.dy_maps, parameters.filters);
  }
  // The loaders and the consumers work out their first item before they wait.
  if (warp < 4 - parameters.loaders) wait_for_previous_kernel();

  if (warp < 4) {
    shrink_registers<56>();
    if (const int loader = 3 - warp; loader < parameters.loaders) {
      const auto produce = [&](auto shares) { produce_by_map<C, shares.value>(parameters, slots, ring, loader); };
      if (pairing == Pairing::kSharesX) produce(std::integral_constant<Pairing, Pairing::kSharesX>());
      if (pairing == Pairing::kSharesDy) produce(std::integral_constant<Pairing, Pairing::kSharesDy>());
      if (!ring.is_shared) produce(std::integral_constant<Pairing, Pairing::kNone>());
    } else if (by_planes) {
      produce_by_planes<C>(parameters, slots, ring, warp);
    } else if (parameters.biases != nullptr) {
      parameters.input_type == DataType::kHalf ? sum_dy<C, Half>(parameters, slots, ring, warp)
                                               : sum_dy<C, Bfloat16>(parameters, slots, ring, warp);
    } else if (parameters.streams.boxes > 0) {
      copy_streams(parameters.streams, slots - (warp + 1) * kBoxBytes, ring.end() + 8 * warp);
    }
    if (pairing == Pairing::kAdds) {  // with add_across_pair
      sync_cluster();
      meet_cluster();
    }
  } else {
    grow_registers<C::kConsumers == 3 ? 152 : 224>();
    consume<C>(parameters, shared, slots, ring, warp / 4 - 1);
  }
}

template <size_t... kSizes>
auto kernel_of(int size, std::index_sequence<kSizes...> /*all*/) {
  constexpr void (*kKernels[])(FilterParameters) = {convolve_filter<Configuration<kSizes>>...};
  return kKernels[size];
}

}  // namespace

void launch_filter_kernel(Context& context, int size, int blocks, const FilterParameters& parameters) {
  const FilterTile& tile = kFilterTiles[size];
  const int shared_bytes =
      filter_fixed_bytes(tile, parameters.streams.boxes > 0) + parameters.slots * parameters.slot_bytes;
  launch(
      context, kernel_of(size, std::make_index_sequence<std::size(kFilterTiles)>()),
      overlapping(dim3(blocks), 128 * (1 + tile.consumers), shared_bytes, parameters.pairing == Pairing::kNone ? 1 : 2),
      parameters);
}

}  // namespace convprim::wgmma_shared
