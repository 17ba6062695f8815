// Backward-filter of depthwise 5x5 and 7x7 layers on tensor cores. For one row of the filter, a product sums 16 columns
// of x times 8 columns of dy over the rows of a tile. Its diagonal s, summed at the end, is the gradient of tap s.
// A warp keeps the products of an octet of channels and half of the filter's rows. The row after the last one has ones
// for x, and so gives the bias's gradient.
#include "direct/tiled/bands.cuh"
#include "gpu/overlap.cuh"

namespace convprim::tiled {
namespace {

// A stage has the patch of x, and then the tile of dy with zeros around it.
template <class T, Stencil kStencil>
struct TwoLoaders : Loader<T, kStencil, true> {
  static constexpr int kPatchBytes = patch_of(kStencil, true).bytes(),
                       kPassRows = threads_of(kStencil) / kOctets / kPaddedSide;

  DEVICE void copy(int tile, int stage) {
    Loader<T, kStencil, true>::copy(tile, stage);
    const Arguments& arguments = this->arguments;
    const Image& image = arguments.tiled;
    const Corner corner(arguments, tile);
    const int channel = this->first_channel + this->own_channel(), column = int(threadIdx.x / kOctets % kPaddedSide);
    if (channel >= arguments.channels) return;
    const bool has_column = column < min(kSide, image.width - corner.left);
    const uint32_t offset = corner.image * image.n + (corner.left + column) * uint32_t(image.w) + channel;
#pragma unroll
    for (int first = 0; first < kPaddedSide; first += kPassRows) {
      const int row = first + int(threadIdx.x / kOctets / kPaddedSide);
      copy_async<kVectorBytes>(shared_address(this->shared) + stage + kPatchBytes + staged_dy().byte(row, column) +
                                   threadIdx.x % kOctets * kVectorBytes,
                               arguments.dy + (offset + (corner.top + row) * uint32_t(image.h)),
                               has_column && row < min(kSide, image.height - corner.top));
    }
  }

  DEVICE void transform(int /*tile*/, int /*stage*/) const {}
};

template <class T, Stencil kStencil>
class Products {
  static constexpr int kTaps = taps_of(kStencil), kRows = kTaps / 2 + 1;

 public:
  // Lane t of a quad has the rows 4 t to 4 t + 3 of the tile. Whatever lies past the patch meets zeros.
  DEVICE void add(const uint8_t* stage) {
    constexpr uint32_t kOnes = std::is_same_v<T, Half> ? 0x3c003c00 : 0x3f803f80;
    constexpr Square kPatch = patch_of(kStencil, true);
    const auto [octet, half, g, t] = Lane();
    const uint8_t* own = stage + g * kPixelBytes + octet * kVectorBytes;
    auto pixel_at = [&](unsigned byte) { return *reinterpret_cast<const uint4*>(own + byte); };
    const unsigned first_dy = kPatch.bytes() + t * staged_dy().byte(4, 0), first_x = t * kPatch.byte(4, 0);
#pragma unroll 1
    for (int first = 0; first < kPaddedSide; first += 8, own += 8 * kPixelBytes) {
      uint32_t dy[2][kOctet];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const unsigned byte = first_dy + staged_dy().byte(2 * i, 0);
        const uint4 upper = pixel_at(byte), lower = pixel_at(byte + kPaddedSide * kPixelBytes);
#pragma unroll
        for (int c = 0; c < kOctet; ++c) dy[i][c] = paired(upper, lower, c);
      }
      uint4 x[kRows + 3][2];
#pragma unroll
      for (int i = 0; i < kRows + 3; ++i) {
#pragma unroll
        for (int side = 0; side < 2; ++side)
          x[i][side] = pixel_at(first_x + (kRows == 4 ? half * kPatch.byte(4, 0) + kPatch.byte(i, 8 * side)
                                                      : kPatch.byte(half * kRows + i, 8 * side)));
        if (i < 3) continue;
        const int r = i - 3;
        if (r == kRows - 1 && half > 0) {
#pragma unroll
          for (int c = 0; c < kOctet; ++c) mma<T>(sums_[r][c], {kOnes, kOnes, kOnes, kOnes}, dy[0][c], dy[1][c]);
          continue;
        }
#pragma unroll
        for (int c = 0; c < kOctet; ++c)
          mma<T>(sums_[r][c],
                 {paired(x[r][0], x[r + 1][0], c), paired(x[r][1], x[r + 1][1], c), paired(x[r + 2][0], x[i][0], c),
                  paired(x[r + 2][1], x[i][1], c)},
                 dy[0][c], dy[1][c]);
      }
    }
  }

  // By the whole block. `memory` takes the diagonals as [channel][row][diagonal][column of dy].
  DEVICE void write(const Arguments& arguments, int share, int first_channel, float* memory) const {
    const auto [octet, half, g, t] = Lane();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows * kOctet * 2; ++i) {
      const int r = i / 2 / kOctet, c = i / 2 % kOctet, column = 2 * t + i % 2;
      const int line = ((octet * kOctet + c) * 2 * kRows + half * kRows + r) * 8 + ((g - column) & 7);
      memory[line * 8 + column] = g >= column ? sums_[r][c][i % 2] : sums_[r][c][2 + i % 2];
    }
    __syncthreads();
    constexpr int kSums = kTaps * kTaps + 1;
#pragma unroll
    for (int first = 0; first < kChannels * kSums; first += threads_of(kStencil)) {
      const int c = (first + int(threadIdx.x)) / kSums, tap = (first + int(threadIdx.x)) % kSums;
      if (c >= min(kChannels, arguments.channels - first_channel)) return;
      const auto* line =
          reinterpret_cast<const float4*>(memory) + ((c * 2 * kRows + tap / kTaps) * 8 + tap % kTaps) * 2;
      const float4 a = line[0], b = line[1];
      write_gradient<kTaps>(arguments, share, first_channel + c, tap, a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w);
    }
  }

 private:
  float sums_[kRows][kOctet][4] = {};
};

template <class T, Stencil kStencil>
__global__ void __launch_bounds__(threads_of(kStencil), 1)
    band_filter_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) uint8_t shared[];
  parts::Walker walker(arguments.walk);
  TwoLoaders<T, kStencil> loader{{arguments, shared, walker.channel_tile * kChannels}};
  // The products read the gaps too, which must be finite.
  for (int i = int(threadIdx.x); i < arguments.input_start() / kVectorBytes; i += threads_of(kStencil))
    reinterpret_cast<uint4*>(shared)[i] = {};
  __syncthreads();
  follow_previous_kernel();

  walker.start(loader);
  Products<T, kStencil> products;
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) products.add(shared + walker.receive(loader));
  products.write(arguments, walker.share, loader.first_channel, reinterpret_cast<float*>(shared));
}

template <class T>
auto kernel_for(Stencil stencil) {
  return stencil == Stencil::kFive ? band_filter_kernel<T, Stencil::kFive> : band_filter_kernel<T, Stencil::kSeven>;
}

}  // namespace

void launch_band_filter(Context& context, DataType type, Stencil stencil, const Arguments& arguments) {
  launch(context, type == DataType::kHalf ? kernel_for<Half>(stencil) : kernel_for<Bfloat16>(stencil),
         overlapping(dim3(arguments.walk.blocks()), threads_of(stencil),
                     arguments.shared_bytes(stencil, Pass::kBackwardFilter)),
         arguments);
}

}  // namespace convprim::tiled
