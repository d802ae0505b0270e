"""Moves that prune, factor and coarsen layers, in the order of what they save for their noise."""

from collections.abc import Callable, Mapping
from itertools import pairwise

from ..config.plan import Plan
from ..config.recipe import Settings
from ..pipeline import Trial, prepare
from ..quantise.config import Schemes
from ..runtime.module import Module
from ..runtime.preparing import compressors, lowered, optimised
from . import prices, techniques
from .moves import Move, Path, Place
from .techniques import STEP, Technique
from .widening import EXACT_WEIGHTS


def path(module: Module, before: Trial, quick: Callable[[Plan], Trial]) -> Path:
    """The back end prices each kind of technique on all layers at once."""
    start, has_int4 = before.plan, "int4" in module.request.target.features
    narrow = start.with_options(activations="int8", weight_loss_db=0.0)
    methods, fits = prepare(module, narrow), compressors(module, optimised(module, lowered(module, start)))
    encodings = {name: method.encodings for name, method in methods.items() if method.encodings}
    merged: dict[tuple[str, str], Technique] = {}
    for name, own in encodings.items():
        # Methods would each refit a layer that they share, and so stop sharing it.
        structure = None if methods[name].context.shares_weights else fits[name]
        for each in techniques.of(own, Schemes(start.recipe, methods[name].program), structure):
            if (first := merged.setdefault((each.call, each.setting), each)) is not each:
                first.noises = {value: noise + each.noises.get(value, 0) for value, noise in first.noises.items()}
    found = list(merged.values())

    def settings(choices: Mapping[Technique, object]) -> dict[Place, Settings]:
        made: dict[Place, Settings] = {}
        for each, value in choices.items():
            made["calls", each.call] = made.get(("calls", each.call), {}) | each.settings(value, has_int4)
        return made

    base = Move(settings({each: 1.0 for each in found if each.setting == STEP}), EXACT_WEIGHTS.options).applied(start)
    probed = {key: quick(Move(settings(own)).applied(base)).by_call for key, own in prices.probes(found).items()}
    steps = prices.Prices(list(encodings.values()), found, before.by_call, probed, before.costs["flash_bytes"]).path()
    changes = ({each: value for each, value in new.items() if old.get(each) != value} for old, new in pairwise(steps))
    return Path(base, [Move(settings(own), noise=sum(x.noises[value] for x, value in own.items())) for own in changes])
