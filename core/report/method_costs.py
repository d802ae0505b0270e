"""The costs of a build that may have several methods."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .costs import Cost, by_module


def by_method_and_module(report: Mapping[str, Any], depth: int | None = None) -> list[Cost]:
    """Of several methods, each module is listed under its method's name, with its shares of that method."""
    if "methods" not in report:
        return by_module(report, depth)
    methods = report["methods"].items()
    return [replace(cost, name=f"{name}: {cost.name}") for name, own in methods for cost in by_module(own, depth)]
