// The host's solvers, at sizes where they cut a problem into blocks, split its sums and share it among threads.
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>

#include "harness/harness.h"

namespace {

// Each is past some limit of one block. Random cases are too small for that.
const char* const kCasesOfManyBlocks[] = {
    "n=2 c=20 k=36 size=60x70 filter=1x2 pad=0x1",
    "c=530 k=70 size=3x4 filter=3 pad=1 flip",
    "n=2 c=3 k=5 size=101x120 filter=5x3 stride=2x3 pad=2",
    "n=2 c=40 k=40 groups=40 size=50x60 filter=3 pad=1",
    "c=36 k=72 groups=18 size=5x20x23 filter=2x3x2 stride=1x2x1 dilation=2x1x3 pad=1",
    "c=2 k=2 size=3000 filter=700 pad=350",
    "c=16 k=16 size=9x9 filter=7 pad=3",
    "c=2 k=2 size=70x1100 filter=5x4 pad=2x1",
    "c=6 k=4 groups=2 size=3x50x61 filter=2x7x5 dilation=2x1x3 pad=1x3x6",
    "c=3 k=9 size=2x65x100 filter=1x20x19 stride=2x16x16 pad=0x3x2",
    "c=9 k=17 size=30000 filter=2 dilation=20000 stride=50 pad=400",
    "c=70 k=130 size=17x17",
    "n=2 c=8 k=40 size=30x50 filter=3 pad=1"};

std::vector<Route> host_routes(const Convolution& convolution) {
  std::vector<Route> routes;
  for (const char* solver : {"direct.host", "implicit_gemm.host", "fft.winograd"})
    for (const Route& route : routes_of(convolution, solver)) routes.push_back(route);
  return routes;
}

}  // namespace

HOST_TEST("problems of many blocks", "[cpu]") {
  const char* const variations[] = {"layout=nchw", "layout=nhwc type=bfloat16 alpha=2 beta=-1", "layout=nhwc"};
  size_t turn = 0;
  for (const Case c : kCasesOfManyBlocks) {
    const Case varied = c.with(variations[turn++ % std::size(variations)]);
    for (const char* solver : {"direct.host", "im2col.host", "implicit_gemm.host"})
      CHECK(check(device, varied, solver).count() > 0);
  }
}

HOST_TEST("implicit GEMM along the planes of channels-first tensors", "[cpu]") {
  for (const char* line :
       {"n=2 c=300 k=30 size=17x18", "c=12 k=530 size=3x4x5 alpha=2 beta=-1", "n=3 c=64 k=260 groups=2 size=8x16",
        "n=2 c=40 k=25 size=21x35 filter=3 stride=2x1 pad=1", "c=26 k=33 size=3x300 filter=2x5 dilation=1x3 pad=3x20",
        "n=2 c=70 k=119 size=12x16 stride=2 type=half float_dw", "c=33 k=65 size=10x20 filter=2 type=double",
        "n=2 c=8 k=24 groups=2 size=8x8 type=bfloat16 bias beta=1 activation=relu"})
    CHECK(check(device, line, "implicit_gemm.host/planes").count() > 0);
}

HOST_TEST("results do not depend on the number of threads", "[cpu]") {
  bool channels_last = false;
  for (const Case c : kCasesOfManyBlocks) {
    channels_last = !channels_last;
    for (const char* pass : {"pass=forward bias beta=0.3", "pass=data", "pass=filter"}) {
      Convolution convolution(device, c.with(pass).with(channels_last ? "layout=nhwc alpha=0.7" : "layout=nchw"));
      convolution.randomize(Data::kReals);
      for (const Route& route : host_routes(convolution)) {
        INFO(convolution.problem().text() << " on " << route.text());
        Buffer::Image alone;
        for (const int threads : {1, 7}) {
          ok(convprimSetHostThreads(device, threads));
          ok(convolution.run(route));
          if (threads == 1) alone = convolution.output().buffer().download();
        }
        CHECK((convolution.output().buffer().download() == alone));
      }
    }
  }
  ok(convprimSetHostThreads(device, 0));
}

HOST_TEST("a call with several threads runs in the child of a fork", "[cpu]") {
  Convolution convolution(device, "pass=forward n=4 c=16 k=16 size=28x28 filter=3");
  convolution.randomize(Data::kReals);
  const Route route = routes_of(convolution, "implicit_gemm.host").front();
  ok(convprimSetHostThreads(device, 3));
  ok(convolution.run(route));
  const Buffer::Image expected = convolution.output().buffer().download();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // ends a child that hangs
    convolution.output().restore();
    const bool ran = convolution.run(route) == CONVPRIM_STATUS_SUCCESS;
    _exit(ran && convolution.output().buffer().download() == expected ? 0 : 1);
  }
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
  ok(convprimSetHostThreads(device, 0));
}

HOST_TEST("a program can lend its own threads", "[cpu]") {
  Convolution convolution(device, "pass=forward n=4 c=16 k=16 size=28x28 filter=3");
  convolution.randomize(Data::kReals);
  const Route route = routes_of(convolution, "implicit_gemm.host").front();
  auto last_first = [](void* shares, int64_t count, void (*run)(int64_t, int64_t, void*), void* work) {
    *static_cast<int64_t*>(shares) += count;
    run(1, count, work);
    run(0, 1, work);
  };
  int64_t shares = 0;
  ok(convprimSetHostThreads(device, 3));
  ok(convprimSetHostThreadPool(last_first, &shares));
  const convprimStatus_t status = convolution.run(route);
  ok(convprimSetHostThreadPool(nullptr, nullptr));
  ok(status);
  const Buffer::Image borrowed = convolution.output().buffer().download();
  convolution.output().restore();
  ok(convolution.run(route));
  CHECK(shares == 3);
  CHECK((convolution.output().buffer().download() == borrowed));
  ok(convprimSetHostThreads(device, 0));
}

HOST_TEST("a long sum of equal terms does not drift", "[cpu]") {
  for (const char* text :
       {"pass=filter n=4 size=1000x1000", "pass=forward c=600000 size=1", "pass=data k=60000 size=9 filter=9 pad=4"}) {
    Convolution convolution(device, text);
    for (DeviceTensor* tensor : {&convolution.x, &convolution.w, &convolution.y})
      tensor->write(Values(tensor->dims(), 0.1));
    const Values exact = convolution.expected().exact;
    for (const Route& route : host_routes(convolution)) {
      if (route.algorithm == CONVPRIM_ALGO_IM2COL) continue;
      INFO(text << " on " << route.text());
      ok(convolution.run(route));
      CHECK(mismatch(convolution.output().read(), exact, kFloat, {0, 5e-6}) == "");
    }
  }
}
