// From a block's sums to the output. They go through shared memory, where they lie in lines along the output's
// contiguous side, so that any layout is written in whole runs, and where the warps that split the depth add theirs up.
#pragma once
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/mma_sync/arguments.h"
#include "plain/mend.cuh"
#include "transform/pack.cuh"

namespace convprim::mma_sync {

// Copies of a tile's sums, or of a stretch of them, that are to be added. An element's number counts along the lines.
struct Addends {
  const float* sums;  // where element 0 would be
  int line_shift, padding;
  int copies, copy_stride;

  template <class Vector>
  DEVICE Vector sum(int element) const {
    const float* from = sums + element + (element >> line_shift) * padding;
    Vector total = *reinterpret_cast<const Vector*>(from);
#pragma unroll 4
    for (int copy = 1; copy < copies; ++copy) add(total, *reinterpret_cast<const Vector*>(from + copy * copy_stride));
    return total;
  }
  static DEVICE void add(float& a, float b) { a += b; }
  static DEVICE void add(float4& a, const float4& b) { a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
};

// The padding keeps a warp's writes in different banks.
template <class Config, bool kAlongColumns>
DEVICE Addends stage_sums(float* memory, const typename Config::Sums& sums) {
  constexpr int kLine = kAlongColumns ? Config::kColumns : Config::kRows, kPadding = kAlongColumns ? 8 : 4;
  constexpr int kPitch = kLine + kPadding, kCopy = Config::kRows * Config::kColumns / kLine * kPitch;
  constexpr int kRowStride = kAlongColumns ? kPitch : 1, kColumnStride = kAlongColumns ? 1 : kPitch;
  static_assert(Config::kWarpSplits * kCopy * sizeof(float) <= Config::kStagedBytes);
  const int lane = int(threadIdx.x % 32);
  float* origin = memory + Config::warp_split() * kCopy + (Config::warp_row() + lane / 4) * kRowStride +
                  (Config::warp_column() + lane % 4 * 2) * kColumnStride;
#pragma unroll
  for (int i = 0; i < Config::kWarpRows / 8; ++i) {
#pragma unroll
    for (int j = 0; j < Config::kWarpColumns / 8; ++j) {
      float* to = origin + 8 * (i * kRowStride + j * kColumnStride);
      const float first = sums[i / 2][j][i % 2 * 2], second = sums[i / 2][j][i % 2 * 2 + 1];
      if constexpr (kAlongColumns) {
        *reinterpret_cast<float2*>(to) = {first, second};
      } else {
        to[0] = first;
        to[kColumnStride] = second;
      }
    }
  }
  return {memory, kLine == 32 ? 5 : kLine == 64 ? 6 : kLine == 128 ? 7 : 8, kPadding, Config::kWarpSplits, kCopy};
}

struct OutputTile {
  const int* row_offsets;
  const float2* terms;        // of each column, if the epilogue depends on the channel
  int origin, first_channel;  // of the tile's first column
  int rows, columns;          // from the tile's first to the product's end
  Access access;
};

// A large tile has few warps, whose instructions then set the pace of its store. So where there is no residual, they
// finish their sums in the registers, and stage 16-bit results, which leave in whole vectors.
template <class Config>
class RoundedTile {
  using T = typename Config::T;

 public:
  static constexpr bool kExists = sizeof(T) == 2 && Config::kWarpRows == 64;

  static DEVICE bool serves(const Arguments& arguments, const Access& access) {
    const Epilogue<float>& epilogue = arguments.epilogue;
    return !arguments.writes_floats && access.bytes == kVectorBytes && epilogue.residual == nullptr &&
           epilogue.activation.mode <= ActivationMode::kRelu;
  }

  static DEVICE void store(const Arguments& arguments, const OutputTile& tile, char* memory,
                           typename Config::Sums& sums) {
    const Epilogue<float>& epilogue = arguments.epilogue;
    if (epilogue.depends_on_channel()) __syncthreads();
    uint32_t words[Config::kWarpRows / 8][Config::kWarpColumns / 8];
    const uint32_t floor = epilogue.activation.mode == ActivationMode::kRelu ? 0 : kLowestPair<T>;
#pragma unroll
    for (int j = 0; j < Config::kWarpColumns / 8; ++j) {
      float4 terms{epilogue.alpha, 0, epilogue.alpha, 0};
      if (epilogue.depends_on_channel())
        terms = reinterpret_cast<const float4*>(tile.terms + Config::warp_column())[4 * j + threadIdx.x % 4];
#pragma unroll
      for (int i = 0; i < Config::kWarpRows / 8; ++i) {
        const float* const pair = sums[i / 2][j] + i % 2 * 2;
        words[i][j] = larger_pair<T>(pack_pair<T>(pair[0] * terms.x + terms.y, pair[1] * terms.z + terms.w), floor);
      }
    }
    tile.access.inner == 1 ? pass_through<true>(arguments, tile, memory, words)
                           : pass_through<false>(arguments, tile, memory, words);
  }

 private:
  template <bool kAlongColumns, int kDown, int kAcross>
  static DEVICE void pass_through(const Arguments& arguments, const OutputTile& tile, char* memory,
                                  const uint32_t (&words)[kDown][kAcross]) {
    constexpr int kLine = kAlongColumns ? Config::kColumns : Config::kRows, kPitch = 2 * kLine + kVectorBytes;
    constexpr int kRowStride = kAlongColumns ? kPitch : 2, kColumnStride = kAlongColumns ? 2 : kPitch;
    constexpr int kLineVectors = kLine / kOctet, kPassLines = Config::kThreads / kLineVectors;
    const int thread = int(threadIdx.x);
    char* const origin = memory + Config::warp_row() * kRowStride + Config::warp_column() * kColumnStride +
                         thread % 32 / 4 * kPitch + thread % 4 * 4;
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      uint32_t word = words[i / kAcross][i % kAcross];
      if constexpr (!kAlongColumns) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      *reinterpret_cast<uint32_t*>(origin + 8 * (i / kAcross * kRowStride + i % kAcross * kColumnStride)) = word;
    }
    __syncthreads();
    const int along = thread % kLineVectors * kOctet;
#pragma unroll 8
    for (int pass = 0; pass < Config::kRows * Config::kColumns / kLine / kPassLines; ++pass) {
      const int line = pass * kPassLines + thread / kLineVectors;
      const int row = kAlongColumns ? line : along, column = kAlongColumns ? along : line;
      const auto vector = *reinterpret_cast<const uint4*>(memory + line * kPitch + 2 * along);
      const int offset = tile.origin + tile.row_offsets[row] + column * arguments.column_strides.output;
      if (row < tile.rows && column < tile.columns)
        *reinterpret_cast<uint4*>(static_cast<T*>(arguments.tensors.output) + offset) = vector;
    }
  }
};

// A fragment of a few runs. Their residuals load first, and together.
template <class T, int kCount>
struct Runs {
  using Pack = gpu::Pack<T, kOutputRun>;
  float (&sums)[kCount][kOutputRun];
  const OutputTile& tile;
  const float2 (&across)[kOutputRun];  // the terms of runs along the columns, which are the same for all of a thread's
  int columns[kCount];
  Pack residuals[kCount];

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& epilogue, Visit visit) {
#pragma unroll
    for (int run = 0; run < kCount; ++run) {
      const bool has_own = tile.access.inner == 0 && epilogue.depends_on_channel();
      const float2 own = has_own ? tile.terms[columns[run]] : float2{};
#pragma unroll
      for (int i = 0; i < kOutputRun; ++i)
        visit(sums[run][i], has_own ? own.x : across[i].x, has_own ? own.y : across[i].y);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>&, Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount * kOutputRun; ++i)
      visit(sums[i / kOutputRun][i % kOutputRun], residuals[i / kOutputRun][i % kOutputRun]);
  }
  DEVICE bool takes_over(const Activation<float>& activation) {
    return sizeof(T) == 2 && activate_if_common(activation, sums);
  }
};

// Stores the elements from `first` up to `end`. With an epilogue, a thread takes kCount runs at a time.
template <class T, int kThreads, int kCount, bool kMends = false>
DEVICE void store_elements(const Arguments& arguments, const OutputTile& tile, const Addends& addends, int first,
                           int end) {
  const Epilogue<float>& epilogue = arguments.epilogue;
  T* output = static_cast<T*>(arguments.tensors.output);
  int offset, column;
  auto place = [&](int element) {
    const int line = element >> addends.line_shift, along = element - (line << addends.line_shift);
    const int row = tile.access.inner == 1 ? line : along;
    column = tile.access.inner == 1 ? along : line;
    offset = tile.origin + tile.row_offsets[row] + column * arguments.column_strides.output;
    return row < tile.rows && column < tile.columns;
  };
  auto checked = [&](float sum, int at) {
    if constexpr (kMends) sum = arguments.plain ? mended<T>(arguments.plain, at, sum) : sum;
    return sum;
  };
  const bool only_scales = epilogue.only_scales();
  if (tile.access.bytes < kOutputRun * int(sizeof(T))) {
    if (only_scales) {
#pragma unroll 4
      for (int element = first + int(threadIdx.x); element < end; element += kThreads) {
        // All but the store comes before the test, so that the loop has no branch.
        const bool exists = place(element);
        const float sum = addends.sum<float>(element);
        const T value(epilogue.alpha * (kMends && exists ? checked(sum, offset) : sum));
        if (exists) output[offset] = value;
      }
      return;
    }
#pragma unroll 1
    for (int element = first + int(threadIdx.x); element < end; element += kThreads)
      if (place(element))
        output[offset] =
            epilogue.finish<T>(checked(addends.sum<float>(element), offset), offset, tile.first_channel + column);
    return;
  }
  using Pack = gpu::Pack<T, kOutputRun>;
  constexpr int kApart = kOutputRun * kThreads;
  auto sum_run = [&](int element, bool exists, float(&sums)[kOutputRun]) {
    const auto sum = addends.sum<float4>(element);
    sums[0] = sum.x;
    sums[1] = sum.y;
    sums[2] = sum.z;
    sums[3] = sum.w;
    if (kMends && exists && __builtin_expect(!isfinite(sum.x + sum.y + sum.z + sum.w), 0))
      for (int i = 0; i < kOutputRun; ++i) sums[i] = checked(sums[i], offset + i);
  };
  // A small layer runs this code once, and waits for each line of it that it has to fetch.
  if (only_scales) {
    constexpr int kTogether = kCount > 2 ? kCount : 1;
#pragma unroll kTogether
    for (int element = first + kOutputRun * int(threadIdx.x); element < end; element += kApart) {
      const bool exists = place(element);
      float sums[kOutputRun];
      sum_run(element, exists, sums);
      for_each_sum(sums, [&](float& sum) { sum *= epilogue.alpha; });
      if (exists) Pack::rounded(sums).store(output + offset);
    }
    return;
  }
  float2 across[kOutputRun];
  const int own_column = (first + kOutputRun * int(threadIdx.x)) & ((1 << addends.line_shift) - 1);
#pragma unroll
  for (int i = 0; i < kOutputRun; ++i)
    across[i] = tile.access.inner == 1 && epilogue.depends_on_channel() ? tile.terms[own_column + i]
                                                                        : float2{epilogue.alpha, 0};
#pragma unroll 1
  for (int element = first + kOutputRun * int(threadIdx.x); element < end; element += kCount * kApart) {
    float sums[kCount][kOutputRun] = {};
    Runs<T, kCount> runs{sums, tile, across};
    int offsets[kCount] = {};
    bool exists[kCount] = {};
#pragma unroll
    for (int run = 0; run < kCount; ++run) {
      const int own = element + run * kApart;
      if (kCount == 2 && run > 0 && own >= end) break;  // only a cluster's shares are ragged
      exists[run] = place(own);
      offsets[run] = offset;
      runs.columns[run] = column;
      runs.residuals[run] =
          Pack::load_if(exists[run] && epilogue.residual != nullptr, static_cast<const T*>(epilogue.residual) + offset);
      sum_run(own, exists[run], sums[run]);
    }
    apply_epilogue(epilogue, runs);
#pragma unroll
    for (int run = 0; run < kCount; ++run)
      if (exists[run]) Pack::rounded(sums[run]).store(output + offsets[run]);
  }
}

}  // namespace convprim::mma_sync
