"""Testing a plugin from a few example calls."""

from collections.abc import Iterable

from .checking import FAILED, Outcome, check
from .examples import Example

__all__ = ["Example", "Outcome", "check_plugin"]


def check_plugin(
    plugin: str | object,
    examples: Iterable[Example] | None = None,
    *,
    targets: Iterable[str] | None = None,
    vary: bool = True,
) -> list[Outcome]:
    """Hold a plugin, installed or an object, against PyTorch, the TOSA validator and Vela.

    Without `targets`, one of each kind that the plugin claims. With `vary`, calls near the examples are tried too:
    the plugin must get them right or decline them itself. Raises `AssertionError` with every failure.
    """
    outcomes = check(plugin, examples, targets, vary)
    if failures := [outcome for outcome in outcomes if outcome.status == FAILED]:
        raise AssertionError("\n".join(f"{each.call} on {each.target}: {each.detail}" for each in failures))
    return outcomes
