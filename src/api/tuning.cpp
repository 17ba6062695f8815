// The C API: a handle's tuning, and the problems of tuning files.
#include <cstdlib>
#include <mutex>

#include "api/convolution.h"
#include "api/tuning_file.h"
#include "runtime/files.h"
#include "select/log.h"
#include "words/problem.h"

namespace convprim {
namespace {

std::string checked_path(const char* path) {
  require(non_null(path, "path") != '\0', "path is empty");
  return path;
}

void check(convprimStatus_t status) {
  if (status != CONVPRIM_STATUS_SUCCESS) fail(status, convprimGetLastErrorMessage());
}

TensorDescriptor describe(const words::Sizes& dims, const words::Elements& elements, convprimLayout_t layout,
                          const std::string& strides) {
  TensorDescriptor tensor;
  const int rank = int(dims.size());
  const convprimDataType_t type = elements.type;
  check(strides.empty() ? convprimSetPackedTensorDescriptor(&tensor, layout, type, rank, dims.data())
                        : convprimSetTensorDescriptor(&tensor, type, rank, dims.data(),
                                                      words::parse_strides(strides, dims).data()));
  tensor.quantization.zero_point = elements.zero_point;
  return tensor;
}

}  // namespace

std::string tuning_key_of(const std::string& text) {
  const words::ProblemText given = words::split_problem(text);
  require(given.unknown.empty(), words::quote(given.unknown), " is not part of a problem");
  const words::Sizes x_dims = words::naming("--input", [&] { return words::parse_sizes(given.input); });
  const words::Sizes w_dims = words::naming("--filter", [&] { return words::parse_sizes(given.filter); });
  const words::Window window = words::parse_window(x_dims, w_dims, {given.stride, given.pad, given.dilation}, "--");
  const auto [type, layout, math] = words::parse_format(given, "--");
  const std::vector<convprimPass_t> passes = words::parse_passes(given.pass, type, "--");
  require(passes.size() == 1, "--pass: an entry is for one pass");

  convprimConvolutionDescriptor conv;
  check(convprimSetConvolutionDescriptor(&conv, int(window.stride.size()), window.pad_before.data(),
                                         window.pad_after.data(), window.stride.data(), window.dilation.data(),
                                         words::parse_groups(given.groups)));
  conv.math = Math(math);
  conv.flipped = given.flip;
  const std::array<words::Elements, 3> elements = words::parse_elements(given, type, passes[0], "--");
  TensorDescriptor x = describe(x_dims, elements[0], layout, given.strides[0]);
  TensorDescriptor w = describe(w_dims, elements[1], layout, given.strides[1]);
  const Pass pass = Pass(passes[0]);
  Axis axes[kSpatialRank];
  words::Sizes y_dims(x_dims.size());
  write_dims(convolution_output(pass, &x, &w, &conv, axes), y_dims.data());
  const TensorDescriptor y = describe(y_dims, elements[2], layout, given.strides[2]);
  return tuning_key(checked_query(pass, &x, &w, &conv, &y, CONVPRIM_ALGO_AUTO).problem);
}

void adopt_environment_tuning(Context& context) {
  const char* const path = secure_getenv("CONVPRIM_TUNING");
  if (path == nullptr || *path == '\0') return;
  static std::mutex mutex;
  static std::map<std::pair<std::string, std::string>, Tuning> read;
  const std::lock_guard lock(mutex);
  const std::pair key(std::string(path), std::string(context.name()));
  if (read.count(key) == 0) {
    Tuning tuning;
    try {
      // The file may be one that `convprim tune` has yet to write.
      if (file_exists(path)) {
        tuning.add(read_tuning_file(path, context.name()));
      } else {
        log_remark(text("CONVPRIM_TUNING names ", path, ", which does not exist"));
      }
    } catch (const Error& error) {
      fail(error.status(), "CONVPRIM_TUNING: ", error.what());
    }
    read.emplace(key, tuning);
  }
  context.state<Tuning>().share(read.at(key));
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimImportTuning(convprimHandle_t handle, const char* path) {
  return guarded([&] {
    Context& context = context_of(handle);
    learn(context, read_tuning_file(checked_path(path), context.name()));
  });
}

convprimStatus_t convprimExportTuning(convprimHandle_t handle, const char* path) {
  return guarded([&] {
    Context& context = context_of(handle);
    write_tuning_file(checked_path(path), context.name(), context.state<Tuning>().findings());
  });
}

convprimStatus_t convprimClearTuning(convprimHandle_t handle) {
  return guarded([&] { forget_tuning(context_of(handle)); });
}
