#include "harness/device.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "harness/check.h"
#include "harness/report.h"

namespace test {
namespace {

// A sanitizer sees every stray access, reads too, where there are no guards.
size_t guard_bytes() {
  static const size_t kBytes = from_environment("CONVPRIM_TEST_GUARDS", 1) != 0 ? 4096 : 0;
  return kBytes;
}

constexpr unsigned char kBlank = 0xff;

// Empty if every byte is blank. Places are counted from `origin`.
std::string stray_bytes(const Buffer::Image& image, int64_t origin) {
  const int64_t count = int64_t(image.size()) - std::count(image.begin(), image.end(), kBlank);
  if (count == 0) return "";
  const auto first = std::find_if(image.begin(), image.end(), [](unsigned char byte) { return byte != kBlank; });
  return std::to_string(count) + " bytes of guards or gaps were overwritten, the first at byte " +
         std::to_string(first - image.begin() - origin);
}

std::vector<int64_t> offsets_of(const Dims& dims, const Dims& strides) {
  std::vector<int64_t> offsets{0};
  for (size_t step = 0; step < dims.size(); ++step) {
    const size_t axis = step == 0 ? 0 : step + 1 == dims.size() ? 1 : step + 1;
    std::vector<int64_t> finer;
    finer.reserve(offsets.size() * dims[axis]);
    for (const int64_t offset : offsets)
      for (int64_t i = 0; i < dims[axis]; ++i) finer.push_back(offset + i * strides[axis]);
    offsets.swap(finer);
  }
  return offsets;
}

}  // namespace

void ok(convprimStatus_t status) {
  if (status != CONVPRIM_STATUS_SUCCESS)
    throw std::runtime_error(std::string(convprimGetErrorString(status)) + ": " + convprimGetLastErrorMessage());
}

int64_t from_environment(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr && *text != 0 ? std::stoll(text) : otherwise;
}

TensorDescriptor describe_tensor(convprimDataType_t type, const Dims& dims, const Dims& strides) {
  TensorDescriptor descriptor(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor);
  ok(convprimSetTensorDescriptor(descriptor, type, int(dims.size()), dims.data(), strides.data()));
  return descriptor;
}

int capability_of(const Device& device) {
  convprimDeviceProperties_t properties;
  ok(convprimGetDeviceProperties(device, &properties));
  return properties.computeCapability;
}

Device device_for_this_thread(int ordinal) {
  constexpr uintptr_t kPerThreadStream = 2;  // cudaStreamPerThread
  Device device(ordinal);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  ok(device.is_gpu() ? convprimSetStream(device, reinterpret_cast<void*>(kPerThreadStream))
                     : convprimSetHostThreads(device, 1));
  return device;
}

void on_host(void (*test)(Device&)) {
  count_test(false);
  Device host(CONVPRIM_DEVICE_HOST);
  run_test(test, host);
}

void on_gpu(void (*test)(Device&), const std::string& tags) {
  convprimHandle_t probe = nullptr;
  const bool absent = convprimCreate(&probe, 0) == CONVPRIM_STATUS_NO_DEVICE;
  if (probe != nullptr) convprimDestroy(probe);
  if (absent && from_environment("CONVPRIM_REQUIRE_GPU", 0) == 0) return count_test(true);
  Device gpu(0);
  auto has = [&](const char* tag) { return tags.find(tag) != std::string::npos; };
  const int capability = capability_of(gpu);
  const bool skipped = (has("[sm80]") && capability < 80) || (has("[hopper]") && capability != 90) ||
                       (has("[turing]") && capability != 75);
  count_test(skipped);
  if (!skipped) run_test(test, gpu);
}

Dims strides_of(const Dims& dims, const Storage& storage) {
  const size_t rank = dims.size();
  std::vector<size_t> innermost_first;
  for (size_t axis = rank - 1; axis >= 2; --axis) innermost_first.push_back(axis);
  innermost_first.insert(storage.layout == Layout::kNhwc ? innermost_first.begin() : innermost_first.end(), 1);
  innermost_first.push_back(0);
  const bool odd = storage.layout == Layout::kOdd;
  Random random(product(dims) + dims[1]);
  for (size_t i = 1; odd && i < rank; ++i) std::swap(innermost_first[i], innermost_first[random.bits() % (i + 1)]);

  Dims strides(rank);
  int64_t stride = odd ? 2 : 1;
  for (const size_t axis : innermost_first) {
    strides[axis] = stride;
    stride = stride * dims[axis] + (axis == innermost_first[0] ? storage.gap : 0) + (odd ? 1 : 0);
  }
  if (storage.layout == Layout::kBroadcast) strides[0] = 0;
  return strides;
}

Buffer::Buffer(const Device& device, size_t bytes, size_t shift)
    : device_(device), start_(guard_bytes() + shift), bytes_(bytes) {
  void* memory = nullptr;
  ok(convprimMalloc(device, &memory, start_ + bytes + guard_bytes()));
  memory_.reset(static_cast<char*>(memory), [device](char* pointer) { convprimFree(device, pointer); });
}

void Buffer::fill_with_nan() const {
  static const Image kSeed(size_t(1) << 20, kBlank);
  const size_t total = start_ + bytes_ + guard_bytes();
  ok(convprimMemcpy(device_, memory_.get(), kSeed.data(), std::min(total, kSeed.size())));
  for (size_t done = kSeed.size(); done < total; done *= 2)
    ok(convprimMemcpy(device_, memory_.get() + done, memory_.get(), std::min(done, total - done)));
}

std::string Buffer::damage() const {
  if (guard_bytes() == 0) return "";
  Image guard(guard_bytes());
  for (const int64_t place : {-int64_t(guard_bytes()), int64_t(bytes_)}) {
    ok(convprimMemcpy(device_, guard.data(), data() + place, guard_bytes()));
    if (std::string stray = stray_bytes(guard, -place); !stray.empty()) return stray;
  }
  return "";
}

Buffer::Image Buffer::blank_image() const {
  Image image(start_ + bytes_ + guard_bytes(), kBlank);
  return image;
}

void Buffer::upload(const Image& image) const {
  ok(convprimMemcpy(device_, memory_.get(), image.data(), image.size()));
}

Buffer::Image Buffer::download() const {
  Image image = blank_image();
  ok(convprimMemcpy(device_, image.data(), memory_.get(), image.size()));
  return image;
}

DeviceTensor::DeviceTensor(const Device& device, convprimDataType_t type, const Dims& dims, const Storage& storage)
    : type_(type),
      dims_(dims),
      strides_(strides_of(dims, storage)),
      descriptor_(describe_tensor(type, dims, strides_)),
      offsets_(offsets_of(dims, strides_)),
      buffer_(device, offsets_.empty() ? 0 : (offsets_.back() + 1) * bytes_of(type), storage.shift * bytes_of(type)),
      written_(buffer_.blank_image()) {
  restore();
}

DeviceTensor::DeviceTensor(const Device& device, convprimDataType_t type, const Values& values, const Storage& storage)
    : DeviceTensor(device, type, values.dims, storage) {
  write(values);
}

void DeviceTensor::write(const Values& values) {
  const int size = bytes_of(type_);
  for (size_t i = 0; i < offsets_.size(); ++i)
    encode(type_, values.data.at(i), &written_[buffer_.start() + offsets_[i] * size]);
  restore();
}

Values DeviceTensor::values_in(const Buffer::Image& image) const {
  Values values(dims_);
  const int size = bytes_of(type_);
  for (size_t i = 0; i < offsets_.size(); ++i)
    values.data[i] = decode(type_, &image[buffer_.start() + offsets_[i] * size]);
  return values;
}

std::string DeviceTensor::mismatch(const Values& exact, const Tolerance& tolerance) const {
  return mismatch(buffer_.download(), exact, tolerance);
}

std::string DeviceTensor::mismatch(Buffer::Image image, const Values& exact, const Tolerance& tolerance) const {
  const std::string wrong = test::mismatch(values_in(image), exact, type_, tolerance);
  const int size = bytes_of(type_);
  for (const int64_t offset : offsets_) std::memset(&image[buffer_.start() + offset * size], kBlank, size);
  const std::string stray = stray_bytes(image, int64_t(buffer_.start()));
  return wrong.empty() || stray.empty() ? wrong + stray : wrong + "\n" + stray;
}

}  // namespace test
