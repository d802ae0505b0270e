"""Which rewrite wins where several apply."""

import hashlib
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fuzz.checks import build_of
from fuzz.generator import generate
from fuzz.settings import settings
from torch import nn

from armpipe import api
from armpipe.extension import registry
from armpipe.extension.records.operators import Record
from helpers import FP, U55, Function, compiled, normal


def test_first_party_rivals_state_their_order():
    rewrites = [entry for entry in registry.installed().records if isinstance(entry[1], api.Rewrite)]
    ours = [(name, rule) for name, rule in rewrites if registry.installed().is_built_in(name)]
    rivals = [
        (first, second)
        for first, second in combinations(ours, 2)
        if set(first[1].ops) & set(second[1].ops) and first[1].final == second[1].final
    ]
    assert len(rivals) > 30
    for (plugin, rule), (other_plugin, other) in rivals:
        assert 500 not in (rule.priority, other.priority), (rule.name, other.name)
        assert plugin == other_plugin or rule.priority != other.priority, (rule.name, other.name)


def streams():
    torch.manual_seed(0)
    model = Function(lambda f, x: F.avg_pool2d(F.pad(f(F.pad(x, (1, 1, 1, 1))), (1, 1)), 2, 4), nn.Conv2d(3, 8, 5, 4))
    builds = [compiled(model, normal(1, 3, 30, 30, samples=4), target=U55)]
    builds += [build_of(generate(seed), **settings(seed, generate(seed)))[0] for seed in range(9)]
    return [{name: data for name, data in build.files.items() if name.startswith("partition")} for build in builds]


def test_names_of_first_party_rewrites_do_not_matter(monkeypatch):
    before, name, installed = streams(), Record.name.fget, registry.installed()
    monkeypatch.setattr(Record, "name", property(lambda self: hashlib.sha256(name(self).encode()).hexdigest()))
    renamed = registry.Registry(installed.plugins, installed.broken, installed.distributions)
    monkeypatch.setattr(registry, "installed", lambda: renamed)
    assert streams() == before


def sees_padding(module, **keywords):
    """Whether a plugin's rewrite of a convolution comes before the built-in one that folds its padding."""
    seen = []

    def watch(b, conv):
        seen.append(conv.inputs[0].op == "tosa.PAD")

    watch.__module__ = module
    plugin = SimpleNamespace(armpipe_rewrites=api.hookimpl(lambda: [api.Rewrite("tosa.CONV2D", watch, **keywords)]))
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(2, 2, 3))
    compiled(model, normal(1, 2, 4, 4), target=FP, plugins=[plugin])
    return any(seen)


@pytest.mark.parametrize("module", ["acme", "zebra"])
def test_a_plugin_that_states_no_priority_has_the_same_place_whatever_its_name(module):
    assert sees_padding(module) == sees_padding("acme", priority=500)


@pytest.mark.parametrize(("module", "priority", "is_first"), [("acme", 0, False), ("zebra", 1000, True)])
def test_a_priority_outranks_the_name(module, priority, is_first):
    assert sees_padding(module, priority=priority) == is_first
