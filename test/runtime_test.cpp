// Cards and contexts that the machine does not have. The library's own code runs here over a stand-in for the driver.
#include <cmath>
#include <set>

#include "harness/catch.h"
#include "runtime/cards.h"
#include "runtime/device.h"

namespace {

struct FakeContext {
  int device;
};

struct FakeDriver {
  FakeContext primary[2] = {{0}, {1}};
  std::set<int> started;  // the GPUs whose primary context was made
  FakeContext* current = nullptr;
} driver;

convprim::Context handle_on(int device) {
  return {device, convprim::facts_of(convprim::card_named("h100")), "a stand-in"};
}

}  // namespace

namespace convprim::gpu {

int current() { return driver.current != nullptr ? driver.current->device : 0; }
void* current_context() { return driver.current; }
void set_current_context(void* context) noexcept { driver.current = static_cast<FakeContext*>(context); }
void enter_primary_context(int device) {
  driver.started.insert(device);
  driver.current = &driver.primary[device];
}

}  // namespace convprim::gpu

TEST_CASE("a handle on the second GPU makes no context on the first", "[runtime][host]") {
  driver = {};
  convprim::Context handle = handle_on(1);
  CHECK(!has_cuda_context(handle));
  for (int call = 0; call < 2; ++call) {
    {
      const convprim::DeviceScope scope(handle);
      CHECK(driver.current == &driver.primary[1]);
    }
    CHECK(driver.current == nullptr);
  }
  CHECK(driver.started == std::set{1});
}

TEST_CASE("a handle takes the program's own context on its GPU, and no handle replaces it", "[runtime][host]") {
  driver = {};
  FakeContext own{0}, later{0};
  convprim::Context first = handle_on(0), second = handle_on(1);
  for (FakeContext* callers : {&own, &later}) {
    driver.current = callers;
    for (convprim::Context* handle : {&first, &second}) {
      {
        const convprim::DeviceScope scope(*handle);
        CHECK(driver.current == (handle == &first ? &own : &driver.primary[1]));
      }
      CHECK(driver.current == callers);
    }
  }
  CHECK(driver.started == std::set{1});
}

TEST_CASE("a card that reports no clocks gets rates near its true ones", "[runtime][host]") {
  for (const char* name : {"h100", "h200", "a100", "rtx4090", "t4", "b200", "rtx5090"}) {
    convprim::gpu::Card card = convprim::card_named(name);
    const convprim::DeviceFacts known = convprim::facts_of(card);
    card.clock_khz = card.memory_clock_khz = card.memory_bus_bits = 0;
    const convprim::DeviceFacts guessed = convprim::facts_of(card);
    CHECK(std::abs(std::log2(guessed.bytes_per_us / known.bytes_per_us)) < 1);
    CHECK(std::abs(std::log2(guessed.float_rate / known.float_rate)) < 1);
  }
}

TEST_CASE("the family 10.x counts as data-centre cards, and 12.x as consumer ones", "[runtime][host]") {
  auto tensor_rate = [](int capability) {
    convprim::gpu::Card card = convprim::card_named("h100");
    card.capability = capability;
    return convprim::facts_of(card).tensor_rate;
  };
  CHECK(tensor_rate(100) == tensor_rate(90));
  CHECK(tensor_rate(103) == tensor_rate(90));
  CHECK(tensor_rate(120) == tensor_rate(89));
  CHECK(tensor_rate(89) < tensor_rate(90));
}
