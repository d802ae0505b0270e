"""TensorFlow Lite files, float or quantised"""

from collections.abc import Mapping
from pathlib import Path

from armpipe import api

from . import layers, movement, operators, recurrent
from .walking import BUILT_IN

NAME = "TFLite"


def read(path: Path) -> Mapping[str, api.FileMethod]:
    from .methods import methods_of  # It needs LiteRT, which is an extra.

    return methods_of(path)


@api.hookimpl
def armpipe_importers() -> list[api.Importer | api.Translation]:
    importer = api.Importer(
        NAME,
        read,
        suffixes=(".tflite", ".lite"),
        signature=b"....TFL3",
        libraries=("ai_edge_litert",),
        requirement="armpipe[tflite]",
        channels_last=True,
        built_in=BUILT_IN,
    )
    table = operators.TABLE | movement.TABLE | layers.TABLE | recurrent.TABLE
    return [importer, *(api.Translation(NAME, op, function) for op, function in table.items())]
