// Forward and backward-data of depthwise 3x3 layers on the float units, with every part of a fused call.
//
// A block keeps 32 channels, and their patches pass through a ring in shared memory, where each input is transformed
// once. A thread keeps the filters of 4 channels in its registers, and sums a strip of each tile.
#include "direct/tiled_3x3/load.cuh"
#include "gpu/overlap.cuh"

namespace convprim::tiled_3x3 {
namespace {

template <class T, Scale kScale>
class Window {
  static constexpr int kReach = kScale == Scale::kUp ? 2 : kTaps, kStride = kScale == Scale::kDown ? 2 : 1;

 public:
  DEVICE Window(const Arguments& arguments, const Strip<kScale>& strip, int channel) {
    // A phase of backward-data meets taps 2 and 0, or tap 1 alone.
    auto tap_of = [](int i, int phase, int pad) {
      return kScale == Scale::kUp ? phase + pad - 2 * (patch_start<kScale>(0, pad) + i) : i;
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
#pragma unroll
    for (int i = 0; i < (kStrip - 1) * kStride + kReach; ++i)
#pragma unroll
      for (int s = 0; s < kReach; ++s) {
        const auto value =
            Pack<T, kLanes>::load(reinterpret_cast<const T*>(patch + (i * patch_side(kScale) + s) * kPixelBytes));
#pragma unroll
        for (int item = 0; item < kStrip * kLanes; ++item) {
          const int row = item / kLanes, lane = item % kLanes, r = i - row * kStride;
          if (r >= 0 && r < kReach && has_[r * kReach + s])
            sums[row][lane] += value[lane] * weights_[r * kReach + s][lane];
        }
      }
  }

 private:
  float weights_[kReach * kReach][kLanes];
  bool has_[kReach * kReach];
};

template <class T, Scale kScale, bool kGradient>
__global__ void __launch_bounds__(kThreads, kResident) data_kernel(const __grid_constant__ Arguments arguments) {
  using Store = parts::Store<T, kStrip, kLanes, kGradient>;
  extern __shared__ __align__(16) uint8_t shared[];
  parts::Walker walker(arguments.walk);
  const Strip<kScale> strip;
  Loader<T, kScale> loader{arguments, shared, walker.channel_tile * kChannels};
  const int channel = loader.first_channel + strip.pack * kLanes;
  auto* const table = reinterpret_cast<parts::StoreTerms*>(shared + arguments.terms_start());
  follow_previous_kernel();

  walker.start(loader);
  const Window<T, kScale> window(arguments, strip, channel);
  loader.fill_table(walker.set);
  Store::fill_table(arguments.store, table, kPacks, walker.set, loader.first_channel, arguments.channels);
  __syncthreads();

  Store store(arguments.store, table, kPacks, strip.pack);
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    const parts::Place place = strip.place(arguments, walker.tile(), channel);
    typename Store::Operands operands;
    store.load(operands, place);
    const int stage = walker.receive(loader);
    if (place.present <= 0) continue;
    typename Store::Sums sums = {};
    window.multiply(sums, shared + stage + strip.first_byte());
    store.finish(sums, operands, place);
  }
  store.template write_partials<kPacks>(walker.share * kWarps + int(threadIdx.x / 32), channel);
}

template <class T>
auto kernel_for(Scale scale, bool differentiates) {
  if (scale == Scale::kDown) return data_kernel<T, Scale::kDown, false>;
  if (scale == Scale::kUp) return differentiates ? data_kernel<T, Scale::kUp, true> : data_kernel<T, Scale::kUp, false>;
  return differentiates ? data_kernel<T, Scale::kSame, true> : data_kernel<T, Scale::kSame, false>;
}

}  // namespace

void launch_data(Context& context, DataType type, Scale scale, const Arguments& arguments) {
  const auto choose = type == DataType::kHalf ? kernel_for<Half> : kernel_for<Bfloat16>;
  launch(context, choose(scale, arguments.store.differentiates),
         overlapping(dim3(arguments.walk.blocks()), kThreads, arguments.shared_bytes()), arguments);
}

}  // namespace convprim::tiled_3x3
