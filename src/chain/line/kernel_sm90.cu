// Two narrow 1-D layers in one kernel, such as a residual unit of a vocoder or of a temporal convolutional network.
//
// A block keeps both filters in shared memory, as operand B. Each of its warpgroups works on tiles of its own, so that
// one's loads and stores run under the others' products. It copies a run of x into its buffer, as operand A, where a
// tap is a shifted descriptor. The hidden values then take the place of x, and the results go straight to global
// memory.
#include <array>

#include "chain/line/kernel.h"
#include "chain/order.cuh"
#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "transform/pack.cuh"

namespace convprim::chain::line {
namespace {

template <int kWidth>
struct Shape {
  static constexpr int kRowBytes = 2 * kWidth, kOctets = kWidth / kOctet, kRows = rows_for(kWidth);
  static constexpr int kBlocks = kRows / kWgmmaRows, kOwnOctets = kOctets / 4;
  static constexpr int kTapBytes = kWidth * kRowBytes;
  using Sums = float[kBlocks][kWidth / 2];

  // From an aligned start.
  static DEVICE uint32_t byte(uint32_t row, uint32_t octet) {
    return row * kRowBytes + (octet ^ row * kRowBytes / 128 % kOctets) * kVectorBytes;
  }
  // The filters are in an order that leaves lane t of a quad whole octets. Hidden ones lie side by side, for the banks
  // of shared memory, and the output's alternate with those of the other lanes, for the sectors of global memory.
  static DEVICE int own_octet(bool is_hidden, int t, int i) { return is_hidden ? t * kOwnOctets + i : i * 4 + t; }
  static DEVICE int filter_of_column(bool is_hidden, int column) {
    return own_octet(is_hidden, column % 8 / 2, column / 32) * kOctet + column % 32 / 8 * 2 + column % 2;
  }
  // The place among a block's sums of channel c of a thread's octet i, in the upper or the lower of its rows.
  static DEVICE constexpr int place(int lower, int i, int c) { return i * 16 + c / 2 * 4 + lower * 2 + c % 2; }
};

// By the whole block, as [tap][column of the product][channel].
template <int kWidth>
DEVICE void copy_filter(const Layer& layer, bool is_hidden, int channels, uint32_t to) {
  using S = Shape<kWidth>;
#pragma unroll 2
  for (unsigned i = threadIdx.x; i < layer.taps * kWidth * S::kOctets; i += blockDim.x) {
    const int octet = int(i % S::kOctets), row = int(i / S::kOctets),
              filter = S::filter_of_column(is_hidden, row % kWidth);
    copy_async<kVectorBytes>(
        to + S::byte(row, octet),
        layer.filter + (filter * layer.filter_stride + row / kWidth * layer.tap_stride + octet * kOctet),
        filter < layer.output.channels && octet * kOctet < channels);
  }
}

// Calls body(activate), which activates any array of floats. Most slopes need no predicates, whose latency few warps
// cannot hide.
template <class Body>
DEVICE void with_ramp(const Activation<float>& activation, Body body) {
  const float slope = activation.parameter;
  if (activation.mode == ActivationMode::kLeakyRelu && slope > 0 && slope <= 1)
    return body(
        [&](auto& values) { for_each_sum(values, [&](float& value) { value = larger(value, slope * value); }); });
  body([&](auto& values) { activate_linearly(activation, values); });
}

template <class Sums>
DEVICE void ramp(const Activation<float>& activation, Sums& sums) {
  with_ramp(activation, [&](auto activate) { activate(sums); });
}

struct Tile {
  int image, first_output;

  DEVICE Tile(const Arguments& arguments, int index) : image(arguments.reversed ? arguments.tiles - 1 - index : index) {
    first_output = arguments.image_tiles.peel(image) * arguments.outputs();
  }
  DEVICE int first_hidden(const Arguments& arguments) const { return first_output - arguments.second.pad; }
  DEVICE int first_input(const Arguments& arguments) const { return first_hidden(arguments) - arguments.first.pad; }
};

template <class T, int kWidth>
class Warpgroup {
  using S = Shape<kWidth>;
  using Octet = gpu::Pack<T>;

 public:
  DEVICE Warpgroup(const Arguments& arguments, uint32_t start, int group)
      : arguments_(arguments),
        start_(start),
        buffer_(start + arguments.buffer_start(group)),
        barrier_(1 + group),
        order_(group, arguments.groups, 1 + kMostGroups) {}

  // In the place of a tile.
  DEVICE void skip() const {
    for (int layer = 0; layer < 2; ++layer) {
      order_.take();
      order_.pass();
    }
  }
  DEVICE void finish() const { order_.finish(); }

  DEVICE void prefetch(const Tile& tile) const {
    const Sequence& x = arguments_.input;
    const int first = tile.first_input(arguments_), end = min(first + S::kRows + arguments_.first.halo(), x.length);
#pragma unroll 1
    for (int at = max(first, 0) + thread(); at < end; at += kGroupThreads)
      prefetch_to_l2(arguments_.x + (tile.image * x.image_stride + at * x.stride));
  }

  // The last tile's products must have ended in all four warps before this overwrites their operand.
  DEVICE void load(const Tile& tile) const {
    constexpr int kBatch = 12, kPassRows = kGroupThreads / S::kOctets;
    const Sequence& x = arguments_.input;
    const int own = thread(), octet = own % S::kOctets, rows = S::kRows + arguments_.first.halo();
    const int first = tile.first_input(arguments_), begin = max(first, 0);
    const unsigned present = octet * kOctet < x.channels ? max(min(first + rows, x.length) - begin, 0) : 0;
    const auto* const from = reinterpret_cast<const T*>(arguments_.x);
#pragma unroll 1
    for (int done = 0; done < rows; done += kBatch * kPassRows) {
      const int row = done + own / S::kOctets;
      const uint32_t offset = tile.image * x.image_stride + uint32_t(first + row) * x.stride + octet * kOctet;
      Octet octets[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        octets[i] = Octet::load_if(unsigned(first + row - begin + i * kPassRows) < present,
                                   from + (offset + i * kPassRows * uint32_t(x.stride)));
      }
      if (done == 0) sync_threads(barrier_);
      const uint32_t to = buffer_ + S::byte(row, octet);
      with_ramp(arguments_.input_activation, [&](auto activate) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          // Every tile has kRows.
          if (i * kPassRows >= S::kRows && done + i * kPassRows >= rows) break;
          float values[kOctet];
#pragma unroll
          for (int c = 0; c < kOctet; ++c) values[c] = octets[i][c];
          activate(values);
          if (row + i * kPassRows < rows)
            store_shared_vector(to + i * kPassRows * S::kRowBytes, bit_cast<uint4>(Octet::rounded(values)));
        }
      });
    }
  }

  DEVICE void run_first(const Tile& tile) const {
    const Layer& layer = arguments_.first;
    typename S::Sums sums;
    multiply(sums, layer, start_, [] {});
    add_terms(sums, true);
    if (!activate_if_common(layer.epilogue.activation, sums)) ramp(layer.epilogue.activation, sums);
    sync_threads(barrier_);
    // The second layer's padding is zeros, and so are the channels past the last.
    for_each_octet(true, [&](int block, int lower, int i, int row, int octet) {
      const bool exists = unsigned(tile.first_hidden(arguments_) + row) < unsigned(layer.output.length) &&
                          octet * kOctet < layer.output.channels;
      store_shared_vector(buffer_ + S::byte(row, octet),
                          exists ? bit_cast<uint4>(rounded(sums[block], lower, i)) : uint4{});
    });
  }

  DEVICE void run_second(const Tile& tile) const {
    const Layer& layer = arguments_.second;
    const Sequence& y = layer.output;
    const int rows = min(arguments_.outputs(), y.length - tile.first_output);
    const uint32_t origin = tile.image * y.image_stride + tile.first_output * y.stride;
    auto exists = [&](int row, int octet) { return row < rows && octet * kOctet < y.channels; };
    auto offset = [&](uint32_t row, int octet) { return origin + row * y.stride + octet * kOctet; };
    const auto* const z = static_cast<const T*>(layer.epilogue.residual);

    Octet residuals[S::kBlocks][2][S::kOwnOctets];
    typename S::Sums sums;
    multiply(sums, layer, start_ + arguments_.first.taps * S::kTapBytes, [&] {
      for_each_octet(false, [&](int block, int lower, int i, int row, int octet) {
        residuals[block][lower][i] = Octet::load_if(z != nullptr && exists(row, octet), z + offset(row, octet));
      });
    });
    add_terms(sums, false);
    if (z != nullptr) {
      for_each_octet(false, [&](int block, int lower, int i, int /*row*/, int /*octet*/) {
#pragma unroll
        for (int c = 0; c < kOctet; ++c)
          sums[block][S::place(lower, i, c)] += layer.epilogue.beta * residuals[block][lower][i][c];
      });
    }
    ramp(layer.epilogue.activation, sums);
    for_each_octet(false, [&](int block, int lower, int i, int row, int octet) {
      if (exists(row, octet))
        rounded(sums[block], lower, i).store(reinterpret_cast<T*>(arguments_.y) + offset(row, octet));
    });
  }

 private:
  // What follows from it is worked out where it is needed, and holds no registers meanwhile.
  static DEVICE int thread() { return int(settled(threadIdx.x % kGroupThreads) % kGroupThreads); }

  // It follows the warpgroup's writes to its buffer. beside() runs under the first tap's products.
  template <class Beside>
  DEVICE void multiply(typename S::Sums& sums, const Layer& layer, uint32_t filter, Beside beside) const {
    uint64_t a = shared_operand<S::kRowBytes>(buffer_), b = shared_operand<S::kRowBytes>(filter);
    auto multiply_tap = [&](bool accumulates) {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < S::kBlocks * kWidth / 16; ++i) {
        const int block = i % S::kBlocks, step = i / S::kBlocks;
        wgmma<T>(sums[block], a + block * kWgmmaRows * S::kRowBytes / 16 + 2 * step, b + 2 * step,
                 accumulates || step > 0);
      }
      wgmma_commit();
      a += layer.dilation * S::kRowBytes / 16;
      b += S::kTapBytes / 16;
    };
    async_proxy_fence();
    order_.take();
    multiply_tap(false);
    beside();
#pragma unroll 1
    for (int tap = 1; tap < layer.taps; ++tap) multiply_tap(true);
    order_.pass();
    wgmma_wait<0>();
    pin_sums(sums);
  }

  // Calls visit(block, lower, i, row, octet) for each octet of this thread's sums.
  template <class Visit>
  static DEVICE void for_each_octet(bool is_hidden, Visit visit) {
    const int own = thread(), first_row = own / 32 * 16 + own % 32 / 4;
#pragma unroll
    for (int n = 0; n < S::kBlocks * 2 * S::kOwnOctets; ++n) {
      const int i = n % S::kOwnOctets, lower = n / S::kOwnOctets % 2, block = n / S::kOwnOctets / 2;
      visit(block, lower, i, block * kWgmmaRows + lower * 8 + first_row, S::own_octet(is_hidden, own % 4, i));
    }
  }

  // The table has the scale and the bias of each column, layer after layer.
  DEVICE void add_terms(typename S::Sums& sums, bool is_hidden) const {
    const uint32_t table = start_ + arguments_.buffer_start(arguments_.groups) + (is_hidden ? 0 : kWidth * 8);
    const auto* const own = in_shared<const float4>(table) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) {
      const float4 pair = own[i];
#pragma unroll
      for (int n = 0; n < 4 * S::kBlocks; ++n) {
        float& sum = sums[n / 4][i + n % 4];
        sum = n % 2 == 0 ? pair.x * sum + pair.y : pair.z * sum + pair.w;
      }
    }
  }

  static DEVICE Octet rounded(const float (&sums)[kWidth / 2], int lower, int i) {
    float values[kOctet];
#pragma unroll
    for (int c = 0; c < kOctet; ++c) values[c] = sums[S::place(lower, i, c)];
    return Octet::rounded(values);
  }

  const Arguments& arguments_;
  uint32_t start_, buffer_;
  int barrier_;
  Order order_;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kMostGroups* kGroupThreads, 1)
    line_kernel(const __grid_constant__ Arguments arguments) {
  using S = Shape<kWidth>;
  extern __shared__ uint8_t shared[];
  const uint32_t start = round_up(shared_address(shared), kSwizzleAlignment);
  const int warp = warp_index(), step = arguments.groups * int(gridDim.x);
  const Warpgroup<T, kWidth> warpgroup(arguments, start, warp / 4);

  if (warp == 0) prefetch(arguments.lookahead);
  follow_previous_kernel();

  copy_filter<kWidth>(arguments.first, true, arguments.input.channels, start);
  copy_filter<kWidth>(arguments.second, false, arguments.first.output.channels,
                      start + arguments.first.taps * S::kTapBytes);
  commit_copies();
  float2 terms{};
  if (threadIdx.x < 2 * kWidth) {
    const Layer& layer = threadIdx.x < kWidth ? arguments.first : arguments.second;
    const int channel = min(S::filter_of_column(threadIdx.x < kWidth, threadIdx.x % kWidth), layer.output.channels - 1);
    terms = {layer.epilogue.scale_of<T>(channel), layer.epilogue.bias_of<T>(channel)};
  }
#pragma unroll 1
  for (int round = int(blockIdx.x); round < arguments.tiles; round += step) {
    const int index = round + warp / 4 * int(gridDim.x);
    const Tile tile(arguments, min(index, arguments.tiles - 1));
    if (index < arguments.tiles) warpgroup.load(tile);
    if (index + step < arguments.tiles) warpgroup.prefetch(Tile(arguments, index + step));
    // The first run of x has loaded beside the filters.
    if (round < step) {
      auto* const table = in_shared<float2>(start + arguments.buffer_start(arguments.groups));
      if (threadIdx.x < 2 * kWidth) table[threadIdx.x] = terms;
      wait_for_copies<0>();
      async_proxy_fence();
      __syncthreads();
    }
    if (index >= arguments.tiles) {
      warpgroup.skip();
      continue;
    }
    warpgroup.run_first(tile);
    warpgroup.run_second(tile);
  }
  warpgroup.finish();
}

}  // namespace

void launch(Context& context, DataType type, int blocks, const Arguments& arguments) {
  with_index<std::size(kWidths)>(int(arguments.width != kWidths[0]), [&](auto index) {
    constexpr int kWidth = kWidths[decltype(index)::value];
    convprim::launch(context, type == DataType::kHalf ? line_kernel<Half, kWidth> : line_kernel<Bfloat16, kWidth>,
                     overlapping(dim3(blocks), arguments.groups * kGroupThreads, arguments.shared_bytes()), arguments);
  });
}

}  // namespace convprim::chain::line
