"""Which of several rewrites is tried first: the one with the highest priority."""

from .records.operators import Record, Rewrite

CORE_PRIORITY = 750  # The core's rules share it, and go in the order of their lists.


def precedence(record: Record) -> tuple[int, str]:
    """A key to sort by.

    A record without a priority goes by its function's full name, as all did before there were priorities: ahead of
    the core's rules, between them and the built-in plugins', or after both.
    """
    if isinstance(record, Rewrite) and record.priority is not None:
        return -record.priority, ""
    name = record.name
    return -1000 if name < "armpipe." else -500 if name < "armpipe_plugins." else 0, name
