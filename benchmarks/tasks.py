"""Task accuracy of the two pretrained models, float beside compiled, from the folders that models.py wrote.

python benchmarks/tasks.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch

import armpipe


def both(
    case: Path, samples: list[np.ndarray], calibration: object, **options: object
) -> tuple[np.ndarray, np.ndarray]:
    program = torch.export.load(case / "model.pt2")
    build = armpipe.compile(program, target="ethos-u85-256", calibration=calibration, effort=0, **options)
    model = program.module()
    floats = [model(*map(torch.from_numpy, sample)).detach().numpy() for sample in zip(*samples, strict=True)]
    return np.stack(floats), build.run(samples)[0]


def main(folder: Path) -> None:
    (seen,), (unseen,) = (np.load(folder / "resnet18" / f"{name}.npz").values() for name in ("calibration", "inputs"))
    floats, compiled = both(folder / "resnet18", [np.concatenate([unseen, seen[..., ::-1]])], seen)
    agree = (floats.argmax(-1) == compiled.argmax(-1)).sum()
    print(f"ResNet-18: top-1 agrees on {agree} of {len(floats)} unseen or mirrored crops")

    ids, mask = np.load(folder / "minilm" / "calibration.npz").values()
    half = len(ids) // 2
    floats, compiled = both(folder / "minilm", [ids[half:], mask[half:]], (ids[:half], mask[:half]))
    first, second = (torch.tensor((tokens * mask[half:, ..., None]).sum(-2)) for tokens in (floats, compiled))
    cosines = torch.cosine_similarity(first, second, -1)
    print(f"MiniLM: embedding cosine {cosines.mean():.4f} on average, {cosines.min():.4f} at worst, on {half} passages")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
