"""Damage builds at random. Each use of one must work, or end in a clear error, soon and in little memory."""

import argparse
import io
import json
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

import armpipe
from armpipe.build import backend_of
from armpipe.cli.difference import difference
from armpipe.errors import PluginError
from armpipe.runtime.execution import execute, stored_partitions
from armpipe.runtime.methods import methods_of
from armpipe.runtime.stored import verify_build
from armpipe.tosa import reader
from helpers import U55, U85, Function, compiled, normal
from mixed import refusing

_SECONDS, _MORE_BYTES = 10, 512 << 20
_ODD_VALUES = (None, -1, 0, 1, 2**31, 10**12, 0.5, float("nan"), "", "x", [], {}, [[]], True)


class Memory(nn.Module):
    def __init__(self, rows):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.example = nn.Linear(8, 32), (torch.ones(rows, 8),)
        self.register_buffer("total", torch.zeros(1, 32))

    def forward(self, x):
        self.total.add_(self.layer(x).amax(0, keepdim=True))
        return self.total.relu()


@cache
def builds():
    """One for each kind of NPU, with integer work and a PyTorch call on the CPU, and one of two methods."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2, 1), nn.Upsample(scale_factor=2)
    model = Function(lambda a, b, c, d, x: d(c(b(a(x).relu()).sigmoid().tanh().cumsum(1))).softmax(-1), *layers)
    x, options = normal(1, 3, 8, 8, samples=8), {"recipe": {"operators": {"cumsum": {"cpu": True}}}, "effort": 0}
    made = [compiled(model, x, target=target, plugins=[refusing("aten.tanh")], **options) for target in (U55, U85)]
    methods = {name: torch.export.export(x, x.example) for name, x in (("one", Memory(1)), ("many", Memory(64)))}
    data = {"one": normal(1, 8, samples=4), "many": normal(64, 8, samples=4)}
    made.append(armpipe.compile(methods, target=U85, calibration=data, effort=0))
    for build in made:  # So that what they import is there before a child needs it.
        outputs_of(build.emit("c,tflite,pte"), stream=True)
    return made


def sample_for(method):
    return np.random.default_rng(0).normal(size=(1, *method["inputs"][0]["shape"])).astype(np.float32)


def outputs_of(build, stream=False):
    methods = methods_of(build.report).items()
    return [y.tobytes() for name, own in methods for y in build.run(sample_for(own), method=name, stream=stream)]


def flipped(content, draw):
    content = bytearray(content)
    if draw.random() < 0.1:
        return bytes(content[: draw.randrange(len(content))])
    for _ in range(draw.choice((1, 1, 2, 8))):
        at = draw.randrange(len(content))
        content[at] = draw.choice((content[at] ^ 1 << draw.randrange(8), 0, 127, 255, draw.randrange(256)))
    return bytes(content)


def in_an_array(content, draw, name=None):
    """The archive itself stays whole, so that the damage gets past its checksums."""
    with np.load(io.BytesIO(content)) as archive:  # The arrays about quantisation are pickled, and never read.
        arrays = {key: archive[key] for key in archive if not key.endswith("_quantization")}
    name = name or draw.choice([key for key, array in arrays.items() if array.size and not key.endswith("_data")])
    old = np.frombuffer(arrays[name].tobytes(), np.uint8) if name.endswith("_data") else arrays[name]
    elements = flipped(old.tobytes(), draw)
    new = np.frombuffer(elements, old.dtype, len(elements) // old.itemsize)
    np.savez(file := io.BytesIO(), **arrays | {name: new.reshape(old.shape) if new.size == old.size else new})
    return file.getvalue()


def in_a_value(content, draw):
    """Each key of an object is as likely as the next, however much it holds."""
    holder = report = json.loads(content)
    while True:
        key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and draw.random() < 0.8):
            break
        holder = holder[key]
    holder.pop(key) if draw.random() < 0.2 else holder.__setitem__(key, draw.choice(_ODD_VALUES))
    return json.dumps(report).encode()


def refuses(action):
    try:
        action()
    except PluginError:  # A crash that was caught on its way out of a plugin.
        raise
    except armpipe.ArmpipeError:
        return True
    return False


def in_a_folder(build, draw, suffixes, damage):
    """Whatever still runs must give the outputs that it gave."""
    with tempfile.TemporaryDirectory() as folder:
        build.save(folder)
        path = draw.choice(sorted(path for path in Path(folder).iterdir() if path.suffix in suffixes))
        path.write_bytes(damage(path.read_bytes(), draw))
        loaded = armpipe.Build.load(folder)
        # Arm's reference model would crash on one, and start a debugger.
        assert all(loaded.files.get(name) == build.files[name] for name in build.files if name.endswith(".tosa"))
        first, own = next(iter(methods_of(build.report).items()))

        def run(stream):
            assert outputs_of(loaded, stream) == outputs_of(build)

        actions = (
            lambda: run(stream=False),
            lambda: run(stream=True),
            lambda: verify_build(loaded.report, loaded.files, backend_of(loaded), {}),
            lambda: loaded.evaluate(sample_for(own), method=first, labels=[0]),
            lambda: difference(build, loaded),
            lambda: repr(loaded.emit(draw.choice(("c", "tflite", "pte")))),
            lambda: loaded.save(folder),
        )
        return sum(map(refuses, actions))


def files(build, draw):
    return in_a_folder(build, draw, (".tosa", ".npz", ".weights", ".toml"), flipped)


def report(build, draw):
    return in_a_folder(build, draw, (".json",), in_a_value if draw.random() < 0.9 else flipped)


def executed(build, draw, array):
    partition = draw.choice(stored_partitions(build.report, build.files))
    kind = "linked" if "linked" in partition.files else "stream"
    if kind == "linked" and array == "weight_data":
        damaged = {"weights": flipped(partition.files["weights"], draw)}
    else:
        damaged = {kind: in_an_array(partition.files[kind], draw, array)}
    inputs = [np.ones((2, *port.shape), port.dtype.numpy) for port in partition.inputs]
    execute(backend_of(build), replace(partition, files=partition.files | damaged), inputs)


def commands(build, draw):
    executed(build, draw, "cmd_data")


def weights(build, draw):
    executed(build, draw, "weight_data")


def layout(build, draw):
    executed(build, draw, None)


def linker(build, draw):
    """Beside a whole copy, so that there are weights to share."""
    whole = draw.choice(stored_partitions(build.report, build.files))
    whole = replace(whole, files={"stream": whole.files["stream"]})
    stream = in_an_array(whole.files["stream"], draw, draw.choice(("cmd_data", "cmd_data", "weight_data", None)))
    state = {port.name: 0 for port in (*whole.inputs[1:2], *whole.outputs[1:2])}
    backend_of(build).link([whole, replace(whole, files={"stream": stream})], [state] * 2, 32)


def tosa(build, draw):
    reader.read(flipped(draw.choice(stored_partitions(build.report, build.files)).files["tosa"], draw))


# The first two go through a saved folder. The others go straight to a parser, past all checksums.
# A seed makes so many tries, as its process takes longer to start than a parser does to run.
KINDS = {files: 1, report: 3, commands: 20, weights: 10, layout: 5, linker: 10, tosa: 20}


def kind_of(seed):
    return list(KINDS)[seed % len(KINDS)]


def ending(kind, draw):
    try:
        return "refused" if kind(draw.choice(builds()), draw) else "finished"
    except Exception as error:
        if isinstance(error, armpipe.ArmpipeError) and not isinstance(error, PluginError):
            return "refused"
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        frame = [each for each in frames if not each.filename.startswith((sys.prefix, sys.base_prefix))][-1]
        return f"failed: {type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {str(error)[:100]}"


def _child(seed, pipe):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + _MORE_BYTES,) * 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # Of the processor, so that a busy machine changes nothing.
    draw, kind = random.Random(seed), kind_of(seed)
    pipe.send([ending(kind, draw) for _ in range(KINDS[kind])])


def endings(seed):
    """Each try `finished`, was `refused`, or `failed`: by a crash, a traceback, a wrong answer, time or memory."""
    builds()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    (child := context.Process(target=_child, args=(seed, theirs))).start()
    child.join()
    return ours.recv() if ours.poll() else [f"failed: it ended with status {child.exitcode}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1050)
    parser.add_argument("--kind", nargs="+", choices=[kind.__name__ for kind in KINDS], help="skip the others' seeds")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    counts = {kind.__name__: Counter() for kind in KINDS}
    for seed in range(arguments.first, arguments.first + arguments.count):
        name = kind_of(seed).__name__
        for text in endings(seed) if name in (arguments.kind or counts) else ():
            counts[name][text.partition(":")[0]] += 1
            if text.startswith("failed"):
                print(f"seed {seed}, {name}: {text}", flush=True)
    for name, count in counts.items():
        print(f"{name}: " + ", ".join(f"{count[how]} {how}" for how in ("refused", "finished", "failed")))
    sys.exit(any(count["failed"] for count in counts.values()))
