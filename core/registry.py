"""Finding plugins, and looking up their records."""

import importlib
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import TypeVar

import pluggy

from . import hookspecs
from .errors import PluginError
from .records import Format, Record, Rewrite, SupportCheck, Visitor
from .targets import Target

AnyRecord = TypeVar("AnyRecord", bound=Record)
_HOOKS = {
    "armpipe_visitors": Visitor,
    "armpipe_rewrites": Rewrite,
    "armpipe_support_checks": SupportCheck,
    "armpipe_formats": Format,
}


def packet(op: str) -> str:
    """An operator's name without its overload."""
    return ".".join(op.split(".")[:2])


class Registry:
    """The records of a set of plugins. A plugin that fails to load is noted in `broken`, and the rest work."""

    def __init__(self, plugins: Mapping[str, object], broken: Mapping[str, str] | None = None) -> None:
        self.broken = dict(broken or {})
        self.records: list[tuple[str, Record]] = []
        self.formats: list[tuple[str, Format]] = []
        for name, plugin in plugins.items():
            try:
                given = _records_of(name, plugin)
                self.records += [(name, record) for record in given if isinstance(record, Record)]
                self.formats += [(name, record) for record in given if isinstance(record, Format)]
            except Exception as error:
                self.broken[name] = f"{type(error).__name__}: {error}"
        self.records.sort(key=lambda entry: (entry[1].name, entry[0]))
        self._owners = {id(record): name for name, record in self.records}
        self._by_op: dict[str, list[Record]] = defaultdict(list)
        for _, record in self.records:
            for op in record.ops:
                self._by_op[op].append(record)

    def owner(self, record: Record) -> str:
        return self._owners.get(id(record), "core")

    def of_kind(self, kind: type[AnyRecord], target: Target) -> list[AnyRecord]:
        return [record for _, record in self.records if isinstance(record, kind) and target.matches(record.targets)]

    def find(self, kind: type[AnyRecord], op: str, target: Target) -> list[AnyRecord]:
        """The records for an operator's overload, then those for all its overloads."""
        records = [record for name in dict.fromkeys((op, packet(op))) for record in self._by_op.get(name, ())]
        return [record for record in records if isinstance(record, kind) and target.matches(record.targets)]

    def visitor(self, op: str, target: Target) -> Visitor | None:
        visitors = self.find(Visitor, op, target)
        visitors = [visitor for visitor in visitors if visitor.overrides] or visitors
        if len({self.owner(visitor) for visitor in visitors}) == 1:  # A plugin may single out its own overloads.
            visitors = [visitor for visitor in visitors if op in visitor.ops] or visitors
        if len(visitors) > 1:
            owners = " and ".join(map(self.owner, visitors))
            raise PluginError(f"the plugins {owners} both lower {op} for {target.name}; one must set overrides=True")
        return visitors[0] if visitors else None

    def register_custom_operators(self) -> None:
        """Import the modules that define the plugins' operators in torch."""
        for name, record in self.records:
            if isinstance(record, Visitor) and record.imports:
                try:
                    importlib.import_module(record.imports)
                except Exception as error:
                    self.broken[name] = f"importing {record.imports}: {type(error).__name__}: {error}"


def _records_of(name: str, plugin: object) -> list[Record | Format]:
    manager = pluggy.PluginManager("armpipe")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin, name)
    manager.check_pending()
    records: list[Record | Format] = []
    for hook, kind in _HOOKS.items():
        given = [record for result in getattr(manager.hook, hook)() for record in result]
        if not all(isinstance(record, kind) for record in given):
            raise TypeError(f"{hook} must return {kind.__name__} records")
        records += given
    return records


@cache
def installed() -> Registry:
    """The plugins that entry points name, ours among them."""
    plugins: dict[str, object] = {}
    broken = {}
    for point in sorted(entry_points(group="armpipe"), key=lambda point: (point.name, point.value)):
        name = point.value if point.name in plugins else point.name
        try:
            plugins[name] = point.load()
        except Exception as error:
            broken[name] = f"{type(error).__name__}: {error}"
    return Registry(plugins, broken)
