// The two producers. One thread loads the rows' operand and announces all the bytes of a step, and another loads the
// columns' operand. The blocks of a cluster that have an operand in common take turns at loading it for them all.
#pragma once
#include "implicit_gemm/wgmma_cooperative/block.cuh"
#include "implicit_gemm/wgmma_shared/load.cuh"

namespace convprim::wgmma_cooperative {

using wgmma_shared::Pixel, wgmma_shared::Tap;

// One or two blocks, whose ranks lie `distance` apart.
class Sharers {
 public:
  DEVICE Sharers(int count, int own_index, int own_rank, int distance)
      : receivers_{uint16_t(count == 1 ? 0 : (1 | 1 << distance) << (own_rank - own_index * distance))},
        wait_(own_index),
        toggle_(count - 1) {}

  // Whether this block loads the next step.
  DEVICE bool takes_turn() {
    const bool is_own = wait_ == 0;
    wait_ ^= toggle_;
    return is_own;
  }
  DEVICE Multicast receivers() const { return receivers_; }

 private:
  Multicast receivers_;
  int wait_, toggle_;
};

// Calls body(step), as it moves along the ring.
template <Form kForm, class Body>
DEVICE void for_each_step(const Parameters& parameters, const Place<kForm>& place, Ring& ring, Body body) {
  int step = place.first_step;
#pragma unroll 1
  do {
    body(step);
    ring.next();
  } while ((step += place.splits) < place.phase_in(parameters).steps);
}

// Calls body(start, kind) for each box of the tile from the channel `first` on.
template <class Body>
DEVICE void for_each_box(const TileCut& cut, int first, Body body) {
  const int end = cut.end_of(first), short_kind = cut.short_kind_of(first);
  int start = 0;
#pragma unroll 1
  do {
    body(start, end - start < cut.first_size ? short_kind : 0);
  } while ((start += cut.first_size) < end);
}

DEVICE void prefetch_short_maps(const CUtensorMap* maps, const TileCut& cut) {
  if (cut.kinds() > 1) prefetch_map(maps[1]);
  if (cut.last_size > 0) prefetch_map(maps[kBoxKinds]);
}

// The three kinds of Feed. Each loads a box of some channels from a start, which a run of pixels has for all its taps.
struct FlatFeed {
  using Start = int;
  int first_channel;  // of the block's residue, within a run of pixels

  DEVICE Tap peel_tap(int& /*step*/) const { return {}; }
  DEVICE Start start(int pixel) const { return pixel; }
  DEVICE void load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int channel, Start start, const Tap& /*tap*/,
                   Multicast receivers) const {
    tma_load(to, map, barrier, {first_channel + channel, start}, receivers);
  }
};

struct WindowFeed {
  using Start = Pixel;
  const Windows& windows;

  DEVICE Tap peel_tap(int& step) const { return windows.peel_tap(step); }
  DEVICE Start start(int pixel) const { return windows.start(pixel); }
  DEVICE void load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int channel, const Start& start,
                   const Tap& tap, Multicast receivers) const {
    wgmma_shared::load_im2col(to, map, windows.im2col_rank, barrier, channel, start, tap.offsets[0], tap.offsets[1],
                              tap.offsets[2], receivers);
  }
};

struct PlaneFeed {
  struct Start {
    int pixel, image;
  };
  const Parameters& parameters;

  DEVICE Tap peel_tap(int& /*step*/) const { return {}; }
  DEVICE Start start(int row) const {
    int image = int(unsigned(row) / kBlock);
    const int box = parameters.image_boxes.peel(image);
    return {box * (parameters.type == DataType::kFloat ? kBlock / 2 : kBlock), image};
  }
  DEVICE void load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int channel, Start start, const Tap& /*tap*/,
                   Multicast receivers) const {
    tma_load(to, map, barrier, {start.pixel, channel, start.image}, receivers);
  }
};

// Backward-filter's operand from the channel `first` on.
template <class AnyFeed>
DEVICE void load_pixels(const AnyFeed& feed, uint32_t slot, const CUtensorMap* maps, const TileCut& cut, uint32_t full,
                        int first, const typename AnyFeed::Start& start, const Tap& tap, Multicast receivers) {
  for_each_box(cut, first, [&](int channel, int kind) {
    feed.load(slot + channel * kRowBytes, maps[kind], full, first + channel, start, tap, receivers);
  });
}

template <Form kForm, class AnyFeed>
DEVICE void produce_rows(const Parameters& parameters, const Place<kForm>& place, AnyFeed feed, uint32_t shared,
                         Ring ring) {
  Sharers sharers(parameters.across.value, place.across, place.rank(parameters), 1);
  const int columns = parameters.tile_columns.end_of(place.first_column + place.column_shift);
  place.for_each_tile(parameters, [&](int first_row, bool is_first) {
    // A box of planes has one consumer's rows.
    constexpr int kBoxes = kForm == Form::kPlanes ? most_consumers(0) : 1;
    typename AnyFeed::Start starts[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) starts[box] = feed.start(first_row + box * kBlock);
    const int lines = (kForm == Form::kGradient ? parameters.channels.end_of(first_row) : parameters.row_step) +
                      (is_first || !parameters.resident ? columns : 0);
    wait_for_previous_kernel();
    for_each_step(parameters, place, ring, [&](int step) {
      const uint32_t slot = shared + kHeadBytes + ring.slot * parameters.row_bytes;
      if constexpr (kForm == Form::kGradient) {
        const typename AnyFeed::Start start = feed.start(step * kBlock);
        const uint32_t full = ring.acquire(lines * kRowBytes);
        if (!sharers.takes_turn()) return;
        load_pixels(feed, slot, parameters.row_maps, parameters.channels, full, first_row, start, {},
                    sharers.receivers());
      } else {
        const Tap tap = feed.peel_tap(step);
        const int channel = step * kBlock;
        const uint32_t full = ring.acquire(lines * 2 * parameters.channels.size_at(channel));
        if (!sharers.takes_turn()) return;
#pragma unroll
        for (int box = 0; box < kBoxes && (box == 0 || box * kBlock < parameters.row_step); ++box)
          feed.load(slot + box * kBoxBytes, parameters.row_maps[parameters.channels.kind_at(channel)], full, channel,
                    starts[box], tap, sharers.receivers());
      }
    });
  });
  ring.drain();
}

template <Form kForm, class AnyFeed>
DEVICE void produce_columns(const Parameters& parameters, const Place<kForm>& place, AnyFeed feed, uint32_t shared,
                            Ring ring) {
  Sharers sharers(parameters.down.value, place.down, place.rank(parameters), parameters.across.value);
  const int first_column = place.first_column + place.column_shift;
  const TileCut& cut = parameters.tile_columns;
  const int only_kind = cut.end_of(first_column) < cut.first_size ? kBoxKinds : 0;  // of a tile that is one box
  wait_for_previous_kernel();
  place.for_each_tile(parameters, [&](int /*first_row*/, bool is_first) {
    if (parameters.resident && !is_first) return;
    for_each_step(parameters, place, ring, [&](int step) {
      if (!sharers.takes_turn()) return;
      const uint32_t slot =
          shared + parameters.columns_at + (parameters.resident ? step : ring.slot) * parameters.column_bytes;
      const uint32_t full = ring.full(ring.slot);
      if constexpr (kForm == Form::kGradient) {
        const typename AnyFeed::Start start = feed.start(step * kBlock);
        ring.wait_empty();
        load_pixels(feed, slot, parameters.column_maps[0], cut, full, first_column, start, place.tap,
                    sharers.receivers());
      } else {
        const int tap = feed.peel_tap(step).index + place.residue, channel = step * kBlock;
        const CUtensorMap* const maps = parameters.column_maps[parameters.channels.kind_at(channel)];
        ring.wait_empty();
        if (!parameters.is_backward)
          return tma_load(slot, maps[only_kind], full, {channel, tap, first_column, 0}, sharers.receivers());
        for_each_box(cut, first_column, [&](int column, int kind) {
          tma_load(slot + column * kRowBytes, maps[kind], full, {first_column + column, tap, channel, 0},
                   sharers.receivers());
        });
      }
    });
  });
}

// By one thread.
template <Form kForm>
DEVICE void produce(const Parameters& parameters, const Place<kForm>& place, bool loads_rows, uint32_t shared,
                    Ring ring) {
  auto from = [&](auto feed) {
    if (loads_rows) return produce_rows<kForm>(parameters, place, feed, shared, ring);
    produce_columns<kForm>(parameters, place, feed, shared, ring);
  };
  if (kForm == Form::kPlanes || (kForm == Form::kGradient && parameters.feed == Feed::kPlanes))
    return from(PlaneFeed{parameters});
  if (parameters.feed == Feed::kFlat || (kForm == Form::kGradient && loads_rows))
    return from(
        FlatFeed{place.residue * (loads_rows ? parameters.row_channels : parameters.columns) / kOctet * kOctet});
  from(WindowFeed{place.phase_in(parameters).windows});
}

}  // namespace convprim::wgmma_cooperative
