// The implicit GEMM for any card and any problem, on the float units.
//
// A block owns a tile of one group's and one phase's product (gpu/product.h), over one split of the depth. Its threads
// form a square, and each keeps a small tile of sums in registers. Shared memory holds two steps of both operands: the
// next is gathered while the last is multiplied. It also holds tables of what each row, column and depth adds to an
// element's offset and position, so that an index is taken apart once for the block.
#include <algorithm>

#include "gpu/carry.cuh"
#include "implicit_gemm/general/kernels.h"
#include "runtime/launch.h"

namespace convprim::general {
namespace {

constexpr int kSide = 16, kThreads = kSide * kSide;
constexpr int kTableDepth = 128;  // depths decoded at a time
// A plain sum of this length errs by about 5e-7 in float, and by under 2^-45 in double.
template <class Real>
constexpr int kFoldDepth = std::is_same_v<Real, float> ? 1024 : 256;

// Divisor's counterpart for sizes past 32 bits.
struct PlainDivisor {
  int64_t value;

  PlainDivisor() = default;
  DEVICE explicit PlainDivisor(int64_t divisor) : value(divisor) {}
  DEVICE int64_t peel(int64_t& n) const { return convprim::peel(n, value); }
};

// What a row, a column or a depth adds to an element's offset, and to the positions that decide if it is padding.
// The sums wrap round, and are right wherever the element exists.
template <class Unsigned, int kPositions>
struct alignas(kPositions == 1 ? 8 : 16) Term {
  Unsigned offset, positions[kPositions];
};

// Index is int where the problem fits 32 bits, else int64_t.
template <class Element, class Index, int kRowCount, int kColumnCount>
struct Block {
  using T = Element;
  using Real = Accumulator<T>;
  using Unsigned = std::make_unsigned_t<Index>;
  using Divide = std::conditional_t<std::is_same_v<Index, int>, Divisor, PlainDivisor>;
  using DataTerm = Term<Unsigned, kSpatialRank>;
  using FilterTerm = Term<Unsigned, 1>;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kThreadRows = kRows / kSide, kThreadColumns = kColumns / kSide;
  static constexpr int kRun = 4;              // a thread's neighbouring rows or columns, which it reads together
  static constexpr int kSlab = kSide * kRun;  // rows that are stored at a time
  static constexpr Unsigned kOutside = Unsigned(1) << (8 * sizeof(Index) - 1);  // the position of a depth past the end
  using Sums = Real[kThreadRows][kThreadColumns];

  struct Radix {
    Divide divide;
    Unsigned size, first, step, data_stride, other_first, other_stride;
    int axis;
  };

  // The padding keeps runs aligned, and spreads the stores of threads that go along the depth over the banks.
  template <int kCount>
  using Tile = Real[kStep][kCount + kRun];

  union {
    struct {
      alignas(16) Tile<kRows> data[2];
      alignas(16) Tile<kColumns> filter[2];
    } tiles;
    Real slab[kSlab][kColumns + 1];
  };
  Radix radices[2 * kDigits];  // the row's, then the depth's
  DataTerm data_rows[kRows], data_depths[2 * kTableDepth];
  FilterTerm filter_columns[kColumns], filter_depths[2 * kTableDepth];
  Index output_rows[kRows];

  DEVICE void set_radix(const Product& product, int64_t phase, int i) {
    Digit digit = i < kDigits ? product.rows[i] : product.depth[i - kDigits];
    if (product.has_phases && digit.axis != kNoAxis)
      digit = digit_in_phase(digit, i < kDigits, product.axes[digit.axis], product.residue(phase, digit.axis));
    radices[i] = {Divide(max(digit.size, int64_t(1))),
                  Unsigned(digit.size),
                  Unsigned(digit.first),
                  Unsigned(digit.step),
                  Unsigned(digit.data_stride),
                  Unsigned(digit.other_first),
                  Unsigned(digit.other_stride),
                  digit.axis};
  }
  DEVICE Index count(int first) const {
    return Index(radices[first].size * radices[first + 1].size * radices[first + 2].size * radices[first + 3].size);
  }
  // Takes a row or a depth apart, and returns its offset in the other tensor.
  DEVICE Unsigned decode(int first, Index index, DataTerm& result) const {
    DataTerm term{};
    Unsigned other = 0;
#pragma unroll 1
    for (int i = first; i < first + kDigits; ++i) {
      const Radix& radix = radices[i];
      const Unsigned digit = radix.divide.peel(index), position = radix.first + digit * radix.step;
      term.offset += position * radix.data_stride;
      other += radix.other_first + digit * radix.other_stride;
      for (int axis = 0; axis < kSpatialRank; ++axis) term.positions[axis] += radix.axis == axis ? position : 0;
    }
    result = term;
    return other;
  }
  DEVICE void decode_depth(int slot, Index first, Index left, int i) {
    filter_depths[slot] = {decode(kDigits, first + (i < left ? i : 0), data_depths[slot]), {i < left ? 0 : kOutside}};
    if (i >= left) data_depths[slot].positions[0] = kOutside;
  }

  template <int kPositions>
  static DEVICE bool exists(const Term<Unsigned, kPositions>& a, const Term<Unsigned, kPositions>& b,
                            const int64_t* extents) {
    if constexpr (kPositions == 1) return (a.positions[0] | b.positions[0]) == 0;
    bool inside = true;
    for (int i = 0; i < kPositions; ++i) inside &= a.positions[i] + b.positions[i] < Unsigned(extents[i]);
    return inside;
  }

  // A thread's share of one operand's step, on its way from global to shared memory.
  template <int kCount>
  struct Gather {
    static constexpr int kEach = kCount * kStep / kThreads;
    T values[kEach];

    template <bool kAlongDepth, class Entry>
    DEVICE void load_along(const T* source, const Entry* indices, const Entry* depths, const int64_t* extents) {
      constexpr int kLine = kAlongDepth ? kStep : kCount;
      const Entry own = (kAlongDepth ? depths : indices)[threadIdx.x % kLine];
      const Entry* across = (kAlongDepth ? indices : depths) + threadIdx.x / kLine;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const Entry other = across[i * (kThreads / kLine)];
        values[i] = exists(own, other, extents) ? source[Index(own.offset + other.offset)] : T{};
      }
    }
    template <class Entry>
    DEVICE void load(bool along_depth, const T* source, const Entry* indices, const Entry* depths,
                     const int64_t* extents) {
      along_depth ? load_along<true>(source, indices, depths, extents)
                  : load_along<false>(source, indices, depths, extents);
    }
    DEVICE void store(bool along_depth, Tile<kCount>& tile) const {
      if (along_depth) {
        for (int i = 0; i < kEach; ++i)
          tile[threadIdx.x % kStep][threadIdx.x / kStep + i * (kThreads / kStep)] = Real(values[i]);
      } else {
        for (int i = 0; i < kEach; ++i)
          tile[threadIdx.x / kCount + i * (kThreads / kCount)][threadIdx.x % kCount] = Real(values[i]);
      }
    }
  };

  // A warp is 4 threads high and 8 wide, which makes its reads of both tiles broadcasts.
  static DEVICE int thread_row() { return int(threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8); }
  static DEVICE int thread_column() { return int(threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8); }
  // Where in the tile value i of the kCount that a thread owns along a side lies.
  template <int kCount>
  static DEVICE int owned(int thread, int i) {
    return kCount < kRun ? thread * kCount + i : i / kRun * kSlab + thread * kRun + i % kRun;
  }

  // Half a step.
  DEVICE void multiply(int buffer, int half, Sums& sums) const {
#pragma unroll
    for (int k = half * kStep / 2; k < (half + 1) * kStep / 2; ++k) {
      Real a[kThreadRows], b[kThreadColumns];
      for (int i = 0; i < kThreadRows; ++i) a[i] = tiles.data[buffer][k][owned<kThreadRows>(thread_row(), i)];
      for (int j = 0; j < kThreadColumns; ++j)
        b[j] = tiles.filter[buffer][k][owned<kThreadColumns>(thread_column(), j)];
      for (int i = 0; i < kThreadRows; ++i)
        for (int j = 0; j < kThreadColumns; ++j) sums[i][j] = fma(a[i], b[j], sums[i][j]);
    }
  }

  // One sum again, leaving out the padding, where a non-finite filter value times zero has made a NaN.
  DEVICE Real sum_without_padding(const T* data, const T* filter, int row, int column, Index first, Index depth,
                                  const int64_t* extents) const {
    double sum = 0;
#pragma unroll 1
    for (Index k = 0; k < depth && !isnan(sum); ++k) {
      DataTerm term;
      const Unsigned offset = decode(kDigits, first + k, term) + filter_columns[column].offset;
      if (exists(term, data_rows[row], extents))
        sum += double(Real(data[Index(term.offset + data_rows[row].offset)]) * Real(filter[Index(offset)]));
    }
    return Real(sum);
  }

  static DEVICE void run(const Arguments& arguments, const Epilogue<Real>& epilogue);
};

template <class Element, class Index, int kRowCount, int kColumnCount>
DEVICE void Block<Element, Index, kRowCount, kColumnCount>::run(const Arguments& arguments,
                                                                const Epilogue<Real>& epilogue) {
  __shared__ __align__(16) char memory[sizeof(Block)];
  Block& block = *reinterpret_cast<Block*>(memory);
  const Product& product = arguments.product;
  const int thread = int(threadIdx.x);

  auto rest = Index(arguments.first_block + blockIdx.x);
  auto peel = [&](int64_t count) {
    const Index digit = rest % Index(count);
    rest /= Index(count);
    return digit;
  };
  const Index first_column = peel(arguments.column_tiles) * kColumns, phase = peel(product.phases());
  const Index first_row = peel(arguments.row_tiles) * kRows, split = peel(arguments.splits), group = rest;
  if (thread < 2 * kDigits) block.set_radix(product, phase, thread);
  __syncthreads();

  // Rows and columns past the end repeat the tile's first, and are not stored.
  const Index rows = block.count(0) - first_row, columns = Index(product.columns) - first_column;
  const Index first_depth = split * Index(arguments.split_depth);
  const Index depth = min(block.count(kDigits) - first_depth, Index(arguments.split_depth));
  if (rows <= 0) return;
  if (thread < kRows) {
    block.output_rows[thread] = block.decode(0, first_row + (thread < rows ? thread : 0), block.data_rows[thread]);
    block.data_rows[thread].offset += group * product.group_strides.data;
  }
  if (thread < kColumns) {
    const Index column = first_column + (thread < columns ? thread : 0);
    block.filter_columns[thread] = {
        Unsigned(column * product.column_strides.filter + group * product.group_strides.filter), {0}};
  }
  const int decoder = thread - (kThreads - kTableDepth);
  if (decoder >= 0) block.decode_depth(decoder, first_depth, depth, decoder);
  __syncthreads();

  const T *data = static_cast<const T*>(arguments.tensors.data),
          *filter = static_cast<const T*>(arguments.tensors.filter);
  Sums sums = {};
  // A long sum is folded into totals, which are volatile to keep them out of the registers.
  volatile Real totals[kThreadRows * kThreadColumns];
  bool folded = false;
  const Index steps = depth > 0 ? (depth - 1) / kStep + 1 : 0;
  for (Index step = 0; step <= steps; ++step) {
    const Unsigned done = Unsigned(step) * kStep;
    const int slot = int(done % (2 * kTableDepth));
    if (decoder >= 0 && done % kTableDepth == 0 && depth - Index(done) > kTableDepth - kStep)
      block.decode_depth((slot ^ kTableDepth) + decoder, first_depth + done + kTableDepth, depth - done - kTableDepth,
                         decoder);
    // One operand at a time is on its way, which saves registers. The last turn gathers zeros.
    Gather<kRows> data_share;
    data_share.load(arguments.data_along_depth, data, block.data_rows, block.data_depths + slot, product.extents);
    if (step > 0) block.multiply(int(~step & 1), 0, sums);
    data_share.store(arguments.data_along_depth, block.tiles.data[step & 1]);
    Gather<kColumns> filter_share;
    filter_share.load(arguments.filter_along_depth, filter, block.filter_columns, block.filter_depths + slot,
                      product.extents);
    if (step > 0) block.multiply(int(~step & 1), 1, sums);
    filter_share.store(arguments.filter_along_depth, block.tiles.filter[step & 1]);
    if (done % kFoldDepth<Real> == 0 && step > 0 && step < steps) {
#pragma unroll
      for (int i = 0; i < kThreadRows * kThreadColumns; ++i) {
        Real total = folded ? totals[i] : 0;
        carry(sums[i / kThreadColumns][i % kThreadColumns], total);
        totals[i] = total;
      }
      folded = true;
    }
    __syncthreads();
  }
  if (folded) {
#pragma unroll
    for (int i = 0; i < kThreadRows * kThreadColumns; ++i) sums[i / kThreadColumns][i % kThreadColumns] += totals[i];
  }

  const int64_t origin = group * product.group_strides.output + split * arguments.split_stride;
#pragma unroll 1
  for (int slab = 0; slab < kRows / kSlab; ++slab) {
    for (int i = 0; i < kRun; ++i) {
      for (int j = 0; j < kThreadColumns; ++j) {
        block.slab[thread_row() * kRun + i][owned<kThreadColumns>(thread_column(), j)] = sums[i][j];
        sums[i][j] = sums[kThreadRows - kRun + i][j];  // the second slab moves up
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int i = thread; i < kSlab * kColumns; i += kThreads) {
      const int line = arguments.output_along_columns ? i / kColumns : i % kSlab, row = slab * kSlab + line;
      const int column = arguments.output_along_columns ? i % kColumns : i / kSlab;
      if (row >= rows || column >= columns) continue;
      Real sum = block.slab[line][column];
      if (arguments.strict && isnan(sum))
        sum = block.sum_without_padding(data, filter, row, column, first_depth, depth, product.extents);
      const int64_t offset = origin + block.output_rows[row] + (first_column + column) * product.column_strides.output;
      if (arguments.writes_sums && !std::is_same_v<T, Real>) {
        // Partial results and a float dw have no bias and no activation.
        auto* output = static_cast<Real*>(arguments.tensors.output);
        output[offset] = epilogue.alpha * sum + (epilogue.residual == nullptr ? 0 : epilogue.beta * output[offset]);
      } else {
        static_cast<T*>(arguments.tensors.output)[offset] =
            epilogue.template finish<T>(sum, offset, group * product.columns + first_column + column);
      }
    }
    __syncthreads();
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, kResident)
    general_kernel(const __grid_constant__ Arguments arguments,
                   const __grid_constant__ Epilogue<typename C::Real> epilogue) {
  C::run(arguments, epilogue);
}

template <class T, int kIndex>
void launch_tile(Context& context, int64_t blocks, Arguments arguments, const Epilogue<double>& epilogue) {
  constexpr int64_t kMostBlocks = int64_t(1) << 30;  // in one launch
  if constexpr (kTiles[kIndex].serves(kDataType<T>)) {
    using Index = std::conditional_t<kTiles[kIndex].has_long_offsets, int64_t, int>;
    using C = Block<T, Index, kTiles[kIndex].rows, kTiles[kIndex].columns>;
    for (; arguments.first_block < blocks; arguments.first_block += kMostBlocks) {
      const Grid grid{unsigned(std::min(kMostBlocks, blocks - arguments.first_block)), kThreads};
      launch(context, general_kernel<C>, grid, arguments, epilogue.as<Accumulator<T>>());
    }
  }
}

}  // namespace

void launch_product(Context& context, DataType type, int tile, int64_t blocks, const Arguments& arguments,
                    const Epilogue<double>& epilogue) {
  with_type(type, [&](auto zero) {
    with_index<kTileCount>(tile, [&](auto index) {
      launch_tile<std::decay_t<decltype(zero)>, decltype(index)::value>(context, blocks, arguments, epilogue);
    });
  });
}

}  // namespace convprim::general
