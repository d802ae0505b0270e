"""State that torch.export does not see, or sees under other names."""

from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import armpipe
from armpipe import ArmpipeError
from helpers import FP, NPUS, U55, compiled, expected, normal, sqnr


class Holder(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step, self.cell = step, nn.GRUCell(4, 4)
        vars(self).update(attributes)

    def forward(self, x):
        return self.step(self, x)


def assigned(self, x):
    self.h = self.cell(x, self.h)
    return self.h * 1


def in_place(self, x):
    self.h += x
    return self.h * 1


@pytest.mark.parametrize(("step", "target"), [(assigned, U55), (assigned, FP), (in_place, FP)])
def test_a_tensor_in_a_plain_attribute_is_state(step, target):
    model, x = nn.Sequential(Holder(step, h=torch.zeros(1, 4))), normal(1, 4)
    build = compiled(model, x, target=target, effort=0)
    assert not model[0].h.any() and not list(model.buffers())
    assert sqnr(expected(model, x)[0], build.run(x, stream=target == U55)[0]) > 25


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("newer", torch.zeros(1, 4))
        self.register_buffer("older", torch.zeros(1, 4))

    def forward(self, x):
        oldest, self.newer, self.older = self.older, x * 2, self.newer
        return oldest


@pytest.mark.parametrize("wrapped", [nn.Sequential, lambda model: model])
def test_a_buffer_that_is_assigned_to_is_state_at_any_depth(wrapped):
    model, x = wrapped(Delay()), normal(1, 4)
    np.testing.assert_array_equal(compiled(model, x, target=FP).run(x)[0], expected(model, x)[0])


def test_a_buffer_that_grows_is_refused():
    def step(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen.mean(0)

    (model := Holder(step)).register_buffer("seen", torch.zeros(1, 4))
    with pytest.raises(ArmpipeError, match=r"carries self\.0\.seen"):
        armpipe.compile(nn.Sequential(model), (torch.zeros(1, 4),), target=FP)


def counted(self, x):
    self.at += 1
    return x * self.at


def warmed_up(self, x):
    self.at += 1
    return x * (self.at > 1000)


def lazy(self, x):
    self.h = self.cell(x, self.h)
    return self.h


def delayed(self, x):
    self.line.append(x)
    return self.line.popleft() * 1


@pytest.mark.parametrize(
    ("step", "name", "value"),
    [(counted, "at", 0), (warmed_up, "at", 0), (lazy, "h", None), (delayed, "line", deque([torch.zeros(1, 4)] * 40))],
)
def test_state_that_no_buffer_holds_is_refused(step, name, value):
    with pytest.raises(ArmpipeError, match=rf"carries self\.{name}.*register_buffer"):
        armpipe.compile(Holder(step, **{name: value}), (torch.zeros(1, 4),), target=FP)


def test_attributes_that_change_no_result_are_no_state():
    def step(self, x):
        self.calls += 1
        self.table = torch.arange(4.0) if self.table is None else self.table
        self.last = x + self.table
        return self.last

    model = Holder(step, calls=0, table=None, last=torch.zeros(1, 4))
    assert not armpipe.compile(model, (torch.zeros(1, 4),), target=FP).report["state"]
    assert (model.calls, model.table) == (0, None)


class Method(nn.Module):
    def __init__(self, name, tensor, writes):
        super().__init__()
        self.name, self.writes = name, writes
        self.register_buffer(name, tensor)

    def forward(self, x):
        memory = getattr(self, self.name)
        return (memory.add_(x) if self.writes else memory) * x


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("other", ["memory", "cache"])
def test_one_tensor_is_one_state_whatever_its_names(is_shared, other):
    first = torch.zeros(1, 4)
    second = Method(other, first if is_shared else first.clone(), writes=False)
    methods = {"write": nn.Sequential(Method("memory", first, writes=True)), "read": nn.Sequential(second)}
    build = armpipe.compile(methods, dict.fromkeys(methods, torch.ones(1, 4)), target=FP)
    for name, x in zip(("write", "read") * 2, normal(1, 4), strict=False):
        np.testing.assert_allclose(build.methods[name](x), methods[name](x), atol=1e-6)


def test_a_view_of_another_methods_state_is_refused():
    memory = torch.zeros(2, 4)
    methods = {"write": Method("memory", memory, writes=True), "read": Method("row", memory[1:], writes=False)}
    with pytest.raises(ArmpipeError, match="share their memory"):
        armpipe.compile(methods, dict.fromkeys(methods, torch.ones(1, 4)), target=FP)


def test_a_file_with_state_keeps_the_names_of_its_inputs(tmp_path):
    class Model(Method):
        def forward(self, audio, gain):
            return super().forward(audio) + gain

    examples = torch.ones(1, 4), torch.ones(1, 4)
    torch.export.save(torch.export.export(Model("memory", torch.zeros(1, 4), True), examples), tmp_path / "m.pt2")
    build = armpipe.compile(tmp_path / "m.pt2", target=FP)
    assert [port["name"] for port in build.report["inputs"]] == ["audio", "gain"]
    assert build(gain=examples[0], audio=examples[0] * 3).tolist() == [[10] * 4]


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize(("centre", "spread"), [(0, 1e-4), (0, 1e-9), (0, 2), (-3, 0.5)])
def test_floor_and_ceil_are_wrong_only_within_half_a_step_of_a_whole_number(target, centre, spread):
    x, fresh = (centre + spread * (2 * torch.rand(count, 64) - 1) for count in (32, 4))

    def model(x):
        return x.floor(), x.ceil(), x.trunc()

    build = compiled(model, x, target=target, activations="int16", effort=0)
    is_clear = ((fresh - fresh.round()).abs() > (abs(centre) + spread) / 2**13).numpy()
    for want, got in zip(expected(model, fresh), build.run(fresh, stream=True), strict=True):
        np.testing.assert_array_equal(got.round()[is_clear], want[is_clear])
