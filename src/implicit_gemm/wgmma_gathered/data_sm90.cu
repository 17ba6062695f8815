// The forward and backward-data passes on float data, reading channels-first planes as they lie.
//
// A block walks over tiles. One warp has TMA fetch patches, and another streams the packed filter, with a
// command for each stage that says where its tap lies in the patch. A consumer warp owns 16 pixels of each block, and
// gathers them word by word, from a segment of zeros where the tap meets padding. The other two producer warps work a
// tile ahead, and fill a table with each row's window and its place in the output.
//
// Shared memory holds the barriers and commands, the table, the zeros, the ring of patches, the ring of filter stages
// and the store buffers.
#include <climits>

#include "gpu/sm90/tma.cuh"
#include "implicit_gemm/wgmma_gathered/data_kernel.h"
#include "implicit_gemm/wgmma_gathered/store.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kCommandOffset = 512, kTableThreads = 64;
constexpr uint32_t kOpensPatch = 1U << 30, kClosesPatch = 1U << 31;

struct alignas(8) Command {
  uint32_t offset;  // from a pixel's home to this tap in the ring of patches, counted from the zeros; 4 to a position
  uint32_t bits;    // the tap's mask and the two flags
};

// What the consumers need to know of a tile. They read `targets` last, so the tiles take its two halves in turn.
template <class C>
struct TileTable {
  static constexpr int kNoTarget = INT_MIN;
  int stages, first_column, columns;
  alignas(16) uint2 windows[C::kRows];  // a row's home, 4 to a position, and its mask of padding
  int targets[2][C::kRows];
};

template <class C>
struct Memory {
  static constexpr int kFilterRowBytes = C::kDepth * (C::kSplit ? 8 : 4), kStageBytes = C::kColumns * kFilterRowBytes;
  static constexpr int kZerosOffset = data_header_bytes(C::kRows);
  Command* commands;
  TileTable<C>& table;
  uint32_t zeros, filters;
  Ring filter_ring, patch_ring, table_ring;

  DEVICE Memory(uint8_t* shared, const DataGeometry& g)
      : commands(reinterpret_cast<Command*>(shared + kCommandOffset)),
        table(*reinterpret_cast<TileTable<C>*>(shared + kZerosOffset - sizeof(TileTable<C>))),
        zeros(shared_address(shared) + kZerosOffset),
        filters(shared_address(shared) + g.filter_offset),
        filter_ring{shared_address(shared), g.filter_slots},
        patch_ring{shared_address(shared) + 16 * kMostSlots, g.patch_slots},
        table_ring{shared_address(shared) + 32 * kMostSlots, 1} {}
};

template <class Function>
DEVICE void for_each_index(const DataGeometry& g, Function function) {
  for (int turn = 0, index; (index = g.tile_index(int(blockIdx.x), int(gridDim.x), turn)) < g.tiles; ++turn)
    function(index);
}

template <class C, class Function>
DEVICE void for_each_tile(const DataGeometry& g, Function function) {
  for_each_index(g, [&](int index) { function(g.tile(index, C::kRows)); });
}

// Where a comb's first plane starts in its four.
DEVICE int comb_start(const DataGeometry& g, int chunk) {
  return g.form == ChunkForm::kCombs ? chunk % 4 * g.plane : 0;
}

// Calls function(chunk, offset, bits, tap of the filter) for each stage of a tile.
template <class Function>
DEVICE void for_each_stage(const DataGeometry& g, const DataTile& tile, Function function) {
  const auto& [depth, height, width] = g.map.axes;
  const auto filter_tap = [&](int a, int tap) {
    return (tile.taps[a].first + tap * tile.taps[a].step) * g.tap_strides[a];
  };
  const TapRange rows = tile.live[1], columns = tile.live[2];
  for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk)
    for (int t = tile.live[0].begin; t < tile.live[0].end; ++t)
#pragma unroll 1
      for (int r = rows.begin; r < rows.end; ++r)
#pragma unroll 1
        for (int s = columns.begin; s < columns.end; ++s) {
          const bool opens = g.patch_axes == 0 || (s == columns.begin && (g.patch_axes == 1 || r == rows.begin));
          const bool closes = g.patch_axes == 0 || (s == columns.end - 1 && (g.patch_axes == 1 || r == rows.end - 1));
          function(
              chunk,
              comb_start(g, chunk) % kVectorFloats + depth.offset(tile.taps[0], t) + height.offset(tile.taps[1], r) +
                  width.offset(tile.taps[2], s),
              depth.bit(t) | height.bit(r) | width.bit(s) | (opens ? kOpensPatch : 0) | (closes ? kClosesPatch : 0),
              filter_tap(0, t) + filter_tap(1, r) + filter_tap(2, s));
        }
}

// The segment that a home reads at this offset. Only padding lies below position 0, or outside a whole image.
DEVICE int segment_of(const DataGeometry& g, int home, int offset) {
  return g.segment.quotient(g.form == ChunkForm::kImages ? home : max(home + offset, 0));
}

template <class C>
DEVICE void load_patches(const DataGeometry& g, const CUtensorMap& input, Memory<C> memory) {
  Ring ring = memory.patch_ring;
  for_each_tile<C>(g, [&](const DataTile& tile) {
    int reach = 0;
#pragma unroll
    for (int a = 1; a < kSpatialRank; ++a)
      if (a >= kSpatialRank - g.patch_axes)
        reach += (tile.live[a].end - tile.live[a].begin - 1) * g.map.axes[a].tap_pitch();
    for_each_stage(g, tile, [&](int chunk, int offset, uint32_t bits, int) {
      if ((bits & kOpensPatch) == 0) return;
      int image = segment_of(g, tile.low, offset);
      const int count = min(segment_of(g, tile.high, offset + reach) + 1 - image, g.patch_segments);
      int segment = g.image_segments.peel(image);
      const int start = comb_start(g, chunk) & -kVectorFloats;
      const int channel = g.form == ChunkForm::kImages ? chunk * C::kDepth / 4
                                                       : (g.form == ChunkForm::kCombs ? chunk / 4 : chunk) * C::kDepth;
      uint32_t to = memory.zeros + (1 + ring.slot * g.patch_segments) * g.segment_bytes;
      const uint32_t barrier = ring.acquire(count * g.loaded_bytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i, to += g.segment_bytes) {
        tma_load(to, input, barrier, {start + segment * kSegment, channel, tile.group, image});
        if (++segment == g.image_segments.value) {
          segment = 0;
          ++image;
        }
      }
      ring.next();
    });
  });
}

template <class C>
DEVICE void load_filters(const DataGeometry& g, const uint8_t* packed, Memory<C> memory) {
  constexpr int kBytes = Memory<C>::kStageBytes;
  Ring ring = memory.filter_ring, patches = memory.patch_ring;
  for_each_tile<C>(g, [&](const DataTile& tile) {
    const int first_chunk = (tile.group * g.column_tiles.value + tile.column_tile) * g.chunks;
    int shift = 0;  // from a position of the input to its place in the ring
    for_each_stage(g, tile, [&](int chunk, int offset, uint32_t bits, int tap) {
      if ((bits & kOpensPatch) != 0) {
        shift = (1 + patches.slot * g.patch_segments - segment_of(g, tile.low, offset)) * g.segment.value;
        patches.next();
      }
      ring.wait_empty();
      memory.commands[ring.slot] = {uint32_t(offset + shift) * 4, bits};
      barrier_expect_bytes(ring.full(ring.slot), kBytes);
      bulk_load(memory.filters + ring.slot * kBytes,
                packed + size_t((first_chunk + chunk) * g.filter_taps + tap) * kBytes, kBytes, ring.full(ring.slot));
      ring.next();
    });
  });
}

// How a lane finds its channels in a segment, t being its place in its quad.
//
// Of swizzled rows it takes channels 2 t and 2 t + 1 of each step. The swizzle then sends the quad to alternate units
// of 16 bytes, and eight neighbouring pixels fill the banks in between. Of a whole image it takes the t-th quarter of
// the channels: eight odd planes are an odd multiple of eight banks.
struct LaneChannels {
  uint32_t added, toggled;            // to a place in the ring, and then in its position within a row
  uint32_t spacing;                   // by which the rest of the place is multiplied
  uint32_t next_added, next_toggled;  // from a step's first channel to its second
  uint32_t step_bytes;

  DEVICE LaneChannels(const DataGeometry& g, int depth) {
    const bool whole = g.form == ChunkForm::kImages;
    const uint32_t t = threadIdx.x % 4, plane_bytes = g.plane * 4, quarter = t * depth / 4 * plane_bytes;
    added = whole ? quarter % kRowBytes : 0;
    toggled = settled(whole ? quarter - added : t * 2 * (kRowBytes + 16));
    spacing = uniform(whole ? 1 : depth);
    next_added = uniform(whole ? plane_bytes : 0);
    next_toggled = uniform(whole ? 0 : kRowBytes + 16);
    step_bytes = uniform(whole ? 2 * plane_bytes : kStep * kRowBytes);
  }
};

template <class C>
struct DataStage {
  static constexpr int kCorrectionBytes = kRowBytes / 2;
  uint64_t operand;
  uint32_t zeros, places[C::kThreadRows];
  const LaneChannels& lane;
  bool closes_patch;
  Ring& patch_ring;
  Store<C, true>& store;
  int drained_runs;

  DEVICE void gather(int step, uint32_t (&fragments)[C::kBlocks][4]) const {
#pragma unroll
    for (int i = 0; i < C::kBlocks * 4; ++i) {
      const uint32_t place = places[i / 4 * 2 + i % 2], start = zeros + step * lane.step_bytes;
      fragments[i / 4][i % 4] =
          load_shared(i / 2 % 2 == 0 ? start + place : start + lane.next_added + (place ^ lane.next_toggled));
    }
  }
  DEVICE void close() const {
    if (closes_patch) {
      patch_ring.release(patch_ring.slot);
      patch_ring.next();
    }
    store.drain(drained_runs);
  }
};

DEVICE RowTarget target_of(const DataGeometry& g, const DataTile& tile, int row, int first_column) {
  const int index = tile.first_pixel + (row >> int(g.pools()));
  Pixel pixel = g.map.pixel(index);
  pixel.at[2] >>= int(g.pools());
  RowTarget target{
      tile.split * g.split_stride + pixel.image * g.output_strides[kN] + first_column * g.store.column_stride,
      index < g.map.pixels};
#pragma unroll
  for (int a = 0; a < kSpatialRank; ++a) {
    target.offset += g.output_offsets[a][tile.phases[a]] + pixel.at[a] * g.output_strides[kD + a];
    target.exists &= pixel.at[a] < g.output_sizes[a][tile.phases[a]];
  }
  return target;
}

// Which of the tile's pixels a row is. Where the kernel pools, the second half of a warp's rows lies below the first.
DEVICE int pixel_of_row(const DataGeometry& g, int row) { return g.pools() ? row / 16 * 8 + row % 8 : row; }

template <class C>
DEVICE void fill_tables(const DataGeometry& g, Memory<C> memory) {
  Ring ring = memory.table_ring;
  TileTable<C>& table = memory.table;
  for_each_tile<C>(g, [&](const DataTile& tile) {
    const int own_column = tile.column_tile * C::kColumns, first_column = tile.group * g.columns + own_column;
    ring.wait_empty();
#pragma unroll 1
    for (int row = int(threadIdx.x % kTableThreads); row < C::kRows; row += kTableThreads) {
      const int lower = row / 8 % 2 * g.pair_step;
      const Pixel pixel = g.map.pixel(min(tile.first_pixel + pixel_of_row(g, row), g.map.pixels - 1));
      const Taps taps[] = {tile.taps[0], tile.taps[1].moved(lower), tile.taps[2]};
      table.windows[row] = {uint32_t(g.map.home(pixel) + lower * g.map.axes[1].pitch) * 4,
                            g.map.padding(pixel, taps) & ~(kOpensPatch | kClosesPatch)};
      const RowTarget target = target_of(g, tile, row, first_column);
      table.targets[ring.phase][row] = target.exists ? target.offset : table.kNoTarget;
    }
    if (threadIdx.x % kTableThreads == 0) {
      table.stages = tile.stages();
      table.first_column = first_column;
      table.columns = min(g.columns - own_column, C::kColumns);
    }
    barrier_arrive(ring.full(0));
    ring.next();
  });
}

// Merged groups multiply each other's channels by zeros, and pairs each other's inputs. An input spoils its whole row.
// Split floats may overflow anywhere.
template <class C>
DEVICE void mend_tile(typename C::Sums& sums, const DataGeometry& g, const PlainSum& plain, int index, int first_row) {
  mend_sums<float>(
      plain, sums, [](int i) { return C::kSplit || i % C::kCount == 0 || i % C::kCount == 2; },
      [&](int i, int64_t(&at)[kRank]) {
        const DataTile tile = g.tile(index, C::kRows);
        const int half = i / 2 % 2, pairs = int(g.store.has_pairs());
        const int column = tile.column_tile * C::kColumns + i % C::kCount / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2;
        const Pixel pixel = g.map.pixel(tile.first_pixel + pixel_of_row(g, first_row + i / C::kCount * 64 + half * 8));
        at[kN] = pixel.image;
        at[kC] = (tile.group * g.columns + column) >> pairs;
#pragma unroll
        for (int a = 0; a < kSpatialRank; ++a) at[kD + a] = pixel.at[a] * g.periods[a] + g.residues[a][tile.phases[a]];
        at[kW] += column & pairs;
        if (g.pools()) at[kH] = 2 * at[kH] + half;
        return column < g.columns && plain.contains(at);
      });
}

template <class C>
DEVICE void consume(const DataGeometry& g, float* output, const Epilogue<float>& epilogue, const PlainSum& plain,
                    Memory<C> memory, int warp) {
  const int group_row = warp / 4 * 64 * C::kBlocks, first_row = group_row + warp % 4 * 16 + int(threadIdx.x % 32 / 4);
  Store<C, true> store(g.store, output, memory.filter_ring.barriers, warp);
  const LaneChannels lane(g, C::kDepth);
  const TileTable<C>& table = memory.table;
  for_each_index(g, [&](int index) {
    memory.table_ring.wait_full();
    uint32_t homes[C::kThreadRows], padding[C::kThreadRows];
#pragma unroll
    for (int row = 0; row < C::kThreadRows; ++row) {
      const uint2 window = table.windows[first_row + row / 2 * 64 + row % 2 * 8];
      homes[row] = window.x + lane.added;
      padding[row] = window.y;
    }
    const int stages = int(uniform(table.stages)), turn = memory.table_ring.phase;
    const auto target = make_target(int(uniform(table.columns)), int(uniform(table.first_column)), [&](int m, int row) {
      const int offset = table.targets[turn][group_row + 64 * m + row];
      return RowTarget{offset, offset != table.kNoTarget};
    });
    memory.table_ring.release(0);
    memory.table_ring.next();

    typename C::Sums sums;
    auto open = [&](int slot) {
      const Command command = memory.commands[slot];
      DataStage<C> stage{shared_operand<Memory<C>::kFilterRowBytes>(memory.filters + slot * Memory<C>::kStageBytes),
                         memory.zeros,
                         {},
                         lane,
                         (command.bits & kClosesPatch) != 0,
                         memory.patch_ring,
                         store,
                         g.drained_runs};
#pragma unroll
      for (int row = 0; row < C::kThreadRows; ++row) {
        // Padding is read from the banks that the pixel would have used, so it adds no conflict.
        const uint32_t place = homes[row] + command.offset;
        const uint32_t rest = (padding[row] & command.bits) != 0 ? 0 : place / kRowBytes * kRowBytes;
        stage.places[row] = rest * lane.spacing + (place % kRowBytes ^ lane.toggled);
      }
      if ((command.bits & kOpensPatch) != 0) memory.patch_ring.wait_full();
      return stage;
    };
    // Any earlier, a long reduction would push the residual out of L2 again.
    constexpr int kResidualLead = 8;
    reduce<C>(sums, memory.filter_ring, stages, open, epilogue.residual != nullptr ? kResidualLead : 0,
              [&] { prefetch_residual<C>(static_cast<const float*>(epilogue.residual), g.store, target); });
    if (plain) mend_tile<C>(sums, g, plain, index, first_row);
    if (!store.finishes_late(epilogue)) finish<C>(sums, epilogue, g.store, target);
    g.pools() ? store.put_maxima(sums, target) : store.put(sums, epilogue, target, true);
  });
  store.drain();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    float_data_kernel(const __grid_constant__ DataGeometry g, const __grid_constant__ CUtensorMap input,
                      const uint8_t* packed, float* output, const __grid_constant__ Epilogue<float> epilogue,
                      const __grid_constant__ PlainSum plain) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Memory<C> memory(shared, g);
  const int warp = warp_index();
  if (warp == 0) prefetch_map(input);
  memory.filter_ring.init(C::kConsumerWarps);
  memory.patch_ring.init(C::kConsumerWarps);
  memory.table_ring.init(C::kConsumerWarps, kTableThreads);
  barrier_init_fence();
  for (int i = int(threadIdx.x * sizeof(uint4)); i < g.segment_bytes; i += C::kThreads * sizeof(uint4))
    store_shared_vector(memory.zeros + i, {});
  __syncthreads();
  allow_next_kernel();

  if (warp < 4) {
    shrink_registers<C::kProducerRegisters>();
    if (warp >= 2) return fill_tables<C>(g, memory);
    wait_for_previous_kernel();
    if (warp == 0 && elect_one()) load_patches<C>(g, input, memory);
    if (warp == 1 && elect_one()) load_filters<C>(g, packed, memory);
  } else {
    grow_registers<C::kConsumerRegisters>();
    wait_for_previous_kernel();
    consume<C>(g, output, epilogue, plain, memory, warp - 4);
  }
}

}  // namespace

void multiply_data(Context& context, const DataPlan& plan, const float* planes, const void* packed, float* output,
                   const Epilogue<float>& epilogue, const PlainSum& plain) {
  const TileShape& shape = kDataShapes[plan.shape];
  const bool whole = plan.geometry.form == ChunkForm::kImages;
  const CUtensorMap input =
      tiled_map(view_of(plan.input, whole ? 0 : kRowBytes, !shape.is_split), planes,
                {whole ? 4 * plan.geometry.plane : kSegment, shape.depth / (whole ? 4 : 1), 1, 1});
  with_config<kDataShapes>(plan.shape, [&](auto config) {
    using C = decltype(config);
    launch(context, float_data_kernel<C>, overlapping(unsigned(plan.blocks), C::kThreads, plan.shared_bytes),
           plan.geometry, input, static_cast<const uint8_t*>(packed), output, epilogue, plain);
  });
}

}  // namespace convprim::wgmma_gathered
