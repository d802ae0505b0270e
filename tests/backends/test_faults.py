"""Each fault of Vela's that has a rule: the stream is wrong without the rule, and right with it."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from vela_faults import EVERY, FAULTS, GRAPHS, take_away

from armpipe.passes.legalise.finishing import finish
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe_plugins.backends.ethos_u.executor import StreamError
from armpipe_plugins.backends.ethos_u.legalise import casts
from graphs import INT8, INT16, INT32, builder, context, graph_of, stream_is_right, tensor
from helpers import U55, U85, check, compiled, expected


@pytest.mark.parametrize(
    ("fault", "target"), [pytest.param(fault, on, id=f"{fault.rule}-{on}") for fault in FAULTS for on in fault.targets]
)
def test_a_model_is_wrong_without_its_rule_and_right_with_it(fault, target, monkeypatch):
    model, columns = fault.model(), fault.columns()
    build = compiled(model, *columns, target=target, verify=False, **fault.options)
    (want,), (got,) = expected(model, *columns), build.run(columns, stream=True)
    assert not build.report["cpu_ops"]
    assert sqnr(want, got) > 22 if want.dtype.kind == "f" else np.mean(want == got) > 0.9
    np.testing.assert_array_equal(got, build.run(columns)[0])

    take_away(fault.rule, monkeypatch)
    build = compiled(model, *columns, target=target, verify=False, **fault.options)
    with suppress(StreamError):  # Some leave their memory.
        assert not np.array_equal(build.run(columns, stream=True), build.run(columns))


@pytest.mark.parametrize(
    ("rule", "outputs", "target"), [(rule, outputs, target) for rule, outputs, targets in GRAPHS for target in targets]
)
def test_a_graph_is_wrong_without_its_rule_and_right_with_it(rule, outputs, target, monkeypatch):
    graph = graph_of(*outputs(builder()))
    assert stream_is_right(graph, target)
    take_away(rule, monkeypatch)
    assert not stream_is_right(graph, target)


@pytest.mark.parametrize(("wide", "narrow"), [(INT32, INT8), (INT32, INT16), (INT16, INT8)])
def test_a_narrowing_cast_saturates_without_its_rule(wide, narrow):
    graph = graph_of(builder().op("CAST", tensor(wide, 2, 64), dtype=narrow))
    assert stream_is_right(graph, U85) and not stream_is_right(graph, U55)
    assert stream_is_right(finish(graph, context(U55)), U55)


@pytest.mark.parametrize("target", EVERY)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_narrow_integers_wrap_as_in_pytorch(target, dtype):
    x = torch.randint(-(2**31), 2**31, (4, 2, 32), dtype=torch.int32)
    x[0, 0, :2] = torch.tensor([-(2**31), 2**31 - 1])
    check(lambda x: (x.to(dtype), x.to(dtype) * 3), x, target=target)


def test_a_cast_that_is_sure_to_fit_is_left_alone():
    b = builder()
    small = b.minimum(b.maximum(b.add(b.cast(tensor(INT8, 8), INT32), 100), -5), 127)
    assert casts.bounds(small) == (-5, 127)
    assert casts.wrap_before_cast(b, b.op("CAST", small, dtype=INT8)) is None
