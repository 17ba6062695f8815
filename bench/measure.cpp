#include "measure.h"

#include <unistd.h>

#include <algorithm>

namespace bench {
namespace {

constexpr double kRotationBytes = 128 << 20;                               // well over any cache
constexpr double kLongMicroseconds = 10e3, kLongHostMicroseconds = 200e3;  // one run of this length times itself
constexpr double kCallMicroseconds = 300;  // a shorter single run may be all the host's time, as in a call of cuBLAS

size_t aligned_bytes(int64_t elements, convprimDataType_t type) {
  constexpr size_t kAlignment = 512;  // as cudaMalloc's
  return (elements * element_bytes(type) + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

Workload::Workload(Device& device, const Row& row)
    : device_(device), row_(row), sets_(size_t(std::min(std::ceil(kRotationBytes / row.bytes()), double(kMostSets)))) {
  // The host promises memory that it does not have, and ends the process that touches it.
  if (!device.is_gpu() && row.bytes() > double(sysconf(_SC_PHYS_PAGES)) * double(sysconf(_SC_PAGESIZE)))
    throw std::runtime_error(
        format_number("the tensors take %.1f GB, which is more than the host has", row.bytes() / (1 << 30)));
  const convprimDataType_t type = row.configuration.type;
  const size_t output_bytes = aligned_bytes(row.output_elements, row.output_type);
  size_t input_bytes = 0;
  for (const int64_t count : row.input_elements) input_bytes += aligned_bytes(count, type);
  const char* input = device.random_data(type, sets_.size() * input_bytes);
  char* output = device.outputs(sets_.size() * output_bytes);
  for (Buffers& set : sets_) {
    for (size_t i = 0; i < row.input_elements.size(); ++i) {
      set.inputs.at(i) = input;
      input += aligned_bytes(row.input_elements[i], type);
    }
    set.output = output;
    output += output_bytes;
  }
  expected_ = row.expected(device, sets_[0]);
}

Measurement Workload::measure(const Candidate& candidate, int bursts, double give_up, double tolerance) {
  Measurement result{candidate.kernel, candidate.estimate, candidate.workspace};
  try {
    void* workspace = device_.workspace(candidate.workspace);
    for (Buffers& set : sets_) {
      set.workspace = workspace;
      if (candidate.prepare) candidate.prepare(set);
    }
    const Call call = [&](int set) { candidate.run(sets_[set]); };
    call(0);  // plans, and loads code
    device_.poison(sets_[0].output, row_.output_elements * element_bytes(row_.output_type));
    result.microseconds = device_.time_once(call);
    if (result.microseconds < std::min(std::max(give_up, kCallMicroseconds),
                                       bursts * (device_.is_gpu() ? kLongMicroseconds : kLongHostMicroseconds))) {
      std::vector<double> samples = device_.time_bursts(call, int(sets_.size()), result.microseconds, bursts);
      std::sort(samples.begin(), samples.end());
      result.microseconds = samples[samples.size() / 2];
    }
    if (candidate.decode) candidate.decode(sets_[0]);
    result.error = relative_error();
    if (!(result.error <= tolerance)) result.failure = "WRONG";
  } catch (const std::runtime_error& error) {
    result.failure = std::string("FAILED: ") + error.what();
  }
  return result;
}

double Workload::relative_error() {
  if (!device_.all_finite(row_.output_type, sets_[0].output, row_.output_elements)) return NAN;
  const std::vector<double> values = device_.gather(row_.output_type, sets_[0].output, expected_.offsets);
  double difference = 0, size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    difference += std::pow(values[i] - expected_.values[i], 2);
    size += std::pow(expected_.values[i], 2);
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

}  // namespace bench
