"""The quantizer for torchao's PT2E flow. It rounds tensors only where, and as, an Ethos-U does."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, fx

from .config.options import require_choice
from .errors import ArmpipeError
from .frontend.importer import origin_of

try:
    from torchao.quantization import pt2e as observers
    from torchao.quantization.pt2e import quantizer as specs
except ImportError as error:
    raise ImportError("armpipe.pt2e needs torchao: pip install 'armpipe[pt2e]'") from error

__all__ = ["Quantizer"]

_WEIGHTED = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_CLAMPS = {"relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max"}
# Their results need a scale of their own.
_COMPUTING = {
    *("add", "sub", "mul", "matmul", "bmm", "mm", "cat", "concat", "stack", "maximum", "minimum", "mean", "sum"),
    *("abs", "neg", "elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "mish", "sigmoid", "silu", "softplus"),
    *("tanh", "batch_norm", "layer_norm", "group_norm", "rms_norm", "pad", "constant_pad_nd"),
    *("adaptive_avg_pool1d", "adaptive_avg_pool2d"),
}
# They work on their operand's codes.
_KEEPING = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "contiguous"),
    *("clone", "slice", "select", "expand", "repeat", "flip", "dropout", "pixel_shuffle", "pixel_unshuffle"),
    *("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"),
    *_CLAMPS,
}
_AVERAGING = 0.01  # Each batch's share in the range of an activation: torch's default.
_ANNOTATION = "quantization_annotation"
_TYPES = {"int8": (torch.int8, torch.per_tensor_affine), "int16": (torch.int16, torch.per_tensor_symmetric)}


class Quantizer(specs.Quantizer):  # type: ignore[misc]
    """For `prepare_pt2e`, or with `training=True` for `prepare_qat_pt2e`.

    `activations`, `weights` and `per_channel` are as for `armpipe.compile`. `leave` has glob patterns of modules
    that stay in float here, for armpipe to calibrate.
    """

    def __init__(
        self,
        *,
        activations: str = "int8",
        weights: str = "int8",
        per_channel: bool = True,
        training: bool = False,
        leave: Iterable[str] = (),
    ) -> None:
        super().__init__()
        require_choice("activations", activations, tuple(_TYPES))
        require_choice("weights", weights, ("int8", "int4"))
        self._largest_weight, self._per_channel, self._training = 127 if weights == "int8" else 7, per_channel, training
        self._leave = [leave] if isinstance(leave, str) else list(leave)
        dtype, scheme = _TYPES[activations]
        observer = observers.MovingAverageMinMaxObserver if training else observers.MinMaxObserver
        codes = dtype, torch.iinfo(dtype).min, torch.iinfo(dtype).max, scheme
        self._activation, self._parameter = self._spec(observer, *codes), self._spec(observer, *codes, lags=False)

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        calls = [node for node in model.graph.nodes if node.op == "call_function"]
        for pattern in self._leave:
            if not any(_lies_in(node, pattern) for node in calls):
                raise ArmpipeError(f"leave has {pattern!r}, which matches no module")
        wanted = dict.fromkeys(n for n in calls if _is_real(n) and not any(_lies_in(n, p) for p in self._leave))
        rounded: set[fx.Node] = set()
        for node in wanted:
            name, operands = _name(node), [x for x in node.all_input_nodes if _is_real(x)]
            if _ANNOTATION in node.meta or not operands or _feeds_softmax(node):
                continue
            if name in _KEEPING and operands[0] in rounded:
                shared = specs.SharedQuantizationSpec(operands[0])
                _annotate(node, {operands[0]: shared}, shared)
                rounded.add(node)
            elif name in _COMPUTING or (name in _WEIGHTED and operands[1].op == "get_attr"):
                operands = operands[:1] if name.endswith("_norm") else operands
                inputs = self._layer(node, *operands) if name in _WEIGHTED else {x: self._operand(x) for x in operands}
                chain = _fused(node, wanted)
                for link in chain:
                    _annotate(link, inputs if link is node else {}, self._activation if link is chain[-1] else None)
                rounded.add(chain[-1])
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Whatever was left in float, armpipe can calibrate."""

    def _operand(self, x: fx.Node) -> Any:
        return self._activation if _is_computed(x) else self._parameter

    def _layer(self, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None = None) -> dict[fx.Node, Any]:
        axis = int("transpose" in _name(node)) if self._per_channel else None
        scheme = torch.per_channel_symmetric if self._per_channel else torch.per_tensor_symmetric
        by_channel, whole = (
            (observers.MovingAveragePerChannelMinMaxObserver, observers.MovingAverageMinMaxObserver)
            if self._training
            else (observers.PerChannelMinMaxObserver, observers.MinMaxObserver)
        )
        observer, largest = by_channel if self._per_channel else whole, self._largest_weight
        spec = self._spec(observer, torch.int8, -largest, largest, scheme, axis, lags=False)
        inputs = {x: self._operand(x), weight: spec}
        # Fake quantisation has too few bits for a bias. The groups of a transposed convolution share their scales.
        if bias and not self._training and (axis is None or len(bias.meta["val"]) == weight.meta["val"].shape[axis]):
            inputs[bias] = specs.DerivedQuantizationSpec(
                [(x, node), (weight, node)], _bias_scale, torch.int32, -(2**31), 2**31 - 1, scheme, axis and 0
            )
        return inputs

    def _spec(
        self,
        observer: Any,
        dtype: torch.dtype,
        low: int,
        high: int,
        scheme: Any,
        axis: int | None = None,
        lags: bool = True,
    ) -> Any:
        """In training a clipped value gets no gradient, so a parameter could not outgrow a range that lagged."""
        smallest = 2.0**-12 / (high - low)  # A floor on the range, so that it suits any number of bits.
        make = observer.with_args(eps=smallest)
        if self._training:
            make = observers.FakeQuantize.with_args(
                observer=observer, eps=smallest, averaging_constant=_AVERAGING if lags else 1
            )
        return specs.QuantizationSpec(dtype, make, low, high, scheme, axis)


def _bias_scale(sources: list[Any]) -> tuple[Tensor, Tensor]:
    """A bias is added to the accumulator, so it has that one's scale."""
    x, weight = (source.calculate_qparams()[0] for source in sources)
    return (x * weight).float(), torch.zeros_like(weight, dtype=torch.int32)


def _name(node: fx.Node) -> str:
    return origin_of(node).op.removeprefix("aten.").removesuffix("_")


def _is_real(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype is torch.float32


def _is_computed(node: fx.Node) -> bool:
    """Whether it depends on an input, and not on parameters and buffers alone."""
    seen, pending = {node}, [node]
    while pending:
        if (last := pending.pop()).op == "placeholder":
            return True
        pending += [x for x in last.all_input_nodes if x not in seen]
        seen.update(last.all_input_nodes)
    return False


def _lies_in(node: fx.Node, pattern: str) -> bool:
    return any(fnmatchcase(path, pattern) for path, _ in (node.meta.get("nn_module_stack") or {}).values())


def _feeds_softmax(node: fx.Node) -> bool:
    """Whether this may add a mask, whose huge values must set no scale."""
    return _name(node) in ("add", "sub") and any("softmax" in _name(user) for user in node.users)


def _fused(node: fx.Node, wanted: Iterable[fx.Node]) -> list[fx.Node]:
    """A call with the batch norm and the clamp that an NPU does before it rounds."""
    chain = [node]
    for names in ({"batch_norm"} if _name(node).startswith("conv") else set(), _CLAMPS):
        users = list(chain[-1].users)
        if len(users) == 1 and users[0] in wanted and _name(users[0]) in names:
            chain += users
    return chain


def _annotate(node: fx.Node, inputs: dict[fx.Node, Any], output: Any) -> None:
    node.meta[_ANNOTATION] = specs.QuantizationAnnotation(input_qspec_map=inputs, output_qspec=output, _annotated=True)
