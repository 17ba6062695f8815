#include "transform/host_blocks.h"

namespace convprim {
namespace {

template <class T, class Real>
void read_run(const T* __restrict from, int64_t stride, int64_t count, Real* __restrict to) {
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = Real(Accumulator<T>(from[i]));
  } else if (stride == 0) {
    std::fill_n(to, count, Real(Accumulator<T>(*from)));
  } else {
    for (; count > 0; --count, from += stride) *to++ = Real(Accumulator<T>(*from));
  }
}

template <class T, class Real>
void write_run(T* __restrict to, int64_t stride, int64_t count, const Real* __restrict from, Real alpha, Real beta) {
  using Sum = Accumulator<T>;
  if (stride == 1 && beta == 0) {
    for (int64_t i = 0; i < count; ++i) to[i] = T(Sum(alpha * from[i]));
  } else if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = T(Sum(alpha * from[i] + beta * Real(Sum(to[i]))));
  } else {
    for (; count > 0; --count, to += stride, ++from)
      *to = T(Sum(beta == 0 ? alpha * *from : alpha * *from + beta * Real(Sum(*to))));
  }
}

bool is_transposed(const Block& block) {
  return block.row_stride == 1 && block.column_stride > 1 && block.pitch % kBlockLanes == 0;
}

// Rows that follow each other on both sides are one row.
Block joined(const Block& block) {
  if (block.pitch != block.columns || block.row_stride != block.columns * block.column_stride) return block;
  return {block.offset, 1, 0, block.rows * block.columns, block.column_stride, 1};
}

// Calls body(row, column, height, width) for each square of the block.
template <int kSide, class Body>
void for_each_square(const Block& block, const Body& body) {
  for (int64_t column = 0; column < block.columns; column += kSide) {
    const int width = int(std::min<int64_t>(kSide, block.columns - column));
    int64_t row = 0;
    for (; row + kSide <= block.rows; row += kSide) body(row, column, kSide, width);
    if (row < block.rows) body(row, column, int(block.rows - row), width);
  }
}

// Calls body(T{}, V{}) with the element's type and a vector of Real. Double is rare, and gets no wider vectors.
template <class Real, class Body>
void with_type_and_vector(DataType type, const Body& body) {
  with_type(type, [&](auto zero) {
    auto run = [&](auto set) { body(zero, cpu::Vector<Real, decltype(set)>{}); };
    if constexpr (std::is_same_v<Real, double>) {
      run(cpu::Baseline{});
    } else if constexpr (!std::is_same_v<decltype(zero), double>) {
      cpu::with_vectors(cpu::best_instruction_set(), run);
    }
  });
}

}  // namespace

template <class Real>
void read_block(const Input& input, const Block& given, Real* buffer) {
  const Block block = joined(given);
  if (input.data == nullptr) {
    for (int64_t row = 0; row < block.rows; ++row) std::fill_n(buffer + row * block.pitch, block.columns, Real(0));
    return;
  }
  with_type_and_vector<Real>(input.tensor.type, [&](auto zero, const auto& vector) {
    using V = std::decay_t<decltype(vector)>;
    constexpr int kSide = cpu::kLanes<V>;
    const auto* from = static_cast<const decltype(zero)*>(input.data) + block.offset;
    if (!is_transposed(block)) {
      for (int64_t row = 0; row < block.rows; ++row)
        read_run(from + row * block.row_stride, block.column_stride, block.columns, buffer + row * block.pitch);
      return;
    }
    V square[kSide] = {};
    for_each_square<kSide>(block, [&](int64_t row, int64_t column, int height, int width) {
#pragma GCC unroll 1
      for (int i = 0; i < width; ++i)
        read_run(from + row + (column + i) * block.column_stride, 1, height, reinterpret_cast<Real*>(square + i));
      cpu::transpose(square);
#pragma GCC unroll 1
      for (int i = 0; i < height; ++i) cpu::store(buffer + (row + i) * block.pitch + column, square[i]);
    });
  });
}

template <class Real>
void write_block(const Output& output, const Block& given, const Real* buffer) {
  const Block block = joined(given);
  with_type_and_vector<Real>(output.tensor.type, [&](auto zero, const auto& vector) {
    using V = std::decay_t<decltype(vector)>;
    constexpr int kSide = cpu::kLanes<V>;
    const auto alpha = Real(output.alpha), beta = Real(output.beta);
    auto* to = static_cast<decltype(zero)*>(output.data) + block.offset;
    if (!is_transposed(block)) {
      for (int64_t row = 0; row < block.rows; ++row)
        write_run(to + row * block.row_stride, block.column_stride, block.columns, buffer + row * block.pitch, alpha,
                  beta);
      return;
    }
    V square[kSide] = {};
    for_each_square<kSide>(block, [&](int64_t row, int64_t column, int height, int width) {
#pragma GCC unroll 1
      for (int i = 0; i < height; ++i) square[i] = cpu::load<V>(buffer + (row + i) * block.pitch + column);
      cpu::transpose(square);
#pragma GCC unroll 1
      for (int i = 0; i < width; ++i)
        write_run(to + row + (column + i) * block.column_stride, 1, height, reinterpret_cast<const Real*>(square + i),
                  alpha, beta);
    });
  });
}

template void read_block(const Input&, const Block&, float*);
template void read_block(const Input&, const Block&, double*);
template void write_block(const Output&, const Block&, const float*);
template void write_block(const Output&, const Block&, const double*);

}  // namespace convprim
