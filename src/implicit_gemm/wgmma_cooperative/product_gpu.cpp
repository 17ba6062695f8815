// A request as the cooperative kernel sees it, whatever the tiling.
#include <numeric>

#include "gpu/planes.h"
#include "implicit_gemm/wgmma_cooperative/tiling.h"

namespace convprim::wgmma_cooperative {
namespace {

// So many channels and their largest shift, in whole vectors.
int with_shifts(int64_t channels) {
  return int(round_up(channels + kOctet - std::gcd<int64_t>(channels, kOctet), kOctet));
}

}  // namespace

Product::Product(const Request& request)
    : MatrixPass(request), w(convolution.filter), discards(pays_to_discard(request.problem, request.device)) {
  const Problem& problem = request.problem;
  const Alignment& alignment = request.alignment;
  if (problem.is_pointwise() && has_plane_vectors(problem.x, alignment.x) &&
      has_plane_vectors(problem.y, alignment.y)) {
    take_planes(request);
  } else {
    if (problem.is_pointwise() && wgmma_shared::has_flat_batch(convolution.input)) feed = Feed::kFlat;
    refusal = tap_stride < 0 ? "cannot take a flipped filter"
                             : check_tensors(request, kVectorBytes / element_bytes(result().type));
    if (refusal != nullptr && feed == Feed::kFlat && (problem.channels() | problem.filters()) % kOctet != 0)
      take_residues(request);
  }
  if (element_bytes(problem.type()) > 2 && (feed != Feed::kPlanes || !is_gradient()))
    refusal = "takes floats only in backward-filter of a 1x1 layer with aligned planes";
  list_phases();
}

void Product::take_planes(const Request& request) {
  constexpr int64_t kMostBoxes = (1 << 30) / kBlock;
  const Problem& problem = request.problem;
  feed = Feed::kPlanes;
  image_boxes = int(ceil_div(problem.x.pixels() * element_bytes(problem.type()), kRowBytes));
  const int64_t boxes = problem.batch() * image_boxes;
  if (is_gradient()) steps = int(boxes);
  if (!is_gradient()) rows = int(boxes * kBlock);
  const bool suits_w = w.has_runs(kC, kVectorBytes / element_bytes(w.type)) && request.alignment.w == kVectorBytes &&
                       (w.strides[kN] > 0 || w.dims[kN] == 1);
  refusal = !suits_w             ? "needs the filter's channels in aligned vectors"
            : boxes > kMostBoxes ? "needs larger planes for so many images"
                                 : nullptr;
}

void Product::take_residues(const Request& request) {
  constexpr int64_t kMostShiftedElements = 1 << 26;
  const Problem& problem = request.problem;
  const int count = int(kOctet / std::gcd<int64_t>(kOctet, std::gcd(problem.channels(), problem.filters())));
  const int64_t pixels = problem.batch() * problem.x.pixels();
  refusal = "needs a ragged layer's tensors packed channels last, in whole vectors, and its filter not huge";
  if (!problem.x.is_packed(Layout::kChannelsLast) || !problem.y.is_packed(Layout::kChannelsLast) ||
      std::min(request.alignment.x, request.alignment.y) < kVectorBytes || pixels % count != 0 ||
      w.elements() * count > kMostShiftedElements)
    return;
  refusal = nullptr;
  residues = count;
  columns = with_shifts(columns);
  if (is_gradient()) {
    rows = with_shifts(rows);
    steps = int(ceil_div(pixels / count, kBlock));
    row_stride = int(problem.channels());
    return;
  }
  rows /= count;
  convolution.group_channels = with_shifts(convolution.group_channels);
  tap_stride = int(result().dims[kC]);
  row_stride = count * tap_stride;
  w = Tensor{w.type, {with_shifts(problem.filters()), with_shifts(problem.channels()), 1, 1, count}}.packed(
      Layout::kChannelsLast);
}

void Product::list_phases() {
  const int64_t summed = round_up(convolution.group_channels, wgmma_shared::kSlice);
  for (int index = 0; index < convolution.phases; ++index) {
    Phase phase{};
    for (int i = kSpatialRank - 1, rest = index; i >= 0; --i)
      phase.first[i] = convolution.tap_axes[i].phases.peel(rest);
    phase.windows = windows_of_phase(phase.first);
    int taps = 1;
    for (const wgmma_shared::WindowAxis& axis : phase.windows.axes) taps *= axis.taps.value;
    phase.steps = is_gradient() ? steps : taps * int(ceil_div(summed, kBlock));
    phase.whole_steps = taps * int(summed / kBlock);
    phases.push_back(phase);
  }
  std::stable_sort(phases.begin(), phases.end(), [](const Phase& a, const Phase& b) { return a.steps > b.steps; });
  steps = phases[0].steps;
}

}  // namespace convprim::wgmma_cooperative
