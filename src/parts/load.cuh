// A block's way through its tiles, and the input's scale, shift and activation in shared memory.
#pragma once
#include "gpu/quick_activation.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "parts/parts.h"
#include "transform/pack.cuh"

namespace convprim::parts {

using gpu::Pack;

// The first pixel of a square tile. The arguments count an image's tiles `across` and `down`.
template <int kSide>
struct Corner {
  int image, top, left;

  template <class Arguments>
  DEVICE Corner(const Arguments& arguments, int tile) : image(tile) {
    left = arguments.across.peel(image) * kSide;
    top = arguments.down.peel(image) * kSide;
  }
};

// A Loader has copy(tile, stage), which starts this thread's copies into the stage that begins at that byte of the
// ring, and transform(tile, stage), which may rewrite what those copies have brought.
class Walker {
 public:
  int channel_tile, share, set;

  DEVICE explicit Walker(const TileWalk& walk) : share(int(blockIdx.x)), walk_(walk) {
    channel_tile = walk.channel_tiles.peel(share);
    set = share;
    position_ = walk.splits.peel(set);
  }

  DEVICE bool has_tile() const { return position_ < walk_.tiles; }
  DEVICE int tile() const { return tile_at(position_); }
  DEVICE bool has_next() const { return position_ + walk_.splits.value < walk_.tiles; }
  DEVICE int next_tile() const { return tile_at(position_ + walk_.splits.value); }
  DEVICE void advance() { position_ += walk_.splits.value; }

  // Copies that began before this arrive with the first tile.
  template <class Loader>
  DEVICE void start(Loader& loader) const {
#pragma unroll 1
    for (int ahead = 0; ahead < walk_.stages - 1; ++ahead) copy(loader, ahead, ahead * walk_.stage_bytes);
  }

  // Waits for the tile, and starts on a later one in the stage that the last has left. It returns the tile's stage.
  template <class Loader>
  DEVICE int receive(Loader& loader) {
    static_assert(kMostStages == 4);
    if (walk_.stages == 2) wait_for_copies<0>();
    if (walk_.stages == 3) wait_for_copies<1>();
    wait_for_copies<2>();
    const int stage = stage_, end = walk_.stages * walk_.stage_bytes;
    loader.transform(tile(), stage);
    __syncthreads();
    copy(loader, walk_.stages - 1, (stage == 0 ? end : stage) - walk_.stage_bytes);
    stage_ = stage + walk_.stage_bytes == end ? 0 : stage + walk_.stage_bytes;
    return stage;
  }

 private:
  DEVICE int tile_at(int position) const {
    return set * walk_.tiles + (walk_.reversed ? walk_.tiles - 1 - position : position);
  }
  template <class Loader>
  DEVICE void copy(Loader& loader, int ahead, int stage) const {
    const int position = position_ + ahead * walk_.splits.value;
    if (position < walk_.tiles) loader.copy(tile_at(position), stage);
    commit_copies();
  }

  const TileWalk& walk_;
  int position_, stage_ = 0;
};

// The scale and the shift of one channel.
template <class T>
DEVICE float2 input_terms(const InputParts& input, int image, int channel) {
  auto value = [&](const InputTerm& term, float otherwise) {
    if (term.data == nullptr) return otherwise;
    const int64_t at = image * term.image_stride + channel * term.channel_stride;
    return term.is_float ? static_cast<const float*>(term.data)[at] : float(static_cast<const T*>(term.data)[at]);
  };
  return {value(input.scale, 1), value(input.shift, 0)};
}

// The whole block writes those of `count` channels.
template <class T>
DEVICE void fill_input_table(const InputParts& input, float2* table, int image, int first_channel, int count) {
  if (!input.is_present) return;
#pragma unroll 1
  for (int i = int(threadIdx.x); i < count; i += int(blockDim.x))
    table[i] = input_terms<T>(input, image, first_channel + i);
}

// for_each(transform) replaces this thread's octets, which all have the channels of `terms`, by transform(octet). It
// leaves out the padding, which stays zero.
template <class T, class ForEach>
DEVICE void transform_octets(const InputParts& input, const float2* terms, ForEach for_each) {
  float4 pairs[kOctet / 2];
#pragma unroll
  for (int i = 0; i < kOctet / 2; ++i) pairs[i] = reinterpret_cast<const float4*>(terms)[i];
  const T ceiling(input.activation.parameter);
  auto transform = [&](const Activation<float>& known) {
    for_each([&](const Pack<T>& given) {
      float values[kOctet];
#pragma unroll
      for (int i = 0; i < kOctet; i += 2) {
        values[i] = given[i] * pairs[i / 2].x + pairs[i / 2].y;
        values[i + 1] = given[i + 1] * pairs[i / 2].z + pairs[i / 2].w;
      }
      if (known.mode == ActivationMode::kRelu) return Pack<T>::rectified(values);
      if (known.mode == ActivationMode::kClippedRelu) return Pack<T>::rectified(values).capped(ceiling);
      if (!activate_if_common(known, values)) activate_linearly(known, values);
      return Pack<T>::rounded(values);
    });
  };
  if (input.activation.mode == ActivationMode::kIdentity) return transform({});
  with_common_mode(input.activation, transform);
}

template <class T, class Transform>
DEVICE void transform_in_place(uint8_t* memory, const Transform& transform) {
  T* const octet = reinterpret_cast<T*>(memory);
  transform(Pack<T>::load(octet)).store(octet);
}

}  // namespace convprim::parts
