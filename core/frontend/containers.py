"""Loading a .pt2 file whose inputs or outputs lie in classes that are not installed, such as transformers' outputs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._export.serde import serialize
from torch.utils import _pytree as pytree


@contextmanager
def unknown_containers_as_dicts() -> Iterator[None]:
    """Only the order and names of the tensors matter here, so a dict or a tuple can stand for any container."""

    def load(text: str) -> pytree.TreeSpec:
        protocol, tree = json.loads(text)
        return pytree.treespec_loads(json.dumps([protocol, _plain(tree)]))

    original = vars(serialize)["treespec_loads"]
    vars(serialize)["treespec_loads"] = load
    try:
        yield
    finally:
        vars(serialize)["treespec_loads"] = original


def _plain(tree: dict[str, Any]) -> dict[str, Any]:
    children = [_plain(child) for child in tree["children_spec"]]
    name = tree["context"] if tree["type"] == "collections.namedtuple" else tree["type"]
    if name is None or name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        return tree | {"children_spec": children}
    keys = tree["context"]
    keys = json.loads(keys) if isinstance(keys, str) and keys.startswith("[") else keys
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys  # A dataclass's fields.
    if isinstance(keys, list) and len(keys) == len(children):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}
