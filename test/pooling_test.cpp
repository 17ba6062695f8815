#include <cmath>
#include <cstring>

#include "harness/blend.h"
#include "harness/harness.h"

namespace {

using List = std::vector<double>;

Values values_of(const Dims& dims, const List& pixels) {
  Values values(dims);
  for (size_t i = 0; i < values.data.size(); ++i) values.data[i] = pixels.at(i / dims[1]);
  return values;
}

// The indices, in the order of Values.
std::vector<int32_t> read_indices(const DeviceTensor& indices) {
  const Buffer::Image image = indices.buffer().download();
  std::vector<int32_t> taps(indices.offsets().size());
  for (size_t i = 0; i < taps.size(); ++i)
    std::memcpy(&taps[i], &image[indices.buffer().start() + indices.offsets()[i] * sizeof(int32_t)], sizeof(int32_t));
  return taps;
}

// Both passes against the oracle, and for max pooling both again with indices.
void check_pooling(const Device& device, const Pool& pool, convprimDataType_t type, const Values& input,
                   const Storage& x_storage, const Storage& y_storage, const Blend& blend = {}) {
  Random random(1);
  const Dims y_dims = pool.output_dims(input.dims);
  const DeviceTensor x(device, type, input, x_storage);
  const DeviceTensor dy(device, type, random_values(y_dims, Data::kIntegers, type, random), y_storage);
  const DeviceTensor y = blend.output(device, type, y_dims, y_storage, random);
  const DeviceTensor dx = blend.output(device, type, input.dims, x_storage, random);
  Case description;
  description.pool = pool;
  INFO(description.text() << " from " << text_of(x) << " to " << text_of(y) << blend.text());

  const auto descriptor = pool.describe(input.dims.size() - 2);
  const bool is_max = pool.mode == CONVPRIM_POOLING_MAX;
  const double unit = roundoff(type == kDouble ? kDouble : kFloat);
  const Tolerance tolerance = is_max ? Tolerance{0, blend.beta != 0 ? unit : 0} : Tolerance{32 * unit, 8 * unit};
  std::vector<int32_t> winners;
  const Values exact_y = blend(oracle::pooling_forward(pool, x.written(), &winners), y);
  const Values exact_dx = blend(oracle::pooling_backward(pool, dy.written(), x.written()), dx);
  ok(convprimPoolingForward(device, descriptor, blend.alpha, x.descriptor(), x.data(), blend.beta, y.descriptor(),
                            y.data()));
  CHECK(y.mismatch(exact_y, tolerance) == "");
  ok(convprimPoolingBackward(device, descriptor, blend.alpha, dy.descriptor(), dy.data(), x.descriptor(),
                             is_max ? x.data() : nullptr, blend.beta, dx.descriptor(), dx.data()));
  CHECK(dx.mismatch(exact_dx, tolerance) == "");
  if (!is_max) return;

  const DeviceTensor indices(device, kFloat, y_dims, y_storage);
  auto* taps = static_cast<int32_t*>(indices.data());
  y.restore();
  dx.restore();
  ok(convprimPoolingForwardWithIndices(device, descriptor, blend.alpha, x.descriptor(), x.data(), blend.beta,
                                       y.descriptor(), y.data(), taps));
  CHECK(y.mismatch(exact_y, tolerance) == "");
  const bool indices_match = read_indices(indices) == winners;
  CHECK(indices_match);
  CHECK(indices.buffer().damage() == "");
  ok(convprimPoolingBackwardWithIndices(device, descriptor, blend.alpha, dy.descriptor(), dy.data(), taps, blend.beta,
                                        dx.descriptor(), dx.data()));
  CHECK(dx.mismatch(exact_dx, tolerance) == "");
}

// One image's pixels, repeated in eight channels, in every type and layout.
void check_everywhere(const Device& device, const Pool& pool, Dims size, const List& pixels) {
  size.insert(size.begin(), {1, 8});
  for (const convprimDataType_t type : kTypes)
    for (const Storage& storage : {kNchw, kNhwc, kOdd})
      check_pooling(device, pool, type, values_of(size, pixels), storage, storage);
}

Pool pool_of(const char* text) { return *Case(text).pool; }

}  // namespace

DEVICE_TEST("pooling matches the oracle on random cases", "[pooling]") {
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  for (int64_t i = from_environment("CONVPRIM_TEST_CASES", device.is_gpu() ? 400 : 150); i > 0; --i) {
    const int64_t rank = random.pick({1, 2, 2, 2, 3}), largest = rank == 1 ? 300 : rank == 2 ? 30 : 9;
    Dims dims{random.between(1, 3), random.pick({1, 3, 8, 8, 19, 24, 32})};
    for (int axis = 0; axis < rank; ++axis) dims.push_back(random.between(1, largest));
    if (random.one_in(3)) dims.back() = (dims.back() + 7) / 8 * 8;
    const Pool pool = generate_pool({dims.begin() + 2, dims.end()}, random);
    const convprimDataType_t type = generate_type(random);
    const Values input = random_values(dims, random.pick({Data::kIntegers, Data::kReals}), type, random);
    const Storage x = generate_storage(random), y = random.one_in(5) ? generate_storage(random) : x;
    check_pooling(device, pool, type, input, x, y, generate_blend(random));
  }
}

DEVICE_TEST("pooling by squares and cubes that tile the input", "[pooling]") {
  Random random(3);
  for (const Dims& dims : {Dims{3, 12, 10, 28}, {2, 8, 4, 6, 12}, {5, 4, 2, 2, 4}, {2, 3, 2, 4, 8}, {2, 20, 4, 2, 6}})
    for (const char* mode : {"pool=max", "pool=average"})
      for (const convprimDataType_t type : kTypes)
        for (const Storage& storage : {kNchw, kNhwc}) {
          Values input = random_values(dims, Data::kIntegers, type, random);
          input.data[5] = input.data[6] = NAN;
          const Pool pool = *Case("pool_filter=2 pool_stride=2").with(mode).pool;
          check_pooling(device, pool, type, input, storage, storage, generate_blend(random));
        }
}

DEVICE_TEST("overlapping windows in each grouping of channels", "[pooling]") {
  Random random(4);
  for (const int64_t channels : {3, 6, 8})
    for (const char* window :
         {"pool_filter=3 pool_stride=2 pool_pad=1 pool_ceil", "pool_filter=3 pool_pad=2",
          "pool=average_inside pool_filter=3 pool_pad=1", "pool=average pool_filter=3 pool_stride=2"})
      for (const convprimDataType_t type : {kHalf, kBfloat16, kFloat})
        for (const Storage& storage : {kNchw, kNhwc}) {
          Values input = random_values({2, channels, 19, 12}, Data::kIntegers, type, random);
          for (double& value : input.data)
            if (pool_of(window).mode == CONVPRIM_POOLING_MAX && random.one_in(8))
              value = random.pick<double>({NAN, INFINITY, -INFINITY, -0.0});
          check_pooling(device, pool_of(window), type, input, storage, storage);
        }
}

DEVICE_TEST("windows of moderate sizes, with ties and odd values", "[pooling]") {
  Random random(7);
  for (const char* text :
       {"c=8 size=13x11 pool_filter=5 pool_pad=2",
        "c=3 size=18x40 pool_filter=4x32 pool_stride=3x5 pool_pad=3x9 pool_ceil",
        "c=4 size=6x9x7 pool_filter=3 pool_stride=2 pool_pad=1", "c=12 size=50 pool_filter=7 pool_stride=7 pool_ceil",
        "c=4 size=5x20 pool_filter=5x2 pool_stride=9x1"})
    for (const char* mode : {"pool=max", "pool=average", "pool=average_inside"})
      for (const Storage& storage : {kNchw, kNhwc}) {
        const Case c = Case(text).with(mode).with("n=2");
        Values input = random_values(c.x_dims(), Data::kIntegers, kFloat, random);
        if (c.pool->mode == CONVPRIM_POOLING_MAX) std::fill_n(input.data.begin(), input.data.size() / 4, -INFINITY);
        input.data[input.data.size() / 2] = input.data[input.data.size() / 2 + c.c] = NAN;
        check_pooling(device, *c.pool, random.pick({kFloat, kHalf, kBfloat16}), input, storage, storage,
                      generate_blend(random));
      }
}

DEVICE_TEST("overlapping windows on rows that end inside a warp or with one", "[pooling]") {
  Random random(5);
  for (const int64_t width : {1, 3, 55, 61, 62, 247})
    for (const char* window : {"pool_filter=3 pool_stride=2 pool_pad=1", "pool_filter=3 pool_stride=2 pool_pad=2",
                               "pool=average_inside pool_filter=3 pool_pad=1"})
      for (const convprimDataType_t type : {kBfloat16, kFloat})
        check_pooling(device, pool_of(window), type, random_values({2, 2, 11, width}, Data::kIntegers, type, random),
                      kNchw, kNchw);
}

DEVICE_TEST("the means of small planes of an odd size", "[pooling]") {
  Random random(5);
  for (const Dims& dims : {Dims{3, 88, 7, 7}, {1, 8, 3, 1}, {2, 4, 1, 1}, {1, 130, 5, 5}})
    for (const convprimDataType_t type : kTypes) {
      Pool pool = pool_of("pool=average");
      pool.filter = {dims[2], dims[3]};
      check_pooling(device, pool, type, random_values(dims, Data::kReals, type, random), kNchw, kNchw,
                    generate_blend(random));
    }
}

DEVICE_TEST("pooling of large images, large windows and many planes", "[pooling]") {
  Random random(2);
  for (const char* text : {
           "c=8 size=113x112 pool_filter=3 pool_stride=2 pool_pad=1",
           "c=2 size=150x251 pool_filter=3 pool_pad=1",
           "c=2 size=151x250 pool=average_inside pool_filter=3 pool_stride=2 pool_pad=1 pool_ceil",
           "c=1 size=3x30001 pool_filter=2x3 pool_stride=2",
           "c=1 size=40003 pool_filter=4 pool_stride=3",
           "c=8 size=9x40x41 pool_filter=3 pool_stride=1x2x2 pool_pad=1",
           "n=5 c=264 size=7x7 pool=average pool_filter=7",
           "n=2 c=16 size=56x56 pool=average pool_filter=56",
           "n=2 c=16 size=41x40 pool_filter=41x40",
           "c=16 size=20x20 pool_filter=13 pool_pad=6",
           "c=8 size=30x30 pool_filter=2 pool_stride=11",
           "c=8 size=50x50 pool_filter=3 pool_dilation=20 pool_pad=20",
           "c=20000 size=4 pool_filter=2 pool_stride=2",
       }) {
    const Case c = text;
    for (const Storage& storage : {kNchw, kNhwc}) {
      const convprimDataType_t type = random.pick({kFloat, kHalf, kBfloat16});
      check_pooling(device, *c.pool, type, random_values(c.x_dims(), Data::kReals, type, random), storage, storage);
    }
  }
}

HOST_TEST("windows that share partial results, with ties and odd values", "[pooling]") {
  Random random(6);
  for (const char* text : {
           "c=1 size=700 pool_filter=150 pool_pad=140",
           "c=3 size=500 pool_filter=37 pool_stride=2 pool_dilation=3 pool_pad=30 pool_ceil",
           "c=19 size=200 pool_filter=64 pool_stride=3 pool_pad=70",
           "c=1 size=60x130 pool_filter=33x2 pool_pad=9x1",
           "c=2 size=5x140 pool_filter=2x41 pool_stride=2x1 pool_pad=1x20",
           "c=8 size=45x3x4 pool_filter=35x1x2 pool_pad=17x0x1",
           "c=16 size=5000 pool_filter=9 pool_stride=2 pool_pad=4",
       }) {
    for (const char* mode : {"pool=max", "pool=average", "pool=average_inside"}) {
      const Case c = Case(text).with(mode);
      Values input = random_values(c.x_dims(), Data::kIntegers, kFloat, random);
      if (c.pool->mode == CONVPRIM_POOLING_MAX) std::fill_n(input.data.begin(), input.data.size() / 4, -INFINITY);
      input.data[input.data.size() / 2] = input.data[input.data.size() / 2 + c.c] = NAN;
      input.data.back() = INFINITY;
      for (const Storage& storage : {kNchw, kNhwc})
        check_pooling(device, *c.pool, generate_type(random), input, storage, storage, generate_blend(random));
    }
  }
}

DEVICE_TEST("long pooling sums of equal terms do not drift", "[pooling]") {
  constexpr Tolerance kAsForConvolutions{0, 5e-6};
  for (const char* text : {"size=1000x1000 pool_filter=1000", "size=1000x1001 pool_filter=1000",
                           "c=2 size=300000 pool_filter=300000", "c=2 size=300001 pool_filter=300000"}) {
    const Case c = Case(text).with("pool=average");
    for (const Storage& storage : {kNchw, kNhwc}) {
      INFO(text);
      const DeviceTensor x(device, kFloat, Values(c.x_dims(), 0.1), storage);
      const DeviceTensor y(device, kFloat, c.pool->output_dims(x.dims()), storage);
      ok(convprimPoolingForward(device, c.pool->describe(x.dims().size() - 2), 1, x.descriptor(), x.data(), 0,
                                y.descriptor(), y.data()));
      CHECK(y.mismatch(Values(y.dims(), 0.1), kAsForConvolutions) == "");
    }
  }
  // One element, which every window holds.
  for (const char* mode : {"pool=max", "pool=average"}) {
    INFO(mode);
    const Pool pool = *Case("pool_filter=20000 pool_pad=19999").with(mode).pool;
    const DeviceTensor x(device, kFloat, Values({1, 1, 1}, 1), kNchw), dx(device, kFloat, x.dims(), kNchw);
    const DeviceTensor dy(device, kFloat, Values({1, 1, 20000}, 0.1), kNchw);
    ok(convprimPoolingBackward(device, pool.describe(1), 1, dy.descriptor(), dy.data(), x.descriptor(), x.data(), 0,
                               dx.descriptor(), dx.data()));
    CHECK(dx.mismatch(Values(x.dims(), pool.mode == CONVPRIM_POOLING_MAX ? 2000 : 0.1), kAsForConvolutions) == "");
  }
}

TEST_CASE("the pooling oracle gives results worked out on paper", "[pooling]") {
  CHECK(pool_of("pool_filter=1 pool_stride=2 pool_ceil").output_dims({1, 1, 6, 7}) == Dims{1, 1, 3, 4});
  CHECK(oracle::pooling_forward(pool_of("pool=average pool_filter=7 pool_stride=3 pool_after=3 pool_ceil"),
                                values_of({1, 1, 9}, {1, 2, 3, 4, 5, 6, 7, 8, 9}))
            .data == List{4, 39.0 / 7, 4});
  const Values one({1, 1, 1, 1}, 1), lowest({1, 1, 2, 2}, -INFINITY);
  const Pool max = pool_of("pool_filter=2"), padded = pool_of("pool=average pool_filter=2 pool_pad=1");
  CHECK(oracle::pooling_backward(max, one, values_of({1, 1, 2, 2}, {1, 2, 2, 2})).data == List{0, 1, 0, 0});
  CHECK(oracle::pooling_backward(max, one, lowest).data == List{1, 0, 0, 0});
  CHECK(oracle::pooling_backward(padded, Values({1, 2, 5, 5}, 1), Values({1, 2, 4, 4})).data == List(32, 1));
}

DEVICE_TEST("pooling at the edges of its definition", "[pooling]") {
  constexpr double kInfinity = INFINITY;
  SECTION("ceil mode drops a window that starts past the input, and does not count the overhang") {
    check_everywhere(device, pool_of("pool_filter=1 pool_stride=2 pool_ceil"), {6, 7}, List(42, 1));
    check_everywhere(device, pool_of("pool=average pool_filter=7 pool_stride=3 pool_after=3 pool_ceil"), {9},
                     {1, 2, 3, 4, 5, 6, 7, 8, 9});
  }
  SECTION("the first maximum takes the gradient") {
    check_everywhere(device, pool_of("pool_filter=2"), {2, 2}, {1, 2, 2, 2});
    check_everywhere(device, pool_of("pool_filter=2"), {2, 2}, {-0.0, 0, -1, 0});
    check_everywhere(device, pool_of("pool_filter=2 pool_stride=2"), {2, 8}, List(16, -kInfinity));
    check_everywhere(device, pool_of("pool_filter=3 pool_stride=2 pool_pad=1"), {4, 8}, List(32, -kInfinity));
  }
  SECTION("NaN and infinity propagate") {
    const List pixels{1, NAN, 2, 3, 1, 1, NAN, NAN, 5, 4, kInfinity, 0, 1, 2, 3, 4};
    for (const char* text : {"pool_filter=2 pool_stride=2", "pool_filter=3 pool_stride=2 pool_pad=1",
                             "pool=average pool_filter=2 pool_stride=2", "pool=average pool_filter=3 pool_pad=1"})
      check_everywhere(device, pool_of(text), {2, 8}, pixels);
  }
  SECTION("padding is counted if asked") {
    check_everywhere(device, pool_of("pool=average pool_filter=2 pool_pad=1"), {4, 4}, List(16, 1));
  }
  SECTION("a window may meet only padding") {
    for (const char* mode : {"pool=max", "pool=average", "pool=average_inside"})
      check_everywhere(device, *Case(mode).with("pool_filter=2 pool_dilation=3 pool_pad=1").pool, {2}, {1, 2});
  }
  SECTION("no window may hold the first input") {
    check_everywhere(device, pool_of("pool=average pool_filter=1 pool_stride=3 pool_pad=2 pool_after=0"), {2}, {1, 2});
  }
  SECTION("the mean of a half image is kept in float") {
    check_everywhere(device, pool_of("pool=average pool_filter=128x64"), {128, 64}, List(8192, 0.5));
  }
  SECTION("the batch may be empty") {
    check_pooling(device, pool_of("pool_filter=2"), kFloat, Values({0, 3, 4, 4}), kNchw, kNchw);
  }
}
