// PyTorch's pooling of two and three dimensions, and its gradients. It pools one dimension as two.
#include <algorithm>

#include "replace.h"

namespace convprim::pytorch {
namespace {

// What PyTorch's operators take after their tensors.
struct Window {
  Ints taps, stride, padding, dilation;
  bool ceil_mode;
  convprimPoolingMode_t mode = CONVPRIM_POOLING_MAX;
  std::optional<int64_t> divisor;
};

convprimPoolingMode_t average(bool counts_padding) {
  return counts_padding ? CONVPRIM_POOLING_AVERAGE_INCLUDE_PADDING : CONVPRIM_POOLING_AVERAGE_EXCLUDE_PADDING;
}

// One pooling of tensors like x, which may lack the batch axis.
class Pool {
 public:
  Pool(const Tensor& x, int rank, const Window& window) : x_(x), rank_(rank) {
    serve_if(x.rank() == rank + 2 || x.rank() == rank + 1, "x has too few or too many axes");
    serve_if(rank != 3 || x.rank() == 5 || x.strides()[0] != 1 || x.is_packed(false), "x is one channels-last volume");
    serve_if(x.elements() > 0, "x is empty");
    const bool is_3d_average = rank == 3 && window.mode != CONVPRIM_POOLING_MAX;
    channels_last_ = x.rank() == rank + 2 && !is_3d_average && x.suggests_channels_last();
    handle_ = handle_for(x);

    const Ints taps = per_axis(window.taps, rank), before = per_axis(window.padding, rank);
    const Ints stride = window.stride.empty() ? taps : per_axis(window.stride, rank);
    const Ints dilation = per_axis(window.dilation, rank);
    const int64_t* const sizes = x.sizes().data() + x.rank() - rank;
    for (int axis = 0; axis < rank; ++axis) {
      serve_if(before[axis] <= taps[axis] / 2, "the padding is over half of the window");
      serve_if(sizes[axis] >= (is_3d_average ? taps[axis] : dilation[axis]), "the image is too small for the window");
    }
    check(convprimSetPoolingDescriptor(pool_, window.mode, rank, taps.data(), before.data(), before.data(),
                                       stride.data(), dilation.data(), int(window.ceil_mode)));
    pooled_.resize(rank + 2);
    check(convprimGetPoolingOutputDims(pool_, describe(x), pooled_.data()));
    if (x.rank() == rank + 1) pooled_.erase(pooled_.begin());
    if (!window.divisor) return;

    // With padding wherever a window overhangs, every average is over all the taps, and so a multiple of the sum.
    serve_if(*window.divisor != 0, "the divisor is 0");
    Ints after(rank);
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t last_start = (pooled_[x.rank() - rank + axis] - 1) * stride[axis] - before[axis];
      after[axis] = std::max<int64_t>(last_start + taps[axis] - sizes[axis], 0);
      scale_ *= double(taps[axis]);
    }
    scale_ /= double(*window.divisor);
    check(convprimSetPoolingDescriptor(pool_, average(true), rank, taps.data(), before.data(), after.data(),
                                       stride.data(), dilation.data(), 0));
  }

  Tensor new_pooled(Type type) const { return Tensor::empty(pooled_, type, x_.device(), channels_last_); }

  // Also writes the winning taps, unless they are undefined.
  Tensor forward(const Tensor& taps = {}) const {
    const Tensor x = x_.packed(channels_last_);
    Tensor y = new_pooled(x.type());
    check(
        taps ? convprimPoolingForwardWithIndices(handle_, pool_, 1, describe(x), x.data(), 0, describe(y),
                                                 y.mutable_data(), static_cast<int32_t*>(taps.mutable_data()))
             : convprimPoolingForward(handle_, pool_, scale_, describe(x), x.data(), 0, describe(y), y.mutable_data()));
    return y;
  }

  // Max pooling needs the taps.
  Tensor backward(const Tensor& gradient, const Tensor& winners = {}) const {
    const Tensor dy = pooled_operand(gradient, x_.type());
    const Tensor taps = winners ? pooled_operand(winners, Type::kInt32) : winners;
    Tensor dx = x_.new_empty(x_.sizes(), channels_last_);
    check(taps ? convprimPoolingBackwardWithIndices(handle_, pool_, 1, describe(dy), dy.data(),
                                                    static_cast<const int32_t*>(taps.data()), 0, describe(dx),
                                                    dx.mutable_data())
               : convprimPoolingBackward(handle_, pool_, scale_, describe(dy), dy.data(), describe(dx), nullptr, 0,
                                         describe(dx), dx.mutable_data()));
    return dx;
  }

  Tensor positions_of(const Tensor& taps) const {
    Tensor positions = new_pooled(Type::kInt64);
    check(convprimPoolingIndicesToPositions(handle_, pool_, describe(x_), describe(taps),
                                            static_cast<const int32_t*>(taps.data()),
                                            static_cast<int64_t*>(positions.mutable_data())));
    return positions;
  }

  Tensor taps_of(const Tensor& given) const {
    const Tensor positions = pooled_operand(given, Type::kInt64);
    Tensor taps = new_pooled(Type::kInt32);
    check(convprimPoolingPositionsToIndices(handle_, pool_, describe(x_), describe(taps),
                                            static_cast<const int64_t*>(positions.data()),
                                            static_cast<int32_t*>(taps.mutable_data())));
    return taps;
  }

 private:
  Tensor pooled_operand(const Tensor& tensor, Type type) const {
    serve_if(tensor && tensor.sizes() == pooled_ && tensor.type() == type && tensor.device() == x_.device(),
             "a tensor does not match the output");
    return tensor.packed(channels_last_);
  }

  // With a batch axis, and x's type, as the library describes indices too.
  TensorDescriptor describe(const Tensor& tensor) const {
    Ints sizes = tensor.sizes(), strides = tensor.strides();
    sizes.insert(sizes.begin(), rank_ + 2 - tensor.rank(), 1);
    strides.insert(strides.begin(), rank_ + 2 - tensor.rank(), tensor.elements());
    return x_.descriptor(sizes, strides);
  }

  const Tensor& x_;
  int rank_;
  bool channels_last_ = false;
  convprimHandle_t handle_ = nullptr;
  PoolingDescriptor pool_;
  Ints pooled_;
  double scale_ = 1;
};

// In a small tensor the way back to PyTorch costs more than it saves.
void leave_slow_volume(const Tensor& x, int rank, const Ints& size, const Ints& stride) {
  constexpr int64_t kLeastElements = 1 << 23;
  if (rank < 3 || !x.on_gpu() || x.elements() < kLeastElements || !x.is_packed(false) || stride.empty()) return;
  serve_if(per_axis(stride, rank)[0] >= per_axis(size, rank)[0],
           "PyTorch is faster at channels-first windows that overlap in depth");
}

template <int kRank>
std::tuple<Tensor, Tensor> max_pool(const Tensor& x, const Ints& size, const Ints& stride, const Ints& padding,
                                    const Ints& dilation, bool ceil_mode) {
  leave_slow_volume(x, kRank, size, stride);
  const Pool pool(x, kRank, {size, stride, padding, dilation, ceil_mode});
  const Tensor taps = pool.new_pooled(Type::kInt32);
  Tensor y = pool.forward(taps);
  return {std::move(y), pool.positions_of(taps)};
}

template <int kRank>
Tensor max_pool_backward(const Tensor& dy, const Tensor& x, const Ints& size, const Ints& stride, const Ints& padding,
                         const Ints& dilation, bool ceil_mode, const Tensor& positions) {
  leave_slow_volume(x, kRank, size, stride);
  const Pool pool(x, kRank, {size, stride, padding, dilation, ceil_mode});
  return pool.backward(dy, pool.taps_of(positions));
}

template <int kRank>
Tensor average_pool(const Tensor& x, const Ints& size, const Ints& stride, const Ints& padding, bool ceil_mode,
                    bool counts_padding, std::optional<int64_t> divisor) {
  return Pool(x, kRank, {size, stride, padding, {1}, ceil_mode, average(counts_padding), divisor}).forward();
}

template <int kRank>
Tensor average_pool_backward(const Tensor& dy, const Tensor& x, const Ints& size, const Ints& stride,
                             const Ints& padding, bool ceil_mode, bool counts_padding, std::optional<int64_t> divisor) {
  return Pool(x, kRank, {size, stride, padding, {1}, ceil_mode, average(counts_padding), divisor}).backward(dy);
}

const Replacement kReplacements[] = {
    replace<max_pool<2>>("max_pool2d_with_indices"),
    replace<max_pool<3>>("max_pool3d_with_indices"),
    replace<max_pool_backward<2>>("max_pool2d_with_indices_backward"),
    replace<max_pool_backward<3>>("max_pool3d_with_indices_backward"),
    replace<average_pool<2>>("avg_pool2d"),
    replace<average_pool<3>>("avg_pool3d"),
    replace<average_pool_backward<2>>("avg_pool2d_backward"),
    replace<average_pool_backward<3>>("avg_pool3d_backward"),
};

// For converted modules, which need no positions. `size` has a number for each axis, and `mode` is the library's.
std::tuple<Tensor, Tensor> pool(const Tensor& x, bool keeps_taps, const Ints& size, const Ints& stride,
                                const Ints& padding, const Ints& dilation, bool ceil_mode, int64_t mode,
                                std::optional<int64_t> divisor) {
  const Pool pool(x, int(size.size()),
                  {size, stride, padding, dilation, ceil_mode, convprimPoolingMode_t(mode), divisor});
  Tensor taps = keeps_taps ? pool.new_pooled(Type::kInt32) : Tensor();
  Tensor y = pool.forward(taps);
  return {std::move(y), std::move(taps)};
}

Tensor pool_backward(const Tensor& dy, const Tensor& x, const std::optional<Tensor>& taps, const Ints& size,
                     const Ints& stride, const Ints& padding, const Ints& dilation, bool ceil_mode, int64_t mode,
                     std::optional<int64_t> divisor) {
  const Pool pool(x, int(size.size()),
                  {size, stride, padding, dilation, ceil_mode, convprimPoolingMode_t(mode), divisor});
  return pool.backward(dy, taps.value_or(Tensor()));
}

const Operator kOperators[] = {
    define<pool>("pool(Tensor x, bool keeps_taps, int[] size, int[] stride, int[] padding, int[] dilation, "
                 "bool ceil_mode, int mode, int? divisor) -> (Tensor, Tensor)"),
    define<pool_backward>("pool_backward(Tensor dy, Tensor x, Tensor? taps, int[] size, int[] stride, int[] padding, "
                          "int[] dilation, bool ceil_mode, int mode, int? divisor) -> Tensor"),
};

}  // namespace
}  // namespace convprim::pytorch
