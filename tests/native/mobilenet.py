"""timm's pretrained MobileNetV2, without timm, which needs torchvision, and photographs for it."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import data
from torch import nn

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
HALVING = {"conv_stem", *(f"blocks.{stage}.0.conv_dw" for stage in (1, 2, 3, 5))}


class Block(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return x + y if x.shape == y.shape else y


def model():
    weights = load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))

    def filled(layer, name):
        layer.load_state_dict({key: weights[f"{name}.{key}"] for key in layer.state_dict()})
        return layer

    def unit(convolution, norm, is_linear=False):
        outputs, depth, size, _ = weights[f"{convolution}.weight"].shape
        groups, stride = outputs if depth == 1 else 1, 2 if convolution in HALVING else 1
        layer = nn.Conv2d(depth * groups, outputs, size, stride, size // 2, 1, groups, False)
        layers = filled(layer, convolution), filled(nn.BatchNorm2d(outputs), norm)
        return nn.Sequential(*layers, *[] if is_linear else [nn.ReLU6()])

    def block(name):
        parts = ("dw", "pw") if name == "blocks.0.0" else ("pw", "dw", "pwl")
        units = (
            unit(f"{name}.conv_{part}", f"{name}.bn{n}", part == parts[-1])
            for n, part in enumerate(parts, 1)
        )
        return Block(*units)

    blocks = sorted({key[: len("blocks.0.0")] for key in weights if key.startswith("blocks")})
    body = unit("conv_stem", "bn1"), *map(block, blocks), unit("conv_head", "bn2")
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), filled(nn.Linear(1280, 1000), "classifier")
    return nn.Sequential(*body, *head).eval(), (photograph("astronaut"),)


def photograph(name):
    pixels = torch.from_numpy(getattr(data, name)()).movedim(-1, 0)[None] / 255
    small = nn.functional.interpolate(pixels, 224, mode="bilinear", antialias=True)
    return ((small - MEAN) / DEVIATION).contiguous()


def calibration():
    """Only of the coffee is the model sure. Without it, a sure answer would be out of range."""
    images = map(photograph, ("astronaut", "rocket", "hubble_deep_field", "coffee"))
    return [(view,) for x in images for view in (x, x.flip(-1))]
