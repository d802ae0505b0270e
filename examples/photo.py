"""Classify a photograph with timm/resnet18.a1_in1k, compiled for an Ethos-U85.

pip install ".[photos]"
python examples/photo.py [PHOTO]

It downloads the weights (47 MB) from huggingface.co. The network is spelt out here, because timm itself needs
torchvision, whose usual build brings CUDA along.
"""

import json
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import armpipe

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18() -> nn.Module:
    stem = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "act1": nn.ReLU()}
    widths = enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1)
    stages = {f"layer{i}": nn.Sequential(Block(before, after), Block(after, after)) for i, (before, after) in widths}
    head = {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential(OrderedDict(**stem, maxpool=nn.MaxPool2d(3, 2, 1), **stages, **head))
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def pixels(photo: Image.Image) -> np.ndarray:
    return np.array(ImageOps.fit(photo.convert("RGB"), (224, 224))).transpose(2, 0, 1)[None]


def crops(photos: list[Image.Image], count: int, seed: int = 0) -> np.ndarray:
    generator = np.random.default_rng(seed)
    samples = []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * generator.uniform(0.5, 1))
        left, top = (generator.integers(extent - side + 1) for extent in photo.size)
        samples.append(pixels(photo.crop((left, top, left + side, top + side))))
    return np.stack(samples)


def normalised(image: np.ndarray) -> Tensor:
    return (torch.from_numpy(image) / 255 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def main(path: str | None = None) -> None:
    bundled = [Image.fromarray(image) for image in load_sample_images().images]
    image = pixels(ImageOps.exif_transpose(Image.open(path)) if path else bundled[1])
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]
    model = resnet18()

    # Two photographs are few. For a product, calibrate on a few hundred from its own camera.
    options = {"calibration": crops(bundled, 16), "image_mean": MEAN, "image_std": STD}
    build = armpipe.compile(model, (normalised(image),), target="ethos-u85-256", **options)
    build.save("out/resnet18")

    with torch.no_grad():
        in_float = model(normalised(image))[0]
    for name, scores in (("float", in_float), ("int8", torch.from_numpy(build.run(image)[0][0, 0]))):
        best = scores.softmax(0).topk(3)
        guesses = (f"{labels[str(int(i))].split(',')[0]} {p:.0%}" for p, i in zip(*best, strict=True))
        print(f"{name:6}", ", ".join(guesses))
    print(f"cycles {build.report['cycles']:,}, by Vela's estimate")


if __name__ == "__main__":
    main(*sys.argv[1:])
