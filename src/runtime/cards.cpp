#include "runtime/cards.h"

#include <algorithm>

#include "core/error.h"

namespace convprim {
namespace {

constexpr double kCopyEfficiency = 0.9;  // of the memory's pin rate
// For a card that does not report its clocks. The bytes that a multiprocessor gets in a cycle are about 4 on an RTX
// card, 12 on an H100 or an A100, and twice that on a B200.
constexpr double kUsualCyclesPerMicrosecond = 1500, kConsumerBytesPerCycle = 4, kDataCentreBytesPerCycle = 12;

}  // namespace

DeviceFacts facts_of(const gpu::Card& card) {
  // Operations per cycle of a multiprocessor. The data-centre cards are 8.0, 9.0 and the family 10.x, of which 10.3 has
  // a consumer card's few double-precision units.
  const int capability = card.capability;
  const bool data_centre = capability == 80 || capability == 90 || capability / 10 == 10;
  const double float_operations = capability <= 80 ? 128 : 256;
  const double double_operations = data_centre && capability != 103 ? float_operations / 2 : 4;
  const double tensor_operations = !data_centre ? 512 : capability == 80 ? 2048 : 4096;

  DeviceFacts facts;
  facts.capability = capability;
  facts.multiprocessors = card.multiprocessors;
  facts.most_cluster = std::min(facts.most_cluster, card.multiprocessors);
  facts.shared_bytes = card.shared_bytes;
  facts.l2_bytes = card.l2_bytes;
  facts.cycles_per_us = card.clock_khz > 0 ? card.clock_khz * 1e-3 : kUsualCyclesPerMicrosecond;
  const double cycles = facts.cycles_per_us * card.multiprocessors;
  facts.bytes_per_us =
      card.memory_clock_khz > 0 && card.memory_bus_bits > 0
          ? kCopyEfficiency * 2 * card.memory_clock_khz * 1e-3 * card.memory_bus_bits / 8
          : cycles * (data_centre ? kDataCentreBytesPerCycle * (capability >= 100 ? 2 : 1) : kConsumerBytesPerCycle);
  facts.float_rate = cycles * float_operations;
  facts.double_rate = cycles * double_operations;
  facts.tensor_rate = cycles * tensor_operations;
  return facts;
}

gpu::Card card_named(std::string_view name) {
  if (name == "h100") return {"NVIDIA H100 80GB HBM3", 90, 132, 227 << 10, 50 << 20, 1980000, 2619000, 5120};
  if (name == "h200") return {"NVIDIA H200", 90, 132, 227 << 10, 60 << 20, 1980000, 3201000, 6016};
  if (name == "a100") return {"NVIDIA A100-SXM4-80GB", 80, 108, 163 << 10, 40 << 20, 1410000, 1593000, 5120};
  if (name == "rtx4090") return {"NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, 72 << 20, 2520000, 10501000, 384};
  if (name == "t4") return {"Tesla T4", 75, 40, 64 << 10, 4 << 20, 1590000, 5001000, 256};
  if (name == "b200") return {"NVIDIA B200", 100, 148, 227 << 10, 253 << 19, 1965000, 3996000, 7680};
  if (name == "rtx5090") return {"NVIDIA GeForce RTX 5090", 120, 170, 99 << 10, 96 << 20, 2407000, 14001000, 512};
  fail(CONVPRIM_STATUS_BAD_PARAM, "card is \"", name,
       "\", but the known cards are h100, h200, a100, rtx4090, t4, b200 and rtx5090");
}

}  // namespace convprim
