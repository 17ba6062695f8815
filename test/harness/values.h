// A tensor's values as doubles, the element types' bits, and comparison. None of it comes from the library.
#pragma once
#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "convprim.h"

namespace test {

using Dims = std::vector<int64_t>;

constexpr convprimDataType_t kFloat = CONVPRIM_DATA_FLOAT, kDouble = CONVPRIM_DATA_DOUBLE, kHalf = CONVPRIM_DATA_HALF,
                             kBfloat16 = CONVPRIM_DATA_BFLOAT16;
constexpr convprimDataType_t kInt8 = CONVPRIM_DATA_INT8, kUint8 = CONVPRIM_DATA_UINT8, kFp8 = CONVPRIM_DATA_FP8_E4M3,
                             kInt32 = CONVPRIM_DATA_INT32;
constexpr convprimDataType_t kTypes[] = {kFloat, kDouble, kHalf, kBfloat16};  // the real ones

int64_t product(const Dims& dims, size_t first = 0);
std::string to_text(const Dims& dims);  // "2x3x4"

int bytes_of(convprimDataType_t type);
// The largest relative error of rounding to the type.
double roundoff(convprimDataType_t type);
// The types that are not real saturate.
double round_to(convprimDataType_t type, double value);
void encode(convprimDataType_t type, double value, void* element);
double decode(convprimDataType_t type, const void* element);

// The same numbers from a seed with any compiler, which <random>'s distributions do not promise.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  uint64_t bits();
  int64_t between(int64_t low, int64_t high) { return low + int64_t(bits() % uint64_t(high - low + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  double normal();  // mean 0, variance 1, below 3.5 in size
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

 private:
  uint64_t state_;
};

// dims are N, C and the spatial axes. data is packed with the channels last.
struct Values {
  Dims dims;
  std::vector<double> data;

  Values() = default;
  explicit Values(const Dims& dims, double value = 0) : dims(dims), data(product(dims), value) {}
  int64_t channels() const { return dims[1]; }
  int64_t pixels() const { return product(dims, 2); }
  Dims coordinates(int64_t index) const;
  double largest() const;  // of the finite sizes
};

// Integers from -2 to 2, whose sums of products are exact; or normal reals, rounded to the type.
enum class Data { kIntegers, kReals };
Values random_values(const Dims& dims, Data data, convprimDataType_t type, Random& random);

// How far a result may lie from the exact one before it is rounded to its type. The default allows no error.
struct Tolerance {
  double absolute = 0, relative = 0;
  double norm = 0;  // if not 0, also a bound on the relative error in the 2-norm
};

// Empty if `got` is `exact` within the tolerance, rounded to the type. Otherwise it counts the wrong elements and
// lists the first. NaN matches only NaN.
std::string mismatch(const Values& got, const Values& exact, convprimDataType_t type, const Tolerance& tolerance = {});

}  // namespace test
