// What a run may use: the device, its stream or threads, and whatever a backend keeps with the handle.
#pragma once
#include <memory>
#include <typeindex>
#include <unordered_map>

#include "core/device_facts.h"

namespace convprim {

constexpr int kHostDevice = -1;
constexpr int kDescribedDevice = -3;  // a card that is planned for and never run on

class Context {
 public:
  Context(int device, DeviceFacts facts) : facts(std::move(facts)), device_(device) {}

  int device() const { return device_; }
  bool is_gpu() const { return facts.is_gpu(); }
  int threads() const;  // for the host's parallel regions

  // The handle's one State, made at first use and kept until the handle is destroyed.
  template <class State>
  State& state() {
    std::shared_ptr<void>& slot = states_[typeid(State)];
    if (!slot) slot = std::make_shared<State>();
    return *static_cast<State*>(slot.get());
  }

  DeviceFacts facts;
  void* stream = nullptr;     // a cudaStream_t
  int requested_threads = 0;  // 0: OpenMP's default

 private:
  int device_;
  std::unordered_map<std::type_index, std::shared_ptr<void>> states_;
};

}  // namespace convprim
