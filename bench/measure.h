// Times a row's candidates on one device, and checks what they wrote.
#pragma once
#include "row.h"

namespace bench {

struct Measurement {
  std::string kernel;
  double estimate = NAN;
  size_t workspace = 0;
  double microseconds = NAN;
  double error = NAN;   // relative, in the 2-norm of the samples; NaN if any output is not finite
  std::string failure;  // empty if it ran and was right
};

// The tensors of one row. They last until the device's next Workload.
class Workload {
 public:
  Workload(Device& device, const Row& row);

  const Buffers& first_set() const { return sets_[0]; }
  // A candidate whose single run takes more than `give_up` microseconds is left at that rough time.
  Measurement measure(const Candidate& candidate, int bursts, double give_up, double tolerance);

 private:
  double relative_error();

  Device& device_;
  const Row& row_;
  std::vector<Buffers> sets_;
  Samples expected_;
};

// A single run carries its launch, so it says little of a short kernel.
inline double give_up_time(double best) { return 3 * best + 50; }

}  // namespace bench
