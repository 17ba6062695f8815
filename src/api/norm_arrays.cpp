// The C API: the calls that take the small arrays of many batch norms.
#include "api/descriptors.h"
#include "norm/batch_norms.h"
#include "runtime/device.h"

namespace convprim {
namespace {

// The checks of one entry. Its name is worded only on failure, since a step checks hundreds of arrays.
class Entry {
 public:
  Entry(int index, int64_t channels, convprimDataType_t type) : index_(index) {
    check(channels >= 1 && channels <= kMaxSize, "channels is ", channels, ", but must be from 1 to 2^48");
    check(unsigned(type) <= CONVPRIM_DATA_BFLOAT16, "type is ", int(type), ", which is no data type");
  }

  template <class... Parts>
  void check(bool condition, const Parts&... parts) const {
    require(condition, "norms[", index_, "].", parts...);
  }

  void check_array(const char* name, const void* data, DataType type, bool is_optional = false) const {
    check(data != nullptr || is_optional, name, " is null");
    check(reinterpret_cast<uintptr_t>(data) % element_bytes(type) == 0, name, " is not aligned to its elements of ",
          element_bytes(type), " bytes");
  }

 private:
  int index_;
};

void check_entry(int index, const convprimRunningStatistics_t& norm) {
  const Entry entry(index, norm.channels, norm.type);
  const auto type = DataType(norm.type);
  entry.check(norm.count >= 2, "count is ", norm.count, ", but an unbiased variance needs at least 2 values");
  entry.check(std::isfinite(norm.momentum), "momentum is not finite");
  entry.check_array("mean", norm.mean, sum_type(type));
  entry.check_array("variance", norm.variance, sum_type(type));
  entry.check_array("runningMean", norm.runningMean, type);
  entry.check_array("runningVariance", norm.runningVariance, type);
  entry.check(norm.runningMean != norm.runningVariance, "runningMean and runningVariance are the same pointer");
}

void check_entry(int index, const convprimBatchNormFold_t& norm) {
  const Entry entry(index, norm.channels, norm.type);
  const auto type = DataType(norm.type);
  entry.check(norm.epsilon >= 0 && std::isfinite(norm.epsilon), "epsilon must be finite and at least 0");
  entry.check_array("weight", norm.weight, type, true);
  entry.check_array("bias", norm.bias, type, true);
  entry.check_array("convolutionBias", norm.convolutionBias, type, true);
  entry.check_array("runningMean", norm.runningMean, type, true);
  entry.check_array("runningVariance", norm.runningVariance, type, true);
  entry.check_array("scale", norm.scale, sum_type(type));
  entry.check_array("shift", norm.shift, sum_type(type));
  entry.check(norm.scale != norm.shift, "scale and shift are the same pointer");
}

template <class Struct>
convprimStatus_t check_and_process(convprimHandle_t handle, int count, const Struct* norms) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    require(count >= 0, "count is ", count, ", but must be at least 0");
    if (count > 0) non_null(norms, "norms");
    for (int i = 0; i < count; ++i) check_entry(i, norms[i]);
    process_batch_norms(context_of(handle), norms, count);
  });
}

}  // namespace
}  // namespace convprim

convprimStatus_t convprimUpdateRunningStatistics(convprimHandle_t handle, int count,
                                                 const convprimRunningStatistics_t* norms) {
  return convprim::check_and_process(handle, count, norms);
}

convprimStatus_t convprimFoldBatchNorms(convprimHandle_t handle, int count, const convprimBatchNormFold_t* norms) {
  return convprim::check_and_process(handle, count, norms);
}
