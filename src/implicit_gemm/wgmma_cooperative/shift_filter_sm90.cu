// The copies of a ragged layer's filter. A thread writes one vector, with zeros where the shifted filter has no
// element.
#include "gpu/overlap.cuh"
#include "implicit_gemm/wgmma_cooperative/kernel.h"
#include "transform/pack.cuh"

namespace convprim::wgmma_cooperative {
namespace {

constexpr int kThreads = 256;

struct Shifts {
  wgmma_shared::SmallTensor w;
  Divisor row_vectors, residues;
  int vectors;
};

__global__ void __launch_bounds__(kThreads) shift_kernel(const Shifts shifts, const uint16_t* from, uint16_t* to) {
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  const int filters = shifts.w.dims[kN], channels = shifts.w.dims[kC];
  int row = index;
  const int vector = shifts.row_vectors.peel(row), residue = shifts.residues.peel(row);
  const int filter = row - shift_of(residue, filters), first = vector * kOctet - shift_of(residue, channels);
  allow_next_kernel();
  wait_for_previous_kernel();
  if (index >= shifts.vectors) return;
  gpu::Pack<uint16_t> pack;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const bool exists = unsigned(filter) < unsigned(filters) && unsigned(first + i) < unsigned(channels);
    pack.lanes[i] = exists ? from[filter * shifts.w.strides[kN] + (first + i) * shifts.w.strides[kC]] : 0;
  }
  pack.store(to + index * kOctet);
}

}  // namespace

void shift_filter(Context& context, const Tensor& w, const void* from, const Tensor& shifted, void* to) {
  const Shifts shifts{wgmma_shared::SmallTensor(w), Divisor(shifted.dims[kC] / kOctet), Divisor(shifted.pixels()),
                      int(shifted.elements() / kOctet)};
  launch(context, shift_kernel, overlapping(ceil_div(shifts.vectors, kThreads), kThreads), shifts,
         static_cast<const uint16_t*>(from), static_cast<uint16_t*>(to));
}

}  // namespace convprim::wgmma_cooperative
