"""ResNet-18 (He et al. 2015), with the parameter names of timm and torchvision."""

from __future__ import annotations

from collections import OrderedDict
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from models.norms import Norm, norm_factory
from renorm_onnx.errors import InputError

PRETRAINED = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    def __init__(self, fan_in: int, width: int, make_norm: Norm) -> None:
        super().__init__()
        stride = width // fan_in
        self.conv1 = nn.Conv2d(fan_in, width, 3, stride, 1, bias=False)
        self.bn1 = make_norm(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = make_norm(width)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(fan_in, width, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, make_norm(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu_()


def resnet18(
    norm: str = "brn", *, classes: int = 1000, pretrained: bool = False, **norm_options: Any
) -> nn.Sequential:
    """For RGB images. `pretrained` downloads timm's ImageNet weights, trained with BatchNorm."""
    if pretrained and (norm == "none" or classes != 1000):
        raise InputError(f"{PRETRAINED} needs norm='brn' or 'bn', and 1000 classes")
    make_norm = norm_factory(norm, images=True, **norm_options)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=make_norm(64),
        act1=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for stage, (fan_in, width) in enumerate(pairwise((64, 64, 128, 256, 512)), start=1):
        blocks = Block(fan_in, width, make_norm), Block(width, width, make_norm)
        layers[f"layer{stage}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, classes))
    model = nn.Sequential(layers)
    if pretrained:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        model.load_state_dict(load_file(hf_hub_download(PRETRAINED, "model.safetensors")))
    return model
