// The fused call, on every backend.
#include <cmath>

#include "harness/harness.h"

DEVICE_TEST("each part of a fusion, alone and with the others", "[fusion]") {
  const Case layer = "n=2 c=16 k=24 size=9x8 filter=3 pad=1";
  Coverage coverage;
  int turn = 0;
  for (const char* parts :
       {"bias", "float_bias", "activation=relu", "activation=gelu", "z=nhwc beta=1", "z=odd beta=-0.5 bias",
        "beta=1 activation=leaky parameter=0.25", "pool_filter=2 pool_stride=2",
        "bias activation=relu pool_filter=2 pool_stride=2", "pool=average pool_filter=3 pool_pad=1 activation=tanh",
        "alpha=2 z=nchw beta=1 bias activation=clipped parameter=6 pool_filter=3 pool_stride=2 pool_ceil"}) {
    for (const char* layout : {"layout=nchw", "layout=nhwc"}) {
      Case c = layer.with(parts).with(layout);
      c.type = kTypes[turn++ % 3 == 0 ? 3 : turn % 4];
      coverage += check(device, c);
    }
  }
  for (const char* backend : {"direct.", "im2col.", "implicit_gemm.", "fft.", "direct.pooled"}) {
    INFO(backend);
    CHECK(coverage.count(backend) > 0);
  }
}

DEVICE_TEST("pooling is fused with no workspace for any problem", "[fusion]") {
  auto pooled = [](Case& c, Random& random) {
    c.pass = kForward;
    c.float_dw = false;
    c.bias = random.one_in(2);
    c.pool = generate_pool(c.output_size(c.size), random);
    return true;
  };
  CHECK(sweep(device, {40, {Family::kAnything}, "direct.pooled", pooled}).count() > 0);
}

GPU_TEST("the kernels that pool by squares match the oracle on random cases", "[fusion][pooled][sm80]") {
  auto squares = [](Case& c, Random& random) {
    const Dims size = c.output_size(c.size);
    if (size.size() != 2 || std::min(size[0], size[1]) < 2) return false;
    c.pass = kForward;
    c.float_dw = false;
    c.beta = 0;
    c.z.reset();
    c = c.with("pool=max pool_filter=2 pool_stride=2 pool_pad=0 pool_after=0 pool_dilation=1");
    if (random.one_in(2)) c = c.with("bias activation=relu");
    return true;
  };
  const std::vector families{Family::kAnything, Family::kDense, Family::kPointwise, Family::kDepthwise, Family::kThin};
  for (const std::string solver :
       {"direct.depthwise", "implicit_gemm.thin", "implicit_gemm.hopper", "implicit_gemm.float_data"}) {
    if (capability_of(device) != 90 && solver == "implicit_gemm.hopper") break;
    INFO(solver);
    CHECK(sweep(device, {80, families, solver + "/pooled", squares}).count() > 0);
  }
}

DEVICE_TEST("a NaN survives a fused ReLU and max pool", "[fusion]") {
  for (const char* parts : {"", "pool_filter=2 pool_stride=2"})
    for (const char* form : {"type=bfloat16 layout=nhwc", "type=half", "type=float", "type=float math=tf32"}) {
      const Case c = Case("pass=forward c=64 k=64 size=8x8 filter=3 pad=1 bias activation=relu").with(parts).with(form);
      Convolution convolution(device, c);
      convolution.randomize(Data::kIntegers);
      Values x = convolution.x.written();
      x.data[27 * c.c + 5] = NAN;
      convolution.x.write(x);
      const Values exact = convolution.expected().exact;
      for (const Route& route : routes_of(convolution)) {
        INFO(c.text() << " by " << route.text());
        ok(convolution.run(route));
        const Values y = convolution.y.read();
        int lost = 0;
        for (size_t i = 0; i < y.data.size(); ++i) lost += std::isnan(exact.data[i]) && !std::isnan(y.data[i]) ? 1 : 0;
        CHECK(lost == 0);
      }
    }
}
