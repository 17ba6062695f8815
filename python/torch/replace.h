// Makes a C++ function stand in for one of PyTorch's own kernels, with the types of operator.h:
//
//   const Replacement kPool = replace<average_pool>("avg_pool2d");
//
// A function that throws Error or OutOfMemory has declined, and must not have changed its arguments. The call then goes
// to PyTorch's kernel, so a mistake raises PyTorch's own error. convprim/torch/_enable.py says which are installed.
#pragma once
#include <array>
#include <map>

#include "operator.h"

namespace convprim::pytorch {

// Runs an operator that Python defines in the namespace convprim_python, and raises what it raised.
void call_python_operator(const std::string& name, shim::Value* stack);

template <class Result, class... Arguments>
Result ask_python(const std::string& name, const Arguments&... arguments) {
  std::array stack = {Boxed<Arguments>::give(arguments)...};
  call_python_operator(name, stack.data());
  return Boxed<Result>::take(stack[0]);
}

// Constructing one adds it to those that can be installed.
struct Replacement {
  Replacement(const char* name, shim::Kernel kernel) { all()[name] = kernel; }

  static std::map<std::string, shim::Kernel>& all() {
    static std::map<std::string, shim::Kernel> kernels;
    return kernels;
  }
};

template <auto kFunction>
struct ReplacingKernel {
  static inline const char* name = nullptr;

  static void run(shim::Value* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
    auto arguments = take_arguments(kFunction, stack);
    std::string reason;
    try {
      give_all(stack, std::apply(kFunction, arguments));
      static const std::string served = std::string("aten::") + name + " ran on convprim";
      convprimLogRemark(served.c_str());
      return;
    } catch (const Error& error) {
      if (error.status() == CONVPRIM_STATUS_EXECUTION_FAILED) throw;
      reason = error.what();
    } catch (const OutOfMemory& error) {
      reason = error.what();
    }
    convprimLogRemark((std::string("aten::") + name + " is left to PyTorch: " + reason).c_str());
    give_all(stack, std::move(arguments));
    call_python_operator(name, stack);
  }
};

template <auto kFunction>
Replacement replace(const char* name) {
  using Kernel = ReplacingKernel<kFunction>;
  Kernel::name = name;
  return {name, Kernel::run};
}

// Declines unless the condition holds.
inline void serve_if(bool condition, const char* reason) {
  if (!condition) refuse(reason);
}

// PyTorch lets one number stand for all axes.
inline Ints per_axis(const Ints& numbers, int rank) {
  if (numbers.size() == 1) return Ints(rank, numbers[0]);
  serve_if(int(numbers.size()) == rank, "a list does not have a number for each axis");
  return numbers;
}

inline void require_alike(const Tensor& first, const Tensor& second) {
  serve_if(first && second, "a tensor is undefined");
  serve_if(first.type() == second.type() && first.device() == second.device(), "the types or the devices differ");
}

}  // namespace convprim::pytorch
