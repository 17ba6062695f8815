// convprim info: the build, and the devices that it can use.
#include "request.h"

namespace cli {
namespace {

std::string library_version() {
  const int version = convprimGetVersion();
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

struct Gpus {
  std::vector<convprimDeviceProperties_t> found;
  std::string why_no_more;
};

Gpus find_gpus() {
  Gpus gpus;
  for (convprimHandle_t handle = nullptr; convprimCreate(&handle, int(gpus.found.size())) == CONVPRIM_STATUS_SUCCESS;)
    gpus.found.push_back(bench::device_properties({handle, convprimDestroy}));
  gpus.why_no_more = convprimGetLastErrorMessage();
  return gpus;
}

std::string capability(const convprimDeviceProperties_t& gpu) {
  return bench::format_number("%.1f", gpu.computeCapability / 10.0);
}

Json to_json(const convprimDeviceProperties_t& gpu, size_t number) {
  return {{"device", number},
          {"name", gpu.name},
          {"compute_capability", capability(gpu)},
          {"multiprocessors", gpu.multiprocessors},
          {"shared_memory_bytes", gpu.sharedMemoryBytes},
          {"l2_cache_bytes", gpu.l2CacheBytes},
          {"memory_bytes_per_second", gpu.memoryBytesPerSecond},
          {"float_flops", gpu.floatFlops},
          {"double_flops", gpu.doubleFlops},
          {"tensor_flops", gpu.tensorFlops}};
}

}  // namespace

int run_info(const Arguments& arguments) {
  const std::string cuda = CONVPRIM_CUDA_VERSION;
  int threads = 0;
  bench::check(convprimGetHostThreads(bench::open_handle("host").get(), &threads));
  const Gpus gpus = find_gpus();
  if (arguments.json) {
    Json list = Json::array();
    for (const convprimDeviceProperties_t& gpu : gpus.found) list.push_back(to_json(gpu, list.size()));
    print({{"version", library_version()},
           {"compiler", CONVPRIM_COMPILER},
           {"cuda", cuda.empty() ? Json() : Json(cuda)},
           {"host_threads", threads},
           {"gpus", list},
           {"cards", kCards}});
    return 0;
  }
  std::printf("convprim %s, built with %s and %s\n", library_version().c_str(), CONVPRIM_COMPILER,
              cuda.empty() ? "without CUDA" : ("CUDA " + cuda).c_str());
  std::printf("host: %d threads\n", threads);
  if (gpus.found.empty()) std::printf("no GPU: %s\n", gpus.why_no_more.c_str());
  for (size_t number = 0; number < gpus.found.size(); ++number) {
    const convprimDeviceProperties_t& gpu = gpus.found[number];
    std::printf("GPU %zu: %s, compute capability %s, %d multiprocessors, %s of L2\n", number, gpu.name,
                capability(gpu).c_str(), gpu.multiprocessors, describe_bytes(double(gpu.l2CacheBytes)).c_str());
    std::printf("  peaks: %.0f GB/s; %.0f TFLOP/s in 16 bits, %.1f in float, %.1f in double\n",
                gpu.memoryBytesPerSecond / 1e9, gpu.tensorFlops / 1e12, gpu.floatFlops / 1e12, gpu.doubleFlops / 1e12);
  }
  std::printf("cards that `query --device` knows:");
  for (const char* card : kCards) std::printf(" %s", card);
  std::printf("\n");
  return 0;
}

}  // namespace cli
