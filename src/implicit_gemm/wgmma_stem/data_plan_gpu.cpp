// Plans for the passes that write the wide tensor, or its maxima.
#include <algorithm>
#include <tuple>

#include "core/error.h"
#include "gpu/derived_filter.h"
#include "implicit_gemm/wgmma_stem/tiles.h"

namespace convprim::wgmma_stem {
namespace {

// As for_each_tile, for strips of pooling windows, whose heights count those.
template <class Visit>
void for_each_strip(DataArguments& arguments, int64_t batch, const Visit& visit) {
  Geometry& geometry = arguments.geometry;
  const int windows = 4 * pooled_columns_of_warp(geometry.shared_columns);
  geometry.across = Divisor(ceil_div(arguments.pooled_columns, windows));
  set_tile_width(geometry, 2 * windows + geometry.shared_columns);
  for (const int height : kHeights)
    if (height > arguments.pooled_rows ||
        !set_tile_height(geometry, batch, 2 * height + geometry.shared_rows, ceil_div(arguments.pooled_rows, height)) ||
        !visit())
      break;
}

// As has_runs_of_pixels, for tiles of whole rows, whose vectors may go on into the next row.
bool has_runs_across_rows(const Geometry& geometry, int run) {
  const int width = geometry.columns.wide;
  return geometry.columns.wide_stride == 1 && geometry.across.value == 1 && geometry.rows.wide_stride == width &&
         (geometry.wide_image | geometry.wide_channel | geometry.depth.wide_stride | geometry.tile_rows * width |
          geometry.rows.wide * width) %
                 run ==
             0;
}

int store_bytes_of(const Geometry& geometry, int bytes, int alignment) {
  if (alignment == kVectorBytes && has_runs_of_filters(geometry, kVectorBytes / bytes)) return 0;
  for (const int vector : {kVectorBytes, 4})
    if (alignment >= vector &&
        (has_runs_of_pixels(geometry, vector / bytes) || has_runs_across_rows(geometry, vector / bytes)))
      return vector;
  return bytes;
}

bool has_rows_of_vectors(const Geometry& geometry) {
  const int channels = geometry.channels.value;
  return (channels == 1 || geometry.narrow_channel == 1) && geometry.columns.narrow_stride == channels &&
         (geometry.narrow_image | geometry.depth.narrow_stride | geometry.rows.narrow_stride |
          geometry.columns.narrow * channels) %
                 (kVectorBytes / 2) ==
             0;
}

// The wide tensor gets the strides of the maxima.
Refusal add_pooling(DataArguments& arguments, const Request& request) {
  const auto& [pooling, pooled, keeps_order] = *request.pooling;
  const Axis &rows = pooling.axes[1], &columns = pooling.axes[2];
  auto suits = [](const Axis& axis) {
    return (axis.taps == 2 || axis.taps == 3) && (axis.stride == 2 || axis.output == 1) && axis.dilation == 1 &&
           axis.pad < axis.taps;
  };
  if (pooling.mode != PoolingMode::kMax || !pooling.axes[0].is_pointwise() || !suits(rows) || !suits(columns) ||
      !keeps_order)
    return "fuses only max pooling by 2 or 3 at a stride of 2, with no residual and no activation but a ReLU";
  constexpr Refusal kOtherTensor = "pools only into aligned channels-last tensors of 16 bits";
  if (element_bytes(pooled.type) != 2 || pooled.span() > INT32_MAX || request.alignment.y < kVectorBytes)
    return kOtherTensor;
  Geometry& geometry = arguments.geometry;
  geometry.wide_image = int(pooled.strides[kN]);
  geometry.wide_channel = int(pooled.strides[kC]);
  geometry.depth.wide_stride = int(pooled.strides[kD]);
  geometry.rows.wide_stride = int(pooled.strides[kH]);
  geometry.columns.wide_stride = int(pooled.strides[kW]);
  geometry.first_row = -int(rows.pad);
  geometry.first_column = -int(columns.pad);
  geometry.shared_rows = int(rows.taps) - 2;
  geometry.shared_columns = int(columns.taps) - 2;
  arguments.pooled_rows = int(rows.output);
  arguments.pooled_columns = int(columns.output);
  return has_runs_of_filters(geometry, kVectorBytes / 2) ? nullptr : kOtherTensor;
}

DataArguments data_arguments(const Request& request) {
  const Problem& problem = request.problem;
  const bool is_mirrored = problem.pass == Pass::kBackwardData;
  const int bytes = operand_bytes(problem);
  DataArguments arguments{geometry_of(problem, is_mirrored)};
  Geometry& geometry = arguments.geometry;
  geometry.partner = int(bytes == 2 && geometry.columns.stride * geometry.channels.value % 2 != 0);
  geometry.element_step = geometry.partner > 0 ? 4 : bytes;
  if (geometry.element_step == 2) {
    geometry.skew = geometry.columns.pad * geometry.channels.value % 2;
    geometry.copies_vectors = has_rows_of_vectors(geometry) && request.alignment.input(problem.pass) == kVectorBytes;
  }
  arguments.row_words = ceil_div((geometry.skew + geometry.window_run()) * bytes, 4);
  arguments.steps = 2 * ceil_div(geometry.window_rows() * arguments.row_words, 16);
  arguments.w_filter = int(problem.w.strides[is_mirrored ? kC : kN]);
  arguments.w_channel = int(problem.w.strides[is_mirrored ? kN : kC]);
  for (int axis = 0; axis < kSpatialRank; ++axis) {
    const int stride = int(problem.w.strides[kD + axis]);
    arguments.w_taps[axis] = is_mirrored ? -stride : stride;
    if (is_mirrored) arguments.w_origin += int(problem.axes[axis].taps - 1) * stride;
  }
  return arguments;
}

void offer_data(const Request& request, DataArguments arguments, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const int bytes = operand_bytes(problem);
  arguments.slices = Divisor(ceil_div(arguments.geometry.filters, arguments.block_filters));
  DataArguments best = arguments;
  double time = INFINITY;
  const bool pools = request.pooling != nullptr;
  auto consider = [&] {
    arguments.store_bytes = store_bytes_of(arguments.geometry, bytes, request.alignment.output(problem.pass));
    arguments.staging_pitch = arguments.store_bytes > 0 ? kWgmmaRows * bytes + kVectorBytes : 0;
    arguments.groups =
        std::min((request.device.shared_bytes - arguments.group_start(0)) / arguments.group_bytes(), kDataGroups);
    if (arguments.groups < 1) return false;
    arguments.shares = std::clamp(request.device.multiprocessors / arguments.slices.value, 1, arguments.geometry.tiles);
    if (const double own = microseconds(request, arguments); own < time)
      std::tie(time, best) = std::pair(own, arguments);
    return true;
  };
  pools ? for_each_strip(arguments, problem.batch(), consider)
        : for_each_tile(arguments.geometry, problem.batch(), 1, consider);
  WorkspaceLayout layout;
  const DerivedFilter filter(request, size_t(best.slices.value) * best.filter_bytes(), layout);
  if (std::isinf(time)) return;
  plans.push_back({text(pools ? "pooled_" : "", kWgmmaRows, "x", best.block_filters),
                   time + (filter.is_prepared() ? 0 : kPackMicroseconds), layout.bytes(), layout.bytes()});
  auto pack = [best, problem](const Buffers& buffers, char* to, Context& context) {
    if (problem.is_quantized()) return pack_8bit_filter(context, problem, best, buffers.w, to);
    pack_filter(context, problem.type(), best, buffers.w, to);
  };
  auto run = [best, pools, problem](const Buffers& buffers, char* packed, Context& context) {
    DataArguments call = best;
    call.narrow = buffers.input(problem.pass);
    call.filter = packed;
    call.wide = buffers.output(problem.pass);
    if (problem.is_quantized()) return launch_8bit(context, problem, call, quantized::Target(problem, buffers));
    call.epilogue = buffers.epilogue.as<float>();
    (pools ? launch_pooled : launch_data)(context, problem.type(), call);
  };
  filter.attach(plans.back(), pack, run);
}

}  // namespace

Refusal plan_data(const Request& request, std::vector<Plan>& plans) {
  DataArguments arguments = data_arguments(request);
  if (const Refusal refusal = request.pooling != nullptr ? add_pooling(arguments, request) : nullptr) return refusal;
  const int filters = round_up(arguments.geometry.filters, kRoundFilters);
  const size_t earlier = plans.size();
  const int most = request.problem.is_quantized() ? kMost8BitFilters
                   : request.pooling != nullptr   ? kMostPooledFilters
                                                  : kMostDataFilters;
  // A narrower slice is for a filter that leaves no room for enough patches.
  for (arguments.block_filters = most; arguments.block_filters > 0; arguments.block_filters -= kRoundFilters) {
    if (4 * round_up(filters, arguments.block_filters) > 5 * filters) continue;
    offer_data(request, arguments, plans);
    if (plans.size() > earlier && 2 * arguments.filter_bytes() < request.device.shared_bytes) break;
  }
  return plans.size() > earlier ? nullptr : kNoRoom;
}

}  // namespace convprim::wgmma_stem
