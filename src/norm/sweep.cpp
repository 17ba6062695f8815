#include "norm/sweep.h"

#include <algorithm>

#include "norm/planes.h"

namespace convprim {
namespace {

constexpr int kPackBytes = 16, kWarp = 32;
constexpr int kMostWidth = 32;    // 512 contiguous bytes. A narrow block has few partial results for what it reads.
constexpr int kLeastHeight = 8;   // of a block along the pixels: a cache line
constexpr int kWantedSteps = 32;  // of a thread, over which it spreads the cost of its terms and its reduction
constexpr int kLeastSteps = 2;    // loads that are in flight together cost no more than one
// With images as positions each element of an image has a partial result, which takes this many to pay for.
constexpr int64_t kLeastImages = 16;
constexpr int64_t kLeastLargePlane = 4096;  // pixels
constexpr int kMostOtherBytes = 8192;       // of shared memory beside the rings

using Tensors = const Tensor* const (&)[kSweptTensors];

template <class Holds>
bool all_tensors(Tensors tensors, const Holds& holds) {
  return std::all_of(tensors, tensors + kSweptTensors, [&](const Tensor* t) { return t == nullptr || holds(*t); });
}

template <class StridesOf>
void set_strides(Sweep& sweep, Tensors tensors, const StridesOf& strides_of) {
  for (int i = 0; i < kSweptTensors; ++i)
    if (tensors[i] != nullptr) sweep.strides[i] = strides_of(*tensors[i]);
}

// The slots and positions, in packs of `lanes` elements if the tensors allow that.
Sweep view(const Norm& norm, Tensors tensors, int lanes) {
  const Tensor& x = *tensors[kSweptX];
  const int64_t channels = x.dims[kC], pixels = x.pixels();
  Sweep sweep{lanes, x.dims[kN], pixels, channels};
  sweep.is_flat = all_tensors(tensors, [](const Tensor& t) { return t.is_flat_from(kD); });
  const bool has_packs =
      lanes > 1 && sweep.is_flat && all_tensors(tensors, [&](const Tensor& t) { return t.strides[kN] % lanes == 0; });
  const bool has_planes =
      has_packs && !norm.is_per_pixel() && all_tensors(tensors, [](const Tensor& t) { return t.pixel_stride() == 1; });
  auto has_packed_channels = [&](const Tensor& t) { return t.strides[kC] == 1 && t.pixel_stride() % lanes == 0; };
  auto has_aligned_planes = [&](const Tensor& t) { return t.strides[kC] % lanes == 0; };
  auto has_packed_planes = [&](const Tensor& t) { return channels == 1 || t.strides[kC] == pixels; };

  if (has_packs && channels % lanes == 0 && all_tensors(tensors, has_packed_channels)) {
    sweep.slots = channels / lanes;
    set_strides(sweep, tensors, [&](const Tensor& t) {
      return Sweep::Strides{t.strides[kN], t.pixel_stride(), lanes};
    });
  } else if (has_planes && !norm.is_per_image() && x.dims[kN] >= kLeastImages && channels * pixels % lanes == 0 &&
             (pixels < kLeastLargePlane || pixels % lanes != 0) && all_tensors(tensors, has_packed_planes)) {
    sweep = {lanes, 1, x.dims[kN], channels * pixels / lanes};
    sweep.repeat = pixels;
    set_strides(sweep, tensors, [&](const Tensor& t) { return Sweep::Strides{0, t.strides[kN], lanes}; });
  } else if (has_planes && pixels % lanes == 0 && all_tensors(tensors, has_aligned_planes)) {
    sweep.positions = pixels / lanes;
    sweep.along_pixels = true;
    set_strides(sweep, tensors, [&](const Tensor& t) { return Sweep::Strides{t.strides[kN], lanes, t.strides[kC]}; });
  } else {
    sweep.lanes = 1;
    sweep.along_pixels = x.nearest_layout() == Layout::kChannelsFirst;
    set_strides(sweep, tensors, [](const Tensor& t) {
      return Sweep::Strides{t.strides[kN], t.pixel_stride(), t.strides[kC]};
    });
  }
  return sweep;
}

// Images that follow each other, and have no sums of their own, are one.
void join_images(Sweep& sweep) {
  for (const Sweep::Strides& strides : sweep.strides)
    if (!sweep.is_flat || strides.image != sweep.positions * strides.position) return;
  sweep.positions *= sweep.images;
  sweep.images = 1;
}

// The threads that share a pixel: a power of two of a warp's lanes, or whole warps.
int row_width(int64_t least) { return least <= kWarp ? power_of_two_from(least, kWarp) : int(round_up(least, kWarp)); }

// The most packs that divide a pixel evenly among a row of threads, if the card is still full with them.
int packs_per_thread(const Sweep& sweep, const DeviceFacts& device) {
  for (const int packs : {3, 2}) {
    const int64_t width = sweep.slots / packs, threads = sweep.images * sweep.positions * width;
    if (sweep.slots % packs == 0 && width <= kSweepThreads && width == row_width(width) &&
        threads >= int64_t(device.multiprocessors) * kSweepThreads * kLeastSteps)
      return packs;
  }
  return 1;
}

void shape_block(Sweep& sweep, const SweepKernel& kernel, int64_t resident) {
  if (kernel.spans_pixels) {
    if (sweep.lanes == 1 || sweep.slots > kSweepThreads * sweep.packs) return;
    sweep.width = row_width(sweep.slots / sweep.packs);
  } else if (sweep.along_pixels) {
    const int64_t to_fill_the_card = ceil_div(resident * kSweepThreads, sweep.images * sweep.slots);
    const int64_t wanted = std::max({sweep.positions / kWantedSteps, to_fill_the_card, int64_t(kLeastHeight)});
    const int height = power_of_two_from(std::min(wanted, ceil_div(sweep.positions, kLeastSteps)), kSweepThreads);
    sweep.width = kSweepThreads / height;
    if (sweep.slots < sweep.width) sweep.width = power_of_two_from(sweep.slots, kSweepThreads);
  } else {
    // An even width keeps the borders between slabs on those of 32-byte sectors.
    const int64_t slabs = ceil_div(sweep.slots, kMostWidth);
    sweep.width = int(slabs == 1 ? sweep.slots : round_up(ceil_div(sweep.slots, slabs), 2));
  }
  sweep.height = kSweepThreads / sweep.width;
  sweep.slabs = ceil_div(sweep.slots, sweep.width * sweep.packs);
}

// The blocks are whole waves. Large images get waves of their own, so that the grid still moves as one front.
void split_positions(Sweep& sweep, int64_t resident) {
  const int64_t tiles = ceil_div(sweep.positions, sweep.height), others = sweep.images * sweep.slabs;
  const int64_t waves = std::clamp<int64_t>(tiles * others / (resident * kWantedSteps), 1, sweep.images);
  sweep.parts = std::clamp<int64_t>(waves * resident / others, 1, ceil_div(tiles, kLeastSteps));
}

Sweep complete(Sweep sweep, const DeviceFacts& device, const SweepKernel& kernel) {
  const int64_t resident = int64_t(device.multiprocessors) * resident_blocks(kernel, sweep.packs);
  shape_block(sweep, kernel, resident);
  if (sweep.width > 0) split_positions(sweep, resident);
  return sweep;
}

int lanes_of(const Tensor& x) { return x.type == DataType::kDouble ? 1 : kPackBytes / element_bytes(x.type); }

}  // namespace

Sweep plan_sweep(const DeviceFacts& device, const SweepKernel& kernel, const Norm& norm, Tensors tensors,
                 bool is_aligned) {
  const auto inputs = std::count_if(tensors, tensors + kSweptInputs, [](const Tensor* t) { return t != nullptr; });
  auto rings_fit = [&](int packs) { return inputs * packs * kSweepRingBytes + kMostOtherBytes <= device.shared_bytes; };
  // Terms that change with the position are loaded for one element at a time.
  const bool takes_packs = is_aligned && norm.is_per_pixel() == kernel.spans_pixels && rings_fit(1);
  Sweep sweep = view(norm, tensors, takes_packs ? lanes_of(*tensors[kSweptX]) : 1);
  if (!norm.is_per_image()) join_images(sweep);
  const bool is_plain =
      norm.activation.mode == ActivationMode::kIdentity && tensors[kSweptZ] == nullptr && tensors[kSweptDz] == nullptr;
  const int packs = kernel.spans_pixels && is_plain ? packs_per_thread(sweep, device) : 1;
  if (rings_fit(packs)) sweep.packs = packs;
  return complete(sweep, device, kernel);
}

size_t sweep_partials_bytes(const DeviceFacts& device, const Norm& norm, const Tensor& x) {
  // The other tensors can rule out packs, the joining of images, or, by gaps between its planes, images as positions.
  Tensor spaced = x;
  spaced.strides[kC] *= 2;
  const Tensor* const alone[kSweptTensors] = {&x};
  const Tensor* const with_gaps[kSweptTensors] = {&x, &spaced};
  const int64_t plane_blocks =
      PlaneTiles::suit(norm, x) ? PlaneTiles(x, PlaneTiles::kBackwardResident).blocks(device) : 0;
  size_t most = size_t(plane_blocks * x.dims[kC]) * 4 * sizeof(float);
  auto allow_for = [&](const Sweep& viewed, const SweepKernel& kernel) {
    const Sweep sweep = complete(viewed, device, kernel);
    const size_t pairs = sweep.pairs_bytes(x.type), counts = size_t(sweep.images * sweep.parts) * sizeof(double);
    most = std::max(most, pairs + (kernel.spans_pixels ? pairs : counts));
  };
  for (const Sweep& apart :
       {view(norm, alone, lanes_of(x)), view(norm, with_gaps, lanes_of(x)), view(norm, alone, 1)}) {
    Sweep joined = apart;
    if (!norm.is_per_image()) join_images(joined);
    for (Sweep sweep : {apart, joined}) {
      for (const SweepKernel& kernel : {kStatisticsSweep, kSumsSweep, kBackwardSweep}) allow_for(sweep, kernel);
      if (!norm.is_per_pixel()) continue;
      allow_for(sweep, kPixelBackwardSweep);
      sweep.packs = packs_per_thread(sweep, device);
      allow_for(sweep, kPixelBackwardSweep);
    }
  }
  return most;
}

}  // namespace convprim
