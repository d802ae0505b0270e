"""Writing a new plugin's package. It works as written, so that its author starts from passing tests."""

import importlib
import keyword
import re
import shutil
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
import torch

from ..config.options import suggestion
from ..errors import ArmpipeError
from ..extension import registry
from ..extension.records.operators import Visitor
from ..extension.request import Request
from ..frontend import calls
from ..testing import checking, examples

_WORD = r"[A-Za-z_][A-Za-z0-9_]*"
_TYPES = {"Tensor": "api.Node", "number": "float", "Scalar": "float", "SymInt": "int", "ScalarType": "api.DType"}


def write_plugin(folder: Path, op: str, imports: str) -> list[Path]:
    name, module = folder.name, folder.name.replace("-", "_").lower()
    _check_name(name, module)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ArmpipeError(f"{folder} exists; choose a new folder")
    op = _spelled(op)
    facts = {"name": name, "module": module, "op": op, "short": op.split(".")[1], "api_version": registry.API_VERSION}
    facts |= _known(op, imports) if _is_registered(op, imports) else {"start": "custom", "imports": f"{module}.ops"}
    paths = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "plugin.py": f"src/{module}/__init__.py",
        "examples.py": f"src/{module}/examples.py",
        "test_plugin.py": "tests/test_plugin.py",
    } | ({"ops.py": f"src/{module}/ops.py"} if facts["start"] == "custom" else {})
    loader = jinja2.PackageLoader("armpipe", "cli/templates")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    texts = {folder / path: environment.get_template(f"{key}.jinja").render(facts) for key, path in paths.items()}
    is_new = not folder.exists()
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    return list(texts)


def _check_name(name: str, module: str) -> None:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name) or keyword.iskeyword(module):
        raise ArmpipeError(f"{name!r} cannot name a Python package; use letters, digits and -, as in my-warp")
    spec = find_spec(module)
    if name in registry.installed().distributions or any(distributions(name=name)) or (spec and spec.origin):
        raise ArmpipeError(f"a plugin, package or module called {name} is installed already; choose another name")


def _spelled(op: str) -> str:
    """ "lgamma", "torch.lgamma", "aten::lgamma" and "torch.ops.aten.lgamma" are all "aten.lgamma"."""
    name = re.sub(r"^(torch\.nn\.functional|torch|F)\.", "", op.strip().removeprefix("torch.ops.")).replace("::", ".")
    name = name if "." in name else f"aten.{name}"
    if not re.fullmatch(rf"{_WORD}(\.{_WORD}){{1,2}}", name) or any(map(keyword.iskeyword, name.split("."))):
        raise ArmpipeError(f"{op!r} is no operator's name; give one such as aten.lgamma or mylib.warp")
    if name.startswith("tosa."):
        raise ArmpipeError(f"{op} is TOSA; name the PyTorch operator, such as aten.lgamma, and add a Rewrite for TOSA")
    return name


def _is_registered(op: str, imports: str) -> bool:
    """Raises unless the operator is known, or is a custom one that the new plugin can define."""
    registry.installed().register_custom_operators()
    if imports:
        sys.path.append("")  # The module may lie in the working folder, and not be installed yet.
        try:
            importlib.import_module(imports)
        except Exception as error:
            raise ArmpipeError(f"cannot import {imports}: {type(error).__name__}: {error}") from error
    namespace, name, *overload = op.split(".")
    known = getattr(torch.ops, namespace)
    if hasattr(known, name):
        if overload and op not in (overloads := calls.overloads(registry.packet(op))):
            raise ArmpipeError(f"there is no overload {op}; {suggestion(op, overloads)}")
        return True
    if namespace in ("aten", "prims") or imports:
        names = [f"{namespace}.{other}" for other in known]
        raise ArmpipeError(f"{imports or 'torch'} defines no operator {op}; {suggestion(op, names)}")
    if overload not in ([], ["default"]):
        raise ArmpipeError(f"torch does not know {op}; name the module that defines it with --imports")
    return False


def _known(op: str, imports: str) -> dict[str, Any]:
    """The start for an operator that exists: a table if that is right, and else whatever armpipe does now."""
    overloads = [op] if op.count(".") == 2 else calls.overloads(op)
    pure = [name for name in overloads if not calls.overload(name)._schema.is_mutable]
    if not pure:
        raise ArmpipeError(f"{op} works in place; plugins see its ordinary form, so name that")
    overload, arguments = next(examples.guessed(op), (pure[0], ""))
    parameters = [parameter for parameter in calls.parameters(overload) if not keyword.iskeyword(parameter.name)]
    parameters = [parameter for parameter in parameters if parameter.name in calls.normalise(overload, (), {})]
    visitors = [record for _, record in registry.installed().records if isinstance(record, Visitor)]
    rivals = [visitor for visitor in visitors if {overload, registry.packet(op)} & set(visitor.ops)]
    facts = {
        "op": overload,
        "imports": imports or next((rival.imports for rival in rivals), ""),
        "arguments": arguments,
        "schema": str(calls.overload(overload)._schema),
        "builder": "builder" if any(parameter.name == "b" for parameter in parameters) else "b",
        "parameters": {parameter.name: _annotation(parameter.type) for parameter in parameters},
    }
    example = examples.from_source(overload, arguments) if arguments else None
    is_unary = torch.Tag.pointwise in calls.overload(overload).tags and [p.name for p in parameters] == ["x"]
    if example and is_unary and not rivals and examples.results_of(example, example.args)[0].is_floating_point():
        return facts | {"start": "table"}
    try:
        trial = checking.Case(example) if example else None
    except ArmpipeError:  # The guessed call cannot be exported.
        trial, facts["arguments"] = None, ""
    statuses = {
        target: trial.attempt(Request.of(target, None, {"effort": 0}, "model"))[0] if trial else checking.OK
        for target in (each.name for each in registry.installed().targets if each.typical)
    }
    declined = [target for target, status in statuses.items() if status not in (checking.OK, checking.FAILED)]
    sound = [target for target, status in statuses.items() if status != checking.FAILED]
    return facts | {
        "start": "override",
        "declined": True if len(declined) == len(statuses) else declined,
        "targets": sound if len(sound) < len(statuses) else None,
    }


def _annotation(schema_type: str) -> str:
    text = re.sub(r"Optional\[(.*?\]?)\]", r"\1 | None", schema_type).replace("List", "list")
    plain = ("list", "int", "float", "bool", "str", "None")
    return re.sub(_WORD, lambda word: word[0] if word[0] in plain else _TYPES.get(word[0], "object"), text)
