// The two kinds of value that norms reduce. Both are stored as a pair, and start from zeros.
#pragma once
#include "norm/pass.h"

namespace convprim::gpu {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0U;

template <class Real>
struct alignas(2 * sizeof(Real)) Pair {
  Real first, second;
};

template <class T>
struct SumsValue {
  using Real = T;
  Pair<Real> sums;

  DEVICE static SumsValue of(const Pair<Real>& pair, const Real* /*count*/) { return {pair}; }
  DEVICE void add(const SumsValue& other) {
    sums.first += other.sums.first;
    sums.second += other.sums.second;
  }
  DEVICE Pair<Real> pair() const { return sums; }
  DEVICE Pair<Real> result() const { return sums; }
};

template <class T>
struct MomentsValue {
  using Real = T;
  Moments<Real> moments;

  DEVICE static MomentsValue of(const Pair<Real>& pair, const Real* count) {
    return {{*count, pair.first, pair.second}};
  }
  DEVICE void add(const MomentsValue& other) { moments.add(other.moments); }
  DEVICE Pair<Real> pair() const { return {moments.mean, moments.squares}; }
  DEVICE Pair<Real> result() const { return {moments.mean, moments.count > 0 ? moments.squares / moments.count : 0}; }
};

template <class Value>
DEVICE Value shuffled_down(const Value& value, int distance) {
  struct Words {
    uint32_t at[sizeof(Value) / 4];
  };
  auto words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = __shfl_down_sync(kAllLanes, word, distance);
  return bit_cast<Value>(words);
}

}  // namespace convprim::gpu
