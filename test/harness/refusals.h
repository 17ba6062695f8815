// Calls a function of the C API with one argument at a time made wrong.
#pragma once
#include <sstream>
#include <tuple>

#include "harness/device.h"
#include "harness/report.h"

namespace test {

// Empty unless something that a refused call must leave alone has changed.
using Damage = std::function<std::string()>;

inline void expect_refusal(convprimStatus_t got, convprimStatus_t status, const std::string& words,
                           const std::string& call) {
  const std::string message = convprimGetLastErrorMessage();
  expect(got == status && message.find(words) != std::string::npos,
         call + " gave " + convprimGetErrorString(got) + " (" + message + "), and not " +
             convprimGetErrorString(status) + " with \"" + words + "\"");
}

// `signature` is the function's name and then those of its parameters, with "?" after a pointer that may be null. The
// arguments are valid. Construction tries null for each other pointer, and no valid value for each enum.
template <class... Parameters>
class Call {
 public:
  template <class... Arguments>
  Call(Damage damage, convprimStatus_t (*function)(Parameters...), const std::string& signature,
       Arguments&&... arguments)
      : damage_(std::move(damage)), function_(function), valid_(arguments...) {
    std::istringstream words(signature);
    words >> name_;
    for (std::string word; words >> word;) names_.push_back(word);
    for_each(valid_, [&](const std::string& name, auto value) {
      using T = decltype(value);
      if constexpr (std::is_enum_v<T>) {
        refuses(name, T(0x7fffffff), name + " is 2147483647");
      } else if constexpr (std::is_pointer_v<T>) {
        if (name.back() != '?') refuses(name, T(), name + " is null");
      }
    });
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  template <class Value>
  const Call& refuses(const std::string& parameter, const Value& wrong, const std::string& words,
                      convprimStatus_t status = CONVPRIM_STATUS_BAD_PARAM) const {
    std::tuple<Parameters...> arguments = valid_;
    for_each(arguments, [&](const std::string& name, auto& value) {
      if constexpr (std::is_convertible_v<const Value&, std::decay_t<decltype(value)>>) {
        if (name == parameter || name == parameter + "?") value = wrong;
      }
    });
    const std::string call = name_ + " with a wrong " + parameter;
    expect_refusal(std::apply(function_, arguments), status, words, call);
    const std::string damage = damage_();
    expect(damage.empty(), call + " changed " + damage);
    return *this;
  }

  void succeeds() const {
    const convprimStatus_t status = std::apply(function_, valid_);
    expect(status == CONVPRIM_STATUS_SUCCESS, name_ + " refused valid arguments: " + convprimGetLastErrorMessage());
  }

 private:
  template <class Tuple, class Visit>
  void for_each(Tuple& arguments, const Visit& visit) const {
    size_t index = 0;
    std::apply([&](auto&... each) { (visit(names_.at(index++), each), ...); }, arguments);
  }

  Damage damage_;
  convprimStatus_t (*function_)(Parameters...);
  std::tuple<Parameters...> valid_;
  std::string name_;
  std::vector<std::string> names_;
};

}  // namespace test
