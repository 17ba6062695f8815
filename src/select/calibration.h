// Puts the GPU solvers' estimates on one scale.
#pragma once
#include "core/solver.h"

namespace convprim {

// A solver's model knows how its time grows with the problem. These constants say how far off it is on the whole.
struct Correction {
  const char* solver = nullptr;
  double factor[3] = {1, 1, 1};  // by pass
  double added_microseconds = 0;

  double operator()(Pass pass, double microseconds) const {
    return factor[int(pass)] * microseconds + added_microseconds;
  }
  double undo(Pass pass, double microseconds) const { return (microseconds - added_microseconds) / factor[int(pass)]; }
};

// For an element of solvers(). It changes nothing if that was not measured.
Correction correction_for(const Solver& solver);

}  // namespace convprim
