"""Calling several methods over one state, in a build or in its float model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

from ..artifact.manifest import CONSTANTS, Manifest
from ..config.options import require_known, suggestion
from ..data.sources import is_path
from ..errors import ArmpipeError
from ..frontend import ONLY_METHOD
from ..ir.dtypes import Array
from . import calling

M = TypeVar("M", bound=Mapping[str, Any])
State = dict[str, Array]  # By the buffer's name in PyTorch.
Call = tuple[str, int]  # A method, and the index of one of its samples.


class NoMethod(ArmpipeError, KeyError):
    __str__ = ArmpipeError.__str__


class Methods(dict[str, Callable[..., Any]]):
    """By name. A method that was compiled at several sizes is also found by its own, and chooses by its inputs."""

    def __init__(self, manifests: Mapping[str, Mapping[str, Any]], call: Callable[..., Any]) -> None:
        super().__init__({name: partial(call, name) for name in manifests})
        self._manifests = manifests

    def __missing__(self, name: str) -> Callable[..., Any]:
        if sizes := [each for each, manifest in self._manifests.items() if manifest.get("family") == name]:
            return partial(self.call_among, sizes)
        raise NoMethod(f"there is no method {name!r}; {suggestion(name, list(self))}")

    def call_among(self, names: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
        """The one that takes inputs of these shapes."""
        fitting = []
        for name in names if len(names) > 1 else ():
            with suppress(ArmpipeError):
                calling.bound(self._manifests[name], args, kwargs)
                fitting.append(name)
        if len(names) > 1 and len(fitting) != 1:
            shapes = "; ".join(f"{name} takes {takes(self._manifests[name])}" for name in fitting or names)
            raise ArmpipeError(
                f"{'several methods take' if fitting else 'no method takes'} such inputs: {shapes}. "
                "Call one by its name, as methods[name](...)"
            )
        return self[(fitting or names)[0]](*args, **kwargs)


def methods_of(report: M) -> dict[str, M]:
    """Each method's report, which is like that of a build with no other."""
    keys: Mapping[str, Any] = report
    return keys.get("methods") or {keys.get("method", ONLY_METHOD): report}


def files_of(method: Mapping[str, Any], files: Mapping[str, bytes]) -> Mapping[str, bytes]:
    """A build's files, with one method's constants under the usual name."""
    return {**files, CONSTANTS: files[method["constants"]]} if "constants" in method else files


def chosen(report: M, name: str | None) -> M:
    methods = methods_of(report)
    if name is None and len(methods) > 1:
        raise ArmpipeError(f"the build has the methods {', '.join(methods)}; choose one with --method")
    require_known([] if name is None else [name], methods, "the build has no method")
    return methods[name] if name else next(iter(methods.values()))


def takes(manifest: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, (shape, _) in calling.signature(manifest).items()) or "nothing"


def sources_by_method(source: Any, manifests: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A dict with a method's name among its keys, or with a path, has data for each. Any other source is for all."""
    families = {name: manifest.get("family") or name for name, manifest in manifests.items()}
    known = dict.fromkeys((*families, *families.values()))
    if not isinstance(source, Mapping) or not any(key in known or is_path(own) for key, own in source.items()):
        return dict.fromkeys(manifests, source)
    require_known(source, known, "there are samples for no method")
    keys = {name: name if name in source else family for name, family in families.items()}
    return {name: source[key] for name, key in keys.items() if key in source}


def in_turns(counts: Mapping[str, int]) -> list[list[Call]]:
    """Sessions, each from a reset: as many as the method with the fewest samples has. Each gets a share of them all."""
    rounds = min(counts.values())
    return [
        [
            (name, index)
            for name, count in counts.items()
            for index in range(turn * count // rounds, (turn + 1) * count // rounds)
        ]
        for turn in range(rounds)
    ]


@contextmanager
def carried(manifest: Mapping[str, Any], shared: State) -> Iterator[State]:
    """The shared state by the names of one method's ports."""
    buffers = {port["name"]: port["model_name"] for port in manifest["state"]}
    own = {name: shared[buffer] for name, buffer in buffers.items() if buffer in shared}
    yield own
    shared |= {buffers[name]: values for name, values in own.items()}


def with_state_as_ports(manifest: Manifest) -> Manifest:
    """The same steps for a caller that gives the state after the inputs, and takes it after the outputs."""
    inputs, outputs = (side + manifest["state"] for side in (manifest["inputs"], manifest["outputs"]))
    return cast(Manifest, {**manifest, "inputs": inputs, "outputs": outputs, "state": []})


@contextmanager
def in_method(name: str | None, is_named: bool = True) -> Iterator[None]:
    """Errors say which method they are about."""
    try:
        yield
    except ArmpipeError as error:
        error.method = name
        if name is not None and is_named and error.args:
            error.args = (f"in the method {name}: {error.args[0]}", *error.args[1:])
        raise
