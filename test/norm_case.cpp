#include "norm_case.h"

namespace test {
namespace {

// A tensor that a call may leave out. Its values are then `absent`.
struct Optional {
  std::optional<DeviceTensor> tensor;
  Values absent;

  convprimTensorDescriptor_t descriptor() const { return tensor ? tensor->descriptor() : nullptr; }
  void* data() const { return tensor ? tensor->data() : nullptr; }
  Values values() const { return tensor ? tensor->written() : absent; }
};

class NormRun {
 public:
  NormRun(const Device& device, const NormCase& c, uint64_t seed)
      : device_(device),
        c_(c),
        random_(seed),
        norm_(c.describe()),
        x_(device, c.type, x_values(), storage()),
        z_(optional_input(c.has_z)),
        weight_(parameter(1)),
        bias_(parameter(0)),
        exact_(c.mode, c.groups, c.epsilon, x_.written(), weight_.values(), bias_.values(), z_.values()),
        mean_(device, c.sum_type(), exact_.mean.dims),
        variance_(device, c.sum_type(), exact_.mean.dims),
        y_(device, c.type, c.dims, storage()),
        workspace_(norm_workspace(device, norm_, x_)),
        parameters_{weight_.data(), bias_.data(), mean_.data(), variance_.data()},
        unit_(roundoff(c.sum_type()) * (64 + 8 * c.mean_over_deviation)) {}

  void forward() {
    const DeviceTensor& y = c_.in_place ? x_ : y_;
    if (c_.in_halves) {
      ok(convprimNormStatistics(device_, norm_, x_.descriptor(), x_.data(), workspace_.data(), workspace_.bytes(),
                                mean_.data(), variance_.data()));
      ok(convprimNormApply(device_, norm_, &parameters_, x_.descriptor(), x_.data(), z_.descriptor(), z_.data(),
                           y.descriptor(), y.data()));
    } else {
      ok(convprimNormForward(device_, norm_, x_.descriptor(), x_.data(), weight_.data(), bias_.data(), z_.descriptor(),
                             z_.data(), workspace_.data(), workspace_.bytes(), mean_.data(), variance_.data(),
                             y.descriptor(), y.data()));
    }
    const double unit = 8 * roundoff(c_.sum_type());
    CHECK(mean_.mismatch(exact_.mean, {unit, unit}) == "");
    CHECK(variance_.mismatch(exact_.variance, {unit, unit_}) == "");
    const Values exact = oracle::activation_forward(c_.activation, exact_.preactivation);
    CHECK(y.mismatch(exact, {4 * unit_, unit_}) == "");
    CHECK(workspace_.damage() == "");
    y_.write(exact);
    x_.restore();
  }

  void backward() {
    const DeviceTensor dy(device_, c_.type, gradient_away_from_kinks(), storage());
    const DeviceTensor own_dz(device_, c_.type, c_.dims, storage()), own_dx(device_, c_.type, c_.dims, storage());
    const Optional skip = optional_input(c_.has_skip), saved = what_is_saved();
    const bool in_halves = c_.in_halves && !c_.is_per_pixel();
    const DeviceTensor* dz = !c_.has_dz && !(in_halves && saved.tensor) ? nullptr : c_.in_place ? &dy : &own_dz;
    const DeviceTensor& dx = !c_.in_place ? own_dx : skip.tensor ? *skip.tensor : dz == nullptr ? dy : x_;
    const Dims per_channel{1, c_.dims[1], 1};
    const DeviceTensor dweight(device_, c_.parameter_type(), per_channel),
        dbias(device_, c_.parameter_type(), per_channel), input_sum(device_, c_.parameter_type(), per_channel);
    const bool sums_input = random_.one_in(2);
    const convprimNormGradients_t gradients{dweight.data(), dbias.data(), sums_input ? input_sum.data() : nullptr};
    convprimTensorDescriptor_t dz_descriptor = dz != nullptr ? dz->descriptor() : nullptr;
    void* dz_data = dz != nullptr ? dz->data() : nullptr;
    const Values exact_dz = oracle::activation_backward(c_.activation, dy.written(), exact_.preactivation);
    const Values products = exact_.times_normalised(exact_dz);
    // The errors of many terms add up like a random walk, but that of a stored mean is the same in all its terms.
    const double terms = double(product(c_.dims)) / double(c_.dims[1]);
    const Tolerance of_sums{8 * unit_ * std::sqrt(terms), unit_};

    workspace_.fill_with_nan();
    if (in_halves) {
      const int64_t images = c_.mode == kBatchNorm ? 1 : c_.dims[0];
      Values exact_sums = oracle::channel_sums(exact_dz, images);
      for (const double sum : oracle::channel_sums(products, images).data) exact_sums.data.push_back(sum);
      exact_sums.dims[1] *= 2;
      const DeviceTensor sums(device_, c_.sum_type(), exact_sums.dims);
      ok(convprimNormBackwardSums(device_, norm_, &parameters_, dy.descriptor(), dy.data(), x_.descriptor(), x_.data(),
                                  saved.descriptor(), saved.data(), workspace_.data(), workspace_.bytes(),
                                  dz_descriptor, dz_data, sums.data()));
      CHECK(sums.mismatch(exact_sums, of_sums) == "");
      const DeviceTensor& source = dz != nullptr ? *dz : dy;
      ok(convprimNormBackwardApply(device_, c_.describe(dz == nullptr), &parameters_, sums.data(), 0,
                                   source.descriptor(), source.data(), x_.descriptor(), x_.data(), skip.descriptor(),
                                   skip.data(), workspace_.data(), workspace_.bytes(), dx.descriptor(), dx.data(),
                                   &gradients));
      ok(convprimSynchronize(device_));
    } else {
      ok(convprimNormBackward(device_, norm_, &parameters_, dy.descriptor(), dy.data(), x_.descriptor(), x_.data(),
                              saved.descriptor(), saved.data(), skip.descriptor(), skip.data(), workspace_.data(),
                              workspace_.bytes(), dz_descriptor, dz_data, dx.descriptor(), dx.data(), &gradients));
    }
    if (dz != nullptr) CHECK(dz->mismatch(exact_dz, {4 * unit_, unit_}) == "");
    CHECK(dbias.mismatch(oracle::channel_sums(exact_dz), of_sums) == "");
    CHECK(dweight.mismatch(oracle::channel_sums(products), of_sums) == "");

    // dx is a difference of terms as large as these, of which dz may have been stored and read back.
    const Values exact_dx = exact_.input_gradient(exact_dz, skip.values());
    const double largest = 1 + exact_.input_gradient(exact_dz, Values(c_.dims), true).largest();
    const double error = largest * (4 * unit_ + (dz != nullptr ? roundoff(c_.type) : 0));
    CHECK(dx.mismatch(exact_dx, {error, unit_}) == "");
    if (sums_input)
      CHECK(input_sum.mismatch(oracle::channel_sums(exact_dx), {2 * error * std::sqrt(terms), unit_}) == "");
    CHECK(workspace_.damage() == "");
  }

 private:
  Storage storage() { return c_.mixes_storage ? generate_storage(random_) : c_.storage; }
  Values normal(const Dims& dims) { return random_values(dims, Data::kReals, c_.type, random_); }

  Values x_values() {
    Values x = normal(c_.dims);
    // No two channels or images are alike, so that a term taken from the wrong one shows.
    for (int64_t i = 0; i < int64_t(x.data.size()); ++i)
      x.data[i] += 0.125 * double((i % x.channels() + 3 * (i / (x.channels() * x.pixels()))) % 7);
    if (c_.shape_x) c_.shape_x(x);
    return x;
  }

  Optional optional_input(bool is_there) {
    if (!is_there) return {{}, Values(c_.dims)};
    return {DeviceTensor(device_, c_.type, normal(c_.dims), storage())};
  }

  Optional parameter(double absent) {
    const Dims dims{1, c_.dims[1], 1};
    if (!c_.has_parameters) return {{}, Values(dims, absent)};
    return {DeviceTensor(device_, c_.parameter_type(), normal(dims), {Layout::kNchw, 0, random_.one_in(4) ? 1 : 0})};
  }

  Optional what_is_saved() const {
    const convprimActivationMode_t mode = c_.activation.mode;
    if (!c_.has_z || mode == CONVPRIM_ACTIVATION_IDENTITY) return {};
    const bool output_serves = mode == CONVPRIM_ACTIVATION_RELU || mode == CONVPRIM_ACTIVATION_CLIPPED_RELU ||
                               (mode == CONVPRIM_ACTIVATION_LEAKY_RELU && c_.activation.parameter > 0);
    return output_serves ? Optional{y_} : z_;
  }

  // Next to a kink of the activation, rounding decides the slope.
  Values gradient_away_from_kinks() {
    Values dy = normal(c_.dims);
    for (size_t i = 0; i < dy.data.size() && c_.activation.mode != CONVPRIM_ACTIVATION_IDENTITY; ++i)
      for (const double kink : {0.0, c_.activation.parameter, 3.0, -3.0})
        if (std::abs(exact_.preactivation.data[i] - kink) < 0.03) dy.data[i] = 0;
    return dy;
  }

  const Device& device_;
  const NormCase& c_;
  Random random_;
  Owned<convprimNormDescriptor_t> norm_;
  DeviceTensor x_;
  Optional z_, weight_, bias_;
  oracle::Norm exact_;
  DeviceTensor mean_, variance_, y_;
  Buffer workspace_;
  convprimNormParameters_t parameters_;
  double unit_;  // the error allowed in a normalised value
};

}  // namespace

void check_norm(const Device& device, const NormCase& c, uint64_t seed) {
  INFO("mode " << c.mode << " groups " << c.groups << " " << to_text(c.dims) << " type " << c.type << " layout "
               << int(c.storage.layout) << " gap " << c.storage.gap << " shift " << c.storage.shift << " activation "
               << c.activation.mode << " z " << c.has_z << " skip " << c.has_skip << " dz " << c.has_dz << " halves "
               << c.in_halves << " in place " << c.in_place << " mixed " << c.mixes_storage << " seed " << seed);
  NormRun run(device, c, seed);
  run.forward();
  run.backward();
}

}  // namespace test
