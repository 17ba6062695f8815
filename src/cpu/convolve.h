// The host's convolution, which its backends share.
#pragma once
#include "core/solver.h"
#include "cpu/schedule.h"

namespace convprim::cpu {

// Needs no workspace: the handle keeps a few megabytes of scratch memory for each thread, whatever the problem.
void convolve(Schedule schedule, const Buffers& buffers, Context& context);

// Offers a plan for each instruction set that the machine has, named by the prefix and the set.
void offer_plans(const Problem& problem, Lanes lanes, const char* prefix, std::vector<Plan>& plans);
// The same for the kernels that take only some problems, and offer nothing for others: pixels.cpp, phased.cpp and
// planes.cpp.
void offer_pixel_plans(const Problem& problem, std::vector<Plan>& plans);
void offer_phased_plans(const Problem& problem, std::vector<Plan>& plans);
void offer_plane_plans(const Problem& problem, std::vector<Plan>& plans);

}  // namespace convprim::cpu
