"""Measure again, and write the tables of RESULTS.md.

python benchmarks/results.py FOLDER [vela] [executorch] [cortex-m]

FOLDER keeps the models between runs. Without a table's name, all are written.
"""

import re
import subprocess
import sys
from pathlib import Path

import beside_executorch
import beside_vela

HERE = Path(__file__).parent


def cortex_m(_: Path) -> list[str]:
    return subprocess.check_output([sys.executable, HERE / "instructions.py"], text=True).splitlines()


TABLES = {"vela": beside_vela.lines, "executorch": beside_executorch.lines, "cortex-m": cortex_m}

if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or TABLES:
        table = ""
        for line in TABLES[name](folder):
            print(line, flush=True)
            table += f"{line}\n"
        page = (HERE / "RESULTS.md").read_text(encoding="utf-8")
        page = re.sub(rf"(?<=<!-- measured: {name} -->\n).*?(?=<!-- end -->)", table, page, count=1, flags=re.DOTALL)
        (HERE / "RESULTS.md").write_text(page, encoding="utf-8")
