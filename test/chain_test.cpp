// Chains of layers, on each kernel that takes them, against the oracle's layers one after another.
#include <cmath>
#include <list>

#include "harness/harness.h"
#include "harness/refusals.h"

namespace {

// A case's words, where the first layer has the input's. The bias comes with a scale.
struct Words {
  std::string text;
  bool is_kept = false;

  Words(const char* text, bool is_kept = false)
      : text(text), is_kept(is_kept) {}  // NOLINT(google-explicit-constructor)
};

struct Layer {
  Case c;
  DeviceTensor w, y;
  std::optional<DeviceTensor> scale, bias, z;
  Owned<convprimConvolutionDescriptor_t> conv = c.describe();
  Owned<convprimFusionDescriptor_t> fusion{convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor};
  convprimFusionData_t data{};

  Layer(const Device& device, const Case& given, Random& random)
      : c(given), w(device, c.type, c.w_dims(), c.w), y(device, c.type, c.y_dims(), c.y) {
    auto integers = [&](const Dims& dims) { return random_values(dims, Data::kIntegers, c.type, random); };
    w.write(integers(c.w_dims()));
    data.alpha = c.alpha;
    ok(convprimSetFusionActivation(fusion, c.activation.describe()));
    if (c.has_bias()) {
      Dims dims(c.size.size() + 2, 1);
      dims[1] = c.k;
      data.scale = scale.emplace(device, c.type == kDouble ? kDouble : kFloat, integers(dims)).data();
      data.bias = bias.emplace(device, c.float_bias ? kFloat : c.type, integers(dims)).data();
      ok(convprimSetFusionScale(fusion, scale->descriptor()));
      ok(convprimSetFusionBias(fusion, bias->descriptor()));
    }
    if (c.z) {
      data.z = z.emplace(device, c.type, integers(c.y_dims()), *c.z).data();
      data.beta = c.beta;
      ok(convprimSetFusionResidual(fusion, z->descriptor()));
    }
  }

  Values exact(const Values& x) const {
    Values sums = oracle::forward(c, x, w.written());
    if (scale) {
      const Values factors = scale->written();
      for (size_t i = 0; i < sums.data.size(); ++i) sums.data[i] *= factors.data[i % c.k];
    }
    sums = oracle::blend(c.alpha, sums, z ? c.beta : 0, z ? z->written() : sums);
    return oracle::activation_forward(c.activation, bias ? oracle::add_bias(sums, bias->written()) : sums);
  }
};

class Chain {
 public:
  Chain(const Device& device, const std::string& input, const std::vector<Words>& words)
      : device_(device), first_("layout=nhwc " + input), x(device, first_.type, first_.x_dims(), first_.x) {
    Random random(1);
    x.write(random_values(x.dims(), Data::kIntegers, x.type(), random));
    Dims dims = x.dims();
    for (const Words& each : words) {
      Case c = "layout=nhwc " + each.text;
      c.type = first_.type;
      c.n = dims[0];
      c.c = dims[1];
      c.size.assign(dims.begin() + 2, dims.end());
      const Layer& layer = layers.emplace_back(device, c, random);
      void* const y = each.is_kept || &each == &words.back() ? layer.y.data() : nullptr;
      arguments.push_back(
          {layer.w.descriptor(), layer.y.descriptor(), layer.conv, layer.fusion, &layer.data, layer.w.data(), y});
      dims = c.y_dims();
    }
  }

  void activate_input(const std::string& words) {
    input_activation_ = Case(words).activation;
    ok(convprimSetFusionInput(layers.front().fusion, nullptr, nullptr, input_activation_.describe()));
  }

  std::vector<convprimAlgorithmResult_t> kernels() const {
    std::vector<convprimAlgorithmResult_t> results(32);
    int count = 0;
    ok(convprimListChainKernels(device_, x.descriptor(), x.data(), int(arguments.size()), arguments.data(),
                                int(results.size()), &count, results.data()));
    results.resize(std::min<size_t>(count, results.size()));
    return results;
  }

  convprimStatus_t run(size_t bytes) const {
    const Buffer workspace(device_, bytes, 2);
    workspace.fill_with_nan();
    const convprimStatus_t status = convprimChainedConvolution(device_, x.descriptor(), x.data(), int(arguments.size()),
                                                               arguments.data(), workspace.data(), bytes);
    CHECK(workspace.damage().empty());
    return status;
  }

  convprimStatus_t find(size_t bytes) const {
    const Buffer workspace(device_, bytes);
    return convprimFindChainKernel(device_, x.descriptor(), x.data(), int(arguments.size()), arguments.data(),
                                   workspace.data(), bytes);
  }

  // Small integers through ReLUs come out exactly. A smooth activation's results may be rounded on their way or not,
  // which moves the next sum by about a rounding of its size. Returns how many kernels' names began with `prefix`.
  int check(const std::string& prefix) {
    std::vector<std::pair<Values, Tolerance>> expected;
    Values values = oracle::activation_forward(input_activation_, x.written());
    double share = 0;
    for (const Layer& layer : layers) {
      values = layer.exact(values);
      if (layer.c.activation.mode > CONVPRIM_ACTIVATION_CLIPPED_RELU) share += 2 * roundoff(x.type());
      expected.emplace_back(values, Tolerance{share * values.largest()});
    }
    int count = 0;
    for (const convprimAlgorithmResult_t& kernel : kernels()) {
      INFO(kernel.kernel << " on " << first_.text());
      count += int(std::string(kernel.kernel).rfind(prefix, 0) == 0);
      if (!is_wanted(kernel.kernel, "")) continue;
      ok(convprimSetConvolutionKernel(layers.front().conv, kernel.kernel));
      for (Layer& layer : layers) layer.y.write(Values(layer.y.dims(), NAN));
      ok(run(kernel.workspace));
      size_t i = 0;
      for (const Layer& layer : layers) {
        if (arguments[i].y != nullptr) CHECK(layer.y.mismatch(expected[i].first, expected[i].second) == "");
        ++i;
      }
      CHECK(x.is_unchanged());
    }
    ok(convprimSetConvolutionKernel(layers.front().conv, nullptr));
    return count;
  }

 private:
  Device device_;
  Activation input_activation_;
  Case first_;

 public:
  DeviceTensor x;
  std::list<Layer> layers;
  std::vector<convprimChainLayer_t> arguments;
};

// Also with a NaN and an infinity in x, which must stay in their windows.
void check_chain(const Device& device, const std::string& input, const std::vector<Words>& words, const char* solver,
                 bool is_offered, const char* input_activation = nullptr) {
  Chain chain(device, input, words);
  if (input_activation != nullptr) chain.activate_input(input_activation);
  CHECK((chain.check(solver) > 0) == is_offered);
  auto is_smooth = [](const Layer& layer) { return layer.c.activation.mode > CONVPRIM_ACTIVATION_CLIPPED_RELU; };
  if (chain.x.data() == nullptr || std::any_of(chain.layers.begin(), chain.layers.end(), is_smooth)) return;
  Values odd = chain.x.written();
  odd.data[odd.data.size() / 3] = NAN;
  odd.data.back() = INFINITY;
  chain.x.write(odd);
  chain.check(solver);
}

#define CLIPPED " bias activation=clipped parameter=6"

}  // namespace

DEVICE_TEST("a chain gives what its layers give one by one", "[chain]") {
  auto check = [&](const char* input, const std::vector<Words>& words) {
    check_chain(device, input, words, "chain.separate", true);
  };
  check("type=float layout=nchw n=2 c=3 size=9x8", {"k=5 filter=3 pad=1" CLIPPED,
                                                    {"k=4 filter=2 stride=2 y=odd", true},
                                                    "k=6 groups=2 y=nchw,gap3",
                                                    "k=2 z=nchw beta=2"});
  check("type=double c=2 size=11", {"k=3 filter=3 flip bias alpha=0.5"});
  check("type=half n=0 c=8 size=4x4", {"k=16", "k=8"});
  check("type=half c=8 size=4x4 x=nhwc,shift1", {"k=16" CLIPPED, "k=8"});
}

GPU_TEST("inverted residual blocks as one kernel", "[chain]") {
  auto check = [&](const char* input, const std::vector<Words>& words) {
    check_chain(device, input, words, "chain.depthwise", capability_of(device) >= 80);
  };
  check("type=half n=2 c=24 size=17x19",
        {"k=72" CLIPPED, "k=72 groups=72 filter=3 pad=1" CLIPPED, "k=24 bias z=nhwc beta=1"});
  check("type=bfloat16 n=2 c=16 size=31x30 x=nhwc,gap8",
        {"k=48 float_bias" CLIPPED, "k=48 groups=48 filter=3 pad=1 stride=2 w=nchw" CLIPPED,
         "k=40 activation=relu y=nhwc,gap8"});
  check("type=half c=40 size=9x16", {"k=40 groups=40 filter=3 pad=3x0 after=2x1 flip" CLIPPED, "k=8 alpha=0.5"});
  check("type=half c=32 size=12x9", {"k=32 groups=32 filter=3 pad=0 after=1 stride=2" CLIPPED, "k=16 bias"});
  check("type=half n=2 c=56 size=7x7",
        {"k=104" CLIPPED, "k=104 groups=104 filter=3 pad=1 bias activation=leaky parameter=0.5"});
  check("type=half c=88 size=8x15", {"k=96" CLIPPED, "k=96 groups=96 filter=3 pad=1 stride=2"});
  check("type=half c=120 size=5x6", {"k=160 bias activation=silu alpha=0.125",
                                     "k=160 groups=160 filter=3 pad=1 activation=gelu alpha=0.25", "k=136"});
}

DEVICE_TEST("chains in each type and each size of kernel", "[chain]") {
  const int capability = capability_of(device);
  for (const std::string type : {"type=half ", "type=bfloat16 "}) {
    for (const std::string stride : {"1", "2"}) {
      const std::string depthwise = "k=48 groups=48 filter=3 pad=1 stride=" + stride + CLIPPED;
      check_chain(device, type + "c=48 size=9x11", {depthwise.c_str(), "k=16"}, "chain.depthwise", capability >= 80);
      for (const char* channels : {"c=16", "c=32", "c=64", "c=96", "c=128"})
        check_chain(device, type + channels + " size=9x11", {"k=48" CLIPPED, depthwise.c_str(), "k=16"},
                    "chain.depthwise", capability >= 80);
    }
    for (const char* last : {"k=64", "k=96", "k=128", "k=192", "k=256"})
      check_chain(device, type + "c=32 size=150", {"k=72" CLIPPED, last}, "chain.pointwise", capability == 90);
    for (const char* hidden : {"k=32 filter=3 pad=1" CLIPPED, "k=64 filter=3 pad=1" CLIPPED})
      check_chain(device, type + "c=16 size=150", {hidden, "k=16 filter=3 pad=1"}, "chain.line", capability == 90);
  }
}

GPU_TEST("two 1x1 layers as one kernel", "[chain]") {
  auto check = [&](const char* input, const std::vector<Words>& words) {
    check_chain(device, input, words, "chain.pointwise", capability_of(device) == 90);
  };
  check("type=half n=2 c=96 size=13x9", {"k=200" CLIPPED, "k=96 bias z=nhwc beta=1"});
  check("type=bfloat16 c=64 size=211 x=nhwc,gap8",
        {{"k=256 z=nhwc,gap8 y=nhwc,gap8 beta=2" CLIPPED, true}, "k=40 float_bias activation=relu"});
  check("type=half n=70 c=8 size=1x1", {{"k=72" CLIPPED, true}, "k=128 y=nhwc,gap8"});
  check("type=half c=136 size=2x5x7", {"k=128 z=nhwc beta=1" CLIPPED, "k=136 activation=leaky parameter=0.25"});
  check("type=half c=256 size=130", {"k=192 bias activation=gelu alpha=0.125", "k=256 bias"});
  check("type=half c=384 size=130", {"k=192" CLIPPED, "k=184 bias z=nhwc beta=-1"});
}

GPU_TEST("a block of the kernel for two 1x1 layers takes several tiles", "[chain]") {
  check_chain(device, "type=half c=16 size=400x200", {{"k=72 z=nhwc beta=1" CLIPPED, true}, "k=8 z=nhwc beta=1"},
              "chain.pointwise", capability_of(device) == 90);
}

DEVICE_TEST("two 1-D layers, as one kernel where the card has it", "[chain]") {
  auto check = [&](const char* input, const std::vector<Words>& words, const char* input_activation = nullptr) {
    check_chain(device, input, words, "chain.line", device.is_gpu() && capability_of(device) == 90, input_activation);
  };
  check("type=half n=2 c=64 size=300",
        {"k=64 filter=11 dilation=5 pad=25" CLIPPED, "k=64 filter=11 pad=5 bias z=nhwc beta=1"},
        "activation=leaky parameter=0.5");
  check("type=bfloat16 n=3 c=32 size=700 x=nhwc,gap8",
        {"k=32 filter=3 pad=1 float_bias" CLIPPED,
         "k=24 filter=7 dilation=3 pad=18 after=0 flip activation=relu y=nhwc,gap8 z=nhwc,gap8 beta=-2"},
        "activation=relu");
  check("type=half c=8 size=5", {"k=40 filter=2 pad=9 after=4 flip" CLIPPED, "k=8 filter=4 pad=0 after=300 alpha=0.5"});
  // More inputs than a batch of loads, and a hidden tensor that is shorter than either of the others.
  check("type=half c=16 size=1000", {"k=8 filter=3 dilation=200" CLIPPED, "k=32 pad=250"},
        "activation=clipped parameter=1");
  check("type=half c=48 size=130",
        {"k=56 filter=5 pad=2 bias activation=gelu alpha=0.125", "k=48 filter=3 pad=1 bias"});
}

GPU_TEST("a warpgroup of the kernel for two 1-D layers takes several tiles", "[chain]") {
  for (const char* hidden : {"k=8 filter=3 pad=1" CLIPPED, "k=40 filter=2" CLIPPED})
    check_chain(device, "type=half n=3 c=8 size=50000", {hidden, "k=8 filter=3 pad=1 z=nhwc beta=1"}, "chain.line",
                capability_of(device) == 90, "activation=relu");
}

DEVICE_TEST("any chain may start with an activation, and only start so", "[chain]") {
  const char* const input = "type=half c=16 size=9x8";
  check_chain(device, input, {"k=72" CLIPPED, "k=8"}, "chain.separate", true, "activation=relu");
  Chain chain(device, input, {"k=72", "k=8"});
  ok(convprimSetFusionInput(chain.layers.back().fusion, nullptr, nullptr,
                            Case("activation=relu").activation.describe()));
  expect_refusal(chain.run(1 << 20), CONVPRIM_STATUS_NOT_SUPPORTED, "in layers[1], fusion has more", "a chain");
}

DEVICE_TEST("a layer of a chain may overwrite its own residual", "[chain]") {
  Chain chain(device, "type=half c=16 size=20x21", {{"k=72 z=nhwc beta=1" CLIPPED, true}, "k=8"});
  Layer &first = chain.layers.front(), &last = chain.layers.back();
  const Values hidden = first.exact(chain.x.written());
  chain.arguments[0].y = first.z->data();
  for (const convprimAlgorithmResult_t& kernel : chain.kernels()) {
    ok(convprimSetConvolutionKernel(first.conv, kernel.kernel));
    first.z->restore();
    ok(chain.run(kernel.workspace));
    CHECK(first.z->mismatch(hidden) == "");
    CHECK(last.y.mismatch(last.exact(hidden)) == "");
  }
  expect_refusal(chain.find(0), CONVPRIM_STATUS_BAD_PARAM, "layers[0] reads its output", "a search");
}

DEVICE_TEST("a search times a chain's kernels on a GPU alone", "[chain][tuning]") {
  Chain chain(device, "type=half n=2 c=8 size=20x21", {"k=32" CLIPPED, "k=32 groups=32 filter=3 pad=1" CLIPPED, "k=8"});
  ok(chain.find(1 << 20));
  CHECK(chain.kernels()[0].measured == int(device.is_gpu() && capability_of(device) >= 80));  // or there is no choice
  CHECK(chain.check("chain.") > 0);
  ok(convprimClearTuning(device));
  CHECK(chain.kernels()[0].measured == 0);
}

DEVICE_TEST("a search times a fused call on its own tensors", "[fusion][tuning]") {
  Convolution call(device, "type=half layout=nhwc pass=forward n=3 c=24 k=40 size=9x14 filter=3 pad=1");
  call.randomize(Data::kIntegers);
  const auto conv = call.problem().describe();
  const Owned<convprimFusionDescriptor_t> fusion(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  const Buffer workspace(device, 1 << 20);
  convprimFusionData_t data{1};
  auto make = [&](auto function) {
    return function(device, kForward, call.x.descriptor(), call.x.data(), call.w.descriptor(), call.w.data(), conv,
                    CONVPRIM_ALGO_IMPLICIT_GEMM, workspace.data(), workspace.bytes(), fusion, &data,
                    call.y.descriptor(), call.y.data());
  };
  ok(make(convprimFindFusedKernel));
  convprimAlgorithmResult_t kernel;
  ok(convprimGetFusedKernel(device, kForward, call.x.descriptor(), call.w.descriptor(), conv, fusion,
                            call.y.descriptor(), CONVPRIM_ALGO_IMPLICIT_GEMM, SIZE_MAX, &kernel));
  CHECK(kernel.measured == int(device.is_gpu()));
  CHECK(kernel.workspace <= workspace.bytes());
  ok(make(convprimFusedConvolution));
  CHECK(call.y.mismatch(call.expected().exact) == "");

  ok(convprimSetFusionResidual(fusion, call.y.descriptor()));
  data.beta = 1;
  data.z = call.y.data();
  expect_refusal(make(convprimFindFusedKernel), CONVPRIM_STATUS_BAD_PARAM, "reads its output", "a search");
  CHECK(call.y.mismatch(call.expected().exact) == "");
}

DEVICE_TEST("a chain with a wrong argument runs no layer", "[chain][errors]") {
  Chain chain(device, "type=float c=4 size=5x5", {{"k=4", true}, "k=4", "k=4 z=nhwc beta=1"});
  Layer &first = chain.layers.front(), &last = chain.layers.back();
  first.y.write(Values(first.y.dims(), 1));
  const size_t bytes = chain.kernels()[0].workspace;
  auto refuses = [&](auto& argument, auto wrong, const char* words,
                     convprimStatus_t status = CONVPRIM_STATUS_BAD_PARAM) {
    const auto right = std::exchange(argument, wrong);
    expect_refusal(chain.run(bytes), status, words, "a chain");
    argument = right;
    CHECK(first.y.is_unchanged());
  };
  convprimChainLayer_t& end = chain.arguments.back();
  refuses(end.y, nullptr, "in layers[2], y is null");
  refuses(end.w, nullptr, "in layers[2], w is null");
  refuses(end.data, nullptr, "in layers[2], data is null");
  refuses(end.fusion, nullptr, "in layers[2], fusion is null");
  refuses(end.reserved[8], 1, "reserved words must be 0");
  refuses(end.y, chain.x.data(), "layers[2].y and x are the same pointer");
  refuses(end.y, first.y.data(), "in layers[2], layers[0].y and y are the same pointer");
  refuses(last.data.z, first.y.data(), "in layers[2], layers[0].y and z are the same pointer");
  refuses(chain.arguments[1].yDesc, first.w.descriptor(), "in layers[1], y is 4x4x1x1");
  expect_refusal(chain.run(0), CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, "chain.separate needs a workspace", "a chain");
  expect_refusal(convprimChainedConvolution(device, chain.x.descriptor(), chain.x.data(), 0, &end, nullptr, 0),
                 CONVPRIM_STATUS_BAD_PARAM, "layerCount is 0", "a chain");
  ok(convprimSetConvolutionKernel(first.conv, "chain.pointwise"));
  expect_refusal(chain.run(bytes), CONVPRIM_STATUS_NOT_SUPPORTED, "no candidate for this chain", "a chain");
  ok(convprimSetFusionPreactivation(last.fusion, last.y.descriptor()));
  expect_refusal(chain.run(bytes), CONVPRIM_STATUS_NOT_SUPPORTED, "in layers[2], fusion has more than", "a chain");
  CHECK(first.y.is_unchanged());
}
