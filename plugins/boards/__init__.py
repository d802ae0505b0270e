"""Boards with an Ethos-U that people can buy, and Arm's reference systems"""

from pathlib import Path

from armpipe import api


@api.hookimpl
def armpipe_boards() -> list[api.BoardSpec]:
    return [api.BoardSpec.read(path) for path in sorted(Path(__file__).parent.glob("*.toml"))]
