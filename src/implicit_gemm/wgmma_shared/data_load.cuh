// The producers of data_pipeline.cuh. An element of their tensor maps has kWords 16-bit words.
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
    for (int channel = 0; channel < parameters.group_channels; channel += kBlock)
      body(d, min(channel, parameters.last_block));
}

// The blocks of a pair take turns at loading what they share.
DEVICE Receivers receivers_of(Shared operand, const Schedule& schedule, const Ring& ring) {
  return schedule.shared == operand ? ring.turn_in_pair() : Receivers::kOwn;
}

// A patch that still `needs_padding` signals its slot's landing.
template <int kWords, bool kMayStream>
DEVICE void produce_patches(const DataParameters& parameters, uint32_t patches, Ring ring, bool needs_padding) {
  const Schedule& schedule = parameters.schedule;
  const TapAxis* tap_axes = schedule.tap_axes;
  int ready = 0;
  for_each_tile(schedule, [&](int item, int phase) {
    const Work work = schedule.work(item, phase);
    __syncwarp();
    if (kMayStream && parameters.streams.boxes > 0) {
      wait_for_previous_kernel();
      wait_for_stream(parameters.streams.inputs[0], schedule.tiles.pixel(work.pixel_tile, schedule.tiles.pixels - 1),
                      ready);
    }
    if (!elect_one()) return;  // always the same lane, which alone moves along the ring
    Pixel start = schedule.tiles.pixel(work.pixel_tile, 0);
#pragma unroll
    for (int i = 0; i < kSpatialRank; ++i) start.at[i] = start.at[i] * tap_axes[i].stride + tap_axes[i].lower;
    wait_for_previous_kernel();
    for_each_plane(parameters, work, [&](int d, int channel) {
      channel = (channel + work.group * parameters.group_channels) / kWords;
      const int depth = work.taps[0].first_offset + d * tap_axes[0].dilation;
      auto slot = [&] { return patches + ring.slot * parameters.patch_slot_bytes; };
      auto acquire = [&] {
        ring.wait_empty();
        const uint32_t barrier = needs_padding ? landing_of(ring, ring.slot) : ring.full(ring.slot);
        barrier_expect_bytes(barrier, parameters.patch_bytes);
        return barrier;
      };
      if (parameters.has_halo) {
        tma_load(slot(), parameters.input_map, acquire(),
                 {channel, start.at[2], start.at[1], start.at[0] + depth, start.n});
        ring.next();
        return;
      }
#pragma unroll 1
      for (int h = 0; h < work.taps[1].count; ++h)
#pragma unroll 1
        for (int w = 0; w < work.taps[2].count; ++w, ring.next())
          load_im2col(slot(), parameters.input_map, parameters.im2col_rank, acquire(), channel, start, depth,
                      work.taps[1].first_offset + h * tap_axes[1].dilation,
                      work.taps[2].first_offset + w * tap_axes[2].dilation,
                      receivers_of(Shared::kPatches, schedule, ring));
    });
  });
  __syncwarp();
  if (elect_one()) ring.drain();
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
  const Schedule& schedule = parameters.schedule;
  const TapAxis* tap_axes = schedule.tap_axes;
  for_each_tile(schedule, [&](int item, int phase) {
    const bool is_there = parameters.resident && item != int(blockIdx.x);
    if (is_there && parameters.has_halo) return;
    int step = 0;
    const Work work = schedule.work(item, phase);
    const int first_tap = work.taps[0].first_tap + work.taps[1].first_tap + work.taps[2].first_tap;
    auto load = [&](int channel, int tap) {
      const uint32_t full = ring.acquire(is_there ? 0 : parameters.filter_bytes);
      if (is_there) return;
      const uint32_t slot = filters + (parameters.resident ? step : ring.slot) * kBlocks * kBoxBytes;
      const Receivers receivers = receivers_of(Shared::kFilters, schedule, ring);
      if (kMayPair && parameters.pairs_filters) {
        const int first = work.group * parameters.group_filters + work.first_filter;
        return tma_load(slot, parameters.filter_map, full, {channel / kWords, 0, 0, first / 16, tap}, receivers);
      }
      if (!parameters.backward)
        return tma_load(slot, parameters.filter_map, full, {channel, tap, work.first_filter, work.group}, receivers);
#pragma unroll
      for (int m = 0; m < kBlocks; ++m)
        tma_load(slot + m * kBoxBytes, parameters.filter_map, full,
                 {work.first_filter + m * kBlock, tap, channel, work.group}, receivers);
    };
    edges.find(work);
    wait_for_previous_kernel();
    for_each_plane(parameters, work, [&](int d, int channel) {
#pragma unroll 1
      for (int h = 0; h < work.taps[1].count; ++h)
#pragma unroll 1
        for (int w = 0; w < work.taps[2].count; ++w, ++step, ring.next()) {
          if (edges.loads_filters())
            load(channel, first_tap + d * tap_axes[0].tap_step + h * tap_axes[1].tap_step + w * tap_axes[2].tap_step);
          edges.fill(ring, channel + work.group * parameters.group_channels, d, h, w);
        }
    });
  });
  ring.drain();
}

}  // namespace convprim::wgmma_shared
