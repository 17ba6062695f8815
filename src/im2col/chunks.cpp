#include "im2col/chunks.h"

#include <algorithm>

namespace convprim::im2col {
namespace {

constexpr int64_t kLeastSlice = 1024;  // of a depth that is sliced to give every multiprocessor work
constexpr int64_t kTile = 128;         // about the side of cuBLAS's tiles
constexpr int64_t kMostBatch = 32768, kMostSide = int64_t(1) << 30;

// The longest plain sum that keeps the promised accuracy: under 2e-6 in float, and 2^-45 of the terms in double.
int64_t accurate_depth(const Problem& problem) {
  constexpr int64_t kFloat = 8192, kDouble = 512;
  const DataType type = problem.output().type;
  return type == DataType::kDouble                                 ? kDouble
         : type == DataType::kFloat && problem.math != Math::kTf32 ? kFloat
                                                                   : kMostSide;
}

bool is_flat(const MatrixWalk& walk, int64_t plane) {
  return walk.count < 2 || (walk.count == 2 && walk.parts[0].size == plane);
}

// cuBLAS needs one unit stride, and another that steps over all of that side.
bool is_addressable(const Matrix& matrix, const Cut& first, const Cut& second) {
  if (matrix.has_padding || !is_flat(matrix.walks[0], first.plane) || !is_flat(matrix.walks[1], second.plane))
    return false;
  const int inner = matrix.inner();
  const MatrixWalk::Part &along = matrix.walks[inner].parts[0], &across = matrix.walks[1 - inner].parts[0];
  for (const MatrixWalk& walk : matrix.walks)
    if (walk.parts[1].stride < 0) return false;
  return (along.size == 1 || along.stride == 1) &&
         (across.size == 1 || (across.stride >= along.size && across.stride < kMostSide));
}

Cut whole(int64_t size, int64_t most) { return {size, size, size, std::min(size, most), std::min(size, most)}; }

// The images of a channels-first tensor become the pieces of an index, if that saves the data's copy.
void cut_into_images(Cut& cut, const MatrixWalk& walk, int64_t least_plane) {
  if (walk.count != 2 || walk.parts[0].stride != 1 || walk.parts[0].size < least_plane) return;
  cut.plane = cut.longest_piece = walk.parts[0].size;
  cut.chunk = cut.longest_chunk = std::min(cut.chunk, cut.plane * kMostBatch);
}

// Pieces that divide the plane save a chunk for the remainder.
int64_t piece_length(int64_t plane, int64_t longest) {
  constexpr int kTries = 32;
  if (plane <= longest) return plane;
  const int64_t least = ceil_div(plane, longest);
  for (int64_t pieces = least; pieces < std::min(2 * least, least + kTries); ++pieces)
    if (plane % (pieces * kLeadingMultiple) == 0) return plane / pieces;
  return round_up(ceil_div(plane, least), kLeadingMultiple);
}

// Whether the windows tile x exactly, so that Dm is x in another order.
bool has_patches(const Problem& problem) {
  return std::all_of(problem.axes, problem.axes + kSpatialRank, [](const Axis& axis) {
    return axis.pad == 0 && axis.dilation == 1 && (axis.output == 1 || axis.stride == axis.taps) &&
           axis.input == axis.output * axis.taps;
  });
}

Problem as_forward(Problem problem) {
  problem.pass = Pass::kForward;
  return problem;
}

}  // namespace

Range Cut::range(int64_t first) const {
  if (size == 0) return {0, 0, 0};
  const int64_t left = plane - first % plane, length = std::min({longest_piece, chunk, left});
  return {first, length, std::min(chunk, length == plane ? size - first : left) / length};
}

Chunks::Chunks(const Problem& problem, const PerTensor<Matrix>& matrices, int multiprocessors, size_t room)
    : matrices(matrices),
      groups(whole(problem.groups, kMostBatch)),
      rows(whole(matrices.data.walks[0].size(), kMostSide)),
      columns(whole(matrices.filter.walks[0].size(), kMostSide)),
      depth(whole(matrices.data.walks[1].size(), kMostBatch * std::min(kLeastSlice, accurate_depth(problem)))) {
  const bool sums_pixels = problem.pass == Pass::kBackwardFilter;
  int64_t longest = accurate_depth(problem);
  if (problem.is_pointwise() && sums_pixels) {
    // Each image then has sums of its own, which must cost less than copying it.
    cut_into_images(depth, matrices.data.walks[1], std::min(rows.size, columns.size));
  } else if (problem.is_pointwise() && depth.size <= longest) {
    cut_into_images(rows, matrices.data.walks[0], kTile / 4);
  }
  if (sums_pixels) {
    const int64_t tiles = ceil_div(rows.size, kTile) * ceil_div(columns.size, kTile) * groups.size;
    longest = std::min(longest, std::max(kLeastSlice, depth.size / ceil_div(multiprocessors, tiles)));
  }
  depth.longest_piece = piece_length(depth.plane, longest);
  in_place = {is_addressable(matrices.data, rows, depth), is_addressable(matrices.filter, columns, depth),
              is_addressable(matrices.output, rows, columns) && problem.output().type == problem.type()};

  // Halving the longest side keeps the product efficient. The depth of the other passes goes last, since it costs
  // totals.
  for (lay_out(problem.type()); bytes > room; lay_out(problem.type())) {
    Cut* cut = rows.chunk >= columns.chunk ? &rows : &columns;
    if (depth.chunk > cut->chunk * (sums_pixels ? 1 : 8)) cut = &depth;
    if (groups.chunk > 1) {
      groups.chunk = ceil_div(groups.chunk, 2);
    } else if (cut->chunk > kLeadingMultiple) {
      cut->chunk = round_up(ceil_div(cut->chunk, 2), kLeadingMultiple);
    } else {
      break;
    }
  }
}

void Chunks::lay_out(DataType type) {
  auto elements = [&](const Matrix& matrix, int64_t first, int64_t second) {
    const bool flipped = matrix.inner() == 1;
    return size_t(groups.chunk) * size_t(round_up(flipped ? second : first, kLeadingMultiple)) *
           size_t(flipped ? first : second);
  };
  const size_t size = element_bytes(type), sums = elements(matrices.output, rows.chunk, columns.chunk);
  WorkspaceLayout layout;
  offsets.data = layout.add(in_place.data ? 0 : elements(matrices.data, rows.chunk, depth.chunk) * size);
  offsets.filter = layout.add(in_place.filter ? 0 : elements(matrices.filter, columns.chunk, depth.chunk) * size);
  offsets.output = layout.add(sums * size_t(depth.range(0).pieces) * std::max(size, sizeof(float)));
  totals_offset = layout.add(depth.is_whole() ? 0 : sums * sizeof(double));
  bytes = layout.bytes();
}

Products::Products(const Problem& problem)
    : scatters_patches_(problem.pass == Pass::kBackwardData && has_patches(problem)),
      product_(scatters_patches_ ? as_forward(problem) : problem) {}

int64_t Products::deepest() const {
  int64_t phase = 0;
  for (int a = 0; a < kSpatialRank; ++a) {
    // The first tap starts a phase that has the most taps, unless the input is too short to reach it.
    const Axis& axis = product_.axes[a];
    const int64_t residue = (axis.stride - axis.pad % axis.stride) % axis.stride, phases = product_.phases_along(a);
    phase = phase * phases + (residue < phases ? residue : 0);
  }
  return phase;
}

ColumnChannels Products::channels() const {
  if (!scatters_patches_) return {1, product_.columns};
  // The columns are the forward pass's depth, in which the channel comes before or after the taps.
  const Digit& innermost = product_.depth[0];
  const int64_t count = (innermost.axis == kNoAxis ? innermost : product_.depth[kDigits - 1]).size;
  return {innermost.axis == kNoAxis ? 1 : product_.depth_count() / count, count};
}

PerTensor<Matrix> Products::matrices(int64_t index) const {
  const PerTensor<Matrix> all = product_.in_phase(index).matrices();
  if (!scatters_patches_) return all;
  return {all.output, all.filter.transposed(), all.data};
}

}  // namespace convprim::im2col
