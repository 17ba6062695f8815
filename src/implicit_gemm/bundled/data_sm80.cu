// Forward and backward-data for small groups of channels-last data, with a fused call's epilogue and statistics.
//
// A warp multiplies its team's tile, as mma's rows, by the filters of its slice. Those are shuffled so that a thread
// has four neighbouring channels of one column of the tile, which it stores from its registers:
//
//   column 2 t + e of product j  is  channel 4 t + 2 j + e
#include "implicit_gemm/bundled/tiles.cuh"
#include "parts/store.cuh"
#include "plain/mend.cuh"

namespace convprim::bundled {
namespace {

constexpr int kLanes = 4, kPacks = kChannels / kLanes;

// The block's filters lie as in w, but with a gap after every four, which spreads them over the banks.
DEVICE void copy_filter(const Arguments& arguments, uint32_t to, int first_channel) {
  const int count = min(kChannels, int(arguments.tiled.dims[kC]) - first_channel) / 4 * arguments.run_vectors.value;
  const uint16_t* const from = arguments.filter + first_channel * kTaps * arguments.group;
#pragma unroll 2
  for (int index = int(threadIdx.x); index < count; index += int(blockDim.x))
    copy_async<kVectorBytes>(to + (index + arguments.run_vectors.quotient(index)) * kVectorBytes,
                             from + index * kOctet);
}

template <int kSlices>
struct Filter {
  uint32_t words[kTaps][2 * kSlices][2];  // by the tap, the input's octet and the product

  DEVICE Filter(const Arguments& arguments, const uint8_t* memory) {
    const int group = kSlices > 1 ? kChannels : arguments.group;
    const int slice = int(threadIdx.x % kTeamThreads / 32) * kSlice, column = int(threadIdx.x % 32 / 4);
    const int out = slice + column / 2 * kLanes;  // the first of the four among which this lane's two columns are
    auto place = [&](int filter, int channel) {
      return memory + (filter * kTaps * group + (channel & (group - 1))) * 2 + filter / 4 * kVectorBytes;
    };
#pragma unroll
    for (int octet = 0; octet < 2 * kSlices; ++octet) {
      const int in = (kSlices > 1 ? 0 : slice) + octet * kOctet + int(threadIdx.x % 4) * 2;
      const uint32_t mask = kSlices > 1 || (in ^ out) < group ? ~0U : 0;
      if (arguments.is_backward) {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          auto read = [&](int filter) {
            return *reinterpret_cast<const uint2*>(place(filter, out) + (kTaps - 1 - tap) * group * 2);
          };
          const uint2 low = read(in), high = read(in + 1);
          words[tap][octet][0] = __byte_perm(low.x, high.x, column % 2 == 0 ? 0x5410 : 0x7632) & mask;
          words[tap][octet][1] = __byte_perm(low.y, high.y, column % 2 == 0 ? 0x5410 : 0x7632) & mask;
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kTaps; ++i) {
          const uint8_t* const word = place(out + i % 2 * 2 + column % 2, in) + i / 2 * group * 2;
          words[i / 2][octet][i % 2] = *reinterpret_cast<const uint32_t*>(word) & mask;
        }
      }
    }
  }

  template <class T, int kStride, int kRows>
  DEVICE void multiply(float (&sums)[kRows][kLanes], uint32_t patch) const {
    float d[kRows / 2][2][4] = {};
    walk_patch<kStride, kSlices, false>(patch, [&](const uint32_t(&pixels)[4], int row, int tap, int slice) {
#pragma unroll
      for (int j = 0; j < 2; ++j) mma<T>(d[row][j], pixels, words[tap][2 * slice][j], words[tap][2 * slice + 1][j]);
    });
#pragma unroll
    for (int row = 0; row < kRows; ++row)
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        sums[row][lane] = d[row % (kRows / 2)][lane / 2][row / (kRows / 2) * 2 + lane % 2];
  }
};

template <class T, int kStride, int kSlices>
__global__ void __launch_bounds__(kMostThreads, data_teams(kSlices) / kMostTeams)
    bundled_data_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kRows = tile_of(kStride).rows;
  using Store = parts::Store<T, kRows, kLanes, false>;
  extern __shared__ __align__(16) uint8_t shared[];
  const Tensor& output = arguments.tiled;
  const Divisor& dilation = arguments.dilation;
  parts::Walker walker(arguments.walk);
  const Loader<kStride, false> loader{arguments, shared_address(shared) + Arguments::ring_start(),
                                      walker.channel_tile * kChannels, int(uniform(threadIdx.x / kTeamThreads))};
  const int pack = int(threadIdx.x % kTeamThreads / 32 * 4 + threadIdx.x % 4);
  const int channel = loader.first_channel + pack * kLanes, channels = int(output.dims[kC]);
  auto* const table = reinterpret_cast<parts::StoreTerms*>(shared);
  if (threadIdx.x < 32) prefetch(arguments.lookahead);
  follow_previous_kernel();

  copy_filter(arguments, shared_address(shared) + arguments.filter_start(), loader.first_channel);
  walker.start(loader);
  Store::fill_table(arguments.store, table, kPacks, 0, loader.first_channel, channels);
  wait_for_copies<0>();
  __syncthreads();
  const Filter<kSlices> filter(arguments, shared + arguments.filter_start());

  Store store(arguments.store, table, kPacks, pack);
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    const Corner corner = loader.corner(walker.tile());
    const int x = corner.left + int(threadIdx.x % 32 / 4) * dilation.value;
    const int rows = dilation.quotient(int(output.dims[kH]) - corner.top + dilation.value - 1);
    const bool is_idle = corner.image >= int(output.dims[kN]) || channel >= channels;  // as the whole warp is
    const parts::Place place{
        int(corner.image * uint32_t(output.strides[kN]) + corner.top * uint32_t(output.strides[kH]) +
            x * uint32_t(output.strides[kW]) + channel),
        int(dilation.value * uint32_t(output.strides[kH])), !is_idle && x < int(output.dims[kW]) ? rows : 0};
    typename Store::Operands operands;
    store.load(operands, place);
    const int stage = walker.receive(loader);
    if (is_idle) continue;
    typename Store::Sums sums;
    filter.template multiply<T, kStride>(sums, loader.patch(stage));
    // An input meets zeros in the filter for the other groups of its slice, and spoils all the sums of its pixel.
    if (kSlices == 1 && arguments.group < kSlice)
      mend_sums<T>(
          arguments.plain, sums, [](int i) { return i % kLanes == 0; },
          [&](int i, int64_t(&at)[kRank]) {
            return i / kLanes < place.present && arguments.plain.locate(place.at(i / kLanes) + i % kLanes, at);
          });
    store.finish(sums, operands, place);
  }
  store.template write_partials<4>(walker.share * arguments.teams + loader.team, channel);
}

}  // namespace

void launch_data(Context& context, const Arguments& arguments) {
  with_form(arguments, [&](auto element, auto stride, auto slices) {
    launch(context, bundled_data_kernel<decltype(element), stride, slices>, grid_of(arguments, false), arguments);
  });
}

}  // namespace convprim::bundled
