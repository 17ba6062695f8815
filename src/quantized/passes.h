// The passes of quantized.h and operands.h, as functions of one index that either device runs. Each returns the largest
// magnitude that it has found, or 0.
#pragma once
#include "quantized/quantized.h"
#include "relu_pool/window.h"
#include "transform/coordinates.h"

namespace convprim::quantized {

constexpr int kWideLanes = 8;

using Index = int64_t[kRank];

HOST_DEVICE int64_t offset_in(const Tensor& tensor, const Index& at) {
  return tensor.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
}

// What conversion and pooling share. An index is kLanes neighbours along `lane_dim`.
struct Rescale {
  Operand from, to;
  double alpha, beta;
  Coordinates places;
  int lane_dim;

  HOST_DEVICE void find(int64_t index, int lanes, Index& at) const {
    places.find(index, at);
    for (int dim = 0; dim < kRank; ++dim) at[dim] *= dim == lane_dim ? lanes : 1;
  }

  // `values` are elements of `from`. Floats follow ONNX: a product to dequantize, and a quotient to quantize.
  template <class Real, int kLanes>
  HOST_DEVICE void store(Real (&values)[kLanes], const Index& at) const {
    const int64_t offset = offset_in(to.tensor, at);
    const Quantization &in = from.quantization, &out = to.quantization;
    Real old[kLanes] = {};
    if (beta != 0) read(to.tensor.type, to.data, offset, old);
    for (int i = 0; i < kLanes; ++i) {
      values[i] = (values[i] - Real(in.zero_point)) * Real(in.scale) * Real(alpha);
      if (beta != 0) values[i] = std::fma(Real(beta), (old[i] - Real(out.zero_point)) * Real(out.scale), values[i]);
      if (out.scale != 1) values[i] /= Real(out.scale);
    }
    write(to.tensor.type, const_cast<void*>(to.data), offset, values, out.zero_point);
  }
};

template <class Real, int kLanes>
struct Convert : Rescale {
  HOST_DEVICE float operator()(int64_t index) const {
    Index at;
    find(index, kLanes, at);
    Real values[kLanes] = {};
    read(from.tensor.type, from.data, offset_in(from.tensor, at), values);
    store(values, at);
    return 0;
  }
};

template <int kLanes>
struct Pool : Rescale {
  Pooling pooling;

  HOST_DEVICE float operator()(int64_t index) const {
    Index at;
    find(index, kLanes, at);
    const Window window(pooling, at[kD], at[kH], at[kW]);
    const bool is_max = pooling.mode == PoolingMode::kMax;
    const auto zero = float(from.quantization.zero_point);
    float results[kLanes];
    double sums[kLanes] = {};
    for (float& result : results) result = -INFINITY;
    window.for_each_tap([&](int32_t /*tap*/, int64_t d, int64_t h, int64_t w) {
      float values[kLanes] = {};
      read(from.tensor.type, from.data, from.tensor.offset(at[kN], at[kC], d, h, w), values);
      for (int i = 0; i < kLanes; ++i) {
        if (!is_max) sums[i] += values[i] - zero;
        if (is_max && beats(values[i], results[i])) results[i] = values[i];
      }
    });
    for (int i = 0; i < kLanes && !is_max; ++i) results[i] = float(sums[i] / double(window.divisor()) + zero);
    store(results, at);
    return 0;
  }
};

struct Finish {
  Operand sums;
  Tensor output;
  Target target;
  Coordinates places;

  HOST_DEVICE float operator()(int64_t index) const {
    Index at;
    places.find(index, at);
    const auto sum = read<double>(sums.tensor.type, sums.data, offset_in(sums.tensor, at));
    return target.real_magnitude(target.finish(sum, offset_in(output, at), at[kC]));
  }
};

// How the kernels' channels lie in the caller's: see operands.h. An index is 16 bytes.
struct Regrouping {
  Tensor from;
  const uint8_t* data = nullptr;
  uint8_t* to = nullptr;
  Coordinates places;                                           // of the copy, whose channels count in vectors
  int group_vectors, row_vectors, group_channels, folded_taps;  // a group has row_vectors for each folded row

  // Writes byte(tap, channel of the group) for each byte of a vector that is no padding.
  template <class Byte>
  HOST_DEVICE void fill(int64_t index, int vector, const Byte& byte) const {
    int tap = vector * kVectorBytes / group_channels, channel = vector * kVectorBytes % group_channels;
    Lanes<uint32_t, kVectorBytes / 4> words{};
    for (int i = 0; i < kVectorBytes; ++i) {
      if (tap < folded_taps) words.at[i / 4] |= uint32_t(byte(tap, channel)) << i % 4 * 8;
      if (++channel < group_channels) continue;
      channel = 0;
      ++tap;
    }
    reinterpret_cast<decltype(words)*>(to)[index] = words;
  }
};

struct CopyInput : Regrouping {
  Axis axes[kSpatialRank];  // position(place, folded tap) is where the caller has an element
  uint8_t padding;
  bool reads_vectors;

  HOST_DEVICE float operator()(int64_t index) const {
    Index at;
    places.find(index, at);
    const int group = int(at[kC]) / group_vectors, row = int(at[kC]) % group_vectors / row_vectors;
    const int vector = int(at[kC]) % row_vectors;
    const int64_t d = axes[0].position(at[kD], 0), h = axes[1].position(at[kH], row), w = axes[2].position(at[kW], 0);
    const bool has_row = d >= 0 && d < axes[0].input && h >= 0 && h < axes[1].input;
    const int64_t start = from.offset(at[kN], int64_t(group) * group_channels, d, h, w);
    if (reads_vectors && has_row && w >= 0 && w < axes[2].input) {
      using Vector = Lanes<uint32_t, kVectorBytes / 4>;
      reinterpret_cast<Vector*>(to)[index] = reinterpret_cast<const Vector*>(data + start)[vector];
      return 0;
    }
    const int width = has_row ? int(axes[2].input) : 0, dilation = int(axes[2].dilation);
    const uint32_t tap_stride = dilation * uint32_t(from.strides[kW]), channel_stride = uint32_t(from.strides[kC]);
    fill(index, vector, [&](int tap, int channel) {
      const bool exists = unsigned(int(w) + tap * dilation) < unsigned(width);
      return exists ? data[uint32_t(start) + tap * tap_stride + channel * channel_stride] : padding;
    });
    return 0;
  }
};

// The copy's filters are the output's channels. Its groups are merged ones, whose other blocks are zeros.
struct CopyFilter : Regrouping {
  int own_filters, own_channels;  // of one of the caller's groups, as the kernel sees them
  int all_filters;                // any further ones repeat the last
  bool is_backward;

  HOST_DEVICE float operator()(int64_t index) const {
    Index at;
    places.find(index, at);
    if (at[kN] >= all_filters) at[kN] = all_filters - 1;
    const int group = int(at[kN]) / own_filters, filter = int(at[kN]) % own_filters;
    const int first = group % (group_channels / own_channels) * own_channels;
    at[kH] += int(at[kC]) / row_vectors;
    const int64_t start = is_backward ? from.offset(int64_t(group) * own_channels, filter, at[kD], at[kH], at[kW])
                                      : from.offset(at[kN], 0, at[kD], at[kH], at[kW]);
    const int64_t channel_stride = from.strides[is_backward ? kN : kC];
    fill(index, int(at[kC]) % row_vectors, [&](int tap, int channel) -> uint8_t {
      channel -= first;
      return unsigned(channel) < unsigned(own_channels)
                 ? data[start + tap * from.strides[kW] + channel * channel_stride]
                 : 0;
    });
    return 0;
  }
};

// The wide filter of core/pixel_pairs.h, for channels in whole vectors. An index is 16 bytes.
struct PairFilter {
  Tensor from;
  const uint8_t* data;
  uint8_t* to;
  Coordinates places;  // of the copy, whose channels count in vectors
  int lead;

  HOST_DEVICE float operator()(int64_t index) const {
    Index at;
    places.find(index, at);
    int second_output = int(at[kN]), second_input = int(at[kC]) * kVectorBytes;
    const int filter = peel(second_output, from.dims[kN]), channel = peel(second_input, from.dims[kC]);
    const int64_t tap = 2 * at[kW] + second_input - second_output - lead;
    Lanes<uint8_t, kVectorBytes> bytes{};
    for (int i = 0; i < kVectorBytes; ++i)
      if (tap >= 0 && tap < from.dims[kW]) bytes.at[i] = data[from.offset(filter, channel + i, at[kD], at[kH], tap)];
    reinterpret_cast<decltype(bytes)*>(to)[index] = bytes;
    return 0;
  }
};

// Copies packed rows of bytes into rows of another length. A longer row repeats the last byte. An index is 16 bytes.
struct ResizeRows {
  const uint8_t* from;
  uint8_t* to;
  int from_length;
  Divisor to_length;
  int to_bytes;

  HOST_DEVICE float operator()(int64_t index) const {
    const int first = int(index) * kVectorBytes, count = to_bytes - first;
    int row = first, column = to_length.peel(row);
    Lanes<uint8_t, kVectorBytes> bytes{};
    for (int i = 0; i < kVectorBytes; ++i) {
      if (i < count) bytes.at[i] = from[row * from_length + (column < from_length ? column : from_length - 1)];
      if (++column < to_length.value) continue;
      column = 0;
      ++row;
    }
    if (count >= kVectorBytes) {
      reinterpret_cast<decltype(bytes)*>(to)[index] = bytes;
      return 0;
    }
    for (int i = 0; i < kVectorBytes; ++i)
      if (i < count) to[first + i] = bytes.at[i];
    return 0;
  }
};

namespace gpu {
// Raises `largest`, unless it is null.
template <class Pass>
void run(Context& context, int64_t count, const Pass& pass, float* largest = nullptr);
void clear(Context& context, float* largest);
// corrections[row] = factor * the sum of the row, which has so many vectors of int8.
void sum_rows(Context& context, const void* rows, int count, int vectors, int factor, int32_t* corrections);
}  // namespace gpu

}  // namespace convprim::quantized
