// implicit_gemm.hopper_tf32: the plans of data_plan_gpu.cpp on floats, which it reads and writes with channels last.
#include <memory>

#include "core/compose.h"
#include "core/subsample.h"
#include "gpu/derived_filter.h"
#include "implicit_gemm/wgmma_shared/data_tiling.h"
#include "runtime/front.h"
#include "transform/short_planes.h"
#include "transform/transform.h"

namespace convprim::wgmma_shared {
namespace {

// A float as two channels of 16 bits.
Tensor in_words(Tensor tensor) {
  tensor.type = DataType::kBfloat16;
  tensor.dims[kC] *= 2;
  for (const int dim : {kN, kD, kH, kW}) tensor.strides[dim] *= 2;
  return tensor;
}

bool floats_suit_tma(const Tensor& tensor, int alignment) {
  return tensor.strides[kC] == 1 && suits_tma(in_words(tensor), alignment);
}

double copy_microseconds(const Tensor& given, const DeviceFacts& device) {
  // Fitted on an H100: the bytes of traffic that cost as much as one byte of a copy. It moves vectors, or
  // tiles of single elements, which may skip pixels.
  constexpr double kCopyCost = 2.05, kSkippingCost = 4.81, kCopyMicroseconds = 1.07, kTileCost = 2.5,
                   kTileMicroseconds = 1.72;
  const bool skips = given.pixel_stride() > 1 && !given.has_unit_stride(kC) && !given.has_unit_stride(kN);
  const bool moves_vectors = !skips && transposes_vectors(given);
  const double cost = moves_vectors ? kCopyCost : skips ? kSkippingCost : kTileCost;
  return (moves_vectors ? kCopyMicroseconds : kTileMicroseconds) + cost * double(given.bytes()) / device.bytes_per_us;
}

// An operand as the kernel needs it: the caller's own, or a channels-last copy in the workspace.
struct Copy {
  Tensor given, tensor;
  bool is_made;
  size_t offset = 0;

  // The copy has room for whole vectors of channels, and for a multiple of `lines` along its first axis. What lies in
  // that room is never loaded, or gives only sums that are never stored.
  Copy(const Tensor& given, bool suits, const DeviceFacts& device, StepCosts& costs, int lines = 1)
      : given(given), tensor(given), is_made(!suits) {
    if (suits) return;
    tensor.dims[kN] = round_up(given.dims[kN], lines);
    tensor.dims[kC] = round_up(given.dims[kC], kVectorBytes / int(sizeof(float)));
    tensor = tensor.packed(Layout::kChannelsLast);
    offset = costs.workspace.add(tensor.bytes());
    costs.microseconds += copy_microseconds(given, device);
    std::copy_n(given.dims, kRank, tensor.dims);
  }

  // Returns the operand's address.
  void* make(Context& context, const void* data, char* workspace) const {
    if (!is_made) return const_cast<void*>(data);
    convert(context, given, data, tensor, workspace + offset);
    return workspace + offset;
  }
};

// The filter with the channels of the output first, since wgmma cannot transpose floats.
Copy filter_of(const Request& request, StepCosts& costs) {
  Tensor w = request.problem.w;
  if (request.problem.pass == Pass::kBackwardData) {
    std::swap(w.dims[kN], w.dims[kC]);
    std::swap(w.strides[kN], w.strides[kC]);
  }
  const bool suits = floats_suit_tma(w, request.alignment.w) && w.is_flat_from(kD) && w.dims[kN] % kPairedRows == 0;
  return {w, suits, request.device, costs, kPairedRows};
}

// What all the plans of a request have in common.
struct FloatConvolution {
  Convolution convolution;  // its input and its filter are in words
  Tensor input;
  StepCosts costs;  // of the filter's copy
  Copy filter;

  explicit FloatConvolution(const Request& request)
      : convolution(describe(request)), input(convolution.input), filter(filter_of(request, costs)) {
    convolution.is_float = true;
    convolution.input = in_words(input);
    convolution.filter = in_words(filter.tensor);
    convolution.group_channels *= 2;
    convolution.plain.reset();
  }
};

void run(const Tiling& tiling, const FloatConvolution& floats, const Buffers& buffers, const void* filter,
         Context& context) {
  const Convolution& convolution = floats.convolution;
  const Pass pass = convolution.backward ? Pass::kBackwardData : Pass::kForward;
  DataParameters parameters = make_parameters(tiling, convolution);
  parameters.backward = false;  // the filter has been transposed
  parameters.pairs_filters = true;
  parameters.destination.data = buffers.output(pass);
  parameters.destination.epilogue = buffers.epilogue.as<float>();
  make_input_maps(parameters, tiling, convolution, buffers.input(pass));
  make_filter_maps(parameters, convolution, floats.filter.tensor, filter);
  parameters.lookahead = Lookahead(floats.filter.tensor, filter, convolution.output, buffers.epilogue);
  parameters.schedule.reversed = Front::reverses(context, buffers.input(pass), buffers.output(pass));
  launch_tf32_kernel(context, tiling.size, tiling.blocks, parameters);
}

// For an input that suits TMA, and a channels-last output whose pairs of channels are aligned.
Refusal plan_tiles(const Request& request, std::vector<Plan>& plans) {
  const auto floats = std::make_shared<const FloatConvolution>(request);
  const Convolution& convolution = floats->convolution;
  const size_t first = plans.size();
  WorkspaceLayout workspace;
  const DerivedFilter derived(request, floats->costs.workspace.bytes(), workspace);
  auto derive = [floats](const Buffers& buffers, char* to, Context& context) {
    floats->filter.make(context, buffers.w, to);
  };
  for (Tiling& tiling : tilings_of_any_type(convolution)) {
    tiling.input.tensor = floats->input;
    if (!make_tiling(tiling, convolution, request.device)) continue;
    const double microseconds =
        (derived.is_prepared() ? 0 : floats->costs.microseconds) + estimate(tiling, convolution, request.device);
    if (microseconds > request.microseconds_to_beat) continue;
    plans.push_back({name_of(tiling), microseconds, workspace.bytes(), workspace.bytes()});
    derived.attach(plans.back(), derive, [tiling, floats](const Buffers& buffers, const char* copy, Context& context) {
      run(tiling, *floats, buffers, floats->filter.is_made ? copy : static_cast<const char*>(buffers.w), context);
    });
  }
  return plans.size() == first ? "needs padding, dilation and stride within TMA's range" : nullptr;
}

// Other inputs and outputs pass through the workspace.
Refusal plan(const Request& request, std::vector<Plan>& plans) {
  Problem problem = request.problem;
  if (problem.math != Math::kTf32) return "needs TF32 to be allowed";
  // A tile then reads nothing of another group.
  const bool has_whole_groups = problem.pass == Pass::kForward && problem.is_pointwise() &&
                                problem.group_channels() % (kSlice / 2) == 0 &&
                                problem.group_filters() % kPairedRows == 0;
  if (problem.groups > 1 && !has_whole_groups)
    return "takes groups only in a forward 1x1 layer, with channels in multiples of 8 and filters of 16";
  if (const Refusal refusal = check_request(request)) return refusal;
  if (const Refusal refusal = refuse_strides(problem)) return refusal;
  const Pass pass = problem.pass;
  if (pass == Pass::kForward) subsample(problem.x, problem.axes);
  const Tensor& output = problem.output();
  const bool stores_pairs = output.has_unit_stride(kC) && output.dims[kC] % 2 == 0 &&
                            has_channel_vectors(in_words(output), request.alignment.output(pass), 4);
  StepCosts costs;
  const Copy in(problem.input(), floats_suit_tma(problem.input(), request.alignment.input(pass)), request.device,
                costs);
  const Copy out(output, stores_pairs, request.device, costs);
  if (out.is_made && request.epilogue.has_residual) costs.add_pass(request.device, 2 * output.bytes());
  if (costs.microseconds > request.microseconds_to_beat) return kOutrun;
  problem.input() = in.tensor;
  problem.output() = out.tensor;
  if (!problem.fits_32_bits()) return "needs 32-bit offsets";

  const size_t first = plans.size();
  const Refusal refusal = plan_tiles(costs.inner(request, problem), plans);
  if (!in.is_made && !out.is_made) return refusal;
  compose(plans, first, costs,
          [in, out, pass](const Buffers& given, Buffers& inner, const RunPlan& multiply, Context& context) {
            inner.input(pass) = in.make(context, given.input(pass), given.workspace);
            if (!out.is_made) return multiply(inner, context);
            if (given.epilogue.residual != nullptr)
              inner.epilogue.residual = out.make(context, given.epilogue.residual, given.workspace);
            inner.output(pass) = given.workspace + out.offset;
            multiply(inner, context);
            convert(context, out.tensor, inner.output(pass), out.given, given.output(pass));
          });
  return refusal;
}

const Registration kSolver({"implicit_gemm.hopper_tf32", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kDataPass | kHopper | kFloatData | kShortOffsets});

}  // namespace
}  // namespace convprim::wgmma_shared
