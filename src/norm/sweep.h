// How a GPU kernel's threads cover a norm's tensors.
//
// The tensors are seen as [image][position][slot] of packs, where a pack is 16 bytes or, for odd strides, one element.
// A thread keeps one slot, and so its channels, and steps through the positions. A block is `width` slots by `height`
// positions. The blocks of an image take turns along the positions, so the grid moves through memory as one front.
//
//   layout                         slot                          position
//   channels last                  a pack of channels            a pixel
//   channels first                 a channel                     a pack of pixels
//   the same, a batch norm of      a pack of one image's         an image
//     small planes                   elements
//
// A column is what has terms and partial results of its own: each element of a pack, unless all share a channel.
#pragma once
#include "norm/pass.h"

namespace convprim {

constexpr int kSweepThreads = 256;
// Each thread copies its packs this many steps ahead, into a ring in shared memory for each input.
constexpr int kSweepStages = 4, kSweepStageBytes = kSweepThreads * 16,
              kSweepRingBytes = kSweepStages * kSweepStageBytes;

enum SweptTensor { kSweptX, kSweptDy, kSweptZ, kSweptSkip, kSweptOutput, kSweptDz, kSweptTensors };
constexpr int kSweptInputs = kSweptOutput;

// What planning needs to know of a kernel.
struct SweepKernel {
  int resident_blocks;  // on a multiprocessor
  bool spans_pixels;    // a row of threads holds all of a pixel's channels
};
// The blocks are as many as leave each thread the registers for its channels' terms and sums.
constexpr SweepKernel kStatisticsSweep{4, false}, kApplySweep{4, false}, kSumsSweep{2, false}, kBackwardSweep{2, false},
    kPixelSweep{4, true}, kPixelBackwardSweep{2, true};

// A kernel that spans pixels may give a thread two or three packs of a pixel, in half as many blocks. That leaves no
// thread idle and spreads the cost of the pixel's sums, which would otherwise bound the kernel by its instructions.
constexpr int resident_blocks(const SweepKernel& kernel, int packs) {
  return kernel.resident_blocks / (packs > 1 ? 2 : 1);
}

struct Sweep {
  struct Strides {
    int64_t image, position, slot;
  };

  int lanes = 1;  // the elements of a pack
  int64_t images = 0, positions = 0, slots = 0;
  int packs = 1;  // the slots of each thread, which lie `width` apart
  Strides strides[kSweptTensors] = {};
  bool is_flat = true;        // otherwise a position is a pixel whose offset needs its coordinates
  bool along_pixels = false;  // packs, and neighbouring threads, lie along the positions
  int64_t repeat = 1;         // the columns of each channel
  int width = 0, height = 0;
  int64_t slabs = 0, parts = 0;  // an image's blocks along the slots, and along the positions

  HOST_DEVICE int slot_columns() const { return along_pixels ? 1 : lanes; }
  HOST_DEVICE int64_t columns() const { return slots * slot_columns(); }
  int64_t blocks() const { return images * parts * slabs; }
  // The pairs of every block's columns: [image][part][column]. Then the counts, or a second array of pairs.
  size_t pairs_bytes(DataType data) const {
    return round_up(size_t(images * parts * columns()) * 2 * element_bytes(sum_type(data)), size_t(256));
  }
};

// Each tensor is null if it is absent. A kernel that spans pixels may get no plan, whose width is then 0.
Sweep plan_sweep(const DeviceFacts& device, const SweepKernel& kernel, const Norm& norm,
                 const Tensor* const (&tensors)[kSweptTensors], bool is_aligned);

// The most that any sweep over x needs for its partial results.
size_t sweep_partials_bytes(const DeviceFacts& device, const Norm& norm, const Tensor& x);

}  // namespace convprim
