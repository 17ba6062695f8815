// What a norm means, as plain loops in double precision that share no code with the library.
#pragma once
#include <cmath>

#include "harness/oracle.h"

namespace test::oracle {

class Norm {
 public:
  Values mean, variance;  // each 1 x sets x 1
  Values preactivation;

  // An absent weight is ones, and an absent bias or z zeros.
  Norm(convprimNormMode_t mode, int64_t groups, double epsilon, const Values& x, const Values& weight,
       const Values& bias, const Values& z)
      : preactivation(z), mode_(mode), epsilon_(epsilon), weight_(weight), normalised_(x) {
    const int64_t channels = x.channels(), per_image = channels * x.pixels();
    for (int64_t i = 0; i < int64_t(x.data.size()); ++i) {
      const int64_t image = i / per_image, channel = i % channels;
      if (mode == CONVPRIM_NORM_BATCH) set_.push_back(channel);
      if (mode == CONVPRIM_NORM_GROUP) set_.push_back(image * groups + channel / (channels / groups));
      if (mode == CONVPRIM_NORM_INSTANCE) set_.push_back(image * channels + channel);
      if (mode == CONVPRIM_NORM_LAYER || mode == CONVPRIM_NORM_RMS) set_.push_back(i / channels);
    }
    mean = means([&](size_t i) { return mode == CONVPRIM_NORM_RMS ? 0 : x.data[i]; });
    variance = means([&](size_t i) { return std::pow(x.data[i] - mean.data[set_[i]], 2); });
    for (size_t i = 0; i < set_.size(); ++i) {
      normalised_.data[i] = (x.data[i] - mean.data[set_[i]]) / deviation(i);
      preactivation.data[i] += weight_at(i) * normalised_.data[i] + bias.data[i % channels];
    }
  }

  Values input_gradient(const Values& dz, Values skip, bool has_fixed_statistics = false) const {
    const Values gradient = means([&](size_t i) { return mode_ == CONVPRIM_NORM_RMS ? 0 : weight_at(i) * dz.data[i]; });
    const Values product = means([&](size_t i) { return weight_at(i) * dz.data[i] * normalised_.data[i]; });
    for (size_t i = 0; i < set_.size(); ++i) {
      const double correction = gradient.data[set_[i]] + normalised_.data[i] * product.data[set_[i]];
      skip.data[i] += (weight_at(i) * dz.data[i] - (has_fixed_statistics ? 0 : correction)) / deviation(i);
    }
    return skip;
  }

  Values times_normalised(Values values) const {
    for (size_t i = 0; i < set_.size(); ++i) values.data[i] *= normalised_.data[i];
    return values;
  }

 private:
  template <class Term>
  Values means(const Term& term) const {
    std::vector<long double> sums(set_.back() + 1);
    for (size_t i = 0; i < set_.size(); ++i) sums[set_[i]] += term(i);
    Values result({1, int64_t(sums.size()), 1});
    const size_t size = set_.size() / sums.size();
    for (size_t set = 0; set < sums.size(); ++set) result.data[set] = double(sums[set] / size);
    return result;
  }
  double deviation(size_t i) const { return std::sqrt(variance.data[set_[i]] + epsilon_); }
  double weight_at(size_t i) const { return weight_.data[i % weight_.data.size()]; }

  convprimNormMode_t mode_;
  double epsilon_;
  Values weight_, normalised_;
  std::vector<int64_t> set_;  // of each element
};

// 1 x (images * C) x 1, where `images` is 1 or all.
inline Values channel_sums(const Values& values, int64_t images = 1) {
  const int64_t channels = values.channels(), share = int64_t(values.data.size()) / images;
  Values sums({1, images * channels, 1});
  for (int64_t i = 0; i < int64_t(values.data.size()); ++i)
    sums.data[i / share * channels + i % channels] += values.data[i];
  return sums;
}

}  // namespace test::oracle
