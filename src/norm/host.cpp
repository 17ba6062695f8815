// Norms on the host. A tile is some pixels of one image in some channels, or in all for a norm that is per pixel. It is
// gathered into buffers with a row for each pixel, whatever the layout. A task is a run of tiles, whose sums are kept
// in double. Tasks do not depend on the number of threads.
#include <vector>

#include "core/activation_gradient.h"
#include "norm/passes.h"
#include "transform/host_blocks.h"

namespace convprim {
namespace {

constexpr int64_t kTileElements = 2048;  // four buffers stay in the first cache
constexpr int64_t kTileChannels = 64;    // where they are contiguous
constexpr int64_t kTilesPerTask = 32;

struct Tiling {
  int64_t pitch, rows;             // of a tile
  int64_t slabs, parts_per_image;  // the tasks along the channels, and along the pixels

  explicit Tiling(const NormPass& pass) {
    const Tensor& x = pass.x.tensor;
    const int64_t padded = round_up(x.dims[kC], kBlockLanes);
    pitch = pass.norm.is_per_pixel() ? padded : std::min(padded, x.strides[kC] == 1 ? kTileChannels : kBlockLanes);
    rows = round_up(ceil_div(kTileElements, pitch), x.strides[kC] == 1 ? 1 : kBlockLanes);
    slabs = ceil_div(x.dims[kC], pitch);
    parts_per_image = ceil_div(x.pixels(), rows * kTilesPerTask);
  }
};

template <class Real>
class Tile {
 public:
  static constexpr int kBuffers = 4, kTerms = 6;
  static size_t scratch_bytes(const Tiling& tiling) {
    return size_t((kBuffers * tiling.rows + kTerms) * tiling.pitch) * sizeof(Real);
  }

  int64_t image = 0, channel = 0, channels = 0, pixel = 0, rows = 0;
  int64_t part = 0;  // counted through all the images
  const int64_t pitch;
  Real *const x, *const dy, *const z, *const skip;

  Tile(const NormPass& pass, const Tiling& tiling, Real* scratch)
      : pitch(tiling.pitch),
        x(scratch),
        dy(x + tiling.rows * pitch),
        z(dy + tiling.rows * pitch),
        skip(z + tiling.rows * pitch),
        pass_(pass),
        terms_(skip + tiling.rows * pitch) {}

  void read(const Input& input, Real* buffer) const {
    if (input.data == nullptr) return;
    for_each_block(input.tensor, [&](const Block& block, int64_t at) { read_block(input, block, buffer + at); });
  }
  void write(const Real* buffer) const {
    if (pass_.output.data == nullptr) return;
    for_each_block(pass_.output.tensor,
                   [&](const Block& block, int64_t at) { write_block(pass_.output, block, buffer + at); });
  }

  // Once for each task.
  void load_terms() const {
    for (int64_t i = 0; i < channels; ++i) {
      NormTerms<Real> terms{};
      pass_.load_channel(terms, channel + i);
      if (!pass_.norm.is_per_pixel()) pass_.load_set(terms, pass_.set_of(image, channel + i, 0));
      const Real values[kTerms] = {terms.weight,        terms.bias,        terms.mean, terms.inverse_deviation,
                                   terms.mean_gradient, terms.mean_product};
      for (int term = 0; term < kTerms; ++term) terms_[term * pitch + i] = values[term];
    }
  }

  // Calls body(offset in the buffers, column, terms) for each element, in loops that vectorise.
  template <class Body>
  void for_each_element(const Body& body) const {
    cpu::with_vectors(cpu::best_instruction_set(), [&](auto /*set*/) {
      const int64_t count = channels, step = pitch;
      const Real* t = terms_;
      for (int64_t row = 0; row < rows; ++row) {
        if (pass_.norm.is_per_pixel()) load_pixel(row);
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) {
          body(row * step + i, i,
               NormTerms<Real>{t[2 * step + i], t[3 * step + i], t[i], t[step + i], t[4 * step + i], t[5 * step + i]});
        }
      }
    });
  }

  // values = function(activation, values, others)
  template <class Function>
  void activate(Real* values, const Real* others, const Function& function) const {
    const Activation<Real> rounded{pass_.norm.activation.mode, Real(pass_.norm.activation.parameter)};
    if (rounded.mode == ActivationMode::kIdentity) return;
    cpu::with_vectors(cpu::best_instruction_set(), [&](auto /*set*/) {
      with_constant_mode(rounded,
                         [=, end = rows * pitch, step = pitch, count = channels](const Activation<Real> known) {
                           for (int64_t first = 0; first < end; first += step) {
#pragma omp simd
                             for (int64_t i = first; i < first + count; ++i)
                               values[i] = function(known, values[i], others[i]);
                           }
                         });
    });
  }

  // Leaves the activation's input in z, which holds the residual if there is one.
  void find_preactivation() const {
    const bool adds = pass_.z.data != nullptr;
    for_each_element([adds, from = x, to = z](int64_t at, int64_t /*column*/, const NormTerms<Real> terms) {
      const Real residual = to[at];
      to[at] = terms.affine(from[at]) + (adds ? residual : 0);
    });
  }

  // Reads x, and leaves dz in dy.
  void read_backward() const {
    read(pass_.x, x);
    read(pass_.dy, dy);
    if (pass_.norm.activation.mode == ActivationMode::kIdentity) return;
    read(pass_.z, z);
    if (!pass_.z_is_output) find_preactivation();
    activate(dy, z, [](const auto& known, Real slope, Real input) { return gradient(known, slope, input); });
  }

 private:
  template <class Move>
  void for_each_block(const Tensor& tensor, const Move& move) const {
    const int64_t height = tensor.dims[kH], width = tensor.dims[kW];
    const bool flat = tensor.is_flat_from(kD);
    for (int64_t row = 0; row < rows;) {
      const int64_t at = pixel + row, length = flat ? rows : std::min(rows - row, width - at % width);
      const int64_t offset = tensor.offset(image, channel, at / width / height, at / width % height, at % width);
      move(Block{offset, length, tensor.pixel_stride(), channels, tensor.strides[kC], pitch}, row * pitch);
      row += length;
    }
  }

  void load_pixel(int64_t row) const {
    NormTerms<Real> terms{};
    pass_.load_set(terms, pass_.set_of(image, 0, pixel + row));
    const Real values[] = {terms.mean, terms.inverse_deviation, terms.mean_gradient, terms.mean_product};
    for (int term = 0; term < (pass_.set_sums != nullptr ? 4 : 2); ++term)
      std::fill_n(terms_ + (2 + term) * pitch, channels, values[term]);
  }

  const NormPass& pass_;
  Real* const terms_;  // [weight, bias, mean, inverse deviation, mean gradient, mean product][pitch]
};

// Calls body(tile) for each tile. The terms are loaded if the pass has statistics.
template <class Real, class Body>
void for_each_tile(Context& context, const NormPass& pass, const Body& body) {
  const Tiling tiling(pass);
  const Tensor& x = pass.x.tensor;
  const int64_t tasks = x.dims[kN] * tiling.parts_per_image * tiling.slabs, run = tiling.rows * kTilesPerTask;
  const size_t bytes = Tile<Real>::scratch_bytes(tiling);
  run_tasks(context, tasks, x.elements(), bytes, [&](int64_t begin, int64_t end, char* scratch) {
    std::fill_n(scratch, bytes, 0);
    Tile<Real> tile(pass, tiling, reinterpret_cast<Real*>(scratch));
    for (int64_t task = begin; task < end; ++task) {
      tile.part = task / tiling.slabs;
      tile.image = tile.part / tiling.parts_per_image;
      tile.channel = task % tiling.slabs * tiling.pitch;
      tile.channels = std::min(tiling.pitch, x.dims[kC] - tile.channel);
      if (pass.parameters.variance != nullptr) tile.load_terms();
      const int64_t first = tile.part % tiling.parts_per_image * run, last = std::min(first + run, x.pixels());
      for (tile.pixel = first; tile.pixel < last; tile.pixel += tiling.rows) {
        tile.rows = std::min(tiling.rows, last - tile.pixel);
        body(tile);
      }
    }
  });
}

int64_t count_parts(const NormPass& pass) { return pass.x.tensor.dims[kN] * Tiling(pass).parts_per_image; }

// Adds partial[part][channel] over the parts of each of `images`, and calls write(image * C + channel, sum).
template <class Write>
void add_parts(const std::vector<double>& partial, int64_t images, int64_t channels, const Write& write) {
  const int64_t share = int64_t(partial.size()) / images;
  for (int64_t index = 0; index < images * channels; ++index) {
    double sum = 0;
    for (int64_t at = index % channels; at < share; at += channels) sum += partial[index / channels * share + at];
    write(index, sum);
  }
}

// The sum of term(i) for i in [0, count), in an order that vectorises.
template <class Term>
double sum_of(int64_t count, const Term& term) {
  double sums[kBlockLanes] = {}, total = 0;
  int64_t i = 0;
  for (; i + kBlockLanes <= count; i += kBlockLanes)
    for (int lane = 0; lane < kBlockLanes; ++lane) sums[lane] += term(i + lane);
  for (; i < count; ++i) total += term(i);
  for (const double sum : sums) total += sum;
  return total;
}

template <class Real>
void find_pixel_statistics(Context& context, const NormPass& pass) {
  for_each_tile<Real>(context, pass, [&](const Tile<Real>& tile) {
    tile.read(pass.x, tile.x);
    const auto count = double(tile.channels);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const Real* x = tile.x + row * tile.pitch;
      double mean = 0;
      if (pass.norm.mode != NormMode::kRms)
        mean = x[0] + sum_of(tile.channels, [&](int64_t i) { return double(x[i]) - x[0]; }) / count;
      const double squares = sum_of(tile.channels, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
      pass.statistics.write(pass.set_of(tile.image, 0, tile.pixel + row), mean, squares / count);
    }
  });
}

template <class Real>
void find_channel_statistics(Context& context, const NormPass& pass) {
  const int64_t channels = pass.channels(), parts = count_parts(pass);
  std::vector<Moments<double>> partial(parts * channels);
  for_each_tile<Real>(context, pass, [&](const Tile<Real>& tile) {
    tile.read(pass.x, tile.x);
    // Sums are of the distance from the first row, which a tile's few rows cannot make cancel.
    double sums[kTileChannels] = {}, squares[kTileChannels] = {};
    cpu::with_vectors(cpu::best_instruction_set(), [&](auto /*set*/) {
      for (int64_t row = 0; row < tile.rows; ++row) {
        for (int64_t i = 0; i < tile.channels; ++i) {
          const double step = double(tile.x[row * tile.pitch + i]) - tile.x[i];
          sums[i] += step;
          squares[i] += step * step;
        }
      }
    });
    const auto count = double(tile.rows);
    for (int64_t i = 0; i < tile.channels; ++i) {
      const double step = sums[i] / count;
      partial[tile.part * channels + tile.channel + i].add({count, tile.x[i] + step, squares[i] - step * sums[i]});
    }
  });
  const int64_t share = parts / pass.sets.images, group = pass.sets.channels;
  for (int64_t set = 0; set < pass.sets.count; ++set) {
    const int64_t image = set * group / channels, first = set * group % channels;
    Moments<double> all{};
    for (int64_t part = image * share; part < (image + 1) * share; ++part)
      for (int64_t channel = first; channel < first + group; ++channel) all.add(partial[part * channels + channel]);
    pass.statistics.write(set, all.mean, all.squares / all.count);
  }
}

template <class Body>
void with_sum_type(const NormPass& pass, const Body& body) {
  with_real(pass.x.tensor.type, pass.x.tensor.type, body);
}

class HostPasses : public NormPasses {
  void find_statistics(Context& context, const NormPass& pass, char* /*partials*/) const override {
    with_sum_type(pass, [&](auto real) {
      using Real = decltype(real);
      const auto find = pass.norm.is_per_pixel() ? find_pixel_statistics<Real> : find_channel_statistics<Real>;
      find(context, pass);
    });
  }

  void apply(Context& context, const NormPass& pass) const override {
    with_sum_type(pass, [&](auto real) {
      using Real = decltype(real);
      for_each_tile<Real>(context, pass, [&](const Tile<Real>& tile) {
        tile.read(pass.x, tile.x);
        tile.read(pass.z, tile.z);
        tile.find_preactivation();
        tile.activate(tile.z, tile.x, [](const auto& known, Real value, Real /*unused*/) { return known(value); });
        tile.write(tile.z);
      });
    });
  }

  void sum_channels(Context& context, const NormPass& pass, char* /*partials*/, void* sums) const override {
    const int64_t channels = pass.channels(), images = pass.sets.images;
    std::vector<double> gradients(count_parts(pass) * channels), products(gradients.size());
    with_sum_type(pass, [&](auto real) {
      using Real = decltype(real);
      for_each_tile<Real>(context, pass, [&](const Tile<Real>& tile) {
        tile.read_backward();
        tile.write(tile.dy);
        double* gradient = &gradients[tile.part * channels + tile.channel];
        double* product = &products[tile.part * channels + tile.channel];
        tile.for_each_element([=, x = tile.x, dz = tile.dy](int64_t at, int64_t column, const NormTerms<Real> terms) {
          gradient[column] += dz[at];
          product[column] += dz[at] * terms.normalised(x[at]);
        });
      });
      auto* to = static_cast<Real*>(sums);
      add_parts(gradients, images, channels, [&](int64_t at, double sum) { to[at] = Real(sum); });
      add_parts(products, images, channels, [&](int64_t at, double sum) { to[images * channels + at] = Real(sum); });
    });
  }

  void sum_sets(Context& context, const NormPass& pass, void* set_sums) const override {
    with_sum_type(pass, [&](auto real) {
      using Real = decltype(real);
      Real *gradients = static_cast<Real*>(set_sums), *products = gradients + pass.sets.count;
      if (!pass.norm.is_per_pixel()) {
        std::fill_n(gradients, 2 * pass.sets.count, Real(0));
        for (int64_t set = 0; set < pass.sets.count; ++set)
          pass.add_weighted_sums(set, 0, 1, gradients[set], products[set]);
        return;
      }
      NormPass without_sums = pass;
      without_sums.inverse_count = 0;
      for_each_tile<Real>(context, without_sums, [&](const Tile<Real>& tile) {
        tile.read_backward();
        tile.for_each_element([x = tile.x, dz = tile.dy](int64_t at, int64_t /*column*/, const NormTerms<Real> terms) {
          dz[at] *= terms.weight;
          x[at] = dz[at] * terms.normalised(x[at]);
        });
        for (int64_t row = 0; row < tile.rows; ++row) {
          const int64_t set = pass.set_of(tile.image, 0, tile.pixel + row);
          gradients[set] = Real(sum_of(tile.channels, [&](int64_t i) { return tile.dy[row * tile.pitch + i]; }));
          products[set] = Real(sum_of(tile.channels, [&](int64_t i) { return tile.x[row * tile.pitch + i]; }));
        }
      });
    });
  }

  void apply_backward(Context& context, const NormPass& pass, char* /*partials*/) const override {
    const int64_t channels = pass.channels();
    std::vector<double> totals(count_parts(pass) * channels);
    with_sum_type(pass, [&](auto real) {
      using Real = decltype(real);
      const bool is_fixed = pass.inverse_count == 0;
      for_each_tile<Real>(context, pass, [&](const Tile<Real>& tile) {
        tile.read_backward();
        tile.read(pass.skip, tile.skip);  // without one, the buffer keeps its zeros
        double* total = &totals[tile.part * channels + tile.channel];
        tile.for_each_element(
            [=, x = tile.x, dz = tile.dy, skip = tile.skip](int64_t at, int64_t column, const NormTerms<Real> terms) {
              dz[at] = terms.input_gradient(dz[at], x[at], is_fixed) + skip[at];
              total[column] += dz[at];
            });
        tile.write(tile.dy);
      });
      for (int64_t channel = 0; channel < channels; ++channel) pass.write_parameter_gradients<Real>(channel);
    });
    if (pass.gradients.input_sum == nullptr) return;
    add_parts(totals, 1, channels,
              [&](int64_t at, double sum) { write_as(pass.gradients.input_sum, pass.norm.parameter_type, at, sum); });
  }
};

}  // namespace

const NormPasses& host_norm_passes() {
  static const HostPasses passes;
  return passes;
}

}  // namespace convprim
