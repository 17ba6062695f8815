#include "harness/oddities.h"

#include <algorithm>
#include <cmath>

#include "harness/oracle.h"
#include "harness/report.h"

namespace test {
namespace {

constexpr double kLeastNormal = 0x1p-126;
constexpr const char* kNames[kOddities] = {
    "NaN",          "infinity", "huge values", "a bad weight",         "silence",      "pauses",        "a mask",
    "a wide range", "fading",   "cancelling",  "terms that are alike", "large values", "a tiny signal", "tiny weights"};

DeviceTensor& signal_of(Convolution& convolution) {
  return convolution.problem().pass == kBackwardData ? convolution.y : convolution.x;
}
DeviceTensor& weights_of(Convolution& convolution) {
  return convolution.problem().pass == kBackwardFilter ? convolution.y : convolution.w;
}

// Replaces each value with change(value, place), where `place` runs from 0 to 1 along a row.
void change_all(Values& values, const std::function<double(double, double)>& change) {
  const int64_t length = values.dims.back();
  for (size_t i = 0; i < values.data.size(); ++i)
    values.data[i] = change(values.data[i], double(int64_t(i) / values.channels() % length) / double(length));
}

void plant(Values& values, double odd, Random& random) {
  values.data.front() = odd;
  values.data.back() = -odd;
  values.data[random.bits() % values.data.size()] = odd;
}

// Sets the elements in the second eighth of each spatial axis.
void set_patch(Values& values, double value) {
  for (size_t i = 0; i < values.data.size(); ++i) {
    const Dims at = values.coordinates(int64_t(i));
    bool inside = true;
    for (size_t axis = 2; axis < at.size(); ++axis)
      inside = inside && at[axis] >= values.dims[axis] / 8 && at[axis] <= values.dims[axis] / 4;
    if (inside) values.data[i] = value;
  }
}

// Takes each row's mean from it.
void centre_rows(Values& values) {
  const int64_t length = values.dims.back(), channels = values.channels();
  for (int64_t row = 0; row < int64_t(values.data.size()) / length; ++row) {
    double* first = &values.data[row / channels * channels * length + row % channels];
    double sum = 0;
    for (int64_t i = 0; i < length; ++i) sum += first[i * channels];
    for (int64_t i = 0; i < length; ++i) first[i * channels] -= sum / double(length);
  }
}

// Gives every index along the first or the second axis the values of index 0.
void repeat_along(Values& values, int axis) {
  const int64_t first_axis_stride = product(values.dims, 1);
  for (int64_t i = 0; i < int64_t(values.data.size()); ++i)
    values.data[i] = values.data[axis == 0 ? i % first_axis_stride : i - i % values.channels()];
}

// Both start as normal reals. Half has a narrower range to fill.
void make_odd(Oddity oddity, const Case& c, Values& signal, Values& weights, Random& random) {
  const bool is_half = c.type == kHalf;
  auto scale = [](Values& values, double factor) { change_all(values, [&](double x, double) { return x * factor; }); };
  const double decades = is_half ? 5 : 12;
  switch (oddity) {
    case Oddity::kNan:
      return plant(signal, NAN, random);
    case Oddity::kInfinity:
      return plant(signal, INFINITY, random);
    case Oddity::kHuge:
      return plant(signal, is_half ? 6e4 : 1e20, random);
    case Oddity::kBadWeight:
      weights.data[random.bits() % weights.data.size()] = NAN;
      return;
    case Oddity::kSilence:
      return change_all(signal, [](double x, double place) { return place < 1.0 / 3 ? x : 0; });
    case Oddity::kPauses:
      return change_all(signal,
                        [](double x, double place) { return std::fmod(3 * place, 1) < 0.2 || x > 3.2 ? x : 0; });
    case Oddity::kMask:
      scale(signal, 0);
      set_patch(signal, 1);
      return change_all(weights, [](double, double) { return 1; });
    case Oddity::kWideRange:
      change_all(signal, [&](double x, double) { return std::pow(10, x * decades / 5); });
      return change_all(weights, [](double w, double) { return std::abs(w); });
    case Oddity::kFading:
      change_all(signal, [&](double x, double place) { return std::abs(x) * std::pow(10, -1 - place * decades / 2); });
      set_patch(signal, 1);
      return change_all(weights, [](double w, double) { return std::abs(w); });
    case Oddity::kCancelling:
      change_all(signal,
                 [](double, double place) { return place < 0.8 ? std::pow(std::sin(place / 0.8 * M_PI), 8) : 0; });
      return centre_rows(weights);
    case Oddity::kAlike:
      for (Values* values : {&signal, &weights})
        change_all(*values, [&](double x, double) { return std::pow(10, x * decades / 8 - 2); });
      repeat_along(signal, c.pass == kBackwardFilter ? 0 : 1);
      return repeat_along(weights, c.pass == kForward ? 1 : 0);
    case Oddity::kLarge:
      scale(signal, is_half ? 10 : 1e17);
      return scale(weights, is_half ? 10 : 1e17);
    case Oddity::kTinySignal:
    case Oddity::kTinyWeights:
      scale(oddity == Oddity::kTinySignal ? signal : weights, is_half ? 1e-5 : 1e-36);
      return scale(oddity == Oddity::kTinySignal ? weights : signal, is_half ? 1e3 : 1e6);
  }
}

// A subnormal number counts as the least normal one.
Values sizes_of(Values values) {
  for (double& value : values.data) value = value == 0 ? 0 : std::max(std::abs(value), kLeastNormal);
  return values;
}

// Each output's sum of |x| |w|, with the sizes of what the epilogue adds. It is not finite where an input is not.
Values term_sizes(const Convolution& convolution) {
  const Case& c = convolution.problem();
  const Values x = sizes_of(convolution.x.written()), w = sizes_of(convolution.w.written());
  const Values y = sizes_of(convolution.y.written());
  Values sizes = c.pass == kForward        ? oracle::forward(c, x, w)
                 : c.pass == kBackwardData ? oracle::backward_data(c, w, y)
                                           : oracle::backward_filter(c, x, y);
  const Values residual = sizes_of((convolution.z ? *convolution.z : convolution.output()).written());
  sizes = oracle::blend(std::abs(c.alpha), std::move(sizes), std::abs(c.beta), residual);
  if (convolution.bias) sizes = oracle::add_bias(std::move(sizes), sizes_of(convolution.bias->written()));
  return c.pool ? sizes_of(oracle::pooling_forward(*c.pool, sizes)) : sizes;
}

// Padding counts as zeros, so a weight that is not finite may reach every output of its own channel.
void spread_over_channels(Values& sizes, const Case& c, const Values& weights) {
  const auto bad = std::find_if(weights.data.begin(), weights.data.end(), [](double w) { return std::isnan(w); });
  if (bad == weights.data.end()) return;
  const Dims at = weights.coordinates(bad - weights.data.begin());
  const int64_t group = at[0] / (c.k / c.groups);
  const int64_t channel = c.pass == kForward ? at[0] : at[1] + (c.pass == kBackwardData ? group * c.c / c.groups : 0);
  for (int64_t i = 0; i < int64_t(sizes.data.size()); ++i) {
    const int64_t own = c.pass == kBackwardFilter ? i / product(sizes.dims, 1) : i % sizes.channels();
    if (own == channel) sizes.data[i] = NAN;
  }
}

// The share of its terms' sizes by which an output may err.
double bound_for(const Case& c, const Route& route) {
  const bool may_transform = route.algorithm == CONVPRIM_ALGO_FFT || route.algorithm == CONVPRIM_ALGO_AUTO;
  if (c.type == kDouble) return may_transform ? 0x1p-30 : 0x1p-45;
  if (c.math == CONVPRIM_MATH_STRICT) return 0x1p-15;
  return may_transform || (c.type == kFloat && c.math == CONVPRIM_MATH_TF32) ? 0x1p-8 : 0x1p-15;
}

std::string mismatch_by_window(const Convolution& convolution, const Route& route, const Values& exact,
                               const Values& sizes) {
  constexpr double kSmoothActivationError = 1e-5;
  const Case& c = convolution.problem();
  const convprimDataType_t type = convolution.output().type();
  // An average may be taken of rounded values.
  const double bound = bound_for(c, route) + (c.pool && c.pool->mode != CONVPRIM_POOLING_MAX ? roundoff(type) : 0);
  const double floor = c.activation.mode > CONVPRIM_ACTIVATION_CLIPPED_RELU ? kSmoothActivationError : kLeastNormal;
  Values got = convolution.output().read();
  for (size_t i = 0; i < got.data.size(); ++i) {
    const double value = got.data[i], right = exact.data[i], size = sizes.data[i];
    const double slack = size == 0 && floor == kLeastNormal ? 0 : bound * size + floor;
    // NaN may stand for an infinity.
    const bool holds = !std::isfinite(right) ? !std::isfinite(value)
                       : !std::isfinite(size)
                           ? true
                           : value >= round_to(type, right - slack) && value <= round_to(type, right + slack);
    if (holds) got.data[i] = right;
  }
  return mismatch(got, exact, kDouble);
}

Coverage check_pass(const Device& device, const Case& c, const std::string& prefix) {
  Convolution convolution(device, c);
  Coverage coverage = refusals_of(convolution);
  const std::vector<Route> routes = routes_of(convolution, prefix);
  Random random(c.seed);
  for (int index = 0; index < kOddities && !routes.empty(); ++index) {
    const auto oddity = Oddity(index);
    convolution.randomize(Data::kReals);
    Values signal = signal_of(convolution).written(), weights = weights_of(convolution).written();
    make_odd(oddity, c, signal, weights, random);
    signal_of(convolution).write(signal);
    weights_of(convolution).write(weights);
    const Values exact = convolution.expected().exact;
    Values sizes = term_sizes(convolution);
    spread_over_channels(sizes, c, weights_of(convolution).written());
    const bool keeps_norm =
        oddity >= Oddity::kLarge && c.type == kFloat && c.math != CONVPRIM_MATH_TF32 && !c.is_fused() && c.beta == 0;

    for (const Route& route : routes) {
      const std::string where = route.text() + " with " + kNames[index] + " on '" + c.text() + "': ";
      const convprimStatus_t status = convolution.run(route);
      if (is_refusal_of_pointers(c, route, status)) continue;
      ok(status);
      std::string wrong = mismatch_by_window(convolution, route, exact, sizes);
      if (wrong.empty() && keeps_norm) wrong = convolution.output().mismatch(exact, {INFINITY, 0, 5e-6});
      if (!expect(wrong.empty(), where + wrong)) continue;
      if (!route.kernel.empty()) ++coverage.runs[route.kernel];
      if (oddity != Oddity::kNan && oddity != Oddity::kFading) continue;
      const Buffer::Image image = convolution.output().buffer().download();
      ok(convolution.run(route));
      expect(convolution.output().buffer().download() == image, where + "a second run gave other bits");
    }
  }
  return coverage;
}

}  // namespace

Coverage check_oddities(const Device& device, const Case& c, const std::string& prefix) {
  return check_each_pass(c, prefix, [&](const Case& one) { return check_pass(device, one, prefix); });
}

}  // namespace test
