"""The faults of Vela's that have a rule. `python tests/vela_faults.py FOLDER` writes a small .tosa file for each."""

import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe.config.options import Options
from armpipe.extension import registry
from armpipe.tosa import reader, reference
from armpipe_plugins.backends.ethos_u import hardware
from armpipe_plugins.backends.ethos_u.board import VelaBoard
from armpipe_plugins.backends.ethos_u.executor import StreamError, run_archive
from armpipe_plugins.backends.ethos_u.faults import rules
from armpipe_plugins.backends.ethos_u.vela import compiler as vela
from armpipe_plugins.backends.ethos_u.vela.process import VelaError
from graphs import (
    BOOL,
    INT8,
    INT16,
    INT32,
    builder,
    convolved,
    graph_of,
    parse,
    samples,
    tensor,
    written,
)
from helpers import U55, U65, U85, Function, compiled, normal

SMALL, EVERY = (U55, U65), (U55, U65, U85)
CACHED = {"memory_mode": "Dedicated_Sram_384KB"}  # Some faults show only where the U85 has a cache.
SQUARE = (1, 16, 16)


@dataclass
class Fault:
    rule: str
    targets: tuple
    function: object
    shapes: list
    layer: object = None
    options: dict = field(default_factory=dict)
    span: tuple | None = None  # Ends that every sample reaches, which fixes the zero point.

    def model(self):
        return Function(self.function, *([self.layer()] if self.layer else []))

    def columns(self):
        columns = [normal(*shape) for shape in self.shapes]
        if not self.span:
            return columns
        low, high = self.span
        return [(x * (high - low) / 3 + (low + high) / 2).clamp(low, high) for x in columns]


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


WIDE = {"activations": "int16"}
FAULTS = [
    Fault("addend_shift", SMALL, lambda x, y: x - 0.3 * y, [(1, 48)] * 2),
    Fault("sliced_product", SMALL, lambda x, y: x[..., 4:12] @ y, [(1, 4, 16), (1, 8, 4)]),
    Fault("sliced_window", (U85,), lambda f, x: f(x[..., 2:]), [(2, 8, 12, 12)], lambda: nn.Conv2d(8, 8, 3, 1, 1)),
    Fault("reshaped_reduction", (U85,), lambda x: x.sum(-1).argmax(1), [(1, 16, 32)], options=CACHED),
    Fault("reshaped_reduction", (U85,), lambda x: x.sum(-1).argmax(1), [(1, 16, 32)], options=WIDE | CACHED),
    Fault(
        "padding_with_code_zero",
        EVERY,
        lambda f, x: f(F.pad(x, (1,) * 4, value=128 / 255)),
        [(1, 3, 8, 8)],
        lambda: nn.Conv2d(3, 4, 3),
        span=(0, 1),
    ),
    Fault(
        "widened_extreme",
        (U85,),
        lambda x: F.avg_pool2d(F.max_pool2d(x, (1, 2)), 8) - 1 / 3,
        [(1, 4, 8, 16)],
        span=(-1, 1),
    ),
    Fault(
        "reshaped_choice",
        (U85,),
        lambda x, y: torch.where(x > 0, x, y) + y.reshape(8, 1),
        [(2, 8, 4), (2, 1, 4)],
        options=WIDE,
    ),
    Fault("partial_rescale", SMALL, lambda x, y: torch.cat([(x @ y).relu(), x], -1), [SQUARE] * 2, options=WIDE),
    Fault("reshaped_reduction", (U85,), lambda x: x[:, :, 0].argmax(1), [(1, 20, 3)], options=WIDE | {"effort": 0}),
    Fault("joined_product", SMALL, lambda x, y: torch.cat([x, x @ y], -1), [SQUARE] * 2, options={"effort": 0}),
    Fault("chained_tables", (U85,), lambda x, y: (x.tanh() * y).sigmoid(), [(1, 64)] * 2, options=WIDE),
    Fault("partial_reduction", EVERY, lambda x: x[..., 2:6].amax(-1), [(1, 4, 8)]),
    Fault("sliced_copy", SMALL, attention, [(1, 4, 8, 16), (1, 2, 8, 16), (1, 2, 8, 16)]),
]


def take_away(rule, monkeypatch):
    if rule == "addend_shift":
        plugins = registry.installed()
        plain = [replace(each, capabilities=replace(each.capabilities, addend_shift=14)) for each in hardware.TARGETS]
        monkeypatch.setattr(plugins, "targets", plain)
    elif rule == "chained_tables":
        monkeypatch.setattr(rules, "chained_tables", lambda *_: False)
    elif whole := {"shared_weights": "with_own_biases", "shared_truth": "with_own_truths"}.get(rule):
        monkeypatch.setattr(rules, whole, lambda graph: graph)
    else:
        kept = [each for each in rules.RULES if each.edges.__name__ != rule]
        assert len(kept) == len(rules.RULES) - 1
        monkeypatch.setattr(rules, "RULES", kept)


def product_in_a_concat(b):
    product = b.rescale(b.op("MATMUL", tensor(INT8, *SQUARE), tensor(INT8, *SQUARE)), INT8, 2**-9)
    return [b.concat([tensor(INT8, 1, *SQUARE), b.reshape(product, (1, *SQUARE))], 2)]


def padded_slice_of_a_batch(b):
    return [convolved(b, b.slice(tensor(INT8, 2, 6, 8, 4), 2, 2), 4, (3, 3), pad=[(1, 1), (1, 1)])]


def output_that_is_transposed(b):
    rows = b.reshape(tensor(INT8, 1, 1, 6, 4), (1, 6, 4))
    return rows, b.transpose(rows, (0, 2, 1))


def output_beside_a_transpose(b):
    x = convolved(b, tensor(INT8, 1, 1, 20, 8), 8, (1, 1))
    turned = b.reshape(b.transpose(b.reshape(x, (1, 5, 4, 8)), (0, 1, 3, 2)), (5, 8, 4))
    return b.reshape(x, (5, 4, 8)), b.rescale(b.op("MATMUL", tensor(INT8, 5, 4, 8), turned), INT8, 2**-8)


def rescale_of_a_concat(b):
    return [b.rescale(b.concat([tensor(INT32, 1, 1, 4, 1), tensor(INT32, 1, 1, 4, 1)], 3), INT16, 2**-16)]


def maximum_of_rows_in_a_concat(b):
    return [b.concat([tensor(INT8, 1, 1, 2, 16), b.reduce("MAX", tensor(INT8, 1, 4, 2, 16), 1)], 1)]


def product_with_a_sliced_column(b):
    column = b.slice(tensor(INT16, 1, 1, 12, 1), 2, 6)
    return [b.rescale(b.op("MUL", convolved(b, tensor(INT16, 1, 1, 6, 4), 2, (1, 1)), column), INT16, 2**-15)]


def one_of_a_batch_in_five_axes(b):
    return [b.rescale(b.reshape(b.slice(tensor(INT16, 3, 5, 9, 4), 0, 1, 2), (1, 1, 5, 9, 4)), INT16, 0.3)]


def one_kernel_with_two_biases(b):
    first = convolved(b, tensor(INT8, 1, 1, 4, 8), 8, (1, 1))
    (conv,), other = first.inputs, b.const([20000] * 8, INT32)
    return first, b.like(first, b.like(conv, *conv.inputs[:2], other))


def choice_between_two_views(b):
    x = tensor(INT16, 1, 1, 4, 16)
    return [b.op("SELECT", tensor(BOOL, 4, 4, 16), b.reshape(x, (4, 1, 16)), b.reshape(x, (1, 4, 16)))]


def condition_that_is_an_output(b):
    condition = b.reshape(tensor(BOOL, 1, 1, 5, 3), (1, 5, 3))
    return condition, b.op("SELECT", condition, b.full((1, 1, 1), 90, INT8), b.full((1, 1, 1), -37, INT8))


def clamped_argmax(b):
    return [b.op("CLAMP", b.rescale(b.op("ARGMAX", tensor(INT8, 6, 6), axis=1), INT8, 1, 0, -128), low=-128, high=-127)]


def batch_from_a_slice(b):
    part = b.crop(tensor(INT8, 1, 6, 2, 4, 1), (0,) * 5, (1, 6, 1, 3, 1))
    return [convolved(b, b.reshape(part, (6, 1, 3, 1)), 8, (1, 2), dilation=(1, 2))]


def maximum_beside_a_column(b):
    x = tensor(INT8, 1, 1, 16)
    return b.reduce("MAX", b.reshape(x, (1, 1, 1, 16)), 3), b.pad(
        b.reshape(x, (1, 1, 16, 1)), [(0, 0), (0, 0), (6, 6), (0, 0)]
    )


def rescale_of_a_slice(b):
    return [b.rescale(b.reshape(b.slice(tensor(INT32, 4, 16), 1, 4, 12), (1, 4, 8)), INT8, 2**-23)]


def concat_in_32_bits(b):
    return [b.rescale(b.concat([tensor(INT8, 1, 5, 44), tensor(INT8, 1, 6, 44)], 1), INT32)]


def slice_in_32_bits(b):
    return [b.rescale(b.slice(tensor(INT16, 1, 4, 6, 2), 2, 1, 3), INT32)]


def halves_of_a_rescale(b):
    x = b.reshape(b.rescale(tensor(INT16, 1, 1, 32, 16), INT32, 2**-10), (1, 2, 16, 16))
    return [b.add(b.slice(x, 1, 0, 1), b.slice(x, 1, 1, 2))]


def sum_of_a_slice_that_is_an_output(b):
    part = b.slice(tensor(INT8, 1, 1, 8, 16), 3, 9, 12)
    return part, b.rescale(b.reduce("SUM", b.rescale(part, INT32), 3), INT8, 0.3)


def widened_slice(b):
    part = b.reshape(b.slice(tensor(INT8, 1, 2, 4), 2, 1, 3), (1, 1, 2, 2))
    return [b.rescale(b.sub(b.rescale(part, INT32), 5), INT8)]


def maximum_of_a_reshaped_slice(b):
    return [b.reduce("MAX", b.reshape(b.slice(tensor(INT16, 1, 1, 6, 4), 3, 2, 3), (1, 6, 1)), 1)]


def rescale_beside_a_reshape(b):
    x = b.rescale(tensor(INT8, 1, 1, 40, 20), INT16, 128, 3)
    whole = b.sub(b.rescale(tensor(INT16, *x.shape), INT32), b.rescale(x, INT32))
    halves = b.sub(b.rescale(tensor(INT16, 2, 1, 20), INT32, 4), b.reshape(b.rescale(x, INT32, 4), (2, 20, 20)))
    return b.rescale(whole, INT16, 0.5), b.rescale(halves, INT16, 0.1)


def maximum_in_a_concat(b):
    return [b.concat([tensor(INT8, 1, 4, 3), b.reduce("MAX", tensor(INT8, 1, 4, 4), 2)], 2)]


def rescale_between_concats(b):
    inner = b.rescale(b.concat([tensor(INT8, 1, 2, 5, 8), tensor(INT8, 1, 3, 5, 8)], 1), INT8, 0.7, 8, -9)
    return [b.concat([tensor(INT8, 1, 5, 5, 3), inner], 3)]


def table_of_a_transpose(b):
    return [b.op("TABLE", b.transpose(tensor(INT8, 1, 5, 1, 17), (0, 3, 1, 2)), table=tuple(range(127, -129, -1)))]


def slice_of_a_rescale_read_twice(b):
    part = b.slice(b.reshape(b.rescale(tensor(INT8, 1, 1, 12, 17), INT16, 128), (1, 1, 4, 51)), 3, 0, 17)
    return [
        b.rescale(
            b.op(name, b.rescale(part, INT32, 2**14), b.rescale(tensor(INT16, 1, 1, 1, 1), INT32, 236)), INT16, 2**-15
        )
        for name in ("ADD", "SUB")
    ]


GRAPHS = [
    ("rescale_between_joins", rescale_between_concats, EVERY),
    ("transposed_table", table_of_a_transpose, ("ethos-u55-32", "ethos-u55-64")),
    ("rescale_in_parts", slice_of_a_rescale_read_twice, EVERY),
    ("joined_product", product_in_a_concat, SMALL),
    ("sliced_window", padded_slice_of_a_batch, EVERY),
    ("partial_reduction", sum_of_a_slice_that_is_an_output, (U85,)),
    ("partial_reduction", maximum_of_a_reshaped_slice, SMALL),
    ("widened_copy", widened_slice, SMALL),
    ("rescale_in_two_shapes", rescale_beside_a_reshape, EVERY),
    ("reshaped_port", output_that_is_transposed, EVERY),
    ("reshaped_port", output_beside_a_transpose, (U85,)),
    ("shared_weights", one_kernel_with_two_biases, EVERY),
    ("reshaped_choice", choice_between_two_views, (U85,)),
    ("shared_truth", condition_that_is_an_output, (U85,)),
    ("partial_rescale", clamped_argmax, (U55,)),
    ("broadcast_slice", product_with_a_sliced_column, (U85,)),
    ("slice_in_another_rank", one_of_a_batch_in_five_axes, (U85,)),
    ("partial_rescale", rescale_of_a_concat, SMALL),
    ("partial_reduction", maximum_of_rows_in_a_concat, SMALL),
    ("slice_in_another_rank", batch_from_a_slice, EVERY),
    ("reshaped_reduction", maximum_beside_a_column, EVERY),
    ("partial_rescale", rescale_of_a_slice, SMALL),
    ("widened_copy", concat_in_32_bits, SMALL),
    ("widened_copy", slice_in_32_bits, SMALL),
    ("rescale_in_parts", halves_of_a_rescale, EVERY),
    ("partial_reduction", maximum_in_a_concat, EVERY),
]


def smallest_files():
    """For each case: its rule, a target, and the least of its TOSA whose stream is wrong there without the rule."""
    for fault in FAULTS:
        with pytest.MonkeyPatch.context() as patch:
            torch.manual_seed(0)
            take_away(fault.rule, patch)
            build = compiled(fault.model(), *fault.columns(), target=fault.targets[0], **fault.options)
            yield fault.rule, fault.targets[0], build.files["fault0.tosa"]
    for rule, outputs, (target, *_) in GRAPHS:
        with pytest.MonkeyPatch.context() as patch:
            take_away(rule, patch)
            yield rule, target, written(graph_of(*outputs(builder())), target)


def evidence(tosa, target):
    """How the stream of these very bytes, from Vela with no further flags, is wrong. Empty if it is right."""
    inputs = samples(reader.read(tosa))
    try:
        stream = vela.compile_tosa(tosa, VelaBoard.choose(parse(target), Options()))
        actual = run_archive(stream.archive, [x[None] for x in inputs])
    except (StreamError, VelaError) as error:
        return str(error)
    wanted = reference.run(tosa, inputs)
    if [x.nbytes for x in actual] != [x.nbytes for x in wanted]:
        return "its outputs are not the graph's"
    count = sum(int((x.view(y.dtype).ravel() != y.ravel()).sum()) for x, y in zip(actual, wanted, strict=True))
    return f"{count} of {sum(y.size for y in wanted)} elements differ from the reference model's" if count else ""


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    seen, results = Counter(), []
    for rule, target, tosa in smallest_files():
        seen[rule] += 1
        (path := folder / f"{rule}_{seen[rule]}.tosa").write_bytes(tosa)
        results.append(evidence(tosa, target))
        print("vela", *VelaBoard.choose(parse(target), Options()).vela_arguments(), "--output-format=raw", path)
        print(f"  {results[-1] or 'NOT SHOWN'}")
    sys.exit(not all(results))
