#include "implicit_gemm/small/layout.h"

#include <algorithm>
#include <climits>

#include "core/phases.h"

namespace convprim::small {
namespace {

constexpr int64_t kMostOffset = int64_t(1) << 28;  // in elements or slots, so that bytes fit 31 bits

// The least odd multiple of `unit` that holds `bytes`. Lines of that pitch start in different banks.
int odd_pitch(int bytes, int unit) { return (ceil_div(bytes, unit) | 1) * unit; }

// The data or the output, with its axes in a Walk's order.
struct Image {
  int64_t channel_stride, strides[kSpatialRank + 1];

  explicit Image(const Tensor& t)
      : channel_stride(t.strides[kC]), strides{t.strides[kW], t.strides[kH], t.strides[kD], t.strides[kN]} {}
};

// Without a window, rows that adjoin are one long row, which has longer vectors.
void join_rows(Axis (&axes)[kSpatialRank], const Image& data, const Image& output) {
  for (int i = 1; i < kSpatialRank && axes[0].is_pointwise() && axes[i].is_pointwise(); ++i) {
    const int64_t width = axes[0].input;
    if (data.strides[i] != width * data.strides[0] || output.strides[i] != width * output.strides[0]) return;
    axes[0].input = axes[0].output = width * axes[i].input;
    axes[i] = {};
  }
}

void choose_vectors(Geometry& geometry, const Image& data, int64_t width, int alignment) {
  int64_t bits = alignment / geometry.element_bytes | data.strides[1] | data.strides[2] | data.strides[3];
  geometry.data_channels_last =
      data.channel_stride == 1 && (bits | data.strides[0]) % (kVectorBytes / geometry.element_bytes) == 0;
  bits |= data.channel_stride | width;
  geometry.vector_slots = data.strides[0] == 1 ? int(bits & -bits) : 1;
}

Refusal number_slots(Geometry& geometry, const Axis (&axes)[kSpatialRank], int64_t batch, const Image& data,
                     const Image& output) {
  constexpr double kMostGap = 0.15;  // of a row, that is worth computing to keep its reads free of bank conflicts
  int64_t pitch = 1, pixels = 1, origin = 0;
  for (int i = 0; i <= kSpatialRank; ++i) {
    const Axis axis = i < kSpatialRank ? axes[i] : Axis{batch, batch};
    if (axis.pad < 0 || axis.pad >= axis.reach() || axis.position(axis.output - 1, 0) >= axis.input)
      return "needs windows that all meet the input, and all of the input's start";
    const int64_t after = axis.position(axis.output - 1, axis.taps - 1) + 1 - axis.input;
    const int64_t line = round_up(axis.input + std::max(axis.pad, after), i == 0 ? geometry.vector_slots : 1);
    if (pitch * (line + axis.reach() + axis.stride) >= kMostOffset) return "needs a smaller padded image";
    const bool keeps_gap = i == 0 && axis.stride == 1 && !geometry.data_channels_last && axis.output % 8 != 0 &&
                           double(line) <= (1 + kMostGap) * double(axis.output);
    const int64_t count = keeps_gap ? line : axis.output;
    auto set = [i](Walk& walk, int64_t size, int64_t limit, int64_t stride) {
      if (i < kSpatialRank) walk.sizes[i] = Divisor(size);
      walk.limits[i] = int(limit), walk.strides[i] = int(stride);
    };
    set(geometry.slot_offsets, line, axis.input, data.strides[i] * geometry.element_bytes);
    set(geometry.pixel_offsets, count, axis.output, output.strides[i]);
    set(geometry.pixel_slots, count, INT_MAX, axis.stride * pitch);
    set(geometry.tap_slots, axis.taps, INT_MAX, axis.dilation * pitch);
    origin -= axis.pad * pitch, pitch *= line, pixels *= count;
  }
  geometry.pixels = int(pixels), geometry.origin = int(origin);
  return nullptr;
}

Box data_box(const Geometry& geometry, const Division& division) {
  const int size = geometry.element_bytes, slots = geometry.patch_slots(division.pixels());
  if (geometry.data_channels_last) {
    const int run = division.piece * size / kVectorBytes, pitch = odd_pitch(division.piece * size, kVectorBytes);
    return {slots * run, 1, kVectorBytes, 0, slots * pitch, pitch, size, run};
  }
  const int pitch = odd_pitch(slots * size, 8 * size);
  return {slots / geometry.vector_slots, division.piece, geometry.vector_slots * size, geometry.data_channel_stride,
          pitch, size, pitch, 1};
}

// The filter lies as in its tensor, a line for each value of its first axis.
Box filter_box(const Geometry& geometry, const Division& division) {
  const int size = geometry.element_bytes, inner = geometry.backward ? division.filters() : division.piece;
  const int places = inner * geometry.taps * size / kVectorBytes;
  const int run = geometry.filter_channels_last ? inner * size / kVectorBytes : places;
  const int inner_pitch = geometry.filter_channels_last ? size : geometry.taps * size;
  const int stride = (geometry.backward ? geometry.filters : geometry.channels) * geometry.taps * size;
  const int pitch = odd_pitch(places * kVectorBytes, geometry.backward ? 8 * size : kVectorBytes);
  if (geometry.backward) return {places, division.piece, kVectorBytes, stride, pitch, inner_pitch, pitch, run};
  return {places, division.filters(), kVectorBytes, stride, pitch, pitch, inner_pitch, run};
}

}  // namespace

int Geometry::patch_slots(int tile_pixels) const {
  const int steps = std::min(tile_pixels, pixels) - 1;
  int64_t span = int64_t(steps) * pixel_slots.strides[0];
  for (int i = 0, count = 1; i < kSpatialRank; ++i) {
    // Each carry out of this digit skips the slots between the last pixel of a line and the first of the next.
    const int size = pixel_slots.sizes[i].value;
    count *= size;
    const bool aligned = count == pixels || tile_pixels % count == 0 || count % tile_pixels == 0;
    const int skipped = pixel_slots.strides[i + 1] - size * pixel_slots.strides[i];
    span += int64_t(aligned || skipped < 0 ? steps / count : ceil_div(steps, count)) * skipped;
    span += int64_t(tap_slots.sizes[i].value - 1) * tap_slots.strides[i];
  }
  constexpr int64_t kTooMany = 1 << 17;  // for any card's shared memory
  return round_up(int(std::min(span, kTooMany)) + vector_slots, vector_slots);
}

Refusal examine(const Request& request, Geometry& geometry) {
  const Problem& problem = request.problem;
  if (problem.type() == DataType::kDouble) return "does not take double";
  if (problem.math == Math::kStrict) return "uses tensor cores, which STRICT forbids";
  const bool backward = problem.pass == Pass::kBackwardData;
  if (problem.pass == Pass::kBackwardFilter) return "does not compute backward-filter";
  if (backward && !problem.is_unit_stride()) return "computes backward-data only at stride 1";
  const Tensor &x = backward ? problem.y : problem.x, &y = problem.output(), &w = problem.w;
  if (!problem.fits_32_bits() || std::max({x.span(), y.span(), w.span()}) >= kMostOffset)
    return "needs smaller tensors";
  const int size = geometry.element_bytes = element_bytes(problem.type());
  geometry.backward = backward, geometry.taps = int(problem.taps()), geometry.groups = int(problem.groups);
  geometry.channels = int(w.dims[backward ? kN : kC] / (backward ? problem.groups : 1));
  geometry.filters = int(y.dims[kC] / problem.groups);
  if (geometry.channels * size % kSliceBytes != 0) return "needs summed channels that fill multiples of 32 bytes";
  geometry.filter_channels_last = !w.is_packed(Layout::kChannelsFirst);
  if ((geometry.filter_channels_last && !w.is_packed(Layout::kChannelsLast)) || request.alignment.w < kVectorBytes ||
      w.dims[kC] * (geometry.filter_channels_last ? 1 : problem.taps()) * size % kVectorBytes != 0)
    return "needs a packed filter in whole vectors";

  Axis axes[kSpatialRank];
  for (int i = 0; i < kSpatialRank; ++i) {
    const Axis& axis = problem.axes[kSpatialRank - 1 - i];
    axes[i] = backward ? phase_of(axis, 0).axis : axis;
  }
  const Image data(x), output(y);
  join_rows(axes, data, output);
  geometry.data_channel_stride = int(data.channel_stride) * size;
  geometry.output_filter_stride = int(output.channel_stride);
  choose_vectors(geometry, data, axes[0].input, backward ? request.alignment.y : request.alignment.x);
  return number_slots(geometry, axes, problem.batch(), data, output);
}

Memory::Memory(const Geometry& geometry, const Division& division)
    : data(data_box(geometry, division)),
      filter(filter_box(geometry, division)),
      stage_bytes(data.bytes() + filter.bytes()) {
  const int stages = std::min(kAhead + 1, ceil_div(geometry.channels / division.piece, division.cluster));
  const int sums = division.filters() * division.pixels() * int(sizeof(float));
  inbox = std::max(stages * stage_bytes, division.splits() * sums);
  data_places = inbox + (division.cluster > 1 ? sums + kMostCluster * kVectorBytes : 0);
  filter_places = data_places + data.places * int(sizeof(Place));
  outputs = filter_places + filter.places * int(sizeof(Place));
  barrier = outputs + division.pixels() * int(sizeof(int));
  bytes = barrier + int(sizeof(uint64_t));
}

}  // namespace convprim::small
