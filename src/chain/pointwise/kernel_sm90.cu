// Two 1x1 layers in one kernel, such as a transformer's MLP, or a bottleneck's last layer and the next one's first.
//
// A persistent block has two or three consumer warpgroups, each with 64 pixels as wgmma's rows. For each box of hidden
// channels a warpgroup multiplies x by the first filter, finishes those sums, and rounds them into the registers that
// are the operand A of the second product. While one finishes its sums, the others have the tensor cores.
//
// One producer warp streams both filters through a ring that all consumers read. Each consumer has two more rings, and
// a producer warp for them. A box of an output takes the place of its residual, and is stored from there.
//
//   filters:  w1 w1 w2 w2 | w1 w1 w2 w2 | ...      for each box of hidden channels
//   ends:     x x                              y y
//   hidden:       h             h         ...
#include <array>

#include "chain/order.cuh"
#include "chain/pointwise/kernel.h"
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm80/mma.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/store_matrices.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "transform/pack.cuh"

namespace convprim::chain::pointwise {
namespace {

constexpr int kLineBytes = kBox * 2, kSteps = kBox / 16;

// A ring with its memory.
struct Boxes : Ring {
  uint32_t memory;

  DEVICE uint32_t box() const { return memory + slot * kBoxBytes; }
  DEVICE void load(const CUtensorMap& map, int channel, int line) {
    tma_load(box(), map, acquire(kBoxBytes), {channel, line});
    next();
  }
  // Without a residual the consumer gets an empty box.
  DEVICE void load_residual(const Layer& layer, int channel, int pixel) {
    if (layer.epilogue.residual != nullptr) return load(layer.residual, channel, pixel);
    wait_empty();
    barrier_arrive(full(slot));
    next();
  }
  // The cursor `count` slots on, which is at most one lap.
  DEVICE Boxes after(int count) const {
    const bool wraps = slot + count >= slots;
    return {{barriers, slots, false, slot + count - (wraps ? slots : 0), phase ^ int(wraps)}, memory};
  }
  // Each of a consumer warp's last lanes takes one of the next boxes.
  DEVICE void wait_for_next(int count) const {
    after(min(31 - int(threadIdx.x % 32), count - 1)).wait_full();
    __syncwarp();
  }
  DEVICE void release_next(int count) {
    const int own = 31 - int(threadIdx.x % 32);
    __syncwarp();
    if (own < count) barrier_arrive(empty(after(own).slot));
    *this = after(count);
  }
};

template <int kWarpgroups>
struct Memory {
  const Arguments& arguments;
  uint32_t start;

  DEVICE uint32_t terms() const { return start + arguments.slots(kWarpgroups) * kBoxBytes; }
  DEVICE Boxes ring(int first, int slots) const {
    return {{terms() + arguments.terms_bytes() + 16 * first, slots}, start + first * kBoxBytes};
  }
  DEVICE Boxes filters() const { return ring(0, arguments.filter_slots); }
  DEVICE Boxes ends(int group) const { return ring(arguments.slots(group), arguments.end_slots); }
  DEVICE Boxes hidden(int group) const {
    return ring(arguments.slots(group) + arguments.end_slots, arguments.hidden_slots);
  }

  // Calls visit(the warpgroup's first pixel) for each of the block's tiles.
  template <class Visit>
  DEVICE void for_each_tile(int group, Visit visit) const {
#pragma unroll 1
    for (int tile = int(blockIdx.x); tile < arguments.tiles; tile += int(gridDim.x))
      visit(((arguments.reversed ? arguments.tiles - 1 - tile : tile) * kWarpgroups + group) * kBox);
  }
};

template <int kWarpgroups>
DEVICE void produce_filters(const Memory<kWarpgroups>& memory, int output_boxes) {
  const Arguments& arguments = memory.arguments;
  Boxes ring = memory.filters();
  memory.for_each_tile(0, [&](int /*pixel*/) {
#pragma unroll 1
    for (int hidden = 0; hidden < arguments.first.filters; hidden += kBox) {
#pragma unroll 1
      for (int channel = 0; channel < arguments.channels; channel += kBox)
        ring.load(arguments.first.filter, channel, hidden);
#pragma unroll 1
      for (int box = 0; box < output_boxes; ++box) ring.load(arguments.second.filter, hidden, box * kBox);
    }
  });
}

template <int kWarpgroups>
DEVICE void produce_pixels(const Memory<kWarpgroups>& memory, int group) {
  const Arguments& arguments = memory.arguments;
  Boxes ends = memory.ends(group), hidden = memory.hidden(group);
  memory.for_each_tile(group, [&](int pixel) {
#pragma unroll 1
    for (int channel = 0; channel < arguments.channels; channel += kBox) ends.load(arguments.input, channel, pixel);
#pragma unroll 1
    for (int channel = 0; hidden.slots > 0 && channel < arguments.first.filters; channel += kBox)
      hidden.load_residual(arguments.first, channel, pixel);
#pragma unroll 1
    for (int channel = 0; channel < arguments.second.filters; channel += kBox)
      ends.load_residual(arguments.second, channel, pixel);
  });
}

// For each pair of channels: their two scales and their two biases. The consumers write it.
template <class T>
DEVICE void fill_terms(const Layer& layer, float* table, int threads) {
#pragma unroll 2
  for (int i = int(threadIdx.x); i < layer.boxes() * kBox; i += threads) {
    const int channel = min(i, layer.filters - 1);
    table[i / 2 * 4 + i % 2] = layer.epilogue.scale_of<T>(channel);
    table[i / 2 * 4 + i % 2 + 2] = layer.epilogue.bias_of<T>(channel);
  }
}

// Where a lane's line of four 8x8 matrices lies in a box, for one step of 16 channels.
DEVICE uint32_t matrix_line(uint32_t box, uint32_t thread, int step) {
  const uint32_t line = thread / 32 * 16 + thread % 16;
  return (box + line * kLineBytes + (thread / 16 % 2 ^ line % 8) * 16) ^ step * 32;
}

// In its warpgroup. What follows from it is worked out where it is needed, and holds no registers meanwhile.
DEVICE uint32_t own_thread() { return settled(threadIdx.x % 128); }

template <int kCount>
DEVICE void add_terms(float (&d)[kCount], uint32_t terms) {
  const auto* const own = in_shared<const float4>(terms) + threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 pair = own[i];
#pragma unroll
    for (int k = 0; k < 4; ++k) d[i + k] = k % 2 == 0 ? pair.x * d[i + k] + pair.z : pair.y * d[i + k] + pair.w;
  }
}

template <class T, int kCount>
DEVICE void add_residual(float (&d)[kCount], const Epilogue<float>& epilogue, uint32_t box) {
  if (epilogue.residual == nullptr) return;
  const uint32_t thread = own_thread();
#pragma unroll
  for (int step = 0; step < kCount / 8; ++step) {
    uint32_t words[4];
    load_matrices(words, matrix_line(box, thread, step));
#pragma unroll
    for (int k = 0; k < 8; ++k) d[8 * step + k] += epilogue.beta * bit_cast<gpu::Pack<T, 2>>(words[k / 2])[k % 2];
  }
}

template <class T, int kCount>
DEVICE void round_sums(uint32_t (*words)[4], const float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) words[i / 4][i % 4] = pack_pair<T>(d[2 * i], d[2 * i + 1]);
}

// A warp turns its 16 lines of a box into vectors, and stores those.
template <int kCount>
DEVICE void store_box(const uint32_t (&words)[kCount][4], const Layer& layer, uint32_t box, int channel, int pixel,
                      int pixels) {
  const uint32_t thread = own_thread();
#pragma unroll
  for (int step = 0; step < kCount; ++step) store_matrices(matrix_line(box, thread, step), words[step]);
  async_proxy_fence();  // for the box's next load; after the stores below it would wait for them
  __syncwarp();
  const int octet = int(thread % 8), first = int(thread / 32 * 16 + thread % 32 / 8);
  if (channel + octet * 8 < layer.filters) {
#pragma unroll
    for (int line = first; line < first + 16; line += 4) {
      const uint4 vector = *in_shared<const uint4>(box + line * kLineBytes + (octet ^ line % 8) * 16);
      if (pixel + line < pixels)
        *reinterpret_cast<uint4*>(layer.output + ((pixel + line) * layer.pixel_stride + channel + octet * 8)) = vector;
    }
  }
}

// Starts the first product. It takes half a box of x at a time, which spares 96 channels a second whole box.
template <class T>
DEVICE void multiply_first(float (&hidden)[1][kBox / 2], Boxes x, Boxes read, int channels) {
#pragma unroll 1
  for (int channel = 0; channel < channels; channel += kBox) {
    const uint64_t a = shared_operand(x.box()), b = shared_operand(read.box());
    auto multiply_half = [&](int step) {
      wgmma_fence();
      wgmma<T>(hidden[0], a + 2 * step, b + 2 * step, channel + step > 0);
      wgmma<T>(hidden[0], a + 2 * step + 2, b + 2 * step + 2, true);
      wgmma_commit();
    };
    multiply_half(0);
    if (channel + kBox / 2 >= channels) break;
    multiply_half(2);
    x.next();
    read.next();
  }
}

// The second layer's sums, by boxes, of which the last may be a half.
template <int kWidth>
struct Sums {
  static constexpr int kWhole = kWidth / kBox, kBoxes = ceil_div(kWidth, kBox);
  float whole[kWhole][kBox / 2], half[1][kBox / 4];

  // Calls visit(sums, box).
  template <class Visit>
  DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int box = 0; box < kWhole; ++box) visit(whole[box], box);
    if constexpr (kBoxes > kWhole) visit(half[0], kWhole);
  }
  DEVICE void pin() {
    pin_sums(whole);
    if constexpr (kBoxes > kWhole) pin_sums(half);
  }
};

// Starts the second product, and returns the cursor after its filters.
template <class T, int kWidth>
DEVICE Boxes multiply_second(Sums<kWidth>& sums, const uint32_t (&hidden)[kSteps][4], Boxes read) {
  wgmma_fence();
  sums.for_each([&](auto& d, int /*box*/) {
    const uint64_t b = shared_operand(read.box());
#pragma unroll
    for (int step = 0; step < kSteps; ++step) wgmma<T>(d, hidden[step], b + 2 * step, true);
    read.next();
  });
  wgmma_commit();
  return read;
}

template <class T, int kWidth>
DEVICE void consume(const Memory<warpgroups_for(kWidth)>& memory, int group) {
  constexpr int kTermBytes = 2 * sizeof(float);
  const Arguments& arguments = memory.arguments;
  const Layer &first = arguments.first, &second = arguments.second;
  Boxes filters = memory.filters(), ends = memory.ends(group), staging = memory.hidden(group);
  const bool stages = staging.slots > 0;
  const Order order(group, warpgroups_for(kWidth), 2);
  memory.for_each_tile(group, [&](int pixel) {
    float hidden[1][kBox / 2] = {};
    ends.wait_for_next(arguments.boxes());
    filters.wait_for_next(arguments.boxes());
    order.take();
    multiply_first<T>(hidden, ends, filters, arguments.channels);
    order.pass();
    wgmma_wait<0>();
    pin_sums(hidden);
    filters.release_next(arguments.boxes());
    Sums<kWidth> sums{};
#pragma unroll 1
    for (int channel = 0; channel < first.filters; channel += kBox) {
      const bool is_last = channel + kBox >= first.filters;
      if (is_last) ends.release_next(arguments.boxes());
      if (stages) staging.wait_full();
      add_terms(hidden[0], memory.terms() + channel * kTermBytes);
      if (stages) add_residual<T>(hidden[0], first.epilogue, staging.box());
      if (!activate_if_common(first.epilogue.activation, hidden)) activate_linearly(first.epilogue.activation, hidden);
      uint32_t words[kSteps][4];
      round_sums<T>(words, hidden[0]);
      // Channels past the last may hold NaN, which the second filter's zeros would not remove.
      if (channel + kBox > first.filters) {
        const int left = int(settled(first.filters - channel));
#pragma unroll
        for (int i = 0; i < 4 * kSteps; ++i) words[i / 4][i % 4] &= (i / 2 * 8 - left) >> 31;
      }
      if (stages && first.output != nullptr) store_box(words, first, staging.box(), channel, pixel, arguments.pixels);
      if (stages) staging.release_next(1);

      // This box's second product and the next one's first share a wait.
      const int count = Sums<kWidth>::kBoxes + (is_last ? 0 : arguments.boxes());
      filters.wait_for_next(count);
      order.take();
      const Boxes next = multiply_second<T>(sums, words, filters);
      multiply_first<T>(hidden, ends, next, is_last ? 0 : arguments.channels);
      order.pass();
      wgmma_wait<0>();
      sums.pin();
      pin_sums(hidden);
      filters.release_next(count);
    }
    sums.for_each([&](auto& d, int box) {
      if (box * kBox >= second.filters) return;
      ends.wait_full();
      add_terms(d, memory.terms() + (first.boxes() + box) * kBox * kTermBytes);
      add_residual<T>(d, second.epilogue, ends.box());
      activate_linearly(second.epilogue.activation, d);
      uint32_t words[sizeof(d) / sizeof(float) / 8][4];
      round_sums<T>(words, d);
      store_box(words, second, ends.box(), box * kBox, pixel, arguments.pixels);
      ends.release_next(1);
    });
  });
  order.finish();
}

template <class T, int kWidth>
__global__ void __launch_bounds__(128 * (warpgroups_for(kWidth) + 1), 1)
    pointwise_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kWarpgroups = warpgroups_for(kWidth), kConsumers = 128 * kWarpgroups;
  extern __shared__ uint8_t shared[];
  const Memory<kWarpgroups> memory{arguments, (shared_address(shared) + 1023) & ~1023U};
  const int warp = warp_index();
  memory.filters().init(4 * kWarpgroups);
  memory.ring(arguments.filter_slots, arguments.slots(kWarpgroups) - arguments.filter_slots).init(4);
  if (warp == 2) prefetch(arguments.lookahead);
  barrier_init_fence();
  __syncthreads();
  follow_previous_kernel();

  if (warp >= 4 * kWarpgroups) {
    shrink_registers<kWarpgroups == 2 ? 24 : 32>();
    const int group = warp % 4 - 1;
    if (group < kWarpgroups && elect_one())
      group < 0 ? produce_filters(memory, Sums<kWidth>::kBoxes) : produce_pixels(memory, group);
  } else {
    grow_registers<kWarpgroups == 2 ? 240 : 160>();
    auto* const terms = in_shared<float>(memory.terms());
    fill_terms<T>(arguments.first, terms, kConsumers);
    fill_terms<T>(arguments.second, terms + arguments.first.boxes() * kBox * 2, kConsumers);
    sync_threads<kConsumers>(1);
    consume<T, kWidth>(memory, warp / 4);
  }
}

}  // namespace

void launch(Context& context, DataType type, int width, int blocks, const Arguments& arguments) {
  with_index<std::size(kWidths)>(width, [&](auto index) {
    constexpr int kWidth = kWidths[decltype(index)::value], kWarpgroups = warpgroups_for(kWidth);
    convprim::launch(
        context, type == DataType::kHalf ? pointwise_kernel<Half, kWidth> : pointwise_kernel<Bfloat16, kWidth>,
        overlapping(dim3(blocks), 128 * (kWarpgroups + 1), arguments.shared_bytes(kWarpgroups)), arguments);
  });
}

}  // namespace convprim::chain::pointwise
