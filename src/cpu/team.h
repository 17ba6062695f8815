// The threads that help a calling thread.
#pragma once
#include "convprim.h"

namespace convprim::cpu {

// Calls function(argument, share) once for each share in [0, shares), and returns when all are done. The calling thread
// runs share 0, and then any share whose own thread has not begun it: so a share must never wait for another.
void run_shares(int shares, void (*function)(const void* argument, int share), const void* argument);

// From now on the calling thread's shares go to a pool of the program's, unless `parallel_for` is null.
void borrow_threads(convprimParallelFor_t parallel_for, void* pool);

}  // namespace convprim::cpu
