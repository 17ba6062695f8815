// Layers whose windows tile the image, as 1x1 layers on a copy.
#include "fused_parts.h"
#include "harness/forms.h"

GPU_TEST("patch embeddings match the oracle", "[im2col][sm80]") {
  const SolverForms forms{"im2col.patches", {"type=bfloat16 layout=nhwc", "type=half", "math=tf32", "layout=nhwc"}};
  forms.check_layers(device, {"n=3 c=3 k=72 size=32x48 filter=16 stride=16",
                              "n=2 c=4 k=24 size=14x15 filter=7x5 stride=7x5 alpha=0.5 beta=-2",
                              "c=1 k=16 size=400 filter=40 stride=40",
                              "n=2 c=2 k=40 size=9x8 filter=4x8 stride=4 bias beta=1 activation=relu"});
  for (const std::string& form : forms.forms)
    for (const char* parts : {"scale bias", "scale bias float_terms"})
      check_fused(device, form + " pass=data n=2 c=3 k=16 size=8x12 filter=4 stride=4 activation=relu z=nhwc beta=1",
                  parts, forms.prefix);
}
