#include "core/error.h"
#include "runtime/gpu.h"

namespace convprim::gpu {
namespace {

[[noreturn]] void absent() { fail(CONVPRIM_STATUS_NO_DEVICE, "this convprim was built without CUDA"); }

}  // namespace

int count() { return 0; }
int current() { absent(); }
void* current_context() { absent(); }
void set_current_context(void* /*context*/) noexcept {}
void enter_primary_context(int /*device*/) { absent(); }
Card describe(int /*device*/) { absent(); }
void* allocate(size_t /*bytes*/) { absent(); }
void release(void* /*pointer*/) { absent(); }
void copy(void* /*to*/, const void* /*from*/, size_t /*bytes*/, void* /*stream*/) { absent(); }
void synchronize(void* /*stream*/) { absent(); }

}  // namespace convprim::gpu
