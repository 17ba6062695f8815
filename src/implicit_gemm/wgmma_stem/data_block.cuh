// What the kernels that write the wide tensor do before their stores.
//
// A block keeps a slice of the filters in shared memory, as operand B. Each of its warpgroups works on tiles of its
// own, so that one's loads and stores run under the others' products. It loads the tile's patch, and then takes 64
// pixels at a time. Threads read the words of their windows from the patch into operand A, so channels are never
// padded.
#pragma once
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_stem/data_store.cuh"

namespace convprim::wgmma_stem {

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
    place = number % row_terms - arguments.geometry.skew;
    exists = row < arguments.geometry.window_rows() && place >= 0 && place < arguments.geometry.window_run();
  }
};

// A thread writes one element.
template <class T, class Source>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ DataArguments arguments, const typename Source::Bits* w, T* to,
                const Source source) {
  constexpr int kLanes = gpu::kPackLanes<T>;
  const Geometry& geometry = arguments.geometry;
  const int index = int(blockIdx.x * kPackThreads + threadIdx.x), half = index / kLanes / arguments.block_filters;
  const int filter = half / (2 * arguments.steps) * arguments.block_filters +
                     filter_of_column<T>(index / kLanes % arguments.block_filters);
  Term<T> term(arguments, half % (2 * arguments.steps) * kLanes + index % kLanes);
  follow_previous_kernel();
  T value(0.F);
  if (term.exists && filter < geometry.filters) {
    const int channel = geometry.channels.peel(term.place);
    const uint32_t bits = w[arguments.w_origin + filter * arguments.w_filter + channel * arguments.w_channel +
                            term.row / geometry.rows.taps * arguments.w_taps[0] +
                            term.row % geometry.rows.taps * arguments.w_taps[1] + term.place * arguments.w_taps[2]];
    value = bit_cast<T>(typename AsTheyAre<T>::Bits(source.operand(bits)));
  }
  if constexpr (std::is_same_v<T, float>) value = nudge_for_tf32(value);
  to[index] = value;
}

template <class T, class Source>
void pack_as(Context& context, const DataArguments& arguments, const void* w, void* to, const Source& source) {
  const int elements = arguments.slices.value * (arguments.filter_bytes() / int(sizeof(T)));
  launch(context, pack_kernel<T, Source>, overlapping(elements / kPackThreads, kPackThreads), arguments,
         static_cast<const typename Source::Bits*>(w), static_cast<T*>(to), source);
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
    entry[0] =
        first.exists || last.exists ? arguments.geometry.bytes_to(first.row, first.place + arguments.geometry.skew) : 0;
    entry[2] = (first.exists ? 0xffffU : 0) | (last.exists ? 0xffff0000U : 0);
  }
}

template <class T, int kSteps, int kSums>
DEVICE void multiply_steps(float (&sums)[1][kSums], const uint8_t* const (&windows)[2], const uint4* table,
                           int first_step) {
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
class Block {
 public:
  using Sums = float[1][kFilters / 2];
  int warp, group, first_filter;

  // Loads the filter, and the epilogue's terms.
  DEVICE explicit Block(const DataArguments& arguments)
      : Block(arguments, [&](uint8_t* terms, int column, int channel) {
          reinterpret_cast<float2*>(terms)[column] = {arguments.epilogue.scale_of<T>(channel),
                                                      arguments.epilogue.bias_of<T>(channel)};
        }) {}

  // set_terms(memory, column, channel) is called for each of the block's columns.
  template <class SetTerms>
  DEVICE Block(const DataArguments& arguments, SetTerms set_terms)
      : warp(warp_index()), group(warp / 4), arguments_(arguments), share_(int(blockIdx.x)) {
    const int slice = arguments.slices.peel(share_), thread = int(threadIdx.x);
    first_filter = slice * kFilters;
    fill_words<T>(arguments, table());
    follow_previous_kernel();

    const char* const filter = static_cast<const char*>(arguments.filter) + int64_t(slice) * arguments.filter_bytes();
    for (int at = thread * kVectorBytes; at < arguments.filter_bytes(); at += int(blockDim.x) * kVectorBytes)
      copy_async<kVectorBytes>(shared_address(shared) + at, filter + at);
    commit_copies();
    if (thread < kFilters)
      set_terms(terms(), thread, min(first_filter + filter_of_column<T>(thread), arguments.geometry.filters - 1));
    wait_for_copies<0>();
    async_proxy_fence();
    __syncthreads();
  }

  DEVICE uint8_t* terms() const { return shared + arguments_.terms_start(); }
  DEVICE uint8_t* staging() const { return own() + arguments_.geometry.patch_bytes(); }
  DEVICE int own_filter() const { return first_filter + filter_of_column<T>(int(threadIdx.x % 4 * 2)); }
  DEVICE Fragment<T, kFilters> fragment(Sums& sums) const {
    const float4* const own_terms = reinterpret_cast<const float4*>(terms()) + threadIdx.x % 4;
    return {sums[0], arguments_, own_terms, {}, arguments_.geometry.filters - own_filter()};
  }

  // Calls body(corner, window) for the warpgroup's tiles, with the window of the pixel at the corner.
  template <class Body, class Source = AsTheyAre<T>>
  DEVICE void for_each_tile(Body body, const Source& source = {}) const {
    const Geometry& geometry = arguments_.geometry;
    const uint8_t* const patch = own() + geometry.patch_lead();
#pragma unroll 1
    for (int tile = group * arguments_.shares + share_; tile < geometry.tiles;
         tile += arguments_.shares * arguments_.groups) {
      const Corner corner(geometry, tile);
      int lead = 0, thread = int(threadIdx.x % kGroupThreads);
      asm volatile("" : "+r"(thread));  // what follows from it would otherwise hold registers through the products
      sync_threads(1 + group);
      if (sizeof(T) == 2 && geometry.copies_vectors) {
        lead = copy_patch(geometry, arguments_.narrow, corner, shared_address(patch), thread, source);
      } else {
        load_patch<T, 8>(geometry, arguments_.narrow, corner, shared_address(patch) + 2 * geometry.skew, thread,
                         kGroupThreads, source);
      }
      sync_threads(1 + group);
      body(corner, patch + lead);
    }
  }

  // Goes along the rows of the tiles. It calls finish(sums, offsets, corner, first) for the 64 pixels from `first` on,
  // with the offsets of this thread's two pixels in the wide tensor, or -1.
  template <class Finish, class Source = AsTheyAre<T>>
  DEVICE void for_each_piece(Finish finish, const Source& source = {}) const {
    const Geometry& geometry = arguments_.geometry;
    auto walk = [&](const Corner& corner, const uint8_t* patch) {
      const int pixels = (min(geometry.tile_rows, geometry.rows.wide - corner.top) - 1) * geometry.tile_columns.value +
                         min(geometry.tile_columns.value, geometry.columns.wide - corner.left);
#pragma unroll 1
      for (int first = 0; first < pixels; first += kWgmmaRows) {
        const uint8_t* windows[2];
        int offsets[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Pixel pixel(geometry, corner, first + warp % 4 * 16 + 8 * i + int(threadIdx.x % 32 / 4));
          windows[i] =
              patch + (pixel.exists ? pixel.row * geometry.row_bytes() + pixel.column * geometry.column_bytes() : 0);
          offsets[i] = pixel.exists ? corner.wide_offset(geometry) + pixel.offset(geometry) : -1;
        }
        Sums sums;
        multiply(sums, windows);
        finish(sums, offsets, corner, first);
      }
    };
    for_each_tile(walk, source);
  }

  // The windows are those of this thread's two pixels.
  DEVICE void multiply(Sums& sums, const uint8_t* const (&windows)[2]) const {
    const uint4* const words = table() + threadIdx.x % 4;
    int step = 0;
    // A batch waits once for its reads and once for its products. Ten steps are a 7x7 window of three channels.
#pragma unroll 1
    for (; kFilters <= 64 && step + 10 <= arguments_.steps; step += 10)
      multiply_steps<T, 10>(sums, windows, words, step);
#pragma unroll 1
    for (; step + 4 <= arguments_.steps; step += 4) multiply_steps<T, 4>(sums, windows, words, step);
    if (step < arguments_.steps) multiply_steps<T, 2>(sums, windows, words, step);
  }

 private:
  DEVICE uint4* table() const { return reinterpret_cast<uint4*>(shared + arguments_.filter_bytes()); }

  DEVICE uint8_t* own() const { return shared + arguments_.group_start(group); }

  const DataArguments& arguments_;
  int share_;
};

}  // namespace convprim::wgmma_stem
