"""Prints the distinct convolutions of some forty public models as a layer list, for `convprim_bench --layers`.

It needs timm and diffusers. The models are built from their configurations, without weights or memory.
"""

import argparse
import random
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import timm
import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode

TIMM = (
    *("resnet18", "resnet50d", "resnext50_32x4d", "wide_resnet50_2", "res2net50_26w_4s", "resnest50d", "seresnet50"),
    *("densenet121", "dpn68", "dla34", "hrnet_w18", "cspdarknet53", "ese_vovnet39b", "repvgg_a2", "regnety_032"),
    *("inception_v3", "inception_resnet_v2", "xception41", "nfnet_l0", "efficientnet_b0", "efficientnetv2_s"),
    *("mobilenetv3_large_100", "mobilenetv4_conv_medium", "mixnet_m", "ghostnet_100", "rexnet_100", "mobilevit_s"),
    *("convnext_base", "convmixer_768_32", "inception_next_tiny", "poolformer_s12", "vit_base_patch16_224"),
)
TORCHVISION = ("alexnet", "vgg11", "squeezenet1_1", "shufflenet_v2_x1_0", "mnasnet1_0")
VIDEO = ("r3d_18", "r2plus1d_18", "s3d")

# A model's name, its forward pass on a batch of 2, and a small and a large batch for it.
Model = tuple[str, Callable[[], Any], tuple[int, int]]


def models() -> Iterator[Model]:
    def on(model: torch.nn.Module, *shape: int) -> Callable[[], Any]:
        return lambda: model.eval()(torch.empty(2, *shape))

    for name in TIMM:
        model = timm.create_model(name)
        yield name, on(model, *model.pretrained_cfg["input_size"]), (8, 128)
    for name in TORCHVISION:
        yield name, on(torchvision.models.get_model(name), 3, 224, 224), (8, 128)
    for name in VIDEO:
        side = 224 if name == "s3d" else 112
        yield name, on(torchvision.models.get_model(name), 3, 16, side, side), (2, 16)
    yield (
        "deeplabv3",
        on(torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None), 3, 520, 520),
        (2, 8),
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    autoencoder = diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
    yield "autoencoder", on(autoencoder, 3, 512, 512), (1, 4)
    unet = diffusers.UNet2DConditionModel()
    yield "unet", lambda: unet(torch.empty(2, 4, 64, 64), torch.empty(2), torch.empty(2, 77, 1280)), (2, 16)


class Recorder(TorchDispatchMode):
    """Notes the columns from c to dilation of each convolution."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.convolution.default and not args[6]:
            x, w, _, stride, padding, dilation, _, _, groups = args
            axes = ("x".join(map(str, sizes)) for sizes in (x.shape[2:], w.shape[2:], stride, padding, dilation))
            self.layers.append(",".join([str(x.size(1)), str(w.size(0)), str(groups), *axes]))
        return function(*args, **(kwargs or {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="print only so many layers, drawn at random")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    names: dict[str, str] = {}
    with torch.device("meta"), torch.no_grad():
        for name, run, batches in models():
            with Recorder() as recorder:
                run()
            for index, layer in enumerate(recorder.layers):
                for batch in batches:
                    names.setdefault(f"{batch},{layer}", f"{name}_{index}_n{batch}")
    rows = [f"survey,{name},{layer}" for layer, name in names.items()]
    if options.sample is not None:
        rows = random.Random(options.seed).sample(rows, min(options.sample, len(rows)))
    print("family,name,n,c,k,groups,input,filter,stride,pad,dilation", *rows, sep="\n")


if __name__ == "__main__":
    main()
