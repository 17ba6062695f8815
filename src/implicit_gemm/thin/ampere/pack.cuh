// Puts the filter in the order of the products, and fills the tables of rows and columns.
#pragma once
#include "implicit_gemm/thin/ampere/store_piece.cuh"

namespace convprim::thin {

constexpr int kPackThreads = 256;

// The output channel and the phases of a strip's column. The channel is -1 if the column is only filling.
DEVICE int decode_column(const PackArguments& pack, const GatherArguments& gather, int strip, int place, int& bundle,
                         int (&phase)[kAxes]) {
  bundle = strip;
  const int within = strip_column(gather.store == Store::kChannels ? gather.store_run : 2, place);
  const int column = gather.bundle_strips.peel(bundle) * gather.strip_tiles * kTileColumns + within;
  int rest = column, channel = 0;
  if (!pack.phases_first) channel = pack.bundle_outputs.peel(rest);
  channel += split_index(rest, pack.phases, phase);
  return column < pack.bundle_columns ? bundle * pack.bundle_outputs.value + channel : -1;
}

// A tile of a step is 8 columns by two units. For mma.sync a lane's two words are neighbours. For wgmma a unit's 8
// columns are, and a split float's corrections follow each step.
template <class Format, bool kForWgmma, class T = typename Format::Element>
DEVICE void pack_word(const PackArguments& pack, const GatherArguments& gather, const T* filter, uint32_t* to, int index) {
  constexpr int kWordElements = 4 / sizeof(T), kTileWords = kFragmentBytes / 4;
  const int lane = (kForWgmma ? index : index / 2) % kWarpLanes, half = (kForWgmma ? index / kWarpLanes : index) % 2;
  int strip = index / kTileWords, bundle = 0, phase[kAxes];
  const int tile = pack.strip_tiles.peel(strip), steps_before = strip;
  int jump = pack.chunk_steps.peel(strip) * kStepUnits + half;
  const int unit = pack.chunk_units.peel(jump) + gather.chunks.peel(strip) * gather.chunk_units;
  const int channel = decode_column(pack, gather, strip, tile * kTileColumns + lane / 4, bundle, phase);
  const FilterIndex::Side column = pack.filter.output_side(max(channel, 0));
  Words<T, kWordElements> elements;
#pragma unroll
  for (int i = 0; i < kWordElements; ++i) {
    const auto row = pack.filter.window_side(bundle, jump, (unit * 4 + lane % 4) * kWordElements + i, phase);
    elements.at[i] = channel >= 0 && row.group == column.group ? filter[row.offset + column.offset] : T(0.0F);
  }
  typename Format::template Fragment<1> word{{Format::stage(bit_cast<uint32_t>(elements))}};
  if constexpr (kForWgmma && Format::kSplit) {
    word.prepare(false);
    index += steps_before * gather.strip_tiles * kTileWords;
    to[index + gather.strip_tiles * kTileWords] = word.corrections[0];
  }
  to[index] = word.words[0];
}

// Rows that fill up the last piece read some row's slot.
DEVICE void pack_row(const PackArguments& pack, const GatherArguments& gather, char* table, int index) {
  int row[kAxes];
  const bool inside = split_index(index, pack.tile_size, row) == 0;
#pragma unroll
  for (int axis = kImage; axis < kAxes; ++axis) row[axis] *= pack.phases[axis].value;
  auto* entries = reinterpret_cast<Entry*>(table);
  entries[index] = inside ? gather.box.entry(row) : Entry{0, OutputBox::kFilling};
  split_index(index / kSquare * kSquare + square_row(gather.store, index / 8 % 4, index % 8), pack.tile_size, row);
  reinterpret_cast<int*>(entries + gather.rows)[index] = gather.patch.row_slot(row) * kUnitBytes;
}

// A thread writes one word of the filter, and one entry of each table.
template <class Format, bool kForWgmma, class T = typename Format::Element>
DEVICE void pack_tables(const PackArguments& pack, const GatherArguments& gather, const GatherBuffers& buffers) {
  const int index = int(blockIdx.x * kPackThreads + threadIdx.x);
  const GatherTables& tables = buffers.tables;
  if (index < pack.words) {
    pack_word<Format, kForWgmma>(pack, gather, static_cast<const T*>(buffers.filter),
                                 reinterpret_cast<uint32_t*>(tables.filter), index);
  }
  if (index < gather.rows) pack_row(pack, gather, tables.rows, index);
  if (index < pack.unit_entries) {
    int jump = index;  // past the last jump this wraps round, to data that meets zeros
    const int unit = pack.chunk_units.peel(jump);
    reinterpret_cast<int*>(tables.rows + gather.table_bytes)[index - pack.unit_entries] =
        unit * gather.patch.plane_bytes() + gather.patch.jump_slot(jump) * kUnitBytes;
  }
  int strip = index, bundle = 0, phase[kAxes];
  const int place = pack.strip_places.peel(strip);
  if (strip < gather.strips) {
    const int channel = decode_column(pack, gather, strip, place, bundle, phase);
    Entry entry = gather.box.entry(phase);
    entry.offset += channel * pack.channel_stride;
    auto* entries = reinterpret_cast<Entry*>(tables.columns + strip * gather.column_bytes);
    entries[place] = channel >= 0 ? entry : Entry{0, OutputBox::kFilling};
    reinterpret_cast<float*>(entries + gather.strip_places)[place] = channel >= 0 ? buffers.epilogue.bias_of<T>(channel) : 0;
  }
}

// Starts to load one chunk of a slab's channels.
template <class Format, int kRegisters, class T = typename Format::Element>
DEVICE void load_chunk(Crew crew, const GatherArguments& gather, const void* input, const int (&tile)[kAxes],
                       int first_bundle, int chunk, char* to) {
  constexpr int kUnitElements = kUnitBytes / sizeof(T);
  const int first = first_bundle * gather.bundle_inputs, skipped = chunk * gather.chunk_units * kUnitElements;
  const int channels = min(min(gather.slab_inputs, gather.inputs - first) - skipped, gather.patch_units * kUnitElements);
  const T* from = static_cast<const T*>(input) + (first + skipped) * gather.patch.strides.channel;
  PatchLoader<Format, kRegisters>(crew, gather.patch, tile, from, channels, gather.patch_units, reinterpret_cast<Unit*>(to)).start();
}

}  // namespace convprim::thin
