// A block owns a tile of one group's chunk. A thread takes one index along the copy's contiguous side apart, and one
// across it, which it shares through a table. Each element then costs a few additions.
#include <algorithm>

#include "gpu/carry.cuh"
#include "im2col/copies.h"
#include "runtime/launch.h"

namespace convprim::im2col {
namespace {

constexpr int kThreads = 256;

struct Tiling {
  Matrix matrix;  // with the contiguous walk first
  int64_t first[2], size[2], first_group;
  int64_t leading, group_elements;
  int width, height;  // of a tile; the width is a power of two
  Divisor tiles_along, tiles_across;
  int vector;  // elements that an index along the copy stands for
};

struct Element {
  int64_t group, along, across;  // in the matrix
  int64_t offset, copy_offset;
  bool exists;
};

template <class Action>
__global__ void __launch_bounds__(kThreads)
    for_each_element(const __grid_constant__ Tiling tiling, const Action action) {
  struct Term {
    int64_t offset, positions[kSpatialRank];
  };
  __shared__ Term lines[kThreads];
  const Matrix& matrix = tiling.matrix;
  int group = int(blockIdx.x);
  const int thread = int(threadIdx.x);
  const int64_t along =
      (int64_t(tiling.tiles_along.peel(group)) * tiling.width + (thread & (tiling.width - 1))) * tiling.vector;
  const int64_t top = int64_t(tiling.tiles_across.peel(group)) * tiling.height;
  const int height = int(min(tiling.size[1] - top, int64_t(tiling.height)));
  Term own{};
  if (thread < height) {
    own.offset = matrix.walks[1].locate(tiling.first[1] + top + thread, own.positions);
    lines[thread] = own;
  }
  __syncthreads();
  if (along >= tiling.size[0]) return;
  own = {};
  Element element{tiling.first_group + group, tiling.first[0] + along};
  own.offset = matrix.walks[0].locate(element.along, own.positions) + element.group * matrix.group_stride;
  const int64_t origin = group * tiling.group_elements + top * tiling.leading + along;
  auto element_on = [&](int line) {
    const Term& term = lines[line];
    Element on = element;
    on.across = tiling.first[1] + top + line;
    on.offset = own.offset + term.offset;
    on.copy_offset = origin + line * tiling.leading;
    on.exists = uint64_t(own.positions[0] + term.positions[0]) < uint64_t(matrix.extents[0]) &&
                uint64_t(own.positions[1] + term.positions[1]) < uint64_t(matrix.extents[1]) &&
                uint64_t(own.positions[2] + term.positions[2]) < uint64_t(matrix.extents[2]);
    return on;
  };
  // A batch's loads all start before its first store. Lines past the end repeat the last.
  const int stride = kThreads / tiling.width;
#pragma unroll 1
  for (int first = thread / tiling.width; first < height; first += Action::kBatch * stride) {
    decltype(action.read(element)) values[Action::kBatch];
#pragma unroll
    for (int i = 0; i < Action::kBatch; ++i) values[i] = action.read(element_on(min(first + i * stride, height - 1)));
#pragma unroll
    for (int i = 0; i < Action::kBatch; ++i)
      if (first + i * stride < height) action.write(element_on(first + i * stride), values[i]);
  }
}

template <class Bits>
struct Gather {
  static constexpr int kBatch = 4;
  const char* from;
  char* to;
  int element_bytes;

  DEVICE Bits read(const Element& element) const {
    return element.exists ? *reinterpret_cast<const Bits*>(from + element.offset * element_bytes) : Bits{};
  }
  DEVICE void write(const Element& element, Bits bits) const {
    *reinterpret_cast<Bits*>(to + element.copy_offset * element_bytes) = bits;
  }
};

template <class T>
struct Scatter {
  using Real = Accumulator<T>;
  static constexpr int kBatch = 1;  // reading changes the totals
  Sums sums;
  int64_t piece_stride, columns;
  bool along_columns;
  T* output;
  Epilogue<Real> epilogue;
  ColumnChannels channels;

  DEVICE Real read(const Element& element) const {
    const Real* pieces = static_cast<const Real*>(sums.pieces) + element.copy_offset;
    if (sums.is_first && sums.is_last && sums.piece_count == 1) return *pieces;
    double total = sums.is_first ? 0 : sums.totals[element.copy_offset];
    double sum = 0;
#pragma unroll 4
    for (int64_t piece = 0; piece < sums.piece_count; ++piece) {
      sum += pieces[piece * piece_stride];
      if constexpr (std::is_same_v<Real, double>) carry(sum, total);
    }
    total += sum;
    if (!sums.is_last) sums.totals[element.copy_offset] = total;
    return Real(total);
  }
  DEVICE void write(const Element& element, Real sum) const {
    const int64_t column = along_columns ? element.along : element.across;
    const int64_t channel =
        element.group * channels.count + (channels.count == columns || !epilogue.depends_on_channel()
                                              ? column
                                              : column / channels.step % channels.count);
    if (sums.is_last) output[element.offset] = epilogue.template finish<T>(sum, element.offset, channel);
  }
};

template <class Action>
void launch_over(Context& context, const Chunk& chunk, int vector, const Action& action) {
  constexpr int64_t kMostPerThread = 32;
  const int inner = chunk.matrix.inner();
  const Range &along = chunk.ranges[inner], &across = chunk.ranges[1 - inner];
  const int64_t vectors = along.size() / vector;
  int width = kThreads;
  while (width > 1 && (width / 2 >= vectors || (width > 32 && 8 * vectors < 7 * round_up(vectors, width)))) width /= 2;
  // A thread's share shrinks until the card is full.
  const int64_t resident = int64_t(context.facts.multiprocessors) * 2048;
  const int64_t each = std::clamp<int64_t>(vectors * across.size() * chunk.groups.size() / resident, 1, kMostPerThread);
  const int height = int(std::min<int64_t>(each * (kThreads / width), kThreads));
  const Tiling tiling{inner == 0 ? chunk.matrix : chunk.matrix.transposed(),
                      {along.first, across.first},
                      {along.size(), across.size()},
                      chunk.groups.first,
                      chunk.leading(),
                      chunk.group_elements(),
                      width,
                      height,
                      Divisor(ceil_div(vectors, width)),
                      Divisor(ceil_div(across.size(), height)),
                      vector};
  const auto blocks = unsigned(tiling.tiles_along.value * tiling.tiles_across.value * chunk.groups.size());
  launch(context, for_each_element<Action>, {blocks, kThreads}, tiling, action);
}

}  // namespace

void gather(Context& context, const Chunk& chunk, DataType type, const void* tensor, void* copy) {
  const int size = element_bytes(type), inner = chunk.matrix.inner(), most = kVectorBytes / size;
  const Range& along = chunk.ranges[inner];
  const bool vectors = chunk.matrix.vector_length(inner, most) == most && (along.first | along.size()) % most == 0 &&
                       uintptr_t(tensor) % kVectorBytes == 0;
  auto move = [&](auto bits) {
    const Gather<decltype(bits)> action{static_cast<const char*>(tensor), static_cast<char*>(copy), size};
    launch_over(context, chunk, int(sizeof bits) / size, action);
  };
  if (vectors) return move(uint4{});
  if (size == 2) return move(uint16_t{});
  return size == 4 ? move(uint32_t{}) : move(uint64_t{});
}

void scatter(Context& context, const Chunk& chunk, const Sums& sums, DataType type, void* tensor,
             const Epilogue<double>& epilogue, const ColumnChannels& channels) {
  with_type(type, [&](auto zero) {
    using T = decltype(zero);
    launch_over(context, chunk, 1,
                Scatter<T>{sums, chunk.elements(), chunk.matrix.walks[1].size(), chunk.matrix.inner() == 1,
                           static_cast<T*>(tensor), epilogue.as<Accumulator<T>>(), channels});
  });
}

}  // namespace convprim::im2col
