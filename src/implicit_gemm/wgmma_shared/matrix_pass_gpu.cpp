#include "core/phases.h"
#include "implicit_gemm/wgmma_shared/matrix_pass.h"

namespace convprim::wgmma_shared {
namespace {

Convolution describe_any_pass(const Request& request) {
  Problem problem = request.problem;
  if (problem.pass == Pass::kBackwardFilter) problem.pass = Pass::kForward;
  return describe(request.inner(problem));
}

Refusal refuse_phases(const Problem& problem, int most_phases) {
  int64_t phases = 1;
  for (const Axis& axis : problem.axes) {
    phases *= std::min<int64_t>(axis.stride, most_phases + 1);
    if (phases > most_phases) return "does not take backward-data at this stride";
    for (int64_t residue = 0; residue < phase_count(axis); ++residue)
      if (phase_of(axis, residue).axis.taps == 0) return "needs a tap for each phase of backward-data";
  }
  return nullptr;
}

}  // namespace

MatrixPass::MatrixPass(const Request& request) : pass(request.problem.pass), convolution(describe_any_pass(request)) {
  windows = windows_of_phase({});
  const Tensor& output = result();
  const int64_t* sizes = convolution.sizes;
  rows = int(output.dims[kN] * (is_gradient() ? 1 : sizes[0] * sizes[1] * sizes[2]));
  columns = int(output.dims[kC]);
  steps = int(is_gradient() ? windows.pixels.count : convolution.taps * ceil_div(convolution.group_channels, kBlock));
  row_stride = int(is_gradient() ? output.strides[kN] : flat_view(output).strides[1]);
  tap_stride = int(output.pixel_stride());
}

Windows MatrixPass::windows_of_phase(const int (&residues)[kSpatialRank]) const {
  Windows own{PixelTiles(TileShape::kRun, kBlock, convolution.output.dims[kN], convolution.sizes)};
  for (int i = 0; i < kSpatialRank; ++i) {
    const TapAxis& axis = convolution.tap_axes[i];
    const Taps& taps = axis.taps[residues[i]];
    own.axes[i] = {Divisor(taps.count), axis.stride,    axis.lower,   axis.dilation,
                   taps.first_offset,   taps.first_tap, axis.tap_step};
  }
  own.im2col_rank = convolution.im2col.rank;
  return own;
}

Refusal MatrixPass::check_tensors(const Request& request, int vector) const {
  const Tensor &output = result(), &w = convolution.filter;
  // has_channel_vectors counts in 16-bit elements.
  const int alignment = request.alignment.output(pass) * 2 / element_bytes(output.type);
  const bool suits_matrix =
      is_gradient() ? suits_tma(convolution.output, request.alignment.y) : suits_tma(w, request.alignment.w);
  if (!suits_tma(convolution.input, convolution.input_alignment) || !suits_matrix || !w.is_flat_from(kD) ||
      !has_flat_batch(convolution.output))
    return "needs aligned channels-last tensors";
  if (!has_channel_vectors(output, alignment, vector) || columns % vector != 0)
    return vector == 2 ? "needs a channels-last result with its channels in aligned pairs"
                       : "needs a channels-last result with its channels in aligned vectors";
  return windows.im2col_rank == 0 ? "needs padding, dilation and stride within TMA's range" : nullptr;
}

CUtensorMap MatrixPass::image_map(const Buffers& buffers, int channels, int pixels) const {
  return im2col_map(channels_last_view(convolution.input, windows.im2col_rank), buffers.input(pass),
                    convolution.im2col.traversal, channels, pixels);
}

CUtensorMap MatrixPass::flat_map(const Tensor& tensor, const void* data, int channels, int pixels) {
  TensorView view = flat_view(tensor);
  view.rank = 2;
  return tiled_map(view, data, {channels, pixels, 1, 1, 1});
}

CUtensorMap MatrixPass::w_map(const Buffers& buffers, int summed, int outputs) const {
  return filter_map(convolution, convolution.filter, buffers.w, summed, outputs, convolution.backward);
}

Refusal refuse_as_matrices(const Request& request, int most_phases) {
  const Problem& problem = request.problem;
  if (problem.groups > 1) return "needs one group";
  if (problem.pass == Pass::kBackwardData) {
    if (const Refusal refusal = refuse_phases(problem, most_phases)) return refusal;
  }
  return check_request(request);
}

}  // namespace convprim::wgmma_shared
