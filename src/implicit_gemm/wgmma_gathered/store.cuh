// A warpgroup's sums -> the output, by way of a buffer in shared memory that holds 64 rows of some columns.
//
// Straight from the registers, each request would write 32 bytes, and parts of sectors wherever a plane is not a
// multiple of eight. Those are several times slower than whole lines. And as all blocks end their tiles together,
// memory cannot take the stores as they come: a tile's last columns stay in the buffer, to leave during the next main
// loop.
#pragma once
#include "implicit_gemm/wgmma_gathered/fragment.cuh"

namespace convprim::wgmma_gathered {

// A thread writes a run of four values in every eighth column. They lie down four rows, across four columns, or in a
// square of two by two. Only Store<C, true> takes the last two orders, which need the squares.
template <class C, bool kTakesSquares = false>
class Store {
 public:
  DEVICE Store(const StoreLayout& layout, float* output, uint32_t shared, int warp)
      : layout_(layout), output_(output), shared_(shared), warp_(warp) {}

  // Writes some of the runs that wait in the buffer.
  DEVICE void drain(int most = C::kColumns) {
    if (runs_ == 0) return;
    with_order([&](StoreOrder order) {
#pragma unroll 1
      do {
        move<1>(order, layout_.column_stride);
      } while (--most > 0 && runs_ > 0);
    });
  }

  // Whether the sums must come to put() without their epilogue.
  DEVICE bool finishes_late(const Epilogue<float>& epilogue) const {
    return kTakesSquares && layout_.order == StoreOrder::kSpread && !epilogue.only_scales();
  }

  // Stores finished sums. If `defers`, the caller must drain the rest.
  template <class Locate>
  DEVICE void put(const typename C::Sums& sums, const Epilogue<float>& epilogue, const Target<Locate>& target,
                  bool defers) {
    const int thread = int(settled(threadIdx.x % 128)), barrier = 1 + warp_ / 4;
    const int stride = int(uniform(layout_.column_stride));
    int row = thread / 2, column = thread % 2 * kVectorFloats;
    if (layout_.rows_are_neighbours()) {
      const int shift = layout_.order == StoreOrder::kRows ? 0 : layout_.order == StoreOrder::kRowVectors ? 2 : 1;
      row = (thread << shift) % 64;
      column = (thread << shift) / 64 * kVectorFloats >> shift;
    }
    const uint32_t buffer = shared_ + layout_.offset + warp_ / 4 * layout_.rounds * kRoundBytes;
    const uint32_t own = buffer + thread % 4 * 2 * kPitchBytes + (thread / 32 * 16 + thread % 32 / 4) * 4;
    const uint32_t first_run = buffer + column * kPitchBytes + row * 4;
    const bool is_linear = epilogue.activation.is_piecewise_linear();
    if (defers) drain();
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      const RowTarget place = target.locate(m, row);
      offset_ = place.offset + column * stride;
      columns_ = place.exists ? target.columns - column : 0;
      const bool keeps_last = defers && m + 1 == C::kBlocks;
      // The first batch is the short one, so that the last fills the buffer.
      int first = 0, end = layout_.first_rounds;
      if (layout_.order == StoreOrder::kRowVectors && is_linear) {
        // The usual order goes round by round in straight code, up to the batch that stays.
        end = kRounds;
#pragma unroll
        for (; first < kRounds; ++first) {
          if (keeps_last && first == kRounds - layout_.rounds) break;
          sync_threads(barrier);
          deposit(sums[m], own - first * kRoundBytes, first, first + 1);
          sync_threads(barrier);
          from_ = first_run;
          move<kRoundRuns>(StoreOrder::kRowVectors, stride);
        }
        runs_ = 0;
      }
#pragma unroll 1
      for (; first < kRounds; first = end, end += layout_.rounds) {
        sync_threads(barrier);  // the batch before has been read
        deposit(sums[m], own - first * kRoundBytes, first, end);
        sync_threads(barrier);
        from_ = first_run;
        runs_ = (end - first) * kRoundRuns;
        if (finishes_late(epilogue)) {
          finish_spread(epilogue, target.first_column + target.columns);
        } else if (!is_linear) {
          drain_smoothly(epilogue.activation);
        } else if (!keeps_last || end < kRounds) {
          // Few warps run here, so each must have a round in flight, and no branch on the order.
          with_order([&](StoreOrder order) {
#pragma unroll 1
            do {
              move<kRoundRuns>(order, stride);
            } while (runs_ > 0);
          });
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
  static constexpr int kRunColumns = 8, kRounds = C::kColumns / kRoundColumns, kRoundRuns = kRoundColumns / kRunColumns;
  using Run = float[kVectorFloats];

  // Calls function(order) with a constant. Single values are moved alike, whichever way they lie.
  template <class Function>
  DEVICE void with_order(Function function) const {
    if (layout_.order == StoreOrder::kRowVectors) return function(StoreOrder::kRowVectors);
    if (kTakesSquares && layout_.order == StoreOrder::kPairs) return function(StoreOrder::kPairs);
    if (kTakesSquares && layout_.order == StoreOrder::kSpread) return function(StoreOrder::kSpread);
    if (layout_.order == StoreOrder::kColumnVectors) return function(StoreOrder::kColumnVectors);
    function(StoreOrder::kRows);
  }

  // Deposits the rounds from `first` to `end`. Registers have no run-time index, so it finds them by halving.
  template <int kFirst = 0, int kEnd = kRounds>
  DEVICE static void deposit(const float (&sums)[C::kCount], uint32_t to, int first, int end) {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      if (first < kMiddle) deposit<kFirst, kMiddle>(sums, to, first, end);
      if (end > kMiddle) deposit<kMiddle, kEnd>(sums, to, first, end);
    } else {
#pragma unroll
      for (int i = kFirst * kRoundColumns / 2; i < kEnd * kRoundColumns / 2; ++i)
        store_shared(to + (i / 4 * 8 + i % 2) * kPitchBytes + i / 2 % 2 * 32, sums[i]);
    }
  }

  // Each of these two moves on to the next run.
  DEVICE void read(Run& values, StoreOrder order) {
    if (order == StoreOrder::kRowVectors) {
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
                   : "r"(from_)
                   : "memory");
    } else if (order == StoreOrder::kPairs || order == StoreOrder::kSpread) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                     : "=f"(values[i]), "=f"(values[i + 2])
                     : "r"(from_ + i * kPitchBytes)
                     : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i) values[i] = __uint_as_float(load_shared(from_ + i * kPitchBytes));
    }
    from_ += kRunColumns * kPitchBytes;
  }
  DEVICE void write(const Run& values, StoreOrder order, int stride) {
    const auto vector_at = [&](int offset) -> float4& { return *reinterpret_cast<float4*>(output_ + offset); };
    if (order == StoreOrder::kRows) {
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i)
        if (float* const to = output_ + (offset_ + i * stride); i < columns_) *to = values[i];
    } else if (order == StoreOrder::kSpread) {
#pragma unroll
      for (int i = 0; i < 2 && i < columns_; ++i) {
        vector_at(offset_ + i * stride) = {values[i], 0, values[i + 2], 0};
        if (layout_.zeros_offset != 0) vector_at(offset_ + i * stride + layout_.zeros_offset) = {};
      }
    } else if (float4& to = vector_at(offset_); columns_ > 0) {
      to = {values[0], values[1], values[2], values[3]};
    }
    skip(stride);
  }
  DEVICE void skip(int stride) {
    offset_ += kRunColumns * stride;
    columns_ -= kRunColumns;
    --runs_;
  }

  template <int kRuns>
  DEVICE void move(StoreOrder order, int stride) {
    Run runs[kRuns];
#pragma unroll
    for (Run& values : runs) read(values, order);
#pragma unroll
    for (const Run& values : runs) write(values, order, stride);
  }

  // Writes all the runs in the buffer. Smooth functions are too long to unroll, so values take turns in one register.
  DEVICE void drain_smoothly(const Activation<float>& activation) {
    while (runs_ > 0) {
      Run values;
      with_order([&](StoreOrder order) { read(values, order); });
#pragma unroll 1
      for (int turn = 0; turn < kVectorFloats; ++turn) {
        const float result = activation.smooth(values[0]);
        values[0] = values[1];
        values[1] = values[2];
        values[2] = values[3];
        values[3] = result;
      }
      with_order([&](StoreOrder order) { write(values, order, layout_.column_stride); });
    }
  }

  // The zeros of a spread tile have an epilogue too, and no register holds them. This is slow.
  DEVICE void finish_spread(const Epilogue<float>& epilogue, int end_column) {
    for (; runs_ > 0; skip(layout_.column_stride)) {
#pragma unroll 1
      for (int i = 0; i < (layout_.zeros_offset != 0 ? 16 : 8); ++i) {
        const int right = i % 4, column = i / 4 % 2, below = i / 8;
        const int offset = offset_ + column * layout_.column_stride + below * layout_.zeros_offset + right;
        const bool is_sum = below == 0 && right % 2 == 0;
        const float sum = is_sum ? __uint_as_float(load_shared(from_ + column * kPitchBytes + right * 2)) : 0;
        if (column < columns_) output_[offset] = epilogue.finish<float>(sum, offset, end_column - columns_ + column);
      }
      from_ += kRunColumns * kPitchBytes;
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
