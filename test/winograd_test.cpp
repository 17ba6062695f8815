// Winograd on the host, at the edges of its tiles and blocks.
#include "harness/harness.h"
#include "harness/oddities.h"

namespace {
const char* const kWinograd = "fft.winograd";
}

HOST_TEST("Winograd takes whole and ragged tiles with any padding", "[fft][winograd]") {
  for (const char* geometry : {"size=3x3", "size=1x1 pad=1", "size=8x12 pad=1", "size=11x7", "size=5x6 pad=2 flip",
                               "size=4x5 pad=7x0 after=0x6", "size=3x6x7 filter=1x3x3 pad=0x1x1"})
    CHECK(check(device, Case("n=2 c=9 k=11 filter=3").with(geometry), kWinograd).count() > 0);
}

HOST_TEST("Winograd over several blocks of tiles, channels and filters", "[fft][winograd]") {
  for (const char* sizes : {"c=8 k=8 size=45x70", "c=8 k=8 size=2x410", "n=27 c=8 k=8 size=7x7", "c=261 k=70 size=6x5",
                            "n=2 c=48 k=30 groups=3 size=9x9"})
    CHECK(check(device, Case("filter=3 pad=1").with(sizes), kWinograd).count() > 0);
}

HOST_TEST("Winograd applies the whole epilogue in each type and layout", "[fft][winograd]") {
  for (const char* form : {"layout=nhwc alpha=0.5 beta=-2", "type=half bias activation=relu",
                           "type=bfloat16 layout=nhwc float_bias activation=gelu beta=0.5 z=nhwc"})
    CHECK(check(device, Case("n=2 c=24 k=40 groups=2 size=9x10 filter=3 pad=1").with(form), kWinograd).count() > 0);
}

HOST_TEST("odd data stays in its windows through Winograd", "[window][winograd]") {
  for (const char* line : {"n=2 c=8 k=8 size=30x33 pad=1", "c=140 k=9 size=9x14 beta=1",
                           "c=8 k=16 size=12x12 type=half", "n=2 c=16 k=18 groups=2 size=9x13 pad=3 flip layout=nhwc"})
    CHECK(check_oddities(device, Case("filter=3").with(line), kWinograd).count() > 0);
}
