// What a run may use: the device, its stream or threads, and whatever a backend keeps with the handle. Every kernel's
// file includes this, so the containers, which are slow to compile, are in context.cpp.
#pragma once
#include <typeinfo>

#include "core/device_facts.h"

namespace convprim {

constexpr int kHostDevice = -1;
constexpr int kDescribedDevice = -3;  // a card that is planned for and never run on

class Context {
 public:
  Context(int device, const DeviceFacts& facts, const char* name);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  int device() const { return device_; }
  const char* name() const;  // the card's, or "host"
  bool is_gpu() const { return facts.is_gpu(); }
  int threads() const;  // for the host's parallel regions

  // The handle's one State, made at first use and kept until the handle is destroyed.
  template <class State>
  State& state() {
    return *static_cast<State*>(find_state(
        typeid(State), []() -> void* { return new State(); }, [](void* own) { delete static_cast<State*>(own); }));
  }

  DeviceFacts facts;
  void* stream = nullptr;     // a cudaStream_t
  int requested_threads = 0;  // 0: OpenMP's default

 private:
  struct Contents;

  void* find_state(const std::type_info& type, void* (*make)(), void (*destroy)(void*));

  int device_;
  Contents* contents_;
};

}  // namespace convprim
