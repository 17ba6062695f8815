// The host's convolution, which its backends share.
#pragma once
#include "core/solver.h"
#include "cpu/schedule.h"

namespace convprim::cpu {

// Needs no workspace: the handle keeps a few megabytes of scratch memory for each thread, whatever the problem.
void convolve(Schedule schedule, const Buffers& buffers, Context& context);

// The plans of the two backends that need no workspace. Each takes any problem, and offers its kernels for each
// instruction set that the machine has.
void offer_direct_plans(const Problem& problem, std::vector<Plan>& plans);
void offer_gemm_plans(const Problem& problem, std::vector<Plan>& plans);
// Those among them that take only some problems, and offer nothing for others: pixels.cpp, phased.cpp and planes.cpp.
void offer_pixel_plans(const Problem& problem, std::vector<Plan>& plans);
void offer_phased_plans(const Problem& problem, std::vector<Plan>& plans);
void offer_plane_plans(const Problem& problem, std::vector<Plan>& plans);

}  // namespace convprim::cpu
