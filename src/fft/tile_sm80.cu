// The kernel that runs a tile program: forward transforms, inverse ones, or both with the product in between.
//
// A block takes batches of a few neighbouring planes. Shared memory holds the twiddle factors, where each plane lies in
// the tensors, the planes, and a Ledger. Lengths and strides are run-time data, and only the butterflies are compiled
// for each radix.
#include "fft/kernels.h"
#include "fft/tile_trust.cuh"
#include "gpu/overlap.cuh"
#include "runtime/launch.h"

namespace convprim::fft {
namespace {

template <class Function, int... kRadix>
DEVICE void with_radix(int radix, const Function& function, std::integer_sequence<int, kRadix...> /*radices*/) {
  ((radix == kRadix ? function(std::integral_constant<int, kRadix>{}) : void()), ...);
}

DEVICE Place place_of(const TileShape& shape, const Port& port, int index) {
  const Plane plane = port.spectrum.plane(port.tensor.view, index);
  Place place{plane.offset, int(plane.channel), port.spectrum.group_of(index), 0, 0, 0, 1};
  bool empty = false;
#pragma unroll
  for (int axis = 0; axis < kSpatialRank; ++axis) {
    const int begin = plane.begin[axis], count = plane.end[axis] - begin;
    if (axis == shape.fold) {
      place.fold_begin = begin;
      place.fold_end = begin + count;
    }
    if (axis == shape.cross) {
      place.cross_begin = begin;
      place.cross_count = count;
    }
    empty = empty || count <= 0;
  }
  if (empty) place.fold_end = 0;
  return place;
}

// A stage's table, [step][radix]. `quarters` adds that many quarter turns over the whole length to each step.
DEVICE void fill_twiddles(const Divisor& steps, int radix, int quarters, Point* table) {
  const int length = steps.value > 1 ? radix * steps.value : 0;
  // From the last thread down, since the first ones will find the planes.
#pragma unroll 1
  for (int entry = int(blockDim.x - 1 - threadIdx.x); entry < length; entry += int(blockDim.x)) {
    int k = entry;
    const int step = steps.peel(k);
    table[step * radix + k] = half_turned(float(step * (quarters - 4 * k)) / float(2 * length));
  }
}

template <int kSign>
DEVICE void middle_stages(const TileProgram& program, Point* planes, const Point* twiddles) {
#pragma unroll 1
  for (int index = 0; index < program.middle_count; ++index) {
    const Stage& stage = program.middle[kSign == kForward ? index : program.middle_count - 1 - index];
    with_radix(
        stage.radix, [&](auto radix) { middle_stage<kSign, decltype(radix)::value>(stage, planes, twiddles); },
        MiddleRadices{});
    __syncthreads();
  }
}

// The planes from `first`. It returns this thread's flooded rounds.
DEVICE uint32_t run_batch(const TileProgram& program, int first, Place* in_places, Point* planes, const Point* twiddles,
                          const Ledger& ledger) {
  const TileShape& shape = program.shape;
  Place* out_places = in_places + shape.planes;
  const bool loads = program.in.tensor.data != nullptr, stores = program.out.tensor.data != nullptr;
  if (stores) fetch_energies(program, first, ledger, loads);
  if (loads && program.in.columns < shape.columns) {
    for (int index = int(threadIdx.x); index < shape.planes * shape.plane_pitch; index += int(blockDim.x))
      planes[index] = {0, 0};
  } else {
    clear_padding(program, planes);
  }
#pragma unroll 1
  for (int index = int(threadIdx.x); index < 2 * shape.planes; index += int(blockDim.x)) {
    const bool in = index < shape.planes;
    if (in ? loads : stores)
      in_places[index] = place_of(shape, in ? program.in : program.out, first + (in ? index : index - shape.planes));
  }

  if (loads) {
    __syncthreads();
    with_radix(
        program.outer_radix,
        [&](auto radix) { load_stage<decltype(radix)::value>(program, in_places, planes, twiddles); }, OuterRadices{});
    __syncthreads();
    measure_energies(shape, planes, ledger);
    __syncthreads();
    if (!stores) store_energies(program, first, ledger);
    middle_stages<kForward>(program, planes, twiddles);
  }
  // With several channels to mix, the innermost stage goes forward before that and back after it.
  const int width = loads && stores ? program.in.spectrum.pitch.value : 0;
  InnerWork work{!loads, loads, !stores, width == 1, stores && width <= 1};
  while (true) {
    with_radix(
        program.inner.radix,
        [&](auto radix) { inner_stage<decltype(radix)::value>(program, work, first, in_places, planes); },
        InnerRadices{});
    if (!stores) return 0;
    if (work.inverse) set_levels(program, first, ledger, loads);
    __syncthreads();
    if (work.inverse) break;
    width == 2 ? mix_planes<2>(program, in_places, planes) : mix_planes<kMostFusedChannels>(program, in_places, planes);
    __syncthreads();
    work.forward = false;
    work.inverse = true;
  }
  middle_stages<kInverse>(program, planes, twiddles);
  raise_levels(program, planes, ledger);
  __syncthreads();
  uint32_t own_rounds = 0;
  with_radix(
      program.outer_radix,
      [&](auto radix) {
        own_rounds = store_stage<decltype(radix)::value>(program, out_places, planes, twiddles, ledger);
      },
      OuterRadices{});
  if (!is_affine(program.destination.epilogue)) finish_stores(program, out_places, planes, ledger);
  return queue_suspects(program, out_places, planes, ledger, own_rounds);
}

__global__ void __launch_bounds__(kMostTileThreads) tile_kernel(const __grid_constant__ TileProgram program) {
  extern __shared__ float4 shared[];
  const TileShape& shape = program.shape;
  // Every butterfly needs the twiddle factors, and no register is left for their address.
  auto* twiddles = reinterpret_cast<Point*>(shared);
  auto* places = reinterpret_cast<Place*>(reinterpret_cast<char*>(shared) + shape.places_start);
  auto* planes = reinterpret_cast<Point*>(reinterpret_cast<char*>(shared) + shape.planes_start);
  const Ledger ledger(shape, reinterpret_cast<char*>(shared) + shape.ledger_start);
  if (threadIdx.x == 0) *ledger.queued = 0;
  if (shape.cross >= 0) fill_twiddles(program.outer_gap, program.outer_radix, 1, twiddles);
#pragma unroll 1
  for (int index = 0; index < program.middle_count; ++index) {
    const Stage& stage = program.middle[index];
    fill_twiddles(stage.steps, stage.radix, 0, twiddles + stage.twiddles);
  }
  if (!program.is_independent) wait_for_previous_kernel();
  allow_next_kernel();
  const int step = int(gridDim.x) * shape.planes;
#pragma unroll 1
  for (int first = int(blockIdx.x) * shape.planes; first < program.in.spectrum.planes(); first += step) {
    const uint32_t flooded = run_batch(program, first, places, planes, twiddles, ledger);
    if (__syncthreads_or(int(flooded != 0)) != 0)
      settle_floods(program, places + shape.planes, planes, ledger, flooded);
    settle_queue(program, ledger, first >= program.in.spectrum.planes() - step);
  }
  // The next kernel waits for this one alone.
  if (program.is_independent && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

}  // namespace

void run_tile_program(Context& context, const TileProgram& program) {
  const TileShape& shape = program.shape;
  launch(context, tile_kernel, overlapping(blocks_of(program, context.facts), shape.threads(), shape.shared_bytes),
         program);
}

}  // namespace convprim::fft
