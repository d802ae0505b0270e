"""What can be compiled for."""

import difflib
from dataclasses import dataclass

from .errors import ArmpipeError

# Records in plugins choose their targets by these tags.
U55, U65, U85 = "ethos-u55", "ethos-u65", "ethos-u85"
ETHOS_U, VGF, TOSA_1_0, TOSA_0_80 = "ethos-u", "vgf", "TOSA-1.0", "TOSA-0.80"
QUANTISED, FLOAT = "quantised", "float"

MAC_COUNTS = {U55: (32, 64, 128, 256), U65: (256, 512), U85: (128, 256, 512, 1024, 2048)}
PROFILES = ("INT", "FP")
EXTENSIONS = ("int16", "int4", "bf16")
_PROFILES_0_80 = {"BI": {"INT", "int16", "int4"}, "MI": {"INT", "FP", *EXTENSIONS}}


@dataclass(frozen=True)
class Target:
    """An NPU or a TOSA profile, and whether this compile quantises for it."""

    name: str
    family: str
    features: frozenset[str]  # Profiles and extensions, by their TOSA 1.0 names.
    quantised: bool

    @property
    def is_npu(self) -> bool:
        return self.family in MAC_COUNTS

    @property
    def macs(self) -> int:
        """Multiply-accumulates a cycle; 0 for what is no NPU."""
        return int(self.name.rpartition("-")[2]) if self.is_npu else 0

    def matches(self, tags: tuple[str, ...]) -> bool:
        """Whether any of the tags describes this target. No tags at all mean every target."""
        own = {self.family, QUANTISED if self.quantised else FLOAT, ETHOS_U if self.is_npu else self.family}
        return not tags or not own.isdisjoint(tags)

    def name_with(self, features: frozenset[str]) -> str:
        """The name of the nearest target that also has `features`."""
        if self.family == TOSA_0_80:
            return f"{TOSA_0_80}+MI"
        return _tosa_name(features if self.is_npu or self.family == VGF else self.features | features)


def _tosa_name(features: frozenset[str]) -> str:
    if features.isdisjoint(PROFILES):
        features |= {"FP" if "bf16" in features else "INT"}
    return "+".join([TOSA_1_0, *(feature for feature in (*PROFILES, *EXTENSIONS) if feature in features)])


def names() -> list[str]:
    """Every target, leaving out the extensions that TOSA 1.0 may add."""
    npus = [f"{family}-{macs}" for family, counts in MAC_COUNTS.items() for macs in counts]
    tosa = [f"{TOSA_1_0}+{profile}" for profile in ("INT", "FP", "INT+FP")]
    return [*npus, *tosa, *(f"{TOSA_0_80}+{profile}" for profile in _PROFILES_0_80), VGF]


def describe(name: str) -> dict[str, object]:
    """What `list-targets` shows of a target."""
    target = parse(name)
    quantises = "always" if target.quantised else "with --quantize" if "INT" in target.features else "never"
    outputs = {VGF: "TOSA 1.0 and VGF", TOSA_0_80: "TOSA 0.80", TOSA_1_0: "TOSA 1.0"}
    return {
        "name": name,
        "macs": target.macs or None,
        "features": [feature for feature in (*PROFILES, *EXTENSIONS) if feature in target.features],
        "quantises": quantises,
        "output": outputs.get(target.family, "TOSA 1.0 and a command stream"),
    }


def parse(text: str, quantize: bool = False) -> Target:
    """The target that `text` names, in any letter case."""
    name, family, features = _identify(text.strip())
    if quantize and "INT" not in features:
        raise ArmpipeError(f"{name} has no integer profile to quantise for; use {_tosa_name(features | {'INT'})}")
    return Target(name, family, features, quantised=quantize or "FP" not in features)


def _identify(text: str) -> tuple[str, str, frozenset[str]]:
    known = {name.lower(): name for name in names()}
    name = known.get(text.lower(), "")
    if name.startswith(ETHOS_U):
        return name, name.rpartition("-")[0], frozenset({"INT", "int16", "int4"})
    if name == VGF:
        return name, VGF, frozenset({*PROFILES, "int16"})
    if name.startswith(TOSA_0_80):
        return name, TOSA_0_80, frozenset(_PROFILES_0_80[name[-2:]])
    version, *parts = text.lower().split("+")
    spelling = {feature.lower(): feature for feature in (*PROFILES, *EXTENSIONS)}
    if version == TOSA_1_0.lower() and set(parts) <= spelling.keys() and {"int", "fp"} & set(parts):
        features = frozenset(spelling[part] for part in parts)
        return _tosa_name(features), TOSA_1_0, features
    close = difflib.get_close_matches(text.lower(), known, n=1)
    hint = f"Did you mean {known[close[0]]}? " if close else ""
    raise ArmpipeError(
        f"unknown target {text!r}. {hint}The targets are {', '.join(known.values())}; "
        f"{TOSA_1_0} also takes the extensions +{', +'.join(EXTENSIONS)}"
    )
