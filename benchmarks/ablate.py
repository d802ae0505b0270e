"""Turn off each technique of the quantiser and each speed rewrite, and print what that changes.

python benchmarks/ablate.py LOG.jsonl FOLDER/* [--seeds 3] [--share 0.5] [--only NAME ...] [--options JSON]

Each measurement is added to the log as it is made. The table covers the whole log, and needs no folder.
"""

import argparse
import copy
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from statistics import fmean, geometric_mean, stdev
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import armpipe
from armpipe.artifact.assemble import Names
from armpipe.data import samples
from armpipe.extension.records.operators import Rewrite
from armpipe.extension.registry import installed
from armpipe.frontend.loading import exported_program
from armpipe.ir.dtypes import Array, DType
from armpipe.ir.graph import Graph, Node, runs_on_cpu
from armpipe.passes.interpret import chunks, interpret
from armpipe.passes.legalise.finishing import finish
from armpipe.passes.lower.editor import Editor
from armpipe.passes.optimise import rows
from armpipe.passes.partition import partition
from armpipe.pipeline import Pipeline
from armpipe.quantise import plan, prepare, qparams, ranges
from armpipe.quantise.calibrate import observers
from armpipe.quantise.convert import lookups, operators, tables
from armpipe.quantise.planner import make_plan
from armpipe.quantise.precision import assign, wide
from armpipe.quantise.transforms import equalisation, ratios, smoothquant, softmax, standardisation
from armpipe.quantise.weights import gptq, rate_distortion
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe.runtime.evaluation import stacked
from armpipe.tosa.evaluate import to_numpy
from armpipe_plugins.backends.ethos_u.tune import search

U85, U55 = "ethos-u85-256", "ethos-u55-128"
HELD_OUT_ELEMENTS = 1 << 24  # Of all tensors, over the samples that are added to a case's own unseen inputs.
Row = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    names: list[str]
    seeds: int
    share: float
    costed: list[str]
    options: dict[str, Any]


@dataclass(frozen=True)
class Technique:
    """`off()` turns it off. Work from before its `stage` is reused."""

    name: str
    stage: str  # "optimise", "calibrate", "weights", "plan" or "finish".
    off: Callable[[], AbstractContextManager[Any]]
    trades: bool = False  # Whether its cycles and flash are taken in the first form, with no search.


def setting(owner: object, name: str, value: object) -> Callable[[], AbstractContextManager[Any]]:
    return partial(patch.object, owner, name, value)


def wrapping(owner: object, name: str, change: Callable[..., Any]) -> Callable[[], AbstractContextManager[Any]]:
    """`change(function, *arguments)` stands in for a function."""
    function = getattr(owner, name)
    return setting(owner, name, lambda *args, **kwargs: change(function, *args, **kwargs))


def uncorrected(rounding: Callable[..., gptq.Rounded], *args: Any) -> gptq.Rounded:
    rounded = rounding(*args)
    return replace(rounded, mean_error=np.zeros_like(rounded.mean_error))


def squares_in_16_bits(self: Any, node: Node, source: Node, count: int) -> Any:
    return self._sum(node, self.to(self.results[source], self.plan.qparams(source, DType.INT16)), count)


def without_rewrite(name: str) -> Callable[[], AbstractContextManager[Any]]:
    def others(find: Callable[..., list[Rewrite]], *args: Any, **kwargs: Any) -> list[Rewrite]:
        return [rewrite for rewrite in find(*args, **kwargs) if not rewrite.name.endswith(f".{name}")]

    return wrapping(Editor, "plugin_rewrites", others)


def without_rows(split: rows.Split | None) -> Callable[[], AbstractContextManager[Any]]:
    return wrapping(rows, "reshape_rows", lambda f, graph, *rest: graph if rest[1] is split else f(graph, *rest))


WEIGHTS = gptq.WeightQuantiser
NOTHING = Technique("nothing", "plan", nullcontext)
QUANTISER = [
    Technique("equalisation", "calibrate", setting(equalisation.Channels, "factors", lambda *_: {})),
    Technique("smoothquant", "calibrate", setting(smoothquant, "candidates", lambda *_: {}), trades=True),
    Technique("softmax_constant", "calibrate", setting(softmax, "_ROWS_TO_TRUST", math.inf), trades=True),
    Technique("softmax_floor", "calibrate", setting(softmax, "_DEPTH", defaultdict(lambda: math.inf)), trades=True),
    Technique("int16_logits", "calibrate", setting(softmax, "_RANGE_OF_8_BITS", math.inf), trades=True),
    Technique("gptq", "weights", setting(WEIGHTS, "_gptq", lambda _, x, factor, top: np.rint(x).clip(-top, top))),
    Technique("bias_correction", "plan", wrapping(WEIGHTS, "round", uncorrected)),
    Technique("scale_search", "plan", setting(WEIGHTS, "search_scales", lambda _, scales, highest: scales)),
    Technique("int4_clipping", "plan", setting(WEIGHTS, "_plain_error", lambda _, step, highest: -step[:, 0])),
    Technique("range_clipping", "plan", setting(qparams, "_SHRINKAGES", np.ones(1))),
    Technique("range_headroom", "plan", setting(qparams, "_STRETCH", 0.0)),
    Technique("range_propagation", "plan", setting(plan, "propagate_ranges", lambda *_: {})),
    Technique("flat_table_ends", "plan", setting(ranges, "_where_it_varies", lambda *_: qparams.UNBOUNDED)),
    Technique("int16_norms", "plan", setting(assign, "_needing_precision", lambda *_: set()), trades=True),
    Technique("int32_squares", "plan", setting(operators._Quantiser, "_sum_of_products", squares_in_16_bits)),
    Technique("int16_pools", "plan", setting(operators, "_WORTH_WIDENING", math.inf), trades=True),
    Technique("normalised_tables", "plan", setting(tables, "is_too_coarse", lambda *_: False), trades=True),
    Technique("int32_range", "plan", setting(wide, "is_compressive", lambda _: False), trades=True),
    Technique("zoomed_tables", "plan", setting(lookups, "_COARSE_TABLE", math.inf), trades=True),
    Technique("massive_activations", "plan", setting(observers, "_OUTLYING", math.inf), trades=True),
    Technique("standardisation", "calibrate", setting(standardisation, "choose", lambda *_: {}), trades=True),
    Technique("wide_ratios", "calibrate", setting(ratios, "_WIDE", math.inf), trades=True),
    Technique("rate_distortion", "plan", setting(rate_distortion, "allocate", lambda *_: {}), trades=True),
    Technique("tied_layers", "plan", setting(plan.Plan, "_tie_reused_layers", lambda _: None), trades=True),
]
SPEED = [
    *(Technique(name, "optimise", without_rewrite(name)) for name in ("sum_as_pool", "padded_average_as_convolution")),
    *(
        Technique(name, "finish", without_rewrite(name))
        for name in (
            *("maximum_by_halves", "cover_trimmed_edge", "fold_width", "slice_channels", "rescale_as_product"),
            *("convolve_to_interleave", "convolve_to_shuffle", "transpose_in_steps", "slice_after_transpose"),
            "join_whole_rows",
        )
    ),
    Technique("rows_first_form", "finish", without_rows(None), trades=True),
    Technique("rows_one_line", "finish", without_rows(rows.one_line)),
    Technique("rows_narrow", "finish", without_rows(rows.narrow)),
]


def digest(*graphs: Graph) -> bytes:
    total = hashlib.sha256()
    for graph in graphs:
        places = {node: index for index, node in enumerate((*graph.inputs, *graph.nodes()))}
        for node in places:
            attrs = {key: value for key, value in node.attrs.items() if not callable(value)}
            total.update(f"{node}{[places[x] for x in node.inputs]}".encode())
            total.update(node.value.tobytes() if node.is_constant else repr(attrs).encode())
    return total.digest()


class Stopped(Exception):
    """Ends a compile where calibration would begin."""


class Model:
    """One case on one target, lowered once."""

    def __init__(self, case: Path, exported: Any, target: str, settings: Settings) -> None:
        self.case, self.exported, self.target, self.settings = case, exported, target, settings
        with patch.object(Pipeline, "calibrate", autospec=True, side_effect=Stopped) as calibrate, suppress(Stopped):
            armpipe.compile(exported, target=target, calibration=case / "calibration.npz", **settings.options)
        self.pipeline, self.graph = calibrate.call_args.args
        self.data, self.editor, self.schemes = (
            self.pipeline.check.data.samples,
            self.pipeline.editor,
            self.pipeline.schemes,
        )
        self.seed, self.calibrated = -1, None

    def split(self, seed: int) -> tuple[list[Array], list[Array]]:
        """The samples to calibrate with, and the rest."""
        order = np.random.default_rng(seed).permutation(len(self.data[0]))
        used, spare = np.split(order, [math.ceil(self.settings.share * len(order))])
        return [column[used] for column in self.data], [column[spare] for column in self.data]

    def quantised(self, technique: Technique, seed: int) -> list[tuple[Graph, operators.Quantised]]:
        """Each partition, in floats and in integers."""
        arguments = self.graph, self.split(seed)[0], self.editor, self.schemes
        if self.seed != seed:
            self.seed, self.calibrated = seed, prepare.calibrate(*arguments, 0)
        calibrated = self.calibrated
        with technique.off():
            if technique.stage == "optimise":
                return Model(self.case, self.exported, self.target, self.settings).quantised(NOTHING, seed)
            if technique.stage == "calibrate":
                graph, samples, editor, schemes = arguments
                (transformed,) = prepare.transform([prepare.Subject(graph, samples, schemes, 0)], editor)
                if digest(transformed) != digest(calibrated.graph):
                    with patch.object(prepare, "transform", return_value=[transformed]):
                        calibrated = prepare.calibrate(*arguments, 0)
            elif technique is not NOTHING:  # Weights remember their last rounding, which must stay the baseline's.
                calibrated = replace(calibrated, weights={k: copy.copy(v) for k, v in calibrated.weights.items()})
                for weights in calibrated.weights.values() if technique.stage == "weights" else ():
                    weights._last, weights._searched = None, {}
            chosen = make_plan(calibrated, self.schemes, self.editor.target)
            parts = [step for step in partition(chosen.graph) if isinstance(step, Graph)]
            return [(part, operators.quantise(part, chosen, self.editor)) for part in parts]

    def cost(self, parts: list[tuple[Graph, operators.Quantised]], effort: int) -> Row:
        options, estimates = replace(self.schemes.recipe.options, effort=effort), []
        for part, quantised in parts:
            ports = Names(self.schemes.program, self.calibrated.graph).of_ports(part)
            job = self.pipeline._job(finish(quantised.graph, self.editor), ports)
            estimates.append(search.tune(replace(job, options=options)).estimate)
        return {key: sum(getattr(each, key) for each in estimates) for key in ("cycles", "flash_bytes")}


def integer_digest(parts: list[tuple[Graph, operators.Quantised]]) -> bytes:
    return digest(*(quantised.graph for _, quantised in parts))


@torch.no_grad()
def run(model: Model, parts: list[tuple[Graph, operators.Quantised]], inputs: list[Array]) -> list[Array]:
    """The outputs of a model that is whole on the NPU, from the evaluator that has the reference model's bits."""
    ((part, quantised),) = parts
    names = [node.origin for node in model.graph.inputs]
    columns = [inputs[names.index(node.origin)] for node in part.inputs]
    codes = [q.encode(x) if q else x for x, q in zip(columns, quantised.input_qparams, strict=True)]
    results = zip(*(interpret(quantised.graph, chunk) for chunk in chunks(quantised.graph, codes)), strict=True)
    outputs = [to_numpy(torch.cat(column)).astype(np.float64) for column in results]
    return [(x - q.zero_point) * q.scale if q else x for x, q in zip(outputs, quantised.output_qparams, strict=True)]


def accuracies(model: Model, techniques: list[Technique], seeds: int) -> Iterator[Row]:
    program, labels = model.schemes.program, model.case / "labels.npy"
    own = samples.read(model.case / "inputs.npz", program.signature)
    known = list(np.load(model.case / "expected.npz").values())
    work = sum(node.size for node in model.graph.nodes() if not node.is_constant)
    for seed in reversed(range(seeds)):  # Seed 0 is last, so that its calibration serves for the costs too.
        extra = [column[: max(HELD_OUT_ELEMENTS // work - len(own[0]), 0)] for column in model.split(seed)[1]]
        inputs, expected = own, known
        if len(extra[0]):
            inputs = [np.concatenate(pair) for pair in zip(own, extra, strict=True)]
            expected = [
                np.concatenate(pair)
                for pair in zip(known, stacked(list(model.pipeline.check.model(zip(*extra, strict=True)))), strict=True)
            ]
        baseline = None
        for technique in (NOTHING, *techniques):
            parts = model.quantised(technique, seed)
            if integer_digest(parts) == baseline:
                techniques = [each for each in techniques if each is not technique or seed < seeds - 1]
                continue
            baseline = baseline or integer_digest(parts)
            actual = run(model, parts, inputs)
            row = {"off": technique.name, "seed": seed, "sqnr_db": min(map(sqnr, expected, actual))}
            if labels.exists():
                row["top1"] = float((actual[0][: len(own[0])].argmax(-1).ravel() == np.load(labels)).mean())
            yield row


def costs(model: Model, trades: list[Technique], speed: list[Technique], fired: set[str]) -> Iterator[Row]:
    """Trades are costed in their first form, and speed rewrites after the search between forms."""
    baseline = model.quantised(NOTHING, 0)
    for effort, techniques in enumerate((trades, speed)):
        if techniques:
            yield {"off": NOTHING.name, "effort": effort, **model.cost(baseline, effort)}
        for technique in techniques:
            if effort and technique.name not in fired and not technique.name.startswith("rows_"):
                continue
            parts = baseline if technique.stage == "finish" else model.quantised(technique, 0)
            if parts is baseline or integer_digest(parts) != integer_digest(baseline):
                with technique.off():
                    yield {"off": technique.name, "effort": effort, **model.cost(parts, effort)}


@contextmanager
def noting(fired: set[str]) -> Iterator[None]:
    """Notes the names of the plugins' rewrites that match. Each keeps its identity, and so its place in the order."""

    def noted(original: Callable[..., Node | None]) -> Callable[..., Node | None]:
        @wraps(getattr(original, "func", original))
        def function(*args: Any) -> Node | None:
            if (result := original(*args)) is not None:
                fired.add(function.__name__)
            return result

        return function

    with ExitStack() as stack:
        for _, record in installed().records:
            if isinstance(record, Rewrite) and record.ops[0].startswith("tosa."):
                stack.enter_context(patch.dict(vars(record), function=noted(record.function)))
        yield


def measure(case: Path, settings: Settings) -> Iterator[Row]:
    names, seeds = settings.names, settings.seeds
    quantiser, speed = ([each for each in group if each.name in names] for group in (QUANTISER, SPEED))
    exported, changed = exported_program(case / "model.pt2", None), set()
    for target in dict.fromkeys((U85, *settings.costed)):
        fired: set[str] = set()
        with (
            noting(fired),
            patch.object(search, "_WORKERS", 1),
            patch.object(search.Tuner, "_best_schedule", lambda _, base, schedules: base),
        ):
            model = Model(case, exported, target, settings)
            if target == U85 and seeds and not any(map(runs_on_cpu, model.graph.nodes())):
                early = [each for each in speed if each.stage == "optimise" and each.name in fired]
                for row in accuracies(model, [*quantiser, *early], seeds):
                    changed.add(row["off"])
                    yield row
            trades = [each for each in quantiser if each.trades and (each.name in changed or not seeds)]
            trades += [each for each in speed if each.trades]
            searched = [each for each in speed if not each.trades]
            if target in settings.costed and (trades or searched):
                yield from ({"target": target, **row} for row in costs(model, trades, searched, fired))


def print_table(log: list[Row]) -> None:
    def conditions(row: Row) -> tuple[Any, ...]:
        return tuple(row.get(key) for key in ("case", "seed", "target", "effort"))

    log = list({(row["off"], *conditions(row)): row for row in log}.values())  # The last of any repeats.
    baselines = {conditions(row): row for row in log if row["off"] == NOTHING.name}

    def pairs(name: str, key: str, target: str | None = None) -> dict[str, list[tuple[float, float]]]:
        found = defaultdict(list)
        for row in log:
            if row["off"] == name and key in row and row.get("target") == target:
                found[row["case"]].append((row[key], baselines[conditions(row)][key]))
        return {case: own for case, own in found.items() if any(off != on for off, on in own)}

    def change(name: str, key: str, unit: float, with_worst: bool) -> str:
        by_case = {case: [(off - on) * unit for off, on in own] for case, own in pairs(name, key).items()}
        if not by_case:
            return ""
        means = {case: fmean(own) for case, own in by_case.items()}
        variance = sum(stdev(own) ** 2 / len(own) for own in by_case.values() if len(own) > 1)
        worst = min(means, key=means.__getitem__)
        mean = f"{fmean(means.values()):+.2f} ± {math.sqrt(variance) / len(means):.2f}"
        return f"{mean} on {len(means)}; {worst} {means[worst]:+.1f}" if with_worst else mean

    def ratio(name: str, key: str, target: str) -> str:
        shares = {case: off / on for case, ((off, on), *_) in pairs(name, key, target).items()}
        if not shares:
            return ""
        worst = max(shares, key=lambda case: abs(math.log(shares[case])))
        return f"{geometric_mean(shares.values()) - 1:+.1%} on {len(shares)}; {worst} {shares[worst] - 1:+.1%}"

    print("| without | SQNR, dB | top-1, points | U85 cycles | U55 cycles | U85 flash |\n" + "|---" * 6 + "|")
    for name in dict.fromkeys([*(each.name for each in (*QUANTISER, *SPEED)), *(row["off"] for row in log)]):
        cells = [change(name, "sqnr_db", 1, True), change(name, "top1", 100, False)]
        cells += [ratio(name, "cycles", U85), ratio(name, "cycles", U55), ratio(name, "flash_bytes", U85)]
        if name != NOTHING.name:
            print(f"| `{name}` | {' | '.join(cells)} |")


def main() -> None:
    names = [each.name for each in (*QUANTISER, *SPEED)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("cases", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="each picks other samples to calibrate with")
    parser.add_argument("--share", type=float, default=0.5, help="of the calibration data, that a seed picks")
    parser.add_argument("--costs", nargs="*", default=[U85, U55], choices=[U85, U55], help="targets to run Vela for")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--options", type=json.loads, default={}, help="keywords of armpipe.compile, as JSON")
    arguments = parser.parse_args()
    settings = Settings(arguments.only, arguments.seeds, arguments.share, arguments.costs, arguments.options)
    with arguments.log.open("a") as log:
        for case in arguments.cases:
            for row in measure(case, settings):
                print(json.dumps({"case": case.name, **row}), file=log, flush=True)
    print_table([json.loads(line) for line in arguments.log.read_text().splitlines()])


if __name__ == "__main__":
    main()
