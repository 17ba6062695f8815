// What the stable ABI lacks, and Python therefore supplies.
#pragma once

namespace convprim::pytorch {

// Of torch.backends.cudnn. Without cuDNN PyTorch has other layouts, and by default no TF32.
struct CudnnSettings {
  bool enabled = false, allows_tf32 = false;
  bool benchmarks = false;  // and no setting asks for the same bits in each run
};

// NVIDIA_TF32_OVERRIDE=0 outranks every setting, as it does in NVIDIA's libraries.
bool is_tf32_forbidden();

// These take the GIL.
CudnnSettings cudnn_settings();
[[noreturn]] void raise_out_of_memory(const char* message);

}  // namespace convprim::pytorch
