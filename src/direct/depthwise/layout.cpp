#include "direct/depthwise/layout.h"

#include <algorithm>
#include <bitset>
#include <utility>

#include "direct/depthwise/box.h"

namespace convprim::depthwise {
namespace {

constexpr int kBankRow = 128;  // bytes: 32 banks of one word

// Whether a thread or warp stays with one unit of channels, or channels are just another digit of the strips.
bool keeps_channels_apart(const Shape& shape) { return shape.core != Core::kScalar || shape.is_backward_filter(); }

// Follows the banks of shared memory that the lanes of one access meet, to pad strides so that they meet the most.
class Banks {
 public:
  Banks(int lanes, int access_bytes) : lanes_wanted_(lanes), access_bytes_(access_bytes) {}

  // The next digit of the lanes has `count` values, each `elements` strides on. Returns the stride, padded.
  int64_t add_digit(int count, int elements, int64_t stride, int padding_step) {
    if (count == 1 || is_settled_) return stride;
    // The stride, padded by at most `most`, at which the next value's banks follow those of this one, or else 0.
    const auto running_on = [&](int64_t most) {
      for (int64_t padded = stride; padded < stride + kBankRow && padded <= stride + most; padded += padding_step)
        if ((padded * elements - end_) % kBankRow == 0) return padded;
      return int64_t(0);
    };
    if (lanes_ >= lanes_wanted_) {
      // Only the accesses that straddle two values of this digit matter.
      is_settled_ = true;
      return std::max(stride, running_on(stride / 4));
    }
    // Where single elements do not fill a warp evenly, its lanes begin at any of them.
    const bool straddles = access_bytes_ < kVectorBytes && lanes_wanted_ % lanes_ != 0 &&
                           (end_ - int64_t(lanes_) * access_bytes_) % kBankRow == 0;
    if (const int64_t padded = straddles ? running_on(stride / 2) : 0; padded > 0) {
      stride = padded;
      padding_step = 0;
    }
    int64_t best = stride;
    const int copies = std::min(count, ceil_div(lanes_wanted_, lanes_));
    uint32_t most = spread(copies, stride * elements);
    for (int64_t padded = stride + padding_step;
         padding_step > 0 && padded < stride + kBankRow && padded <= stride + stride / 2; padded += padding_step) {
      const uint32_t banks = spread(copies, padded * elements);
      if (score(banks) > score(most)) {
        best = padded;
        most = banks;
      }
    }
    banks_ = most;
    lanes_ *= count;
    end_ = count * best * elements;
    is_settled_ = lanes_ % lanes_wanted_ == 0;
    return best;
  }

 private:
  uint32_t spread(int copies, int64_t bytes) const {
    uint32_t banks = 0;
    for (int i = 0; i < copies; ++i) {
      const auto shift = unsigned(i * bytes % kBankRow / 4);
      banks |= banks_ << shift | banks_ >> (-shift % kWarp);
    }
    return banks;
  }
  int score(uint32_t banks) const {
    return std::min(int(std::bitset<kWarp>(banks).count()), lanes_wanted_ * std::min(access_bytes_, 4) / 4);
  }

  int lanes_wanted_, access_bytes_, lanes_ = 1;
  uint32_t banks_ = 1;
  int64_t end_ = 0;
  bool is_settled_ = false;
};

// A tile of a tensor in shared memory.
struct Region {
  Spans spans;
  int strides[kRank];  // bytes, by Dim
  int bytes, offset;
};

Region region_of(const Shape& shape, const Tiling& tiling, bool is_in) {
  const Tensor& tensor = is_in ? shape.in : shape.out;
  const bool has_matrices = shape.core != Core::kScalar;
  const int chunk = is_in ? shape.in_chunk : shape.out_chunk;
  const int row_alignment = has_matrices ? kVectorBytes : chunk * shape.bytes;
  Banks banks(has_matrices ? kOctet : kWarp, has_matrices ? kVectorBytes : shape.bytes);
  Region region{};
  int64_t stride = shape.bytes, bytes = shape.bytes;
  for (int side = 0; side < kRank; ++side) {
    const int dim = shape.order[side], units = tiling.units[dim];
    const Extent& extent = shape.extents[dim];
    const int unit = is_in ? extent.in_unit : extent.out_unit;
    const bool is_digit = dim != kC || !keeps_channels_apart(shape) || (side == 0 && !has_matrices);
    // The scalar core's output stays packed, so that it can leave in long runs.
    if (is_digit && (is_in || has_matrices))
      stride = banks.add_digit(units, unit, stride, side == 0 ? 0 : row_alignment);
    Span& span = region.spans.sides[side];
    span.size = tensor.dims[dim];
    span.extent = is_in ? extent.in_extent(units) : units * unit;
    if (is_in && side == 0) span.extent = round_up(span.extent, chunk);
    span.step = units < extent.units ? units * unit : 0;
    span.lead = is_in ? extent.lead : 0;
    span.global_stride = tensor.strides[dim] * shape.bytes;
    span.shared_stride = region.strides[dim] = int(stride);
    bytes += (span.extent - 1) * stride;
    // The zeros after one row, plane or image serve as those before the next.
    const int64_t shared_zeros =
        span.is_clipped() ? std::min(span.head(), span.extent - span.head() - span.inside()) : 0;
    stride *= span.extent - shared_zeros;
    if (side == 0) stride = round_up(stride, row_alignment);
  }
  region.bytes = int(round_up(bytes, kVectorBytes));
  return region;
}

// The first corners of a region's 2x2 windows.
Spans corners_of(const Shape& shape, Spans spans) {
  for (int side = 0; side < kRank; ++side) {
    Span& span = spans.sides[side];
    if (shape.order[side] >= kH) {
      span.size /= 2;
      span.extent /= 2;
      span.step /= 2;
      span.shared_stride *= 2;
    }
  }
  return spans;
}

void add_digit(Lattice& lattice, int count, const Place& step) {
  if (count == 1) return;
  lattice.digits[lattice.rank++] = {Divisor(count), step};
  lattice.size *= count;
}

void number_strips(const Shape& shape, const Tiling& tiling, const Region& in, const Region& out,
                   Arguments& arguments) {
  for (const int dim : shape.order) {
    const Extent& extent = shape.extents[dim];
    Lattice& lattice = dim == kC && keeps_channels_apart(shape) ? arguments.units : arguments.strips;
    if (dim == kC && !shape.is_backward_data()) add_digit(lattice, shape.multiplier, {0, out.strides[kC], 1});
    const Place cell{extent.in_cell * in.strides[dim], extent.out_cell * out.strides[dim], 0};
    add_digit(lattice, extent.interleave, cell);
    add_digit(lattice, tiling.units[dim],
              {extent.in_unit * in.strides[dim], extent.out_unit * out.strides[dim], dim == kC ? extent.out_unit : 0});
    if (dim != shape.slide) continue;
    for (int row = 0; row < int(std::size(arguments.in_rows)); ++row)
      arguments.in_rows[row] = row * cell.in * extent.interleave;
    for (int row = 0; row < int(std::size(arguments.out_rows)); ++row)
      arguments.out_rows[row] = row * cell.out * extent.interleave;
  }
  arguments.groups = Divisor(ceil_div(arguments.strips.size, shape.core == Core::kScalar ? kWarp : kGroupStrips));
}

// Each phase gets every combination of its terms along the three axes, in runs of equal length. The banded core's
// windows stay side by side. `w` is the filter or where its gradient goes.
void list_segments(const Shape& shape, const Tensor& w, const Region& in, const Region& out, Arguments& arguments) {
  const int sources = shape.is_backward_data() ? shape.multiplier : 1;
  arguments.w_channel_stride = int(w.strides[kN]) * sources;
  arguments.w_column_stride = int(w.strides[kW]);
  arguments.w_tap_stride = shape.tap_step * int(w.strides[shape.slide]);
  arguments.phase_count = shape.phase_count();
  int count = 0, weights = 0;
  for (int phase = 0; phase < arguments.phase_count; ++phase) {
    int firsts[kSpatialRank], counts[kSpatialRank], first_out = out.offset;
    for (int a = kSpatialRank - 1, rest = phase; a >= 0; rest /= shape.axes[a--].phases) {
      const AxisTerms& list = shape.axes[a];
      const int residue = rest % list.phases;
      firsts[a] = residue == 0 ? 0 : list.ends[residue - 1];
      counts[a] = list.ends[residue] - firsts[a];
      first_out += residue * list.phase_out * out.strides[kD + a];
    }
    Segment* const first = arguments.segments + count;
    for (int index = 0; index < sources * counts[0] * counts[1] * counts[2]; ++index) {
      Segment segment{in.offset, 1, 0, weights, 0, 0};
      int rest = index;
      for (int a = kSpatialRank - 1; a >= 0; rest /= counts[a--]) {
        const Term& term = shape.axes[a].terms[firsts[a] + rest % counts[a]];
        segment.in += term.in * in.strides[kD + a];
        segment.w += term.tap * int(w.strides[kD + a]);
        segment.taps *= term.taps;
        segment.band += term.band;
      }
      segment.in += rest * in.strides[kC];
      segment.w += rest * int(w.strides[kN]);
      weights += segment_weight_bytes(shape.core, segment.taps);
      Segment* end = arguments.segments + count++;
      *end = segment;
      std::rotate(std::find_if(first, end, [&](const Segment& other) { return other.taps < segment.taps; }), end,
                  end + 1);
    }
    for (int i = count - 1; i >= first - arguments.segments; --i) {
      const bool ends_run = i == count - 1 || arguments.segments[i + 1].taps != arguments.segments[i].taps;
      arguments.segments[i].last_alike = ends_run ? i : arguments.segments[i + 1].last_alike;
    }
    arguments.phases[phase] = {first_out, count};
  }
  arguments.segment_count = Divisor(count);
}

void number_blocks(const Shape& shape, const Tiling& tiling, int batches, Arguments& arguments) {
  for (int side = 0; side < kRank; ++side) {
    const int dim = shape.order[side];
    const Divisor tiles(ceil_div(shape.extents[dim].units, tiling.units[dim]));
    if (dim == kC) {
      arguments.channel_side = side;
      arguments.channel_tiles = tiles;
    } else {
      arguments.tiles[side] = tiles;
      arguments.tile_count *= tiles.value;
    }
  }
  arguments.batches = Divisor(batches);
  arguments.splits = Divisor(tiling.splits);
  arguments.channels = shape.extents[kC].out_size;
  arguments.tile_channels = tiling.units[kC] * shape.extents[kC].out_unit;
}

// Hands out shared memory in whole vectors.
class SharedLayout {
 public:
  int add(int bytes) { return std::exchange(end_, end_ + round_up(bytes, kVectorBytes)); }
  int end() const { return end_; }

 private:
  int end_ = kZeroBytes;
};

}  // namespace

int unit_count(const Shape& shape, const Tiling& tiling) {
  return tiling.units[kC] * (shape.is_backward_data() ? 1 : shape.multiplier);
}

int64_t strip_count(const Shape& shape, const Tiling& tiling) {
  int64_t strips = shape.extents[shape.slide].interleave;
  for (const int dim : {kN, kD, kH, kW}) strips *= tiling.units[dim];
  return strips;
}

Crew crew_of(const Shape& shape, const Tiling& tiling) {
  const int segments = shape.segment_count(), units = unit_count(shape, tiling), warps = tiling.threads / kWarp;
  const int64_t strips = strip_count(shape, tiling);
  Crew crew;
  auto divide_segments = [&](int most, int multiple) {
    crew.batches = ceil_div(segments, most);
    crew.batch_segments = round_up(ceil_div(segments, crew.batches), multiple);
  };
  if (shape.core == Core::kScalar) {
    crew.taps = std::max(shape.longest_segment() | 1, 3);
    divide_segments(scalar_batch_segments(crew.taps), 1);
    crew.sharers = int(std::min<int64_t>(tiling.threads / units, strips));
    crew.threads = tiling.threads;
    crew.sums_bytes = crew.batch_segments * crew.taps * units * (crew.sharers | 1) * int(sizeof(float));
  } else if (shape.core == Core::kDiagonal) {
    crew.batch_segments = segments;
    crew.threads = tiling.threads;
    crew.sums_bytes = segments * (kSegmentTaps + 1) * units * kOctet * int(sizeof(float));
  } else {
    const int windows = shape.band.windows;
    divide_segments(std::max(warps / windows, 1) * windows, windows);
    crew.sharers = int(std::min<int64_t>(warps / (units * crew.batch_segments), ceil_div(strips, kGroupStrips)));
    crew.threads = std::max(units * crew.batch_segments * crew.sharers, 1) * kWarp;
    crew.sums_bytes = crew.threads / kWarp * kSegmentTaps * kWindow * kOctet * int(sizeof(float));
  }
  return crew;
}

int weight_pitch(const Shape& shape) {
  const AxisTerms& list = shape.axes[shape.slide - kD];
  int bytes = 0;
  for (int i = 0; i < list.count(); ++i) bytes += segment_weight_bytes(shape.core, list.terms[i].taps);
  bytes *= shape.segment_count() / list.count();
  return shape.core == Core::kScalar ? bytes | kVectorBytes
                                     : bytes;  // lanes on different channels meet different banks
}

Program lay_out(const Shape& shape, const Tiling& tiling) {
  const bool reduces = shape.is_backward_filter();
  const Crew crew = reduces ? crew_of(shape, tiling) : Crew{};
  const int threads = reduces ? crew.threads : tiling.threads;
  Program program;
  Arguments& arguments = program.arguments;
  number_blocks(shape, tiling, crew.batches, arguments);
  Region in = region_of(shape, tiling, true), out = region_of(shape, tiling, false);
  number_strips(shape, tiling, in, out, arguments);
  arguments.band = shape.band;

  // First comes all that may need clearing: the diagonal core's sums, and the stages, which in backward-filter have dy.
  SharedLayout shared;
  const int sums_bytes = shape.core == Core::kDiagonal ? crew.sums_bytes : 0;
  arguments.weight_table = arguments.clear_begin = shared.add(sums_bytes);
  arguments.stages = tiling.stages;
  arguments.stage_bytes = in.bytes + (reduces ? out.bytes : 0);
  in.offset = shared.add(arguments.stages * arguments.stage_bytes);
  arguments.clear_end = in.spans.is_clipped() || (reduces && out.spans.is_clipped()) ? shared.end() : in.offset;
  // Backward-filter reads on past the input where a segment is short, and drops what it finds.
  const int last_read =
      shared.end() + (reduces ? arguments.in_rows[shape.core == Core::kScalar ? crew.taps - 1 : 1] : 0);
  out.offset = reduces ? in.offset + in.bytes : shared.add(out.bytes);
  arguments.out_start = out.offset;
  for (int side = 0; side < kRank; ++side)
    arguments.out_axes[side] = {shape.order[side], int(out.spans.sides[side].step),
                                Divisor(out.strides[shape.order[side]])};
  if (!reduces) {
    arguments.weight_pitch = weight_pitch(shape);
    arguments.weight_table = shared.add(unit_count(shape, tiling) * arguments.weight_pitch);
  }
  arguments.unit_table = shared.add(arguments.units.size * kPlaceBytes);
  arguments.strip_table = shared.add(round_up(arguments.strips.size, kWarp) * kPlaceBytes);
  arguments.boxes[0] = plan_box(in.spans, shape.bytes, shape.in_alignment, in.offset, threads);
  arguments.boxes[1] = shape.pools
                           ? plan_box(corners_of(shape, out.spans), shape.bytes, shape.bytes, out.offset, threads)
                           : plan_box(out.spans, shape.bytes, shape.out_alignment, out.offset, threads);
  if (shape.pools) {
    arguments.corner_below = out.strides[kH];
    arguments.corner_right = out.strides[kW];
  }
  for (Box& box : arguments.boxes) {
    box.start_table = shared.add(box.starts * kStartBytes);
    box.origin_table = shared.add(ceil_div(arguments.tile_count, tiling.splits) * kOriginBytes);
    for (int i = 0; i < kRank - 1; ++i) box.pixel_sizes[i] = box.sides[i + int(i >= arguments.channel_side)].size;
  }

  const Tensor& w = shape.problem.w;
  const bool is_split = reduces && tiling.splits > 1;
  list_segments(shape, is_split ? w.packed(Layout::kChannelsFirst) : w, in, out, arguments);
  program.reduction = {crew.batch_segments, Divisor(crew.sharers), w.elements(),
                       is_split || w.type == DataType::kFloat};
  program.launch = {shape.problem.type(),
                    shape.core,
                    shape.strip,
                    crew.taps,
                    crew.batches * arguments.channel_tiles.value * tiling.splits,
                    threads,
                    std::max({shared.end(), last_read, crew.sums_bytes})};
  return program;
}

}  // namespace convprim::depthwise
