// Trains LeNet on Fashion-MNIST. Every layer runs through convprim, forward and backward, on a GPU or on the host.
//
//   image 1x28x28
//   convolution 5x5, padded; ReLU; 2x2 max pool    6x14x14
//   convolution 5x5; ReLU; 2x2 max pool            16x5x5
//   dense; ReLU                                    120
//   dense; ReLU                                    84
//   dense                                          10 scores
//
// A dense layer is a convolution whose filter is as large as its input, so one kind of layer serves for all five.
#include <chrono>
#include <cstdio>

#include "options.h"
#include "training.h"

namespace {

namespace cp = convprim;

constexpr int kBatch = 50, kEpochs = 5;
constexpr double kLearningRate = 0.04, kMomentum = 0.9;

// Something to learn. Its velocity is a decaying sum of its gradients.
struct Parameter {
  cp::Tensor value, velocity;

  explicit Parameter(const cp::Tensor& start)
      : value(start), velocity(cp::Tensor::full(start.shape(), 0, cp::kFloat, start.device())) {}

  // Every operation can blend its result into a tensor. This asks for velocity = gradient + kMomentum * velocity.
  cp::Into gradient() const { return {velocity, 1, kMomentum}; }
  // value = value - rate * velocity
  void descend(double rate) const { value.assign(velocity, -rate, 1); }
};

// What follows a layer's convolution and bias.
enum class Then { kNothing, kRelu, kReluAndPool };

// An operation's last argument is where its result goes. The layer's tensors start out absent, so the first batch
// allocates them and all later ones reuse them.
class Layer {
 public:
  Layer(const cp::Tensor& filter, cp::Conv conv, Then then)
      : filter_(filter),
        bias_(cp::Tensor::full({filter.shape()[0]}, 0, cp::kFloat, filter.device())),
        conv_(std::move(conv)),
        then_(then) {}

  cp::Tensor forward(const cp::Tensor& x) {
    x_ = x;
    // Bias and ReLU are applied as the convolution writes y. Pooling could be too, but the backward pass needs y.
    y_ = cp::fused_conv(x, filter_.value, conv_, {bias_.value, then_ == Then::kNothing ? cp::Activation{} : cp::kRelu},
                        y_);
    if (then_ != Then::kReluAndPool) return y_;
    pooled_ = cp::max_pool(y_, {2}, pooled_);
    return pooled_;
  }

  // Takes the loss's gradient with respect to the layer's output back through the same steps, last first. Returns the
  // gradient with respect to the input, if that is wanted.
  cp::Tensor backward(cp::Tensor dy, bool wants_dx) {
    if (then_ == Then::kReluAndPool) dy = dy_ = cp::max_pool_backward(dy, y_, {2}, dy_);
    if (then_ != Then::kNothing) cp::relu_backward(dy, y_, dy);
    cp::bias_backward(dy, bias_.gradient());
    cp::conv_backward_filter(dy, x_, filter_.value.shape(), conv_, filter_.gradient());
    if (wants_dx) dx_ = cp::conv_backward_data(dy, filter_.value, x_.shape(), conv_, dx_);
    return dx_;
  }

  void descend(double rate) const {
    filter_.descend(rate);
    bias_.descend(rate);
  }

 private:
  Parameter filter_, bias_;
  cp::Conv conv_;
  Then then_;
  cp::Tensor x_, y_, pooled_, dy_, dx_;
};

class Network {
 public:
  Network(int device, convprimAlgorithm_t algorithm, std::mt19937& random)
      : images_({kBatch, 1, kSide, kSide}, cp::kFloat, device),
        gradient_({kBatch, kClasses, 1, 1}, cp::kFloat, device) {
    auto add = [&](const cp::Shape& filter, int pad, Then then) {
      cp::Conv conv;
      conv.pad = pad;
      conv.algorithm = algorithm;
      layers_.emplace_back(random_filter(filter, random).on(device), conv, then);
    };
    // A filter's shape is output channels, input channels, height, width.
    add({6, 1, 5, 5}, 2, Then::kReluAndPool);
    add({16, 6, 5, 5}, 0, Then::kReluAndPool);
    add({120, 16, 5, 5}, 0, Then::kRelu);
    add({84, 120, 1, 1}, 0, Then::kRelu);
    add({kClasses, 84, 1, 1}, 0, Then::kNothing);
  }

  // kClasses scores for each image of a batch.
  std::vector<float> scores(std::vector<float>& pixels) {
    images_.assign(cp::Tensor::wrap(pixels.data(), images_.shape()));
    cp::Tensor x = images_;
    for (Layer& layer : layers_) x = layer.forward(x);
    return x.values();
  }

  // One step of gradient descent, from the loss's gradient with respect to the last scores.
  void learn(std::vector<float>& gradient, double rate) {
    gradient_.assign(cp::Tensor::wrap(gradient.data(), gradient_.shape()));
    cp::Tensor dy = gradient_;
    for (size_t i = layers_.size(); i-- > 0;) dy = layers_[i].backward(dy, i > 0);
    for (const Layer& layer : layers_) layer.descend(rate);
  }

 private:
  cp::Tensor images_, gradient_;
  std::vector<Layer> layers_;
};

void train(Network& network, const Dataset& data, int epochs, std::mt19937& random) {
  constexpr double kWarmUp = 0.05;  // of the training, in which the rate rises; it then falls to 0
  const auto start = std::chrono::steady_clock::now();
  std::vector<int> order = indices_of(data);
  for (int epoch = 0; epoch < epochs; ++epoch) {
    std::shuffle(order.begin(), order.end(), random);
    double loss = 0;
    for (int first = 0; first < data.size(); first += kBatch) {
      Batch batch(data, order, first, kBatch);
      std::vector<float> scores = network.scores(batch.pixels);
      loss += cross_entropy(scores, batch.labels);
      const double progress = (epoch + double(first) / data.size()) / epochs;
      network.learn(scores, kLearningRate * std::min(progress / kWarmUp, 1 - progress));
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::printf("epoch %d of %d: loss %.4f, %.1f s\n", epoch + 1, epochs, loss / data.size(), elapsed.count());
    std::fflush(stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const Options options = parse_options(argc, argv, {"lenet", kEpochs, /*has_backends*/ true});
  try {
    const Dataset training = read_dataset(options.folder, "train", options.images);
    const Dataset test = read_dataset(options.folder, "t10k", options.images);
    const cp::Handle& handle = cp::Handle::of(options.device);
    std::printf("LeNet on %s, with %d images to train on and %d to test\n", handle.device_name().c_str(),
                training.size(), test.size());
    std::mt19937 random(options.seed);
    Network network(handle.device(), options.algorithm, random);
    train(network, training, options.epochs, random);
    const double share = accuracy(test, kBatch, [&](Batch& batch) { return network.scores(batch.pixels); });
    std::printf("test accuracy %.1f%%\n", 100 * share);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lenet: %s\n", error.what());
    return 1;
  }
}
