"""Finding plugins, and looking up their records."""

import importlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from importlib.metadata import Distribution, entry_points
from itertools import product
from typing import Any, TypeVar

import pluggy

from .. import hookspecs
from ..config import targets
from ..config.boards import BoardSpec
from ..config.options import require_known, suggestion
from ..config.targets import Target
from ..errors import ArmpipeError, PluginError
from .records.backends import Backend
from .records.formats import Format
from .records.importers import Importer, Translation
from .records.operators import Kernel, Record, Rewrite, SupportCheck, Visitor

API_VERSION = 1  # A plugin says which it was written for in its attribute ARMPIPE_API.

AnyRecord = TypeVar("AnyRecord", bound=Record)
Given = Record | Format | Backend | Importer | Translation | BoardSpec
HOOKS: dict[str, tuple[type[Given], ...]] = {
    "armpipe_visitors": (Visitor,),
    "armpipe_rewrites": (Rewrite,),
    "armpipe_support_checks": (SupportCheck,),
    "armpipe_kernels": (Kernel,),
    "armpipe_formats": (Format,),
    "armpipe_backends": (Backend,),
    "armpipe_importers": (Importer, Translation),
    "armpipe_boards": (BoardSpec,),
}


def packet(op: str) -> str:
    """An operator's name without its overload."""
    return ".".join(op.split(".")[:2])


@cache
def _is_ours(distribution: Distribution) -> bool:
    """Each look at its name parses its metadata again."""
    return distribution.name == "armpipe"


class Registry:
    """The records of a set of plugins. One that fails to load, or is in conflict, is left out and noted in `broken`."""

    def __init__(
        self,
        plugins: Mapping[str, object],
        broken: Mapping[str, str] | None = None,
        distributions: Mapping[str, Distribution] | None = None,
    ) -> None:
        self.plugins, self.distributions = dict(plugins), dict(distributions or {})
        self._unloaded = dict(broken or {})
        self.broken = dict(self._unloaded)
        self.given: dict[str, list[Given]] = {}
        for name, plugin in plugins.items():
            try:
                self.given[name] = _records_of(name, plugin)
            except (Exception, SystemExit) as error:
                self.broken[name] = _cause(error)
        # A model must still load when the plugin of its custom operator is left out.
        self._imports = {
            record.imports: name
            for name, records in self.given.items()
            for record in records
            if isinstance(record, Visitor) and record.imports
        }
        self._beneath: dict[str, Registry] = {}
        self._index()
        while conflicts := dict(self._conflicts()):
            self.broken |= conflicts
            self._index()

    def changed(self, added: Iterable[object] = (), disabled: Iterable[str] = ()) -> "Registry":
        """The plugins of one compile. Those that were asked for by hand must work."""
        added, disabled = list(added), list(disabled)
        if not added and not disabled:
            return self
        require_known(disabled, [*self.plugins, *self._unloaded], "there is no plugin")
        plugins = {name: plugin for name, plugin in self.plugins.items() if name not in disabled}
        for plugin in added:
            if not any(plugin is other for other in plugins.values()):
                name = getattr(plugin, "__name__", type(plugin).__name__)
                plugins[f"{name}#{len(plugins)}" if name in plugins else name] = plugin
        unloaded = {name: cause for name, cause in self._unloaded.items() if name not in disabled}
        registry = Registry(plugins, unloaded, self.distributions)
        registry._imports = self._imports | registry._imports
        for name, cause in registry.broken.items():
            if any(plugin is plugins.get(name) for plugin in added):
                raise PluginError(f"the plugin {name} cannot be used: {cause}")
        return registry

    def without(self, name: str) -> "Registry":
        """What an overriding plugin reaches when it calls its own operator."""
        if name not in self._beneath:
            self._beneath[name] = self.changed(disabled=[name])
        return self._beneath[name]

    def is_built_in(self, name: str) -> bool:
        return name in self.distributions and _is_ours(self.distributions[name])

    def target(self, name: str, quantize: bool = False) -> Target:
        """The target of that name, as a user may type it."""
        try:
            return targets.parse(name, self.targets, quantize)
        except ArmpipeError as error:
            self.name_broken(error)
            raise

    def backend(self, target: Target) -> Backend:
        name = "+".join(part for part in target.name.split("+") if part not in target.extensions)
        return next(backend for _, backend in self._backends if any(own.name == name for own in backend.targets))

    def cpus(self) -> list[Target]:
        return [target for _, backend in self._backends if backend.routine for target in backend.targets]

    def host(self, target: Target, name: str | None = None) -> Target | None:
        """The CPU that runs a target's firmware. None for a target that has none, such as plain TOSA."""
        cpus, backend = {cpu.name.lower(): cpu for cpu in self.cpus()}, self.backend(target)
        if name is None:
            return target if backend.routine else next(iter(cpus.values()), None) if backend.step else None
        if (cpu := cpus.get(name.strip().lower())) is None:
            raise ArmpipeError(f"unknown CPU {name!r}; {suggestion(name.lower(), list(cpus))}")
        if not backend.step and cpu != target:
            raise ArmpipeError(f"--cpu names the core beside an NPU, and {target.name} is none")
        return cpu

    def kernels(self, op: str, host: Target) -> list[Kernel]:
        records = (record for name in dict.fromkeys((op, packet(op))) for record in self._by_op.get(name, ()))
        found = [record for record in records if isinstance(record, Kernel) and host.matches(record.targets)]
        return sorted(found, key=lambda kernel: self.is_built_in(self.owner(kernel)))

    def translations(self, importer: str) -> dict[str, Callable[..., Any]]:
        """An importer's table. Another plugin's entry takes the place of one of armpipe's."""
        own = [record for record in self.translating if record.importer.lower() == importer.lower()]
        return {op: record.function for record in own for op in record.ops}

    def simulator(self, target: Target) -> Backend:
        """The back end that runs a target's C: its own, unless that cannot and another can."""
        own = self.backend(target)
        others = (backend for _, backend in self._backends if backend.simulates and target.matches(backend.simulates))
        return own if own.simulate else next(others, own)

    def name_broken(self, error: Exception) -> None:
        """A plugin that is left out may be the cause of an error."""
        for name, cause in self.broken.items():
            error.add_note(f"the plugin {name} is broken and was left out: {cause}")

    def owner(self, record: Given) -> str:
        return self._owners.get(id(record), "core")

    def of_kind(self, kind: type[AnyRecord], target: Target) -> list[AnyRecord]:
        return [record for _, record in self.records if isinstance(record, kind) and target.matches(record.targets)]

    def find(self, kind: type[AnyRecord], op: str, target: Target) -> list[AnyRecord]:
        """The records for an operator's overload, then for all its overloads, but none of an overridden plugin."""
        records = [record for name in dict.fromkeys((op, packet(op))) for record in self._by_op.get(name, ())]
        records = [record for record in records if target.matches(record.targets)]
        visitors = [record for record in records if isinstance(record, Visitor)]
        if overriding := {self.owner(visitor) for visitor in visitors if visitor.overrides}:
            overridden = set(map(self.owner, visitors)) - overriding
            records = [record for record in records if self.owner(record) not in overridden]
        return [record for record in records if isinstance(record, kind)]

    def limits(self, op: str, target: Target) -> list[str]:
        """The stated limits of an operator, in any of its overloads."""
        names = [name for name in self._by_op if name == op or name.startswith(f"{op}.")]
        return list(dict.fromkeys(check.limit for name in names for check in self.find(SupportCheck, name, target)))

    def visitor(self, op: str, target: Target) -> Visitor | None:
        return next(iter(self._claims(op, target)), None)

    def register_custom_operators(self) -> None:
        """Import the modules that define the plugins' operators in torch."""
        for module, name in self._imports.items():
            try:
                importlib.import_module(module)
            except (Exception, SystemExit) as error:
                self.broken[name] = f"importing {module}: {_cause(error)}"
                self._index()

    def _index(self) -> None:
        working = [(name, record) for name, given in self.given.items() if name not in self.broken for record in given]
        self.formats = [(name, record) for name, record in working if isinstance(record, Format)]
        ours_first = [record for name, record in sorted(working, key=lambda entry: not self.is_built_in(entry[0]))]
        self.importers = [record for record in reversed(ours_first) if isinstance(record, Importer)]
        self.boards = {record.name.lower(): record for record in ours_first if isinstance(record, BoardSpec)}
        self.translating = [record for record in ours_first if isinstance(record, Translation)]
        self._backends = [(name, record) for name, record in working if isinstance(record, Backend)]
        self._backends.sort(key=lambda entry: (not self.is_built_in(entry[0]), entry[0]))
        self.targets = [target for _, backend in self._backends for target in backend.targets]
        self.records = [(name, record) for name, record in working if isinstance(record, Record)]
        self.records.sort(key=lambda entry: (-entry[1].priority if isinstance(entry[1], Rewrite) else 0, entry[0]))
        self._owners = {id(record): name for name, record in working}
        self._by_op: dict[str, list[Record]] = defaultdict(list)
        for _, record in self.records:
            for op in record.ops:
                self._by_op[op].append(record)

    def _claims(self, op: str, target: Target) -> list[Visitor]:
        visitors = self.find(Visitor, op, target)
        visitors = [visitor for visitor in visitors if visitor.overrides] or visitors
        if len(set(map(self.owner, visitors))) == 1:  # A plugin may single out its own overloads.
            return [visitor for visitor in visitors if op in visitor.ops] or visitors
        return visitors

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        """The plugins to leave out, and why. A built-in one keeps its operator; of other rivals, none does."""
        yield from self._unknown_tags()
        claimed: dict[str, str] = {}
        for name, target in ((name, target) for name, backend in self._backends for target in backend.targets):
            if target.name.lower() in claimed:
                yield name, f"its target {target.name} is also that of the plugin {claimed[target.name.lower()]}"
            claimed.setdefault(target.name.lower(), name)
        forms = [replace(target, quantize=quantize) for target in self.targets for quantize in (False, True)]
        kinds = {(target.family, target.tags, target.quantised): target for target in forms}.values()
        shared = [op for op, records in self._by_op.items() if len(records) > 1 or op != packet(op)]
        for op, target in product(shared, kinds):
            if len(claims := self._claims(op, target)) > 1:
                owners = sorted(set(map(self.owner, claims)))
                for name in [name for name in owners if not self.is_built_in(name)] or owners:
                    rivals = " and ".join(other for other in owners if other != name)
                    remedy = "disable one" if claims[0].overrides else "set overrides=True on one, or disable one"
                    conflict = f"it conflicts with the plugin {rivals}, which also lowers {op}; {remedy}"
                    yield name, conflict if rivals else f"it has two visitors for {op}"

    def _unknown_tags(self) -> Iterator[tuple[str, str]]:
        known = {*targets.TAGS, *(tag for target in self.targets for tag in (target.family, *target.tags))}
        for name, record in self.records:
            if unknown := [tag for tag in record.targets if tag not in known]:
                yield name, f"{record.name} has the target {unknown[0]!r}; give a tuple of tags, such as (api.U85,)"


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, PluginError) else f"{type(error).__name__}: {text}"


def _records_of(name: str, plugin: object) -> list[Given]:
    if (written_for := getattr(plugin, "ARMPIPE_API", API_VERSION)) != API_VERSION:
        raise PluginError(f"it was written for API version {written_for!r}, and this armpipe has {API_VERSION}")
    manager = pluggy.PluginManager("armpipe")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin, name)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise PluginError("it implements no hook; mark each with @api.hookimpl")
    records: list[Given] = []
    for hook, kind in HOOKS.items():
        given = [record for result in getattr(manager.hook, hook)() for record in result]
        if not all(isinstance(record, kind) for record in given):
            raise PluginError(f"{hook} must return {' or '.join(each.__name__ for each in kind)} records")
        records += given
    for record in records:
        if isinstance(record, Record):
            _check(record)
    return records


def _check(record: Record) -> None:
    """Mistakes that would leave a record silently unused."""
    if not record.ops or not all(isinstance(op, str) and op.count(".") in (1, 2) for op in record.ops):
        raise PluginError(f'{record.name} is for {record.op!r}; name operators as in "aten.add" or "mylib.warp"')


@cache
def installed() -> Registry:
    """The plugins that entry points name, ours among them."""
    plugins: dict[str, object] = {}
    distributions: dict[str, Distribution] = {}
    broken = {}
    # Ours come first, so that they keep their names.
    for point in sorted(
        entry_points(group="armpipe"), key=lambda p: (not p.module.startswith("armpipe_plugins."), p.name, p.value)
    ):
        name = point.value if point.name in plugins or point.name in broken else point.name
        if point.dist:
            distributions[name] = point.dist
        try:
            plugins[name] = point.load()
        except (Exception, SystemExit) as error:
            broken[name] = _cause(error)
    return Registry(plugins, broken, distributions)
