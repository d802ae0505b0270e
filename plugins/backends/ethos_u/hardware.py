"""The facts of each Ethos-U. Limits are those in Vela's source, and tests/test_npu_limits.py holds them against it."""

from dataclasses import dataclass, replace

from armpipe import api

EVERY_NPU = (api.ETHOS_U,)
SMALL_NPUS = (api.U55, api.U65)  # They have the same operators.

# Of all three.
BRICK = 16  # Channels are stored and computed in groups of this many.
HIGHEST_RANK = 6
LONGEST_AXIS = 65536
LONGEST_STRIDE = 3
LONGEST_DILATION = 2
LONGEST_PADDING = 127
# Reserving the driver, starting a job, its interrupt, and cleaning and invalidating a data cache of 32 KiB.
HAND_OVER_CYCLES = 6000
MACS_A_BYTE = 16  # For so many multipliers, the ports move about a byte a cycle.

# Of the U55 and U65.
TALLEST_KERNEL, LARGEST_KERNEL = 64, 4096
TALLEST_POOL, LARGEST_POOL = 256, 65536
LONGEST_PADDED_AVERAGE = 8
HEAVIEST_FILTER = 127 * 65536  # The sum of one output channel's absolute weights.
DEEPEST_ARGMAX = 127
LONGEST_INT32_TRANSPOSE = 16384
UPSCALING_FACTORS = (2, 4, 8)

# Of the U85.
LONGEST_TRANSFER = 65535  # Rows, and planes of them: DMA0_SIZE0 and DMA0_SIZE1 have 16 bits.
LONGEST_CHAIN = 4  # Operations that pass their results on without memory.


@dataclass(frozen=True)
class Npu:
    macs: tuple[int, ...]  # The sizes in which it is made.
    typical_macs: int
    capabilities: api.Capabilities
    system_config: str  # The default board, by its names in Vela's own .ini file,
    memory_mode: str
    cache_bytes: int  # and the SRAM that this gives to the NPU alone.
    product: int  # As the CONFIG register numbers it.
    version: tuple[int, int, int]  # Of its architecture: NNX_ARCH_VERSION in the driver's interface headers.
    sram_bytes: int  # All that Arm's reference board has: the Corstone-300, or for the U85 the Corstone-320.
    margin: float = 0.35  # How far Vela's cycles have been from measured ones. docs/speed.md has the runs.
    writes_second_port: bool = True  # The U55's AXI1 only reads.


# Vela can crash on a PAD of over four axes.
_U85 = api.Capabilities(
    product_rows=64,
    hand_over_cycles=HAND_OVER_CYCLES,
    compresses_weights=True,
    skips_zeros=True,
    channel_block=8,
    copies_to_reshape=True,
    pads_any_rank=False,
)
# Where the addends' factors differ, these shift one by 19 bits, whatever its factor is.
_U55 = replace(_U85, skips_zeros=False, has_bool=False, matmul_bits=8, addend_shift=19)

NPUS = {
    api.U55: Npu(
        (32, 64, 128, 256), 128, _U55, "Ethos_U55_High_End_Embedded", "Shared_Sram", 0,
        product=0, version=(1, 1, 0), sram_bytes=2 << 20, margin=0.3, writes_second_port=False,
    ),
    api.U65: Npu(
        (256, 512), 256, _U55, "Ethos_U65_High_End", "Dedicated_Sram_384KB", 384 * 1024,
        product=1, version=(1, 0, 6), sram_bytes=2 << 20,
    ),
    api.U85: Npu(
        (128, 256, 512, 1024, 2048), 256, _U85, "Ethos_U85_SYS_DRAM_Mid", "Shared_Sram", 0,
        product=2, version=(2, 0, 0), sram_bytes=4 << 20,
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Accelerator:
    """An NPU in one of its sizes."""

    family: str
    macs: int

    @property
    def name(self) -> str:
        return f"{self.family}-{self.macs}"

    @property
    def npu(self) -> Npu:
        return NPUS[self.family]

    @property
    def architecture(self) -> str:
        """As the driver spells it: u55."""
        return self.family.removeprefix("ethos-")

    @property
    def cores(self) -> int:
        return 2 if (self.family, self.macs) == (api.U65, 512) else 1

    @property
    def ports(self) -> tuple[int, int]:
        """How many lead to SRAM, and how many to other memory. The U85's are in Vela's s_EthosU85Configs."""
        return {1024: (2, 2), 2048: (4, 2)}.get(self.macs, (2, 1)) if self.family == api.U85 else (1, 1)


ACCELERATORS = {f"{family}-{macs}": Accelerator(family, macs) for family, npu in NPUS.items() for macs in npu.macs}

TARGETS = [
    api.Target(
        f"{family}-{macs}",
        family,
        frozenset({"INT", "int16", "int4"}),
        tags=(*EVERY_NPU, *[api.NO_GATHER] * (family in SMALL_NPUS)),
        macs=macs,
        capabilities=npu.capabilities,
        typical=macs == npu.typical_macs,
    )
    for family, npu in NPUS.items()
    for macs in npu.macs
]
