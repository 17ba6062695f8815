// Kernels for several layers at once, which keep the tensors between them on the multiprocessor.
#pragma once
#include "core/solver.h"

namespace convprim::chain {

// A forward pass with an Epilogue, whose x is the y of the link before it.
struct Link {
  Problem problem;
  EpilogueKind epilogue;
  bool is_kept = true;                  // the caller wants y
  Activation<double> input_activation;  // the identity, but perhaps in the first link
};
using Links = std::vector<Link>;

struct Kernel {
  std::string name;
  Algorithm algorithm;
  double microseconds;
  // It has the buffers of each link, all aligned to kVectorBytes. A y that is not kept is null.
  std::function<void(const std::vector<Buffers>&, Context&)> run;
};

// Each appends its kernels, if it takes the whole chain. The links have 16-bit data, channels-last tensors whose
// channels come in aligned octets, and activations that are common. Only offer_line gets links with an input
// activation.
void offer_depthwise(const Links& links, const DeviceFacts& device, std::vector<Kernel>& kernels);
void offer_pointwise(const Links& links, const DeviceFacts& device, std::vector<Kernel>& kernels);
void offer_line(const Links& links, const DeviceFacts& device, std::vector<Kernel>& kernels);

// All that can run the chain on pointers that are aligned to kVectorBytes.
std::vector<Kernel> kernels_for(const Links& links, const DeviceFacts& device);

inline bool is_matrix_product(const Problem& problem) { return problem.is_pointwise() && problem.groups == 1; }

}  // namespace convprim::chain
