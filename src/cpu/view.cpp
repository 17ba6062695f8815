// A box is walked as planes. A plane is a set of rows where both views have the same innermost axis, and is transposed
// in registers where they differ.
#include "cpu/view.h"

#include <algorithm>
#include <cstdlib>

namespace convprim::cpu {
namespace {

struct CopyAxis {
  int64_t count = 1, from = 0, to = 0;  // a length and the two strides
};

// The axes of a box, without those of size 1, merged where both views allow it. They are in the order of the view that
// is spread more widely, which is the caller's tensor, so that the processor's prefetcher can follow.
class Walks {
 public:
  Walks(const Sizes& sizes, const Sizes& from, const Sizes& to, const CopyAxis& another = {}) {
    int64_t lead = 0;
    for (int dim = 0; dim <= kViewRank; ++dim) {
      const CopyAxis walk = dim < kViewRank ? CopyAxis{sizes[dim], from[dim], to[dim]} : another;
      if (walk.count == 1) continue;
      walks_[count_++] = walk;
      lead += (walk.count - 1) * (std::abs(walk.from) - std::abs(walk.to));
    }
    auto distance = [&](const CopyAxis& walk) { return std::abs(lead > 0 ? walk.from : walk.to); };
    for (int i = 1; i < count_; ++i)
      for (int j = i; j > 0 && distance(walks_[j - 1]) > distance(walks_[j]); --j) std::swap(walks_[j - 1], walks_[j]);
    for (int i = count_ - 1; i > 0; --i) {
      CopyAxis& inner = walks_[i - 1];
      if (walks_[i].from == inner.from * inner.count && walks_[i].to == inner.to * inner.count)
        inner.count *= remove(i).count;
    }
  }

  // Takes out the first axis that passes the test, or gives one of length 1.
  template <class Test>
  CopyAxis take(const Test& test) {
    for (int i = 0; i < count_; ++i)
      if (test(walks_[i])) return remove(i);
    return {};
  }
  CopyAxis take_first() { return count_ > 0 ? remove(0) : CopyAxis{}; }

  // Calls function(from offset, to offset) at each position along the axes that are left.
  template <class Function>
  void for_each(const Function& function) const {
    int64_t index[kViewRank + 1] = {}, from = 0, to = 0;
    for (int i = 0; i < std::max(count_, 1);) {
      function(from, to);
      for (i = 0; i < std::max(count_, 1); ++i) {
        from += walks_[i].from;
        to += walks_[i].to;
        if (++index[i] < walks_[i].count) break;
        from -= walks_[i].count * walks_[i].from;
        to -= walks_[i].count * walks_[i].to;
        index[i] = 0;
      }
    }
  }

 private:
  CopyAxis remove(int place) {
    const CopyAxis walk = walks_[place];
    std::copy(walks_ + place + 1, walks_ + count_, walks_ + place);
    walks_[--count_] = {};
    return walk;
  }

  CopyAxis walks_[kViewRank + 1];
  int count_ = 0;
};

// Elements that are neighbours in one view, and lie along up to two axes in the other.
struct Run {
  int64_t inner_count, outer_count, inner_stride, outer_stride;  // the strides are the other view's

  int64_t count() const { return inner_count * outer_count; }
  void list_offsets(int64_t first, int64_t length, int64_t* offsets) const {
    int64_t inner = first % inner_count, outer = first / inner_count;
    for (int64_t i = 0; i < length; inner = 0, ++outer) {
      int64_t offset = outer * outer_stride + inner * inner_stride;
      for (const int64_t end = std::min(length, i + inner_count - inner); i < end; ++i, offset += inner_stride)
        offsets[i] = offset;
    }
  }
};

// Element (i, j) goes from from[i + from_offsets[j]] to to[to_offsets[i] + j].
struct Plane {
  static constexpr int64_t kLongest = 1024;  // a page of floats, for the processor's prefetcher to follow
  int64_t rows, columns;
  bool rows_first;  // whether to finish a few rows before the next, or a few columns
  int64_t to_offsets[kLongest], from_offsets[kLongest];
};

// Fewer neighbours than this are moved one at a time, along some longer axis.
constexpr int64_t kShortestRun = 4;

template <class From, class To>
struct Move {
  using Real = Accumulator<From>;
  const From* from;
  To* to;
  Real scale;
  bool adds;

  VECTOR_INLINE void element(const From& source, To& target) const {
    if constexpr (std::is_same_v<To, Real>) {
      target = adds ? target + scale * Real(source) : scale * Real(source);
    } else {
      target = To(scale * Real(source));
    }
  }
  template <class V>
  VECTOR_INLINE V read(const From* source) const {
    if constexpr (std::is_same_v<From, Real>) {
      return load<V>(source);
    } else {
      Real lanes[kLanes<V>];
#pragma omp simd
      for (int lane = 0; lane < kLanes<V>; ++lane) lanes[lane] = Real(source[lane]);
      return load<V>(lanes);
    }
  }
  template <class V>
  VECTOR_INLINE void write(To* target, const V& value) const {
    if constexpr (std::is_same_v<To, Real>) {
      store(target, adds ? load<V>(target) + scale * value : scale * value);
    } else {
      Real lanes[kLanes<V>];
      store(lanes, scale * value);
#pragma omp simd
      for (int lane = 0; lane < kLanes<V>; ++lane) target[lane] = To(lanes[lane]);
    }
  }

  // Moves a row from element i on, in vectors of kBytes and then in narrower ones.
  template <int kBytes>
  VECTOR_INLINE void row(const From* source, To* target, int64_t i, int64_t count) const {
    using V = typename VectorOf<Real, kBytes / sizeof(Real)>::Type;
    for (; i + kLanes<V> <= count; i += kLanes<V>) write(target + i, read<V>(source + i));
    if (i == count) return;
    if constexpr (kBytes > Baseline::kBytes) {
      row<kBytes / 2>(source, target, i, count);
    } else {
      for (int lane = 0; lane < kLanes<V> - 1 && i < count; ++lane, ++i) element(source[i], target[i]);
    }
  }

  template <int kBytes>
  VECTOR_INLINE void rows(const CopyAxis& inner, const CopyAxis& outer) const {
    for (int64_t j = 0; j < outer.count; ++j) {
      const From* source = from + j * outer.from;
      To* target = to + j * outer.to;
      if (inner.from == 1 && inner.to == 1) {
        row<kBytes>(source, target, 0, inner.count);
      } else {
        for (int64_t i = 0; i < inner.count; ++i) element(source[i * inner.from], target[i * inner.to]);
      }
    }
  }

  template <int kSide>
  VECTOR_INLINE void square(const Plane& plane, int64_t i, int64_t j) const {
    if constexpr (kSide == 1) {
      element(from[i + plane.from_offsets[j]], to[plane.to_offsets[i] + j]);
    } else {
      using V = typename VectorOf<Real, kSide>::Type;
      V lines[kSide];
      for (int line = 0; line < kSide; ++line) lines[line] = read<V>(from + i + plane.from_offsets[j + line]);
      transpose(lines);
      for (int line = 0; line < kSide; ++line) write(to + plane.to_offsets[i + line] + j, lines[line]);
    }
  }

  // Covers what it can with squares of kSide, around the corner that larger squares have done, and passes the rest on.
  template <int kSide>
  VECTOR_INLINE void squares(const Plane& plane, int64_t rows_done, int64_t columns_done) const {
    const int64_t rows = plane.rows / kSide * kSide, columns = plane.columns / kSide * kSide;
    const bool by_row = kSide == 1 ? plane.columns > plane.rows : plane.rows_first;
    const int64_t outer_end = by_row ? rows : columns, outer_done = by_row ? rows_done : columns_done;
    const int64_t inner_end = by_row ? columns : rows, inner_done = by_row ? columns_done : rows_done;
    for (int64_t outer = inner_done == inner_end ? outer_done : 0; outer < outer_end; outer += kSide)
      for (int64_t inner = outer < outer_done ? inner_done : 0; inner < inner_end; inner += kSide)
        square<kSide>(plane, by_row ? outer : inner, by_row ? inner : outer);
    if constexpr (kSide > 1) squares<(kSide * sizeof(Real) > Baseline::kBytes ? kSide / 2 : 1)>(plane, rows, columns);
  }

  Move at(int64_t from_offset, int64_t to_offset) const { return {from + from_offset, to + to_offset, scale, adds}; }
};

template <class From, class To>
void move_rows(InstructionSet set, Walks walks, const Move<From, To>& move) {
  CopyAxis inner = walks.take([](const CopyAxis& walk) { return walk.count >= kShortestRun; });
  if (inner.count == 1) inner = walks.take_first();
  const CopyAxis outer = walks.take_first();
  with_vectors(set, [&](auto vectors) {
    walks.for_each([&, inner, outer, move](int64_t from, int64_t to) {
      move.at(from, to).template rows<decltype(vectors)::kBytes>(inner, outer);
    });
  });
}

template <class From, class To>
void move_box(InstructionSet set, const Walks& all, const Move<From, To>& move) {
  Walks walks = all;
  const CopyAxis row = walks.take([](const CopyAxis& walk) { return walk.from == 1 && walk.to != 1; });
  const CopyAxis column = walks.take([](const CopyAxis& walk) { return walk.to == 1 && walk.from != 1; });
  if (row.count == 1 || column.count == 1) return move_rows(set, all, move);
  const CopyAxis more_rows = walks.take([&](const CopyAxis& walk) { return walk.from == row.count; });
  const CopyAxis more_columns = walks.take([&](const CopyAxis& walk) { return walk.to == column.count; });
  const Run rows{row.count, more_rows.count, row.to, more_rows.to};
  const Run columns{column.count, more_columns.count, column.from, more_columns.from};
  if (std::min(rows.count(), columns.count()) < kShortestRun) return move_rows(set, all, move);

  Plane plane;
  // The view whose lines lie further apart is the caller's tensor: follow its lines.
  plane.rows_first = std::abs(row.to) > std::abs(column.from);
  for (int64_t j = 0; j < columns.count(); j += Plane::kLongest) {
    plane.columns = std::min(Plane::kLongest, columns.count() - j);
    columns.list_offsets(j, plane.columns, plane.from_offsets);
    for (int64_t i = 0; i < rows.count(); i += Plane::kLongest) {
      plane.rows = std::min(Plane::kLongest, rows.count() - i);
      rows.list_offsets(i, plane.rows, plane.to_offsets);
      with_vectors(set, [&](auto vectors) {
        constexpr int kSide = decltype(vectors)::kBytes / sizeof(Accumulator<From>);
        walks.for_each(
            [&](int64_t from, int64_t to) { move.at(from + i, to + j).template squares<kSide>(plane, 0, 0); });
      });
    }
  }
}

void move_view(InstructionSet set, const Walks& walks, const View& from, const View& to, double scale, bool adds) {
  auto between = [&](auto from_type, auto to_type) {
    using From = decltype(from_type);
    using To = decltype(to_type);
    const auto* source = reinterpret_cast<const From*>(from.data);
    move_box(set, walks, Move<From, To>{source, reinterpret_cast<To*>(to.data), Accumulator<From>(scale), adds});
  };
  if (to.type == DataType::kHalf) return between(float{}, Half{});
  if (to.type == DataType::kBfloat16) return between(float{}, Bfloat16{});
  with_type(from.type, [&](auto type) { between(type, Accumulator<decltype(type)>{}); });
}

template <class Real>
void activate_rows(InstructionSet set, Walks walks, Real* data, const Activation<double>& given) {
  const CopyAxis row = walks.take([](const CopyAxis& walk) { return walk.to == 1; });
  with_vectors(set, [&](auto /*vectors*/) {
    const Activation<Real> activation{given.mode, Real(given.parameter)};
    walks.for_each([&](int64_t /*from*/, int64_t offset) {
      Real* values = data + offset;
      if (activation.is_piecewise_linear()) {
        for (int64_t i = 0; i < row.count; ++i) values[i] = activation.piecewise_linear(values[i]);
      } else {
        for (int64_t i = 0; i < row.count; ++i) values[i] = activation.smooth(values[i]);
      }
    });
  });
}

template <class Real>
void multiply_rows(Walks walks, const Real* factors, Real* data) {
  const CopyAxis row = walks.take([](const CopyAxis& walk) { return walk.to == 1; });
  walks.for_each([&](int64_t from, int64_t to) {
    for (int64_t i = 0; i < row.count; ++i) data[to + i] *= factors[from + i * row.from];
  });
}

}  // namespace

void multiply(const Sizes& sizes, const View& factors, const View& to) {
  const Walks walks(sizes, factors.strides, to.strides);
  if (to.type == DataType::kDouble)
    return multiply_rows(walks, reinterpret_cast<const double*>(factors.data), reinterpret_cast<double*>(to.data));
  multiply_rows(walks, reinterpret_cast<const float*>(factors.data), reinterpret_cast<float*>(to.data));
}

void copy(InstructionSet set, const Sizes& sizes, const View& from, const View& to, double scale) {
  move_view(set, {sizes, from.strides, to.strides}, from, to, scale, false);
}

void add(InstructionSet set, const Sizes& sizes, const View& from, const View& to, double scale) {
  move_view(set, {sizes, from.strides, to.strides}, from, to, scale, true);
}

void copy_to_panels(InstructionSet set, Sizes sizes, const View& from, const View& to, int dim, int64_t width,
                    int64_t panel_stride) {
  const int64_t whole = sizes[dim] / width, rest = sizes[dim] % width;
  sizes[dim] = width;
  if (whole > 0)
    move_view(set, {sizes, from.strides, to.strides, {whole, width * from.strides[dim], panel_stride}}, from, to, 1,
              false);
  sizes[dim] = rest;
  const View last{to.data + whole * panel_stride * element_bytes(to.type), to.type, to.strides};
  if (rest > 0) copy(set, sizes, from.from(dim, whole * width), last);
}

void enqueue(const Sizes& sizes, const View& view, PrefetchQueue& queue) {
  Walks walks(sizes, view.strides, view.strides);
  const CopyAxis run = walks.take_first();
  const int64_t size = element_bytes(view.type), reach = (run.count - 1) * run.to;
  if (std::abs(run.to) * size > PrefetchQueue::kLineBytes) return;
  const char* first = view.data + std::min<int64_t>(reach, 0) * size;
  walks.for_each(
      [&](int64_t /*from*/, int64_t offset) { queue.push(first + offset * size, (std::abs(reach) + 1) * size); });
}

void activate(InstructionSet set, const Sizes& sizes, const View& view, const Activation<double>& activation) {
  const Walks walks(sizes, view.strides, view.strides);
  if (view.type == DataType::kDouble)
    return activate_rows(set, walks, reinterpret_cast<double*>(view.data), activation);
  activate_rows(set, walks, reinterpret_cast<float*>(view.data), activation);
}

}  // namespace convprim::cpu
