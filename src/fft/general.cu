// The FFT backend's kernels for any card, type and rank. A thread owns a few points of one plane, and the lanes of a
// warp run along whichever index is contiguous in the spectrum.
#include "fft/butterfly.h"
#include "fft/kernels.h"
#include "runtime/launch.h"

namespace convprim::fft {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadPoints = 16;  // enough to pay for finding the plane

struct Tiles {
  Operand tensor;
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

// Calls visit(point, real element, imaginary element, twist, channel) for each of this thread's points.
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
    visit(points[point * spectrum.point_stride()], halves[0], halves[1], twist, plane.channel);
  }
}

template <class T, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kThreads) fold_kernel(const __grid_constant__ Tiles tiles) {
  auto read = [&](const Element& element) {
    return element.inside ? Real(static_cast<const T*>(tiles.tensor.data)[element.offset]) : Real(0);
  };
  for_each_point<Real>(tiles, [&](Complex<Real>& point, const Element& re, const Element& im,
                                  const Complex<Real>& twist, int64_t /*channel*/) {
    point = Complex<Real>{read(re), read(im)} * twist;
  });
}

template <class T, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kThreads)
    unfold_kernel(const __grid_constant__ Tiles tiles, const Epilogue<Real> epilogue) {
  for_each_point<Real>(tiles, [&](const Complex<Real>& point, const Element& re, const Element& im,
                                  const Complex<Real>& twist, int64_t channel) {
    if (!re.inside && !im.inside) return;
    const Complex<Real> sums = times_conjugate(point, twist);
    auto* data = static_cast<T*>(tiles.tensor.data);
    if (re.inside) data[re.offset] = epilogue.template finish<T>(sums.re, re.offset, channel);
    if (im.inside) data[im.offset] = epilogue.template finish<T>(sums.im, im.offset, channel);
  });
}

// A thread owns one frequency of one plane of the result.
template <class Real>
__global__ void __launch_bounds__(kThreads) product_kernel(const __grid_constant__ Product product) {
  const Spectrum &signal = product.signal, &kernel = product.kernel, &result = product.result;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= int64_t(result.planes()) * result.points) return;
  const int index = int(thread / result.points), point = int(thread - int64_t(index) * result.points);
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

Tiles tiles_of(const Tiling& tiling, int fold, const Operand& tensor, const Spectrum& spectrum) {
  const int* lengths = tiling.lengths;
  return {tensor,
          spectrum,
          {Divisor(lengths[0]), Divisor(lengths[1]), Divisor(lengths[2])},
          fold,
          ceil_div(spectrum.points, kThreadPoints)};
}

}  // namespace

void fold_tiles(Context& context, const Tiling& tiling, int fold, const Operand& from, const Spectrum& to) {
  const Tiles tiles = tiles_of(tiling, fold, from, to);
  with_type(from.view.type, [&](auto element) {
    launch(context, fold_kernel<decltype(element)>, grid_of(int64_t(to.planes()) * tiles.threads_per_plane), tiles);
  });
}

void unfold_tiles(Context& context, const Tiling& tiling, int fold, const Spectrum& from, const Operand& to,
                  const Epilogue<double>& epilogue) {
  const Tiles tiles = tiles_of(tiling, fold, to, from);
  with_type(to.view.type, [&](auto element) {
    using T = decltype(element);
    launch(context, unfold_kernel<T>, grid_of(int64_t(from.planes()) * tiles.threads_per_plane), tiles,
           epilogue.as<Accumulator<T>>());
  });
}

void multiply_plainly(Context& context, const Product& product, bool is_double) {
  launch(context, is_double ? product_kernel<double> : product_kernel<float>,
         grid_of(int64_t(product.result.planes()) * product.result.points), product);
}

}  // namespace convprim::fft
