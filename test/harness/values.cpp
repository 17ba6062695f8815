#include "harness/values.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace test {
namespace {

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
void store(T value, void* to) {
  std::memcpy(to, &value, sizeof value);
}

// Rounds to `digits` binary digits, in a format whose least normal number is 2^least_exponent.
double round_digits(double value, int digits, int least_exponent, double largest) {
  const int exponent = std::max(int(load<uint64_t>(&value) >> 52 & 0x7ff) - 1023, least_exponent);
  if (exponent > 200) return value * INFINITY;
  // The last digit of 1.5 * 2^(exponent + 53 - digits) is the last one to keep.
  const uint64_t bits = uint64_t(exponent + 53 - digits + 1023) << 52 | uint64_t(1) << 51;
  const auto large = load<double>(&bits);
  const double rounded = std::copysign((value + large) - large, value);
  return std::abs(rounded) > largest ? rounded * INFINITY : rounded;
}

uint16_t half_bits(double rounded) {
  const auto single = float(std::abs(rounded));
  const uint32_t size = std::isnan(single)   ? 0x7e00
                        : std::isinf(single) ? 0x7c00
                        : single < 0x1p-14F  ? uint32_t(single * 0x1p24F)
                                             : (load<uint32_t>(&single) >> 13) - ((127 - 15) << 10);
  return uint16_t(size | (std::signbit(rounded) ? 0x8000 : 0));
}

double half_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                      : exponent == 0 ? fraction * 0x1p-24
                                      : (1024 + fraction) * 0x1p-25 * double(1U << exponent);
  return (bits & 0x8000) != 0 ? -size : size;
}

double fp8_value(uint8_t bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  const double size = (bits & 0x7f) == 0x7f ? NAN
                      : exponent == 0       ? fraction * 0x1p-9
                                            : std::ldexp(8 + fraction, exponent - 10);
  return (bits & 0x80) != 0 ? -size : size;
}

uint8_t fp8_bits(double rounded) {
  uint8_t bits = 0;
  while (bits < 0x7f && fp8_value(bits) != std::abs(rounded)) ++bits;
  return std::signbit(rounded) ? bits | 0x80 : bits;
}

std::string number(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%.9g", value);
  return text;
}

bool matches(double got, double exact, convprimDataType_t type, const Tolerance& tolerance) {
  if (got == exact) return true;
  if (!std::isfinite(exact)) return std::isnan(got) && std::isnan(exact);
  const double slack = tolerance.absolute + tolerance.relative * std::abs(exact);
  return got >= round_to(type, exact - slack) && got <= round_to(type, exact + slack);
}

std::string norm_mismatch(const Values& got, const Values& exact, double bound) {
  constexpr int kLeastTerms = 64;  // fewer may all be small by chance
  double error = 0, size = 0;
  int64_t terms = 0;
  for (size_t i = 0; i < got.data.size(); ++i) {
    error += (got.data[i] - exact.data[i]) * (got.data[i] - exact.data[i]);
    size += exact.data[i] * exact.data[i];
    terms += exact.data[i] != 0 ? 1 : 0;
  }
  if (terms < kLeastTerms || !(error > bound * bound * size)) return "";
  return "the relative error in the 2-norm is " + number(std::sqrt(error / size)) + ", above " + number(bound);
}

}  // namespace

int64_t product(const Dims& dims, size_t first) {
  int64_t result = 1;
  for (size_t i = first; i < dims.size(); ++i) result *= dims[i];
  return result;
}

std::string to_text(const Dims& dims) {
  std::string text;
  for (const int64_t size : dims) text += (text.empty() ? "" : "x") + std::to_string(size);
  return text;
}

int bytes_of(convprimDataType_t type) {
  constexpr int kBytes[] = {4, 8, 2, 2, 1, 1, 1, 4};
  return kBytes[type];
}

double roundoff(convprimDataType_t type) {
  return type == kDouble ? 0x1p-53 : type == kFloat ? 0x1p-24 : type == kHalf ? 0x1p-11 : 0x1p-8;
}

double round_to(convprimDataType_t type, double value) {
  if (type == kInt8) return std::clamp<double>(std::nearbyint(value), INT8_MIN, INT8_MAX);
  if (type == kUint8) return std::clamp<double>(std::nearbyint(value), 0, UINT8_MAX);
  if (type == kInt32) return std::clamp<double>(std::nearbyint(value), INT32_MIN, INT32_MAX);
  if (type == kFp8) return round_digits(std::clamp(value, -448.0, 448.0), 4, -6, 448);
  if (type == kHalf) return round_digits(value, 11, -14, 65504);
  if (type == kBfloat16) return round_digits(value, 8, -126, 0x1.fep127);
  return type == kFloat ? double(float(value)) : value;
}

void encode(convprimDataType_t type, double value, void* element) {
  const double rounded = round_to(type, value);
  const auto single = float(rounded);
  if (type == kInt8 || type == kUint8) store(uint8_t(std::isnan(rounded) ? 0xff : int(rounded)), element);
  if (type == kInt32) store(std::isnan(rounded) ? -1 : int32_t(rounded), element);
  if (type == kFp8) store(fp8_bits(rounded), element);
  if (type == kDouble) store(rounded, element);
  if (type == kFloat) store(single, element);
  if (type == kHalf) store(half_bits(rounded), element);
  if (type == kBfloat16) store(uint16_t(load<uint32_t>(&single) >> 16), element);
}

double decode(convprimDataType_t type, const void* element) {
  if (type == kInt8) return load<int8_t>(element);
  if (type == kUint8) return load<uint8_t>(element);
  if (type == kInt32) return load<int32_t>(element);
  if (type == kFp8) return fp8_value(load<uint8_t>(element));
  if (type == kDouble) return load<double>(element);
  if (type == kFloat) return load<float>(element);
  if (type == kHalf) return half_value(load<uint16_t>(element));
  const uint32_t word = uint32_t(load<uint16_t>(element)) << 16;
  return load<float>(&word);
}

// SplitMix64.
uint64_t Random::bits() {
  uint64_t z = state_ += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// The sum of four uniform numbers.
double Random::normal() {
  const uint64_t word = bits();
  const auto sum = int64_t((word & 0xffff) + (word >> 16 & 0xffff) + (word >> 32 & 0xffff) + (word >> 48));
  return (double(sum) - 2 * 65535.0) * (std::sqrt(3.0) / 65536);
}

Dims Values::coordinates(int64_t index) const {
  Dims at(dims.size());
  at[1] = index % dims[1];
  index /= dims[1];
  for (size_t axis = dims.size() - 1; axis >= 2; --axis) {
    at[axis] = index % dims[axis];
    index /= dims[axis];
  }
  at[0] = index;
  return at;
}

double Values::largest() const {
  double result = 0;
  for (const double value : data)
    if (std::isfinite(value)) result = std::max(result, std::abs(value));
  return result;
}

Values random_values(const Dims& dims, Data data, convprimDataType_t type, Random& random) {
  Values values(dims);
  for (double& value : values.data)
    value = data == Data::kIntegers ? double(random.between(-2, 2)) : round_to(type, random.normal());
  return values;
}

std::string mismatch(const Values& got, const Values& exact, convprimDataType_t type, const Tolerance& tolerance) {
  constexpr int kListed = 6;
  if (got.dims != exact.dims) return "the dims are " + to_text(got.dims) + ", not " + to_text(exact.dims);
  std::vector<int64_t> wrong;
  for (size_t i = 0; i < got.data.size(); ++i)
    if (!matches(got.data[i], exact.data[i], type, tolerance)) wrong.push_back(int64_t(i));
  if (wrong.empty()) return tolerance.norm > 0 ? norm_mismatch(got, exact, tolerance.norm) : "";

  Dims low = got.dims, high(got.dims.size());
  int64_t nans = 0;
  std::string list;
  for (size_t i = 0; i < wrong.size(); ++i) {
    const Dims at = got.coordinates(wrong[i]);
    for (size_t axis = 0; axis < at.size(); ++axis) {
      low[axis] = std::min(low[axis], at[axis]);
      high[axis] = std::max(high[axis], at[axis]);
    }
    nans += std::isnan(got.data[wrong[i]]) ? 1 : 0;
    if (i < kListed || i + 1 == wrong.size())
      list += "\n  at " + to_text(at) + ": " + number(got.data[wrong[i]]) + ", not " + number(exact.data[wrong[i]]);
  }
  return std::to_string(wrong.size()) + " of " + to_text(got.dims) + " = " + std::to_string(got.data.size()) +
         " elements are wrong (" + std::to_string(nans) + " are NaN), all between " + to_text(low) + " and " +
         to_text(high) + ", with " + number(tolerance.absolute) + " allowed:" + list;
}

}  // namespace test
