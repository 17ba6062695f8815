// The producer of patches whose padding repeats the data. TMA leaves zeros there, and the warp copies the right pixels
// over them before it hands the patch on. Only patches at the image's edge take that way.
#pragma once
#include "implicit_gemm/wgmma_shared/data_tiles.cuh"
#include "implicit_gemm/wgmma_shared/load.cuh"

namespace convprim::wgmma_shared {

// One axis of a patch: the position in the image of its first pixel, its length, and the pixels from one to the next.
struct PatchAxis {
  int first, length, step;
};

// Fills the padding along one axis, across all of the other.
DEVICE void repeat_edges(uint32_t patch, const DataParameters& parameters, int axis, PatchAxis along,
                         PatchAxis across) {
  const int size = parameters.schedule.tap_axes[axis].input, lane = int(threadIdx.x % 32);
  const int end = min(along.first + along.length, size + parameters.padding.after[axis]);
  auto address = [&](int pixel) { return patch + pixel * kRowBytes + (pixel ^ lane) % 8 * kVectorBytes; };
#pragma unroll 1
  for (int position = along.first; position < end; ++position) {
    if (position >= 0) position = max(position, size);
    if (position >= end) break;
    const int to = (position - along.first) * along.step;
    const int from = (repeated_position(parameters.padding.mode, position, size) - along.first) * along.step;
#pragma unroll 1
    for (int line = lane / 8; line < across.length; line += 4)
      store_shared_vector(address(to + line * across.step), load_shared_vector(address(from + line * across.step)));
  }
  __syncwarp();
}

DEVICE void produce_padded_patches(const DataParameters& parameters, uint32_t patches, Ring ring, uint32_t landing) {
  const Schedule& schedule = parameters.schedule;
  const TapAxis* tap_axes = schedule.tap_axes;
  const int width = parameters.patch_pitch / kRowBytes, height = parameters.patch_bytes / parameters.patch_pitch;
  int landings = 0;
  for_each_tile(schedule, [&](int item, int phase) {
    const Work work = schedule.work(item, phase);
    const Pixel start = schedule.tiles.pixel(work.pixel_tile, 0);
    const PatchAxis rows{start.at[1] + tap_axes[1].lower, height, width},
        columns{start.at[2] + tap_axes[2].lower, width, 1};

    const bool is_inside = rows.first >= 0 && rows.first + height <= tap_axes[1].input && columns.first >= 0 &&
                           columns.first + width <= tap_axes[2].input;
    for_each_plane(parameters, work, [&](int d, int channel) {
      const int depth = repeated_position(
          parameters.padding.mode, start.at[0] + tap_axes[0].lower + d * tap_axes[0].dilation, tap_axes[0].input);
      const uint32_t patch = patches + ring.slot * parameters.patch_slot_bytes, full = ring.full(ring.slot);
      ring.wait_empty();
      __syncwarp();
      if (elect_one()) {
        barrier_expect_bytes(is_inside ? full : landing, parameters.patch_bytes);
        tma_load(patch, parameters.input_map, is_inside ? full : landing,
                 {channel + work.group * parameters.group_channels, columns.first, rows.first, depth, start.n});
      }
      ring.next();
      if (is_inside) return;
      barrier_wait(landing, landings++ % 2);
      repeat_edges(patch, parameters, 2, columns, rows);
      repeat_edges(patch, parameters, 1, rows, columns);
      async_proxy_fence();
      __syncwarp();
      if (elect_one()) barrier_arrive(full);
    });
  });
}

}  // namespace convprim::wgmma_shared
