#include "runtime/context.h"

#include <memory>
#include <string>
#include <typeindex>
#include <unordered_map>

namespace convprim {

struct Context::Contents {
  std::string name;
  std::unordered_map<std::type_index, std::shared_ptr<void>> states;
};

Context::Context(int device, const DeviceFacts& facts, const char* name)
    : facts(facts), device_(device), contents_(new Contents{name}) {}

Context::~Context() { delete contents_; }

const char* Context::name() const { return contents_->name.c_str(); }

void* Context::find_state(const std::type_info& type, void* (*make)(), void (*destroy)(void*)) {
  std::shared_ptr<void>& state = contents_->states[type];
  if (!state) state.reset(make(), destroy);
  return state.get();
}

}  // namespace convprim
