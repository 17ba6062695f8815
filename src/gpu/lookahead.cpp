#include "gpu/lookahead.h"

namespace convprim {

Lookahead::Lookahead(const Tensor& filter, const void* filter_data, const Tensor& output,
                     const Epilogue<double>& epilogue) {
  const int64_t channels = output.dims[kC];
  if (filter.is_packed(filter.nearest_layout())) set(0, filter_data, int64_t(filter.bytes()));
  set(1, epilogue.scale, channels * element_bytes(sum_type(output.type)));
  if (epilogue.bias_stride == 1)
    set(2, epilogue.bias, channels * element_bytes(epilogue.bias_is_float ? DataType::kFloat : output.type));
}

void Lookahead::set(int range, const void* data, int64_t count) {
  constexpr int64_t kMostBytes = 8 << 20;
  if (data == nullptr || uintptr_t(data) % kAlignment != 0 || count > kMostBytes) return;
  starts[range] = static_cast<const char*>(data);
  bytes[range] = int(count / kAlignment * kAlignment);
}

}  // namespace convprim
