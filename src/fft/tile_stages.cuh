// The steps of a tile program. Each is done by the whole block, and a thread takes one butterfly at a time.
#pragma once
#include "fft/butterfly.h"
#include "fft/noise.h"
#include "fft/tile_program.h"

namespace convprim::fft {

using Point = Complex<float>;

// exp(i pi * half_turns)
DEVICE Point half_turned(float half_turns) {
  Point root;
  sincospif(half_turns, &root.im, &root.re);
  return root;
}

template <int kSign>
DEVICE Point twiddled(const Point& point, const Point& factor) {
  return kSign == kForward ? point * factor : times_conjugate(point, factor);
}

DEVICE Point load_point(const Point* point) { return bit_cast<Point>(__ldg(reinterpret_cast<const float2*>(point))); }

// Walks global memory in bytes, which takes two instructions a step. An index times a stride takes four.
template <class T>
class Walker {
 public:
  DEVICE Walker(void* data, int64_t offset, int64_t stride)
      : at_(static_cast<char*>(data) + offset * sizeof(T)), step_(stride * sizeof(T)) {}

  DEVICE T* next() {
    char* here = at_;
    at_ += step_;
    return reinterpret_cast<T*>(here);
  }

 private:
  char* at_;
  int64_t step_;
};

template <class T>
DEVICE T load_if(bool present, const T* from) {
  return present ? __ldg(from) : 0;
}

// A butterfly of the outermost stage. Its real elements i and i + radix make up its point i.
struct OuterButterfly {
  DEVICE OuterButterfly(const TileProgram& program, const Port& port, const Place* places, Point* planes, int number) {
    const int first = port.first.peel(number), second = port.second.peel(number);
    plane = port.planes_first ? first : number;
    const int column = port.planes_first ? second : first;
    const int step = port.planes_first ? number : second;
    const bool flat = program.shape.cross < 0;
    const int across = flat ? 0 : column;
    const Place place = places[plane];
    start = flat ? column : step;
    gap = program.outer_gap.value;
    auto elements_before = [&](int end) {
      return (uint64_t(1) << program.outer_gap.quotient(end - start + gap - 1)) - 1;
    };
    const bool crosses = unsigned(across - place.cross_begin) < unsigned(place.cross_count);
    present = crosses ? elements_before(place.fold_end) & ~elements_before(place.fold_begin) : 0;
    offset = place.offset + start * port.fold_stride + across * port.cross_stride;
    channel = place.channel;
    points = planes + plane * program.shape.plane_pitch + step * program.shape.row_pitch + column;
    stride = gap * port.fold_stride;
    apart = program.outer_steps * program.shape.row_pitch;
  }

  DEVICE bool has(int element) const { return (uint32_t(present >> (element & 32)) & 1U << element % 32) != 0; }

  // An element that the last stage has put back into shared memory.
  DEVICE float stored(int element, int radix) const {
    return element < radix ? points[element * apart].re : points[(element - radix) * apart].im;
  }

  // The twiddle factors, each times the part of the fold's twist that the butterfly's inputs share. Along a single axis
  // their table would be as large as a plane, so they are made as powers.
  template <int kSign, int kRadix>
  DEVICE void twiddle(Point (&x)[kRadix], bool flat, const Point* twiddles) const {
    if (flat) {
      const float share = float(start) / float(gap * kRadix);
      Point factor = half_turned(-kSign * 0.5F * share);
      const Point ratio = half_turned(kSign * 2 * share);
#pragma unroll
      for (int k = 0; k < kRadix; ++k) {
        x[k] = x[k] * factor;
        factor = factor * ratio;
      }
    } else if (start > 0) {
#pragma unroll
      for (int k = 0; k < kRadix; ++k) x[k] = twiddled<kSign>(x[k], twiddles[start * kRadix + k]);
    }
  }

  Point* points;
  uint64_t present;        // a bit for each element that the tensor has
  int64_t offset, stride;  // of its elements in the tensor
  int start, gap;          // the same along the folded axis
  int plane, channel, apart;
};

// The part of the twist that differs among a butterfly's inputs.
template <int kSign, int kRadix>
DEVICE void twist(Point (&x)[kRadix]) {
  unrolled<kRadix>([&](auto q) { x[q] = rotate<float, -kSign* decltype(q)::value, 4 * kRadix>(x[q]); });
}

template <int kRadix>
DEVICE float& element_of(Point (&x)[kRadix], int element) {
  return element < kRadix ? x[element].re : x[element - kRadix].im;
}

template <int kRadix>
DEVICE void load_stage(const TileProgram& program, const Place* places, Point* planes, const Point* twiddles) {
  const Port& port = program.in;
  const DataType type = port.tensor.view.type;
#pragma unroll 1
  for (int number = int(threadIdx.x); number < port.butterflies; number += int(blockDim.x)) {
    const OuterButterfly outer(program, port, places, planes, number);
    Point x[kRadix];
    if (type == DataType::kFloat) {
      Walker<float> from(port.tensor.data, outer.offset, outer.stride);
#pragma unroll
      for (int i = 0; i < 2 * kRadix; ++i) element_of(x, i) = load_if(outer.has(i), from.next());
    } else {
      Walker<uint16_t> from(port.tensor.data, outer.offset, outer.stride);
      uint32_t bits[2 * kRadix];
#pragma unroll
      for (int i = 0; i < 2 * kRadix; ++i) bits[i] = load_if(outer.has(i), from.next());
      auto widen = [&](auto element) {
#pragma unroll
        for (int i = 0; i < 2 * kRadix; ++i) element_of(x, i) = float(bit_cast<decltype(element)>(uint16_t(bits[i])));
      };
      type == DataType::kHalf ? widen(Half{}) : widen(Bfloat16{});
    }
    twist<kForward>(x);
    butterfly<float, kForward>(x);
    outer.twiddle<kForward>(x, program.shape.cross < 0, twiddles);
#pragma unroll
    for (int k = 0; k < kRadix; ++k) outer.points[k * outer.apart] = x[k];
  }
}

// Whether the epilogue is a multiply-add, which the unrolled stores can do.
DEVICE bool is_affine(const Epilogue<float>& epilogue) {
  return epilogue.residual == nullptr && epilogue.activation.mode == ActivationMode::kIdentity;
}

// Calls function(T{}) with a tensor's type, which is never double here.
template <class Function>
DEVICE void with_port_type(const Port& port, const Function& function) {
  const DataType type = port.tensor.view.type;
  type == DataType::kFloat ? function(float{}) : type == DataType::kHalf ? function(Half{}) : function(Bfloat16{});
}

// The sums go back to shared memory if the epilogue is not affine, and if any is suspect. Returns a bit for each of
// this thread's rounds whose butterfly has a suspect.
template <int kRadix>
DEVICE uint32_t store_stage(const TileProgram& program, const Place* places, Point* planes, const Point* twiddles,
                            const Ledger& ledger) {
  const Port& port = program.out;
  const Epilogue<float>& epilogue = program.destination.epilogue;
  uint32_t own_rounds = 0;
#pragma unroll 1
  for (int number = int(threadIdx.x), round = 0; number < port.butterflies; number += int(blockDim.x), ++round) {
    const OuterButterfly outer(program, port, places, planes, number);
    if (outer.present == 0) continue;
    Point x[kRadix];
#pragma unroll
    for (int k = 0; k < kRadix; ++k) x[k] = outer.points[k * outer.apart];
    outer.twiddle<kInverse>(x, program.shape.cross < 0, twiddles);
    butterfly<float, kInverse>(x);
    twist<kInverse>(x);
    // The level is never finite where a sum is not, so the least of the others tells all.
    float least = INFINITY;
    auto watch = [&](int i) { least = fminf(least, fabsf(element_of(x, i))); };
    if (is_affine(epilogue)) {
      with_port_type(port, [&](auto element) {
        using T = decltype(element);
        const float bias = epilogue.bias_of<T>(outer.channel),
                    scale = epilogue.scale_of<T>(outer.channel) * program.destination.inverse_gain;
        Walker<T> to(port.tensor.data, outer.offset, outer.stride);
#pragma unroll
        for (int i = 0; i < 2 * kRadix; ++i) {
          const T value(scale * element_of(x, i) + bias);
          T* address = to.next();
          if (outer.has(i)) *address = value;
          if (outer.has(i)) watch(i);
        }
      });
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kRadix; ++i)
        if (outer.has(i)) watch(i);
    }
    const bool is_suspect = !is_trusted(least, ledger.levels[outer.plane]);
    if (!is_suspect && is_affine(epilogue)) continue;
#pragma unroll
    for (int q = 0; q < kRadix; ++q) outer.points[q * outer.apart] = x[q];
    own_rounds |= uint32_t(is_suspect) << round;
  }
  return own_rounds;
}

// Stores the sums that are trusted. A thread reads back only what it wrote itself.
DEVICE void finish_stores(const TileProgram& program, const Place* places, Point* planes, const Ledger& ledger) {
  const Destination<float>& destination = program.destination;
  const Port& port = program.out;
  const int radix = program.outer_radix;
  for (int number = int(threadIdx.x); number < port.butterflies; number += int(blockDim.x)) {
    const OuterButterfly outer(program, port, places, planes, number);
    const float level = ledger.levels[outer.plane];
    with_port_type(port, [&](auto element) {
      using T = decltype(element);
#pragma unroll 1
      for (int i = 0; i < 2 * radix; ++i) {
        if (!outer.has(i)) continue;
        const float sum = outer.stored(i, radix);
        if (!is_trusted(sum, level)) continue;
        const int64_t offset = outer.offset + i * outer.stride;
        static_cast<T*>(port.tensor.data)[offset] =
            destination.epilogue.finish<T>(sum * destination.inverse_gain, offset, outer.channel);
      }
    });
  }
}

template <int kSign, int kRadix>
DEVICE void middle_stage(const Stage& stage, Point* planes, const Point* twiddles) {
  const int apart = stage.apart;
#pragma unroll 1
  for (int number = int(threadIdx.x); number < stage.butterflies; number += int(blockDim.x)) {
    int segment = number;
    const int first = stage.first.peel(segment), second = stage.second.peel(segment), step = stage.steps.peel(segment);
    Point* points = planes + first * stage.first_stride + second * stage.second_stride + step * stage.step_stride +
                    segment * stage.segment_stride;
    const Point* factors = twiddles + stage.twiddles + step * kRadix;
    Point x[kRadix];
#pragma unroll
    for (int q = 0; q < kRadix; ++q) x[q] = points[q * apart];
    if (kSign == kInverse && step > 0) {
#pragma unroll
      for (int k = 1; k < kRadix; ++k) x[k] = times_conjugate(x[k], factors[k]);
    }
    butterfly<float, kSign>(x);
    if (kSign == kForward && step > 0) {
#pragma unroll
      for (int k = 1; k < kRadix; ++k) x[k] = x[k] * factors[k];
    }
#pragma unroll
    for (int q = 0; q < kRadix; ++q) points[q * apart] = x[q];
  }
}

// What the innermost stage does, in this order. In a spectrum, a plane's frequencies are numbered down its columns.
struct InnerWork {
  bool from_spectrum, forward, to_spectrum, multiplies, inverse;
};

template <int kRadix>
DEVICE void inner_stage(const TileProgram& program, const InnerWork& work, int first_plane, const Place* places,
                        Point* planes) {
  const Stage& stage = program.inner;
  const Spectrum& spectrum = program.in.spectrum;
  const int count = spectrum.planes() - first_plane;
  const int64_t point_stride = spectrum.point_stride(), stride = program.shape.rows * point_stride;
#pragma unroll 1
  for (int number = int(threadIdx.x); number < stage.butterflies; number += int(blockDim.x)) {
    int segment = number;
    const int first = stage.first.peel(segment), second = stage.second.peel(segment);
    const int plane = program.inner_planes_first ? first : second, row = program.inner_planes_first ? second : first;
    if (plane >= count) continue;
    Point* points = planes + first * stage.first_stride + second * stage.second_stride + segment * kRadix;
    const int64_t index = work.multiplies ? places[plane].group : first_plane + plane;
    Walker<Point> global(work.multiplies ? program.kernel.data : spectrum.data,
                         index * spectrum.plane_stride() + (segment * kRadix * program.shape.rows + row) * point_stride,
                         stride);
    Point x[kRadix];
    if (work.from_spectrum) {
#pragma unroll
      for (int k = 0; k < kRadix; ++k) x[k] = load_point(global.next());
    } else {
#pragma unroll
      for (int q = 0; q < kRadix; ++q) x[q] = points[q];
    }
    if (work.forward) butterfly<float, kForward>(x);
    if (work.to_spectrum) {
#pragma unroll
      for (int k = 0; k < kRadix; ++k) *global.next() = x[k];
      continue;
    }
    if (work.multiplies) {
#pragma unroll
      for (int k = 0; k < kRadix; ++k) x[k] = times_conjugate(x[k], load_point(global.next()));
    }
    if (work.inverse) butterfly<float, kInverse>(x);
#pragma unroll
    for (int q = 0; q < kRadix; ++q) points[q] = x[q];
  }
}

// Replaces each tile's signals with its results, where there are up to kWidth of each.
template <int kWidth>
DEVICE void mix_planes(const TileProgram& program, const Place* places, Point* planes) {
  constexpr int kBatch = 16 / (kWidth * kWidth);  // frequencies whose loads are in flight together
  const int points = program.kernel.points, pitch = program.shape.plane_pitch,
            kernel_pitch = int(program.kernel.plane_stride());
  const int inputs = program.kernel.range.columns, outputs = program.kernel.range.rows;
  for (int first = 0; first < program.shape.planes; first += program.in.spectrum.pitch.value) {
    if (places[first].group >= program.kernel.range.groups) break;
    const Point* kernel =
        static_cast<const Point*>(program.kernel.data) + int64_t(places[first].group) * outputs * inputs * kernel_pitch;
#pragma unroll 1
    for (int start = int(threadIdx.x); start < points; start += kBatch * int(blockDim.x)) {
      Point factors[kBatch][kWidth * kWidth];
#pragma unroll
      for (int i = 0; i < kBatch * kWidth * kWidth; ++i) {
        const int frequency = start + i / (kWidth * kWidth) * int(blockDim.x), n = i / kWidth % kWidth, k = i % kWidth;
        const bool present = frequency < points && n < outputs && k < inputs;
        factors[i / (kWidth * kWidth)][n * kWidth + k] =
            present ? load_point(kernel + (n * inputs + k) * kernel_pitch + frequency) : Point{0, 0};
      }
#pragma unroll
      for (int batch = 0; batch < kBatch; ++batch) {
        int column = start + batch * int(blockDim.x);
        if (column >= points) break;
        const int row = program.rows.peel(column);
        Point* point = planes + first * pitch + row * program.shape.row_pitch + column;
        Point sums[kWidth] = {};
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          const Point signal = k < inputs ? point[k * pitch] : Point{0, 0};
#pragma unroll
          for (int n = 0; n < kWidth; ++n) add_times_conjugate(sums[n], signal, factors[batch][n * kWidth + k]);
        }
#pragma unroll
        for (int n = 0; n < kWidth; ++n)
          if (n < outputs) point[n * pitch] = sums[n];
      }
    }
  }
}

}  // namespace convprim::fft
