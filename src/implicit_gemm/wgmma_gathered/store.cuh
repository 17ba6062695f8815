// A warpgroup's sums -> the output, by way of a buffer in shared memory that holds 64 rows of some columns.
//
// Straight from the registers, each request would write 32 bytes, and parts of sectors wherever a plane is not a
// multiple of eight. Those are several times slower than whole lines. And as all blocks end their tiles together,
// memory cannot take the stores as they come: a tile's last columns stay in the buffer, to leave during the next main
// loop.
#pragma once
#include "implicit_gemm/wgmma_gathered/fragment.cuh"

namespace convprim::wgmma_gathered {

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
      read(values, runs_down());
      write(values, has_vectors());
    }
  }

  // Stores finished sums. If `defers`, the caller must drain the rest.
  template <class Locate>
  DEVICE void put(const typename C::Sums& sums, const Activation<float>& activation, const Target<Locate>& target,
                  bool defers) {
    const int thread = int(settled(threadIdx.x % 128)), barrier = 1 + warp_ / 4;
    const bool lanes_down = layout_.order == StoreOrder::kRows;
    const int row = runs_down() ? thread % 16 * 4 : lanes_down ? thread % 64 : thread / 2;
    const int column = runs_down() ? thread / 16 : (lanes_down ? thread / 64 : thread % 2) * kVectorFloats;
    const uint32_t buffer = shared_ + layout_.offset + warp_ / 4 * layout_.rounds * kRoundBytes;
    const uint32_t own = buffer + thread % 4 * 2 * kPitchBytes + (thread / 32 * 16 + thread % 32 / 4) * 4;
    if (defers) drain();
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      const RowTarget place = target.locate(m, row);
      offset_ = place.offset + column * layout_.column_stride;
      columns_ = place.exists ? target.columns - column : 0;
      // The first batch is the short one, so that the last fills the buffer.
#pragma unroll 1
      for (int first = 0, end = layout_.first_rounds; first < kRounds; first = end, end += layout_.rounds) {
        sync_threads(barrier);  // the batch before has been read
        deposit(sums[m], own - first * kRoundBytes, first, end);
        sync_threads(barrier);
        from_ = buffer + column * kPitchBytes + row * 4;
        runs_ = (end - first) * kRoundColumns / kRunColumns;
        if (!activation.is_piecewise_linear()) {
          drain_smoothly(activation);
        } else if (!defers || m + 1 < C::kBlocks || end < kRounds) {
          drain_batch();
        }
      }
    }
  }

  // Stores the maxima of a block's 16 windows. Rows 16 i + j and 16 i + j + 8 lie below each other, an even row is left
  // of the next, and window i goes where row 4 i is located.
  template <class Locate>
  DEVICE void put_maxima(const typename C::Sums& sums, const Target<Locate>& target) const {
    constexpr int kWindows = 16, kPitch = (kWindows + 1) * 4, kBatch = kRoundBytes / kPitch;
    const int thread = int(settled(threadIdx.x % 128)), barrier = 1 + warp_ / 4, right = thread / 4 % 2;
    const bool down = layout_.rows_are_neighbours();
    const int window = down ? thread % kWindows : thread / kRunColumns,
              column = down ? thread / kWindows : thread % kRunColumns;
    const uint32_t buffer = shared_ + layout_.offset + warp_ / 4 * layout_.rounds * kRoundBytes;
    const uint32_t own = buffer + (thread % 4 * 2 + right) * kPitch + thread / 8 * 4;
    const int stride = int(uniform(layout_.column_stride));
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      const RowTarget place = target.locate(m, 4 * window);
#pragma unroll
      for (int first = 0; first < C::kColumns; first += kBatch) {
        sync_threads(barrier);  // the batch before has been read
#pragma unroll
        for (int j = 0; j < kBatch && first + j < C::kColumns; j += kRunColumns) {
          const float* const four = &sums[m][(first + j) / 2];
          const float even = larger(four[0], four[2]), odd = larger(four[1], four[3]);
          store_shared(own + j * kPitch, larger(right ? odd : even, __shfl_xor_sync(~0U, right ? even : odd, 4)));
        }
        sync_threads(barrier);
#pragma unroll
        for (int j = 0; j < kBatch && first + j < C::kColumns; j += kRunColumns) {
          const float value = __uint_as_float(load_shared(buffer + (column + j) * kPitch + window * 4));
          if (place.exists && first + j + column < target.columns)
            output_[place.offset + (first + j + column) * stride] = value;
        }
      }
    }
  }

 private:
  static constexpr int kRunColumns = 8, kRounds = C::kColumns / kRoundColumns;
  using Run = float[kVectorFloats];

  DEVICE bool runs_down() const { return layout_.order == StoreOrder::kRowVectors; }
  DEVICE bool has_vectors() const { return runs_down() || layout_.order == StoreOrder::kColumnVectors; }

  DEVICE static void deposit(const float (&sums)[C::kCount], uint32_t to, int first, int end) {
    constexpr int kEach = kRoundColumns / 2;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round < first || round >= end) continue;
#pragma unroll
      for (int i = round * kEach; i < (round + 1) * kEach; ++i)
        store_shared(to + (i / 4 * 8 + i % 2) * kPitchBytes + i / 2 % 2 * 32, sums[i]);
    }
  }

  // Each of these two moves on to the next run.
  DEVICE void read(Run& values, bool down) {
    if (down) {
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
                   : "r"(from_)
                   : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i) values[i] = __uint_as_float(load_shared(from_ + i * kPitchBytes));
    }
    from_ += kRunColumns * kPitchBytes;
  }
  DEVICE void write(const Run& values, bool as_vector) {
    float* const to = output_ + offset_;
    if (as_vector) {
      if (columns_ > 0) *reinterpret_cast<float4*>(to) = {values[0], values[1], values[2], values[3]};
    } else {
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i)
        if (i < columns_) to[i * layout_.column_stride] = values[i];
    }
    offset_ += kRunColumns * layout_.column_stride;
    columns_ -= kRunColumns;
    --runs_;
  }

  // Writes a batch that is whole. Few warps run here, so each must have a round in flight, and no branch on the order.
  DEVICE void drain_batch() {
    auto drain_as = [&](bool down, bool vectors) {
#pragma unroll 1
      do {
        Run round[kRoundColumns / kRunColumns];
#pragma unroll
        for (Run& values : round) read(values, down);
#pragma unroll
        for (const Run& values : round) write(values, vectors);
      } while (runs_ > 0);
    };
    runs_down() ? drain_as(true, true) : has_vectors() ? drain_as(false, true) : drain_as(false, false);
  }

  // Writes all the runs in the buffer. Smooth functions are too long to unroll, so values take turns in one register.
  DEVICE void drain_smoothly(const Activation<float>& activation) {
    while (runs_ > 0) {
      Run values;
      read(values, runs_down());
#pragma unroll 1
      for (int turn = 0; turn < kVectorFloats; ++turn) {
        const float result = activation.smooth(values[0]);
        values[0] = values[1];
        values[1] = values[2];
        values[2] = values[3];
        values[3] = result;
      }
      write(values, has_vectors());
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

}  // namespace convprim::wgmma_gathered
