// Another library, to compare with. Each is a module, libconvprim_bench_<name>.so, that only --peer <name> loads. A
// module can use what the benchmark's headers define inline, and the C API.
#pragma once
#include "row.h"

namespace bench {

class Peer {
 public:
  virtual ~Peer() = default;

  virtual std::string name() const = 0;  // with its version
  // Every way that it has of running the problem, as far as it finds them in about `seconds`. The benchmark times and
  // checks them as it does convprim's, in this order and for as long again, and takes the fastest. A search may run on
  // `buffers`, which has no workspace.
  virtual std::vector<Candidate> candidates(const ConvolutionProblem& problem, const Buffers& buffers,
                                            double seconds) = 0;
  virtual std::vector<Candidate> quantized_candidates(const QuantizedProblem& /*problem*/) { return {}; }
};

// Where a peer that needs a GPU runs.
struct PeerGpu {
  int device = 0;
  void* stream = nullptr;

  PeerGpu(convprimHandle_t handle, const std::string& peer) {
    check(convprimGetDevice(handle, &device));
    if (device == CONVPRIM_DEVICE_HOST) throw std::runtime_error(peer + " needs a GPU, and the device is the host");
    check(convprimGetStream(handle, &stream));
  }
};

}  // namespace bench

// What a module exports. The peer runs on the handle's device, with its stream or its number of threads, and throws
// std::runtime_error if it cannot. The caller owns the result.
extern "C" bench::Peer* convprim_bench_make_peer(convprimHandle_t handle);
