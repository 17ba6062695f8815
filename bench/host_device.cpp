#include <Eigen/Core>
#include <algorithm>
#include <chrono>
#include <cstring>

#include "device.h"

namespace bench {
namespace {

constexpr double kBurstMicroseconds = 20e3;  // long enough to ride out a time slice lost to another process
constexpr double kLeastCalls = 3, kMostCalls = 200;

template <class Function>
void with_type(convprimDataType_t type, Function function) {
  if (type == CONVPRIM_DATA_FLOAT) function(float{});
  if (type == CONVPRIM_DATA_DOUBLE) function(double{});
  if (type == CONVPRIM_DATA_HALF) function(Eigen::half{});
  if (type == CONVPRIM_DATA_BFLOAT16) function(Eigen::bfloat16{});
}

template <class T>
double load(const void* data, int64_t offset) {
  return double(static_cast<const T*>(data)[offset]);
}

double time_call(const Call& call, int set) {
  const auto start = std::chrono::steady_clock::now();
  call(set);
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

class HostDevice final : public Device {
 public:
  using Device::Device;

  bool usable() override { return true; }
  void poison(void* data, size_t bytes) override { std::memset(data, 0xff, bytes); }

  bool all_finite(convprimDataType_t type, const void* data, int64_t count) override {
    bool finite = true;
    with_type(type, [&](auto zero) {
      for (int64_t i = 0; i < count && finite; ++i) finite = std::isfinite(load<decltype(zero)>(data, i));
    });
    return finite;
  }

  std::vector<double> gather(convprimDataType_t type, const void* data, const Sizes& offsets) override {
    std::vector<double> values;
    with_type(type, [&](auto zero) {
      for (const int64_t offset : offsets) values.push_back(load<decltype(zero)>(data, offset));
    });
    return values;
  }

  std::vector<double> evaluate(const Reference& reference, const std::vector<Index>& outputs) override {
    std::vector<double> sums(outputs.size());
    const int64_t terms = reference.terms();
    with_type(reference.type, [&](auto zero) {
      for (size_t i = 0; i < outputs.size(); ++i)
        for (int64_t term = 0; term < terms; ++term) sums[i] += reference.term(outputs[i], term, load<decltype(zero)>);
    });
    return sums;
  }

  double time_once(const Call& call) override { return time_call(call, 0); }

  std::vector<double> time_bursts(const Call& call, int sets, double expected, int bursts) override {
    std::vector<double> samples(bursts * size_t(std::clamp(kBurstMicroseconds / expected, kLeastCalls, kMostCalls)));
    for (int set = 1; set < sets; ++set) call(set);  // the first write to a page is slow
    for (size_t i = 0; i < samples.size(); ++i) samples[i] = time_call(call, int(i % sets));
    return samples;
  }

 private:
  void fill(convprimDataType_t type, void* data, int64_t first, int64_t end) override {
    with_type(type, [&](auto zero) {
      using T = decltype(zero);
      for (int64_t i = first; i < end; ++i) static_cast<T*>(data)[i] = T(random_normal(i));
    });
  }
};

}  // namespace

std::unique_ptr<Device> make_host_device(Handle handle) { return std::make_unique<HostDevice>(std::move(handle)); }

}  // namespace bench
