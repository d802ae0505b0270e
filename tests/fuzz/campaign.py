"""Check a range of seeds, and print each failure as a script that has been shrunk."""

import argparse
import gc
import sys
import traceback
import warnings
from collections import Counter

import torch

from armpipe.runtime.clipping import ClippingWarning
from armpipe.runtime.methods import methods_of

from .checks import Fault, check
from .generator import generate, shrink
from .hop import check_hop, network
from .imported import check_imported
from .methods import check_methods
from .scripts import in_pytorch
from .settings import settings

_CHECKS = {"script": check, "methods": check_methods, "onnx": check_imported, "hop": check_hop}


def checked(script, form="script", **options):
    return _CHECKS[form](script, **options)


def failure(script, options):
    """The kind of failure and its description, or None and the outcome."""
    try:
        return None, checked(script, **options)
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


def run(seeds, **fixed):
    counts = Counter()
    for seed in seeds:
        script = generate(seed)
        options = settings(seed, script) | fixed
        is_hop = options.get("form") == "hop"
        script = network(seed) if is_hop else script
        kind, result = failure(script, options)
        counts.update(["graphs", options["target"].rpartition("-")[0], *["with state"] * ("kept(" in script)])
        if kind:
            counts["failures"] += 1
            script = script if is_hop else shrunk(script, options, kind)
            print(f"# seed {seed}, {options}\n{script}\n{failure(script, options)[1]}\n", flush=True)
        else:
            reports = methods_of(result.build.report).values()
            repairs = [each for report in reports for each in (report["verification"] or {}).get("repairs", [])]
            if repairs:
                print(f"# seed {seed}, {options} was repaired: {[(x['op'], x['remedy']) for x in repairs]}", flush=True)
            counts["repaired"] += bool(repairs)
            counts["with CPU work"] += bool(result.build.report["cpu_ops"])
            counts["with two methods"] += len(reports) > 1
            counts[result.form] += 1
            counts["on a board"] += "board" in options
            counts["as C"] += result.ran_as_c
            counts["with a sharp integer bound"] += result.is_sharp
        if counts["graphs"] % 250 == 0:
            print(f"# up to seed {seed}: {dict(counts)}", flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--c", action="store_true", help="run every quantised build's C, and not only some")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ClippingWarning)
    gc.freeze()  # Or each full collection walks all of torch.
    totals = run(range(arguments.first, arguments.first + arguments.count), **{"as_c": True} if arguments.c else {})
    print(dict(totals))
    sys.exit(bool(totals["failures"]))
