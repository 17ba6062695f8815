// convprimChainedConvolution as an operator, for two or three layers.
#include "fused_call.h"

namespace convprim::pytorch::fused {
namespace {

// The lists have each layer's numbers in turn. `terms` has the scales and the biases, and `places` says where each
// layer's two lie in it, or has -1. It returns the last output, and then the first if that is wanted. They
// are written to `last` and `first` where those are defined, and each may be its own residual.
Tensors chain(const Tensor& first, const Tensor& last, const Tensor& input, const Tensor& w, const Tensor& second_w,
              const Optional& third_w, const Ints& sizes, bool channels_last, const Ints& geometries,
              const Tensors& terms, const Ints& places, const Ints& activations, const std::vector<double>& parameters,
              const Optional& first_z, const Optional& z, bool wants_first, int64_t input_activation,
              double input_parameter) {
  const size_t count = third_w ? 3 : 2;
  if (sizes.size() != count * input.rank() || places.size() != 2 * count || activations.size() != count ||
      parameters.size() != count || *std::max_element(places.begin(), places.end()) >= int64_t(terms.size()))
    refuse("the lists do not fit the number of layers");
  auto term = [&](size_t place) { return places[place] < 0 ? Optional() : terms[places[place]]; };
  Tensors results;
  std::vector<Call> calls;
  std::vector<TensorDescriptor> descriptors;
  std::vector<convprimChainLayer_t> layers(count);
  calls.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    auto own = [&](const Ints& list) {
      const auto length = int64_t(list.size() / count);
      return Ints(list.begin() + int64_t(i) * length, list.begin() + int64_t(i + 1) * length);
    };
    const bool is_last = i + 1 == count;
    const Tensor& filter = i == 0 ? w : i == 1 ? second_w : *third_w;
    Call& call = calls.emplace_back(input, own(geometries));
    if (i == 0) call.set_input({}, {}, input_activation, input_parameter);
    call.set_terms(term(2 * i), term(2 * i + 1));
    call.set_residual(is_last ? z : i == 0 ? first_z : Optional());
    check(convprimSetFusionActivation(call.fusion, describe_activation(activations[i], parameters[i])));

    const Ints size = own(sizes);
    convprimChainLayer_t& layer = layers[i];
    layer.wDesc = descriptors.emplace_back(filter.descriptor());
    layer.yDesc = descriptors.emplace_back(input.descriptor(size, packed_strides(size, channels_last)));
    layer.conv = call.convolution;
    layer.fusion = call.fusion;
    layer.data = &call.data;
    layer.w = filter.data();
    if (!is_last && (i > 0 || !wants_first)) continue;
    const Tensor& given = is_last ? last : first;
    if (given && (given.sizes() != size || !given.is_packed(channels_last) || given.type() != input.type()))
      refuse("an output has another form than its layer gives");
    layer.y = results.insert(results.begin(), given ? given : input.new_empty(size, channels_last))->mutable_data();
  }

  convprimHandle_t handle = handle_for(input);
  const TensorDescriptor x = input.descriptor();
  auto query = [&] {
    int kernels = 0;
    return convprimListChainKernels(handle, x, input.data(), int(count), layers.data(), 1, &kernels, &last_kernel);
  };
  auto calling = [&](auto function) {
    return [&, function](const Workspace& workspace) {
      return function(handle, x, input.data(), int(count), layers.data(), workspace.data(), workspace.bytes());
    };
  };
  auto find = [&](const Workspace& workspace) {
    // The trials must not add to a residual.
    const Tensor spares[] = {first ? first.new_empty(first.sizes(), channels_last) : Tensor(),
                             last && z ? last.new_empty(last.sizes(), channels_last) : Tensor()};
    const std::vector<convprimChainLayer_t> own = layers;
    if (spares[0]) layers.front().y = spares[0].mutable_data();
    if (spares[1]) layers.back().y = spares[1].mutable_data();
    const convprimStatus_t status = calling(convprimFindChainKernel)(workspace);
    layers = own;
    return status;
  };
  choose_and_run(input, query, find, calling(convprimChainedConvolution));
  return results;
}

template <class Function>
struct ChainForms;
template <class... Arguments>
struct ChainForms<Tensors(const Tensor&, const Tensor&, Arguments...)> {
  static Tensors allocating(Arguments... given) { return chain({}, {}, given...); }
  static void into(const Optional& first, const Tensor& last, Arguments... given) {
    chain(first.value_or(Tensor()), last, given...);
  }

  static std::array<Operator, 2> define_both(const std::string& arguments) {
    return {define<allocating>(("fused_chain(" + arguments + ") -> Tensor[]").c_str()),
            define<into>(("fused_chain_into(Tensor(a!)? first, Tensor(b!) last, " + arguments + ") -> ()").c_str())};
  }
};

const auto kChains = ChainForms<decltype(chain)>::define_both(
    "Tensor input, Tensor w, Tensor second_w, Tensor? third_w, SymInt[] sizes, bool channels_last, int[] geometries, "
    "Tensor[] terms, int[] places, int[] activations, float[] parameters, Tensor? first_z, Tensor? z, bool "
    "wants_first, int input_activation, float input_parameter");

}  // namespace
}  // namespace convprim::pytorch::fused
