// The forward pass and backward-filter of a network's first layer, which memory bounds.
//
// Persistent blocks copy the rows of x under each tile through a ring, just as they lie. Threads then read the pairs of
// their windows from there into mma's operands, so a 7x7 filter on 3 channels has a reduction of 160, and not of 392.
// In the forward pass a warp takes 4 rows by 8 columns of pixels at a time, with the filters shuffled as in
// resident/data_sm80.cu. In backward-filter it takes a row of the tile.
#include "gpu/overlap.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/stem/kernels.h"
#include "parts/store.cuh"

namespace convprim::stem {
namespace {

extern __shared__ __align__(16) uint8_t shared[];

using Corner = parts::Corner<kSide>;

// What lies outside a tensor arrives as zeros.
template <bool kGradient>
struct Loader {
  const Arguments& arguments;
  uint32_t ring;
  int first_filter;

  DEVICE void copy(int tile, int stage) const {
    const Corner corner(arguments, tile);
    const Image &x = arguments.x, &y = arguments.y;
    const int top = corner.top * arguments.row_step - arguments.top_pad;
    const int left = corner.left * arguments.column_step - arguments.left_pad;
#pragma unroll 1
    for (int index = int(threadIdx.x); index < arguments.patch_rows * arguments.patch_octets.value; index += kThreads) {
      int line = index;
      const int octet = arguments.patch_octets.peel(line);
      const unsigned row = top + line, column = left + octet * kOctet;
      copy_async<kVectorBytes>(ring + stage + line * arguments.pitch() + octet * kVectorBytes,
                               arguments.input + (corner.image * x.n + row * x.h + column),
                               row < unsigned(x.height) && column < unsigned(x.width));
    }
    if constexpr (kGradient) {
      // The octets of a pixel are a power of two, so a thread keeps one column and one octet.
      int pixel = int(threadIdx.x);
      const int filter = first_filter + arguments.dy_octets.peel(pixel) * kOctet, column = corner.left + pixel % kSide;
      const int pitch = parts::pitch_for(arguments.dy_octets.value),
                rows = arguments.dy_octets.quotient(kThreads / kSide);
      const int end = column < y.width && filter < arguments.filters ? y.height : 0;
      uint32_t to = ring + stage + arguments.patch_bytes() + pixel * pitch + (filter - first_filter) * 2;
#pragma unroll 2
      for (int row = corner.top + pixel / kSide; row < corner.top + kSide; row += rows, to += rows * kSide * pitch)
        copy_async<kVectorBytes>(to, arguments.dy + (corner.image * y.n + row * uint32_t(y.h) + column * y.w + filter),
                                 row < end);
    }
  }
  DEVICE void transform(int /*tile*/, int /*stage*/) const {}
};

// A line for each filter, with zeros for the elements of pairs that are outside the window.
DEVICE void fill_filter(const Arguments& arguments, uint8_t* memory, int first_filter) {
  const int* const strides = arguments.filter_strides;
#pragma unroll 1
  for (int element = int(threadIdx.x % 32); element < 16 * arguments.depth(); element += 32) {
    int row = 0, column = arguments.place_of(element, row);
    const bool is_inside = column >= 0;
    const int channel = is_inside ? arguments.channels.peel(column) : 0;
    const int offset = channel * strides[1] + row * strides[2] + column * strides[3];
#pragma unroll 4
    for (int line = int(threadIdx.x / 32); line < arguments.teams.value * kSlice; line += kWarps) {
      const int filter = first_filter + 2 * parts::shuffled_pair(line / 2) + line % 2;
      reinterpret_cast<uint16_t*>(memory + line * arguments.filter_pitch())[element] =
          is_inside && filter < arguments.filters ? arguments.filter[filter * strides[0] + offset] : 0;
    }
  }
}

// For each step and lane of a quad: where its two pairs lie, and masks that remove what is outside the window.
DEVICE void fill_pairs(const Arguments& arguments, uint4* table) {
#pragma unroll 1
  for (int index = int(threadIdx.x); index < 4 * arguments.depth(); index += kThreads) {
    auto mask = [&](int pair) {
      int row = 0;
      return (arguments.place_of(2 * pair, row) >= 0 ? 0xffffU : 0) |
             (arguments.place_of(2 * pair + 1, row) >= 0 ? 0xffff0000U : 0);
    };
    const int pair = index / 4 * 8 + index % 4;
    table[index] = {uint32_t(arguments.pair_bytes(pair)), uint32_t(arguments.pair_bytes(pair + 4)), mask(pair),
                    mask(pair + 4)};
  }
}

// `window` is that of the thread's first pixel, and `filter` the address of its line for ldmatrix.
template <class T>
DEVICE void multiply(float (&sums)[4][kOctet], const Arguments& arguments, const uint8_t* window, uint32_t filter,
                     const uint4* pairs) {
  const int row_bytes = arguments.row_step * arguments.pitch();
  float d[2][4][4] = {};
#pragma unroll 2
  for (int step = 0; step < arguments.depth(); ++step) {
    const uint4 entry = pairs[4 * step];
    uint32_t a[2][4], b[2][4];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      a[row / 2][row % 2] = *reinterpret_cast<const uint32_t*>(window + row * row_bytes + entry.x) & entry.z;
      a[row / 2][row % 2 + 2] = *reinterpret_cast<const uint32_t*>(window + row * row_bytes + entry.y) & entry.w;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_matrices(b[half], filter + 32 * step + half * 16 * arguments.filter_pitch());
#pragma unroll
    for (int j = 0; j < 4; ++j)
#pragma unroll
      for (int half = 0; half < 2; ++half) mma<T>(d[half][j], a[half], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
  }
#pragma unroll
  for (int i = 0; i < 4 * kOctet; ++i)
    sums[i / kOctet][i % kOctet] = d[i / 16][i % kOctet / 2][i / kOctet % 2 * 2 + i % 2];
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResident) forward_kernel(const __grid_constant__ Arguments arguments) {
  using Store = parts::Store<T, 4, kOctet, false>;
  const Image& y = arguments.y;
  parts::Walker walker(arguments.walk);
  const int lane = int(threadIdx.x % 32), members = arguments.teams.quotient(kWarps), packs = 4 * arguments.teams.value;
  int member = __shfl_sync(~0U, int(threadIdx.x / 32), 0);
  const int slice = arguments.teams.peel(member), first_filter = walker.channel_tile * packs * kOctet;
  const int pack = slice * 4 + lane % 4, channel = first_filter + pack * kOctet;
  auto* const pairs = reinterpret_cast<uint4*>(shared + arguments.table_start());
  auto* const terms = reinterpret_cast<parts::StoreTerms*>(shared + arguments.terms_start());
  const Loader<false> loader{arguments, shared_address(shared)};
  fill_pairs(arguments, pairs);
  follow_previous_kernel();

  walker.start(loader);
  fill_filter(arguments, shared + arguments.filter_start(), first_filter);
  Store::fill_table(arguments.store, terms, packs, walker.set, first_filter, arguments.filters);
  const uint32_t filter = shared_address(shared) + arguments.filter_start() + lane / 8 % 2 * kVectorBytes +
                          (slice * kSlice + lane / 16 * 8 + lane % 8) * arguments.filter_pitch();
  Store store(arguments.store, terms, packs, pack);
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    const Corner corner(arguments, walker.tile());
    const int stage = walker.receive(loader);
#pragma unroll 1
    for (int piece = member; piece < kWarps; piece += members) {
      const int row = piece / 2 * 4, column = piece % 2 * 8 + lane / 4;
      const bool exists = corner.left + column < y.width && channel < arguments.filters;
      const parts::Place place{int(corner.image * y.n + (corner.top + row) * uint32_t(y.h) +
                                   (corner.left + column) * uint32_t(y.w) + channel),
                               y.h, exists ? y.height - corner.top - row : 0};
      typename Store::Sums sums;
      multiply<T>(sums, arguments,
                  shared + stage + row * arguments.row_step * arguments.pitch() + column * arguments.column_step * 2,
                  filter, pairs + lane % 4);
      typename Store::Operands operands;
      store.load(operands, place);
      store.finish(sums, operands, place);
    }
  }
  store.template write_partials<4>(walker.share * members + member, channel);
}

// Of an 8x8 matrix of 16-bit values that a warp holds.
DEVICE uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

using GradientSums = float[kGradientFilters / 16][kUnits][4];

// The members of a team add their sums in turn, and then the block writes its partial result.
DEVICE void write_gradient(const GradientSums& d, const Arguments& arguments, float* memory, int team, int member,
                           int share, int first_filter) {
  const int lane = int(threadIdx.x % 32), elements = arguments.teams.value * kUnits * 8;
  wait_for_copies<0>();
#pragma unroll 1
  for (int turn = 0; turn < arguments.teams.quotient(kWarps); ++turn) {
    __syncthreads();
    if (turn != member) continue;
#pragma unroll
    for (int i = 0; i < kGradientFilters / 8; ++i)
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        auto* const pair =
            reinterpret_cast<float2*>(memory + (8 * i + lane / 4) * elements + (team * kUnits + unit) * 8) + lane % 4;
        const float2 earlier = turn > 0 ? *pair : float2{};
        *pair = {earlier.x + d[i / 2][unit][i % 2 * 2], earlier.y + d[i / 2][unit][i % 2 * 2 + 1]};
      }
  }
  __syncthreads();
  const int weights = arguments.row_pairs.quotient(arguments.pairs) * arguments.window;
  float* const own = arguments.sums + (int64_t(share) * arguments.filters + first_filter) * weights;
#pragma unroll 1
  for (int element = lane; element < elements; element += 32) {
    int row = 0;
    const int place = arguments.place_of(element, row);
#pragma unroll 4
    for (int filter = int(threadIdx.x / 32);
         place >= 0 && filter < min(kGradientFilters, arguments.filters - first_filter); filter += kWarps)
      own[filter * weights + row * arguments.window + place] = memory[filter * elements + element];
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResident) gradient_kernel(const __grid_constant__ Arguments arguments) {
  parts::Walker walker(arguments.walk);
  const int lane = int(threadIdx.x % 32), members = arguments.teams.quotient(kWarps);
  int member = __shfl_sync(~0U, int(threadIdx.x / 32), 0);
  const int team = arguments.teams.peel(member), dy_pitch = parts::pitch_for(arguments.dy_octets.value);
  const Loader<true> loader{arguments, shared_address(shared), walker.channel_tile * kGradientFilters};
  int pairs[kUnits];
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit)
    pairs[unit] = arguments.pair_bytes((team * kUnits + unit) * 4 + lane % 4) + lane / 4 * arguments.column_step * 2;
  const uint32_t dy = shared_address(shared) + arguments.patch_bytes() + (lane / 16 * 8 + lane % 8) * dy_pitch +
                      lane / 8 % 2 * kVectorBytes;
  follow_previous_kernel();

  walker.start(loader);
  GradientSums d = {};
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    const Corner corner(arguments, walker.tile());
    const int stage = walker.receive(loader), columns = arguments.y.width - corner.left - lane / 4;
#pragma unroll 1
    for (int row = member; row < min(kSide, arguments.y.height - corner.top); row += members) {
      // Pixels past the end of the row have zeros for dy, which would not remove a NaN of x.
      const uint8_t* const windows = shared + stage + row * arguments.row_step * arguments.pitch();
      uint32_t b[kUnits][2];
#pragma unroll
      for (int i = 0; i < 2 * kUnits; ++i) {
        const uint8_t* const pair = windows + pairs[i / 2] + i % 2 * 16 * arguments.column_step;
        b[i / 2][i % 2] = i % 2 * 8 < columns ? *reinterpret_cast<const uint32_t*>(pair) : 0;
      }
#pragma unroll
      for (int i = 0; i < 2 * kUnits; ++i) b[i / 2][i % 2] = transposed(b[i / 2][i % 2]);
#pragma unroll
      for (int i = 0; i < kGradientFilters / 16; ++i) {
        uint32_t a[4];
        load_matrices<true>(a, dy + stage + row * kSide * dy_pitch + 32 * i);
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) mma<T>(d[i][unit], a, b[unit][0], b[unit][1]);
      }
    }
  }
  write_gradient(d, arguments, reinterpret_cast<float*>(shared), team, member, walker.share, loader.first_filter);
}

}  // namespace

void launch_forward(Context& context, DataType type, const Arguments& arguments) {
  launch(context, type == DataType::kHalf ? forward_kernel<Half> : forward_kernel<Bfloat16>,
         overlapping(dim3(arguments.walk.blocks()), kThreads, arguments.forward_bytes()), arguments);
}

void launch_gradient(Context& context, DataType type, const Arguments& arguments) {
  launch(context, type == DataType::kHalf ? gradient_kernel<Half> : gradient_kernel<Bfloat16>,
         overlapping(dim3(arguments.walk.blocks()), kThreads, arguments.gradient_bytes()), arguments);
}

}  // namespace convprim::stem
