// Pooling on the host, and the choice of device. A tile is pooled along one axis after another. An average's gradient
// takes the same passes transposed, and a maximum's gradient is added straight to each window's winner.
#include <limits>

#include "core/solver.h"
#include "relu_pool/gpu.h"
#include "relu_pool/host_axis.h"
#include "relu_pool/host_tiles.h"
#include "relu_pool/host_winners.h"
#include "relu_pool/window.h"
#include "transform/host_blocks.h"

namespace convprim {
namespace cpu {
namespace {

// Calls visit(d, h, w) for each pixel of a box, counted from its corner.
template <class Visit>
void for_each_pixel(const Box& box, const Visit& visit) {
  for (int64_t d = 0; d < box.sizes[kD]; ++d)
    for (int64_t h = 0; h < box.sizes[kH]; ++h)
      for (int64_t w = 0; w < box.sizes[kW]; ++w) visit(d, h, w);
}

// The passes that take any tile's inputs to its outputs or, transposed, its outputs to its inputs.
template <class Real>
class Passes {
 public:
  Passes(const Pooling& pooling, const Tile& largest, bool transposed, bool finds_winners)
      : pooling_(pooling), transposed_(transposed), finds_winners_(finds_winners) {
    const Box& inputs = transposed ? largest.dx : largest.x;
    cells_ = std::max(inputs.cells(), largest.y.cells());
    for_each_pass(inputs, largest.y, [&](int dim, const AxisPass& pass, bool /*is_last*/) {
      sharing_[dim] = sharing_cells(pass);
      cells_ = std::max(cells_,
                        pass.outer * pass.rows.output * pass.inner * (transposed ? pass.axis.input : pass.axis.output));
    });
    cells_ = round_up(cells_, kCacheLineBytes);
    all_cells_ = round_up(2 * cells_ + *std::max_element(sharing_, sharing_ + kRank), kCacheLineBytes);
  }

  size_t scratch_bytes() const { return all_cells_ * (sizeof(Real) + (finds_winners_ ? sizeof(int32_t) : 0)); }
  // A buffer that may hold the cells for the first pass.
  static Real* first_buffer(char* scratch) { return reinterpret_cast<Real*>(scratch); }

  // The results are in `target` unless it is null, and else in the scratch memory.
  Cells<Real> run(const Box& inputs, const Box& outputs, Real* values, Real* target, char* scratch) const {
    const Cells<Real> all{first_buffer(scratch),
                          finds_winners_ ? reinterpret_cast<int32_t*>(first_buffer(scratch) + all_cells_) : nullptr};
    Cells<Real> from{values};
    int turn = 0;
    for_each_pass(inputs, outputs, [&](int dim, const AxisPass& pass, bool is_last) {
      Cells<Real> to = all + ++turn % 2 * cells_;
      if (is_last && target != nullptr) to.values = target;
      run_pass(pass, from, to, all + 2 * cells_, sharing_[dim]);
      from = to;
    });
    if (finds_winners_) name_empty_winners(outputs, from);
    return from;
  }

 private:
  // Maxima go from the innermost axis outward, which keeps the taps in order. Sums of planes meet the innermost axis
  // where the cells are fewest, since its pass fills vectors worst. That pass is never left out, so there is always
  // one.
  template <class Visit>
  void for_each_pass(const Box& inputs, const Box& outputs, const Visit& visit) const {
    const bool is_max = pooling_.mode == PoolingMode::kMax, outward = is_max || transposed_ || inputs.interleaved;
    const bool joins_rows = inputs.interleaved && !transposed_ && pooling_.axes[1].taps > 1 &&
                            pooling_.axes[1].taps * pooling_.axes[2].taps <= kMostJoinedTaps;
    int dims[kSpatialRank], count = 0;
    for (int dim = kW; dim >= kD; --dim)
      if (dim == kW || !(pooling_.axes[dim - kD].is_pointwise() || (dim == kH && joins_rows))) dims[count++] = dim;
    if (!outward) std::reverse(dims, dims + count);
    Sizes sizes = (transposed_ ? outputs : inputs).sizes;
    for (int i = 0; i < count; ++i) {
      AxisPass pass{axis_between(pooling_, dims[i], inputs, outputs), 1, 1, is_max, transposed_};
      (inputs.interleaved ? pass.inner : pass.outer) = sizes[kC];
      const bool has_rows = joins_rows && dims[i] == kW;
      if (has_rows) pass.rows = axis_between(pooling_, kH, inputs, outputs);
      for (int dim = kD; dim < (has_rows ? kH : dims[i]); ++dim) pass.outer *= sizes[dim];
      if (has_rows) sizes[kH] = outputs.sizes[kH];
      for (int dim = dims[i] + 1; dim <= kW; ++dim) {
        pass.inner *= sizes[dim];
        pass.tap_weight *= int32_t(pooling_.axes[dim - kD].taps);
      }
      visit(dims[i], pass, i + 1 == count);
      sizes[dims[i]] = (transposed_ ? inputs : outputs).sizes[dims[i]];
    }
  }

  // Where nothing beat minus infinity, the first tap inside the input wins.
  void name_empty_winners(const Box& box, const Cells<Real>& results) const {
    constexpr Real kLowest = -std::numeric_limits<Real>::infinity();
    int32_t any = 0;
    for (int64_t i = 0, count = box.cells(); i < count; ++i) any |= int32_t(results.values[i] == kLowest);
    if (any == 0) return;
    const Sizes strides = box.strides();
    for_each_pixel(box, [&](int64_t d, int64_t h, int64_t w) {
      const int32_t first = Window(pooling_, box.corner[kD] + d, box.corner[kH] + h, box.corner[kW] + w).first_tap();
      for (int64_t c = 0, at = offset_of(strides.data(), d, h, w); c < box.sizes[kC]; ++c, at += strides[kC])
        if (results.values[at] == kLowest) results.winners[at] = first;
    });
  }

  const Pooling& pooling_;
  bool transposed_, finds_winners_;
  int64_t cells_ = 0, all_cells_ = 0, sharing_[kRank] = {};
};

// Divides the cell of each window by the window's size. `to` may be `from`.
template <class Real>
void divide(const Pooling& pooling, const Box& box, const Real* from, Real* to) {
  const Axis& axis = pooling.axes[kW - kD];
  const int64_t begin = box.corner[kW], end = begin + box.sizes[kW];
  const Range whole = inside(-axis.pad, axis.stride, axis.input - axis.reach() + 1, {begin, end});
  const Sizes strides = box.strides();
  const int64_t planes = box.interleaved ? 1 : box.sizes[kC];
  with_vectors(best_instruction_set(), [&](auto /*set*/) {
    for (int64_t row = 0; row < box.sizes[kD] * box.sizes[kH]; ++row) {
      const int64_t d = box.corner[kD] + row / box.sizes[kH], h = box.corner[kH] + row % box.sizes[kH];
      for (int64_t w = begin, count = 0; w < end; w += count) {
        count = w == whole.begin ? std::max<int64_t>(whole.size(), 1) : 1;
        const int64_t size = Window(pooling, d, h, w).divisor();
        const Real divisor = Real(size), reciprocal = 1 / divisor;
        for (int64_t plane = 0; plane < planes; ++plane) {
          const int64_t first = plane * strides[kC] + row * strides[kH] + (w - begin) * strides[kW];
          const int64_t last = first + count * strides[kW];
          if ((size & (size - 1)) == 0) {  // the reciprocal is exact, and a product is quicker
            for (int64_t i = first; i < last; ++i) to[i] = from[i] * reciprocal;
          } else {
            for (int64_t i = first; i < last; ++i) to[i] = from[i] / divisor;
          }
        }
      }
    }
  });
}

void write_winners(const Box& box, const int32_t* winners, const Tensor& y, int32_t* indices) {
  const Sizes strides = box.strides();
  const int64_t channels = box.sizes[kC], from_step = strides[kC], to_step = y.strides[kC];
  indices += box.offset_in(y);
  for_each_pixel(box, [&](int64_t d, int64_t h, int64_t w) {
    const int32_t* from = winners + offset_of(strides.data(), d, h, w);
    int32_t* to = indices + offset_of(y.strides, d, h, w);
    for (int64_t c = 0; c < channels; ++c) to[c * to_step] = from[c * from_step];
  });
}

// Calls body(tile, scratch) for each tile.
template <class Body>
void for_each_tile(Context& context, const Tiling& tiling, const Tensor& x, size_t scratch_bytes, const Body& body) {
  run_tasks(context, tiling.count(), x.elements(), scratch_bytes, [&](int64_t begin, int64_t end, char* scratch) {
    for (int64_t index = begin; index < end; ++index) body(tiling[index], scratch);
  });
}

template <class Real>
void pool(Context& context, const Pooling& pooling, const Input& x, const Output& y, int32_t* indices) {
  const Tiling tiling(pooling, x.tensor, false, true);
  const Passes<Real> passes(pooling, tiling.largest(), false, indices != nullptr);
  for_each_tile(context, tiling, x.tensor, passes.scratch_bytes(), [&](const Tile& tile, char* scratch) {
    Real* inputs = tile.x.read(x, passes.first_buffer(scratch));
    const Cells<Real> results = passes.run(tile.x, tile.y, inputs, tile.y.target<Real>(y, nullptr), scratch);
    if (pooling.mode != PoolingMode::kMax) divide(pooling, tile.y, results.values, results.values);
    if (indices != nullptr) write_winners(tile.y, results.winners, y.tensor, indices);
    tile.y.write(y, results.values);
  });
}

template <class Real>
void spread_averages(Context& context, const Pooling& pooling, const Input& dy, const Output& dx) {
  const Tiling tiling(pooling, dx.tensor, true, true);
  const Passes<Real> passes(pooling, tiling.largest(), true, false);
  for_each_tile(context, tiling, dx.tensor, passes.scratch_bytes(), [&](const Tile& tile, char* scratch) {
    Real* shares = passes.first_buffer(scratch);
    divide(pooling, tile.y, tile.y.read(dy, shares), shares);
    tile.dx.write(dx, passes.run(tile.dx, tile.y, shares, tile.dx.target<Real>(dx, nullptr), scratch).values);
  });
}

template <class Real>
void spread_maxima(Context& context, const Pooling& pooling, const Input& dy, const Input& x, const int32_t* indices,
                   const Output& dx) {
  constexpr double kShortSum = 64;  // where more windows can share a winner, a float would drift
  double holders = 1;
  for (const Axis& axis : pooling.axes)
    holders *= double(std::min({axis.taps, axis.output, ceil_div(axis.reach(), axis.stride)}));
  const Tiling tiling(pooling, dx.tensor, true, indices == nullptr);
  const Tile largest = tiling.largest();
  const Passes<Real> passes(pooling, largest, false, true);
  WorkspaceLayout layout;
  layout.add(indices == nullptr ? passes.scratch_bytes() : 0);
  const size_t gradients_at = layout.add(largest.y.cells() * sizeof(Real));
  const size_t sums_at = layout.add(largest.dx.cells() * sizeof(Real));
  const size_t totals_at = layout.add(holders > kShortSum ? largest.dx.cells() * sizeof(double) : 0);
  for_each_tile(context, tiling, dx.tensor, layout.bytes(), [&](const Tile& tile, char* scratch) {
    const Sizes packed = tile.y.strides();
    const int64_t* strides = indices != nullptr ? dy.tensor.strides : packed.data();
    const int32_t* winners = indices != nullptr ? indices + tile.y.offset_in(dy.tensor) : nullptr;
    if (indices == nullptr && tile.y.cells() > 0)
      winners = passes.run(tile.x, tile.y, tile.x.read(x, passes.first_buffer(scratch)), nullptr, scratch).winners;
    const Real* gradients = tile.y.read(dy, reinterpret_cast<Real*>(scratch + gradients_at));
    Real* sums = tile.dx.target(dx, reinterpret_cast<Real*>(scratch + sums_at));
    if (holders > kShortSum) {
      auto* totals = reinterpret_cast<double*>(scratch + totals_at);
      add_to_winners(pooling, tile, gradients, winners, strides, totals);
      with_vectors(best_instruction_set(), [&](auto /*set*/) {
        std::transform(totals, totals + tile.dx.cells(), sums, [](double total) { return Real(total); });
      });
    } else {
      add_to_winners(pooling, tile, gradients, winners, strides, sums);
    }
    tile.dx.write(dx, sums);
  });
}

}  // namespace
}  // namespace cpu

void pooling_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y, int32_t* indices) {
  if (y.tensor.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::pooling_forward(context, pooling, x, y, indices);
#endif
  with_real(x.tensor.type, y.tensor.type,
            [&](auto zero) { cpu::pool<decltype(zero)>(context, pooling, x, y, indices); });
}

void pooling_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x, const int32_t* indices,
                      const Output& dx) {
  if (dx.tensor.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::pooling_backward(context, pooling, dy, x, indices, dx);
#endif
  with_real(dy.tensor.type, dx.tensor.type, [&](auto zero) {
    if (pooling.mode != PoolingMode::kMax) return cpu::spread_averages<decltype(zero)>(context, pooling, dy, dx);
    cpu::spread_maxima<decltype(zero)>(context, pooling, dy, x, indices, dx);
  });
}

}  // namespace convprim
