// The operators that serve all of a graph's layers in one call, since a launch for each would cost more than its work.
// Those with results write them into one flat tensor, at the offsets that the graph then reads.
#include <deque>

#include "fused.h"

namespace convprim::pytorch::fused {
namespace {

// The address of `count` elements of a flat tensor.
void* slice_of(const Tensor& flat, int64_t offset, int64_t count) {
  if (offset < 0 || offset + count > flat.elements()) refuse("an offset lies outside the result");
  constexpr int64_t kElementBytes[] = {4, 8, 2, 2};
  return static_cast<char*>(flat.mutable_data()) + offset * kElementBytes[flat.data_type()];
}

void require_each(size_t count, std::initializer_list<size_t> sizes) {
  if (count == 0) refuse("the list of layers is empty");
  for (const size_t size : sizes) {
    if (size != count) refuse("the lists must have one entry for each layer");
  }
}

// Converts each filter to `type`, and packs it. The filters have three axes or more.
Tensor pack_filters(const Tensors& filters, const Ints& offsets, int64_t size, int64_t type, bool channels_last) {
  require_each(filters.size(), {offsets.size()});
  Tensor flat = Tensor::empty({size}, Type(type), filters[0].device());
  std::deque<TensorDescriptor> descriptors;
  std::vector<convprimTransform_t> transforms;
  for (size_t index = 0; index < filters.size(); ++index) {
    const Tensor& w = filters[index];
    const TensorDescriptor& from = descriptors.emplace_back(w.descriptor());
    const TensorDescriptor& to =
        descriptors.emplace_back(flat.descriptor(w.sizes(), packed_strides(w.sizes(), channels_last)));
    transforms.push_back({from, w.data(), to, slice_of(flat, offsets[index], w.elements())});
  }
  check(convprimTransformTensors(handle_for(flat), int(transforms.size()), transforms.data()));
  return flat;
}

// `places` has five entries for each norm: where its weight, its bias, the convolution's bias, its mean and its
// variance lie in `arrays`, or -1. `offsets` has two: those of its scale and of its shift.
Tensor fold_batch_norms(const Tensors& arrays, const Ints& places, const std::vector<double>& epsilons,
                        const Ints& offsets, int64_t size) {
  require_each(epsilons.size(), {places.size() / 5, offsets.size() / 2});
  Tensor flat = Tensor::empty({size}, statistics_type(arrays.at(0)), arrays[0].device());
  std::deque<Tensor> packed;
  std::vector<convprimBatchNormFold_t> norms(epsilons.size());
  for (size_t index = 0; index < norms.size(); ++index) {
    convprimBatchNormFold_t& norm = norms[index];
    const void** const inputs[] = {&norm.weight, &norm.bias, &norm.convolutionBias, &norm.runningMean,
                                   &norm.runningVariance};
    for (size_t input = 0; input < 5; ++input) {
      const int64_t place = places[5 * index + input];
      if (place < 0) continue;
      const Tensor& array = packed.emplace_back(arrays.at(place).packed(false));
      if (norm.channels != 0 && (array.elements() != norm.channels || array.data_type() != norm.type)) {
        refuse("a batch norm's arrays must have one size and type");
      }
      norm.channels = array.elements();
      norm.type = array.data_type();
      *inputs[input] = array.data();
    }
    norm.epsilon = epsilons[index];
    norm.scale = slice_of(flat, offsets[2 * index], norm.channels);
    norm.shift = slice_of(flat, offsets[2 * index + 1], norm.channels);
  }
  check(convprimFoldBatchNorms(handle_for(flat), int(norms.size()), norms.data()));
  return flat;
}

void update_running_statistics(const Tensors& running_means, const Tensors& running_variances, const Tensors& means,
                               const Tensors& variances, const Ints& counts, const std::vector<double>& momenta) {
  require_each(means.size(),
               {running_means.size(), running_variances.size(), variances.size(), counts.size(), momenta.size()});
  std::vector<convprimRunningStatistics_t> norms;
  for (size_t index = 0; index < means.size(); ++index) {
    const Tensor &mean = means[index], &variance = variances[index];
    const Tensor &running_mean = running_means[index], &running_variance = running_variances[index];
    for (const Tensor* array : {&mean, &variance, &running_mean, &running_variance}) {
      if (!array->is_packed(false) || array->elements() != mean.elements()) {
        refuse("a batch norm's statistics must be contiguous and of one size");
      }
    }
    norms.push_back({mean.elements(), counts[index], momenta[index], running_mean.data_type(), mean.data(),
                     variance.data(), running_mean.mutable_data(), running_variance.mutable_data()});
  }
  check(convprimUpdateRunningStatistics(handle_for(means[0]), int(norms.size()), norms.data()));
}

const Operator kPackFilters = define<pack_filters>(
    "pack_filters(Tensor[] filters, int[] offsets, int size, int type, bool channels_last) -> Tensor");
const Operator kFoldBatchNorms = define<fold_batch_norms>(
    "fold_batch_norms(Tensor[] arrays, int[] places, float[] epsilons, int[] offsets, int size) -> Tensor");
const Operator kUpdateRunningStatistics = define<update_running_statistics>(
    "update_running_statistics(Tensor(a!)[] running_means, Tensor(b!)[] running_variances, Tensor[] means, "
    "Tensor[] variances, SymInt[] counts, float[] momenta) -> ()");

}  // namespace
}  // namespace convprim::pytorch::fused
