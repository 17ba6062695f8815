// With channels first, each operand of the product is already a row-major matrix, but for Dm. So the lanes of a vector
// can run along the output's own rows, and neither the filter nor the output needs transposing:
//
//   forward              y[filter, pixel]   = w[filter, term] Dm[term, pixel]       a term is a channel and a tap
//   backward-data, 1x1   dx[channel, pixel] = w[filter, channel] dy[filter, pixel]
//   backward-filter      dw[filter, term]   = dy[filter, pixel] Dm[term, pixel]     summed over the images too
//
// The last operand is called Dm in all three. A task is a block of the output. For each block of the summed index it
// packs Dm into panels. It reads the other operand, and writes the output, in place where it can.
#include "cpu/blocking.h"
#include "cpu/convolve.h"
#include "cpu/finish.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace convprim::cpu {
namespace {

// A block of Dm should stay in the second cache, and one of its panels in the first.
constexpr int64_t kBlockWidthBytes = 1024, kBlockDepth = 256, kBlockHeight = 512;
// Dm is not worth packing for so few rows of the output, unless its own rows compete for a few cache sets.
constexpr int64_t kFewRows = 128;
constexpr int64_t kMostTaps = 64;
constexpr int64_t kLeastFilterElements = 8192;  // sums are not split, so a smaller dw would keep few threads busy

// Whether the dims from `first` to W make one run of neighbours.
bool is_one_run(const Tensor& tensor, int first) {
  int64_t count = 1;
  for (int dim = kW; dim >= first; count *= tensor.dims[dim--])
    if (tensor.dims[dim] > 1 && tensor.strides[dim] != count) return false;
  return true;
}

Range piece_of(int64_t number, int64_t size, int64_t whole) {
  return {number * size, std::min((number + 1) * size, whole)};
}

// A block of Dm: the terms of some channels, at some rows and columns of one image's outputs.
struct Block {
  int64_t image;
  Range channels, rows, columns;

  int64_t pixels() const { return rows.size() * columns.size(); }
};

class Planes {
 public:
  Planes(const Problem& problem, InstructionSet set)
      : problem_(problem),
        set_(set),
        real_(sum_type(problem.type())),
        writes_filter_(problem.pass == Pass::kBackwardFilter),
        transposed_(problem.pass == Pass::kBackwardData),
        source_(transposed_ ? problem.y : problem.x),
        down_(problem.axes[1]),
        across_(problem.axes[2]),
        taps_(problem.taps()),
        ins_(transposed_ ? problem.group_filters() : problem.group_channels()),
        outs_(transposed_ ? problem.group_channels() : problem.group_filters()),
        lanes_(vector_bytes(set) / element_bytes(real_)),
        panel_(lanes_ * tile_vectors(set)) {
    if (problem.is_pointwise()) {  // all its pixels make one row
      down_ = {};
      across_ = {source_.pixels(), source_.pixels()};
    }
    const int64_t width = kBlockWidthBytes / element_bytes(real_), depth = kBlockDepth;
    const int64_t pixels = writes_filter_ ? depth : width;
    channels_ = even_piece(ins_, (writes_filter_ ? width : depth) / taps_, writes_filter_ ? channel_granule() : 1);
    columns_ = even_piece(across_.output, pixels, panel_);
    rows_ = columns_ < across_.output ? 1 : even_piece(down_.output, pixels / columns_, 1);
    height_ = even_piece(outs_, kBlockHeight, kTileRows);
  }

  bool has_short_sums() const { return summed_blocks() * ceil_div(depth(), kLongestChain) <= kMostAdditions; }

  double microseconds() const {
    // Cycles for a step of the micro-kernel, to write its tile, and for the other work of a block.
    const double step = kTileRows * 0.515 * (set_ == InstructionSet::kBaseline ? 1.7 : 1);
    constexpr double kTileCycles = 32, kBlockCycles = 1200;
    // Cycles to move an element, and to start a row of a gather.
    constexpr double kCopy = 0.25, kTranspose = 0.5, kGather = 1.5, kRow = 10;
    const auto rows = double(height_), terms = double(depth()), lanes = double(width());
    const double vectors = std::ceil(lanes / double(lanes_)), panels = std::ceil(lanes / double(panel_));
    const double tiles = std::max(rows, 4.0) / kTileRows;  // with fewer rows it waits on its own additions
    const double multiplying = tiles * (terms * step * std::max(vectors, 1.33 * panels) + panels * kTileCycles);
    const double gathering =
        problem_.is_pointwise()
            ? 0
            : (source_.strides[kW] * across_.stride == 1 ? kTranspose : kGather) + kRow / double(columns_);
    const double floats = element_bytes(real_) / 4.0;
    const double moving = terms * lanes * (kCopy + (writes_filter_ ? kTranspose : kCopy) + gathering) +
                          rows * terms * (kCopy + (transposed_ ? kTranspose : 0));
    // The last block along each index may be smaller than the others.
    const double blocks = double(problem_.groups * problem_.batch()) * double(outs_) / rows * double(ins_ * taps_) *
                          double(down_.output * across_.output) / (terms * lanes);
    // The output's short rows are slow to write, which only a long sum hides.
    constexpr double kWrite = 4;
    const auto outputs = double(problem_.output().elements());
    const double writing = std::max(kWrite * floats * outputs - blocks * multiplying, kCopy * floats * outputs);
    const double overhead = double(tasks()) * double(summed_blocks()) * kBlockCycles;
    const double far = writes_filter_ ? 0 : std::max(double(problem_.w.elements()) - kCachedFilterElements, 0.0);
    return (blocks * (multiplying + floats * moving) + writing + overhead + far * (transposed_ ? 1 : 0.5)) /
           kCyclesPerMicrosecond;
  }

  void run(const Buffers& buffers, Context& context) const {
    constexpr int64_t kLeastHeight = 4 * kTileRows;
    Planes shared = *this;  // no result depends on the size of a task
    while (writes_filter_ && shared.tasks() < 2 * context.threads() - 1 && shared.channels_ >= 2 * channel_granule())
      shared.channels_ = round_up(shared.channels_ / 2, channel_granule());
    while (shared.tasks() < 2 * context.threads() - 1 && shared.height_ >= 2 * kLeastHeight)
      shared.height_ = round_up(shared.height_ / 2, kTileRows);
    parallel_runs(context, shared.tasks(), shared.memory().bytes, [&](int64_t begin, int64_t end, char* scratch) {
      PrefetchQueue queue;
      for (int64_t task = begin; task < end; ++task)
        shared.run_task(buffers, task, std::min(task + 1, end - 1), scratch, queue);
    });
  }

 private:
  struct Memory {
    size_t matrix_at, operand_at, sums_at, bytes;  // the panels come first
  };

  int64_t channel_granule() const { return panel_ / std::gcd(panel_, taps_); }  // whose terms fill whole panels
  int64_t width() const { return writes_filter_ ? channels_ * taps_ : rows_ * columns_; }
  int64_t depth() const { return writes_filter_ ? rows_ * columns_ : channels_ * taps_; }
  int64_t pitch_for(int64_t elements) const { return odd_lines(elements, real_); }
  Memory memory() const {
    const int64_t size = element_bytes(real_);
    WorkspaceLayout layout;
    layout.add(pitch_for(depth() * panel_) * ceil_div(width(), panel_) * size);
    return {layout.add(channels_ * taps_ * pitch_for(rows_ * columns_) * size),
            layout.add(height_ * pitch_for(depth()) * size), layout.add(height_ * pitch_for(width()) * size),
            layout.bytes()};
  }

  int64_t pixel_blocks() const {
    return problem_.batch() * ceil_div(down_.output, rows_) * ceil_div(across_.output, columns_);
  }
  int64_t summed_blocks() const { return writes_filter_ ? pixel_blocks() : ceil_div(ins_, channels_); }
  int64_t kept_blocks() const { return writes_filter_ ? ceil_div(ins_, channels_) : pixel_blocks(); }
  int64_t tasks() const { return problem_.groups * ceil_div(outs_, height_) * kept_blocks(); }
  int64_t group_of(int64_t task) const { return task / kept_blocks() / ceil_div(outs_, height_); }

  Block block_of(int64_t task, int64_t summed) const {
    const int64_t kept = task % kept_blocks(), pixels = writes_filter_ ? summed : kept;
    const int64_t across = ceil_div(across_.output, columns_), down = ceil_div(down_.output, rows_);
    return {pixels / across / down, piece_of(writes_filter_ ? kept : summed, channels_, ins_),
            piece_of(pixels / across % down, rows_, down_.output), piece_of(pixels % across, columns_, across_.output)};
  }
  int64_t first_pixel(const Block& block) const { return block.rows.begin * across_.output + block.columns.begin; }

  // The block's channels of its image, as a view of channels, rows and columns.
  View source_of(const Buffers& buffers, int64_t group, const Block& block) const {
    const int64_t* strides = source_.strides;
    return view_of(transposed_ ? buffers.y : buffers.x, source_.type,
                   {strides[kC], strides[kH], problem_.is_pointwise() ? 1 : strides[kW], strides[kN]})
        .from({group * ins_ + block.channels.begin, 0, 0, block.image});
  }

  // A view of terms and pixels: of the source itself in a pointwise layer, and else of a copy in `memory`.
  View matrix_of(const View& source, const Block& block, char* memory) const {
    if (problem_.is_pointwise()) return {source.from(2, block.columns.begin).data, source.type, {source.strides[0], 1}};
    const int64_t pitch = pitch_for(block.pixels());
    const View matrix{memory, real_, {taps_ * pitch, block.columns.size(), 1, pitch}};
    std::fill_n(memory, block.channels.size() * taps_ * pitch * element_bytes(real_), 0);
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const int64_t top = down_.position(0, tap / across_.taps), left = across_.position(0, tap % across_.taps);
      const Range rows = inside(top, down_.stride, down_.input, block.rows);
      const Range columns = inside(left, across_.stride, across_.input, block.columns);
      if (rows.size() == 0 || columns.size() == 0) continue;
      View from = source.from({0, top + rows.begin * down_.stride, left + columns.begin * across_.stride});
      from.strides[1] *= down_.stride;
      from.strides[2] *= across_.stride;
      copy(set_, {block.channels.size(), rows.size(), columns.size(), 1, 1, 1}, from,
           matrix.from({0, rows.begin - block.rows.begin, columns.begin - block.columns.begin, tap}));
    }
    return {memory, real_, {pitch, 1}};
  }

  // The first operand, as a view of the output's rows and the summed index.
  View operand_of(const Buffers& buffers, int64_t group, int64_t first_row, const Block& block) const {
    const Tensor &w = problem_.w, &y = problem_.y;
    const int64_t first_filter = group * problem_.group_filters();
    if (writes_filter_)
      return view_of(buffers.y, y.type, {y.strides[kC], 1, y.strides[kN]})
          .from({first_filter + first_row, first_pixel(block), block.image});
    const int64_t filter = w.strides[kN];
    return view_of(buffers.w, w.type, {transposed_ ? 1 : filter, transposed_ ? filter : 1, filter})
        .from({first_row, block.channels.begin * taps_, first_filter});
  }

  // The same in the type of the sums, with neighbours along the summed index. It may be a copy in `memory`.
  View by_rows(const View& operand, int64_t rows, int64_t depth, char* memory) const {
    if (operand.type == real_ && operand.strides[1] == 1) return operand;
    const View packed{memory, real_, {pitch_for(depth), 1}};
    copy(set_, {rows, depth, 1, 1, 1, 1}, operand, packed);
    return packed;
  }

  // A block of Dm as a view of the summed index, the lanes of a panel, and the panels. It may be a copy in `memory`.
  View panels_of(View matrix, int64_t depth, int64_t lanes, char* memory) const {
    const int64_t size = element_bytes(real_), stride = pitch_for(depth * panel_);
    if (writes_filter_) {
      std::swap(matrix.strides[0], matrix.strides[1]);
    } else if (outs_ <= kFewRows && matrix.type == real_ && lanes % lanes_ == 0 &&
               matrix.strides[0] * size % kAliasingBytes != 0) {
      return {matrix.data, real_, {matrix.strides[0], 1, panel_}};
    }
    // Spare lanes are multiplied too, and stale bits there could be slow subnormal numbers.
    if (lanes % lanes_ != 0) std::fill_n(memory + lanes / panel_ * stride * size, stride * size, 0);
    const View panels{memory, real_, {panel_, 1, stride}};
    copy_to_panels(set_, {depth, lanes, 1, 1, 1, 1}, matrix, panels, 1, panel_, stride);
    return panels;
  }

  void run_task(const Buffers& buffers, int64_t task, int64_t next_task, char* scratch, PrefetchQueue& queue) const {
    const Memory at = memory();
    const int64_t group = group_of(task);
    const Range rows = piece_of(task / kept_blocks() % ceil_div(outs_, height_), height_, outs_);
    const Block first = block_of(task, 0);
    const int64_t lanes = writes_filter_ ? first.channels.size() * taps_ : first.pixels();

    const Tensor& tensor = problem_.output();
    const int64_t row_stride = tensor.strides[writes_filter_ ? kN : kC];
    const View output = view_of(buffers.output(problem_.pass), tensor.type,
                                {tensor.strides[kN], 0, 0, 1, outs_ * row_stride, row_stride});
    Piece sums{{writes_filter_ ? 0 : first.image, 0, 0,
                writes_filter_ ? first.channels.begin * taps_ : first_pixel(first), group, rows.begin},
               {1, 1, 1, lanes, 1, rows.size()}};
    const bool in_place = output.type == real_ && lanes % lanes_ == 0 && buffers.epilogue.residual == nullptr;
    sums.view =
        in_place ? output.from(sums.corner) : View{scratch + at.sums_at, real_, {0, 0, 0, 1, 0, pitch_for(width())}};

    for (int64_t summed = 0; summed < summed_blocks(); ++summed) {
      const Block block = block_of(task, summed);
      const int64_t depth = writes_filter_ ? block.pixels() : block.channels.size() * taps_;
      const View matrix = matrix_of(source_of(buffers, group, block), block, scratch + at.matrix_at);
      const View right = panels_of(matrix, depth, lanes, scratch);
      const View left =
          by_rows(operand_of(buffers, group, rows.begin, block), rows.size(), depth, scratch + at.operand_at);

      queue.clear();
      if (problem_.is_pointwise()) {
        const bool is_last = summed + 1 == summed_blocks();
        const Block next = is_last ? block_of(next_task, 0) : block_of(task, summed + 1);
        const View source = source_of(buffers, group_of(is_last ? next_task : task), next);
        enqueue({next.channels.size(), next.pixels(), 1, 1, 1, 1}, matrix_of(source, next, nullptr), queue);
      }
      const int64_t steps = ceil_div<int64_t>(rows.size(), kTileRows) * ceil_div(lanes, panel_) * depth;
      queue.spread_over(0.8 * double(steps));  // the last lines need time to arrive

      Product product{left.data, right.data, sums.view.data};
      product.rows.push({rows.size(), left.strides[0], 0, sums.view.strides[kChannelDim]});
      product.depth.push({depth, 1, right.strides[0], 0});
      product.lanes = round_up(lanes, lanes_);
      product.panel_vectors = tile_vectors(set_);
      product.panel_stride = right.strides[2];
      product.overwrites = summed == 0;
      multiply(set_, real_, product, queue);
    }
    finish(set_, buffers.epilogue, sums, output, outs_);
  }

  Problem problem_;
  InstructionSet set_;
  DataType real_;
  bool writes_filter_, transposed_;
  Tensor source_;  // of Dm
  Axis down_, across_;
  int64_t taps_, ins_, outs_;  // the channels of a group of Dm, and the rows of a group of the output
  int64_t lanes_, panel_;
  int64_t channels_ = 1, rows_ = 1, columns_ = 1;  // of a Block
  int64_t height_ = 1;                             // the output's rows in a task
};

bool suits(const Problem& problem) {
  if (!is_one_run(problem.y, kD) || !is_one_run(problem.w, kC) || problem.taps() > kMostTaps) return false;
  if (problem.pass == Pass::kBackwardFilter && problem.w.elements() < kLeastFilterElements) return false;
  if (problem.is_pointwise()) return is_one_run(problem.x, kD);
  return problem.pass != Pass::kBackwardData && problem.axes[0].is_pointwise() && problem.x.dims[kD] == 1;
}

}  // namespace

void offer_plane_plans(const Problem& problem, std::vector<Plan>& plans) {
  if (!suits(problem)) return;
  for_each_instruction_set([&](InstructionSet set) {
    const Planes planes(problem, set);
    if (!planes.has_short_sums()) return;
    plans.push_back({std::string("planes_") + set_name(set), planes.microseconds(), 0, 0,
                     [planes](const Buffers& buffers, Context& context) { planes.run(buffers, context); }});
  });
}

}  // namespace convprim::cpu
