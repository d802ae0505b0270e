"""Check a range of seeds, and print each failure as a script that has been shrunk."""

import argparse
import gc
import random
import sys
import traceback
from collections import Counter

import torch

from helpers import FP, U55, U85

from .checks import Fault, check
from .generator import generate, shrink
from .scripts import in_pytorch

TARGETS = (FP, U55, U85)


def settings(seed):
    """The target and the options that a seed is compiled with."""
    target, choose = TARGETS[seed % len(TARGETS)], random.Random(seed).random
    if target == FP:
        return {"target": target}
    options = {"effort": int(choose() < 0.03), "activations": "int16" if choose() < 0.2 else "int8"}
    options |= {"per_channel": choose() > 0.05, "io_layout": "nhwc" if choose() < 0.1 else "model"}
    return {"target": target, **options}


def failure(script, options):
    """The kind of failure and its description, or None and the outcome."""
    try:
        return None, check(script, **options)
    except Fault as fault:
        return fault.kind, str(fault)
    except Exception as error:
        return f"{type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}", traceback.format_exc(
            -2
        )


def shrunk(script, options, kind):
    def still_fails(candidate):
        try:
            is_defined = all(x.isfinite().all() for x in in_pytorch(candidate)[1])
        except (RuntimeError, IndexError):
            return False
        return is_defined and failure(candidate, options)[0] == kind

    return shrink(script, still_fails)


def run(seeds):
    counts = Counter()
    for seed in seeds:
        script, options = generate(seed), settings(seed)
        kind, result = failure(script, options)
        counts.update(["graphs", options["target"]])
        if kind:
            counts["failures"] += 1
            script = shrunk(script, options, kind)
            print(f"# seed {seed}, {options}\n{script}\n{failure(script, options)[1]}\n", flush=True)
        else:
            counts["with CPU work"] += bool(result.build.report["cpu_ops"])
            counts["with a sharp integer bound"] += result.is_sharp
        if counts["graphs"] % 250 == 0:
            print(f"# up to seed {seed}: {dict(counts)}", flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # Or each full collection walks all of torch.
    totals = run(range(arguments.first, arguments.first + arguments.count))
    print(dict(totals))
    sys.exit(bool(totals["failures"]))
