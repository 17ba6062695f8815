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

constexpr int kRoundPixels = 16, kRoundBytes = kRoundPixels * kRowBytes;

DEVICE int own_octet() { return int(threadIdx.x ^ threadIdx.x / 8) % 8; }

// Replaces this thread's octet of each round, from `first` on, by function(octet, its number among the kRounds).
template <class T, int kRounds, class Function>
DEVICE void rewrite(uint32_t patch, int first, Function function) {
  const uint32_t own = patch + first * kRoundBytes + threadIdx.x % 128 * kVectorBytes;
  uint4 octets[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) octets[i] = load_shared_vector(own + i * kRoundBytes);
#pragma unroll
  for (int i = 0; i < kRounds; ++i)
    store_shared_vector(own + i * kRoundBytes, bit_cast<uint4>(function(bit_cast<Pack<T>>(octets[i]), i)));
}

// A transform is made for a tile. It has prepare(step), which may start loads, and apply(step, patch).
template <class T, int kRounds>
struct ByChannel {
  const DataParameters& parameters;
  const float2* terms;

  DEVICE void prepare(int /*step*/) const {}
  DEVICE void apply(int step, uint32_t patch) const {
    constexpr int kBatch = kRounds % 4 == 0 ? 4 : 2;
    parts::transform_octets<T>(parameters.input, terms + step * kBlock + own_octet() * kOctet, [&](auto transform) {
#pragma unroll 1
      for (int round = 0; round < kRounds; round += kBatch)
        rewrite<T, kBatch>(patch, round, [&](const Pack<T>& octet, int) { return transform(octet); });
    });
  }
};

// A tile may span images, so each of the thread's pixels has its own scales, which come from the first cache.
template <class T, int kRounds>
struct Gate {
  const DataParameters& parameters;
  int first_pixel;
  Pack<T> scales[kRounds];

  DEVICE void prepare(int step) {
    const parts::InputTerm& term = parameters.input.scale;
    const int channel = step * kBlock + own_octet() * kOctet;
    const T* const data = static_cast<const T*>(term.data) + channel * term.channel_stride;
    const bool exists = channel < parameters.group_channels;
    auto of_round = [&](int round) {
      const int image =
          parameters.image_pixels.quotient(first_pixel + round * kRoundPixels + int(threadIdx.x % 128 / 8));
      return data + min(image, parameters.output.dims[kN] - 1) * term.image_stride;
    };
    if (term.channel_stride == 1 && (uintptr_t(term.data) | term.image_stride * sizeof(T)) % kVectorBytes == 0) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) scales[round] = Pack<T>::load_if(exists, of_round(round));
      return;
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const T* const own = of_round(round);
      uint4 bits{};
#pragma unroll 1
      for (int i = 0; exists && i < kOctet; i += 2)
        bits = {bits.y, bits.z, bits.w,
                own[i * term.channel_stride].bits | uint32_t(own[(i + 1) * term.channel_stride].bits) << 16};
      scales[round] = bit_cast<Pack<T>>(bits);
    }
  }
  DEVICE void apply(int /*step*/, uint32_t patch) const {
#pragma unroll
    for (int round = 0; round < kRounds; round += 2)
      rewrite<T, 2>(patch, round, [&](const Pack<T>& octet, int i) { return octet.times(scales[round + i]); });
  }
};

template <class T, int kBlocks, int kCount, class Transform>
DEVICE void multiply_transformed(float (&d)[kBlocks][kCount], const DataParameters& parameters, Transform transform,
                                 Pipeline& pipeline) {
  Ring& ring = pipeline.step_ring;
  int previous = 0;
  transform.prepare(0);
  pipeline.turns.take(pipeline.group);
#pragma unroll 1
  for (int step = 0; step < ceil_div(parameters.group_channels, kBlock); ++step, previous = ring.slot, ring.next()) {
    const uint32_t filter = pipeline.filters + (parameters.resident ? step : ring.slot) * kBlocks * kBoxBytes;
    const uint32_t patch = pipeline.patches + ring.slot * 2 * kCount * kRowBytes;
    ring.wait_full();
    transform.apply(step, patch);
    async_proxy_fence();
    transform.prepare(step + 1);
    sync_threads(1 + pipeline.group);
    multiply_step<T, false, false>(d, shared_operand(filter), shared_operand(patch), step > 0);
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
    if (!parameters.gates) is_half ? fill_terms<Half>(parameters, terms) : fill_terms<Bfloat16>(parameters, terms);
    ChunkStore<kPixels, kBlocks, TailParts::kForward> store(parameters, shared, pipeline.group);
    for_own_tiles(parameters, pipeline, [&](int item, int phase, const Reduction& reduction) CONVPRIM_INLINE {
      constexpr int kRounds = kPixels / kRoundPixels;
      float d[kBlocks][kPixels / 2];
      const Work work = parameters.schedule.work(item, phase);
      auto multiply = [&](auto zero) CONVPRIM_INLINE {
        using T = decltype(zero);
        if constexpr (can_gate(kPixels)) {
          if (parameters.gates)
            return multiply_transformed<T>(d, parameters, Gate<T, kRounds>{parameters, work.pixel_tile * kPixels},
                                           pipeline);
        }
        multiply_transformed<T>(d, parameters, ByChannel<T, kRounds>{parameters, terms}, pipeline);
      };
      store.store_tile(d, work, phase, [&]() CONVPRIM_INLINE {
        start_sums(d, reduction);
        is_half ? multiply(Half{}) : multiply(Bfloat16{});
      });
    });
  }
};

}  // namespace

void launch_input_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<TransformedInput>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
