"""One script as two methods over the same weights and state, exported by PyTorch and called in turns."""

import random
import re

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import armpipe
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import Function

from .checks import Fault, Outcome, check
from .scripts import SAMPLES, Run, drawn

_GOOD_DB, _SLACK_DB = 20, 10
_UPDATES = {
    "replaces": lambda state, new, at: state.copy_(new),
    "reverses": lambda state, new, at: state.copy_(state.flip(0)),
    "only reads": lambda state, new, at: None,
    "writes a row": lambda state, new, at: state.index_copy_(0, at % len(state), new[:1]) if state.ndim else None,
}


class Method(nn.Module):
    """Its inputs are a position and what the script is given. `update` changes the state before or after the script."""

    def __init__(self, script, buffers, update, updates_first):
        super().__init__()
        self.script, self.update, self.updates_first = script, _UPDATES[update], updates_first
        self.is_kept = [word == "kept" for word in re.findall(r"\b(given|kept)\(", script)]
        self.constants = [eval(call, {"fixed": drawn}) for call in re.findall(r"fixed\(.*?\)", script)]
        for index, buffer in enumerate(buffers):
            self.register_buffer(f"s{index}", buffer)

    def forward(self, at, *inputs):
        given, constants, buffers = iter(inputs), iter(self.constants), self.buffers()

        def kept(*_):
            state, new = next(buffers), next(given)
            before = state.clone()
            self.update(state, new, at)
            return state.clone() if self.updates_first else before

        names = Run().names | {"given": lambda *_: next(given), "kept": kept, "fixed": lambda *_: next(constants)}
        exec(self.script, names)
        return tuple(names["outputs"])


class Eager:
    def __init__(self, script, draw):
        (first := Run()).outputs(script)
        self._first, self._buffers = first.state, [x.clone() for x in first.state]
        earlier = draw.choice(re.findall(r"^v\d+", script, re.MULTILINE))
        scripts = {"a": script, "b": re.sub(r"outputs = \[(\w+).*", rf"outputs = [{earlier}, \1]", script)}
        self.methods = {
            name: Method(own, self._buffers, draw.choice(list(_UPDATES)), draw.random() < 0.5)
            for name, own in scripts.items()
        }

    def reset(self):
        for buffer, first in zip(self._buffers, self._first, strict=True):
            buffer.copy_(first)


def check_methods(script, target, **options):
    """The streams are linked and verified. A coarse result is a fault unless the method is as coarse by itself."""
    stateful = script if "kept(" in script else script.replace("given(", "kept(", 1)
    draw, runs = random.Random(script), [Run(sample) for sample in range(SAMPLES)]
    eager, calls = Eager(stateful, draw), []
    for name, run in zip(draw.choice(("abab", "abba", "baab")), runs, strict=True):
        run.outputs(stateful)
        calls.append((name, (torch.tensor([run.sample]), *run.inputs)))

    def session(model):
        model.reset()
        return [tree_leaves(model.methods[name](*inputs)) for name, inputs in calls]

    exact = session(eager)
    if not all(x.isfinite().all() for row in exact for x in row):
        return check(script, target, **options)
    eager.reset()
    programs = {name: torch.export.export(method, calls[0][1]) for name, method in eager.methods.items()}
    build = armpipe.compile(
        programs, target=target, calibration=lambda x: [session(x), session(x)], min_sqnr=0, **options
    )
    if not build.report["verification"]["verified"] and any(x["partitions"] for x in build.report["methods"].values()):
        raise Fault("the linked streams", "they are not verified")
    actual, least = session(build), float("inf")
    for name in programs:
        own = [at for at, (called, _) in enumerate(calls) if called == name]
        least = min(least, measured := _worst(*([rows[at] for at in own] for rows in (exact, actual))))
        if measured < _GOOD_DB:
            reported = build.report["methods"][name]["accuracy"]["sqnr_db"]
            if measured < min(reported - 1, _GOOD_DB):
                raise Fault("the report", f"{name} has {measured:.1f} dB, and is said to have {reported:.1f}")
            if measured < (alone := _alone(eager, calls, name, target, options)) - _SLACK_DB and alone > _GOOD_DB:
                raise Fault("the methods", f"{name} has {measured:.1f} dB, and {alone:.1f} by itself")
    return Outcome(build, least >= _GOOD_DB, False)


def _alone(eager, calls, name, target, options):
    """The SQNR of a build of that method alone, on its own calls, with the state that it met as further inputs."""
    method, samples = eager.methods[name], []
    eager.reset()
    for called, inputs in calls:
        samples.append((*(x.clone() for x in method.buffers()), *inputs))
        eager.methods[called](*inputs)
    names = [key for key, _ in method.named_buffers()]

    def stateless(*tensors):
        state = {key: x.clone() for key, x in zip(names, tensors, strict=False)}
        return torch.func.functional_call(method, state, tensors[len(names) :])

    build = armpipe.compile(
        Function(stateless), samples[0], target=target, calibration=samples * 2, min_sqnr=0, **options
    )
    own = [x for x, (called, _) in zip(samples, calls, strict=True) if called == name]
    return _worst([stateless(*x) for x in own], [tree_leaves(build(*x)) for x in own])


def _worst(exact, actual):
    stacked = ([torch.stack(column).double().numpy() for column in zip(*rows, strict=True)] for rows in (exact, actual))
    return min(map(sqnr, *stacked))
