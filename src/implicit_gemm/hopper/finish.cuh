// The epilogue, applied to a warpgroup's sums where they lie. Block m of the sums has the tile's rows from 64 m.
#pragma once
#include "gpu/ampere/ramp.cuh"
#include "gpu/hopper/tma.cuh"
#include "gpu/quick_activation.cuh"
#include "implicit_gemm/hopper/staging.cuh"

namespace convprim::hopper {

// Brings a tile's residual into L2, ahead of its use.
template <bool kFuses>
DEVICE void prefetch_residual(const Staging<kFuses>& staging, int rows, int columns) {
#pragma unroll 1
  for (int row = 0; row < rows; row += kBlock)
#pragma unroll 1
    for (int column = 0; column < columns; column += kBlock)
      staging.transposes() ? staging.template move<Move::kPrefetchResidual, true, 8>(row, column)
                           : staging.template move<Move::kPrefetchResidual, false, 8>(row, column);
}

template <bool kFuses, int kBlocks, int kCount>
DEVICE void scale_and_bias(float (&d)[kBlocks][kCount], const Staging<kFuses>& staging) {
  const Epilogue<float>& epilogue = staging.destination.epilogue;
  float biases[kBlocks][2] = {};
  if constexpr (kFuses) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int row = min(staging.first_row + i / 2 * kBlock + i % 2 * 8 + own_row(), staging.end_row - 1);
      biases[i / 2][i % 2] =
          staging.destination.type == DataType::kHalf ? epilogue.bias_of<Half>(row) : epilogue.bias_of<Bfloat16>(row);
    }
  }
#pragma unroll
  for (int m = 0; m < kBlocks; ++m)
#pragma unroll
    for (int i = 0; i < kCount; ++i) d[m][i] = epilogue.alpha * d[m][i] + biases[m][i / 2 % 2];
}

// A branch on the type would make the compiler copy the sums, for which it has no registers.
DEVICE float2 widen_pair(DataType type, uint32_t word) {
  float2 pair{__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  asm("{ .reg .pred p; .reg .b16 low, high; setp.ne.u32 p, %3, 0; mov.b32 {low, high}, %2;"
      "@p cvt.f32.f16 %0, low; @p cvt.f32.f16 %1, high; }"
      : "+f"(pair.x), "+f"(pair.y)
      : "r"(word), "r"(int(type == DataType::kHalf)));
  return pair;
}

// Where there is room for two chunks, the next one loads while this one is added.
template <bool kFuses, int kBlocks, int kCount>
DEVICE void add_residual(float (&d)[kBlocks][kCount], const Staging<kFuses>& staging) {
  constexpr int kAcross = ceil_div(2 * kCount, kBlock), kChunks = kBlocks * kAcross;
  const Destination& destination = staging.destination;
  const bool ahead = staging.bytes > kBoxBytes;
  auto offset = [&](int chunk) { return chunk * kBoxBytes & (staging.bytes - 1); };
  int started = 0;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const bool overlaps = ahead && chunk + 1 < kChunks;
    if (chunk > 0) staging.meet(staging.transposes());
#pragma unroll 1
    for (; started <= chunk + int(overlaps); ++started) {
      staging.with_lines([&](auto transposed, auto vector) {
        staging.template move<Move::kLoadResidual, transposed.value, vector.value>(
            started / kAcross * kBlock, started % kAcross * kBlock, offset(started));
      });
      commit_copies();
    }
    overlaps ? wait_for_copies<1>() : wait_for_copies<0>();
    staging.meet(staging.transposes());
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (chunk % kAcross * kBlock + 16 * j >= 2 * kCount) continue;
      const uint32_t address =
          shared_address(staging.memory) + offset(chunk) + fragment_offset(staging.transposes(), j);
      uint32_t words[4];
      staging.transposes() ? load_matrices<true>(words, address) : load_matrices<false>(words, address);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* const sums = &d[chunk / kAcross][chunk % kAcross * kBlock / 2 + 8 * j + 2 * i];
        const float2 pair = widen_pair(destination.type, words[i]);
        sums[0] += destination.epilogue.beta * pair.x, sums[1] += destination.epilogue.beta * pair.y;
      }
    }
  }
}

// The functions are too long to unroll, and registers have no run-time index. So 16 sums at a time visit this
// thread's part of the staging memory.
template <int kBlocks, int kCount>
DEVICE void activate_smoothly(float (&d)[kBlocks][kCount], const Activation<float>& activation, uint8_t* memory) {
  constexpr int kQuads = kBlocks * kCount / 4, kVisitQuads = kBoxBytes / 128 / sizeof(float4);
  static_assert(kQuads % kVisitQuads == 0);
  float4* const own = reinterpret_cast<float4*>(memory) + threadIdx.x % 128;
  auto exchange = [&](int visit, bool leaving) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float* const sums = &d[4 * quad / kCount][4 * quad % kCount];
#define CONVPRIM_IF_VISITING(MOVE)                                                                        \
  asm volatile("{ .reg .pred p; setp.eq.s32 p, %5, %6; @p " MOVE "; }"                                    \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
               : "r"(shared_address(own + quad % kVisitQuads * 128)), "r"(visit), "r"(quad / kVisitQuads) \
               : "memory")
      if (leaving) CONVPRIM_IF_VISITING("st.shared.v4.f32 [%4], {%0, %1, %2, %3}");
      if (!leaving) CONVPRIM_IF_VISITING("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4]");
#undef CONVPRIM_IF_VISITING
    }
  };
#pragma unroll 1
  for (int visit = 0; visit < kQuads / kVisitQuads; ++visit) {
    exchange(visit, true);
    with_constant_mode<int(ActivationMode::kSigmoid)>(activation, [&](const Activation<float>& known) {
#pragma unroll 1
      for (int quad = 0; quad < kVisitQuads; ++quad) {
        const float4 x = own[quad * 128];
        own[quad * 128] = {activate_quickly(known, x.x), activate_quickly(known, x.y), activate_quickly(known, x.z),
                           activate_quickly(known, x.w)};
      }
    });
    exchange(visit, false);
  }
}

template <bool kFuses, int kBlocks, int kCount>
DEVICE void finish(float (&d)[kBlocks][kCount], const Staging<kFuses>& staging) {
  const Epilogue<float>& epilogue = staging.destination.epilogue;
  if (epilogue.only_scales() && epilogue.alpha == 1) return;
  scale_and_bias(d, staging);
  auto borrowing_memory = [&](auto step) {
    if (threadIdx.x % 128 == 0) wait_for_stores_to_read();  // the copy engine's, of the last tile
    sync_threads(staging.barrier);
    step();
    sync_threads(staging.barrier);
  };
  if (epilogue.residual != nullptr) borrowing_memory([&] { add_residual(d, staging); });
  if constexpr (kFuses) {
    if (!epilogue.activation.is_piecewise_linear()) {
      borrowing_memory([&] { activate_smoothly(d, epilogue.activation, staging.memory); });
    } else if (epilogue.activation.mode == ActivationMode::kRelu) {
#pragma unroll
      for (int i = 0; i < kBlocks * kCount; ++i) d[i / kCount][i % kCount] = larger(d[i / kCount][i % kCount], 0);
    } else if (epilogue.activation.mode != ActivationMode::kIdentity) {
      const Ramp ramp(epilogue.activation);
#pragma unroll
      for (int i = 0; i < kBlocks * kCount; ++i) ramp.apply(d[i / kCount][i % kCount]);
    }
  }
}

}  // namespace convprim::hopper
