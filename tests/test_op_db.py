"""A seeded slice of PyTorch's operator samples; op_db.py runs them all."""

import random

import op_db
import pytest
import torch

from armpipe_plugins import decomposed
from helpers import FP, U85


@pytest.mark.parametrize(
    ("target", "dtype", "count"),
    [(FP, torch.float32, 80), ("TOSA-1.0+INT+FP", torch.int32, 40), (U85, torch.float32, 30)],
)
def test_samples_are_right_or_declined(target, dtype, count):
    known = op_db.operators(dtype)
    names = random.Random(target).sample(sorted(known), count)
    found = [(name, *entry) for name in names for entry in op_db.verdicts(known[name], dtype, target, most=2)]
    assert not [entry for entry in found if entry[1] in (op_db.WRONG, op_db.CRASHED)]
    assert sum(entry[1] == op_db.RIGHT for entry in found) >= count / 2


def test_what_is_listed_as_decomposed_compiles():
    known = op_db.operators(torch.float32)
    for name in decomposed.NAMES.split():
        op = known.get(name) or known[f"nn.functional.{name}"]
        samples = op_db.samples_of(op, torch.float32, most=8)
        assert any(op_db.judge(op, sample, FP)[0] == op_db.RIGHT for sample in samples), name
