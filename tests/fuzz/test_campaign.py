"""A slice of the campaign, and proof that its checks can fail."""

from itertools import islice
from types import SimpleNamespace

import pytest

from armpipe import api
from armpipe.extension import registry
from armpipe.passes.optimise import algebra
from armpipe.quantise import ranges
from armpipe.quantise.convert import operands
from armpipe.tosa import evaluate, writer
from fuzz import campaign
from fuzz.generator import generate
from fuzz.scripts import program_of
from fuzz.settings import settings
from helpers import FP, U55, U85


@pytest.mark.parametrize("first", [0, 60])
def test_a_slice_is_clean(first):
    counts = campaign.run(range(first, first + 60))
    assert not counts["failures"]
    assert counts["with a sharp integer bound"] >= 40  # Of 54.


def test_the_c_of_mixed_builds_gives_the_same_bits():
    mixed = (seed for seed in range(1000) if settings(seed, generate(seed)).keys() & {"refused", "in_float"})
    counts = campaign.run(islice(mixed, 16), as_c=True)
    assert (counts["failures"], counts["as C"]) == (0, 16)
    assert counts["with CPU work"] >= 8


def test_every_plugin_of_operators_has_one_in_the_generator():
    drawn = {registry.packet(node.op) for seed in range(400) for node in program_of(generate(seed)).graph.nodes()}
    claimed = {}
    for name, record in registry.installed().records:
        claimed.setdefault(name, set()).update(registry.packet(op) for op in record.ops if not op.startswith("tosa."))
    assert [name for name, ops in claimed.items() if ops and ops.isdisjoint(drawn)] == []


def bent(monkeypatch, owner, name, change):
    """Have `change(function, *arguments)` stand in for a function."""
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(function, *args, **kwargs))


def wrong_fold(monkeypatch):
    def backwards(per_channel, node, op):
        values = per_channel(node, op)
        return None if values is None else values[::-1]

    bent(monkeypatch, algebra, "per_channel", backwards)


def lost_zero_point(monkeypatch):
    bent(monkeypatch, operands, "requantise", lambda rescale, b, x, factor, _, grid: rescale(b, x, factor, 0, grid))


def multipliers_too_large(monkeypatch):
    def enlarged(rescale, b, x, factor, *rest):
        return rescale(b, x, factor * (1.05 if x.dtype.bits > 16 else 1), *rest)

    bent(monkeypatch, operands, "requantise", enlarged)


def clipped_operands(monkeypatch):
    monkeypatch.setattr(ranges, "range_of_operand", lambda *_: (-1.0, 1.0))


def evaluator_off_by_one(monkeypatch):
    rescale = evaluate.EVALUATORS["RESCALE"]
    monkeypatch.setitem(evaluate.EVALUATORS, "RESCALE", lambda x, **attrs: rescale(x, **attrs) | 1)


def float16_accumulators(monkeypatch):
    monkeypatch.setattr(writer, "_accumulator_type", lambda _: writer.ts.DType.FP16)


def dropped_clamps(_):
    rewrite = api.Rewrite(("tosa.CLAMP", "tosa.TABLE"), lambda b, node: b.cast(node.inputs[0], node.dtype), final=True)
    return {"plugins": [SimpleNamespace(armpipe_rewrites=api.hookimpl(lambda: [rewrite]))]}


def no_rewrites_for_the_npu(_):
    return {"disable_plugins": ["ethos_u"]}


@pytest.mark.parametrize(
    ("plant", "target", "kind"),
    [
        (wrong_fold, FP, "the optimised graph"),
        (lost_zero_point, U85, "the integer TOSA"),
        (multipliers_too_large, U85, "the integer TOSA"),
        (clipped_operands, U55, "the integer TOSA"),
        (evaluator_off_by_one, U85, "the evaluator"),
        (float16_accumulators, FP, "ArmpipeError in validate"),
        (dropped_clamps, U85, "the finished graph"),
        (no_rewrites_for_the_npu, U55, "Vela"),
    ],
)
def test_a_planted_fault_is_found(plant, target, kind, monkeypatch):
    options = {"target": target, "effort": 0, **(plant(monkeypatch) or {})}
    assert any(str(campaign.failure(generate(seed), options)[0]).startswith(kind) for seed in range(300))


def test_a_failure_is_shrunk(monkeypatch):
    multipliers_too_large(monkeypatch)
    script = """v0 = given(1, [3, 256], 1.0, 0.0)
v1 = aten.permute(v0, [1, 0])
v2 = aten.linear(v1, fixed(2, [4, 3], 1.0, 0.0))
v3 = aten.flip(v2, [0])
v4 = aten.tanh(v0)
outputs = [v3, v4]"""
    *lines, _ = campaign.shrunk(script, {"target": U85, "effort": 0}, "the integer TOSA").splitlines()
    assert [line.split(" = ")[1].partition("(")[0] for line in lines] == ["given", "aten.linear"]
