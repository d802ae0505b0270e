"""A script that calls the function `answer` of another script, for one request after another.

Requests and answers are pickled, on standard input and output. It imports nothing of armpipe, which would take time.
"""

import os
import pickle
import runpy
import signal
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # No handler could run while native code holds Python's lock.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    answer = runpy.run_path(sys.argv[1])["answer"]
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            break
        answers.write(pickle.dumps(answer(*request)))
        answers.flush()
