// Forward and backward-data of depthwise layers, with every part of a fused call.
//
// A block keeps 32 channels, and their patches pass through a ring in shared memory, where each input is transformed
// once. A thread sums a strip of each tile in 4 channels.
#include "direct/tiled/bands.cuh"
#include "gpu/overlap.cuh"

namespace convprim::tiled {
namespace {

// 3x3 filters, which stay in the registers, on the float units.
template <class T, Stencil kStencil>
class SmallWindow {
  static constexpr int kTaps = 3;
  static constexpr int kReach = kStencil == Stencil::kUp ? 2 : kTaps, kStride = kStencil == Stencil::kDown ? 2 : 1;

 public:
  DEVICE SmallWindow(const Arguments& arguments, const Strip<kStencil>& strip, int channel, uint8_t* /*shared*/)
      : first_byte_(strip.first_byte()) {
    // A phase of backward-data meets taps 2 and 0, or tap 1 alone.
    auto tap_of = [](int i, int phase, int pad) {
      return kStencil == Stencil::kUp ? phase + pad - 2 * (patch_start<kStencil>(0, pad) + i) : i;
    };
    const auto* const filter = reinterpret_cast<const T*>(arguments.filter);
    const int* strides = arguments.filter_strides;
#pragma unroll
    for (int i = 0; i < kReach * kReach; ++i) {
      const int row = tap_of(i / kReach, strip.half, arguments.top_pad);
      const int column = tap_of(i % kReach, strip.column % 2, arguments.left_pad);
      has_[i] = unsigned(row) < kTaps && unsigned(column) < kTaps;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        const bool exists = has_[i] && channel < arguments.channels;
        weights_[i][lane] =
            exists ? float(filter[(channel + lane) * strides[0] + row * strides[1] + column * strides[2]]) : 0;
      }
    }
  }

  DEVICE void multiply(float (&sums)[kStrip][kLanes], const uint8_t* patch) const {
    patch += first_byte_;
#pragma unroll
    for (int i = 0; i < (kStrip - 1) * kStride + kReach; ++i)
#pragma unroll
      for (int s = 0; s < kReach; ++s) {
        const auto value =
            Pack<T, kLanes>::load(reinterpret_cast<const T*>(patch + (i * patch_side(kStencil) + s) * kPixelBytes));
#pragma unroll
        for (int item = 0; item < kStrip * kLanes; ++item) {
          const int row = item / kLanes, lane = item % kLanes, r = i - row * kStride;
          if (r >= 0 && r < kReach && has_[r * kReach + s])
            sums[row][lane] += value[lane] * weights_[r * kReach + s][lane];
        }
      }
  }

 private:
  int first_byte_;
  float weights_[kReach * kReach][kLanes];
  bool has_[kReach * kReach];
};

template <class T, Stencil kStencil>
using Window = std::conditional_t<has_bands(kStencil), Bands<T, kStencil>, SmallWindow<T, kStencil>>;

template <class T, Stencil kStencil, bool kGradient>
__global__ void __launch_bounds__(threads_of(kStencil), kResident)
    data_kernel(const __grid_constant__ Arguments arguments) {
  using Store = parts::Store<T, kStrip, kLanes, kGradient>;
  extern __shared__ __align__(16) uint8_t shared[];
  parts::Walker walker(arguments.walk);
  const Strip<kStencil> strip;
  Loader<T, kStencil> loader{arguments, shared, walker.channel_tile * kChannels};
  const int channel = loader.first_channel + strip.pack * kLanes;
  auto* const table = reinterpret_cast<parts::StoreTerms*>(shared + arguments.terms_start());
  follow_previous_kernel();

  walker.start(loader);
  const Window<T, kStencil> window(arguments, strip, channel, shared);
  loader.fill_table(walker.set);
  Store::fill_table(arguments.store, table, kPacks, walker.set, loader.first_channel, arguments.channels);
  __syncthreads();

  Store store(arguments.store, table, kPacks, strip.pack);
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    parts::Place place;
    typename Store::Operands operands;
    auto load_operands = [&](const Strip<kStencil>& own) {
      place = own.place(arguments, walker.tile(), loader.first_channel + own.pack * kLanes);
      store.load(operands, place);
    };
    if constexpr (!has_bands(kStencil)) load_operands(strip);
    const uint8_t* const patch = shared + walker.receive(loader);
    if constexpr (has_bands(kStencil)) {
      // The products leave no registers for the operands.
      if (kGradient || arguments.store.epilogue.residual != nullptr) {
        const Strip<kStencil> own(thread_index_again());
        store.prefetch(own.place(arguments, walker.tile(), loader.first_channel + own.pack * kLanes));
      }
      window.multiply_tile(patch);
      operands = {};
      load_operands(Strip<kStencil>(thread_index_again()));
      __syncthreads();
    }
    if (place.present <= 0) continue;
    typename Store::Sums sums = {};
    window.multiply(sums, patch);
    store.finish(sums, operands, place);
  }
  store.template write_partials<kPacks>(walker.share * warps_of(kStencil) + int(threadIdx.x / 32), channel);
}

template <class T, Stencil kStencil>
auto kernel_with(bool differentiates) {
  return differentiates ? data_kernel<T, kStencil, true> : data_kernel<T, kStencil, false>;
}

template <class T>
auto kernel_for(Stencil stencil, bool differentiates) {
  if (stencil == Stencil::kDown) return data_kernel<T, Stencil::kDown, false>;
  if (stencil == Stencil::kUp) return kernel_with<T, Stencil::kUp>(differentiates);
  if (stencil == Stencil::kFive) return kernel_with<T, Stencil::kFive>(differentiates);
  if (stencil == Stencil::kSeven) return kernel_with<T, Stencil::kSeven>(differentiates);
  return kernel_with<T, Stencil::kSame>(differentiates);
}

}  // namespace

void launch_data(Context& context, DataType type, Stencil stencil, const Arguments& arguments) {
  const auto choose = type == DataType::kHalf ? kernel_for<Half> : kernel_for<Bfloat16>;
  launch(
      context, choose(stencil, arguments.store.differentiates),
      overlapping(dim3(arguments.walk.blocks()), threads_of(stencil), arguments.shared_bytes(stencil, Pass::kForward)),
      arguments);
}

}  // namespace convprim::tiled
