// The peer's time for a row: recorded, measured in this run, or none.
#pragma once
#include <map>

#include "measure.h"
#include "peer.h"

namespace bench {

struct PeerTime {
  double microseconds = NAN;
  double recorded = NAN;  // what the file says, also when the peer is live
  std::string kernel;
};

class Comparison {
 public:
  Comparison(Device& device, const Options& options);

  bool is_live() const { return peer_ != nullptr; }
  std::string name() const;
  PeerTime time(const Row& row, Workload& workload) const;  // of a row that is a convolution

 private:
  const Options& options_;
  Device& device_;
  std::map<std::string, double> recorded_;
  std::unique_ptr<Peer> peer_;
};

}  // namespace bench
