// data_pipeline.cuh for channels-last floats, which TMA rounds to TF32 as it loads them.
//
// The filter comes in pairs (kPairedRows), so a thread has two neighbouring channels of each pixel. It reads the
// residual and stores its results straight from the registers, and the eight quads of a warp fill two sectors.
#include "implicit_gemm/wgmma_shared/data_pipeline.cuh"

namespace convprim::wgmma_shared {
namespace {

constexpr int kLineFloats = 32;

template <int kBlocks, int kCount>
class FloatFragment {
 public:
  float (&sums)[kBlocks][kCount];

  // Starts the loads that the main loop can hide.
  DEVICE FloatFragment(float (&d)[kBlocks][kCount], const Staging<Lines::kAny>& staging) : sums(d), staging_(staging) {
    const Epilogue<float>& epilogue = staging.destination.epilogue;
    // As in RowTerms, each row's terms are in one lane of the quad.
    const int row = min(first_row() + int(threadIdx.x % 4 / 2 * kBlock + threadIdx.x % 2), staging.end_row - 1);
    scale_ = epilogue.scale_of<float>(row);
    bias_ = epilogue.bias_of<float>(row);
    if (epilogue.residual == nullptr) return;
    constexpr int kLines = kBlocks * kBlock / kLineFloats;
#pragma unroll 1
    for (int i = int(threadIdx.x % 128); i < 2 * kCount * kLines; i += 128) {
      const int offset = staging.columns[i / kLines], first = staging.first_row + i % kLines * kLineFloats;
      if (offset != kNoOffset && first < staging.end_row)
        prefetch_to_l2(static_cast<const float*>(epilogue.residual) + offset + first);
    }
  }

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>&, Visit visit) {
#pragma unroll
    for (int row = 0; row < 2 * kBlocks; ++row) {
      const float scale = __shfl_sync(~0U, scale_, row, 4), bias = __shfl_sync(~0U, bias_, row, 4);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) visit(sum(row / 2, i, row % 2), scale, bias);
    }
  }

  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
    constexpr int kBatch = 8 / kBlocks;  // pixels whose loads are in flight together
    const float* const first = static_cast<const float*>(epilogue.residual) + first_row();
#pragma unroll
    for (int start = 0; start < kCount / 2; start += kBatch) {
      float2 pairs[kBatch][kBlocks] = {};
      for_each_pair<kBatch>(start, [&](int m, int i, int offset) {
        pairs[i - start][m] = *reinterpret_cast<const float2*>(first + offset + m * kBlock);
      });
#pragma unroll
      for (int i = 0; i < kBatch * kBlocks; ++i) {
        visit(sum(i % kBlocks, start + i / kBlocks, 0), pairs[i / kBlocks][i % kBlocks].x);
        visit(sum(i % kBlocks, start + i / kBlocks, 1), pairs[i / kBlocks][i % kBlocks].y);
      }
    }
  }

  DEVICE bool takes_over(const Activation<float>& activation) {
    if (activation.is_piecewise_linear()) return false;
    activate_smoothly<float>(sums, activation, staging_.memory);
    return true;
  }

  DEVICE void store() {
    float* const first = static_cast<float*>(staging_.destination.data) + first_row();
    for_each_pair<kCount / 2>(0, [&](int m, int i, int offset) {
      *reinterpret_cast<float2*>(first + offset + m * kBlock) = {sum(m, i, 0), sum(m, i, 1)};
    });
  }

 private:
  DEVICE int first_row() const { return staging_.first_row + own_row() / 16 * 16 + own_row() % 8 * 2; }
  // Of block m, in this thread's i-th pixel.
  DEVICE float& sum(int m, int i, int half) { return sums[m][i / 2 * 4 + half * 2 + i % 2]; }

  // Calls visit(m, i, the pixel's offset) for the pairs of channels that exist.
  template <int kPixels, class Visit>
  DEVICE void for_each_pair(int start, Visit visit) {
    const int rows = staging_.end_row - first_row();
#pragma unroll
    for (int i = start; i < start + kPixels; ++i) {
      const int offset = staging_.columns[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
#pragma unroll
      for (int m = 0; m < kBlocks; ++m)
        if (offset != kNoOffset && m * kBlock < rows) visit(m, i, offset);
    }
  }

  const Staging<Lines::kAny>& staging_;
  float scale_, bias_;
};

struct FloatStore : StoreDefaults {
  static constexpr int kElementBytes = 4;
  static constexpr bool serves(TileSize size) { return takes_any_type(size); }

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    for_own_tiles(parameters, pipeline, [&](int item, int phase, const Reduction& reduction) CONVPRIM_INLINE {
      const Work work = parameters.schedule.work(item, phase);
      const AnyStaging staging = staging_of(parameters, shared, work, pipeline.group);
      fill_column_table(head_of(shared).columns[pipeline.group], parameters, work, pipeline.group);
      float d[kBlocks][kPixels / 2];
      FloatFragment<kBlocks, kPixels / 2> fragment(d, staging);
      if (start_sums(d, reduction)) multiply<float, false>(d, parameters, reduction, pipeline);
      apply_epilogue(parameters.destination.epilogue, fragment);
      fragment.store();
    });
  }
};

}  // namespace

void launch_tf32_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<FloatStore>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
