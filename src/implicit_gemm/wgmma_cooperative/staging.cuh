// The way of a tile's results through shared memory, from where TMA stores them in batches. The last batch drains
// behind the next tile's products. A fence takes as long as the arithmetic of a box, so a batch has just one. Rows that
// are ragged or strided leave by the warp's own stores.
#pragma once
#include "gpu/sm90/store_matrices.cuh"
#include "gpu/sm90/tma.cuh"
#include "implicit_gemm/wgmma_cooperative/block.cuh"
#include "transform/pack.cuh"

namespace convprim::wgmma_cooperative {

// What a thread finishes at a time. Sum i of a piece lies in column i / 4 * 8 + i % 2 from the thread's first, and in
// the lower of its two rows if i / 2 is odd.
constexpr int kPieceColumns = 32, kPieceSums = kPieceColumns / 2;
constexpr int kPieceBytes = kWarpRows * kPieceColumns * 2, kBatchPieces = kBatchBytes / kPieceBytes;
using Words = gpu::Pack<uint32_t, kPieceSums / 2>;

DEVICE int lane() { return int(threadIdx.x % 32); }

// Where each of a thread's two rows starts in the output, or -1 if it does not exist.
struct OwnRows {
  int offsets[2];
};

// For a channels-last output. Each warp stores its 16 rows by itself, and so waits for no other.
template <int kWidth, Form kForm>
class RowStaging {
 public:
  DEVICE RowStaging(const Parameters& parameters, const Place<kForm>& place, int warp, uint32_t memory)
      : parameters_(parameters), place_(place), warp_row_(warp * kWarpRows), memory_(memory) {}

  // Returns whether the warp has anything to store.
  DEVICE bool begin_tile(int first_row) {
    row_ = first_row + warp_row_ - (kForm == Form::kGradient ? place_.row_shift : 0);
    return warp_row_ < parameters_.row_step && row_ < parameters_.rows;
  }
  DEVICE OwnRows own_rows() const { return {{offset_of(lane() / 4), offset_of(lane() / 4 + 8)}}; }

  // Waits until TMA has read the batch that was last in this place.
  DEVICE void begin_batch() const {
    parameters_.has_two_batches ? wait_for_stores_to_read<1>() : wait_for_stores_to_read<0>();
    __syncwarp();
  }

  // `piece` counts within the batch. A line of 128 bytes is swizzled by its row, and one of 64 by its pair of rows.
  DEVICE void put(int piece, const Words& words) const {
    const uint32_t box = memory_ + next_ + piece / kBoxPieces * kBoxPieces * kPieceBytes;
    const int swizzle = kLineBytes == kRowBytes ? lane() % 8 : lane() % 8 / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = piece % kBoxPieces * 4 + 2 * i + lane() / 16;
      store_matrices(box + lane() % 16 * kLineBytes + (vector ^ swizzle) * kVectorBytes, words.lanes + 4 * i);
    }
  }
  DEVICE void put(int piece, const float* sums) const {
    const int row = lane() / 4;
    const uint32_t line = memory_ + next_ + piece * 2 * kPieceBytes + row * kRowBytes + lane() % 2 * sizeof(float2);
#pragma unroll
    for (int i = 0; i < kPieceSums; i += 2) {
      const int vector = i / 4 * 2 + lane() % 4 / 2;
      *in_shared<float2>(line + i / 2 % 2 * 8 * kRowBytes + (vector ^ row) * kVectorBytes) = {sums[i], sums[i + 1]};
    }
  }

  DEVICE void end_batch(int first_column, int columns, bool of_floats) {
    if ((of_floats || kForm == Form::kScattered) && !place_.stores_by_tma(parameters_)) {
      __syncwarp();
      if constexpr (kForm == Form::kGradient) store_floats(first_column, columns);
      if constexpr (kForm == Form::kScattered) store_vectors(first_column, columns);
      return;
    }
    const int box_width = box_columns(kWidth, of_floats),
              box_bytes = of_floats ? 2 * kPieceBytes : kWarpRows * kLineBytes;
    async_proxy_fence();
    __syncwarp();
    if (lane() == 0) {
#pragma unroll
      for (int box = 0; box * kBoxPieces < kBatchPieces && (box == 0 || box * box_width < columns); ++box)
        tma_store(memory_ + next_ + box * box_bytes, parameters_.output_map,
                  {first_column + box * box_width, place_.tap.index, row_, place_.result});
      commit_stores();
    }
    if (parameters_.has_two_batches) next_ ^= kBatchBytes;
  }

 private:
  static constexpr int kLineBytes = 2 * box_columns(kWidth, false);
  static constexpr int kBoxPieces = box_columns(kWidth, false) / kPieceColumns;

  // Of one of the warp's rows in the output, or -1.
  DEVICE int offset_of(int row) const {
    row += row_;
    if (unsigned(row) >= unsigned(parameters_.rows)) return -1;
    if (kForm != Form::kScattered || !parameters_.is_strided)
      return row * parameters_.row_stride + place_.tap.index * parameters_.tap_stride;
    wgmma_shared::Pixel pixel = parameters_.phases[0].windows.pixels.run_pixel(row);
#pragma unroll
    for (int i = 0; i < kSpatialRank; ++i)
      pixel.at[i] = pixel.at[i] * parameters_.strides[i] + place_.phase_in(parameters_).first[i];
    return parameters_.dx.contains(pixel) ? parameters_.dx.offset(pixel) : -1;
  }

  // The address of a byte of a row of the batch.
  template <int kLine>
  DEVICE uint32_t staged(int row, unsigned byte) const {
    const int swizzle = kLine == kRowBytes ? row % 8 : row % 8 / 2;
    return memory_ + next_ + (byte / kLine * kWarpRows + row) * kLine + (byte % kLine ^ swizzle * kVectorBytes);
  }

  // The shift has put the batch's vectors on those of the output. Only a row's first and last may be partial.
  DEVICE void store_vectors(int first_column, int columns) const {
    auto* const output = static_cast<uint16_t*>(parameters_.output) + first_column;
    const int row = lane() % kWarpRows, offset = offset_of(row), column = row * kOctet;
    const bool is_whole = first_column + column >= 0 && column + kOctet <= columns;
#pragma unroll 4
    for (int i = 0; i < kWarpRows; i += 2) {
      const int other = i + lane() / kWarpRows, start = __shfl_sync(~0U, offset, other);
      if (is_whole && start >= 0)
        *reinterpret_cast<uint4*>(output + start + column) = *in_shared<uint4>(staged<kLineBytes>(other, 2 * column));
    }
    const int head_end = first_column < 0 ? kOctet : 0;
    const int begin = lane() < kWarpRows ? max(-first_column, 0) : max(columns & -kOctet, head_end);
    const int end = offset < 0 ? 0 : lane() < kWarpRows ? min(head_end, columns) : columns;
#pragma unroll 1
    for (int i = begin; i < end; ++i) output[offset + i] = *in_shared<uint16_t>(staged<kLineBytes>(row, 2 * i));
  }

  // Into the partial result of the block's residue and split.
  DEVICE void store_floats(int first_column, int columns) const {
    const int64_t result = place_.result * parameters_.residues.value + place_.residue;
    float* const output = static_cast<float*>(parameters_.output) + result * parameters_.image_stride + first_column;
#pragma unroll 1
    for (int column = lane(); column < columns; column += 32) {
      if (first_column + column < 0) continue;
#pragma unroll 4
      for (int row = 0; row < kWarpRows; ++row)
        if (const int offset = offset_of(row); offset >= 0)
          output[offset + column] = *in_shared<float>(staged<kRowBytes>(row, 4 * column));
    }
  }

  const Parameters& parameters_;
  const Place<kForm>& place_;
  int warp_row_, row_ = 0;
  uint32_t memory_;
  int next_ = 0;
};

// For a channels-first output. A line has a consumer's 64 pixels of one plane, so its four warps pool their memory.
class PlaneStaging {
 public:
  DEVICE PlaneStaging(const Parameters& parameters, const Place<Form::kPlanes>& /*place*/, int warp, uint32_t memory)
      : parameters_(parameters), warp_(warp), memory_(memory - warp % 4 * parameters.warp_bytes) {}

  DEVICE bool begin_tile(int first_row) {
    image_ = first_row / kBlock + warp_ / 4;
    pixel_ = parameters_.image_boxes.peel(image_) * kBlock;
    return first_row + warp_ * kWarpRows < parameters_.rows;
  }
  DEVICE OwnRows own_rows() const {
    const int pixel = pixel_ + warp_ % 4 * kWarpRows + lane() / 4;
    const int offset = image_ * parameters_.image_stride + pixel;
    return {{pixel < parameters_.pixels ? offset : -1, pixel + 8 < parameters_.pixels ? offset + 8 : -1}};
  }

  DEVICE void begin_batch() const {
    parameters_.has_two_batches ? wait_for_stores_to_read<1>() : wait_for_stores_to_read<0>();
    sync_consumer();
  }

  DEVICE void put(int piece, const Words& words) const {
    const int line = piece * kPieceColumns + lane() / 16 * 8 + lane() % 8, vector = warp_ % 4 * 2 + lane() / 8 % 2;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      store_matrices<true>(memory_ + next_ + (line + 16 * i) * kRowBytes + (vector ^ lane() % 8) * kVectorBytes,
                           words.lanes + 4 * i);
  }

  // Each warp has TMA take one piece.
  DEVICE void end_batch(int first_column, int columns, bool /*of_floats*/) {
    static_assert(kBatchPieces == 4 && kBoxPlanes == kPieceColumns);
    const int column = warp_ % 4 * kPieceColumns;
    async_proxy_fence();
    sync_consumer();
    if (lane() == 0) {
      if (column < columns)
        tma_store(memory_ + next_ + column * kRowBytes, parameters_.output_map,
                  {pixel_, first_column + column, image_});
      commit_stores();
    }
    if (parameters_.has_two_batches) next_ ^= 4 * kBatchBytes;
  }

 private:
  DEVICE void sync_consumer() const { sync_threads(kFirstConsumerBarrier + warp_ / 4); }

  const Parameters& parameters_;
  int warp_, image_ = 0, pixel_ = 0;
  uint32_t memory_;
  int next_ = 0;
};

}  // namespace convprim::wgmma_cooperative
