#pragma once
#include <cstdlib>
#include <cstring>
#include <sstream>
#include "core/solver.h"
inline std::string current_variant;
inline int tune(const char* name, int usual) {
  const size_t at = current_variant.find(std::string(name) + "=");
  if (at != std::string::npos) return std::atoi(current_variant.c_str() + at + strlen(name) + 1);
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : usual;
}
inline uint64_t tuned_policy(const char* name) {
  const uint64_t all[] = {0x1000000000000000, 0x12F0000000000000, 0x14F0000000000000};
  return all[tune(name, 0)];
}
template <convprim::Refusal (*kPlan)(const convprim::Request&, std::vector<convprim::Plan>&)>
convprim::Refusal with_variants(const convprim::Request& request, std::vector<convprim::Plan>& plans) {
  const char* list = std::getenv("VARIANTS");
  if (!list) return kPlan(request, plans);
  std::istringstream in(list);
  convprim::Refusal refusal = nullptr;
  const size_t start = plans.size();
  for (std::string v; in >> v;) {
    current_variant = v;
    size_t first = plans.size();
    refusal = kPlan(request, plans);
    for (; first < plans.size(); ++first) {
      plans[first].variant += "/" + v;
      plans[first].run = [v, run = plans[first].run](const convprim::Buffers& b, convprim::Context& c) {
        current_variant = v;
        run(b, c);
      };
    }
  }
  return plans.size() > start ? nullptr : refusal;
}
#ifdef __CUDACC__
#include <cstdio>

#include "runtime/launch.h"
struct Timed {
  cudaEvent_t a, b;
  cudaStream_t s;
  bool on;
  const char* name;
  int p, q, r;
  Timed(convprim::Context& c, const char* name, int p, int q, int r)
      : s((cudaStream_t)c.stream), name(name), p(p), q(q), r(r) {
    cudaStreamCaptureStatus st{};
    on = tune("PROF", 0);
    if (on) cudaStreamIsCapturing(s, &st);
    on = on && st == cudaStreamCaptureStatusNone;
    if (on) {
      cudaEventCreate(&a);
      cudaEventCreate(&b);
      cudaLaunchHostFunc(
          s,
          [](void*) {
            timespec t{0, 50000};
            nanosleep(&t, nullptr);
          },
          nullptr);
      cudaEventRecord(a, s);
    }
  }
  ~Timed() {
    if (!on) return;
    cudaEventRecord(b, s);
    cudaEventSynchronize(b);
    float ms;
    cudaEventElapsedTime(&ms, a, b);
    printf("@%c%dx%dp%d=%.0f ", name[1], p, q, r, ms * 1000);
  }
};
#endif
