// For the GPU's convolution kernels that take on a norm's statistics, or the two sums of its gradient.
#pragma once
#include <vector_types.h>

#include "core/fusion.h"
#include "runtime/context.h"

namespace convprim {

// Where a kernel leaves two numbers for each part and channel: see PartialReduction.
struct Partials {
  float2* pairs = nullptr;
  float* counts = nullptr;
  int channels = 0;

  Partials() = default;
  Partials(char* memory, int64_t parts, int64_t count)
      : pairs(reinterpret_cast<float2*>(memory)),
        counts(reinterpret_cast<float*>(pairs + parts * count)),
        channels(int(count)) {}

  static size_t bytes(int64_t parts, int64_t channels) { return size_t(parts * (2 * channels + 1)) * sizeof(float); }
  // Of the kernel that combines them.
  static double microseconds(const DeviceFacts& device, int64_t parts, int64_t channels) {
    constexpr double kCombineMicroseconds = 4.5;
    return kCombineMicroseconds + 2 * double(bytes(parts, channels)) / device.bytes_per_us;
  }
};

// What the gradient reads for each channel.
struct NormInputs {
  NormParameters arrays;
  bool parameters_are_float = false;
  float epsilon = 0;
  Divisor set_channels;
  int image_sets = 0;  // from one image's statistics to the next's

  NormInputs() = default;
  NormInputs(const Norm& norm, const NormParameters& given, int64_t channels)
      : arrays(given),
        parameters_are_float(norm.parameter_type == DataType::kFloat),
        epsilon(float(norm.epsilon)),
        set_channels(norm.mode == NormMode::kGroup ? channels / norm.groups : 1),
        image_sets(norm.is_per_image() ? int(channels) / set_channels.value : 0) {}

  HOST_DEVICE int set_of(int image, int channel) const { return image * image_sets + set_channels.quotient(channel); }
};

// What none of these kernels takes of the parts after the convolution.
Refusal refuse_parts(const Fusion& fusion);

// Launches the kernel that turns the partial results into the statistics or the sums.
void combine_partials(Context& context, const Fusion& fusion, const FusionData& data, int64_t images, int64_t parts,
                      const Partials& partials);

}  // namespace convprim
