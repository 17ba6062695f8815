// Runs layers in each form that one solver has kernels for.
#pragma once
#include "harness/harness.h"

namespace test {

struct SolverForms {
  std::string prefix;
  Strings forms;  // types, math and layouts, in the words of case.h

  // Fails unless the solver takes every layer in every form.
  void check_layers(const Device& device, std::initializer_list<const char*> layers) const {
    for (const char* layer : layers) {
      for (const std::string& form : forms) {
        INFO(form << " " << layer);
        CHECK(check(device, Case(form).with(layer), prefix).count() > 0);
      }
    }
  }
};

}  // namespace test
