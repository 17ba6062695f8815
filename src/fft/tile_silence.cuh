// A plane with both sound and silence has a suspect for every silent window. The block reads the signal under such a
// plane once, and notes which stretches of each of the sum's indices hold anything but zeros. A window that misses them
// along some index has a sum of 0.
#pragma once
#include "fft/tile_stages.cuh"

namespace convprim::fft {

// Positions of the signal along one index. They include all that an output's terms read.
struct Reach {
  int64_t first, last;

  DEVICE Reach(const SumIndex& index, const int64_t (&at)[kRank]) {
    const int64_t start = at[index.dim] * index.output_step + index.shift;
    const int64_t end = start + (index.weights - 1) * index.step.value + 1;
    first = PlainSum::steps_within(start, index.spacing);
    last = PlainSum::steps_within(end < index.limit ? end : index.limit, index.spacing) - 1;
  }
};

// The part of the signal under a plane. The filters of one tile have the same.
struct Region {
  int64_t offset = 0, origins[kSumIndices] = {}, counts[kSumIndices] = {};

  DEVICE bool operator==(const Region& other) const {
    bool is_same = offset == other.offset;
#pragma unroll 1
    for (int i = 0; i < kSumIndices; ++i)
      is_same = is_same && origins[i] == other.origins[i] && counts[i] == other.counts[i];
    return is_same;
  }
};

__device__ __attribute__((noinline)) inline Region region_under(const TileProgram& program, const Place& place) {
  const PlainSum& plain = program.destination.plain;
  int64_t corners[2][kRank];
#pragma unroll 1
  for (int far = 0; far < 2; ++far) {
    const int fold = far != 0 ? place.fold_end - 1 : place.fold_begin,
              cross = place.cross_begin + far * (place.cross_count - 1);
    plain.locate(place.offset + fold * program.out.fold_stride + cross * program.out.cross_stride, corners[far]);
  }
  Region region{plain.first_terms(corners[0]).signal};
#pragma unroll 1
  for (int i = 0; i < kSumIndices; ++i) {
    const Reach a(plain.indices[i], corners[0]), b(plain.indices[i], corners[1]);
    region.origins[i] = min(a.first, b.first);
    region.counts[i] = max(max(a.last, b.last) - region.origins[i] + 1, int64_t(0));
  }
  return region;
}

class Sounds {
 public:
  // By the whole block, which must have finished with the last region's cells.
  DEVICE Sounds(const PlainSum& plain, const Region& region, uint32_t* cells)
      : plain_(plain), region_(region), cells_(cells) {
#pragma unroll 1
    for (int i = 0; i < kSumIndices; ++i) cell_bits_[i] = 64 - __clzll(region.counts[i] / (32 * kSoundWords));
    if (threadIdx.x < kSumIndices * kSoundWords) cells[threadIdx.x] = 0;
    __syncthreads();
    plain.type == DataType::kFloat ? listen<uint32_t>() : listen<uint16_t>();
    __syncthreads();
  }

  DEVICE bool has_silence() const {
    bool has_gap = false;
#pragma unroll 1
    for (int i = 0; i < kSumIndices; ++i) {
      int heard = 0;
#pragma unroll 1
      for (int word = 0; word < kSoundWords; ++word) heard += __popc(cells_[i * kSoundWords + word]);
      has_gap = has_gap || heard <= cell_of(i, region_.counts[i] - 1);
    }
    return has_gap;
  }

  DEVICE bool is_silent(int64_t offset) const {
    int64_t at[kRank];
    plain_.locate(offset, at);
#pragma unroll 1
    for (int i = 0; i < kSumIndices; ++i) {
      const Reach window(plain_.indices[i], at);
      if (window.last < window.first) return true;
      const int first = cell_of(i, window.first - region_.origins[i]),
                last = cell_of(i, window.last - region_.origins[i]);
      uint32_t heard = 0;
#pragma unroll 1
      for (int word = first / 32; word <= last / 32 && heard == 0; ++word)
        heard =
            cells_[i * kSoundWords + word] & ~0U << max(first - 32 * word, 0) & ~0U >> max(32 * word + 31 - last, 0);
      if (heard == 0) return true;
    }
    return false;
  }

 private:
  DEVICE int cell_of(int i, int64_t position) const { return int(position >> cell_bits_[i]); }

  DEVICE void mark(int i, int64_t position) const {
    const int cell = cell_of(i, position);
    atomicOr(cells_ + i * kSoundWords + cell / 32, 1U << cell % 32);
  }

  // A warp takes a run of the innermost index at a time.
  template <class Bits>
  DEVICE void listen() const {
    constexpr int kLoads = 4, kRun = 32 * kLoads;
    const int64_t runs = ceil_div(region_.counts[0], kRun), stride = plain_.indices[0].signal_stride;
#pragma unroll 1
    for (int64_t item = threadIdx.x / 32; item < runs * region_.counts[1] * region_.counts[2] * region_.counts[3];
         item += blockDim.x / 32) {
      int64_t at[kSumIndices] = {item % runs * kRun + threadIdx.x % 32}, rest = item / runs;
      const Bits* line = static_cast<const Bits*>(plain_.signal) + region_.offset + region_.origins[0] * stride;
#pragma unroll 1
      for (int i = 1; i < kSumIndices; rest /= region_.counts[i++]) {
        at[i] = rest % region_.counts[i];
        line += (region_.origins[i] + at[i]) * plain_.indices[i].signal_stride;
      }
      uint32_t heard = 0;
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const int64_t position = at[0] + 32 * k;
        const Bits bits = position < region_.counts[0] ? line[position * stride] : 0;
        heard |= uint32_t(Bits(bits << 1) != 0) << k;  // without the sign
      }
#pragma unroll 1
      for (int k = 0; k < kLoads; ++k)
        if ((heard >> k & 1) != 0) mark(0, at[0] + 32 * k);
      const int lane = int(threadIdx.x % 32);
      if (__any_sync(~0U, heard != 0) && lane > 0 && lane < kSumIndices) mark(lane, at[lane]);
    }
  }

  const PlainSum& plain_;
  const Region& region_;
  uint32_t* cells_;  // a bit for each, of 2^cell_bits_ positions
  int cell_bits_[kSumIndices];
};

}  // namespace convprim::fft
