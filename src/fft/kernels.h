// The GPU kernels that the FFT solvers are made of.
#pragma once
#include "fft/spectrum.h"
#include "fft/tile_program.h"
#include "runtime/context.h"

namespace convprim::fft {

// The passes before and after cuFFT: between a tensor and its folded tiles, which lie where their spectra will.
void fold_tiles(Context& context, const Tiling& tiling, int fold, const ViewedData& from, const Spectrum& to);
void unfold_tiles(Context& context, const Tiling& tiling, int fold, const Spectrum& from, const Operands& operands,
                  float noise);

// For any layout, and meant for matrices too small for a GEMM.
void multiply_plainly(Context& context, const Product& product, bool is_double);

// On Hopper's tensor cores, for float spectra that lie by frequency. It keeps float accuracy under TF32
// math too, since all of its errors would spread over the tile.
constexpr int kProductRows = 128, kProductDepth = 16;
constexpr int product_columns(int64_t columns) { return round_up(columns, 64) % 128 == 0 ? 128 : 64; }
void multiply_on_tensor_cores(Context& context, const Product& product);

// For sm_80 and later.
void run_tile_program(Context& context, const TileProgram& program);

}  // namespace convprim::fft
