// CUTLASS's convolutions for sm_80 as a peer: 2-D layers of one group in bfloat16 NHWC, in a few sizes of tile.
#include <cutlass/conv/kernel/default_conv2d_dgrad.h>
#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/conv/kernel/default_conv2d_wgrad.h>
#include <cutlass/device_kernel.h>
#include <cutlass/reduction/device/reduce_split_k.h>
#include <cutlass/reduction/thread/reduction_operators.h>
#include <cutlass/version.h>

#include "peer.h"

namespace bench {
namespace {

namespace conv = cutlass::conv;
using cutlass::gemm::GemmShape;
using Element = cutlass::bfloat16_t;
using Nhwc = cutlass::layout::TensorNHWC;

constexpr int kVector = 8;

enum class Form { kForward, kBackwardData, kStridedBackwardData, kBackwardFilter };

// Backward-filter writes the parts of its sum as floats, for a second kernel to add.
template <Form kForm, class Tile, class Warp, int kStages>
struct KernelOf {
  using Output = std::conditional_t<kForm == Form::kBackwardFilter, float, Element>;
  using Epilogue = cutlass::epilogue::thread::LinearCombination<Output, 16 / sizeof(Output), float, float>;
  static constexpr bool kIsStrided = kForm == Form::kStridedBackwardData;
  using Swizzle = std::conditional_t<kIsStrided, conv::threadblock::StridedDgradIdentityThreadblockSwizzle<4>,
                                     cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<4>>;
  static constexpr auto kStrides =
      kForm == Form::kBackwardData ? conv::StrideSupport::kUnity : conv::StrideSupport::kStrided;

  template <template <class, class, class, class, class, class, class, class, class, class, class, class, class, class,
                      int, class, conv::IteratorAlgorithm, conv::StrideSupport, int, int>
            class Default>
  using With = Default<Element, Nhwc, Element, Nhwc, Output, Nhwc, float, cutlass::arch::OpClassTensorOp,
                       cutlass::arch::Sm80, Tile, Warp, GemmShape<16, 8, 16>, Epilogue, Swizzle, kStages,
                       cutlass::arch::OpMultiplyAdd, conv::IteratorAlgorithm::kOptimized, kStrides, kVector, kVector>;
  using Type = typename std::conditional_t<
      kForm == Form::kForward, With<conv::kernel::DefaultConv2dFprop>,
      std::conditional_t<kForm == Form::kBackwardFilter, With<conv::kernel::DefaultConv2dWgrad>,
                         With<conv::kernel::DefaultConv2dDgrad>>>::Kernel;
};

template <class T>
cutlass::TensorRef<T, Nhwc> packed(const void* data, cutlass::Tensor4DCoord extent) {
  return {static_cast<T*>(const_cast<void*>(data)), Nhwc::packed(extent)};
}

void add_parts(const conv::Conv2dProblemSize& size, const Buffers& buffers, cudaStream_t stream) {
  using Epilogue = cutlass::epilogue::thread::LinearCombination<Element, 4, float, float>;
  using Sum = cutlass::reduction::device::ReduceSplitK<cutlass::reduction::kernel::ReduceSplitK<
      cutlass::MatrixShape<4, 128>, Epilogue, cutlass::reduction::thread::ReduceAdd<float, float, 4>>>;
  const int columns = size.R * size.S * size.C;
  auto* const dw = static_cast<Element*>(buffers.output);
  Sum()({{size.K, columns},
         size.split_k_slices,
         size_t(size.K) * columns,
         {static_cast<float*>(buffers.workspace), columns},
         {dw, columns},
         {dw, columns},
         {1, 0}},
        nullptr, stream);
}

template <Form kForm, class Of>
void run(const conv::Conv2dProblemSize& size, const Buffers& buffers, cudaStream_t stream) {
  using Kernel = typename Of::Type;
  constexpr conv::Operator kOperator = Kernel::kConvolutionalOperator;
  constexpr bool kSplits = kForm == Form::kBackwardFilter;
  constexpr int kSharedBytes = sizeof(typename Kernel::SharedStorage);
  const int first = kForm == Form::kForward ? 0 : 1;  // both backward passes take dy first
  const auto output = packed<typename Of::Output>(kSplits ? buffers.workspace : buffers.output,
                                                  conv::implicit_gemm_tensor_c_extent(kOperator, size));
  const typename Kernel::Params parameters(typename Kernel::Arguments(
      size, packed<Element>(buffers.inputs[first], conv::implicit_gemm_tensor_a_extent(kOperator, size)),
      packed<Element>(buffers.inputs[1 - first], conv::implicit_gemm_tensor_b_extent(kOperator, size)), output, output,
      {1, 0}, kSplits ? conv::SplitKMode::kParallel : conv::SplitKMode::kSerial));
  cudaFuncSetAttribute(cutlass::Kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  cutlass::Kernel<Kernel><<<typename Of::Swizzle().get_grid_shape(parameters.grid_tiled_shape), Kernel::kThreadCount,
                            kSharedBytes, stream>>>(parameters);
  if (const cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
  if (kSplits) add_parts(size, buffers, stream);
}

class CutlassPeer final : public Peer {
 public:
  explicit CutlassPeer(const PeerGpu& gpu) : stream_(static_cast<cudaStream_t>(gpu.stream)) {
    cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, gpu.device);
  }

  std::string name() const override { return "CUTLASS " + cutlass::getVersionString() + " for sm_80"; }

  std::vector<Candidate> candidates(const ConvolutionProblem& problem, const Buffers& /*buffers*/,
                                    double /*seconds*/) override {
    constexpr int kMostTaps = 32;  // along an axis, for CUTLASS's masks
    const Layer& layer = problem.layer;
    if (problem.configuration.type != CONVPRIM_DATA_BFLOAT16 || problem.configuration.layout != CONVPRIM_LAYOUT_NHWC ||
        layer.stride.size() != 2 || layer.groups > 1 || (layer.w[0] | layer.w[1]) % kVector != 0 ||
        std::max(layer.w[2], layer.w[3]) > kMostTaps)
      return {};
    auto extent = [](const Sizes& dims) { return cutlass::Tensor4DCoord(dims[0], dims[2], dims[3], dims[1]); };
    auto pair = [](const Sizes& values) { return cutlass::MatrixCoord(int(values[0]), int(values[1])); };
    const conv::Conv2dProblemSize size(
        extent(layer.x), extent(layer.w),
        cutlass::Tensor4DCoord(layer.pad_before[0], layer.pad_after[0], layer.pad_before[1], layer.pad_after[1]),
        pair(layer.stride), pair(layer.dilation), extent(layer.y),
        layer.flipped ? conv::Mode::kConvolution : conv::Mode::kCrossCorrelation);
    if (problem.pass == CONVPRIM_PASS_FORWARD) return all_tiles<Form::kForward>(size);
    if (problem.pass == CONVPRIM_PASS_BACKWARD_FILTER) return all_tiles<Form::kBackwardFilter>(size);
    return product(layer.stride) == 1 ? all_tiles<Form::kBackwardData>(size)
                                      : all_tiles<Form::kStridedBackwardData>(size);
  }

 private:
  template <Form kForm>
  std::vector<Candidate> all_tiles(const conv::Conv2dProblemSize& size) const {
    std::vector<Candidate> list;
    offer<kForm, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, 4>(size, list);
    offer<kForm, GemmShape<128, 256, 32>, GemmShape<64, 64, 32>, 3>(size, list);
    offer<kForm, GemmShape<128, 128, 64>, GemmShape<64, 64, 64>, 3>(size, list);
    offer<kForm, GemmShape<256, 64, 32>, GemmShape<64, 64, 32>, 4>(size, list);
    offer<kForm, GemmShape<64, 128, 32>, GemmShape<32, 64, 32>, 6>(size, list);
    return list;
  }

  // Backward-filter is split so as to give each multiprocessor up to one, two or four blocks.
  template <Form kForm, class Tile, class Warp, int kStages>
  void offer(conv::Conv2dProblemSize size, std::vector<Candidate>& list) const {
    constexpr bool kSplits = kForm == Form::kBackwardFilter;
    const int columns = size.R * size.S * size.C;
    const int tiles = cutlass::ceil_div(size.K, Tile::kM) * cutlass::ceil_div(columns, Tile::kN);
    for (int blocks = 1; blocks <= (kSplits ? 4 : 1); blocks *= 2) {
      size.split_k_slices = kSplits ? std::max(blocks * multiprocessors_ / tiles, 1) : 1;
      Candidate& candidate = list.emplace_back();
      for (const int number : {Tile::kM, Tile::kN, Tile::kK}) candidate.kernel += std::to_string(number) + "x";
      candidate.kernel += std::to_string(size.split_k_slices);
      candidate.workspace = kSplits ? sizeof(float) * size.split_k_slices * size.K * columns : 0;
      candidate.run = [size, stream = stream_](const Buffers& buffers) {
        run<kForm, KernelOf<kForm, Tile, Warp, kStages>>(size, buffers, stream);
      };
    }
  }

  cudaStream_t stream_;
  int multiprocessors_ = 1;
};

}  // namespace
}  // namespace bench

bench::Peer* convprim_bench_make_peer(convprimHandle_t handle) {
  return new bench::CutlassPeer(bench::PeerGpu(handle, "CUTLASS"));
}
