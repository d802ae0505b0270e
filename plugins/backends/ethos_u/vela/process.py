"""The processes in which Vela runs."""

import os
from pathlib import Path

from armpipe import api

TIME_LIMIT = "ARMPIPE_VELA_SECONDS"  # For one run.
_SECONDS = 900  # Some fifty times what the largest benchmark takes.
AT_ONCE = min(os.cpu_count() or 1, 8)  # No round of the search has more runs, and each holds a model in memory.


class VelaError(api.ArmpipeError):
    """Vela refused a graph, or crashed on it."""


class CacheOverflow(VelaError):
    """Vela's schedule needs more SRAM than the board has."""


WORKERS = api.Workers(Path(__file__).with_name("worker.py"))


def start() -> None:
    """Vela then loads while torch does."""
    WORKERS.start(min(AT_ONCE, 2))


def _seconds() -> int:
    given = os.environ.get(TIME_LIMIT, "").strip() or str(_SECONDS)
    if not given.isdecimal() or not 0 < int(given) < 1 << 31:
        raise api.ArmpipeError(f"{TIME_LIMIT} must be a whole number of seconds above zero, not {given!r}")
    return int(given)


def call(arguments: list[str], log: Path) -> None:
    """Run Vela's command line. Several threads may call this at once."""
    seconds, said = _seconds(), ""
    try:
        error = WORKERS.ask(arguments, str(log), seconds=seconds)
    except TimeoutError:  # No VelaError: a search that went on would depend on the clock.
        raise api.ArmpipeError(
            f"Vela did not finish in {seconds} seconds; give --effort 0, compile a smaller model, "
            f"or set {TIME_LIMIT} to allow more"
        ) from None
    except api.WorkerEnded as end:
        error, said = f"Vela crashed with status {end.status}", end.printed
    if error:
        printed = log.read_text(errors="replace") if log.exists() else said
        message = " ".join(f"{error} {printed[-300:]}".split())
        raise (CacheOverflow if "Failed to allocate" in error + printed else VelaError)(message)
