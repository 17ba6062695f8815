// im2col on the GPU. Chunk by chunk, each operand that is not already a matrix is copied to the workspace, cuBLAS
// multiplies them, and the sums go through the epilogue to the output, unless cuBLAS can write that itself.
#include <algorithm>

#include "core/solver.h"
#include "im2col/copies.h"
#include "runtime/cublas.h"

namespace convprim::im2col {
namespace {

constexpr size_t kLeastRoom = size_t(256) << 10;
// Small layers get this much room, and others as much as their tensors take, up to the most.
constexpr size_t kFreeRoom = size_t(56) << 20, kMostRoom = size_t(384) << 20;
// A layer that is a matrix product as it lies needs room only if it adds to a 16-bit output.
constexpr size_t kProductRoom = size_t(16) << 20;

bool can_write_output(const Chunks& chunks) {
  return chunks.in_place.output && chunks.depth.is_whole() && chunks.depth.range(0).pieces == 1;
}
bool is_plain_product(const Chunks& chunks) {
  return can_write_output(chunks) && chunks.in_place.data && chunks.in_place.filter;
}

// Whether cuBLAS has all of it. Some of its kernels round a 16-bit product before they add the output to it.
bool suits_cublas(const Epilogue<double>& epilogue, const void* output, DataType type) {
  return !epilogue.depends_on_channel() && epilogue.activation.mode == ActivationMode::kIdentity &&
         (epilogue.residual == nullptr || (epilogue.residual == output && element_bytes(type) > 2));
}

// A chunk as cuBLAS addresses it, in its tensor or in its copy.
struct View {
  char* data;
  int element_bytes, inner;
  int64_t leading, group_stride, piece_strides[2];

  static View in_tensor(const Chunk& chunk, void* tensor, int size) {
    const Matrix& matrix = chunk.matrix;
    const int inner = matrix.inner();
    View view{static_cast<char*>(tensor) + chunk.groups.first * matrix.group_stride * size,
              size,
              inner,
              std::max(matrix.walks[1 - inner].parts[0].stride, chunk.ranges[inner].length),
              matrix.group_stride,
              {}};
    for (int i = 0; i < 2; ++i) {
      const Range& range = chunk.ranges[i];
      const int64_t offset = matrix.walks[i].offset(range.first);
      view.data += offset * size;
      if (range.pieces > 1) view.piece_strides[i] = matrix.walks[i].offset(range.first + range.length) - offset;
    }
    return view;
  }
  static View in_copy(const Chunk& chunk, char* copy, int size) {
    View view{copy, size, chunk.matrix.inner(), chunk.leading(), chunk.group_elements(), {}};
    for (int i = 0; i < 2; ++i)
      if (chunk.ranges[i].pieces > 1)
        view.piece_strides[i] = chunk.ranges[i].length * (i == view.inner ? 1 : view.leading);
    return view;
  }

  // cuBLAS has one batch: the groups or the pieces, while the caller loops over the other.
  GemmOperand operand(bool batches_groups, int64_t other, int plain_inner) const {
    const int64_t piece_stride = piece_strides[0] + piece_strides[1];  // the rows or the depth have pieces, never both
    return {data + other * (batches_groups ? piece_stride : group_stride) * element_bytes, leading,
            batches_groups ? group_stride : piece_stride, inner == plain_inner ? Transpose::kNo : Transpose::kYes};
  }
};

class ChunkedProduct {
 public:
  ChunkedProduct(const Problem& problem, const Chunks& chunks, const ColumnChannels& channels, const Buffers& buffers,
                 Context& context)
      : problem_(problem),
        chunks_(chunks),
        channels_(channels),
        buffers_(buffers),
        context_(context),
        tensors_(by_role(problem.pass, buffers.x, buffers.w, buffers.y)),
        room_(buffers.workspace + kCublasWorkspaceBytes),
        writes_output_(can_write_output(chunks) && suits_cublas(buffers.epilogue, tensors_.output, problem.type())) {
    // With no copy to bound them, the rows go in one call.
    if (writes_output_ && chunks.in_place.data) chunks_.rows.chunk = chunks.rows.longest_chunk;
  }

  void all_chunks() {
    for (Range groups; groups.first < chunks_.groups.size; groups.first += groups.size()) {
      groups = chunks_.groups.range(groups.first);
      for (Range columns; columns.first < chunks_.columns.size; columns.first += columns.size()) {
        columns = chunks_.columns.range(columns.first);
        for (Range rows; rows.first < chunks_.rows.size; rows.first += rows.size()) {
          rows = chunks_.rows.range(rows.first);
          output_chunk({chunks_.matrices.output, groups, {rows, columns}});
        }
      }
    }
  }

 private:
  View input(const Chunk& chunk, bool in_place, void* tensor, size_t offset, bool is_copied) const {
    const int size = element_bytes(problem_.type());
    if (in_place) return View::in_tensor(chunk, tensor, size);
    if (!is_copied) gather(context_, chunk, problem_.type(), tensor, room_ + offset);
    return View::in_copy(chunk, room_ + offset, size);
  }

  void output_chunk(const Chunk& output) const {
    const Range &groups = output.groups, &rows = output.ranges[0], &columns = output.ranges[1];
    Range depth;
    do {  // a phase with no taps must still be written
      depth = chunks_.depth.range(depth.first);
      if (depth.size() > 0) {
        const View data = input({chunks_.matrices.data, groups, {rows, depth}}, chunks_.in_place.data, tensors_.data,
                                chunks_.offsets.data, false);
        const View filter = input({chunks_.matrices.filter, groups, {columns, depth}}, chunks_.in_place.filter,
                                  tensors_.filter, chunks_.offsets.filter, rows.first > 0 && chunks_.depth.is_whole());
        multiply_views(data, filter, output, depth);
      }
      const Sums sums{room_ + chunks_.offsets.output, depth.pieces,
                      reinterpret_cast<double*>(room_ + chunks_.totals_offset), depth.first == 0,
                      depth.first + depth.size() == chunks_.depth.size};
      if (!writes_output_)
        scatter(context_, output, sums, problem_.output().type, tensors_.output, buffers_.epilogue, channels_);
      depth.first += depth.size();
    } while (depth.first < chunks_.depth.size);
  }

  void multiply_views(const View& data, const View& filter, const Chunk& output, const Range& depth) const {
    Gemm gemm;
    gemm.input_type = gemm.output_type = problem_.type();
    gemm.math = problem_.math;
    if (writes_output_) {
      gemm.alpha = buffers_.epilogue.alpha;
      gemm.beta = buffers_.epilogue.beta;
    } else if (gemm.input_type != DataType::kDouble) {
      gemm.output_type = DataType::kFloat;
    }
    const int size = element_bytes(gemm.output_type);
    View sums = writes_output_ ? View::in_tensor(output, tensors_.output, size)
                               : View::in_copy(output, room_ + chunks_.offsets.output, size);
    if (depth.pieces > 1) sums.piece_strides[0] = output.elements();

    // The output's inner side is BLAS's m.
    gemm.m = output.ranges[sums.inner].length;
    gemm.n = output.ranges[1 - sums.inner].length;
    gemm.k = depth.length;
    const int64_t groups = output.groups.size(), pieces = output.ranges[0].pieces * depth.pieces;
    gemm.batch = std::max(groups, pieces);
    for (int64_t other = 0; other < std::min(groups, pieces); ++other) {
      gemm.a = (sums.inner == 0 ? data : filter).operand(groups > pieces, other, 0);
      gemm.b = (sums.inner == 0 ? filter : data).operand(groups > pieces, other, 1);
      gemm.c = sums.operand(groups > pieces, other, sums.inner);
      multiply(context_, gemm, buffers_.workspace);
    }
  }

  const Problem& problem_;
  Chunks chunks_;
  ColumnChannels channels_;
  const Buffers& buffers_;
  Context& context_;
  PerTensor<void*> tensors_;
  char* room_;
  bool writes_output_;
};

double microseconds(const Request& request, const Chunks& chunks) {
  constexpr int kTileRows = 128, kTileColumns = 32, kTileDepth = 16;  // the least that cuBLAS works on
  constexpr double kMultiplyMicroseconds = 2.34, kCopyMicroseconds = 13.5, kCopyEfficiency = 0.44,
                   kRateEfficiency = 0.687;
  constexpr double kUnalignedSlowdown = 6.21;  // of tensor-core products whose operands are not in whole vectors
  constexpr double kUnalignedMicroseconds = 3.1, kUnalignedLatency = 4.76;
  constexpr double kOddSlowdown = 1.5;       // on top of that, where the output is in single 16-bit elements
  constexpr double kUnalignedFloats = 1.25;  // in place of both, under TF32
  constexpr double kUnalignedTraffic = 1.56, kTileMicroseconds = 0.37;  // the second, for each 128 by 128 sums
  const Problem& problem = request.problem;
  const DeviceFacts& device = request.device;
  const double size = element_bytes(problem.type()), groups = double(problem.groups);
  const auto rows = double(chunks.rows.size), columns = double(chunks.columns.size), depth = double(chunks.depth.size);
  auto count = [](const Cut& cut) {
    return cut.size == 0 ? 1 : std::ceil(double(cut.size) / double(cut.range(0).size()));
  };
  auto padded = [](const Cut& cut, double tile) {
    const auto length = double(std::max<int64_t>(cut.range(0).length, 1));
    return double(cut.size) / length * std::ceil(length / tile) * tile;
  };

  const double slices = std::ceil(depth / double(std::max<int64_t>(chunks.depth.range(0).length, 1)));
  const double tiles =
      groups * slices * padded(chunks.rows, kTileRows) * padded(chunks.columns, kTileRows) / (kTileRows * kTileRows);

  // Cards with a full rate for double also have tensor cores for it, which are twice as fast.
  const bool double_tensors =
      problem.math != Math::kStrict && device.capability >= 80 && 2 * device.double_rate >= device.float_rate;
  double rate = size == 8 ? device.double_rate * (double_tensors ? 2.3 : 1) : device.float_rate;
  constexpr double kTf32Slowdown = 1.95;
  constexpr int kSectorElements = 16, kLineElements = 64;  // of 16 bits
  double traffic_share = 1, latency_share = 1, tma_slowness = 1, call_microseconds = kMultiplyMicroseconds;
  if (problem.math != Math::kStrict && (size == 2 || (size == 4 && problem.math == Math::kTf32)) &&
      device.tensor_rate > 0) {
    const int most = kVectorBytes / int(size);
    auto vector_of = [&](const Matrix& matrix, bool in_place) {
      return in_place ? int(matrix.vector_length(matrix.inner(), most)) : most;
    };
    const int output_vector = vector_of(chunks.matrices.output, chunks.in_place.output);
    const int vector = std::min({vector_of(chunks.matrices.data, chunks.in_place.data),
                                 vector_of(chunks.matrices.filter, chunks.in_place.filter), output_vector});
    const Alignment& alignment = request.alignment;
    const bool slow = vector < most || std::min({alignment.x, alignment.w, alignment.y}) < kVectorBytes;
    const double odd = output_vector * size < 4 ? kOddSlowdown : 1;
    // Single floats cost far less, but their kernels split no sum, and so need two tiles for each multiprocessor.
    const double waves = std::max(tiles, 1.0) / (2 * device.multiprocessors), idleness = std::ceil(waves) / waves;
    const double unaligned = size == 4 ? kUnalignedFloats * idleness : kUnalignedSlowdown * odd;
    rate = device.tensor_rate / (size == 4 ? 2 * kTf32Slowdown : 1) / (slow ? unaligned : 1);
    if (slow) {
      traffic_share = size == 4 && problem.pass == Pass::kBackwardFilter ? 1 : kUnalignedTraffic * odd;
      latency_share = kUnalignedLatency * odd;
      call_microseconds = kUnalignedMicroseconds;
    } else if (size == 2 && device.capability >= 90 && problem.x.has_unit_stride(kC)) {
      constexpr double kSplitLines = 1.06, kSplitSectors = 1.17;  // TMA is slower on rows that start within either
      const int64_t pitches = problem.channels() | problem.filters();
      tma_slowness = pitches % kSectorElements != 0 ? kSplitSectors : pitches % kLineElements != 0 ? kSplitLines : 1;
    }
  }
  const double operations = 2 * groups * padded(chunks.rows, kTileRows) * padded(chunks.columns, kTileColumns) *
                            padded(chunks.depth, kTileDepth);
  const double data = groups * rows * depth * size, filter = groups * columns * depth * size;
  const bool writes_output =
      request.epilogue.is_empty() && chunks.in_place.output && chunks.depth.range(0).length == chunks.depth.size;
  const double sums = groups * rows * columns * (writes_output ? size : std::max(size, 4.0) * slices);
  const double copied = (chunks.in_place.data ? 0 : data * count(chunks.columns)) +
                        (chunks.in_place.filter ? 0 : 2 * filter) +
                        (writes_output ? 0 : sums + groups * rows * columns * size);
  const double calls =
      double(std::min(chunks.groups.chunk, chunks.rows.range(0).pieces * chunks.depth.range(0).pieces));
  const int copies = int(!chunks.in_place.data) + int(!chunks.in_place.filter) + int(!writes_output);
  const double launches =
      count(chunks.groups) * (copies == 0 ? 1 : count(chunks.rows)) * count(chunks.columns) * count(chunks.depth);
  // A tile goes through its depth step by step, however few tiles there are. cuBLAS splits only a long one.
  // It has fewer kernels for a batch of products, and slow ones for a depth that is not in whole slices.
  constexpr double kDepthBytesPerMicrosecond = 1100, kMostLatency = 8.17, kBatchLatency = 1.13,
                   kFloatBatchLatency = 3.31;
  constexpr double kRaggedTileMicroseconds = 0.249;
  if (chunks.rows.range(0).pieces > 1) latency_share *= size == 4 ? kFloatBatchLatency : kBatchLatency;
  const double latency = latency_share * std::min(depth * size / kDepthBytesPerMicrosecond, kMostLatency);
  const double ragged = std::fmod(depth * size, 2 * kTileDepth) == 0 ? 0 : kRaggedTileMicroseconds;
  return (kTileMicroseconds + ragged) * tiles / device.multiprocessors +
         launches * (calls * call_microseconds + copies * kCopyMicroseconds) +
         copied / kCopyEfficiency / device.bytes_per_us +
         tma_slowness * std::hypot(operations / kRateEfficiency / rate,
                                   traffic_share * (data + filter + sums) / device.bytes_per_us, latency);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const Products products(problem);
  const int multiprocessors = request.device.multiprocessors;
  const Chunks whole(problem, products.matrices(0), multiprocessors, kNoLimit);
  const bool is_product = products.count() == 1 && is_plain_product(whole);
  const bool copies = !is_product || !request.epilogue.is_empty();
  auto cut = [&](size_t limit) {
    limit = std::max(limit, kCublasWorkspaceBytes + kLeastRoom) - kCublasWorkspaceBytes;
    const size_t most = std::min(
        limit, size_t(std::min(problem.bytes() + double(kFreeRoom), double(copies ? kMostRoom : kProductRoom))));
    const Chunks deepest(problem, products.matrices(products.deepest()), multiprocessors, most);
    // Another phase may have more rows, or need a copy that this one does not. Each is cut to the room when it runs.
    return std::pair(deepest, products.count() == 1 ? deepest.bytes : std::min(most, 2 * deepest.bytes + kLeastRoom));
  };
  auto chosen = cut(kNoLimit);
  const size_t least_room = std::min(chosen.second, kLeastRoom);
  if (kCublasWorkspaceBytes + chosen.second > request.workspace_limit) chosen = cut(request.workspace_limit);
  const size_t room = std::max(chosen.second, least_room);

  Plan& plan = plans.emplace_back();
  plan.microseconds = double(products.count()) * microseconds(request, copies ? chosen.first : whole);
  plan.workspace = kCublasWorkspaceBytes + room;
  plan.least_workspace = kCublasWorkspaceBytes + least_room;
  plan.loads_library = true;
  plan.run = [=](const Buffers& buffers, Context& context) {
    load_cublas(context);
    if (is_product && suits_cublas(buffers.epilogue, buffers.output(problem.pass), problem.type()))
      return ChunkedProduct(problem, whole, products.channels(), buffers, context).all_chunks();
    for (int64_t i = 0; i < products.count(); ++i)
      ChunkedProduct(problem, Chunks(problem, products.matrices(i), multiprocessors, room), products.channels(),
                     buffers, context)
          .all_chunks();
  };
  return nullptr;
}

const Registration kRegistration({"im2col.cublas", Algorithm::kIm2col, Processor::kGpu, plan, kCublas});

}  // namespace
}  // namespace convprim::im2col
