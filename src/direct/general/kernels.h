// What the general direct kernels are given.
#pragma once
#include <utility>

#include "core/phases.h"
#include "gpu/partial_sums.h"
#include "plain/marks.h"

namespace convprim::direct {

constexpr int kWarp = 32;
constexpr int kSide = 4;  // of a thread's square of sums
constexpr int kMostFilterThreads = 256;

// Backward-data is described as a forward pass from dy to dx.
struct DataArguments {
  Problem problem;
  Tensor in, out;
  int64_t in_channels, out_channels;  // of a group
  int64_t w_in_stride, w_out_stride;
  int64_t phases[kSpatialRank];
  int64_t channel_tiles, items;
  Marks marks;     // if it has words, only these outputs are computed
  PlainSum plain;  // for those

  explicit DataArguments(const Problem& from) : problem(from), in(from.x), out(from.y) {
    in_channels = problem.group_channels();
    out_channels = problem.group_filters();
    w_in_stride = problem.w.strides[kC];
    w_out_stride = problem.w.strides[kN];
    if (is_backward()) {
      std::swap(in, out);
      std::swap(in_channels, out_channels);
      std::swap(w_in_stride, w_out_stride);
    }
    channel_tiles = ceil_div(out_channels, kSide);
    items = channel_tiles * problem.groups;
    int64_t pixels = problem.batch();  // of the largest phase
    for (int a = 0; a < kSpatialRank; ++a) {
      phases[a] = is_backward() ? phase_count(problem.axes[a]) : 1;
      items *= phases[a];
      pixels *= ceil_div(out.dims[kD + a], phases[a]);
    }
    items *= ceil_div(pixels, kWarp * kSide);
  }
  HOST_DEVICE bool is_backward() const { return problem.pass == Pass::kBackwardData; }
};

struct FilterArguments {
  Problem problem;
  Tensor target;  // dw, or one split's partial sums
  int64_t channel_tiles, filter_tiles, splits = 1;
  int threads = kWarp;
  int64_t step[kSpatialRank + 1] = {};  // between a thread's pixels, as the digits of (N, D, H, W)
  Marks marks;                          // as in DataArguments, with one split

  explicit FilterArguments(const Problem& from)
      : problem(from),
        target(from.w),
        channel_tiles(ceil_div(from.group_channels(), kSide)),
        filter_tiles(ceil_div(from.group_filters(), kSide)) {}
  HOST_DEVICE int64_t items() const { return channel_tiles * filter_tiles * problem.groups * problem.taps() * splits; }
};

void launch_data(Context& context, const DataArguments& arguments, const Buffers& buffers);
void launch_filter(Context& context, const FilterArguments& arguments, const Buffers& buffers, const SumTarget& target);

}  // namespace convprim::direct
