#include "fused_parts.h"

#include <algorithm>
#include <cmath>

#include "harness/words.h"

namespace test {
namespace {

constexpr int64_t kGroupChannels = 4;
constexpr double kEpsilon = 0.25;

// For each element of x', the index of the one of x that it repeats, found by listing each axis.
std::vector<int64_t> sources_of(const Dims& x_dims, const Dims& factors, const Window& window,
                                convprimPaddingMode_t mode, Dims& dims) {
  std::vector<int64_t> pixels = {0};
  dims = x_dims;
  for (size_t axis = 0; axis < factors.size(); ++axis) {
    Dims line;
    for (int64_t i = 0; i < x_dims[2 + axis]; ++i) line.insert(line.end(), factors[axis], i);
    const Dims data = line;
    const auto last = int64_t(data.size()) - 1;
    for (int64_t i = 0; mode != CONVPRIM_PADDING_ZEROS && i < std::max(window.pad[axis], window.after[axis]); ++i) {
      const int64_t from_end[] = {0, i + 1, 0, last - i, i};
      if (i < window.pad[axis]) line.insert(line.begin(), data[from_end[mode]]);
      if (i < window.after[axis]) line.push_back(data[last - from_end[mode]]);
    }
    dims[2 + axis] = int64_t(line.size());
    std::vector<int64_t> longer;
    for (const int64_t pixel : pixels)
      for (const int64_t i : line) longer.push_back(pixel * x_dims[2 + axis] + i);
    pixels = longer;
  }
  std::vector<int64_t> sources;
  for (int64_t n = 0; n < dims[0]; ++n)
    for (const int64_t pixel : pixels)
      for (int64_t c = 0; c < dims[1]; ++c) sources.push_back((n * product(x_dims, 2) + pixel) * dims[1] + c);
  return sources;
}

// values = function(values, the term of its image and channel)
template <class Function>
void apply(Values& values, const std::optional<DeviceTensor>& tensor, Function function) {
  if (!tensor) return;
  const Values term = tensor->written();
  const int64_t channels = values.channels();
  for (int64_t i = 0; i < int64_t(values.data.size()); ++i)
    values.data[i] =
        function(values.data[i], term.data[i / channels / values.pixels() % term.dims[0] * channels + i % channels]);
}

// Where element i has its mean and variance.
int64_t set_of(convprimNormMode_t mode, const Values& values, int64_t i) {
  const int64_t channels = values.channels(), channel = i % channels, image = i / channels / values.pixels();
  if (mode == CONVPRIM_NORM_BATCH) return channel;
  if (mode == CONVPRIM_NORM_LAYER) return i / channels;
  return (image * channels + channel) / (mode == CONVPRIM_NORM_GROUP ? kGroupChannels : 1);
}

class FusedCall {
 public:
  FusedCall(const Device& device, const Case& c, const Words& words);
  void check(const std::string& prefix, Coverage& coverage);

 private:
  using Optional = std::optional<DeviceTensor>;

  void fill(Optional& tensor, convprimDataType_t type, const Dims& dims, const Storage& storage = {}) {
    tensor.emplace(device_, type, random_values(dims, Data::kIntegers, type, random_), storage);
  }
  void add_term(Optional& tensor, const char* word, const Dims& like);
  void add_norm();
  void work_out_expected();
  Values normalised() const;
  void check_statistics(const Values& stored) const;
  void check_sums(const Values& stored) const;
  convprimDataType_t sum_type() const { return case_.type == kDouble ? kDouble : kFloat; }
  DeviceTensor& output() { return case_.pass == kForward ? *y_ : case_.pass == kBackwardData ? *x_ : *w_; }

  Device device_;
  Case case_, plain_;  // the second is the convolution of x'
  Words words_;
  Random random_{1};
  std::vector<int64_t> sources_;
  Owned<convprimFusionDescriptor_t> fusion_{convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor};
  Activation input_activation_;
  convprimNormMode_t norm_mode_ = CONVPRIM_NORM_BATCH;
  Optional x_, w_, y_, z_, input_scale_, input_shift_, scale_, bias_, preactivation_, saved_;
  Optional norm_input_, weight_, norm_bias_, mean_, variance_, sums_, dbias_;
  Values expected_, expected_preactivation_;
  double largest_ = 0;  // of the values that a step may round
};

convprimTensorDescriptor_t descriptor_of(const std::optional<DeviceTensor>& tensor) {
  return tensor ? tensor->descriptor() : nullptr;
}
void* data_of(const std::optional<DeviceTensor>& tensor) { return tensor ? tensor->data() : nullptr; }

FusedCall::FusedCall(const Device& device, const Case& c, const Words& words)
    : device_(device), case_(c), plain_(c), words_(words) {
  const size_t rank = c.size.size();
  const Dims factors = words.has("upsample") ? Case("size=" + words["upsample"]).size : Dims(rank, 1);
  const auto padding =
      convprimPaddingMode_t(words.choice("padding", {"", "reflect", "replicate", "circular", "symmetric"}));
  Dims resampled;
  sources_ = sources_of(c.x_dims(), factors, c.expanded(rank), padding, resampled);
  plain_.size.assign(resampled.begin() + 2, resampled.end());
  if (padding != CONVPRIM_PADDING_ZEROS) plain_.pad = plain_.after = {0};
  ok(convprimSetFusionUpsampling(fusion_, int(rank), factors.data()));
  ok(convprimSetFusionPaddingMode(fusion_, padding));

  const bool backward = c.pass == kBackwardData;
  const Dims y_dims = plain_.y_dims(), in = backward ? y_dims : c.x_dims(), out = backward ? c.x_dims() : y_dims;
  const Storage out_storage = backward ? c.x : c.y;
  fill(x_, c.type, c.x_dims(), c.x);
  fill(w_, c.w_type(), c.w_dims(), c.w);
  fill(y_, c.type, c.pool ? c.pool->output_dims(y_dims) : y_dims, c.y);
  if (c.pass != kBackwardFilter || c.beta == 0) output().write(Values(output().dims(), NAN));
  if (c.z) fill(z_, c.type, out, *c.z);
  add_term(input_scale_, "input_scale", in);
  add_term(input_shift_, "input_shift", in);
  add_term(scale_, "scale", out);
  add_term(bias_, "bias", out);
  if (words.has("input_activation"))
    input_activation_ = Case("parameter=0.5 activation=" + words["input_activation"]).activation;
  if (words.has("preactivation")) preactivation_.emplace(device, c.type, out, out_storage);
  if (words.has("gradient") || words.has("saved")) fill(saved_, c.type, out, out_storage);
  if (words.has("norm_gradient")) fill(norm_input_, c.type, out, out_storage);

  ok(convprimSetFusionInput(fusion_, descriptor_of(input_scale_), descriptor_of(input_shift_),
                            input_activation_.describe()));
  ok(convprimSetFusionScale(fusion_, descriptor_of(scale_)));
  ok(convprimSetFusionBias(fusion_, descriptor_of(bias_)));
  ok(convprimSetFusionResidual(fusion_, descriptor_of(z_)));
  ok(convprimSetFusionResidualOrder(fusion_, convprimResidualOrder_t(words.has("late"))));
  ok(convprimSetFusionPreactivation(fusion_, descriptor_of(preactivation_)));
  if (c.pool) ok(convprimSetFusionPooling(fusion_, c.pool->describe(rank)));
  if (words.has("gradient")) {
    ok(convprimSetFusionActivationGradient(fusion_, c.activation.describe(), saved_->descriptor()));
  } else if (!norm_input_ && c.activation.mode != CONVPRIM_ACTIVATION_IDENTITY) {
    ok(convprimSetFusionActivation(fusion_, c.activation.describe()));
  }
  if (norm_input_ || words.has("statistics")) add_norm();
  add_term(dbias_, "bias_gradient", y_dims);
  ok(convprimSetFusionBiasGradient(fusion_, descriptor_of(dbias_)));
  work_out_expected();
}

void FusedCall::add_term(Optional& tensor, const char* word, const Dims& like) {
  if (!words_.has(word)) return;
  Dims dims(like.size(), 1);
  dims[0] = words_[word] == "image" ? like[0] : 1;
  dims[1] = like[1];
  fill(tensor, words_.has("float_terms") ? sum_type() : case_.type, dims);
}

void FusedCall::add_norm() {
  norm_mode_ = convprimNormMode_t(
      words_.choice(norm_input_ ? "norm_gradient" : "statistics", {"batch", "group", "instance", "layer"}));
  const Values like(output().dims());
  const int64_t channels = like.channels(), sets = set_of(norm_mode_, like, int64_t(like.data.size()) - 1) + 1;
  const convprimDataType_t parameter_type = words_.has("float_terms") ? sum_type() : case_.type;
  const Owned norm(convprimCreateNormDescriptor, convprimDestroyNormDescriptor);
  ok(convprimSetNormDescriptor(norm, norm_mode_, std::max<int64_t>(1, channels / kGroupChannels), kEpsilon,
                               parameter_type, (norm_input_ ? case_.activation : Activation()).describe()));
  fill(mean_, sum_type(), {1, sets, 1});
  fill(variance_, sum_type(), {1, sets, 1});
  if (!norm_input_) return ok(convprimSetFusionStatistics(fusion_, norm));

  // Deviations of 1 and 2, and biases of odd eighths, keep the activation's input exact and away from its kinks.
  Values variances = variance_->written();
  for (double& variance : variances.data) variance = (variance > 0 ? 4 : 1) - kEpsilon;
  variance_->write(variances);
  fill(weight_, parameter_type, {1, channels, 1});
  fill(norm_bias_, parameter_type, {1, channels, 1});
  norm_bias_->write(oracle::blend(1, norm_bias_->written(), 0.125, Values({1, channels, 1}, 1)));
  sums_.emplace(device_, sum_type(), Dims{2, (norm_mode_ == CONVPRIM_NORM_BATCH ? 1 : like.dims[0]) * channels, 1});
  ok(convprimSetFusionNormGradient(fusion_, norm, norm_input_->descriptor(), descriptor_of(saved_)));
}

Values FusedCall::normalised() const {
  Values values = norm_input_->written();
  const Values mean = mean_->written(), variance = variance_->written();
  for (int64_t i = 0; i < int64_t(values.data.size()); ++i) {
    const int64_t set = set_of(norm_mode_, values, i);
    values.data[i] = (values.data[i] - mean.data[set]) / std::sqrt(variance.data[set] + kEpsilon);
  }
  return values;
}

void FusedCall::work_out_expected() {
  const Case& c = case_;
  Values input = (c.pass == kBackwardData ? y_ : x_)->written(), result;
  apply(input, input_scale_, std::multiplies<>());
  apply(input, input_shift_, std::plus<>());
  input = oracle::activation_forward(input_activation_, input);
  if (c.pass == kBackwardData) {
    const Values large = oracle::backward_data(plain_, w_->written(), input);
    result = Values(c.x_dims());
    for (size_t i = 0; i < sources_.size(); ++i) result.data[sources_[i]] += large.data[i];
    largest_ = large.largest();
  } else {
    Values large(plain_.x_dims());
    for (size_t i = 0; i < sources_.size(); ++i) large.data[i] = input.data[sources_[i]];
    result = c.pass == kForward ? oracle::forward(plain_, large, w_->written())
                                : oracle::backward_filter(plain_, large, y_->written());
  }
  largest_ = std::max(largest_, result.largest());
  apply(result, scale_, std::multiplies<>());
  const bool late = words_.has("late");
  result = oracle::blend(c.alpha, result, late ? 0 : c.beta, (z_ ? z_ : w_)->written());
  apply(result, bias_, std::plus<>());
  expected_preactivation_ = result;
  largest_ = std::max(largest_, result.largest());

  if (saved_) {
    result = oracle::activation_backward(c.activation, result, saved_->written());
  } else if (norm_input_) {
    Values before = normalised();
    apply(before, weight_, std::multiplies<>());
    apply(before, norm_bias_, std::plus<>());
    result = oracle::activation_backward(c.activation, result, before);
  } else {
    result = oracle::activation_forward(c.activation, result);
  }
  if (late) result = oracle::blend(1, result, c.beta, z_->written());
  expected_ = c.pool ? oracle::pooling_forward(*c.pool, result) : result;
}

// They are those of the values as stored.
void FusedCall::check_statistics(const Values& stored) const {
  Values mean(mean_->dims()), variance(mean_->dims());
  const double count = double(stored.data.size()) / double(mean.data.size());
  for (int64_t i = 0; i < int64_t(stored.data.size()); ++i)
    mean.data[set_of(norm_mode_, stored, i)] += stored.data[i] / count;
  for (int64_t i = 0; i < int64_t(stored.data.size()); ++i) {
    const int64_t set = set_of(norm_mode_, stored, i);
    variance.data[set] += std::pow(stored.data[i] - mean.data[set], 2) / count;
  }
  CHECK(mean_->mismatch(mean, {1e-6 * stored.largest()}) == "");
  CHECK(variance_->mismatch(variance, {1e-9, 2e-5}) == "");
}

// A kernel may sum a smooth activation's dz before or after it is rounded.
void FusedCall::check_sums(const Values& stored) const {
  Values sums(sums_->dims());
  const Values x = normalised();
  const int64_t count = sums.channels();
  for (int64_t i = 0; i < int64_t(stored.data.size()); ++i) {
    const int64_t place = set_of(norm_mode_ == CONVPRIM_NORM_BATCH ? norm_mode_ : CONVPRIM_NORM_INSTANCE, stored, i);
    sums.data[place] += stored.data[i];
    sums.data[count + place] += stored.data[i] * x.data[i];
  }
  const double unit = 1e-6 + (case_.activation.mode > CONVPRIM_ACTIVATION_CLIPPED_RELU ? roundoff(case_.type) : 0);
  CHECK(sums_->mismatch(sums, {unit * stored.largest() * x.largest() *
                               std::sqrt(double(stored.data.size()) / double(count))}) == "");
}

void FusedCall::check(const std::string& prefix, Coverage& coverage) {
  const Case& c = case_;
  const auto conv = c.describe();
  std::vector<convprimAlgorithmResult_t> kernels(400);
  int count = 0;
  ok(convprimListFusedKernels(device_, *c.pass, x_->descriptor(), w_->descriptor(), conv, fusion_, y_->descriptor(),
                              SIZE_MAX, int(kernels.size()), &count, kernels.data()));
  kernels.resize(count);
  if (prefix == "auto") kernels = {{kernels.at(0).algorithm, CONVPRIM_STATUS_SUCCESS}};  // a kernel with no name
  convprimFusionData_t data{c.alpha,         c.beta,      data_of(input_scale_), data_of(input_shift_),
                            data_of(scale_), data_of(z_), data_of(bias_),        data_of(preactivation_)};
  data.saved = data_of(saved_);
  data.normInput = data_of(norm_input_);
  data.sums = data_of(sums_);
  data.biasGradient = data_of(dbias_);
  if (norm_input_) {
    data.norm = {weight_->data(), norm_bias_->data(), mean_->data(), variance_->data()};
  } else {
    data.mean = data_of(mean_);
    data.variance = data_of(variance_);
  }

  // The data are small integers, so all but bfloat16 hold every step's values exactly. bfloat16 may round one sum,
  // before a scale of up to 2.
  const bool is_smooth = c.activation.mode > CONVPRIM_ACTIVATION_CLIPPED_RELU;
  const double steps = c.type == kBfloat16 ? 3 * roundoff(c.type) * largest_ : 0;
  for (const convprimAlgorithmResult_t& listed : kernels) {
    if (listed.status != CONVPRIM_STATUS_SUCCESS || (prefix != "auto" && !is_wanted(listed.kernel, prefix))) continue;
    INFO("on " << listed.kernel);
    ok(convprimSetConvolutionKernel(conv, listed.kernel));
    convprimAlgorithmResult_t kernel;
    ok(convprimGetFusedKernel(device_, *c.pass, x_->descriptor(), w_->descriptor(), conv, fusion_, y_->descriptor(),
                              CONVPRIM_ALGO_AUTO, SIZE_MAX, &kernel));
    const Buffer workspace(device_, kernel.workspace, 2);
    workspace.fill_with_nan();
    output().restore();
    for (const Optional* written : {&preactivation_, &sums_, &mean_, &variance_, &dbias_})
      if (*written) (*written)->restore();
    const convprimStatus_t status = convprimFusedConvolution(
        device_, *c.pass, x_->descriptor(), x_->data(), w_->descriptor(), w_->data(), conv, CONVPRIM_ALGO_AUTO,
        workspace.data(), kernel.workspace, fusion_, &data, y_->descriptor(), y_->data());
    if (is_refusal_of_pointers(c, {listed.algorithm, listed.kernel}, status)) continue;
    ok(status);
    ++coverage.runs[listed.kernel];
    const bool is_fft = listed.algorithm == CONVPRIM_ALGO_FFT;
    const Tolerance tolerance{steps + (is_fft || is_smooth ? 5e-6 * largest_ : 0) +
                              (is_fft ? roundoff(c.type) * largest_ : 0)};
    CHECK(workspace.damage() == "");
    CHECK(output().mismatch(expected_, tolerance) == "");
    if (preactivation_) CHECK(preactivation_->mismatch(expected_preactivation_, tolerance) == "");
    if (dbias_)
      CHECK(dbias_->mismatch(oracle::blend(c.alpha, oracle::bias_backward(y_->written()), c.beta, dbias_->written())) ==
            "");
    if (mean_) norm_input_ ? check_sums(output().read()) : check_statistics(output().read());
  }
}

}  // namespace

Coverage check_fused(const Device& device, const std::string& convolution, const std::string& parts,
                     const std::string& prefix) {
  INFO(convolution << " with " << parts);
  Coverage coverage;
  FusedCall(device, convolution, Words(parts)).check(prefix, coverage);
  CHECK(coverage.count() > 0);
  return coverage;
}

}  // namespace test
