// The parts of a fused call, as `query --fuse` names them.
#pragma once
#include "tasks.h"

namespace cli {

class Parts {
 public:
  explicit Parts(const std::vector<std::string>& words);

  bool empty() const { return chosen_.empty(); }
  std::vector<std::string> names() const;
  // What convprimListFusedKernels says of the task with these parts.
  std::vector<convprimAlgorithmResult_t> list_kernels(convprimHandle_t handle, const Task& task) const;

 private:
  bool has(size_t part) const;

  std::vector<size_t> chosen_;
};

}  // namespace cli
