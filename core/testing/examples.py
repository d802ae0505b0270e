"""Example calls: the author's own, ones guessed from a schema, and their neighbours."""

import runpy
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..errors import ArmpipeError
from ..frontend import calls
from ..ir.dtypes import DType
from ..tosa.evaluate import torch_type

# Source code, so that a new plugin's examples can show it.
_TENSORS = (
    "torch.linspace(-3, 3, 16).reshape(4, 4)",
    "torch.linspace(0.1, 0.9, 16).reshape(4, 4)",
    "torch.linspace(1.5, 4, 16).reshape(4, 4)",
    "torch.linspace(-3, 3, 16).reshape(1, 1, 4, 4)",
    "torch.arange(16).reshape(4, 4) % 3",
    "torch.arange(16).reshape(4, 4) % 3 == 0",
    "torch.linspace(-3, 3, 4)",
    "torch.arange(4)",
)
_VALUES = {"int": ("1", "2"), "float": ("0.5",), "number": ("0.5", "2"), "bool": ("False",)}
_VALUES |= {"List[int]": ("[1, 1]", "[2, 2]", "[1]", "[1, 0]"), "Tensor": _TENSORS}
_VALUES |= {"List[Tensor]": (f"[{_TENSORS[0]}, {_TENSORS[1]}]",)}
_MOST_GUESSES = 5000


class Example:
    """The call `function(*args, **kwargs)`. Its tensors are run-time inputs; a function can close over constants.

    `declined` is True, or the tags or names of some targets, for a call that the plugin must leave to the CPU there.
    `min_sqnr` is in dB: by default 25 where values are quantised or half floats, and else 60.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        declined: bool | Iterable[str] = False,
        min_sqnr: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.function, self.args, self.kwargs, self.min_sqnr = function, args, kwargs, min_sqnr
        self.declined = (
            declined if isinstance(declined, bool) else (declined,) if isinstance(declined, str) else (*declined,)
        )

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            if isinstance(value, Tensor):
                return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
            return f"[{', '.join(map(shown, value))}]" if isinstance(value, list | tuple) else repr(value)

        name = getattr(self.function, "__name__", type(self.function).__name__)
        words = [*map(shown, self.args), *(f"{key}={shown(value)}" for key, value in self.kwargs.items())]
        return f"{name}({', '.join(words)})"


class ExampleModel(torch.nn.Module):
    """An example as a model whose inputs are its tensors."""

    def __init__(self, example: Example) -> None:
        super().__init__()
        self.function, self.arguments = example.function, (example.args, example.kwargs)

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), self.arguments)
        return self.function(*args, **kwargs)


def tensors_of(example: Example) -> list[Tensor]:
    return [leaf.detach() for leaf in tree_leaves((example.args, example.kwargs)) if isinstance(leaf, Tensor)]


@torch.no_grad()
def results_of(example: Example, tensors: Iterable[Tensor]) -> list[Tensor]:
    results = ExampleModel(example)(*(tensor.clone() for tensor in tensors))
    return [leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor)]


def is_valid(example: Example) -> bool:
    """Whether PyTorch takes the call, and gives finite values."""
    try:
        results = results_of(example, tensors_of(example))
    except Exception:
        return False
    return bool(results) and all(result.numel() and result.isfinite().all() for result in results)


def neighbours(example: Example, types: Iterable[DType]) -> list[Example]:
    """Calls that an author may have overlooked: other types, another rank, and each plain argument changed."""
    arguments, first = (example.args, example.kwargs), tensors_of(example)[0].dtype

    def with_tensors(change: Callable[[Tensor], Tensor]) -> Any:
        return tree_map_only(Tensor, change, arguments)

    def cast(dtype: torch.dtype) -> Any:
        return with_tensors(lambda x: x.to(dtype) if x.dtype is first else x)

    def with_leaf(position: int, value: Any) -> Any:
        count = iter(range(len(leaves)))
        return tree_map(lambda leaf: value if next(count) == position else leaf, arguments)

    leaves = tree_leaves(arguments)
    changed = [cast(torch_type(dtype)) for dtype in types]
    changed += [
        with_tensors(lambda x: torch.stack([x, x])),
        with_tensors(lambda x: x.flatten(0, 1) if x.dim() > 1 else x),
    ]
    changed += [with_leaf(index, other) for index, leaf in enumerate(leaves) for other in _near(leaf)]
    found = {}
    for args, kwargs in changed:
        neighbour = copy(example)
        neighbour.args, neighbour.kwargs, neighbour.declined = args, kwargs, False
        found[repr(neighbour)] = neighbour
    return [neighbour for call, neighbour in found.items() if call != repr(example) and is_valid(neighbour)]


def _near(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    return [value + 1, -value or -1] if isinstance(value, int) else [value * 2] if isinstance(value, float) else []


def guessed(op: str) -> Iterator[tuple[str, str]]:
    """Each overload of an operator for which a valid call is found, with that call's arguments as source code."""
    for name in sorted([op] if op.count(".") == 2 else calls.overloads(op), key=lambda name: "default" not in name):
        schema = calls.overload(name)._schema
        required = [argument for argument in schema.arguments if not argument.has_default_value()]
        if schema.is_mutable or not any("Tensor" in str(argument.type) for argument in required):
            continue
        choices = []
        for argument in required:
            values = ("None",) if str(argument.type).startswith("Optional") else _VALUES.get(str(argument.type), ())
            choices.append([f"{argument.name}={value}" if argument.kwarg_only else value for value in values])
        sources = map(", ".join, islice(product(*choices), _MOST_GUESSES))
        if source := next((source for source in sources if is_valid(from_source(name, source))), None):
            yield name, source


def from_source(op: str, arguments: str) -> Example:
    """`arguments` is made of this module's own snippets."""
    example: Example = eval(f"Example(op, {arguments})", {"Example": Example, "torch": torch, "op": calls.overload(op)})
    return example


def of_package(plugin: object) -> list[Example] | None:
    """The EXAMPLES of the plugin's module `examples`, if it has one."""
    spec = (
        find_spec(f"{plugin.__name__}.examples")
        if hasattr(plugin, "__path__") and hasattr(plugin, "__name__")
        else None
    )
    return _listed(spec.name, runpy.run_module) if spec else None


def in_file(path: Path) -> list[Example]:
    return _listed(str(path), runpy.run_path)


def _listed(where: str, run: Callable[[str], dict[str, Any]]) -> list[Example]:
    try:
        examples = run(where).get("EXAMPLES")
    except Exception as error:
        raise ArmpipeError(f"cannot load the examples in {where}: {type(error).__name__}: {error}") from error
    if not isinstance(examples, list | tuple) or not all(isinstance(example, Example) for example in examples):
        raise ArmpipeError(f"{where} must set EXAMPLES to a list of armpipe.testing.Example")
    return list(examples)
