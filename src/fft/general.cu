// The FFT backend's kernels for any card, type and rank. A thread owns a few points of one plane, and the lanes of a
// warp run along whichever index is contiguous in the spectrum.
#include "fft/butterfly.h"
#include "fft/kernels.h"
#include "fft/noise.h"
#include "fft/settle.cuh"
#include "runtime/launch.h"

namespace convprim::fft {
namespace {

constexpr int kThreads = 256, kMeasuringThreads = 1024;
constexpr int kThreadPoints = 16;  // enough to pay for finding the plane

struct Tiles {
  ViewedData tensor;
  Spectrum spectrum;
  Divisor lengths[kSpatialRank];
  int fold;
  int threads_per_plane;
};

// One of the two real elements that make up a point.
struct Element {
  int64_t offset;
  bool inside;
};

// Calls visit(point, real element, imaginary element, twist, channel, index of the plane) for each of this thread's
// points.
template <class Real, class Visit>
DEVICE void for_each_point(const Tiles& tiles, const Visit& visit) {
  const Spectrum& spectrum = tiles.spectrum;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= int64_t(spectrum.planes()) * tiles.threads_per_plane) return;
  const int fastest = spectrum.by_frequency ? spectrum.planes() : tiles.threads_per_plane;
  const int fast = int(thread % fastest), slow = int(thread / fastest);
  const int index = spectrum.by_frequency ? fast : slow;
  const Plane plane = spectrum.plane(tiles.tensor.view, index);
  auto* points = static_cast<Complex<Real>*>(spectrum.data) + index * spectrum.plane_stride();
  for (int point = spectrum.by_frequency ? slow : fast; point < spectrum.points; point += tiles.threads_per_plane) {
    Element halves[2] = {{plane.offset, true}, {plane.offset, true}};
    Real turns = 0;  // of half a circle
    int rest = point;
#pragma unroll
    for (int axis = kSpatialRank - 1; axis >= 0; --axis) {
      const int digit = tiles.lengths[axis].peel(rest),
                half_length = axis == tiles.fold ? tiles.lengths[axis].value : 0;
      if (axis == tiles.fold) turns = Real(digit) / Real(2 * half_length);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int at = digit + half * half_length;
        halves[half].offset += at * tiles.tensor.view.strides[axis];
        halves[half].inside = halves[half].inside && at >= plane.begin[axis] && at < plane.end[axis];
      }
    }
    Complex<Real> twist;
    sincospi(turns, &twist.im, &twist.re);
    visit(points[point * spectrum.point_stride()], halves[0], halves[1], twist, plane.channel, index);
  }
}

template <class T, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kThreads) fold_kernel(const __grid_constant__ Tiles tiles) {
  auto read = [&](const Element& element) {
    return element.inside ? Real(static_cast<const T*>(tiles.tensor.data)[element.offset]) : Real(0);
  };
  for_each_point<Real>(tiles, [&](Complex<Real>& point, const Element& re, const Element& im,
                                  const Complex<Real>& twist, int64_t /*channel*/, int /*index*/) {
    point = Complex<Real>{read(re), read(im)} * twist;
  });
}

// A block owns 2^plane_bits planes. Before a transform they write the plane's energy.
// After an inverse one they replace the product of energies with the level above which its results are trusted.
template <class Real>
__global__ void __launch_bounds__(kMeasuringThreads)
    measure_kernel(const __grid_constant__ Spectrum spectrum, int plane_bits, bool is_result, bool is_signal,
                   float noise) {
  __shared__ Real energies[kMeasuringThreads], peaks[kMeasuringThreads];
  const int thread = int(threadIdx.x), planes = 1 << plane_bits, sharers = int(blockDim.x) >> plane_bits;
  const int64_t index = (int64_t(blockIdx.x) << plane_bits) + (thread & (planes - 1));
  const bool exists = index < spectrum.planes();
  const auto* points = static_cast<const Complex<Real>*>(spectrum.data) + index * spectrum.plane_stride();
  Real energy = 0, peak = 0;
#pragma unroll 8
  for (int point = thread >> plane_bits; point < (exists ? spectrum.points : 0); point += sharers) {
    const Complex<Real> value = points[point * spectrum.point_stride()];
    energy += value.re * value.re + value.im * value.im;
    peak = fmax(peak, fmax(fabs(value.re), fabs(value.im)));
  }
  for (int half = int(blockDim.x) / 2; half >= planes; half /= 2) {
    if (thread >= half && thread < 2 * half) {
      energies[thread] = energy;
      peaks[thread] = peak;
    }
    __syncthreads();
    if (thread >= half) continue;
    energy += energies[thread + half];
    peak = fmax(peak, peaks[thread + half]);
  }
  if (thread >= planes || !exists) return;
  Complex<Real>& last = *spectrum.energy<Real>(int(index));
  last = is_result ? Complex<Real>{noise * trusted_level(last, spectrum.points, peak), 0}
                   : energy_point(energy + (peak > 0 ? kLeastEnergy<Real> : 0), is_signal);
}

template <class T, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kThreads)
    unfold_kernel(const __grid_constant__ Tiles tiles, const __grid_constant__ Destination<Real> destination) {
  int suspects = 0;
  for_each_point<Real>(tiles, [&](const Complex<Real>& point, const Element& re, const Element& im,
                                  const Complex<Real>& twist, int64_t channel, int index) {
    if (!re.inside && !im.inside) return;
    const Complex<Real> sums = times_conjugate(point, twist);
    const Real level = tiles.spectrum.energy<Real>(index)->re;
    auto* data = static_cast<T*>(tiles.tensor.data);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const auto [offset, inside] = half == 0 ? re : im;
      Real sum = half == 0 ? sums.re : sums.im;
      if (!inside) continue;
      if (is_trusted(sum, level) || destination.is_loud(offset, level)) {
        sum *= destination.inverse_gain;
      } else if (!settle(destination, offset, level, suspects++ == 0 ? kLongLook : kShortLook, sum)) {
        continue;
      }
      data[offset] = destination.epilogue.template finish<T>(sum, offset, channel);
    }
  });
}

// A thread owns one frequency of one plane of the result.
template <class Real>
__global__ void __launch_bounds__(kThreads) product_kernel(const __grid_constant__ Product product) {
  const Spectrum &signal = product.signal, &kernel = product.kernel, &result = product.result;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= int64_t(result.planes()) * result.frequencies()) return;
  const int index = int(thread / result.frequencies()), point = int(thread - int64_t(index) * result.frequencies());
  int row = index;  // of all groups
  const int n = result.pitch.peel(row), group = result.rows.quotient(row);
  if (n >= result.range.columns) return;
  auto at = [&](const Spectrum& spectrum, int plane) {
    return static_cast<Complex<Real>*>(spectrum.data) + plane * spectrum.plane_stride() +
           point * spectrum.point_stride();
  };
  const Complex<Real>*a = at(signal, row * signal.pitch.value),
        *b = at(kernel, (group * kernel.range.rows + n) * kernel.pitch.value);
  Complex<Real> sum{0, 0};
#pragma unroll 8
  for (int k = 0; k < signal.range.columns; ++k)
    add_times_conjugate(sum, a[k * signal.plane_stride()], b[k * kernel.plane_stride()]);
  *at(result, index) = product.accumulate ? *at(result, index) + sum : sum;
}

Grid grid_of(int64_t threads) { return {dim3(unsigned(ceil_div(threads, kThreads))), kThreads}; }

Tiles tiles_of(const Tiling& tiling, int fold, const ViewedData& tensor, const Spectrum& spectrum) {
  const int* lengths = tiling.lengths;
  return {tensor,
          spectrum,
          {Divisor(lengths[0]), Divisor(lengths[1]), Divisor(lengths[2])},
          fold,
          ceil_div(spectrum.points, kThreadPoints)};
}

void measure(Context& context, const Spectrum& spectrum, const ViewedData& tensor, bool is_result, float noise) {
  constexpr int kNeighbourBits = 4;  // planes whose points fill a cache line
  const int plane_bits = spectrum.by_frequency ? kNeighbourBits : 0;
  int threads = 32;
  while (threads < kMeasuringThreads && (threads >> plane_bits) * kThreadPoints < spectrum.points) threads *= 2;
  launch(context, tensor.view.type == DataType::kDouble ? measure_kernel<double> : measure_kernel<float>,
         {dim3(unsigned(ceil_div(int64_t(spectrum.planes()), 1 << plane_bits))), threads}, spectrum, plane_bits,
         is_result, tensor.is_signal, noise);
}

}  // namespace

void fold_tiles(Context& context, const Tiling& tiling, int fold, const ViewedData& from, const Spectrum& to) {
  const Tiles tiles = tiles_of(tiling, fold, from, to);
  with_type(from.view.type, [&](auto element) {
    launch(context, fold_kernel<decltype(element)>, grid_of(int64_t(to.planes()) * tiles.threads_per_plane), tiles);
  });
  measure(context, to, from, false, 1);
}

void unfold_tiles(Context& context, const Tiling& tiling, int fold, const Spectrum& from, const Operands& operands,
                  float noise) {
  const ViewedData& to = operands.result;
  measure(context, from, to, true, noise);
  const Tiles tiles = tiles_of(tiling, fold, to, from);
  with_type(to.view.type, [&](auto element) {
    using T = decltype(element);
    launch(context, unfold_kernel<T>, grid_of(int64_t(from.planes()) * tiles.threads_per_plane), tiles,
           operands.destination<Accumulator<T>>());
  });
}

void multiply_plainly(Context& context, const Product& product, bool is_double) {
  launch(context, is_double ? product_kernel<double> : product_kernel<float>,
         grid_of(int64_t(product.result.planes()) * product.result.frequencies()), product);
}

}  // namespace convprim::fft
