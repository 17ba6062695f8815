// The epilogue and the store of a thread's square. A marked output is not written, so that the direct kernels find its
// residual as it was, even where that is the output itself.
#pragma once
#include "fft/wgmma_winograd/guard.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/epilogue.cuh"

namespace convprim::fft::wgmma_winograd {

// Where a thread's outputs go. Its functions take the index of a row of the square in Outputs.
struct Target {
  int first_filter, filter_stride;
  int64_t offsets[2];  // of the square's rows, in the first filter
  int filters[2];      // from the first to the end of the output, or 0 for a row that is outside it
  bool has_columns[2];

  DEVICE Target(const Geometry& g, const Place& place)
      : first_filter(place.filter_tile * g.filter.tile_filters + int(place.lane % 4 * 2)),
        filter_stride(int(g.output.strides[kC])) {
    const Square& square = place.square;
#pragma unroll
    for (int column = 0; column < 2; ++column)
      has_columns[column] = unsigned(square.column + column) < unsigned(g.output.dims[kW]);
    const bool exists = square.exists && (has_columns[0] || has_columns[1]);
    filters[0] = exists ? g.filter.filters - first_filter : 0;
    filters[1] = square.row + 1 < int(g.output.dims[kH]) ? filters[0] : 0;
    const auto row_stride = int(g.output.strides[kH]);
    offsets[0] = int64_t(first_filter) * filter_stride + square.column +
                 (square.image * int(g.output.strides[kN]) + square.row * row_stride);
    offsets[1] = offsets[0] + row_stride;
  }

  DEVICE bool has(int index) const { return filter_of(index) < (row_of(index) == 0 ? filters[0] : filters[1]); }
  template <class T>
  DEVICE T* in(T* tensor, int index) const {
    return strided(tensor + (row_of(index) == 0 ? offsets[0] : offsets[1]), filter_of(index), filter_stride);
  }
};

// Into L2. Four neighbouring squares mostly share a sector, so each asks for one of the four rows of a group.
template <int kFilters>
DEVICE void prefetch_residual(const Arguments& arguments, const Place& place) {
  const Target target(arguments.geometry, place);
  const auto* residual = static_cast<const float*>(arguments.epilogue.residual) + int(!target.has_columns[0]);
#pragma unroll 1
  for (int index = int(place.lane / 4 % 4); index < kFilters / 2; index += 4)
    if (target.has(index)) prefetch_to_l2(target.in(residual, index));
}

// For apply_epilogue.
template <int kFilters>
struct Fragment {
  Outputs<kFilters>& sums;
  const Geometry& geometry;
  const Place& place;
  const Target& target;
  const Stash& stash;

  // A lane loads the terms of one filter in 32, and the others take them from there.
  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& epilogue, Visit visit) {
    if (!epilogue.depends_on_channel()) {
      if (epilogue.alpha != 1) for_each_sum(sums, [&](float& sum) { visit(sum, epilogue.alpha, 0); });
      return;
    }
    constexpr int kLoads = ceil_div(kFilters, 32);
    float scales[kLoads], biases[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int filter = min(place.filter_tile * kFilters + 32 * i + int(place.lane), geometry.filter.filters - 1);
      scales[i] = epilogue.scale_of<float>(filter);
      biases[i] = epilogue.bias_of<float>(filter);
    }
#pragma unroll
    for (int pair = 0; pair < kFilters / 4; ++pair) {
      const int index = pair / 2 * 4 + pair % 2, filter = filter_of(index);
      const int lane = filter % 32 + int(place.lane % 4 * 2);
      const float scale = __shfl_sync(~0U, scales[filter / 32], lane);
      const float bias = __shfl_sync(~0U, biases[filter / 32], lane);
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(sums[i % 2][index + i / 2 * 2], scale, bias);
    }
  }

  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
    const auto* residual = static_cast<const float*>(epilogue.residual);
    auto visit_all = [&](auto load) {
#pragma unroll
      for (int index = 0; index < kFilters / 2; ++index) {
        const float2 pair = load(target.in(residual, index), target.has(index));
        visit(sums[0][index], pair.x);
        visit(sums[1][index], pair.y);
      }
    };
    if (geometry.stores_pairs) {
      visit_all(
          [](const float* from, bool exists) { return exists ? *reinterpret_cast<const float2*>(from) : float2{}; });
    } else {
      visit_all([&](const float* from, bool exists) {
        return float2{exists && target.has_columns[0] ? from[0] : 0, exists && target.has_columns[1] ? from[1] : 0};
      });
    }
  }

  // The sums pass through the stash, so that the long functions are in a rolled loop.
  DEVICE bool takes_over(const Activation<float>& activation) const {
    if (activation.is_piecewise_linear()) return false;
    stash.put(sums);
    with_constant_mode<int(ActivationMode::kClippedRelu) + 1>(activation, [&](const Activation<float>& constant) {
#pragma unroll 1
      for (int index = 0; index < kFilters / 2; index += 2) {
        float4& four = stash.outputs(index);
        four = {constant.smooth(four.x), constant.smooth(four.y), constant.smooth(four.z), constant.smooth(four.w)};
      }
    });
    stash.get(sums);
    return true;
  }
};

template <int kFilters>
DEVICE void mark_nans(const Marks& marks, const Square& square, const Target& target, const Stash& stash,
                      const Outputs<kFilters>& outputs) {
  stash.put(outputs);
#pragma unroll 1
  for (int i = 0; i < kFilters; ++i) {
    const int index = i / 2, column = i % 2;
    const float output = reinterpret_cast<const float*>(&stash.outputs(index - index % 2))[i % 4];
    if (isnan(output) && target.has(index) && (column == 0 ? target.has_columns[0] : target.has_columns[1]))
      marks.set({square.image, target.first_filter + filter_of(index), 0, square.row + row_of(index),
                 square.column + column});
  }
}

// The guard's NaN survive the epilogue. One that comes from the epilogue itself may be marked too, which does no harm.
template <int kFilters>
DEVICE void store(const Arguments& arguments, const Place& place, const Stash& stash, Outputs<kFilters>& outputs,
                  bool has_marks) {
  const Geometry& g = arguments.geometry;
  const Target target(g, place);
  apply_epilogue(arguments.epilogue, Fragment<kFilters>{outputs, g, place, target, stash});
  if (g.stores_pairs && !has_marks) {
#pragma unroll
    for (int index = 0; index < kFilters / 2; ++index) {
      auto* const to = reinterpret_cast<float2*>(target.in(arguments.output, index));
      if (target.has(index)) *to = {outputs[0][index], outputs[1][index]};
    }
  } else {
    if (has_marks) mark_nans<kFilters>(arguments.marks, place.square, target, stash, outputs);
#pragma unroll
    for (int i = 0; i < kFilters; ++i) {
      float* const to = target.in(arguments.output, i / 2) + i % 2;
      const float output = outputs[i % 2][i / 2];
      if (target.has(i / 2) && target.has_columns[i % 2] && !(has_marks && isnan(output))) *to = output;
    }
  }
  __syncwarp();
}

}  // namespace convprim::fft::wgmma_winograd
