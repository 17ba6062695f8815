// Forward and backward-data of layers so small that their time is latency: one launch, and each input copied once.
//
// A block owns a tile of filters by pixels, over its rank's share of the channels, which it takes in pieces. A piece's
// patch and filter lie in shared memory as they do in their tensors, and each tap is an offset into both. A warp owns a
// part of the tile and every few slices: a slice is 32 bytes of channels at one tap. The warps' sums meet in shared
// memory, and each block of the cluster then receives, adds and stores one share of the tile. All that does not touch
// the tensors overlaps the previous kernel.
#include <algorithm>
#include <array>

#include "gpu/ampere/async_copy.cuh"
#include "gpu/hopper/barriers.cuh"
#include "gpu/hopper/cluster.cuh"
#include "gpu/product.h"
#include "implicit_gemm/ampere/formats.cuh"
#include "implicit_gemm/small/layout.h"
#include "runtime/launch.h"

namespace convprim::small {
namespace {

// How the threads share a box: `lanes` go along the places, and `teams` such sets take turns at the lines.
struct Sharing {
  Divisor lanes, run;
  int teams;

  explicit Sharing(const Box& box)
      : lanes(std::min(box.places, kThreads)), run(box.run), teams(kThreads / lanes.value) {}
};

struct Arguments {
  Geometry geometry;
  Memory memory;
  Sharing data_sharing, filter_sharing;
  PerTensor<void*> tensors;
  Epilogue<float> epilogue;
  Divisor cluster, filter_tiles, pixel_tiles;  // the digits of a block's index; the group is the rest
  Divisor pixel_warps, filter_warps, tap_slices;
  Divisor share;  // of a tile's runs, which one block stores
  int piece, pieces, splits;
  int late;
};

// A thread's part in copying a box.
struct Copier {
  const Box& box;
  const Sharing& sharing;
  const Place* places;
  int lines;  // that exist
  int first_line = int(threadIdx.x), first_place = sharing.lanes.peel(first_line);

  template <int kBytes>
  DEVICE void copy(const char* source, uint32_t stage) const {
    if (first_line >= sharing.teams) return;
    const int stride = sharing.teams * box.line_stride, pitch = sharing.teams * box.line_pitch;
#pragma unroll 1
    for (int i = first_place; i < box.places; i += kThreads) {
      const Place place = places[i];
      const bool exists = place.from != kNowhere;
      const char* from = source + (first_line * box.line_stride + (exists ? place.from : 0));
      uint32_t to = stage + first_line * box.line_pitch + place.to;
      if constexpr (kBytes > 2) {
#pragma unroll 2
        for (int line = first_line; line < lines; line += sharing.teams, from += stride, to += pitch)
          copy_async<kBytes>(to, from, exists);
      } else {
        // cp.async has no size for one 16-bit element. A batch's loads all start before its first store.
        constexpr int kBatch = 12;
#pragma unroll 1
        for (int left = lines - first_line; left > 0; left -= kBatch * sharing.teams) {
          uint16_t values[kBatch];
#pragma unroll
          for (int k = 0; k < kBatch; ++k, from += stride)
            values[k] = exists && k * sharing.teams < left ? *reinterpret_cast<const uint16_t*>(from) : 0;
#pragma unroll
          for (int k = 0; k < kBatch; ++k, to += pitch)
            if (k * sharing.teams < left) asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"(values[k]) : "memory");
        }
      }
    }
  }
};

// Where a lane reads an operand's fragments: by ldmatrix if its channels are contiguous, and else element by element.
template <class T>
struct Reader {
  static constexpr int kPerWord = 4 / sizeof(T);
  int channel_pitch;

  DEVICE bool by_matrices() const { return channel_pitch == sizeof(T); }
  // A lane's filter or pixel among the kIndices of a fragment, and the offset of its channel.
  template <int kIndices>
  DEVICE int index() const {
    return int(by_matrices() ? threadIdx.x % kIndices : threadIdx.x % 32 / 4);
  }
  template <int kIndices>
  DEVICE int channel_offset() const {
    return int(by_matrices() ? threadIdx.x / kIndices % 2 * kVectorBytes : threadIdx.x % 4 * kPerWord * channel_pitch);
  }
  // `offset` is the same in all lanes, which lets the loads add it themselves.
  DEVICE uint32_t gather(uint32_t address, int offset, int half) const {
    offset += half * 4 * kPerWord * channel_pitch;
    uint32_t low, high;
    if constexpr (kPerWord == 1) {
      asm volatile("ld.shared.b32 %0, [%1];" : "=r"(low) : "r"(address + offset) : "memory");
      return low;
    } else {
      asm volatile("ld.shared.u16 %0, [%1];" : "=r"(low) : "r"(address + offset) : "memory");
      asm volatile("ld.shared.u16 %0, [%1];" : "=r"(high) : "r"(address + (offset + channel_pitch)) : "memory");
      return __byte_perm(low, high, 0x5410);
    }
  }
};

template <class Format, int kFilters, int kPixels>
class Block {
  using T = typename Format::Element;
  static constexpr int kHigh = kFilters / 16, kWide = kPixels / 8;  // a warp's fragments
  static constexpr int kWarpRuns = kHigh * kWide * 32;              // a run is a lane's four sums of one instruction

 public:
  DEVICE Block(const Arguments& arguments, char* shared) : a_(arguments), shared_(shared), group_(int(blockIdx.x)) {
    rank_ = a_.cluster.peel(group_);
    first_filter_ = a_.filter_tiles.peel(group_) * a_.filter_warps.value * kFilters;
    first_pixel_ = a_.pixel_tiles.peel(group_) * a_.pixel_warps.value * kPixels;
    first_slot_ = (slot_of(0) + geometry().origin) & -geometry().vector_slots;
    if (a_.cluster.value > 1) {
      if (threadIdx.x == 0) {
        barrier_init(barrier(), 1);
        barrier_expect_bytes(barrier(), a_.cluster.value * own_runs() * int(sizeof(float4)));
        barrier_init_fence();
      }
      cluster_arrive();
    }
    fill_tables();
    aim_warp();
    if (a_.cluster.value > 1) cluster_wait();
    __syncthreads();
  }

  DEVICE void multiply_pieces() {
    const Geometry& g = geometry();
    const Memory& memory = a_.memory;
    const int first = a_.cluster.quotient(rank_ * a_.pieces);
    const int pieces = a_.cluster.quotient((rank_ + 1) * a_.pieces) - first;
    const int data_step = a_.piece * g.data_channel_stride;
    const int filter_step = a_.piece * (g.backward ? memory.filter.line_stride : memory.filter.channel_pitch);
    const char* data =
        static_cast<const char*>(a_.tensors.data) + (group_ * g.channels * g.data_channel_stride + first * data_step);
    const char* filter = static_cast<const char*>(a_.tensors.filter) +
                         (group_ * g.channels * g.filters * g.taps * int(sizeof(T)) + first * filter_step +
                          first_filter_ * (g.backward ? memory.filter.index_pitch : memory.filter.line_stride));
    const Copier data_copier{memory.data, a_.data_sharing, at<Place>(memory.data_places), memory.data.lines};
    const Copier filter_copier{memory.filter, a_.filter_sharing, at<Place>(memory.filter_places),
                               g.backward ? memory.filter.lines : min(memory.filter.lines, g.filters - first_filter_)};
    const uint32_t ring = shared_address(shared_);
    wait_for_previous_kernel();
    if (a_.late == 0) allow_next_kernel();

    // A turn starts the copies of one piece, and multiplies the oldest one in the ring.
    int stage = 0;
#pragma unroll 1
    for (int turn = 0; turn < pieces + kAhead; ++turn, data += data_step, filter += filter_step) {
      wait_for_copies<kAhead - 1>();
      if (turn >= kAhead) __syncthreads();
      if (turn < pieces) {
        filter_copier.copy<kVectorBytes>(filter, ring + stage);
        const uint32_t patch = ring + stage + memory.filter.bytes();
        const int bytes = memory.data.vector_bytes;
        if (bytes == 16) data_copier.copy<16>(data, patch);
        if (bytes == 8) data_copier.copy<8>(data, patch);
        if (bytes == 4) data_copier.copy<4>(data, patch);
        if (sizeof(T) == 2 && bytes == 2) data_copier.copy<2>(data, patch);
      }
      commit_copies();
      stage = stage == kAhead * memory.stage_bytes ? 0 : stage + memory.stage_bytes;
      if (turn < kAhead) continue;
      if (filter_reader().by_matrices()) {
        data_reader().by_matrices() ? multiply<true, true>(stage) : multiply<true, false>(stage);
      } else {
        data_reader().by_matrices() ? multiply<false, true>(stage) : multiply<false, false>(stage);
      }
    }
    if (a_.late == 1) allow_next_kernel();
  }

  DEVICE void add_and_store() const {
    const int thread = int(threadIdx.x), runs = tile_runs();
    __syncthreads();
    float4* staged = at<float4>(0);
#pragma unroll
    for (int i = 0; i < kHigh * kWide; ++i) {
      const float(&sum)[4] = sums_[i / kWide][i % kWide];
      staged[thread / 32 * kWarpRuns + i * 32 + thread % 32] = {sum[0], sum[1], sum[2], sum[3]};
    }
    __syncthreads();
    int copies = a_.splits, stride = runs;
    if (a_.cluster.value > 1) {
      float4* inbox = at<float4>(a_.memory.inbox);
#pragma unroll 1
      for (int run = thread; run < runs; run += kThreads) {
        int owner = run;
        const int slot = rank_ * a_.share.value + a_.share.peel(owner);
        send_to_block(owner, shared_address(inbox + slot), barrier(), add(staged + run, copies, stride));
      }
      barrier_wait(barrier(), 0);
      staged = inbox, copies = a_.cluster.value, stride = a_.share.value;
    }
#pragma unroll 1
    for (int run = thread; run < own_runs(); run += kThreads)
      store(rank_ * a_.share.value + run, add(staged + run, copies, stride));
  }

 private:
  DEVICE const Geometry& geometry() const { return a_.geometry; }
  template <class Item>
  DEVICE Item* at(int offset) const {
    return reinterpret_cast<Item*>(shared_ + offset);
  }
  DEVICE uint32_t barrier() const { return shared_address(shared_) + a_.memory.barrier; }
  DEVICE Reader<T> data_reader() const { return {a_.memory.data.channel_pitch}; }
  DEVICE Reader<T> filter_reader() const { return {a_.memory.filter.channel_pitch}; }
  DEVICE int tile_runs() const { return a_.filter_warps.value * a_.pixel_warps.value * kWarpRuns; }
  DEVICE int own_runs() const { return min(a_.share.value, tile_runs() - rank_ * a_.share.value); }
  // Pixels past the end repeat the last, and are not stored.
  DEVICE int slot_of(int pixel) const {
    return geometry().pixel_slots.offset(min(first_pixel_ + pixel, geometry().pixels - 1));
  }

  DEVICE void fill_tables() const {
    const Geometry& g = geometry();
    const Memory& memory = a_.memory;
#pragma unroll 1
    for (int i = int(threadIdx.x); i < memory.data.places; i += kThreads) {
      int slot = i;
      const int along = a_.data_sharing.run.peel(slot) * kVectorBytes;
      slot *= g.vector_slots;
      const int offset = g.slot_offsets.offset(first_slot_ + slot);
      at<Place>(memory.data_places)[i] = {offset == kNowhere ? kNowhere : offset + along,
                                          slot * memory.data.index_pitch + along};
    }
#pragma unroll 1
    for (int i = int(threadIdx.x); i < memory.filter.places; i += kThreads) {
      int tap = i;
      const int along = a_.filter_sharing.run.peel(tap) * kVectorBytes;
      const bool exists = !g.backward || along < (g.filters - first_filter_) * memory.filter.index_pitch;
      const int offset = tap * (g.backward ? g.filters : g.channels) * int(sizeof(T)) + along;
      at<Place>(memory.filter_places)[i] = {exists ? offset : kNowhere, i * kVectorBytes};
    }
#pragma unroll 1
    for (int i = int(threadIdx.x); i < a_.pixel_warps.value * kPixels; i += kThreads)
      at<int>(memory.outputs)[i] = g.pixel_offsets.offset(first_pixel_ + i);
  }

  DEVICE void aim_warp() {
    const Geometry& g = geometry();
    const Box &data = a_.memory.data, &filter = a_.memory.filter;
    const uint32_t ring = shared_address(shared_);
    split_ = warp_index();
    const int pixel = a_.pixel_warps.peel(split_) * kPixels + data_reader().template index<8>();
    const int row = a_.filter_warps.peel(split_) * kFilters + filter_reader().template index<16>();
#pragma unroll
    for (int j = 0; j < kWide; ++j)
      data_addresses_[j] = ring + filter.bytes() + data_reader().template channel_offset<8>() +
                           (slot_of(pixel + 8 * j) + g.origin - first_slot_) * data.index_pitch;
    filter_address_ = ring + row * filter.index_pitch + filter_reader().template channel_offset<16>();

    int tap = split_ + int(threadIdx.x % 32) * a_.splits;
    const int channel = a_.tap_slices.peel(tap) * (kSliceBytes / int(sizeof(T)));
    const int tap_pitch = g.filter_channels_last ? filter.run * kVectorBytes : int(sizeof(T));
    slice_data_ = channel * data.channel_pitch + g.tap_slots.offset(tap) * data.index_pitch;
    slice_filter_ = channel * filter.channel_pitch + (g.backward ? g.taps - 1 - tap : tap) * tap_pitch;
  }

  template <bool kFilterMatrices, bool kDataMatrices>
  DEVICE void multiply(int stage) {
    const int slices = geometry().taps * a_.tap_slices.value, eight_filters = 8 * a_.memory.filter.index_pitch;
#pragma unroll 1
    for (int slice = split_, lane = 0; slice < slices; slice += a_.splits, ++lane) {
      const int filter_offset = stage + __shfl_sync(~0U, slice_filter_, lane);
      const int data_offset = stage + __shfl_sync(~0U, slice_data_, lane);
      uint32_t a[kHigh][4], b[kWide][2];
#pragma unroll
      for (int i = 0; i < kHigh; ++i) {
        if constexpr (kFilterMatrices) {
          load_matrices(a[i], filter_address_ + 2 * i * eight_filters + filter_offset);
        } else {
#pragma unroll
          for (int k = 0; k < 4; ++k)
            a[i][k] = filter_reader().gather(filter_address_ + (2 * i + k % 2) * eight_filters, filter_offset, k / 2);
        }
      }
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        if constexpr (kDataMatrices) {
          load_matrices(b[j], data_addresses_[j] + data_offset);
        } else {
          b[j][0] = data_reader().gather(data_addresses_[j], data_offset, 0);
          b[j][1] = data_reader().gather(data_addresses_[j], data_offset, 1);
        }
      }
      Format::multiply(sums_, a, b);
    }
  }

  static DEVICE float4 add(const float4* first, int copies, int stride) {
    float4 values[kWarps];
    static_assert(kMostCluster <= kWarps);
#pragma unroll
    for (int i = 0; i < kWarps; ++i)
      if (i == 0 || i < copies) values[i] = first[i * stride];
    float4 sum = values[0];
#pragma unroll
    for (int i = 1; i < kWarps; ++i)
      if (i < copies) sum.x += values[i].x, sum.y += values[i].y, sum.z += values[i].z, sum.w += values[i].w;
    return sum;
  }

  DEVICE void store(int run, const float4& sum) const {
    const Geometry& g = geometry();
    const int lane = run % 32, fragment = run / 32 % (kHigh * kWide);
    int warp = run / kWarpRuns;
    const int pixel = a_.pixel_warps.peel(warp) * kPixels + fragment % kWide * 8 + lane % 4 * 2;
    const int filter = first_filter_ + warp * kFilters + fragment / kWide * 16 + lane / 4;
    const int2 offsets = *at<int2>(a_.memory.outputs + pixel * int(sizeof(int)));
    auto put = [&](int i, auto finish) {
      const int start = i % 2 == 0 ? offsets.x : offsets.y, channel = group_ * g.filters + filter + i / 2 * 8;
      const float value = i == 0 ? sum.x : i == 1 ? sum.y : i == 2 ? sum.z : sum.w;
      const int offset = start + channel * g.output_filter_stride;
      if (start != kNowhere && filter + i / 2 * 8 < g.filters)
        static_cast<T*>(a_.tensors.output)[offset] = finish(value, offset, channel);
    };
    if (a_.epilogue.only_scales()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) put(i, [&](float value, int, int) { return T(a_.epilogue.alpha * value); });
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 4; ++i) put(i, [&](auto... what) { return a_.epilogue.template finish<T>(what...); });
  }

  const Arguments& a_;
  char* shared_;
  int group_, rank_, first_filter_, first_pixel_, first_slot_;
  int split_;
  uint32_t filter_address_, data_addresses_[kWide];
  int slice_filter_, slice_data_;  // lane i has the offsets of the warp's i-th slice of a piece
  float sums_[kHigh][kWide][4] = {};
};

// A second block fits beside the first, for the next kernel to start in.
template <class Format, int kTile>
__global__ void __launch_bounds__(kThreads, 2) small_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) char shared[];
  constexpr WarpTile kWarpTile = kWarpTiles[kTile];
  Block<Format, kWarpTile.filters, kWarpTile.pixels> block(arguments, shared);
  block.multiply_pieces();
  block.add_and_store();
}

}  // namespace

void launch_kernel(Context& context, const Problem& problem, const Geometry& geometry, const Division& division,
                   const Buffers& buffers) {
  const Memory memory(geometry, division);
  const Arguments arguments{geometry,
                            memory,
                            Sharing(memory.data),
                            Sharing(memory.filter),
                            by_role(problem.pass, buffers.x, buffers.w, buffers.y),
                            buffers.epilogue.as<float>(),
                            Divisor(division.cluster),
                            Divisor(ceil_div(geometry.filters, division.filters())),
                            Divisor(ceil_div(geometry.pixels, division.pixels())),
                            Divisor(division.pixel_warps),
                            Divisor(division.filter_warps),
                            Divisor(division.piece * geometry.element_bytes / kSliceBytes),
                            Divisor(ceil_div(division.filters() * division.pixels() / 4, division.cluster)),
                            division.piece,
                            geometry.channels / division.piece,
                            division.splits(),
                            getenv("LATE") ? atoi(getenv("LATE")) : 0};
  const unsigned blocks = geometry.groups * arguments.pixel_tiles.value * arguments.filter_tiles.value * division.cluster;
  const int least = getenv("ALONE") ? 120 << 10 : 0;
  ampere::with_format(problem, [&](auto format) {
    using Format = decltype(format);
    const std::array kernels{small_kernel<Format, 0>, small_kernel<Format, 1>, small_kernel<Format, 2>};
    launch(context, kernels.at(division.tile), {blocks, kThreads, std::max(least, memory.bytes), division.cluster, true}, arguments);
  });
}

}  // namespace convprim::small
