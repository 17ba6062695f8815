// How failures travel inside the library. The C API turns an Error into its status and message.
#pragma once
#include <stdexcept>
#include <string>
#include <type_traits>

#include "convprim.h"

namespace convprim {

class Error : public std::runtime_error {
 public:
  Error(convprimStatus_t status, const std::string& message) : std::runtime_error(message), status_(status) {}
  convprimStatus_t status() const { return status_; }

 private:
  convprimStatus_t status_;
};

// Joins strings and integers.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string joined;
  auto append = [&](const auto& part) {
    static_assert(!std::is_floating_point_v<std::decay_t<decltype(part)>>, "it would be taken for a character");
    if constexpr (std::is_integral_v<std::decay_t<decltype(part)>>) {
      joined += std::to_string(part);
    } else {
      joined += part;
    }
  };
  (append(parts), ...);
  return joined;
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(convprimStatus_t status, const Parts&... parts) {
  throw Error(status, text(parts...));
}

}  // namespace convprim
