// Launches every kernel that takes a row of the benchmark on the GPUs of cards.cpp, which check each launch and run
// nothing. Besides the listed layers it draws awkward ones, some of which are far larger than other tests can afford.
//
//   convprim_launch_test [ROWS FOR EACH CARD [SEED]]
#include <algorithm>
#include <cstdio>
#include <random>
#include <set>

#include "row.h"

using namespace bench;  // NOLINT(google-build-using-namespace)

namespace {

constexpr int kCards = 7;
constexpr double kMostElements = 2e10, kMostChannels = 1 << 20;
constexpr double kMostMicroseconds = 1e5;  // which bounds the launches of one call

using Random = std::mt19937_64;

// Rows ask a device for nothing but its handle until they are timed.
class IdleDevice final : public Device {
 public:
  using Device::Device;
  void poison(void* /*data*/, size_t /*bytes*/) override {}
  bool all_finite(convprimDataType_t /*type*/, const void* /*data*/, int64_t /*count*/) override { return false; }
  std::vector<double> gather(convprimDataType_t /*type*/, const void* /*data*/, const Sizes& /*at*/) override {
    return {};
  }
  std::vector<double> evaluate(const Reference& /*sums*/, const std::vector<Index>& /*at*/) override { return {}; }
  double time_once(const Call& /*call*/) override { return 0; }
  std::vector<double> time_bursts(const Call& /*call*/, int /*sets*/, double /*us*/, int /*bursts*/) override {
    return {};
  }
  bool usable() override { return true; }

 private:
  void fill(convprimDataType_t /*type*/, void* /*data*/, int64_t /*first*/, int64_t /*end*/) override {}
};

int64_t pick(Random& random, std::initializer_list<int64_t> choices) {
  return choices.begin()[random() % choices.size()];
}

// Mostly below 2^usual_bits and rarely below 2^bits, and often at or next to a power of two.
int64_t draw_size(Random& random, int usual_bits, int bits) {
  const int64_t power = int64_t(1) << random() % (random() % 8 == 0 ? bits : usual_bits);
  return std::max<int64_t>(power + pick(random, {-1, 0, 0, 0, 1, power / 2, int64_t(random() % power)}), 1);
}

Layer draw_layer(Random& random) {
  while (true) {
    Layer layer{"awkward"};
    const int64_t kind = pick(random, {0, 0, 1, 2});  // dense, depthwise, grouped
    layer.groups = kind == 0 ? 1 : draw_size(random, 10, 18);
    const int64_t channels = kind == 1 ? 1 : draw_size(random, kind == 0 ? 10 : 7, 18);
    const int64_t filters = kind == 1 || random() % 3 == 0 ? channels : draw_size(random, kind == 0 ? 10 : 7, 18);
    layer.x = layer.y = {draw_size(random, 8, 24), channels * layer.groups};
    layer.y[1] = filters * layer.groups;
    layer.w = {layer.y[1], channels};
    double x = double(layer.x[0]) * double(layer.x[1]), y = double(layer.y[0]) * double(layer.y[1]);
    auto w = double(product(layer.w));
    const bool is_square = random() % 4 != 0;
    int64_t taps = 0, stride = 0, dilation = 0;
    for (int64_t axis = 0, rank = pick(random, {1, 2, 2, 2, 3}); axis < rank; ++axis) {
      if (axis == 0 || !is_square) {
        taps = pick(random, {1, 1, 3, 3, 3, 5, 7, draw_size(random, 5, 12)});
        stride = pick(random, {1, 1, 1, 1, 2, 2, taps, draw_size(random, 4, 12)});
        dilation = random() % 6 == 0 ? draw_size(random, 4, 16) : 1;
      }
      const int64_t span = (taps - 1) * dilation + 1;
      const int64_t before = pick(random, {0, span / 2, span / 2, span / 2, span - 1, draw_size(random, 3, 16)});
      const int64_t after = random() % 8 == 0 ? draw_size(random, 3, 16) - 1 : before;
      const int64_t size = std::max(draw_size(random, 9, 30), span - before - after);
      layer.x.push_back(size);
      layer.w.push_back(taps);
      layer.y.push_back((size + before + after - span) / stride + 1);
      layer.stride.push_back(stride);
      layer.dilation.push_back(dilation);
      layer.pad_before.push_back(before);
      layer.pad_after.push_back(after);
      x *= double(size);
      w *= double(taps);
      y *= double(layer.y.back());
    }
    if (std::max({x, w, y}) > kMostElements || double(std::max(layer.x[1], layer.y[1])) > kMostChannels) continue;
    layer.flipped = random() % 16 == 0;
    layer.name = "x " + join_sizes(layer.x) + " w " + join_sizes(layer.w) + " stride " + join_sizes(layer.stride) +
                 " dilation " + join_sizes(layer.dilation) + " pad " + join_sizes(layer.pad_before) + ":" +
                 join_sizes(layer.pad_after) + (layer.flipped ? " flipped" : "");
    return layer;
  }
}

// Half are plain passes. The others have a prepared filter, parts of a fused call, or eight bits.
Row draw_row(Random& random) {
  const Layer layer = draw_layer(random);
  const Configuration configuration = configurations()[random() % configurations().size()];
  const auto pass = convprimPass_t(random() % 3);
  std::vector<Row> rows{convolution_row({layer, configuration, pass})};
  if (random() % 2 == 0) return rows[0];
  if (pass != CONVPRIM_PASS_BACKWARD_FILTER) rows.push_back(prepared_row(rows[0]));
  rows.push_back(fused_row(layer, configuration, false));
  if (*std::min_element(layer.y.begin() + 2, layer.y.end()) >= 2) rows.push_back(fused_row(layer, configuration, true));
  add_part_rows(rows, layer, configuration);
  if (product(layer.w) / layer.w[0] < 1 << 16) add_quantized_rows(rows, layer, configuration);  // sums fit 32 bits
  return rows[random() % rows.size()];
}

// Each tensor, and the workspace, has an allocation of just its size. Tensors start `shift` elements into theirs.
void launch(const Device& device, const Row& row, const Candidate& candidate, size_t shift) {
  std::vector<std::shared_ptr<void>> memory;
  auto tensor = [&](int64_t elements, convprimDataType_t type) {
    memory.push_back(allocate(device.handle(), (elements + shift) * element_bytes(type)));
    return static_cast<char*>(memory.back().get()) + shift * element_bytes(type);
  };
  Buffers buffers;
  for (size_t i = 0; i < row.input_elements.size(); ++i)
    buffers.inputs.at(i) = tensor(row.input_elements[i], row.configuration.type);
  buffers.output = tensor(row.output_elements, row.output_type);
  buffers.workspace = memory.emplace_back(allocate(device.handle(), candidate.workspace)).get();
  if (candidate.prepare) candidate.prepare(buffers);
  candidate.run(buffers);
}

struct Tally {
  std::set<std::string> kernels;
  int calls = 0, failures = 0;
};

void check_row(Device& device, const Row& row, Random& random, Tally& tally) {
  Options options;
  options.all_kernels = true;
  options.hopeless = INFINITY;
  options.slowest = kMostMicroseconds;
  if (random() % 4 == 0) {
    options.workspace = size_t(draw_size(random, 30, 30)) - 1;
    if (!row.convolution) options.backends = {"*"};  // so that a fused call may have no kernel which fits
  }
  auto attempt = [&](const std::string& what, const std::function<void()>& body) {
    try {
      body();
    } catch (const std::runtime_error& error) {
      std::printf("%s: %s, %s, %s, workspace %zu: %s: %s\n", device.name().c_str(), row.name.c_str(),
                  row.configuration.name().c_str(), row.pass.c_str(), options.workspace, what.c_str(), error.what());
      ++tally.failures;
    }
  };
  std::vector<Candidate> candidates;
  attempt("the query", [&] { candidates = row.candidates(device, options); });
  for (const Candidate& candidate : candidates) {
    if (candidate.estimate > kMostMicroseconds) continue;
    attempt(candidate.kernel, [&] { launch(device, row, candidate, 0); });
    if (&candidate == candidates.data() && options.backends.empty() && !candidate.prepare)
      attempt("AUTO on unaligned tensors", [&] { launch(device, row, candidate, 1); });
    tally.kernels.insert(candidate.kernel);
    ++tally.calls;
  }
}

}  // namespace

int main(int argc, char** argv) {
  const int count = argc > 1 ? std::stoi(argv[1]) : 600;
  Random random(argc > 2 ? std::stoull(argv[2]) : 1);
  Options all;
  all.families = all.configurations = all.passes = {"*"};
  const std::vector<Row> listed = select_rows(all, true);
  Tally tally;
  for (int card = 0; card < kCards; ++card) {
    IdleDevice device(open_handle(std::to_string(card)));
    for (int i = 0; i < count; ++i)
      check_row(device, i % 4 == 0 ? listed[random() % listed.size()] : draw_row(random), random, tally);
  }
  std::printf("%d calls of %zu kernels, and %d failures\n", tally.calls, tally.kernels.size(), tally.failures);
  return tally.calls > 0 && tally.failures == 0 ? 0 : 1;
}
