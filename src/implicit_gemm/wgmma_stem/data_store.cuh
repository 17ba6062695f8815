// How a warpgroup finishes 64 pixels of the wide tensor.
//
// The filters are shuffled among wgmma's columns so that a thread holds 16 bytes of neighbouring ones, which it stores
// from its registers if channels lie last, in vectors. Otherwise the results are transposed through shared memory.
#pragma once
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm90/barriers.cuh"
#include "gpu/sm90/store_matrices.cuh"
#include "implicit_gemm/wgmma_stem/patch.cuh"
#include "transform/pack.cuh"

namespace convprim::wgmma_stem {

// It only moves bits, so it is additive over columns that share none.
template <class T>
HOST_DEVICE constexpr int filter_of_column(int column) {
  constexpr int kLanes = gpu::kPackLanes<T>, kSpan = 4 * kLanes;
  return column / kSpan * kSpan + column % 8 / 2 * kLanes + column % kSpan / 8 * 2 + column % 2;
}

// A thread's sums, as a fragment for apply_epilogue. It has two pixels, eight apart.
template <class T, int kFilters>
struct Fragment {
  float (&sums)[kFilters / 2];
  const DataArguments& arguments;
  const float4* terms;  // of its first two columns
  int offsets[2];       // of its first filter, or -1 where there is no pixel
  int filters;          // from that one on

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& /*epilogue*/, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kFilters / 2; i += 2) {
      const float4 pair = terms[i / 4 * 4];
      visit(sums[i], pair.x, pair.y);
      visit(sums[i + 1], pair.z, pair.w);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kFilters / 2; ++i) {
      const int filter = filter_of_column<T>(i / 4 * 8 + i % 2), offset = offsets[i / 2 % 2];
      if (offset >= 0 && filter < filters)
        visit(sums[i],
              float(static_cast<const T*>(epilogue.residual)[offset + filter * arguments.geometry.wide_channel]));
    }
  }
  DEVICE bool takes_over(const Activation<float>& activation) const { return activate_if_smooth<T>(activation, sums); }

  DEVICE void store_filters() const {
    constexpr int kLanes = gpu::kPackLanes<T>;
#pragma unroll
    for (int i = 0; i < kFilters / 2 / kLanes; ++i) {
      const int first = i / 2 * 4 * kLanes, offset = offsets[i % 2];
      float values[kLanes];
#pragma unroll
      for (int j = 0; j < kLanes; ++j) values[j] = sums[first / 2 + j / 2 * 4 + i % 2 * 2 + j % 2];
      if (offset >= 0 && first < filters)
        gpu::Pack<T>::rounded(values).store(static_cast<T*>(arguments.wide) + offset + first);
    }
  }
};

// A round's results, as [column][pixel].
template <class T>
class Staging {
 public:
  static constexpr int kPitch = kWgmmaRows * sizeof(T) + kVectorBytes;

  DEVICE Staging(const DataArguments& arguments, uint8_t* memory, int barrier)
      : arguments_(arguments), memory_(memory), barrier_(barrier) {}

  // The sums are of the tile's pixels from `first` on, and of the filters from `first_filter` on.
  template <int kSums>
  DEVICE void store(const float (&sums)[kSums], const Corner& corner, int first, int first_filter) const {
    const Geometry& geometry = arguments_.geometry;
    const int thread = int(threadIdx.x % kGroupThreads), run = arguments_.store_bytes / int(sizeof(T));
    const bool has_lines = geometry.wide_channel == 1 && geometry.columns.wide_stride > 1;
    const Pixel pixel(geometry, corner,
                      first + (has_lines ? thread / 32 * 16 + thread % 16 : thread * run % kWgmmaRows));
    T* const to = static_cast<T*>(arguments_.wide) + (corner.wide_offset(geometry) + pixel.offset(geometry));
#pragma unroll
    for (int round = 0; round < 2 * kSums / kRoundFilters; ++round) {
      sync_threads(barrier_);
      write(sums + round * kRoundFilters / 2);
      sync_threads(barrier_);
      const int filter = first_filter + round * kRoundFilters;
      if (has_lines) {
        copy_lines(pixel.exists ? corner.wide_offset(geometry) + pixel.offset(geometry) : -1, filter);
        continue;
      }
      if (!pixel.exists) continue;
      if (arguments_.store_bytes == kVectorBytes) {
        copy<gpu::kPackLanes<T>>(to, filter);
      } else if (sizeof(T) == 2 && run == 2) {
        copy<2>(to, filter);
      } else {
        copy<1>(to, filter);
      }
    }
  }

 private:
  DEVICE void write(const float* sums) const {
    const int lane = int(threadIdx.x % 32), first = int(threadIdx.x % kGroupThreads / 32 * 16);
    if constexpr (sizeof(T) == 2) {
      uint32_t words[kRoundFilters / 4];
#pragma unroll
      for (int i = 0; i < kRoundFilters / 4; ++i) words[i] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
      const uint32_t own =
          shared_address(memory_) + (lane / 16 * 8 + lane % 8) * kPitch + (first + lane / 8 % 2 * 8) * 2;
#pragma unroll
      for (int i = 0; i < kRoundFilters / 16; ++i) store_matrices<true>(own + 16 * i * kPitch, words + 4 * i);
    } else {
      float* const own = reinterpret_cast<float*>(memory_ + lane % 4 * 2 * kPitch) + first + lane / 4;
#pragma unroll
      for (int i = 0; i < kRoundFilters / 2; ++i) own[(i / 4 * 8 + i % 2) * kPitch / 4 + i / 2 % 2 * 8] = sums[i];
    }
  }

  template <int kRun>
  DEVICE void copy(T* to, int first_filter) const {
    using Pack = gpu::Pack<T, kRun>;
    constexpr int kLanes = kWgmmaRows / kRun, kColumns = kGroupThreads / kLanes;
    const int thread = int(threadIdx.x % kGroupThreads), filter = first_filter + filter_of_column<T>(thread / kLanes);
    const int stride = arguments_.geometry.wide_channel, left = arguments_.geometry.filters - filter;
    const uint8_t* const from = memory_ + thread / kLanes * kPitch + thread % kLanes * Pack::kBytes;
    to += int64_t(filter) * stride;
    Pack packs[kRoundFilters / kColumns];
#pragma unroll
    for (int i = 0; i < kRoundFilters / kColumns; ++i)
      packs[i] = Pack::load(reinterpret_cast<const T*>(from + i * kColumns * kPitch));
#pragma unroll
    for (int i = 0; i < kRoundFilters / kColumns; ++i) {
      const int further = filter_of_column<T>(i * kColumns);
      if (further < left) packs[i].store(strided(to, further, stride));
    }
  }

  // For channels that lie last but not in vectors: a lane has one filter of its warp's 16 pixels, whose offsets are in
  // the first lanes.
  DEVICE void copy_lines(int offset, int first_filter) const {
    constexpr int kLanes = gpu::kPackLanes<T>;
    static_assert(kRoundFilters == 32);
    const int lane = int(threadIdx.x % 32), filter = first_filter + filter_of_column<T>(lane);
    const T* const from = reinterpret_cast<const T*>(memory_ + lane * kPitch) + threadIdx.x % kGroupThreads / 32 * 16;
#pragma unroll 1
    for (int first = 0; first < 16; first += kLanes) {
      const auto pack = gpu::Pack<T>::load(from + first);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const int at = __shfl_sync(~0U, offset, first + i);
        if (at >= 0 && filter < arguments_.geometry.filters)
          static_cast<T*>(arguments_.wide)[at + filter] = pack.lanes[i];
      }
    }
  }

  const DataArguments& arguments_;
  uint8_t* memory_;
  int barrier_;
};

}  // namespace convprim::wgmma_stem
