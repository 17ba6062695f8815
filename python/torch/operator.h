// Makes a C++ function an operator of PyTorch, for CPU and CUDA tensors, below autograd. In any file:
//
//   Tensor scale(const Tensor& x, const std::optional<Tensor>& factors, const Ints& axes, double gain) { ... }
//   const Operator kScale = define<scale>("scale(Tensor x, Tensor? factors, int[] axes, float gain) -> Tensor");
//
// Python then has torch.ops.convprim.scale. The function's types must be the schema's, which nothing checks:
//
//   Tensor: Tensor       int, SymInt: int64_t      float: double      bool: bool
//   T?: std::optional<T>        T[]: std::vector<T>        several results: std::tuple        none: void
#pragma once
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>

#include "interpreter.h"
#include "tensor.h"

namespace convprim::pytorch {

// How a type lies on an operator's stack. `take` and `give` both move the ownership.
template <class T>
struct Boxed {
  static_assert(std::is_same_v<T, int64_t> || std::is_same_v<T, double> || std::is_same_v<T, bool>);
  static T take(shim::Value value) {
    T number;
    std::memcpy(&number, &value, sizeof(T));
    return number;
  }
  static shim::Value give(T number) {
    shim::Value value = 0;
    std::memcpy(&value, &number, sizeof(T));
    return value;
  }
};

template <>
struct Boxed<Tensor> {
  static Tensor take(shim::Value value) { return Tensor(reinterpret_cast<shim::Tensor*>(value)); }
  static shim::Value give(Tensor tensor) { return reinterpret_cast<shim::Value>(tensor.release()); }
};

template <class T>
struct Boxed<std::optional<T>> {
  static std::optional<T> take(shim::Value value) {
    const std::unique_ptr<shim::Value> inner(reinterpret_cast<shim::Value*>(value));
    if (!inner) return std::nullopt;
    T content = Boxed<T>::take(*inner);
    if constexpr (std::is_same_v<T, Tensor>) {
      if (!content) return std::nullopt;  // PyTorch's own code says "none" with an undefined tensor
    }
    return content;
  }
  static shim::Value give(std::optional<T> content) {
    return content ? reinterpret_cast<shim::Value>(new shim::Value(Boxed<T>::give(std::move(*content)))) : 0;
  }
};

template <class T>
struct Boxed<std::vector<T>> {
  static std::vector<T> take(shim::Value value) {
    auto* const list = reinterpret_cast<shim::List*>(value);
    size_t size = 0;
    shim::require(shim::torch_list_size(list, &size));
    std::vector<T> items;
    items.reserve(size);
    for (size_t index = 0; index < size; ++index) {
      shim::Value item = 0;
      shim::require(shim::torch_list_get_item(list, index, &item));
      items.push_back(Boxed<T>::take(item));
    }
    shim::torch_delete_list(list);
    return items;
  }
  // NOLINTNEXTLINE(performance-unnecessary-value-param): tensors are moved out of it
  static shim::Value give(std::vector<T> items) {
    shim::List* list = nullptr;
    shim::require(shim::torch_new_list_reserve_size(items.size(), &list));
    for (auto&& item : items) shim::require(shim::torch_list_push_back(list, Boxed<T>::give(std::move(item))));
    return reinterpret_cast<shim::Value>(list);
  }
};

// Writes a function's result, or each member of a tuple, to the stack.
template <class T>
void give_all(shim::Value* stack, T value) {
  *stack = Boxed<T>::give(std::move(value));
}
template <class... T>
void give_all(shim::Value* stack, std::tuple<T...> values) {
  std::apply([&](T&... value) { (give_all(stack++, std::move(value)), ...); }, values);
}

template <class... T, size_t... kIndex>
std::tuple<T...> take_all([[maybe_unused]] const shim::Value* stack, std::index_sequence<kIndex...>) {
  return {Boxed<T>::take(stack[kIndex])...};
}

// Reads the arguments that a function takes.
template <class Result, class... Arguments>
auto take_arguments(Result (*)(Arguments...), const shim::Value* stack) {
  return take_all<std::decay_t<Arguments>...>(stack, std::index_sequence_for<Arguments...>());
}

template <auto kFunction>
void run_boxed(shim::Value* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  auto arguments = take_arguments(kFunction, stack);
  try {
    if constexpr (std::is_void_v<decltype(std::apply(kFunction, std::move(arguments)))>) {
      std::apply(kFunction, std::move(arguments));
    } else {
      give_all(stack, std::apply(kFunction, std::move(arguments)));
    }
  } catch (const OutOfMemory& error) {
    raise_out_of_memory(error.what());
  }
}

// Constructing one adds it to those that the import registers.
struct Operator {
  Operator(const char* schema, shim::Kernel kernel) { all().emplace_back(schema, kernel); }

  static std::vector<std::pair<std::string, shim::Kernel>>& all() {
    static std::vector<std::pair<std::string, shim::Kernel>> operators;
    return operators;
  }
};

template <auto kFunction>
Operator define(const char* schema) {
  return {schema, run_boxed<kFunction>};
}

}  // namespace convprim::pytorch
