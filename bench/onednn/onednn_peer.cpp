// oneDNN as the peer of the host device. It is handed the same plain tensors. It may work in layouts of its own, and
// then the reorders are part of its time; making primitives and their buffers is not.
#include <omp.h>

#include <algorithm>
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
