// Winograd's F(4x4, 3x3) on the host. Like an FFT it transforms tiles, multiplies matrices at each point, and
// transforms back, but its 36 points are real, and give 16 outputs with a quarter of the plain sum's multiplications.
//
// A task is a block of tiles and a block of filters. A thread keeps the tiles' transforms for as long as its tasks
// share them, and transforms the filters a few channels at a time, just before the product reads them.
//
//   signal    [point][tile][channel]
//   kernel    [point][panel][channel][filter]      products  [point][tile][filter]
//
// Rounding errors spread over a tile, so results are trusted as noise.h describes. The energies are two more points.
// A tile with a result that cannot be trusted is computed again by the plain sum, as a matrix product.
#include <cstring>

#include "core/solver.h"
#include "fft/noise.h"
#include "fft/winograd_blocks.h"

namespace convprim::fft::winograd {
namespace {

using cpu::load;
using cpu::store;

constexpr int64_t kLeastChannels = 8, kMostChannels = 1 << 12;

// What comparing vectors gives: an integer in each lane, with all bits set or none.
template <class V>
using Mask = typename cpu::VectorOf<int32_t, cpu::kLanes<V>>::Type;

template <class V>
VECTOR_INLINE V magnitude(const V& value) {
  using Bits = Mask<V>;
  return reinterpret_cast<V>(reinterpret_cast<Bits>(value) & INT32_MAX);
}

template <class Bits>
VECTOR_INLINE bool any_of(const Bits& mask) {
  uint64_t words[sizeof(Bits) / sizeof(uint64_t)], any = 0;
  std::memcpy(words, &mask, sizeof(Bits));
  for (const uint64_t word : words) any |= word;
  return any != 0;
}

// Transforms a square of the signal or of the filter, and writes its points `apart` from each other.
template <class Transform, class V>
VECTOR_INLINE void transform_with_energy(const float* from, int64_t down, int64_t across, float* to, int64_t apart) {
  using Bits = Mask<V>;
  V energies[3] = {};
  Bits bits = {};
  auto read = [&](int row, int column, V& value) {
    value = load<V>(from + row * down + column * across);
    energies[column % 3] += value * value;
    bits |= reinterpret_cast<Bits>(value);
  };
  auto write = [&](int row, int column, const V& value) { store(to + (row * kPoints + column) * apart, value); };
  transform_square<Transform, V>(read, write);
  const Bits is_live = (bits & INT32_MAX) != 0;
  const V energy = energies[0] + energies[1] + energies[2] + kLeastEnergy<float>;
  store(to + kEnergy * apart, reinterpret_cast<V>(reinterpret_cast<Bits>(energy) & is_live));
  const V liveness = std::is_same_v<Transform, Signal> ? V{} + 1 : energy;
  store(to + kLiveness * apart, reinterpret_cast<V>(reinterpret_cast<Bits>(liveness) & is_live));
}

class Worker {
 public:
  Worker(const Shape& shape, const Buffers& buffers, char* scratch)
      : shape_(shape),
        memory_(shape),
        noise_(shape.noise()),
        epilogue_(buffers.epilogue),
        image_(cpu::view_of_tensor(shape.transposed ? buffers.y : buffers.x, shape.image, shape.ins)),
        result_(cpu::view_of_tensor(shape.transposed ? buffers.x : buffers.y, shape.result, shape.outs)),
        scratch_(reinterpret_cast<float*>(scratch)) {
    const int64_t* strides = shape.filter.strides;
    filter_ = cpu::view_of(buffers.w, shape.filter.type,
                           {strides[shape.transposed ? kN : kC], 0, strides[kH], strides[kW],
                            shape.filter.dims[kN] / shape.groups * strides[kN], strides[shape.transposed ? kC : kN]});
  }

  void run(int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      outputs_ = shape_.outputs_of(task);
      rows_ = ceil_div<int64_t>(outputs_.sizes[2], kOutputs);
      columns_ = ceil_div<int64_t>(outputs_.sizes[3], kOutputs);
      if (task == begin || outputs_.corner[cpu::kChannelDim] == 0) {
        pack_inputs();
        transform_signal();
      }
      for (int64_t channel = 0; channel < shape_.ins; channel += shape_.channels) {
        const cpu::Piece weights = weights_of(outputs_, channel);
        const bool is_last = channel + shape_.channels >= shape_.ins;
        transform_kernel(weights);
        multiply(weights, is_last ? weights_of(shape_.outputs_of(std::min(task + 1, end - 1)), 0)
                                  : weights_of(outputs_, channel + shape_.channels));
      }
      const int64_t row = columns_ * kOutputs * shape_.filters;
      outputs_.view = cpu::view_of(scratch_ + memory_.sums_at, DataType::kFloat,
                                   {rows_ * kOutputs * row, 0, row, shape_.filters, 0, 1});
      transform_products();
      cpu::finish(shape_.set, epilogue_, outputs_, result_, shape_.outs);
    }
  }

 private:
  // Its first axis is the channel that is read.
  cpu::Piece weights_of(const cpu::Piece& outputs, int64_t channel) const {
    const cpu::Sizes corner{channel, 0, 0, 0, outputs.corner[cpu::kGroupDim], outputs.corner[cpu::kChannelDim]};
    return {corner,
            {std::min(shape_.channels, shape_.ins - channel), 1, kTaps, kTaps, 1, outputs.sizes[cpu::kChannelDim]},
            filter_.from(corner)};
  }

  // Calls visit(its number, image, first row, first column) for each tile of the block.
  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    for (int64_t image = 0, tile = 0; image < outputs_.sizes[0]; ++image)
      for (int64_t row = 0; row < rows_; ++row)
        for (int64_t column = 0; column < columns_; ++column) visit(tile++, image, row * kOutputs, column * kOutputs);
  }
  const float* inputs_at(int64_t image, int64_t row, int64_t column) const {
    return scratch_ + image * memory_.image + row * memory_.row + column * memory_.pixel;
  }

  void pack_inputs() const {
    const cpu::Sizes &corner = outputs_.corner, &sizes = outputs_.sizes;
    const int64_t top = corner[2] - shape_.top, left = corner[3] - shape_.left;
    const cpu::Range rows = cpu::inside(top, 1, shape_.image.dims[kH], {0, sizes[2] + kTaps - 1});
    const cpu::Range columns = cpu::inside(left, 1, shape_.image.dims[kW], {0, sizes[3] + kTaps - 1});
    std::fill_n(scratch_, sizes[0] * memory_.image, 0.0F);
    if (rows.size() == 0 || columns.size() == 0) return;
    cpu::copy(shape_.set, {sizes[0], 1, rows.size(), columns.size(), 1, shape_.ins},
              image_.from({corner[0], corner[1], top + rows.begin, left + columns.begin, corner[cpu::kGroupDim], 0}),
              cpu::view_of(inputs_at(0, rows.begin, columns.begin), DataType::kFloat,
                           {memory_.image, 0, memory_.row, memory_.pixel, 0, 1}));
  }

  void transform_signal() const {
    cpu::with_vectors(shape_.set, [&](auto set) {
      using V = cpu::Vector<float, decltype(set)>;
      const int64_t channels = shape_.ins, down = memory_.row, across = memory_.pixel, apart = memory_.signal_point;
      for_each_tile([&](int64_t tile, int64_t image, int64_t row, int64_t column) {
        const float* from = inputs_at(image, row, column);
        float* to = scratch_ + memory_.signal_at + tile * across;
        for (int64_t channel = 0; channel < channels; channel += cpu::kLanes<V>)
          transform_with_energy<Signal, V>(from + channel, down, across, to + channel, apart);
        list_loud_channels(to + kEnergy * apart, loud_channels(tile));
      });
    });
  }

  // The channels with the most energy, the loudest first. Their terms are the quickest to show that a window is not
  // quiet.
  int32_t* loud_channels(int64_t tile) const {
    return reinterpret_cast<int32_t*>(scratch_ + memory_.loud_at) + tile * kLoudChannels;
  }
  int64_t loud_count() const { return std::min(kLoudChannels, shape_.ins); }
  void list_loud_channels(const float* energies, int32_t* list) const {
    // The loudest of each of so many interleaved sets, with its number in the low bits of its energy.
    constexpr int32_t kNumberBits = kMostChannels - 1;
    int32_t keys[kLoudChannels] = {};
    for (int64_t first = 0; first < shape_.ins; first += kLoudChannels) {
      const int count = int(std::min(kLoudChannels, shape_.ins - first));
      for (int i = 0; i < count; ++i)
        keys[i] =
            std::max(keys[i], (bit_cast<int32_t>(energies[first + i]) & INT32_MAX & ~kNumberBits) | int32_t(first + i));
    }
    for (int64_t i = 0; i < loud_count(); ++i) {
      int rank = 0;
      for (const int32_t key : keys) rank += int(key > keys[i]);
      list[rank] = keys[i] & kNumberBits;
    }
  }

  // From one tap of the packed weights to the next, and the first of a channel, in the order that the pass reads them.
  int64_t tap_step() const { return shape_.transposed ? -shape_.filters : shape_.filters; }
  const float* first_tap(int64_t channel) const {
    return scratch_ + memory_.weights_at +
           (channel * kFilterTaps + (shape_.transposed ? kFilterTaps - 1 : 0)) * shape_.filters;
  }

  void transform_kernel(const cpu::Piece& weights) const {
    const int64_t first = weights.corner[0], channels = weights.sizes[0], filters = weights.sizes[cpu::kChannelDim];
    const int64_t pitch = shape_.filters;
    float* packed = scratch_ + memory_.weights_at + first * kFilterTaps * pitch;
    if (filters % shape_.lanes != 0) std::fill_n(packed, channels * kFilterTaps * pitch, 0.0F);
    cpu::copy(shape_.set, weights.sizes, weights.view,
              cpu::view_of(packed, DataType::kFloat, {kFilterTaps * pitch, 0, kTaps * pitch, pitch, 0, 1}));
    cpu::with_vectors(shape_.set, [&](auto set) {
      using V = cpu::Vector<float, decltype(set)>;
      constexpr int64_t kPanel = cpu::kLanes<V> * cpu::tile_vectors(decltype(set)::kName);
      const int64_t step = tap_step(), apart = memory_.kernel_point;
      for (int64_t channel = 0; channel < channels; ++channel) {
        for (int64_t filter = 0; filter < filters; filter += cpu::kLanes<V>) {
          float* to = scratch_ + memory_.kernel_at + (filter / kPanel * shape_.channels + channel) * kPanel;
          transform_with_energy<Filter, V>(first_tap(first + channel) + filter, kTaps * step, step,
                                           to + filter % kPanel, apart);
        }
      }
    });
  }

  void multiply(const cpu::Piece& weights, const cpu::Piece& next) {
    const int64_t tiles = outputs_.sizes[0] * rows_ * columns_;
    cpu::Product product;
    product.a = reinterpret_cast<const char*>(scratch_ + memory_.signal_at + weights.corner[0]);
    product.b = reinterpret_cast<const char*>(scratch_ + memory_.kernel_at);
    product.c = reinterpret_cast<char*>(scratch_ + memory_.products_at);
    product.rows.push({tiles, memory_.pixel, 0, shape_.filters});
    product.depth.push({weights.sizes[0], 1, shape_.panel, 0});
    product.batch.push({kAllPoints, memory_.signal_point, memory_.kernel_point, memory_.product_point});
    product.lanes = round_up<int64_t>(weights.sizes[cpu::kChannelDim], shape_.lanes);
    product.panel_vectors = cpu::tile_vectors(shape_.set);
    product.panel_stride = shape_.channels * shape_.panel;
    product.overwrites = weights.corner[0] == 0;
    queue_.clear();
    cpu::enqueue(next.sizes, next.view, queue_);
    queue_.spread_over(0.8 * double(kAllPoints * ceil_div<int64_t>(tiles, cpu::kTileRows) * weights.sizes[0] *
                                    ceil_div(product.lanes, shape_.panel)));  // the last lines need time to arrive
    cpu::multiply(shape_.set, DataType::kFloat, product, queue_);
  }

  void transform_products() {
    cpu::with_vectors(shape_.set, [&](auto set) {
      using V = cpu::Vector<float, decltype(set)>;
      for_each_tile([&](int64_t tile, int64_t image, int64_t row, int64_t column) {
        for (int64_t filter = 0; filter < outputs_.sizes[cpu::kChannelDim]; filter += cpu::kLanes<V>)
          if (!finish_tile<V>(tile, image, row, column, filter)) return sum_plainly(image, row, column);
      });
    });
  }

  float* sums_at(int64_t image, int64_t row, int64_t column) const {
    const auto& strides = outputs_.view.strides;
    return scratch_ + memory_.sums_at + image * strides[0] + row * strides[2] + column * strides[3];
  }

  void sum_plainly(int64_t image, int64_t top, int64_t left) {
    cpu::Product product;
    product.a = reinterpret_cast<const char*>(inputs_at(image, top, left));
    product.b = reinterpret_cast<const char*>(first_tap(0));
    product.c = reinterpret_cast<char*>(sums_at(image, top, left));
    product.rows.push({std::min<int64_t>(kOutputs, outputs_.sizes[2] - top), memory_.row, 0, outputs_.view.strides[2]});
    product.rows.push({std::min<int64_t>(kOutputs, outputs_.sizes[3] - left), memory_.pixel, 0, shape_.filters});
    product.depth.push({kTaps, memory_.row, kTaps * tap_step(), 0});
    product.depth.push({kTaps, memory_.pixel, tap_step(), 0});
    product.depth.push({shape_.ins, 1, kFilterTaps * shape_.filters, 0});
    product.lanes = round_up<int64_t>(outputs_.sizes[cpu::kChannelDim], shape_.lanes);
    product.panel_vectors = cpu::tile_vectors(shape_.set);
    product.panel_stride = shape_.panel;
    product.overwrites = true;
    queue_.clear();
    cpu::multiply(shape_.set, DataType::kFloat, product, queue_);
  }

  // Writes one vector of filters of a tile, and gives whether all those results stand.
  template <class V>
  VECTOR_INLINE bool finish_tile(int64_t tile, int64_t image, int64_t top, int64_t left, int64_t filter) const {
    const int64_t apart = memory_.product_point, down = outputs_.view.strides[2], across = shape_.filters;
    const float* from = scratch_ + memory_.products_at + tile * across + filter;
    float* to = sums_at(image, top, left) + filter;
    V peak = {};
    auto read = [&](int row, int column, V& value) {
      value = load<V>(from + (row * kPoints + column) * apart);
      peak = magnitude(value) > peak ? magnitude(value) : peak;
    };
    auto write = [&](int row, int column, const V& value) { store(to + row * down + column * across, value); };
    transform_square<Result, V>(read, write);

    // noise.h counts complex points, and a gain of as many.
    constexpr int kComplexPoints = kSquare / 2;
    V level = {};
    for (int lane = 0; lane < cpu::kLanes<V>; ++lane)
      level[lane] = noise_ / kComplexPoints *
                    trusted_level<float>({from[kEnergy * apart + lane], from[kLiveness * apart + lane]}, kComplexPoints,
                                         kComplexPoints * peak[lane]);
    const int64_t rows = std::min<int64_t>(kOutputs, outputs_.sizes[2] - top);
    const int64_t columns = std::min<int64_t>(kOutputs, outputs_.sizes[3] - left);
    for (int64_t row = 0; row < rows; ++row)
      if (!row_stands(inputs_at(image, top + row, left), loud_channels(tile), filter, level, columns, to + row * down))
        return false;
    return true;
  }

  // Adds the magnitudes of one channel's terms to a row of a tile whose first window starts at `inputs`.
  template <class V>
  VECTOR_INLINE void add_magnitudes(const float* inputs, int64_t channel, int64_t filter, V (&sizes)[kOutputs]) const {
#pragma GCC unroll 3
    for (int row = 0; row < kTaps; ++row) {
      V weights[kTaps];
#pragma GCC unroll 3
      for (int tap = 0; tap < kTaps; ++tap)
        weights[tap] = magnitude(load<V>(first_tap(channel) + (row * kTaps + tap) * tap_step() + filter));
#pragma GCC unroll 6
      for (int column = 0; column < kPoints; ++column) {
        const float input = std::abs(inputs[row * memory_.row + column * memory_.pixel + channel]);
#pragma GCC unroll 3
        for (int tap = 0; tap < kTaps; ++tap)
          if (tap <= column && column - tap < kOutputs) sizes[column - tap] += input * weights[tap];
      }
    }
  }

  // A result stands if it is above the level, or its terms are, as those of a few loud channels mostly show.
  template <class V>
  VECTOR_INLINE bool row_stands(const float* inputs, const int32_t* loud, int64_t filter, const V& level,
                                int64_t columns, const float* results) const {
    Mask<V> suspects[kOutputs] = {};
    for (int64_t column = 0; column < columns; ++column)
      suspects[column] = ~(magnitude(load<V>(results + column * shape_.filters)) > level);
    V sizes[kOutputs] = {};
    for (int64_t i = 0; i < loud_count(); ++i) {
      add_magnitudes(inputs, loud[i], filter, sizes);
#pragma GCC unroll 4
      for (int column = 0; column < kOutputs; ++column) suspects[column] &= ~(sizes[column] > level);
      if (!any_of(suspects[0] | suspects[1] | suspects[2] | suspects[3])) return true;
    }
    return false;
  }

  const Shape& shape_;
  const Memory memory_;
  float noise_;
  const Epilogue<double>& epilogue_;
  cpu::View image_, result_, filter_;
  float* scratch_;
  cpu::Piece outputs_ = {};
  int64_t rows_ = 0, columns_ = 0;  // of the task's tiles
  cpu::PrefetchQueue queue_;
};

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  auto suits = [](const Axis& axis) { return axis.taps == kTaps && axis.stride == 1 && axis.dilation == 1; };
  if (!problem.axes[0].is_pointwise() || !suits(problem.axes[1]) || !suits(problem.axes[2]))
    return "needs a 3x3 filter with no stride or dilation";
  const auto [fewer, more] = std::minmax({problem.group_channels(), problem.group_filters()});
  if (fewer < kLeastChannels || more > kMostChannels) return "needs from 8 to 4,096 channels and filters in a group";
  cpu::for_each_instruction_set([&](cpu::InstructionSet set) {
    const Shape alone(problem, set);
    auto run = [alone](const Buffers& buffers, Context& context) {
      Shape shape = alone;
      shape.share_among(context.threads());
      cpu::parallel_runs(
          context, shape.tasks(), Memory(shape).floats * sizeof(float),
          [&](int64_t begin, int64_t end, char* scratch) { Worker(shape, buffers, scratch).run(begin, end); });
    };
    plans.push_back({cpu::set_name(set), alone.microseconds(), 0, 0, run});
  });
  return nullptr;
}

const Registration kRegistration({"fft.winograd", Algorithm::kFft, Processor::kHost, plan,
                                  kDataPass | kNoDouble | kNoStrictMath});

}  // namespace
}  // namespace convprim::fft::winograd
