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

// One thread has TMA move the chunks, through the maps of chunk_map. Its branches would set the pace of an output that
// comes alone, so that has a loop without them.
template <int kPixels, bool kAlone, bool kIm2col>
class BoxCopies {
 public:
  // Whether one store stays in flight while the slot before it is filled again. That leaves less time for a load.
  static DEVICE bool lags(const Tail& tail) { return kAlone || tail.slots > kLeastChunkSlots; }
  static DEVICE void wait_until_read(bool lags) { lags ? wait_for_stores_to_read<1>() : wait_for_stores_to_read<0>(); }

  DEVICE BoxCopies(const DataParameters& parameters, const Work& work, int* /*columns*/)
      : parameters_(parameters),
        phase_offset_(parameters.output.offset({0, {work.residues[0], work.residues[1], work.residues[2]}})) {
    const PixelTiles& tiles = parameters.schedule.tiles;
    origin_ = tiles.shape == TileShape::kRun ? Pixel{0, {0, 0, work.pixel_tile * tiles.pixels}}
                                             : tiles.pixel(work.pixel_tile, 0);
  }

  DEVICE void load(ChunkPlace<kPixels> place, uint32_t slot, uint32_t barrier) const {
    barrier_expect_bytes(barrier, (kAlone ? 0 : parameters_.tail.operand_count) * kChunkBytes);
    for_each_operand(place, [&](int i, const CUtensorMap& map, const Box& box) {
      if constexpr (kIm2col) return tma_load_im2col(slot + i * kChunkBytes, map, barrier, box.at, Receivers::kOwn, 0);
      tma_load(slot + i * kChunkBytes, map, barrier, box.at);
    });
  }
  DEVICE void prefetch(ChunkPlace<kPixels> place) const {
    for_each_operand(place, [](int, const CUtensorMap& map, const Box& box) {
      kIm2col ? tma_prefetch_im2col(map, box.at) : tma_prefetch(map, box.at);
    });
  }
  DEVICE void store(ChunkPlace<kPixels> place, uint32_t slot) const {
    const Tail& tail = parameters_.tail;
    auto store_to = [box = box_of(place)](const CUtensorMap& map, uint32_t from) {
      kIm2col ? tma_store_im2col(from, map, box.at) : tma_store(from, map, box.at);
    };
    async_proxy_fence();
    store_to(parameters_.output_map, slot);
    if (!kAlone && tail.preactivation != nullptr) store_to(parameters_.preactivation_map, slot + tail.preactivation_at);
    commit_stores();
  }

 private:
  struct Box {
    int at[kRank];
  };

  DEVICE Box box_of(ChunkPlace<kPixels> place) const {
    const PixelTiles& tiles = parameters_.schedule.tiles;
    Pixel first = origin_;
    if constexpr (kIm2col) {
      first = tiles.run_pixel(origin_.at[2] + place.column);
    } else {
      const int rows = tiles.shape == TileShape::kRun ? 0 : place.column >> tiles.width_bits;
      first.at[1] += rows;
      first.at[2] += place.column - (rows << tiles.width_bits);
    }
    return {{phase_offset_ + place.channel, first.at[2], first.at[1], first.at[0], first.n}};
  }
  template <class Body>
  DEVICE void for_each_operand(ChunkPlace<kPixels> place, Body body) const {
    const Box box = box_of(place);
#pragma unroll
    for (int i = 0; i < kMostOperands; ++i)
      if (!kAlone && i < parameters_.tail.operand_count) body(i, parameters_.operand_maps[i], box);
  }

  const DataParameters& parameters_;
  int phase_offset_;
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

// Each loop adds to the time that a kernel takes to compile, so without kHasAllLoops there are just two.
template <int kPixels, int kBlocks, bool kHasAllLoops>
DEVICE void move_chunks(const DataParameters& parameters, uint8_t* shared, int group) {
  if (!parameters.stores_by_tma) return move_tiles<PieceCopies<kPixels>, kPixels, kBlocks>(parameters, shared, group);
  auto move_boxes = [&](auto alone, auto im2col) CONVPRIM_INLINE {
    if (elect_one())
      move_tiles<BoxCopies<kPixels, alone.value, im2col.value>, kPixels, kBlocks>(parameters, shared, group);
  };
  if constexpr (kHasAllLoops) {
    if (parameters.stores_im2col) return move_boxes(std::false_type(), std::true_type());
    if (parameters.tail.operand_count == 0 && parameters.tail.preactivation == nullptr)
      return move_boxes(std::true_type(), std::false_type());
  }
  move_boxes(std::false_type(), std::false_type());
}

}  // namespace convprim::wgmma_shared
