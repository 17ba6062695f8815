// The arguments and the arithmetic of one pass over a norm's tensors, on either device.
// A set is the values that share a mean and a variance.
#pragma once
#include <cmath>

#include "norm/norm.h"

namespace convprim {

// An element of an array that may be null. Real is double if the array is. On a GPU a float is read without a branch,
// so that several loads can be in flight.
template <class Real>
HOST_DEVICE Real read_or(const void* array, DataType type, int64_t index, Real absent) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    const int bytes = type == DataType::kFloat ? 4 : 2;
    uint32_t bits = 0;
    asm volatile(
        "{ .reg .pred wide, narrow; setp.eq.s32 wide, %2, 4; setp.eq.s32 narrow, %2, 2;"
        "  @wide ld.global.u32 %0, [%1]; @narrow ld.global.u16 %0, [%1]; }"
        : "+r"(bits)
        : "l"(static_cast<const char*>(array) + index * bytes), "r"(array != nullptr ? bytes : 0)
        : "memory");
    const auto half = float(bit_cast<Half>(uint16_t(bits))), other = bit_cast<float>(bits << (bytes == 4 ? 0 : 16));
    return array == nullptr ? absent : type == DataType::kHalf ? half : other;
  }
#endif
  if (array == nullptr) return absent;
  if (type == DataType::kFloat) return Real(static_cast<const float*>(array)[index]);
  if (type == DataType::kDouble) return Real(static_cast<const double*>(array)[index]);
  if (type == DataType::kHalf) return Real(float(static_cast<const Half*>(array)[index]));
  return Real(float(static_cast<const Bfloat16*>(array)[index]));
}

template <class Real>
HOST_DEVICE Real read_as(const void* array, DataType type, int64_t index) {
  return read_or<Real>(array, type, index, 0);
}

template <class Real>
HOST_DEVICE void write_as(void* array, DataType type, int64_t index, Real value) {
  if (type == DataType::kFloat) static_cast<float*>(array)[index] = float(value);
  if (type == DataType::kDouble) static_cast<double*>(array)[index] = double(value);
  if (type == DataType::kHalf) static_cast<Half*>(array)[index] = Half(float(value));
  if (type == DataType::kBfloat16) static_cast<Bfloat16*>(array)[index] = Bfloat16(float(value));
}

HOST_DEVICE DataType statistics_type(const Norm& norm, DataType data) {
  return norm.has_narrow_statistics ? data : sum_type(data);
}

// `count` is the values that the mean is over. The running variance is unbiased, as in PyTorch.
template <class Real>
HOST_DEVICE void update_running(const RunningStatistics& running, int64_t channel, Real count, Real mean,
                                Real variance) {
  const auto momentum = Real(running.momentum);
  auto blend = [&](void* array, Real value) {
    write_as(array, running.type, channel,
             (1 - momentum) * read_as<Real>(array, running.type, channel) + momentum * value);
  };
  blend(running.mean, mean);
  blend(running.variance, variance * (count / (count - 1)));
}

// Where a reduction leaves its two results: two sums, or a mean and a variance. Either array may be null.
struct NormResults {
  DataType type = DataType::kFloat;
  void *first = nullptr, *second = nullptr;
  bool inverts_variance = false;
  double epsilon = 0;
  RunningStatistics running;
  double count = 0;  // of the values in a set

  template <class Real>
  HOST_DEVICE void write(int64_t index, Real a, Real b) const {
    if (first != nullptr) write_as(first, type, index, a);
    if (second != nullptr) write_as(second, type, index, inverts_variance ? 1 / std::sqrt(b + Real(epsilon)) : b);
    if (running.mean != nullptr) update_running(running, index, Real(count), a, b);
  }
};

// How a norm divides a tensor into sets.
struct NormSets {
  int64_t count = 0, size = 0;  // of the sets, and of the values in each
  int64_t channels = 1;         // of each set
  int64_t per_image = 0;        // the step in the statistics from one image to the next
  int64_t images = 1;           // that have backward sums of their own

  NormSets() = default;
  NormSets(const Norm& norm, const Tensor& x) {
    const int64_t batch = x.dims[kN], all = x.dims[kC];
    channels = norm.is_per_pixel() ? all : norm.mode == NormMode::kGroup ? all / norm.groups : 1;
    per_image = norm.is_per_pixel() ? x.pixels() : norm.is_per_image() ? all / channels : 0;
    images = norm.is_per_image() ? batch : 1;
    count = per_image > 0 ? batch * per_image : all;
    size = norm.is_per_pixel() ? all : channels * x.pixels() * (norm.is_per_image() ? 1 : batch);
  }
};

// What an element needs of its set and its channel.
template <class Real>
struct NormTerms {
  Real mean, inverse_deviation, weight, bias;
  Real mean_gradient, mean_product;  // the set's means of weight * dz, and of that times the normalised x

  HOST_DEVICE Real normalised(Real x) const { return (x - mean) * inverse_deviation; }
  // The mean is subtracted first. Folded into the bias, it would cancel where it is far larger than the deviation.
  HOST_DEVICE Real affine(Real x) const { return (x - mean) * (inverse_deviation * weight) + bias; }
  // With fixed statistics, not even a NaN in x reaches dx.
  HOST_DEVICE Real input_gradient(Real dz, Real x, bool has_fixed_statistics) const {
    const Real correction = has_fixed_statistics ? 0 : normalised(x) * mean_product + mean_gradient;
    return (weight * dz - correction) * inverse_deviation;
  }
};

// The count, mean and sum of squared deviations of some values.
template <class Real>
struct Moments {
  Real count, mean, squares;

  // Chan's formula. It leaves a constant's mean exact and its squares zero. The other's mean may hold anything if it
  // has no values. There is no branch, so that a GPU can overlap several of these.
  HOST_DEVICE void add(const Moments& other) {
    const Real total = count + other.count, step = other.count == 0 ? 0 : other.mean - mean;
#ifdef __CUDA_ARCH__
    const Real quotient = sizeof(Real) == 4 ? __fdividef(other.count, total) : other.count / total;
#else
    const Real quotient = other.count / total;
#endif
    const Real share = count == 0 ? 1 : quotient;
    squares += (other.count == 0 ? 0 : other.squares) + step * (step * (count * share));
    mean += step * share;
    count = total;
  }
};

struct NormPass {
  Norm norm;
  NormParameters parameters;
  NormSets sets;
  Input x, dy, skip;
  Input z;                         // in a backward pass, what the forward pass saved
  bool z_is_output = false;        // of the activation, which then serves as its input
  Output output;                   // y, dz or dx, which has null data where the pass writes none
  const void* sums = nullptr;      // [2][sets.images][C], as convprimNormBackwardSums gives them
  const void* set_sums = nullptr;  // [2][sets.count], the same times the weights; if null, they are found from `sums`
  double inverse_count = 0;        // 0 for statistics that do not depend on x
  NormResults statistics;          // of a pass that finds them
  NormGradients gradients;
  // Whether the kernel ahead leaves the tensors alone, and lets this one start only after they are complete.
  bool has_settled_inputs = false;
  bool reversed = true;  // whether a GPU goes from the last pixel to the first

  HOST_DEVICE int64_t channels() const { return x.tensor.dims[kC]; }

  HOST_DEVICE int64_t set_of(int64_t image, int64_t channel, int64_t pixel) const {
    return image * sets.per_image + (norm.is_per_pixel() ? pixel : channel / sets.channels);
  }

  template <class Real>
  HOST_DEVICE Real weight(int64_t channel) const {
    return read_or<Real>(parameters.weight, norm.parameter_type, channel, 1);
  }

  template <class Real>
  HOST_DEVICE void load_channel(NormTerms<Real>& terms, int64_t channel) const {
    terms.weight = weight<Real>(channel);
    terms.bias = read_or<Real>(parameters.bias, norm.parameter_type, channel, 0);
  }

  template <class Real>
  HOST_DEVICE void load_statistics(NormTerms<Real>& terms, int64_t set) const {
    const DataType type = statistics_type(norm, x.tensor.type);
    terms.mean = read_or<Real>(norm.mode != NormMode::kRms ? parameters.mean : nullptr, type, set, 0);
    const Real variance = read_as<Real>(parameters.variance, type, set);
    terms.inverse_deviation = norm.has_inverted_variance ? variance : 1 / std::sqrt(variance + Real(norm.epsilon));
  }

  template <class Real>
  HOST_DEVICE void load_set(NormTerms<Real>& terms, int64_t set) const {
    load_statistics(terms, set);
    terms.mean_gradient = 0;
    terms.mean_product = 0;
    if (inverse_count == 0) return;
    Real gradient = 0, product = 0;
    if (set_sums != nullptr) {
      gradient = static_cast<const Real*>(set_sums)[set];
      product = static_cast<const Real*>(set_sums)[sets.count + set];
    } else {
      add_weighted_sums(set, 0, 1, gradient, product);
    }
    if (norm.mode != NormMode::kRms) terms.mean_gradient = gradient * Real(inverse_count);
    terms.mean_product = product * Real(inverse_count);
  }

  // Adds every `step`th channel of a set that is not a pixel.
  template <class Real>
  HOST_DEVICE void add_weighted_sums(int64_t set, int first, int step, Real& gradient, Real& product) const {
    const Real* own = static_cast<const Real*>(sums) + set * sets.channels;
    const int64_t channel = norm.is_per_image() ? set * sets.channels % channels() : set;
    for (int64_t i = first; i < sets.channels; i += step) {
      const Real factor = weight<Real>(channel + i);
      gradient += factor * own[i];
      product += factor * own[sets.images * channels() + i];
    }
  }

  template <class Real>
  HOST_DEVICE void write_parameter_gradients(int64_t channel) const {
    if (gradients.weight == nullptr && gradients.bias == nullptr) return;
    const Real* own = static_cast<const Real*>(sums) + channel;
    Real gradient = 0, product = 0;
    for (int64_t image = 0; image < sets.images; ++image) {
      gradient += own[image * channels()];
      product += own[(sets.images + image) * channels()];
    }
    if (gradients.bias != nullptr) write_as(gradients.bias, norm.parameter_type, channel, gradient);
    if (gradients.weight != nullptr) write_as(gradients.weight, norm.parameter_type, channel, product);
  }
};

}  // namespace convprim
