"""The benchmark's networks that no library ships."""

from typing import Any

import torch
from torch import Tensor, nn


def unit(inputs: int, outputs: int, kernel: Any, **window: Any) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, bias=False, **window), nn.BatchNorm2d(outputs), nn.ReLU())


def separable(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(unit(inputs, inputs, 3, stride=stride, padding=1, groups=inputs), unit(inputs, outputs, 1))


def classifier(features: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes), nn.Softmax(-1))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.ReflectionPad2d(1), unit(3, 16, 3))
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.ZeroPad2d(1), unit(16, 32, 3))
        self.coarse = nn.Sequential(nn.MaxPool2d(2), unit(32, 64, 3, padding=1), nn.ConvTranspose2d(64, 32, 2, 2))
        self.rise = nn.Sequential(unit(64, 32, 3, padding=1), nn.Upsample(scale_factor=2, mode="bilinear"))
        self.mask = nn.Sequential(nn.Conv2d(48, 16, 3, padding=1), nn.LeakyReLU(0.1), nn.Conv2d(16, 1, 1), nn.Sigmoid())

    def forward(self, image: Tensor) -> Tensor:
        fine = self.fine(image)
        middle = self.middle(fine)
        return self.mask(torch.cat([self.rise(torch.cat([self.coarse(middle), middle], 1)), fine], 1))


class LastStep(nn.Module):
    def __init__(self, layer: nn.LSTM, classes: int) -> None:
        super().__init__()
        self.layer, self.head = layer, nn.Linear(layer.hidden_size, classes)

    def forward(self, frames: Tensor) -> Tensor:
        states, _ = self.layer(frames)
        return self.head(states[:, -1])


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))


class Conformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = feed_forward(width), feed_forward(width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        gated = [nn.Conv1d(width, 2 * width, 1), nn.GLU(1)]
        local = [nn.Conv1d(width, width, 15, padding=7, groups=width), nn.BatchNorm1d(width), nn.SiLU()]
        self.convolution = nn.Sequential(*gated, *local, nn.Conv1d(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.first(x) * 0.5
        tokens = self.norms[0](x)
        x = x + self.attention(tokens, tokens, tokens, need_weights=False)[0]
        x = x + self.convolution(self.norms[1](x).transpose(1, 2)).transpose(1, 2)
        return self.norms[2](x + self.last(x) * 0.5)


class OneOutput(nn.Module):
    def __init__(self, model: nn.Module, key: str) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[self.key]
