// What the operators that call convprimFusedConvolution share.
#pragma once
#include <algorithm>
#include <limits>

#include "fused.h"
#include "interpreter.h"

namespace convprim::pytorch::fused {

inline thread_local convprimAlgorithmResult_t last_kernel;

// query() sets `last_kernel`. run(workspace) makes the call, and find(workspace) the timed search that comes before the
// first call under torch.backends.cudnn.benchmark.
template <class Query, class Find, class Run>
void choose_and_run(const Tensor& like, Query query, Find find, Run run) {
  constexpr size_t kSearchBytes = size_t(64) << 20;  // the most that a search adds to the workspace
  check(query());
  if (like.on_gpu() && last_kernel.measured == 0 && cudnn_settings().benchmarks) {
    check(find(Workspace(like, std::max(last_kernel.workspace, kSearchBytes))));
    check(query());
  }
  Workspace workspace(like, last_kernel.workspace);
  if (workspace.bytes() < last_kernel.leastWorkspace) workspace = Workspace(like, last_kernel.leastWorkspace);
  const convprimStatus_t status = run(workspace);
  if (status == CONVPRIM_STATUS_WORKSPACE_TOO_SMALL) throw OutOfMemory(convprimGetLastErrorMessage());
  check(status);
}

// One fused call, while its parts are gathered.
struct Call {
  // `geometry` is the groups and the padding mode, and then the padding before, the padding after, the stride, the
  // dilation and the upsampling of each spatial axis.
  Call(const Tensor& like, const Ints& geometry) : rank(like.rank()) {
    const int spatial_rank = rank - 2;
    if (spatial_rank < 1 || int(geometry.size()) != 2 + 5 * spatial_rank) {
      refuse("the geometry does not fit the tensor's rank");
    }
    const auto list = [&](int index) { return &geometry[2 + index * spatial_rank]; };
    check(convprimSetConvolutionDescriptor(convolution, spatial_rank, list(0), list(1), list(2), list(3), geometry[0]));
    check(convprimSetConvolutionMath(convolution, math_for(like)));
    check(convprimSetFusionPaddingMode(fusion, convprimPaddingMode_t(geometry[1])));
    if (std::any_of(list(4), list(4) + spatial_rank, [](int64_t factor) { return factor != 1; })) {
      check(convprimSetFusionUpsampling(fusion, spatial_rank, list(4)));
    }
    data.alpha = 1;
  }

  // Values for each channel, [C], or for each image and channel, [N][C].
  MaybeDescriptor describe_channels(const Optional& values) const {
    if (!values) return {};
    if (values->rank() != 2) return MaybeDescriptor(values->channel_descriptor(rank));
    Ints sizes = values->sizes(), strides = values->strides();
    sizes.resize(rank, 1);
    strides.resize(rank, 1);
    return MaybeDescriptor(values->descriptor(sizes, strides));
  }

  void set_input(const Optional& scale, const Optional& shift, int64_t activation, double parameter) {
    if (!scale && !shift && activation == CONVPRIM_ACTIVATION_IDENTITY) return;
    check(convprimSetFusionInput(fusion, describe_channels(scale), describe_channels(shift),
                                 describe_activation(activation, parameter)));
    data.inputScale = data_of(scale);
    data.inputShift = data_of(shift);
  }

  void set_terms(const Optional& scale, const Optional& bias) {
    check(convprimSetFusionScale(fusion, describe_channels(scale)));
    check(convprimSetFusionBias(fusion, describe_channels(bias)));
    data.scale = data_of(scale);
    data.bias = data_of(bias);
  }

  void set_residual(const Optional& z) {
    check(convprimSetFusionResidual(fusion, MaybeDescriptor(z)));
    data.z = data_of(z);
    data.beta = z ? 1 : 0;
  }

  void run(convprimPass_t pass, const Tensor& x, const Tensor& w, const Tensor& y) const {
    run(pass, x, x.descriptor(), w, w.descriptor(), y, y.descriptor());
  }

  void run(convprimPass_t pass, const Tensor& x, const TensorDescriptor& x_descriptor, const Tensor& w,
           const TensorDescriptor& w_descriptor, const Tensor& y, const TensorDescriptor& y_descriptor) const {
    convprimHandle_t handle = handle_for(x);
    auto query = [&] {
      return convprimGetFusedKernel(handle, pass, x_descriptor, w_descriptor, convolution, fusion, y_descriptor,
                                    CONVPRIM_ALGO_AUTO, std::numeric_limits<size_t>::max(), &last_kernel);
    };
    auto calling = [&](auto function) {
      return [&, function](const Workspace& workspace) {
        const auto address = [](const Tensor& tensor) { return const_cast<void*>(tensor.data()); };
        return function(handle, pass, x_descriptor, address(x), w_descriptor, address(w), convolution,
                        CONVPRIM_ALGO_AUTO, workspace.data(), workspace.bytes(), fusion, &data, y_descriptor,
                        address(y));
      };
    };
    choose_and_run(x, query, calling(convprimFindFusedKernel), calling(convprimFusedConvolution));
  }

  int rank;
  ConvolutionDescriptor convolution;
  FusionDescriptor fusion;
  convprimFusionData_t data{};
};

}  // namespace convprim::pytorch::fused
