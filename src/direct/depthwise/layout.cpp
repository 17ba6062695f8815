#include "direct/depthwise/layout.h"

#include <algorithm>
#include <bitset>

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
    int64_t best = stride;
    if (lanes_ >= lanes_wanted_) {
      // Only the accesses that straddle two values of this digit matter, and they do best if the banks run on.
      for (int64_t padded = stride; padded < stride + kBankRow && padded <= stride + stride / 4; padded += padding_step)
        if ((padded * elements - end_) % kBankRow == 0) best = padded;
      is_settled_ = true;
      return best;
    }
    const int copies = std::min(count, ceil_div(lanes_wanted_, lanes_));
    uint32_t most = spread(copies, stride * elements);
    for (int64_t padded = stride + padding_step;
         padding_step > 0 && padded < stride + kBankRow && padded <= stride + stride / 2; padded += padding_step) {
      const uint32_t met = spread(copies, padded * elements);
      if (score(met) > score(most)) best = padded, most = met;
    }
    met_ = most, lanes_ *= count, end_ = count * best * elements;
    is_settled_ = lanes_ % lanes_wanted_ == 0;
    return best;
  }

 private:
  uint32_t spread(int copies, int64_t bytes) const {
    uint32_t met = 0;
    for (int i = 0; i < copies; ++i) {
      const auto shift = unsigned(i * bytes % kBankRow / 4);
      met |= met_ << shift | met_ >> (-shift % kWarp);
    }
    return met;
  }
  int score(uint32_t met) const {
    return std::min(int(std::bitset<kWarp>(met).count()), lanes_wanted_ * std::min(access_bytes_, 4) / 4);
  }

  int lanes_wanted_, access_bytes_, lanes_ = 1;
  uint32_t met_ = 1;
  int64_t end_ = 0;
  bool is_settled_ = false;
};

// A tile of a tensor in shared memory.
struct Region {
  Spans spans;
  int strides[kRank];  // bytes, by Dim
  int bytes;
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
    span.size = tensor.dims[dim], span.extent = is_in ? extent.in_extent(units) : units * unit;
    if (is_in && side == 0) span.extent = round_up(span.extent, chunk);
    span.step = units < extent.units ? units * unit : 0, span.lead = is_in ? extent.lead : 0;
    span.global_stride = tensor.strides[dim] * shape.bytes, span.shared_stride = region.strides[dim] = int(stride);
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

// The filters of a tile of channels, packed. The box's sides are those of a tensor with channels first.
Region filter_region(const Shape& shape, const Tiling& tiling) {
  const Tensor& w = shape.problem.w;
  const Extent& channels = shape.extents[kC];
  const int filters = tiling.units[kC] * std::max(channels.in_unit, channels.out_unit);
  Region region{};
  int64_t stride = shape.bytes;
  constexpr int kOrder[] = {kW, kH, kD, kN};
  for (int side = 0; side <= kSpatialRank; ++side) {
    const int dim = kOrder[side];
    const int64_t step = dim == kN && tiling.units[kC] < channels.units ? filters : 0;
    region.spans.sides[side] = {w.dims[dim], dim == kN ? filters : w.dims[dim], step,
                                0,           w.strides[dim] * shape.bytes,      stride};
    stride *= region.spans.sides[side].extent;
  }
  region.bytes = int(round_up(stride, kVectorBytes));
  return region;
}

void add_digit(Lattice& lattice, int count, const Place& step) {
  if (count == 1) return;
  lattice.digits[lattice.rank++] = {Divisor(count), step};
  lattice.size *= count;
}

void number_strips(const Shape& shape, const Tiling& tiling, const Region& in, const Region& out, Job& job) {
  for (const int dim : shape.order) {
    const Extent& extent = shape.extents[dim];
    Lattice& lattice = dim == kC && keeps_channels_apart(shape) ? job.units : job.strips;
    if (dim == kC && !shape.is_backward_data()) add_digit(lattice, shape.multiplier, {0, out.strides[kC], 1});
    const Place cell{extent.in_cell * in.strides[dim], extent.out_cell * out.strides[dim], 0};
    add_digit(lattice, extent.interleave, cell);
    add_digit(lattice, tiling.units[dim],
              {extent.in_unit * in.strides[dim], extent.out_unit * out.strides[dim], dim == kC ? extent.out_unit : 0});
    if (dim == shape.slide) job.in_pitch = cell.in * extent.interleave, job.out_pitch = cell.out * extent.interleave;
  }
  job.groups = Divisor(ceil_div(job.strips.size, shape.core == Core::kScalar ? kWarp : kGroupStrips));
}

// Each phase gets every combination of its terms along the three axes, those of W innermost.
void list_segments(const Shape& shape, const Region& in, int in_offset, const Region& out, int out_offset, Job& job) {
  const int64_t* filter = shape.problem.w.dims;
  const int tap_strides[kSpatialRank] = {int(filter[kH] * filter[kW]), int(filter[kW]), 1};
  const int sources = shape.is_backward_data() ? shape.multiplier : 1;
  job.tap_step = shape.tap_step * tap_strides[shape.slide - kD];
  job.phase_count = shape.phase_count();
  for (int phase = 0; phase < job.phase_count; ++phase) {
    int firsts[kSpatialRank], counts[kSpatialRank], first_out = out_offset;
    for (int a = kSpatialRank - 1, rest = phase; a >= 0; rest /= shape.axes[a--].phases) {
      const AxisTerms& list = shape.axes[a];
      const int residue = rest % list.phases;
      firsts[a] = residue == 0 ? 0 : list.ends[residue - 1], counts[a] = list.ends[residue] - firsts[a];
      first_out += residue * list.phase_out * out.strides[kD + a];
    }
    for (int index = 0; index < sources * counts[0] * counts[1] * counts[2]; ++index) {
      Segment segment{in_offset, 0, 1, 0};
      int rest = index;
      for (int a = kSpatialRank - 1; a >= 0; rest /= counts[a--]) {
        const Term& term = shape.axes[a].terms[firsts[a] + rest % counts[a]];
        segment.in += term.in * in.strides[kD + a], segment.tap += term.tap * tap_strides[a];
        segment.taps *= term.taps, segment.band += term.band;
      }
      segment.in += rest * in.strides[kC], segment.tap += rest * int(shape.problem.taps());
      job.segments[job.segment_count++] = segment;
    }
    job.phases[phase] = {first_out, job.segment_count};
  }
}

// `tiles_end` is where the tiles end in shared memory.
void plan_reduction(const Shape& shape, const Tiling& tiling, const Crew& crew, int tiles_end, Program& program) {
  const Tensor& w = shape.problem.w;
  Job& job = program.job;
  Reduction& reduction = program.reduction;
  reduction.channel_tiles = job.tiles[job.channel_side];
  job.tiles[job.channel_side] = Divisor(1);
  reduction.tiles = program.launch.blocks / reduction.channel_tiles.value, reduction.splits = tiling.splits;
  reduction.batches = Divisor(crew.batches), reduction.batch_segments = crew.batch_segments;
  reduction.sharers = Divisor(crew.sharers);
  reduction.filter_width = Divisor(w.dims[kW]), reduction.filter_height = Divisor(w.dims[kH]);
  reduction.taps = int(w.pixels());
  reduction.target = w;
  if (tiling.splits > 1) reduction.target = w.packed(Layout::kChannelsFirst), reduction.target.type = DataType::kFloat;

  Launch& launch = program.launch;
  launch.blocks = reduction.channel_tiles.value * crew.batches * tiling.splits;
  launch.taps = crew.taps;
  launch.shared_bytes = std::max(tiles_end, crew.sums_bytes);
}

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
    crew.sums_bytes = segments * kSegmentTaps * units * kOctet * int(sizeof(float));
  } else {
    const int windows = shape.band.windows;
    divide_segments(std::max(warps / windows, 1) * windows, windows);
    crew.sharers = int(std::min<int64_t>(warps / (units * crew.batch_segments), ceil_div(strips, kGroupStrips)));
    crew.threads = std::max(units * crew.batch_segments * crew.sharers, 1) * kWarp;
    crew.sums_bytes = crew.threads / kWarp * kSegmentTaps * kWindow * kOctet * int(sizeof(float));
  }
  return crew;
}

// Shared memory holds some zeros, then the filters or the diagonal core's sums, then the input and the output.
Program lay_out(const Shape& shape, const Tiling& tiling) {
  const bool reduces = shape.is_backward_filter();
  const Crew crew = reduces ? crew_of(shape, tiling) : Crew{};
  const Region in = region_of(shape, tiling, true), out = region_of(shape, tiling, false);
  const Region w = filter_region(shape, tiling);
  const int in_offset = kZeroBytes + (!reduces ? w.bytes : shape.core == Core::kDiagonal ? crew.sums_bytes : 0);
  const int out_offset = in_offset + in.bytes, end = out_offset + out.bytes;

  Program program;
  Launch& launch = program.launch;
  launch = {shape.problem.type(), shape.core, shape.strip, 0, 1, reduces ? crew.threads : tiling.threads, end};
  Job& job = program.job;
  for (int side = 0; side < kRank; ++side) {
    const int dim = shape.order[side];
    job.tiles[side] = Divisor(ceil_div(shape.extents[dim].units, tiling.units[dim]));
    launch.blocks *= job.tiles[side].value;
    if (dim == kC) job.channel_side = side;
  }
  job.in = plan_box(in.spans, shape.bytes, shape.in_alignment, in_offset, launch.threads);
  job.out = plan_box(out.spans, shape.bytes, shape.out_alignment, out_offset, launch.threads);
  job.channels = shape.extents[kC].out_size, job.tile_channels = tiling.units[kC] * shape.extents[kC].out_unit;
  job.band = shape.band;
  number_strips(shape, tiling, in, out, job);
  list_segments(shape, in, in_offset, out, out_offset, job);

  if (reduces) {
    job.cleared_bytes = out.spans.is_clipped() ? end : in.spans.is_clipped() ? out_offset : in_offset;
    program.reduction.sums_offset = kZeroBytes;
    // Short segments read on past the input, and drop what they find.
    const int overrun = shape.core == Core::kScalar ? crew.taps - 1 : 1;
    plan_reduction(shape, tiling, crew, std::max(end, out_offset + overrun * job.in_pitch), program);
  } else {
    job.cleared_bytes = in.spans.is_clipped() ? out_offset : w.spans.is_clipped() ? in_offset : 0;
    job.w = plan_box(w.spans, shape.bytes, shape.w_alignment, kZeroBytes, launch.threads);
    job.w_offset = kZeroBytes;
    job.w_pitch = int(shape.problem.taps()) * shape.bytes * (shape.is_backward_data() ? shape.multiplier : 1);
  }
  return program;
}

}  // namespace convprim::depthwise
