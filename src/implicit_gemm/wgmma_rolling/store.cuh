// How a warp of implicit_gemm.hopper_rolling writes the outputs that a row has finished. Their sums pass through shared
// memory, as [column][pixel], so that neighbouring lanes can store neighbouring elements in any layout.
#pragma once
#include "gpu/sm80/epilogue.cuh"
#include "implicit_gemm/wgmma_rolling/load.cuh"
#include "plain/mend.cuh"
#include "transform/pack.cuh"

namespace convprim::wgmma_rolling {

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
  DEVICE bool takes_over(const Activation<float>& activation) const { return activate_if_smooth<T>(activation, sums); }
};

template <class T>
class Store {
 public:
  // The slice has `outputs` channels from `first_output` on.
  DEVICE Store(const Arguments& arguments, uint8_t* shared, int section, int first_output, int outputs)
      : arguments_(arguments),
        terms_(reinterpret_cast<const float2*>(shared + arguments.terms_start())),
        staging_(reinterpret_cast<float*>(shared + arguments.staging_start()) +
                 threadIdx.x / 32 * arguments.staging_floats()),
        first_output_(first_output),
        outputs_(outputs) {
    const ScatterAxis& columns = arguments.columns;
    const LinePlace place(arguments, section, int(threadIdx.x));
    const bool exists =
        place.exists && place.position < columns.positions && int(threadIdx.x) < arguments.section_pixels();
    column_ = exists ? (columns.first + place.position) * columns.stride - columns.pad : columns.output;
    offset_ = unsigned(place.image) * arguments.out_image + place.depth * arguments.depth.out_stride +
              first_output * arguments.out_channel;
  }

  DEVICE static void fill_terms(const Arguments& arguments, uint8_t* shared, int first_output, int outputs) {
    const int index = int(threadIdx.x), channel = first_output + min(index, outputs - 1);
    if (index >= arguments.packs() * kPack) return;
    reinterpret_cast<float2*>(shared + arguments.terms_start())[index] = {arguments.epilogue.scale_of<T>(channel),
                                                                          arguments.epilogue.bias_of<T>(channel)};
  }

  // The columns that follow those which are reached stay zero.
  DEVICE static void clear_staging(const Arguments& arguments, uint8_t* shared) {
    auto* const staging = reinterpret_cast<float4*>(shared + arguments.staging_start());
    for (int i = int(threadIdx.x); i < arguments.threads / kWarpPixels * arguments.staging_floats() / 4;
         i += arguments.threads)
      staging[i] = {};
  }

  template <int kSums>
  DEVICE void stage(const float (&sums)[2][kSums]) const {
    const int columns = moves_thirds<kSums>() ? 2 * kSums / 3 : arguments_.reached, left = columns - own_column();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (i % 4 == 0 && 2 * i >= columns) break;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (i / 4 * 8 + i % 2 < left) own_sums()[place(half, i)] = sums[half][i];
    }
    __syncwarp();
  }

  // Gives each column the sum that is a row further on.
  template <int kSums>
  DEVICE void move_down(float (&sums)[2][kSums]) const {
    if (moves_thirds<kSums>()) {
#pragma unroll
      for (int i = 0; i < 2 * kSums; ++i)
        sums[i % 2][i / 2] = i / 2 + kSums / 3 < kSums ? sums[i % 2][(i / 2 + kSums / 3) % kSums] : 0;
      return;
    }
    const float* const next = own_sums() + arguments_.finished * kStagingPitch;
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) {
      if (i % 8 == 0 && i >= arguments_.reached) break;
      sums[i % 2][i / 2] = next[place(i % 2, i / 2)];
    }
  }

  // Writes the staged outputs of that position along the rows, but for those that are not finite. It tells the whole
  // warp whether there were none.
  DEVICE bool write(int position) const {
    bool is_whole = true;
    for_each_pack(position, [&](const float* from, int pack, int offset) {
      float sums[kPack];
      read(from, sums) ? write_pack(sums, pack, offset) : void(is_whole = false);
    });
    return __all_sync(~0U, is_whole);
  }

  // Writes the rest. The filter has zeros off a bundle's diagonal and past its last tap, so they may owe their values
  // to other windows.
  DEVICE void mend(int position) const {
    for_each_pack(position, [&](const float* from, int pack, int offset) {
      float sums[kPack];
      if (read(from, sums)) return;
#pragma unroll 1
      for (int i = 0; i < min(outputs_ - pack * kPack, kPack); ++i) {
        const int at = offset + i * arguments_.out_channel;
        const float sum = mended<T>(arguments_.plain, at, from[i * kStagingPitch]);
        static_cast<T*>(arguments_.output)[at] =
            arguments_.epilogue.finish<T>(sum, at, first_output_ + pack * kPack + i);
      }
    });
  }

 private:
  template <int kSums>
  DEVICE bool moves_thirds() const {
    return kSums % 12 == 0 && arguments_.moves_thirds;
  }
  DEVICE static int own_column() { return int(threadIdx.x % 4 * 2); }
  DEVICE float* own_sums() const { return staging_ + own_column() * kStagingPitch + threadIdx.x % 32 / 4; }
  // Of sum i of one of the two products, from own_sums().
  DEVICE static constexpr int place(int half, int i) {
    return (i / 4 * 8 + i % 2) * kStagingPitch + i / 2 % 2 * 16 + half * 8;
  }

  // Calls visit(its first sum, its number, its first output's offset) for this lane's packs.
  template <class Visit>
  DEVICE void for_each_pack(int position, const Visit& visit) const {
    const Arguments& arguments = arguments_;
    const ScatterAxis &rows = arguments.rows, &columns = arguments.columns;
    const int first_row = position * rows.stride - rows.pad, begin = max(-first_row, 0),
              end = min(rows.stride, rows.output - first_row);
    const int phase_floats = arguments.slice_outputs * kStagingPitch;
#pragma unroll 1
    for (int turn = 0; turn < columns.stride; ++turn) {
      int pixel = turn * 32 + int(threadIdx.x % 32);
      const int phase = arguments.phases.peel(pixel);
      const unsigned column = __shfl_sync(~0U, column_, pixel) + phase;
      unsigned offset =
          __shfl_sync(~0U, offset_, pixel) + column * columns.out_stride + (first_row + begin) * rows.out_stride;
      const float* sums = staging_ + (begin * columns.stride + phase) * phase_floats + pixel;

#pragma unroll 1
      for (int row = begin; row < end; ++row, offset += rows.out_stride, sums += columns.stride * phase_floats) {
#pragma unroll 1
        for (int pack = 0; pack * kPack < outputs_ && column < unsigned(columns.output); ++pack)
          visit(sums + pack * kPack * kStagingPitch, pack, int(offset + pack * kPack * arguments.out_channel));
      }
    }
  }

  // Returns whether they are finite. A pack that is not full has other columns for its last.
  DEVICE static bool read(const float* from, float (&sums)[kPack]) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] = from[i * kStagingPitch];
    return isfinite(sums[0] + sums[1] + (sums[2] + sums[3]));
  }

  DEVICE void write_pack(float (&sums)[kPack], int pack, int offset) const {
    const Arguments& arguments = arguments_;
    const int count = outputs_ - pack * kPack;
    if (!arguments.stores_sums)
      apply_epilogue(arguments.epilogue, ChannelPack<T>{sums, arguments, terms_ + pack * kPack, offset, count});
    const auto values = gpu::Pack<T, kPack>::rounded(sums);
    T* const to = strided(static_cast<T*>(arguments.output), 1, offset);
    if (arguments.stores_vectors) return values.store(to);
    *to = values.lanes[0];
#pragma unroll
    for (int i = 1; i < kPack; ++i)
      if (i < count) *strided(to, i, arguments.out_channel) = values.lanes[i];
  }

  const Arguments& arguments_;
  const float2* terms_;
  float* staging_;
  int first_output_, outputs_;
  // Of this thread's pixel: its first output's column, which is past the row if there is none, and its plane's offset.
  int column_;
  unsigned offset_;
};

}  // namespace convprim::wgmma_rolling
