// The parts of training a classifier that run on the host.
#pragma once
#include <convprim.hpp>
#include <functional>
#include <random>

#include "dataset.h"

// Weights of a size that neither grows nor shrinks the signal as it passes a layer with a ReLU.
convprim::Tensor random_filter(const convprim::Shape& shape, std::mt19937& random);

struct Batch {
  std::vector<float> pixels;  // always a whole batch: a short one ends in blank images
  std::vector<int> labels;

  // The images order[first], order[first + 1] and so on, scaled to a mean of about 0 and a variance of about 1.
  Batch(const Dataset& data, const std::vector<int>& order, int first, int size);
};

std::vector<int> indices_of(const Dataset& data);

// The loss is minus the logarithm of the probability that a softmax gives the right class. Returns its sum, and
// replaces the scores with the gradient of its mean: the probabilities, less 1 at the right class.
double cross_entropy(std::vector<float>& scores, const std::vector<int>& labels);

// The share of the images whose right class has the highest score. The function gives kClasses scores for each image.
double accuracy(const Dataset& data, int batch_size, const std::function<std::vector<float>(Batch&)>& scores_of);
