// One output of a convolution as a plain sum in double, and the data that it is tried on. The same code serves the host
// and the GPU, and shares nothing with the library.
#pragma once
#include <convprim.h>

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define BENCH_HOST_DEVICE __host__ __device__
#else
#define BENCH_HOST_DEVICE
#endif

namespace bench {

BENCH_HOST_DEVICE inline uint64_t scramble(uint64_t index) {
  uint64_t bits = (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Close to a standard normal: the sum of four uniform numbers, scaled by a constant that fills a double's fraction.
BENCH_HOST_DEVICE inline double random_normal(uint64_t index) {
  constexpr double kScale = 1.7320508075688772 / 65536;
  const uint64_t bits = scramble(index);
  return kScale * (int((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48)) - 2 * 65535);
}

// Batch or filter, channel, and three spatial axes.
struct Index {
  int64_t at[5];
};

struct Operand {
  Index dims, strides;

  BENCH_HOST_DEVICE int64_t offset(const Index& index) const {
    int64_t sum = 0;
    for (int axis = 0; axis < 5; ++axis) sum += index.at[axis] * strides.at[axis];
    return sum;
  }
};

struct Reference {
  convprimDataType_t type;
  convprimPass_t pass;
  Operand x, w, y;
  Index stride, pad, dilation;  // on the spatial axes
  int64_t group_outputs;
  bool flipped;
  const void* inputs[2];  // in the order of the C API's call

  // The axes that a pass sums over: one of channels or the batch, and three spatial ones.
  BENCH_HOST_DEVICE Index summed() const {
    Index sizes = pass == CONVPRIM_PASS_BACKWARD_FILTER ? y.dims : w.dims;
    sizes.at[1] = pass == CONVPRIM_PASS_FORWARD         ? w.dims.at[1]
                  : pass == CONVPRIM_PASS_BACKWARD_DATA ? group_outputs
                                                        : y.dims.at[0];
    return sizes;
  }
  BENCH_HOST_DEVICE int64_t terms() const {
    const Index sizes = summed();
    return sizes.at[1] * sizes.at[2] * sizes.at[3] * sizes.at[4];
  }

  // Term `number` of the output at `out`. load(pointer, offset) gives an element as a double.
  template <class Load>
  BENCH_HOST_DEVICE double term(const Index& out, int64_t number, Load load) const {
    const bool forward = pass == CONVPRIM_PASS_FORWARD, data = pass == CONVPRIM_PASS_BACKWARD_DATA;
    const Index sizes = summed();
    Index in_x = out, in_w = out, in_y = out;
    for (int axis = 4; axis >= 2; --axis) {
      (forward || data ? in_w : in_y).at[axis] = number % sizes.at[axis];
      number /= sizes.at[axis];
      const int64_t tap = flipped ? w.dims.at[axis] - 1 - in_w.at[axis] : in_w.at[axis];
      const int64_t shift = tap * dilation.at[axis] - pad.at[axis];
      if (data) {
        const int64_t start = in_x.at[axis] - shift;
        in_y.at[axis] = start / stride.at[axis];
        if (start < 0 || start % stride.at[axis] != 0 || in_y.at[axis] >= y.dims.at[axis]) return 0;
      } else {
        in_x.at[axis] = in_y.at[axis] * stride.at[axis] + shift;
        if (in_x.at[axis] < 0 || in_x.at[axis] >= x.dims.at[axis]) return 0;
      }
    }
    const int64_t group_inputs = w.dims.at[1];
    if (data) {
      in_w.at[0] = in_y.at[1] = out.at[1] / group_inputs * group_outputs + number;
      in_w.at[1] = out.at[1] % group_inputs;
      return load(inputs[0], w.offset(in_w)) * load(inputs[1], y.offset(in_y));
    }
    if (forward) {
      in_w.at[0] = out.at[1];
      in_w.at[1] = number;
    } else {
      in_x.at[0] = in_y.at[0] = number;
      in_y.at[1] = out.at[0];
    }
    in_x.at[1] = in_w.at[0] / group_outputs * group_inputs + in_w.at[1];
    return load(inputs[0], x.offset(in_x)) * load(inputs[1], forward ? w.offset(in_w) : y.offset(in_y));
  }
};

}  // namespace bench
