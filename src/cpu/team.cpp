// Each calling thread has helpers of its own, which end with it. OpenMP only says how many there are and where they may
// run. Its own threads would not do: they hang in the child of a fork, and a region waits for every one of them, which
// takes a whole time slice when other programs hold the cores.
#include "cpu/team.h"

#include <omp.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/parallel.h"

namespace convprim::cpu {
namespace {

// Waking a thread takes some tens of microseconds. So a helper stays awake across the gap between two calls, though it
// yields its core to whoever wants it, and the caller across the usual difference between two shares.
constexpr std::chrono::microseconds kHelperPatience{200}, kCallerPatience{50};

// Where one thread waits for a condition that others make true.
class Bell {
 public:
  template <class Condition>
  void wait(std::chrono::microseconds patience, bool yields, const Condition& holds) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (std::chrono::steady_clock::now() < deadline) {
      if (holds()) return;
      if (yields) std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    sleeps_ = true;
    ringing_.wait(lock, holds);
    sleeps_ = false;
  }

  // To be called after the condition has become true.
  void ring() {
    if (!sleeps_) return;
    std::unique_lock(mutex_).unlock();  // the sleeper is now either past its test or within its wait
    ringing_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable ringing_;
  std::atomic<bool> sleeps_{false};
};

// OMP_PROC_BIND holds the caller to one place, which a new thread would inherit.
void allow_all_places() {
  if (omp_get_proc_bind() == omp_proc_bind_false) return;
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> processors(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, processors.data());
    for (const int processor : processors) CPU_SET(processor, &allowed);
  }
  sched_setaffinity(0, sizeof allowed, &allowed);
}

class Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  ~Team() {
    ends_ = true;
    for (const auto& helper : helpers_) helper->bell.ring();
    for (const auto& helper : helpers_) helper->thread.join();
  }

  void run(int shares, void (*function)(const void*, int), const void* argument) {
    const int helped = hire(shares - 1);
    function_ = function;
    argument_ = argument;
    std::fegetenv(&environment_);
    unfinished_ = helped;
    for (int i = 0; i < helped; ++i) {
      helpers_[i]->offered = true;
      helpers_[i]->bell.ring();
    }
    function(argument, 0);
    for (int share = shares - 1; share > 0; --share) {
      const bool has_helper = share <= helped;
      if (has_helper && !helpers_[share - 1]->offered.exchange(false)) continue;
      function(argument, share);
      if (has_helper) --unfinished_;
    }
    finished_.wait(kCallerPatience, false, [&] { return unfinished_ == 0; });
  }

 private:
  struct alignas(kCacheLineBytes) Helper {
    std::atomic<bool> offered{false};  // whoever clears this runs the share
    Bell bell;
    std::thread thread;
  };

  // Returns how many of the wanted helpers there are. The system may refuse a thread.
  int hire(int wanted) {
    helpers_.reserve(wanted);
    for (int share = int(helpers_.size()) + 1; share <= wanted; ++share) {
      auto helper = std::make_unique<Helper>();
      try {
        helper->thread = std::thread(&Team::help, this, std::ref(*helper), share);
      } catch (const std::system_error&) {
        return share - 1;
      }
      helpers_.push_back(std::move(helper));
    }
    return wanted;
  }

  void help(Helper& helper, int share) {
    allow_all_places();
    while (!ends_) {
      helper.bell.wait(kHelperPatience, true, [&] { return helper.offered || ends_; });
      if (!helper.offered.exchange(false)) continue;
      std::fesetenv(&environment_);  // a share rounds alike, whoever runs it
      function_(argument_, share);
      if (--unfinished_ == 0) finished_.ring();
    }
  }

  std::vector<std::unique_ptr<Helper>> helpers_;
  std::atomic<bool> ends_{false};
  void (*function_)(const void*, int) = nullptr;
  const void* argument_ = nullptr;
  std::fenv_t environment_{};
  alignas(kCacheLineBytes) std::atomic<int> unfinished_{0};
  Bell finished_;
};

// A plain pointer, which stays usable when a destructor calls the library after the thread's own objects have ended.
thread_local Team* own_team = nullptr;

struct Dismissal {
  ~Dismissal() { delete std::exchange(own_team, nullptr); }
};

thread_local convprimParallelFor_t borrowed_for = nullptr;
thread_local void* borrowed_pool = nullptr;
thread_local bool has_forked = false;

// The child of a fork has none of its parent's other threads. It can neither use nor end the team, and the pool that
// this thread lends may be just as lost, even if it lends it again.
[[maybe_unused]] const int kForgetsAfterFork = pthread_atfork(nullptr, nullptr, [] {
  own_team = nullptr;
  has_forked = true;
});

}  // namespace

void run_shares(int shares, void (*function)(const void* argument, int share), const void* argument) {
  if (borrowed_for != nullptr && !has_forked) {
    auto run = [&](int64_t begin, int64_t end) {
      for (int64_t share = begin; share < end; ++share) function(argument, int(share));
    };
    auto call = [](int64_t begin, int64_t end, void* work) { (*static_cast<decltype(run)*>(work))(begin, end); };
    return borrowed_for(borrowed_pool, shares, call, &run);
  }
  // Within the caller's own parallel region the cores are taken already.
  if (omp_in_parallel() != 0 && omp_get_active_level() >= omp_get_max_active_levels()) {
    for (int share = 0; share < shares; ++share) function(argument, share);
    return;
  }
  thread_local const Dismissal dismissal;
  if (own_team == nullptr) own_team = new Team;
  own_team->run(shares, function, argument);
}

void borrow_threads(convprimParallelFor_t parallel_for, void* pool) {
  borrowed_for = parallel_for;
  borrowed_pool = pool;
}

}  // namespace convprim::cpu
