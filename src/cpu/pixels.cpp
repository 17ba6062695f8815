// Direct convolution with neighbouring pixels across the lanes, for image and signal filters: layers with so few
// filters in a group that nothing else fills a vector.
//
// A task is a tile of one plane of outputs, for all the filters of a group. It copies the tile's inputs, halo and
// padding included, into packed planes. The micro-kernel keeps four rows of two vectors in registers. It takes up to
// three rows of taps at once, so that a row of inputs is loaded once for all the rows of outputs that it serves.
#include <cstring>

#include "cpu/blocking.h"
#include "cpu/convolve.h"
#include "cpu/finish.h"
#include "cpu/parallel.h"

namespace convprim::cpu {
namespace {

constexpr int kRows = 4, kVectors = 2, kMostTapRows = 3;
constexpr int64_t kMostFilters = 7;  // of a group; more fill the lanes of a matrix product
// Terms of one sum that add up in a register, and terms in all: together they bound the rounding error.
constexpr int64_t kChain = 192, kMostTerms = 32 * kChain;
constexpr double kTileBytes = 96 << 10, kMostTileBytes = 1 << 20;  // of the packed inputs
constexpr int64_t kMostColumns = 1024;

// Taps below each other, which the micro-kernel takes at once.
struct Stack {
  int64_t input, filter;  // offsets in the packed tile and in the caller's filter
  int rows;
  bool ends_chain;
};

template <int kTapRows, class V>
VECTOR_INLINE void add_stack(const Element<V>* inputs, int64_t row_step, const Element<V>* weights,
                             V (&sums)[kRows][kVectors]) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows + kTapRows - 1; ++row, inputs += row_step) {
#pragma GCC unroll 2
    for (int column = 0; column < kVectors; ++column) {
      const V values = load<V>(inputs + column * kLanes<V>);
#pragma GCC unroll 3
      for (int tap = 0; tap < kTapRows; ++tap)
        if (row >= tap && row - tap < kRows) sums[row - tap][column] += values * weights[tap];
    }
  }
}

// The micro-kernel.
template <class V, class Real>
VECTOR_INLINE void filter_block(const Stack* stack, const Stack* end, const Real* weights, const Real* inputs,
                                int64_t input_step, Real* outputs, int64_t output_step) {
  for (bool first = true; stack != end; first = false) {
    V sums[kRows][kVectors] = {};
    do {
      if (stack->rows == 3) {
        add_stack<3>(inputs + stack->input, input_step, weights, sums);
      } else if (stack->rows == 2) {
        add_stack<2>(inputs + stack->input, input_step, weights, sums);
      } else {
        add_stack<1>(inputs + stack->input, input_step, weights, sums);
      }
      weights += stack->rows;
    } while (!stack++->ends_chain);
    Real* to = outputs;
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row, to += output_step) {
#pragma GCC unroll 2
      for (int column = 0; column < kVectors; ++column) {
        if (!first) sums[row][column] += load<V>(to + column * kLanes<V>);
        store(to + column * kLanes<V>, sums[row][column]);
      }
    }
  }
}

struct PackedWeights : Scratch {};

class Pixels {
 public:
  // Backward-data, whose stride is 1, is the forward pass of the reversed filter.
  Pixels(const Problem& problem, InstructionSet set)
      : set_(set),
        transposed_(problem.pass == Pass::kBackwardData),
        real_(sum_type(problem.type())),
        image_(transposed_ ? problem.y : problem.x),
        result_(transposed_ ? problem.x : problem.y),
        filter_(problem.w),
        groups_(problem.groups),
        group_stride_(problem.group_filters() * filter_.strides[kN]),
        ins_(image_.dims[kC] / groups_),
        outs_(result_.dims[kC] / groups_) {
    std::copy_n(problem.axes, kSpatialRank, axes_);
    if (transposed_) std::swap(filter_.strides[kN], filter_.strides[kC]);
    for (int i = 0; transposed_ && i < kSpatialRank; ++i) {
      Axis& axis = axes_[i];
      std::swap(axis.input, axis.output);
      axis.pad = axis.reach() - 1 - axis.pad;
      first_tap_ += (axis.taps - 1) * filter_.strides[kD + i];
      filter_.strides[kD + i] *= -1;
    }
    choose_tile();
  }

  bool fits() const { return packed_bytes(rows_, columns_) <= kMostTileBytes; }

  double microseconds() const {
    // Cycles for a multiply-add of vectors, to copy an element, and for the other work of a block, a row and a task.
    const double multiply = (tap_rows() > 1 ? 0.6 : 0.9) * (set_ == InstructionSet::kBaseline ? 1.7 : 1);
    auto copying = [](const Tensor& tensor) { return tensor.has_unit_stride(kW) ? 0.5 : 4.0; };
    constexpr double kBlockCycles = 20, kRowCycles = 25, kTaskCycles = 600, kWeightCycles = 3;
    const double inputs = packed_bytes(rows_, columns_) / element_bytes(real_);
    const double task = kTaskCycles + inputs * (copying(image_) + kRowCycles / double(pitch())) +
                        double(outs_ * rows_ * columns_) * copying(result_) +
                        blocks() * (kBlockCycles + double(ins_ * filter_.pixels()) * kRows * kVectors * multiply);
    return (double(tasks()) * task + double(filter_.elements()) * kWeightCycles) / kCyclesPerMicrosecond;
  }

  template <class Real>
  void run(const Buffers& buffers, Context& context) const {
    const std::vector<Stack> stacks = list_stacks();
    const Real* weights = pack_weights<Real>(stacks, buffers.w, context);
    const View image = view_of_tensor(transposed_ ? buffers.y : buffers.x, image_, ins_);
    const View result = view_of_tensor(transposed_ ? buffers.x : buffers.y, result_, outs_);
    const size_t sums_at = round_up(size_t(packed_bytes(rows_, columns_)), kCacheLineBytes);
    const int64_t sums_pitch = round_up(columns_, block_columns_), plane = round_up(rows_, block_rows_) * sums_pitch;
    const bool may_write_in_place =
        result.type == real_ && result_.strides[kW] == 1 && buffers.epilogue.residual == nullptr;
    const size_t bytes = sums_at + outs_ * plane * sizeof(Real);
    parallel_runs(context, tasks(), bytes, [&](int64_t begin, int64_t end, char* scratch) {
      PrefetchQueue queue;
      for (int64_t task = begin; task < end; ++task) {
        Piece sums = tile_of(task);
        const bool in_place = may_write_in_place && sums.sizes[2] >= block_rows_ && sums.sizes[3] >= block_columns_;
        sums.view =
            in_place ? result.from(sums.corner) : View{scratch + sums_at, real_, {0, 0, sums_pitch, 1, 0, plane}};
        pack_inputs(image, sums, scratch);
        queue.clear();
        if (const Piece next = inputs_of(image, tile_of(std::min(task + 1, end - 1)));
            product_of(next.sizes) > 0 && next.sizes[3] < kMostColumns / 2)  // the processor follows longer rows itself
          enqueue(next.sizes, next.view, queue);
        queue.spread_over(0.8 * blocks());  // the last lines need time to arrive
        for (int64_t out = 0; out < outs_; ++out) {
          const int64_t filter = sums.corner[kGroupDim] * outs_ + out;
          filter_tile(stacks, weights + filter * ins_ * filter_.pixels(), reinterpret_cast<Real*>(scratch), sums,
                      reinterpret_cast<Real*>(sums.view.from(kChannelDim, out).data), in_place, queue);
        }
        finish(set_, buffers.epilogue, sums, result, outs_);
      }
    });
  }

 private:
  const Axis& down() const { return axes_[1]; }
  const Axis& across() const { return axes_[2]; }
  int lanes() const { return vector_bytes(set_) / element_bytes(real_); }
  int tap_rows() const {
    const bool shares_rows = block_rows_ > 1 && down().stride == 1 && down().dilation == 1;
    return shares_rows ? int(std::min<int64_t>(down().taps, kMostTapRows)) : 1;
  }

  // The packed inputs of a tile cover whole blocks.
  int64_t input_rows(int64_t rows) const { return (round_up(rows, block_rows_) - 1) * down().stride + down().reach(); }
  int64_t input_columns(int64_t columns) const { return round_up(columns, block_columns_) + across().reach() - 1; }
  int64_t pitch_for(int64_t columns) const { return round_up(input_columns(columns), lanes()); }
  int64_t pitch() const { return pitch_for(columns_); }
  double packed_bytes(int64_t rows, int64_t columns) const {
    return double(ins_ * axes_[0].taps * element_bytes(real_)) * double(input_rows(rows)) * double(pitch_for(columns));
  }

  // Where there are too few rows, the micro-kernel's rows lie side by side.
  void choose_tile() {
    block_rows_ = down().output < kRows - 1 ? 1 : kRows;
    block_columns_ = int64_t(kVectors) * lanes() * kRows / block_rows_;
    int64_t columns = block_rows_ == 1 ? 8 * kMostColumns : kMostColumns, rows = block_rows_;
    const int64_t least_rows = std::min(down().output, block_rows_ * down().taps);  // keeps the halo a small part
    while (columns > 4 * block_columns_ && packed_bytes(least_rows, columns) > kTileBytes) columns /= 2;
    columns_ = even_piece(across().output, columns, block_columns_);
    while (rows < down().output && (rows < down().taps || packed_bytes(2 * rows, columns_) <= kTileBytes)) rows *= 2;
    rows_ = even_piece(down().output, rows, block_rows_);
  }

  double blocks() const { return double(outs_ * ceil_div(rows_, block_rows_) * ceil_div(columns_, block_columns_)); }
  int64_t tasks() const {
    return result_.dims[kN] * groups_ * axes_[0].output * ceil_div(down().output, rows_) *
           ceil_div(across().output, columns_);
  }

  Piece tile_of(int64_t task) const {
    Piece tile{{}, {1, 1, rows_, columns_, 1, outs_}};
    const Sizes whole{result_.dims[kN], axes_[0].output, down().output, across().output, groups_};
    for (const int dim : {3, 2, 1, kGroupDim, 0}) {
      const int64_t pieces = ceil_div(whole[dim], tile.sizes[dim]);
      tile.corner[dim] = task % pieces * tile.sizes[dim];
      tile.sizes[dim] = std::min(tile.sizes[dim], whole[dim] - tile.corner[dim]);
      task /= pieces;
    }
    return tile;
  }

  std::vector<Stack> list_stacks() const {
    std::vector<Stack> stacks;
    int64_t terms = 0;
    for (int64_t plane = 0; plane < ins_ * axes_[0].taps; ++plane) {
      for (int64_t row = 0; row < down().taps; row += tap_rows()) {
        for (int64_t column = 0; column < across().taps; ++column) {
          const int rows = int(std::min<int64_t>(tap_rows(), down().taps - row));
          if (terms + rows > kChain) {
            stacks.back().ends_chain = true;
            terms = 0;
          }
          terms += rows;
          stacks.push_back({(plane * input_rows(rows_) + row * down().dilation) * pitch() + column * across().dilation,
                            first_tap_ + filter_.offset(0, plane / axes_[0].taps, plane % axes_[0].taps, row, column),
                            rows, false});
        }
      }
    }
    stacks.back().ends_chain = true;
    return stacks;
  }

  // Each filter's weights, in the order of the stacks.
  template <class Real>
  const Real* pack_weights(const std::vector<Stack>& stacks, const void* data, Context& context) const {
    auto* packed = reinterpret_cast<Real*>(context.state<PackedWeights>().reserve(filter_.elements() * sizeof(Real)));
    with_type(filter_.type, [&](auto zero) {
      using T = decltype(zero);
      Real* to = packed;
      for (int64_t filter = 0; filter < groups_ * outs_; ++filter) {
        const T* from =
            static_cast<const T*>(data) + filter / outs_ * group_stride_ + filter % outs_ * filter_.strides[kN];
        for (const Stack& stack : stacks)
          for (int row = 0; row < stack.rows; ++row)
            *to++ = Real(Accumulator<T>(from[stack.filter + row * filter_.strides[kH]]));
      }
    });
    return packed;
  }

  // What a tile reads of the image. The corner is its place in the packed planes, whose D axis counts taps.
  Piece inputs_of(const View& image, const Piece& tile) const {
    const int64_t front = axes_[0].position(tile.corner[1], 0), top = down().position(tile.corner[2], 0);
    const int64_t left = across().position(tile.corner[3], 0);
    const Range taps = inside(front, axes_[0].dilation, axes_[0].input, {0, axes_[0].taps});
    const Range rows = inside(top, 1, down().input, {0, input_rows(tile.sizes[2])});
    const Range columns = inside(left, 1, across().input, {0, input_columns(tile.sizes[3])});
    Piece inputs{{0, taps.begin, rows.begin, columns.begin}, {1, taps.size(), rows.size(), columns.size(), 1, ins_}};
    if (product_of(inputs.sizes) == 0) return {};
    inputs.view = image.from({tile.corner[0], front + taps.begin * axes_[0].dilation, top + rows.begin,
                              left + columns.begin, tile.corner[kGroupDim], 0});
    inputs.view.strides[1] *= axes_[0].dilation;
    return inputs;
  }

  void pack_inputs(const View& image, const Piece& tile, char* packed) const {
    const int64_t pitch = this->pitch(), plane = input_rows(rows_) * pitch, bytes = element_bytes(real_);
    const Piece inputs = inputs_of(image, tile);
    // All that lies between the end of one row of inputs and the start of the next is padding.
    int64_t cleared = 0;
    auto clear_up_to = [&](int64_t end) { std::memset(packed + cleared * bytes, 0, (end - cleared) * bytes); };
    for (int64_t index = 0; index < inputs.sizes[kChannelDim] * inputs.sizes[1]; ++index) {
      const int64_t tap = index / inputs.sizes[1] * axes_[0].taps + inputs.corner[1] + index % inputs.sizes[1];
      for (int64_t row = 0; row < inputs.sizes[2]; ++row) {
        const int64_t start = tap * plane + (inputs.corner[2] + row) * pitch + inputs.corner[3];
        clear_up_to(start);
        cleared = start + inputs.sizes[3];
      }
    }
    clear_up_to(ins_ * axes_[0].taps * plane);
    const View to{packed, real_, {0, plane, pitch, 1, 0, axes_[0].taps * plane}};
    if (cleared > 0) copy(set_, inputs.sizes, inputs.view, to.from(inputs.corner));
  }

  // In place, the last block of a row or a column overlaps the one before it, instead of passing the tile's edge.
  template <class Real>
  void filter_tile(const std::vector<Stack>& stacks, const Real* weights, const Real* inputs, const Piece& tile,
                   Real* outputs, bool in_place, PrefetchQueue& queue) const {
    const int64_t rows = tile.sizes[2], columns = tile.sizes[3], side_step = block_columns_ / kRows;
    const int64_t input_pitch = down().stride * pitch(), output_pitch = tile.view.strides[2];
    const int64_t input_step = block_rows_ > 1 ? input_pitch : side_step;
    const int64_t output_step = block_rows_ > 1 ? output_pitch : side_step;
    const int64_t last_row = in_place ? rows - block_rows_ : rows,
                  last_column = in_place ? columns - block_columns_ : columns;
    const auto lines = int64_t(std::ceil(queue.lines_per_step()));
    with_vectors(set_, [&](auto set) {
      // Copies, which no store can change.
      [=, &queue, first = stacks.data(), end = stacks.data() + stacks.size(), height = block_rows_,
       width = block_columns_] {
        for (int64_t row = 0; row < rows; row += height) {
          const Real* from = inputs + std::min(row, last_row) * input_pitch;
          Real* to = outputs + std::min(row, last_row) * output_pitch;
          for (int64_t column = 0; column < columns; column += width) {
            const int64_t left = std::min(column, last_column);
            queue.issue(lines);
            filter_block<Vector<Real, decltype(set)>>(first, end, weights, from + left, input_step, to + left,
                                                      output_step);
          }
        }
      }();
    });
  }

  InstructionSet set_;
  bool transposed_;
  DataType real_;
  Tensor image_, result_, filter_;  // the filter's first two strides are those of an output and an input channel
  int64_t groups_, group_stride_, ins_, outs_, first_tap_ = 0;
  Axis axes_[kSpatialRank];
  int64_t block_rows_ = 1, block_columns_ = 1, rows_ = 1,
          columns_ = 1;  // the outputs of the micro-kernel, and of a tile
};

}  // namespace

void offer_pixel_plans(const Problem& problem, std::vector<Plan>& plans) {
  const bool transposed = problem.pass == Pass::kBackwardData;
  const int64_t ins = transposed ? problem.group_filters() : problem.group_channels();
  const int64_t outs = transposed ? problem.group_channels() : problem.group_filters();
  if (problem.pass == Pass::kBackwardFilter || outs > kMostFilters || ins * problem.taps() > kMostTerms ||
      (transposed ? !problem.is_unit_stride() : problem.axes[kLastAxis].stride != 1))
    return;
  for_each_instruction_set([&](InstructionSet set) {
    const Pixels pixels(problem, set);
    if (!pixels.fits()) return;
    auto run = [pixels, is_double = problem.type() == DataType::kDouble](const Buffers& buffers, Context& context) {
      is_double ? pixels.run<double>(buffers, context) : pixels.run<float>(buffers, context);
    };
    plans.push_back({std::string("pixels_") + set_name(set), pixels.microseconds(), 0, 0, run});
  });
}

}  // namespace convprim::cpu
