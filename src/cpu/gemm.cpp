// The loop nests become two small tables, of rows and of stretches of depth, which the micro-kernel follows.
#include "cpu/gemm.h"

#include <algorithm>
#include <array>

namespace convprim::cpu {
namespace {

// Counts through a nest of loops, a stretch of the innermost at a time.
class Cursor {
 public:
  explicit Cursor(const Loops& nest) : nest_(nest), inner_(nest.size > 0 ? nest.loops[nest.size - 1] : Loop{}) {}

  const Loop& inner() const { return inner_; }

  // The offsets of the next stretch, and its length of at most `most`.
  Loop next(int64_t most) {
    const Loop stretch{std::min(most, inner_.count - done_), outer_.a + done_ * inner_.a, outer_.b + done_ * inner_.b,
                       outer_.c + done_ * inner_.c};
    done_ += stretch.count;
    if (done_ < inner_.count) return stretch;
    done_ = 0;
    for (int i = nest_.size - 2; i >= 0; --i) {
      const Loop& loop = nest_.loops[i];
      const int64_t move = ++index_[i] < loop.count ? 1 : 1 - loop.count;
      outer_.a += move * loop.a;
      outer_.b += move * loop.b;
      outer_.c += move * loop.c;
      if (move == 1) break;
      index_[i] = 0;
    }
    return stretch;
  }

 private:
  const Loops& nest_;
  Loop inner_, outer_;
  int64_t done_ = 0, index_[Loops::kMost] = {};
};

struct Row {
  int64_t a, c;
};
struct Stretch {
  int64_t count, a, b;
  int64_t lines;  // to prefetch
};

// Tiles of one shape, one below another.
template <class Real>
struct Tiles {
  const Real *a, *b;
  Real* c;
  const Row *rows, *rows_end;
  const Stretch *depth, *depth_end;
  PrefetchQueue* queue;
  int64_t a_step, b_step;  // within a stretch
  const Real* last_mask;   // 0 for the lanes of the last vector that add nothing
  bool overwrites;
};

template <class V, int kRows, int kVectors>
VECTOR_INLINE void write_tile(const Tiles<Element<V>>& tiles, const Row* rows, V (&sums)[kRows][kVectors]) {
  constexpr int kWidth = kLanes<V>;
  Element<V>* const c = tiles.c;
  if (tiles.overwrites) {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      Element<V>* const line = c + rows[row].c;
#pragma GCC unroll 4
      for (int column = 0; column < kVectors; ++column) store(line + column * kWidth, sums[row][column]);
    }
    return;
  }
  const V mask = load<V>(tiles.last_mask);
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    Element<V>* const line = c + rows[row].c;
    sums[row][kVectors - 1] = mask != 0 ? sums[row][kVectors - 1] : V{};
#pragma GCC unroll 4
    for (int column = 0; column < kVectors; ++column)
      store(line + column * kWidth, load<V>(line + column * kWidth) + sums[row][column]);
  }
}

// The micro-kernel.
template <class V, int kRows, int kVectors, bool kAHasLanes>
VECTOR_INLINE void multiply_tile(const Tiles<Element<V>>& tiles, const Row* rows) {
  using Real = Element<V>;
  constexpr int kWidth = kLanes<V>;
  V sums[kRows][kVectors];
  const Real* a[kRows];
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    a[row] = tiles.a + rows[row].a;
#pragma GCC unroll 4
    for (int column = 0; column < kVectors; ++column) sums[row][column] = V{};
  }
  for (const Stretch* stretch = tiles.depth; stretch != tiles.depth_end; ++stretch) {
    if (stretch->lines != 0) tiles.queue->issue(stretch->lines);
    const Real* b = tiles.b + stretch->b;
    int64_t at = stretch->a, left = stretch->count;
    do {
      V line[kVectors];
#pragma GCC unroll 4
      for (int column = 0; column < kVectors; ++column) line[column] = load<V>(b + column * kWidth);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
        for (int column = 0; column < kVectors; ++column) {
          if constexpr (kAHasLanes) {
            sums[row][column] += load<V>(a[row] + at + column * kWidth) * line[column];
          } else {
            sums[row][column] += a[row][at] * line[column];
          }
        }
      }
      at += tiles.a_step;
      b += tiles.b_step;
    } while (--left != 0);
  }
  write_tile(tiles, rows, sums);
}

template <class Set, class Real, int kRows, int kVectors, bool kAHasLanes>
void multiply_tiles(const Tiles<Real>& given) {
  Set::run([&given](Set /*set*/) {
    const Tiles<Real>& tiles = given;
    for (const Row* rows = tiles.rows; rows != tiles.rows_end; rows += kRows)
      multiply_tile<Vector<Real, Set>, kRows, kVectors, kAHasLanes>(tiles, rows);
  });
}

template <class Real>
using Kernel = void (*)(const Tiles<Real>&);

// The kernel for `rows` and `vectors` is at (vectors - 1) * kTileRows + rows - 1.
template <class Set, class Real, bool kAHasLanes, size_t... kShape>
const Kernel<Real>* kernel_table(std::index_sequence<kShape...> /*shapes*/) {
  static constexpr Kernel<Real> kTable[] = {
      multiply_tiles<Set, Real, kShape % kTileRows + 1, kShape / kTileRows + 1, kAHasLanes>...};
  return kTable;
}

template <class Real>
const Kernel<Real>* kernels_for(InstructionSet set, bool a_has_lanes) {
  return with_set(set, [&](auto type) {
    using Set = decltype(type);
    constexpr std::make_index_sequence<size_t(kTileRows) * tile_vectors(Set::kName)> kShapes;
    return a_has_lanes ? kernel_table<Set, Real, true>(kShapes) : kernel_table<Set, Real, false>(kShapes);
  });
}

// Rows that meet every panel of B before the next rows do. They are few where A has lanes, so that memory is walked
// nearly in order, and otherwise enough to pay for fetching a panel.
constexpr int kRowsAtOnce = 16 * kTileRows, kRowsAtOnceWithLanes = 4 * kTileRows;
// Cache lines to prefetch: for each step of the micro-kernel, and in one burst, which must not stall it.
constexpr double kMostLines = 1, kMostLinesWithLanes = 8, kBurstLines = 16;
constexpr int64_t kLeastStretch = 16;  // steps between two bursts

template <class Real>
class Multiplication {
 public:
  Multiplication(InstructionSet set, const Product& product, PrefetchQueue& queue)
      : product_(product),
        kernels_(kernels_for<Real>(set, product.a_has_lanes)),
        width_(vector_bytes(set) / int(sizeof(Real))),
        panel_lanes_(int64_t(product.panel_vectors) * width_) {
    tiles_.queue = &queue;
  }

  void run() {
    Cursor depth(product_.depth);
    tiles_.a_step = depth.inner().a;
    tiles_.b_step = depth.inner().b;
    tiles_.depth = stretches_;
    tiles_.overwrites = product_.overwrites;
    int64_t left = product_.depth.count();
    const int64_t chain = left <= kLongestChain ? left : ceil_div(left, ceil_div<int64_t>(left, kLongestChain));
    do {
      Stretch* end = stretches_;
      const double rate =
          std::min(tiles_.queue->lines_per_step(), product_.a_has_lanes ? kMostLinesWithLanes : kMostLines);
      const int64_t stretch_limit =
          rate * double(chain) > kBurstLines ? std::max(kLeastStretch, int64_t(kBurstLines / rate)) : chain;
      double owed = 0.99;
      for (int64_t wanted = std::min(chain, left); wanted > 0; ++end) {
        const Loop stretch = depth.next(std::min(wanted, stretch_limit));
        owed += rate * double(stretch.count);
        *end = {stretch.count, stretch.a, stretch.b, int64_t(owed)};
        owed -= double(end->lines);
        wanted -= stretch.count;
        left -= stretch.count;
      }
      tiles_.depth_end = end;
      const int64_t lanes_at_once = product_.rows_overlap ? panel_lanes_ : product_.lanes;
      for (int64_t lane = 0; lane < product_.lanes; lane += lanes_at_once)
        sweep_rows(lane, std::min(product_.lanes, lane + lanes_at_once));
      tiles_.overwrites = false;
    } while (left > 0);
  }

 private:
  void sweep_rows(int64_t first_lane, int64_t end_lane) {
    const int at_once = product_.a_has_lanes ? kRowsAtOnceWithLanes : kRowsAtOnce;
    const int64_t first_panel = first_lane == 0 ? 0 : first_lane / panel_lanes_ * product_.panel_stride;
    Cursor rows(product_.rows);
    for (int64_t left = product_.rows.count(); left > 0;) {
      const int count = int(left < at_once + kTileRows ? left : at_once);
      left -= count;
      for (int listed = 0; listed < count;) {
        const Loop stretch = rows.next(count - listed), &step = rows.inner();
        for (int64_t i = 0; i < stretch.count; ++i) rows_[listed++] = {stretch.a + i * step.a, stretch.c + i * step.c};
      }
      Cursor batch(product_.batch);
      for (int64_t products = product_.batch.count(); products > 0; --products) {
        const Loop start = batch.next(1);
        tiles_.b = reinterpret_cast<const Real*>(product_.b) + start.b + first_panel;
        for (int64_t lane = first_lane; lane < end_lane; lane += panel_lanes_, tiles_.b += product_.panel_stride) {
          tiles_.a = reinterpret_cast<const Real*>(product_.a) + start.a + (product_.a_has_lanes ? lane : 0);
          tiles_.c = reinterpret_cast<Real*>(product_.c) + start.c + lane;
          const int lanes = int(std::min(panel_lanes_, end_lane - lane)), ragged = lanes & (width_ - 1);
          if (ragged == 0 || !product_.a_has_lanes || product_.lanes < width_) {
            sweep_panel(count, lanes, kMasks + kWidest + (ragged == 0 ? 0 : kWidest - ragged));
            continue;
          }
          if (lanes > width_) sweep_panel(count, lanes - ragged, kMasks + kWidest);
          tiles_.a += lanes - width_;
          tiles_.b += lanes - width_;
          tiles_.c += lanes - width_;
          sweep_panel(count, width_, kMasks + kWidest - width_ + ragged);
        }
      }
    }
  }

  // A tile of few rows waits on its own additions, so a short last tile shares rows with the one before it.
  void sweep_panel(int rows, int lanes, const Real* last_mask) {
    const Kernel<Real>* kernels = kernels_;
    for (; lanes > width_; lanes -= width_) kernels += kTileRows;
    tiles_.last_mask = last_mask;
    tiles_.rows_end = rows_;
    auto run_tiles = [&](int count, int height) {
      if (count == 0) return;
      tiles_.rows = tiles_.rows_end;
      tiles_.rows_end += count;
      kernels[height - 1](tiles_);
    };
    const int spare = rows % kTileRows, shared = spare > 0 && rows > kTileRows ? spare + kTileRows : 0;
    const int last = shared > 0 ? shared / 2 : spare, before_last = shared - shared / 2;
    run_tiles(rows - last - before_last, kTileRows);
    run_tiles(before_last, before_last);
    run_tiles(last, last);
  }

  static constexpr int kWidest = 16;
  static constexpr Real kMasks[3 * kWidest] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
                                               1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

  const Product& product_;
  const Kernel<Real>* kernels_;
  int width_;
  int64_t panel_lanes_;
  Tiles<Real> tiles_;
  Row rows_[4 * kRowsAtOnce + kTileRows];
  Stretch stretches_[kLongestChain];
};

}  // namespace

void multiply(InstructionSet set, DataType type, const Product& product, PrefetchQueue& queue) {
  if (type == DataType::kDouble) return Multiplication<double>(set, product, queue).run();
  Multiplication<float>(set, product, queue).run();
}

}  // namespace convprim::cpu
