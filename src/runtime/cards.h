// From what the driver tells of a card to the rates that planning needs.
#pragma once
#include <string_view>

#include "core/device_facts.h"
#include "runtime/gpu.h"

namespace convprim {

DeviceFacts facts_of(const gpu::Card& card);

// One of the cards that can be planned for where they are absent.
gpu::Card card_named(std::string_view name);

}  // namespace convprim
