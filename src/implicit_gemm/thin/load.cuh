// A block's loaders of a patch. Each writes every slot of a point, with zeros for padding and for missing channels.
// Those that pass through registers issue all the loads of a batch before they use the first.
#pragma once
#include "gpu/sm80/async_copy.cuh"
#include "implicit_gemm/thin/patch.h"

namespace convprim::thin {

template <class Word, int kCount>
struct alignas(sizeof(Word) * kCount) Words {
  Word at[kCount];
};
using Unit = Words<uint32_t, 4>;

DEVICE char* shared_memory() {
  extern __shared__ Unit dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

// Hides how an address was made, or the compiler saves a register by making it again in every step of a mainloop.
DEVICE uint32_t kept(uint32_t address) {
  asm volatile("" : "+r"(address));
  return address;
}

// A thread has up to kRegisters words on their way at once.
template <class Format, int kRegisters>
class PatchLoader {
  using T = typename Format::Element;
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  static constexpr int kUnitElements = kUnitBytes / sizeof(T);

 public:
  // `from` points to the first of `channels` channels, which fill `units` planes at `to`.
  DEVICE PatchLoader(const Patch& patch, const int (&tile)[kAxes], const T* from, int channels, int units, Unit* to)
      : patch_(patch), from_(reinterpret_cast<const Bits*>(from)), to_(to), channels_(channels), units_(units) {
#pragma unroll
    for (int axis = kImage; axis < kAxes; ++axis)
      origin_[axis] = patch.first[axis] + tile[axis] * patch.tile_step[axis];
    origin_[kWidth] += tile[kHeight] * patch.flat_step;
  }

  // The patch is complete after wait_for_patches().
  DEVICE void start() const {
    if (patch_.loader == Loader::kFolded) {
      gather_folded();
    } else if (patch_.loader == Loader::kChannels) {
      if (sizeof(T) == 4 || patch_.vector == kUnitBytes) {
        copy_channels<kUnitBytes>();
      } else {
        copy_channels<4>();
      }
    } else if (patch_.vector == 4) {
      transpose_runs<4>();
    } else if (patch_.vector == 2) {
      transpose_runs<2>();
    } else {
      transpose_runs<1>();
    }
  }

 private:
  struct Line {
    int offset, slot;  // of its position 0 and its first point
    int height, run, rest;
    bool inside;  // along all axes before kEnd
  };

  template <int kEnd = kWidth>
  DEVICE Line line_of(int index) const {
    int place[kAxes];
    Line line{0, 0, 0, 0, split_index(index, patch_.items, place), true};
    line.run = place[kWidth];
#pragma unroll
    for (int axis = kImage; axis < kWidth; ++axis) {
      line.height = origin_[axis] + place[axis] * patch_.pitch[axis];
      if (axis < kEnd) line.inside &= is_inside(line.height, axis);
      line.offset += line.height * patch_.strides.pixel[axis];
      line.slot += place[axis] * patch_.slot_strides[axis];
    }
    return line;
  }

  DEVICE bool is_inside(int position, int axis) const { return unsigned(position) < unsigned(patch_.size[axis]); }
  DEVICE int plane_items() const {
    return patch_.items[kImage].value * patch_.items[kDepth].value * patch_.items[kHeight].value * patch_.runs;
  }

  // One unit from the `pixel`th element of each of its channels' runs.
  template <int kWords>
  static DEVICE Unit unit_of(const Words<uint32_t, kWords> (&runs)[kUnitElements], int pixel) {
    Unit unit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 2) {
        unit.at[i] = __byte_perm(runs[2 * i].at[pixel / 2], runs[2 * i + 1].at[pixel / 2], pixel % 2 ? 0x7632 : 0x5410);
      } else {
        unit.at[i] = Format::stage(runs[i].at[pixel]);
      }
    }
    return unit;
  }

  template <int kRun>
  using Run = Words<uint32_t, ceil_div(kRun* int(sizeof(T)), 4)>;

  template <int kRun>
  DEVICE Run<kRun> read_run(int offset, bool valid) const {
    const Bits* from = from_ + offset;
    if constexpr (sizeof(Run<kRun>) == 16) {
      return bit_cast<Run<kRun>>(valid ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{});
    } else if constexpr (sizeof(Run<kRun>) == 8) {
      return bit_cast<Run<kRun>>(valid ? __ldg(reinterpret_cast<const uint2*>(from)) : uint2{});
    } else if constexpr (kRun > 1) {
      return {{valid ? __ldg(reinterpret_cast<const uint32_t*>(from)) : 0}};
    } else {
      return {{valid ? uint32_t(__ldg(from)) : 0}};
    }
  }

  // An item is one piece of kItemSlots points, which lie a quarter of the line apart.
  template <int kBytes>
  DEVICE void copy_channels() const {
    constexpr int kPieceElements = kBytes / sizeof(T), kUnitPieces = kUnitBytes / kBytes;
    const int bits = patch_.lane_bits, pieces = units_ * kUnitPieces;
    const int items = plane_items() * (((pieces - 1) >> bits) + 1) << bits;
#pragma unroll 1
    for (int item = int(threadIdx.x); item < items; item += int(blockDim.x)) {
      const Line line = line_of(item >> bits);
      const int piece = (line.rest << bits) + (item & ((1 << bits) - 1));
      if (piece >= pieces) continue;
      const bool exists = line.inside && piece * kPieceElements < channels_;
      Unit* to = to_ + piece / kUnitPieces * patch_.plane_slots + line.slot;
      [[maybe_unused]] Run<4> words[kItemSlots];
#pragma unroll
      for (int i = 0; i < kItemSlots; ++i) {
        const int point = line.run + i * patch_.runs, position = origin_[kWidth] + point * patch_.pitch[kWidth];
        const int offset = line.offset + position * patch_.strides.pixel[kWidth] + piece * kPieceElements;
        const bool valid = exists && is_inside(position, kWidth), wanted = point < patch_.points[kWidth];
        if constexpr (sizeof(T) == 4) {
          words[i] = read_run<4>(offset, valid && wanted);
        } else if (wanted) {
          copy_async<kBytes>(shared_address(to + patch_.line_slot(point)) + piece % kUnitPieces * kBytes,
                             from_ + (valid ? offset : 0), valid);
        }
      }
      if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int i = 0; i < kItemSlots; ++i) {
          const int point = line.run + i * patch_.runs;
#pragma unroll
          for (uint32_t& word : words[i].at) word = Format::stage(word);
          if (point < patch_.points[kWidth]) to[patch_.line_slot(point)] = words[i];
        }
      }
    }
  }

  // An item is one run of kItemSlots / kRun units.
  template <int kRun>
  DEVICE void transpose_runs() const {
    constexpr int kUnits = kItemSlots / kRun;
    constexpr int kBatch = sizeof(T) * kRun == 2 ? 1 : kRegisters / 16;
    const int bits = patch_.lane_bits;
    const int items = plane_items() * ceil_div(((units_ - 1) >> bits) + 1, kUnits) << bits;
#pragma unroll 1
    for (int first = int(threadIdx.x); first < items; first += kBatch * int(blockDim.x)) {
      Run<kRun> runs[kBatch][kUnits][kUnitElements];
      int slots[kBatch], points[kBatch], units[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        // An item past the last has units past the last.
        const int item = first + b * int(blockDim.x);
        const Line line = line_of(item >> bits);
        slots[b] = line.slot;
        points[b] = line.run * kRun - patch_.lead;
        units[b] = (line.rest * kUnits << bits) + (item & ((1 << bits) - 1));
        const int position = origin_[kWidth] + points[b] * patch_.pitch[kWidth];
        const int offset = line.offset + position * patch_.strides.pixel[kWidth];
        const int channels = line.inside && is_inside(position, kWidth) ? channels_ : 0;
#pragma unroll
        for (int u = 0; u < kUnits; ++u) {
#pragma unroll
          for (int e = 0; e < kUnitElements; ++e) {
            const int channel = (units[b] + (u << bits)) * kUnitElements + e;
            runs[b][u][e] = read_run<kRun>(offset + channel * patch_.strides.channel, channel < channels);
          }
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
#pragma unroll
        for (int pixel = 0; pixel < kRun; ++pixel) {
          const int point = points[b] + pixel, slot = slots[b] + patch_.line_slot(point);
#pragma unroll
          for (int u = 0; u < kUnits; ++u) {
            const int unit = units[b] + (u << bits);
            if (unit < units_ && unsigned(point) < unsigned(patch_.points[kWidth]))
              to_[unit * patch_.plane_slots + slot] = unit_of(runs[b][u], pixel);
          }
        }
      }
    }
  }

  // A bit for each of a point's folded positions along an axis that lies inside the tensor.
  DEVICE uint32_t inside_bits(int position, int axis) const {
    const int fold = patch_.fold[axis], spacing = patch_.spacing[axis];
    if (position >= 0 && position + (fold - 1) * spacing < patch_.size[axis]) return (1U << fold) - 1;
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < fold; ++i) bits |= uint32_t(is_inside(position + i * spacing, axis)) << i;
    return bits;
  }

  // An item is one point, with all its units.
  DEVICE void gather_folded() const {
    constexpr int kBatch = kRegisters / 8;
    const int items = plane_items();
#pragma unroll 1
    for (int first = int(threadIdx.x); first < items; first += kBatch * int(blockDim.x)) {
      int offsets[kBatch], slots[kBatch];
      uint32_t outside[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const Line line = line_of<kHeight>(first + b * int(blockDim.x));
        const int position = origin_[kWidth] + line.run * patch_.pitch[kWidth];
        offsets[b] = line.offset + position * patch_.strides.pixel[kWidth];
        slots[b] = line.rest == 0 ? line.slot + patch_.line_slot(line.run) : -1;
        const uint32_t inside = inside_bits(position, kWidth) | inside_bits(line.height, kHeight) << kMaxFoldWidth;
        outside[b] = line.inside && line.rest == 0 ? ~inside : ~0U;
      }
#pragma unroll 1
      for (int unit = 0; unit < units_; ++unit) {
        Run<1> runs[kBatch][kUnitElements];
#pragma unroll
        for (int e = 0; e < kUnitElements; ++e) {
          const Patch::FoldedElement element = patch_.elements[unit * kUnitElements + e];
#pragma unroll
          for (int b = 0; b < kBatch; ++b)
            runs[b][e] = read_run<1>(offsets[b] + element.offset, (outside[b] & element.needs) == 0);
        }
#pragma unroll
        for (int b = 0; b < kBatch; ++b)
          if (slots[b] >= 0) to_[unit * patch_.plane_slots + slots[b]] = unit_of(runs[b], 0);
      }
    }
  }

  const Patch& patch_;
  const Bits* from_;
  Unit* to_;
  int channels_, units_;
  int origin_[kAxes];
};

DEVICE void wait_for_patches() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}

}  // namespace convprim::thin
