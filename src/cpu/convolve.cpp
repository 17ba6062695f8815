// A thread takes a run of tasks. For each summed block of a task it packs the two inputs, unless it reads them in
// place, and runs one matrix product for each combination of the three axes' spans. Then it applies the epilogue.
#include "cpu/convolve.h"

#include <cstring>

#include "cpu/finish.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace convprim::cpu {
namespace {

// What the threads of one call share.
struct Call {
  Call(const Schedule& given, const Buffers& buffers)
      : schedule(given),
        epilogue(buffers.epilogue),
        tasks(given.count_blocks(false)),
        blocks(given.count_blocks(true)),
        blocks_per_flush(given.blocks_per_flush()),
        real_bytes(element_bytes(given.real)),
        keeps_filter(given.keeps_filter()),
        steps(given.steps()) {
    const bool transposed = schedule.pass == Pass::kBackwardData;
    void* const pointers[kRoles] = {transposed ? buffers.y : buffers.x, buffers.w, transposed ? buffers.x : buffers.y};
    WorkspaceLayout layout;
    for (const Role role : {kImage, kFilter, kResult}) {
      const GivenTensor& operand = schedule.operands[role];
      tensors[role] = view_of(pointers[role], operand.type, operand.strides);
      tensors[role].data += operand.offset * element_bytes(operand.type);
      if (!operand.packed) continue;
      packings[role] = schedule.packing(role);
      packed_at[role] = layout.add(bytes_of(role) * (role == kFilter && keeps_filter ? blocks : 1));
    }
    if (schedule.splits > 1) split_at = layout.add(bytes_of(schedule.c));
    if (blocks > blocks_per_flush) totals_at = layout.add(packings[schedule.c].elements * sizeof(double));
    for (int axis = 0; axis < kSpatialRank; ++axis) {
      const int64_t most = schedule.axes[axis].most_spans(schedule.sizes[kPixelD + axis], schedule.sizes[kTapD + axis]);
      spans_at[axis] = layout.add(most * sizeof(Span));
    }
    scratch_bytes = layout.bytes();
  }

  Range blocks_of(int64_t split) const {
    return {blocks * split / schedule.splits, blocks * (split + 1) / schedule.splits};
  }
  size_t bytes_of(Role role) const { return size_t(packings[role].elements) * real_bytes; }

  const Schedule& schedule;
  const Epilogue<double>& epilogue;
  int64_t tasks, blocks, blocks_per_flush;
  int real_bytes;
  bool keeps_filter;
  double steps;
  View tensors[kRoles];
  Packing packings[kRoles];
  size_t packed_at[kRoles] = {}, split_at = 0, totals_at = 0, spans_at[kSpatialRank] = {}, scratch_bytes = 0;
};

// A block's range of each index.
struct Position {
  Range ranges[kIndices];

  // Sets the summed indices or the kept ones. Pixels count fastest, so that neighbouring tasks share their filter.
  void move_to(const Schedule& schedule, int64_t number, bool summed) {
    for (const Index index : {kPixelW, kPixelH, kPixelD, kBatch, kTapW, kTapH, kTapD, kIn, kOut, kGroup}) {
      if (schedule.is_summed(index) != summed) continue;
      const int64_t pieces = schedule.pieces[index];
      ranges[index] = pieces == 1 ? Range{0, schedule.extents[index]} : schedule.piece(index, number % pieces);
      if (pieces > 1) number /= pieces;
    }
  }

  bool has_filter_of(const Position& other) const {
    return ranges[kGroup].end == other.ranges[kGroup].end && ranges[kOut].end == other.ranges[kOut].end;
  }

  // In the caller's tensor.
  Piece block_of(const Call& call, Role role) const {
    Piece block{};
    for (int dim = 0; dim < kViewRank; ++dim) {
      Range range = ranges[kIndexOf[role][dim]];
      if (role == kImage && dim > 0 && dim <= kSpatialRank)
        range = call.schedule.axes[dim - 1].inputs_of(range, ranges[kTapD + dim - 1]);
      block.corner[dim] = range.begin;
      block.sizes[dim] = range.size();
    }
    block.view = call.tensors[role].from(block.corner);
    return block;
  }
};

bool is_empty(const Piece& block) { return std::find(block.sizes.begin(), block.sizes.end(), 0) != block.sizes.end(); }

class Worker {
 public:
  Worker(const Call& call, char* scratch) : call_(call), schedule_(call.schedule), scratch_(scratch) {}

  // Lanes that packing leaves out are multiplied all the same, and stale bits there could be slow subnormal numbers.
  void clear_spare_lanes() const {
    for (const Role role : {schedule_.a, schedule_.b}) {
      const int64_t copies = role == kFilter && call_.keeps_filter ? call_.blocks : 1;
      if (call_.packings[role].has_spare_lanes) std::memset(packed(role), 0, call_.bytes_of(role) * copies);
    }
  }

  // Runs all the splits of a task, and writes its output.
  void run_task(int64_t task, int64_t next_task) {
    start(task, 0);
    for (int64_t split = 0; split < schedule_.splits; ++split) {
      const bool last = split + 1 == schedule_.splits;
      const Range blocks = call_.blocks_of(split);
      sum(blocks, split == 0 ? packed(schedule_.c) : scratch_ + call_.split_at, last ? next_task : task,
          last ? 0 : blocks.end, last);
      if (split == 0) continue;
      const View part = blocks_[schedule_.c].view;
      locate(schedule_.c, packed(schedule_.c));
      add(schedule_.set, blocks_[schedule_.c].sizes, part, blocks_[schedule_.c].view);
    }
    finish();
  }

  // Leaves one split of a task as a packed block.
  void run_split(int64_t task, int64_t split, int64_t next_task, char* sums) {
    const Range blocks = call_.blocks_of(split);
    start(task, split);
    sum(blocks, sums, next_task, blocks.begin, false);
  }

  void finish_splits(int64_t task, char* sums) {
    start(task, 0);
    locate(schedule_.c, sums);
    finish();
  }

 private:
  void start(int64_t task, int64_t split) {
    const Position before = position_;
    position_.move_to(schedule_, task, false);
    has_filter_ = call_.keeps_filter && position_.has_filter_of(before) && split == split_;
    task_ = task;
    split_ = split;
  }

  // `sums` is for the packed block, unless the output is written in place. The rest says what is worth prefetching.
  void sum(Range blocks, char* sums, int64_t next_task, int64_t next_block, bool finishes) {
    const bool flushes = blocks.size() > call_.blocks_per_flush;
    locate(schedule_.c, sums);
    if (flushes) std::fill_n(totals(), call_.packings[schedule_.c].elements, 0.0);
    if (!schedule_.overwrites) std::memset(sums, 0, call_.bytes_of(schedule_.c));
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const bool last = block + 1 == blocks.end;
      position_.move_to(schedule_, block, true);
      look_ahead(last ? next_task : task_, last ? next_block : block + 1, last && finishes);
      add_block(block, schedule_.overwrites && block == blocks.begin);
      if (flushes && (last || (block + 1 - blocks.begin) % call_.blocks_per_flush == 0)) flush(sums, last);
    }
  }

  void finish() const {
    cpu::finish(schedule_.set, call_.epilogue, blocks_[schedule_.c], call_.tensors[schedule_.c],
                schedule_.extents[kOut]);
  }

  char* packed(Role role) const { return scratch_ + call_.packed_at[role]; }
  double* totals() const { return reinterpret_cast<double*>(scratch_ + call_.totals_at); }

  void locate(Role role, char* memory) {
    const Packing& packing = call_.packings[role];
    blocks_[role] = position_.block_of(call_, role);
    if (schedule_.operands[role].packed)
      blocks_[role].view = {memory + packing.origin * call_.real_bytes, schedule_.real, packing.strides};
  }

  void look_ahead(int64_t next_task, int64_t next_block, bool finishes) {
    const bool ends_task = next_task != task_;
    auto fetch = [&](const Position& position, Role role) {
      const Piece block = position.block_of(call_, role);
      if (!is_empty(block)) enqueue(block.sizes, block.view, queue_);
    };
    queue_.clear();
    const bool packs_output = schedule_.operands[schedule_.c].packed;
    if (finishes && packs_output) fetch(position_, schedule_.c);
    if (next_task < call_.tasks) {
      Position next = position_;
      if (ends_task) next.move_to(schedule_, next_task, false);
      next.move_to(schedule_, next_block, true);
      fetch(next, schedule_.a);
      if (!(ends_task ? call_.keeps_filter && next.has_filter_of(position_) : has_filter_)) fetch(next, schedule_.b);
      if (ends_task && !packs_output) fetch(next, schedule_.c);
    }
    queue_.spread_over(0.8 * call_.steps);  // the last lines need time to arrive
  }

  void pack(Role role) const {
    const Piece& block = blocks_[role];
    const View source = call_.tensors[role].from(block.corner);
    if (role != schedule_.b || !schedule_.is_paneled()) return copy(schedule_.set, block.sizes, source, block.view);
    copy_to_panels(schedule_.set, block.sizes, source, block.view, schedule_.operands[role].packed_order[0],
                   int64_t(schedule_.panel_vectors()) * schedule_.width(), call_.packings[role].panel_stride);
  }

  void add_block(int64_t number, bool overwrites) {
    for (const Role role : {schedule_.a, schedule_.b}) {
      const bool kept = role == kFilter && call_.keeps_filter;
      locate(role, packed(role) + (kept ? number * call_.bytes_of(role) : 0));
      if (schedule_.operands[role].packed && !(kept && has_filter_) && !is_empty(blocks_[role])) pack(role);
    }
    Span *spans[kSpatialRank], *ends[kSpatialRank];
    for (int axis = 0; axis < kSpatialRank; ++axis) {
      spans[axis] = reinterpret_cast<Span*>(scratch_ + call_.spans_at[axis]);
      ends[axis] = schedule_.axes[axis].list_spans(position_.ranges[kPixelD + axis], position_.ranges[kTapD + axis],
                                                   spans[axis]);
    }
    Product product;
    product.panel_vectors = schedule_.panel_vectors();
    product.panel_stride = schedule_.is_paneled() ? call_.packings[schedule_.b].panel_stride
                                                  : int64_t(product.panel_vectors) * schedule_.width();
    product.a_has_lanes = schedule_.lanes == Lanes::kGroups;
    product.rows_overlap = schedule_.axes[kLastAxis].cut == Cut::kByInput;
    product.overwrites = overwrites;
    for (const Span* d = spans[0]; d != ends[0]; ++d)
      for (const Span* h = spans[1]; h != ends[1]; ++h)
        for (const Span* w = spans[2]; w != ends[2]; ++w) add_spans({d, h, w}, product);
  }

  void add_spans(const std::array<const Span*, kSpatialRank>& spans, Product& product) {
    int64_t counts[kIndices], strides[kIndices][kRoles] = {}, offsets[kRoles] = {};
    for (const Role role : {kImage, kFilter, kResult}) {
      for (const int dim : {0, kGroupDim, kChannelDim}) {
        counts[kIndexOf[role][dim]] = blocks_[role].sizes[dim];
        strides[kIndexOf[role][dim]][role] = blocks_[role].view.strides[dim];
      }
    }
    bool empty = false;
    for (int axis = 0; axis < kSpatialRank; ++axis) {
      const Span& span = *spans[axis];
      const int dim = axis + 1, pixel = kPixelD + axis, tap = kTapD + axis;
      auto place = [&](Role role, int64_t position) {
        offsets[role] += (position - blocks_[role].corner[dim]) * blocks_[role].view.strides[dim];
        return blocks_[role].view.strides[dim];
      };
      const int64_t image_stride =
          place(kImage, span.outputs > 0 && span.taps > 0 ? span.input : blocks_[kImage].corner[dim]);
      counts[pixel] = span.outputs;
      counts[tap] = span.taps;
      strides[pixel][kImage] = span.input_per_output * image_stride;
      strides[tap][kImage] = span.input_per_tap * image_stride;
      strides[pixel][kResult] = span.output_step * place(kResult, span.output);
      strides[tap][kFilter] = span.tap_step * place(kFilter, span.tap);
      empty = empty || span.outputs == 0 || span.taps == 0;
    }
    if (empty && !product.overwrites) return;

    product.lanes = counts[schedule_.lane_index];
    counts[schedule_.lane_index] = 1;
    if (product.rows_overlap) product.lanes = schedule_.sizes[kOut] * position_.ranges[kTapW].size();
    if (schedule_.lane_index == kIn && strides[kTapW][kImage] == product.lanes &&
        strides[kTapW][kFilter] == product.lanes)
      product.lanes *= std::exchange(counts[kTapW], 1);
    product.rows.size = product.depth.size = product.batch.size = 0;
    auto push = [&](int index) {
      const Loop loop{counts[index], strides[index][schedule_.a], strides[index][schedule_.b],
                      strides[index][schedule_.c]};
      const bool is_row =
          schedule_.c != kFilter ? index <= kPixelW : index != kGroup && (index == kOut) == (schedule_.a == kResult);
      (schedule_.is_summed(index) ? product.depth : is_row ? product.rows : product.batch).push(loop);
    };
    for (const int index : {kGroup, kOut, kBatch, kPixelD, kPixelH, kPixelW}) push(index);
    if (schedule_.taps_innermost) push(kIn);
    for (const int index : {kTapD, kTapH, kTapW}) push(index);
    if (!schedule_.taps_innermost) push(kIn);

    auto start_of = [&](Role role) { return blocks_[role].view.data + offsets[role] * call_.real_bytes; };
    product.a = start_of(schedule_.a);
    product.b = start_of(schedule_.b);
    product.c = start_of(schedule_.c);
    multiply(schedule_.set, schedule_.real, product, queue_);
  }

  // Moves the float sums into the totals. The last time, it moves the totals back.
  void flush(char* memory, bool last) const {
    auto* sums = reinterpret_cast<float*>(memory);
    double* total = totals();
    for (int64_t i = 0; i < call_.packings[schedule_.c].elements; ++i) {
      total[i] += sums[i];
      sums[i] = last ? float(total[i]) : 0;
    }
  }

  const Call& call_;
  const Schedule& schedule_;
  char* scratch_;
  Position position_;
  Piece blocks_[kRoles] = {};
  PrefetchQueue queue_;
  int64_t task_ = 0, split_ = 0;
  bool has_filter_ = false;  // from the task before
};

// Calls body(worker, item, the item likely to follow) for each item in [0, count).
template <class Body>
void share_out(const Call& call, Context& context, int64_t count, const Body& body) {
  const int threads = int(std::min<int64_t>(context.threads(), count));
  WorkQueue queue(count, threads);
  parallel_runs(context, threads, call.scratch_bytes, [&](int64_t first, int64_t /*end*/, char* scratch) {
    const int thread = int(first);
    int64_t item = queue.take(thread);
    if (item == count) return;
    Worker worker(call, scratch);
    worker.clear_spare_lanes();
    for (; item < count; item = queue.take(thread)) body(worker, item, queue.guess_after(item, thread));
  });
}

struct PartialSums : Scratch {};

// Each split of each task leaves a packed block of sums. They are added in order, into those of the first split.
void convolve_in_splits(const Call& call, Context& context) {
  const Schedule& schedule = call.schedule;
  const int64_t splits = schedule.splits, block_bytes = int64_t(call.bytes_of(schedule.c));
  const int64_t split_elements = call.tasks * call.packings[schedule.c].elements;
  char* const partial = context.state<PartialSums>().reserve(splits * call.tasks * block_bytes);
  share_out(call, context, splits * call.tasks, [&](Worker& worker, int64_t item, int64_t next) {
    const int64_t split = item / call.tasks;
    char* const sums = partial + item * block_bytes;
    if (schedule.overwrites) std::memset(sums, 0, block_bytes);  // the gaps in it are added up too
    worker.run_split(item % call.tasks, split, next - split * call.tasks, sums);
  });
  constexpr int64_t kShare = 1024;  // elements: worth a thread, and within its nearest cache
  const View first{partial, schedule.real, {1, split_elements}};
  parallel_for(context, ceil_div(split_elements, kShare), [&](int64_t share) {
    const View sums = first.from(0, share * kShare);
    const Sizes sizes{std::min(kShare, split_elements - share * kShare), 1, 1, 1, 1, 1};
    for (int64_t split = 1; split < splits; ++split) add(schedule.set, sizes, sums.from(1, split), sums);
  });
  parallel_for(context, call.tasks,
               [&](int64_t task) { Worker(call, nullptr).finish_splits(task, partial + task * block_bytes); });
}

}  // namespace

void convolve(Schedule schedule, const Buffers& buffers, Context& context) {
  // The residual may be the output, which must then outlast the sums.
  if (buffers.epilogue.residual != nullptr) schedule.operands[schedule.c].packed = true;
  schedule.share_among(context.threads());
  const Call call(schedule, buffers);
  if (schedule.shares_splits) return convolve_in_splits(call, context);
  share_out(call, context, call.tasks, [](Worker& worker, int64_t task, int64_t next) { worker.run_task(task, next); });
}

namespace {

void offer_plans(const Problem& problem, Lanes lanes, const char* prefix, std::vector<Plan>& plans) {
  for_each_instruction_set([&](InstructionSet set) {
    const Schedule schedule(problem, set, lanes);
    plans.push_back({std::string(prefix) + set_name(set), schedule.microseconds(), 0, 0,
                     [schedule](const Buffers& buffers, Context& context) { convolve(schedule, buffers, context); }});
  });
}

}  // namespace

void offer_direct_plans(const Problem& problem, std::vector<Plan>& plans) {
  offer_plans(problem, Lanes::kTaps, "taps_", plans);
  if (problem.groups > 1) offer_plans(problem, Lanes::kGroups, "groups_", plans);
  offer_pixel_plans(problem, plans);
  offer_phased_plans(problem, plans);
}

void offer_gemm_plans(const Problem& problem, std::vector<Plan>& plans) {
  offer_plans(problem, Lanes::kFilters, "", plans);
  offer_plane_plans(problem, plans);
}

}  // namespace convprim::cpu
