// A warpgroup's sums as a fragment for the epilogue. Block m of the sums has the tile's rows from 64 m.
#pragma once
#include "gpu/quick_activation.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm90/tma.cuh"
#include "implicit_gemm/wgmma_shared/staging.cuh"

namespace convprim::wgmma_shared {

// A tile's residual comes in batches of as many chunks as the staging memory holds.
template <int kBlocks, int kColumns>
struct ResidualBatches {
  static constexpr int kAcross = ceil_div(kColumns, kBlock), kCount = kBlocks * kAcross;

  template <Lines kLines>
  static DEVICE void load(const Staging<kLines>& staging, int first) {
    staging.with_lines([&](auto transposed, auto vector) {
#pragma unroll 1
      for (int chunk = first, offset = 0; chunk < kCount && offset < staging.bytes; ++chunk, offset += kBoxBytes)
        staging.template move<Move::kLoadResidual, transposed.value, vector.value>(chunk / kAcross * kBlock,
                                                                                   chunk % kAcross * kBlock, offset);
    });
    commit_copies();
  }

  // Starts on the first batch, and brings the others into L2. This comes before finish(), and may come long before.
  template <Lines kLines>
  static DEVICE void start(const Staging<kLines>& staging) {
    sync_threads(staging.barrier);  // every warp has finished with the staging memory
    load(staging, 0);
#pragma unroll 1
    for (int chunk = staging.bytes / kBoxBytes; chunk < kCount; ++chunk) {
      const int row = chunk / kAcross * kBlock, column = chunk % kAcross * kBlock;
      staging.transposes() ? staging.template move<Move::kPrefetchResidual, true, 8>(row, column)
                           : staging.template move<Move::kPrefetchResidual, false, 8>(row, column);
    }
  }
};

// A branch on the type would make the compiler copy the sums, for which it has no registers.
DEVICE float2 widen_pair(DataType type, uint32_t word) {
  float2 pair{__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  asm("{ .reg .pred p; .reg .b16 low, high; setp.ne.u32 p, %3, 0; mov.b32 {low, high}, %2;"
      "@p cvt.f32.f16 %0, low; @p cvt.f32.f16 %1, high; }"
      : "+f"(pair.x), "+f"(pair.y)
      : "r"(word), "r"(int(type == DataType::kHalf)));
  return pair;
}

// The scales and biases of a thread's 2 kBlocks rows. They load during the main loop, where registers are few, so each
// is in one lane of the quad that shares those rows.
template <int kBlocks>
class RowTerms {
 public:
  RowTerms() = default;
  template <Lines kLines>
  DEVICE explicit RowTerms(const Staging<kLines>& staging, const float* more_scales = nullptr, int first_bias = 0) {
    const Epilogue<float>& epilogue = staging.destination.epilogue;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int i = 4 * word + int(threadIdx.x % 4);
      const int row = min(staging.first_row + i / 2 * kBlock + i % 2 * 8 + own_row(), staging.end_row - 1);
      scales_[word] = epilogue.scale != nullptr ? static_cast<const float*>(epilogue.scale)[row] : 1;
      if (more_scales != nullptr) scales_[word] *= more_scales[row];
      if (epilogue.bias == nullptr) continue;
      const int64_t offset = first_bias + row * epilogue.bias_stride;
      biases_[word] = epilogue.bias_is_float ? static_cast<const uint32_t*>(epilogue.bias)[offset]
                                             : static_cast<const uint16_t*>(epilogue.bias)[offset];
    }
  }

  DEVICE float scale(int i) const { return __shfl_sync(~0U, i < 4 ? scales_[0] : scales_[kWords - 1], i % 4, 4); }
  DEVICE float bias(int i, const Destination& destination) const {
    const uint32_t word = __shfl_sync(~0U, i < 4 ? biases_[0] : biases_[kWords - 1], i % 4, 4);
    return destination.epilogue.bias_is_float ? __uint_as_float(word) : widen_pair(destination.type, word).x;
  }

 private:
  static constexpr int kWords = ceil_div(kBlocks, 2);
  float scales_[kWords] = {};
  uint32_t biases_[kWords] = {};
};

template <Lines kLines, int kBlocks, int kCount, class Visit>
DEVICE void visit_row_terms(float (&d)[kBlocks][kCount], const Staging<kLines>& staging, const RowTerms<kBlocks>& terms,
                            Visit visit) {
#pragma unroll
  for (int half = 0; half < 2 * kBlocks; ++half) {
    const float scale = staging.destination.epilogue.alpha * (Staging<kLines>::kFuses ? terms.scale(half) : 1);
    const float bias = Staging<kLines>::kFuses ? terms.bias(half, staging.destination) : 0;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) visit(d[half / 2][i / 2 * 4 + half % 2 * 2 + i % 2], scale, bias);
  }
}

template <Lines kLines, int kBlocks, int kCount, class Visit>
DEVICE void visit_staged_residuals(float (&d)[kBlocks][kCount], const Staging<kLines>& staging, Visit visit) {
  using All = ResidualBatches<kBlocks, 2 * kCount>;
  const Destination& destination = staging.destination;
  const int room = staging.bytes / kBoxBytes;
#pragma unroll 1
  for (int first = 0; first < All::kCount; first += room) {
    if (first > 0) All::load(staging, first);
    wait_for_copies<0>();
    sync_threads(staging.barrier);
#pragma unroll
    for (int chunk = 0; chunk < All::kCount; ++chunk) {
      if (unsigned(chunk - first) >= unsigned(room)) continue;
      const int m = chunk / All::kAcross, column = chunk % All::kAcross * kBlock;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (column + 16 * j >= 2 * kCount) continue;
        const uint32_t address =
            shared_address(staging.memory) + (chunk - first) * kBoxBytes + fragment_offset(staging.transposes(), j);
        uint32_t words[4];
        staging.transposes() ? load_matrices<true>(words, address) : load_matrices<false>(words, address);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float* const sums = &d[m][column / 2 + 8 * j + 2 * i];
          const float2 pair = widen_pair(destination.type, words[i]);
          visit(sums[0], pair.x);
          visit(sums[1], pair.y);
        }
      }
    }
    sync_threads(staging.barrier);
  }
}

// The smooth functions are too long to unroll, and registers have no run-time index. So 16 sums at a time visit this
// thread's part of the staging memory. Results that are narrower than a float take the quick forms.
template <class Result = Half, int kBlocks, int kCount>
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
      auto apply = [&](float x) { return sizeof(Result) < sizeof(float) ? activate_quickly(known, x) : known(x); };
#pragma unroll 1
      for (int quad = 0; quad < kVisitQuads; ++quad) {
        const float4 x = own[quad * 128];
        own[quad * 128] = {apply(x.x), apply(x.y), apply(x.z), apply(x.w)};
      }
    });
    exchange(visit, false);
  }
}

template <Lines kLines, int kBlocks, int kCount>
struct Fragment {
  float (&sums)[kBlocks][kCount];
  const Staging<kLines>& staging;
  const RowTerms<kBlocks>& terms;

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>&, Visit visit) {
    visit_row_terms(sums, staging, terms, visit);
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>&, Visit visit) {
    visit_staged_residuals(sums, staging, visit);
  }
  DEVICE bool takes_over(const Activation<float>& activation) {
    if (kLines == Lines::kAny && !activation.is_piecewise_linear()) {
      sync_threads(staging.barrier);
      activate_smoothly(sums, activation, staging.memory);
      sync_threads(staging.barrier);
      return true;
    }
    return !Staging<kLines>::kFuses;  // a filter's gradient has no activation
  }
};

template <Lines kLines, int kBlocks, int kCount>
DEVICE void finish(float (&d)[kBlocks][kCount], const Staging<kLines>& staging, const RowTerms<kBlocks>& terms = {}) {
  const Epilogue<float>& epilogue = staging.destination.epilogue;
  if (epilogue.only_scales() && epilogue.alpha == 1) return;
  apply_epilogue(epilogue, Fragment<kLines, kBlocks, kCount>{d, staging, terms});
}

}  // namespace convprim::wgmma_shared
