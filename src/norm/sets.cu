// Reductions over the channels of each set, for any strides: a pixel's statistics and backward sums, and the weighted
// sums of a large group. A block owns a few sets, and some of its threads share out the channels of each.
#include "core/activation_gradient.h"
#include "norm/gpu.h"
#include "norm/sweep.cuh"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  NormPass pass;
  NormResults to;
  int sharers;      // the threads of a set, a power of two
  bool sets_first;  // neighbouring threads take neighbouring sets
};

// One pixel's channels in a tensor.
template <class Real>
class Pixel {
 public:
  DEVICE Pixel(const Input& input, int64_t set) : input_(input) {
    const Tensor& tensor = input.tensor;
    const int64_t pixel = set % tensor.pixels();
    if (input.data != nullptr) offset_ = set / tensor.pixels() * tensor.strides[kN] + pixel_offset(tensor, pixel);
  }
  DEVICE Real operator[](int64_t channel) const {
    return read_or<Real>(input_.data, input_.tensor.type, offset_ + channel * input_.tensor.strides[kC], 0);
  }

 private:
  const Input& input_;
  int64_t offset_ = 0;
};

template <class Real>
DEVICE void add_share(const NormPass& pass, int64_t set, int first, int step, MomentsValue<Real>& value) {
  const Pixel<Real> x(pass.x, set);
  const bool is_centred = pass.norm.mode != NormMode::kRms;
  for (int64_t channel = first; channel < pass.channels(); channel += step) {
    const Real element = x[channel];
    value.add({{1, is_centred ? element : 0, is_centred ? 0 : element * element}});
  }
}

template <class Real>
DEVICE void add_share(const NormPass& pass, int64_t set, int first, int step, SumsValue<Real>& value) {
  if (!pass.norm.is_per_pixel()) return pass.add_weighted_sums(set, first, step, value.sums.first, value.sums.second);
  const Pixel<Real> xs(pass.x, set), dy(pass.dy, set), z(pass.z, set);
  const Activation<Real> activation{pass.norm.activation.mode, Real(pass.norm.activation.parameter)};
  NormTerms<Real> terms;
  pass.load_statistics(terms, set);
  for (int64_t channel = first; channel < pass.channels(); channel += step) {
    pass.load_channel(terms, channel);
    const Real x = xs[channel], input = z[channel] + (pass.z_is_output ? 0 : terms.affine(x));
    const Real weighted = terms.weight * gradient(activation, dy[channel], input);
    value.add({{weighted, weighted * terms.normalised(x)}});
  }
}

template <class Value>
__global__ void __launch_bounds__(kThreads) sets_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Value all[kThreads];
  const int sharers = arguments.sharers, sets = kThreads / sharers, thread = threadIdx.x;
  const int sharer = arguments.sets_first ? thread / sets : thread % sharers;
  const int64_t set = int64_t(blockIdx.x) * sets + (arguments.sets_first ? thread % sets : thread / sharers);
  follow_previous_kernel();
  Value value{};
  if (set < arguments.pass.sets.count) add_share(arguments.pass, set, sharer, sharers, value);
  all[thread] = value;
  for (int half = sharers / 2; half > 0; half /= 2) {
    __syncthreads();
    if (sharer < half) all[thread].add(all[thread + (arguments.sets_first ? half * sets : half)]);
  }
  if (sharer != 0 || set >= arguments.pass.sets.count) return;
  const auto pair = all[thread].result();
  arguments.to.write(set, pair.first, pair.second);
}

template <template <class> class Value>
void reduce_sets(Context& context, const NormPass& pass, const NormResults& to) {
  constexpr int kChannelsPerThread = 8;
  const bool sets_first = pass.norm.is_per_pixel() && pass.x.tensor.nearest_layout() == Layout::kChannelsFirst;
  const int most = sets_first ? kThreads / kWarp : kThreads;
  int sharers = 1;
  while (sharers < most && sharers * kChannelsPerThread < pass.sets.channels) sharers *= 2;
  const Grid grid = overlapping(unsigned(ceil_div(pass.sets.count, kThreads / sharers)), kThreads);
  auto* kernel = pass.x.tensor.type == DataType::kDouble ? sets_kernel<Value<double>> : sets_kernel<Value<float>>;
  launch(context, kernel, grid, {pass, to, sharers, sets_first});
}

}  // namespace

void GpuNormPasses::find_pixel_statistics(Context& context, const NormPass& pass) {
  reduce_sets<MomentsValue>(context, pass, pass.statistics);
}

void GpuNormPasses::sum_sets(Context& context, const NormPass& pass, void* set_sums) const {
  const DataType type = sum_type(pass.x.tensor.type);
  reduce_sets<SumsValue>(context, pass,
                         {type, set_sums, static_cast<char*>(set_sums) + pass.sets.count * element_bytes(type)});
}

}  // namespace convprim::gpu
