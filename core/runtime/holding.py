"""Keeping some samples from calibration, so that the self-check meets data that nothing was fitted to."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..data.holdout import peaks
from .methods import Call
from .selfcheck import Calls, SelfCheck

_SHARE, _FEWEST, _MOST = 8, 4, 64  # One sample in so many is held out, and so many if that leaves three quarters.
_LATE = 8  # Calls.
_SETS_THE_RANGE = 1.5  # A sample that is so much louder than all others was put there to be calibrated on.


def hold_out(check: SelfCheck) -> None:
    """At random, and whole sessions or recordings at a time where there are several."""
    for group in [check.methods] if check.has_state else ({name: calls} for name, calls in check.methods.items()):
        name, first = next(iter(group.items()))
        known = {
            (name, index) for name, calls in group.items() for index in calls.distinct if index not in calls.made_up
        }
        whole = check.sessions if check.has_state else [[(name, at) for at in each] for each in first.data.recordings]
        held = _chosen(
            group, [[call for call in each if call in known] for each in whole], 0.5 if len(group) > 1 else 0.34
        )
        if not held and len(group) == 1:
            held = _chosen(group, [[call] for call in sorted(known)], 0.5)
        for name, calls in group.items():
            calls.held = sorted({*calls.unseen, *_late(check, name), *(at for called, at in held if called == name)})


def _late(check: SelfCheck, name: str) -> list[int]:
    """A few calls near the end of a long run that was made up, by when the errors of state have gathered."""
    made_up = check.methods[name].made_up
    runs = ([at for _, at in session] for session in check.sessions if session and session[0][1] in made_up)
    run = max(runs, key=len, default=[])
    return run[-_LATE * _SHARE :: _SHARE] if len(run) > 2 * _LATE * _SHARE else []


def _chosen(methods: Mapping[str, Calls], units: Sequence[Sequence[Call]], most: float) -> list[Call]:
    """Some units that together have every method, and are at most this share. The rest have them all too."""
    counts = {name: sum(called == name for unit in units for called, _ in unit) for name in methods}
    wanted = {
        name: min(max(count // _SHARE, min(count // 4, _FEWEST), 1), max(methods[name].affordable, _FEWEST), _MOST)
        for name, count in counts.items()
    }
    loudness = {name: peaks(calls.data.samples, len(calls.data)) for name, calls in methods.items()}
    held: list[Call] = []
    for at in np.random.default_rng(0).permutation(len(units)):
        own = {name: [index for called, index in (*held, *units[at]) if called == name] for name in methods}
        lacking = [name for name in methods if sum(called == name for called, _ in held) < wanted[name]]
        if not lacking:
            break
        is_small = all(len(own[name]) <= most * counts[name] for name in methods)
        if is_small and any(called in lacking for called, _ in units[at]):
            ends = (
                (loudness[name][own[name]], np.delete(loudness[name], own[name], 0)) for name in methods if own[name]
            )
            held += units[at] if all((x.max(0) <= _SETS_THE_RANGE * rest.max(0)).all() for x, rest in ends) else ()
    return held if {name for name, _ in held} == methods.keys() else []
