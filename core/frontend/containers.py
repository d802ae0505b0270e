"""Loading a .pt2 file whose inputs or outputs lie in classes that are not installed, such as transformers' outputs."""

import json
from typing import Any

from torch.utils import _pytree as pytree


def plain_containers(spec: str) -> str:
    """Only the order and names of the tensors matter here, so a dict or a tuple can stand for any container."""
    protocol, tree = json.loads(spec)
    return json.dumps([protocol, _plain(tree)])


def _plain(tree: dict[str, Any]) -> dict[str, Any]:
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children, keys = [_plain(child) for child in tree["children_spec"]], tree["context"]
    if tree["type"] == "collections.namedtuple":
        keys = list(getattr(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(keys), "_fields", ())) or None
    elif isinstance(keys, dict):
        keys = keys.get("dict_context")  # A defaultdict's.
    elif isinstance(keys, str) and keys.startswith("["):
        keys = json.loads(keys, object_hook=lambda member: str(member.get("name")))  # Torch would import an enum.
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys  # A dataclass's fields.
    if isinstance(keys, list) and len(keys) == len(children):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}
