// The layers round a convolution, whose limit is the speed of memory: activations, bias, conversions and pooling.
#include <algorithm>
#include <utility>

#include "row.h"

namespace bench {
namespace {

constexpr int kHeight = 3, kWidth = 4;  // in an Index

using Run = std::function<convprimStatus_t(convprimHandle_t, const Buffers&)>;
// The value of one output, from read(input, index).
using Read = std::function<double(int, const Index&)>;
using Formula = std::function<double(const Index&, const Read&)>;

struct Shape {
  const char* name;
  Sizes dims;
};

class RowMaker {
 public:
  RowMaker(std::vector<Row>& rows, const char* family, const Shape& shape, const Configuration& configuration)
      : rows_(rows), family_(family), shape_(shape), configuration_(configuration) {}

  const Sizes& dims() const { return shape_.dims; }
  const Configuration& configuration() const { return configuration_; }
  Tensor tensor(const Sizes& dims) const { return make_tensor(dims, configuration_); }

  void add(const char* pass, const std::vector<Sizes>& inputs, const Sizes& output, const Run& run,
           const Formula& formula, const std::optional<Configuration>& converted = {}, size_t most_samples = 512) {
    const Configuration from = configuration_, to = converted.value_or(from);
    Row& row = rows_.emplace_back(Row{family_, shape_.name, pass, from});
    row.usual_configuration =
        from.math == CONVPRIM_MATH_DEFAULT && (from.type == CONVPRIM_DATA_BFLOAT16 || from.type == CONVPRIM_DATA_FLOAT);
    std::vector<Operand> operands;
    for (const Sizes& dims : inputs) {
      row.input_elements.push_back(product(dims));
      operands.push_back(packed_operand(dims, from.layout));
    }
    row.output_elements = product(output);
    row.output_type = to.type;
    row.candidates = [run](Device& device, const Options& /*options*/) {
      return std::vector<Candidate>{
          {"-", NAN, 0, [run, handle = device.handle()](const Buffers& buffers) { check(run(handle, buffers)); }}};
    };
    row.expected = [=](Device& device, const Buffers& buffers) {
      const Operand written = packed_operand(output, to.layout);
      std::vector<Index> indices = sample_indices(written, 1);
      indices.resize(most_samples);
      // A formula reads the same elements whatever their values, so one round finds them and the next uses them.
      std::vector<Sizes> offsets(operands.size());
      for (const Index& index : indices)
        formula(index, [&](int input, const Index& at) {
          offsets[input].push_back(operands[input].offset(at));
          return 0;
        });
      std::vector<std::vector<double>> values;
      values.reserve(operands.size());
      for (size_t i = 0; i < operands.size(); ++i)
        values.push_back(gather_all(device, from.type, buffers.inputs.at(i), offsets[i]));
      Samples samples;
      std::vector<size_t> used(operands.size());
      for (const Index& index : indices) {
        samples.offsets.push_back(written.offset(index));
        samples.values.push_back(formula(index, [&](int input, const Index&) { return values[input][used[input]++]; }));
      }
      return samples;
    };
  }

 private:
  std::vector<Row>& rows_;
  const char* family_;
  Shape shape_;
  Configuration configuration_;
};

void add_activation_rows(RowMaker& maker, bool gelu) {
  const Sizes& dims = maker.dims();
  const Tensor all = maker.tensor(dims);
  const auto activation = make_owned(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor);
  check(
      convprimSetActivationDescriptor(activation.get(), gelu ? CONVPRIM_ACTIVATION_GELU : CONVPRIM_ACTIVATION_RELU, 0));
  auto gate = [gelu](double x) { return gelu ? std::erfc(-x / std::sqrt(2.0)) / 2 : x > 0 ? 1 : 0; };
  maker.add(
      gelu ? "gelu" : "relu", {dims}, dims,
      [=](convprimHandle_t handle, const Buffers& b) {
        return convprimActivationForward(handle, activation.get(), 1, all.get(), b.inputs[0], 0, all.get(), b.output);
      },
      [=](const Index& at, const Read& read) {
        const double x = read(0, at);
        return x * gate(x);
      });
  maker.add(
      gelu ? "gelu_backward" : "relu_backward", {dims, dims}, dims,
      [=](convprimHandle_t handle, const Buffers& b) {
        return convprimActivationBackward(handle, activation.get(), 1, all.get(), b.inputs[0], all.get(), b.inputs[1],
                                          0, all.get(), b.output);
      },
      [=](const Index& at, const Read& read) {
        const double x = read(1, at);
        return read(0, at) * (gate(x) + (gelu ? x * std::exp(-x * x / 2) / std::sqrt(2 * M_PI) : 0));
      });
}

void add_bias_rows(RowMaker& maker) {
  constexpr size_t kSummedSamples = 2;  // each reads a whole channel
  const Sizes dims = maker.dims(), channels{1, dims[1], 1, 1};
  const Tensor all = maker.tensor(dims), bias = maker.tensor(channels);
  // Timing repeats a call, so it cannot add in place. With beta = 0 the call only writes.
  maker.add(
      "bias", {channels}, dims,
      [=](convprimHandle_t handle, const Buffers& b) {
        return convprimAddBias(handle, 1, bias.get(), b.inputs[0], 0, all.get(), b.output);
      },
      [](const Index& at, const Read& read) {
        return read(0, {{0, at.at[1]}});
      });
  maker.add(
      "bias_backward", {dims}, channels,
      [=](convprimHandle_t handle, const Buffers& b) {
        return convprimBiasBackward(handle, 1, all.get(), b.inputs[0], 0, bias.get(), b.output);
      },
      [=](const Index& at, const Read& read) {
        double sum = 0;
        for (int64_t n = 0; n < dims[0]; ++n)
          for (int64_t h = 0; h < dims[2]; ++h)
            for (int64_t w = 0; w < dims[3]; ++w) sum += read(0, {{n, at.at[1], 0, h, w}});
        return sum;
      },
      {}, kSummedSamples);
}

// To the other layout; and from float to bfloat16, or from any other type to float.
void add_conversion_rows(RowMaker& maker) {
  const Configuration& from = maker.configuration();
  Configuration layout = from, type = from;
  layout.layout = from.layout == CONVPRIM_LAYOUT_NCHW ? CONVPRIM_LAYOUT_NHWC : CONVPRIM_LAYOUT_NCHW;
  type.type = from.type == CONVPRIM_DATA_FLOAT ? CONVPRIM_DATA_BFLOAT16 : CONVPRIM_DATA_FLOAT;
  for (const auto& [pass, to] : {std::pair("convert_layout", layout), std::pair("convert_type", type)}) {
    const Tensor x = maker.tensor(maker.dims()), y = make_tensor(maker.dims(), to);
    const bool rounds = element_bytes(to.type) < element_bytes(from.type);
    const int digits = to.type == CONVPRIM_DATA_BFLOAT16 ? 8 : 24;
    maker.add(
        pass, {maker.dims()}, maker.dims(),
        [=](convprimHandle_t handle, const Buffers& b) {
          return convprimTransformTensor(handle, 1, x.get(), b.inputs[0], 0, y.get(), b.output);
        },
        [=](const Index& at, const Read& read) {
          int exponent = 0;
          const double value = read(0, at), fraction = std::frexp(value, &exponent);
          return rounds ? std::ldexp(std::nearbyint(std::ldexp(fraction, digits)), exponent - digits) : value;
        },
        to);
  }
}

// A square window, in which padding is counted.
struct Pool {
  Shape shape;
  bool is_max;
  int64_t window, stride, pad;

  int64_t outputs(int axis) const { return (shape.dims[axis] + 2 * pad - window) / stride + 1; }

  // The pooled value of input `source`, and where the maximum lies.
  std::pair<double, Index> pool(const Index& output, const Read& read, int source) const {
    double result = is_max ? -double(INFINITY) : 0;
    Index at = output, winner{};
    for (int64_t tap = 0; tap < window * window; ++tap) {
      const int64_t h = at.at[kHeight] = output.at[kHeight] * stride - pad + tap / window;
      const int64_t w = at.at[kWidth] = output.at[kWidth] * stride - pad + tap % window;
      if (h < 0 || w < 0 || h >= shape.dims[2] || w >= shape.dims[3]) continue;
      const double value = read(source, at);
      if (!is_max) result += value / double(window * window);
      if (is_max && value > result) {
        result = value;
        winner = at;
      }
    }
    return {result, winner};
  }

  double gradient(const Index& input, const Read& read) const {
    const int64_t h = input.at[kHeight] + pad, w = input.at[kWidth] + pad;
    double sum = 0;
    for (int64_t p = std::min(h / stride, outputs(2) - 1); p >= 0 && p * stride + window > h; --p)
      for (int64_t q = std::min(w / stride, outputs(3) - 1); q >= 0 && q * stride + window > w; --q) {
        const Index output{{input.at[0], input.at[1], 0, p, q}}, winner = is_max ? pool(output, read, 1).second : input;
        const double dy = read(0, output) / double(is_max ? 1 : window * window);
        if (winner.at[kHeight] == input.at[kHeight] && winner.at[kWidth] == input.at[kWidth]) sum += dy;
      }
    return sum;
  }
};

void add_pooling_rows(RowMaker& maker, const Pool& pool) {
  const Sizes dims = maker.dims(), pooled{dims[0], dims[1], pool.outputs(2), pool.outputs(3)};
  const Sizes window(2, pool.window), stride(2, pool.stride), pad(2, pool.pad), ones(2, 1);
  const auto descriptor = make_owned(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor);
  check(convprimSetPoolingDescriptor(descriptor.get(),
                                     pool.is_max ? CONVPRIM_POOLING_MAX : CONVPRIM_POOLING_AVERAGE_INCLUDE_PADDING, 2,
                                     window.data(), pad.data(), pad.data(), stride.data(), ones.data(), 0));
  const Tensor x = maker.tensor(dims), y = maker.tensor(pooled);
  const size_t samples = pool.window > 16 ? 16 : 512;
  maker.add(
      "pool", {dims}, pooled,
      [=](convprimHandle_t handle, const Buffers& b) {
        return convprimPoolingForward(handle, descriptor.get(), 1, x.get(), b.inputs[0], 0, y.get(), b.output);
      },
      [=](const Index& at, const Read& read) { return pool.pool(at, read, 0).first; }, {}, samples);
  maker.add(
      "pool_backward", pool.is_max ? std::vector{pooled, dims} : std::vector<Sizes>{pooled}, dims,
      [=](convprimHandle_t handle, const Buffers& b) {
        return convprimPoolingBackward(handle, descriptor.get(), 1, y.get(), b.inputs[0], x.get(), b.inputs[1], 0,
                                       x.get(), b.output);
      },
      [=](const Index& at, const Read& read) { return pool.gradient(at, read); });
}

}  // namespace

std::vector<double> gather_all(Device& device, convprimDataType_t type, const void* data, const Sizes& offsets) {
  constexpr int64_t kAtATime = 16384;  // the most that a device gathers
  std::vector<double> values;
  for (auto next = offsets.begin(); next != offsets.end();) {
    const auto first = std::exchange(next, next + std::min<int64_t>(kAtATime, offsets.end() - next));
    const std::vector<double> part = device.gather(type, data, {first, next});
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

void add_memory_rows(std::vector<Row>& rows, int64_t batch) {
  auto batched = [&](Shape shape) {
    if (batch > 0) shape.dims[0] = batch;
    return shape;
  };
  const Shape activations[] = {{"resnet_256x56x56", {128, 256, 56, 56}}, {"resnet_1024x14x14", {256, 1024, 14, 14}}};
  const Pool pools[] = {{{"resnet_max_3x3_s2", {128, 64, 112, 112}}, true, 3, 2, 1},
                        {{"vgg_max_2x2_s2", {64, 128, 112, 112}}, true, 2, 2, 0},
                        {{"alexnet_max_3x3_s2", {256, 192, 27, 27}}, true, 3, 2, 0},
                        {{"yolo_max_5x5", {128, 256, 20, 20}}, true, 5, 1, 2},
                        {{"densenet_average_2x2_s2", {256, 256, 28, 28}}, false, 2, 2, 0},
                        {{"inception_average_3x3", {128, 288, 35, 35}}, false, 3, 1, 1},
                        {{"resnet_global_7x7", {512, 2048, 7, 7}}, false, 7, 1, 0},
                        {{"efficientnet_global_56x56", {128, 144, 56, 56}}, false, 56, 1, 0}};
  for (const Configuration& configuration : configurations()) {
    if (configuration.math != CONVPRIM_MATH_DEFAULT) continue;
    for (const Shape& shape : activations) {
      RowMaker maker(rows, "elementwise", batched(shape), configuration);
      for (const bool gelu : {false, true}) add_activation_rows(maker, gelu);
      add_bias_rows(maker);
      add_conversion_rows(maker);
    }
    for (const Pool& pool : pools) {
      RowMaker maker(rows, "pooling", batched(pool.shape), configuration);
      add_pooling_rows(maker, pool);
    }
  }
}

}  // namespace bench
