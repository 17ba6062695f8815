// The time model of fft.hopper_winograd. Its times have the margin by which the solver must win.
#pragma once
#include "fft/wgmma_winograd/kernel.h"

namespace convprim::fft::wgmma_winograd {

// For all the kernels of a call. `boxes` are those of the average patch.
double estimate(const Request& request, const Geometry& geometry, double boxes);

// No estimate for the request is lower.
double least_microseconds(const Request& request);

}  // namespace convprim::fft::wgmma_winograd
