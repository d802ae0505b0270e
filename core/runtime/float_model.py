"""The user's own model in its own runtime. Nothing that armpipe imported takes part."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from ..config.options import Options
from ..data.samples import Start, stored_as
from ..errors import ArmpipeError
from ..frontend.files import Imported
from ..frontend.images import channel_axis
from ..frontend.loading import Loaded
from ..ir.dtypes import Array, DType
from ..tosa.evaluate import to_numpy, to_torch

# The outputs for each sample in turn, with state carried from the first, and reset at each `Start`.
FloatModel = Callable[[Iterable[Sequence[Array]]], Iterator[list[Array]]]

_CARRIED = ("BUFFER_MUTATION", "PARAMETER_MUTATION")


class _OnTheCpu(fx.Interpreter):
    """A program that was exported on a GPU names that device."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, dict(kwargs)))
        return super().call_function(target, args, kwargs)


class FloatProgram:
    """It has its own copy of the state, which each call carries on."""

    def __init__(self, exported: ExportedProgram, options: Options) -> None:
        self._exported, self._options, self._interpreter = exported, options, _OnTheCpu(exported.graph_module)
        self._stored = _own_copy({**exported.state_dict, **exported.constants})

    def __call__(self, sample: Sequence[Array], state: Mapping[str, Array] | None = None) -> list[Array]:
        """The outputs. Buffers that `state` has start from those values."""
        signature, stored = self._exported.graph_signature, self._stored
        stored |= {name: to_torch(x).to(stored[name].dtype, copy=True) for name, x in (state or {}).items()}
        given, arguments = iter(_normalised([to_torch(x).clone() for x in sample], self._options)), []
        for spec, placeholder in zip(
            signature.input_specs, self._exported.graph.find_nodes(op="placeholder"), strict=True
        ):
            example = placeholder.meta.get("val")
            if spec.kind is not InputKind.USER_INPUT:
                arguments.append(stored.get(spec.target or ""))
            elif isinstance(example, Tensor):
                arguments.append(next(given).to(example.dtype))
            else:
                arguments.append(
                    getattr(spec.arg, "value", int(example) if isinstance(example, torch.SymInt) else example)
                )
        results = list(zip(signature.output_specs, _run(self._interpreter, arguments), strict=True))
        outputs = [_as_array(x) for spec, x in results if spec.kind is OutputKind.USER_OUTPUT and isinstance(x, Tensor)]
        stored |= {spec.target: x.clone() for spec, x in results if spec.kind.name in _CARRIED}
        return outputs

    def values_of(self, buffers: Iterable[str]) -> dict[str, Array]:
        return {name: _as_array(self._stored[name]) for name in buffers}


class FloatFile:
    """The same for a file that an importer reads."""

    def __init__(self, imported: Imported, options: Options) -> None:
        self._run, self._options = imported.start(), options
        self._state = {name: variable.first for name, variable in imported.state.items()}

    def __call__(self, sample: Sequence[Array], state: Mapping[str, Array] | None = None) -> list[Array]:
        self._state |= state or {}
        return list(
            self._run(list(map(to_numpy, _normalised(list(map(to_torch, sample)), self._options))), self._state)
        )

    def values_of(self, buffers: Iterable[str]) -> dict[str, Array]:
        return {name: self._state[name] for name in buffers}


def started(model: Loaded, options: Options) -> FloatProgram | FloatFile:
    return FloatFile(model, options) if isinstance(model, Imported) else FloatProgram(model, options)


def float_model(exported: Loaded, options: Options) -> FloatModel:
    def calls(samples: Iterable[Sequence[Array]]) -> Iterator[list[Array]]:
        run = None
        for sample in samples:
            run = started(exported, options) if run is None or isinstance(sample, Start) else run
            yield run(sample)

    return calls


def _own_copy(stored: dict[Any, Any]) -> dict[Any, Any]:
    """The program may write any of its tensors. Those that share memory still do in the copy."""
    return copy.deepcopy({name: x.detach().cpu() if isinstance(x, Tensor) else x for name, x in stored.items()})


def _normalised(inputs: list[Tensor], options: Options) -> list[Tensor]:
    if not (options.image_mean or options.image_std):
        return inputs
    along = (-1, *(1,) * ~channel_axis(inputs[0].shape))
    mean, std = (torch.tensor(x).reshape(along) for x in (options.image_mean or [0.0], options.image_std or [1.0]))
    return [(inputs[0] / 255 - mean) / std, *inputs[1:]]


def _run(interpreter: fx.Interpreter, arguments: list[Any]) -> Sequence[Any]:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            results: Sequence[Any] = interpreter.run(*arguments, enable_io_processing=False)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        if "can't allocate memory" in str(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise ArmpipeError(f"PyTorch cannot run the model on a sample: {cause}") from error
    return results


def _as_array(tensor: Tensor) -> Array:
    """A copy, since an output may be a buffer that the next call changes."""
    return to_numpy(tensor.resolve_conj()).astype(stored_as(DType(str(tensor.dtype).removeprefix("torch."))))
