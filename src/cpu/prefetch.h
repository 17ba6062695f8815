// Packing waits on memory, and the micro-kernel leaves memory idle. So while it multiplies one block, it also asks for
// the cache lines of the next, a few at a time.
#pragma once
#include <cstdint>

namespace convprim::cpu {

class PrefetchQueue {
 public:
  static constexpr int kLineBytes = 64;

  void clear() {
    next_ = end_ = 0;
    lines_ = 0;
    at_ = stop_ = 0;
  }
  // Drops what does not fit.
  void push(const char* start, int64_t bytes) {
    if (end_ == kMostStretches) return;
    const auto address = reinterpret_cast<uintptr_t>(start);
    stretches_[end_++] = {address / kLineBytes * kLineBytes, address + bytes};
    lines_ += (bytes + 3 * kLineBytes / 2) / kLineBytes;
  }
  // Spreads the queue over about so many steps of the micro-kernel.
  void spread_over(double steps) { lines_per_step_ = double(lines_) / steps; }
  double lines_per_step() const { return next_ == end_ && at_ >= stop_ ? 0 : lines_per_step_; }

  [[gnu::always_inline]] void issue(int64_t lines) {
    uintptr_t at = at_;
    for (; lines > 0; --lines, at += kLineBytes) {
      if (at >= stop_) {
        if (next_ == end_) break;
        at = stretches_[next_].start;
        stop_ = stretches_[next_++].stop;
      }
      // NOLINTNEXTLINE(performance-no-int-to-ptr): a line may start before its tensor does
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    }
    at_ = at;
  }

 private:
  static constexpr int kMostStretches = 2048;
  struct Stretch {
    uintptr_t start, stop;
  };

  uintptr_t at_ = 0, stop_ = 0;
  int next_ = 0, end_ = 0;
  int64_t lines_ = 0;
  double lines_per_step_ = 0;
  Stretch stretches_[kMostStretches];
};

}  // namespace convprim::cpu
