"""The models of models.py in plain int8: armpipe beside the figures of ExecuTorch in executorch.json."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np

import armpipe
from armpipe.config.options import Options
from armpipe.extension.registry import installed
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe_plugins.backends.ethos_u.board import VelaBoard
from armpipe_plugins.backends.ethos_u.vela.compiler import compile_tosa

MEMORY_MODES = {"ethos-u85-256": "Dedicated_Sram_384KB", "ethos-u55-128": "Shared_Sram"}  # Those of its figures.
COSTS = ("cycles", "ram_bytes", "flash_bytes")


def measure(case: Path, target: str) -> dict[str, float]:
    mode, samples = MEMORY_MODES[target], case / "calibration.npz"
    build = armpipe.compile(case / "model.pt2", target=target, memory_mode=mode, calibration=samples, min_sqnr=0)
    board = VelaBoard.choose(installed().target(target), Options(memory_mode=mode))
    return {
        **{key: build.report[key] for key in COSTS},
        "untuned": sum(compile_tosa(build.files[part["tosa"]], board).cycles for part in build.report["partitions"]),
        "sqnr_db": min(map(sqnr, np.load(case / "expected.npz").values(), build.run(case / "inputs.npz"))),
        "whole": not build.report["cpu_ops"],
    }


def lines(folder: Path) -> Iterator[str]:
    peers = json.loads(Path(__file__).with_name("executorch.json").read_text())
    if missing := [name for name in peers["ethos-u85-256"] if not (folder / name).exists()]:
        subprocess.run([sys.executable, Path(__file__).with_name("models.py"), folder, *missing], check=True)
    for target in MEMORY_MODES:
        yield f"\n| `{target}` | cycles | cycles ÷ ET's | untuned ÷ ET's | RAM ÷ ET's | flash ÷ ET's | SQNR | ET's |"
        yield "|---|" + "--:|" * 7
        ratios, gains = [], []
        for name, peer in peers[target].items():
            ours, shares = measure(folder / name, target), []
            if ours["whole"] and "cycles" in peer:
                shares = [ours[key] / peer[key] for key in COSTS]
                shares.insert(1, ours["untuned"] / peer["cycles"])
                ratios.append(shares)
            gains.append(ours["sqnr_db"] - peer["sqnr_db"])
            cells = " | ".join([f"{share:.2f}" for share in shares] or "----")
            yield f"| {name} | {ours['cycles']:,} | {cells} | {ours['sqnr_db']:.1f} | {peer['sqnr_db']} |"
        means = " | ".join(f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        yield f"| **mean** | | {means} | {fmean(gains):+.1f} | |"
