// A row is one operation on one shape in one configuration. Each kind of row says here what it reads and writes, how it
// is run and what the answer is; measure.h does the rest.
#pragma once
#include <optional>

#include "device.h"
#include "options.h"

namespace bench {

constexpr size_t kMostSets = 4;

// One of the sets of tensors that timing rotates over.
struct Buffers {
  std::array<const void*, 4> inputs{};
  void* output = nullptr;
  void* workspace = nullptr;
};

// One way to run a row. `run` throws std::runtime_error if it fails.
struct Candidate {
  std::string kernel;
  double estimate = NAN;  // microseconds
  size_t workspace = 0;
  std::function<void(const Buffers&)> run;
  std::function<void(const Buffers&)> prepare;  // if there is one, it is called for each set first, and not timed
  std::function<void(const Buffers&)> decode;   // likewise, last: it fills the row's output from one of another type
};

// Some of the output's elements, and their true values.
struct Samples {
  Sizes offsets;
  std::vector<double> values;
};

struct ConvolutionProblem {
  Layer layer;
  Configuration configuration;
  convprimPass_t pass = CONVPRIM_PASS_FORWARD;
};

// A forward pass with a scale for each filter, a bias of 0 and a ReLU, on 8-bit copies of the real problem's tensors.
struct QuantizedProblem {
  ConvolutionProblem real;
  convprimDataType_t data, filter;
  double scale;  // of x, w and y
  float filter_scale;
};

struct Row {
  std::string family, name, pass;
  Configuration configuration;
  // Whether it runs when no filter names its family or name, its configuration, and its pass.
  bool usual_layer = false, usual_configuration = true, usual_pass = true;

  Sizes input_elements;  // packed tensors of random numbers, of the configuration's type
  int64_t output_elements = 0;
  convprimDataType_t output_type = CONVPRIM_DATA_FLOAT;
  double operations = 0;
  double tolerance = 0;                           // where the output's type does not say it
  std::optional<QuantizedProblem> quantized;      // if it runs on 8-bit copies of the tensors
  double reread_bytes = 0;                        // of inputs that a second pass must read again
  std::optional<ConvolutionProblem> convolution;  // what a peer can run in its place
  std::shared_ptr<Row> baseline;                  // or a simpler row, which stands in the peer's column

  // The library's own choice comes first. None means that the options leave nothing to run.
  std::function<std::vector<Candidate>(Device&, const Options&)> candidates;
  std::function<Samples(Device&, const Buffers&)> expected;

  double bytes() const;
  double h100_floor() const;  // microseconds
};

// The first and the last element of a tensor, and a fixed random choice of others. Lower ranks get leading spatial
// axes of size 1.
Operand packed_operand(const Sizes& dims, convprimLayout_t layout);
std::vector<Index> sample_indices(const Operand& tensor, int64_t terms_each);

// A call's two inputs are in the C API's order: x and w, w and dy, or x and dy.
Row convolution_row(const ConvolutionProblem& problem);
// The kernels of a list that the options ask for. make(result, forced) gives the call, held to that kernel if `forced`.
using MakeCandidate = std::function<Candidate(const convprimAlgorithmResult_t&, bool)>;
std::vector<Candidate> choose_candidates(const std::vector<convprimAlgorithmResult_t>& results, const Options& options,
                                         const MakeCandidate& make);
// A call with AUTO and the result's workspace, which is held to the result's kernel if `forced`.
Candidate convolution_candidate(convprimHandle_t handle, const ConvolutionProblem& problem,
                                const convprimAlgorithmResult_t& result, bool forced);
// The same row through a plan with a prepared filter, which has the plain call as its baseline.
Row prepared_row(const Row& plain);
// A forward row with silence in half of its input, which has the plain one as its baseline.
Row silent_row(const Row& plain);
Reference convolution_reference(const ConvolutionProblem& problem, const Buffers& buffers);
Row fused_row(const Layer& layer, const Configuration& configuration, bool pooled);
// The layer with each of the other parts of the fused call that suits it.
void add_part_rows(std::vector<Row>& rows, const Layer& layer, const Configuration& configuration);
// The layer with a scale, a bias and a ReLU, on copies in an 8-bit type of this configuration's tensors. Its baseline
// is the same call on the tensors themselves.
Row quantized_row(const Layer& layer, const Configuration& configuration, convprimDataType_t type);
void add_quantized_rows(std::vector<Row>& rows, const Layer& layer, const Configuration& configuration);
void add_memory_rows(std::vector<Row>& rows, int64_t batch);  // 0 for each shape's own
void add_norm_rows(std::vector<Row>& rows, int64_t batch);
// As Device::gather, for any number of elements.
std::vector<double> gather_all(Device& device, convprimDataType_t type, const void* data, const Sizes& offsets);

// Layers of the kinds that networks have, each in one configuration and pass. A seed gives the same ones anywhere.
std::vector<ConvolutionProblem> random_problems(int count, uint64_t seed);

// Every row that the options select.
std::vector<Row> select_rows(const Options& options, bool on_gpu);
bool matches(const std::vector<std::string>& patterns, const std::string& text, const char* suffix = "");

}  // namespace bench
