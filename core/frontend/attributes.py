"""State that a module keeps in plain attributes, which torch.export takes for constants.

Tracing shows whether `forward` changes any. If so, the module is called a few times to see whether that matters:
a cached table or a copy of the last output does not.
"""

import copy
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..errors import ArmpipeError

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_modules", "_buffers"}
_FEWEST_CALLS, _MOST_CALLS = 16, 256
_FAR = 1 << 20  # Calls. A counter may matter only once it has passed a threshold.


class ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Slot(NamedTuple):
    """One attribute, or one entry of a container that an attribute holds."""

    name: str
    owner: Any
    value: Any


class Snapshot:
    """All that some modules hold but their parameters. `restore` also undoes writes in place, if it took `values`."""

    def __init__(self, modules: Sequence[nn.Module], *, values: bool = False) -> None:
        self.slots: dict[tuple[int, Any], _Slot] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._arrays: dict[int, tuple[Any, Any]] = {}
        self._buffers = {id(each._buffers) for module in modules for each in module.modules()}
        for module in modules:
            self._visit("self", module)
        self._versions = {key: x.value._version for key, x in self.slots.items() if _has_version(x.value)}
        for value in (slot.value for slot in self.slots.values()):
            if isinstance(value, np.ndarray) or (values and isinstance(value, Tensor)):
                self._arrays[id(value)] = value, value.copy() if isinstance(value, np.ndarray) else value.clone()

    def _visit(self, name: str, owner: Any) -> None:
        is_object = not isinstance(owner, dict | list | deque | tuple)
        container = vars(owner) if is_object else owner
        if id(container) in self._containers:
            return
        self._containers[id(container)] = container, copy.copy(container)
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(owner, nn.Module) and key in _TORCHS_OWN:
                continue
            inner = f"{name}.{key}" if is_object or name.endswith(("._modules", "._buffers")) else f"{name}[{key!r}]"
            self.slots[id(container), key] = _Slot(re.sub(r"\._(modules|buffers)\.", ".", inner), owner, value)
            if _holds_more(value):
                self._visit(inner, value)

    def changed(self, later: "Snapshot") -> dict[tuple[int, Any], _Slot]:
        """The later one's slots that are new or differ, apart from buffers that keep their shape."""
        return {
            key: slot
            for key, slot in later.slots.items()
            if key not in self.slots or not (self.is_held(key) or self._is_still(key, slot.value))
        }

    def is_held(self, key: tuple[int, Any]) -> bool:
        """Whether a slot is a buffer that still has its shape, which export can carry."""
        _, owner, value = self.slots[key]
        return key[0] in self._buffers and _are_alike(value, owner.get(key[1]))

    def _is_still(self, key: tuple[int, Any], now: Any) -> bool:
        then = self.slots[key].value
        if id(then) in self._arrays:
            return _same(self._arrays[id(then)][1], now)
        if then is now:
            return key not in self._versions or self._versions[key] == now._version
        return isinstance(then, int | float | str) and isinstance(now, type(then)) and then == now

    @torch.no_grad()
    def restore(self) -> None:
        for container, content in self._containers.values():
            if not isinstance(container, tuple):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(content)
        for array, values in self._arrays.values():
            if not _same(array, values):
                array[...] = values

    @torch.no_grad()
    def restore_buffers(self) -> None:
        for key, (_, owner, value) in self.slots.items():
            if self.is_held(key):
                owner[key[1]] = value if _same(*self._arrays[id(value)]) else value.copy_(self._arrays[id(value)][1])


def _holds_more(value: Any) -> bool:
    if isinstance(value, Tensor | type | FunctionType | MethodType | ModuleType):
        return False
    is_library = type(value).__module__.partition(".")[0] in ("torch", "logging", "threading", "enum")
    is_plain = isinstance(getattr(value, "__dict__", None), dict) and not is_library
    return is_plain or isinstance(value, dict | list | deque | tuple | nn.Module)


def _are_alike(x: Any, y: Any) -> bool:
    return isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape


def _has_version(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_inference()


def _same(x: Any, y: Any) -> bool:
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all())
    return type(x) is type(y) and (not isinstance(x, np.ndarray) or x.tobytes() == y.tobytes())


@contextmanager
def watched(module: nn.Module, changed: list[str]) -> Iterator[None]:
    """Note the attributes that tracing the module changes within the block. It is left as it was."""
    start, before = Snapshot([module]), list[Snapshot]()

    def compare(_module: nn.Module, _args: Any, outputs: Any) -> Any:
        changed.extend(slot.name for slot in before[-1].changed(Snapshot([module])).values())
        return _with_assignments(module, before.pop(), outputs)

    hooks = (
        module.register_forward_pre_hook(lambda *_: before.append(Snapshot([module]))),
        module.register_forward_hook(compare),
    )
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        start.restore()


def _with_assignments(root: nn.Module, before: Snapshot, outputs: Any) -> Any:
    """Record `self.buffer = value` as a write in place. Export does so only for the root's own buffers."""
    assigned = [
        (module, name, old.value, new.clone())
        for module in root.modules()
        for name, new in module._buffers.items()
        if new is not None and (old := before.slots.get((id(module._buffers), name)))
        if old.value is not new and _are_alike(old.value, new)
    ]
    outputs = _cloned(outputs) if assigned else outputs  # One may be a buffer's earlier value.
    for module, name, earlier, value in assigned:
        setattr(module, name, value if module is root else earlier.copy_(value.detach()))
    return outputs


@contextmanager
def as_buffers(calls: Sequence[ModuleCall]) -> Iterator[bool]:
    """Within the block the tensors that carry state, if there are any, are buffers. Other such state is refused."""
    start = Snapshot([call.module for call in calls])
    try:
        for key, slot in (carried := _carried(calls)).items():
            if (
                isinstance(slot.owner, nn.Module)
                and key in start.slots
                and _are_alike(start.slots[key].value, slot.value)
            ):
                slot.owner._buffers[key[1]] = vars(slot.owner).pop(key[1])
        if carried and (names := sorted((slot.name for slot in _carried(calls).values()), key=len)):
            raise ArmpipeError(
                f"the model carries {', '.join(names[:3])} from one call to the next, and torch.export would keep only "
                "the first value. Hold each such value in a tensor of one shape from the start, as with "
                'self.register_buffer("at", torch.zeros((), dtype=torch.long)), and assign to that'
            )
        yield bool(carried)
    finally:
        start.restore()


@torch.no_grad()
def _carried(calls: Sequence[ModuleCall]) -> dict[tuple[int, Any], _Slot]:
    """The attributes that calls change, if that changes what a later call gives."""
    modules, generator = [call.module for call in calls], torch.Generator().manual_seed(0)
    start = Snapshot(modules, values=True)

    def stirred(x: Tensor) -> Tensor:
        """Examples are often zeros, which would leave a state as it is."""
        return x + torch.rand(x.shape, generator=generator).to(x) if x.is_floating_point() else x

    def results() -> list[Any]:
        """Of each method in turn, and what they leave in the buffers."""
        start.restore_buffers()
        with torch.random.fork_rng(devices=[]):
            outputs = [module(*_cloned(args), **_cloned(kwargs)) for module, args, kwargs in stirred_calls]
        held = [owner[key[1]] for key, (_, owner, _) in start.slots.items() if start.is_held(key)]
        return list(_cloned([*pytree.tree_leaves(outputs), *held]))

    def differs(first: list[Any]) -> bool:
        try:
            later = results()
        except (RuntimeError, LookupError, ValueError, AssertionError):  # As when a position runs off its table.
            return True
        return len(first) != len(later) or not all(map(_same, first, later))

    try:
        for order in (calls, calls[::-1])[: len(calls)]:  # A method may read what one after it writes.
            start.restore()
            stirred_calls = [(module, *pytree.tree_map_only(Tensor, stirred, given)) for module, *given in order]
            try:
                first = results()
            except Exception as error:
                raise ArmpipeError(f"PyTorch cannot run the model on its example inputs: {error}") from error
            changed = start.changed(Snapshot(modules))
            lengths = [len(slot.owner) for slot in changed.values() if isinstance(slot.owner, list | deque)]
            count = min(_FEWEST_CALLS + max([len(changed), *lengths]), _MOST_CALLS) if changed else 0
            if any(differs(first) for _ in range(count)) or (_counted_on(start, changed) and differs(first)):
                return changed
        return {}
    finally:
        start.restore()


def _counted_on(start: Snapshot, changed: dict[tuple[int, Any], _Slot]) -> bool:
    """Move each number that is an attribute far on, the way that it was going."""
    moved = False
    for key, (_, owner, value) in changed.items():
        first = start.slots[key].value if key in start.slots else None
        if type(first) in (int, float) and type(value) in (int, float) and hasattr(owner, "__dict__"):
            vars(owner)[key[1]], moved = first + (value - first) * _FAR, True
    return moved


def _cloned(values: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.clone, values)
