"""The quantisation config: the scheme that a recipe gives each layer of one model."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from ..config.options import suggestion
from ..config.recipe import Recipe, Settings
from ..config.targets import Target, nearest_with
from ..errors import ArmpipeError
from ..frontend.program import Program
from ..ir.dtypes import DType
from ..ir.graph import Node, Origin, runs_on_cpu


@dataclass(frozen=True)
class Scheme:
    activations: DType  # What the layer reads and computes in.
    weights: DType
    per_channel: bool
    weight_step: float  # How many times coarser than their type allows.


class Schemes:
    """A setting for a call outranks one for its module, which outranks one for its operator.

    Among module patterns the later one wins. A pattern covers all that lies inside the modules that it matches.
    """

    def __init__(self, recipe: Recipe, program: Program) -> None:
        self.recipe, self.program = recipe, program
        self._sections = recipe.sections
        self._default = {key: getattr(recipe.options, key) for key in ("activations", "weights", "per_channel")}
        self._calls = [node for node in program.graph.nodes() if runs_on_cpu(node) or node.inputs]
        self.settings = cache(self._settings)
        self.calls_that_set = cache(self._calls_that_set)

    def __call__(self, origin: Origin) -> Scheme:
        settings = self.settings(origin)
        types = DType(settings["activations"]), DType(settings["weights"])
        return Scheme(*types, settings["per_channel"], settings.get("weight_step", 1.0))

    def sets(self, setting: str, origin: Origin) -> bool:
        """Whether the recipe has a setting for this layer, which then stays as it is."""
        tables = ((section, self._sections[section]) for section in ("operators", "modules", "calls"))
        return any(setting in own and _matches(s, key, origin) for s, table in tables for key, own in table.items())

    def _calls_that_set(self, setting: str) -> set[str]:
        return {node.origin.name for node in self._calls if self.sets(setting, node.origin)}

    def port(self, section: str, index: int) -> DType | None:
        """The type of one of the model's "inputs" or "outputs". None for the state that follows them."""
        names = self._port_names(section)
        if index >= len(names):
            return None
        return DType((self._default | self._sections[section].get(names[index], {}))["activations"])

    def kept_on_cpu(self) -> dict[Origin, str]:
        return {node.origin: "the recipe says so" for node in self._calls if self.settings(node.origin).get("cpu")}

    def pins(self) -> dict[Node, dict[str, Any]]:
        """The attributes of a PIN for each tensor of the program whose scale the recipe sets."""
        graph, users = self.program.graph, self.program.graph.users()
        pinned: list[tuple[Node, Settings]] = []
        for section, nodes in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            named = zip(self._port_names(section), nodes, strict=False)
            pinned += [(node, self._default | self._sections[section].get(name, {})) for name, node in named]
        for section in ("operators", "modules", "calls"):
            for key in (key for key, settings in self._sections[section].items() if "scale" in settings):
                inside = {node: None for node in self._calls if _matches(section, key, node.origin)}
                # Only what leaves a module is its output.
                ends = [n for n in inside if section != "modules" or n in graph.outputs or set(users[n]) - set(inside)]
                pinned += [(node, self.settings(node.origin) | self._sections[section][key]) for node in ends]
        return {node: _pin(node, settings) for node, settings in pinned if "scale" in settings and node.dtype.is_float}

    def check(self, target: Target) -> None:
        """Refuse keys that match nothing, and schemes that the target lacks."""
        origins = list(dict.fromkeys(node.origin for node in self._calls))
        known = {
            "operators": [origin.op for origin in origins],
            "modules": [path for origin in origins for path in _enclosing(origin.module)],
            "calls": [origin.name for origin in origins],
        }
        for section, table in self._sections.items():
            names = list(dict.fromkeys(known[section] if section in known else self._port_names(section)))
            for key in table:
                is_used = (
                    any(_matches(section, key, origin) for origin in origins) if section in known else key in names
                )
                if not is_used:
                    raise ArmpipeError(f'the recipe\'s [{section}."{key}"] matches nothing; {suggestion(key, names)}')
        everything = [self._default, *(settings for table in self._sections.values() for settings in table.values())]
        missing = {settings.get("activations") for settings in everything} - target.features
        missing |= {settings.get("weights") for settings in everything} - target.features - {"int16"}  # Two of int8.
        if target.quantised and (lacking := frozenset(name for name in ("int16", "int4") if name in missing)):
            raise ArmpipeError(
                f"{target.name} lacks {' and '.join(sorted(lacking))}; use {nearest_with(target, lacking)}"
            )

    def _port_names(self, section: str) -> list[str]:
        return self.program.input_names if section == "inputs" else self.program.output_names

    def _settings(self, origin: Origin) -> Settings:
        settings = dict(self._default)
        for section in ("operators", "modules"):
            for key, own in self._sections[section].items():
                settings |= own if _matches(section, key, origin) else {}
        return settings | self._sections["calls"].get(origin.name, {})


def _enclosing(module: str) -> list[str]:
    parts = module.split(".") if module else []
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _matches(section: str, key: str, origin: Origin) -> bool:
    if section == "modules":
        return any(path == key or fnmatchcase(path, key) for path in _enclosing(origin.module))
    if section == "operators":
        return any(fnmatchcase(name, key) for name in (origin.op, origin.op.partition(".")[2]))
    return origin.name == key


def _pin(node: Node, settings: Mapping[str, Any]) -> dict[str, Any]:
    dtype, zero_point = DType(settings["activations"]), settings.get("zero_point", 0)
    if dtype is DType.INT16 and zero_point:
        raise ArmpipeError(f"the recipe gives {node.origin} a zero point, which an int16 tensor cannot have")
    low, high = dtype.limits
    return {"scale": float(settings["scale"]), "zero_point": zero_point, "low": low, "high": high}
