// A case's tensors on a device, and the calls that run it.
#pragma once
#include "harness/case.h"

namespace test {

// One way to make the call.
struct Route {
  convprimAlgorithm_t algorithm = CONVPRIM_ALGO_AUTO;
  std::string kernel;  // a kernel or a solver to force, or empty
  size_t workspace = 0;

  std::string text() const;
};

class Convolution {
 public:
  // The case names its pass. The tensors are full of NaN.
  Convolution(const Device& device, const Case& c);

  // Fills the inputs, and the output if beta reads it.
  void randomize(Data data);
  // The oracle's result for what the tensors were last given, and what a kernel may add to it.
  struct Expected {
    Values exact;
    Tolerance tolerance;
    bool is_exact_on_integers;  // unless by FFT
  };
  Expected expected() const;

  // Each candidate kernel, and each solver that refuses.
  std::vector<convprimAlgorithmResult_t> kernels() const;
  // Sets route.workspace to the preferred size.
  convprimStatus_t query(Route& route) const;
  convprimStatus_t call(const Route& route, void* workspace) const;
  // Restores the output, and calls with a workspace of NaN between guards, which it checks.
  convprimStatus_t run(const Route& route) const;

  const Case& problem() const { return case_; }
  DeviceTensor& output();
  const DeviceTensor& output() const { return const_cast<Convolution*>(this)->output(); }
  bool inputs_are_unchanged() const;

 private:
  Device device_;
  Case case_;

 public:
  DeviceTensor x, w, y;
  std::optional<DeviceTensor> z, bias;

 private:
  Owned<convprimConvolutionDescriptor_t> conv_;
  Owned<convprimFusionDescriptor_t> fusion_;
  mutable std::optional<Buffer> workspace_;
};

}  // namespace test
