"""Where the commands write. Users' text is never read as markup."""

from rich.console import Console


def results() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def diagnostics() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
