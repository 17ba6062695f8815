#include "api/checks.h"

#include <algorithm>
#include <cstdio>
#include <new>

#include "api/overlap.h"

namespace convprim {
namespace {

// Not a string, so that recording a failure cannot itself fail.
thread_local char last_message[1024];

convprimStatus_t record(convprimStatus_t status, const char* message) {
  std::snprintf(last_message, sizeof last_message, "%s", message);
  return status;
}

}  // namespace

convprimStatus_t record_failure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return record(CONVPRIM_STATUS_ALLOC_FAILED, "the host is out of memory");
  } catch (const std::exception& error) {
    return record(CONVPRIM_STATUS_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(CONVPRIM_STATUS_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

std::string shape_text(const int64_t* values, int count) {
  std::string shape;
  for (int i = 0; i < count; ++i) shape += text(i > 0 ? "x" : "", values[i]);
  return shape;
}

std::string shape_text(const Tensor& tensor, int rank) {
  return text(shape_text(tensor.dims, 2), "x", shape_text(tensor.dims + kRank - (rank - 2), rank - 2));
}

void check_pointer(const NamedTensor& operand) {
  if (operand.tensor.elements() == 0) return;
  const int bytes = element_bytes(operand.tensor.type);
  require(operand.data != nullptr, operand.name, " is null, but has ", operand.tensor.elements(), " elements");
  require(reinterpret_cast<uintptr_t>(operand.data) % bytes == 0, operand.name, " is not aligned to its elements of ",
          bytes, " bytes");
}

void check_no_overlap(const Tensor& tensor, const char* name) {
  const Overlap overlap = overlap_within(tensor);
  if (overlap == Overlap::kUndecided)
    fail(CONVPRIM_STATUS_NOT_SUPPORTED, name, "'s axes interleave too finely to check for overlap");
  require(overlap == Overlap::kNone, name, " is written, but its strides make its elements overlap");
}

void check_apart(const NamedTensor& written, const NamedTensor& other) {
  const Overlap overlap = overlap_between(written.tensor, written.data, other.tensor, other.data);
  if (overlap == Overlap::kUndecided)
    fail(CONVPRIM_STATUS_NOT_SUPPORTED, written.name, " and ", other.name,
         " interleave too finely to check for overlap");
  require(overlap == Overlap::kNone, written.name, " and ", other.name,
          written.data == other.data ? " are the same pointer, but " : " overlap, but ", written.name,
          " is written and needs memory of its own");
}

void check_operands(std::initializer_list<NamedTensor> inputs, const NamedTensor& output, bool in_place) {
  for (const NamedTensor& input : inputs) check_pointer(input);
  check_pointer(output);
  check_no_overlap(output.tensor, output.name);
  for (const NamedTensor& input : inputs) {
    if (in_place && input.data == output.data && output.tensor.elements() > 0) {
      require(input.tensor.type == output.tensor.type && input.tensor.same_strides(output.tensor), output.name, " and ",
              input.name, " are the same pointer, but differ in type or strides");
    } else {
      check_apart(output, input);
    }
  }
}

Tensor plain_memory(size_t bytes) {
  return {DataType::kUint8, {int64_t(std::min<size_t>(bytes, kMaxSize)), 1, 1, 1, 1}, {1}};
}

void check_workspace(const void* workspace, size_t bytes, std::initializer_list<NamedTensor> operands) {
  if (bytes == 0) return;
  require(workspace != nullptr, "workspace is null, but bytes is ", bytes);
  const Tensor memory = plain_memory(bytes);
  for (const NamedTensor& operand : operands)
    if (operand.data != nullptr) check_apart({"workspace", memory, workspace}, operand);
}

}  // namespace convprim

const char* convprimGetLastErrorMessage() { return convprim::last_message; }
