// implicit_gemm.host_8bit: integer layers of any geometry and strides.
//
// The filter is packed into panels once. A thread gathers the windows of a block of pixels into rows in its cache,
// multiplies those by each panel, and finishes the sums as they come.
#include <mutex>
#include <numeric>

#include "core/solver.h"
#include "cpu/parallel.h"
#include "implicit_gemm/host_8bit/products.h"
#include "quantized/quantized.h"

namespace convprim::host_8bit {
namespace {

using quantized::Target;

// The terms of kLanes channels.
struct LaneTerms {
  float scales[kLanes], addends[kLanes], biases[kLanes];
};

// quantized::to_integer, of which the compiler makes no vector code.
VECTOR_INLINE void round_lanes(const float* values, int least, int zero_point, uint8_t* bytes) {
  constexpr float kRounder = 0x1.8p23F;  // the last byte of a float next to it is that of the integer
  using Floats = cpu::VectorOf<float, kLanes / 2>::Type;
  using Words = cpu::VectorOf<uint8_t, sizeof(Floats)>::Type;
  const Floats zero = {}, low = zero + float(least - zero_point), high = low + 255;
  Words halves[2];
  for (int64_t half = 0; half < 2; ++half) {
    Floats value = cpu::load<Floats>(values + half * (kLanes / 2));
    value = value == value ? value : zero;  // NOLINT(misc-redundant-expression): finds NaN
    value = value < high ? value : high;
    halves[half] = Words((value > low ? value : low) + kRounder);
  }
  cpu::store(bytes, __builtin_shufflevector(halves[0], halves[1], 0, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52,
                                            56, 60) +
                        uint8_t(zero_point));
}

// Stores `count` neighbouring channels, and returns their largest magnitude if that is wanted.
[[gnu::always_inline]] inline float finish_lanes(const Target& target, const int32_t* sums, const LaneTerms& terms,
                                                 int64_t offset, int count) {
  float values[kLanes];
  uint8_t bytes[kLanes] = {};
  auto copy = [count](void* to, const void* from) {
    count == kLanes ? std::memcpy(to, from, kLanes) : std::memcpy(to, from, count);
  };
  auto update = [&](auto function) {
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) values[i] = function(values[i], i);
  };
#pragma omp simd
  for (int i = 0; i < kLanes; ++i)
    values[i] = std::fma(float(sums[i]) + terms.addends[i], terms.scales[i], terms.biases[i]);
  if (target.residual != nullptr) {
    copy(bytes, static_cast<const uint8_t*>(target.residual) + offset);
    const int least = quantized::lowest(target.residual_type), zero = target.residual_zero - least;
    const float beta = target.beta;
    update([&](float value, int i) { return std::fma(beta, float(uint8_t(bytes[i] - least) - zero), value); });
  }
  const auto [mode, parameter] = target.activation;
  if (mode == ActivationMode::kLeakyRelu) {
    update([slope = parameter](float value, int) { return value * (value < 0 ? slope : 1); });
  } else if (mode != ActivationMode::kIdentity) {
    const float ceiling = mode == ActivationMode::kRelu ? INFINITY : parameter;
    update([&](float value, int) { return std::min(std::max(value, 0.0F), ceiling); });
  }
  round_lanes(values, quantized::lowest(target.type), target.zero_point, bytes);
  copy(static_cast<uint8_t*>(target.data) + offset, bytes);
  float largest = 0;
  for (int i = 0; i < count && target.largest != nullptr; ++i)
    largest = quantized::greater(largest, std::fabs(values[i]));
  return largest;
}

class Product {
 public:
  Product(const Problem& problem, const Products& products)
      : problem_(problem),
        products_(products),
        channels_(problem.input().dims[kC] / problem.groups),
        filters_(problem.output().dims[kC] / problem.groups),
        padded_filters_(round_up(filters_, kLanes)),
        words_(ceil_div(channels_ * problem.taps(), products.word_values)),
        pixels_(problem.batch() * problem.output().pixels()) {
    constexpr int64_t kBlockBytes = 128 << 10, kLeastTiles = 3, kMostTiles = 16;
    block_pixels_ = kRows * std::clamp(kBlockBytes / (4 * words_ * kRows), kLeastTiles, kMostTiles);
  }

  // The panels, and then what each filter's sums need for the zero point.
  size_t packed_bytes() const { return size_t(problem_.groups * padded_filters_ * (words_ + 1)) * sizeof(uint32_t); }
  size_t terms_bytes() const { return size_t(problem_.groups * padded_filters_ / kLanes) * sizeof(LaneTerms); }

  double microseconds(bool packs) const {
    constexpr double kTap = 0.004, kGatheredByte = 5e-5, kStridedByte = 7e-4, kResult = 4e-4, kPackedWord = 1e-3;
    const double rows = double(problem_.groups) * double(round_up(pixels_, kRows));
    const double depth = double(words_) * products_.word_values;
    const double byte = problem_.input().has_unit_stride(kC) ? kGatheredByte : kStridedByte;
    return rows * (double(padded_filters_) * (depth / products_.per_microsecond + kResult) + depth * byte +
                   kTap * double(problem_.taps())) +
           (packs ? kPackedWord * double(packed_bytes()) / 4 : 0);
  }

  void pack(Context& context, const void* w, void* packed) const {
    cpu::parallel_runs(context, problem_.groups * padded_filters_ / kLanes, kLanes * words_ * sizeof(uint32_t),
                       [&](int64_t begin, int64_t end, char* scratch) {
                         cpu::with_vectors(products_.set, [&](auto /*set*/) {
                           for (int64_t index = begin; index < end; ++index)
                             pack_lanes(static_cast<const uint8_t*>(w), index * kLanes, static_cast<uint32_t*>(packed),
                                        reinterpret_cast<uint32_t*>(scratch));
                         });
                       });
  }

  void run(Context& context, const Buffers& buffers, const void* packed, LaneTerms* terms) const {
    const Target target(problem_, buffers);
    for (int64_t i = 0; i < problem_.groups * padded_filters_; ++i) {
      const quantized::Terms own =
          target.terms(i / padded_filters_ * filters_ + std::min(i % padded_filters_, filters_ - 1));
      terms[i / kLanes].scales[i % kLanes] = own.scale;
      terms[i / kLanes].addends[i % kLanes] = own.addend;
      terms[i / kLanes].biases[i % kLanes] = own.bias;
    }
    // An item is a panel by a block. A thread gathers a block once for all of its panels that it has.
    const int64_t panels = ceil_div(filters_, products_.columns), blocks = ceil_div(pixels_, block_pixels_);
    const size_t rows_bytes = round_up(block_pixels_ * words_ * sizeof(uint32_t), sizeof(int64_t));
    std::mutex mutex;
    auto work = [&](int64_t begin, int64_t end, char* scratch) {
      Block block{reinterpret_cast<uint32_t*>(scratch), reinterpret_cast<int64_t*>(scratch + rows_bytes)};
      float largest = 0;
      cpu::with_vectors(products_.set, [&](auto /*set*/) {
        for (int64_t item = begin; item < end; ++item) {
          const int64_t group = item / panels / blocks;
          if (item == begin || item % panels == 0)
            gather(block, static_cast<const uint8_t*>(buffers.input(problem_.pass)), group, item / panels % blocks);
          largest = quantized::greater(largest, multiply(block, static_cast<const uint32_t*>(packed), terms, target,
                                                         group, item % panels * products_.columns));
        }
      });
      const std::lock_guard lock(mutex);
      if (target.largest != nullptr)
        *target.largest = quantized::greater(*target.largest, target.real_magnitude(largest));
    };
    cpu::parallel_runs(context, problem_.groups * blocks * panels, rows_bytes + block_pixels_ * sizeof(int64_t), work);
  }

 private:
  struct Block {
    uint32_t* rows;
    int64_t* offsets;  // in the output
    int64_t pixels = 0;
  };

  bool is_backward() const { return problem_.pass == Pass::kBackwardData; }
  bool keeps_bytes() const { return products_.word_values == 4; }
  // The input's zero point, were it unsigned.
  int unsigned_zero() const { return problem_.input_zero - quantized::lowest(problem_.input().type); }

  // Writes (byte ^ signs) - zero for `count` bytes, from value `at` of a row on.
  void write(uint32_t* row, int64_t at, const uint8_t* from, int64_t stride, int64_t count, uint8_t signs,
             int zero) const {
    auto copy = [&](auto* __restrict to) {
      using T = std::remove_reference_t<decltype(*to)>;
      if (stride == 1) {
        for (int64_t i = 0; i < count; ++i) to[i] = T((from[i] ^ signs) - zero);
      } else {
        for (int64_t i = 0; i < count; ++i) to[i] = T((from[i * stride] ^ signs) - zero);
      }
    };
    using Pair [[gnu::may_alias]] = int16_t;
    keeps_bytes() ? copy(reinterpret_cast<uint8_t*>(row) + at) : copy(reinterpret_cast<Pair*>(row) + at);
  }

  void pack_lanes(const uint8_t* w, int64_t first, uint32_t* packed, uint32_t* rows) const {
    const Tensor& filter = problem_.w;
    const int64_t group = first / padded_filters_, own = first % padded_filters_;
    const int64_t channel_stride = filter.strides[is_backward() ? kN : kC];
    int32_t* const corrections =
        reinterpret_cast<int32_t*>(packed) + problem_.groups * padded_filters_ * words_ + first;
    std::fill_n(rows, kLanes * words_, 0);
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      int64_t at = 0;
      for (int64_t t = 0; t < filter.dims[kD] && own + lane < filters_; ++t)
        for (int64_t r = 0; r < filter.dims[kH]; ++r)
          for (int64_t s = 0; s < filter.dims[kW]; ++s, at += channels_) {
            const int64_t start = is_backward() ? filter.offset(group * channels_, own + lane, t, r, s)
                                                : filter.offset(group * filters_ + own + lane, 0, t, r, s);
            write(rows + lane * words_, at, w + start, channel_stride, channels_, 0x80, 0x80);
          }
      const auto* const bytes = reinterpret_cast<const int8_t*>(rows + lane * words_);
      corrections[lane] =
          keeps_bytes() ? int32_t(uint32_t(-unsigned_zero()) * std::accumulate(bytes, bytes + at, 0)) : 0;
    }
    const int64_t panel = own - own % products_.columns;
    const int64_t columns = std::min<int64_t>(products_.columns, padded_filters_ - panel);
    uint32_t* const to = packed + (group * padded_filters_ + panel) * words_ + own - panel;
    for (int64_t word = 0; word < words_; ++word)
      for (int64_t lane = 0; lane < kLanes; ++lane) to[word * columns + lane] = rows[lane * words_ + word];
  }

  // The input's position that an output's tap reads, or -1.
  int64_t source(const Axis& axis, int64_t output, int64_t tap) const {
    if (!is_backward())
      return uint64_t(axis.position(output, tap)) < uint64_t(axis.input) ? axis.position(output, tap) : -1;
    const int64_t distance = output + axis.pad - tap * axis.dilation;
    return distance >= 0 && distance % axis.stride == 0 && distance / axis.stride < axis.output ? distance / axis.stride
                                                                                                : -1;
  }

  void gather(Block& block, const uint8_t* data, int64_t group, int64_t index) const {
    const Tensor &input = problem_.input(), &output = problem_.output();
    const Axis* axes = problem_.axes;
    const auto signs = uint8_t(quantized::lowest(input.type));
    const int64_t first = index * block_pixels_, tap_bytes = channels_ * 4 / products_.word_values;
    block.pixels = std::min(block_pixels_, pixels_ - first);
    std::fill(block.rows + block.pixels * words_, block.rows + round_up(block.pixels, kRows) * words_, 0);
    int64_t at[kRank] = {first};
    for (int dim = kW; dim >= kD; at[kN] /= output.dims[dim--]) at[dim] = at[kN] % output.dims[dim];
    for (int64_t i = 0; i < block.pixels; ++i) {
      block.offsets[i] = output.offset(at[kN], group * filters_, at[kD], at[kH], at[kW]);
      uint32_t* const row = block.rows + i * words_;
      row[words_ - 1] = 0;
      int64_t tap = 0;
      for (int64_t t = 0; t < axes[0].taps; ++t)
        for (int64_t r = 0; r < axes[1].taps; ++r)
          for (int64_t s = 0; s < axes[2].taps; ++s, ++tap) {
            const int64_t d = source(axes[0], at[kD], t), h = source(axes[1], at[kH], r),
                          w = source(axes[2], at[kW], s);
            if ((d | h | w) < 0) {
              std::memset(reinterpret_cast<char*>(row) + tap * tap_bytes, keeps_bytes() ? unsigned_zero() : 0,
                          tap_bytes);
            } else {
              write(row, tap * channels_, data + input.offset(at[kN], group * channels_, d, h, w), input.strides[kC],
                    channels_, signs, keeps_bytes() ? 0 : unsigned_zero());
            }
          }
      int dim = kW;
      while (dim >= kD && ++at[dim] == output.dims[dim]) at[dim--] = 0;
      at[kN] += int(dim < kD);
    }
  }

  // Returns the largest magnitude.
  float multiply(const Block& block, const uint32_t* packed, const LaneTerms* terms, const Target& target,
                 int64_t group, int64_t first_filter) const {
    const int64_t first = group * padded_filters_ + first_filter, stride = problem_.output().strides[kC];
    const int columns = int(std::min<int64_t>(products_.columns, padded_filters_ - first_filter));
    const uint32_t* const corrections = packed + problem_.groups * padded_filters_ * words_ + first;
    const bool in_vectors =
        quantized::is_byte_integer(target.type) && stride == 1 && target.activation.is_piecewise_linear();
    float largest = 0;
    for (int64_t tile = 0; tile < block.pixels; tile += kRows) {
      int32_t sums[kRows][kMostColumns];
      products_.multiply(block.rows + tile * words_, packed + first * words_, words_, columns, sums);
      for (int64_t row = 0; row < std::min<int64_t>(kRows, block.pixels - tile); ++row)
        for (int column = 0; column < columns; column += kLanes) {
          // Unsigned rows may have wrapped the sums round, which this undoes.
          int32_t own[kLanes];
#pragma omp simd
          for (int i = 0; i < kLanes; ++i) own[i] = int32_t(sums[row][column + i] + corrections[column + i]);
          const int64_t filter = first_filter + column, offset = block.offsets[tile + row] + filter * stride;
          const int count = int(std::min<int64_t>(kLanes, filters_ - filter));
          if (in_vectors) {
            largest =
                quantized::greater(largest, finish_lanes(target, own, terms[(first + column) / kLanes], offset, count));
            continue;
          }
          for (int i = 0; i < count; ++i)
            largest =
                quantized::greater(largest, target.finish(own[i], offset + i * stride, group * filters_ + filter + i));
        }
    }
    return largest;
  }

  Problem problem_;
  const Products& products_;
  int64_t channels_, filters_, padded_filters_;  // of a group
  int64_t words_, pixels_, block_pixels_;
};

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr double kMostWords = 0x1p40;
  const Problem& problem = request.problem;
  if (problem.w.type == DataType::kFloat8) return "needs integers";
  if (const Refusal refusal = quantized::refuse_operands(problem)) return refusal;
  if (double(problem.w.elements()) * kLanes > kMostWords) return "needs a smaller filter";
  for (const Products& products : available_products()) {
    const Product product(problem, products);
    const bool is_prepared = request.prepares_filter;
    WorkspaceLayout workspace;
    workspace.add(product.terms_bytes());
    const size_t packed_at = workspace.add(is_prepared ? 0 : product.packed_bytes());
    Plan& plan = plans.emplace_back(
        Plan{products.name, product.microseconds(!is_prepared), workspace.bytes(), workspace.bytes()});
    plan.run = [=](const Buffers& buffers, Context& context) {
      void* const packed = is_prepared ? buffers.w : buffers.workspace + packed_at;
      if (!is_prepared) product.pack(context, buffers.w, packed);
      product.run(context, buffers, packed, reinterpret_cast<LaneTerms*>(buffers.workspace));
    };
    if (!is_prepared) continue;
    plan.prepared_bytes = product.packed_bytes();
    plan.prepare = [product](const Buffers& buffers, void* prepared, Context& context) {
      product.pack(context, buffers.w, prepared);
    };
  }
  return nullptr;
}

const Registration kSolver({"implicit_gemm.host_8bit", Algorithm::kImplicitGemm, Processor::kHost, plan,
                            kEightBitData});

}  // namespace
}  // namespace convprim::host_8bit
