// What the stable ABI lacks, and Python therefore supplies. Each of these takes the GIL.
#pragma once

namespace convprim::pytorch {

// Whether PyTorch's settings let a convolution of floats use TF32.
bool allows_tf32();

[[noreturn]] void raise_out_of_memory(const char* message);

}  // namespace convprim::pytorch
