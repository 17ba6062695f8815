// The GPU solver for depthwise and few-channel filters. Only the filter's spectrum goes through the workspace: a block
// transforms its tiles, multiplies them and transforms them back without their leaving shared memory.
#include "fft/chunks.h"
#include "fft/kernels.h"
#include "gpu/derived_filter.h"
#include "plain/repair.h"

namespace convprim::fft {
namespace {

constexpr double kAmpleBytes = 256e6;

int width_of(const Extent& size) { return int(std::max(size.n, size.k)); }

bool is_prepared(const Request& request, const Choice& choice) {
  return DerivedFilter::can_prepare(request) && choice.chunk.groups == choice.tiling.extent.groups;
}

// Chunks are whole groups.
Choice choose(const Request& request, const Tiling& tiling, const TileShape& shape, const TileShape& filter_shape) {
  const Problem& problem = request.problem;
  const Extent& whole = tiling.extent;
  const double group_bytes = double(whole.n * whole.k) * Spectrum::size_for(tiling.points(), false) * 8,
               group_planes = double(whole.m) * width_of(whole);
  const double most_groups =
      std::min(std::min(double(request.workspace_limit), kAmpleBytes) / group_bytes, kMostPlanes / group_planes);
  const int64_t chunks = ceil_div(whole.groups, std::max<int64_t>(int64_t(most_groups), 1));
  Choice choice{tiling, whole};
  choice.chunk.groups = ceil_div(whole.groups, chunks);
  const auto groups = double(choice.chunk.groups);
  choice.workspace = groups * group_bytes;
  choice.least_workspace = group_bytes;
  auto moved = [&](const Tensor& tensor) {
    // With channels last, a block uses only its own group's part of each sector.
    return double(tensor.elements()) * (tensor.nearest_layout() == Layout::kChannelsLast
                                            ? std::max(64 / width_of(whole), 4)
                                            : element_bytes(tensor.type));
  };
  const double bytes = (moved(problem.x) + moved(problem.y)) / double(chunks);
  const double filter = tile_microseconds(filter_shape, request.device, groups * double(whole.n * whole.k),
                                          shape.stages, choice.workspace);
  choice.microseconds =
      double(chunks) * ((is_prepared(request, choice) ? 0 : filter) +
                        tile_microseconds(shape, request.device, groups * group_planes, 2 * shape.stages + 1, bytes));
  return choice;
}

Refusal plan(const Request& whole, std::vector<Plan>& plans) {
  const Problem& problem = whole.problem;
  const Repair repair(problem);
  const Request request = repair.rest_of(whole);
  const Lowering lowering(problem);
  if (std::max(lowering.channels, lowering.filters) > kMostFusedChannels)
    return "needs groups of at most 4 filters and 4 channels, counting each phase of a stride";
  if (const Refusal refusal = refuse_tiles(request, lowering)) return refusal;

  auto shape_of = [&](const Tiling& tiling, int unit) {
    return TileShape(lowering, tiling, request.device, false, unit);
  };
  std::vector<Choice> choices;
  for (const Tiling& tiling : shared_tilings(request, lowering)) {
    const TileShape shape = shape_of(tiling, width_of(tiling.extent));
    if (shape.planes == 0) break;
    if (tiling.extent.m * width_of(tiling.extent) <= kMostPlanes)
      choices.push_back(choose(request, tiling, shape, shape_of(tiling, 1)));
  }
  keep_best(choices, request.workspace_limit);
  for (const Choice& choice : choices) {
    const TileShape shape = shape_of(choice.tiling, width_of(choice.chunk)), filter_shape = shape_of(choice.tiling, 1);
    // With no marks it only transforms the filter.
    auto run_chunks = [problem, lowering, choice, shape, filter_shape](const Buffers& buffers, const Marks& marks,
                                                                       char* spectra, bool transforms,
                                                                       Context& context) {
      const Operands operands(problem, lowering, choice.tiling, buffers, marks);
      const bool multiplies = marks.words != nullptr;
      Extent size = choice.chunk;
      for (int64_t first = 0; first < lowering.groups; first += size.groups) {
        size.groups = std::min(size.groups, lowering.groups - first);
        const Spectrum kernel(spectra, {int(first), 0, 0, int(size.groups), int(size.n), int(size.k)},
                              choice.tiling.points(), false);
        if (transforms) {
          TileProgram program = forward_program(filter_shape, operands.kernel, kernel);
          program.is_independent = multiplies && first == 0;
          run_tile_program(context, program);
        }
        if (multiplies) run_tile_program(context, fused_program(shape, operands, int(first), size, kernel));
      }
    };
    auto run = [repair, run_chunks](const Buffers& buffers, char* prepared, Context& context) {
      repair.run(context, buffers, [&](const Buffers& rest, const Marks& marks) {
        run_chunks(rest, marks, prepared != nullptr ? prepared : rest.workspace, prepared == nullptr, context);
      });
    };
    if (is_prepared(request, choice)) {
      auto prepare = [run_chunks](const Buffers& buffers, char* to, Context& context) {
        run_chunks(buffers, {}, to, true, context);
      };
      plans.push_back({"", choice.microseconds});
      DerivedFilter(problem.w, size_t(choice.workspace)).attach(plans.back(), prepare, run);
    } else {
      plans.push_back({"", choice.microseconds, size_t(choice.workspace), size_t(choice.least_workspace),
                       [run](const Buffers& buffers, Context& context) { run(buffers, nullptr, context); }});
    }
    repair.charge(plans.back());
  }
  return choices.empty() ? kTooLargeForShared : nullptr;
}

const Registration kRegistration({"fft.fused", Algorithm::kFft, Processor::kGpu, plan, kDataPass | kTileNeeds});

}  // namespace
}  // namespace convprim::fft
