"""How many bits each layer gets."""

from collections.abc import Callable
from dataclasses import dataclass

from ..ir.dtypes import DType
from ..ir.graph import Origin


@dataclass(frozen=True)
class Scheme:
    activations: DType = DType.INT8
    weights: DType = DType.INT8
    per_channel: bool = True


Schemes = Callable[[Origin], Scheme]
