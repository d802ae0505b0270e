"""The plain tensors inside the tensor subclasses of a .pt2 file, read without making any of its objects.

Torch pickles such a weight, and the graph asks it for its inner tensors. In the checked copy those are weights.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from ..config import limits

Json = dict[str, Any]

_ACCESS = "torch.ops.export.access_subclass_inner_tensor.default"
_STORAGES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
}


class _Inert:
    """Stands for every class and function that the pickle names, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _tensor(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: object) -> Tensor:
    view = torch.as_strided(storage, size, stride, offset)
    limits.TENSOR.check("a weight", view.numel())
    return view


class _Reader(pickle.Unpickler):
    """Gives a subclass as the dict of its attributes. It imports nothing, and calls nothing that the file names."""

    def __init__(self, stored: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(stored))
        limits.MODEL_FILE.check("a weight", sum(info.file_size for info in self._zip.infolist()))
        self._members = {name.partition("/")[2]: name for name in self._zip.namelist()}
        super().__init__(io.BytesIO(self._zip.read(self._members["data.pkl"])))

    def find_class(self, module: str, name: str) -> Any:
        """Functions and classes are made afresh, since a pickle can set their attributes."""
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return name.removesuffix("Storage")
        known = {
            "torch._tensor._rebuild_from_type_v2": lambda _function, _type, _arguments, state: state,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _tensor(*arguments),
            "collections.OrderedDict": OrderedDict,
        }
        if (full := f"{module}.{name}") not in known and module.partition(".")[0] not in ("torch", "torchao"):
            raise pickle.UnpicklingError(full)
        return known.get(full) or type("Inert", (_Inert,), {})

    def persistent_load(self, pid: Any) -> Tensor:
        _, kind, key, *_ = pid
        return torch.frombuffer(bytearray(self._zip.read(self._members[f"data/{key}"])), dtype=_STORAGES[kind])


def unwrap(module: Json, config: Json, name: str, stored: bytes) -> dict[str, bytes] | None:
    """Edit the graph and the index of weights, and give the new weights' files. None if `name` is no such subclass."""
    graph, specs = module["graph"], module["signature"]["input_specs"]
    try:
        place, spec = next(
            (place, spec)
            for place, entry in enumerate(specs)
            for spec in entry.values()
            if name in (spec.get("parameter_name"), spec.get("buffer_name"))
        )
        attributes = {spec["arg"]["name"]: _Reader(stored).load()}
        if not isinstance(attributes[spec["arg"]["name"]], dict):
            return None
        for node in [node for node in graph["nodes"] if node["target"] == _ACCESS]:
            source, attribute = (argument["arg"] for argument in node["inputs"])
            if (source := source["as_tensor"]["name"]) in attributes:
                attributes[node["outputs"][0]["as_tensor"]["name"]] = attributes[source][attribute["as_string"]]
                graph["nodes"].remove(node)
    except Exception:
        return None
    tensors = {key: value for key, value in attributes.items() if type(value) is Tensor}
    if any(f"'name': '{key}'" in str(graph["nodes"]) for key in attributes.keys() - tensors.keys()):
        return None  # Some call reads it as a whole.
    del config[name]
    files, inputs = {}, []
    for key, tensor in tensors.items():
        path, tensor = f"weight_inner_{key}", tensor.contiguous()
        strides = [{"as_int": step} for step in tensor.stride()]
        meta = graph["tensor_values"][key] | {"strides": strides, "storage_offset": {"as_int": 0}}
        config[f"{name}_{key}"] = {"path_name": path, "is_param": False, "use_pickle": False, "tensor_meta": meta}
        files[path] = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        inputs.append({"buffer": {"arg": {"name": key}, "buffer_name": f"{name}_{key}", "persistent": True}})
    specs[place : place + 1] = inputs
    graph["inputs"][place : place + 1] = [{"as_tensor": {"name": key}} for key in tensors]
    return files
