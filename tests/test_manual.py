"""The manual is true to the code. Run this file with Python to write its generated references again."""

import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import typer

from armpipe.cli import app
from armpipe.config import limits
from armpipe.extension import catalogue, registry
from armpipe.report.summary import size

ROOT = Path(__file__).parent.parent
PAGES = [*sorted((ROOT / "docs").glob("*.md")), *sorted(ROOT.glob("*.md")), ROOT / "benchmarks" / "RESULTS.md"]
COMMANDS = typer.main.get_command(app).commands


def table(head, rows):
    lines = [head, ["---"] * len(head), *([str(cell).replace("|", "\\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines).replace("| --- ", "|---")


def commands():
    return table(["command", "job"], ([f"`{name}`", each.help.partition("\n")[0]] for name, each in COMMANDS.items()))


def flags():
    panels = defaultdict(list)
    for flag in COMMANDS["compile"].params[1:]:
        spelt = " ".join(filter(None, [", ".join([*flag.opts, *flag.secondary_opts]), flag.metavar]))
        panels[flag.rich_help_panel or "The model and the build"].append([f"`{spelt}`", flag.help])
    return "\n".join(f"### {name}\n\n{table(['flag', 'meaning'], rows)}" for name, rows in panels.items())


def job_limits():
    subjects = {"MODEL_FILE": "a model file", "GRAPH_FILE": "a `.pt2` file", "NPZ_FILE": "an `.npz` file"}
    subjects |= {"PIXELS": "a picture", "SOUND": "a recording"}
    found = {name: limit for name, limit in vars(limits).items() if isinstance(limit, limits.Limit)}
    return table(["in", "limit"], ([subjects.get(key, "a model"), f"{x.most:,} {x.unit}"] for key, x in found.items()))


def boards():
    rows = (
        [f"`{x.name}`", x.target, f"{x.npu_mhz:g}", size(x.sram.size), size((x.flash or x.dram).size), x.description]
        for _, x in sorted(registry.installed().boards.items())
    )
    return table(["`--board`", "NPU", "MHz", "SRAM", "for weights", "what it is"], rows)


def operators():
    names = defaultdict(list)
    for entry in catalogue.operators(registry.installed()):
        if (ROOT / "plugins" / entry["plugin"]).is_dir():
            names[entry["plugin"]].append(f"`{entry['op'].removeprefix('aten.')}`")
    return table(["plugin", "operators"], ([plugin, " ".join(ops)] for plugin, ops in sorted(names.items())))


REFERENCES = {"commands": commands, "flags": flags, "limits": job_limits, "boards": boards, "operators": operators}


def generated(text):
    def fresh(found):
        return f"{found[1]}{REFERENCES[found[2]]()}"

    return re.sub(r"(<!-- generated: (\w+) -->\n).*?(?=<!-- end -->)", fresh, text, flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_references_are_current_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == generated(text), "run: python tests/test_manual.py"
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (path, anchor)


def test_the_code_names_only_pages_that_exist():
    sources = (file for folder in ("core", "plugins") for file in (ROOT / folder).rglob("*.py"))
    named = {page for file in sources for page in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.skipif(not os.environ.get("CI") and not shutil.which("qemu-system-arm"), reason="needs QEMU")
def test_the_first_tutorial_ends_in_passing_c(tmp_path):
    text = (ROOT / "docs" / "first-model.md").read_text(encoding="utf-8")
    tools = "".join(f'{tool}() {{ "{sys.executable}" -m {tool} "$@"; }}\n' for tool in ("armpipe", "pip"))
    (tmp_path / "listen.c").write_text(*re.findall(r"```c\n(.*?)```", text, re.DOTALL))
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    script += "arm-none-eabi-gcc -mcpu=cortex-m55 -Wall -Werror -Iout -c listen.c"
    done = subprocess.run(["bash", "-ec", tools + script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"is `(.* passed)`", text)[1] in done.stdout.splitlines()


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(generated(page.read_text(encoding="utf-8")), encoding="utf-8")
