// The pass that writes the wide tensor from the narrow one, on wgmma.
//
// A block keeps a slice of the filters in shared memory, as operand B. Each of its warpgroups works on tiles of its
// own, so that one's loads and stores run under the others' products. It loads the tile's patch, and then takes 64
// pixels at a time. Threads read the words of their windows from the patch into operand A, so channels are never
// padded.
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_stem/data_store.cuh"

namespace convprim::wgmma_stem {
namespace {

constexpr int kPackThreads = 128, kStepWords = 8;

extern __shared__ __align__(128) uint8_t shared[];

// An element of a window, from its number in the reduction. Rows and the whole are padded.
template <class T>
struct Term {
  int row, place;
  bool exists;

  DEVICE Term(const DataArguments& arguments, int number) {
    const int row_terms = arguments.row_words * 4 / int(sizeof(T));
    row = number / row_terms;
    place = number % row_terms;
    exists = row < arguments.geometry.window_rows() && place < arguments.geometry.window_run();
  }
};

// A thread writes one element.
template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ DataArguments arguments, const T* w, T* to) {
  constexpr int kLanes = gpu::kPackLanes<T>;
  const Geometry& geometry = arguments.geometry;
  const int index = int(blockIdx.x * kPackThreads + threadIdx.x), half = index / kLanes / arguments.block_filters;
  const int filter = half / (2 * arguments.steps) * arguments.block_filters +
                     filter_of_column<T>(index / kLanes % arguments.block_filters);
  Term<T> term(arguments, half % (2 * arguments.steps) * kLanes + index % kLanes);
  const int channel = geometry.channels.peel(term.place);
  follow_previous_kernel();
  T value(0.F);
  if (term.exists && filter < geometry.filters) {
    value = w[arguments.w_origin + filter * arguments.w_filter + channel * arguments.w_channel +
              term.row / geometry.rows.taps * arguments.w_taps[0] +
              term.row % geometry.rows.taps * arguments.w_taps[1] + term.place * arguments.w_taps[2]];
  }
  if constexpr (std::is_same_v<T, float>) value = nudge_for_tf32(value);
  to[index] = value;
}

// For each step and lane of a quad: where its two words lie in a window, and masks that remove the padding.
template <class T>
DEVICE void fill_words(const DataArguments& arguments, uint4* table) {
  constexpr int kTerms = 4 / sizeof(T);
#pragma unroll 1
  for (int index = int(threadIdx.x); index < 2 * 4 * arguments.steps; index += int(blockDim.x)) {
    const int word = index / kStepWords * kStepWords + index % 2 * 4 + index / 2 % 4;
    const Term<T> first(arguments, word * kTerms), last(arguments, word * kTerms + kTerms - 1);
    uint32_t* const entry = reinterpret_cast<uint32_t*>(table + index / 2) + index % 2;
    entry[0] = first.exists ? arguments.geometry.bytes_to(first.row, first.place) : 0;
    entry[2] = last.exists ? ~0U : first.exists ? 0xffffU : 0;
  }
}

template <class T, int kSteps, int kSums>
DEVICE void multiply(float (&sums)[1][kSums], const uint8_t* const (&windows)[2], const uint4* table, int first_step) {
  constexpr int kHalfBytes = 2 * kSums * kVectorBytes;
  const uint64_t filter =
      shared_operand<0>(shared_address(shared) + first_step * 2 * kHalfBytes, 8 * kVectorBytes, kHalfBytes);
  uint32_t a[kSteps][4];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4 entry = table[4 * (first_step + step)];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      a[step][i] = *reinterpret_cast<const uint32_t*>(windows[i] + entry.x) & entry.z;
      a[step][i + 2] = *reinterpret_cast<const uint32_t*>(windows[i] + entry.y) & entry.w;
    }
  }
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    wgmma<T>(sums[0], a[step], filter + step * 2 * kHalfBytes / 16, first_step + step > 0);
  wgmma_commit();
  wgmma_wait<0>();
  pin_sums(sums);
}

template <class T, int kFilters>
__global__ void __launch_bounds__(kDataGroups* kGroupThreads, 1)
    data_kernel(const __grid_constant__ DataArguments arguments) {
  const Geometry& geometry = arguments.geometry;
  const Epilogue<float>& epilogue = arguments.epilogue;
  const int warp = warp_index(), group = warp / 4, thread = int(threadIdx.x % kGroupThreads), lane = thread % 32;
  int share = int(blockIdx.x);
  const int slice = arguments.slices.peel(share), first_filter = slice * kFilters;
  auto* const table = reinterpret_cast<uint4*>(shared + arguments.filter_bytes());
  auto* const terms = reinterpret_cast<float2*>(shared + arguments.terms_start());
  uint8_t* const own = shared + arguments.group_start(group);
  const uint8_t* const patch = own + geometry.patch_lead();
  fill_words<T>(arguments, table);
  follow_previous_kernel();

  const char* const filter = static_cast<const char*>(arguments.filter) + int64_t(slice) * arguments.filter_bytes();
  for (int at = int(threadIdx.x) * kVectorBytes; at < arguments.filter_bytes(); at += int(blockDim.x) * kVectorBytes)
    copy_async<kVectorBytes>(shared_address(shared) + at, filter + at);
  commit_copies();
  if (threadIdx.x < kFilters) {
    const int channel = min(first_filter + filter_of_column<T>(thread), geometry.filters - 1);
    terms[thread] = {epilogue.scale_of<T>(channel), epilogue.bias_of<T>(channel)};
  }
  wait_for_copies<0>();
  async_proxy_fence();
  __syncthreads();

  const int own_filter = first_filter + filter_of_column<T>(lane % 4 * 2);
  const Staging<T> staging(arguments, own + geometry.patch_bytes(), 1 + group);
#pragma unroll 1
  for (int tile = group * arguments.shares + share; tile < geometry.tiles;
       tile += arguments.shares * arguments.groups) {
    const Corner corner(geometry, tile);
    sync_threads(1 + group);
    load_patch<T, 8>(geometry, arguments.narrow, corner, shared_address(patch), thread, kGroupThreads);
    sync_threads(1 + group);
    const int pixels = (min(geometry.tile_rows, geometry.rows.wide - corner.top) - 1) * geometry.tile_columns.value +
                       min(geometry.tile_columns.value, geometry.columns.wide - corner.left);
#pragma unroll 1
    for (int first = 0; first < pixels; first += kWgmmaRows) {
      float sums[1][kFilters / 2];
      Fragment<T, kFilters> fragment{
          sums[0], arguments, reinterpret_cast<const float4*>(terms) + lane % 4, {}, geometry.filters - own_filter};
      const uint8_t* windows[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Pixel pixel(geometry, corner, first + warp % 4 * 16 + 8 * i + lane / 4);
        windows[i] =
            patch + (pixel.exists ? pixel.row * geometry.row_bytes() + pixel.column * geometry.column_bytes() : 0);
        fragment.offsets[i] =
            pixel.exists && fragment.filters > 0
                ? corner.wide_offset(geometry) + pixel.offset(geometry) + own_filter * geometry.wide_channel
                : -1;
      }
      int step = 0;
#pragma unroll 1
      for (; step + 4 <= arguments.steps; step += 4) multiply<T, 4>(sums, windows, table + lane % 4, step);
      if (step < arguments.steps) multiply<T, 2>(sums, windows, table + lane % 4, step);
      if (!epilogue.only_scales() || epilogue.alpha != 1) apply_epilogue(epilogue, fragment);
      arguments.store_bytes == 0 ? fragment.store_filters() : staging.store(sums[0], corner, first, first_filter);
    }
  }
}

}  // namespace

void pack_filter(Context& context, DataType type, const DataArguments& arguments, const void* w, void* to) {
  with_operand(type, [&](auto zero) {
    using T = decltype(zero);
    const int elements = arguments.slices.value * (arguments.filter_bytes() / int(sizeof(T)));
    launch(context, pack_kernel<T>, overlapping(elements / kPackThreads, kPackThreads), arguments,
           static_cast<const T*>(w), static_cast<T*>(to));
  });
}

void launch_data(Context& context, DataType type, const DataArguments& arguments) {
  const Grid grid = overlapping(arguments.slices.value * arguments.shares, arguments.groups * kGroupThreads,
                                arguments.group_start(arguments.groups));
  with_operand(type, [&](auto zero) {
    with_index<kMostDataFilters / kRoundFilters>(arguments.block_filters / kRoundFilters - 1, [&](auto index) {
      launch(context, data_kernel<decltype(zero), (index + 1) * kRoundFilters>, grid, arguments);
    });
  });
}

}  // namespace convprim::wgmma_stem
