// im2col on the host. A chunk is a box of output pixels. Its part of Dm is written to the workspace, in the type of the
// sums, and multiplied by the filter with the shared GEMM. Backward-data does the same for each phase of the stride.
//
// The elements of a chunk of Dm lie in the order n, tap d, d, tap h, h, tap w, w, c. So it is also an image in which
// the taps of a pixel lie a chunk apart and no two pixels share an input, and that is how the GEMM is told its strides.
#include <cstring>

#include "cpu/convolve.h"
#include "cpu/parallel.h"
#include "transform/transform.h"

namespace convprim {
namespace {

using cpu::Range;

constexpr int kPixelDims[] = {kW, kH, kD, kN};  // from the innermost out
constexpr double kPreferredBytes = 16 << 20;    // enough work for many threads, and within a large last-level cache
constexpr double kLeastBytes = 1 << 20, kLeastPixels = 64;  // the least chunk is the smaller of these
constexpr double kBytesPerMicrosecond = 5e3, kChunkMicroseconds = 20;

char* element_at(const void* data, const Tensor& tensor, int64_t offset) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): Buffers holds inputs and outputs alike
  return static_cast<char*>(const_cast<void*>(data)) + offset * element_bytes(tensor.type);
}

// A forward convolution that reads `image`, or a phase of backward-data.
struct Lowering {
  Tensor image, filter, result;
  Axis axes[kSpatialRank];
  int64_t filter_offset = 0, result_offset = 0;

  explicit Lowering(const Problem& problem) : image(problem.x), filter(problem.w), result(problem.y) {
    std::copy_n(problem.axes, kSpatialRank, axes);
    if (problem.pass == Pass::kBackwardData) std::swap(image, result);
  }

  // The filter keeps the order of its taps, which is the reverse of the phase's.
  void take_phase(int index, int64_t residue) {
    const int dim = kD + index;
    const Phase phase = phase_of(axes[index], residue);
    result_offset += residue * result.strides[dim];
    result.dims[dim] = phase.axis.output;
    result.strides[dim] *= phase.axis.output > 1 ? axes[index].stride : 0;
    filter_offset += (phase.first_tap + (phase.axis.taps - 1) * phase.tap_step) * filter.strides[dim];
    filter.dims[dim] = phase.axis.taps;
    filter.strides[dim] *= phase.axis.taps > 1 ? -phase.tap_step : 0;
    axes[index] = phase.axis;
  }

  double pixel_bytes(DataType real) const {
    return double(image.dims[kC]) * double(filter.pixels()) * element_bytes(real);
  }

  // The result's dims, cut down from the outermost to at most so many pixels.
  Tensor largest_chunk(int64_t pixels) const {
    Tensor chunk = result;
    for (const int dim : kPixelDims) {
      chunk.dims[dim] = ceil_div(result.dims[dim], ceil_div(result.dims[dim], pixels));
      pixels /= chunk.dims[dim];
    }
    return chunk;
  }

  // The product of the filter and a chunk of Dm, as a problem.
  Problem product(const Problem& whole, const Tensor& chunk) const {
    Problem problem = whole;
    const bool transposed = whole.pass == Pass::kBackwardData;
    Tensor matrix = image;
    matrix.type = sum_type(whole.type());
    matrix.dims[kN] = chunk.dims[kN];
    for (int index = 0; index < kSpatialRank; ++index) {
      const int64_t pixels = chunk.dims[kD + index], taps = axes[index].taps, apart = taps > 1 ? pixels : 1;
      matrix.dims[kD + index] = taps * pixels;
      problem.axes[index] = transposed ? Axis{pixels, taps * pixels, taps, 1, apart, (taps - 1) * pixels}
                                       : Axis{taps * pixels, pixels, taps, 1, apart, 0};
    }
    (transposed ? problem.y : problem.x) = matrix.packed(Layout::kChannelsLast);
    (transposed ? problem.x : problem.y) = chunk;
    problem.w = filter;
    return problem;
  }
};

class Im2col {
 public:
  Im2col(const Problem& problem, cpu::InstructionSet set, size_t limit) : problem_(problem), set_(set) {
    const Lowering lowering(problem);
    const double pixel_bytes = lowering.pixel_bytes(sum_type(problem.type()));
    const auto all = double(lowering.result.dims[kN] * lowering.result.pixels());
    const double least = std::clamp(std::floor(kLeastBytes / pixel_bytes), 1.0, std::min(kLeastPixels, all));
    const double preferred = std::clamp(std::floor(kPreferredBytes / pixel_bytes), least, all);
    // Backward-filter in several chunks keeps a chunk's sums, and their totals in double, to round dw only once.
    WorkspaceLayout layout;
    if (problem.pass == Pass::kBackwardFilter) {
      layout.add(problem.w.elements() * sizeof(double));
      sums_at_ = layout.add(problem.w.elements() * element_bytes(sum_type(problem.type())));
    }
    auto bytes_for = [&](double pixels) { return pixels * pixel_bytes + (pixels < all ? double(layout.bytes()) : 0); };
    const double fitting = std::floor((double(limit) - double(layout.bytes())) / pixel_bytes);
    const double fewest = bytes_for(all) <= bytes_for(least) ? all : least;
    const double pixels =
        bytes_for(preferred) <= double(limit) ? preferred : std::clamp(fitting, fewest, std::max(fewest, preferred));
    pixels_ = int64_t(pixels);
    matrix_at_ = pixels < all ? layout.bytes() : 0;
    plan_.workspace = size_t(std::min(bytes_for(pixels), double(kNoLimit)));
    plan_.least_workspace = size_t(std::min(bytes_for(fewest), double(kNoLimit)));
  }

  Plan plan() const {
    Plan plan = plan_;
    Lowering lowering(problem_);
    if (problem_.pass == Pass::kBackwardData)
      for (Axis& axis : lowering.axes) axis.taps = ceil_div(axis.taps, axis.stride);  // of a phase
    const Tensor chunk = lowering.largest_chunk(pixels_);
    const Problem product = lowering.product(problem_, chunk);
    const double chunks = double(lowering.result.elements()) / double(chunk.elements());
    const auto bytes = double((problem_.pass == Pass::kBackwardData ? product.y : product.x).bytes());
    const double multiplying = cpu::Schedule(product, set_, cpu::Lanes::kFilters).microseconds();
    plan.variant = cpu::set_name(set_);
    plan.microseconds = chunks * (kChunkMicroseconds + bytes / kBytesPerMicrosecond + multiplying);
    plan.run = [self = *this](const Buffers& buffers, Context& context) { self.run(buffers, context); };
    return plan;
  }

 private:
  void run(const Buffers& buffers, Context& context) const {
    if (problem_.pass == Pass::kBackwardData) return run_phases(buffers, context);
    run_chunks(Lowering(problem_), buffers, context);
    if (matrix_at_ == 0) return;
    convert(context, packed_filter(DataType::kDouble), buffers.workspace, problem_.w, buffers.w, buffers.epilogue.alpha,
            buffers.epilogue.beta);
  }

  void run_phases(const Buffers& buffers, Context& context) const {
    const Axis* axes = problem_.axes;
    for (int64_t d = 0; d < phase_count(axes[0]); ++d) {
      for (int64_t h = 0; h < phase_count(axes[1]); ++h) {
        for (int64_t w = 0; w < phase_count(axes[2]); ++w) {
          Lowering phase(problem_);
          phase.take_phase(0, d);
          phase.take_phase(1, h);
          phase.take_phase(2, w);
          if (phase.filter.pixels() > 0) {
            run_chunks(phase, buffers, context);
          } else {
            scale(context, phase.result, element_at(buffers.x, phase.result, phase.result_offset),
                  buffers.epilogue.beta);
          }
        }
      }
    }
  }

  void run_chunks(const Lowering& lowering, const Buffers& buffers, Context& context) const {
    const Tensor largest = lowering.largest_chunk(pixels_), &result = lowering.result;
    int64_t corner[kRank] = {};
    for (bool first = true, more = true; more; first = false) {
      Tensor chunk = largest;
      for (const int dim : kPixelDims) chunk.dims[dim] = std::min(largest.dims[dim], result.dims[dim] - corner[dim]);
      run_chunk(lowering, chunk, corner, first, buffers, context);
      more = false;
      for (const int dim : kPixelDims) {
        more = (corner[dim] += largest.dims[dim]) < result.dims[dim];
        if (more) break;
        corner[dim] = 0;
      }
    }
  }

  void run_chunk(const Lowering& lowering, const Tensor& chunk, const int64_t* corner, bool first,
                 const Buffers& buffers, Context& context) const {
    const bool transposed = problem_.pass == Pass::kBackwardData;
    const int64_t offset = lowering.result_offset + chunk.offset(corner[kN], 0, corner[kD], corner[kH], corner[kW]);
    Problem product = lowering.product(problem_, chunk);
    Buffers part = buffers;
    void *&image = transposed ? part.y : part.x, *&result = transposed ? part.x : part.y;
    write_matrix(lowering, chunk, corner, image, buffers.workspace + matrix_at_, context);
    image = buffers.workspace + matrix_at_;
    result = element_at(result, chunk, offset);
    part.w = element_at(part.w, product.w, lowering.filter_offset);
    if (problem_.pass != Pass::kBackwardFilter && part.epilogue.residual != nullptr)
      part.epilogue.residual = element_at(part.epilogue.residual, chunk, offset);
    if (matrix_at_ > 0) {
      product.w = packed_filter(sum_type(problem_.type()));
      part.w = buffers.workspace + sums_at_;
      part.epilogue = {};
    }
    cpu::convolve(cpu::Schedule(product, set_, cpu::Lanes::kFilters), part, context);
    if (matrix_at_ > 0)
      convert(context, product.w, part.w, packed_filter(DataType::kDouble), buffers.workspace, 1, first ? 0 : 1);
  }

  // A line is what one row of outputs reads with one row of taps.
  void write_matrix(const Lowering& lowering, const Tensor& chunk, const int64_t* corner, const void* data,
                    char* matrix, Context& context) const {
    const Tensor& image = lowering.image;
    const Axis *axes = lowering.axes, &across = axes[kSpatialRank - 1];
    const DataType real = sum_type(problem_.type());
    const int64_t channels = image.dims[kC], width = chunk.dims[kW];
    const int64_t line_bytes = across.taps * width * channels * element_bytes(real);
    const int64_t lines = chunk.dims[kN] * axes[0].taps * chunk.dims[kD] * axes[1].taps * chunk.dims[kH];
    cpu::parallel_for(context, lines, [&](int64_t line) {
      const cpu::View to{matrix + line * line_bytes, real, {1, channels, width * channels}};
      std::memset(to.data, 0, line_bytes);
      int64_t offset = 0;
      for (const int dim : {kH, kD}) {
        const Axis& axis = axes[dim - kD];
        const int64_t input = axis.position(corner[dim] + line % chunk.dims[dim], line / chunk.dims[dim] % axis.taps);
        if (input < 0 || input >= axis.input) return;
        offset += input * image.strides[dim];
        line /= chunk.dims[dim] * axis.taps;
      }
      offset += (corner[kN] + line) * image.strides[kN];
      const cpu::View from{element_at(data, image, offset), image.type, {image.strides[kC], image.strides[kW]}};
      for (int64_t tap = 0; tap < across.taps; ++tap) {
        const int64_t start = across.position(corner[kW], tap);
        const Range live = cpu::inside(start, across.stride, across.input, {0, width});
        if (live.size() == 0) continue;
        cpu::View strided = from.from(1, start + live.begin * across.stride);
        strided.strides[1] *= across.stride;
        cpu::copy(set_, {channels, live.size(), 1, 1, 1, 1}, strided, to.from(2, tap).from(1, live.begin));
      }
    });
  }

  Tensor packed_filter(DataType type) const {
    Tensor filter = problem_.w.packed(problem_.w.nearest_layout());
    filter.type = type;
    return filter;
  }

  Problem problem_;
  cpu::InstructionSet set_;
  int64_t pixels_ = 0;                  // in a chunk, at most
  size_t sums_at_ = 0, matrix_at_ = 0;  // the totals come first, so Dm is at 0 unless there are totals
  Plan plan_;
};

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  cpu::for_each_instruction_set(
      [&](cpu::InstructionSet set) { plans.push_back(Im2col(request.problem, set, request.workspace_limit).plan()); });
  return nullptr;
}

const Registration kRegistration({"im2col.host", Algorithm::kIm2col, Processor::kHost, plan});

}  // namespace
}  // namespace convprim
