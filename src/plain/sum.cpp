#include "plain/sum.h"

#include <algorithm>
#include <iterator>
#include <numeric>

namespace convprim {
namespace {

SumIndex channel_index(int64_t count, int64_t signal_stride, int64_t weight_stride) {
  SumIndex index;
  index.weights = index.limit = count;
  index.signal_stride = index.signal_step = signal_stride;
  index.weight_stride = index.weight_step = weight_stride;
  return index;
}

// Backward-data counts its weights from the last tap, so that they too move forward through the signal.
SumIndex spatial_index(const Problem& problem, int dim) {
  const Axis& axis = problem.axes[dim - kD];
  const bool slides_output = problem.pass == Pass::kBackwardFilter, transposed = problem.pass == Pass::kBackwardData;
  const int64_t step = slides_output ? axis.stride : axis.dilation, spacing = transposed ? axis.stride : 1;
  const int64_t period = spacing / std::gcd(spacing, step);
  SumIndex index;
  index.dim = dim;
  index.output_step = transposed ? 1 : slides_output ? axis.dilation : axis.stride;
  index.shift = transposed ? axis.pad - (axis.reach() - 1) : -axis.pad;
  // Coordinates count from the lowest address, which in a flipped dw is the last tap.
  if (problem.output().strides[dim] < 0) {
    index.shift += axis.reach() - 1;
    index.output_step = -index.output_step;
  }
  index.weights = slides_output ? axis.output : axis.taps;
  index.limit = transposed ? (axis.output - 1) * axis.stride + 1 : axis.input;
  index.step = WideDivisor(step);
  index.spacing = WideDivisor(spacing);
  index.period = WideDivisor(std::min(period, index.weights));
  index.signal_stride = (transposed ? problem.y : problem.x).strides[dim];
  index.weight_stride = (slides_output ? problem.y : problem.w).strides[dim] * (transposed ? -1 : 1);
  if (period < index.weights) {
    index.signal_step = step / std::gcd(spacing, step) * index.signal_stride;
    index.weight_step = period * index.weight_stride;
  }
  return index;
}

// The innermost index should be long enough to pay for its loop, and then have its terms close together.
bool is_better_inside(const SumIndex& a, const SumIndex& b) {
  constexpr int64_t kLongEnough = 16;
  auto key = [&](const SumIndex& index) {
    return std::pair(-std::min(index.weights / index.period.value, kLongEnough), index.signal_step);
  };
  return key(a) < key(b);
}

}  // namespace

PlainSum::PlainSum(const Problem& problem)
    : pass(problem.pass), type(problem.type()), merged_groups_(problem.merged_groups) {
  const Tensor &x = problem.x, &w = problem.w, &y = problem.y;
  const int64_t channels = problem.group_channels() / problem.merged_groups;
  const int64_t filters = problem.group_filters() / problem.merged_groups;
  for (int dim = kD; dim <= kW; ++dim) indices[dim - kD] = spatial_index(problem, dim);
  SumIndex& last = indices[kSpatialRank];
  if (pass == Pass::kBackwardFilter) {
    last = channel_index(problem.batch(), x.strides[kN], y.strides[kN]);
    channel_dim_ = kN;
    group_outputs_ = WideDivisor(problem.group_filters());
    signal_other_stride_ = x.strides[kC];
    signal_group_stride_ = problem.group_channels() * x.strides[kC];
    weight_group_stride_ = problem.group_filters() * y.strides[kC];
    weight_member_stride_ = y.strides[kC];
  } else {
    const bool forward = pass == Pass::kForward;
    const Tensor& read = forward ? x : y;
    last = channel_index(forward ? channels : filters, read.strides[kC], w.strides[forward ? kC : kN]);
    group_outputs_ = WideDivisor(forward ? filters : channels);
    signal_other_stride_ = read.strides[kN];
    signal_group_stride_ = last.weights * read.strides[kC];
    weight_origin_ = forward ? 0 : w.offset(0, 0, w.dims[kD] - 1, w.dims[kH] - 1, w.dims[kW] - 1);
    weight_group_stride_ = filters * w.strides[kN];
    weight_member_stride_ = w.strides[forward ? kN : kC];
    weight_block_stride_ = channels * w.strides[kC];
  }
  std::stable_sort(std::begin(indices), std::end(indices), is_better_inside);

  const Tensor& output = problem.output();
  for (int dim = 0; dim < kRank; ++dim) {
    axes_[dim] = {dim, WideDivisor(std::max<int64_t>(std::abs(output.strides[dim]), 1)), output.dims[dim] - 1};
    if (output.strides[dim] < 0) lowest_offset_ += axes_[dim].last * output.strides[dim];
  }
  std::stable_sort(std::begin(axes_), std::end(axes_),
                   [](const OutputAxis& a, const OutputAxis& b) { return a.stride.value > b.stride.value; });
  for (int level = kRank - 1; level > 0; --level)
    axes_[level - 1].inner_span = axes_[level].inner_span + axes_[level].last * axes_[level].stride.value;
}

PlainSum PlainSum::on(const Buffers& buffers) const {
  PlainSum sum = *this;
  sum.signal = pass == Pass::kBackwardData ? buffers.y : buffers.x;
  sum.weights = pass == Pass::kBackwardFilter ? buffers.y : buffers.w;
  return sum;
}

}  // namespace convprim
