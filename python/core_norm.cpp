// convprim._core: norms.
#include <limits>

#include "core.h"

namespace binding {
namespace {

// A norm of one x, with all that its calls share. The caller keeps the arrays alive.
class NormCall {
 public:
  NormCall(Norm norm, const Array& x, const Array* weight, const Array* bias, const Array& mean, const Array& variance,
           const nb::callable& allocate, uintptr_t stream)
      : norm_(std::move(norm)),
        x_(x),
        mean_(mean.data),
        variance_(variance.data),
        parameters_{data_of(weight), data_of(bias), mean_, variance_},
        handle_(x, stream),
        workspace_(allocate, workspace_bytes()) {}

  void find_statistics() const {
    check(convprimNormStatistics(handle_, norm_.get(), x_.get(), x_.data, workspace_.data, workspace_.bytes, mean_,
                                 variance_));
  }

  void apply(const Array* z, const Array& y) const {
    check(convprimNormApply(handle_, norm_.get(), &parameters_, x_.get(), x_.data, descriptor_of(z), data_of(z),
                            y.get(), y.data));
  }

  void forward(const Array* z, const Array& y) const {
    check(convprimNormForward(handle_, norm_.get(), x_.get(), x_.data, parameters_.weight, parameters_.bias,
                              descriptor_of(z), data_of(z), workspace_.data, workspace_.bytes, mean_, variance_,
                              y.get(), y.data));
  }

  void train(const Array* z, const Array& y, const Array& running_mean, const Array& running_variance,
             double momentum) const {
    check(convprimBatchNormTraining(handle_, norm_.get(), x_.get(), x_.data, parameters_.weight, parameters_.bias,
                                    descriptor_of(z), data_of(z), workspace_.data, workspace_.bytes, mean_, variance_,
                                    momentum, convprimDataType_t(running_mean.type), running_mean.data,
                                    running_variance.data, y.get(), y.data));
  }

  void backward(const Array& dy, const Array* saved, const Array* dz, const Array& dx, const Array* dweight,
                const Array* dbias) const {
    const convprimNormGradients_t gradients{data_of(dweight), data_of(dbias)};
    check(convprimNormBackward(handle_, norm_.get(), &parameters_, dy.get(), dy.data, x_.get(), x_.data,
                               descriptor_of(saved), data_of(saved), nullptr, nullptr, workspace_.data,
                               workspace_.bytes, descriptor_of(dz), data_of(dz), dx.get(), dx.data, &gradients));
  }

  // The two halves of the backward pass, for statistics that do not depend on x. The second half's norm has no
  // activation.
  void find_sums(const Array& dy, const Array* saved, const Array& dz, const Array& sums) const {
    check(convprimNormBackwardSums(handle_, norm_.get(), &parameters_, dy.get(), dy.data, x_.get(), x_.data,
                                   descriptor_of(saved), data_of(saved), workspace_.data, workspace_.bytes, dz.get(),
                                   dz.data, sums.data));
  }
  void apply_sums(const Norm& plain, const Array& sums, const Array& dz, const Array& dx, const Array* dweight,
                  const Array* dbias) const {
    const convprimNormGradients_t gradients{data_of(dweight), data_of(dbias)};
    check(convprimNormBackwardApply(
        handle_, plain.get(), &parameters_, sums.data, std::numeric_limits<double>::infinity(), dz.get(), dz.data,
        x_.get(), x_.data, nullptr, nullptr, workspace_.data, workspace_.bytes, dx.get(), dx.data, &gradients));
  }

 private:
  size_t workspace_bytes() const {
    size_t bytes = 0;
    check(convprimGetNormWorkspaceSize(handle_, norm_.get(), x_.get(), &bytes));
    return bytes;
  }

  Norm norm_;
  Array x_;
  void *mean_, *variance_;
  convprimNormParameters_t parameters_;
  Handle handle_;
  Workspace workspace_;
};

}  // namespace

void define_norms(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> released;
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  nb::class_<Norm>(module, "Norm")
      .def(nb::init<int, int64_t, double, int, const Activation*>(), given, given, given, given, optional);
  nb::class_<NormCall>(module, "NormCall")
      .def(nb::init<Norm, const Array&, const Array*, const Array*, const Array&, const Array&, const nb::callable&,
                    uintptr_t>(),
           given, given, optional, optional, given, given, given, given)
      .def("find_statistics", &NormCall::find_statistics, released)
      .def("apply", &NormCall::apply, optional, given, released)
      .def("forward", &NormCall::forward, optional, given, released)
      .def("train", &NormCall::train, optional, given, given, given, given, released)
      .def("backward", &NormCall::backward, given, optional, optional, given, optional, optional, released)
      .def("find_sums", &NormCall::find_sums, given, optional, given, given, released)
      .def("apply_sums", &NormCall::apply_sums, given, given, given, given, optional, optional, released);
}

}  // namespace binding
