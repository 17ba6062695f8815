// What the kernels that sweep a norm's tensors share. norm/sweep.h says what a block and a thread own.
//
// A thread copies its packs some steps ahead into a ring in shared memory, of which it reads only its own part. So many
// loads are in flight at no cost in registers, and the main loop, with all its activations, need not be unrolled.
#pragma once
#include "gpu/lookahead.h"
#include "gpu/overlap.cuh"
#include "gpu/quick_activation.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "norm/combine.h"
#include "norm/reduction.cuh"
#include "norm/sweep.h"
#include "transform/pack.cuh"

namespace convprim::gpu {

struct SweepArguments {
  NormPass pass;
  Sweep sweep;
  Activation<float> activation;
  void* data[kSweptTensors];       // null where a tensor is absent
  int64_t steps[kSweptTensors];    // from a thread's pack to its next, in elements
  int ring_offsets[kSweptInputs];  // of each input's ring
  int rings_bytes;
  void *pairs, *after_pairs;
  Lookahead lookahead;

  HOST_DEVICE const Tensor& tensor(int which) const {
    const Input& input = which == kSweptX    ? pass.x
                         : which == kSweptDy ? pass.dy
                         : which == kSweptZ  ? pass.z
                                             : pass.skip;
    return which < kSweptInputs ? input.tensor : pass.output.tensor;
  }
  Grid grid(bool reduces) const;
  // Of one result for each `channels` channels, in each image or over all.
  Combination combination(int64_t images, int64_t channels, const NormResults& to) const {
    return {images,
            sweep.images / images * sweep.parts,
            pass.channels() / channels,
            channels * sweep.repeat,
            pairs,
            nullptr,
            to};
  }
};

// `dz` is a second output, of a kernel that spans pixels.
SweepArguments sweep_arguments(const Context& context, const SweepKernel& kernel, const NormPass& pass, char* partials,
                               const Output& dz = {});

// Calls function(T{}, lanes) with the packs' element type. Single elements have their type at run time, and T is that
// of their sums.
template <class Function>
void with_packs(const SweepArguments& arguments, const Function& function) {
  with_type(arguments.pass.x.tensor.type, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (!std::is_same_v<T, double>) {
      if (arguments.sweep.lanes > 1) return function(zero, std::integral_constant<int, kPackLanes<T>>{});
    }
    function(Accumulator<T>{}, std::integral_constant<int, 1>{});
  });
}

__device__ __attribute__((noinline)) inline int64_t pixel_offset(const Tensor& tensor, int64_t pixel) {
  const int64_t row = pixel / tensor.dims[kW];
  return tensor.offset(0, 0, row / tensor.dims[kH], row % tensor.dims[kH], pixel % tensor.dims[kW]);
}

// A thread's walk. kLanes is all its elements in a step. kInputs has a bit for each input that the kernel may read.
template <class T, int kLanes, unsigned kInputs>
class Sweeper {
 public:
  using Real = Accumulator<T>;
  using Values = Real[kLanes];
  static constexpr int kPackSize = kLanes == 1 ? 1 : kPackLanes<T>, kPacks = kLanes / kPackSize;
  static constexpr bool kIsPlain = kPacks > 1;  // there is no activation, z or dz

  int64_t image, position;
  int64_t slab, slot;
  int column, row;  // of the thread in its block
  int steps;        // that are left, with this one; 0 or less once the thread is done
  int block_steps;  // the most that a thread of the block has

  // Waits for the previous kernel.
  DEVICE explicit Sweeper(const SweepArguments& arguments) : arguments_(arguments) {
    const Sweep& sweep = arguments.sweep;
    const bool reversed = arguments.pass.reversed;
    const unsigned block = blockIdx.x / unsigned(sweep.slabs), part = block % unsigned(sweep.parts);
    slab = blockIdx.x % unsigned(sweep.slabs);
    image = block / unsigned(sweep.parts);
    if (reversed) image = sweep.images - 1 - image;
    part_ = image * sweep.parts + part;
    column = sweep.along_pixels ? threadIdx.x / sweep.height : threadIdx.x % sweep.width;
    row = sweep.along_pixels ? threadIdx.x % sweep.height : threadIdx.x / sweep.width;
    slot = slab * sweep.width + column;
    const int64_t first = int64_t(part) * sweep.height, front = sweep.parts * sweep.height;
    block_steps = int(ceil_div(sweep.positions - first, front));
    const bool has_last = first + row + (block_steps - 1) * front < sweep.positions;
    steps = row < sweep.height && slot < sweep.slots ? block_steps - (has_last ? 0 : 1) : 0;
    position = reversed ? sweep.positions - 1 - first - row : first + row;
#pragma unroll
    for (int i = 0; i < kSweptTensors; ++i) {
      const Sweep::Strides& strides = sweep.strides[i];
      offsets_[i] = image * strides.image + slot * strides.slot + (kLanes > 1 ? position * strides.position : 0);
    }
    own_ring_ = shared_address(ring()) + threadIdx.x * kPackBytes;
    asm("" : "+r"(own_ring_));  // or the compiler works it out again at each use
    const bool starts_early = arguments.pass.has_settled_inputs;
    if (!starts_early) follow_previous_kernel();
    if constexpr (kLanes > 1) {
#pragma unroll 1
      for (int ahead = 0; ahead < kSweepStages; ++ahead) refill(ahead < steps);
    }
    if (starts_early) follow_previous_kernel();
  }

  DEVICE bool has(int tensor) const {
    return !(kIsPlain && (tensor == kSweptZ || tensor == kSweptDz)) && arguments_.data[tensor] != nullptr;
  }
  DEVICE int64_t next_position() const {
    const int64_t front = arguments_.sweep.parts * arguments_.sweep.height;
    return arguments_.pass.reversed ? position - front : position + front;
  }

  // A step reads x first, which waits for all its inputs.
  DEVICE void read(int tensor, Values& values) const {
    if constexpr (kLanes == 1) {
      values[0] = read_as<Real>(arguments_.data[tensor], arguments_.pass.x.tensor.type, element(tensor));
    } else {
#if __CUDA_ARCH__ >= 800
      if (tensor == kSweptX) wait_for_copies<kSweepStages - 1>();
#endif
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        uint32_t words[4];
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(in_ring(tensor, pack))
                     : "memory");
#pragma unroll
        for (int lane = 0; lane < kPackSize; ++lane) values[pack * kPackSize + lane] = bit_cast<Pack<T>>(words)[lane];
      }
    }
  }

  DEVICE void add_if_there(int tensor, Values& values) const {
    if (!has(tensor)) return;
    Values terms;
    read(tensor, terms);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) values[lane] += terms[lane];
  }

  DEVICE void write(int tensor, const Values& values) const {
    if constexpr (kLanes == 1) {
      write_as(arguments_.data[tensor], arguments_.pass.x.tensor.type, element(tensor), values[0]);
    } else {
      T* to = static_cast<T*>(arguments_.data[tensor]) + offsets_[tensor];
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        Real own[kPackSize];
#pragma unroll
        for (int lane = 0; lane < kPackSize; ++lane) own[lane] = values[pack * kPackSize + lane];
        Pack<T>::rounded(own).store(to + pack * pack_stride());
      }
    }
  }

  DEVICE void advance() {
    if constexpr (kLanes > 1) {
      refill(steps > kSweepStages);
      offsets_[kSweptOutput] += arguments_.steps[kSweptOutput];
      offsets_[kSweptDz] += arguments_.steps[kSweptDz];
    }
    position = next_position();
    --steps;
  }

  // Writes y, given the norm's affine result.
  DEVICE void finish_forward(Values& values) const {
    add_if_there(kSweptZ, values);
    with_activation([&](const Activation<Real>& known) {
#pragma unroll
      for (Real& value : values) {
        if constexpr (sizeof(T) == 2) {
          value = activate_quickly(known, value);
        } else {
          value = known(value);
        }
      }
    });
    write(kSweptOutput, values);
  }

  // affine(lane) gives the norm's affine result.
  template <class Affine>
  DEVICE void read_dz(Values& dz, const Affine& affine) const {
    read(kSweptDy, dz);
    if (kIsPlain || arguments_.activation.mode == ActivationMode::kIdentity) return;
    Values inputs;
    if (arguments_.pass.z_is_output) {
      read(kSweptZ, inputs);
    } else {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) inputs[lane] = affine(lane);
      add_if_there(kSweptZ, inputs);
    }
    with_activation([&](const Activation<Real>& known) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if constexpr (sizeof(T) == 2) {
          dz[lane] = gradient_quickly(known, dz[lane], inputs[lane]);
        } else {
          dz[lane] = gradient(known, dz[lane], inputs[lane]);
        }
      }
    });
  }

  // Combines each column's values over the block, in the ring's place, and writes them as the block's part.
  template <class Value>
  DEVICE void write_part(Value (&values)[kLanes], void* pairs, void* counts = nullptr) const {
    const Sweep& sweep = arguments_.sweep;
    const int own = !kIsPlain && sweep.along_pixels ? 1 : kLanes, columns = sweep.width * own;
    auto* all = reinterpret_cast<Value*>(ring());  // [row][lane][column of threads]
    __syncthreads();
#pragma unroll
    for (int lane = kLanes - 1; lane >= 0; --lane) {
      if (lane >= own) values[0].add(values[lane]);
      if (lane < own && row < sweep.height) all[row * columns + lane * sweep.width + column] = values[lane];
    }
    __syncthreads();
    for (int rows = sweep.height; rows > 1; rows = ceil_div(rows, 2)) {
      const int kept = ceil_div(rows, 2) * columns;
      for (int i = threadIdx.x; kept + i < rows * columns; i += blockDim.x) all[i].add(all[kept + i]);
      __syncthreads();
    }
    const int64_t first = slab * columns;
    auto* to = static_cast<Pair<Real>*>(pairs) + part_ * sweep.columns() + first;
    for (int i = threadIdx.x; i < columns && first + i < sweep.columns(); i += blockDim.x) {
      const int in_slab = i / kPackSize, pack = kPacks > 1 ? in_slab / sweep.width : 0;
      const int lane = pack * kPackSize + i % kPackSize;
      to[i] = all[sweep.along_pixels ? i : lane * sweep.width + in_slab - pack * sweep.width].pair();
    }
    if constexpr (std::is_same_v<Value, MomentsValue<Real>>) {
      if (slab == 0 && threadIdx.x == 0) static_cast<Real*>(counts)[part_] = all[0].moments.count;
    }
  }

 private:
  DEVICE static char* ring() {
    extern __shared__ uint4 sweep_ring[];
    return reinterpret_cast<char*>(sweep_ring);
  }
  DEVICE uint32_t in_ring(int tensor, int pack) const {
    return own_ring_ + stage_ + pack * kSweepRingBytes + (tensor == kSweptX ? 0 : arguments_.ring_offsets[tensor]);
  }
  DEVICE int pack_stride() const { return arguments_.sweep.width * kPackSize; }

  DEVICE int64_t element(int tensor) const {
    const Sweep& sweep = arguments_.sweep;
    return offsets_[tensor] + (sweep.is_flat ? position * sweep.strides[tensor].position
                                             : pixel_offset(arguments_.tensor(tensor), position));
  }

  // Starts the copies into this stage, and moves on to the next.
  DEVICE void refill(bool exists) {
#pragma unroll
    for (int i = 0; i < kSweptInputs; ++i) {
      if ((kInputs >> i & 1) == 0) continue;
      const T* from = static_cast<const T*>(arguments_.data[i]) + offsets_[i];
      offsets_[i] += arguments_.steps[i];
      if (!exists || (i >= kSweptZ && !has(i))) continue;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
#if __CUDA_ARCH__ >= 800
        // No evict-first hint: ptxas can turn a copy with a cache hint into an illegal instruction.
        copy_async<kPackBytes>(in_ring(i, pack), from + pack * pack_stride());
#else
        Pack<T>::load(from + pack * pack_stride()).store(in_shared<T>(in_ring(i, pack)));
#endif
      }
    }
#if __CUDA_ARCH__ >= 800
    commit_copies();
#endif
    stage_ = (stage_ + kSweepStageBytes) % kSweepRingBytes;
  }

  template <class Body>
  DEVICE void with_activation(const Body& body) const {
    if constexpr (kLanes == 1) {
      body(Activation<Real>{arguments_.activation.mode, Real(arguments_.pass.norm.activation.parameter)});
    } else if constexpr (!kIsPlain) {
      with_constant_mode(arguments_.activation, body);
    }
  }

  const SweepArguments& arguments_;
  int64_t part_;                    // counted through all the images
  int64_t offsets_[kSweptTensors];  // of the next pack to copy or to write; for single elements, of position 0
  uint32_t own_ring_;               // the address of the thread's pack in x's first stage
  uint32_t stage_ = 0;              // in bytes
};

constexpr unsigned kStatisticsInputs = 1 << kSweptX, kForwardInputs = kStatisticsInputs | 1 << kSweptZ,
                   kSumsInputs = kForwardInputs | 1 << kSweptDy, kBackwardInputs = kSumsInputs | 1 << kSweptSkip;

}  // namespace convprim::gpu
