#include <unordered_map>

#include "core/error.h"
#include "runtime/launch.h"
#include "runtime/shared_library.h"

namespace convprim {
namespace {

// The kernels whose limit on dynamic shared memory this handle has raised.
struct RaisedKernels {
  std::unordered_map<const void*, bool> raised;
};

// The limit belongs to the process, so every handle sets the same one: all that the kernel can have.
void allow_all_shared_memory(Context& context, const void* kernel) {
  bool& raised = context.state<RaisedKernels>().raised[kernel];
  if (raised) return;
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int dynamic = context.facts.shared_bytes - int(attributes.sharedSizeBytes);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic), "loading a kernel");
  raised = true;
}

}  // namespace

void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, unless it has destroyed the CUDA context
  if (status == cudaErrorMemoryAllocation) fail(CONVPRIM_STATUS_ALLOC_FAILED, "out of memory while ", doing);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorSymbolNotFound) {
    fail(CONVPRIM_STATUS_NO_DEVICE,
         "this convprim has no code for the GPU: build it again with -DCONVPRIM_ARCHITECTURES=native or all");
  }
  const bool fatal = status == cudaErrorIllegalAddress || status == cudaErrorMisalignedAddress ||
                     status == cudaErrorLaunchFailure || status == cudaErrorIllegalInstruction;
  fail(CONVPRIM_STATUS_EXECUTION_FAILED, "CUDA failed while ", doing, ": ", cudaGetErrorString(status),
       fatal ? ". An earlier kernel faulted, and the process must restart to use the GPU: check that each pointer is "
               "GPU memory of the size that its descriptor says"
             : "");
}

void launch_untyped(Context& context, const void* kernel, const Grid& grid, void** arguments) {
  if (grid.shared_bytes > 0) allow_all_shared_memory(context, kernel);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.overlaps && context.facts.is_hopper()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{
      grid.blocks, dim3(grid.threads), size_t(grid.shared_bytes), static_cast<cudaStream_t>(context.stream), attributes,
      count};
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  // A slice of a card may have no group of multiprocessors that is large enough. The call is then planned again.
  if (status == cudaErrorInvalidClusterSize) {
    cudaGetLastError();
    context.facts.most_cluster = grid.cluster - 1;
    throw MissingLibrary(text("the GPU cannot hold a cluster of ", grid.cluster, " blocks"));
  }
  check_cuda(status, "launching a kernel");
}

}  // namespace convprim
