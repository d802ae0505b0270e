"""Where the commands write: results to standard output, all else to standard error. Users' text is never markup."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from ..config.progress import Progress
from ..extension import registry

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]

_LONG_SECONDS = 10.0
_UNWRAPPED = 10_000  # Columns.


def target_names() -> list[str]:
    return [target.name for target in registry.installed().targets]


def board_names() -> list[str]:
    return list(registry.installed().boards)


def results() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def diagnostics() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def warn(notices: Iterable[str]) -> None:
    for notice in notices:
        diagnostics().print(f"warning: {notice}", style="yellow")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> None:
    """The first `numbers` columns are set to the right. A row is one line, however narrow the terminal."""
    columns = (Column(text, justify="right" if index < numbers else "left") for index, text in enumerate(headings))
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False, width=_UNWRAPPED, color_system=None)
    with console.capture() as captured:
        console.print(table)
    results().print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress(quiet: bool) -> Iterator[Progress]:
    """A spinner on a terminal. In a log, a line for each stage once the work has grown long."""
    console, began = diagnostics(), time.monotonic()
    if console.is_terminal and not quiet:
        with console.status("starting") as status:
            yield Progress(status.update)
        return
    shown: set[str] = set()

    def show(doing: str) -> None:
        if not quiet and time.monotonic() - began > _LONG_SECONDS and doing not in shown:
            shown.add(doing)
            console.print(f"{doing} ...")

    yield Progress(show)
