"""Models as people export them."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import armpipe
from helpers import FP, NPUS, U85, Function, check, compiled, normal


class Keywords(nn.Module):
    def forward(self, x, dim, *, scale, unused):
        torch._check(x.shape[0] == 2)
        torch._assert_async((x == x).all())
        return {"scaled": x * scale, "total": x.sum(dim), "nothing": None}


def names(ports):
    return [port["name"] for port in ports]


def test_keywords_plain_values_assertions_and_a_dict():
    x, scale = torch.randn(2, 3), torch.randn(3)
    program = torch.export.export(Keywords(), (x, 1), {"scale": scale, "unused": scale.clone()})
    build = armpipe.compile(program, target=FP)
    assert names(build.report["inputs"]) == ["x", "scale", "unused"]
    assert names(build.report["outputs"]) == ["scaled", "total"]
    scaled, total = build.run((x[None], scale[None], scale[None]))
    np.testing.assert_allclose(scaled[0], x * scale, rtol=1e-5)
    np.testing.assert_allclose(total[0], x.sum(1), atol=1e-5)


def test_an_output_class_need_not_be_installed(tmp_path):
    @dataclasses.dataclass
    class Result:
        logits: torch.Tensor
        hidden: torch.Tensor

    torch.export.register_dataclass(Result, serialized_type_name="elsewhere.Result")
    program = torch.export.export(Function(lambda x: Result(x + 1, x * 2)), (torch.randn(3),))
    torch.export.save(program, tmp_path / "model.pt2")
    pytree._deregister_pytree_node(Result)
    assert names(armpipe.compile(tmp_path / "model.pt2", target=FP).report["outputs"]) == ["logits", "hidden"]


@pytest.mark.parametrize("target", [FP, U85])
def test_in_place_writes_to_views_and_inputs(target):
    def model(x):
        y = x * 2
        row = y[0]
        y[:, 1:3] += 1
        y[1] = 0.5
        y.t()[::2].neg_()
        y.diagonal().mul_(0.5)
        y[y > 100] = 0
        return row, y, x.relu_()

    notices = check(model, normal(4, 6, samples=256), target=target).report["notices"]
    assert any("changes its input" in notice for notice in notices)


def test_a_dynamic_shape_is_fixed_with_a_notice(tmp_path):
    model, x = Function(lambda x: x.reshape(x.shape[0] * 2, -1) / x.shape[0]), torch.randn(4, 6)
    program = torch.export.export(model, (x,), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    torch.export.save(program, tmp_path / "model.pt2")
    build = armpipe.compile(tmp_path / "model.pt2", target=FP)
    assert any("dynamic shape, fixed here at [4, 6]" in notice for notice in build.report["notices"])
    np.testing.assert_allclose(build.run((x[None],))[0][0], model(x), rtol=1e-6)


@pytest.mark.parametrize("target", [FP, *NPUS])
def test_cond(target):
    x = normal(16) * 0.3 + torch.tensor([1.0, -1.0]).repeat(16)[:, None]
    check(lambda x: torch.cond(x.mean() > 0, lambda x: x.sin(), lambda x: x * 2, (x,)), x, target=target)


def test_a_buffer_may_be_read_as_a_number():
    norm = nn.BatchNorm1d(1)
    check(Function(lambda norm, x: x * (norm.running_var.item() + 2), norm), normal(4), target=FP)


def loop(x):
    return torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,))


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (loop, "while_loop that ends when its data say so"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x[:0], "has no elements"),
        (torch.fft.fft, "returns a complex tensor.*view_as_real"),
        (lambda x: torch.fft.fft(x).sin().abs(), "aten.sin.* not lowered for complex"),
        (lambda x: x.roll(x.argmax().item()), "depends on the data"),
    ],
)
def test_what_cannot_be_lowered_is_refused_by_name(model, complaint):
    with pytest.raises(armpipe.ArmpipeError, match=complaint):
        compiled(model, normal(4), target=FP)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
def test_training_mode_is_refused(layer):
    with pytest.raises(armpipe.ArmpipeError, match=r"training mode; call model.eval\(\)"):
        armpipe.compile(layer.train(), (torch.randn(2, 4),), target=FP)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x.median(1).values, "no plugin lowers aten.median"),
        (lambda x: x.repeat(1, 30).sort().values, "the limit is 128"),
        (lambda x: torch.nn.functional.adaptive_max_pool1d(x, 2, return_indices=True), "result 1 is used"),
    ],
)
def test_what_is_declined_runs_on_the_cpu_with_a_reason(model, reason):
    (layer,) = check(lambda x: model(x + 1), normal(2, 5), target=FP, whole=False).report["cpu_layers"]
    assert reason in layer["reason"]
