"""A worker's script for Vela, which can abort."""

import os
import sys

from ethosu.vela import vela


def answer(arguments: list[str], log: str) -> str:
    """Run Vela's command line, with all that it prints in the file `log`. Gives the error, if there is one."""
    before = os.dup(2)
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        return "Vela failed" if vela.main(arguments) else ""
    except (Exception, SystemExit) as failure:
        return str(failure) or type(failure).__name__
    finally:
        sys.stdout.flush()
        for stream in (1, 2):  # Windows cannot delete a file that is open.
            os.dup2(before, stream)
        os.close(before)
