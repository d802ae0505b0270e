"""The errors that armpipe raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager

from .ir.graph import Origin


class ArmpipeError(Exception):
    """A failure that the user can act on. The message names the cause and the remedy."""

    method: str | None = None  # The one that was being compiled or called.


class Declined(ArmpipeError):
    """An operator cannot be lowered for this target, so its layer stays on the CPU."""


class TosaError(Declined):
    """A TOSA operator was given operands that the specification, or the target's profile, forbids."""


class Undefined(ArmpipeError):
    """TOSA defines no result for an input."""


class PluginError(ArmpipeError):
    """A plugin broke its side of the API."""


class Rejected(ArmpipeError):
    """Layers that were lowered turn out not to suit the target. The search then places them on the CPU."""

    def __init__(self, reasons: dict[Origin, str]) -> None:
        super().__init__("; ".join(f"{origin}: {reason}" for origin, reason in reasons.items()))
        self.reasons = reasons


@contextmanager
def blamed_on(plugin: str, origin: Origin) -> Iterator[None]:
    """Turn a plugin's crash into an error that names the plugin and the layer."""
    try:
        yield
    except (ArmpipeError, MemoryError, OSError):
        raise
    except Exception as error:
        culprit = "armpipe" if plugin == "core" else f"the plugin {plugin}"
        raise PluginError(f"{culprit} failed on {origin}: {type(error).__name__}: {error}") from error
