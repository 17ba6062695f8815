// The store of data_pipeline.cuh for the parts that read or write more tensors of the output's shape: a preactivation,
// a late residual, and the gradient of an activation or of a norm. All of them are channels-last.
//
// A consumer rounds its sums, and passes them through shared memory in chunks of 32 pixels by 64 channels. A thread
// then owns 8 channels of 2 pixels, so that it reaches every tensor in 16-byte vectors, and one rolled loop over the
// chunks holds all the arithmetic. The other tensors come to L2 during the main loop, and to registers a chunk ahead.
//
//   a consumer's staging memory:  | chunk | chunk | a norm's terms, for each row of the tile |
#include "implicit_gemm/wgmma_shared/data_pipeline.cuh"
#include "implicit_gemm/wgmma_shared/statistics.cuh"

namespace convprim::wgmma_shared {
namespace {

constexpr int kChunkBytes = kStoreColumns * kRowBytes;
constexpr int kOctet = 8, kLines = 2;  // a thread's channels and pixels
constexpr int kValues = kLines * kOctet;

struct alignas(16) NormRow {
  float mean, slope, bias, inverse_deviation;
};

DEVICE NormRow load_norm_row(const Tail& tail, DataType type, int image, int channel) {
  auto parameter = [&](const void* array, float absent) {
    if (array == nullptr) return absent;
    return tail.parameters_are_float ? static_cast<const float*>(array)[channel]
                                     : widen_pair(type, static_cast<const uint16_t*>(array)[channel]).x;
  };
  const int set = image * tail.image_sets + tail.set_channels.quotient(channel);
  const float inverse_deviation = rsqrtf(static_cast<const float*>(tail.norm.variance)[set] + tail.epsilon);
  return {static_cast<const float*>(tail.norm.mean)[set], inverse_deviation * parameter(tail.norm.weight, 1),
          parameter(tail.norm.bias, 0), inverse_deviation};
}

// What a thread reads for one chunk. Where a pixel or a channel does not exist, all is zero.
struct Operands {
  int offsets[kLines];
  uint4 residual[kLines], saved[kLines], norm_input[kLines];

  DEVICE Operands(const Tail& tail, const ChannelStaging& staging, int block, int first_column) {
    const int channel = staging.first_row + block * kBlock + int(threadIdx.x % kOctet) * kOctet;
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      const int start = staging.columns[first_column + int(threadIdx.x % 128 / kOctet) + 16 * i];
      offsets[i] = start != kNoOffset && channel < staging.end_row ? start + channel : kNoOffset;
      auto load = [&](const uint16_t* tensor) {
        return tensor != nullptr && offsets[i] != kNoOffset
                   ? __ldcg(reinterpret_cast<const uint4*>(tensor + offsets[i]))
                   : uint4{};
      };
      residual[i] = load(tail.residual);
      saved[i] = load(tail.saved);
      norm_input[i] = load(tail.norm_input);
    }
  }
};

template <int kPixels, int kBlocks>
DEVICE void prefetch_operands(const Tail& tail, const ChannelStaging& staging) {
  constexpr int kSectorChannels = 16, kSectors = kBlocks * kBlock / kSectorChannels;
  if (tail.residual == nullptr && !tail.differentiates) return;
#pragma unroll 2
  for (int i = int(threadIdx.x % 128); i < kPixels * kSectors; i += 128) {
    const int start = staging.columns[i / kSectors], channel = staging.first_row + i % kSectors * kSectorChannels;
    if (start == kNoOffset || channel >= staging.end_row) continue;
    for (const uint16_t* tensor : {tail.residual, tail.saved, tail.norm_input})
      if (tensor != nullptr) prefetch_to_l2(tensor + (start + channel));
  }
}

// A thread's 16 values of a chunk, the channels fastest.
struct Values {
  float at[kValues];

  DEVICE Values(DataType type, const uint4 (&lines)[kLines]) {
    auto widen_all = [&](auto zero) {
#pragma unroll
      for (int i = 0; i < kValues / 2; ++i) {
        const uint4& line = lines[i / 4];
        const float2 pair = widen<decltype(zero)>(i % 4 == 0   ? line.x
                                                  : i % 4 == 1 ? line.y
                                                  : i % 4 == 2 ? line.z
                                                               : line.w);
        at[2 * i] = pair.x;
        at[2 * i + 1] = pair.y;
      }
    };
    type == DataType::kHalf ? widen_all(Half{}) : widen_all(Bfloat16{});
  }

  // at[i] = function(at[i], i)
  template <class Function>
  DEVICE void update(Function function) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) at[i] = function(at[i], i);
  }

  DEVICE void store(DataType type, void* tensor, const int (&offsets)[kLines]) const {
    uint32_t words[1][kValues / 2];
    round_sums(words, reinterpret_cast<const float(&)[1][kValues]>(at), type);
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      const uint32_t* const line = &words[0][4 * i];
      if (offsets[i] != kNoOffset)
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor) + offsets[i]) = {line[0], line[1], line[2], line[3]};
    }
  }
};

// Calls body(activation), with a constant mode, unless that is the identity.
template <class Body>
DEVICE void with_tail_mode(const Activation<float>& activation, Body body) {
  with_constant_mode<int(ActivationMode::kRelu)>(activation, [&](const Activation<float>& known) {
    if (is_common(known.mode)) body(known);
  });
}

// A norm's gradient in a thread's 8 channels: what it needs of them, and its two sums.
struct NormOctet {
  float mean[kOctet], slope[kOctet], bias[kOctet];
  float sums[2 * kOctet];  // of dz and of dz * (x - mean), for each channel in turn

  DEVICE void start(const NormRow* rows) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const NormRow row = rows[threadIdx.x % kOctet * kOctet + i];
      mean[i] = row.mean;
      slope[i] = row.slope;
      bias[i] = row.bias;
      sums[2 * i] = sums[2 * i + 1] = 0;
    }
  }

  // Adds up the warpgroup's sums of 64 channels in a fixed order. Each exchange within a warp halves what a lane holds.
  DEVICE void finish(const NormRow* rows, float* buffer, int barrier, float* pairs, int channels) {
    const int thread = int(threadIdx.x % 128), lane = thread % 32;
    auto exchange = [&](int count, int distance) {
      const bool upper = (lane & distance) != 0;
#pragma unroll
      for (int i = 0; i < count; ++i)
        sums[i] =
            (upper ? sums[count + i] : sums[i]) + __shfl_xor_sync(~0U, upper ? sums[i] : sums[count + i], distance);
    };
    exchange(8, 16);
    exchange(4, 8);
    reinterpret_cast<float4*>(buffer)[thread / 32 * 32 + lane % kOctet * 4 + lane / kOctet] = {sums[0], sums[1],
                                                                                               sums[2], sums[3]};
    sync_threads(barrier);
    const float sum = (buffer[thread] + buffer[128 + thread]) + (buffer[256 + thread] + buffer[384 + thread]);
    if (thread / 2 < channels) pairs[thread] = thread % 2 == 0 ? sum : sum * rows[thread / 2].inverse_deviation;
  }
};

DEVICE void finish_chunk(Values values, const Operands& operands, const DataParameters& parameters, NormOctet& norm) {
  const Tail& tail = parameters.tail;
  const DataType type = parameters.destination.type;
  auto add_residual = [&] {
    const Values residual(type, operands.residual);
    values.update([&](float value, int i) { return value + tail.beta * residual.at[i]; });
  };
  if (tail.residual != nullptr && !tail.residual_is_late) add_residual();
  if (tail.preactivation != nullptr) values.store(type, tail.preactivation, operands.offsets);

  if (tail.differentiates) {
    Values centred(type, operands.norm_input), input = centred;
    centred.update([&](float x, int i) { return x - norm.mean[i % kOctet]; });
    if (tail.saved != nullptr) {
      input = Values(type, operands.saved);
    } else {
      input.update([&](float /*x*/, int i) { return centred.at[i] * norm.slope[i % kOctet] + norm.bias[i % kOctet]; });
    }
    with_tail_mode(tail.activation, [&](const Activation<float>& known) {
      values.update([&](float value, int i) { return gradient_quickly(known, value, input.at[i]); });
    });
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (tail.norm_input == nullptr || operands.offsets[i / kOctet] == kNoOffset) continue;
      norm.sums[i % kOctet * 2] += values.at[i];
      norm.sums[i % kOctet * 2 + 1] += values.at[i] * centred.at[i];
    }
  } else {
    with_tail_mode(tail.activation, [&](const Activation<float>& known) {
      values.update([&](float value, int /*i*/) { return activate_quickly(known, value); });
    });
  }
  if (tail.residual != nullptr && tail.residual_is_late) add_residual();
  values.store(type, parameters.destination.data, operands.offsets);
}

// `buffer` alternates between the two chunks' offsets, so that one barrier to a chunk is enough.
template <int kBlocks, int kWords>
DEVICE void store_tile(const uint32_t (&words)[kBlocks][kWords], const DataParameters& parameters,
                       const ChannelStaging& staging, int part, int& buffer) {
  constexpr int kAcross = 4 * kWords / kStoreColumns;
  const Tail& tail = parameters.tail;
  const auto* const rows = reinterpret_cast<const NormRow*>(staging.memory + 2 * kChunkBytes);
  const int chunks = min(kBlocks, ceil_div(staging.end_row - staging.first_row, kBlock)) * kAcross;
  const int line = int(threadIdx.x % 128 / kOctet),
            own = line * kRowBytes + (int(threadIdx.x % kOctet) ^ line % 8) * 16;
  NormOctet norm{};
  Operands next(tail, staging, 0, 0);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const int block = chunk / kAcross;
    const Operands operands = next;
    if (chunk + 1 < chunks)
      next = Operands(tail, staging, (chunk + 1) / kAcross, (chunk + 1) % kAcross * kStoreColumns);
    uint8_t* const memory = staging.memory + (buffer ^= kChunkBytes);
#pragma unroll
    for (int known = 0; known < kBlocks * kAcross; ++known)
#pragma unroll
      for (int j = 0; j < kStoreColumns / 16; ++j)
        if (known == chunk)
          store_fragment(shared_address(memory) + fragment_offset(true, j), true,
                         &words[known / kAcross][known % kAcross * 8 + 4 * j]);
    sync_threads(staging.barrier);
    const uint4 lines[] = {*reinterpret_cast<const uint4*>(memory + own),
                           *reinterpret_cast<const uint4*>(memory + own + 16 * kRowBytes)};
    if (tail.norm_input != nullptr && chunk % kAcross == 0) norm.start(rows + block * kBlock);
    finish_chunk(Values(parameters.destination.type, lines), operands, parameters, norm);
    if (tail.norm_input != nullptr && chunk % kAcross == kAcross - 1) {
      const int channel = staging.first_row + block * kBlock;
      float2* const pairs = parameters.partials.pairs + (int64_t(part) * parameters.partials.channels + channel);
      norm.finish(rows + block * kBlock, reinterpret_cast<float*>(staging.memory + (buffer ^= kChunkBytes)),
                  staging.barrier, &pairs->x, staging.end_row - channel);
    }
  }
}

struct TailStore {
  static constexpr bool serves(TileSize size) { return has_tail(size); }

  template <int kPixels, int kBlocks>
  static DEVICE void consume(const DataParameters& parameters, uint8_t* shared, Pipeline pipeline) {
    const Schedule& schedule = parameters.schedule;
    const Tail& tail = parameters.tail;
    int buffer = 0;
    for_each_tile(schedule, [&](int item, int phase) CONVPRIM_INLINE {
      const Work work = schedule.work(item, phase);
      const Reduction reduction(parameters, work);
      if (!pipeline.owns(reduction.patches, reduction.patches * reduction.steps)) return;
      const auto staging = staging_of<ChannelStaging>(parameters, shared, work, pipeline.group);
      const RowTerms<kBlocks> terms(staging);
      fill_column_table(column_table(shared, pipeline.group), parameters, work, pipeline.group);
      prefetch_operands<kPixels, kBlocks>(tail, staging);
      if (tail.norm_input != nullptr) {
        const int image = schedule.tiles.pixel(work.pixel_tile, 0).n;
#pragma unroll 1
        for (int row = int(threadIdx.x % 128); row < kBlocks * kBlock; row += 128)
          reinterpret_cast<NormRow*>(staging.memory + 2 * kChunkBytes)[row] = load_norm_row(
              tail, parameters.destination.type, image, min(staging.first_row + row, staging.end_row - 1));
      }

      float d[kBlocks][kPixels / 2];
      sum_tile<false>(d, parameters, item, phase, reduction, pipeline);
      const Epilogue<float>& epilogue = parameters.destination.epilogue;
      if (epilogue.depends_on_channel() || epilogue.alpha != 1) visit_row_terms(d, staging, terms, ScaleAndBias{});
      uint32_t words[kBlocks][kPixels / 4];
      round_sums(words, d, parameters.destination.type);
      store_tile(words, parameters, staging, work.pixel_tile * schedule.phases + phase, buffer);
    });
  }
};

}  // namespace

void launch_tail_kernel(Context& context, int size, int blocks, const DataParameters& parameters) {
  launch_with<TailStore>(context, size, blocks, parameters);
}

}  // namespace convprim::wgmma_shared
