"""How the time and memory of a compile grow with a model's depth.

python benchmarks/depth.py [BLOCKS]
"""

import multiprocessing
import resource
import sys
import time

import torch
from torch import Tensor, nn

import armpipe


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.local = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.mixing = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mixing(self.local(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def measure(blocks: int) -> None:
    samples = torch.randn(16, 1, 32, 16, 16)
    program = torch.export.export(nn.Sequential(*(Block() for _ in range(blocks))).eval(), (samples[0],))
    began = time.perf_counter()
    lowering = armpipe.compile(program, target="ethos-u85-256", calibration=samples).report["seconds"]["lowering"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{blocks:4} blocks: lowering {lowering:.1f} s, in all {time.perf_counter() - began:.1f} s, peak {peak} MiB")


if __name__ == "__main__":
    shallow = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    for depth in (shallow, 10 * shallow):
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(depth,))
        process.start()
        process.join()
