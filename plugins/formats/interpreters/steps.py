"""A build's steps as a listing: jobs of the NPU, the CPU's work, and the conversions between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from armpipe import api

from .from_tosa import translate
from .listing import BOOL, FP32, INT32, JOB, KernelCall, Listing, NoKernel, Runtime, Tensor


def listing_of(firmware: api.Firmware, runtime: Runtime, floats: bool = False) -> Listing:
    """With `floats`, the CPU quantises the inputs and dequantises the outputs. State stays quantised."""

    def outside(port: api.Port) -> api.Port:
        return _real(port) if floats else port

    values = _Values(firmware, out := Listing(runtime))
    ports = [*map(outside, firmware.inputs), *(state.port for state in firmware.state)]
    out.inputs = [values.written(Tensor(port.shape, _stored(port)), port) for port in ports]
    ends = [(end.value, outside(end.port)) for end in firmware.outputs] + [(x.value, x.port) for x in firmware.state]
    tasks = [task for task in firmware.schedule().tasks if task.step]
    at: api.Task | None = None
    try:
        for at in tasks:
            values.job(at.step) if isinstance(at.step, api.NpuStep) else values.cpu_work(at)
        for name, port in ends:
            x = values.read(replace(port, name=name))
            is_taken = x.constant is not None or x in out.inputs or x in out.outputs
            out.outputs.append(out.copy(x) if is_taken else x)
    except (NoKernel, api.Declined, api.Rejected) as lack:
        raise api.ArmpipeError(_refusal(runtime, lack, at, tasks)) from None
    out.prune()
    return out


def _refusal(runtime: Runtime, lack: Exception, at: api.Task | None, tasks: Sequence[api.Task]) -> str:
    step = at.step if at else None
    work = f"{step.layer} ({step.op})" if isinstance(step, api.CpuStep) else "passing a tensor on"
    cause = f"has no kernel for {lack}, which {work} needs" if isinstance(lack, NoKernel) else f"cannot run {work}"
    has_c = all(task.routine for task in tasks if isinstance(task.step, api.CpuStep))
    way = "The format c can run it" if has_c else "Give that operator a visitor in a plugin, or replace the layer"
    return f"{runtime.name} {cause}. {way}"


def _stored(port: api.Port) -> api.DType:
    return BOOL if port.model_dtype is BOOL else port.dtype


def _real(port: api.Port) -> api.Port:
    return port if port.scale is None else replace(port, dtype=FP32, scale=None, zero_point=None)


def _coding(port: api.Port) -> tuple[object, ...]:
    return _stored(port), port.scale, port.zero_point


class _Values:
    def __init__(self, firmware: api.Firmware, out: Listing) -> None:
        self.out, self._constants = out, firmware.constants
        self._forms: dict[str, dict[tuple[object, ...], tuple[Tensor, api.Port]]] = {}

    def written(self, x: Tensor, port: api.Port) -> Tensor:
        x = self._as(x, port)
        self._forms.setdefault(port.name, {})[*_coding(port), port.axes] = x, port
        return x

    def read(self, port: api.Port) -> Tensor:
        forms = self._forms.get(port.name, {})
        if known := forms.get((*_coding(port), port.axes)):
            return known[0]
        if port.name in self._constants:
            return self.written(self.out.const(port.encode(self._constants[port.name]), _stored(port)), port)
        return self.written(self._converted(*next(iter(forms.values())), port), port)

    def _as(self, x: Tensor, port: api.Port) -> Tensor:
        if x.port and _coding(x.port) != _coding(port):
            x = self.out.view(x, x.shape) if x.constant is None else replace(x)
        x.port = x.port or port
        return x

    def _converted(self, x: Tensor, source: api.Port, port: api.Port) -> Tensor:
        out, rank = self.out, len(port.shape)
        if source.axes != port.axes:
            x = out.transpose(x, np.argsort(source.axes or range(rank))[list(port.axes or range(rank))].tolist())
        if _coding(source) == _coding(port):
            return x
        if source.scale is not None:
            x = out.call("DEQUANTISE", [self._as(x, source)], x.shape, FP32, port=source)
        if port.scale is None:
            return out.cast(x, _stored(port))
        return out.call("QUANTISE", [out.cast(x, FP32)], x.shape, port.dtype, port=port)

    def job(self, step: api.NpuStep) -> None:
        """It is not given the inputs that it never reads."""
        inputs = [self.read(slot.port) for slot in step.inputs if slot.offset is not None]
        outputs = [self.written(Tensor(slot.port.shape, _stored(slot.port)), slot.port) for slot in step.outputs]
        self.out.calls.append(KernelCall(JOB, inputs, outputs, {"step": step}))

    def cpu_work(self, task: api.Task) -> None:
        step, out = task.step, self.out
        assert isinstance(step, api.CpuStep)
        results = [port for port in step.outputs if port]
        out.may_round = all(port.scale is not None or port.dtype.is_float for port in results)
        if (own := _OWN_KERNELS.get(step.op)) and own(self, step, task):
            return
        graph = step.tosa()
        read = {*graph.outputs, *(operand for node in graph.nodes() for operand in node.inputs)}
        inputs = [
            self._operand(port, node, step) if node in read else None
            for port, node in zip(step.inputs, graph.inputs, strict=True)
        ]
        for x, port in zip(translate(out, graph, inputs), results, strict=True):
            self.written(out.cast(x, _stored(port)), port)

    def _operand(self, port: api.Port, node: api.Node, step: api.CpuStep) -> Tensor:
        """Integer TOSA has no unsigned type, but reads unsigned bytes as such."""
        x = self.read(port)
        return x if step.op == api.CpuStep.TOSA and x.dtype is api.DType.UINT8 else self.out.cast(x, node.dtype)


# PyTorch calls that a runtime may have one kernel for. Each says whether it could use that.


def _lookup(values: _Values, step: api.CpuStep, task: api.Task) -> bool:
    """The rows keep their codes, where the memory plan has them so."""
    table, indices = step.inputs
    (result,), out = filter(None, step.outputs), values.out
    if not table.shape:
        return False
    if (stored := task.inputs[0]) and out.runtime.takes("ROWS", [Tensor(table.shape, stored.port.dtype)]):
        coding = {"dtype": stored.port.dtype, "scale": stored.port.scale, "zero_point": stored.port.zero_point}
        table, result = replace(table, **coding), replace(result, **coding)  # type: ignore[arg-type]
    rows = out.rows(values.read(table), step.arguments.get("dim", 0) % len(table.shape), values.read(indices))
    values.written(out.reshape(rows, result.shape), result)
    return True


def _along_an_axis(name: str) -> Callable[[_Values, api.CpuStep, api.Task], bool]:
    def add(values: _Values, step: api.CpuStep, task: api.Task) -> bool:
        (x,), (result,), out = step.inputs, filter(None, step.outputs), values.out
        if not x.shape or not x.dtype is result.dtype is FP32:
            return False
        axis, last = step.arguments["dim"] % len(x.shape), len(x.shape) - 1
        swap = [last if at == axis else axis if at == last else at for at in range(last + 1)]
        y = values.read(x) if axis == last else out.transpose(values.read(x), swap)
        y = out.call(name, [y], y.shape, FP32)
        values.written(y if axis == last else out.transpose(y, swap), result)
        return True

    return add


def _layer_norm(values: _Values, step: api.CpuStep, task: api.Task) -> bool:
    arguments, (result,) = step.arguments, filter(None, step.outputs)
    x, out, sizes = values.read(arguments["x"]), values.out, tuple(arguments["normalized_shape"])
    if not out.runtime.takes("LAYER_NORM", [x]):
        return False
    terms = [
        values.read(arguments[key]) if arguments[key] else out.const(np.full(sizes, default), x.dtype)
        for key, default in (("weight", 1), ("bias", 0))
    ]
    statistics = [Tensor((*x.shape[: -len(sizes)], *(1,) * len(sizes)), x.dtype) for _ in range(2)]
    outputs = [values.written(Tensor(x.shape, x.dtype), result), *statistics]
    out.calls.append(KernelCall("LAYER_NORM", [x, *terms], outputs, {"sizes": sizes, "eps": arguments["eps"]}))
    return True


def _top_k(values: _Values, step: api.CpuStep, task: api.Task) -> bool:
    x, out, shape = values.read(step.inputs[0]), values.out, next(filter(None, step.outputs)).shape
    if not out.runtime.takes("TOP_K", [x]):
        return False
    outputs = [Tensor(shape, x.dtype), Tensor(shape, api.DType.INT64)]
    out.calls.append(KernelCall("TOP_K", [x], outputs, dict(step.arguments)))
    for y, port in zip((outputs[0], out.cast(outputs[1], INT32)), step.outputs, strict=True):
        if port:
            values.written(y, port)
    return True


_OWN_KERNELS = {
    "aten.embedding.default": _lookup,
    "aten.index_select.default": _lookup,
    "aten.softmax.int": _along_an_axis("SOFTMAX"),
    "aten.cumsum.default": _along_an_axis("CUMSUM"),
    "aten.layer_norm.default": _layer_norm,
    "aten.topk.default": _top_k,
}
