// A tensor as a matrix of planes for each group. A plane is what one transform reads or writes: a tile of one channel,
// or one phase of one filter.
#pragma once
#include "core/call.h"
#include "fft/tiling.h"
#include "plain/marks.h"
#include "plain/sum.h"

namespace convprim::fft {

// Element (d, h, w) of a plane lies at offset + the dot product with View::strides. Outside [begin, end) along any
// axis, it reads as zero and is not written.
struct Plane {
  int64_t offset = 0, channel = 0;
  int begin[kSpatialRank] = {}, end[kSpatialRank] = {};
};

struct ViewAxis {
  Divisor splits, tiles, phases, gaps;
  AxisMap map;
  int64_t tile_step = 0, gap_step = 0;
  int64_t first = 0, size = 1;  // the tensor's elements outside [first, size) count as zeros
  int64_t stride = 0;
  int count = 1;  // the most elements that a plane has
};

struct View {
  DataType type = DataType::kFloat;
  Role row_role = Role::kTile, column_role = Role::kChannel;
  ViewAxis axes[kSpatialRank];
  int64_t strides[kSpatialRank] = {};
  int64_t origin = 0, group_stride = 0, image_stride = 0, channel_stride = 0, filter_stride = 0;
  int64_t group_outputs = 0;  // the channels of a group of the pass's output

  HOST_DEVICE Plane plane(int group, int row, int column) const {
    auto index_of = [&](Role role) { return role == row_role ? row : role == column_role ? column : 0; };
    int tile = index_of(Role::kTile), channel = index_of(Role::kChannel);
    const int filter = index_of(Role::kFilter);
    Plane plane;
    for (int index = kSpatialRank - 1; index >= 0; --index) {
      const ViewAxis& axis = axes[index];
      int64_t start = axis.map.origin + axis.splits.peel(tile) * axis.map.split_step;
      start += axis.tiles.peel(tile) * axis.tile_step;
      start += axis.gaps.peel(channel) * axis.gap_step;
      start += axis.phases.peel(channel) * axis.map.phase_step;
      plane.offset += start * axis.stride;
      plane.begin[index] = elements_within(axis, axis.first - start);
      plane.end[index] = elements_within(axis, axis.size - start);
    }
    plane.offset +=
        origin + group * group_stride + tile * image_stride + channel * channel_stride + filter * filter_stride;
    plane.channel = group * group_outputs + filter + channel;  // x and y have one of the two
    return plane;
  }

 private:
  // How many of a plane's elements lie less than `distance` past its start.
  HOST_DEVICE static int elements_within(const ViewAxis& axis, int64_t distance) {
    if (distance <= 0) return 0;
    if (distance >= axis.count * axis.map.step) return axis.count;
    return int(axis.map.step == 1 ? distance : ceil_div(distance, axis.map.step));
  }
};

// A block of a view's planes.
struct Range {
  int first_group = 0, first_row = 0, first_column = 0;
  int groups = 0, rows = 0, columns = 0;

  bool starts_with(const Range& other) const {
    return first_group == other.first_group && first_row == other.first_row && first_column == other.first_column;
  }
};

struct ViewedData {
  View view;
  void* data = nullptr;
  bool is_signal = false;
};

// Where the sums go.
template <class Real>
struct Destination {
  Epilogue<Real> epilogue;
  PlainSum plain;
  Real inverse_gain = 1;  // undoes the gain of the transforms
  Marks marks;            // on a GPU: the outputs that are left to the direct kernels

  // Whether the output at `offset` has terms so large that its result stands, though it is below its plane's `level`.
  // That is the usual case, and is quickly seen.
  HOST_DEVICE bool is_loud(int64_t offset, Real level) const {
    if constexpr (std::is_same_v<Real, double>) {
      return plain.sample_exceeds<double>(offset, level * inverse_gain);
    } else {
      return plain.sample_exceeds<float, Half, Bfloat16>(offset, level * inverse_gain);
    }
  }

  // Adds some of an output's terms, until they prove as large as `level`.
  HOST_DEVICE PlainResult add(const Terms& terms, Real level) const {
    const Real noise = level * inverse_gain;
    if constexpr (std::is_same_v<Real, double>) {
      return plain.add<double>(terms, noise);
    } else {
      return plain.type == DataType::kFloat  ? plain.add<float>(terms, noise)
             : plain.type == DataType::kHalf ? plain.add<Half>(terms, noise)
                                             : plain.add<Bfloat16>(terms, noise);
    }
  }
};

// Rows and columns are m and k of the signal, n and k of the kernel, and m and n of the result.
struct Operands {
  Operands(const Problem& problem, const Lowering& lowering, const Tiling& tiling, const Buffers& buffers,
           const Marks& marks = {});

  ViewedData signal, kernel, result;

  template <class Real>
  Destination<Real> destination() const {
    return {destination_.epilogue.as<Real>(), destination_.plain, Real(destination_.inverse_gain), destination_.marks};
  }

 private:
  Destination<double> destination_;
};

}  // namespace convprim::fft
