// oneDNN as the peer of the host device. It is handed the same plain tensors. It may work in layouts of its own, and
// then the reorders are part of its time; making primitives and their buffers is not.
#include <omp.h>

#include <algorithm>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <stdexcept>

#include "peer.h"

namespace bench {
namespace {

using dnnl::memory;

// x, w and y, and which of them a pass reads first and second, and writes.
enum Part { kX, kW, kY, kParts };
using Layouts = std::array<memory::desc, kParts>;
constexpr Part kPartsOf[][kParts] = {{kX, kW, kY}, {kW, kY, kX}, {kX, kY, kW}};
constexpr int kArgumentsOf[][kParts] = {{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST},
                                        {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST},
                                        {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST}};

Layouts plain_layouts(const ConvolutionProblem& problem) {
  constexpr memory::data_type kTypes[] = {memory::data_type::f32, memory::data_type::f64, memory::data_type::f16,
                                          memory::data_type::bf16};
  const Layer& layer = problem.layer;
  auto describe = [&](Sizes dims, int64_t groups) {
    Sizes strides = packed_strides(dims, problem.configuration.layout);
    if (groups > 1) {
      dims[0] /= groups;
      strides.insert(strides.begin(), dims[0] * strides[0]);
      dims.insert(dims.begin(), groups);
    }
    return memory::desc(dims, kTypes[problem.configuration.type], strides);
  };
  return {describe(layer.x, 1), describe(layer.w, layer.groups), describe(layer.y, 1)};
}

// Empty if oneDNN does not take these layouts.
dnnl::primitive_desc describe_primitive(const dnnl::engine& engine, const ConvolutionProblem& problem,
                                        const Layouts& layouts) {
  const Layer& layer = problem.layer;
  const auto& [x, w, y] = layouts;
  Sizes gaps = layer.dilation;
  for (int64_t& gap : gaps) --gap;
  constexpr auto kAlgorithm = dnnl::algorithm::convolution_auto;
  dnnl::convolution_forward::primitive_desc forward(engine, dnnl::prop_kind::forward_training, kAlgorithm, x, w, y,
                                                    layer.stride, gaps, layer.pad_before, layer.pad_after, {}, true);
  if (problem.pass == CONVPRIM_PASS_FORWARD || !forward) return forward;
  if (problem.pass == CONVPRIM_PASS_BACKWARD_DATA)
    return dnnl::convolution_backward_data::primitive_desc(engine, kAlgorithm, x, w, y, layer.stride, gaps,
                                                           layer.pad_before, layer.pad_after, forward, {}, true);
  return dnnl::convolution_backward_weights::primitive_desc(engine, kAlgorithm, x, w, y, layer.stride, gaps,
                                                            layer.pad_before, layer.pad_after, forward, {}, true);
}

// A convolution and the reorders round it.
class Sequence {
 public:
  Sequence(const dnnl::engine& engine, convprimPass_t pass, const dnnl::primitive_desc& description,
           const Layouts& plain)
      : stream_(engine), pass_(pass), convolution_(description) {
    for (const Part part : {kX, kW, kY}) {
      const memory::desc own = description.query_md(dnnl::query::exec_arg_md, kArgumentsOf[pass][part]);
      plain_[part] = own_[part] = memory(plain[part], engine, DNNL_MEMORY_NONE);
      if (own != plain[part]) {
        own_[part] = memory(own, engine);
        reorders_[part] = part == kPartsOf[pass][2] ? dnnl::reorder(own_[part], plain_[part])
                                                    : dnnl::reorder(plain_[part], own_[part]);
      }
      arguments_[kArgumentsOf[pass][part]] = own_[part];
    }
  }

  void run(const Buffers& buffers) {
    for (const int input : {0, 1}) {
      const Part part = kPartsOf[pass_][input];
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): oneDNN has no read-only memory
      plain_[part].set_data_handle(const_cast<void*>(buffers.inputs.at(input)));
      if (reorders_[part]) reorders_[part].execute(stream_, plain_[part], own_[part]);
    }
    const Part output = kPartsOf[pass_][2];
    plain_[output].set_data_handle(buffers.output);
    convolution_.execute(stream_, arguments_);
    if (reorders_[output]) reorders_[output].execute(stream_, own_[output], plain_[output]);
    stream_.wait();
  }

 private:
  dnnl::stream stream_;
  convprimPass_t pass_;
  dnnl::primitive convolution_;
  std::array<memory, kParts> plain_, own_;
  std::array<dnnl::reorder, kParts> reorders_;
  std::unordered_map<int, memory> arguments_;
};

// The 8-bit copies of a set's tensors are made before the timing. The filter's reorder is timed, as in Sequence.
class QuantizedSequence {
 public:
  QuantizedSequence(const dnnl::engine& engine, const QuantizedProblem& problem)
      : engine_(engine), stream_(engine), real_(plain_layouts(problem.real)), scale_(floats(1, float(problem.scale))) {
    const Layer& layer = problem.real.layer;
    const auto data = problem.data == CONVPRIM_DATA_UINT8 ? memory::data_type::u8 : memory::data_type::s8;
    for (const Part part : {kX, kW, kY})
      plain_[part] = {real_[part].get_dims(), part == kW ? memory::data_type::s8 : data, real_[part].get_strides()};
    dnnl::primitive_attr attributes;
    attributes.set_scales_mask(DNNL_ARG_WEIGHTS, layer.groups > 1 ? 3 : 1);
    dnnl::post_ops relu;
    relu.append_eltwise(dnnl::algorithm::eltwise_relu, 0, 0);
    attributes.set_post_ops(relu);
    Sizes gaps = layer.dilation;
    for (int64_t& gap : gaps) --gap;
    const memory bias = floats(layer.y[1], 0);
    const dnnl::convolution_forward::primitive_desc description(
        engine, dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct, plain_[kX],
        {plain_[kW].get_dims(), memory::data_type::s8, memory::format_tag::any}, bias.get_desc(), plain_[kY],
        layer.stride, gaps, layer.pad_before, layer.pad_after, attributes);
    kernel = description.impl_info_str();
    convolution_ = dnnl::convolution_forward(description);
    arguments_ = {
        {DNNL_ARG_WEIGHTS, memory(description.weights_desc(), engine)},
        {DNNL_ARG_BIAS, bias},
        {DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, floats(layer.y[1], float(problem.scale) * problem.filter_scale)}};
    pack_ = dnnl::reorder(memory(plain_[kW], engine), arguments_[DNNL_ARG_WEIGHTS]);
  }

  void prepare(const Buffers& buffers) {
    std::array<memory, kParts>& own = sets_[buffers.output];
    for (const Part part : {kX, kW, kY}) own[part] = memory(plain_[part], engine_);
    for (const Part part : {kX, kW}) {
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): oneDNN has no read-only memory
      convert({real_[part], engine_, const_cast<void*>(buffers.inputs.at(part))}, own[part], DNNL_ARG_DST);
    }
  }

  void run(const Buffers& buffers) {
    std::array<memory, kParts>& own = sets_.at(buffers.output);
    pack_.execute(stream_, own[kW], arguments_[DNNL_ARG_WEIGHTS]);
    arguments_[DNNL_ARG_SRC] = own[kX];
    arguments_[DNNL_ARG_DST] = own[kY];
    convolution_.execute(stream_, arguments_);
    stream_.wait();
  }

  void decode(const Buffers& buffers) {
    convert(sets_.at(buffers.output)[kY], {real_[kY], engine_, buffers.output}, DNNL_ARG_SRC);
  }

  std::string kernel;

 private:
  memory floats(int64_t count, float value) const {
    memory values({{count}, memory::data_type::f32, memory::format_tag::a}, engine_);
    std::fill_n(static_cast<float*>(values.get_data_handle()), count, value);
    return values;
  }

  // `scaled` is the side that has 8 bits.
  void convert(const memory& from, const memory& to, int scaled) {
    dnnl::primitive_attr attributes;
    attributes.set_scales_mask(scaled, 0);
    dnnl::reorder(from, to, attributes)
        .execute(stream_, {{DNNL_ARG_SRC, from}, {DNNL_ARG_DST, to}, {DNNL_ARG_ATTR_SCALES | scaled, scale_}});
    stream_.wait();
  }

  dnnl::engine engine_;
  dnnl::stream stream_;
  Layouts real_, plain_;
  memory scale_;
  dnnl::primitive convolution_;
  dnnl::reorder pack_;
  std::unordered_map<int, memory> arguments_;
  std::map<void*, std::array<memory, kParts>> sets_;
};

class OnednnPeer final : public Peer {
 public:
  std::string name() const override {
    const dnnl_version_t* version = dnnl_version();
    return "oneDNN " + std::to_string(version->major) + "." + std::to_string(version->minor) + "." +
           std::to_string(version->patch);
  }

  // Its own choice of all three layouts, of the filter's alone, and of none. Its reference loops are a last resort.
  std::vector<Candidate> candidates(const ConvolutionProblem& problem, const Buffers& /*buffers*/,
                                    double /*seconds*/) override try {
    std::vector<Candidate> list;
    if (problem.layer.flipped) return list;
    const Layouts plain = plain_layouts(problem);
    for (const std::vector<Part>& free : {std::vector{kX, kW, kY}, std::vector{kW}, std::vector<Part>{}}) {
      Layouts layouts = plain;
      for (const Part part : free)
        layouts[part] = memory::desc(plain[part].get_dims(), plain[part].get_data_type(), memory::format_tag::any);
      const dnnl::primitive_desc description = describe_primitive(engine_, problem, layouts);
      if (!description) continue;
      const bool reorders_image =
          description.query_md(dnnl::query::exec_arg_md, kArgumentsOf[problem.pass][kX]) != plain[kX] ||
          description.query_md(dnnl::query::exec_arg_md, kArgumentsOf[problem.pass][kY]) != plain[kY];
      const std::string kernel = description.impl_info_str() + std::string(reorders_image ? "+reorders" : "");
      auto is_same = [&](const Candidate& other) { return other.kernel == kernel; };
      const bool is_reference = kernel.find("ref:") != std::string::npos;  // alone, or inside another kernel
      if (std::any_of(list.begin(), list.end(), is_same) || (!list.empty() && is_reference)) continue;
      auto sequence = std::make_shared<Sequence>(engine_, problem.pass, description, plain);
      list.push_back({kernel, NAN, 0, [sequence](const Buffers& buffers) { sequence->run(buffers); }});
    }
    return list;
  } catch (const dnnl::error& error) {
    throw std::runtime_error(std::string("oneDNN: ") + error.what());
  }

  std::vector<Candidate> quantized_candidates(const QuantizedProblem& problem) override try {
    if (problem.filter != CONVPRIM_DATA_INT8 || problem.real.layer.flipped) return {};
    const auto sequence = std::make_shared<QuantizedSequence>(engine_, problem);
    return {{sequence->kernel, NAN, 0, [sequence](const Buffers& buffers) { sequence->run(buffers); },
             [sequence](const Buffers& buffers) { sequence->prepare(buffers); },
             [sequence](const Buffers& buffers) { sequence->decode(buffers); }}};
  } catch (const dnnl::error& error) {
    throw std::runtime_error(std::string("oneDNN: ") + error.what());
  }

 private:
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
};

}  // namespace
}  // namespace bench

bench::Peer* convprim_bench_make_peer(convprimHandle_t handle) {
  int device = 0, threads = 0;
  bench::check(convprimGetDevice(handle, &device));
  if (device != CONVPRIM_DEVICE_HOST) throw std::runtime_error("oneDNN is a peer of the host: add --device host");
  bench::check(convprimGetHostThreads(handle, &threads));
  omp_set_num_threads(threads);
  // oneDNN's idle threads spin, so both sides run on them.
  auto on_openmp = [](void* /*pool*/, int64_t count, void (*run)(int64_t, int64_t, void*), void* work) {
#pragma omp parallel for schedule(static, 1)
    for (int64_t share = 0; share < count; ++share) run(share, share + 1, work);
  };
  bench::check(convprimSetHostThreadPool(on_openmp, nullptr));
  return new bench::OnednnPeer;
}
