"""A FlatBuffer from nested values."""

from typing import Any

import flatbuffers
import numpy as np

ALIGNMENT = 16  # Of bytes, as the NPU needs them.


def write_flatbuffer(root: dict[int, Any], identifier: bytes, builder: Any = None) -> bytes:
    """A table is a dict from a field's position in the schema to its value: a NumPy scalar, a string, a NumPy vector,
    bytes, a table, or a list of tables or strings. An int is the offset of something that `builder` holds already.
    """
    builder = builder or flatbuffers.Builder()
    builder.Finish(_add(builder, root), identifier)
    return bytes(builder.Output())


def _add(builder: Any, value: Any) -> Any:
    match value:
        case int():
            return value
        case str():
            return builder.CreateSharedString(value)
        case bytes():
            builder.Prep(ALIGNMENT, len(value))
            return builder.CreateByteVector(value)
        case np.ndarray():
            return builder.CreateNumpyVector(value)
        case list():
            items = [_add(builder, item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
    children = {slot: _add(builder, field) for slot, field in value.items() if not isinstance(field, np.generic)}
    builder.StartObject(max(value, default=-1) + 1)
    for slot, field in value.items():
        if slot in children:
            builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
        else:
            getattr(builder, f"Prepend{field.dtype.name.capitalize()}Slot")(slot, field.item(), None)
    return builder.EndObject()
