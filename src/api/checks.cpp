#include "api/checks.h"

#include <algorithm>
#include <cstdio>
#include <new>

namespace convprim {
namespace {

// Not a string, so that recording a failure cannot itself fail.
thread_local char last_message[1024];

convprimStatus_t record(convprimStatus_t status, const char* message) {
  std::snprintf(last_message, sizeof last_message, "%s", message);
  return status;
}

// Two elements collide if some steps along the axes, not all zero, add up to no distance. The search takes the axes
// from the largest stride down, and tries only the steps that the remaining axes could undo: one each if they nest.
class OverlapSearch {
 public:
  OverlapSearch(const Tensor& tensor, const char* name) : name_(name) {
    for (int dim = 0; dim < kRank; ++dim) {
      if (tensor.dims[dim] == 1) continue;
      const Step step{std::abs(tensor.strides[dim]), tensor.dims[dim] - 1};
      int at = count_++;
      for (; at > 0 && axes_[at - 1].stride < step.stride; --at) axes_[at] = axes_[at - 1];
      axes_[at] = step;
    }
  }

  bool overlaps() { return count_ > 0 && (axes_[count_ - 1].stride == 0 || collides(0, 0, false)); }

 private:
  struct Step {
    int64_t stride, most;
  };

  bool collides(int axis, int64_t distance, bool moved) {
    if (axis == count_) return moved;
    if (--tries_ == 0) fail(CONVPRIM_STATUS_NOT_SUPPORTED, name_, "'s axes interleave too finely to check for overlap");
    int64_t rest = 0;
    for (int later = axis + 1; later < count_; ++later) rest += axes_[later].stride * axes_[later].most;
    const auto [stride, most] = axes_[axis];
    const int64_t low = std::max(moved ? -most : 0, -floor_div(rest + distance, stride));
    const int64_t high = std::min(most, floor_div(rest - distance, stride));
    for (int64_t steps = low; steps <= high; ++steps)
      if (collides(axis + 1, distance + steps * stride, moved || steps != 0)) return true;
    return false;
  }

  const char* name_;
  Step axes_[kRank] = {};
  int count_ = 0, tries_ = 1 << 20;
};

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

void check_pointer(const Operand& operand) {
  if (operand.tensor.elements() == 0) return;
  const int bytes = element_bytes(operand.tensor.type);
  require(operand.data != nullptr, operand.name, " is null, but has ", operand.tensor.elements(), " elements");
  require(reinterpret_cast<uintptr_t>(operand.data) % bytes == 0, operand.name, " is not aligned to its elements of ",
          bytes, " bytes");
}

void check_no_overlap(const Tensor& tensor, const char* name) {
  require(tensor.elements() == 0 || !OverlapSearch(tensor, name).overlaps(), name,
          " is written, but its strides make its elements overlap");
}

void check_operands(std::initializer_list<Operand> inputs, const Operand& output, bool in_place) {
  for (const Operand& input : inputs) check_pointer(input);
  check_pointer(output);
  check_no_overlap(output.tensor, output.name);
  for (const Operand& input : inputs) {
    if (input.data != output.data || input.tensor.elements() == 0 || output.tensor.elements() == 0) continue;
    require(in_place, output.name, " and ", input.name,
            " are the same pointer, but an output must not overlap an input");
    require(input.tensor.type == output.tensor.type && input.tensor.same_strides(output.tensor), output.name, " and ",
            input.name, " are the same pointer, but differ in type or strides");
  }
}

}  // namespace convprim

const char* convprimGetLastErrorMessage() { return convprim::last_message; }
