// The mma.sync kernel for layers too small to fill the card, whose time is latency. Small tiles split the depth over
// their warps and over the blocks of a cluster. Each block then receives a share of the tile from all the others
// through distributed shared memory, adds it up in the order of their ranks, and stores it. The set-up overlaps the
// previous kernel.
#include "gpu/sm90/send.cuh"
#include "implicit_gemm/mma_sync/pipeline.cuh"

namespace convprim::mma_sync {
namespace {

class Cluster {
 public:
  static constexpr bool kIsCluster = true;
  static constexpr int kSharedBytes = sizeof(uint64_t);

  DEVICE Cluster(const Arguments& arguments, int rank, int elements, uint32_t barrier)
      : arguments_(arguments),
        rank_(rank),
        barrier_(barrier),
        share_(arguments.share.value * kOutputRun),
        first_(min(rank * share_, elements)),
        end_(min(first_ + share_, elements)) {
    if (blocks() == 1 || threadIdx.x != 0) return;
    barrier_init(barrier, 1);
    barrier_expect_bytes(barrier, blocks() * (end_ - first_) * int(sizeof(float)));
    barrier_init_fence();
  }

  // Tells the others that this block's ring is free to receive their sums.
  DEVICE void after_multiplying() const {
    if (blocks() > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  template <class Config>
  DEVICE void exchange(Addends& addends, int& first, int& end) const {
    if (blocks() == 1) return;
    constexpr int kRuns = Config::kRows * Config::kColumns / kOutputRun;
    static_assert(Config::kStagedBytes + (kRuns + kMostCluster) * sizeof(float4) <= Config::kRingBytes);
    const float* inbox = addends.sums + Config::kStagedBytes / sizeof(float);
    float4 sums[kRuns / Config::kThreads];
#pragma unroll
    for (int i = 0; i < kRuns / Config::kThreads; ++i)
      sums[i] = addends.sum<float4>((i * Config::kThreads + int(threadIdx.x)) * kOutputRun);
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < kRuns / Config::kThreads; ++i) {
      int owner = i * Config::kThreads + int(threadIdx.x);
      const int run = arguments_.share.peel(owner);
      send_to_block(owner, shared_address(inbox + rank_ * share_ + run * kOutputRun), barrier_, sums[i]);
    }
    barrier_wait(barrier_, 0);
    addends = {inbox - first_, addends.line_shift, 0, blocks(), share_};
    first = first_;
    end = end_;
  }

 private:
  DEVICE int blocks() const { return arguments_.cluster.value; }

  const Arguments& arguments_;
  int rank_;
  uint32_t barrier_;
  int share_, first_, end_;  // in elements
};

}  // namespace

void launch_in_clusters(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target) {
  launch_product<Cluster>(context, how, buffers, target);
}

}  // namespace convprim::mma_sync
