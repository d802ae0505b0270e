"""What can be compiled for. Back ends declare the targets; the core knows only TOSA's profiles."""

import difflib
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace

from ..errors import ArmpipeError

# Records in plugins choose their targets by tags. These are valid whichever back ends are installed.
U55, U65, U85 = "ethos-u55", "ethos-u65", "ethos-u85"
ETHOS_U, VGF, TOSA_1_0, TOSA_0_80 = "ethos-u", "vgf", "TOSA-1.0", "TOSA-0.80"
QUANTISED, FLOAT = "quantised", "float"
NO_GATHER = "no-gather"  # It looks up constant indices only.
TAGS = (U55, U65, U85, ETHOS_U, VGF, TOSA_1_0, TOSA_0_80, QUANTISED, FLOAT, NO_GATHER)

PROFILES = ("INT", "FP")
EXTENSIONS = ("int16", "int4", "bf16")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What the core asks of a target. The defaults are those of plain TOSA."""

    has_bool: bool = True  # Without it, truth values are int8, and comparisons and selections become arithmetic.
    matmul_bits: int = 16  # The widest operands of a product of two computed tensors.
    addend_shift: int = 14  # Of two int8 addends with unlike scales, the coarser is shifted left by this.
    compresses_weights: bool = False  # Weights are stored by their entropy, so coarser steps cost fewer bytes.
    skips_zeros: bool = False  # A layer runs faster if every four of its input channels hold two zero weights.
    channel_block: int = 4  # Channels are computed this many at a time, so they are pruned in such blocks.
    copies_to_reshape: bool = False  # A tensor that is read in two shapes is copied.
    joins_int16: bool = True  # Otherwise int16 tensors are joined as int32, as Arm's MLIR tools demand of TOSA 1.0.
    product_rows: int = 1  # A product reads its second operand again for each so many rows, however few there are.
    hand_over_cycles: int = 0  # What the CPU spends on each job beyond the first.
    pads_any_rank: bool = True  # Otherwise a tensor of over four axes is padded one axis at a time.


@dataclass(frozen=True)
class Target:
    """A device or a TOSA profile, and whether this compile quantises for it."""

    name: str
    family: str  # Its first tag.
    features: frozenset[str]  # Profiles and extensions, by their TOSA 1.0 names.
    _: KW_ONLY
    tags: tuple[str, ...] = ()
    macs: int = 0  # Multiply-accumulates a cycle; 0 for what is no NPU.
    capabilities: Capabilities = Capabilities()
    extensions: tuple[str, ...] = ()  # Those that a user may add to its name, each after a +.
    typical: bool = False  # Whether `list-ops` and `check-plugin` take it when they are given no target.
    quantize: bool = False  # Whether the user asked to quantise, though it has floats.

    @property
    def quantised(self) -> bool:
        return self.quantize or "FP" not in self.features

    @property
    def is_npu(self) -> bool:
        return self.macs > 0

    def matches(self, tags: tuple[str, ...]) -> bool:
        """Whether any of the tags describes this target. No tags at all mean every target."""
        return not tags or not {self.family, QUANTISED if self.quantised else FLOAT, *self.tags}.isdisjoint(tags)


def nearest_with(target: Target, features: frozenset[str]) -> str:
    """The name of the nearest TOSA target that also has `features`."""
    if target.family == TOSA_0_80:
        return f"{TOSA_0_80}+MI"
    return _tosa_name(target.features | features if target.family == TOSA_1_0 else features)


def _tosa_name(features: frozenset[str]) -> str:
    if features.isdisjoint(PROFILES):
        features |= {"FP" if "bf16" in features else "INT"}
    return "+".join([TOSA_1_0, *(feature for feature in (*PROFILES, *EXTENSIONS) if feature in features)])


def parse(text: str, known: Iterable[Target], quantize: bool = False) -> Target:
    """The target that `text` names, in any letter case and with the parts after each + in any order."""
    target = _identify(text.strip(), list(known))
    if quantize and "INT" not in target.features:
        remedy = _tosa_name(target.features | {"INT"})
        raise ArmpipeError(f"{target.name} has no integer profile to quantise for; use {remedy}")
    return replace(target, quantize=quantize)


def _identify(text: str, known: list[Target]) -> Target:
    head, *parts = text.lower().split("+")
    for target in known:
        own_head, *own_parts = target.name.lower().split("+")
        added = [extension for extension in target.extensions if extension.lower() in parts]
        if head == own_head and set(parts) == {*own_parts, *map(str.lower, added)}:
            return replace(target, name="+".join([target.name, *added]), features=target.features.union(added))
    names = {target.name.lower(): target.name for target in known}
    close = difflib.get_close_matches(text.lower(), names, n=1)
    hint = f"Did you mean {names[close[0]]}? " if close else ""
    listed = "; ".join([", ".join(names.values()), *extension_notes(known)])
    raise ArmpipeError(f"unknown target {text!r}. {hint}The targets are {listed}")


def extension_notes(known: Iterable[Target]) -> list[str]:
    families = {target.family: target.extensions for target in known if target.extensions}
    return [f"{family} also takes the extensions +{', +'.join(added)}" for family, added in families.items()]
