"""A script that kills armpipe's processes once armpipe has ended, however that came about.

They cannot see to it themselves, as native code may hold Python's lock for minutes. Each line on standard input is
the id of a process that has started, or less than zero, of one that has ended. The input ends with armpipe.
"""

import os
import signal
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    running: set[int] = set()
    for number in map(int, sys.stdin):
        (running.add if number > 0 else running.discard)(abs(number))
    for number in running:
        try:  # noqa: SIM105 (contextlib would double the time that this script takes to start)
            os.kill(number, getattr(signal, "SIGKILL", signal.SIGTERM))
        except OSError:
            pass
