// The producers of data_pipeline.cuh. An element of their tensor maps has kWords 16-bit words.
//
// Whatever a producer does between a slot's release and its load delays that load, so its inner loops have no choices
// left to make.
#pragma once
#include "implicit_gemm/wgmma_shared/data_tiles.cuh"
#include "implicit_gemm/wgmma_shared/load.cuh"
#include "implicit_gemm/wgmma_shared/stream.cuh"

namespace convprim::wgmma_shared {

// Calls body(d, channel) for each tap along D and each block of channels: the outer order of the reduction.
template <class Body>
DEVICE void for_each_plane(const DataParameters& parameters, const Work& work, Body body) {
  if (work.taps[1].count == 0 || work.taps[2].count == 0) return;
#pragma unroll 1
  for (int d = 0; d < work.taps[0].count; ++d)
#pragma unroll 1
    for (int channel = 0; channel < parameters.group_channels; channel += kBlock) body(d, channel);
}

// The same order in legs, which are steps along one axis with one kind of box. They go along W if that has several
// taps, or else along H, or else through the channels.
struct Legs {
  int h_step, w_step, channel_step;

  DEVICE explicit Legs(const Work& work)
      : h_step(int(work.taps[2].count == 1 && work.taps[1].count > 1)),
        w_step(int(work.taps[2].count > 1)),
        channel_step(kBlock * (1 - h_step - w_step)) {}

  // Calls body(d, h, channel, steps).
  template <class Body>
  DEVICE void for_each(const DataParameters& parameters, const Work& work, Body body) const {
    const int taps = work.taps[1].count * work.taps[2].count, rows = w_step != 0 ? work.taps[1].count : 1;
    const int along = w_step != 0 ? work.taps[2].count : taps;
    if (taps == 0) return;
#pragma unroll 1
    for (int d = 0; d < work.taps[0].count; ++d) {
      int channel = 0;
#pragma unroll 1
      do {
        const int blocks = taps == 1 ? max(int(unsigned(parameters.channels.end - channel) / kBlock), 1) : 1;
        int h = 0;
#pragma unroll 1
        do {
          body(d, h, channel, along * blocks);
        } while (++h < rows);
        channel += blocks * kBlock;
      } while (channel < parameters.group_channels);
    }
  }
};

// Calls step(receivers) so many times, as it moves along the ring. The blocks of a pair take turns at loading what they
// share, and the other one only expects it.
template <class Step>
DEVICE void walk_leg(Ring& ring, int steps, bool shares, Step step) {
  auto walk = [&](auto receivers) {
#pragma unroll 1
    do {
      step(receivers());
      ring.next();
    } while (--steps > 0);
  };
  shares ? walk([&] { return ring.turn_in_pair(); }) : walk([] { return Receivers::kOwn; });
}

// By one thread. A patch that still `needs_padding` signals its slot's landing.
template <int kWords>
DEVICE void load_patches(const DataParameters& parameters, const Work& work, uint32_t patches, Ring& ring,
                         bool needs_padding) {
  const Schedule& schedule = parameters.schedule;
  const TapAxis* tap_axes = schedule.tap_axes;
  Pixel start = schedule.tiles.pixel(work.pixel_tile, 0);
#pragma unroll
  for (int i = 0; i < kSpatialRank; ++i) start.at[i] = start.at[i] * tap_axes[i].stride + tap_axes[i].lower;
  const int first_channel = work.group * parameters.group_channels, slot_bytes = parameters.patch_slot_bytes;
  const uint32_t landing = needs_padding ? landing_of(ring, 0) - ring.full(0) : 0;
  auto depth_of = [&](int d) { return work.taps[0].first_offset + d * tap_axes[0].dilation; };
  auto map_of = [&](int channel) { return parameters.input_maps + parameters.channels.kind_at(channel); };
  const Legs legs(work);
  const int h_step = legs.h_step * tap_axes[1].dilation, w_step = legs.w_step * tap_axes[2].dilation;
  wait_for_previous_kernel();
  if (parameters.has_halo) {
    return for_each_plane(parameters, work, [&](int d, int channel) {
      tma_load(patches + ring.slot * slot_bytes, *map_of(channel), ring.acquire(parameters.patch_bytes(channel)),
               {(first_channel + channel) / kWords, start.at[2], start.at[1], start.at[0] + depth_of(d), start.n});
      ring.next();
    });
  }
  legs.for_each(parameters, work, [&](int d, int row, int channel, int steps) {
    const CUtensorMap& map = *map_of(channel);
    const int bytes = parameters.patch_bytes(channel), depth = depth_of(d);
    int h = work.taps[1].first_offset + row * tap_axes[1].dilation, w = work.taps[2].first_offset;
    channel = (first_channel + channel) / kWords;
    with_im2col_rank(parameters.im2col_rank, [&](auto rank) {
      walk_leg(ring, steps, schedule.shared == Shared::kPatches, [&](Receivers receivers) {
        const uint32_t barrier = ring.full(ring.slot) + landing;
        ring.wait_empty();
        barrier_expect_bytes(barrier, bytes);
        load_im2col(patches + ring.slot * slot_bytes, map, rank, barrier, channel, start, depth, h, w, receivers);
        channel += legs.channel_step / kWords;
        h += h_step;
        w += w_step;
      });
    });
  });
}

// By a whole warp, all of which is needed only to wait for a stream.
template <int kWords, bool kMayStream>
DEVICE void produce_patches(const DataParameters& parameters, uint32_t patches, Ring ring, bool needs_padding) {
  const Schedule& schedule = parameters.schedule;
  int ready = parameters.streams.early_groups;
  if (!kMayStream && !elect_one()) return;
  for_each_tile(schedule, [&](int item, int phase) {
    const Work work = schedule.work(item, phase);
    if constexpr (kMayStream) {
      __syncwarp();
      if (parameters.streams.boxes > 0) {
        wait_for_previous_kernel();
        const Pixel last = schedule.tiles.pixel(work.pixel_tile, schedule.tiles.pixels - 1);
        wait_for_streams(parameters.streams, last_ticket(parameters.streams.inputs[0], last), ready);
      }
      if (!elect_one()) return;  // always the same lane, which alone moves along the ring
    }
    load_patches<kWords>(parameters, work, patches, ring, needs_padding);
  });
  if (kMayStream) __syncwarp();
  if (!kMayStream || elect_one()) ring.drain();
}

// A filter of one tap over a channels-first input. Each warp loads one box of 64 pixels.
DEVICE void produce_planes(const DataParameters& parameters, uint32_t patches, Ring ring, int warp) {
  const Schedule& schedule = parameters.schedule;
  for_each_tile(schedule, [&](int item, int phase) {
    const Work work = schedule.work(item, phase);
    const int first = work.group * parameters.group_channels;
    for_each_plane(parameters, work, [&](int, int channel) {
      ring.wait_empty();
      load_planes(patches + ring.slot * parameters.patch_slot_bytes + warp * kBoxBytes, parameters.planes,
                  schedule.tiles, work.pixel_tile, warp * kBlock, first + channel, first + parameters.group_channels,
                  kBlock);
      barrier_arrive_after_copies(ring.full(ring.slot));
      ring.next();
    });
  });
  asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its copies
}

// What a single thread does beside loading the filters. RunEdges, of data_padding.cuh, has a whole warp do more.
struct NoEdges {
  DEVICE bool loads_filters() const { return true; }
  DEVICE void find(const Work& /*work*/) {}
  DEVICE void fill(const Ring& /*ring*/, int /*channel*/, int /*d*/, int /*h*/, int /*w*/) {}
};

// The map is (C, taps, K, groups) in both passes. Backward-data reads the same boxes as an MN-major operand.
template <int kBlocks, bool kMayPair, int kWords, class Edges = NoEdges>
DEVICE void produce_filters(const DataParameters& parameters, uint32_t filters, Ring ring, Edges edges = {}) {
  constexpr bool kMayTranspose = !kMayPair && std::is_same_v<Edges, NoEdges>;
  constexpr int kSlotBytes = kBlocks * kBoxBytes;
  const Schedule& schedule = parameters.schedule;
  const TapAxis* tap_axes = schedule.tap_axes;
  for_each_tile(schedule, [&](int item, int phase) {
    const bool is_there = parameters.resident && item != int(blockIdx.x);
    if (is_there && parameters.has_halo) return;
    const Work work = schedule.work(item, phase);
    const Legs legs(work);
    const int first_tap = work.taps[0].first_tap + work.taps[1].first_tap + work.taps[2].first_tap;
    const int tap_step = legs.h_step * tap_axes[1].tap_step + legs.w_step * tap_axes[2].tap_step;
    const int count = min(parameters.filters.end - work.first_filter, kBlocks * kBlock);
    const int last_box = kMayTranspose && kBlocks > 1 && parameters.backward ? int(unsigned(count - 1) / kBlock) : 0;
    const int last_filter = work.first_filter + last_box * kBlock, last_kind = parameters.filters.kind_at(last_filter);
    // A resident filter has a slot for each step, however short the ring of barriers is.
    const uint32_t end = filters + (parameters.resident ? kMostStepSlots : ring.slots) * kSlotBytes;
    uint32_t slot = filters + (parameters.resident ? 0 : ring.slot) * kSlotBytes;
    edges.find(work);
    wait_for_previous_kernel();
    legs.for_each(parameters, work, [&](int d, int h, int channel, int steps) {
      const CUtensorMap* const maps = parameters.filter_maps[parameters.channels.kind_at(channel)];
      const CUtensorMap& last_map = maps[last_kind];
      const int bytes = is_there ? 0 : count * 2 * parameters.channels.size_at(channel);
      int tap = first_tap + d * tap_axes[0].tap_step + h * tap_axes[1].tap_step, w = 0;
      auto walk = [&](bool shares, auto load) {
        walk_leg(ring, steps, shares, [&](Receivers receivers) {
          if (edges.loads_filters()) load(ring.acquire(bytes), receivers);
          edges.fill(ring, channel + work.group * parameters.group_channels, d, h, w);
          slot = slot + kSlotBytes == end ? filters : slot + kSlotBytes;
          tap += tap_step;
          channel += legs.channel_step;
          h += legs.h_step;
          w += legs.w_step;
        });
      };
      const bool shares = schedule.shared == Shared::kFilters;
      auto load_forward = [&](uint32_t full, Receivers receivers) {
        tma_load(slot, last_map, full, {channel, tap, work.first_filter, work.group}, receivers);
      };
      if constexpr (!std::is_same_v<Edges, NoEdges>) {  // waits for each patch anyway, so one loop serves
        walk(false, [&](uint32_t full, Receivers) {
          if (!is_there) load_forward(full, shares ? ring.turn_in_pair() : Receivers::kOwn);
        });
      } else if (is_there) {
        walk(false, [](uint32_t, Receivers) {});
      } else if (kMayPair && parameters.pairs_filters) {
        const int first = (work.group * parameters.group_filters + work.first_filter) / 16;
        walk(shares, [&](uint32_t full, Receivers receivers) {
          tma_load(slot, last_map, full, {int(unsigned(channel) / kWords), 0, 0, first, tap}, receivers);
        });
      } else if (kMayTranspose && parameters.backward) {
        walk(shares, [&](uint32_t full, Receivers receivers) {
          if (receivers == Receivers::kNone) return;
          tma_load(slot + last_box * kBoxBytes, last_map, full, {last_filter, tap, channel, work.group}, receivers);
#pragma unroll
          for (int m = 0; m < kBlocks - 1; ++m)
            if (m < last_box)
              tma_load(slot + m * kBoxBytes, maps[0], full, {work.first_filter + m * kBlock, tap, channel, work.group},
                       receivers);
        });
      } else {
        walk(shares, load_forward);
      }
    });
  });
  ring.drain();
}

}  // namespace convprim::wgmma_shared
