#include "core/error.h"
#include "core/phases.h"
#include "core/solver.h"
#include "core/subsample.h"
#include "gpu/cost.h"
#include "implicit_gemm/wgmma_shared/data_tiling.h"

namespace convprim::wgmma_shared {
namespace {

constexpr int kLeastSlots = 3;  // of a ring whose slots last one step: two are in use, and one is loading

void describe_axis(Convolution& convolution, int i, const Axis& axis, int64_t tap_stride) {
  TapAxis& tap_axis = convolution.tap_axes[i];
  const int phases = convolution.backward ? int(phase_count(axis)) : 1;
  Phase parts[kMaxPhases] = {{axis, 0, 1}};
  int64_t pad = INT64_MIN, reach = 1;
  for (int residue = 0; residue < phases; ++residue) {
    if (convolution.backward) parts[residue] = phase_of(axis, residue);
    if (parts[residue].axis.taps > 0) pad = std::max(pad, parts[residue].axis.pad);
  }
  if (pad == INT64_MIN) pad = 0;
  // All phases share one traversal, which starts as early as any of them.
  const Axis& first = parts[0].axis;
  tap_axis = {int(first.input),
              int(first.stride),
              int(-pad),
              int(first.dilation),
              int(parts[0].tap_step * tap_stride),
              convolution.backward ? int(axis.stride) : 1,
              Divisor(phases)};
  for (int residue = 0; residue < phases; ++residue) {
    const Axis& part = parts[residue].axis;
    if (part.taps == 0) continue;
    tap_axis.taps[residue] = {int(part.taps), int(pad - part.pad), int(parts[residue].first_tap * tap_stride)};
    reach = std::max(reach, pad - part.pad + part.reach());
  }
  convolution.sweeps[i] = {first.input, first.output, first.stride, -pad, reach};
  convolution.sizes[i] = first.output;
  convolution.phases *= phases;
  convolution.strided |= tap_axis.output_stride > 1;
  convolution.has_ragged_phases |= convolution.backward && axis.input % phases != 0;
  // A padding of p, at dilation 1, costs p (p + 1) / 2 taps at each end.
  const double ends = double(std::max<int64_t>(pad, 0)) * (double(pad) / double(first.dilation) + 1);
  if (i < 2) convolution.useful_taps *= std::max(0.3, 1 - ends / double(first.output * axis.taps));
}

// Of one consumer.
int least_staging_bytes(const Tiling& tiling, const Convolution& convolution) {
  const TileSize size = kDataTiles[tiling.size];
  if (convolution.is_float) return kBoxBytes;
  if (convolution.stores_bytes()) return size.pixels * size.filters;
  const int chunks = kLeastChunkSlots * convolution.slot_bytes(!convolution.fusion || convolution.fusion->residual);
  if (convolution.is_8_bit || convolution.pools || destination_of(convolution, tiling.shape, false).along_rows)
    return chunks;
  return can_store_pairs(tiling, convolution) ? pair_staging_bytes(size.pixels)
                                              : std::max(chunks, row_staging_bytes(size.pixels));
}

// Shares shared memory between the two rings. False if they do not fit.
bool fit_rings(Tiling& tiling, const Convolution& convolution, const DeviceFacts& device) {
  const TileSize size = kDataTiles[tiling.size];
  const int least_staging = least_staging_bytes(tiling, convolution);
  const int patch_bytes = round_up(tiling.patch_bytes, kSwizzlePeriod);
  const int filter_bytes = size.filters * kRowBytes;
  const bool halo = tiling.has_halo();
  const int room = usable_shared_bytes(device, tiling.quad_bytes()) - kDataHeadBytes - 2 * least_staging -
                   (tiling.input.streamed() ? kDataStreamWarps * kBoxBytes : 0) -
                   (convolution.input_parts ? input_terms_bytes(int(convolution.group_channels)) : 0) -
                   (convolution.repeats_padding() && !halo ? size.pixels * int(sizeof(EdgePixel)) : 0);
  const int64_t steps = convolution.taps * ceil_div(convolution.group_channels, kBlock);

  // A block keeps its filter if it meets the same one in each wave. That is worth a few idle multiprocessors.
  constexpr double kMostWaves = 1.06;
  const int64_t keepers = tiling.blocks - tiling.blocks % (tiling.filter_tiles * convolution.groups);
  auto waves = [&](int64_t blocks) { return double(ceil_div(tiling.items, blocks)); };
  tiling.resident = tiling.shared != Shared::kFilters && convolution.phases == 1 && tiling.items > tiling.blocks &&
                    steps <= kMostStepSlots && keepers > 0 && waves(keepers) <= kMostWaves * waves(tiling.blocks) &&
                    steps * filter_bytes + (halo ? 2 : kLeastSlots + 1) * patch_bytes <= room;
  if (tiling.resident) {
    tiling.blocks = int(keepers);
    tiling.filter_slots = int(steps);
    tiling.patch_slots = std::min(halo ? 3 : 7, (room - tiling.filter_slots * filter_bytes) / patch_bytes);
  } else if (halo) {
    // A patch that serves few taps is soon used up, so the next must be loaded further ahead.
    const int64_t taps = ceil_div(convolution.taps, convolution.filter.dims[kD] * convolution.phases);
    tiling.patch_slots = int(std::clamp<int64_t>(room / (patch_bytes + taps * filter_bytes), 2, kMostPatchSlots));
    tiling.filter_slots = std::min(kMostStreamedSlots, (room - tiling.patch_slots * patch_bytes) / filter_bytes);
    if (tiling.filter_slots < kLeastSlots) return false;
  } else {
    tiling.patch_slots = tiling.filter_slots = std::min(kMostStreamedSlots, room / (patch_bytes + filter_bytes));
  }
  tiling.staging_bytes = least_staging;
  return true;
}

// Both blocks of a pair must have a tile. Where they share filters, the last may lie past the batch.
bool fill_pairs(Tiling& tiling, const Convolution& convolution, const DeviceFacts& device) {
  if (device.most_cluster < 2) return false;
  // A patch with a halo is small beside the filters that it meets.
  if (tiling.shared == Shared::kPatches)
    return tiling.shape == TileShape::kRun && tiling.plane_vector == 0 && tiling.filter_tiles % 2 == 0;
  int64_t& count = tiling.tiles.count;
  if (count % 2 == 0) return true;
  auto waves = [&](int64_t tiles) { return waves_of(device, tiles * tiling.filter_tiles * convolution.groups); };
  ++count;
  return count > 2 && waves(count) == waves(count - 1) && !(convolution.fusion && convolution.fusion->norm);
}

// A tile drops a tap only if all its pixels meet padding there, and every tile pays for finding that out.
bool gains_from_trimming(const Tiling& tiling, const Convolution& convolution) {
  constexpr double kMostUsefulTaps = 0.98;
  const int64_t rows =
      tiling.shape == TileShape::kRun ? tiling.tiles.pixels / convolution.sizes[2] : tiling.tiles.height;
  return convolution.useful_taps < kMostUsefulTaps &&
         (convolution.sweeps[0].lower < 0 || -convolution.sweeps[1].lower >= rows);
}

// Makes a view one for loads, and returns the channels that fill so many 16-bit words.
int prepare_for_load(TensorView& view, int words) {
  view.rounds_to_tf32 = view.type == DataType::kFloat;
  return 2 * words / element_bytes(view.type);
}

CUtensorMap paired_filter_map(const Tensor& w, const void* data, int words, int filters) {
  const int64_t stride = w.strides[kN];
  TensorView view{w.type,
                  kRank,
                  {w.dims[kC], kPairedRows / 2, 2, ceil_div(w.dims[kN], kPairedRows), w.pixels()},
                  {1, 2 * stride, stride, kPairedRows * stride, w.pixel_stride()}};
  const int channels = prepare_for_load(view, words);
  return tiled_map(view, data, {channels, kPairedRows / 2, 2, filters / kPairedRows, 1});
}

}  // namespace

Refusal refuse_strides(const Problem& problem) {
  for (const Axis& axis : problem.axes)
    if (axis.stride > kMaxPhases && problem.pass == Pass::kBackwardData) return "needs a stride of 8 or less";
  return nullptr;
}

Convolution describe(const Request& request, const Gaps& gaps) {
  Problem problem = request.problem;
  const Alignment& alignment = request.alignment;
  const bool backward = problem.pass == Pass::kBackwardData;
  if (!backward) subsample(problem.x, problem.axes);
  Convolution convolution{backward,
                          backward ? problem.y : problem.x,
                          problem.w,
                          problem.output(),
                          backward ? alignment.y : alignment.x,
                          alignment.w,
                          backward ? alignment.x : alignment.y,
                          problem.groups,
                          backward ? problem.group_filters() : problem.group_channels(),
                          backward ? problem.group_channels() : problem.group_filters()};
  convolution.taps = 1;
  for (int i = kSpatialRank - 1; i >= 0; --i) {
    describe_axis(convolution, i, problem.axes[i], convolution.taps);
    convolution.taps *= problem.axes[i].taps;
  }
  convolution.im2col = Im2col(convolution.sweeps);
  if (request.pooling != nullptr) {
    convolution.pools = true;
    convolution.pooled = request.pooling->pooled;
  }
  if (request.fusion != nullptr) convolution.fusion = *request.fusion;
  if (request.input != nullptr) convolution.input_parts = *request.input;
  convolution.padding.mode = request.padding;
  for (int i = 0; i < kSpatialRank; ++i) {
    const Axis& axis = request.problem.axes[i];
    convolution.padding.after[i] = int(axis.position(axis.output - 1, axis.taps - 1) + 1 - axis.input);
  }
  convolution.epilogue = request.epilogue;
  convolution.gaps = gaps;
  // The kernel multiplies whole slices of channels.
  if (problem.merged_groups > 1 || (problem.groups > 1 && convolution.group_channels % kSlice != 0))
    convolution.plain.emplace(request.problem);
  return convolution;
}

std::vector<TileShape> shapes_of(const Convolution& convolution, bool wants_bands) {
  const Sweep* sweeps = convolution.sweeps;
  std::vector<TileShape> shapes;
  if (convolution.im2col.rank > 0) shapes.push_back(TileShape::kRun);
  if (sweeps[0].stride * sweeps[1].stride * sweeps[2].stride > 1 || sweeps[1].reach * sweeps[2].reach == 1)
    return shapes;
  if (convolution.sizes[1] > 1) shapes.push_back(TileShape::kStrip);
  if (convolution.sizes[1] == 1 || convolution.sizes[2] >= kBlock) shapes.push_back(TileShape::kRow);
  // One band holds all of a small image, which would leave large strips half empty. That counts where runs do badly, as
  // with few filters, or cannot serve.
  const bool suits_bands = convolution.sizes[1] > 1 && band_width(convolution) <= 2 * kStripWidth &&
                           (convolution.group_filters <= kBlock || convolution.repeats_padding());
  if (wants_bands || suits_bands) shapes.push_back(TileShape::kBand);
  return shapes;
}

std::vector<Tiling> tilings_of_any_type(const Convolution& convolution) {
  std::vector<Tiling> tilings;
  for (const TileShape shape : shapes_of(convolution))
    for (const Shared shared : kSharings)
      for (int index = 0; index < int(std::size(kDataTiles)); ++index) {
        const TileSize size = kDataTiles[index];
        if (takes_any_type(size) && (size.filters <= kBlock || convolution.group_filters > kBlock))
          tilings.push_back({index, shape, 0, shared});
      }
  return tilings;
}

std::string name_of(const Tiling& tiling) {
  constexpr const char* kShapes[] = {"run", "strip", "row", "band"};
  constexpr const char* kPairs[] = {"", "_1x2", "_2x1"};  // a cluster's tiles along the pixels and the filters
  const TileSize size = kDataTiles[tiling.size];
  return text(tiling.plane_vector > 0 ? "planes" : kShapes[int(tiling.shape)], "_", size.pixels, "x", size.filters,
              kPairs[int(tiling.shared)]);
}

bool is_short(const Convolution& convolution) {
  constexpr int kShortSteps = 12;
  return convolution.taps * ceil_div(convolution.group_channels, kBlock) <= kShortSteps * convolution.phases;
}

void grow_staging(DataParameters& parameters, const Tiling& tiling, const Convolution& convolution,
                  const DeviceFacts& device, int wanted, int most, int grain) {
  const bool halo = tiling.has_halo();
  auto affordable = [&] {
    const int spare = usable_shared_bytes(device, tiling.quad_bytes()) - parameters.shared_bytes();
    return (parameters.staging_bytes + spare / 2) / grain * grain;
  };
  while (is_short(convolution) && affordable() < wanted && parameters.patch_slots > (halo ? 2 : kLeastSlots)) {
    --parameters.patch_slots;
    if (!halo && !tiling.resident) --parameters.filter_slots;
  }
  parameters.staging_bytes = std::max(parameters.staging_bytes, std::min(affordable(), most));
}

int64_t band_width(const Convolution& convolution) {
  int64_t width = 2 * kStripWidth;
  while (width < convolution.sizes[2] + convolution.sweeps[2].reach - 1) width *= 2;
  return width;
}

bool make_tiling(Tiling& tiling, const Convolution& convolution, const DeviceFacts& device) {
  const TileSize size = kDataTiles[tiling.size];
  const Sweep* sweeps = convolution.sweeps;
  const int band = tiling.shape == TileShape::kBand ? int(band_width(convolution)) : 0;
  if (band > 0 && size.pixels % (convolution.pools ? 2 * band : band) != 0) return false;
  tiling.tiles = PixelTiles(tiling.shape, size.pixels, convolution.input.dims[kN], convolution.sizes, band);
  tiling.filter_tiles = ceil_div(convolution.group_filters, size.filters);
  const int cluster = tiling.shared == Shared::kNothing ? 1 : 2;
  if (cluster > 1 && !fill_pairs(tiling, convolution, device)) return false;
  tiling.items = tiling.tiles.count * tiling.filter_tiles * convolution.groups;
  if (tiling.items > INT32_MAX / 2) return false;
  tiling.blocks = int(std::min<int64_t>(tiling.items, device.multiprocessors / cluster * cluster));
  tiling.patch_bytes = size.pixels * kRowBytes;
  if (tiling.shape != TileShape::kRun) {
    // A band's last columns are not stored, but read on into one more row. Stale NaNs there would start the mending.
    const int64_t width = band > 0 ? band : tiling.tiles.width + sweeps[2].reach - 1,
                  height = tiling.tiles.height + sweeps[1].reach - 1 + int(band > 0 && convolution.plain);
    if (width > kMostBoxSide || height > kMostBoxSide) return false;
    tiling.patch_width = int(width);
    tiling.patch_height = int(height);
    tiling.patch_bytes = int(width * height) * kRowBytes;
  }
  if (!fit_rings(tiling, convolution, device)) return false;
  tiling.trims = !tiling.resident && tiling.shared != Shared::kFilters && gains_from_trimming(tiling, convolution) &&
                 !convolution.repeats_padding();
  return true;
}

DataParameters make_parameters(const Tiling& tiling, const Convolution& convolution) {
  DataParameters parameters{};
  Schedule& schedule = parameters.schedule;
  schedule.tiles = tiling.tiles;
  std::copy_n(convolution.tap_axes, kSpatialRank, schedule.tap_axes);
  schedule.filter_tiles = Divisor(tiling.filter_tiles);
  schedule.groups = Divisor(convolution.groups);
  schedule.tile_filters = kDataTiles[tiling.size].filters;
  schedule.items = int(tiling.items);
  schedule.phases = convolution.phases;
  schedule.shared = tiling.shared;
  schedule.trims = tiling.trims;
  parameters.planes = {nullptr, SmallTensor(tiling.input.tensor), tiling.plane_vector};
  parameters.destination = destination_of(convolution, tiling.shape, false);
  if (convolution.pools) parameters.maxima = destination_of(convolution, tiling.shape, true);
  parameters.output = SmallTensor(convolution.output);
  parameters.pooled = SmallTensor(convolution.pooled);
  parameters.pools = convolution.pools;
  parameters.group_channels = int(convolution.group_channels);
  parameters.group_filters = int(convolution.group_filters);
  parameters.channels = {convolution.group_channels, channel_grain(tiling, convolution)};
  parameters.backward = convolution.backward;
  parameters.resident = tiling.resident;
  parameters.im2col_rank = convolution.im2col.rank;
  parameters.patch_pitch = tiling.patch_width * kRowBytes;
  parameters.patch_pixels = tiling.patch_bytes / kRowBytes;
  parameters.patch_slot_bytes = round_up(tiling.patch_bytes, kSwizzlePeriod);
  parameters.patch_slots = tiling.patch_slots;
  parameters.filter_slots = tiling.filter_slots;
  parameters.staging_bytes = tiling.staging_bytes;
  parameters.has_halo = tiling.has_halo();
  parameters.padding = convolution.padding;
  parameters.gaps = convolution.gaps;
  parameters.gates = convolution.gates();
  parameters.image_pixels = Divisor(convolution.output.pixels());
  parameters.knows_reductions = !schedule.trims && schedule.phases <= kMaxPhases;
  for (int phase = 0; parameters.knows_reductions && phase < schedule.phases; ++phase)
    parameters.reductions[phase] = parameters.reduction_of(schedule.work(0, phase));
  return parameters;
}

CUtensorMap filter_map(const Convolution& convolution, const Tensor& w, const void* data, int channels, int filters,
                       bool is_transposed) {
  const int64_t rows = w.dims[kN] / convolution.groups;
  const TensorView view{w.type,
                        4,
                        {w.dims[kC], w.pixels(), rows, convolution.groups},
                        {1, w.pixel_stride(), w.strides[kN], rows * w.strides[kN]}};
  return tiled_map(view, data, {is_transposed ? filters : channels, 1, is_transposed ? channels : filters, 1});
}

void make_filter_maps(DataParameters& parameters, const Convolution& convolution, const Tensor& w, const void* data) {
  const int tile = parameters.schedule.tile_filters;
  // The mending would look at the sums of rows that are not loaded.
  const int grain = parameters.plain ? tile : parameters.pairs_filters ? kPairedRows : kOctet;
  parameters.filters = {convolution.group_filters, grain, parameters.backward ? kBlock : tile};
  make_maps(parameters.filter_maps, parameters.channels, parameters.filters, [&](int channels, int filters) {
    return parameters.pairs_filters ? paired_filter_map(w, data, channels, filters)
                                    : filter_map(convolution, w, data, channels, filters, parameters.backward);
  });
}

void make_input_maps(DataParameters& parameters, const Tiling& tiling, const Convolution& convolution,
                     const void* data) {
  const bool halo = tiling.shape != TileShape::kRun;
  TensorView view = channels_last_view(tiling.input.tensor, halo ? kRank : convolution.im2col.rank);
  parameters.channels.make_maps(parameters.input_maps, [&](int words) {
    const int channels = prepare_for_load(view, words);
    return halo ? tiled_map(view, data, {channels, tiling.patch_width, tiling.patch_height, 1, 1})
                : im2col_map(view, data, convolution.im2col.traversal, channels, tiling.tiles.pixels);
  });
}

CUtensorMap chunk_map(const Tiling& tiling, const Convolution& convolution, Tensor tensor, const void* data) {
  for (int i = 0; i < kSpatialRank; ++i) {
    const int stride = convolution.tap_axes[i].output_stride;
    tensor.dims[kC] += (convolution.tap_axes[i].phases.value - 1) * tensor.strides[kD + i];
    tensor.dims[kD + i] = convolution.sizes[i];
    tensor.strides[kD + i] *= stride;
  }
  if (walks_rows(convolution, tiling.shape))
    return im2col_map(channels_last_view(tensor), data, {}, kBlock, kStoreColumns);
  return output_map(tiling, tensor, data, kBlock, kStoreColumns);
}

CUtensorMap output_map(const Tiling& tiling, const Tensor& tensor, const void* data, int channels, int pixels) {
  TensorView view = tiling.shape == TileShape::kRun ? flat_view(tensor) : channels_last_view(tensor);
  view.swizzle_bytes = channels * element_bytes(tensor.type);
  const int width = tiling.shape == TileShape::kRun ? pixels : std::min(tiling.tiles.width, pixels);
  return tiled_map(view, data, {channels, width, pixels / width, 1, 1});
}

}  // namespace convprim::wgmma_shared
