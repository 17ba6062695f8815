// A forward convolution whose input falls silent half way along each row. FFT must then find the outputs whose windows
// hold only zeros, in the tiles that have both sound and silence.
#include <map>

#include "row.h"

namespace bench {
namespace {

// Copies of the inputs that a row is given, each made when it is first asked for.
class SilencedInputs {
 public:
  SilencedInputs(convprimHandle_t handle, ConvolutionProblem problem) : handle_(handle), problem_(std::move(problem)) {}

  Buffers in(Buffers buffers) {
    std::shared_ptr<void>& copy = copies_[buffers.inputs[0]];
    if (!copy) copy = silenced(buffers.inputs[0]);
    buffers.inputs[0] = copy.get();
    return buffers;
  }

 private:
  std::shared_ptr<void> silenced(const void* x) const {
    const convprimDataType_t type = problem_.configuration.type;
    Sizes dims = problem_.layer.x;
    const Sizes strides = packed_strides(dims, problem_.configuration.layout);
    const size_t bytes = product(dims) * element_bytes(type);
    std::shared_ptr<void> copy = allocate(handle_, bytes);
    void* const memory = copy.get();
    check(convprimMemcpy(handle_, memory, x, bytes));

    const size_t sound_bytes = (dims.back() - dims.back() / 2) * strides.back() * element_bytes(type);
    dims.back() /= 2;
    const Tensor half = make_owned(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor);
    check(convprimSetTensorDescriptor(half.get(), type, int(dims.size()), dims.data(), strides.data()));
    check(convprimTransformTensor(handle_, 0, half.get(), x, 0, half.get(), static_cast<char*>(memory) + sound_bytes));
    check(convprimSynchronize(handle_));
    return copy;
  }

  convprimHandle_t handle_;
  ConvolutionProblem problem_;
  std::map<const void*, std::shared_ptr<void>> copies_;
};

}  // namespace

Row silent_row(const Row& plain) {
  Row row = plain;
  row.family = "silence";
  row.pass = "half_silent";
  row.baseline = std::make_shared<Row>(plain);
  row.candidates = [plain](Device& device, const Options& options) {
    std::vector<Candidate> candidates = plain.candidates(device, options);
    const auto inputs = std::make_shared<SilencedInputs>(device.handle(), *plain.convolution);
    for (Candidate& candidate : candidates) {
      candidate.prepare = [inputs](const Buffers& buffers) { inputs->in(buffers); };
      candidate.run = [inputs, run = candidate.run](const Buffers& buffers) { run(inputs->in(buffers)); };
    }
    return candidates;
  };
  row.expected = [plain](Device& device, const Buffers& buffers) {
    SilencedInputs inputs(device.handle(), *plain.convolution);
    return plain.expected(device, inputs.in(buffers));
  };
  row.convolution.reset();
  return row;
}

}  // namespace bench
