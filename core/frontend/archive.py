"""The part of a .pt2 file that is plain data.

`torch.export.load` unpickles, loads compiled libraries, evaluates size expressions as Python, imports modules by
name, and pastes names into source that it runs. So torch never sees the user's file, only a checked copy of the
graph and the raw tensors.
"""

import ast
import importlib
import io
import json
import math
import re
import shutil
import zipfile
from functools import partial
from typing import IO, Any

import sympy
import torch
from torch.utils._sympy import functions

from ..config import limits
from ..errors import ArmpipeError
from . import subclasses
from .containers import plain_containers

_GRAPH, _EXAMPLES = "models/{}.json", "data/sample_inputs/{}.pt"
_HEADERS = ("archive_format", "archive_version", "byteorder", ".data/version")
_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor not_ lshift rshift"
_TARGET = re.compile(
    rf"torch\.ops(\.(?!__)\w+)\.\w+(\.(?!__)\w+)?|torch\._?sym_\w+|math\.[a-z]\w*"
    rf"|_operator\.(getitem|{'|'.join(_ARITHMETIC.split())})"
)
_WORD = re.compile(r"[\w.+-]*")
_PUNCTUATION = (ast.Expression, ast.Load, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple)


class NotAProgram(Exception):
    """The file is something else, which the message names."""


class Unsafe(Exception):
    """Loading what the message names could run code."""


def method_names(source: zipfile.ZipFile) -> list[str]:
    found = (re.fullmatch(r"[^/]*/models/(.+)\.json", name, re.DOTALL) for name in source.namelist())
    if not (names := list(dict.fromkeys(match[1] for match in found if match))):
        raise NotAProgram(_kind_of(source.namelist()))
    return names


def copy_plain_data(source: zipfile.ZipFile, method: str, file: IO[bytes]) -> None:
    """Write an archive that torch can load without running anything from it. It calls the method "model"."""
    members = {info.filename.partition("/")[2]: info for info in source.infolist()}
    limits.MODEL_FILE.check(source.filename, sum(info.file_size for info in members.values()))

    def parsed(name: str, **hooks: Any) -> Any:
        limits.GRAPH_FILE.check(source.filename, members[name].file_size)
        return json.loads(source.read(members[name]), **hooks)

    with zipfile.ZipFile(file, "w") as copy:
        program = parsed(_GRAPH.format(method), object_hook=partial(_checked, source.filename))
        copy.writestr(f"model/{_EXAMPLES.format('model')}", b"")  # They are a pickle, and the graph has their shapes.
        wanted = [name for name in _HEADERS if name in members]
        for kind in ("weights", "constants"):
            if (pickled := f"data/{kind}/{method}.pt") in members:  # As torch 2.8 wrote them.
                _require_only_tensors(content := source.read(members[pickled]))
                copy.writestr(f"model/data/{kind}/model.pt", content)
                continue
            index = parsed(f"data/{kind}/{method}_{kind}_config.json", object_hook=_on_cpu)
            for tensor, entry in list(index["config"].items()):
                info = members[path := f"data/{kind}/{entry['path_name']}"]
                if entry["use_pickle"] and kind == "weights":
                    files = subclasses.unwrap(program["graph_module"], index["config"], tensor, source.read(info))
                    if files is not None:
                        for file_name, content in files.items():
                            copy.writestr(f"model/data/weights/{file_name}", content)
                        continue
                wanted.append(path)
                _check_tensor(tensor, entry, info.file_size)
            copy.writestr(f"model/data/{kind}/model_{kind}_config.json", json.dumps(index))
        copy.writestr(f"model/{_GRAPH.format('model')}", text := json.dumps(program | {"guards_code": []}))
        if '"torch.ops.torchao.' in text:
            _define_torchao(source.filename)
        for name in dict.fromkeys(wanted):
            with source.open(members[name]) as data, copy.open(f"model/{name}", "w", force_zip64=True) as member:
                shutil.copyfileobj(data, member)


def plain_examples(source: zipfile.ZipFile, method: str) -> Any:
    """The example inputs, if they are only tensors in plain containers."""
    try:
        name = next(name for name in source.namelist() if name.partition("/")[2] == _EXAMPLES.format(method))
        args, kwargs = torch.load(io.BytesIO(source.read(name)), map_location="cpu", weights_only=True)
    except Exception:
        return None
    return (args, kwargs) if isinstance(args, tuple) and isinstance(kwargs, dict) else None


def _define_torchao(file_name: str | None) -> None:
    try:
        importlib.import_module("torchao.quantization")
    except ImportError:
        raise ArmpipeError(f"{file_name} uses operators of torchao: pip install 'armpipe[pt2e]'") from None


def _kind_of(names: list[str]) -> str:
    signs = {
        "/constants.pkl": "a TorchScript model",
        "/data.pkl": "from torch.save, such as a state dict or a checkpoint, which holds no graph",
        "/data/aotinductor/": "an AOTInductor package, which holds machine code and no graph",
        "serialized_exported_program.json": "in the format of torch 2.7 or older",
        ".npy": "an .npz file of arrays",
    }
    return next((kind for sign, kind in signs.items() if any(sign in name for name in names)), "another kind of zip")


def _require_only_tensors(pickle: bytes) -> None:
    try:
        torch.load(io.BytesIO(pickle), weights_only=True)
    except Exception:
        raise Unsafe("pickled objects that are not plain tensors") from None


def _check_tensor(name: str, entry: dict[str, Any], stored_bytes: int) -> None:
    if entry["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
        raise Unsafe(f"{name} as a pickled object, not a plain tensor")
    size = math.prod(size["as_int"] for size in entry["tensor_meta"]["sizes"])
    limits.TENSOR.check(name, size)
    if size and not stored_bytes:  # Torch would fill it with zeros.
        raise ArmpipeError(f"{name} was saved without its values; export the model with its real weights loaded")


def _on_cpu(entry: dict[str, Any]) -> dict[str, Any]:
    """A model that was exported on a GPU loads without one."""
    return {"type": "cpu", "index": None} if entry.keys() == {"type", "index"} else entry


def _checked(file_name: str | None, entry: dict[str, Any]) -> dict[str, Any]:
    """One JSON object of the graph."""
    limits.CALLS.check(file_name, len(entry.get("nodes", ())))
    if "higher_order" in str(entry.get("target")) and entry.get("outputs") == []:
        entry["outputs"] = [{"as_none": True}]  # A no_grad block that only writes state; torch could not load it.
    for key, value in entry.items():
        if key in ("in_spec", "out_spec"):
            entry[key] = plain_containers(value)
        elif key == "forward_arg_names":
            entry[key] = None
        elif isinstance(value, str) and not _is_plain(key, value):
            raise Unsafe(f"the {key} {value[:60]!r}")
    return _on_cpu(entry)


def _is_plain(key: str, text: str) -> bool:
    if key == "target":
        return bool(_TARGET.fullmatch(text))
    if key in ("name", "as_name"):
        return bool(_WORD.fullmatch(text))
    if key == "expr_str":
        return all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval"))))
    return not key.endswith("_name") or set(text).isdisjoint('"\r\n')


def _is_arithmetic(node: ast.AST) -> bool:
    """Whether this can be part of a size such as Mul(Integer(2), Symbol('s0', integer=True))."""
    if isinstance(node, ast.Call):
        name = getattr(node.func, "id", "")
        called = getattr(functions, name, None) or getattr(sympy, name, None)
        return isinstance(called, type) and issubclass(called, sympy.Basic)
    if isinstance(node, ast.Constant):  # Sympy evaluates strings too.
        return bool(re.fullmatch(r"\w+|[\d.e+-]+", str(node.value)))
    return isinstance(node, (*_PUNCTUATION, ast.Name, ast.operator, ast.unaryop, ast.cmpop))
