// What planning knows of a device. Plain data, so that a machine with no GPU can plan for one.
#pragma once

namespace convprim {

// Rates are peaks per microsecond, and a multiply-add is two operations. The host's facts leave out the thread count,
// because a plan decides the order of the sums: host estimates are for one thread.
struct DeviceFacts {
  int capability = 0;  // 10 * major + minor; 0 on the host
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that a block can ask for
  double l2_bytes = 0;
  double cycles_per_us = 0;
  double bytes_per_us = 0;  // what a large copy moves, read and written
  double float_rate = 0, double_rate = 0;
  double tensor_rate = 0;  // 16-bit operands, float sums; TF32 has half of it
  // True until loading the library has failed.
  bool has_cublas = true, has_cufft = true;
  int most_cluster = 8;  // blocks; lowered when the card refuses a launch

  bool is_gpu() const { return capability > 0; }
  bool is_hopper() const { return capability == 90; }
};

// What each kernel adds to a sequence of them, in microseconds, however little it does.
constexpr double kLaunchMicroseconds = 2;

// The time of two things that run side by side, of which the shorter still costs a share.
inline double overlapped(double a, double b, double share) { return a > b ? a + share * b : b + share * a; }

}  // namespace convprim
