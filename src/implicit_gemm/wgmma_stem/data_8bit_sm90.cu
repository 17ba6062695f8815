// The forward pass of an 8-bit first layer. Its windows do not start on words of bytes, and would fill little of an
// 8-bit product. So the patch and the filter hold halves, less their zero points, and the store is the 8-bit kernels'.
#include "implicit_gemm/wgmma_stem/data_block.cuh"
#include "quantized/fragment.cuh"

namespace convprim::wgmma_stem {
namespace {

// A Source, as in patch.cuh. An unsigned byte in the last bits of the half 1024 is that much more.
class Bytes {
 public:
  using Bits = uint8_t;

  Bytes(DataType type, int zero_point)
      : is_float8_(type == DataType::kFloat8),
        signs_(type == DataType::kInt8 ? 0x80808080 : 0),
        zeros_(uint8_t(zero_point) * 0x01010101U),
        origins_((0x6400 + ((zeros_ ^ signs_) & 0xff)) * 0x10001U) {}

  DEVICE uint2 zeros() const { return {zeros_, zeros_}; }
  DEVICE uint32_t operand(uint32_t byte) const { return pair(byte, 0); }
  DEVICE uint4 operands(uint2 bytes) const {
    return {pair(bytes.x, 0), pair(bytes.x, 1), pair(bytes.y, 0), pair(bytes.y, 1)};
  }

 private:
  DEVICE uint32_t pair(uint32_t word, int high) const {
    uint32_t integers = __byte_perm(word ^ signs_, 0x64, high != 0 ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(integers) : "r"(origins_));
    return is_float8_ ? quantized::float8_as_halves(word, high) : integers;
  }

  bool is_float8_;
  uint32_t signs_, zeros_, origins_;
};

template <int kFilters>
__global__ void __launch_bounds__(kDataGroups* kGroupThreads, 1)
    byte_kernel(const __grid_constant__ DataArguments arguments, const __grid_constant__ quantized::Target target,
                const Bytes source) {
  using quantized::ChannelTerms;
  constexpr int kLanes = 8, kPacks = kFilters / kLanes;
  const Block<Half, kFilters> block(arguments, [&](uint8_t* terms, int column, int channel) {
    const int filter = filter_of_column<Half>(column);
    reinterpret_cast<ChannelTerms*>(terms)[filter % kLanes * kPacks + filter / kLanes] = {target.terms(channel), 0};
  });
  const ChannelTerms* const table = reinterpret_cast<const ChannelTerms*>(block.terms()) + threadIdx.x % 4;
  float largest = 0;
  auto finish = [&](auto& sums, const int(&offsets)[2], const Corner& /*corner*/, int /*first*/) {
    // Only the second pixel may exist, where a tile overhangs the end of a row.
    const bool swaps = offsets[0] < 0;
    const uint32_t places[] = {uint32_t(swaps ? offsets[1] : offsets[0]), uint32_t(offsets[1])};
#pragma unroll
    for (int round = 0; round < kFilters / kRoundFilters; ++round) {
      const int channel = block.own_filter() + round * kRoundFilters;
      const int present = channel < arguments.geometry.filters ? int(offsets[0] >= 0) + int(offsets[1] >= 0) : 0;
      quantized::PixelFragment<2, kLanes> fragment{target, table + 4 * round, kPacks, places, channel, present};
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* const own = sums[0] + 16 * round + lane / 2 * 4 + lane % 2;
        fragment.sums[0][lane] = swaps ? own[2] : own[0];
        fragment.sums[1][lane] = own[2];
      }
      quantized::store_results(target, fragment, largest, [&](int word, int) { return word / 2 < present; });
    }
  };
  block.for_each_piece(finish, source);
  quantized::raise_largest(target.largest, target.real_magnitude(largest));
}

}  // namespace

void pack_8bit_filter(Context& context, const Problem& problem, const DataArguments& arguments, const void* w,
                      void* to) {
  pack_as<Half>(context, arguments, w, to, Bytes(problem.w.type, problem.filter_zero));
}

void launch_8bit(Context& context, const Problem& problem, const DataArguments& arguments,
                 const quantized::Target& target) {
  launch(context, arguments.block_filters == kRoundFilters ? byte_kernel<kRoundFilters> : byte_kernel<kMost8BitFilters>,
         arguments.grid(), arguments, target, Bytes(problem.x.type, problem.input_zero));
}

}  // namespace convprim::wgmma_stem
