// How the spectra of a range of planes lie in GPU memory.
#pragma once
#include "fft/butterfly.h"
#include "fft/view.h"

namespace convprim::fft {

// Planes are numbered by group, row and column, with rows padded to `pitch`. Either each plane's frequencies lie
// together, or each frequency's planes do, and are then a row-major matrix for each group. A plane's energy
// follows its `points` frequencies as one more: see noise.h.
struct Spectrum {
  // Rows of a matrix start on a 32-byte sector.
  static constexpr int kPitchMultiple = 4;
  static int64_t pitch_for(int64_t columns, bool by_frequency) {
    return round_up(columns, by_frequency ? kPitchMultiple : 1);
  }

  // The complex numbers that a plane takes.
  HOST_DEVICE static int size_for(int points, bool by_frequency) {
    return round_up(points + 1, by_frequency ? 1 : kPitchMultiple);
  }

  Spectrum() = default;
  Spectrum(void* data, const Range& range, int points, bool by_frequency)
      : data(data),
        range(range),
        pitch(pitch_for(range.columns, by_frequency)),
        rows(range.rows),
        points(points),
        by_frequency(by_frequency) {}

  void* data = nullptr;
  Range range;
  Divisor pitch, rows;
  int points = 0;
  bool by_frequency = false;

  HOST_DEVICE int planes() const { return range.groups * range.rows * pitch.value; }
  HOST_DEVICE int frequencies() const { return points + 1; }
  // In complex numbers.
  HOST_DEVICE int64_t plane_stride() const { return by_frequency ? 1 : size_for(points, false); }
  HOST_DEVICE int64_t point_stride() const { return by_frequency ? planes() : 1; }

  template <class Real>
  HOST_DEVICE Complex<Real>* energy(int index) const {
    return static_cast<Complex<Real>*>(data) + (index * plane_stride() + points * point_stride());
  }

  HOST_DEVICE int group_of(int index) const { return rows.quotient(pitch.quotient(index)); }
  // Empty in a row's padding, and past the last plane.
  HOST_DEVICE Plane plane(const View& view, int index) const {
    const int column = pitch.peel(index), row = rows.peel(index);
    if (column >= range.columns || index >= range.groups) return {};
    return view.plane(range.first_group + index, range.first_row + row, range.first_column + column);
  }
};

// result (+)= signal * the conjugate transpose of kernel, for each frequency and group.
struct Product {
  Spectrum signal, kernel, result;
  bool accumulate = false;
};

}  // namespace convprim::fft
