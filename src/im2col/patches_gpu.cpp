// im2col.patches: layers of few channels whose windows tile the image, as in a patch embedding. The lowered matrix
// then holds each element once, so a plain copy makes it or undoes it, and the product is a 1x1 layer.
#include <algorithm>
#include <utility>

#include "core/compose.h"
#include "core/keep_better.h"
#include "transform/transform.h"

namespace convprim::im2col {
namespace {

// Copies between an image and its matrix, whose columns have the filter's order.
class Patches {
 public:
  Patches(const Problem& problem, const Tensor& matrix, bool has_channels_last) {
    const Tensor& x = problem.x;
    const int64_t channels = problem.channels(), height = problem.axes[1].taps, width = problem.axes[2].taps;
    // A tensor has too few axes for all six. Either a window's row is one run, or each channel is a copy of its own.
    const int64_t run = has_channels_last ? width * channels : width;
    copies_ = has_channels_last ? 1 : channels;
    image_ = {x.type,
              {x.dims[kN], problem.axes[1].output, height, problem.axes[2].output, run},
              {x.strides[kN], height * x.strides[kH], x.strides[kH], width * x.strides[kW],
               has_channels_last ? 1 : x.strides[kW]}};
    matrix_ = image_;
    const int64_t strides[] = {matrix.strides[kN], matrix.strides[kH], run, matrix.strides[kW], 1};
    for (int dim = 0; dim < kRank; ++dim) {
      matrix_.strides[dim] = image_.dims[dim] > 1 ? strides[dim] : 0;
      if (image_.dims[dim] == 1) image_.strides[dim] = 0;
    }
    image_step_ = x.strides[kC] * element_bytes(x.type);
    matrix_step_ = height * width * element_bytes(x.type);
  }

  int64_t copies() const { return copies_; }
  bool moves_vectors() const { return image_.has_runs(kW, kVectorBytes / element_bytes(image_.type)); }

  void gather(Context& context, const void* image, char* matrix) const {
    for (int64_t i = 0; i < copies_; ++i)
      convert(context, image_, static_cast<const char*>(image) + i * image_step_, matrix_, matrix + i * matrix_step_);
  }
  void scatter(Context& context, const char* matrix, void* image) const {
    for (int64_t i = 0; i < copies_; ++i)
      convert(context, matrix_, matrix + i * matrix_step_, image_, static_cast<char*>(image) + i * image_step_);
  }

 private:
  Tensor image_, matrix_;
  int64_t copies_, image_step_, matrix_step_;
};

// Writes a channel's scale or bias, as a float, for each column of the matrix. `columns` is one packed filter.
const void* spread_term(Context& context, Tensor columns, DataType type, int64_t stride, const void* from, char* to) {
  if (from == nullptr) return nullptr;
  columns.type = DataType::kFloat;
  Tensor given = columns;
  given.type = type;
  std::fill_n(given.strides, kRank, 0);
  given.strides[kC] = columns.dims[kC] > 1 ? stride : 0;
  convert(context, given, from, columns, to);
  return to;
}

Refusal check_layer(const Problem& problem) {
  constexpr int64_t kMostChannels = 8, kLeastColumns = 32;
  for (const Axis& axis : problem.axes) {
    const bool covers = axis.output * axis.taps == axis.input ||
                        (axis.output * axis.taps < axis.input && problem.pass != Pass::kBackwardData);
    if (axis.pad > 0 || axis.dilation > 1 || (axis.stride != axis.taps && axis.output > 1) || !covers)
      return "needs windows that tile the image";
  }
  if (problem.groups > 1 || problem.x.dims[kD] > 1 || problem.channels() > kMostChannels ||
      problem.channels() * problem.taps() < kLeastColumns)
    return "needs one group of up to 8 channels, two axes at most, and windows of 32 elements or more";
  return nullptr;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr double kVectorCost = 1.15, kElementCost = 1.6;  // of the time that a copy's bytes take
  const Problem& given = request.problem;
  if (const Refusal refusal = check_layer(given)) return refusal;
  const bool has_channels_last = given.w.is_packed(Layout::kChannelsLast) && given.x.has_unit_stride(kC) &&
                                 given.x.strides[kW] == given.channels();
  if (!has_channels_last && !given.w.is_packed(Layout::kChannelsFirst))
    return "needs a packed filter, which has its channels last only if x does";
  const Layout order = has_channels_last ? Layout::kChannelsLast : Layout::kChannelsFirst;

  Problem problem = given;
  const int64_t columns = given.channels() * given.taps();
  problem.w = Tensor{given.w.type, {given.filters(), columns, 1, 1, 1}}.packed(Layout::kChannelsLast);
  problem.x = given.y;
  problem.x.dims[kC] = columns;
  problem.x = problem.x.packed(Layout::kChannelsLast);
  for (Axis& axis : problem.axes) axis = {axis.output, axis.output};
  const Patches patches(given, problem.x, has_channels_last);
  Tensor window = given.w;
  window.dims[kN] = 1;
  window = window.packed(order);

  const bool backward = given.pass == Pass::kBackwardData;
  StepCosts costs;
  costs.workspace.add(problem.x.bytes());
  const size_t terms_at = costs.workspace.add(backward ? 2 * columns * sizeof(float) : 0);
  const double bytes = 2 * (patches.moves_vectors() ? kVectorCost : kElementCost) * double(problem.x.bytes());
  for (int64_t i = patches.copies() * (backward && request.epilogue.has_residual ? 2 : 1); i > 0; --i)
    costs.add_pass(request.device, size_t(bytes) / patches.copies());
  Request inner = costs.inner(request, problem);
  inner.alignment.x = kVectorBytes;
  inner.prepares_filter = false;
  std::vector<Plan> offered;
  for (const char* name : {"implicit_gemm.hopper", "implicit_gemm.hopper_filter", "implicit_gemm.hopper_tf32",
                           "implicit_gemm.float_data", "implicit_gemm.float_filter", "implicit_gemm.ampere"})
    solver_named(name).plan(inner, offered);
  std::optional<Plan> best = best_of(std::move(offered), inner.workspace_limit);
  if (!best) return "has no kernel for the product";

  best->variant = "";
  plans.push_back(std::move(*best));
  compose(plans, plans.size() - 1, costs,
          [=](const Buffers& buffers, Buffers& step, const RunPlan& multiply, Context& context) {
            char* const matrix = buffers.workspace;
            step.x = matrix;
            if (!backward) {
              patches.gather(context, buffers.x, matrix);
              return multiply(step, context);
            }
            Epilogue<double>& epilogue = step.epilogue;
            if (epilogue.residual != nullptr) patches.gather(context, std::exchange(epilogue.residual, matrix), matrix);
            char* const terms = buffers.workspace + terms_at;
            epilogue.scale = spread_term(context, window, DataType::kFloat, 1, epilogue.scale, terms);
            epilogue.bias = spread_term(context, window, epilogue.bias_is_float ? DataType::kFloat : window.type,
                                        epilogue.bias_stride, epilogue.bias, terms + columns * sizeof(float));
            epilogue.bias_stride = 1;
            epilogue.bias_is_float = true;
            multiply(step, context);
            patches.scatter(context, matrix, buffers.x);
          });
  return nullptr;
}

const Registration kRegistration({"im2col.patches", Algorithm::kIm2col, Processor::kGpu, plan,
                                  kSm80 | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::im2col
