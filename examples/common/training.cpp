#include "training.h"

#include <cmath>

convprim::Tensor random_filter(const convprim::Shape& shape, std::mt19937& random) {
  const int64_t inputs = shape[1] * shape[2] * shape[3];
  std::normal_distribution<float> normal(0, std::sqrt(2.0F / float(inputs)));
  std::vector<float> weights(shape[0] * inputs);
  for (float& weight : weights) weight = normal(random);
  return convprim::Tensor::from(shape, weights);
}

Batch::Batch(const Dataset& data, const std::vector<int>& order, int first, int size) : pixels(size_t(size) * kPixels) {
  constexpr float kMean = 73, kScale = 1.0F / 90;
  for (int i = 0; i < std::min(size, data.size() - first); ++i) {
    const uint8_t* image = &data.pixels[size_t(order[first + i]) * kPixels];
    std::transform(image, image + kPixels, &pixels[size_t(i) * kPixels],
                   [](float value) { return (value - kMean) * kScale; });
    labels.push_back(data.labels[order[first + i]]);
  }
}

std::vector<int> indices_of(const Dataset& data) {
  std::vector<int> indices(data.size());
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

double cross_entropy(std::vector<float>& scores, const std::vector<int>& labels) {
  const size_t batch_size = scores.size() / kClasses;
  double loss = 0;
  for (size_t i = 0; i < labels.size(); ++i) {
    float* score = &scores[i * kClasses];
    const float highest = *std::max_element(score, score + kClasses);
    double sum = 0;
    for (int k = 0; k < kClasses; ++k) sum += std::exp(score[k] - highest);
    const double log_sum = highest + std::log(sum);
    loss += log_sum - score[labels[i]];
    for (int k = 0; k < kClasses; ++k)
      score[k] = float(std::exp(score[k] - log_sum) - (k == labels[i] ? 1 : 0)) / float(batch_size);
  }
  std::fill(scores.begin() + int(labels.size()) * kClasses, scores.end(), 0);
  return loss;
}

double accuracy(const Dataset& data, int batch_size, const std::function<std::vector<float>(Batch&)>& scores_of) {
  const std::vector<int> order = indices_of(data);
  int right = 0;
  for (int first = 0; first < data.size(); first += batch_size) {
    Batch batch(data, order, first, batch_size);
    const std::vector<float> scores = scores_of(batch);
    for (size_t i = 0; i < batch.labels.size(); ++i) {
      const float* score = &scores[i * kClasses];
      if (std::max_element(score, score + kClasses) - score == batch.labels[i]) ++right;
    }
  }
  return double(right) / data.size();
}
