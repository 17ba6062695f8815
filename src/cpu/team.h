// The threads that help a calling thread.
#pragma once

namespace convprim::cpu {

// Calls function(argument, share) once for each share in [0, shares), and returns when all are done. The calling thread
// runs share 0, and then any share whose own thread has not begun it: so a share must never wait for another.
void run_shares(int shares, void (*function)(const void* argument, int share), const void* argument);

}  // namespace convprim::cpu
