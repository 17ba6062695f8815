// How a warp of implicit_gemm.rolling writes the outputs that a row has finished. Their sums pass through shared
// memory, as [column][pixel], so that neighbouring lanes can store neighbouring elements in any layout.
#pragma once
#include "gpu/sm80/epilogue.cuh"
#include "implicit_gemm/rolling/load.cuh"
#include "plain/mend.cuh"
#include "transform/pack.cuh"

namespace convprim::rolling {

// The sums of up to four channels of one pixel, as a fragment for apply_epilogue.
template <class T>
struct ChannelPack {
  float (&sums)[kPack];
  const Arguments& arguments;
  const float2* terms;
  int offset, count;

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& /*epilogue*/, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kPack; i += 2) {
      const float4 pair = *reinterpret_cast<const float4*>(terms + i);
      visit(sums[i], pair.x, pair.y);
      visit(sums[i + 1], pair.z, pair.w);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, const Visit& visit) const {
    const T* const from = static_cast<const T*>(epilogue.residual) + offset;
#pragma unroll
    for (int i = 0; i < kPack; ++i) visit(sums[i], i < count ? float(*strided(from, i, arguments.out_channel)) : 0);
  }
  DEVICE bool takes_over(const Activation<float>& activation) const {
    return (sizeof(T) == 2 && activate_if_common(activation, sums)) || activate_in_a_loop(activation, sums);
  }
};

template <class T>
class Store {
 public:
  // The slice has `outputs` channels from `first_output` on.
  DEVICE Store(const Arguments& arguments, uint8_t* shared, int strip, int first_output, int outputs)
      : arguments_(arguments),
        terms_(reinterpret_cast<const float2*>(shared + arguments.terms_start())),
        staging_(reinterpret_cast<float*>(shared + arguments.staging_start()) +
                 threadIdx.x / 32 * arguments.finished * kStagingPitch),
        outputs_(outputs) {
    const ScatterAxis& columns = arguments.columns;
    const LinePlace place(arguments, strip, int(threadIdx.x));
    const bool exists =
        place.exists && place.position < columns.positions && int(threadIdx.x) < arguments.strip_pixels();
    column_ = exists ? (columns.first + place.position) * columns.stride - columns.pad : columns.output;
    offset_ = unsigned(place.image) * arguments.out_image + place.depth * arguments.depth.out_stride +
              first_output * arguments.out_channel;
  }

  DEVICE static void fill_terms(const Arguments& arguments, uint8_t* shared, int first_output, int outputs) {
    const int index = int(threadIdx.x), channel = first_output + min(index, outputs - 1);
    if (index >= arguments.packs * kPack) return;
    reinterpret_cast<float2*>(shared + arguments.terms_start())[index] = {arguments.epilogue.scale_of<T>(channel),
                                                                          arguments.epilogue.bias_of<T>(channel)};
  }

  // Moves the finished columns, which begin at `start`, out of the ring, and leaves zeros there. It tells the whole
  // warp whether they are all finite.
  template <int kTiles>
  DEVICE bool take(float (&sums)[2][kTiles][4], int start) const {
    const int lane = int(threadIdx.x % 32), first = 2 * (lane % 4) - start;
    float* const own = staging_ + first * kStagingPitch + lane / 4;
    float total = 0;
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (8 * tile + 8 <= start || 8 * tile >= start + arguments_.finished) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int column = 8 * tile + i / 4;
        if (unsigned(first + column) >= unsigned(arguments_.finished)) continue;
        float& sum = sums[i % 4 / 2][tile][i % 2 * 2 + i / 4];
        own[column * kStagingPitch + i % 4 * 8] = sum;
        total += sum;
        sum = 0;
      }
    }
    __syncwarp();
    return __all_sync(~0U, isfinite(total));
  }

  // Both work on what was taken, which is that position along the rows. The filter has zeros off a bundle's diagonal
  // and past its last tap, so a sum that is not finite may owe that to another window.
  DEVICE void mend(int position) const {
    for_each_pack(position, [&](float* sums, int pack, int offset) {
#pragma unroll 1
      for (int i = 0; i < min(outputs_ - pack * kPack, kPack); ++i) {
        float& sum = sums[i * arguments_.channel_step * kStagingPitch];
        sum = mended<T>(arguments_.plain, offset + i * arguments_.out_channel, sum);
      }
    });
  }
  DEVICE void write(int position) const {
    for_each_pack(position, [&](const float* sums, int pack, int offset) { write_pack(sums, pack, offset); });
  }

 private:
  // Calls visit(its first sum, its number, its first output's offset) for this lane's packs.
  template <class Visit>
  DEVICE void for_each_pack(int position, const Visit& visit) const {
    const Arguments& arguments = arguments_;
    const ScatterAxis &rows = arguments.rows, &columns = arguments.columns;
#pragma unroll 1
    for (int index = int(threadIdx.x % 32); index < kWarpPixels * columns.stride * arguments.lane_packs.value;
         index += 32) {
      int pixel = index;
      const int first_pack = arguments.lane_packs.peel(pixel), phase = arguments.phases.peel(pixel);
      const unsigned column = __shfl_sync(~0U, column_, pixel) + phase;
      const unsigned offset = __shfl_sync(~0U, offset_, pixel) + column * columns.out_stride;
#pragma unroll 1
      for (int row_phase = 0; row_phase < rows.stride && column < unsigned(columns.output); ++row_phase) {
        const unsigned row = position * rows.stride + row_phase - rows.pad;
        if (row >= unsigned(rows.output)) continue;
        float* const sums =
            staging_ + (row_phase * columns.stride + phase) * arguments.slice_outputs * kStagingPitch + pixel;
#pragma unroll 1
        for (int pack = first_pack; pack * kPack < outputs_; pack += arguments.lane_packs.value)
          visit(sums + pack * arguments.pack_step * kStagingPitch, pack,
                int(offset + row * rows.out_stride + pack * kPack * arguments.out_channel));
      }
    }
  }

  DEVICE void write_pack(const float* from, int pack, int offset) const {
    const Arguments& arguments = arguments_;
    const int count = outputs_ - pack * kPack;
    float sums[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] = i < count ? from[i * arguments.channel_step * kStagingPitch] : 0;
    if (arguments.only_scales) {
      for_each_sum(sums, [&](float& sum) { sum *= arguments.epilogue.alpha; });
    } else {
      apply_epilogue(arguments.epilogue, ChannelPack<T>{sums, arguments, terms_ + pack * kPack, offset, count});
    }
    const auto values = gpu::Pack<T, kPack>::rounded(sums);
    T* const to = static_cast<T*>(arguments.output) + offset;
    if (arguments.stores_vectors) return values.store(to);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (i < count) *strided(to, i, arguments.out_channel) = values.lanes[i];
  }

  const Arguments& arguments_;
  const float2* terms_;
  float* staging_;
  int outputs_;
  // Of this thread's pixel: its first output's column, which is past the row if there is none, and its plane's offset.
  int column_;
  unsigned offset_;
};

}  // namespace convprim::rolling
