"""Jobs past a limit are refused before they take memory or time: here a process is allowed little of either."""

import io
import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from armpipe.config import limits
from helpers import Function

# Any of the jobs would need far more than the gigabyte and the minute that are left after the imports.
CAPPED = """
import json, resource, sys
import armpipe, armpipe.delivery, torch._dynamo
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
answers = {}
for name, (model, data) in json.loads(sys.argv[1]).items():
    try:
        armpipe.compile(model, target="TOSA-1.0+INT", calibration=data, random_calibration=data is None)
    except armpipe.ArmpipeError as error:
        answers[name] = str(error)
print(json.dumps(answers))
"""
SIDE = 1 << 14  # Its square is the largest tensor.


def chain(x, count):
    for _ in range(count):
        x = x.sin()
    return x


MODELS = {
    "tensor": lambda x: x.repeat(1 << 31).sum(),
    "folded tensor": lambda x: x + torch.ones(1 << 33).sum(),
    "folded tensors": lambda x: x + chain(torch.ones(SIDE, SIDE), 5).sum(),
    "activations": lambda x: chain(x[:1].expand(SIDE, SIDE), 40).sum(),
    "small": lambda x: x.sin(),
}
MESSAGES = {
    "tensor": "aten.repeat.*elements in one tensor",
    "folded tensor": "aten.ones.*elements in one tensor",
    "folded tensors": "computed from them alone",
    "activations": "one sample passes through",
    "calls": "50,001 operator calls",
    "steps": "5,000 steps.*the limit is 4,096",
    "model file": "bytes when unpacked",
    "npz file": "bytes when unpacked.*folder of smaller files",
}


def repacked(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
        change(new)
    return str(target)


def one_long_sequence(folder):
    """Tracing thousands of steps is slow, so a short sequence's file is given the longer shape."""
    buffer = io.BytesIO()
    torch.export.save(
        torch.export.export(Function(lambda gru, x: gru(x)[0], nn.GRU(2, 3)), (torch.ones(13, 1, 2),)), buffer
    )
    return edited(buffer, folder / "steps.pt2", lambda text: text.replace('{"as_int": 13}', '{"as_int": 5000}'))


def edited(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name).decode()) if name.endswith("/model.json") else old.read(name))
    return str(target)


def with_many_calls(text):
    program = json.loads(text)
    program["graph_module"]["graph"]["nodes"] = [{"target": "torch.ops.aten.sin.default"}] * (limits.CALLS.most + 1)
    return json.dumps(program)


def inflating(archive):
    """A zip is judged by the sizes in its directory, as no member is unpacked beyond them."""
    archive.infolist()[0].file_size = 1 << 34


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("limits"), {}
    for name, model in MODELS.items():
        torch.export.save(torch.export.export(Function(model), (torch.ones(4),)), folder / f"{name}.pt2")
        jobs[name] = str(folder / f"{name}.pt2"), None
    small = jobs["small"][0]
    np.savez(folder / "small.npz", np.ones((2, 4), np.float32))
    jobs |= {
        "calls": (edited(small, folder / "calls.pt2", with_many_calls), None),
        "steps": (one_long_sequence(folder), None),
        "model file": (repacked(small, folder / "huge.pt2", inflating), None),
        "npz file": (small, repacked(folder / "small.npz", folder / "huge.npz", inflating)),
    }
    done = subprocess.run([sys.executable, "-c", CAPPED, json.dumps(jobs)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize("job", MESSAGES)
def test_a_job_past_a_limit_is_refused_under_a_cap(answers, job):
    assert "small" not in answers
    assert re.search(MESSAGES[job], answers[job])
