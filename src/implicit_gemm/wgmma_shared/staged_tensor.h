// The inputs of the 16-bit Hopper kernels. TMA reads channels-last tensors; an input that is not one, and
// that the kernel cannot read plane by plane, is copied into the workspace: beforehand, or in a stream (stream.h).
#pragma once
#include "core/call.h"
#include "implicit_gemm/wgmma_shared/stream.h"

namespace convprim::wgmma_shared {

struct StagedTensor {
  Tensor given, tensor;  // the caller's, and what the kernel reads
  bool staged = false;
  size_t offset = 0, counters = 0;  // of the copy and of its stream's counters, in the workspace
  int boxes = 0;                    // of the stream; 0 if there is none

  StagedTensor() = default;
  StagedTensor(const Tensor& given, bool usable, WorkspaceLayout& workspace);
  // Makes the copy a stream, if there is a copy and the input allows it. Its counters also serve the `earlier_boxes`
  // of another input.
  bool stream(int alignment, WorkspaceLayout& workspace, int earlier_boxes = 0);
  bool is_transposed() const { return staged && !given.has_unit_stride(kC); }
  bool streamed() const { return boxes > 0; }
  const void* address(const void* data, const char* workspace) const { return staged ? workspace + offset : data; }
};

bool suits_tma(const Tensor& tensor, int alignment);

// (C, W, H, D, N), without the spatial axes that a lower rank lacks.
TensorView channels_last_view(const Tensor& tensor, int rank = kRank);
// Whether all the pixels of the batch can be walked as one axis.
bool has_flat_batch(const Tensor& tensor);
// (C, pixels, 1, 1, 1)
TensorView flat_view(const Tensor& tensor);

// What an im2col copy needs to know of an axis: tap offsets from 0 to `reach` - 1 are added to positions that start
// at `lower` and go in steps of `stride`, one for each output.
struct Sweep {
  int64_t input, output, stride, lower, reach;
};

// An im2col map of the lowest rank that describes the sweeps. The rank is 0 if they are beyond TMA.
struct Im2col {
  int rank = 0;
  Traversal traversal;

  Im2col() = default;
  explicit Im2col(const Sweep (&sweeps)[kSpatialRank]);
};

// An input of one call.
struct StagedInput {
  const StagedTensor& tensor;
  const void* data;
  const Sweep* sweeps = nullptr;  // how the outputs read it, if it may be streamed
};

// What all these kernels need of any request, and of its shape.
constexpr unsigned kNeeds = kHopper | kSixteenBitData | kNoStrictMath | kShortOffsets;
Refusal check_request(const Request& request);

// Copies of 8 bytes wait in L1, which is what shared memory leaves of the multiprocessor's 256 KB. It must hold about
// two steps of them.
constexpr int kMostQuadBytes = 32 << 10;  // of a step, beside the larger share
inline int usable_shared_bytes(const DeviceFacts& device, int quad_bytes) {
  return quad_bytes == 0 ? device.shared_bytes : (quad_bytes <= kMostQuadBytes ? 195 : 163) << 10;
}

// Copies those of the two that are staged, or the start of those that are streamed, in one launch.
Streams stage(Context& context, const StagedInput& first, const StagedInput& second, char* workspace);
// That launch, for streams that stage() has described.
void launch_copies(Context& context, const StagedInput& first, const StagedInput& second, const Streams& streams,
                   char* workspace);
// The microseconds of a kernel that takes `kernel` on usable operands, once these are staged or streamed.
// It reads them in so many waves, and writes so many bytes.
double with_staging(const DeviceFacts& device, const StagedTensor& a, const StagedTensor& b, double kernel,
                    double written_bytes, double waves);

}  // namespace convprim::wgmma_shared
