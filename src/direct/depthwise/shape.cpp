#include "direct/depthwise/shape.h"

#include <algorithm>
#include <numeric>

#include "core/phases.h"

namespace convprim::depthwise {
namespace {

constexpr Refusal kTooManyTaps = "has too many taps or stride phases";

// An axis as unit-stride phases in backward-data, and as its own one phase otherwise.
struct Phases {
  const Axis& axis;
  bool backward;

  int count() const { return backward ? int(axis.stride) : 1; }
  Phase operator[](int residue) const { return backward ? phase_of(axis, residue) : Phase{axis, 0, 1}; }
};

// How a strip and a segment step along an axis, so that the next output meets the same inputs at the next tap.
struct Sliding {
  int interleave = 1;  // outputs from one of a strip to the next
  int tap_step = 1;
  bool shares = true;  // if not, each tap is a segment

  Sliding(const Axis& axis, int strip) {
    constexpr double kMostWaste = 1.5;
    const int64_t common = std::gcd(axis.stride, axis.dilation), apart = axis.dilation / common;
    shares = double(round_up(axis.output, strip * apart)) <= kMostWaste * double(round_up(axis.output, strip));
    constexpr int kMostApart = 16;  // beyond this a unit is too long for shared memory
    shares = shares && apart <= kMostApart;
    if (shares) {
      interleave = int(apart);
      tap_step = int(axis.stride / common);
    }
  }
};

int chunk_elements(const Tensor& tensor, int alignment, int inner) {
  if (!tensor.has_unit_stride(inner)) return 1;
  int64_t chunk = std::gcd(int64_t(std::max(alignment / element_bytes(tensor.type), 1)), tensor.dims[inner]);
  for (int dim = 0; dim < kRank; ++dim)
    if (dim != inner) chunk = std::gcd(chunk, tensor.strides[dim]);
  return int(chunk);
}

// The axis along which strips save the most loads and waste the fewest outputs.
int choose_slide(const Shape& shape) {
  int best = kH;
  double least = 0;
  for (const int dim : {kH, kD, kW}) {
    const Axis axis = Phases{shape.problem.axes[dim - kD], shape.is_backward_data()}[0].axis;
    const Sliding sliding(axis, shape.strip);
    const bool is_band = shape.core == Core::kBanded && dim == kW;
    const int64_t cells = is_band ? ceil_div(axis.output, kOctet) : axis.output;
    const int64_t shared = is_band || !sliding.shares ? 1 : ceil_div(axis.taps, sliding.tap_step);
    const auto taps = double(std::clamp<int64_t>(shared, 1, kSegmentTaps));
    const double waste = double(round_up(cells, shape.strip * (is_band ? 1 : sliding.interleave))) / double(cells);
    const double cost = waste * (1 + 2 * (shape.strip + taps - 1) / (shape.strip * taps));
    constexpr double kClearlyBetter = 0.85;  // lanes along W are kinder to the banks of shared memory
    if (dim == kH || cost < kClearlyBetter * least) {
      best = dim;
      least = cost;
    }
  }
  return best;
}

// The scalar core is only a fallback for 16-bit data, and has one kernel for its backward-filter.
int most_segment_taps(const Shape& shape) {
  return shape.core == Core::kScalar && shape.bytes == 2 && shape.is_backward_filter() ? 3 : kSegmentTaps;
}

int round_lead(int64_t lead, int chunk) { return int(-floor_div<int64_t>(-lead, chunk) * chunk); }

Refusal describe_taps(Shape& shape, int dim) {
  const Phases phases{shape.problem.axes[dim - kD], shape.is_backward_data()};
  Extent& extent = shape.extents[dim];
  AxisTerms& list = shape.axes[dim - kD];
  list.phases = extent.out_cell = phases.count();
  int count = 0, first = INT32_MAX, last = INT32_MIN;  // the inputs that the first cell reads
  for (int residue = 0; residue < list.phases; ++residue) {
    const Phase phase = phases[residue];
    const Axis& axis = phase.axis;
    const Sliding sliding(phases[0].axis, shape.strip);
    const bool shares = dim == shape.slide && sliding.shares;
    const int step = shares ? sliding.tap_step : int(axis.taps);
    extent.in_cell = int(axis.stride);
    if (shares) {
      extent.interleave = sliding.interleave;
      shape.tap_step = int(step * phase.tap_step);
    }
    for (int start = 0; start < std::min<int64_t>(step, axis.taps); ++start) {
      int left = int(ceil_div(axis.taps - start, step));
      for (int tap = start; left > 0;) {
        if (count == kMostSegments) return kTooManyTaps;
        const int taps = ceil_div(left, ceil_div(left, most_segment_taps(shape)));
        list.terms[count++] = {int(axis.position(0, tap)), int(phase.first_tap + tap * phase.tap_step), taps, 0};
        tap += taps * step;
        left -= taps;
      }
    }
    list.ends[residue] = count;
    if (axis.taps == 0) continue;
    first = std::min(first, int(axis.position(0, 0)));
    last = std::max(last, int(axis.position(0, axis.taps - 1)));
  }
  extent.lead = round_lead(-first, dim == shape.order[0] ? shape.in_chunk : 1);
  extent.span = last + extent.lead + 1;
  for (int i = 0; i < count; ++i) list.terms[i].in += extent.lead;
  return nullptr;
}

// The columns of the banded core. Stride, dilation and padding all lie in the band matrices.
Refusal describe_band(Shape& shape) {
  const Axis& axis = shape.problem.axes[kW - kD];
  const bool backward = shape.is_backward_data();
  const int stride = int(axis.stride), pad = int(axis.pad), reach = int(axis.reach());
  const int first = backward ? -floor_div(reach - 1 - pad, stride) : -pad;
  const int last = backward ? (kOctet * stride - 1 + pad) / stride : (kOctet - 1) * stride - pad + reach - 1;
  auto windows = [&](int chunk) { return ceil_div(last + round_lead(-first, chunk) + 1, kWindow); };
  // Narrower chunks let the first window start nearer to the first tap.
  if (shape.in_chunk == kOctet && windows(kOctet / 2) < windows(kOctet)) shape.in_chunk = kOctet / 2;

  Extent& extent = shape.extents[kW];
  AxisTerms& list = shape.axes[kW - kD];
  list.phases = backward ? stride : 1;
  list.phase_out = kOctet;
  extent.out_cell = kOctet * list.phases;
  extent.in_cell = kOctet * (backward ? 1 : stride);
  extent.lead = round_lead(-first, shape.in_chunk);
  shape.band = {backward ? -stride : 1, backward ? 1 : -stride, int(axis.taps), windows(shape.in_chunk),
                Divisor(axis.dilation)};
  if (!shape.is_backward_filter() && shape.out.dims[kW] <= extent.out_cell) {
    // One cell is all there is, so windows over nothing but padding can go.
    extent.lead = std::min(extent.lead, 0);
    shape.band.windows = std::max(1, ceil_div(std::min(last + 1, extent.in_size) + extent.lead, kWindow));
  }
  extent.span = shape.band.windows * kWindow;
  if (int64_t(list.phases) * shape.band.windows > kMostSegments) return kTooManyTaps;
  for (int phase = 0, count = 0; phase < list.phases; list.ends[phase++] = count)
    for (int column = 0; column < extent.span; column += kWindow)
      list.terms[count++] = {column, 0, 1, (column - extent.lead) * shape.band.k_step + pad + phase * kOctet};
  return nullptr;
}

void describe_units(Shape& shape, int dim) {
  Extent& extent = shape.extents[dim];
  const int cells = dim == shape.slide ? shape.strip * extent.interleave : 1;
  extent.in_unit = cells * extent.in_cell;
  extent.out_unit = cells * extent.out_cell;
  extent.span += (cells - 1) * extent.in_cell;
  extent.units = ceil_div(extent.out_size, extent.out_unit);
  if (shape.pools && dim >= kH) extent.grain = 1 + extent.out_unit % 2;
  if (dim != shape.order[0]) return;
  extent.grain = std::max({extent.grain, shape.in_chunk / std::gcd(shape.in_chunk, extent.in_unit),
                           shape.out_chunk / std::gcd(shape.out_chunk, extent.out_unit)});
}

// Far from the limits of int, so that positions within a tile's halo are safe too.
bool has_modest_numbers(const Problem& problem) {
  constexpr int64_t kMostSize = 1 << 30, kMostStep = 1 << 16;
  for (const Tensor* tensor : {&problem.x, &problem.w, &problem.y})
    for (int dim = 0; dim < kRank; ++dim)
      if (tensor->dims[dim] > kMostSize || std::abs(tensor->strides[dim]) > INT32_MAX / element_bytes(tensor->type))
        return false;
  for (const Axis& axis : problem.axes)
    if (std::max({axis.reach(), axis.pad, axis.stride}) > kMostStep || axis.output * axis.stride > kMostSize)
      return false;
  return problem.w.span() <= kMostSize && problem.w.elements() <= kMostSize && problem.group_filters() <= kMostStep &&
         problem.taps() <= kMostStep;
}

}  // namespace

int Shape::longest_segment() const {
  const AxisTerms& list = axes[slide - kD];
  int longest = 1;
  for (int i = 0; i < list.count(); ++i) longest = std::max(longest, list.terms[i].taps);
  return longest;
}

Refusal describe(const Request& request, Core core, int strip, Shape& shape) {
  shape.pools = request.pooling != nullptr;
  Problem problem = shape.pools ? request.pooling->covered(request.problem) : request.problem;
  for (const int dim : {kH, kW}) problem.y.dims[dim] = problem.axes[dim - kD].output;
  if (!has_modest_numbers(problem)) return "needs sizes and strides well within 32 bits";
  shape.problem = problem;
  shape.core = core;
  shape.strip = strip;
  const bool backward = shape.is_backward_data();
  shape.in = backward ? problem.y : problem.x;
  shape.out = backward ? problem.x : problem.y;
  shape.in_alignment = backward ? request.alignment.y : request.alignment.x;
  shape.out_alignment = backward ? request.alignment.x : request.alignment.y;
  shape.w_alignment = request.alignment.w;
  shape.bytes = element_bytes(problem.type());
  shape.multiplier = int(problem.group_filters());
  constexpr int kOrders[2][kRank] = {{kW, kH, kD, kC, kN}, {kC, kW, kH, kD, kN}};
  std::copy_n(kOrders[int(layout_of(problem))], kRank, shape.order);
  shape.in_chunk = chunk_elements(shape.in, shape.in_alignment, shape.order[0]);
  shape.out_chunk = shape.pools ? 1 : chunk_elements(shape.out, shape.out_alignment, shape.order[0]);
  for (int dim = 0; dim < kRank; ++dim) {
    shape.extents[dim].in_size = int(shape.in.dims[dim]);
    shape.extents[dim].out_size = int(shape.out.dims[dim]);
  }

  Extent& channels = shape.extents[kC];
  if (core == Core::kDiagonal) {
    if (shape.multiplier > 1) return "needs one filter for each channel";
    channels.in_cell = channels.out_cell = kOctet;
  } else {
    (backward ? channels.in_cell : channels.out_cell) = shape.multiplier;
  }
  channels.span = channels.in_cell;

  if (backward && problem.axes[0].stride * problem.axes[1].stride * problem.axes[2].stride > kMostPhases)
    return kTooManyTaps;
  shape.slide = choose_slide(shape);
  for (const int dim : {kD, kH, kW})
    if (const Refusal refusal = core == Core::kBanded && dim == kW ? describe_band(shape) : describe_taps(shape, dim))
      return refusal;
  if (shape.multiplier > kMostSegments && backward) return kTooManyTaps;
  if (shape.segment_count() > kMostSegments) return kTooManyTaps;
  for (int dim = 0; dim < kRank; ++dim) describe_units(shape, dim);
  return nullptr;
}

}  // namespace convprim::depthwise
