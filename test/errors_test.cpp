// Every entry point refuses bad arguments with a message that names them, and writes nothing.
#include <array>
#include <cmath>

#include "harness/harness.h"
#include "harness/refusals.h"

namespace {

constexpr convprimStatus_t kNotSupported = CONVPRIM_STATUS_NOT_SUPPORTED;
constexpr convprimAlgorithm_t kAuto = CONVPRIM_ALGO_AUTO;
constexpr int64_t kZeros[] = {0, 0}, kOnes[] = {1, 1}, kTwos[] = {2, 2}, kNegative[] = {1, -1},
                  kHuge[] = {1, INT64_MAX};

TensorDescriptor packed(const Dims& dims, convprimDataType_t type = kFloat) {
  return describe_tensor(type, dims, strides_of(dims, kNchw));
}
TensorDescriptor overlapping(const Dims& dims) { return describe_tensor(kFloat, dims, Dims(dims.size(), 1)); }
TensorDescriptor unset_tensor() { return {convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor}; }
void* misaligned(const DeviceTensor& tensor) { return static_cast<char*>(tensor.data()) + 1; }

// Valid arguments for every call.
struct Arguments {
  Case layer = "n=2 c=4 k=6 groups=2 size=8x8 filter=3 pool_filter=2 pool_stride=2 activation=relu";
  DeviceTensor x, dx, w, y, z, pooled, indices, bias;
  Buffer workspace;
  Owned<convprimConvolutionDescriptor_t> conv = layer.describe();
  Owned<convprimPoolingDescriptor_t> pool = layer.pool->describe(2);
  Owned<convprimActivationDescriptor_t> relu = layer.activation.describe();
  Owned<convprimFusionDescriptor_t> fusion{convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor};

  explicit Arguments(const Device& device)
      : x(device, kFloat, Values(layer.x_dims(), 1)),
        dx(device, kFloat, Values(layer.x_dims(), 2)),
        w(device, kFloat, Values(layer.w_dims(), 3)),
        y(device, kFloat, Values(layer.y_dims(), 4)),
        z(device, kFloat, Values(layer.y_dims(), 5)),
        pooled(device, kFloat, Values({2, 6, 3, 3}, 6)),
        indices(device, kFloat, Values({2, 6, 3, 3}, 0)),
        bias(device, kFloat, Values({1, 6, 1, 1}, 7)),
        workspace(device, 4096) {
    ok(convprimSetFusionBias(fusion, bias.descriptor()));
    ok(convprimSetFusionResidual(fusion, z.descriptor()));
    ok(convprimSetFusionPooling(fusion, pool));
  }

  // Also undoes what an earlier valid call wrote.
  Damage damage() const {
    const std::array<const DeviceTensor*, 8> tensors{&x, &dx, &w, &y, &z, &pooled, &indices, &bias};
    for (const DeviceTensor* tensor : tensors) tensor->restore();
    workspace.fill_with_nan();
    return [this, tensors]() -> std::string {
      for (const DeviceTensor* tensor : tensors)
        if (!tensor->is_unchanged()) return "the tensor of " + to_text(tensor->dims());
      return workspace.download() == workspace.blank_image() ? "" : "the workspace";
    };
  }
};

// Of an output on the host, or of what `read` says about a descriptor.
template <class Read>
Damage change_of(const Read& read) {
  return [read, before = read()] { return read() == before ? "" : "its output"; };
}
template <class T>
Damage change_in(const T& output) {
  const auto *first = reinterpret_cast<const char*>(&output), *end = reinterpret_cast<const char*>(&output + 1);
  return change_of([=] { return std::string(first, end); });
}

template <class Object>
void check_creation(convprimStatus_t (*create)(Object*), convprimStatus_t (*destroy)(Object), const std::string& name) {
  expect_refusal(create(nullptr), CONVPRIM_STATUS_BAD_PARAM, name + " is null", "creating a " + name);
  expect(destroy(nullptr) == CONVPRIM_STATUS_SUCCESS, "destroying a null " + name + " failed");
}

}  // namespace

DEVICE_TEST("bad arguments for handles and memory", "[errors]") {
  convprimHandle_t handle = nullptr;
  Call(change_in(handle), convprimCreate, "Create handle device", &handle, device.ordinal())
      .refuses("device", -7, "device is -7")
      .refuses("device", 4096, "CONVPRIM_DEVICE_HOST", CONVPRIM_STATUS_NO_DEVICE)
      .succeeds();
  ok(convprimDestroy(handle));
  Call(change_in(handle), convprimCreateForCard, "CreateForCard handle card", &handle, "h100")
      .refuses("card", "z80", "card is \"z80\"")
      .succeeds();
  int number = -1;
  Call(change_in(number), convprimGetDevice, "GetDevice handle device", device, &number)
      .refuses("handle", handle, "only describes", CONVPRIM_STATUS_NO_DEVICE)
      .succeeds();
  Call(change_in(number), convprimSynchronize, "Synchronize handle", device)
      .refuses("handle", handle, "only describes", CONVPRIM_STATUS_NO_DEVICE)
      .succeeds();
  ok(convprimDestroy(handle));
  CHECK(convprimDestroy(nullptr) == CONVPRIM_STATUS_SUCCESS);

  convprimDeviceProperties_t properties{};
  Call(change_in(properties), convprimGetDeviceProperties, "GetDeviceProperties handle properties", device, &properties)
      .succeeds();
  void* pointer = &number;
  Call(change_in(pointer), convprimSetStream, "SetStream handle cudaStream?", device, nullptr).succeeds();
  Call(change_in(pointer), convprimGetStream, "GetStream handle cudaStream", device, &pointer).succeeds();
  Call(change_of([&] {
         convprimGetHostThreads(device, &number);
         return number;
       }),
       convprimSetHostThreads, "SetHostThreads handle threads", device, 0)
      .refuses("threads", -1, "threads is -1")
      .refuses("threads", 1 << 30, "threads is 1073741824")
      .succeeds();
  Call(change_in(number), convprimGetHostThreads, "GetHostThreads handle threads", device, &number).succeeds();
  Call(change_in(pointer), convprimMalloc, "Malloc handle pointer bytes", device, &pointer, sizeof number).succeeds();
  Call(change_in(number), convprimMemcpy, "Memcpy handle to from bytes", device, pointer, &number, sizeof number)
      .succeeds();
  Call(change_in(number), convprimFree, "Free handle pointer?", device, pointer).succeeds();
  CHECK(std::string(convprimGetErrorString(CONVPRIM_STATUS_MAX_ENUM)) == "an unknown status");
}

TEST_CASE("bad arguments for tensor descriptors", "[errors]") {
  check_creation(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor, "tensor");
  const TensorDescriptor tensor = packed({7, 7, 7});
  auto size = [&] {
    size_t bytes = 0;
    ok(convprimGetTensorSizeInBytes(tensor, &bytes));
    return bytes;
  };
  const Dims dims{2, 3, 4}, strides{12, 4, 1};
  Call(change_of(size), convprimSetTensorDescriptor, "SetTensor tensor type rank dims strides", tensor, kFloat, 3,
       dims.data(), strides.data())
      .refuses("rank", 2, "rank is 2")
      .refuses("rank", 6, "rank is 6")
      .refuses("dims", Dims{-1, 3, 4}.data(), "dims[0] is -1")
      .refuses("dims", Dims{2, 0, 4}.data(), "dims[1] is 0")
      .refuses("dims", Dims{1 << 30, 1 << 30, 1 << 30}.data(), "dims are 1073741824x1073741824x1073741824")
      .refuses("strides", Dims{INT64_MAX, 4, 1}.data(), "strides[0] is 9223372036854775807")
      .refuses("strides", Dims{12, -4, 1}.data(), "strides[1] is -4", kNotSupported)
      .succeeds();
  Call(change_of(size), convprimSetPackedTensorDescriptor, "SetPackedTensor tensor layout type rank dims", tensor,
       CONVPRIM_LAYOUT_NHWC, kHalf, 3, dims.data())
      .refuses("dims", Dims{2, 3, INT64_MIN}.data(), "dims[2] is -9223372036854775808")
      .succeeds();
  Call(change_of(size), convprimSetTensor4dDescriptor, "SetTensor4d tensor layout type n c h w", tensor,
       CONVPRIM_LAYOUT_NCHW, kDouble, 0, 2, 3, 4)
      .refuses("h", 0, "dims[2] is 0")
      .succeeds();
  size_t bytes = 1;
  Call(change_in(bytes), convprimGetTensorSizeInBytes, "GetTensorSize tensor bytes", tensor, &bytes)
      .refuses("tensor", unset_tensor(), "tensor was created but never set")
      .succeeds();
  int rank = 0;
  Call(change_in(rank), convprimGetTensorDescriptor, "GetTensor tensor type? rank? dims? strides?", tensor, nullptr,
       &rank, nullptr, nullptr)
      .refuses("tensor", unset_tensor(), "tensor was created but never set")
      .succeeds();
}

HOST_TEST("bad arguments for convolution descriptors", "[errors]") {
  check_creation(convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor, "conv");
  const Arguments a(device);
  const auto conv = Case("size=9 stride=5 groups=3").describe();
  auto state = [&] {
    int64_t stride[3] = {}, groups = 0;
    convprimMath_t math;
    convprimConvolutionMode_t mode;
    ok(convprimGetConvolutionDescriptor(conv, nullptr, nullptr, nullptr, stride, nullptr, &groups));
    ok(convprimGetConvolutionMath(conv, &math));
    ok(convprimGetConvolutionMode(conv, &mode));
    return Dims{stride[0], groups, math, mode};
  };
  Call(change_of(state), convprimSetConvolutionDescriptor,
       "SetConvolution conv spatialRank padBefore padAfter stride dilation groups", conv, 2, kZeros, kOnes, kOnes,
       kTwos, 1)
      .refuses("spatialRank", 0, "spatialRank is 0")
      .refuses("spatialRank", 4, "spatialRank is 4")
      .refuses("padBefore", kNegative, "padBefore[1] is -1", kNotSupported)
      .refuses("padAfter", kHuge, "padAfter[1] is 9223372036854775807")
      .refuses("stride", kZeros, "stride[0] is 0")
      .refuses("dilation", kNegative, "dilation[1] is -1")
      .refuses("groups", 0, "groups is 0")
      .succeeds();
  Call(change_of(state), convprimSetConvolution2dDescriptor, "SetConvolution2d conv padH padW h w dilH dilW groups",
       conv, 0, 0, 2, 2, 1, 1, 2)
      .refuses("w", 0, "stride[1] is 0")
      .succeeds();
  Call(change_of(state), convprimSetConvolutionMath, "SetMath conv math", conv, CONVPRIM_MATH_TF32).succeeds();
  Call(change_of(state), convprimSetConvolutionMode, "SetMode conv mode", conv, CONVPRIM_MODE_CONVOLUTION).succeeds();
  Call(change_of(state), convprimSetConvolutionKernel, "SetKernel conv kernel?", conv, "").succeeds();
  Call(change_of(state), convprimGetConvolutionMath, "GetMath conv math?", conv, nullptr).succeeds();
  Call(change_of(state), convprimGetConvolutionMode, "GetMode conv mode?", conv, nullptr).succeeds();
  Call(change_of(state), convprimGetConvolutionDescriptor, "GetConvolution conv a? b? c? d? e? f?", conv, nullptr,
       nullptr, nullptr, nullptr, nullptr, nullptr)
      .refuses("conv", Owned(convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor), "never set")
      .succeeds();

  int64_t dims[4] = {};
  Call(change_in(dims), convprimGetConvolutionOutputDims, "GetOutputDims xDesc wDesc conv dims", a.x.descriptor(),
       a.w.descriptor(), conv, dims)
      .refuses("xDesc", packed({1, 4, 8}), "x has 1 spatial axes, but conv has 2")
      .refuses("xDesc", packed({1, 6, 8, 8}), "w has 2 input channels per group, but x has 6 channels in 2 groups")
      .refuses("xDesc", packed({1, 4, 8, 2}), "w spans 3 along spatial axis 1, but the input has 2")
      .refuses("wDesc", packed({5, 2, 3, 3}), "w has 5 filters, which do not divide into 2 groups")
      .refuses("wDesc", packed({0, 2, 3, 3}), "w has 0 filters")
      .succeeds();
  Call(change_in(dims), convprimGetConvolutionInputDims, "GetInputDims dyDesc wDesc conv outputPadding? dims",
       a.y.descriptor(), a.w.descriptor(), conv, kOnes, dims)
      .refuses("dyDesc", a.x.descriptor(), "dy has 4 channels, but w has 6 filters")
      .refuses("outputPadding", kTwos, "outputPadding[0] is 2")
      .refuses("conv", a.layer.with("stride=2 pad=9").describe(), "the padding leaves dx a size of -4")
      .succeeds();
}

DEVICE_TEST("bad arguments for queries", "[errors]") {
  const Arguments a(device);
  auto check_query = [&](const auto& call) {
    call.refuses("yDesc", a.x.descriptor(), "y is 2x4x8x8, but the convolution gives 2x6x6x6")
        .refuses("yDesc", overlapping(a.y.dims()), "y is written, but its strides make its elements overlap")
        .refuses("wDesc", packed(a.w.dims(), kHalf), "w is half, but x is float", kNotSupported)
        .succeeds();
  };
  const std::string problem = " handle pass xDesc wDesc conv yDesc ";
  size_t bytes = 1;
  check_query(Call(change_in(bytes), convprimGetConvolutionWorkspaceSize, "GetWorkspace" + problem + "algorithm bytes",
                   device, kForward, a.x.descriptor(), a.w.descriptor(), a.conv, a.y.descriptor(), kAuto, &bytes));
  convprimAlgorithm_t best = kAuto;
  check_query(Call(change_in(best), convprimGetConvolutionAlgorithm, "GetAlgorithm" + problem + "limit best", device,
                   kForward, a.x.descriptor(), a.w.descriptor(), a.conv, a.y.descriptor(), 0, &best));
  for (const auto function : {convprimRankConvolutionAlgorithms, convprimListConvolutionKernels}) {
    struct {
      int count;
      convprimAlgorithmResult_t result;
    } out{};
    check_query(Call(change_in(out), function, "Rank" + problem + "limit capacity count results", device, kForward,
                     a.x.descriptor(), a.w.descriptor(), a.conv, a.y.descriptor(), 0, 1, &out.count, &out.result)
                    .refuses("capacity", -1, "capacity is -1"));
  }
}

HOST_TEST("padding whose offsets would overflow is refused", "[errors]") {
  constexpr int64_t kFar = int64_t(1) << 40;
  const TensorDescriptor x = describe_tensor(kFloat, {1, 1, 2}, {1, 1, kFar}), w = packed({1, 1, 1});
  const TensorDescriptor y = packed({1, 1, 2});
  const Owned<convprimConvolutionDescriptor_t> conv(convprimCreateConvolutionDescriptor,
                                                    convprimDestroyConvolutionDescriptor);
  const int64_t none = 0, one = 1;
  ok(convprimSetConvolutionDescriptor(conv, 1, &kFar, &none, &kFar, &one, 1));
  size_t bytes = 0;
  expect_refusal(convprimGetConvolutionWorkspaceSize(device, kForward, x, w, conv, y, kAuto, &bytes),
                 CONVPRIM_STATUS_BAD_PARAM, "reach past 2^58", "a query with a padding of 2^40");
}

DEVICE_TEST("bad arguments for the three passes", "[errors]") {
  const Arguments a(device);
  auto check_pass = [&](auto function, const std::string& first_name, const DeviceTensor& first,
                        const std::string& second_name, const DeviceTensor& second, const std::string& name,
                        const DeviceTensor& output) {
    auto both = [](const std::string& operand) { return " " + operand + "Desc " + operand; };
    const Owned<convprimConvolutionDescriptor_t> forced = a.layer.describe();
    ok(convprimSetConvolutionKernel(forced, "winograd"));
    Dims wider = output.dims();
    ++wider.back();
    Call(a.damage(), function,
         "Convolution handle alpha" + both(first_name) + both(second_name) + " conv algorithm workspace bytes beta" +
             both(name),
         device, 1, first.descriptor(), first.data(), second.descriptor(), second.data(), a.conv, kAuto,
         a.workspace.data(), a.workspace.bytes(), 0.5, output.descriptor(), output.data())
        .refuses(first_name + "Desc", unset_tensor(), first_name + "Desc was created but never set")
        .refuses(name + "Desc", packed(wider), "but the convolution gives")
        .refuses(name + "Desc", overlapping(output.dims()), name + " is written, but its strides")
        .refuses(name + "Desc", packed(output.dims(), kDouble), "is double", kNotSupported)
        .refuses(name, first.data(), name + " and " + first_name + " are the same pointer")
        .refuses(name, second.data(), name + " and " + second_name + " are the same pointer")
        .refuses(second_name, misaligned(second), second_name + " is not aligned")
        .refuses("workspace", output.data(), "workspace and " + name + " are the same pointer")
        .refuses("conv", forced, "\"winograd\"", kNotSupported)
        .refuses("algorithm", device.is_gpu() ? CONVPRIM_ALGO_IM2COL : CONVPRIM_ALGO_FFT, "workspace has 4096 bytes",
                 CONVPRIM_STATUS_WORKSPACE_TOO_SMALL)
        .succeeds();
  };
  check_pass(convprimConvolutionForward, "x", a.x, "w", a.w, "y", a.y);
  check_pass(convprimConvolutionBackwardData, "w", a.w, "dy", a.y, "dx", a.dx);
  check_pass(convprimConvolutionBackwardFilter, "x", a.x, "dy", a.y, "dw", a.w);
}

DEVICE_TEST("bad arguments for conversion and bias", "[errors]") {
  const Arguments a(device);
  Call(a.damage(), convprimTransformTensor, "Transform handle alpha xDesc x beta yDesc y", device, 1, a.z.descriptor(),
       a.z.data(), 0, a.y.descriptor(), a.y.data())
      .refuses("xDesc", a.x.descriptor(), "y is 2x6x6x6, but x is 2x4x8x8")
      .refuses("yDesc", overlapping(a.y.dims()), "y is written")
      .refuses("x", a.y.data(), "y and x are the same pointer")
      .refuses("y", misaligned(a.y), "y is not aligned")
      .succeeds();
  Call(a.damage(), convprimAddBias, "AddBias handle alpha biasDesc bias beta yDesc y", device, 1, a.bias.descriptor(),
       a.bias.data(), 1, a.y.descriptor(), a.y.data())
      .refuses("biasDesc", packed({1, 5, 1, 1}), "bias is 1x5x1x1, but one value per channel is 1x6x1x1")
      .refuses("biasDesc", packed(a.bias.dims(), kHalf), "bias is half", kNotSupported)
      .refuses("bias", a.y.data(), "y and bias are the same pointer")
      .succeeds();
  Call(a.damage(), convprimBiasBackward, "BiasBackward handle alpha dyDesc dy beta dbiasDesc dbias", device, 1,
       a.y.descriptor(), a.y.data(), 0, a.bias.descriptor(), a.bias.data())
      .refuses("dbiasDesc", packed({1, 6, 1}), "dbias is 1x6x1, but one value per channel is 1x6x1x1")
      .refuses("dbiasDesc", describe_tensor(kFloat, a.bias.dims(), {0, 0, 0, 0}), "dbias is written")
      .refuses("dbias", a.y.data(), "dbias and dy are the same pointer")
      .succeeds();
}

DEVICE_TEST("bad arguments for activations", "[errors]") {
  check_creation(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor, "activation");
  const Arguments a(device);
  const Owned unset(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor);
  double parameter = -1;
  Call(change_in(parameter), convprimGetActivationDescriptor, "GetActivation activation mode? parameter?", a.relu,
       nullptr, &parameter)
      .refuses("activation", unset, "activation was created but never set")
      .succeeds();
  for (const auto mode : {CONVPRIM_ACTIVATION_CLIPPED_RELU, CONVPRIM_ACTIVATION_LEAKY_RELU}) {
    Call(change_of([&] {
           convprimGetActivationDescriptor(a.relu, nullptr, &parameter);
           return parameter;
         }),
         convprimSetActivationDescriptor, "SetActivation activation mode parameter", a.relu, mode, 6)
        .refuses("parameter", NAN, "parameter is nan")
        .refuses("parameter", -INFINITY, "parameter is -inf")
        .succeeds();
  }
  Call(a.damage(), convprimActivationForward, "ActivationForward handle activation alpha xDesc x beta yDesc y", device,
       a.relu, 2, a.y.descriptor(), a.y.data(), 0, a.y.descriptor(), a.y.data())
      .refuses("activation", unset, "activation was created but never set")
      .refuses("xDesc", a.x.descriptor(), "y is 2x6x6x6, but x is 2x4x8x8")
      .refuses("xDesc", packed(a.y.dims(), kHalf), "y is float, but x is half", kNotSupported)
      .refuses("xDesc", describe_tensor(kFloat, a.y.dims(), strides_of(a.y.dims(), kNhwc)), "y and x are the same")
      .succeeds();
  Call(a.damage(), convprimActivationBackward,
       "ActivationBackward handle activation alpha dyDesc dy xDesc x beta dxDesc dx", device, a.relu, 2,
       a.z.descriptor(), a.z.data(), a.y.descriptor(), a.y.data(), 0, a.z.descriptor(), a.z.data())
      .refuses("dyDesc", a.x.descriptor(), "dy is 2x4x8x8, but x is 2x6x6x6")
      .refuses("dxDesc", a.x.descriptor(), "dx is 2x4x8x8, but x is 2x6x6x6")
      .refuses("dxDesc", overlapping(a.y.dims()), "dx is written")
      .succeeds();
}

DEVICE_TEST("bad arguments for pooling", "[errors]") {
  check_creation(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor, "pool");
  const Arguments a(device);
  const auto average = a.layer.with("pool=average pool_filter=5").pool->describe(2);
  int64_t dims[4] = {};
  Call(change_of([&] {
         convprimGetPoolingOutputDims(average, a.x.descriptor(), dims);
         return dims[3];
       }),
       convprimSetPoolingDescriptor, "SetPooling pool mode spatialRank window padBefore padAfter stride dilation ceil",
       average, CONVPRIM_POOLING_AVERAGE_INCLUDE_PADDING, 2, kTwos, kZeros, kZeros, kTwos, kOnes, 0)
      .refuses("spatialRank", -1, "spatialRank is -1")
      .refuses("window", kZeros, "window[0] is 0")
      .refuses("window", kHuge, "window is 1x9223372036854775807")
      .refuses("padAfter", kNegative, "padAfter[1] is -1", kNotSupported)
      .refuses("stride", kNegative, "stride[1] is -1")
      .refuses("dilation", kZeros, "dilation[0] is 0")
      .succeeds();
  Call(change_in(dims), convprimGetPoolingDescriptor, "GetPooling pool a? b? window? c? d? e? f? g?", a.pool, nullptr,
       nullptr, dims, nullptr, nullptr, nullptr, nullptr, nullptr)
      .refuses("pool", Owned(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor), "never set")
      .succeeds();
  Call(change_in(dims), convprimGetPoolingOutputDims, "GetPoolingDims pool xDesc dims", a.pool, a.y.descriptor(), dims)
      .refuses("xDesc", packed({1, 1, 8}), "x has 1 spatial axes, but pool has 2")
      .refuses("xDesc", packed({1, 1, 8, 1}), "window spans 2 along spatial axis 1, but the input has 1")
      .succeeds();

  const DeviceTensor &large = a.y, &small = a.pooled;
  auto* const taps = static_cast<int32_t*>(a.indices.data());
  auto check_forward = [&](const auto& call) {
    call.refuses("yDesc", large.descriptor(), "y is 2x6x6x6, but the pooling gives 2x6x3x3")
        .refuses("yDesc", overlapping(small.dims()), "y is written")
        .refuses("yDesc", packed(small.dims(), kHalf), "y is half", kNotSupported)
        .refuses("y", large.data(), "y and x are the same pointer")
        .succeeds();
  };
  check_forward(Call(a.damage(), convprimPoolingForward, "PoolingForward handle pool alpha xDesc x beta yDesc y",
                     device, a.pool, 1, large.descriptor(), large.data(), 0, small.descriptor(), small.data()));
  check_forward(Call(a.damage(), convprimPoolingForwardWithIndices,
                     "ForwardWithIndices handle pool alpha xDesc x beta yDesc y indices", device, a.pool, 1,
                     large.descriptor(), large.data(), 0, small.descriptor(), small.data(), taps)
                    .refuses("pool", average, "only max pooling has indices")
                    .refuses("indices", static_cast<int32_t*>(small.data()), "indices and y are the same pointer"));
  auto check_backward = [&](const auto& call) {
    call.refuses("dyDesc", large.descriptor(), "dy is 2x6x6x6, but the pooling gives 2x6x3x3")
        .refuses("dxDesc", overlapping(large.dims()), "dx is written")
        .refuses("dx", small.data(), "dx and dy are the same pointer")
        .succeeds();
  };
  check_backward(Call(a.damage(), convprimPoolingBackward,
                      "PoolingBackward handle pool alpha dyDesc dy xDesc x beta dxDesc dx", device, a.pool, 1,
                      small.descriptor(), small.data(), large.descriptor(), large.data(), 0, a.z.descriptor(),
                      a.z.data())
                     .refuses("xDesc", a.x.descriptor(), "x is 2x4x8x8, but dx is 2x6x6x6")
                     .refuses("dx", large.data(), "dx and x are the same pointer"));
  check_backward(Call(a.damage(), convprimPoolingBackwardWithIndices,
                      "BackwardWithIndices handle pool alpha dyDesc dy indices beta dxDesc dx", device, a.pool, 1,
                      small.descriptor(), small.data(), taps, 0, a.z.descriptor(), a.z.data())
                     .refuses("pool", average, "only max pooling has indices"));
}

DEVICE_TEST("bad arguments for the fused call", "[errors]") {
  check_creation(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor, "fusion");
  const Arguments a(device);
  const Owned other(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  Call(a.damage(), convprimSetFusionBias, "SetBias fusion biasDesc?", other, a.w.descriptor())
      .refuses("biasDesc", unset_tensor(), "biasDesc was created but never set")
      .succeeds();
  Call(a.damage(), convprimSetFusionResidual, "SetResidual fusion zDesc?", other, a.x.descriptor())
      .refuses("zDesc", unset_tensor(), "zDesc was created but never set")
      .succeeds();
  Call(a.damage(), convprimSetFusionActivation, "SetActivation fusion activation?", other, a.relu)
      .refuses("activation", Owned(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor),
               "activation was created but never set")
      .succeeds();
  Call(a.damage(), convprimSetFusionPooling, "SetPooling fusion pool?", other, a.pool)
      .refuses("pool", Owned(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor), "pool was created")
      .succeeds();

  const Owned wrong_bias(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  ok(convprimSetFusionBias(wrong_bias, a.w.descriptor()));
  ok(convprimSetFusionPooling(wrong_bias, a.pool));
  size_t bytes = 1;
  Call(change_in(bytes), convprimGetFusedConvolutionWorkspaceSize,
       "GetFusedWorkspace handle xDesc wDesc conv fusion yDesc algorithm bytes", device, a.x.descriptor(),
       a.w.descriptor(), a.conv, a.fusion, a.pooled.descriptor(), kAuto, &bytes)
      .refuses("fusion", wrong_bias, "bias is 6x2x3x3, but one value per channel is 1x6x1x1")
      .refuses("yDesc", overlapping(a.pooled.dims()), "y is written")
      .succeeds();
  const Call call(a.damage(), convprimFusedConvolutionForward,
                  "Fused handle alpha xDesc x wDesc w conv algorithm workspace bytes fusion beta z bias yDesc y",
                  device, 1, a.x.descriptor(), a.x.data(), a.w.descriptor(), a.w.data(), a.conv, kAuto,
                  a.workspace.data(), a.workspace.bytes(), a.fusion, 1, a.z.data(), a.bias.data(),
                  a.pooled.descriptor(), a.pooled.data());
  ok(convprimSetFusionBias(other, nullptr));
  call.refuses("fusion", other, "z is 2x4x8x8, but the convolution gives 2x6x6x6");
  ok(convprimSetFusionResidual(other, a.z.descriptor()));
  call.refuses("fusion", other, "bias is given, but fusion has none");
  ok(convprimSetFusionResidual(other, nullptr));
  call.refuses("fusion", other, "fusion has no residual")
      .refuses("yDesc", a.y.descriptor(), "y is 2x6x6x6, but the pooling gives 2x6x3x3")
      .refuses("y", a.z.data(), "y and z are the same pointer")
      .refuses("y", a.bias.data(), "y and bias are the same pointer")
      .refuses("workspace", a.z.data(), "workspace and z are the same pointer")
      .refuses("workspace", a.bias.data(), "workspace and bias are the same pointer")
      .succeeds();
}
