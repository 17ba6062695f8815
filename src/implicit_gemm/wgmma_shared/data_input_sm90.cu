// data_pipeline.cuh for the forward pass of a 1x1 layer whose input goes through a scale, a shift and an activation.
// A consumer rewrites each patch in shared memory while the tensor cores multiply the one before it. A thread keeps one
// octet of channels, in every 16th pixel.
#include "implicit_gemm/wgmma_shared/chunk_store.cuh"
#include "parts/load.cuh"

namespace convprim::wgmma_shared {
namespace {

using gpu::Pack;

constexpr int kConsumerThreads = 256, kBothConsumers = 3;  // the second is a named barrier

// Past the last channel, zeros stay zeros.
template <class T>
DEVICE void fill_terms(const DataParameters& parameters, float2* terms) {
#pragma unroll 4
  for (int i = int(threadIdx.x) - 128; i < round_up(parameters.group_channels, kBlock); i += kConsumerThreads)
    terms[i] = i < parameters.group_channels ? parts::input_terms<T>(parameters.input, 0, i) : float2{};
  sync_threads<kConsumerThreads>(kBothConsumers);
}

template <class T, int kPixels>
DEVICE void transform_patch(const DataParameters& parameters, uint32_t patch, const float2* terms) {
  constexpr int kRoundPixels = 16, kRounds = kPixels / kRoundPixels, kBatch = kRounds % 4 == 0 ? 4 : 2;
  constexpr int kRoundBytes = kRoundPixels * kRowBytes;
  const int thread = int(threadIdx.x % 128), octet = (thread ^ thread / 8) % 8;
  parts::transform_octets<T>(parameters.input, terms + octet * parts::kOctet, [&](auto transform) {
#pragma unroll 1
    for (int round = 0; round < kRounds; round += kBatch) {
      const uint32_t first = patch + round * kRoundBytes + thread * kVectorBytes;
      uint4 octets[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) octets[i] = load_shared_vector(first + i * kRoundBytes);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        store_shared_vector(first + i * kRoundBytes, bit_cast<uint4>(transform(bit_cast<Pack<T>>(octets[i]))));
    }
  });
  async_proxy_fence();
}

template <class T, int kBlocks, int kCount>
DEVICE void multiply_transformed(float (&d)[kBlocks][kCount], const DataParameters& parameters, const float2* terms,
                                 Pipeline& pipeline) {
  Ring& ring = pipeline.step_ring;
  int previous = 0;
  pipeline.turns.take(pipeline.group);
#pragma unroll 1
  for (int step = 0; step < parameters.reduction.blocks; ++step, previous = ring.slot, ring.next()) {
    const uint32_t filter = pipeline.filters + (parameters.resident ? step : ring.slot) * kBlocks * kBoxBytes;
    const uint32_t patch = pipeline.patches + ring.slot * 2 * kCount * kRowBytes;
    ring.wait_full();
    transform_patch<T, 2 * kCount>(parameters, patch, terms + step * kBlock);
    sync_threads(1 + pipeline.group);
    multiply_step<T, false, false>(d, filter, shared_operand(patch), true, step > 0);
    if (step > 0) ring.release(previous);
  }
  end_turn(d, pipeline, {});
  ring.release(previous);
}

struct TransformedInput : StoreDefaults {
  static constexpr bool serves(TileSize size) { return can_transform(size); }

  template <int kPixels, int kBlocks>
  static DEVICE void help(const DataParameters& parameters, uint8_t* shared, int group) {
    move_chunks<kPixels, kBlocks, false>(parameters, shared, group);
  }

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    const bool is_half = parameters.destination.type == DataType::kHalf;
    auto* const terms = reinterpret_cast<float2*>(shared + parameters.terms_start());
    is_half ? fill_terms<Half>(parameters, terms) : fill_terms<Bfloat16>(parameters, terms);
    ChunkStore<kPixels, kBlocks, TailParts::kForward> store(parameters, shared, pipeline.group);
    for_own_tiles(parameters, pipeline, [&](int item, int phase, const Reduction& reduction) CONVPRIM_INLINE {
      float d[kBlocks][kPixels / 2];
      store.store_tile(d, parameters.schedule.work(item, phase), phase, [&]() CONVPRIM_INLINE {
        start_sums(d, reduction);
        if (is_half) return multiply_transformed<Half>(d, parameters, terms, pipeline);
        multiply_transformed<Bfloat16>(d, parameters, terms, pipeline);
      });
    });
  }
};

}  // namespace

void launch_input_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<TransformedInput>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
