// All that follows the sums, for a thread that holds kLanes neighbouring channels of kPixels evenly spaced pixels at a
// time. It reads and writes them straight from its registers, and keeps the same channels to the end.
#pragma once
#include "norm/reduction.cuh"
#include "parts/load.cuh"

namespace convprim::parts {

// Exchanges t and j in the pair of filters 4 t + j of each 32, which undoes itself. With its filters in
// that order, four products of mma leave lane t of a quad with the filters 8 t to 8 t + 7.
DEVICE int shuffled_pair(int pair) { return (pair & ~15) | (pair & 3) << 2 | (pair >> 2 & 3); }

// In the output. The first `present` pixels exist.
struct Place {
  int offset, step, present;

  // It wraps round only where no pixel exists.
  DEVICE uint32_t at(int pixel) const { return offset + pixel * uint32_t(step); }

  // From a tensor of the output's strides, unless that is null.
  template <class T, int kLanes, int kPixels>
  DEVICE void load(Pack<T, kLanes> (&packs)[kPixels], const void* tensor) const {
    if (tensor == nullptr) return;
#pragma unroll
    for (int i = 0; i < kPixels; ++i)
      packs[i] = Pack<T, kLanes>::load_if(i < present, static_cast<const T*>(tensor) + at(i));
  }
};

template <class T, int kPixels, int kLanes, bool kGradient>
class Store {
  using Lanes = Pack<T, kLanes>;

 public:
  using Sums = float[kPixels][kLanes];

  // They load while the thread multiplies.
  struct Operands {
    Lanes residuals[kPixels], saved[kPixels], norm_inputs[kPixels];
  };

  // The table is transposed, so that the threads of a warp read neighbouring entries. It has room for `packs` packs.
  DEVICE Store(const StoreParts& parts, StoreTerms* table, int packs, int own_pack)
      : parts_(parts), own_(table + own_pack), packs_(packs) {}

  // By the whole block. `end` is the output's number of channels.
  static DEVICE void fill_table(const StoreParts& parts, StoreTerms* table, int packs, int image, int first, int end) {
#pragma unroll 1
    for (int i = int(threadIdx.x); i < packs * kLanes; i += int(blockDim.x)) {
      const int channel = min(first + i, end - 1);
      StoreTerms& entry = table[i % kLanes * packs + i / kLanes];
      if (parts.has_terms) entry.terms = {parts.epilogue.scale_of<T>(channel), parts.epilogue.bias_of<T>(channel)};
      if (!kGradient || parts.norm_input == nullptr) continue;
      const NormInputs& norm = parts.norm;
      auto parameter = [&](const void* array, float otherwise) {
        if (array == nullptr) return otherwise;
        return norm.parameters_are_float ? static_cast<const float*>(array)[channel]
                                         : float(static_cast<const T*>(array)[channel]);
      };
      const int set = norm.set_of(image, channel);
      const float inverse = rsqrtf(static_cast<const float*>(norm.arrays.variance)[set] + norm.epsilon);
      entry.norm = {static_cast<const float*>(norm.arrays.mean)[set], inverse * parameter(norm.arrays.weight, 1),
                    parameter(norm.arrays.bias, 0), inverse};
    }
  }

  DEVICE void load(Operands& operands, const Place& place) const {
    place.load(operands.residuals, parts_.epilogue.residual);
    if constexpr (kGradient) {
      place.load(operands.saved, parts_.saved);
      place.load(operands.norm_inputs, parts_.norm_input);
    }
  }

  // A block's warps load together and then compute together, so the memory would idle unless it had the next operands
  // to bring into L2. The threads that share a sector take its pixels in turn.
  DEVICE void prefetch(const Place& place) const {
    constexpr int kSharers = 32 / Lanes::kBytes;
    auto from = [&](const void* tensor) {
      if (tensor == nullptr) return;
#pragma unroll
      for (int first = 0; first < kPixels; first += kSharers) {
        const int i = first + int(threadIdx.x % kSharers);
        if (i < min(place.present, kPixels)) prefetch_to_l2(static_cast<const T*>(tensor) + place.at(i));
      }
    };
    from(parts_.epilogue.residual);
    if constexpr (kGradient) {
      from(parts_.saved);
      from(parts_.norm_input);
    }
  }

  DEVICE void finish(Sums& sums, const Operands& operands, const Place& place) {
    const Epilogue<float>& epilogue = parts_.epilogue;
    if (parts_.has_terms)
      update(sums, [&](float sum, int, int lane) { return sum * entry(lane).terms.x + entry(lane).terms.y; });
    auto add_residual = [&] {
      update(sums, [&](float sum, int i, int lane) { return sum + epilogue.beta * operands.residuals[i][lane]; });
    };
    if (epilogue.residual != nullptr && !parts_.adds_late) add_residual();
    if constexpr (kGradient) {
      differentiate(sums, operands, place);
    } else {
      if (parts_.preactivation != nullptr) store(sums, parts_.preactivation, place, [](const Lanes&, int) {});
      if (!activate_if_smooth<T>(epilogue.activation, sums)) activate_linearly(epilogue.activation, sums);
    }
    if (epilogue.residual != nullptr && parts_.adds_late) add_residual();
    if (kGradient || parts_.partials.pairs == nullptr)
      return store(sums, parts_.output, place, [](const Lanes&, int) {});

    // Distances from the thread's first value cancel little, however far the mean is from zero.
    store(sums, parts_.output, place, [&](const Lanes& stored, int i) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if (i == 0 && count_ == 0) origins_[lane] = stored[lane];
        const float distance = stored[lane] - origins_[lane];
        first_[lane] += distance;
        second_[lane] += distance * distance;
      }
    });
    count_ += max(0, min(place.present, kPixels));
  }

  // Writes the warp's part of a norm's sums. Lanes that lie a multiple of kApart apart have the same channels.
  template <int kApart>
  DEVICE void write_partials(int part, int channel) const {
    const Partials& partials = parts_.partials;
    if (partials.pairs == nullptr) return;
    const bool writes = threadIdx.x % 32 < kApart && channel < partials.channels;
    auto total = [](auto value) {
      for (int distance = kApart; distance < 32; distance *= 2) value.add(gpu::shuffled_down(value, distance));
      return value;
    };
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      float2 pair;
      if constexpr (kGradient) {
        const auto [sum, moment] = total(gpu::SumsValue<float>{{first_[lane], second_[lane]}}).sums;
        pair = {sum, moment * entry(lane).norm.w};
      } else {
        const float step = __fdividef(first_[lane], float(max(count_, 1))),
                    spread = second_[lane] - first_[lane] * step;
        const Moments<float> all = total(Moments<float>{float(count_), origins_[lane] + step, spread < 0 ? 0 : spread});
        pair = {all.mean, all.squares};
        if (writes && channel + lane == 0) partials.counts[part] = all.count;
      }
      if (writes) partials.pairs[int64_t(part) * partials.channels + channel + lane] = pair;
    }
  }

 private:
  DEVICE const StoreTerms& entry(int lane) const { return own_[lane * packs_]; }

  // sum = function(sum, pixel, lane)
  template <class Function>
  static DEVICE void update(Sums& sums, Function function) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
#pragma unroll
      for (int i = 0; i < kPixels; ++i) sums[i][lane] = function(sums[i][lane], i, lane);
  }

  // Calls visit(pack, pixel) for those that it stores.
  template <class Visit>
  static DEVICE void store(const Sums& sums, void* tensor, const Place& place, Visit visit) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      if (i >= place.present) break;
      const Lanes pack = Lanes::rounded(sums[i]);
      pack.store(static_cast<T*>(tensor) + place.at(i));
      visit(pack, i);
    }
  }

  DEVICE void differentiate(Sums& sums, const Operands& operands, const Place& place) {
    auto centred = [&](int i, int lane) { return operands.norm_inputs[i][lane] - entry(lane).norm.x; };
    with_common_mode(parts_.epilogue.activation, [&](const Activation<float>& known) {
      if (parts_.saved != nullptr) {
        update(sums, [&](float dy, int i, int lane) { return gradient_quickly(known, dy, operands.saved[i][lane]); });
      } else {
        update(sums, [&](float dy, int i, int lane) {
          return gradient_quickly(known, dy, centred(i, lane) * entry(lane).norm.y + entry(lane).norm.z);
        });
      }
    });
    if (parts_.norm_input == nullptr) return;
    update(sums, [&](float dz, int i, int lane) {
      const float x = centred(i, lane);
      if (i < place.present) {
        first_[lane] += dz;
        second_[lane] += dz * x;
      }
      return dz;
    });
  }

  const StoreParts& parts_;
  const StoreTerms* own_;
  int packs_, count_ = 0;
  float origins_[kLanes] = {}, first_[kLanes] = {}, second_[kLanes] = {};
};

}  // namespace convprim::parts
