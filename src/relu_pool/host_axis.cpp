// Windows that overlap little are each reduced on their own. Others share a ladder of partial results: the reductions
// of 4, 16, 64 and more taps from every position, a few of which make up any window. An output then costs the logarithm
// of its window. Unlike a running sum, a ladder never subtracts, so an output depends on its own window alone.
#include "relu_pool/host_axis.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/spans.h"
#include "cpu/vector.h"

namespace convprim::cpu {
namespace {

constexpr int64_t kRung = 4;           // each rung of a ladder joins this many cells of the one below
constexpr int64_t kTopTaps = 8;        // so few are joined directly
constexpr int64_t kStripCells = 2048;  // a ladder's three strips should stay in the first cache
// But a strip is at least a cache line wide. Far memory is read much faster in longer runs, if the second cache has
// room.
constexpr int64_t kLineCells = 16, kRunCells = 256, kFarStripCells = 1 << 15;
constexpr int64_t kShortSum = 32;  // more terms than this would drift in a float

struct Repeat {
  int64_t count = 1, from = 0, to = 0;  // a number of times, and the two strides
};

// to[i] = the reduction of from[i + t * step] over t < taps, for i < length. There is at least one tap.
struct Fold {
  int64_t length, taps = 1, step = 0;
  Repeat rows = {}, planes = {};
  int64_t first_winner = 0, winner_step = 0;                // what the taps add to their winners
  bool joins = false;                                       // whether `to` holds later taps of the same windows
  int64_t tap_rows = 1, row_step = 0, row_winner_step = 0;  // further rows of a small window
};

enum class Reduction { kSum, kMax, kMaxWithWinners };

// kCount vectors of kWidth neighbouring cells, in registers. A tail has vectors of one lane.
template <Reduction kReduction, class Real, int kWidth, int kCount>
struct Registers {
  using Values = typename VectorOf<Real, kWidth>::Type;
  using Winners = typename VectorOf<int32_t, kWidth>::Type;
  static constexpr bool kHasWinners = kReduction == Reduction::kMaxWithWinners;
  Values values[kCount];
  Winners winners[kCount];

  template <bool kIsFirst>
  VECTOR_INLINE void take(const Cells<Real>& cells, int64_t at, int64_t winner_offset) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i, at += kWidth) {
      const auto value = load<Values>(cells.values + at);
      Winners winner = Winners{} + int32_t(winner_offset);
      if (kHasWinners && cells.winners != nullptr) winner += load<Winners>(cells.winners + at);
      if constexpr (kIsFirst) {
        values[i] = value;
        winners[i] = winner;
      } else if constexpr (kReduction == Reduction::kSum) {
        values[i] += value;
      } else {
        // As in beats(): the first maximum wins, or the last NaN.
        const auto wins = (value > values[i]) | (value != value);  // NOLINT(misc-redundant-expression)
        values[i] = wins ? value : values[i];
        if constexpr (kHasWinners) winners[i] = __builtin_convertvector(wins, Winners) ? winner : winners[i];
      }
    }
  }

  VECTOR_INLINE void reduce(const Fold& fold, const Cells<Real>& from, int64_t at, int64_t taps) {
    take<true>(from, at, fold.first_winner);
    for (int64_t tap = 1; tap < taps; ++tap)
      take<false>(from, at + tap * fold.step, fold.first_winner + tap * fold.winner_step);
    for (int64_t row = 1; row < fold.tap_rows; ++row) {
      const int64_t start = at + row * fold.row_step, winner = fold.first_winner + row * fold.row_winner_step;
      for (int64_t tap = 0; tap < taps; ++tap)
        take<false>(from, start + tap * fold.step, winner + tap * fold.winner_step);
    }
  }

  VECTOR_INLINE void sum_in_parts(const Fold& fold, const Cells<Real>& from, int64_t at) {
    using Totals = typename VectorOf<double, kWidth>::Type;
    Totals totals[kCount] = {};
    for (int64_t tap = 0; tap < fold.taps; tap += kShortSum) {
      reduce(fold, from, at + tap * fold.step, std::min(kShortSum, fold.taps - tap));
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) totals[i] += __builtin_convertvector(values[i], Totals);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) values[i] = __builtin_convertvector(totals[i], Values);
  }

  // Folds as much of a row as whole sets of registers cover, from cell `done` on. Returns how far it came.
  VECTOR_INLINE int64_t fold_row(const Fold& fold, const Cells<Real>& from, const Cells<Real>& to, int64_t done) {
    constexpr int kCells = kWidth * kCount;
    for (; done + kCells <= fold.length; done += kCells) {
      if (kReduction == Reduction::kSum && fold.taps > kShortSum) {
        sum_in_parts(fold, from, done);
      } else {
        reduce(fold, from, done, fold.taps);
      }
      if (fold.joins) take<false>(to, done, 0);
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        store(to.values + done + i * kWidth, values[i]);
        if constexpr (kHasWinners) store(to.winners + done + i * kWidth, winners[i]);
      }
    }
    return done;
  }
};

template <Reduction kReduction, class Set, class Real>
void run_fold(const Fold& given, const Cells<Real>& all_from, const Cells<Real>& all_to) {
  Set::run([&](Set /*set*/) {
    constexpr int kWidth = Set::kBytes / sizeof(Real), kMost = kReduction == Reduction::kMaxWithWinners ? 2 : 4;
    const Fold fold = given;  // a copy, which no store can change
    for (int64_t plane = 0; plane < fold.planes.count; ++plane) {
      for (int64_t row = 0; row < fold.rows.count; ++row) {
        const Cells<Real> from = all_from + (plane * fold.planes.from + row * fold.rows.from);
        const Cells<Real> to = all_to + (plane * fold.planes.to + row * fold.rows.to);
        int64_t done = Registers<kReduction, Real, kWidth, kMost>().fold_row(fold, from, to, 0);
        done = Registers<kReduction, Real, kWidth, 1>().fold_row(fold, from, to, done);
        Registers<kReduction, Real, 1, 1>().fold_row(fold, from, to, done);
      }
    }
  });
}

// Where a ladder's strip, which includes the padding, gets its cells and has its results.
struct Strip {
  explicit Strip(const AxisPass& pass) {
    const Axis& axis = pass.axis;
    sources = pass.transposed ? axis.output : axis.input;
    results = pass.transposed ? axis.input : axis.output;
    first_source = pass.transposed ? axis.reach() - 1 - axis.pad : axis.pad;
    source_step = pass.transposed ? axis.stride : 1;
    result_step = pass.transposed ? 1 : axis.stride;
    starts = (results - 1) * result_step + 1;
    length = starts + axis.reach() - 1;
  }

  int64_t sources, first_source, source_step, results, result_step;
  int64_t starts, length;  // the positions from the first window's start to the last one's start, and to its end
};

// Calls visit(outputs, their taps inside the input): once for all windows that meet no padding, and once for each
// other.
template <class Visit>
void for_each_run(const Axis& axis, const Visit& visit) {
  const Range whole = inside(-axis.pad, axis.stride, axis.input - axis.reach() + 1, {0, axis.output});
  for (int64_t output = 0, end = 0; output < axis.output; output = end) {
    end = std::max(output + 1, output == whole.begin ? whole.end : 0);
    visit(Range{output, end}, inside(axis.position(output, 0), axis.dilation, axis.input, {0, axis.taps}));
  }
}

template <class Real>
class Runner {
 public:
  Runner(const AxisPass& pass, const Cells<Real>& from, const Cells<Real>& to)
      : pass_(pass), axis_(pass.axis), inner_(pass.inner), from_(from), to_(to) {
    // GCC takes a choice between AVX-512's vectors apart, and memory sets the pace here anyway.
    with_set(best_instruction_set(), [&](auto best) {
      using Set = std::conditional_t<std::is_same_v<decltype(best), Avx512>, Avx2, decltype(best)>;
      run_fold_ = run_fold<Reduction::kSum, Set, Real>;
      if (pass.is_max) run_fold_ = run_fold<Reduction::kMax, Set, Real>;
      if (to.winners != nullptr) run_fold_ = run_fold<Reduction::kMaxWithWinners, Set, Real>;
    });
  }

  void gather() const {
    const Axis& down = pass_.rows;
    const int64_t from_row = axis_.input * inner_, to_row = axis_.output * inner_;
    // With one axis, a fold goes through all planes. With two, it goes through the rows of one.
    const bool has_rows = down.taps > 1;
    for (int64_t plane = 0; plane < (has_rows ? pass_.outer : 1); ++plane) {
      for_each_run(down, [&](Range rows, Range row_taps) {
        const Repeat planes{has_rows ? rows.size() : pass_.outer, down.stride * from_row, to_row};
        for_each_run(axis_, [&](Range outputs, Range taps) {
          const Cells<Real> to = to_ + ((plane * down.output + rows.begin) * to_row + outputs.begin * inner_);
          if (taps.size() == 0 || row_taps.size() == 0) {
            for (int64_t i = 0; i < planes.count; ++i) clear(to + i * planes.to, outputs.size() * inner_);
            return;
          }
          const int64_t top = plane * down.input + down.position(rows.begin, row_taps.begin), weight = pass_.tap_weight;
          fold({inner_,
                taps.size(),
                axis_.dilation * inner_,
                {outputs.size(), axis_.stride * inner_, inner_},
                planes,
                (row_taps.begin * axis_.taps + taps.begin) * weight,
                weight,
                false,
                row_taps.size(),
                down.dilation * from_row,
                axis_.taps * weight},
               from_ + (top * from_row + axis_.position(outputs.begin, taps.begin) * inner_), to);
        });
      });
    }
  }

  // Adds each output to the inputs of its window: a fold for each tap or for each output, whichever are fewer.
  void scatter() const {
    const Repeat planes{pass_.outer, axis_.output * inner_, axis_.input * inner_};
    const bool tiles = axis_.dilation == 1 && (axis_.taps == axis_.stride || axis_.output == 1) && axis_.pad >= 0 &&
                       axis_.output > 0 && axis_.position(axis_.output - 1, axis_.taps) >= axis_.input;
    if (!tiles) clear(to_, planes.count * planes.to);
    auto add = [&](int64_t output, int64_t tap, const Repeat& rows) {
      if (rows.count == 0) return;
      fold({inner_, 1, 0, rows, planes, 0, 0, !tiles}, from_ + output * inner_,
           to_ + axis_.position(output, tap) * inner_);
    };
    if (axis_.taps <= axis_.output) {
      for (int64_t tap = 0; tap < axis_.taps; ++tap) {
        const Range outputs = inside(axis_.position(0, tap), axis_.stride, axis_.input, {0, axis_.output});
        add(outputs.begin, tap, {outputs.size(), inner_, axis_.stride * inner_});
      }
      return;
    }
    for (int64_t output = 0; output < axis_.output; ++output) {
      const Range taps = inside(axis_.position(output, 0), axis_.dilation, axis_.input, {0, axis_.taps});
      add(output, taps.begin, {taps.size(), 0, axis_.dilation * inner_});
    }
  }

  void share(const Cells<Real>& scratch, int64_t strip_cells) const {
    const Strip strip(pass_);
    const int64_t room = strip_cells / strip.length, widest = room >= inner_ ? inner_ : room / kLineCells * kLineCells;
    const Range sources = inside(strip.first_source, strip.source_step, strip.length, {0, strip.sources});
    const int64_t begin = sources.size() > 0 ? strip.first_source + sources.begin * strip.source_step : 0;
    const int64_t end = strip.source_step == 1 ? begin + sources.size() : begin;  // of what needs no clearing
    const Cells<Real> results = scratch + 2 * strip_cells;
    for (int64_t plane = 0; plane < pass_.outer; ++plane) {
      for (int64_t column = 0; column < inner_; column += widest) {
        const int64_t width = std::min(widest, inner_ - column);
        clear(scratch, begin * width);
        clear(scratch + end * width, (strip.length - end) * width);
        fold({width, 1, 0, {sources.size(), inner_, strip.source_step * width}},
             from_ + ((plane * strip.sources + sources.begin) * inner_ + column), scratch + begin * width);
        const Cells<Real> to = to_ + (plane * strip.results * inner_ + column);
        const bool in_place = width == inner_ && strip.result_step == 1;
        climb(strip.starts, width, scratch, scratch + strip_cells, in_place ? to : results);
        if (!in_place) fold({width, 1, 0, {strip.results, strip.result_step * width, inner_}}, results, to);
      }
    }
  }

 private:
  // Reduces the window at each of the first `starts` positions of `rung`. Whatever does not fill a cell of the next
  // rung is taken from the window's end, so the taps stay in order.
  void climb(int64_t starts, int64_t width, Cells<Real> rung, Cells<Real> next, const Cells<Real>& results) const {
    int64_t cells = axis_.taps, step = axis_.dilation * width, weight = pass_.tap_weight;
    for (bool joins = false;; cells /= kRung, step *= kRung, weight *= kRung) {
      const int64_t rest = cells <= kTopTaps ? cells : cells % kRung, first = cells - rest;
      if (rest > 0) {
        fold({starts * width, rest, step, {}, {}, first * weight, weight, joins}, rung + first * step, results);
        joins = true;
      }
      if (first == 0) return;
      fold({starts * width + (first - kRung) * step, kRung, step, {}, {}, 0, weight}, rung, next);
      std::swap(rung, next);
    }
  }

  void fold(Fold fold, const Cells<Real>& from, const Cells<Real>& to) const {
    if (fold.rows.from == fold.length && fold.rows.to == fold.length) fold.length *= std::exchange(fold.rows.count, 1);
    run_fold_(fold, from, to);
  }

  void clear(const Cells<Real>& cells, int64_t count) const {
    std::fill_n(cells.values, count, pass_.is_max ? -std::numeric_limits<Real>::infinity() : 0);
    if (cells.winners != nullptr) std::fill_n(cells.winners, count, 0);
  }

  const AxisPass& pass_;
  const Axis& axis_;
  int64_t inner_;
  Cells<Real> from_, to_;
  void (*run_fold_)(const Fold&, const Cells<Real>&, const Cells<Real>&) = nullptr;
};

}  // namespace

int64_t sharing_cells(const AxisPass& pass) {
  // Costs are in loads of a vector from the first cache. A store counts for two, and the start of a fold for many.
  constexpr double kLanes = 8, kStore = 2, kFold = 60, kFarLoad = 3;
  if (pass.rows.taps > 1) return 0;
  const Axis& axis = pass.axis;
  const Strip strip(pass);
  const auto inner = double(pass.inner), taps = double(std::min(axis.taps, axis.input));
  const double row = std::floor(inner / kLanes) + std::fmod(inner, kLanes);  // loads for a row that stands alone
  const double borders =
      std::min(double(axis.output), 2 * double(std::max<int64_t>(axis.pad, 0)) / double(axis.stride));
  const double rows =
      axis.stride == 1 ? double(axis.output) * inner / kLanes + borders * row : double(axis.output) * row;
  const double load = taps > kTopTaps && taps * inner > 2 * kStripCells ? kFarLoad : 1;
  const double alone = rows * (pass.transposed ? taps * (2 + kStore) : taps * load + kStore);
  const double rungs = std::max(0.0, std::ceil(std::log2(double(axis.taps) / kTopTaps) / 2));
  const double each = 2 * (1 + kStore) + rungs * 2 * (kRung + kStore) + double(std::min(axis.taps, kTopTaps)) + kStore;
  const double shared = double(strip.length) * inner / kLanes * each + (3 + 2 * rungs) * kFold;
  const bool would_drift = pass.transposed && std::min(axis.output, ceil_div(axis.reach(), axis.stride)) > kShortSum &&
                           axis.taps > kShortSum;
  if (alone <= shared && !would_drift) return 0;
  const int64_t least_width = std::clamp(kFarStripCells / strip.length, kLineCells, kRunCells);
  return 3 * strip.length * std::min(pass.inner, std::max(least_width, kStripCells / strip.length));
}

template <class Real>
void run_pass(const AxisPass& pass, Cells<Real> from, Cells<Real> to, Cells<Real> scratch, int64_t scratch_cells) {
  const Runner<Real> runner(pass, from, to);
  if (scratch_cells > 0) return runner.share(scratch, scratch_cells / 3);
  pass.transposed ? runner.scatter() : runner.gather();
}

template void run_pass(const AxisPass&, Cells<float>, Cells<float>, Cells<float>, int64_t);
template void run_pass(const AxisPass&, Cells<double>, Cells<double>, Cells<double>, int64_t);

}  // namespace convprim::cpu
