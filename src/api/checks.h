// The exception barrier, and the argument checks that all entry points share.
#pragma once
#include <initializer_list>

#include "core/error.h"
#include "core/tensor.h"

namespace convprim {

// No size, stride, padding or element count may pass this, so that sums and byte counts of them cannot overflow.
constexpr int64_t kMaxSize = int64_t(1) << 48;

// Called inside a catch block: keeps the message for convprimGetLastErrorMessage.
convprimStatus_t record_failure() noexcept;

template <class Body>
convprimStatus_t guarded(const Body& body) noexcept {
  try {
    body();
    return CONVPRIM_STATUS_SUCCESS;
  } catch (...) {
    return record_failure();
  }
}

// The message's parts are joined only on failure.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(CONVPRIM_STATUS_BAD_PARAM, parts...);
}

template <class T>
T& non_null(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is null");
  return *pointer;
}

// A descriptor that exists and has been set.
template <class Descriptor>
const Descriptor& ready(const Descriptor* descriptor, const char* name) {
  require(non_null(descriptor, name).is_set(), name, " was created but never set");
  return *descriptor;
}

// The library's own enums have the C enums' numbers.
template <class Own, class C>
Own checked_enum(C value, C last, const char* name) {
  require(unsigned(value) <= unsigned(last), name, " is ", int(value), ", but must be from 0 to ", int(last));
  return Own(value);
}

// Writes an output that may be null.
template <class T, class Value>
void give(T* output, const Value& value) {
  if (output != nullptr) *output = T(value);
}

// "2x3x8x8"
std::string shape_text(const int64_t* values, int count);
std::string shape_text(const Tensor& tensor, int rank);

// An argument that is a tensor with its memory.
struct NamedTensor {
  const char* name;
  const Tensor& tensor;
  const void* data;
};

// The pointer is aligned to an element, and not null unless the tensor is empty.
void check_pointer(const NamedTensor& operand);
// No two elements share an address.
void check_no_overlap(const Tensor& tensor, const char* name);
// No element of one shares a byte with an element of the other. Views that interleave, like channel slices, pass.
void check_apart(const NamedTensor& written, const NamedTensor& other);
// Checks all the pointers, and that the output overlaps neither itself nor an input.
// With `in_place`, an input of the output's type and strides may be the output.
void check_operands(std::initializer_list<NamedTensor> inputs, const NamedTensor& output, bool in_place = false);
// A stand-in tensor that covers so many bytes, for check_apart.
Tensor plain_memory(size_t bytes);
// The workspace is not null unless it is empty, and overlaps no operand. An operand with a null pointer is absent.
void check_workspace(const void* workspace, size_t bytes, std::initializer_list<NamedTensor> operands);

}  // namespace convprim
