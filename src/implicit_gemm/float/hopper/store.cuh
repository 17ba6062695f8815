// A warpgroup's sums -> the output, by way of a buffer in shared memory that holds 64 rows of some columns.
//
// Straight from the registers, each request would write 32 bytes, and parts of sectors wherever a plane is not a
// multiple of eight. Those are several times slower than whole lines. And as all blocks end their tiles together,
// memory cannot take the stores as they come: a tile's last columns stay in the buffer, to leave during the next main
// loop.
#pragma once
#include "gpu/ampere/ramp.cuh"
#include "implicit_gemm/float/hopper/products.cuh"
#include "transform/pack.cuh"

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
  DEVICE void put(typename C::Sums& sums, const Epilogue<float>& epilogue, int columns, int first_channel, bool defers,
                  Locate locate) {
    const int thread = int(settled(threadIdx.x % 128)), barrier = 1 + warp_ / 4;
    const bool lanes_down = layout_.order == StoreOrder::kRows;
    const int row = runs_down() ? thread % 16 * 4 : lanes_down ? thread % 64 : thread / 2;
    const int column = runs_down() ? thread / 16 : (lanes_down ? thread / 64 : thread % 2) * kVectorFloats;
    const uint32_t buffer = shared_ + layout_.offset + warp_ / 4 * layout_.rounds * kRoundBytes;
    const uint32_t own = buffer + thread % 4 * 2 * kPitchBytes + (thread / 32 * 16 + thread % 32 / 4) * 4;
    const bool leaves_rest = epilogue.residual != nullptr || !epilogue.activation.is_piecewise_linear();
    columns = min(columns, C::kColumns);
    if (defers) drain();
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) {
      finish(sums[m], epilogue, first_channel, thread % 4 * 2, columns, !leaves_rest);
      const RowTarget target = locate(m, row);
      offset_ = target.offset + column * layout_.column_stride, columns_ = target.exists ? columns - column : 0;
      if (epilogue.residual != nullptr) prefetch(static_cast<const float*>(epilogue.residual));
        // The first batch is the short one, so that the last fills the buffer.
#pragma unroll 1
      for (int first = 0, end = layout_.first_rounds; first < kRounds; first = end, end += layout_.rounds) {
        sync_threads(barrier);  // the batch before has been read
        deposit(sums[m], own - first * kRoundBytes, first, end);
        sync_threads(barrier);
        from_ = buffer + column * kPitchBytes + row * 4, runs_ = (end - first) * kRoundColumns / kRunColumns;
        if (leaves_rest) {
          drain_through(epilogue);
        } else if (!defers || m + 1 < C::kBlocks || end < kRounds) {
          drain();
        }
      }
    }
  }

 private:
  static constexpr int kRunColumns = 8, kRounds = C::kColumns / kRoundColumns;
  using Run = float[kVectorFloats];

  DEVICE bool runs_down() const { return layout_.order == StoreOrder::kRowVectors; }
  DEVICE bool has_vectors() const { return runs_down() || layout_.order == StoreOrder::kColumnVectors; }

  // The bias, and then a piecewise linear activation if `activates`. The thread's columns start at `own_column`.
  DEVICE static void finish(float (&sums)[C::kCount], const Epilogue<float>& epilogue, int first_channel,
                            int own_column, int columns, bool activates) {
    if (epilogue.bias != nullptr) {
      const float* const bias = static_cast<const float*>(epilogue.bias) + first_channel * epilogue.bias_stride;
#pragma unroll
      for (int pair = 0; pair < C::kCount / 2; ++pair) {
        const int i = pair / 2 * 4 + pair % 2, column = pair / 2 * 8 + pair % 2 + own_column;
        const float value = __ldg(bias + min(column, columns - 1) * epilogue.bias_stride);
        sums[i] = epilogue.alpha * sums[i] + value, sums[i + 2] = epilogue.alpha * sums[i + 2] + value;
      }
    } else if (epilogue.alpha != 1) {
#pragma unroll
      for (float& sum : sums) sum *= epilogue.alpha;
    }
    if (!activates || epilogue.activation.mode == ActivationMode::kIdentity) return;
    const Ramp ramp(epilogue.activation);
#pragma unroll
    for (float& sum : sums) ramp.apply(sum);
  }

  DEVICE static void deposit(const float (&sums)[C::kCount], uint32_t to, int first, int end) {
    constexpr int kEach = kRoundColumns / 2;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round < first || round >= end) continue;
#pragma unroll
      for (int i = round * kEach; i < (round + 1) * kEach; ++i)
        asm volatile("st.shared.f32 [%0], %1;" ::"r"(to + (i / 4 * 8 + i % 2) * kPitchBytes + i / 2 % 2 * 32),
                     "f"(sums[i])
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
    if (has_vectors()) {
      if (columns_ > 0) *reinterpret_cast<float4*>(to) = {values[0], values[1], values[2], values[3]};
    } else {
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i)
        if (i < columns_) to[i * layout_.column_stride] = values[i];
    }
    from_ += kRunColumns * kPitchBytes, offset_ += kRunColumns * layout_.column_stride;
    columns_ -= kRunColumns, --runs_;
  }

  // The residual under the run that lies `ahead` of the next.
  DEVICE void load_residual(Run& values, const float* residual, int ahead) const {
    const float* const from = residual + (offset_ + ahead * kRunColumns * layout_.column_stride);
    const int columns = residual != nullptr && ahead < runs_ ? columns_ - ahead * kRunColumns : 0;
    if (has_vectors()) {
      const auto pack = gpu::Pack<float>::load_if(columns > 0, from);
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i) values[i] = pack[i];
    } else {
#pragma unroll
      for (int i = 0; i < kVectorFloats; ++i) values[i] = i < columns ? from[i * layout_.column_stride] : 0;
    }
  }

  // Writes all the runs in the buffer, with the residual and the activation. The residual is loaded several runs at a
  // time, and the values of smooth functions, which are too long to unroll, take turns in one register.
  DEVICE void drain_through(const Epilogue<float>& epilogue) {
    constexpr int kBatch = 4;
    const Ramp ramp(epilogue.activation);
    while (runs_ > 0) {
      Run residuals[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) load_residual(residuals[i], static_cast<const float*>(epilogue.residual), i);
#pragma unroll 1
      for (int batch = min(runs_, kBatch); batch > 0; --batch) {
        Run values;
        read(values);
#pragma unroll
        for (int i = 0; i < kVectorFloats; ++i) {
          ramp.apply(values[i] += epilogue.beta * residuals[0][i]);
#pragma unroll
          for (int later = 1; later < kBatch; ++later) residuals[later - 1][i] = residuals[later][i];
        }
#pragma unroll 1
        for (int turn = epilogue.activation.is_piecewise_linear() ? 0 : kVectorFloats; turn > 0; --turn) {
          const float result = epilogue.activation.smooth(values[0]);
          values[0] = values[1], values[1] = values[2], values[2] = values[3], values[3] = result;
        }
        write(values);
      }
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
