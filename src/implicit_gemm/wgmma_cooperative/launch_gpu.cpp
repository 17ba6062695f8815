// The kernel's parameters and tensor maps for one call.
#include "implicit_gemm/wgmma_cooperative/tiling.h"
#include "runtime/front.h"

namespace convprim::wgmma_cooperative {
namespace {

using wgmma_shared::Convolution, wgmma_shared::kSlice;

// All but what depends on the pointers.
Parameters make_parameters(const Product& pass, const Tiling& tiling) {
  const Convolution& convolution = pass.convolution;
  const Tensor& result = pass.result();
  Parameters parameters{Divisor(tiling.cluster.across),  Divisor(tiling.cluster.down), Divisor(tiling.cluster.deep),
                        Divisor(tiling.column_clusters), Divisor(pass.residues),       Divisor(tiling.row_clusters)};
  parameters.row_step = tiling.row_step;
  parameters.row_tiles = tiling.row_tiles;
  parameters.round_tiles = tiling.round_tiles();
  parameters.splits = tiling.splits();
  auto cut = [&](int count, int tile) { return TileCut(count, tile, pass.has_k_major_columns() ? tile : kBlock); };
  parameters.channels =
      pass.is_gradient() ? cut(pass.rows, tiling.row_step) : TileCut(BoxCut(convolution.group_channels, kSlice));
  parameters.tile_columns = cut(pass.columns, tiling.columns());
  parameters.type = convolution.input.type;
  parameters.feed = pass.feed;
  parameters.is_backward = pass.pass == Pass::kBackwardData;
  parameters.resident = tiling.resident;
  parameters.writes_floats = tiling.partials(pass) > 1 || result.type == DataType::kFloat;
  parameters.has_two_batches = tiling.batches == 2;
  parameters.staging_is_ring = tiling.block_tiles() == 1;
  parameters.stores_by_tma = pass.stores_by_tma();
  parameters.is_strided = convolution.strided;
  parameters.slots = tiling.slots;
  parameters.row_bytes = tiling.row_bytes();
  parameters.columns_at = kHeadBytes + tiling.slots * parameters.row_bytes;
  parameters.column_bytes = tiling.column_bytes(pass);
  parameters.staging_at = kHeadBytes + (parameters.staging_is_ring ? 0 : tiling.ring_bytes(pass));
  parameters.warp_bytes = tiling.warp_bytes();
  parameters.image_boxes = Divisor(pass.image_boxes);
  parameters.rows = pass.is_gradient() ? int(result.dims[kN]) : pass.rows;
  parameters.columns = int(result.dims[kC]);
  parameters.row_channels = int((pass.is_gradient() ? convolution.output : convolution.input).dims[kC]);
  parameters.pixels = int(result.pixels());
  parameters.row_stride = pass.row_stride;
  parameters.column_stride = int(result.strides[kC]);
  parameters.tap_stride = pass.tap_stride;
  parameters.image_stride = int(pass.is_gradient() ? result.elements() : result.strides[kN]);
  std::copy(pass.phases.begin(), pass.phases.end(), parameters.phases);
  parameters.dx = wgmma_shared::SmallTensor(result);
  for (int i = 0; i < kSpatialRank; ++i) parameters.strides[i] = convolution.tap_axes[i].output_stride;
  return parameters;
}

// Its boxes have one line of each of so many planes.
CUtensorMap plane_map(const Tensor& tensor, const void* data, int planes) {
  TensorView view{
      tensor.type, 3, {tensor.pixels(), tensor.dims[kC], tensor.dims[kN]}, {1, tensor.strides[kC], tensor.strides[kN]}};
  view.rounds_to_tf32 = tensor.type == DataType::kFloat;
  return tiled_map(view, data, {kRowBytes / element_bytes(tensor.type), planes, 1, 1, 1});
}

// (channels, pixels), where one pixel of each residue together count as one.
CUtensorMap flat_map(const Product& pass, const Tensor& tensor, const void* data, int channels, int pixels) {
  TensorView view = wgmma_shared::flat_view(tensor);
  view.rank = 2;
  view.dims[0] *= pass.residues;
  view.dims[1] /= pass.residues;
  view.strides[1] *= pass.residues;
  view.fetches_two_lines = !pass.is_gradient() && tensor.dims[kC] >= 2 * kBlock;  // the next step needs the second
  return tiled_map(view, data, {channels, pixels, 1, 1, 1});
}

void make_input_maps(Parameters& parameters, const Product& pass, const Buffers& buffers) {
  const Convolution& convolution = pass.convolution;
  const int pixels = pass.is_gradient() ? kBlock : parameters.row_step;
  auto map_of = [&](const Tensor& tensor, const void* data, int channels) {
    return pass.feed == Feed::kPlanes ? plane_map(tensor, data, channels)
                                      : flat_map(pass, tensor, data, channels, pixels);
  };
  auto image_map = [&](int channels) {
    return pass.feed == Feed::kWindows ? pass.image_map(buffers, channels, pixels)
                                       : map_of(convolution.input, buffers.input(pass.pass), channels);
  };
  if (pass.is_gradient()) {
    parameters.channels.make_maps(parameters.row_maps,
                                  [&](int filters) { return map_of(convolution.output, buffers.y, filters); });
    return parameters.tile_columns.make_maps(parameters.column_maps[0], image_map);
  }
  parameters.channels.make_maps(parameters.row_maps, image_map);
  for (int kind = 0; kind < parameters.channels.kinds(); ++kind)
    parameters.tile_columns.make_maps(parameters.column_maps[kind], [&](int outputs) {
      return filter_map(convolution, pass.w, buffers.w, parameters.channels.size_of(kind), outputs,
                        convolution.backward);
    });
}

// Of the result itself, or of the partial results, which are packed floats.
CUtensorMap output_map(const Product& pass, const Tiling& tiling, const void* data) {
  if (pass.form() == Form::kPlanes) return plane_map(pass.result(), data, kBoxPlanes);
  const int64_t taps = pass.matrices(), row = taps * pass.columns;
  TensorView view{pass.result().type, 4, {pass.columns, taps, pass.rows, 1}, {1, pass.tap_stride, pass.row_stride}};
  if (tiling.results > 1)
    view = {
        DataType::kFloat, 4, {pass.columns, taps, pass.rows, tiling.results}, {1, pass.columns, row, row * pass.rows}};
  const int columns = box_columns(tiling.columns(), view.type == DataType::kFloat);
  view.swizzle_bytes = columns * element_bytes(view.type);
  return tiled_map(view, data, {columns, 1, kWarpRows, 1, 1});
}

Finish finish_of(const Product& pass, const Epilogue<float>& epilogue) {
  if (epilogue.residual != nullptr) return Finish::kAny;
  if (epilogue.only_scales() && epilogue.alpha == 1) return Finish::kNothing;
  const bool clamps =
      epilogue.activation.is_piecewise_linear() && epilogue.activation.mode != ActivationMode::kLeakyRelu;
  return clamps && !pass.is_gradient() ? Finish::kClamped : Finish::kAny;
}

}  // namespace

void run(const Product& pass, const Tiling& tiling, const Buffers& buffers, Context& context) {
  Parameters parameters = make_parameters(pass, tiling);
  make_input_maps(parameters, pass, buffers);
  void* const output = buffers.output(pass.pass);
  if (pass.is_gradient()) {
    Front::record(context, nullptr);
  } else {
    parameters.reversed = Front::reverses(context, buffers.input(pass.pass), output);
    parameters.lookahead = Lookahead(pass.w, buffers.w, pass.result(), buffers.epilogue);
  }
  SplitK split(pass.result(), Layout::kChannelsLast, tiling.partials(pass));
  split.discards = pass.discards;
  split.run(context, {output, buffers.epilogue, {}}, buffers.workspace, [&](const SumTarget& target) {
    parameters.epilogue = target.epilogue.as<float>();
    parameters.finish = finish_of(pass, parameters.epilogue);
    parameters.output = target.data;
    if (parameters.stores_by_tma) parameters.output_map = output_map(pass, tiling, target.data);
    launch_kernel(context, pass.form(), tiling.width, tiling.consumers, int(tiling.all_blocks(pass)),
                  tiling.shared_bytes(pass), parameters);
  });
}

}  // namespace convprim::wgmma_cooperative
