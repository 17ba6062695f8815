// Where rows run: its memory, its clock, and the reference computed beside the data.
#pragma once
#include <array>
#include <functional>

#include "descriptors.h"
#include "reference.h"

namespace bench {

// Runs one call on the tensors of set `set`.
using Call = std::function<void(int set)>;

class Device {
 public:
  explicit Device(Handle handle) : handle_(std::move(handle)) {}
  virtual ~Device() = default;

  convprimHandle_t handle() const { return handle_.get(); }
  std::string name() const { return properties_.name; }
  bool is_gpu() const { return properties_.computeCapability > 0; }
  bool is_h100() const { return bench::is_h100(properties_); }

  // Three kinds of memory that all rows share. A call may move what an earlier call of the same kind returned.
  const char* random_data(convprimDataType_t type, size_t bytes);  // never written by a row
  char* outputs(size_t bytes) { return outputs_.reserve(handle_, bytes); }
  char* workspace(size_t bytes) { return workspace_.reserve(handle_, bytes); }

  virtual void poison(void* data, size_t bytes) = 0;  // NaN in every type
  virtual bool all_finite(convprimDataType_t type, const void* data, int64_t count) = 0;
  virtual std::vector<double> gather(convprimDataType_t type, const void* data, const Sizes& offsets) = 0;
  virtual std::vector<double> evaluate(const Reference& reference, const std::vector<Index>& outputs) = 0;

  // Microseconds of one call on set 0, launch included.
  virtual double time_once(const Call& call) = 0;
  // Microseconds per call, several times over, of calls that take about `expected` and rotate over `sets`.
  virtual std::vector<double> time_bursts(const Call& call, int sets, double expected, int bursts) = 0;
  // False after a fault that nothing more can run after.
  virtual bool usable() = 0;

 protected:
  virtual void fill(convprimDataType_t type, void* data, int64_t first, int64_t end) = 0;

 private:
  struct Arena {
    std::shared_ptr<void> memory;
    size_t capacity = 0, filled = 0;

    char* reserve(const Handle& handle, size_t bytes);
  };

  Handle handle_;
  convprimDeviceProperties_t properties_ = device_properties(handle_);
  std::array<Arena, 4> random_;  // by type
  Arena outputs_, workspace_;
};

// "auto", "host" or a CUDA ordinal. `others` is what else the caller takes, for the message.
Handle open_handle(const std::string& device, const std::string& others = "");
std::unique_ptr<Device> open_device(const std::string& device);
std::unique_ptr<Device> make_host_device(Handle handle);
std::unique_ptr<Device> make_gpu_device(Handle handle, int ordinal);

}  // namespace bench
