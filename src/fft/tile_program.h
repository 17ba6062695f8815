// Transforms of one or two axes in shared memory, as data for the one kernel that runs them all.
//
// A block holds a few planes, each as rows x columns of complex floats. With two axes, the folded one runs down the
// rows. With one, the first stage leaves as many rows as its radix, and each row is then a transform of its own.
// Stages work in place, so frequencies end up in an order of their own, which the inverse stages take back.
#pragma once
#include "fft/spectrum.h"

namespace convprim::fft {

// The butterflies that the kernel has for each kind of stage. The outermost stage reads or writes a tensor. The
// innermost reads or writes a spectrum, or multiplies by one, and has the registers for more: it has no twiddle
// factors.
using OuterRadices = std::integer_sequence<int, 4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16, 18>;
using MiddleRadices = std::integer_sequence<int, 3, 4, 5, 6, 8, 10, 12, 16>;
using InnerRadices = std::integer_sequence<int, 4, 6, 7, 8, 9, 10, 12, 14, 15, 16, 18, 20, 24, 28, 30, 32, 36>;
constexpr int kMostAxisStages = 4, kMostStages = 2 * kMostAxisStages;
constexpr int kMostTileThreads = 512;  // of a multiprocessor, which leaves each 128 registers
// The fused product holds one frequency of all its inputs in registers.
constexpr int kMostFusedChannels = 4;

// A launch numbers its planes in 31 bits, with room for its last block to overhang.
constexpr int kMostPlanes = 1 << 30;

constexpr unsigned kTileNeeds = kSm80 | kNoDouble | kNoStrictMath;

// Why the kernel cannot take a problem, whatever its tiles.
Refusal refuse_tiles(const Request& request, const Lowering& lowering);
constexpr Refusal kTooLargeForShared = "needs a filter whose tiles fit shared memory";

// The tilings whose lengths the kernel has, and one plane of which might fit.
std::vector<Tiling> shared_tilings(const Request& request, const Lowering& lowering);

// What planning needs to know of a block.
struct TileShape {
  // A block takes `planes` in multiples of `unit`. By frequency, that is a power of two that fills whole sectors.
  TileShape(const Lowering& lowering, const Tiling& tiling, const DeviceFacts& device, bool by_frequency, int unit);
  TileShape() = default;

  int fold = 0, cross = -1;  // the axes; there is no cross axis in a transform of one
  int rows = 0, columns = 0;
  int stages = 0, twiddles = 0;
  struct {
    int radix, steps;
    bool down;                // along the columns
  } order[kMostStages] = {};  // the outermost first
  int planes = 0;             // 0 if they do not fit
  int row_pitch = 0, plane_pitch = 0;
  int places_start = 0, planes_start = 0, ledger_start = 0;  // bytes into shared memory
  int shared_bytes = 0, resident_blocks = 0;
  int team_bits = 0;      // 2^team_bits threads measure a plane
  int queue_entries = 8;  // and more, where shared memory is to spare

  int threads() const { return kMostTileThreads / resident_blocks / 32 * 32; }
  HOST_DEVICE int team_parts() const { return ceil_div(1 << team_bits, 32); }
  HOST_DEVICE int energy_parts() const { return planes > kMostTileThreads / 32 ? planes : kMostTileThreads / 32; }
};

// A plane as the kernel keeps it in shared memory.
struct Place {
  int64_t offset;
  int channel, group;
  int fold_begin, fold_end, cross_begin, cross_count;
};

// A result that is below its plane's level.
struct Suspect {
  int64_t offset;
  float result, level;
  int channel;
  int look;  // see settle.cuh
};

constexpr int kSoundWords = 8;  // see tile_silence.cuh

// What a block keeps in shared memory to tell which results it can trust.
struct Ledger {
  Suspect* queue;
  float* fetched;   // [plane][kMostFusedChannels]: energies from a spectrum
  float* levels;    // [plane]
  float* energies;  // [plane][part]
  int* queued;
  uint32_t* sounds;  // [index of the sum][word]

  HOST_DEVICE Ledger(const TileShape& shape, void* memory)
      : queue(static_cast<Suspect*>(memory)),
        fetched(reinterpret_cast<float*>(queue + shape.queue_entries)),
        levels(fetched + shape.planes * kMostFusedChannels),
        energies(levels + shape.planes),
        queued(reinterpret_cast<int*>(energies + shape.energy_parts())),
        sounds(reinterpret_cast<uint32_t*>(queued + 1)) {}
  static size_t bytes(const TileShape& shape) {
    return shape.queue_entries * sizeof(Suspect) +
           (shape.planes * (kMostFusedChannels + 1) + shape.energy_parts() + 1 + kSumIndices * kSoundWords) *
               sizeof(float);
  }
};

// A stage between shared memory and itself. A butterfly's number has four digits, of which the first two say which
// line of which plane it is on, in the order that spreads a warp over the banks.
struct Stage {
  int radix = 0, apart = 0, butterflies = 0;
  Divisor first, second, steps;
  int first_stride = 0, second_stride = 0, step_stride = 0, segment_stride = 0;
  int twiddles = 0;  // where its table starts: [step][radix]
};

// How planes enter or leave a block: between a tensor and the outermost stage, or as they are, to or from a spectrum.
struct Port {
  Spectrum spectrum;  // numbers the planes, and holds them unless there is a tensor
  ViewedData tensor;
  // The digits of a butterfly's number: (column, step, plane), or (plane, column, step) if planes are neighbours in
  // the tensor. Columns that no plane has are left out.
  Divisor first, second;
  bool planes_first = false;
  int columns = 0, butterflies = 0;
  int64_t fold_stride = 0, cross_stride = 0;
};

struct TileProgram {
  TileShape shape;
  Divisor rows, planes;
  int outer_radix = 0, outer_steps = 0;  // the stage that also folds
  float outer_growth = 1;                // the root of its radix
  float noise = 1;                       // scales the levels above which results are trusted

  Divisor outer_gap;  // between the elements of one of its butterflies, along the folded axis
  int middle_count = 0;
  Stage middle[kMostStages], inner;
  bool inner_planes_first = false;  // as Stage::first
  Port in, out;
  Spectrum kernel;  // if both ports are tensors, what the planes are multiplied by in between
  Destination<float> destination;
  // It needs nothing of the kernel just before it, which has waited for all earlier kernels. The two then
  // overlap.
  bool is_independent = false;
};

TileProgram forward_program(const TileShape& shape, const ViewedData& from, const Spectrum& to);
TileProgram inverse_program(const TileShape& shape, const Spectrum& from, const Operands& operands, float noise);
// Transform, product and inverse for `size`, which starts at `first_group` and has all of m, n and k.
TileProgram fused_program(const TileShape& shape, const Operands& operands, int first_group, const Extent& size,
                          const Spectrum& kernel);

// Blocks that store results stay for several batches.
int blocks_of(const TileProgram& program, const DeviceFacts& device);

// Microseconds for a launch that takes `planes` through that many stages and moves that many bytes.
double tile_microseconds(const TileShape& shape, const DeviceFacts& device, double planes, int stages, double bytes);
double least_tile_microseconds(const DeviceFacts& device);  // for a block however small

}  // namespace convprim::fft
