"""ONNX files, float or quantised"""

from collections.abc import Mapping
from pathlib import Path

from armpipe import api

from . import (
    attention,
    elementwise,
    indexing,
    layers,
    movement,
    norms,
    quantised,
    recurrent,
    reductions,
    resize,
    signals,
)

NAME = "ONNX"
BUILT_IN = ("If", "Loop", "Scan")


def read(path: Path) -> Mapping[str, api.FileMethod]:
    from .model import OnnxModel  # It needs onnx and ONNX Runtime, which are an extra.

    return {"model": OnnxModel.read(path)}


@api.hookimpl
def armpipe_importers() -> list[api.Importer | api.Translation]:
    importer = api.Importer(
        NAME,
        read,
        suffixes=(".onnx",),
        libraries=("onnx", "onnxruntime"),
        requirement="armpipe[onnx]",
        built_in=BUILT_IN,
    )
    modules = (
        attention,
        elementwise,
        indexing,
        layers,
        movement,
        norms,
        quantised,
        recurrent,
        reductions,
        resize,
        signals,
    )
    return [importer, *(api.Translation(NAME, op, function) for x in modules for op, function in x.TABLE.items())]
