"""Finding out whether a .pt2 file fails to load for want of a custom operator. Torch only logs that."""

import os
import re
import zipfile

import torch

_OPERATOR = re.compile(r'"torch\.ops\.(\w+)\.(\w+)\.\w+"')


def unknown_operators(path: str | os.PathLike[str]) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            text = "".join(archive.read(name).decode() for name in archive.namelist() if name.endswith("/model.json"))
    except Exception:  # The file is damaged, which its loader has said.
        return []
    used = set(_OPERATOR.findall(text))
    return sorted(f"{space}.{name}" for space, name in used if not hasattr(getattr(torch.ops, space), name))
