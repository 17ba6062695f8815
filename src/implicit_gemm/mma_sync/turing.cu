// The mma.sync kernel for half on Turing, whose instruction is half as deep, and which has no cp.async. Three blocks
// share a multiprocessor, so that one multiplies while the others wait for their loads.
#include "implicit_gemm/mma_sync/pipeline.cuh"

namespace convprim::mma_sync {
namespace {

static_assert(kTiles[kTuringTile].resident * kTiles[kTuringTile].shared_bytes(2) <= 64 << 10);

struct TuringHalf {
  using Element = Half;
  static constexpr int kProducts = 1;

  // Each half of a slice is one instruction. gpu/sm80/mma.cuh says which words of a fragment belong to it.
  template <int kRows, int kColumns>
  static DEVICE void multiply(float (&sums)[kRows][2 * kColumns][4], Fragments<kRows>& a, Fragments<kColumns>& b) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kColumns; ++j) {
          float(&d)[4] = sums[i][j];
          asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
              : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
              : "r"(a[i][2 * half]), "r"(a[i][2 * half + 1]), "r"(b[j / 2][j % 2 * 2 + half]));
        }
      }
    }
  }
};

}  // namespace

void launch_on_turing(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target) {
  launch_tile<Alone, TuringHalf, kTuringTile>(context, how, buffers, target);
}

}  // namespace convprim::mma_sync
