// Sums to an output of any type and strides, through the residual and the activation.
//
// Each warp works alone. It puts a chunk of its sums, 16 rows by 32 columns, into shared memory as floats, and takes
// them out again four to a lane, in whichever direction makes the warp's stores coalesce.
#pragma once
#include "gpu/ampere/mma.cuh"
#include "implicit_gemm/hopper/transfers.h"

namespace convprim::hopper {

DEVICE uint32_t pack_pair_as(DataType type, float low, float high) {
  return type == DataType::kHalf ? pack_pair<Half>(low, high) : pack_pair<Bfloat16>(low, high);
}

DEVICE float widen(DataType type, uint32_t bits) {
  return type == DataType::kHalf ? float(bit_cast<Half>(uint16_t(bits))) : float(bit_cast<Bfloat16>(uint16_t(bits)));
}

class ChunkStore {
 public:
  // `columns` has each column's offset in the output.
  DEVICE ChunkStore(const Destination& destination, float* staging, const int* columns)
      : destination_(destination), staging_(staging), columns_(columns) {}

  // d already holds alpha and the bias. Its block m has the rows from first_row + 64 m, which exist below end_row.
  template <int kBlocks, int kCount>
  DEVICE void run(const float (&d)[kBlocks][kCount], int first_row, int end_row, bool activates) const {
    constexpr int kChunks = 2 * kCount / kChunkColumns;
    const int warp_row = first_row + int(threadIdx.x / 32 % 4) * 16;
    // Registers have no run-time index, so only the choice of them is unrolled.
#pragma unroll 1
    for (int chunk = 0; chunk < kBlocks * kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < kBlocks * kChunks; ++i)
        if (i == chunk) put(&d[i / kChunks][i % kChunks * kChunkColumns / 2]);
      __syncwarp();
      const int row = warp_row + chunk / kChunks * kBlock, column = chunk % kChunks * kChunkColumns;
      if (destination_.vector == StoreVector::kColumns) {
        finish<StoreVector::kColumns>(row, end_row, column, activates);
      } else if (destination_.vector == StoreVector::kRows) {
        finish<StoreVector::kRows>(row, end_row, column, activates);
      } else {
        finish<StoreVector::kNone>(row, end_row, column, activates);
      }
      __syncwarp();
    }
  }

 private:
  static constexpr int kItems = 4;  // of four sums, to a lane

  // The swizzle spreads over the banks both four neighbouring rows and four rows that lie four apart.
  DEVICE float* at(int row, int column) const {
    return staging_ + row * kChunkColumns + (column ^ (row ^ row / 4) % 4 * 8);
  }

  DEVICE void put(const float* d) const {
    const int lane = int(threadIdx.x % 32);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      *reinterpret_cast<float2*>(at(lane / 4 + i % 2 * 8, i / 2 * 8 + lane % 4 * 2)) = {d[2 * i], d[2 * i + 1]};
  }

  // Four sums: along the columns for kColumns, otherwise along the rows.
  template <StoreVector kVector>
  struct Item {
    int row, column;
    int offset, count;  // in the output, and how many of the four exist (0 or less for none)

    DEVICE Item(const ChunkStore& store, int i, int first_row, int end_row, int first_column) {
      const int lane = int(threadIdx.x % 32);
      if constexpr (kVector == StoreVector::kColumns) row = lane / 8 + 4 * i, column = lane % 8 * 4;
      if constexpr (kVector == StoreVector::kRows) row = lane % 4 * 4, column = lane / 4 + 8 * i;
      if constexpr (kVector == StoreVector::kNone) row = 4 * i, column = lane;
      const int start = store.columns_[first_column + column];
      offset = start + (first_row + row) * store.destination_.row_stride;
      count = start == kNoOffset ? 0 : end_row - first_row - row;
    }
    DEVICE float* staged(const ChunkStore& store, int e) const {
      return kVector == StoreVector::kColumns ? store.at(row, column) + e : store.at(row + e, column);
    }
  };

  template <StoreVector kVector>
  DEVICE float4 read(const Item<kVector>& item) const {
    const DataType type = destination_.type;
    const auto* floats = static_cast<const float*>(destination_.epilogue.residual) + item.offset;
    const auto* shorts = static_cast<const uint16_t*>(destination_.epilogue.residual) + item.offset;
    if constexpr (kVector == StoreVector::kNone) {
      auto one = [&](int e) {
        const int offset = e * destination_.row_stride;
        return e >= item.count ? 0 : type == DataType::kFloat ? floats[offset] : widen(type, shorts[offset]);
      };
      return {one(0), one(1), one(2), one(3)};
    } else {
      if (type == DataType::kFloat) return item.count > 0 ? *reinterpret_cast<const float4*>(floats) : float4{};
      const uint2 words = item.count > 0 ? *reinterpret_cast<const uint2*>(shorts) : uint2{};
      return {widen(type, words.x), widen(type, words.x >> 16), widen(type, words.y), widen(type, words.y >> 16)};
    }
  }

  template <StoreVector kVector>
  DEVICE void write(const Item<kVector>& item, const float4& sums) const {
    const DataType type = destination_.type;
    auto* floats = static_cast<float*>(destination_.data) + item.offset;
    auto* shorts = static_cast<uint16_t*>(destination_.data) + item.offset;
    const uint2 words{pack_pair_as(type, sums.x, sums.y), pack_pair_as(type, sums.z, sums.w)};
    if constexpr (kVector == StoreVector::kNone) {
      const float values[] = {sums.x, sums.y, sums.z, sums.w};
      const uint32_t rounded[] = {words.x, words.x >> 16, words.y, words.y >> 16};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (e < item.count && type == DataType::kFloat) floats[e * destination_.row_stride] = values[e];
        if (e < item.count && type != DataType::kFloat) shorts[e * destination_.row_stride] = uint16_t(rounded[e]);
      }
    } else {
      if (item.count > 0 && type == DataType::kFloat) *reinterpret_cast<float4*>(floats) = sums;
      if (item.count > 0 && type != DataType::kFloat) *reinterpret_cast<uint2*>(shorts) = words;
    }
  }

  // A lane touches only its own items here, so the steps need no synchronisation between them.
  template <StoreVector kVector>
  DEVICE void finish(int first_row, int end_row, int first_column, bool activates) const {
    auto item = [&](int i) { return Item<kVector>(*this, i, first_row, end_row, first_column); };
    const Epilogue<float>& epilogue = destination_.epilogue;
    if (epilogue.residual != nullptr) {
#pragma unroll 2
      for (int i = 0; i < kItems; ++i) {
        const float4 z = read(item(i));
        const float values[] = {z.x, z.y, z.z, z.w};
#pragma unroll
        for (int e = 0; e < 4; ++e) *item(i).staged(*this, e) += epilogue.beta * values[e];
      }
    }
    if (activates) activate();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const Item<kVector> own = item(i);
      auto sum = [&](int e) { return *own.staged(*this, e); };
      write(own, kVector == StoreVector::kColumns ? *reinterpret_cast<const float4*>(own.staged(*this, 0))
                                                  : float4{sum(0), sum(1), sum(2), sum(3)});
    }
  }

  DEVICE void activate() const {
    const Activation<float> activation = destination_.epilogue.activation;
    float* const own = staging_ + threadIdx.x % 32;
    __syncwarp();
    if (activation.is_piecewise_linear()) {
#pragma unroll 4
      for (int i = 0; i < 4 * kItems; ++i) own[32 * i] = activation.piecewise_linear(own[32 * i]);
    } else {
#pragma unroll 1
      for (int i = 0; i < 4 * kItems; ++i) own[32 * i] = activation.smooth(own[32 * i]);
    }
    __syncwarp();
  }

  const Destination& destination_;
  float* staging_;
  const int* columns_;
};

}  // namespace convprim::hopper
