// The host's transforms. A vector holds the same point of several planes, so no value ever changes lanes.
//
// A block is one vector of planes: for each point, the real parts and then the imaginary parts. It is transformed in
// place, and its frequencies end up in an order of their own, which the inverse takes back. One more point follows,
// with the planes' energies.
#pragma once
#include <atomic>

#include "cpu/vector.h"
#include "fft/butterfly.h"
#include "fft/view.h"

namespace convprim::fft {

constexpr int kMostLanes = 16;

// The time that a call may spend on suspect outputs. It is counted and not measured, so whether it runs out depends on
// the data alone.
class Allowance {
 public:
  explicit Allowance(double microseconds) : limit_(1000 * microseconds) {}
  void spend(int64_t nanoseconds) {
    if (nanoseconds > 0) spent_.fetch_add(nanoseconds, std::memory_order_relaxed);
  }
  bool is_spent() const { return double(spent_.load(std::memory_order_relaxed)) > limit_; }

 private:
  double limit_;
  std::atomic<int64_t> spent_ = 0;
};

// Lengths have no prime factor above 5.
template <class Real>
class HostTransform {
 public:
  HostTransform(const Tiling& tiling, int fold, cpu::InstructionSet set);

  int lanes() const { return lanes_; }
  // There is a plane for each lane. Blocks are aligned to their complex vectors.
  void forward(const ViewedData& from, const Plane* planes, Real* block) const;
  // Leaves the planes unfinished once the allowance is spent.
  void inverse(Real* block, const Plane* planes, const ViewedData& to, const Destination<Real>& destination,
               Allowance& allowance) const;

  // Works on segments of radix * steps * inner points. A butterfly takes points that lie steps * inner apart.
  struct Stage {
    int radix, steps, inner;
    std::vector<Complex<Real>> twiddles;  // [step][radix]
  };

 private:
  // Neighbouring points of a row, which pass between the tensor and the block through one line for each plane and half.
  struct Run {
    int at[kSpatialRank];
    int64_t first;
    int count;
  };

  // What one plane has of a run.
  struct Line {
    int lane;
    int64_t offset, channel;  // in the tensor
    int place, count;         // in the run's lines
  };

  template <class Visit>
  void for_each_run(const Visit& visit) const;
  template <class Visit>
  void for_each_line(const Run& run, const View& view, const Plane* planes, const Visit& visit) const;
  template <int kSign>
  void exchange(const Run& run, Real* lines, Real* block) const;
  template <int kSign>
  void run_stages(size_t first, Real* segment, int64_t points) const;
  void measure(const Real* block, Real* energies, Real* peaks) const;
  template <class T>
  int64_t store_line(const ViewedData& to, const Destination<Real>& destination, const Line& line, const Real* results,
                     Real level) const;

  Tiling tiling_;
  int fold_, lanes_;
  cpu::InstructionSet set_;
  std::vector<Stage> stages_;
  std::vector<Complex<Real>> twists_;
};

}  // namespace convprim::fft
