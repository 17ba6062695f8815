#include "gpu/matrix.h"

#include <algorithm>

namespace convprim {

void MatrixWalk::append(const Part& part) {
  if (part.size == 1) return;
  Part& last = parts[std::max(count - 1, 0)];
  if (count > 0 && last.axis == kNoAxis && part.axis == kNoAxis && part.stride == last.size * last.stride) {
    last.size *= part.size;
  } else {
    parts[count++] = part;
  }
}

double MatrixWalk::closeness() const {
  constexpr double kWarp = 32;
  return count == 0 ? 0
                    : std::min(double(parts[0].size), kWarp / double(std::max<int64_t>(std::abs(parts[0].stride), 1)));
}

Matrix Matrix::transposed() const {
  Matrix other = *this;
  std::swap(other.walks[0], other.walks[1]);
  return other;
}

int Matrix::vector_length(int walk, int most) const {
  const MatrixWalk::Part& run = walks[walk].parts[0];
  if (run.stride != 1 || run.axis != kNoAxis) return 1;
  int64_t bits = most | run.size | group_stride;
  for (const MatrixWalk& each : walks) {
    bits |= each.first_offset;
    for (const MatrixWalk::Part& part : each.parts) bits |= &part == &run ? 0 : part.stride;
  }
  return int(bits & -bits);
}

}  // namespace convprim
