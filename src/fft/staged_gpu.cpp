// The GPU solvers that keep all three spectra in the workspace, chunk by chunk: fft.cufft, which takes anything, and
// fft.shared, whose transforms run in shared memory and read and write the tensors themselves.
#include <array>
#include <cmath>
#include <utility>

#include "fft/butterfly.h"
#include "fft/chunks.h"
#include "fft/kernels.h"
#include "fft/noise.h"
#include "gpu/derived_filter.h"
#include "plain/repair.h"
#include "runtime/cublas.h"
#include "runtime/cufft.h"

namespace convprim::fft {
namespace {

constexpr Budget kBudget{1 << 20, 256e6};
constexpr int kMostCufftPoints = 1 << 28;
constexpr double kProductMicroseconds = 5.16;  // however small

enum class Multiplier { kPlain, kCublas, kTensorCores };

// How a tiling is run.
struct Method {
  Method(const Request& request, const Lowering& lowering, const Tiling& tiling, bool uses_cufft)
      : uses_cufft(uses_cufft), is_double(request.problem.type() == DataType::kDouble), points(tiling.points()) {
    const DeviceFacts& device = request.device;
    if (is_deep(tiling.extent)) {
      multiplier = device.is_hopper() && !uses_cufft ? Multiplier::kTensorCores
                   : device.has_cublas               ? Multiplier::kCublas
                                                     : Multiplier::kPlain;
    }
    if (!uses_cufft) shape = TileShape(lowering, tiling, device, by_frequency(), 1);
  }

  bool by_frequency() const { return multiplier != Multiplier::kPlain; }
  double point_bytes() const { return is_double ? 16 : 8; }
  double planes(int64_t groups, int64_t rows, int64_t columns) const {
    return double(groups) * double(rows) * double(Spectrum::pitch_for(columns, by_frequency()));
  }

  // The factor by which the product's errors exceed those that the levels of noise.h allow for.
  float noise(const Choice& choice) const {
    const bool is_split = multiplier == Multiplier::kTensorCores;
    const int64_t additions =
        is_split ? choice.tiling.extent.k / kProductDepth : choice.chunk.k + choice.tiling.extent.k / choice.chunk.k;
    return std::max(is_split ? kSplitProductNoise : 1, float(additions) / float(longest_chain(is_double ? 8 : 4)));
  }

  // The sizes of the workspace's parts: the three spectra, and the work area that cuFFT and cuBLAS take turns in.
  std::array<double, 4> parts(const Extent& chunk) const {
    auto bytes = [&](int64_t rows, int64_t columns) {
      return std::ceil(planes(chunk.groups, rows, columns) * Spectrum::size_for(points, by_frequency()) *
                       point_bytes() / kWorkspaceAlignment) *
             kWorkspaceAlignment;
    };
    const double signal = bytes(chunk.m, chunk.k), kernel = bytes(chunk.n, chunk.k), result = bytes(chunk.m, chunk.n);
    const double work =
        std::max(uses_cufft ? cufft_work_bytes(std::max({signal, kernel, result}), points * point_bytes()) : 0,
                 multiplier == Multiplier::kCublas ? double(kCublasWorkspaceBytes) : 0);
    return {signal, kernel, result, work};
  }

  bool uses_cufft, is_double;
  int points;
  Multiplier multiplier = Multiplier::kPlain;
  TileShape shape;
};

class GpuSteps {
 public:
  GpuSteps(Context& context, const Operands& operands, const Choice& choice, int fold, const Method& method,
           char* workspace, char* prepared)
      : context_(context),
        operands_(operands),
        tiling_(choice.tiling),
        fold_(fold),
        method_(method),
        noise_(method.noise(choice)),
        is_prepared_(prepared != nullptr) {
    const std::array<double, 4> parts = method.parts(choice.chunk);
    signal_ = workspace;
    kernel_ = is_prepared_ ? prepared : signal_ + size_t(parts[0]);
    result_ = signal_ + size_t(parts[0] + (is_prepared_ ? 0 : parts[1]));
    work_area_ = result_ + size_t(parts[2]);
  }

  void transform_signal(const Range& range) { forward(operands_.signal, spectrum(signal_, range)); }
  void transform_kernel(const Range& range) {
    if (!is_prepared_) forward(operands_.kernel, spectrum(kernel_, range));
  }
  void prepare_kernel() {
    const Extent& whole = tiling_.extent;
    can_overlap_ = false;
    forward(operands_.kernel, spectrum(kernel_, {0, 0, 0, int(whole.groups), int(whole.n), int(whole.k)}));
  }

  void transform_result(const Range& range) const {
    const Spectrum from = spectrum(result_, range);
    if (!method_.uses_cufft) return run_tile_program(context_, inverse_program(method_.shape, from, operands_, noise_));
    run_cufft(from, kInverse);
    unfold_tiles(context_, tiling_, fold_, from, operands_, noise_);
  }

  void multiply(const Extent& size, bool accumulate) {
    can_overlap_ = false;
    auto matrices = [&](char* data, int64_t rows, int64_t columns) {
      return spectrum(data, {0, 0, 0, int(size.groups), int(rows), int(columns)});
    };
    const Product product{matrices(signal_, size.m, size.k), matrices(kernel_, size.n, size.k),
                          matrices(result_, size.m, size.n), accumulate};
    if (method_.multiplier == Multiplier::kPlain) return multiply_plainly(context_, product, method_.is_double);
    if (method_.multiplier == Multiplier::kTensorCores) return multiply_on_tensor_cores(context_, product);
    // cuBLAS sees every matrix transposed.
    auto operand = [](const Spectrum& spectrum, Transpose transpose) {
      return GemmOperand{spectrum.data, spectrum.pitch.value, int64_t(spectrum.pitch.value) * spectrum.range.rows,
                         transpose};
    };
    const DataType type = method_.is_double ? DataType::kDouble : DataType::kFloat;
    const Gemm gemm{size.n,
                    size.m,
                    size.k,
                    size.groups * product.result.frequencies(),
                    operand(product.kernel, Transpose::kConjugate),
                    operand(product.signal, Transpose::kNo),
                    operand(product.result, Transpose::kNo),
                    type,
                    type,
                    true,
                    Math::kDefault,
                    1,
                    accumulate ? 1.0 : 0.0};
    convprim::multiply(context_, gemm, work_area_);
  }

 private:
  Spectrum spectrum(char* data, const Range& range) const {
    return {data, range, method_.points, method_.by_frequency()};
  }

  void forward(const ViewedData& from, const Spectrum& to) {
    if (!method_.uses_cufft) {
      TileProgram program = forward_program(method_.shape, from, to);
      program.is_independent = std::exchange(can_overlap_, true);
      return run_tile_program(context_, program);
    }
    fold_tiles(context_, tiling_, fold_, from, to);
    run_cufft(to, kForward);
  }

  void run_cufft(const Spectrum& spectrum, int sign) const {
    const int* lengths = tiling_.lengths;
    const Transforms transforms{{lengths[0], lengths[1], lengths[2]},
                                spectrum.planes(),
                                spectrum.plane_stride(),
                                spectrum.point_stride(),
                                method_.is_double};
    transform(context_, transforms, spectrum.data, sign, work_area_);
  }

  Context& context_;
  const Operands& operands_;
  const Tiling& tiling_;
  int fold_;
  const Method& method_;
  float noise_;
  bool is_prepared_;
  bool can_overlap_ = true;  // the last kernel was a forward transform, or cleared the marks
  char *signal_, *kernel_, *result_, *work_area_;
};

double product_microseconds(const Method& method, const DeviceFacts& device, const Extent& chunk) {
  constexpr double kMemoryEfficiency = 1.16, kSplitEfficiency = 0.165, kOverlap = 0.209;
  constexpr double kPlainSpeed = 1.07;
  const double matrices = double(chunk.groups) * method.points;
  const auto m = double(chunk.m), n = double(chunk.n), k = double(chunk.k);
  const double memory =
      matrices * (m * k + n * k + m * n) * method.point_bytes() / (kMemoryEfficiency * device.bytes_per_us);
  double compute = 0;
  if (method.multiplier == Multiplier::kTensorCores) {
    const int columns = product_columns(chunk.n);
    const double tiles = matrices * double(ceil_div(chunk.m, kProductRows) * ceil_div(chunk.n, columns));
    const double rows = double(round_up(chunk.m, kProductRows / 2)) / double(ceil_div(chunk.m, kProductRows));
    const double rate = device.tensor_rate / device.multiprocessors * kSplitEfficiency;
    compute = std::ceil(tiles / device.multiprocessors) * 8 * rows * (columns + 16) *
              double(round_up(chunk.k, kProductDepth)) / rate;
  } else if (method.multiplier == Multiplier::kCublas) {
    const double rate = method.is_double ? device.double_rate : device.float_rate;
    compute = 8 * matrices * double(round_up(chunk.m, 64)) * double(round_up(chunk.n, 64)) * (k + 8) / (0.7 * rate);
  } else {
    // Both operands come from L2 for each multiply-add, eight at a time.
    compute =
        std::max(matrices * m * n * k * 2 * method.point_bytes() / (kPlainSpeed * device.bytes_per_us), k / 8 * 0.7);
  }
  return kProductMicroseconds + overlapped(compute, memory, kOverlap);
}

// The filter's whole spectrum must be one chunk.
bool is_prepared(const Request& request, const Method& method, const Choice& choice) {
  const Extent &chunk = choice.chunk, &whole = choice.tiling.extent;
  return DerivedFilter::can_prepare(request) && !method.uses_cufft && chunk.groups == whole.groups &&
         chunk.n == whole.n && chunk.k == whole.k;
}

double estimate(const Request& request, const Lowering& lowering, const Method& method, const Choice& choice) {
  const Problem& problem = request.problem;
  const DeviceFacts& device = request.device;
  constexpr double kScatteredBytes = 23.3, kCufftShare = 1.69;
  constexpr double kCheckedShare = 1.2;  // for measuring tiles and settling suspects
  const ChunkCounts counts(choice.tiling.extent, choice.chunk);
  const Extent& chunk = counts.mean;
  auto transforms = [&](double calls, double repeats, const Tensor& tensor, int64_t rows, int64_t columns) {
    const double planes = method.planes(chunk.groups, rows, columns),
                 spectrum = planes * method.points * method.point_bytes();
    // Planes of different tiles are far apart, so with channels last each element costs a whole sector.
    const bool scattered = tensor.nearest_layout() == Layout::kChannelsLast && &tensor != &problem.w &&
                           (problem.pass == Pass::kBackwardFilter || !method.by_frequency());
    const double own =
        double(tensor.elements()) * (scattered ? kScatteredBytes : element_bytes(tensor.type)) * repeats / calls;
    if (!method.uses_cufft)
      return calls * kCheckedShare *
             tile_microseconds(method.shape, device, planes, method.shape.stages, own + spectrum);
    const int passes = lowering.rank();
    return calls * ((2 + passes) * kLaunchMicroseconds +
                    kCufftShare * (own + (1 + 2 * passes) * spectrum) / device.bytes_per_us);
  };
  const bool backward_data = problem.pass == Pass::kBackwardData;
  const double kernels = transforms(counts.kernels, counts.kernel_repeats,
                                    problem.pass == Pass::kBackwardFilter ? problem.y : problem.w, chunk.n, chunk.k);
  return transforms(counts.signals, counts.signal_repeats, backward_data ? problem.y : problem.x, chunk.m, chunk.k) +
         (is_prepared(request, method, choice) ? 0 : kernels) +
         transforms(counts.results, 1, problem.output(), chunk.m, chunk.n) +
         counts.products * product_microseconds(method, device, chunk);
}

Refusal offer(const Request& whole, const Lowering& lowering, const std::vector<Tiling>& candidates, bool uses_cufft,
              std::vector<Plan>& plans) {
  const Problem& problem = whole.problem;
  const Repair repair(problem);
  const Request request = repair.rest_of(whole);
  std::vector<Choice> choices;
  for (const Tiling& tiling : candidates) {
    const Method method(request, lowering, tiling, uses_cufft);
    if (!uses_cufft && method.shape.planes == 0) break;
    auto bytes = [&](const Extent& chunk) {
      const std::array<double, 4> parts = method.parts(chunk);
      return parts[0] + parts[1] + parts[2] + parts[3];
    };
    choices.push_back(fit_chunks(tiling, problem.pass, request.workspace_limit, kBudget, method.point_bytes(), bytes));
    choices.back().microseconds = estimate(request, lowering, method, choices.back());
  }
  keep_best(choices, request.workspace_limit);
  for (const Choice& choice : choices) {
    const Method method(request, lowering, choice.tiling, uses_cufft);
    auto run = [problem, lowering, choice, method, repair, cufft_user = std::make_shared<char>()](
                   const Buffers& buffers, char* prepared, Context& context) {
      if (method.uses_cufft) load_cufft(context, cufft_user);
      if (method.multiplier == Multiplier::kCublas) load_cublas(context);
      repair.run(context, buffers, [&](const Buffers& rest, const Marks& marks) {
        const Operands operands(problem, lowering, choice.tiling, rest, marks);
        GpuSteps steps(context, operands, choice, lowering.fold, method, rest.workspace, prepared);
        run_chunks(choice.tiling.extent, choice.chunk, steps);
      });
    };
    Plan& plan =
        plans.emplace_back(Plan{"", choice.microseconds, size_t(choice.workspace), size_t(choice.least_workspace),
                                [run](const Buffers& buffers, Context& context) { run(buffers, nullptr, context); },
                                uses_cufft || method.multiplier == Multiplier::kCublas});
    repair.charge(plan);
    if (!is_prepared(request, method, choice)) continue;
    const auto bytes = size_t(method.parts(choice.chunk)[1]);
    plan.least_workspace = plan.workspace -= bytes;
    auto prepare = [problem, lowering, choice, method](const Buffers& buffers, char* to, Context& context) {
      const Operands operands(problem, lowering, choice.tiling, buffers);
      GpuSteps(context, operands, choice, lowering.fold, method, buffers.workspace, to).prepare_kernel();
    };
    DerivedFilter(problem.w, bytes).attach(plan, prepare, run);
  }
  return !choices.empty() ? nullptr : uses_cufft ? kTooLarge : kTooLargeForShared;
}

Refusal plan_cufft(const Request& request, std::vector<Plan>& plans) {
  if (3 * 2 * kLaunchMicroseconds + kProductMicroseconds > request.microseconds_to_beat) return kOutrun;
  static const std::vector<int> lengths = smooth_lengths({2, 3, 5}, kMostCufftPoints);
  const Lowering lowering(request.problem);
  return offer(request, lowering, tilings(lowering, lengths, lengths, kMostCufftPoints), true, plans);
}

Refusal plan_shared(const Request& request, std::vector<Plan>& plans) {
  if (3 * least_tile_microseconds(request.device) + kProductMicroseconds > request.microseconds_to_beat) return kOutrun;
  const Lowering lowering(request.problem);
  if (const Refusal refusal = refuse_tiles(request, lowering)) return refusal;
  return offer(request, lowering, shared_tilings(request, lowering), false, plans);
}

const Registration kOnCufft({"fft.cufft", Algorithm::kFft, Processor::kGpu, plan_cufft, kNoStrictMath | kCufft});
const Registration kInSharedMemory({"fft.shared", Algorithm::kFft, Processor::kGpu, plan_shared, kTileNeeds});

}  // namespace
}  // namespace convprim::fft
