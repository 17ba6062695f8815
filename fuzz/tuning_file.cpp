// Imports any bytes as a tuning file, and ranks the seed's problem by what was accepted.
#include <sys/mman.h>
#include <unistd.h>

#include "device.h"
#include "verify.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const int file = memfd_create("tuning", 0);
  fuzz::verify(ftruncate(file, 0) == 0 && pwrite(file, data, size, 0) == ssize_t(size), "the input can be written");
  const bench::Handle handle = bench::open_handle("host");
  if (!fuzz::accepted(convprimImportTuning(handle.get(), ("/proc/self/fd/" + std::to_string(file)).c_str()))) return 0;
  bench::Layer layer{"", "", {1, 4, 9}, {4, 4, 3}};
  bench::complete_layer(layer, {}, "");
  const auto ranking = query(convprimRankConvolutionAlgorithms, handle.get(), layer, {}, CONVPRIM_PASS_FORWARD, 0);
  fuzz::verify(ranking[0].status == CONVPRIM_STATUS_SUCCESS && ranking[0].workspace == 0, "AUTO runs under any tuning");
  return 0;
}
