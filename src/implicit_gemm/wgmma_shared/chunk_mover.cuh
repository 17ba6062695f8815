// The warp that moves one consumer's chunks (chunk.cuh) between its staging memory and the tensors.
//
// That memory is a ring. A slot is full when the mover has loaded a chunk of each operand there, or has just freed it,
// and is empty when the consumer has left its results. So the consumer computes no address, and its warps never wait
// for each other.
//
//   a slot:  | operand, then output | up to two more operands | the preactivation |
#pragma once
#include "implicit_gemm/wgmma_shared/data_pipeline.cuh"

namespace convprim::wgmma_shared {

// Chunks go along the pixels of a tile, and then to its next block of channels.
template <int kPixels>
struct ChunkPlace {
  int channel, column = 0;

  DEVICE void advance() {
    column += kStoreColumns;
    if (column < kPixels) return;
    column = 0;
    channel += kBlock;
  }
};

// One thread has TMA move the chunks, where they are boxes of the output. Its branches would set the pace of an output
// that comes alone, so that has a loop without them.
template <int kPixels, bool kAlone>
class BoxCopies {
 public:
  // Whether one store stays in flight while the slot before it is filled again. That leaves less time for a load.
  static DEVICE bool lags(const Tail& tail) { return kAlone || tail.slots > kLeastChunkSlots; }
  static DEVICE void wait_until_read(bool lags) { lags ? wait_for_stores_to_read<1>() : wait_for_stores_to_read<0>(); }

  DEVICE BoxCopies(const DataParameters& parameters, const Work& work, int* /*columns*/) : parameters_(parameters) {
    const PixelTiles& tiles = parameters.schedule.tiles;
    origin_ = tiles.shape == TileShape::kRun ? Pixel{0, {0, 0, work.pixel_tile * tiles.pixels}}
                                             : tiles.pixel(work.pixel_tile, 0);
  }

  DEVICE void load(ChunkPlace<kPixels> place, uint32_t slot, uint32_t barrier) const {
    const int count = kAlone ? 0 : parameters_.tail.operand_count;
    barrier_expect_bytes(barrier, count * kChunkBytes);
#pragma unroll
    for (int i = 0; i < kMostOperands; ++i)
      if (i < count) tma_load(slot + i * kChunkBytes, parameters_.operand_maps[i], barrier, box(place).at);
  }
  DEVICE void prefetch(ChunkPlace<kPixels> place) const {
#pragma unroll
    for (int i = 0; i < kMostOperands; ++i)
      if (!kAlone && i < parameters_.tail.operand_count) tma_prefetch(parameters_.operand_maps[i], box(place).at);
  }
  DEVICE void store(ChunkPlace<kPixels> place, uint32_t slot) const {
    const Tail& tail = parameters_.tail;
    async_proxy_fence();
    tma_store(slot, parameters_.output_map, box(place).at);
    if (!kAlone && tail.preactivation != nullptr)
      tma_store(slot + tail.preactivation_at, parameters_.preactivation_map, box(place).at);
    commit_stores();
  }

 private:
  struct Box {
    int at[kRank];
  };

  DEVICE Box box(ChunkPlace<kPixels> place) const {
    const bool is_strip = parameters_.schedule.tiles.shape == TileShape::kStrip;
    return {{place.channel, origin_.at[2] + (is_strip ? 0 : place.column),
             origin_.at[1] + (is_strip ? int(unsigned(place.column) / kStripWidth) : 0), origin_.at[0], origin_.n}};
  }

  const DataParameters& parameters_;
  Pixel origin_;
};

// Elsewhere the whole warp moves them by a table of the columns' offsets. A lane has 16 bytes of each of 8 lines.
template <int kPixels>
class PieceCopies {
 public:
  static DEVICE bool lags(const Tail& /*tail*/) { return false; }
  static DEVICE void wait_until_read(bool /*lags*/) {}

  DEVICE PieceCopies(const DataParameters& parameters, const Work& work, int* columns)
      : parameters_(parameters), columns_(columns), end_channel_((work.group + 1) * parameters.group_filters) {
    __syncwarp();
#pragma unroll 1
    for (int column = lane(); column < kPixels; column += 32) {
      const Pixel pixel = output_pixel(parameters.schedule, work, column);
      columns[column] = parameters.output.contains(pixel) ? parameters.output.offset(pixel) : kNoOffset;
    }
    __syncwarp();
  }

  // What does not exist arrives as zeros.
  DEVICE void load(ChunkPlace<kPixels> place, uint32_t slot, uint32_t barrier) const {
    const Tail& tail = parameters_.tail;
#pragma unroll 1
    for (int i = 0; i < tail.operand_count; ++i, slot += kChunkBytes)
#pragma unroll 1
      for (int first = 0; first < kLines; first += kBatch) {
        const Lines lines = lines_of(place, slot, first);
        const uint16_t* const tensor = tail.operands[i] + lines.channel;
#pragma unroll
        for (int j = 0; j < kBatch; ++j)
          copy_async<kVectorBytes>(lines.piece(j), tensor + max(lines.offsets[j], 0), lines.exists(j));
      }
    if (tail.operand_count > 0) barrier_expect_copies(barrier);
    __syncwarp();
    if (lane() == 31) barrier_arrive(barrier);
  }
  DEVICE void prefetch(ChunkPlace<kPixels> place) const {
    const int offset = columns_[place.column + lane()];
#pragma unroll
    for (int i = 0; i < kMostOperands; ++i)
      if (i < parameters_.tail.operand_count && offset != kNoOffset)
        prefetch_to_l2(parameters_.tail.operands[i] + (offset + place.channel));
  }
  DEVICE void store(ChunkPlace<kPixels> place, uint32_t slot) const {
    const Tail& tail = parameters_.tail;
    auto* output = static_cast<uint16_t*>(parameters_.destination.data);
#pragma unroll 1
    for (int i = 0; i < 1 + int(tail.preactivation != nullptr);
         ++i, slot += tail.preactivation_at, output = tail.preactivation)
#pragma unroll 1
      for (int first = 0; first < kLines; first += kBatch) {
        const Lines lines = lines_of(place, slot, first);
        uint4 pieces[kBatch];
#pragma unroll
        for (int j = 0; j < kBatch; ++j) pieces[j] = load_shared_vector(lines.piece(j));
#pragma unroll
        for (int j = 0; j < kBatch; ++j)
          if (lines.exists(j)) *reinterpret_cast<uint4*>(output + (lines.offsets[j] + lines.channel)) = pieces[j];
      }
  }

 private:
  static constexpr int kLines = 8, kBatch = 4;  // a lane's lines, and as many of them as there are registers for

  struct Lines {
    int offsets[kBatch], channel;
    bool has_channel;
    uint32_t address;

    DEVICE bool exists(int j) const { return has_channel && offsets[j] != kNoOffset; }
    DEVICE uint32_t piece(int j) const { return (address ^ j * kVectorBytes) + j * kRowBytes; }
  };

  static DEVICE int lane() { return int(threadIdx.x % 32); }
  DEVICE Lines lines_of(ChunkPlace<kPixels> place, uint32_t slot, int first) const {
    const int line = lane() / 8 * kLines + first, octet = lane() % 8, channel = place.channel + octet * 8;
    const int4 offsets = *reinterpret_cast<const int4*>(columns_ + place.column + line);
    return {{offsets.x, offsets.y, offsets.z, offsets.w},
            channel,
            channel < end_channel_,
            slot + line * kRowBytes + (octet ^ first) * kVectorBytes};
  }

  const DataParameters& parameters_;
  const int* columns_;
  int end_channel_;
};

// A tile's first chunks load during its main loop, and the others come into L2. Every slot is free again at its end.
template <class Copies, int kPixels, int kBlocks>
DEVICE void move_tiles(const DataParameters& parameters, uint8_t* shared, int group) {
  const Tail& tail = parameters.tail;
  const uint32_t memory = shared_address(staging_memory(parameters, shared, group));
  Ring loads = chunk_ring(parameters, head_of(shared), group), stores = loads;
  stores.phase = 1;  // it waits for the consumer's release in the same lap
  const bool lags = Copies::lags(tail);
  Owner owner;
  for_each_tile(parameters.schedule, [&](int item, int phase) CONVPRIM_INLINE {
    if (owner.of_next_tile(reduction_of(parameters, item, phase).steps()) != group) return;
    const Work work = parameters.schedule.work(item, phase);
    const Copies copies(parameters, work, head_of(shared).columns[group]);
    const int start = work.group * parameters.group_filters;
    const int end = start + min(work.first_filter + kBlocks * kBlock, parameters.group_filters);
    ChunkPlace<kPixels> loaded{start + work.first_filter}, stored = loaded;
    auto load_next = [&]() CONVPRIM_INLINE {
      if (loaded.channel >= end) return;
      copies.load(loaded, memory + loads.slot * tail.slot_bytes, loads.full(loads.slot));
      loaded.advance();
      loads.next();
    };
#pragma unroll 1
    for (int slot = 0; slot < tail.slots; ++slot) load_next();
#pragma unroll 1
    for (ChunkPlace<kPixels> later = loaded; tail.operand_count > 0 && later.channel < end; later.advance())
      copies.prefetch(later);
#pragma unroll 1
    for (bool frees = !lags; stored.channel < end; frees = true, stored.advance(), stores.next()) {
      stores.wait_empty();
      copies.store(stored, memory + stores.slot * tail.slot_bytes);
      Copies::wait_until_read(lags);
      if (frees) load_next();
    }
    Copies::wait_until_read(false);
  });
}

template <int kPixels, int kBlocks>
DEVICE void move_chunks(const DataParameters& parameters, uint8_t* shared, int group) {
  if (!parameters.stores_by_tma) return move_tiles<PieceCopies<kPixels>, kPixels, kBlocks>(parameters, shared, group);
  if (parameters.tail.operand_count == 0 && parameters.tail.preactivation == nullptr) {
    if (elect_one()) move_tiles<BoxCopies<kPixels, true>, kPixels, kBlocks>(parameters, shared, group);
  } else if (elect_one()) {
    move_tiles<BoxCopies<kPixels, false>, kPixels, kBlocks>(parameters, shared, group);
  }
}

}  // namespace convprim::wgmma_shared
