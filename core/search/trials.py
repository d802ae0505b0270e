"""Running the line for a plan, and remembering what each trial taught about placement."""

from contextlib import suppress
from dataclasses import replace

from ..config.plan import Plan
from ..errors import Rejected
from ..pipeline import Fidelity, Trial, evaluate
from ..runtime.module import Module
from ..runtime.preparing import lowered_method
from .moves import Move

_KEPT_DRAFTS = 2


class Trials:
    def __init__(self, module: Module) -> None:
        self.module, self.start = module, Plan(module.request.recipe)  # It gains the placement that is learnt.
        self.tuned: list[Trial] = []
        self._recent: list[tuple[Plan, Fidelity, Trial]] = []
        self._narrow: set[str] = set()  # Calls that the target refuses in 16 bits.

    def __call__(self, plan: Plan, fidelity: Fidelity) -> Trial:
        """A layer that a stage refuses is placed anew, and the line runs again."""
        while True:
            placed = self._placed(plan)
            known = (*self._recent, *((each.plan, Fidelity.TUNED, each) for each in self.tuned))
            for other, its, trial in known:
                if _without_ports(other) == _without_ports(placed) and fidelity in (its, Fidelity.DRAFT):
                    return trial
            try:
                with self.module.progress.trial():
                    trial = evaluate(self.module, self._with_ports(placed), fidelity)
            except Rejected as rejected:
                self.learn(placed, rejected)
                continue
            if fidelity is Fidelity.TUNED:
                self.tuned.append(trial)
            else:
                self._recent = [*self._recent[-_KEPT_DRAFTS:], (placed, fidelity, trial)]
            return trial

    def once(self, plan: Plan) -> Trial:
        """Tuned. A refusal fails this plan, and teaches nothing about others."""
        self.tuned.append(evaluate(self.module, plan, Fidelity.TUNED))
        return self.tuned[-1]

    def _placed(self, plan: Plan) -> Plan:
        for name, learnt in self.start.placements.items():
            plan = plan.with_placement(name, refused=learnt.refused, in_float=learnt.in_float, cheaper=learnt.cheaper)
        calls = plan.recipe.sections["calls"]
        narrow = {
            ("calls", name): {"activations": "int8", "weights": "int8"}
            if calls.get(name, {}).get("weights") == "int16"
            else {"activations": "int8"}
            for name in sorted(self._narrow)
            if plan.recipe != self.start.recipe
        }
        return Move(narrow).applied(plan)

    def _with_ports(self, plan: Plan) -> Plan:
        """Moving a call to the CPU for speed leaves the model's ports as they were."""
        for name in (name for name, own in plan.placements.items() if own.cheaper):
            unmoved = evaluate(self.module, plan.with_placement(name, cheaper={}), Fidelity.DRAFT).assemblies[name]
            plan = plan.with_placement(
                name, ports={"inputs": unmoved.manifest["inputs"], "outputs": unmoved.manifest["outputs"]}
            )
        return plan

    def learn(self, plan: Plan, rejected: Rejected) -> None:
        """A widened layer gets its 8 bits back. Another goes to the CPU, and if it is refused there, stays in float."""
        name, refused = (
            rejected.method or next(iter(self.module.programs)),
            {at: why for at, why in rejected.reasons.items() if at.op},
        )
        if self.tuned and _precisions(plan) != _precisions(self.start):  # No goal moves a layer off the target.
            if self._narrow >= (calls := {origin.name for origin in refused}):
                raise rejected
            self._narrow |= calls
            return
        placement = self.start.placement(name)
        on_cpu = set(placement.refused)
        with suppress(Rejected):
            on_cpu |= lowered_method(self.module, plan, name).reasons.keys()
        if refused.keys() <= placement.in_float:
            raise rejected
        new = {at: why for at, why in refused.items() if at not in on_cpu}
        self.start = self.start.with_placement(
            name, refused={**new, **placement.refused}, in_float=placement.in_float | (refused.keys() & on_cpu)
        )
        self.tuned.clear()


def _without_ports(plan: Plan) -> Plan:
    return replace(plan, placements={name: replace(own, ports={}) for name, own in plan.placements.items()})


def _precisions(plan: Plan) -> object:
    return plan.recipe.options.activations, plan.recipe.sections
