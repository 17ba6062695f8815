// Trains a small residual network with batch norm on Fashion-MNIST, on convprim's fused calls.
//
//   image 1x28x28
//   convolution 3x3; batch norm; ReLU              32x28x28
//   three residual blocks                          32x28x28, 64x14x14, 128x7x7
//   global average; dense                          10 scores
//
// A block is two such 3x3 layers, and adds its input before the second ReLU. Where the shape changes, that input first
// passes a 1x1 convolution and a batch norm.
//
// A batch norm has two halves each way: sums over the whole batch, and then a pass that applies them. The sums are
// taken by the convolution that writes the tensor, so only the second halves are passes of their own. For inference the
// norms fold away, and each layer is one call.
#include <chrono>
#include <cstdio>
#include <deque>

#include "cli/progress.h"
#include "options.h"
#include "training.h"

namespace {

namespace cp = convprim;

constexpr int kBatch = 100, kEpochs = 10;
constexpr double kLearningRate = 0.1, kMomentum = 0.9, kWeightDecay = 5e-4, kStatisticsMomentum = 0.1;

// All that is learned lies in one tensor, so that a step of descent is a few calls whatever the network's size.
class Parameters {
 public:
  // Views of one parameter. `rounded` has the type of the network's data, and the others are float.
  struct Views {
    cp::Tensor value, rounded, gradient;
  };

  Parameters(convprimDataType_t type, int device)
      : values_(zeros(cp::kFloat, device)),
        rounded_(zeros(type, device)),
        gradients_(zeros(cp::kFloat, device)),
        velocities_(zeros(cp::kFloat, device)) {}

  // A filter gets its channels last, as the data has them.
  Views add(const cp::Tensor& start) {
    auto view = [&](const cp::Tensor& all) {
      const cp::Tensor run = all.slice(0, used_, used_ + start.size());
      const cp::Shape& shape = start.shape();
      return start.rank() == 1 ? run : run.reshape({shape[0], shape[2], shape[3], shape[1]}).permute({0, 3, 1, 2});
    };
    Views views{view(values_), view(rounded_), view(gradients_)};
    views.value.assign(start);
    views.rounded.assign(views.value);
    used_ += (start.size() + kAlignment - 1) / kAlignment * kAlignment;
    return views;
  }

  void descend(double rate) const {
    velocities_.assign(gradients_, 1, kMomentum);
    velocities_.assign(values_, kWeightDecay, 1);
    values_.assign(velocities_, -rate, 1);
    rounded_.assign(values_);
  }

 private:
  static constexpr int64_t kCapacity = 320'000, kAlignment = 8;  // the fastest kernels want 16 bytes
  static cp::Tensor zeros(convprimDataType_t type, int device) {
    return cp::Tensor::full({kCapacity}, 0, type, device);
  }

  cp::Tensor values_, rounded_, gradients_, velocities_;
  int64_t used_ = 0;
};

// y = activation(batch_norm(conv(x, w)) + residual). Its large tensors start out absent, so the first batch allocates
// them and all later ones reuse them.
class Layer {
 public:
  Layer(Parameters& parameters, const cp::Tensor& filter, int stride, const cp::Activation& activation)
      : filter_(parameters.add(filter)),
        weight_(parameters.add(cp::Tensor::full({filter.shape()[0]}, 1))),
        bias_(parameters.add(cp::Tensor::full({filter.shape()[0]}, 0))),
        conv_{stride, filter.shape()[2] / 2},
        norm_{CONVPRIM_NORM_BATCH, weight_.value, bias_.value, activation},
        statistics_{per_channel(0), per_channel(1)},
        running_{per_channel(0), per_channel(1)},
        folded_{norm_, running_, per_channel(1), per_channel(0)},
        sums_({2, filter.shape()[0]}, cp::kFloat, weight_.value.device()) {}

  cp::Tensor forward(bool is_training, const cp::Tensor& x, const cp::Tensor& residual = {}) {
    x_ = x;
    has_residual_ = bool(residual);
    cp::Fusion parts;
    if (is_training) {
      parts.norm = norm_;
      parts.statistics = statistics_;
      convolved_ = cp::fused_conv(x, filter_.rounded, conv_, parts, convolved_);
      y_ = cp::norm_apply(convolved_, norm_, statistics_, residual, y_);
    } else {
      parts.scale = folded_.scale;
      parts.bias = folded_.shift;
      parts.residual = residual;
      parts.activation = norm_.activation;
      y_ = cp::fused_conv(x, filter_.rounded, conv_, parts, y_);
    }
    return y_;
  }

  // The first half of the backward pass, for a gradient that no convolution writes.
  void take_gradient(const cp::Tensor& dy) {
    if (!dz_) dz_ = dy.to(dy.layout());
    cp::norm_backward_sums(dy, convolved_, norm_, statistics_, {saved(), dz_}, sums_);
  }

  // The second half, and the filter's gradient.
  void find_gradients() {
    const cp::Norm without_activation{norm_.mode, norm_.weight, norm_.bias};
    dconvolved_ = cp::norm_backward_apply(dz_, convolved_, without_activation, statistics_, sums_,
                                          {weight_.gradient, bias_.gradient}, {}, 0, dconvolved_);
    cp::conv_backward_filter(dconvolved_, x_, filter_.value.shape(), conv_, filter_.gradient);
  }

  // Finds x's gradient, adds `skip`, and in the same call does the first half for the layer that wrote x.
  void pass_back(Layer& previous, const cp::Tensor& skip = {}) const {
    cp::Fusion parts;
    parts.residual = skip;
    parts.norm = previous.norm_;
    parts.statistics = previous.statistics_;
    parts.norm_input = previous.convolved_;
    parts.saved = previous.saved();
    parts.sums = previous.sums_;
    previous.dz_ = cp::fused_conv_backward_data(dconvolved_, filter_.rounded, x_.shape(), conv_, parts, previous.dz_);
  }

  cp::Tensor input_gradient() {
    dx_ = cp::conv_backward_data(dconvolved_, filter_.rounded, x_.shape(), conv_, dx_);
    return dx_;
  }
  const cp::Tensor& residual_gradient() const { return dz_; }

  cp::RunningUpdate running_update(double momentum) const {
    return {statistics_, running_, y_.size() / y_.shape()[1], momentum};
  }
  const cp::BatchNormFold& fold() const { return folded_; }

 private:
  cp::Tensor per_channel(double value) const {
    return cp::Tensor::full(weight_.value.shape(), value, cp::kFloat, weight_.value.device());
  }
  // Without a residual, the ReLU's input is computed again from the convolution's output.
  cp::Tensor saved() const { return has_residual_ ? y_ : cp::Tensor(); }

  Parameters::Views filter_, weight_, bias_;
  cp::Conv conv_;
  cp::Norm norm_;
  cp::Statistics statistics_, running_;
  cp::BatchNormFold folded_;
  cp::Tensor sums_;
  bool has_residual_ = false;
  cp::Tensor x_, convolved_, y_, dz_, dconvolved_, dx_;
};

struct Block {
  Layer &first, &second;
  Layer* shortcut;  // null where the input has the output's shape

  cp::Tensor forward(bool is_training, const cp::Tensor& x) const {
    const cp::Tensor residual = shortcut != nullptr ? shortcut->forward(is_training, x) : x;
    return second.forward(is_training, first.forward(is_training, x), residual);
  }

  // The second layer has its gradient already, and `previous` gets its own.
  void backward(Layer& previous) const {
    second.find_gradients();
    second.pass_back(first);
    first.find_gradients();
    cp::Tensor skip = second.residual_gradient();
    if (shortcut != nullptr) {
      shortcut->take_gradient(skip);
      shortcut->find_gradients();
      skip = shortcut->input_gradient();
    }
    first.pass_back(previous, skip);
  }
};

class Network {
 public:
  // A GPU trains on bfloat16 data, with the parameters and their gradients in float.
  Network(int device, std::mt19937& random)
      : type_(device == cp::kHost ? cp::kFloat : cp::kBfloat16),
        parameters_(type_, device),
        float_images_({kBatch, 1, kSide, kSide}, cp::kFloat, device),
        float_scores_({kBatch, kClasses, 1, 1}, cp::kFloat, device),
        images_(float_images_.shape(), type_, device, cp::kChannelsLast),
        scores_(float_scores_.shape(), type_, device) {
    auto add = [&](const cp::Shape& filter, int stride, const cp::Activation& activation) -> Layer& {
      return layers_.emplace_back(parameters_, random_filter(filter, random), stride, activation);
    };
    int64_t inputs = 32;
    add({inputs, 1, 3, 3}, 1, cp::kRelu);
    for (const int64_t outputs : {32, 64, 128}) {
      const int stride = outputs == inputs ? 1 : 2;
      blocks_.push_back({add({outputs, inputs, 3, 3}, stride, cp::kRelu), add({outputs, outputs, 3, 3}, 1, cp::kRelu),
                         stride == 1 ? nullptr : &add({outputs, inputs, 1, 1}, stride, {})});
      inputs = outputs;
    }
    dense_ = parameters_.add(random_filter({kClasses, inputs, 1, 1}, random));
    dense_bias_ = parameters_.add(cp::Tensor::full({kClasses}, 0));
  }

  // kClasses scores for each image of a batch.
  std::vector<float> scores(bool is_training, std::vector<float>& pixels) {
    float_images_.assign(cp::Tensor::wrap(pixels.data(), images_.shape()));
    images_.assign(float_images_);
    features_ = layers_[0].forward(is_training, images_);
    for (const Block& block : blocks_) features_ = block.forward(is_training, features_);
    averages_ = cp::global_average_pool(features_, averages_);
    cp::fused_conv(averages_, dense_.rounded, {}, {dense_bias_.value}, scores_);
    float_scores_.assign(scores_);
    return float_scores_.values();
  }

  // One step of gradient descent, from the loss's gradient with respect to the last scores.
  void learn(std::vector<float>& gradient, double rate) {
    float_scores_.assign(cp::Tensor::wrap(gradient.data(), scores_.shape()));
    scores_.assign(float_scores_);
    cp::bias_backward(scores_, dense_bias_.gradient);
    cp::conv_backward_filter(scores_, averages_, dense_.value.shape(), {}, dense_.gradient);
    cp::conv_backward_data(scores_, dense_.rounded, averages_.shape(), {}, averages_);
    if (!dfeatures_) dfeatures_ = features_.to(cp::kChannelsLast);
    blocks_.back().second.take_gradient(cp::global_average_pool_backward(averages_, features_.shape(), dfeatures_));
    for (size_t i = blocks_.size(); i-- > 0;) blocks_[i].backward(i > 0 ? blocks_[i - 1].second : layers_[0]);
    layers_[0].find_gradients();
    parameters_.descend(rate);

    // The first steps replace the running statistics faster, so that a short run has good ones too.
    ++steps_;
    std::vector<cp::RunningUpdate> updates;
    updates.reserve(layers_.size());
    for (const Layer& layer : layers_)
      updates.push_back(layer.running_update(std::max(kStatisticsMomentum, 4.0 / (3 + steps_))));
    cp::update_running_statistics(updates);
  }

  void prepare_inference() const {
    std::vector<cp::BatchNormFold> folds;
    folds.reserve(layers_.size());
    for (const Layer& layer : layers_) folds.push_back(layer.fold());
    cp::fold_batch_norms(folds);
  }

 private:
  convprimDataType_t type_;
  Parameters parameters_;
  std::deque<Layer> layers_;  // which stay in place as it grows
  std::vector<Block> blocks_;
  Parameters::Views dense_, dense_bias_;
  cp::Tensor float_images_, float_scores_, images_, scores_, features_, averages_, dfeatures_;
  int steps_ = 0;
};

// Moves each image by up to a pixel, and mirrors half of them, so that the network cannot learn them by heart.
void augment(std::vector<float>& pixels, std::mt19937& random) {
  std::uniform_int_distribution<int> shift(-1, 1), coin(0, 1);
  const std::vector<float> original = pixels;
  for (size_t first = 0; first < pixels.size(); first += kPixels) {
    const int down = shift(random), right = shift(random);
    const bool mirrors = coin(random) == 1;
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      const int row = std::clamp(pixel / kSide - down, 0, kSide - 1),
                column = std::clamp(pixel % kSide - right, 0, kSide - 1);
      pixels[first + pixel] = original[first + row * kSide + (mirrors ? kSide - 1 - column : column)];
    }
  }
}

void train(Network& network, const Dataset& data, int epochs, std::mt19937& random) {
  constexpr double kWarmUp = 0.1;  // of the training, in which the rate rises; it then falls to 0
  const auto start = std::chrono::steady_clock::now();
  const cli::ProgressBar bar;
  std::vector<int> order = indices_of(data);
  // Blank images would count in a batch's statistics, so each epoch leaves out the few that do not fill a batch.
  const int batches = data.size() / kBatch;
  if (batches == 0) throw std::runtime_error("there are fewer images than a batch of " + std::to_string(kBatch));
  for (int epoch = 0; epoch < epochs; ++epoch) {
    std::shuffle(order.begin(), order.end(), random);
    double loss = 0;
    for (int index = 0; index < batches; ++index) {
      const double progress = (epoch + (index + 0.5) / batches) / epochs;
      bar.show(progress);
      Batch batch(data, order, index * kBatch, kBatch);
      augment(batch.pixels, random);
      std::vector<float> scores = network.scores(true, batch.pixels);
      loss += cross_entropy(scores, batch.labels);
      network.learn(scores, kLearningRate * std::min(progress / kWarmUp, 1 - progress));
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    bar.clear();
    std::printf("epoch %d of %d: loss %.4f, %.1f s\n", epoch + 1, epochs, loss / (batches * kBatch), elapsed.count());
    std::fflush(stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const Options options = parse_options(argc, argv, {"resnet", kEpochs, /*has_backends*/ false});
  try {
    const Dataset training = read_dataset(options.folder, "train", options.images);
    const Dataset test = read_dataset(options.folder, "t10k", options.images);
    const cp::Handle& handle = cp::Handle::of(options.device);
    std::printf("ResNet on %s, with %d images to train on and %d to test\n", handle.device_name().c_str(),
                training.size(), test.size());
    std::mt19937 random(options.seed);
    Network network(handle.device(), random);
    train(network, training, options.epochs, random);
    network.prepare_inference();
    const double share = accuracy(test, kBatch, [&](Batch& batch) { return network.scores(false, batch.pixels); });
    std::printf("test accuracy %.1f%%\n", 100 * share);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "resnet: %s\n", error.what());
    return 1;
  }
}
