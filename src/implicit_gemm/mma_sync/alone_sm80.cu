// The mma.sync kernel with large tiles, whose blocks work alone.
#include "implicit_gemm/mma_sync/pipeline.cuh"

namespace convprim::mma_sync {
namespace {

constexpr int kMostSharedBytes = 99 << 10;  // what the RTX cards give a block
static_assert(kTiles[0].shared_bytes(2) <= kMostSharedBytes && kTiles[1].shared_bytes(2) <= kMostSharedBytes);

}  // namespace

void launch_alone(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target) {
  launch_product<Alone>(context, how, buffers, target);
}

}  // namespace convprim::mma_sync
