#include "fft/host_transform.h"

#include <algorithm>
#include <cmath>

#include "fft/noise.h"
#include "plain/host_run.h"

namespace convprim::fft {
namespace {

// A segment this small stays in the first cache through all its remaining stages.
constexpr int64_t kCachedBytes = 16 << 10;
// The points of a row that are moved for all lanes at once, for the same reason.
constexpr int kRunPoints = kLongestRun;
constexpr int kLineAlignment = 64;

template <class Real>
Complex<Real> turn(int64_t numerator, int64_t denominator) {
  const double angle = 2 * kPi * double(numerator) / double(denominator);
  return {Real(std::cos(angle)), Real(std::sin(angle))};
}

int next_radix(int length) {
  for (const int radix : {5, 6, 3})
    if (length % radix == 0) return radix;
  return length % 8 == 0 && length != 16 ? 8 : length % 4 == 0 ? 4 : 2;
}

// The inverse takes the same steps in reverse, so it undoes the order of the frequencies too.
template <int kRadix, int kSign, class V, class Real>
void run_stage(const typename HostTransform<Real>::Stage& stage, Complex<V>* data, int64_t points) {
  const int64_t steps = stage.steps, inner = stage.inner, apart = steps * inner;
  for (Complex<V>* segment = data; segment < data + points; segment += kRadix * apart)
    for (int64_t step = 0; step < steps; ++step) {
      const Complex<Real>* twiddles = stage.twiddles.data() + step * kRadix;
      for (Complex<V>*point = segment + step * inner, *end = point + inner; point < end; ++point) {
        Complex<V> x[kRadix];
        unrolled<kRadix>([&](auto q) { x[q] = {point[q * apart].re, point[q * apart].im}; });
        if (kSign == kInverse && step > 0)
          unrolled<kRadix - 1>([&](auto q) { x[q + 1] = times_conjugate(x[q + 1], twiddles[q + 1]); });
        butterfly<Real, kSign>(x);
        if (kSign == kForward && step > 0) unrolled<kRadix - 1>([&](auto q) { x[q + 1] = x[q + 1] * twiddles[q + 1]; });
        unrolled<kRadix>([&](auto q) {
          point[q * apart].re = x[q].re;
          point[q * apart].im = x[q].im;
        });
      }
    }
}

template <int kSign, class Real>
void run_stage(cpu::InstructionSet set, const typename HostTransform<Real>::Stage& stage, Real* data, int64_t points) {
  cpu::with_vectors(set, [&](auto type) {
    using V = cpu::Vector<Real, decltype(type)>;
    auto* vectors = reinterpret_cast<Complex<V>*>(data);
    switch (stage.radix) {
      case 2:
        return run_stage<2, kSign, V, Real>(stage, vectors, points);
      case 3:
        return run_stage<3, kSign, V, Real>(stage, vectors, points);
      case 4:
        return run_stage<4, kSign, V, Real>(stage, vectors, points);
      case 5:
        return run_stage<5, kSign, V, Real>(stage, vectors, points);
      case 6:
        return run_stage<6, kSign, V, Real>(stage, vectors, points);
      default:
        return run_stage<8, kSign, V, Real>(stage, vectors, points);
    }
  });
}

// Calls function(T{}) with the C++ type of `type`, which is one of those that are summed in Real.
template <class Real, class Function>
void with_summed_type(DataType type, const Function& function) {
  with_type(type, [&](auto element) {
    if constexpr (std::is_same_v<Accumulator<decltype(element)>, Real>) function(element);
  });
}

}  // namespace

template <class Real>
HostTransform<Real>::HostTransform(const Tiling& tiling, int fold, cpu::InstructionSet set)
    : tiling_(tiling), fold_(fold), lanes_(cpu::vector_bytes(set) / int(sizeof(Real))), set_(set) {
  int inner = tiling.points();
  for (int length : tiling.lengths) {
    inner /= length;
    while (length > 1) {
      const int radix = next_radix(length);
      Stage stage{radix, length / radix, inner, std::vector<Complex<Real>>(length)};
      for (int index = 0; index < length; ++index)
        stage.twiddles[index] = turn<Real>(-int64_t(index / radix) * (index % radix), length);
      stages_.push_back(std::move(stage));
      length /= radix;
    }
  }
  for (int index = 0; index < tiling.lengths[fold]; ++index)
    twists_.push_back(turn<Real>(index, int64_t(4) * tiling.lengths[fold]));
}

// Calls visit(run) for runs along W that cover a block.
template <class Real>
template <class Visit>
void HostTransform<Real>::for_each_run(const Visit& visit) const {
  const int* lengths = tiling_.lengths;
  for (int d = 0; d < lengths[0]; ++d)
    for (int h = 0; h < lengths[1]; ++h)
      for (int w = 0; w < lengths[2]; w += kRunPoints)
        visit(Run{{d, h, w}, (int64_t(d) * lengths[1] + h) * lengths[2] + w, std::min(kRunPoints, lengths[2] - w)});
}

// Calls visit(line) for what each plane has of a run.
template <class Real>
template <class Visit>
void HostTransform<Real>::for_each_line(const Run& run, const View& view, const Plane* planes,
                                        const Visit& visit) const {
  const int pitch = round_up(run.count, lanes_);
  for (int half = 0; half < 2; ++half) {
    int at[kSpatialRank] = {run.at[0], run.at[1], run.at[2]};
    at[fold_] += half * tiling_.lengths[fold_];
    const int64_t row = at[0] * view.strides[0] + at[1] * view.strides[1];
    for (int lane = 0; lane < lanes_; ++lane) {
      const Plane& plane = planes[lane];
      if (at[0] < plane.begin[0] || at[0] >= plane.end[0] || at[1] < plane.begin[1] || at[1] >= plane.end[1]) continue;
      const int begin = std::max(at[2], plane.begin[2]), end = std::min(at[2] + run.count, plane.end[2]);
      if (begin < end)
        visit(Line{lane, plane.offset + row + begin * view.strides[2], plane.channel,
                   (half * lanes_ + lane) * pitch + begin - at[2], end - begin});
    }
  }
}

// Transposes between a run's lines, [half][lane][point], and its place in the block, and does or undoes the twist.
template <class Real>
template <int kSign>
void HostTransform<Real>::exchange(const Run& run, Real* lines, Real* block) const {
  const Complex<Real>* twists = twists_.data() + run.at[fold_];
  const int twist_step = fold_ == kSpatialRank - 1 ? 1 : 0, count = run.count;
  cpu::with_vectors(set_, [&](auto type) {
    using V = cpu::Vector<Real, decltype(type)>;
    constexpr int kLanes = cpu::kLanes<V>;
    const int pitch = round_up(count, kLanes);
    auto* points = reinterpret_cast<Complex<V>*>(block) + run.first;
    for (int first = 0; first < count; first += kLanes) {
      V square[2][kLanes] = {};
      auto line = [&](int index) { return lines + index * pitch + first; };
      if (kSign == kForward) {
        unrolled<2 * kLanes>([&](auto index) { square[index / kLanes][index % kLanes] = cpu::load<V>(line(index)); });
        for (auto& half : square) cpu::transpose(half);
      }
      unrolled<kLanes>([&](auto index) {
        if (first + index >= count) return;
        Complex<V>& point = points[first + index];
        const Complex<Real> twist = twists[(first + index) * twist_step];
        if (kSign == kForward) {
          const Complex<V> twisted = Complex<V>{square[0][index], square[1][index]} * twist;
          point.re = twisted.re;
          point.im = twisted.im;
        } else {
          const Complex<V> sums = times_conjugate(point, twist);
          square[0][index] = sums.re;
          square[1][index] = sums.im;
        }
      });
      if (kSign == kInverse) {
        for (auto& half : square) cpu::transpose(half);
        unrolled<2 * kLanes>([&](auto index) { cpu::store(line(index), square[index / kLanes][index % kLanes]); });
      }
    }
  });
}

// Depth first, so that each segment is finished while it is in the smallest cache that holds it.
template <class Real>
template <int kSign>
void HostTransform<Real>::run_stages(size_t first, Real* segment, int64_t points) const {  // NOLINT(misc-no-recursion)
  if (first == stages_.size()) return;
  const Stage& stage = stages_[first];
  const int parts = points * 2 * cpu::vector_bytes(set_) > kCachedBytes ? stage.radix : 1;
  if (kSign == kForward) run_stage<kSign>(set_, stage, segment, points);
  for (int part = 0; part < parts; ++part)
    run_stages<kSign>(first + 1, segment + points / parts * part * 2 * lanes_, points / parts);
  if (kSign == kInverse) run_stage<kSign>(set_, stage, segment, points);
}

// Each lane's sum of squares, and its largest magnitude.
template <class Real>
void HostTransform<Real>::measure(const Real* block, Real* energies, Real* peaks) const {
  cpu::with_vectors(set_, [&](auto type) {
    using V = cpu::Vector<Real, decltype(type)>;
    const auto* points = reinterpret_cast<const Complex<V>*>(block);
    V squares[2] = {}, highest[2] = {}, lowest[2] = {};
    for (int point = 0; point < tiling_.points(); ++point)
      unrolled<2>([&](auto part) {
        const V value = part == 0 ? points[point].re : points[point].im;
        squares[part] += value * value;
        highest[part] = value > highest[part] ? value : highest[part];
        lowest[part] = value < lowest[part] ? value : lowest[part];
      });
    for (int lane = 0; lane < cpu::kLanes<V>; ++lane) {
      peaks[lane] = std::max({highest[0][lane], highest[1][lane], -lowest[0][lane], -lowest[1][lane]});
      energies[lane] = squares[0][lane] + squares[1][lane] + (peaks[lane] > 0 ? kLeastEnergy<Real> : 0);
    }
  });
}

// Where many of a line's results are not trusted, their plain sums are made together. Gives the nanoseconds
// that the plain sums count for.
template <class Real>
template <class T>
int64_t HostTransform<Real>::store_line(const ViewedData& to, const Destination<Real>& destination, const Line& line,
                                        const Real* results, Real level) const {
  constexpr int kFewSuspects = 3;
  const Epilogue<Real>& epilogue = destination.epilogue;
  auto* data = static_cast<T*>(to.data);
  const int64_t stride = to.view.strides[2];
  int suspects = 0;
  for (int index = 0; index < line.count; ++index) suspects += int(!is_trusted(results[index], level));
  if (suspects > kFewSuspects) {
    double sums[kRunPoints];
    // A weight that is not finite makes the level so too.
    const int64_t nanoseconds = add_run(
        set_, destination.plain, {line.offset, to.view.axes[2].map.step, line.count, std::isfinite(level)}, sums);
    for (int64_t index = 0, offset = line.offset; index < line.count; ++index, offset += stride)
      data[offset] = epilogue.template finish<T>(Real(sums[index]), offset, line.channel);
    return nanoseconds;
  }
  if (epilogue.only_scales()) {
    const Real scale = epilogue.alpha * destination.inverse_gain;
    for (int index = 0; index < line.count; ++index) data[line.offset + index * stride] = T(scale * results[index]);
  } else {
    for (int64_t index = 0, offset = line.offset; index < line.count; ++index, offset += stride)
      if (is_trusted(results[index], level))
        data[offset] = epilogue.template finish<T>(results[index] * destination.inverse_gain, offset, line.channel);
  }
  int64_t terms = 0;  // each takes about a nanosecond
  for (int64_t index = 0, offset = line.offset; suspects > 0; ++index, offset += stride) {
    if (is_trusted(results[index], level)) continue;
    Real sum = results[index] * destination.inverse_gain;
    if (!destination.is_loud(offset, level)) {
      const Terms all = destination.plain.terms_at(offset);
      if (const PlainResult plain = destination.add(all, level); plain.is_whole) sum = Real(plain.value);
      terms += all.counts[0] * all.counts[1] * all.counts[2] * all.counts[3];
    }
    data[offset] = epilogue.template finish<T>(sum, offset, line.channel);
    --suspects;
  }
  return terms;
}

template <class Real>
void HostTransform<Real>::forward(const ViewedData& from, const Plane* planes, Real* block) const {
  const int64_t stride = from.view.strides[2];
  alignas(kLineAlignment) Real lines[2 * kMostLanes * kRunPoints];
  with_summed_type<Real>(from.view.type, [&](auto element) {
    const auto* data = static_cast<const decltype(element)*>(from.data);
    for_each_run([&](const Run& run) {
      std::fill_n(lines, 2 * lanes_ * round_up(run.count, lanes_), Real(0));
      bool empty = true;
      for_each_line(run, from.view, planes, [&](const Line& line) {
        for (int index = 0; index < line.count; ++index)
          lines[line.place + index] = Real(data[line.offset + index * stride]);
        empty = false;
      });
      if (!empty) return exchange<kForward>(run, lines, block);
      std::fill_n(block + run.first * 2 * lanes_, run.count * 2 * lanes_, Real(0));
    });
  });
  Real energies[kMostLanes], peaks[kMostLanes];
  measure(block, energies, peaks);
  Real* last = block + int64_t(tiling_.points()) * 2 * lanes_;
  for (int lane = 0; lane < lanes_; ++lane) {
    const Complex<Real> point = energy_point(energies[lane], from.is_signal);
    last[lane] = point.re;
    last[lanes_ + lane] = point.im;
  }
  run_stages<kForward>(0, block, tiling_.points());
}

template <class Real>
void HostTransform<Real>::inverse(Real* block, const Plane* planes, const ViewedData& to,
                                  const Destination<Real>& destination, Allowance& allowance) const {
  run_stages<kInverse>(0, block, tiling_.points());
  Real energies[kMostLanes], peaks[kMostLanes], levels[kMostLanes];
  measure(block, energies, peaks);
  const Real* last = block + int64_t(tiling_.points()) * 2 * lanes_;
  for (int lane = 0; lane < lanes_; ++lane)
    levels[lane] = trusted_level<Real>({last[lane], last[lanes_ + lane]}, tiling_.points(), peaks[lane]);
  alignas(kLineAlignment) Real lines[2 * kMostLanes * kRunPoints];
  with_summed_type<Real>(to.view.type, [&](auto element) {
    for_each_run([&](const Run& run) {
      if (run.at[fold_] >= to.view.axes[fold_].count || allowance.is_spent()) return;
      exchange<kInverse>(run, lines, block);
      for_each_line(run, to.view, planes, [&](const Line& line) {
        allowance.spend(store_line<decltype(element)>(to, destination, line, lines + line.place, levels[line.lane]));
      });
    });
  });
}

template class HostTransform<float>;
template class HostTransform<double>;

}  // namespace convprim::fft
