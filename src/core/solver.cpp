#include "core/solver.h"

#include <algorithm>
#include <cstring>

namespace convprim {
namespace {

std::vector<Solver>& registry() {
  static std::vector<Solver> list;
  return list;
}

}  // namespace

Registration::Registration(const Solver& solver) noexcept {
  std::vector<Solver>& list = registry();
  auto is_later = [&](const Solver& other) { return std::strcmp(other.name, solver.name) > 0; };
  list.insert(std::find_if(list.begin(), list.end(), is_later), solver);
}

const std::vector<Solver>& solvers() { return registry(); }

}  // namespace convprim
