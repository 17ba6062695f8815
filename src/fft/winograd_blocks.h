// How Winograd on the host cuts a problem into tasks, what they cost, and where a thread keeps their data.
#pragma once
#include <cmath>

#include "cpu/blocking.h"
#include "cpu/finish.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"
#include "fft/winograd.h"

namespace convprim::fft::winograd {

constexpr int kSquare = kPoints * kPoints, kFilterTaps = kTaps * kTaps;
constexpr int kEnergy = kSquare, kLiveness = kSquare + 1, kAllPoints = kSquare + 2;
// A block has enough tiles to pay for transforming the filters, while its signal stays in a last-level cache.
constexpr int64_t kMostTiles = 96, kLeastTiles = 12, kWideBlock = 16, kSignalFloats = 1 << 20;
// Of a block. The channels are the length of a chain of additions, whose errors the last transform magnifies.
constexpr int64_t kBlockFilters = 32, kBlockChannels = 64;
constexpr int64_t kLoudChannels = 32;  // that are listed for each tile

using cpu::even_piece;
using cpu::odd_lines;

// Backward-data is the forward pass of the reversed filter. A view's axes are N, D, H, W, the group and the channel.
struct Shape {
  Shape(const Problem& problem, cpu::InstructionSet set)
      : set(set),
        transposed(problem.pass == Pass::kBackwardData),
        image(transposed ? problem.y : problem.x),
        result(transposed ? problem.x : problem.y),
        filter(problem.w),
        groups(problem.groups),
        ins(image.dims[kC] / groups),
        outs(result.dims[kC] / groups),
        top(transposed ? kTaps - 1 - problem.axes[1].pad : problem.axes[1].pad),
        left(transposed ? kTaps - 1 - problem.axes[2].pad : problem.axes[2].pad),
        lanes(cpu::vector_bytes(set) / int(sizeof(float))),
        panel(int64_t(lanes) * cpu::tile_vectors(set)),
        filters(std::min(round_up(kBlockFilters, panel), round_up<int64_t>(outs, lanes))),
        channels(even_piece(ins, kBlockChannels)) {
    take_tiles(std::min(kMostTiles, kSignalFloats / (ins * kAllPoints)));
  }

  // No result depends on which tiles share a block.
  void take_tiles(int64_t most) {
    const int64_t down = ceil_div<int64_t>(result.dims[kH], kOutputs);
    columns =
        even_piece(ceil_div<int64_t>(result.dims[kW], kOutputs), std::min(most, std::max(kWideBlock, most / down)));
    rows = even_piece(down, most / columns);
    images = even_piece(result.dims[kN], most / (columns * rows));
  }
  void share_among(int threads) {
    while (tasks() < threads && tiles() >= 2 * kLeastTiles) take_tiles(tiles() / 2);
  }

  // Its rounding errors, over those that noise.h allows for. Channels that are alike round alike, so their errors add
  // up.
  float noise() const { return 16 + 0.14F * float(channels + ceil_div(ins, channels)) * std::sqrt(float(ins)); }

  int64_t tiles() const { return images * rows * columns; }
  int64_t tasks() const { return tile_blocks() * ceil_div(outs, filters); }
  int64_t tile_blocks() const {
    return groups * ceil_div(result.dims[kN], images) * result.dims[kD] * ceil_div(result.dims[kH], rows * kOutputs) *
           ceil_div(result.dims[kW], columns * kOutputs);
  }

  // A task's outputs, without a view.
  cpu::Piece outputs_of(int64_t task) const {
    cpu::Piece piece{{}, {images, 1, rows * kOutputs, columns * kOutputs, 1, filters}};
    const cpu::Sizes whole{result.dims[kN], result.dims[kD], result.dims[kH], result.dims[kW], groups, outs};
    for (const int dim : {cpu::kChannelDim, 3, 2, 1, 0, cpu::kGroupDim}) {
      const int64_t pieces = ceil_div(whole[dim], piece.sizes[dim]);
      piece.corner[dim] = task % pieces * piece.sizes[dim];
      piece.sizes[dim] = std::min(piece.sizes[dim], whole[dim] - piece.corner[dim]);
      task /= pieces;
    }
    return piece;
  }

  double microseconds() const {
    // Cycles for a channel of a tile and for a channel of a filter, each packed and transformed, and for a task.
    const double narrowness = 0.5 + 4.0 / lanes, tile_cycles = 75 * narrowness, filter_cycles = 25 * narrowness;
    constexpr double kTaskCycles = 5000;
    constexpr int64_t kLeastRows = 5;  // with fewer, the micro-kernel waits on its own additions
    const double multiply = set == cpu::InstructionSet::kBaseline ? 1.1 : 0.65;
    const auto reads = double(round_up<int64_t>(ins, lanes)), writes = double(round_up<int64_t>(outs, lanes));
    const double pair = filter_cycles + double(kAllPoints * std::max(tiles(), kLeastRows)) * multiply / lanes;
    const double block = double(tiles()) * (reads + writes) * tile_cycles + double(ins) * writes * pair;
    constexpr double kMargin = 1.1;  // it must win by this much, since it rounds more, and odd data slows it
    return kMargin * (double(tile_blocks()) * block + double(tasks()) * kTaskCycles) / cpu::kCyclesPerMicrosecond;
  }

  cpu::InstructionSet set;
  bool transposed;
  Tensor image, result, filter;
  int64_t groups, ins, outs;  // the channels that a group reads and writes
  int64_t top, left;          // the padding, which may be negative
  int lanes;
  int64_t panel;                              // the filters that the micro-kernel takes at once
  int64_t filters, channels;                  // of a block
  int64_t images = 1, rows = 1, columns = 1;  // its tiles
};

// A thread's memory. Strides and places count floats.
struct Memory {
  explicit Memory(const Shape& shape)
      : pixel(odd_lines(shape.ins)),
        row(pixel * (shape.columns * kOutputs + kTaps - 1)),
        image(row * (shape.rows * kOutputs + kTaps - 1)),
        signal_point(odd_lines(shape.tiles() * pixel)),
        kernel_point(odd_lines(shape.channels * round_up(shape.filters, shape.panel))),
        product_point(odd_lines(shape.tiles() * shape.filters)),
        weights_at(shape.images * image),
        signal_at(weights_at + odd_lines(shape.ins * kFilterTaps * shape.filters)),
        kernel_at(signal_at + kAllPoints * signal_point),
        products_at(kernel_at + kAllPoints * kernel_point),
        sums_at(products_at + kAllPoints * product_point),
        loud_at(sums_at + shape.tiles() * kOutputs * kOutputs * shape.filters),
        floats(loud_at + shape.tiles() * kLoudChannels) {}

  int64_t pixel, row, image;  // of the packed inputs, which come first, with their padding and channels last
  int64_t signal_point, kernel_point, product_point;
  int64_t weights_at;  // [channel][tap][filter]
  int64_t signal_at, kernel_at, products_at, sums_at, loud_at, floats;
};

}  // namespace convprim::fft::winograd
