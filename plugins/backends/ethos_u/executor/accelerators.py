"""What sets the accelerators apart for a stream. The figures are from the configuration tables of Vela 5.2.0."""

from dataclasses import dataclass

from .errors import StreamError

TABLE_BYTES = 2048  # Look-up tables take the end of the internal memory.


@dataclass(frozen=True)
class Configuration:
    family: str
    macs: int
    internal_bytes: int  # What DMA can address inside the NPU.
    weight_streams: int = 1

    @property
    def name(self) -> str:
        return f"ethos-{self.family}-{self.macs}"

    @property
    def transfers(self) -> int:
        """How many can be under way at once."""
        return 1 << _FAMILIES.index(self.family)

    @property
    def is_u85(self) -> bool:
        """The U55 and the U65 share one command set, and the U85 has another."""
        return self.family == "u85"


_FAMILIES = ("u55", "u65", "u85")  # By product number.
_ACCELERATORS = (
    Configuration("u55", 32, 16 << 10),
    Configuration("u55", 64, 16 << 10),
    Configuration("u55", 128, 24 << 10),
    Configuration("u55", 256, 48 << 10),
    Configuration("u65", 256, 48 << 10),
    Configuration("u65", 512, 48 << 10, weight_streams=2),
    Configuration("u85", 128, TABLE_BYTES),
    Configuration("u85", 256, TABLE_BYTES),
    Configuration("u85", 512, TABLE_BYTES, weight_streams=2),
    Configuration("u85", 1024, TABLE_BYTES, weight_streams=4),
    Configuration("u85", 2048, TABLE_BYTES, weight_streams=4),
)


def configured(word: int) -> Configuration:
    """The accelerator whose CONFIG register holds this word."""
    product, macs = word >> 28, 1 << (word & 15)
    for accelerator in _ACCELERATORS:
        if _FAMILIES.index(accelerator.family) == product and accelerator.macs == macs:
            return accelerator
    raise StreamError(f"the header names an unknown accelerator: product {product} with {macs} MACs")
