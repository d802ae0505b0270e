"""Holding a plugin against PyTorch, the TOSA validator and Vela."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..build import Build
from ..config import targets
from ..config.options import require_known
from ..config.progress import Progress
from ..config.targets import Target
from ..delivery import built
from ..errors import ArmpipeError, Declined, PluginError, TosaError
from ..extension import registry
from ..extension.records.operators import Record, SupportCheck, Visitor
from ..extension.registry import packet
from ..extension.request import Request
from ..frontend import ONLY_METHOD
from ..frontend.loading import exported_program
from ..frontend.program import import_program
from ..frontend.sizes import at_sizes
from ..ir.dtypes import DType
from ..ir.graph import INPUT, Node
from ..passes.lower.visiting import Lowering
from ..runtime.accuracy.sqnr import sqnr
from ..runtime.module import import_module
from ..tosa import reference
from . import examples as sources
from .examples import Example

OK, DECLINED, FAILED = "ok", "declined", "failed"
_ELSEWHERE = "declined elsewhere"
_SHUFFLES = 7
_COARSE_DB, _FINE_DB = 25.0, 60.0


@dataclass(frozen=True)
class Outcome:
    """What became of one call on one target."""

    call: str
    target: str
    status: str  # "ok", "declined" or "failed".
    detail: str


def check(
    plugin: str | object, examples: Iterable[Example] | None, chosen: Iterable[str] | None, vary: bool
) -> list[Outcome]:
    added = [] if isinstance(plugin, str) else [plugin]
    plugins = registry.installed().changed(added)
    name = plugin if isinstance(plugin, str) else next(key for key, each in plugins.plugins.items() if each is plugin)
    require_known([name], [*plugins.plugins, *plugins.broken], "there is no installed plugin")
    plugins.register_custom_operators()
    if name in plugins.broken:
        raise PluginError(f"the plugin {name} is broken: {plugins.broken[name]}")
    records = [record for owner, record in plugins.records if owner == name]
    calls = list(examples if examples is not None else sources.of_package(plugins.plugins[name]) or _guesses(records))
    if not calls:
        raise ArmpipeError(f"the plugin {name} has no example calls; list some as EXAMPLES in its module `examples`")
    if chosen is None:
        # A family with no typical target may need optional tools, so it is taken only if the plugin names it.
        named = {tag for record in records for tag in record.targets}
        named -= {target.family for target in plugins.targets if target.typical}
        chosen = [target.name for target in plugins.targets if target.typical or target.family in named]
    names = [chosen] if isinstance(chosen, str) else chosen
    requests = [Request.of(target, None, {"effort": 0, "min_sqnr": 0, "plugins": added}, "model") for target in names]
    return [outcome for example in calls for outcome in _outcomes(Case(example), records, requests, vary)]


def _guesses(records: Sequence[Record]) -> Iterator[Example]:
    for op in dict.fromkeys(op for record in records if isinstance(record, Visitor) for op in record.ops):
        with suppress(AttributeError, StopIteration):  # A name of another torch, or no guess.
            yield sources.from_source(*next(sources.guessed(op)))


def _outcomes(case: "Case", records: Sequence[Record], requests: Sequence[Request], vary: bool) -> Iterator[Outcome]:
    example = case.example
    used = {name for node in case.program.graph.nodes() for name in (node.op, packet(node.op))}
    own = [record for record in records if used & set(record.ops)]
    # Which TOSA a call leads to is not known yet, so records for TOSA count only where no others do.
    own = own or [record for record in records if record.ops[0].startswith("tosa.")]
    own = [record for record in own if not isinstance(record, SupportCheck)] or own
    claimed = [request for request in requests if any(request.target.matches(record.targets) for record in own)]
    if not claimed:
        ops = ", ".join(sorted({node.origin.op for node in case.program.graph.nodes()} - {""})) or "no operator"
        yield Outcome(repr(example), "any target", FAILED, f"it uses {ops}, which the plugin does not claim")
    varied: set[tuple[bool, ...]] = set()
    near: dict[str, Case] = {}
    attempts = [case.attempt(request) for request in claimed]
    works_somewhere = any(status == OK for status, _ in attempts)
    for request, (status, detail) in zip(claimed, attempts, strict=True):
        target = request.target
        must_decline = example.declined if isinstance(example.declined, bool) else _is_among(target, example.declined)
        if status == OK and must_decline:
            status, detail = FAILED, "it was to be declined, but no support check refuses it"
        elif not must_decline and (status == DECLINED or (status == _ELSEWHERE and not works_somewhere)):
            status, detail = FAILED, f"it is declined: {detail}. If that is meant, give the example declined=..."
        yield _outcome(repr(example), target, status, detail)
        kind = target.capabilities.has_bool, target.is_npu, target.quantised  # Targets of one kind lower alike.
        if vary and status == OK and kind not in varied:
            varied.add(kind)
            types = (DType.INT32, DType.INT8, DType.BOOL) if target.quantised else (DType.FP16, DType.INT32)
            for neighbour in sources.neighbours(example, types):
                call = repr(neighbour)
                with suppress(_Unusable):
                    near[call] = near.get(call) or Case(neighbour)
                    yield _outcome(call, target, *near[call].attempt(request))


def _outcome(call: str, target: Target, status: str, detail: str) -> Outcome:
    return Outcome(call, target.name, DECLINED if status == _ELSEWHERE else status, detail)


def _is_among(target: Target, names: tuple[str, ...]) -> bool:
    return bool(names) and (target.matches(names) or target.name.lower() in map(str.lower, names))


class _Unusable(ArmpipeError):
    """PyTorch cannot run or export a call."""


class _DeclinedElsewhere(Declined):
    """The limit is that of an operator that the plugin calls, so it is not the plugin's to state."""


class _BlamingLowering(Lowering):
    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().call(op, *args, **kwargs)
        except Declined as reason:
            raise _DeclinedElsewhere(f"it calls {op}: {reason}") from reason


class Case:
    """An example, exported once, with its samples and PyTorch's results."""

    def __init__(self, example: Example) -> None:
        self.example = example
        tensors = sources.tensors_of(example)
        if not tensors:
            raise _Unusable(f"the example {example} has no tensor among its arguments")
        try:
            rows = [[*tensors, *sources.results_of(example, tensors)]]
            self.exported = exported_program(sources.ExampleModel(example).eval(), tuple(tensors))
            self.program = import_program(self.exported)
        except Exception as error:
            raise _Unusable(f"PyTorch cannot run or export the example {example}: {error}") from error
        # More samples with the same range. Integers stay, as indices may have to be in order or distinct.
        generator = torch.Generator().manual_seed(0)
        for _ in range(_SHUFFLES):
            shuffled = [_shuffled(x, generator) if x.is_floating_point() else x for x in tensors]
            with suppress(Exception):
                results = sources.results_of(example, shuffled)
                rows += [[*shuffled, *results]] * all(result.isfinite().all() for result in results)
        columns = [torch.stack(column) for column in zip(*rows, strict=True)]
        self.inputs, self.expected = columns[: len(tensors)], columns[len(tensors) :]

    def attempt(self, request: Request) -> tuple[str, str]:
        """The status and its detail. Only a refusal that the plugin foresaw counts as declined."""
        too_much = "its types and support checks promise too much"
        try:
            self._lower(request)
            methods = at_sizes({ONLY_METHOD: self.exported}, [])
            build = built(import_module(methods, self.inputs, None, request, Progress(), holds_out=False))
            if refused := build.report["cpu_layers"]:
                if request.target.family == targets.TOSA_0_80:  # It lacks a few operators, which no plugin need state.
                    return _ELSEWHERE, refused[0]["reason"]
                return FAILED, f"{too_much}: {refused[0]['reason']}"
            if request.target.family != targets.TOSA_0_80:
                (partition,) = build.report["partitions"]
                reference.validate(
                    build.files[partition["tosa"]], build.report["profiles"] + build.report["extensions"]
                )
            return self._compared(build)
        except TosaError as error:
            return FAILED, f"{too_much}: {error}"
        except Declined as reason:
            return _ELSEWHERE if isinstance(reason, _DeclinedElsewhere) else DECLINED, str(reason)
        except ArmpipeError as error:
            return FAILED, str(error)

    def _lower(self, request: Request) -> None:
        """Raises what a compile would catch and report."""
        lowering, graph = _BlamingLowering(request.target, request.plugins), self.program.graph
        values = {x: Node(INPUT, (), x.shape, lowering.b.held_as(x.dtype), origin=x.origin) for x in graph.inputs}
        for node in graph.nodes():
            lowering.enter(node.origin)
            values[node] = lowering.node(node, tuple(values[operand] for operand in node.inputs))

    def _compared(self, build: Build) -> tuple[str, str]:
        is_half = any(x.dtype in (torch.float16, torch.bfloat16) for x in self.inputs)
        least = self.example.min_sqnr
        least = least if least is not None else _COARSE_DB if build.report["quantised"] or is_half else _FINE_DB
        decibels = []
        for want, got in zip(
            self.expected, build.run(self.inputs, stream=build.report["verification"] is not None), strict=True
        ):
            if want.is_floating_point():
                decibels.append(sqnr(want.double().numpy(), got))
            elif wrong := np.count_nonzero(want.numpy() != got):
                return FAILED, f"{wrong} of {got.size} elements differ from PyTorch's"
        if decibels and min(decibels) < least:
            return FAILED, f"it differs from PyTorch: {min(decibels):.1f} dB SQNR, where {least:g} are needed"
        closeness = f"{min(decibels):.1f} dB" if decibels else "exact"
        return OK, f"{closeness}, {build.report['cycles']:,} cycles" if "cycles" in build.report else closeness


def _shuffled(x: Tensor, generator: torch.Generator) -> Tensor:
    return x.flatten()[torch.randperm(x.numel(), generator=generator)].reshape(x.shape)
