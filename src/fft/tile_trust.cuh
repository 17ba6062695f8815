// How a block of a tile program finds the results that it cannot trust, and settles them. noise.h has the reasons.
//
// Each plane is measured in shared memory twice: for its energy after the first forward stage, and for its peak before
// the last inverse one. After the stores, the few results that are below their plane's level join a queue. Settling one
// takes microseconds of latency, for which the whole block waits, so the queue fills over several batches of planes.
// A butterfly with several results that are mere noise is *flooded*, most likely by silence, and is settled before the
// next batch.
#pragma once
#include "fft/noise.h"
#include "fft/settle.cuh"
#include "fft/tile_silence.cuh"
#include "gpu/sm80/async_copy.cuh"

namespace convprim::fft {

// Measuring reads whole rows, so the point that pads each must be zero. No stage writes there.
DEVICE void clear_padding(const TileProgram& program, Point* planes) {
  const TileShape& shape = program.shape;
  if (shape.row_pitch == shape.columns) return;
#pragma unroll 1
  for (int line = int(threadIdx.x); line < shape.planes * shape.rows; line += int(blockDim.x)) {
    int plane = line;
    const int row = program.rows.peel(plane);
    planes[plane * shape.plane_pitch + row * shape.row_pitch + shape.columns] = {0, 0};
  }
}

// A team of threads takes each plane, and each warp of a team gives one part: publish(plane, part, value), where the
// value is a sum of squares or a largest magnitude.
template <bool kEnergy, class Publish>
DEVICE void measure(const TileShape& shape, const Point* planes, const Publish& publish) {
  const int team = 1 << shape.team_bits, member = int(threadIdx.x) & (team - 1), points = shape.rows * shape.row_pitch;
#pragma unroll 1
  for (int first = 0; first < shape.planes; first += int(blockDim.x) >> shape.team_bits) {
    const int plane = first + (int(threadIdx.x) >> shape.team_bits), end = plane < shape.planes ? points : 0;
    const Point* from = planes + plane * shape.plane_pitch;
    float re = 0, im = 0;
    uint32_t bits = 0;
#pragma unroll 8
    for (int index = member; index < end; index += team) {
      const Point point = from[index];
      re = kEnergy ? re + point.re * point.re : fmaxf(re, fabsf(point.re));
      im = kEnergy ? im + point.im * point.im : fmaxf(im, fabsf(point.im));
      bits |= __float_as_uint(point.re) | __float_as_uint(point.im);
    }
    float value = kEnergy ? re + im + (bits << 1 != 0 ? kLeastEnergy<float> : 0) : fmaxf(re, im);
#pragma unroll 1
    for (int distance = min(team, 32) / 2; distance > 0; distance /= 2) {
      const float other = __shfl_xor_sync(~0U, value, distance);
      value = kEnergy ? value + other : fmaxf(value, other);
    }
    if (end > 0 && member % 32 == 0) publish(plane, member / 32, value);
  }
}

DEVICE void measure_energies(const TileShape& shape, const Point* planes, const Ledger& ledger) {
  measure<true>(shape, planes, [&](int plane, int part, float energy) {
    ledger.energies[plane * shape.team_parts() + part] = energy;
  });
}

// The first stage has multiplied it by its radix.
DEVICE Point energy_of(const TileProgram& program, const Ledger& ledger, int plane) {
  float energy = 0;
#pragma unroll 4
  for (int part = 0; part < program.shape.team_parts(); ++part)
    energy += ledger.energies[plane * program.shape.team_parts() + part];
  return energy_point(__fdividef(energy, float(program.outer_radix)), program.in.tensor.is_signal);
}

// Calls visit(plane, its number in the launch) for the planes from `first` that exist, starting from the last thread,
// whose warp has the fewest butterflies.
template <class Visit>
DEVICE void for_each_plane(const TileProgram& program, int first, const Visit& visit) {
  const int count = min(program.shape.planes, program.in.spectrum.planes() - first);
#pragma unroll 1
  for (int plane = int(blockDim.x - 1 - threadIdx.x); plane < count; plane += int(blockDim.x))
    visit(plane, first + plane);
}

DEVICE void store_energies(const TileProgram& program, int first, const Ledger& ledger) {
  for_each_plane(program, first, [&](int plane, int number) {
    *program.out.spectrum.energy<float>(number) = energy_of(program, ledger, plane);
  });
}

// Starts to copy each result's product of energies, or the energies of its filters if the block makes the product.
DEVICE void fetch_energies(const TileProgram& program, int first, const Ledger& ledger, bool multiplies) {
  const Spectrum &results = program.out.spectrum, &kernel = program.kernel;
  for_each_plane(program, first, [&](int plane, int number) {
    const uint32_t to = shared_address(ledger.fetched + plane * kMostFusedChannels);
    if (!multiplies) return copy_async<sizeof(Point)>(to, results.energy<float>(number));
    const int group = results.group_of(number), filter = results.pitch.peel(number), channels = kernel.range.columns;
#pragma unroll 1
    for (int k = 0; k < channels && filter < kernel.range.rows; ++k)
      copy_async<sizeof(float)>(to + k * sizeof(float),
                                kernel.energy<float>((group * kernel.range.rows + filter) * channels + k));
  });
  commit_copies();
}

// A thread reads what it fetched itself.
DEVICE void set_levels(const TileProgram& program, int first, const Ledger& ledger, bool multiplies) {
  wait_for_copies<0>();
  for_each_plane(program, first, [&](int plane, int number) {
    const float* fetched = ledger.fetched + plane * kMostFusedChannels;
    Point product = multiplies ? Point{0, 0} : Point{fetched[0], fetched[1]};
    const int first_signal = plane - program.out.spectrum.pitch.peel(number);
#pragma unroll 1
    for (int k = 0; multiplies && k < program.kernel.range.columns; ++k)
      add_times_conjugate(product, energy_of(program, ledger, first_signal + k), Point{fetched[k], 0});
    ledger.levels[plane] = program.noise * level_by_energy(product, program.shape.rows * program.shape.columns);
  });
}

// The last stage is still to come, and grows random values by the root of its radix. As integers, the levels are in the
// order of their values, with NaN on top.
DEVICE void raise_levels(const TileProgram& program, const Point* planes, const Ledger& ledger) {
  measure<false>(program.shape, planes, [&](int plane, int /*part*/, float peak) {
    atomicMax(reinterpret_cast<int*>(ledger.levels + plane),
              __float_as_int(program.noise * level_by_peak(peak * program.outer_growth)));
  });
}

DEVICE void store_settled(const TileProgram& program, const Suspect& suspect, float sum) {
  with_port_type(program.out, [&](auto element) {
    using T = decltype(element);
    static_cast<T*>(program.out.tensor.data)[suspect.offset] =
        program.destination.epilogue.finish<T>(sum, suspect.offset, suspect.channel);
  });
}

__device__ __attribute__((noinline)) inline bool settle(const TileProgram& program, Suspect suspect) {
  const bool is_settled = settle(program.destination, suspect.offset, suspect.level, suspect.look, suspect.result);
  if (is_settled) store_settled(program, suspect, suspect.result);
  return is_settled;
}

// Every suspect of the queue's kind takes this way, so that its sum does not depend on whether it found room there.
DEVICE void sample_or_settle(const TileProgram& program, const Suspect suspect) {
  const Destination<float>& destination = program.destination;
  if (destination.is_loud(suspect.offset, suspect.level)) {
    store_settled(program, suspect, suspect.result * destination.inverse_gain);
  } else {
    settle(program, suspect);
  }
}

// In a call, each of the program's fields is a load from memory, so this is for the rare case.
__device__ __attribute__((noinline)) inline void settle_alone(const TileProgram& program, Suspect suspect) {
  sample_or_settle(program, suspect);
}

DEVICE int look_for(uint64_t suspects, int lone) { return __popcll(suspects) < kLeastCrowd ? lone : kShortLook; }

DEVICE int first_butterfly(uint32_t rounds) { return (__ffs(int(rounds)) - 1) * int(blockDim.x) + int(threadIdx.x); }

// Those of the butterfly that this thread has stored in the first of some rounds.
class Suspects {
 public:
  DEVICE Suspects(const TileProgram& program, const Place* places, Point* planes, const Ledger& ledger, uint32_t rounds)
      : outer_(program, program.out, places, planes, first_butterfly(rounds)),
        radix_(program.outer_radix),
        level_(ledger.levels[outer_.plane]) {}

  DEVICE int plane() const { return outer_.plane; }
  // Those below a share of the level.
  DEVICE uint64_t elements(float share = 1) const {
    uint32_t low = 0, high = 0;
#pragma unroll 4
    for (int q = 0; q < radix_; ++q) {
      const Point point = outer_.points[q * outer_.apart];
      low |= uint32_t(!is_trusted(point.re, share * level_)) << q;
      high |= uint32_t(!is_trusted(point.im, share * level_)) << q;
    }
    return (low | uint64_t(high) << radix_) & outer_.present;
  }
  DEVICE Suspect first_of(uint64_t elements, int look = 0) const {
    const int i = __ffsll(int64_t(elements)) - 1;
    return {outer_.offset + i * outer_.stride, outer_.stored(i, radix_), level_, outer_.channel, look};
  }

 private:
  OuterButterfly outer_;
  int radix_;
  float level_;
};

// Those that find the queue full are settled at once. It leaves the rounds that are flooded, and returns them. Where
// the level is not finite the filter may not be, and then silence proves nothing.
DEVICE uint32_t queue_suspects(const TileProgram& program, const Place* places, Point* planes, const Ledger& ledger,
                               uint32_t rounds) {
  constexpr float kNoiseShare = 0x1p-8F;  // ordinary data has suspects in plenty, but hardly any so small
  uint32_t flooded = 0;
#pragma unroll 1
  for (; rounds != 0; rounds &= rounds - 1) {
    const Suspects suspects(program, places, planes, ledger, rounds);
    uint64_t elements = suspects.elements();
    if (__popcll(elements) >= kLeastCrowd && isfinite(ledger.levels[suspects.plane()]) &&
        __popcll(suspects.elements(kNoiseShare)) >= kLeastCrowd) {
      flooded |= rounds & -rounds;
      continue;
    }
    const int look = look_for(elements, kLongLook);
#pragma unroll 1
    for (; elements != 0; elements &= elements - 1) {
      const int entry = atomicAdd(ledger.queued, 1);
      if (entry < program.shape.queue_entries) {
        ledger.queue[entry] = suspects.first_of(elements, look);
      } else {
        settle_alone(program, suspects.first_of(elements, look));
      }
    }
  }
  return flooded;
}

// By the whole block.
__device__ __attribute__((noinline)) inline void settle_floods(const TileProgram& program, const Place* places,
                                                               Point* planes, Ledger ledger, uint32_t flooded) {
#pragma unroll 1
  for (int plane = 0; plane < program.shape.planes; ++plane) {
    auto rounds_where = [&](auto holds) {
      uint32_t chosen = 0;
#pragma unroll 1
      for (uint32_t rounds = flooded; rounds != 0; rounds &= rounds - 1)
        if (holds(Suspects(program, places, planes, ledger, rounds).plane())) chosen |= rounds & -rounds;
      return chosen;
    };
    if (__syncthreads_or(int(rounds_where([&](int own) { return own == plane; }) != 0)) == 0) continue;
    const Region region = region_under(program, places[plane]);
    const Sounds sounds(program.destination.plain, region, ledger.sounds);
    const bool has_silence = sounds.has_silence();
    uint32_t own = rounds_where([&](int other) { return region_under(program, places[other]) == region; });
    flooded &= ~own;
#pragma unroll 1
    for (; own != 0; own &= own - 1) {
      const Suspects suspects(program, places, planes, ledger, own);
      uint64_t heard = 0;
#pragma unroll 1
      for (uint64_t elements = suspects.elements(); elements != 0; elements &= elements - 1) {
        const Suspect suspect = suspects.first_of(elements);
        if (has_silence && sounds.is_silent(suspect.offset)) {
          store_settled(program, suspect, 0);
        } else {
          heard |= elements & -elements;
        }
      }
#pragma unroll 1
      for (int look = look_for(heard, has_silence ? kEdgeLook : kShortLook); heard != 0; heard &= heard - 1)
        if (!settle(program, suspects.first_of(heard, look))) look = 0;  // the direct kernel comes this way in any case
    }
  }
  __syncthreads();
}

// The whole block calls this after each batch and a barrier. It empties a queue that is half full, or the last one.
DEVICE void settle_queue(const TileProgram& program, const Ledger& ledger, bool is_last) {
  const int queued = min(*ledger.queued, program.shape.queue_entries);
  if (!is_last && 2 * queued < program.shape.queue_entries) return;
  if (int(threadIdx.x) < queued) sample_or_settle(program, ledger.queue[threadIdx.x]);
  __syncthreads();
  if (threadIdx.x == 0) *ledger.queued = 0;
}

}  // namespace convprim::fft
