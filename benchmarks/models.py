"""Write the benchmark's twelve models, each as a folder of model.pt2, calibration.npz, inputs.npz and expected.npz.

pip install torchvision timm transformers scikit-image
python benchmarks/models.py FOLDER [NAME ...]

ResNet-18 and MiniLM have trained weights, from huggingface.co. The others have seeded ones, which is enough for
cycles and memory; their SQNR serves only to compare compilers.
"""

import itertools
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import timm
import torch
import torchvision
import transformers
from networks import Conformer, LastStep, OneOutput, UNet, classifier, separable, unit
from skimage import data
from torch import Tensor, nn

Columns = list[Tensor]  # One for each input, with the samples on a new first axis.
UNSEEN = 16
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def photographs(side: int) -> Columns:
    scenes = itertools.cycle([data.astronaut(), data.chelsea(), data.coffee(), data.rocket()])
    crops = []
    for scene in itertools.islice(scenes, 32):
        row, column = (int(torch.randint(size - 256, ())) for size in scene.shape[:2])
        pixels = torch.tensor(scene[row : row + 256, column : column + 256]) / 255
        pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        crops.append(nn.functional.interpolate(pixels.permute(2, 0, 1)[None], side, mode="area"))
    return [torch.stack(crops).contiguous()]


def gaussian(*shape: int) -> Columns:
    return [torch.stack([torch.randn(shape) for _ in range(272 if math.prod(shape) <= 4096 else 32)])]


def passages() -> Columns:
    """From Python's manual. Every second one is short, and so padded."""
    lengths = itertools.cycle([64, 21])
    texts = [" ".join(topics[key].replace("*", "").split()[: next(lengths)]) for key in sorted(topics)[:32]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokens = tokenizer(texts, max_length=64, padding="max_length", truncation=True, return_tensors="pt")
    return [tokens["input_ids"][:, None], tokens["attention_mask"][:, None]]


def ds_cnn() -> nn.Module:
    body = [separable(64, 64) for _ in range(4)]
    return nn.Sequential(unit(1, 64, (10, 4), stride=2, padding=(5, 1)), *body, classifier(64, 12))


def mobilenet_v1_025() -> nn.Module:
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    body = [separable(a, b, stride=2 if 16 <= a < b else 1) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(unit(3, 8, 3, stride=2, padding=1), *body, classifier(256, 2))


def autoencoder() -> nn.Module:
    widths = itertools.pairwise([640, *[128] * 4, 8, *[128] * 4])
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in widths), nn.Linear(128, 640)
    )


def llama() -> tuple[nn.Module, Columns]:
    ids = torch.stack([torch.randint(1024, (1, 64)) for _ in range(32)])
    sizes = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, use_cache=False)
    return OneOutput(transformers.LlamaForCausalLM(config), "logits"), [ids, torch.ones_like(ids)]


CASES = {
    "ds_cnn": lambda: (ds_cnn(), gaussian(1, 1, 49, 10)),
    "mobilenet_v1_025": lambda: (mobilenet_v1_025(), photographs(96)),
    "autoencoder": lambda: (autoencoder(), gaussian(1, 640)),
    "resnet18": lambda: (timm.create_model("resnet18.a1_in1k", pretrained=True), photographs(224)),
    "mobilenet_v2": lambda: (torchvision.models.mobilenet_v2(), photographs(224)),
    "mobilenet_v3_small": lambda: (torchvision.models.mobilenet_v3_small(), photographs(224)),
    "unet": lambda: (UNet(), photographs(96)),
    "lstm": lambda: (LastStep(nn.LSTM(40, 128, batch_first=True), 12), gaussian(1, 24, 40)),
    "conformer": lambda: (nn.Sequential(nn.Linear(80, 144), Conformer(144), Conformer(144)), gaussian(1, 100, 80)),
    "deit_tiny": lambda: (timm.create_model("deit_tiny_patch16_224"), photographs(224)),
    "minilm": lambda: (OneOutput(transformers.AutoModel.from_pretrained(MINILM), "last_hidden_state"), passages()),
    "llama": llama,
}


def fit_batch_norms(model: nn.Module, columns: Columns) -> None:
    """Without the statistics of its data, an untrained network's signal dies out."""
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.train().momentum = None
    if norms:
        model(*(column.flatten(0, 1) for column in columns))


@torch.no_grad()
def write(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    model, columns = CASES[name]()
    if name != "resnet18":
        fit_batch_norms(model.eval(), columns)
    model.eval().requires_grad_(False)
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(torch.export.export(model, tuple(column[0].clone() for column in columns)), folder / "model.pt2")
    np.savez(folder / "calibration.npz", *(column[:-UNSEEN] for column in columns))
    results = torch.stack([model(*sample) for sample in zip(*(column[-UNSEEN:] for column in columns), strict=True)])
    count = UNSEEN if results[0].numel() < 1000 else 2  # The reference model is slow, and large outputs say enough.
    np.savez(folder / "inputs.npz", *(column[-UNSEEN:][:count] for column in columns))
    np.savez(folder / "expected.npz", results[:count])


if __name__ == "__main__":
    for chosen in sys.argv[2:] or CASES:
        write(chosen, Path(sys.argv[1], chosen))
