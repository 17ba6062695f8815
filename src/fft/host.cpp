// The FFT backend on the host: transforms of whole vectors of planes, and a product for each frequency.
//
// The lanes of a vector run along the groups, or else along the rows of each operand, in which case the product
// broadcasts the kernel's values one by one.
//
// Where suspect outputs (noise.h) take too long, the call starts again on the fastest kernel without transforms.
#include <cmath>

#include "cpu/convolve.h"
#include "cpu/parallel.h"
#include "fft/chunks.h"
#include "fft/host_transform.h"
#include "fft/noise.h"

namespace convprim::fft {
namespace {

constexpr int kMostPoints = 1 << 27;
// Chunks of this size stay in a last-level cache, and still have a block for each of many threads.
constexpr Budget kBudget{256 << 10, 24 << 20};

// Where an operand's complex vectors lie, counted in vectors.
struct Blocks {
  int64_t groups, rows, columns;  // one of the first two counts vectors
  int64_t block_stride, point_stride;

  int64_t count() const { return groups * rows * columns; }
  int64_t first(int64_t group, int64_t row) const { return (group * rows + row) * columns * block_stride; }
};

struct SpectraLayout {
  cpu::InstructionSet set;
  int group_lanes, row_lanes;  // one of them is 1
  int points;                  // of a spectrum, its energy included
  // A deep product wants each frequency's matrices together. A shallow one lets the transforms work in place.
  bool by_frequency;

  Blocks blocks(int64_t groups, int64_t rows, int64_t columns) const {
    Blocks blocks{ceil_div(groups, group_lanes), ceil_div(rows, row_lanes), columns, 1, 1};
    // An odd stride spreads over all the sets of a cache.
    (by_frequency ? blocks.point_stride : blocks.block_stride) = (by_frequency ? blocks.count() : points) | 1;
    return blocks;
  }
  double vectors(int64_t groups, int64_t rows, int64_t columns) const {
    return double(ceil_div(groups, group_lanes)) * double(ceil_div(rows, row_lanes)) * double(columns);
  }
  double bytes(int64_t groups, int64_t rows, int64_t columns) const {
    return (vectors(groups, rows, columns) + int(by_frequency)) * (points + int(!by_frequency)) * 2 *
           cpu::vector_bytes(set);
  }
};

// One vector of rows by kColumns columns, at one frequency. `kernel` points to a lane unless kAlongGroups.
template <int kColumns, bool kAlongGroups, class V, class Real = cpu::Element<V>>
void multiply_vector(const Complex<V>* signal, const Real* kernel, Complex<V>* result, int64_t depth, int64_t stride,
                     bool accumulate) {
  constexpr int kLanes = cpu::kLanes<V>;
  Complex<V> sums[kColumns];
  unrolled<kColumns>([&](auto n) { sums[n] = {V{}, V{}}; });
  for (int64_t k = 0; k < depth; ++k, signal += stride, kernel += stride * 2 * kLanes) {
    const Complex<V> a{signal->re, signal->im};
    unrolled<kColumns>([&](auto n) {
      if constexpr (kAlongGroups) {
        add_times_conjugate(sums[n], a, *reinterpret_cast<const Complex<V>*>(kernel));
      } else {
        add_times_conjugate(sums[n], a, Complex<Real>{kernel[n], kernel[n + kLanes]});
      }
    });
  }
  unrolled<kColumns>([&](auto n) {
    if (accumulate) sums[n] = sums[n] + result[n * stride];
    result[n * stride].re = sums[n].re;
    result[n * stride].im = sums[n].im;
  });
}

template <class Real>
class HostSteps {
 public:
  HostSteps(Context& context, const Operands& operands, const Choice& choice, int fold, const SpectraLayout& layout,
            char* workspace, Allowance& allowance)
      : context_(context),
        operands_(operands),
        allowance_(allowance),
        layout_(layout),
        transform_(choice.tiling, fold, layout.set) {
    const Extent& chunk = choice.chunk;
    signal_ = reinterpret_cast<Real*>(workspace);
    kernel_ = signal_ + size_t(layout.bytes(chunk.groups, chunk.m, chunk.k)) / sizeof(Real);
    result_ = kernel_ + size_t(layout.bytes(chunk.groups, chunk.n, chunk.k)) / sizeof(Real);
  }

  void transform_signal(const Range& range) { transform(operands_.signal, range, signal_, kForward); }
  void transform_kernel(const Range& range) { transform(operands_.kernel, range, kernel_, kForward); }
  void transform_result(const Range& range) { transform(operands_.result, range, result_, kInverse); }

  void multiply(const Extent& size, bool accumulate) {
    if (allowance_.is_spent()) return;
    // In place, a run of frequencies is a stream that the processor can fetch ahead.
    const int run = layout_.by_frequency ? 1 : 64;
    const int64_t runs = ceil_div(layout_.points, run), groups = ceil_div(size.groups, layout_.group_lanes);
    cpu::parallel_runs(context_, groups * runs, 0, [&](int64_t begin, int64_t end, char* /*scratch*/) {
      cpu::with_vectors(layout_.set, [&](auto set) {
        for (int64_t task = begin; task < end; ++task) {
          const int first = int(task % runs) * run;
          multiply_run<cpu::Vector<Real, decltype(set)>>(size, task / runs, first,
                                                         std::min(first + run, layout_.points), accumulate);
        }
      });
    });
  }

 private:
  void transform(const ViewedData& operand, const Range& range, Real* spectrum, int sign) {
    const Blocks blocks = layout_.blocks(range.groups, range.rows, range.columns);
    const Destination<Real> destination = operands_.destination<Real>();
    const size_t pitch = size_t(2) * transform_.lanes(), vector_bytes = pitch * sizeof(Real);
    const size_t scratch_bytes = layout_.by_frequency ? (layout_.points + 1) * vector_bytes : 0;
    cpu::parallel_runs(context_, blocks.count(), scratch_bytes, [&](int64_t begin, int64_t end, char* scratch) {
      for (int64_t index = begin; index < end && !allowance_.is_spent(); ++index) {
        Plane planes[kMostLanes];
        for (int lane = 0; lane < transform_.lanes(); ++lane) {
          const int group =
              int(index / blocks.columns / blocks.rows) * layout_.group_lanes + lane % layout_.group_lanes;
          const int row = int(index / blocks.columns % blocks.rows) * layout_.row_lanes + lane % layout_.row_lanes;
          if (group >= range.groups || row >= range.rows) break;
          planes[lane] = operand.view.plane(range.first_group + group, range.first_row + row,
                                            range.first_column + int(index % blocks.columns));
        }
        Real* home = spectrum + index * blocks.block_stride * pitch;
        Real* block =
            layout_.by_frequency ? reinterpret_cast<Real*>(scratch + -uintptr_t(scratch) % vector_bytes) : home;
        if (sign == kInverse && block != home) copy_points(home, blocks.point_stride, block, 1);
        sign == kInverse ? transform_.inverse(block, planes, operand, destination, allowance_)
                         : transform_.forward(operand, planes, block);
        if (sign == kForward && block != home) copy_points(block, 1, home, blocks.point_stride);
      }
    });
  }

  void copy_points(const Real* from, int64_t from_stride, Real* to, int64_t to_stride) const {
    cpu::with_vectors(layout_.set, [&](auto set) {
      using Point = Complex<cpu::Vector<Real, decltype(set)>>;
      for (int point = 0; point < layout_.points; ++point) {
        const Point& source = reinterpret_cast<const Point*>(from)[point * from_stride];
        Point& target = reinterpret_cast<Point*>(to)[point * to_stride];
        // The processor does not fetch ahead across pages by itself.
        constexpr int kAhead = 16;
        __builtin_prefetch(&source + kAhead * from_stride);
        __builtin_prefetch(&target + kAhead * to_stride, 1);
        target.re = source.re;
        target.im = source.im;
      }
    });
  }

  template <class V>
  void multiply_run(const Extent& size, int64_t group, int begin, int end, bool accumulate) const {
    // Eight sums hide the latency of the multiply-adds, and fit the smallest register file.
    constexpr int kLanes = cpu::kLanes<V>, kColumns = std::min(4, kLanes);
    const Blocks a = layout_.blocks(size.groups, size.m, size.k), b = layout_.blocks(size.groups, size.n, size.k),
                 c = layout_.blocks(size.groups, size.m, size.n);
    const bool along_groups = layout_.group_lanes > 1;
    for (int64_t row = 0; row < a.rows; ++row)
      for (int64_t n = 0, columns = 1; n < size.n; n += columns) {
        columns = !along_groups && n + kColumns <= size.n ? kColumns : 1;
        const auto* signal = reinterpret_cast<const Complex<V>*>(signal_) + a.first(group, row);
        const Real* kernel =
            kernel_ + b.first(group, along_groups ? n : n / kLanes) * 2 * kLanes + (along_groups ? 0 : n % kLanes);
        auto* result = reinterpret_cast<Complex<V>*>(result_) + c.first(group, row) + n * c.block_stride;
        auto sweep = [&](auto count, auto lanes) {
          constexpr int64_t kChain = longest_chain(sizeof(Real));
          for (int point = begin; point < end; ++point)
            for (int64_t k = 0; k < size.k; k += kChain)
              multiply_vector<decltype(count)::value, decltype(lanes)::value>(
                  signal + point * a.point_stride + k * a.block_stride,
                  kernel + (point * b.point_stride + k * a.block_stride) * 2 * kLanes, result + point * c.point_stride,
                  std::min(kChain, size.k - k), a.block_stride, accumulate || k > 0);
        };
        if (along_groups) {
          sweep(std::integral_constant<int, 1>{}, std::true_type{});
        } else if (columns == 1) {
          sweep(std::integral_constant<int, 1>{}, std::false_type{});
        } else {
          sweep(std::integral_constant<int, kColumns>{}, std::false_type{});
        }
      }
  }

  Context& context_;
  const Operands& operands_;
  Allowance& allowance_;
  SpectraLayout layout_;
  HostTransform<Real> transform_;
  Real *signal_, *kernel_, *result_;
};

double estimate(const Problem& problem, const Choice& choice, const SpectraLayout& layout) {
  // Nanoseconds, measured on a core with two 256-bit multiply-add units.
  constexpr double kLevel = 0.6;    // a complex vector through one factor of two of a transform
  constexpr double kByte = 0.13;    // a byte of a spectrum, cleared, twisted, written and read again
  constexpr double kElement = 0.6;  // an element moved between a tensor and a lane
  constexpr double kProduct = 1.1;  // a complex multiply-add of vectors
  constexpr double kPlane = 40, kCall = 300, kTwiddle = 40;
  const ChunkCounts counts(choice.tiling.extent, choice.chunk);
  const Extent &whole = choice.tiling.extent, &chunk = counts.mean;
  const double vectors = counts.signals * layout.vectors(chunk.groups, chunk.m, chunk.k) +
                         counts.kernels * layout.vectors(chunk.groups, chunk.n, chunk.k) +
                         counts.results * layout.vectors(chunk.groups, chunk.m, chunk.n);
  const double products = counts.products * layout.vectors(chunk.groups, chunk.m, chunk.k) * double(chunk.n);
  const double points = layout.points, vector_bytes = 2 * cpu::vector_bytes(layout.set);
  const double unfused = layout.set == cpu::InstructionSet::kBaseline ? 1.5 : 1;
  const double elements =
      double(whole.groups) * double(whole.m) * double(whole.k) * counts.signal_repeats * 2 * points +
      double(problem.w.elements() + (problem.pass == Pass::kBackwardData ? problem.x : problem.y).elements());
  const double nanoseconds = vectors * points * (kLevel * unfused * std::log2(points) + kByte * vector_bytes) +
                             vectors * kPlane * layout.group_lanes * layout.row_lanes + elements * kElement +
                             products * points * kProduct * unfused * (layout.group_lanes > 1 || chunk.n < 4 ? 2 : 1) +
                             counts.products * kCall +
                             *std::max_element(choice.tiling.lengths, choice.tiling.lengths + kSpatialRank) * kTwiddle;
  return nanoseconds / 1000;
}

SpectraLayout layout_of(const Problem& problem, const Tiling& tiling, cpu::InstructionSet set) {
  const int lanes = cpu::vector_bytes(set) / (problem.type() == DataType::kDouble ? 8 : 4);
  const Extent& size = tiling.extent;
  const bool deep = is_deep(size);
  auto vectors = [&](const SpectraLayout& layout) {
    return layout.vectors(size.groups, size.m, size.k + size.n) + layout.vectors(size.groups, size.n, size.k);
  };
  const SpectraLayout along_rows{set, 1, lanes, tiling.frequencies(), deep},
      along_groups{set, lanes, 1, tiling.frequencies(), deep};
  return vectors(along_groups) < vectors(along_rows) ? along_groups : along_rows;
}

Plan fastest_without_transforms(const Problem& problem) {
  std::vector<Plan> plans;
  cpu::offer_direct_plans(problem, plans);
  cpu::offer_gemm_plans(problem, plans);
  return *std::min_element(plans.begin(), plans.end(),
                           [](const Plan& a, const Plan& b) { return a.microseconds < b.microseconds; });
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  static const std::vector<int> lengths = smooth_lengths({2, 3, 5}, kMostPoints);
  const Lowering lowering(problem);
  const std::vector<Tiling> candidates = tilings(lowering, lengths, lengths, kMostPoints);
  const Plan plain = fastest_without_transforms(problem);
  const size_t offered = plans.size();
  cpu::for_each_instruction_set([&](cpu::InstructionSet set) {
    std::vector<Choice> choices;
    for (const Tiling& tiling : candidates) {
      const SpectraLayout layout = layout_of(problem, tiling, set);
      auto bytes = [&](const Extent& chunk) {
        return layout.bytes(chunk.groups, chunk.m, chunk.k) + layout.bytes(chunk.groups, chunk.n, chunk.k) +
               layout.bytes(chunk.groups, chunk.m, chunk.n);
      };
      // With many groups the filter's spectrum is used once, and keeping it whole gains nothing.
      const double point_bytes = (problem.type() == DataType::kDouble ? 16.0 : 8.0) / double(problem.groups);
      choices.push_back(fit_chunks(tiling, problem.pass, request.workspace_limit, kBudget, point_bytes, bytes));
      choices.back().microseconds = estimate(problem, choices.back(), layout);
    }
    keep_best(choices, request.workspace_limit);
    for (const Choice& choice : choices) {
      const SpectraLayout layout = layout_of(problem, choice.tiling, set);
      auto run = [problem, lowering, choice, layout, plain](const Buffers& buffers, Context& context) {
        const Operands operands(problem, lowering, choice.tiling, buffers);
        // An output that is its own residual can be written only once.
        const bool can_restart = buffers.epilogue.residual != buffers.output(problem.pass);
        Allowance allowance(can_restart ? std::max(choice.microseconds, plain.microseconds / 4) : INFINITY);
        auto run_in = [&](auto real) {
          HostSteps<decltype(real)> steps(context, operands, choice, lowering.fold, layout, buffers.workspace,
                                          allowance);
          run_chunks(choice.tiling.extent, choice.chunk, steps);
        };
        problem.type() == DataType::kDouble ? run_in(double{}) : run_in(float{});
        if (allowance.is_spent()) plain.run(buffers, context);
      };
      plans.push_back(
          {cpu::set_name(set), choice.microseconds, size_t(choice.workspace), size_t(choice.least_workspace), run});
    }
  });
  return plans.size() > offered ? nullptr : kTooLarge;
}

const Registration kRegistration({"fft.host", Algorithm::kFft, Processor::kHost, plan, kNoStrictMath});

}  // namespace
}  // namespace convprim::fft
