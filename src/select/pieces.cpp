#include "select/pieces.h"

#include <memory>

#include "select/cut.h"
#include "transform/transform.h"

namespace convprim {
namespace {

constexpr int64_t kPieceElements = int64_t(1) << 30;  // half the range, which leaves room for the overhang of tiles
constexpr size_t kMostPieces = 1024;                  // more than any card's memory holds

// A piece's share of x or y. One image in channels-first order still spans the whole tensor, however few of its rows
// are taken, so such a share passes through a packed copy in the workspace.
struct Share {
  Tensor tensor;
  int64_t offset = 0;  // in bytes

  bool is_staged() const { return tensor.span() > kPieceElements; }
  Tensor for_kernel() const { return is_staged() ? tensor.packed(tensor.nearest_layout()) : tensor; }
  size_t staged_bytes() const { return is_staged() ? round_up(tensor.bytes(), kWorkspaceAlignment) : 0; }
  int alignment(int of_whole) const {
    const int64_t bits = is_staged() ? kVectorBytes : offset | of_whole;
    return int(bits & -bits);
  }
  void narrow(int dim, int64_t first, int64_t size) {
    offset += first * tensor.strides[dim] * element_bytes(tensor.type);
    tensor.dims[dim] = size;
    if (size == 1) tensor.strides[dim] = 0;
  }
};

struct Piece {
  Share x, y;
  Axis axes[kSpatialRank];
  Plan plan;

  size_t staged_bytes() const { return x.staged_bytes() + y.staged_bytes(); }
};

// Cuts the batch, and then a single image from its outermost axis inwards. False if that cannot be done.
bool cut(const Piece& whole, Pass pass, int dim, std::vector<Piece>& pieces) {
  const Tensor &x = whole.x.tensor, &y = whole.y.tensor;
  int64_t size = std::max(x.elements(), y.elements());
  if (x.dims[kN] > 1) size = std::max({size, x.span(), y.span()});
  if (size <= kPieceElements) {
    pieces.push_back(whole);
    return pieces.size() <= kMostPieces;
  }
  if (dim > kW) return false;
  const int next = dim == kN ? kD : dim + 1;
  // The margin is for the rows that neighbours share.
  const int64_t length = y.dims[dim], most = std::max<int64_t>(1, length / ceil_div(size + size / 8, kPieceElements));
  const int64_t step = ceil_div(length, ceil_div(length, most));
  for (int64_t first = 0; first < length; first += step) {
    const int64_t end = std::min(first + step, length);
    Piece piece = whole;
    if (dim == kN) {
      piece.x.narrow(kN, first, end - first);
      piece.y.narrow(kN, first, end - first);
    } else {
      const std::optional<AxisPart> part = cut_axis(whole.axes[dim - kD], pass, first, end);
      if (!part) return false;
      piece.axes[dim - kD] = part->axis;
      piece.x.narrow(dim, part->first_input, part->axis.input);
      piece.y.narrow(dim, part->first_output, part->axis.output);
    }
    if (!cut(piece, pass, piece.x.tensor.dims[kN] > 1 ? kN : next, pieces)) return false;
  }
  return true;
}

// A 16-bit dw is rounded once, so its pieces are summed in float, in the workspace.
bool sums_apart(const Problem& problem) {
  return problem.pass == Pass::kBackwardFilter && element_bytes(problem.w.type) == 2;
}

Tensor filter_for_kernel(const Problem& problem) {
  if (!sums_apart(problem)) return problem.w;
  Tensor sums = problem.w.packed(problem.x.nearest_layout());
  sums.type = DataType::kFloat;
  return sums;
}

size_t sums_bytes(const Problem& problem) {
  return sums_apart(problem) ? round_up(filter_for_kernel(problem).bytes(), kWorkspaceAlignment) : 0;
}

// Gives the piece the solver's fastest plan that fits, or else its smallest.
Refusal plan_piece(const Solver& solver, const Request& request, Piece& piece) {
  Problem problem = request.problem;
  const size_t set_aside = sums_bytes(problem) + piece.staged_bytes();
  const Alignment alignment{piece.x.alignment(request.alignment.x),
                            sums_apart(problem) ? kVectorBytes : request.alignment.w,
                            piece.y.alignment(request.alignment.y)};
  problem.w = filter_for_kernel(problem);
  problem.x = piece.x.for_kernel();
  problem.y = piece.y.for_kernel();
  std::copy_n(piece.axes, kSpatialRank, problem.axes);
  const size_t limit = request.workspace_limit - std::min(request.workspace_limit, set_aside);
  std::vector<Plan> plans;
  const Refusal refusal = solver.plan({problem, request.device, alignment, limit}, plans);
  if (plans.empty()) return refusal != nullptr ? refusal : "has no kernel that fits";
  const auto cost = [&](const Plan& plan) { return std::pair(std::max(plan.workspace, limit), plan.microseconds); };
  Plan& plan = piece.plan;
  plan = *std::min_element(plans.begin(), plans.end(), [&](const Plan& a, const Plan& b) { return cost(a) < cost(b); });
  plan.microseconds += 2 * double(piece.staged_bytes()) / request.device.bytes_per_us;
  plan.workspace += set_aside;
  plan.least_workspace += set_aside;
  return nullptr;
}

// `buffers` are those of the whole problem.
void run_piece(const Piece& piece, Pass pass, Buffers buffers, Context& context) {
  const Share* const written = pass == Pass::kForward ? &piece.y : pass == Pass::kBackwardData ? &piece.x : nullptr;
  void* output = nullptr;
  for (const auto& [share, data] : {std::pair{&piece.x, &buffers.x}, {&piece.y, &buffers.y}}) {
    *data = static_cast<char*>(*data) + share->offset;
    const void* source = *data;
    const void*& residual = buffers.epilogue.residual;
    if (share == written) {
      output = *data;
      source = residual = residual != nullptr ? static_cast<const char*>(residual) + share->offset : nullptr;
    }
    if (!share->is_staged()) continue;
    *data = buffers.workspace;
    buffers.workspace += share->staged_bytes();
    if (source == nullptr) continue;
    convert(context, share->tensor, source, share->for_kernel(), *data);
    if (share == written) residual = *data;
  }
  piece.plan.run(buffers, context);
  if (written != nullptr && written->is_staged())
    convert(context, written->for_kernel(), buffers.output(pass), written->tensor, output);
}

void run_pieces(const Problem& problem, const std::vector<Piece>& pieces, const Buffers& given, Context& context) {
  Buffers buffers = given;
  if (sums_apart(problem)) {
    buffers.w = given.workspace;
    buffers.workspace += sums_bytes(problem);
    buffers.epilogue = {};
  }
  for (const Piece& piece : pieces) {
    run_piece(piece, problem.pass, buffers, context);
    if (problem.pass == Pass::kBackwardFilter) {
      buffers.epilogue.beta = 1;
      buffers.epilogue.residual = buffers.w;
    }
  }
  if (sums_apart(problem))
    convert(context, filter_for_kernel(problem), buffers.w, problem.w, given.w, given.epilogue.alpha,
            given.epilogue.beta);
}

Refusal plan_split(const Solver& solver, const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const Piece whole{{problem.x}, {problem.y}, {problem.axes[0], problem.axes[1], problem.axes[2]}};
  auto pieces = std::make_shared<std::vector<Piece>>();
  if (!cut(whole, problem.pass, kN, *pieces)) return "cannot cut this problem into pieces with 32-bit offsets";
  Plan plan{"pieces"};
  for (Piece& piece : *pieces) {
    if (const Refusal refusal = plan_piece(solver, request, piece)) return refusal;
    plan.microseconds += piece.plan.microseconds;
    plan.workspace = std::max(plan.workspace, piece.plan.workspace);
    plan.least_workspace = std::max(plan.least_workspace, piece.plan.least_workspace);
    plan.loads_library = plan.loads_library || piece.plan.loads_library;
  }
  plan.run = [problem, pieces](const Buffers& buffers, Context& context) {
    run_pieces(problem, *pieces, buffers, context);
  };
  plans.push_back(std::move(plan));
  return nullptr;
}

}  // namespace

Refusal plan_any_size(const Solver& solver, const Request& request, std::vector<Plan>& plans) {
  const Refusal refusal = solver.plan(request, plans);
  if (!request.device.is_gpu() || request.problem.fits_32_bits()) return refusal;
  return plan_split(solver, request, plans);
}

}  // namespace convprim
