// A warpgroup's sums -> the output, by way of a buffer in shared memory that holds 64 rows of some columns.
//
// Straight from the registers, each request would write 32 bytes, and parts of sectors wherever a plane is not a
// multiple of eight. Those are several times slower than whole lines. And as all blocks end their tiles together,
// memory cannot take the stores as they come: a tile's last columns stay in the buffer, to leave during the next main
// loop.
#pragma once
#include "implicit_gemm/float/hopper/products.cuh"

namespace convprim::float_gemm {

struct RowTarget {
  int offset;  // in the tile's first column
  bool exists;
};

// A thread writes a run of four values in every eighth column.
template <class C>
class Store {
 public:
  DEVICE Store(const StoreLayout& layout, float* output, uint32_t shared, int warp)
      : layout_(layout), output_(output), shared_(shared), warp_(warp) {}

  // Writes some of the runs that wait in the buffer.
  DEVICE void drain(int most = C::kColumns) {
#pragma unroll 1
    for (; most > 0 && runs_ > 0; --most) {
      Run values;
      read(values);
      write(values);
    }
  }

  // The output has `columns` columns from the tile's first on. locate(m, row) gives the RowTarget of a row of the
  // warpgroup's block m. If `defers`, the caller must drain the rest.
  template <class Locate>
  DEVICE void put(const typename C::Sums& sums, const Epilogue<float>& epilogue, int columns, int first_channel,
                  bool defers, Locate locate) {
    const int thread = int(settled(threadIdx.x % 128)), barrier = 1 + warp_ / 4;
    const bool lanes_down = layout_.order == StoreOrder::kRows;
    const int row = runs_down() ? thread % 16 * 4 : lanes_down ? thread % 64 : thread / 2;
    const int column = runs_down() ? thread / 16 : (lanes_down ? thread / 64 : thread % 2) * kVectorFloats;
    const uint32_t buffer = shared_ + layout_.offset + warp_ / 4 * layout_.rounds * kRoundBytes;
    const uint32_t own = buffer + thread % 4 * 2 * kPitchBytes + (thread / 32 * 16 + thread % 32 / 4) * 4;
    const bool only_scales = epilogue.only_scales();
    columns = min(columns, C::kColumns);
    if (defers) drain();
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      const RowTarget target = locate(m, row);
      offset_ = target.offset + column * layout_.column_stride, columns_ = target.exists ? columns - column : 0;
      if (epilogue.residual != nullptr) prefetch(static_cast<const float*>(epilogue.residual));
        // The first batch is the short one, so that the last fills the buffer.
#pragma unroll 1
      for (int first = 0, end = layout_.first_rounds; first < kRounds; first = end, end += layout_.rounds) {
        sync_threads(barrier);  // the batch before has been read
        deposit(sums[m], epilogue.alpha, own - first * kRoundBytes, first, end);
        sync_threads(barrier);
        from_ = buffer + column * kPitchBytes + row * 4, runs_ = (end - first) * kRoundColumns / kRunColumns;
        if (only_scales) {
          if (!defers || m + 1 < C::kBlocks || end < kRounds) drain();
          continue;
        }
#pragma unroll 1
        while (runs_ > 0) {
          Run values;
          read(values);
          finish(values, epilogue, first_channel + columns - columns_);
          write(values);
        }
      }
    }
  }

 private:
  static constexpr int kRunColumns = 8, kRounds = C::kColumns / kRoundColumns;
  using Run = float[kVectorFloats];

  DEVICE bool runs_down() const { return layout_.order == StoreOrder::kRowVectors; }

  DEVICE static void deposit(const float (&sums)[C::kCount], float alpha, uint32_t to, int first, int end) {
    constexpr int kEach = kRoundColumns / 2;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round < first || round >= end) continue;
#pragma unroll
      for (int i = round * kEach; i < (round + 1) * kEach; ++i)
        asm volatile("st.shared.f32 [%0], %1;" ::"r"(to + (i / 4 * 8 + i % 2) * kPitchBytes + i / 2 % 2 * 32),
                     "f"(alpha * sums[i])
                     : "memory");
    }
  }

  DEVICE void prefetch(const float* residual) const {
#pragma unroll 1
    for (int column = 0; column < columns_; column += kRunColumns)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(residual + (offset_ + column * layout_.column_stride)));
  }

  DEVICE void read(Run& values) const {
    if (runs_down()) {
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
                   : "r"(from_)
                   : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i) values[i] = __uint_as_float(load_shared(from_ + i * kPitchBytes));
    }
  }

  // Moves on to the next run too.
  DEVICE void write(const Run& values) {
    float* const to = output_ + offset_;
    if (runs_down() || layout_.order == StoreOrder::kColumnVectors) {
      if (columns_ > 0) *reinterpret_cast<float4*>(to) = {values[0], values[1], values[2], values[3]};
    } else {
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i)
        if (i < columns_) to[i * layout_.column_stride] = values[i];
    }
    from_ += kRunColumns * kPitchBytes, offset_ += kRunColumns * layout_.column_stride;
    columns_ -= kRunColumns, --runs_;
  }

  // All of the epilogue but alpha.
  DEVICE void finish(Run& values, const Epilogue<float>& epilogue, int channel) const {
    const float* const residual = static_cast<const float*>(epilogue.residual) + offset_;
    const float* const bias = static_cast<const float*>(epilogue.bias) + channel * epilogue.bias_stride;
#pragma unroll
    for (int i = 0; i < kVectorFloats; ++i) {
      const int column = runs_down() ? 0 : i;
      if (column >= columns_) continue;
      if (epilogue.residual != nullptr)
        values[i] += epilogue.beta * residual[runs_down() ? i : i * layout_.column_stride];
      if (epilogue.bias != nullptr) values[i] += bias[column * epilogue.bias_stride];
    }
    if (epilogue.activation.is_piecewise_linear()) {
#pragma unroll
      for (float& value : values) value = epilogue.activation.piecewise_linear(value);
      return;
    }
    // The others are too long to unroll, so the values take turns in one register.
#pragma unroll 1
    for (int turn = 0; turn < kVectorFloats; ++turn) {
      const float result = epilogue.activation.smooth(values[0]);
      values[0] = values[1], values[1] = values[2], values[2] = values[3], values[3] = result;
    }
  }

  const StoreLayout& layout_;
  float* output_;
  uint32_t shared_;
  int warp_;
  // Of the next run: where it lies in the buffer and in the output, and the output's columns from its own on.
  uint32_t from_ = 0;
  int offset_ = 0, columns_ = 0;
  int runs_ = 0;  // in the buffer
};

}  // namespace convprim::float_gemm
