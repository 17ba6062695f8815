// Threads, and the memory that each works in.
#pragma once
#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/team.h"
#include "runtime/context.h"

namespace convprim::cpu {

constexpr size_t kCacheLineBytes = 64;

// Memory that a handle keeps between calls, because fresh pages cost more than a small convolution does.
class Scratch {
 public:
  // Aligned to a cache line, and holding anything. Valid until the next call.
  char* reserve(size_t bytes) {
    if (bytes > bytes_) {
      memory_.reset();
      bytes_ = 0;
      memory_.reset(static_cast<char*>(::operator new(bytes, std::align_val_t(kCacheLineBytes))));
      bytes_ = bytes;
    }
    return memory_.get();
  }

 private:
  struct Free {
    void operator()(char* memory) const { ::operator delete(memory, std::align_val_t(kCacheLineBytes)); }
  };
  std::unique_ptr<char, Free> memory_;
  size_t bytes_ = 0;
};

// Splits [0, count) into one run for each thread, and calls body(begin, end, scratch) with `scratch_bytes` of that
// run's own. The body must not throw or wait for another run, and its results must not depend on where the runs are
// cut.
template <class Body>
void parallel_runs(Context& context, int64_t count, size_t scratch_bytes, const Body& body) {
  const int threads = int(std::min<int64_t>(context.threads(), count));
  const size_t share = round_up(scratch_bytes, kCacheLineBytes);
  char* scratch = context.state<Scratch>().reserve(share * threads);
  if (threads <= 1) {
    if (count > 0) body(int64_t(0), count, scratch);
    return;
  }
  const auto run = [&](int thread) {
    auto start = [&](int64_t index) { return count / threads * index + count % threads * index / threads; };
    body(start(thread), start(thread + 1), scratch + thread * share);
  };
  run_shares(
      threads, [](const void* erased, int thread) { (*static_cast<decltype(run)*>(erased))(thread); }, &run);
}

// Hands out the items in [0, count). A thread starts with a run of its own, so that its items are neighbours, and then
// helps with the other runs: items differ in cost, and cores in speed.
class WorkQueue {
 public:
  WorkQueue(int64_t count, int threads) : count_(count), runs_(threads) {
    for (int run = 0; run < threads; ++run) runs_[run].next = start_of(run);
  }

  // `count` once there are none left.
  int64_t take(int thread) {
    const int threads = int(runs_.size());
    for (int& finished = runs_[thread].runs_finished; finished < threads; ++finished) {
      const int run = (thread + finished) % threads;
      if (runs_[run].next.load(std::memory_order_relaxed) >= start_of(run + 1)) continue;
      const int64_t item = runs_[run].next.fetch_add(1, std::memory_order_relaxed);
      if (item < start_of(run + 1)) return item;
    }
    return count_;
  }
  // What the thread is likely to take next, or `count`.
  int64_t guess_after(int64_t item, int thread) const {
    return item + 1 < start_of(thread + 1) && item >= start_of(thread) ? item + 1 : count_;
  }

 private:
  struct alignas(kCacheLineBytes) Run {
    std::atomic<int64_t> next;
    int runs_finished = 0;  // by the thread that starts here
  };

  int64_t start_of(int run) const {
    const auto threads = int64_t(runs_.size());
    return count_ / threads * run + count_ % threads * run / threads;
  }

  int64_t count_;
  std::vector<Run> runs_;
};

// Calls body(index) for each index in [0, count). The body must not throw.
template <class Body>
void parallel_for(Context& context, int64_t count, const Body& body) {
  parallel_runs(context, count, 0, [&](int64_t begin, int64_t end, char* /*scratch*/) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

}  // namespace convprim::cpu
