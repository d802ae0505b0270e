"""The same input gives the same bytes, timings aside."""

import hashlib
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from armpipe.extension import registry
from fuzz.checks import build_of
from fuzz.generator import generate
from fuzz.settings import settings
from helpers import U85, Function, compiled, normal


def builds():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Function(lambda conv, block, x: block(conv(x).relu().flatten(2).mT), *layers)
    yield compiled(model, normal(1, 3, 8, 8, samples=8), target=U85, emit="c")
    for seed in range(12):
        yield build_of(generate(seed), **settings(seed, generate(seed)))[0]


def digests(order):
    """Of every file of every build, with the plugins in a random order."""
    installed = registry.installed()
    plugins = dict(random.Random(order).sample(list(installed.plugins.items()), len(installed.plugins)))
    shuffled = registry.Registry(plugins, installed.broken, installed.distributions)
    with patch.object(registry, "installed", lambda: shuffled), patch("armpipe.config.progress.Progress.seconds", dict):
        contents = [build.files | {"report.json": json.dumps(build.report).encode()} for build in builds()]
    return [{name: hashlib.sha256(data).hexdigest() for name, data in files.items()} for files in contents]


def test_builds_repeat_across_runs_hash_seeds_and_plugin_orders(tmp_path):
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(Path(__file__).parents[1])}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    other = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, check=True)
    assert json.loads(other.stdout) == digests(order=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(digests(order=1)))
