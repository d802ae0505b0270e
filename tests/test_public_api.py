"""What the manual shows is a promise to users and plugins. Each line of fixtures/public_api.txt is one.

Add a line when the manual shows something new. Remove one only with an upgrade step in the changelog.
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import typer

from armpipe import hookspecs
from armpipe.cli import app
from armpipe.config.options import Options

PROMISES = Path(__file__).parent / "fixtures" / "public_api.txt"
MODULES = ("armpipe", "armpipe.api", "armpipe.testing", "armpipe.pt2e", "armpipe.language")


def parameters(path, function):
    """A line for each, so that a new one is an addition. A required one is also named in the function's own line."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in given if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{path}({', '.join(required)})"
    for position, p in enumerate(given):
        if p.name not in required:
            is_plain = isinstance(p.default, int | float | str | None)
            name = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(
                p.kind
            ) or f"{p.name}={p.default if is_plain else '...'}"
            yield f"{path}: {name}" + (f" at {position}" if p.kind is p.POSITIONAL_OR_KEYWORD else "")


def members(path, value):
    if inspect.isroutine(value):
        yield from parameters(path, value)
    elif not inspect.isclass(value) or not value.__module__.startswith("armpipe"):
        yield path
    elif issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name}" for member in value)
    else:
        ours = [vars(base) for base in value.__mro__ if base.__module__.startswith("armpipe")]
        yield from parameters(path, value) if any("__init__" in own for own in ours) else [path]
        if dataclasses.is_dataclass(value):
            yield from (f"{path}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")
        for name in {name for own in ours for name in own if name[0] != "_" or name == "__call__"}:
            member = getattr(value, name)
            yield from parameters(f"{path}.{name}", member) if inspect.isroutine(member) else [f"{path}.{name}"]


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"hook {name}" for name in vars(hookspecs) if name.startswith("armpipe_"))
    yield from (f"option {field.name}" for field in dataclasses.fields(Options))
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield f"$ armpipe {name}".strip()
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield " ".join(filter(None, ["$ armpipe", name, flag, "(required)" * parameter.required]))


def test_no_promise_is_broken():
    assert sorted(set(PROMISES.read_text().splitlines()) - set(surface())) == []
