"""armpipe list-boards, and which of them a model fits."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ..config.boards import BoardSpec
from ..extension import registry
from ..report.summary import size
from .console import AsJson, print_json, print_table, warn


def list_boards(as_json: AsJson = False) -> None:
    """List the boards that --board can name.

    Example: armpipe list-boards
    """
    plugins = registry.installed()
    warn(f"the plugin {name} is broken and was left out: {cause}" for name, cause in plugins.broken.items())
    entries = list(map(_described, plugins.boards.values()))
    if as_json:
        print_json(entries)
        return
    rows = (
        [x["name"], x["target"], f"{x['npu_mhz']:g}", size(x["ram_bytes"]), size(x["flash_bytes"]), x["description"]]
        for x in entries
    )
    print_table(["board", "target", "MHz", "RAM", "flash", ""], rows)


def _described(board: BoardSpec) -> dict[str, Any]:
    facts = {key: getattr(board, key) for key in ("name", "description", "target", "cpu", "npu_mhz", "ram_bytes")}
    sources = dict.fromkeys(filter(None, (board.source, board.sram.source, board.weights.source)))
    return facts | {"cpu_mhz": board.cpu_mhz or board.npu_mhz, "flash_bytes": board.weights.size, "sources": [*sources]}


def fits(boards: list[BoardSpec], survey: Callable[[str, str], Mapping[str, Any]]) -> list[dict[str, Any]]:
    """`survey(target, optimise)` gives a report. One serves all NPUs of a family, whose sizes barely change memory."""
    plugins, surveyed = registry.installed(), cache(survey)
    typical = {target.family: target.name for target in plugins.targets if target.typical}
    verdicts = []
    for board in boards:
        target = typical.get(plugins.target(board.target).family, board.target)
        if (report := surveyed(target, "speed"))["ram_bytes"] > board.ram_bytes:
            report = surveyed(target, "size")
        needs = {key: report[key] for key in ("ram_bytes", "flash_bytes")}
        is_fit = needs["ram_bytes"] <= board.ram_bytes and needs["flash_bytes"] <= board.weights.size
        verdicts.append({"name": board.name, "fits": is_fit, **needs})
    return verdicts


def as_lines(verdicts: list[dict[str, Any]]) -> list[str]:
    fitting = ", ".join(each["name"] for each in verdicts if each["fits"])
    lines = [f"  fits        {fitting}"] * bool(fitting)
    return lines + [
        f"  too large   for {x['name']}: about {size(x['ram_bytes'])} RAM and {size(x['flash_bytes'])} flash"
        for x in verdicts
        if not x["fits"]
    ]
