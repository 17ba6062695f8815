// A block's warpgroups start their products in a fixed order. Otherwise they fall into step, and all wait for one unit.
// Each must take the same number of turns.
#pragma once
#include "gpu/sm90/barriers.cuh"

namespace convprim::chain {

class Order {
 public:
  // It uses a named barrier for each group, from `first_barrier` on.
  DEVICE Order(int group, int groups, int first_barrier)
      : is_first_(group == 0), own_(first_barrier + group), next_(group == groups - 1 ? first_barrier : own_ + 1) {
    if (group == groups - 1) pass();
  }

  // This is a barrier among the warpgroup's own threads too.
  DEVICE void take() const { sync_threads<256>(own_); }
  DEVICE void pass() const { asm volatile("bar.arrive %0, 256;" ::"r"(next_) : "memory"); }
  // Takes the turn that the last warpgroup has passed on, so that no barrier is left half full.
  DEVICE void finish() const {
    if (is_first_) take();
  }

 private:
  bool is_first_;
  int own_, next_;
};

}  // namespace convprim::chain
