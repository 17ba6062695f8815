// The mma.sync kernel with large tiles, whose blocks work alone.
#include "implicit_gemm/mma_sync/pipeline.cuh"

namespace convprim::mma_sync {
namespace {

constexpr int kMostSharedBytes = 99 << 10;  // what the RTX cards give a block
static_assert(kTiles[0].shared_bytes(2) <= kMostSharedBytes && kTiles[1].shared_bytes(2) <= kMostSharedBytes);

struct Alone {
  static constexpr bool kIsCluster = false;
  static constexpr int kSharedBytes = 0;

  DEVICE Alone(const Arguments&, int /*rank*/, int /*elements*/, uint32_t /*own_memory*/) {}
  DEVICE void after_multiplying() const {}
  template <class Config>
  DEVICE void exchange(Addends&, int& /*first*/, int& /*end*/) const {}
};

}  // namespace

void launch_alone(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target) {
  launch_product<Alone>(context, how, buffers, target);
}

}  // namespace convprim::mma_sync
