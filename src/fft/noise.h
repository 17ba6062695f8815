// Which of a transform's results can be trusted.
//
// A transform spreads its rounding errors over the whole tile, however small an output's own terms are. The errors
// follow the larger of two things: the tile's largest result, and the size that its results would have if nothing
// cancelled, which is the sum over k of the signal's energy times the kernel's. Each spectrum carries its energy as one
// more frequency, so the product makes that sum along with the rest.
//
// A result far above the errors stands, and so does one whose terms are. The others come from the plain sum. A NaN, an
// infinity or an overflow makes the energy non-finite, and then nothing in the tile is trusted.
#pragma once
#include <cmath>

#include "fft/butterfly.h"

namespace convprim::fft {

// An energy that is not zero is at least this, which keeps a plane of tiny values apart from a silent one.
template <class Real>
constexpr Real kLeastEnergy = sizeof(Real) == 4 ? Real(0x1p-110) : Real(0x1p-1000);

// The errors stay below 2^-8 of this share of a tile's size in float, and below 2^-30 of it in double.
template <class Real>
constexpr Real kTrustedShare = sizeof(Real) == 4 ? Real(0x1p-10) : Real(0x1p-18);

// A product that is split for the tensor cores errs by more than one in float, and its levels are higher by this
// factor.
constexpr float kSplitProductNoise = 4;

// Planes that are alike round alike, so the errors of a chain of additions can grow with its length. The levels allow
// for this many.
constexpr int64_t longest_chain(size_t real_bytes) { return 256 / int64_t(real_bytes); }

// The product's imaginary part is zero only if, for every k, the signal or the kernel is silent.
template <class Real>
HOST_DEVICE Complex<Real> energy_point(Real energy, bool is_signal) {
  return {energy, Real(is_signal && energy != 0)};
}

// A result is trusted if its magnitude is above both levels. They include the transforms' gain, which is `points`.
template <class Real>
HOST_DEVICE Real level_by_energy(const Complex<Real>& product, int points) {
  if (product.re == 0 && product.im == 0) return -1;
  return kTrustedShare<Real> * std::sqrt(product.re + kLeastEnergy<Real>) * std::sqrt(Real(points) / 2);
}

template <class Real>
HOST_DEVICE Real level_by_peak(Real peak) {
  constexpr Real kPeakToSize = 4;  // of normal data
  return peak > 0 ? kTrustedShare<Real> / kPeakToSize * peak : -1;
}

template <class Real>
HOST_DEVICE Real trusted_level(const Complex<Real>& product, int points, Real peak) {
  const Real by_energy = level_by_energy(product, points), by_peak = level_by_peak(peak);
  return by_peak > by_energy ? by_peak : by_energy;
}

template <class Real>
HOST_DEVICE bool is_trusted(Real result, Real level) {
  return std::abs(result) > level;
}

}  // namespace convprim::fft
