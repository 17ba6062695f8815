// The epilogue, applied to a warpgroup's sums where they lie. A smooth activation is left to the store.
#pragma once
#include "gpu/ampere/async_copy.cuh"
#include "gpu/ampere/ramp.cuh"
#include "implicit_gemm/float/hopper/products.cuh"

namespace convprim::float_gemm {

struct RowTarget {
  int offset;  // in the tile's first column
  bool exists;
};

// A warpgroup's part of the output. locate(m, row) gives the RowTarget of a row of its block m.
template <class Locate>
struct Target {
  int columns, first_channel;  // of the tile, as far as they exist
  Locate locate;
};
template <class Locate>
DEVICE Target<Locate> make_target(int columns, int first_channel, Locate locate) {
  return {columns, first_channel, locate};
}

// Into L2, ahead of the main loop.
template <class C, class Locate>
DEVICE void prefetch_residual(const float* residual, const StoreLayout& layout, const Target<Locate>& target) {
  constexpr int kSectorFloats = 8;
  const int thread = int(settled(threadIdx.x % 128));
  const bool down = layout.rows_are_neighbours();
  const int row = down ? thread % 8 * kSectorFloats : thread / 2;
#pragma unroll 1
  for (int m = 0; m < C::kBlocks; ++m) {
    const RowTarget own = target.locate(m, row);
    const int end = own.exists ? target.columns : 0;
#pragma unroll 1
    for (int column = down ? thread / 8 : thread % 2 * kSectorFloats; column < end; column += 2 * kSectorFloats)
      prefetch_to_l2(residual + (own.offset + column * layout.column_stride));
  }
}

template <int kCount>
DEVICE void scale_and_bias(float (&sums)[kCount], const Epilogue<float>& epilogue, int first_channel, int columns) {
  if (epilogue.bias != nullptr) {
    const int own_column = int(settled(threadIdx.x % 4 * 2));
    const float* const bias = static_cast<const float*>(epilogue.bias) + first_channel * epilogue.bias_stride;
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int i = pair / 2 * 4 + pair % 2, column = pair / 2 * 8 + pair % 2 + own_column;
      const float value = __ldg(bias + min(column, columns - 1) * epilogue.bias_stride);
      sums[i] = epilogue.alpha * sums[i] + value, sums[i + 2] = epilogue.alpha * sums[i + 2] + value;
    }
  } else if (epilogue.alpha != 1) {
#pragma unroll
    for (float& sum : sums) sum *= epilogue.alpha;
  }
}

// Straight into the registers. A row that does not exist reads in place of the tensor's first, and is never stored.
template <class C, class Locate>
DEVICE void add_residual(float (&sums)[C::kCount], int m, const Epilogue<float>& epilogue, const StoreLayout& layout,
                         const Target<Locate>& target) {
  constexpr int kBatch = C::kConsumerRegisters - C::kBlocks * C::kCount > 64 ? 32 : 16;  // loads in flight
  const int stride = int(uniform(layout.column_stride)), thread = int(settled(threadIdx.x % 128));
  const int own_column = thread % 4 * 2, left = target.columns - own_column;
  int offsets[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowTarget own = target.locate(m, thread / 32 * 16 + thread % 32 / 4 + 8 * half);
    offsets[half] = int(settled((own.exists ? own.offset : 0) + own_column * stride));
  }
  const auto* const residual = static_cast<const float*>(epilogue.residual);
#pragma unroll
  for (int first = 0; first < C::kCount; first += kBatch) {
    float values[kBatch];
#pragma unroll
    for (int i = first; i < min(first + kBatch, C::kCount); ++i) {
      const int column = i / 4 * 8 + i % 2;
      values[i - first] = column < left ? residual[offsets[i / 2 % 2] + column * stride] : 0;
    }
#pragma unroll
    for (int i = first; i < min(first + kBatch, C::kCount); ++i) sums[i] += epilogue.beta * values[i - first];
  }
}

template <class C, class Locate>
DEVICE void finish(typename C::Sums& sums, const Epilogue<float>& epilogue, const StoreLayout& layout,
                   const Target<Locate>& target) {
#pragma unroll
  for (int m = 0; m < C::kBlocks; ++m) {
    scale_and_bias(sums[m], epilogue, target.first_channel, target.columns);
    if (epilogue.residual != nullptr) add_residual<C>(sums[m], m, epilogue, layout, target);
    if (epilogue.activation.mode == ActivationMode::kRelu) {
#pragma unroll
      for (float& sum : sums[m]) sum = larger(sum, 0);
    } else if (epilogue.activation.mode != ActivationMode::kIdentity) {
      const Ramp ramp(epilogue.activation);
#pragma unroll
      for (float& sum : sums[m]) ramp.apply(sum);
    }
  }
}

}  // namespace convprim::float_gemm
