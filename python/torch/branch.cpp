#include "branch.h"

#include <dlfcn.h>

#include <optional>
#include <utility>

namespace convprim::pytorch {
namespace {

// A function of the CUDA driver, which PyTorch has loaded.
template <class... Arguments>
void call_driver(void* function, Arguments... arguments) {
  const int status = function != nullptr ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
  if (status != 0)
    throw std::runtime_error("convprim: a call on a captured stream gave the CUDA error " + std::to_string(status));
}

void* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return dlsym(driver, name);
}

// The nodes that a stream's next work will wait for.
struct Tail {
  void* stream;
  unsigned long long capture = 0;  // NOLINT(google-runtime-int)
  std::vector<void*> nodes;
  bool is_captured = false;

  explicit Tail(void* stream) : stream(stream) {
    constexpr int kActive = 1;
    static void* const function = driver_function("cuStreamGetCaptureInfo_v2");
    // The default stream is never captured, and asking about it would need a current context.
    if (stream == nullptr) return;
    int status = 0;
    void* const* first = nullptr;
    size_t count = 0;
    call_driver(function, stream, &status, &capture, static_cast<void**>(nullptr), &first, &count);
    is_captured = status == kActive;
    if (is_captured) nodes.assign(first, first + count);
  }

  // Puts these nodes in the place of the stream's present ones, or beside them.
  void restore(bool replaces) {
    static void* const function = driver_function("cuStreamUpdateCaptureDependencies");
    call_driver(function, stream, nodes.data(), nodes.size(), unsigned(replaces));
  }
};

struct Branch {
  Tail tail;
  std::vector<Tensor> used;
};

thread_local std::optional<Branch> open_branch;

}  // namespace

convprimStatus_t launch_in_branch(convprimHandle_t handle, std::vector<Tensor> used,
                                  const std::function<convprimStatus_t()>& launch) {
  join_branch();
  void* stream = nullptr;
  check(convprimGetStream(handle, &stream));
  Tail fork(stream);
  const convprimStatus_t status = launch();
  if (fork.is_captured && status == CONVPRIM_STATUS_SUCCESS) {
    open_branch = Branch{Tail(stream), std::move(used)};
    fork.restore(true);
  }
  return status;
}

void join_branch() {
  std::optional<Branch> branch = std::exchange(open_branch, std::nullopt);
  if (!branch) return;
  // An error may have ended the branch's capture.
  if (const Tail now(branch->tail.stream); now.is_captured && now.capture == branch->tail.capture)
    branch->tail.restore(false);
}

}  // namespace convprim::pytorch
