// The solvers on the mma.sync kernel: large tiles for any card from sm_80 on, small ones in Hopper's clusters, and one
// for half on Turing.
#include <utility>

#include "core/compose.h"
#include "core/error.h"
#include "core/subsample.h"
#include "gpu/split_k.h"
#include "implicit_gemm/mma_sync/kernels.h"
#include "implicit_gemm/mma_sync/model.h"
#include "transform/short_planes.h"
#include "transform/transform.h"

namespace convprim::mma_sync {
namespace {

// Tensor-core instructions to a slice of the depth.
int products_of(const Problem& problem) {
  return problem.type() == DataType::kFloat && problem.math != Math::kTf32 ? 2 : 1;
}

SumTarget target_of(const Problem& problem, const Buffers& buffers) {
  // Only split floats need mending, where they overflow.
  const PlainSum plain = products_of(problem) == 2 ? PlainSum(problem).on(buffers) : PlainSum{};
  return {buffers.output(problem.pass), buffers.epilogue, plain};
}

// The steady loop needs enough steps to fill its ring.
Loop loop_of(const Problem& problem, const Shape& shape, const Tile& tile) {
  constexpr int kLeastSteps = 4;
  const bool is_deep = ceil_div(shape.depth * element_bytes(problem.type()), tile.step_bytes) >= kLeastSteps;
  return tile.has_steady_loop(products_of(problem)) && is_deep ? shape.steady_loop : Loop::kGeneral;
}

Plan plan_alone(const Request& request, const Shape& shape, int index) {
  constexpr int kLeastSplitSteps = 4, kMostWaves = 4;
  const Problem& problem = request.problem;
  const Tile& tile = kTiles[index];
  const int bytes = element_bytes(problem.type());
  const Loop loop = loop_of(problem, shape, tile);
  const int resident = std::min(tile.resident, request.device.shared_bytes / tile.shared_bytes(bytes, loop));
  const KernelFacts facts{tile, resident, products_of(problem)};
  auto split_of = [&](const Division& division) {
    return SplitK(problem.output(), problem.output().nearest_layout(), division.splits);
  };

  // The best of the splits that fill whole waves.
  Plan plan{"", INFINITY};
  Division division{tile.rows, tile.columns, 1, 1, loop};
  for (int waves = 1, tried = 0; waves <= kMostWaves; ++waves) {
    Division other = division;
    other.splits =
        int(splits_that_fill(request, shape.tiles(other), int64_t(waves) * resident * request.device.multiprocessors,
                             shape.depth, kLeastSplitSteps * tile.step_bytes / bytes));
    if (std::exchange(tried, other.splits) == other.splits) continue;
    Plan candidate{"", microseconds(request, shape, other, facts)};
    split_of(other).charge(candidate, request.device);
    if (candidate.microseconds >= plan.microseconds) continue;
    plan = candidate;
    division = other;
  }
  plan.variant = text(tile.rows, "x", tile.columns);
  const SplitK split = split_of(division);
  plan.run = [split, how = Launch{problem, index, division, shape.launches}](const Buffers& buffers, Context& context) {
    const auto launch = how.tile == kTuringTile ? launch_on_turing : launch_alone;
    split.run(context, target_of(how.problem, buffers), buffers.workspace,
              [&](const SumTarget& target) { launch(context, how, buffers, target); });
  };
  return plan;
}

Refusal plan_in_place(const Request& request, std::vector<Plan>& plans) {
  Shape shape;
  if (const Refusal refusal = examine(request, shape)) return refusal;
  for (int index = 0; index < kTuringTile; ++index) {
    const Tile& tile = kTiles[index];
    if (tile.is_for_clusters() || !tile.serves(products_of(request.problem))) continue;
    if (tile.needs_vectors() && shape.steady_loop == Loop::kGeneral) continue;
    if (tile.shared_bytes(2) <= request.device.shared_bytes) plans.push_back(plan_alone(request, shape, index));
  }
  return nullptr;
}

Tensor with_filters_last(Tensor w) {
  std::swap(w.dims[kN], w.dims[kC]);
  w = w.packed(Layout::kChannelsLast);
  std::swap(w.dims[kN], w.dims[kC]);
  std::swap(w.strides[kN], w.strides[kC]);
  return w;
}

// The kernel is fastest where channels lie last, and where the filter lies along the depth. It copies other tensors
// element by element, unless the filter has one tap and the planes are whole vectors. Copies in the workspace may then
// cost less than they save.
void plan_staged(const Request& request, bool stages_data, std::vector<Plan>& plans) {
  // The shares are of the time that its bytes take. A copy moves vectors, or tiles of single elements.
  constexpr double kCopyShare = 1.89, kSkippingShare = 2.16, kGradientShare = 3.09;
  constexpr double kCopyMicroseconds = 1.42, kTileMicroseconds = 2.73;
  struct Copy {
    Tensor from, to;
    void* Buffers::*data;
    size_t at;
  };
  Problem problem = request.problem;
  if (problem.pass != Pass::kBackwardData) subsample(problem.x, problem.axes);
  Alignment alignment = request.alignment;
  StepCosts costs;
  std::vector<Copy> copies;
  std::optional<Copy> gradient;
  // The copy may have more filters or channels than the tensor.
  auto place = [&](Tensor& tensor, const Tensor& to, void* Buffers::*data, int& aligned) {
    // Skipped pixels of a row are read all the same.
    const int64_t skipped = std::clamp<int64_t>(tensor.pixel_stride(), 1, kOctet) - 1;
    const bool is_quick = data == &Buffers::w || (skipped == 0 && transposes_vectors(tensor));
    const double share =
        &tensor == &problem.output() ? kGradientShare : kCopyShare + (is_quick ? 0 : kSkippingShare * double(skipped));
    costs.microseconds +=
        (is_quick ? kCopyMicroseconds : kTileMicroseconds) + share * double(to.bytes()) / request.device.bytes_per_us;
    aligned = kVectorBytes;
    Copy copy{std::exchange(tensor, to), to, data, costs.workspace.add(to.bytes())};
    std::copy_n(copy.from.dims, kRank, copy.to.dims);
    return copy;
  };
  // In backward-filter channels are filled up to whole vectors. Whatever lies there reaches only sums that are dropped.
  const bool fills = problem.pass == Pass::kBackwardFilter && problem.groups == 1 && products_of(problem) == 1;
  auto stage = [&](Tensor& tensor, void* Buffers::*data, int& aligned) {
    if (!stages_data || &tensor == &problem.output() || tensor.has_unit_stride(kC)) return;
    Tensor to = tensor;
    if (fills && to.dims[kC] > kOctet) to.dims[kC] = round_up(to.dims[kC], kVectorBytes / element_bytes(to.type));
    copies.push_back(place(tensor, to.packed(Layout::kChannelsLast), data, aligned));
  };
  stage(problem.x, &Buffers::x, alignment.x);
  stage(problem.y, &Buffers::y, alignment.y);
  Tensor& w = problem.w;
  if (problem.pass != Pass::kBackwardFilter) {
    // A filter whose vectors lie across the depth slows the loop by less than its copy takes, unless pixels are many.
    constexpr int64_t kFewPixels = 8192;
    const bool forward = problem.pass == Pass::kForward;
    const bool serves = !copies.empty() && w.has_runs(forward ? kN : kC, kVectorBytes / element_bytes(w.type)) &&
                        problem.batch() * problem.y.pixels() < kFewPixels;
    if (!serves && forward) stage(w, &Buffers::w, alignment.w);
    if (!serves && !forward && !w.has_unit_stride(kN))
      copies.push_back(place(w, with_filters_last(w), &Buffers::w, alignment.w));
  } else if (!copies.empty()) {
    Tensor sums{DataType::kFloat, {problem.filters(), problem.channels() / problem.groups}};
    std::copy_n(w.dims + kD, kSpatialRank, sums.dims + kD);
    // The rows of a channels-first dw would lie apart in the kernel's store.
    if (sums.elements() > w.elements() || (w.nearest_layout() != Layout::kChannelsLast && problem.taps() > 1))
      gradient = place(w, sums.packed(Layout::kChannelsLast), &Buffers::w, alignment.w);
  }
  Request inner = costs.inner(request, problem);
  inner.alignment = alignment;
  const size_t first = plans.size();
  if (copies.empty() || inner.microseconds_to_beat <= 0 || !problem.fits_32_bits()) return;
  if (plan_in_place(inner, plans) != nullptr) return;
  for (size_t i = first; i < plans.size(); ++i) plans[i].variant += "_staged";
  compose(plans, first, costs, [=](const Buffers& given, Buffers& step, const RunPlan& run, Context& context) {
    for (const Copy& copy : copies)
      convert(context, copy.from, given.*copy.data, copy.to, step.*copy.data = given.workspace + copy.at);
    if (!gradient) return run(step, context);
    step.w = given.workspace + gradient->at;
    step.epilogue = {};
    run(step, context);
    convert(context, gradient->to, step.w, gradient->from, given.w, given.epilogue.alpha, given.epilogue.beta);
  });
}

Refusal plan_large_tiles(const Request& request, std::vector<Plan>& plans) {
  const Refusal refusal = plan_in_place(request, plans);
  const Problem& problem = request.problem;
  const bool has_vectors =
      problem.is_pointwise() && problem.x.pixels() * element_bytes(problem.type()) % kVectorBytes == 0;
  if (refusal == nullptr) plan_staged(request, !has_vectors, plans);
  return refusal;
}

Refusal plan_turing(const Request& request, std::vector<Plan>& plans) {
  if (request.problem.type() != DataType::kHalf) return "needs half data";
  Shape shape;
  if (const Refusal refusal = examine(request, shape)) return refusal;
  plans.push_back(plan_alone(request, shape, kTuringTile));
  return nullptr;
}

// These plans need no workspace, so each lowers the time to beat.
void offer_clusters(Request& request, const Shape& shape, int index, std::vector<Plan>& plans) {
  // A split is worth planning only while the card has room for more blocks and each keeps some depth.
  constexpr int kMostBlocks = 400, kLeastBlocks = 48, kLeastDepth = 32, kShallow = 256;
  const Tile& tile = kTiles[index];
  const int most_cluster = std::min(kMostCluster, request.device.most_cluster);
  for (int cluster : {1, 2, 3, 4, 6, kMostCluster}) {
    if (cluster > most_cluster) break;
    const Division division{tile.rows, tile.columns, cluster};
    const int64_t blocks = shape.tiles(division) * cluster;
    if (cluster > 1 && (blocks > kMostBlocks || shape.depth < int64_t(cluster) * kLeastDepth)) continue;
    if (blocks < kLeastBlocks && cluster < kMostCluster && shape.depth > kShallow) continue;
    const double time = microseconds(request, shape, division, {tile, tile.resident, products_of(request.problem)});
    if (time > request.microseconds_to_beat) continue;
    if (std::isfinite(request.microseconds_to_beat)) request.microseconds_to_beat = time;
    Plan& plan = plans.emplace_back(Plan{text(tile.rows, "x", tile.columns, "x", cluster, "s", tile.stages), time});
    plan.run = [how = Launch{request.problem, index, division, shape.launches}](const Buffers& buffers,
                                                                                Context& context) {
      launch_in_clusters(context, how, buffers, target_of(how.problem, buffers));
    };
  }
}

Refusal plan_small_tiles(const Request& given, std::vector<Plan>& plans) {
  Request request = given;
  Shape shape;
  if (const Refusal refusal = examine(request, shape)) return refusal;
  for (int index = 0; index < kTileCount; ++index)
    if (kTiles[index].is_for_clusters()) offer_clusters(request, shape, index, plans);
  return nullptr;
}

constexpr unsigned kNeeds = kNoDouble | kNoStrictMath | kShortOffsets;
const Registration kLarge({"implicit_gemm.ampere", Algorithm::kImplicitGemm, Processor::kGpu, plan_large_tiles,
                           kSm80 | kNeeds});
const Registration kOnTuring({"implicit_gemm.turing", Algorithm::kImplicitGemm, Processor::kGpu, plan_turing,
                              kTuring | kNeeds});
const Registration kSmall({"implicit_gemm.cluster", Algorithm::kImplicitGemm, Processor::kGpu, plan_small_tiles,
                           kHopper | kNeeds});

}  // namespace
}  // namespace convprim::mma_sync
