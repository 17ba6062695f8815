// Runs a convolution on the best plan for it.
#pragma once
#include "runtime/context.h"
#include "select/candidates.h"

namespace convprim {

// `buffers` holds the caller's workspace, at any address.
// The query's alignment is filled in from the pointers.
void run_convolution(Context& context, Query query, Buffers buffers);

// On a GPU, runs a query whose pointers are less aligned than the size query took them to be.
void run_unaligned(Context& context, Query query, Alignment queried, Buffers buffers);

// Runs a candidate of the query, on the current device.
void run_candidate(Context& context, const Query& query, const Candidate& candidate, Buffers buffers);

Alignment alignment_of(Pass pass, const Buffers& buffers);
char* aligned_workspace(void* workspace);

}  // namespace convprim
