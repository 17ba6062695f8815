#include "harness/generate.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <mutex>

#include "harness/report.h"

namespace test {
namespace {

using Choices = std::initializer_list<int64_t>;

int64_t pick(Random& random, Choices choices) { return random.pick(choices); }

Dims each_between(size_t rank, int64_t low, int64_t high, Random& random) {
  Dims dims(rank);
  for (int64_t& size : dims) size = random.between(low, high);
  return dims;
}

// Half the time a multiple of 8, which rows in NCHW need to be aligned.
Dims image_size(size_t rank, int64_t largest, Random& random) {
  Dims size = each_between(rank, 1, largest, random);
  if (random.one_in(2)) size.back() = (size.back() + 7) / 8 * 8;
  return size;
}

int64_t dense_channels(Random& random) {
  const int64_t unit = pick(random, {8, 16, 32, 64, 64});
  return unit * random.between(1, unit == 64 ? 4 : 5);
}

void set_groups(Case& c, int64_t groups, int64_t group_c, int64_t group_k) {
  c.groups = groups;
  c.c = groups * group_c;
  c.k = groups * group_k;
}

// The windows of real layers, now and then with something unusual.
void usual_window(Case& c, Choices filters, Random& random) {
  const size_t rank = c.size.size();
  c.filter.assign(rank, pick(random, filters));
  if (random.one_in(5)) c.filter[random.bits() % rank] = random.between(1, 5);
  c.stride = random.one_in(8) ? each_between(rank, 1, 3, random) : Dims(rank, pick(random, {1, 1, 2}));
  c.dilation.assign(rank, random.one_in(6) ? random.between(2, 3) : 1);
  c.pad.assign(rank, 0);
  if (random.one_in(6)) return;
  for (size_t i = 0; i < rank; ++i) c.pad[i] = (c.filter[i] - 1) * c.dilation[i] / 2;
  if (random.one_in(8)) {
    c.pad = each_between(rank, 0, 3, random);
    c.after = each_between(rank, 0, 3, random);
  }
}

void any_shape(Case& c, Random& random) {
  const auto rank = size_t(random.between(1, 3));
  c.size = each_between(rank, 1, rank == 1 ? 70 : rank == 2 ? 20 : 8, random);
  const int64_t groups = pick(random, {1, 1, 1, 2, 3, 5}), group_c = random.between(1, 19);
  set_groups(c, groups, group_c, random.between(1, 19));
  c.filter = each_between(rank, 1, rank == 3 ? 3 : 5, random);
  c.stride = each_between(rank, 1, pick(random, {1, 2, 4}), random);
  c.dilation = each_between(rank, 1, pick(random, {1, 1, 3}), random);
  c.pad = each_between(rank, 0, pick(random, {0, 2, 6}), random);
  c.after = each_between(rank, 0, pick(random, {0, 2, 6}), random);
}

void channels_of(Family family, Case& c, Random& random) {
  if (family == Family::kDepthwise) {
    const int64_t groups = random.one_in(4) ? random.between(2, 70) : dense_channels(random);
    set_groups(c, groups, 1, pick(random, {1, 1, 1, 1, 2, 3}));
  } else if (family == Family::kSmallGroups) {
    const int64_t groups = pick(random, {2, 3, 4, 8, 16, 32}), width = pick(random, {2, 4, 4, 8, 8, 16, 24, 32});
    set_groups(c, groups, width, random.one_in(4) ? pick(random, {2, 4, 8, 16}) : width);
  } else if (family == Family::kThin) {
    c.c = pick(random, {1, 2, 3, 3, 3, 4, 6});
    c.k = pick(random, {3, 6, 16, 24, 32, 64, 64, 96});
    if (random.one_in(4)) std::swap(c.c, c.k);
  } else {
    const int64_t groups = random.one_in(10) ? 2 : 1, group_c = dense_channels(random);
    set_groups(c, groups, group_c, dense_channels(random));
  }
}

void layer_shape(Family family, Case& c, Random& random) {
  const size_t rank = family == Family::kSequence ? 1 : family == Family::kVolume ? 3 : 2;
  const bool any_channels = rank != 2 || family == Family::kLargeFilter;
  channels_of(any_channels ? random.pick({Family::kDense, Family::kDepthwise, Family::kThin}) : family, c, random);
  c.size = image_size(rank, rank == 1 ? 600 : rank == 3 ? 12 : family == Family::kThin ? 72 : 36, random);
  if (family == Family::kPointwise) {
    c.stride = {pick(random, {1, 1, 1, 2})};
  } else if (family == Family::kLargeFilter) {
    usual_window(c, {7, 9, 11, 13, 21}, random);
  } else if (family == Family::kSequence) {
    usual_window(c, {2, 3, 4, 7, 15, 31, 64}, random);
  } else if (family == Family::kThin && random.one_in(5)) {
    c.filter = c.stride = {pick(random, {2, 4, 8, 14, 16})};
  } else if (family == Family::kThin || family == Family::kDepthwise) {
    usual_window(c, {3, 3, 5, 7}, random);
  } else {
    usual_window(c, {3, 3, 3, 3, 2, 5}, random);
  }
}

Storage any_storage(Random& random) {
  return {random.pick({Layout::kNchw, Layout::kNchw, Layout::kNhwc, Layout::kNhwc, Layout::kOdd, Layout::kBroadcast}),
          pick(random, {0, 0, 1, 8}), pick(random, {0, 0, 0, 1})};
}

void choose_storage(Family family, Case& c, Random& random) {
  if (family == Family::kAnything) {
    for (Storage* storage : {&c.x, &c.w, &c.y}) *storage = any_storage(random);
  } else {
    c.x = c.w = c.y = random.one_in(2) ? kNhwc : kNchw;
    if (random.one_in(6)) *random.pick({&c.x, &c.w, &c.y}) = any_storage(random);
  }
  c.workspace_shift = random.one_in(4) ? 0 : 1;
}

void choose_fusion(Case& c, Random& random) {
  (random.one_in(3) ? c.float_bias : c.bias) = !random.one_in(4);
  if (!random.one_in(4))
    c.activation = {random.one_in(2) ? CONVPRIM_ACTIVATION_RELU : convprimActivationMode_t(random.between(2, 8)), 0.75};
  if (c.beta != 0 && random.one_in(2)) c.z = random.one_in(4) ? any_storage(random) : c.y;
  if (random.one_in(4)) c.pool = generate_pool(c.output_size(c.size), random);
}

bool is_positive(const Dims& dims) { return *std::min_element(dims.begin(), dims.end()) > 0; }

// Shrinks the batch and then the image, so that wide layers are not all drawn again. False if that is not enough.
bool shrink(Case& c, double multiply_adds) {
  constexpr double kMultiplyAddsPerElement = 40;  // comparing an element costs about as much as so many
  while (is_positive(c.y_dims())) {
    const auto elements = double(product(c.x_dims()) + product(c.y_dims()));
    if (std::max(c.multiply_adds(), elements * kMultiplyAddsPerElement) <= multiply_adds) return true;
    int64_t& largest = c.n > 2 ? c.n : *std::max_element(c.size.begin(), c.size.end());
    if (largest <= 2) break;
    largest = largest % 8 == 0 && largest > 8 ? largest - 8 : largest * 2 / 3;
  }
  return false;
}

}  // namespace

Pool generate_pool(const Dims& size, Random& random) {
  const size_t rank = size.size();
  while (true) {
    Pool pool;
    pool.mode = random.one_in(2) ? CONVPRIM_POOLING_MAX : convprimPoolingMode_t(random.between(1, 2));
    pool.filter = {pick(random, {2, 2, 3})};
    pool.stride = {pick(random, {2, 2, 1})};
    pool.pad = {random.between(0, pool.filter[0] - 1)};
    pool.ceil_mode = random.one_in(4);
    if (rank == 3 && random.one_in(2)) {
      pool.filter = {1, 3, 3};
      pool.stride = {1, 2, 2};
      pool.pad = {0, 1, 1};
    }
    if (random.one_in(8)) {
      pool.filter = size;
      pool.pad = {0};
    }
    if (random.one_in(3)) {
      pool.filter = each_between(rank, 1, 4, random);
      pool.stride = each_between(rank, 1, 3, random);
      pool.dilation = each_between(rank, 1, pick(random, {1, 1, 3}), random);
      pool.pad = each_between(rank, 0, 2, random);
      pool.after = each_between(rank, 0, 2, random);
      pool.ceil_mode = random.one_in(3);
    }
    if (is_positive(pool.output_size(size)) && is_positive(pool.output_size(size, pool.ceil_mode))) return pool;
  }
}

Case generate(Family family, Random& random, double multiply_adds) {
  Case c;
  do {
    c = {};
    c.n = pick(random, {1, 1, 2, 3, 4, 7});
    family == Family::kAnything ? any_shape(c, random) : layer_shape(family, c, random);
  } while (!shrink(c, multiply_adds));
  c.pass = convprimPass_t(random.between(0, 2));
  c.type = family == Family::kAnything
               ? kTypes[random.between(0, 3)]
               : random.pick({kBfloat16, kBfloat16, kBfloat16, kHalf, kHalf, kFloat, kFloat, kFloat, kFloat, kDouble});
  if (c.type == kFloat && random.one_in(3)) c.math = CONVPRIM_MATH_TF32;
  if (random.one_in(12)) c.math = CONVPRIM_MATH_STRICT;
  c.flip = random.one_in(6);
  c.float_dw = c.pass == kBackwardFilter && bytes_of(c.type) == 2 && random.one_in(3);
  choose_storage(family, c, random);
  c.alpha = random.pick({1.0, 1.0, 2.0, -0.5});
  c.beta = random.pick({0.0, 0.0, 0.0, 1.0, -0.5});
  c.seed = random.between(0, 999);
  if (c.pass == kForward && random.one_in(3)) choose_fusion(c, random);
  return c;
}

Coverage sweep(const Device& device, const Sweep& options) {
  using Clock = std::chrono::steady_clock;
  const int64_t cases = from_environment("CONVPRIM_TEST_CASES", options.cases);
  const int64_t seconds = from_environment("CONVPRIM_TEST_SECONDS", 0);
  const Clock::time_point end = Clock::now() + std::chrono::seconds(seconds);
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  Coverage coverage;
  int64_t done = 0;
  std::mutex mutex;
  auto check_cases = [&](const Device& own) {
    for (std::unique_lock lock(mutex); done < cases && (seconds == 0 || Clock::now() < end);) {
      const std::vector<Family>& families = options.families;
      const Family family = families.empty() ? Family(done % kFamilies) : families[done % families.size()];
      Case c;
      do {
        c = generate(family, random, device.is_gpu() ? kGpuMultiplyAdds : kHostMultiplyAdds);
      } while (options.adjust && !options.adjust(c, random));
      ++done;
      lock.unlock();
      const Coverage more = check(own, c, options.prefix);
      lock.lock();
      coverage += more;
    }
  };
  if (const int64_t threads = from_environment("CONVPRIM_TEST_THREADS", 1); threads > 1) {
    on_threads(int(threads), [&] { check_cases(device_for_this_thread(device.ordinal())); });
  } else {
    check_cases(device);
  }
  std::map<std::string, int> by_solver;
  for (const auto& [kernel, count] : coverage.runs) by_solver[kernel.substr(0, kernel.find('/'))] += count;
  std::string summary = std::to_string(done) + " cases; kernels that passed:";
  for (const auto& [solver, count] : by_solver) summary += " " + solver + " " + std::to_string(count);
  std::puts(summary.c_str());
  return coverage;
}

}  // namespace test
