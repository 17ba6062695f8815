// Runs cases on every kernel that takes them, against the oracle.
#pragma once
#include <map>
#include <set>

#include "harness/convolution.h"

namespace test {

// Which kernels ran.
struct Coverage {
  std::map<std::string, int> runs;                        // per "solver/variant", in passes of cases
  std::map<std::string, std::set<std::string>> refusals;  // per solver

  Coverage& operator+=(const Coverage& other);
  // How often kernels whose names start with `prefix` ran.
  int count(const std::string& prefix = "") const;
};

// Whether a kernel's name starts with `prefix` and with $CONVPRIM_TEST_KERNEL.
bool is_wanted(const std::string& kernel, const std::string& prefix);

// Every way to run the convolution: each kernel whose name starts with `prefix` and with $CONVPRIM_TEST_KERNEL, at its
// preferred and its least workspace. With neither prefix, also AUTO at its preferred workspace and at none.
std::vector<Route> routes_of(const Convolution& convolution, const std::string& prefix = "");

// Runs each pass of the case on each route. Small integers must come out exactly (but by FFT), reals within the bound
// of docs/api.md, and twice with the same bits; guards, gaps and inputs must be untouched. A failure is recorded, and
// the other kernels still run.
Coverage check(const Device& device, const Case& c, const std::string& prefix = "");

// What other checks share with that one. A kernel that is named may refuse pointers that are not aligned.
Coverage refusals_of(const Convolution& convolution);
bool is_refusal_of_pointers(const Case& c, const Route& route, convprimStatus_t status);
Coverage check_each_pass(const Case& c, const std::string& prefix, const std::function<Coverage(const Case&)>& check);

// Runs a test, and fails it if it checked cases on a prefix and no such kernel passed any, unless for want of a card.
void run_test(void (*test)(Device&), Device& device);

// Fails unless each solver that matches the prefixes ran, but for those that need another card.
void expect_every_solver_ran(const Coverage& coverage, const std::string& prefix = "");

}  // namespace test
