// Any pass of a channels-last layer as a product of matrices that TMA loads where they lie.
//
//   pass             the result's rows   its columns           a step of the sum
//   forward          pixels              filters               64 channels of one tap
//   backward-data    pixels              channels              64 filters of one tap
//   backward-filter  filters             channels of one tap   64 pixels
#pragma once
#include "core/solver.h"
#include "implicit_gemm/wgmma_shared/data_tiling.h"
#include "implicit_gemm/wgmma_shared/windows.h"

namespace convprim::wgmma_shared {

struct MatrixPass {
  Pass pass;
  Convolution convolution;  // for backward-filter the forward pass, whose filter it writes and whose output it reads
  Windows windows;
  int rows, columns, steps;
  int row_stride, tap_stride;  // of the result

  // For a request that refuse_as_matrices lets through. Strided backward-data is described by its first phase.
  explicit MatrixPass(const Request& request);

  Windows windows_of_phase(const int (&residues)[kSpatialRank]) const;

  bool is_gradient() const { return pass == Pass::kBackwardFilter; }
  const Tensor& result() const { return is_gradient() ? convolution.filter : convolution.output; }
  // The result has so many matrices.
  int64_t result_taps() const { return is_gradient() ? convolution.taps : 1; }
  // The result must have aligned vectors of so many channels.
  Refusal check_tensors(const Request& request, int vector) const;

  // Of the tensor that the taps slide over.
  CUtensorMap image_map(const Buffers& buffers, int channels, int pixels) const;
  // (channels, pixels) of a tensor whose pixels can be walked as one axis.
  static CUtensorMap flat_map(const Tensor& tensor, const void* data, int channels, int pixels);
  // Of the filter of a data pass, for one tap.
  CUtensorMap w_map(const Buffers& buffers, int summed, int outputs) const;
};

Refusal refuse_as_matrices(const Request& request, int most_phases = 1);

}  // namespace convprim::wgmma_shared
