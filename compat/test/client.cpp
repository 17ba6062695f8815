// A cuDNN program, run with libconvprim_cudnn.so preloaded. It makes each call both as any program does, which reaches
// convprim, and straight to the real cuDNN in double, and compares the results.
#include <convprim.h>
#include <cudnn.h>
#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#define REAL(function) (reinterpret_cast<decltype(function)*>(dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), #function)))
#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define OK(call) EXPECT(int(call) == 0)

namespace {

using Ints = std::vector<int>;
using Values = std::vector<double>;

cudnnHandle_t cudnn;
convprimHandle_t own;  // for memory and conversions
std::string subject, last_line;
int checks = 0, failures = 0, calls_on_convprim = 0;

void expect(bool holds, const char* text, int line) {
  ++checks;
  failures += holds ? 0 : 1;
  if (!holds) std::printf("line %d, %s: %s\n", line, subject.c_str(), text);
}

std::shared_ptr<void> allocate(size_t bytes) {
  void* pointer = nullptr;
  OK(convprimMalloc(own, &pointer, bytes));
  return {pointer, [](void* memory) { convprimFree(own, memory); }};
}

// Multiples of 1/64 up to 1, which every type holds exactly.
Values random_values(const Ints& dims) {
  static std::minstd_rand random;
  size_t count = 1;
  for (const int size : dims) count *= size;
  Values values(count);
  for (double& value : values) value = double(int(random() % 129) - 64) / 64;
  return values;
}

// Both a tensor and a filter. Its values are in channels-first order, whatever its format.
class Tensor {
 public:
  Tensor(cudnnDataType_t type, cudnnTensorFormat_t format, const Ints& dims, const Values& values)
      : type_(type), format_(format), dims_(dims.begin(), dims.end()), count_(values.size()) {
    OK(cudnnCreateTensorDescriptor(&tensor));
    OK(cudnnSetTensorNdDescriptorEx(tensor, format, type, int(dims.size()), dims.data()));
    OK(cudnnCreateFilterDescriptor(&filter));
    OK(cudnnSetFilterNdDescriptor(filter, type, format, int(dims.size()), dims.data()));
    const auto doubles = allocate(bytes());
    OK(convprimMemcpy(own, doubles.get(), values.data(), bytes()));
    OK(convprimTransformTensor(own, 1, describe(true).get(), doubles.get(), 0, describe(false).get(), data()));
    OK(convprimSynchronize(own));
  }
  ~Tensor() {
    cudnnDestroyTensorDescriptor(tensor);
    cudnnDestroyFilterDescriptor(filter);
  }
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  void* data() const { return memory_.get(); }
  Values read() const {
    Values values(count_);
    const auto doubles = allocate(bytes());
    OK(convprimTransformTensor(own, 1, describe(false).get(), data(), 0, describe(true).get(), doubles.get()));
    OK(convprimMemcpy(own, values.data(), doubles.get(), bytes()));
    return values;
  }

  cudnnTensorDescriptor_t tensor = nullptr;
  cudnnFilterDescriptor_t filter = nullptr;

 private:
  size_t bytes() const { return count_ * sizeof(double); }
  std::shared_ptr<convprimTensorDescriptor> describe(bool plain) const {
    const convprimDataType_t type = plain                          ? CONVPRIM_DATA_DOUBLE
                                    : type_ == CUDNN_DATA_BFLOAT16 ? CONVPRIM_DATA_BFLOAT16
                                                                   : convprimDataType_t(type_);
    convprimTensorDescriptor_t made = nullptr;
    OK(convprimCreateTensorDescriptor(&made));
    OK(convprimSetPackedTensorDescriptor(made, convprimLayout_t(plain ? CUDNN_TENSOR_NCHW : format_), type,
                                         int(dims_.size()), dims_.data()));
    return {made, convprimDestroyTensorDescriptor};
  }

  cudnnDataType_t type_;
  cudnnTensorFormat_t format_;
  std::vector<int64_t> dims_;
  size_t count_;
  std::shared_ptr<void> memory_ = allocate(bytes());
};

double relative_error(const Values& got, const Values& exact) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    difference += std::pow(got[i] - exact[i], 2);
    size += std::pow(exact[i], 2);
  }
  return std::sqrt(difference / size);
}

struct Layer {
  Ints x, w, y, pad, stride, dilation;
  int groups = 1;
  cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  Values xs = random_values(x), ws = random_values(w), ys = random_values(y);
};

struct Form {
  cudnnDataType_t type;
  cudnnTensorFormat_t format;
  cudnnMathType_t math;
  double tolerance;
};
constexpr Form kExact{CUDNN_DATA_DOUBLE, CUDNN_TENSOR_NCHW, CUDNN_DEFAULT_MATH, 1e-13};
constexpr Form kFloat{CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, CUDNN_FMA_MATH, 5e-6};
constexpr Form kForms[] = {kExact,
                           kFloat,
                           {CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC, CUDNN_DEFAULT_MATH, 2e-3},
                           {CUDNN_DATA_HALF, CUDNN_TENSOR_NCHW, CUDNN_TENSOR_OP_MATH, 6e-4},
                           {CUDNN_DATA_BFLOAT16, CUDNN_TENSOR_NHWC, CUDNN_TENSOR_OP_MATH, 4e-3}};

struct Problem {
  Tensor x, w, y;
  cudnnConvolutionDescriptor_t conv = nullptr;
  const void *alpha, *beta;

  Problem(const Layer& layer, const Form& form)
      : x(form.type, form.format, layer.x, layer.xs),
        w(form.type, form.format, layer.w, layer.ws),
        y(form.type, form.format, layer.y, layer.ys) {
    static constexpr double kDoubles[] = {0.5, -2};
    static constexpr float kFloats[] = {0.5, -2};
    const bool wide = form.type == CUDNN_DATA_DOUBLE;
    alpha = wide ? static_cast<const void*>(kDoubles) : kFloats;
    beta = wide ? static_cast<const void*>(kDoubles + 1) : kFloats + 1;
    OK(cudnnCreateConvolutionDescriptor(&conv));
    OK(cudnnSetConvolutionNdDescriptor(conv, int(layer.pad.size()), layer.pad.data(), layer.stride.data(),
                                       layer.dilation.data(), layer.mode, wide ? form.type : CUDNN_DATA_FLOAT));
    OK(cudnnSetConvolutionGroupCount(conv, layer.groups));
    OK(cudnnSetConvolutionMathType(conv, form.math));
  }
  ~Problem() { cudnnDestroyConvolutionDescriptor(conv); }
  Problem(const Problem&) = delete;
  Problem& operator=(const Problem&) = delete;
};

// A pass's functions, and its operands in their order of arguments.
#define PASS(Name, Short, first, first_kind, second, second_kind, written, written_kind)                               \
  struct Name {                                                                                                        \
    using Algorithm = cudnnConvolution##Short##Algo_t;                                                                 \
    using Result = cudnnConvolution##Short##AlgoPerf_t;                                                                \
    static constexpr auto run = cudnnConvolution##Name;                                                                \
    static constexpr auto size = cudnnGetConvolution##Name##WorkspaceSize;                                             \
    static constexpr auto get = cudnnGetConvolution##Name##Algorithm_v7, find = cudnnFindConvolution##Name##Algorithm; \
    static constexpr auto find_ex = cudnnFindConvolution##Name##AlgorithmEx;                                           \
    static auto real_run() { return REAL(cudnnConvolution##Name); }                                                    \
    static auto operands(const Problem& p) {                                                                           \
      return std::tuple(p.first.first_kind, p.first.data(), p.second.second_kind, p.second.data(),                     \
                        p.written.written_kind, &p.written);                                                           \
    }                                                                                                                  \
  }
PASS(Forward, Fwd, x, tensor, w, filter, y, tensor);
PASS(BackwardData, BwdData, w, filter, y, tensor, x, tensor);
PASS(BackwardFilter, BwdFilter, x, tensor, y, tensor, w, filter);

template <class Pass, class Function>
Values run(Function function, const Problem& p, int algorithm, size_t bytes) {
  const auto [a, a_data, b, b_data, c, output] = Pass::operands(p);
  const auto workspace = allocate(bytes);
  OK(function(cudnn, p.alpha, a, a_data, b, b_data, p.conv, typename Pass::Algorithm(algorithm), workspace.get(), bytes,
              p.beta, c, output->data()));
  return output->read();
}

template <class Pass>
void test_pass(const Layer& layer, const char* name, bool searches) {
  constexpr size_t kAmple = size_t(64) << 20;
  const Values exact = run<Pass>(Pass::real_run(), Problem(layer, kExact), 0, kAmple);
  for (const Form& form : kForms) {
    subject = name + (" of " + std::to_string(layer.x[1])) + " channels, type " + std::to_string(form.type);
    const auto expect_right = [&](int algorithm, size_t bytes) {
      const int before = calls_on_convprim;
      EXPECT(relative_error(run<Pass>(Pass::run, Problem(layer, form), algorithm, bytes), exact) < form.tolerance);
      EXPECT(calls_on_convprim == before + 1);
    };
    const Problem p(layer, form);
    const auto [a, a_data, b, b_data, c, output] = Pass::operands(p);
    // A number that a program hard-codes, whether or not cuDNN has it for the shape, in the workspace that it is told.
    for (const int algorithm : {0, 4}) {
      size_t bytes = 1;
      OK(Pass::size(cudnn, a, b, p.conv, c, typename Pass::Algorithm(algorithm), &bytes));
      EXPECT(algorithm != 0 || bytes == 0);
      expect_right(algorithm, bytes);
    }
    // The first result of each query, unchecked.
    for (int query = 0; query < (searches && form.type == CUDNN_DATA_HALF ? 3 : 1); ++query) {
      typename Pass::Result results[8] = {};
      int count = 0;
      OK(query == 2
             ? Pass::find_ex(cudnn, a, a_data, b, b_data, p.conv, c, output->data(), 8, &count, results, nullptr, 0)
             : (query == 0 ? Pass::get : Pass::find)(cudnn, a, b, p.conv, c, 8, &count, results));
      EXPECT(count == 2 && results[0].status == CUDNN_STATUS_SUCCESS && results[0].mathType == form.math);
      EXPECT(results[0].time > 0 && results[0].time <= results[1].time && results[1].memory == 0);
      EXPECT(query != 2 || results[0].memory == 0);
      expect_right(results[0].algo, results[0].memory);
    }
  }
}

// One buffer is both the residual and the output.
void test_bias_activation(const Layer& layer) {
  const Ints dims = {1, layer.y[1], 1, 1};
  const Values biases = random_values(dims);
  cudnnActivationDescriptor_t activation = nullptr;
  OK(cudnnCreateActivationDescriptor(&activation));
  const auto fused = [&](auto function, const Form& form, size_t bytes) {
    const Problem p(layer, form);
    const Tensor bias(form.type, form.format, dims, biases);
    const auto workspace = allocate(bytes);
    OK(function(cudnn, p.alpha, p.x.tensor, p.x.data(), p.w.filter, p.w.data(), p.conv,
                CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, workspace.get(), bytes, p.beta, p.y.tensor,
                p.y.data(), bias.tensor, bias.data(), activation, p.y.tensor, p.y.data()));
    return p.y.read();
  };
  for (const cudnnActivationMode_t mode : {CUDNN_ACTIVATION_RELU, CUDNN_ACTIVATION_IDENTITY}) {
    subject = "bias and activation " + std::to_string(mode);
    OK(cudnnSetActivationDescriptor(activation, mode, CUDNN_PROPAGATE_NAN, 0));
    const Values exact = fused(REAL(cudnnConvolutionBiasActivationForward), kFloat, size_t(64) << 20);
    for (const Form& form : kForms) {
      const int before = calls_on_convprim;
      const Values got = fused(cudnnConvolutionBiasActivationForward, form, 0);
      EXPECT(relative_error(got, exact) < form.tolerance + kFloat.tolerance && calls_on_convprim == before + 1);
    }
  }
  cudnnDestroyActivationDescriptor(activation);
}

void test_math_types(const Layer& layer) {
  subject = "math types";
  for (const auto& [math, words] : {std::pair{CUDNN_DEFAULT_MATH, "--math tf32"}, {CUDNN_FMA_MATH, "--math strict"}}) {
    run<Forward>(Forward::run, Problem(layer, {CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, math}), 0, 0);
    EXPECT(last_line.find(words) != std::string::npos);
  }
}

// A call on another stream than the handle's would break the capture, or be missing from the graph.
void test_stream(const Layer& layer) {
  subject = "the handle's stream";
  const Values direct = run<Forward>(Forward::run, Problem(layer, kFloat), 0, 0);
  const Problem p(layer, kFloat);
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  OK(cudaStreamCreate(&stream));
  OK(cudnnSetStream(cudnn, stream));
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudnnConvolutionForward(cudnn, p.alpha, p.x.tensor, p.x.data(), p.w.filter, p.w.data(), p.conv,
                             Forward::Algorithm(0), nullptr, 0, p.beta, p.y.tensor, p.y.data()));
  OK(cudaStreamEndCapture(stream, &graph));
  EXPECT(p.y.read() == layer.ys);
  OK(cudaGraphInstantiate(&replay, graph));
  OK(cudaGraphLaunch(replay, stream));
  EXPECT(p.y.read() == direct);
  OK(cudnnSetStream(cudnn, nullptr));
}

void test_what_goes_to_cudnn(const Layer& layer) {
  subject = "what goes to cuDNN";
  const Problem p(layer, kFloat);
  const int before = calls_on_convprim;
  const auto forward = [&](auto function, cudnnTensorDescriptor_t y, size_t bytes) {
    return function(cudnn, p.alpha, p.x.tensor, p.x.data(), p.w.filter, p.w.data(), p.conv, Forward::Algorithm(1),
                    allocate(bytes).get(), bytes, p.beta, y, p.y.data());
  };
  const cudnnStatus_t mistake = forward(Forward::run, p.x.tensor, 0);
  EXPECT(mistake != CUDNN_STATUS_SUCCESS && mistake == forward(Forward::real_run(), p.x.tensor, 0));

  // The bytes of x and w, read as 8-bit integers.
  const int* const x = layer.x.data();
  OK(cudnnSetTensor4dDescriptor(p.x.tensor, CUDNN_TENSOR_NHWC, CUDNN_DATA_INT8, x[0], x[1], x[2], x[3]));
  OK(cudnnSetFilterNdDescriptor(p.w.filter, CUDNN_DATA_INT8, CUDNN_TENSOR_NHWC, 4, layer.w.data()));
  OK(cudnnSetTensorNdDescriptorEx(p.y.tensor, CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, 4, layer.y.data()));
  OK(cudnnSetConvolutionNdDescriptor(p.conv, 2, layer.pad.data(), layer.stride.data(), layer.dilation.data(),
                                     layer.mode, CUDNN_DATA_INT32));
  size_t bytes = 0;
  OK(Forward::size(cudnn, p.x.tensor, p.w.filter, p.conv, p.y.tensor, Forward::Algorithm(1), &bytes));
  OK(forward(Forward::run, p.y.tensor, bytes));
  EXPECT(p.y.read() != layer.ys && calls_on_convprim == before);
}

}  // namespace

int main() {
  if (convprimCreate(&own, 0) != CONVPRIM_STATUS_SUCCESS) {
    const bool required = std::getenv("CONVPRIM_REQUIRE_GPU") != nullptr;
    std::puts(required ? convprimGetLastErrorMessage() : "Skipped, because there is no GPU.");
    return required ? 1 : 0;
  }
  OK(cudnnCreate(&cudnn));
  convprimSetLogCallback(
      [](const char* line, void*) {
        last_line = line;
        calls_on_convprim += *line != '#' ? 1 : 0;
      },
      nullptr);
  const Layer layers[] = {{{4, 32, 14, 12}, {64, 32, 3, 3}, {4, 64, 14, 12}, {1, 1}, {1, 1}, {1, 1}},
                          {{2, 12, 15, 11}, {6, 4, 3, 2}, {2, 6, 8, 9}, {1, 0}, {2, 1}, {1, 2}, 3, CUDNN_CONVOLUTION},
                          {{2, 8, 5, 6, 7}, {16, 8, 2, 3, 3}, {2, 16, 4, 6, 4}, {0, 1, 1}, {1, 1, 2}, {1, 1, 1}}};
  for (const Layer& layer : layers) {
    test_pass<Forward>(layer, "forward", &layer == layers);
    test_pass<BackwardData>(layer, "backward-data", &layer == layers);
    test_pass<BackwardFilter>(layer, "backward-filter", &layer == layers);
  }
  test_bias_activation(layers[0]);
  test_math_types(layers[0]);
  test_stream(layers[0]);
  test_what_goes_to_cudnn(layers[0]);
  OK(cudnnDestroy(cudnn));
  std::printf("%d of %d checks failed, with %d calls on convprim\n", failures, checks, calls_on_convprim);
  return failures == 0 ? 0 : 1;
}
