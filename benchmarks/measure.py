"""Compile the folders that models.py wrote, and print a table beside ExecuTorch's figures.

python benchmarks/measure.py TARGET FOLDER/* [--options '{"effort": 0}']
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np

import armpipe
from armpipe.config.options import Options
from armpipe.extension.registry import installed
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe_plugins.backends.ethos_u.board import Board
from armpipe_plugins.backends.ethos_u.vela.compiler import compile_tosa
from armpipe_plugins.backends.ethos_u.vela.process import CacheOverflow

BANDWIDTH = {"ethos-u55": 1, "ethos-u65": 3.75, "ethos-u85": 12}  # Bytes of weights a cycle, on the default boards.
COSTS = ("cycles", "ram_bytes", "flash_bytes")


def untuned_cycles(build: armpipe.Build) -> int | None:
    """The same TOSA under Vela's default schedule, which is what ExecuTorch's figures have."""
    board = Board.choose(installed().target(build.report["target"]), Options())
    try:
        return sum(compile_tosa(build.files[part["tosa"]], board).cycles for part in build.report["partitions"])
    except CacheOverflow:
        return None


def measure(case: Path, target: str, options: dict[str, object]) -> dict[str, float]:
    build = armpipe.compile(case / "model.pt2", target=target, calibration=case / "calibration.npz", **options)
    wanted = np.load(case / "expected.npz").values()
    return {
        **{key: build.report[key] for key in COSTS},
        "untuned": untuned_cycles(build),
        "mac_limit": sum(layer["macs"] for layer in build.report["layers"]) // installed().target(target).macs,
        "fetch_limit": sum(part["flash_bytes"] for part in build.report["partitions"])
        // BANDWIDTH[installed().target(target).family],
        "sqnr_db": min(map(sqnr, wanted, build.run(case / "inputs.npz"))),
        "whole": not build.report["cpu_ops"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--options", type=json.loads, default={}, help="keywords of armpipe.compile, as JSON")
    arguments = parser.parse_args()
    peers = json.loads(Path(__file__).with_name("executorch.json").read_text()).get(arguments.target, {})

    print("| model | cycles | untuned | MAC limit | fetch limit | cycles/ET | RAM/ET | flash/ET | SQNR | ET's SQNR |")
    print("|---|" + "--:|" * 9)
    ratios, gains = [], []
    for case in arguments.cases:
        ours, peer = measure(case, arguments.target, arguments.options), peers.get(case.name, {})
        shares = [ours[key] / peer[key] for key in COSTS] if ours["whole"] and "cycles" in peer else []
        ratios += [shares] if shares else []
        gains += [ours["sqnr_db"] - peer["sqnr_db"]] if "sqnr_db" in peer else []
        counts = [
            f"{ours[key]:,.0f}" if ours[key] else "-" for key in ("cycles", "untuned", "mac_limit", "fetch_limit")
        ]
        cells = [
            *counts,
            *([f"{share:.2f}" for share in shares] or "---"),
            f"{ours['sqnr_db']:.1f}",
            peer.get("sqnr_db", "-"),
        ]
        print(f"| {case.name} | {' | '.join(map(str, cells))} |", flush=True)
    if ratios:
        means = " | ".join(f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        print(f"| **mean** | | | | | {means} | {fmean(gains):+.1f} | |")


if __name__ == "__main__":
    main()
