// Random cases that are pushed to where kernels change course: the ends of tiles, TMA's ranges, alignment.
#include <algorithm>

#include "harness/harness.h"

namespace {

int64_t near_a_tile(Random& random) {
  return random.pick({16, 32, 64, 96, 128, 192, 256}) + random.pick({-8, -1, 0, 0, 1, 8});
}

// A tensor map's corners have 5, 8 or 16 bits, its boxes 256 elements at most, and its steps 8.
int64_t near_a_range(Random& random) { return random.pick({16, 32, 128, 256}) + random.between(-1, 1); }

void push_to_an_edge(Case& c, Random& random) {
  const size_t axis = random.bits() % c.size.size();
  const int64_t reach = (c.filter[axis] - 1) * c.dilation[axis] + 1;
  Storage& storage = *random.pick({&c.x, &c.w, &c.y});
  switch (random.between(0, 7)) {
    case 0:
      if (c.groups > 1 && c.c == c.groups) {
        const int64_t multiplier = c.k / c.groups;
        c.c = c.groups = near_a_tile(random);
        c.k = c.groups * multiplier;
      } else {
        *random.pick({&c.c, &c.k}) = c.groups * near_a_tile(random);
      }
      break;
    case 1:
      c.size[axis] = (near_a_tile(random) - 1) * c.stride[axis] + reach - c.pad[axis] - c.after[axis];
      break;
    case 2:
      c.n = near_a_tile(random);
      break;
    case 3:
      (random.one_in(2) ? c.pad : c.after)[axis] = near_a_range(random);
      break;
    case 4:
      c.dilation[axis] = std::max<int64_t>(near_a_range(random) / std::max<int64_t>(c.filter[axis] - 1, 1), 1);
      c.pad[axis] = c.after[axis] = ((c.filter[axis] - 1) * c.dilation[axis] + 1) / 2;
      break;
    case 5:
      c.stride[axis] = random.between(7, 9);
      c.size[axis] *= 3;
      break;
    case 6:
      storage.gap = random.pick({1, 2, 4, 8});
      break;
    default:
      storage.shift = random.pick({1, 2, 4});
  }
}

// Shrinks the least axis that can be, which leaves alone the one that was pushed. False if the case is no good.
bool fit(Case& c, double multiply_adds) {
  constexpr double kMultiplyAddsPerElement = 40;
  while (true) {
    const Dims output = c.output_size(c.size);
    if (*std::min_element(c.size.begin(), c.size.end()) < 1 || *std::min_element(output.begin(), output.end()) < 1)
      return false;
    const auto elements = double(product(c.x_dims()) + product(c.w_dims()) + product(c.y_dims()));
    if (std::max(c.multiply_adds(), elements * kMultiplyAddsPerElement) <= multiply_adds) return true;
    int64_t* least = c.n > 1 ? &c.n : nullptr;
    for (int64_t& size : c.size)
      if (size > 1 && (least == nullptr || size < *least)) least = &size;
    if (least == nullptr) return false;
    *least /= 2;
  }
}

}  // namespace

DEVICE_TEST("every solver matches the oracle at the edges of tiles and ranges", "[edges]") {
  auto adjust = [&](Case& c, Random& random) {
    static_cast<Window&>(c) = c.expanded(c.size.size());
    for (int64_t pushes = random.between(1, 2); pushes > 0; --pushes) push_to_an_edge(c, random);
    if (!fit(c, device.is_gpu() ? kGpuMultiplyAdds : kHostMultiplyAdds)) return false;
    if (c.pool) c.pool = generate_pool(c.output_size(c.size), random);
    return true;
  };
  CHECK(sweep(device, {device.is_gpu() ? 360 : 90, {}, "", adjust}).count() > 0);
}
