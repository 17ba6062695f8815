// data_pipeline.cuh for 8-bit operands, with three stores: of an 8-bit output, of a 16-bit one, and of the bare sums.
//
// A tile of an 8-bit output lies whole in the consumer's staging memory, with a swizzled line for each pixel. TMA loads
// the residual there during the main loop, the results take its place, and TMA stores them.
//
// ldmatrix and stmatrix transpose pairs of bytes. So the filter comes in pairs (kPairedRows).
#include "implicit_gemm/wgmma_shared/chunk_store.cuh"
#include "quantized/fragment.cuh"

namespace convprim::wgmma_shared {
namespace {

template <int kBlocks, int kCount>
struct FloatCarry {
  float totals[kBlocks][kCount] = {};
  int steps = 0;

  DEVICE void after_step(float (&d)[kBlocks][kCount]) {
    if (++steps < kCarrySteps) return;
    wgmma_wait<0>();
    pin_sums(d);
#pragma unroll
    for (int i = 0; i < kBlocks * kCount; ++i) totals[i / kCount][i % kCount] += d[i / kCount][i % kCount];
    steps = 0;
  }
  DEVICE bool has_moved_them() const { return steps == 0; }
};

// A value for each of a thread's 2 kBlocks rows. As in RowTerms, each is in one lane of the quad.
template <class T>
DEVICE T of_row(T own, int row) {
  return __shfl_sync(~0U, own, row, 4);
}

// Calls visit(sum) for the sums of one of those rows.
template <class Sum, int kBlocks, int kCount, class Visit>
DEVICE void visit_row(Sum (&d)[kBlocks][kCount], int row, Visit visit) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) visit(d[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2]);
}

// The caller's channel for this lane's row, or for the group's last.
DEVICE int lanes_channel(const DataParameters& parameters, const Work& work) {
  const int row = own_row(), half = int(threadIdx.x % 2);
  const int place = parameters.pairs_filters ? row / 16 * 16 + row % 8 * 2 + half : row + 8 * half;
  const int filter = work.first_filter + int(threadIdx.x % 4 / 2) * kBlock + place;
  return parameters.own_filters.of(work.group * parameters.group_filters + min(filter, parameters.group_filters - 1));
}

enum class Sums { kInteger, kFloat8, kCarried };

// For a target of int32, d gets the bits of integer sums, and not their values.
template <Sums kSums, int kBlocks, int kCount>
DEVICE void sum_8bit_tile(float (&d)[kBlocks][kCount], const DataParameters& parameters, const Work& work,
                          const Reduction& reduction, Pipeline& pipeline) {
  const quantized::Target& target = parameters.target;
  const int correction = target.corrections != nullptr ? target.corrections[lanes_channel(parameters, work)] : 0;
  if constexpr (kSums == Sums::kFloat8) {
    if (start_sums(d, reduction)) multiply<Float8, false>(d, parameters, reduction, pipeline);
  } else if constexpr (kSums == Sums::kCarried) {
    FloatCarry<kBlocks, kCount> carry;
    if (start_sums(d, reduction)) multiply<Float8, false>(d, parameters, reduction, pipeline, {}, carry);
#pragma unroll
    for (int i = 0; i < kBlocks * kCount; ++i) {
      float& sum = d[i / kCount][i % kCount];
      sum = carry.totals[i / kCount][i % kCount] + (carry.has_moved_them() ? 0 : sum);
    }
  } else {
    const int converts = int(target.type != DataType::kInt32);
    int sums[kBlocks][kCount];
    if (start_sums(sums, reduction)) {
      if (target.input_type == DataType::kInt8) {
        multiply<int8_t, false>(sums, parameters, reduction, pipeline);
      } else {
        multiply<uint8_t, false>(sums, parameters, reduction, pipeline);
      }
    }
    if (target.corrections != nullptr) {
#pragma unroll
      for (int row = 0; row < 2 * kBlocks; ++row)
        visit_row(sums, row, [added = of_row(correction, row)](int& sum) { sum += added; });
    }
#pragma unroll
    for (int i = 0; i < kBlocks * kCount; ++i) {
      int& sum = sums[i / kCount][i % kCount];
      // The predicate keeps each result in its sum's register.
      asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p cvt.rn.f32.s32 %0, %0; }" : "+r"(sum) : "r"(converts));
      d[i / kCount][i % kCount] = __int_as_float(sum);
    }
  }
}

// A word is two pixels by two channels, and four words make 32 pixels.
template <int kBlocks, int kCount>
struct ByteFragment {
  static constexpr int kWords = kBlocks * kCount / 4, kLineBytes = kBlocks * kBlock;

  float (&sums)[kBlocks][kCount];
  quantized::Terms own;
  uint8_t* memory;
  int barrier;

  DEVICE float& value(int word, int byte) {
    return sums[word / (kCount / 4)][word % (kCount / 4) * 4 + byte % 2 * 2 + byte / 2];
  }
  template <class Visit>
  DEVICE void visit_terms(Visit visit) {
#pragma unroll
    for (int row = 0; row < 2 * kBlocks; ++row) {
      const quantized::Terms terms{of_row(own.scale, row), of_row(own.addend, row), of_row(own.bias, row)};
      visit_row(sums, row, [&](float& sum) { visit(sum, terms); });
    }
  }
  DEVICE uint32_t address(int word) const {
    const int lane = int(threadIdx.x % 32), vector = word / (kCount / 4) * 4 + int(threadIdx.x / 32 % 4);
    return shared_address(memory) + lane * kLineBytes +
           (vector ^ (kBlocks == 1 ? lane / 2 % 4 : lane % 8)) * kVectorBytes + word % (kCount / 4) * 8 * kLineBytes;
  }
  template <class Visit>
  DEVICE void visit_residuals(Visit visit) {
#pragma unroll
    for (int word = 0; word < kWords; word += 4) {
      uint32_t words[4];
      load_matrices<true>(words, address(word));
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(word + i, words[i]);
    }
  }
  DEVICE void activate_smoothly(const Activation<float>& activation) {
    sync_threads(barrier);
    wgmma_shared::activate_smoothly(sums, activation, memory);
    sync_threads(barrier);
  }
  template <class Pack>
  DEVICE void store(Pack pack) {
#pragma unroll
    for (int word = 0; word < kWords; word += 4) {
      const uint32_t words[4] = {pack(word), pack(word + 1), pack(word + 2), pack(word + 3)};
      store_matrices<true>(address(word), words);
    }
  }
};

// Straight from the registers. The eight quads of a warp fill a sector.
template <int kBlocks, int kCount>
DEVICE void store_sums(const float (&d)[kBlocks][kCount], const DataParameters& parameters, const Work& work,
                       const int* columns) {
  const int filter = work.first_filter + own_row(), filters = parameters.group_filters - filter;
  float* const first = static_cast<float*>(parameters.target.data) + work.group * parameters.group_filters + filter;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const int offset = columns[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
#pragma unroll
    for (int row = 0; row < 2 * kBlocks; ++row) {
      const int step = row / 2 * kBlock + row % 2 * 8;
      if (offset != kNoOffset && step < filters) first[offset + step] = d[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
    }
  }
}

// The state of a consumer's store of bytes.
class ByteStore {
 public:
  DEVICE ByteStore(const DataParameters& parameters, uint8_t* shared, const Pipeline& pipeline)
      : parameters_(parameters), shared_(shared), pipeline_(pipeline) {}

  template <int kBlocks, int kCount, class Sum>
  DEVICE void store_tile(float (&d)[kBlocks][kCount], const Work& work, Sum sum) {
    const quantized::Target& target = parameters_.target;
    const int group = pipeline_.group;
    uint8_t* const memory = staging_memory(parameters_, shared_, group);
    const uint32_t arrival = shared_address(head_of(shared_).arrivals + group);
    const bool leader = threadIdx.x % 128 == 0;
    const PixelTiles& tiles = parameters_.schedule.tiles;
    auto with_box = [&](auto copy) {
      const Pixel origin = tiles.shape == TileShape::kRun ? Pixel{0, {0, 0, work.pixel_tile * tiles.pixels}}
                                                          : tiles.pixel(work.pixel_tile, 0);
      const int at[5] = {work.group * parameters_.group_filters + work.first_filter, origin.at[2], origin.at[1],
                         origin.at[0], origin.n};
      copy(at);
    };
    if (leader && target.residual != nullptr) {
      wait_for_stores_to_read();
      barrier_expect_bytes(arrival, kBlocks * kBlock * 2 * kCount);
      with_box([&](const int(&at)[5]) { tma_load(shared_address(memory), parameters_.operand_maps[0], arrival, at); });
    }
    int* const columns = head_of(shared_).columns[group];
    if (target.largest != nullptr) fill_column_table(columns, parameters_, work, group);
    const quantized::GivenTerms given = target.load_terms(lanes_channel(parameters_, work));
    sum();
    ByteFragment<kBlocks, kCount> fragment{d, target.terms_of(given), memory, 1 + group};

    if (target.residual != nullptr) {
      barrier_wait(arrival, phase_);
      phase_ ^= 1;
    } else {
      if (leader) wait_for_stores_to_read();
      sync_threads(1 + group);
    }
    float largest = 0;
    quantized::store_results(target, fragment, largest, [&](int word, int byte) {
      const int filter = work.first_filter + word / (kCount / 4) * kBlock + own_row();
      return filter < parameters_.group_filters &&
             columns[word % (kCount / 4) * 8 + threadIdx.x % 4 * 2 + byte / 2] != kNoOffset;
    });
    async_proxy_fence();
    sync_threads(1 + group);
    if (leader) {
      with_box([&](const int(&at)[5]) { tma_store(shared_address(memory), parameters_.output_map, at); });
      commit_stores();
    }
    quantized::raise_largest(target.largest, target.real_magnitude(largest));
  }

 private:
  const DataParameters& parameters_;
  uint8_t* shared_;
  const Pipeline& pipeline_;
  int phase_ = 0;
};

template <Sums kSums>
struct EightBitStore : StoreDefaults {
  static constexpr int kElementBytes = 1;
  static constexpr bool serves(TileSize size) {
    return takes_any_type(size) && (kSums != Sums::kCarried || can_carry(size));
  }

  template <int kPixels, int kBlocks>
  static DEVICE void help(const DataParameters& parameters, uint8_t* shared, int group) {
    if (element_bytes(parameters.target.type) == 2) move_chunks<kPixels, kBlocks, false>(parameters, shared, group);
  }

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    // Each store has its own loop, so that the registers of one are free in the others.
    auto store_tiles = [&](auto store) CONVPRIM_INLINE {
      for_own_tiles(parameters, pipeline, [&](int item, int phase, const Reduction& reduction) CONVPRIM_INLINE {
        const Work work = parameters.schedule.work(item, phase);
        float d[kBlocks][kPixels / 2];
        store(d, work, phase, [&]() CONVPRIM_INLINE {
          sum_8bit_tile<kSums>(d, parameters, work, reduction, pipeline);
          if constexpr (kSums != Sums::kInteger && kBlocks == 1) mend_tile<Float8>(d, parameters, item, phase);
        });
      });
    };
    const quantized::Target& target = parameters.target;
    if (element_bytes(target.type) == 1) {
      ByteStore store(parameters, shared, pipeline);
      store_tiles([&](auto& d, const Work& work, int, auto sum) CONVPRIM_INLINE { store.store_tile(d, work, sum); });
      if (threadIdx.x % 128 == 0) wait_for_stores_to_read();  // shared memory must outlive them
    } else if (element_bytes(target.type) == 2) {
      ChunkStore<kPixels, kBlocks, TailParts::kLight> store(parameters, shared, pipeline.group);
      store_tiles([&](auto& d, const Work& work, int phase, auto sum) CONVPRIM_INLINE {
        store.store_tile(d, work, phase, sum, target.scale != nullptr ? target.filter_scales : nullptr);
      });
    } else {
      int* const columns = head_of(shared).columns[pipeline.group];
      store_tiles([&](auto& d, const Work& work, int, auto sum) CONVPRIM_INLINE {
        fill_column_table(columns, parameters, work, pipeline.group);
        sum();
        store_sums(d, parameters, work, columns);
      });
    }
  }
};

}  // namespace

void launch_8bit_kernel(Context& context, int size, int blocks, const DataParameters& parameters, bool carries) {
  const auto launch = parameters.target.input_type != DataType::kFloat8 ? launch_with<EightBitStore<Sums::kInteger>>
                      : carries                                         ? launch_with<EightBitStore<Sums::kCarried>>
                                                                        : launch_with<EightBitStore<Sums::kFloat8>>;
  launch(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
