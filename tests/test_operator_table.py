"""The table in docs/operators.md is made from the plugins. Run this file with Python to make it again."""

from collections import defaultdict
from pathlib import Path

from armpipe.extension import catalogue, registry

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "operators.md"
HEAD = "| plugin | operators | limits |\n|---|---|---|\n"


def limits_of(entry):
    """Each limit, with the targets that have it unless all do."""
    targets = defaultdict(list)
    for target, support in entry["targets"].items():
        for limit in support["limits"]:
            targets[limit].append(target.rpartition("-")[0] if target.startswith("ethos") else target)
    everywhere = len(entry["targets"])
    return [limit if len(on) == everywhere else f"{limit} ({', '.join(on)})" for limit, on in targets.items()]


def table():
    rows = defaultdict(list)
    for entry in catalogue.operators(registry.installed()):
        if (ROOT / "plugins" / entry["plugin"]).is_dir():
            rows[entry["plugin"], " ".join(limits_of(entry))].append(f"`{entry['op'].removeprefix('aten.')}`")
    return HEAD + "".join(
        f"| {plugin} | {' '.join(ops)} | {limit} |\n" for (plugin, limit), ops in sorted(rows.items())
    )


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(HEAD)[0] + table()


def test_the_table_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "run: python tests/test_operator_table.py"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
