// Vectors in the compiler's own types, and code compiled for each instruction set and chosen at run time.
//
//   cpu::with_vectors(cpu::best_instruction_set(), [&](auto set) {
//     using V = cpu::Vector<float, decltype(set)>;
//     cpu::store(to, cpu::load<V>(from) * 2);
//   });
//
// All that the body calls is inlined into one function per set, where plain loops vectorise for that set too. The body
// of a parallel run is a function of its own, for the baseline: start the run first, and dispatch inside it.
#pragma once
#include <cstddef>
#include <utility>

#include "core/data_type.h"

// A function that takes or returns a vector must be inlined, in a debug build too, because the sets pass vectors in
// different ways. That leaves nothing for the compiler's warning on the matter to find.
#define VECTOR_INLINE [[gnu::always_inline]] inline
#pragma GCC diagnostic ignored "-Wpsabi"

#ifdef __x86_64__
#define VECTOR_TARGET(features) gnu::target(features)
#else
#define VECTOR_TARGET(features)
#endif

namespace convprim::cpu {

// Each includes those before it. The baseline is whatever the compiler targets: SSE2, or Neon on Arm.
enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

inline InstructionSet best_instruction_set() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return InstructionSet::kBaseline;
  const bool wide =
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return wide ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
#else
  return InstructionSet::kBaseline;
#endif
}

// Calls function(set) for each set that this machine has, so that a solver can offer a plan for each.
template <class Function>
void for_each_instruction_set(Function&& function) {
  for (int set = int(best_instruction_set()); set >= 0; --set) function(InstructionSet(set));
}

constexpr const char* set_name(InstructionSet set) {
  return set == InstructionSet::kAvx512 ? "avx512" : set == InstructionSet::kAvx2 ? "avx2" : "baseline";
}
constexpr int vector_bytes(InstructionSet set) { return 16 << int(set); }

// The sets as types. Set::run(body) calls body(Set{}) as a function of its own, compiled for the set.
struct Baseline {
  static constexpr InstructionSet kName = InstructionSet::kBaseline;
  static constexpr int kBytes = 16, kRegisters = 16;
  template <class Body>
  [[gnu::flatten, gnu::noinline]] static void run(Body&& body) {
    body(Baseline{});
  }
};
struct Avx2 {
  static constexpr InstructionSet kName = InstructionSet::kAvx2;
  static constexpr int kBytes = 32, kRegisters = 16;
  template <class Body>
  [[VECTOR_TARGET("avx2,fma"), gnu::flatten, gnu::noinline]] static void run(Body&& body) {
    body(Avx2{});
  }
};
struct Avx512 {
  static constexpr InstructionSet kName = InstructionSet::kAvx512;
  static constexpr int kBytes = 64, kRegisters = 32;
  template <class Body>
  [[VECTOR_TARGET("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq"), gnu::flatten, gnu::noinline]] static void run(
      Body&& body) {
    body(Avx512{});
  }
};

// Calls function(Set{}) with the type of `set`, as ordinary code: for choosing among instances of a template.
template <class Function>
auto with_set([[maybe_unused]] InstructionSet set, Function&& function) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return function(Avx512{});
  if (set == InstructionSet::kAvx2) return function(Avx2{});
#endif
  return function(Baseline{});
}

// Calls body(Set{}), compiled for `set`.
template <class Body>
void with_vectors(InstructionSet set, Body&& body) {
  with_set(set, [&](auto type) { decltype(type)::run(body); });
}

template <class T, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(kCount * sizeof(T))]] = T;
};

// A full register of T. It has the arithmetic operators, also with a scalar on one side, and v[lane].
// a * b + c is one fused operation where the set has it.
template <class T, class Set>
using Vector = typename VectorOf<T, Set::kBytes / sizeof(T)>::Type;

template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);

namespace detail {
// With memcpy in place of this, GCC moves an AVX2 vector in two halves.
template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V vector;
};

// A part is 16 bytes of a vector. These two shuffles are one instruction each in every set.
template <class V>
constexpr int kPartLanes = 16 / sizeof(Element<V>);

// Within each part, interleaves the lower (kHalf = 0) or upper halves of a and b.
template <int kHalf, class V, size_t... kLane>
VECTOR_INLINE V zip_lanes(const V& a, const V& b, std::index_sequence<kLane...> /*lanes*/) {
  constexpr int kPart = kPartLanes<V>;
  return __builtin_shufflevector(
      a, b, (kLane / kPart * kPart + kLane % kPart / 2 + kHalf * kPart / 2 + kLane % 2 * kLanes<V>)...);
}
// The even (kOdd = 0) or odd parts of a, then those of b.
template <int kOdd, class V, size_t... kLane>
VECTOR_INLINE V unzip_parts(const V& a, const V& b, std::index_sequence<kLane...> /*lanes*/) {
  constexpr int kPart = kPartLanes<V>;
  return __builtin_shufflevector(a, b, ((kLane / kPart * 2 + kOdd) * kPart + kLane % kPart)...);
}
}  // namespace detail

// Neither needs more than the element's alignment.
template <class V>
VECTOR_INLINE V load(const Element<V>* from) {
  return reinterpret_cast<const detail::Unaligned<V>*>(from)->vector;
}
template <class V>
VECTOR_INLINE void store(Element<V>* to, const V& vector) {
  reinterpret_cast<detail::Unaligned<V>*>(to)->vector = vector;
}

// Transposes a square of as many vectors as each has lanes.
template <class V>
VECTOR_INLINE void transpose(V* rows) {
  constexpr int kCount = kLanes<V>, kPart = detail::kPartLanes<V>;
  constexpr std::make_index_sequence<kCount> kEachLane;
  // The first rounds transpose the small squares that the parts make, and the rest move those squares into place.
#pragma GCC unroll 4
  for (int round = 1; round < kCount; round *= 2) {
    V next[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      if (round < kPart) {
        const int first = i / (kPart / 2) * kPart + i % (kPart / 2);
        next[2 * i] = detail::zip_lanes<0>(rows[first], rows[first + kPart / 2], kEachLane);
        next[2 * i + 1] = detail::zip_lanes<1>(rows[first], rows[first + kPart / 2], kEachLane);
      } else {
        const int first = i / kPart * 2 * kPart + i % kPart, second = (first + kPart) % kCount;
        next[i] = detail::unzip_parts<0>(rows[first], rows[second], kEachLane);
        next[i + kCount / 2] = detail::unzip_parts<1>(rows[first], rows[second], kEachLane);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) rows[i] = next[i];
  }
}

}  // namespace convprim::cpu
