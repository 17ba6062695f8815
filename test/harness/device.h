// The device under test, and tensors in its memory with guard bytes round them.
#pragma once
#include <functional>
#include <memory>

#include "harness/values.h"

namespace test {

// Throws the library's message unless the status is SUCCESS.
void ok(convprimStatus_t status);
int64_t from_environment(const char* name, int64_t otherwise);

// Owns a handle or a descriptor, and converts to it.
template <class Object>
class Owned {
 public:
  template <class... Arguments>
  Owned(convprimStatus_t (*create)(Object*, Arguments...), convprimStatus_t (*destroy)(Object),
        Arguments... arguments) {
    Object object = nullptr;
    ok(create(&object, arguments...));
    object_.reset(object, destroy);
  }
  operator Object() const { return object_.get(); }  // NOLINT(google-explicit-constructor)

 private:
  std::shared_ptr<std::remove_pointer_t<Object>> object_;
};

using TensorDescriptor = Owned<convprimTensorDescriptor_t>;
TensorDescriptor describe_tensor(convprimDataType_t type, const Dims& dims, const Dims& strides);

// A handle.
class Device : public Owned<convprimHandle_t> {
 public:
  explicit Device(int ordinal) : Owned(convprimCreate, convprimDestroy, ordinal), ordinal_(ordinal) {}
  int ordinal() const { return ordinal_; }
  bool is_gpu() const { return ordinal_ >= 0; }

 private:
  int ordinal_;
};

// 10 * major + minor, or 0 for the host.
int capability_of(const Device& device);
// The RTX cards give a block 99 KB, which some kernels' largest tiles do not fit.
inline bool has_little_shared_memory(const Device& device) {
  const int capability = capability_of(device);
  return capability == 86 || capability == 89 || capability >= 120;
}

// A handle that neither waits for other threads' streams nor starts threads of its own.
Device device_for_this_thread(int ordinal);

// Without a GPU, on_gpu counts the test as skipped, or fails it under CONVPRIM_REQUIRE_GPU=1.
void on_host(void (*test)(Device&));
void on_gpu(void (*test)(Device&), const std::string& tags);

enum class Layout {
  kNchw,
  kNhwc,
  kOdd,       // the axes in an order that follows from the dims, with gaps between all elements
  kBroadcast  // as kNchw, with stride 0 on the first axis; only for inputs
};

// How a tensor lies in memory.
struct Storage {
  Layout layout = Layout::kNchw;
  int64_t gap = 0;    // unused elements after each run of the innermost axis: with kNhwc, a slice of the channels
  int64_t shift = 0;  // elements by which the pointer misses an aligned address
};
constexpr Storage kNchw{Layout::kNchw}, kNhwc{Layout::kNhwc}, kOdd{Layout::kOdd};

Dims strides_of(const Dims& dims, const Storage& storage);

// Device memory between guards. Guards and unset contents are bytes of 0xff, a NaN in every type.
class Buffer {
 public:
  Buffer(const Device& device, size_t bytes, size_t shift = 0);
  char* data() const { return memory_.get() + start_; }
  size_t bytes() const { return bytes_; }
  void fill_with_nan() const;
  // Empty, or where a guard was overwritten.
  std::string damage() const;

  // An image is a host copy of the guards and the contents, which begin at start().
  using Image = std::vector<unsigned char>;
  size_t start() const { return start_; }
  Image blank_image() const;
  void upload(const Image& image) const;
  Image download() const;

 private:
  Device device_;
  size_t start_, bytes_;
  std::shared_ptr<char> memory_;
};

class DeviceTensor {
 public:
  // Full of NaN.
  DeviceTensor(const Device& device, convprimDataType_t type, const Dims& dims, const Storage& storage = {});
  DeviceTensor(const Device& device, convprimDataType_t type, const Values& values, const Storage& storage = {});

  convprimTensorDescriptor_t descriptor() const { return descriptor_; }
  void* data() const { return offsets_.empty() ? nullptr : buffer_.data(); }
  convprimDataType_t type() const { return type_; }
  const Dims& dims() const { return dims_; }
  const Buffer& buffer() const { return buffer_; }
  // Where each of the Values lies, in elements.
  const std::vector<int64_t>& offsets() const { return offsets_; }

  void write(const Values& values);
  // What was last written: rounded to the type, and repeated along a broadcast axis.
  Values written() const { return values_in(written_); }
  void restore() const { buffer_.upload(written_); }
  bool is_unchanged() const { return buffer_.download() == written_; }
  Values read() const { return values_in(buffer_.download()); }
  // Empty if the elements match and the gaps and guards are untouched.
  std::string mismatch(const Values& exact, const Tolerance& tolerance = {}) const;
  std::string mismatch(Buffer::Image image, const Values& exact, const Tolerance& tolerance) const;

 private:
  Values values_in(const Buffer::Image& image) const;

  convprimDataType_t type_;
  Dims dims_, strides_;
  TensorDescriptor descriptor_;
  std::vector<int64_t> offsets_;
  Buffer buffer_;
  Buffer::Image written_;
};

}  // namespace test
