#include "core/solver.h"

#include <algorithm>
#include <string_view>

namespace convprim {
namespace {

std::vector<Solver>& registry() {
  static std::vector<Solver> list;
  return list;
}

}  // namespace

Registration::Registration(const Solver& solver) noexcept {
  std::vector<Solver>& list = registry();
  auto key = [](const Solver& s) {
    return std::pair(s.algorithm != Algorithm::kImplicitGemm, std::string_view(s.name));
  };
  auto is_later = [&](const Solver& other) { return key(other) > key(solver); };
  list.insert(std::find_if(list.begin(), list.end(), is_later), solver);
}

const std::vector<Solver>& solvers() { return registry(); }

}  // namespace convprim
