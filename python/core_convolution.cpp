// convprim._core: the three passes with their fused parts, and the query.
#include "core.h"

namespace binding {
namespace {

// A convolution and its parts. The caller keeps the parts' arrays alive.
struct Convolution {
  std::shared_ptr<convprimConvolutionDescriptor> descriptor =
      create(convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor);
  std::shared_ptr<convprimFusionDescriptor> fusion =
      create(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  convprimFusionData_t data{1};

  Convolution(const Sizes& before, const Sizes& after, const Sizes& stride, const Sizes& dilation, int64_t groups,
              int math, bool flips) {
    require_lengths(before.size(), {&after, &stride, &dilation});
    check(convprimSetConvolutionDescriptor(get(), int(before.size()), before.data(), after.data(), stride.data(),
                                           dilation.data(), groups));
    check(convprimSetConvolutionMath(get(), convprimMath_t(math)));
    check(convprimSetConvolutionMode(get(), flips ? CONVPRIM_MODE_CONVOLUTION : CONVPRIM_MODE_CROSS_CORRELATION));
  }
  convprimConvolutionDescriptor_t get() const { return descriptor.get(); }

  void resample(const Sizes& factors, int padding_mode) const {
    check(convprimSetFusionUpsampling(fusion.get(), int(factors.size()), factors.data()));
    check(convprimSetFusionPaddingMode(fusion.get(), convprimPaddingMode_t(padding_mode)));
  }
  void transform_input(const Array* scale, const Array* shift, const Activation* activation) {
    check(convprimSetFusionInput(fusion.get(), descriptor_of(scale), descriptor_of(shift), descriptor_of(activation)));
    data.inputScale = data_of(scale);
    data.inputShift = data_of(shift);
  }
  void transform_output(const Array* scale, const Array* bias, const Activation* activation) {
    check(convprimSetFusionScale(fusion.get(), descriptor_of(scale)));
    check(convprimSetFusionBias(fusion.get(), descriptor_of(bias)));
    check(convprimSetFusionActivation(fusion.get(), descriptor_of(activation)));
    data.scale = data_of(scale);
    data.bias = data_of(bias);
  }
  void add_residual(const Array& residual, bool is_late) {
    check(convprimSetFusionResidual(fusion.get(), residual.get()));
    check(convprimSetFusionResidualOrder(
        fusion.get(), is_late ? CONVPRIM_RESIDUAL_AFTER_ACTIVATION : CONVPRIM_RESIDUAL_BEFORE_ACTIVATION));
    data.z = residual.data;
    data.beta = 1;
  }
  void gather_statistics(const Norm& norm, const Array& mean, const Array& variance) {
    check(convprimSetFusionStatistics(fusion.get(), norm.get()));
    data.mean = mean.data;
    data.variance = variance.data;
  }
  void requantize(const Array* filter_scales, const Array* largest) {
    check(convprimSetFusionFilterScales(fusion.get(), int(filter_scales != nullptr)));
    check(convprimSetFusionLargestMagnitude(fusion.get(), int(largest != nullptr)));
    data.filterScales = static_cast<const float*>(data_of(filter_scales));
    data.largestMagnitude = static_cast<float*>(data_of(largest));
  }

  Sizes output_shape(const Array& x, const Array& w) const {
    Sizes shape(x.shape.size());
    check(convprimGetFusedOutputDims(x.get(), w.get(), get(), fusion.get(), shape.data()));
    return shape;
  }

  // The pass writes one of x, w and y.
  void run(int pass_number, const Array& x, const Array& w, const Array& y, int algorithm_number,
           const nb::callable& allocate, uintptr_t stream) const {
    const auto pass = convprimPass_t(pass_number);
    const auto algorithm = convprimAlgorithm_t(algorithm_number);
    const Handle handle(x, stream);
    convprimAlgorithmResult_t kernel{};
    check(convprimGetFusedKernel(handle, pass, x.get(), w.get(), get(), fusion.get(), y.get(), algorithm, SIZE_MAX,
                                 &kernel));
    const Workspace workspace(allocate, kernel.workspace);
    const nb::gil_scoped_release released;
    check(convprimFusedConvolution(handle, pass, x.get(), x.data, w.get(), w.data, get(), algorithm, workspace.data,
                                   workspace.bytes, fusion.get(), &data, y.get(), y.data));
  }

  // Without the parts. For `card` if there is one, and else for x's device.
  nb::list rank(int pass, const Array& x, const Array& w, const Array& y, size_t limit,
                const std::optional<std::string>& card) const {
    convprimHandle_t handle = nullptr;
    check(card ? convprimCreateForCard(&handle, card->c_str()) : convprimCreate(&handle, x.device));
    const std::shared_ptr<convprimHandle> owner(handle, convprimDestroy);
    int count = 0;
    check(convprimRankConvolutionAlgorithms(handle, convprimPass_t(pass), x.get(), w.get(), get(), y.get(), limit, 0,
                                            &count, nullptr));
    std::vector<convprimAlgorithmResult_t> results(count);
    check(convprimRankConvolutionAlgorithms(handle, convprimPass_t(pass), x.get(), w.get(), get(), y.get(), limit,
                                            count, &count, results.data()));
    nb::list lines;
    for (const convprimAlgorithmResult_t& result : results)
      lines.append(nb::make_tuple(int(result.algorithm), &result.kernel[0], result.microseconds, result.workspace,
                                  result.leastWorkspace, &result.reason[0]));
    return lines;
  }
};

}  // namespace

void define_convolutions(nb::module_& module) {
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  nb::class_<Convolution>(module, "Convolution")
      .def(nb::init<Sizes, Sizes, Sizes, Sizes, int64_t, int, bool>())
      .def("resample", &Convolution::resample)
      .def("transform_input", &Convolution::transform_input, optional, optional, optional)
      .def("transform_output", &Convolution::transform_output, optional, optional, optional)
      .def("add_residual", &Convolution::add_residual)
      .def("gather_statistics", &Convolution::gather_statistics)
      .def("requantize", &Convolution::requantize, optional, optional)
      .def("output_shape", &Convolution::output_shape)
      .def("run", &Convolution::run)
      .def("rank", &Convolution::rank, given, given, given, given, given, optional);
}

}  // namespace binding
