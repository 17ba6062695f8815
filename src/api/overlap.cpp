#include "api/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/arithmetic.h"

namespace convprim {
namespace {

// A sum of strides, each taken from 0 to `most` times. The terms are in the order of their strides, the largest first.
class Sum {
 public:
  void add(int64_t stride, int64_t most) {
    if (stride == 0 || most == 0) return;
    int at = count_++;
    for (; at > 0 && terms_[at - 1].stride < stride; --at) terms_[at] = terms_[at - 1];
    terms_[at] = {stride, most};
  }

  Overlap reaches(int64_t target) {
    merge_terms();
    for (int i = count_ - 1; i >= 0; --i) reach_[i] = reach_[i + 1] + terms_[i].stride * terms_[i].most;
    if (target < 0 || target > reach_[0] || !search(0, target)) return Overlap::kNone;
    return tries_ < 0 ? Overlap::kUndecided : Overlap::kSome;
  }

 private:
  struct Term {
    int64_t stride, most;
  };

  // A term whose steps a smaller one fills without a gap only makes that one longer. So a packed tensor is one term.
  void merge_terms() {
    for (int i = count_ - 2; i >= 0; --i) {
      const Term large = terms_[i];
      Term* const end = terms_ + count_;
      Term* const filler = std::find_if(terms_ + i + 1, end, [&](const Term& small) {
        return large.stride <= small.stride * (small.most + 1) && large.stride % small.stride == 0;
      });
      if (filler == end) continue;
      filler->most += large.stride / filler->stride * large.most;
      std::copy(terms_ + i + 1, end, terms_ + i);
      --count_;
    }
  }

  // The first few terms give only multiples of their common divisor, so the others must reach the remainder.
  bool has_reachable_remainders(int first, int64_t target) const {
    int64_t divisor = 0;
    for (int i = first; i < count_; ++i) {
      divisor = std::gcd(divisor, terms_[i].stride);
      if (target % divisor > reach_[i + 1]) return false;
    }
    return true;
  }

  // The target lies within the reach of the terms from `first` on. Running out of tries ends the search like a find.
  bool search(int first, int64_t target) {
    if (first == count_ || --tries_ < 0) return true;
    if (!has_reachable_remainders(first, target)) return false;
    const auto [stride, most] = terms_[first];
    const int64_t fewest = ceil_div(std::max<int64_t>(target - reach_[first + 1], 0), stride);
    for (int64_t steps = std::min(most, target / stride); steps >= fewest; --steps)
      if (search(first + 1, target - steps * stride)) return true;
    return false;
  }

  static constexpr int kMostTerms = 2 * kRank + 1;
  Term terms_[kMostTerms] = {};
  int64_t reach_[kMostTerms + 1] = {};  // the largest sum of the terms from each on
  int count_ = 0, tries_ = 1 << 20;
};

int64_t span_bytes(const Tensor& tensor) { return tensor.span() * element_bytes(tensor.type); }

// Most tensors nest: each stride passes all that the smaller ones reach.
bool is_nested(const Tensor& tensor) {
  for (int dim = 0; dim < kRank; ++dim) {
    if (tensor.dims[dim] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[dim]);
    int64_t reach = 0;
    for (int other = 0; other < kRank; ++other)
      if (other != dim && std::abs(tensor.strides[other]) <= stride)
        reach += std::abs(tensor.strides[other]) * (tensor.dims[other] - 1);
    if (stride <= reach) return false;
  }
  return true;
}

}  // namespace

// Two elements differ first along some axis. Shifted so that one of them has index 0 there, they lie in the first slice
// along that axis and in the rest of the tensor.
Overlap overlap_within(const Tensor& tensor) {
  if (tensor.elements() == 0 || is_nested(tensor)) return Overlap::kNone;
  for (int dim = 0; dim < kRank; ++dim) {
    if (tensor.dims[dim] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[dim]);
    Sum sum;
    sum.add(stride, tensor.dims[dim] - 2);
    int64_t slice_reach = 0;
    for (int later = dim + 1; later < kRank; ++later) {
      sum.add(std::abs(tensor.strides[later]), 2 * (tensor.dims[later] - 1));
      slice_reach += std::abs(tensor.strides[later]) * (tensor.dims[later] - 1);
    }
    if (const Overlap found = sum.reaches(slice_reach - stride); found != Overlap::kNone) return found;
  }
  return Overlap::kNone;
}

// Counted up from a's first byte and down from b's last, a common byte's two offsets add up to the distance between
// those two.
Overlap overlap_between(const Tensor& a, const void* a_data, const Tensor& b, const void* b_data) {
  const int64_t a_bytes = span_bytes(a), b_bytes = span_bytes(b);
  const uintptr_t distance = reinterpret_cast<uintptr_t>(b_data) + b_bytes - 1 - reinterpret_cast<uintptr_t>(a_data);
  if (a_bytes == 0 || b_bytes == 0 || distance > uintptr_t(a_bytes + b_bytes - 2)) return Overlap::kNone;
  Sum sum;
  sum.add(1, element_bytes(a.type) + element_bytes(b.type) - 2);
  for (const Tensor* tensor : {&a, &b})
    for (int dim = 0; dim < kRank; ++dim)
      sum.add(std::abs(tensor->strides[dim]) * element_bytes(tensor->type), tensor->dims[dim] - 1);
  return sum.reaches(int64_t(distance));
}

}  // namespace convprim
