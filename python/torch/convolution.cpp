// PyTorch's convolution and its gradients. A transposed convolution is backward-data, so its x is the library's y.
#include <cstdint>
#include <functional>
#include <numeric>

#include "../../src/select/behind_cudnn.h"
#include "replace.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace convprim::pytorch {
namespace {

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// What PyTorch's operators take after their tensors.
struct Geometry {
  Ints stride, padding, dilation;
  bool transposed;
  Ints output_padding;
  int64_t groups;
};

// With a number for each axis. The library checks the rest.
Geometry checked(const Tensor& x, const Tensor& w, const Geometry& given) {
  require_alike(x, w);
  serve_if(x.rank() == w.rank() && x.rank() >= 3 && x.rank() <= CONVPRIM_MAX_RANK, "x and w need 3 to 5 axes each");
  serve_if(x.elements() > 0 && w.elements() > 0, "a tensor is empty");
  const int rank = x.rank() - 2;
  Geometry geometry{per_axis(given.stride, rank),         per_axis(given.padding, rank),
                    per_axis(given.dilation, rank),       given.transposed,
                    per_axis(given.output_padding, rank), given.groups};
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t extra = geometry.output_padding[axis];
    serve_if(extra == 0 || (given.transposed && extra > 0 && extra < geometry.stride[axis]),
             "output_padding is not less than the stride");
  }
  return geometry;
}

// The layout of PyTorch's results, which depends on the backend that it would choose. The usual cases are known here.
bool has_channels_last_results(const Tensor& x, const Tensor& w, const Geometry& geometry, CudnnSettings cudnn) {
  if (x.rank() == 3) {
    if (w.strides() == packed_strides(w.sizes(), false)) return false;
  } else {
    if (!x.suggests_channels_last() && !w.suggests_channels_last()) return false;
    if (x.on_gpu() && cudnn.enabled) return x.type() != Type::kDouble;
    constexpr int64_t kLeastNnpackBatch = 16;  // the host's other backends all keep the layout of such an image
    if (!x.on_gpu() && x.rank() == 4 && !x.is_packed(false) && x.size(0) < kLeastNnpackBatch) return true;
  }
  return ask_python<bool>("is_channels_last", x, w, geometry.stride, geometry.padding, geometry.dilation,
                          geometry.transposed, geometry.output_padding, geometry.groups);
}

bool has_amx() {
#ifdef __x86_64__
  constexpr unsigned kFeatureLeaf = 7, kAmxBfloat16 = 1U << 22;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(kFeatureLeaf, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kAmxBfloat16) != 0;
#else
  return false;
#endif
}

// One layer, as the library sees it. Its tuned kernels want all of a call's tensors in one layout.
class Layer {
 public:
  Layer(const Tensor& x, const Tensor& w, const Geometry& given, CudnnSettings cudnn)
      : geometry_(checked(x, w, given)), handle_(handle_for(x)), uses_cudnn_(x.on_gpu() && cudnn.enabled) {
    const Ints& padding = geometry_.padding;
    check(convprimSetConvolutionDescriptor(conv_, x.rank() - 2, padding.data(), padding.data(), geometry_.stride.data(),
                                           geometry_.dilation.data(), geometry_.groups));
    if (x.on_gpu() && x.type() == Type::kFloat && cudnn.enabled && cudnn.allows_tf32)
      check(convprimSetConvolutionMath(conv_, CONVPRIM_MATH_TF32));
    output_sizes_.resize(x.rank());
    check(geometry_.transposed
              ? convprimGetConvolutionInputDims(x.descriptor(), w.descriptor(), conv_, geometry_.output_padding.data(),
                                                output_sizes_.data())
              : convprimGetConvolutionOutputDims(x.descriptor(), w.descriptor(), conv_, output_sizes_.data()));
    const Ints& windows = geometry_.transposed ? x.sizes() : output_sizes_;
    const double products = std::accumulate(windows.begin() + 2, windows.end(),
                                            double(windows[0]) * double(w.elements()), std::multiplies<>());
    channels_last_ = has_channels_last_results(x, w, geometry_, cudnn);
    leave_slow_layer(x, w, products);
  }

  Tensor forward(const Tensor& input, const Tensor& weight, const Tensor& bias) const {
    if (bias) {
      require_alike(input, bias);
      serve_if(bias.rank() == 1 && bias.size(0) == output_sizes_[1], "the bias does not have a value for each channel");
    }
    const Tensor x = input.packed(channels_last_), w = weight.packed(channels_last_);
    Tensor y = x.new_empty(output_sizes_, channels_last_);
    if (geometry_.transposed) {
      run(CONVPRIM_PASS_BACKWARD_DATA, y, w, x, bias.packed(false));
    } else {
      run(CONVPRIM_PASS_FORWARD, x, w, y, bias.packed(false));
    }
    return y;
  }

  Gradients backward(const Tensor& gradient, const Tensor& input, const Tensor& weight,
                     const std::vector<bool>& wanted) const {
    require_alike(input, gradient);
    serve_if(gradient.sizes() == output_sizes_, "the gradient does not have the output's sizes");
    serve_if(wanted.size() == 3, "the mask does not have three entries");
    const Tensor dy = gradient.packed(channels_last_);
    const bool transposed = geometry_.transposed;
    Tensor dx, dw, dbias;
    // The filter comes first, so that its copies and workspace are gone before dx is made.
    if (wanted[1]) {
      const Tensor x = input.packed(channels_last_);
      dw = dy.new_empty(weight.sizes(), channels_last_);
      run(CONVPRIM_PASS_BACKWARD_FILTER, transposed ? dy : x, dw, transposed ? x : dy);
      // With cuDNN, dw follows x alone, which counts as channels first if it is contiguous in both layouts.
      if (uses_cudnn_ && input.is_packed(false) && input.is_packed(true) &&
          (input.rank() == 3 || !input.suggests_channels_last()))
        dw = dw.packed(false);
    }
    if (wanted[0]) {
      dx = dy.new_empty(input.sizes(), channels_last_);
      run(transposed ? CONVPRIM_PASS_FORWARD : CONVPRIM_PASS_BACKWARD_DATA, transposed ? dy : dx,
          weight.packed(channels_last_), transposed ? dx : dy);
    }
    if (wanted[2]) {
      dbias = dy.new_empty({dy.size(1)});
      check(convprimBiasBackward(handle_, 1, dy.descriptor(), dy.data(), 0, dbias.channel_descriptor(dy.rank()),
                                 dbias.mutable_data()));
    }
    return {std::move(dx), std::move(dw), std::move(dbias)};
  }

 private:
  // The host's kernels do not use AMX for wide layers. The way back to PyTorch takes some 30 us, which a layer of few
  // products does not make up for. The forward pass decides for all three.
  void leave_slow_layer(const Tensor& input, const Tensor& w, double products) const {
    constexpr double kLeastHostProducts = 2e7, kLeastGpuProducts = 2e9;
    if (products < (w.on_gpu() ? kLeastGpuProducts : kLeastHostProducts)) return;
    if (!convprim::is_wide(w.size(1), w.size(0) / geometry_.groups)) return;
    if (!w.on_gpu()) {
      static const bool kHasAmx = has_amx();
      serve_if(!kHasAmx || w.type() != Type::kBfloat16, "oneDNN is faster at wide bfloat16 layers on this CPU");
    } else if (uses_cudnn_) {
      auto packed = [&](const Ints& sizes) { return w.descriptor(sizes, packed_strides(sizes, channels_last_)); };
      const bool transposed = geometry_.transposed;
      serve_if(!convprim::is_behind_cudnn(handle_, transposed ? CONVPRIM_PASS_BACKWARD_DATA : CONVPRIM_PASS_FORWARD,
                                          packed(transposed ? output_sizes_ : input.sizes()), packed(w.sizes()), conv_,
                                          packed(transposed ? input.sizes() : output_sizes_)),
               convprim::kBehindCudnn);
    }
  }

  // The pass writes one of x, w and y.
  void run(convprimPass_t pass, const Tensor& x, const Tensor& w, const Tensor& y, const Tensor& bias = {}) const {
    const TensorDescriptor x_descriptor = x.descriptor(), w_descriptor = w.descriptor(), y_descriptor = y.descriptor();
    const FusionDescriptor fusion;
    if (bias) check(convprimSetFusionBias(fusion, bias.channel_descriptor(x.rank())));
    convprimAlgorithmResult_t kernel;
    check(convprimGetFusedKernel(handle_, pass, x_descriptor, w_descriptor, conv_, fusion, y_descriptor,
                                 CONVPRIM_ALGO_AUTO, SIZE_MAX, &kernel));
    const Workspace workspace(x, kernel.workspace);
    convprimFusionData_t data{};
    data.alpha = 1;
    data.bias = bias.data();
    // Asking to write to an input would copy it, where PyTorch shares its memory lazily.
    auto address = [](const Tensor& tensor) { return const_cast<void*>(tensor.data()); };
    check(convprimFusedConvolution(handle_, pass, x_descriptor, address(x), w_descriptor, address(w), conv_,
                                   CONVPRIM_ALGO_AUTO, workspace.data(), workspace.bytes(), fusion, &data, y_descriptor,
                                   address(y)));
  }

  Geometry geometry_;
  convprimHandle_t handle_;
  bool uses_cudnn_;  // stock PyTorch would
  ConvolutionDescriptor conv_;
  Ints output_sizes_;
  bool channels_last_ = false;
};

CudnnSettings settings_for(const Tensor& x) { return x.on_gpu() ? cudnn_settings() : CudnnSettings{}; }

// Every convolution of PyTorch's passes through aten::_convolution, which is told the settings. The library is always
// deterministic, and has nothing to benchmark.
Tensor convolution_with_settings(const Tensor& x, const Tensor& w, const std::optional<Tensor>& bias,
                                 const Ints& stride, const Ints& padding, const Ints& dilation, bool transposed,
                                 const Ints& output_padding, int64_t groups, bool /*benchmark*/, bool /*deterministic*/,
                                 bool cudnn_enabled, bool allow_tf32) {
  const Layer layer(x, w, {stride, padding, dilation, transposed, output_padding, groups},
                    {cudnn_enabled, allow_tf32 && !is_tf32_forbidden()});
  return layer.forward(x, w, bias.value_or(Tensor()));
}

Tensor convolution(const Tensor& x, const Tensor& w, const std::optional<Tensor>& bias, const Ints& stride,
                   const Ints& padding, const Ints& dilation, bool transposed, const Ints& output_padding,
                   int64_t groups) {
  const Layer layer(x, w, {stride, padding, dilation, transposed, output_padding, groups}, settings_for(x));
  return layer.forward(x, w, bias.value_or(Tensor()));
}

Gradients gradients(const Tensor& dy, const Tensor& x, const Tensor& w, const Ints& stride, const Ints& padding,
                    const Ints& dilation, bool transposed, const Ints& output_padding, int64_t groups,
                    const std::vector<bool>& wanted) {
  const Layer layer(x, w, {stride, padding, dilation, transposed, output_padding, groups}, settings_for(x));
  return layer.backward(dy, x, w, wanted);
}

Gradients gradients_with_bias_sizes(const Tensor& dy, const Tensor& x, const Tensor& w,
                                    const std::optional<Ints>& /*bias_sizes*/, const Ints& stride, const Ints& padding,
                                    const Ints& dilation, bool transposed, const Ints& output_padding, int64_t groups,
                                    const std::vector<bool>& wanted) {
  return gradients(dy, x, w, stride, padding, dilation, transposed, output_padding, groups, wanted);
}

const Replacement kReplacements[] = {
    replace<convolution_with_settings>("_convolution"),
    replace<gradients_with_bias_sizes>("convolution_backward"),
    // PyTorch gives these two derivatives but no kernels, and never calls them for our devices. Converted modules do.
    replace<convolution>("convolution_overrideable"),
    replace<gradients>("convolution_backward_overrideable"),
};

}  // namespace
}  // namespace convprim::pytorch
