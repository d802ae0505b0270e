"""The typed TOSA layer: its errors name the operator, and its profiles are those of Arm's validator."""

import pytest

from armpipe.errors import ArmpipeError, TosaError
from armpipe.tosa import reference
from armpipe.tosa.operators import OPERATORS, features_needed
from graphs import BOOL, INT8, INT16, INT32, DType, builder, graph_of, tensor, written

FP32 = DType.FP32
VALUE_TYPES = [INT8, INT16, INT32, DType.FP16, FP32, DType.BF16]


@pytest.mark.parametrize("dtype", VALUE_TYPES, ids=str)
def test_gather_infers_its_result_and_needs_the_profile_that_tosa_opt_asks_for(dtype):
    node = builder().op("GATHER", tensor(dtype, 2, 5, 3), tensor(INT32, 2, 4))
    assert (node.shape, node.dtype) == ((2, 4, 3), dtype)
    tosa, needs = written(graph_of(node)), features_needed(node)
    reference.validate(tosa, needs)
    with pytest.raises(ArmpipeError, match="invalid TOSA"):
        reference.validate(tosa, {"FP"} if dtype.is_integer or "bf16" in needs else {"INT"})


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "complaint"),
    [
        ("GATHER", [(FP32, 2, 5), (INT32, 2, 4)], {}, "values of rank 3"),
        ("GATHER", [(FP32, 2, 5, 3), (INT32, 2, 4, 1)], {}, "indices of rank 2"),
        ("GATHER", [(FP32, 2, 5, 3), (INT16, 2, 4)], {}, "int32 indices"),
        ("GATHER", [(FP32, 2, 5, 3), (INT32, 3, 4)], {}, "one N"),
        ("GATHER", [(BOOL, 2, 5, 3), (INT32, 2, 4)], {}, "not bool"),
        ("GATHER", [(FP32, 2, 5, 3)], {}, "2 operands, not 1"),
        ("ABS", [(FP32, 2), (FP32, 2)], {}, "1 operands, not 2"),
        ("ABS", [(INT8, 2)], {}, "not int8"),
        ("ADD", [(FP32, 2), (INT32, 2)], {}, "one type, not float32 and int32"),
        ("ADD", [(FP32, 2), (FP32, 3)], {}, "cannot broadcast"),
        ("PAD", [(INT8, 2)], {"padding": [(-1, 0)], "value": 0}, "no negative padding"),
        ("PAD", [(INT8, 2)], {"padding": [(1, 0)], "value": 128}, "cannot fill int8 with 128"),
        ("PAD", [(INT8, 2, 2)], {"padding": [(1, 0)], "value": 0}, "a pair for each of 2 axes"),
        ("CONCAT", [], {"axis": 0}, "at least one operand"),
    ],
)
def test_an_illegal_call_names_its_operator(name, operands, attrs, complaint):
    with pytest.raises(TosaError, match=f"^{name} .*{complaint}"):
        builder().op(name, *(tensor(*operand) for operand in operands), **attrs)


def test_every_type_of_every_plain_elementwise_operator_passes_tosa_opt():
    b, by_needs = builder(), {}
    for name, operator in OPERATORS.items():
        if operator.infer.__name__ in ("_elementwise", "_multiply", "_compare"):
            for dtype in operator.types:
                node = b.op(name, *[tensor(dtype, 2, 3)] * operator.arity)
                by_needs.setdefault(features_needed(node), []).append(node)
    assert len(by_needs) == 4
    for needs, nodes in by_needs.items():
        reference.validate(written(graph_of(*nodes)), needs or {"FP"})


def test_an_int16_concat_passes_tosa_opt_without_an_extension():
    node = builder().concat([tensor(INT16, 2), tensor(INT16, 3)], 0)
    tosa = written(graph_of(node))
    reference.validate(tosa, ["INT"])
    assert tosa != written(graph_of(node), "ethos-u85-256")  # An NPU joins int16 as it is.
