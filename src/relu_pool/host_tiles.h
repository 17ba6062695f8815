// The host pools a tile at a time: a few channels of one image, and a band of its outermost spatial axis. The tiles do
// not depend on the number of threads.
#pragma once
#include "cpu/spans.h"
#include "cpu/view.h"
#include "transform/operands.h"

namespace convprim::cpu {

inline int64_t offset_of(const int64_t* strides, int64_t d, int64_t h, int64_t w) {
  return d * strides[kD] + h * strides[kH] + w * strides[kW];
}

// A tile's part of one tensor, and how a buffer packs it.
struct Box {
  Sizes corner = {}, sizes = {};  // by a tensor's Dim
  bool interleaved = false;       // channels last, or else a plane for each channel

  int64_t pixels() const { return sizes[kD] * sizes[kH] * sizes[kW]; }
  int64_t cells() const { return sizes[kC] * pixels(); }
  Sizes strides() const {
    const int64_t pixel = interleaved ? sizes[kC] : 1, row = sizes[kW] * pixel;
    return {0, interleaved ? 1 : pixels(), sizes[kH] * row, row, pixel, 0};
  }
  int64_t offset_in(const Tensor& tensor) const {
    return tensor.offset(corner[kN], corner[kC], corner[kD], corner[kH], corner[kW]);
  }

  // The packed values: in the tensor itself if it holds them so, and else copied into `buffer`.
  template <class Real>
  Real* read(const Input& input, Real* buffer) const {
    const View view = view_of(input.tensor, input.data);
    if (is_packed_in<Real>(input.tensor)) return reinterpret_cast<Real*>(view.data);
    if (cells() > 0) copy(best_instruction_set(), sizes, view, view_of(buffer));
    return buffer;
  }

  // Where to put the packed values, before write() finishes them.
  template <class Real>
  Real* target(const Output& output, Real* buffer) const {
    const bool in_place = output.beta == 0 && is_packed_in<Real>(output.tensor);
    return in_place ? reinterpret_cast<Real*>(view_of(output.tensor, output.data).data) : buffer;
  }
  template <class Real>
  void write(const Output& output, Real* values) const {
    const InstructionSet set = best_instruction_set();
    const View from = view_of(values), to = view_of(output.tensor, output.data);
    if (output.alpha != 1) copy(set, sizes, from, from, output.alpha);
    if (output.beta != 0) add(set, sizes, to, from, output.beta);
    if (from.data != to.data) copy(set, sizes, from, to);
  }

 private:
  template <class Real>
  bool is_packed_in(const Tensor& tensor) const {
    const Sizes packed = strides();
    for (const Dim dim : {kC, kD, kH, kW})
      if (sizes[dim] > 1 && tensor.strides[dim] != packed[dim]) return false;
    return tensor.type == kDataType<Real>;
  }
  template <class Real>
  View view_of(Real* buffer) const {
    return {reinterpret_cast<char*>(buffer), kDataType<Real>, strides()};
  }
  View view_of(const Tensor& tensor, const void* data) const {
    const int64_t* steps = tensor.strides;
    return cpu::view_of(data, tensor.type, {steps[kN], steps[kC], steps[kD], steps[kH], steps[kW]}).from(corner);
  }
};

// Going forward a tile owns `y`, and going backward `dx`. `y` has the windows that hold some of `dx`, and `x` all that
// the windows of `y` read.
struct Tile {
  Box x, y, dx;
};

// The axis between a box of inputs and a box of outputs, counted from their corners.
inline Axis axis_between(const Pooling& pooling, int dim, const Box& inputs, const Box& outputs) {
  Axis axis = pooling.axes[dim - kD];
  axis.input = inputs.sizes[dim];
  axis.output = outputs.sizes[dim];
  axis.pad += inputs.corner[dim] - outputs.corner[dim] * axis.stride;
  return axis;
}

class Tiling {
 public:
  // Unless `reduces`, no work runs across a vector's lanes, and the tensor's own layout is best.
  Tiling(const Pooling& pooling, const Tensor& x, bool backward, bool reduces) : x_(x), backward_(backward) {
    // A few buffers of this size stay in the second cache. Without passes there is just one, and often none.
    const int64_t tile_cells = reduces ? 1 << 15 : 1 << 18;
    constexpr int64_t kMostCells = 1 << 23;         // fewer channels than a vector, rather than larger buffers
    constexpr int64_t kLanes = 16;                  // a cache line of channels
    constexpr int64_t kLongRow = 128;               // worth vectors of its own
    constexpr int64_t kSmallPlanesCells = 1 << 13;  // worth the start of a tile
    constexpr int64_t kBandOverOverlap = 4;         // bounds the work that neighbouring bands both do
    std::copy_n(pooling.axes, kSpatialRank, axes_);
    while (band_dim_ < kW && band_axis().input == 1 && band_axis().output == 1) ++band_dim_;
    const Axis& band = band_axis();
    const Axis& row = axes_[kW - kD];
    int64_t slice = 1;  // cells of one channel, for each input of the band
    for (int dim = band_dim_ + 1; dim <= kW; ++dim) slice *= std::max(axes_[dim - kD].input, axes_[dim - kD].output);
    const int64_t least_inputs = std::max(band.reach(), kBandOverOverlap * (band.reach() - band.stride));
    const int64_t least_cells = slice * std::min(least_inputs, band.input), channels = x.dims[kC];

    const bool rows_fill_vectors = row.stride == 1 && row.input >= kLongRow;
    interleaved_ =
        channels > 1 && least_cells <= kMostCells / std::min(channels, kLanes) &&
        (x.nearest_layout() == Layout::kChannelsLast || (reduces && channels >= kLanes / 2 && !rows_fill_vectors));
    if (!interleaved_) {
      channels_ = std::max<int64_t>(kSmallPlanesCells / slice / std::max(band.input, band.output), 1);
    } else if (x.nearest_layout() == Layout::kChannelsLast) {
      channels_ = std::max(tile_cells / least_cells / kLanes * kLanes, kLanes);
    } else {
      channels_ = kLanes;
    }
    channels_ = std::min(channels_, channels);
    const int64_t inputs = std::max(least_inputs, tile_cells / channels_ / slice);
    const int64_t outputs = std::max<int64_t>(inputs / band.stride, 1);
    bands_ = ceil_div(backward ? band.input : band.output, backward ? outputs * band.stride : outputs);
    band_size_ = std::min(backward ? band.input : band.output, backward ? outputs * band.stride : outputs);
  }

  int64_t count() const { return x_.dims[kN] * ceil_div(x_.dims[kC], channels_) * bands_; }

  Tile operator[](int64_t index) const {
    const CutAxis forward{band_axis()}, transposed{band_axis(), true};
    const int64_t groups = ceil_div(x_.dims[kC], channels_), first = index % bands_ * band_size_;
    const Range own{first, std::min(first + band_size_, (backward_ ? transposed : forward).outputs())};
    const Range taps{0, band_axis().taps}, outputs = backward_ ? transposed.inputs_of(own, taps) : own;
    const Range inputs = outputs.size() > 0 ? forward.inputs_of(outputs, taps) : Range{};
    return tile_of(index / bands_ / groups, index / bands_ % groups * channels_, inputs, outputs, own);
  }

  // No tile has larger sizes.
  Tile largest() const {
    const CutAxis forward{band_axis()}, transposed{band_axis(), true};
    const int64_t outputs = backward_ ? transposed.most_inputs(band_size_, band_axis().taps) : band_size_;
    return tile_of(0, 0, {0, forward.most_inputs(outputs, band_axis().taps)}, {0, outputs}, {0, band_size_});
  }

 private:
  const Axis& band_axis() const { return axes_[band_dim_ - kD]; }

  Tile tile_of(int64_t image, int64_t channel, Range inputs, Range outputs, Range own) const {
    auto box = [&](int64_t Axis::*size, Range band) {
      Box result{{image, channel},
                 {1, std::min(channels_, x_.dims[kC] - channel), axes_[0].*size, axes_[1].*size, axes_[2].*size, 1},
                 interleaved_};
      result.corner[band_dim_] = band.begin;
      result.sizes[band_dim_] = band.size();
      return result;
    };
    return {box(&Axis::input, inputs), box(&Axis::output, outputs), box(&Axis::input, backward_ ? own : inputs)};
  }

  Tensor x_;
  Axis axes_[kSpatialRank];
  bool backward_, interleaved_ = false;
  int band_dim_ = kD;
  int64_t channels_ = 1, bands_ = 1, band_size_ = 1;
};

}  // namespace convprim::cpu
