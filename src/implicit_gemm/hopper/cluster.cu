// The mma.sync kernel for layers too small to fill the card, whose time is latency. Small tiles split the depth over
// their warps and over the blocks of a cluster. Each block then receives a share of the tile from all the others
// through distributed shared memory, adds it up in the order of their ranks, and stores it. The set-up overlaps the
// previous kernel.
#include "core/error.h"
#include "gpu/hopper/barriers.cuh"
#include "implicit_gemm/ampere/kernel.cuh"
#include "implicit_gemm/ampere/model.h"

namespace convprim::ampere {
namespace {

constexpr int kMostCluster = 8;

// Eight warps. A second block fits beside the first, for the next kernel to start in.
template <int kHeight, int kWidth, int kRing>
struct SmallTile {
  static constexpr int kRows = kHeight, kColumns = kWidth, kWarpRows = 32, kWarpColumns = 32;
  static constexpr int kWarpSplits = 8 / (kRows / kWarpRows) / (kColumns / kWarpColumns);
  static constexpr int kStepBytes = 256, kStages = kRing, kResident = 2;
};

class Cluster {
 public:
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
    static_assert(Config::kStagedBytes + (kRuns + kMostCluster) * sizeof(float4) <= sizeof(Config::Shared::stages));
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
      send(owner, shared_address(inbox + rank_ * share_ + run * kOutputRun), sums[i]);
    }
    barrier_wait(barrier_, 0);
    addends = {inbox - first_, addends.line_shift, 0, blocks(), share_};
    first = first_;
    end = end_;
  }

 private:
  DEVICE int blocks() const { return arguments_.cluster.value; }

  // Writes to another block's shared memory, and counts the bytes on its barrier.
  DEVICE void send(int owner, uint32_t address, const float4& value) const {
    asm volatile(
        "{ .reg .u32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(
            address),
        "r"(barrier_), "r"(owner), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
        : "memory");
  }

  const Arguments& arguments_;
  int rank_;
  uint32_t barrier_;
  int share_, first_, end_;  // in elements
};

template <class C>
void offer(Request& request, const Shape& shape, std::vector<Plan>& plans) {
  // A split is worth planning only while the card has room for more blocks and each keeps some depth.
  constexpr int kMostBlocks = 400, kLeastBlocks = 48, kLeastDepth = 32, kShallow = 256;
  const int most_cluster = std::min({kMostCluster, request.device.most_cluster, request.device.multiprocessors});
  for (int cluster : {1, 2, 3, 4, 6, kMostCluster}) {
    if (cluster > most_cluster) break;
    const Division division{C::kRows, C::kColumns, cluster};
    const int64_t blocks = shape.tiles(division) * cluster;
    if (cluster > 1 && (blocks > kMostBlocks || shape.depth < int64_t(cluster) * kLeastDepth)) continue;
    if (blocks < kLeastBlocks && cluster < kMostCluster && shape.depth > kShallow) continue;
    const double time = microseconds(request, shape, division, {C::kStepBytes, C::kResident, C::Format::kProducts});
    if (time > request.microseconds_to_beat) continue;
    if (std::isfinite(request.microseconds_to_beat)) request.microseconds_to_beat = time;
    Plan& plan = plans.emplace_back();
    plan.variant = text(C::kRows, "x", C::kColumns, "x", cluster, "s", C::kStages);
    plan.microseconds = time;
    plan.run = [problem = request.problem, division, launches = shape.launches](const Buffers& buffers,
                                                                                Context& context) {
      launch_product<C, Cluster>(context, problem, launches, division,
                                 by_role(problem.pass, buffers.x, buffers.w, buffers.y), buffers.epilogue,
                                 plain_sum_for<C>(problem, buffers));
    };
  }
}

Refusal plan(const Request& given, std::vector<Plan>& plans) {
  Request request = given;  // these plans need no workspace, so each can lower the time to beat
  if (!request.device.is_hopper()) return "needs a Hopper card";
  Shape shape;
  if (const Refusal refusal = examine(request, shape)) return refusal;
  with_format(request.problem, [&](auto format) {
    using Format = decltype(format);
    offer<Config<Format, SmallTile<64, 64, 3>>>(request, shape, plans);
    offer<Config<Format, SmallTile<32, 64, 4>>>(request, shape, plans);
    offer<Config<Format, SmallTile<32, 32, 4>>>(request, shape, plans);
  });
  return nullptr;
}

const Registration kRegistration({"implicit_gemm.cluster", Algorithm::kImplicitGemm, Processor::kGpu, plan});

}  // namespace
}  // namespace convprim::ampere
