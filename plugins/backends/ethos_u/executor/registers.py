"""Opcodes, and the registers that they set. Names and numbers follow Vela's `ethos_u65_interface.hpp` and
`ethos_u85_interface.hpp`. A command's code here is its whole low half: the opcode, and the bit for a payload."""

PAYLOAD = 1 << 14
WEIGHT_STREAMS = ("WEIGHT", "WEIGHT1", "WEIGHT2", "WEIGHT3")  # Each has a _BASE and a _LENGTH.


class Registers(dict[str, int]):
    """Values by name. A command with a payload leaves its parameter above the payload's 32 bits."""

    def __missing__(self, name: str) -> int:
        return 0  # As after a reset.

    def address(self, name: str) -> int:
        return bits(self[name], 0, 40)

    def stride(self, name: str) -> int:
        return signed(self[name], 40)


def bits(word: int, first: int, count: int = 1) -> int:
    return word >> first & (1 << count) - 1


def signed(word: int, count: int) -> int:
    """The low bits of a word as two's complement."""
    sign = 1 << count - 1
    return (word + sign & 2 * sign - 1) - sign


def _from(code: int, prefix: str, names: str) -> dict[int, str]:
    return {code + index: prefix + name for index, name in enumerate(names.split())}


_PLACE = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
_TILES = "ZERO_POINT WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1"

_COMMON = {
    **_from(256, "IFM_", "PAD_TOP PAD_LEFT PAD_RIGHT PAD_BOTTOM DEPTH_M1 PRECISION"),
    263: "IFM_UPSCALE",
    **_from(265, "IFM_", _TILES),
    271: "IFM_REGION",
    **_from(273, "OFM_", "WIDTH_M1 HEIGHT_M1 DEPTH_M1 PRECISION BLK_WIDTH_M1 BLK_HEIGHT_M1 BLK_DEPTH_M1 ZERO_POINT"),
    **_from(282, "OFM_", "WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1"),
    287: "OFM_REGION",
    **_from(288, "KERNEL_", "WIDTH_M1 HEIGHT_M1 STRIDE"),
    **_from(292, "", "ACC_FORMAT ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    303: "BLOCKDEP",
    **_from(304, "DMA0_", "SRC_REGION DST_REGION SIZE0 SIZE1"),
    384: "IFM2_BROADCAST",
    389: "IFM2_PRECISION",
    **_from(393, "IFM2_", _TILES),
    399: "IFM2_REGION",
    **_from(PAYLOAD, "IFM_", _PLACE),
    **_from(PAYLOAD + 16, "OFM_", _PLACE),
    **_from(PAYLOAD + 32, "", "WEIGHT_BASE WEIGHT_LENGTH SCALE_BASE SCALE_LENGTH OFM_SCALE"),
    **_from(PAYLOAD + 48, "DMA0_", "SRC DST LEN"),
    **_from(PAYLOAD + 128, "IFM2_", _PLACE),
    **_from(PAYLOAD + 144, "WEIGHT1_", "BASE LENGTH"),
}
U55_REGISTERS = {
    **_COMMON,
    269: "IFM_IB_END",
    291: "PARALLEL_MODE",
    301: "AB_START",
    385: "IFM2_SCALAR",
    397: "IFM2_IB_START",
    **_from(PAYLOAD + 37, "", "OPA_SCALE OPB_SCALE"),
    **_from(PAYLOAD + 51, "DMA0_", "SKIP0 SKIP1"),
    **_from(PAYLOAD + 146, "SCALE1_", "BASE LENGTH"),
}
U85_REGISTERS = {
    **_COMMON,
    264: "IFM_BROADCAST",
    **_from(298, "RESIZE_", "X_SCALE_N_M1 Y_SCALE_N_M1 X_OFFSET Y_OFFSET"),
    302: "WEIGHT_FORMAT",
    308: "DMA0_IDX_REGION",
    **_from(PAYLOAD + 37, "", "IFM_SCALE IFM2_SCALE OP_SCALAR"),
    **_from(PAYLOAD + 51, "DMA0_", "SRC_STRIDE0 SRC_STRIDE1 DST_STRIDE0 DST_STRIDE1 IDX IDX_MAX IDX_SKIP1"),
    **_from(PAYLOAD + 146, "", "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH RESIZE_X RESIZE_Y"),
}

STOP = 0
U55_OPERATIONS = {2: "CONV", 3: "DEPTHWISE", 5: "POOL", 6: "ELEMENTWISE", 16: "DMA"}
U85_OPERATIONS = {**U55_OPERATIONS, 7: "RESIZE"}
DMA_WAIT, KERNEL_WAIT = 17, 18  # Until no more are under way than the parameter says.
WITHOUT_EFFECT = frozenset({1, 19})  # IRQ and PMU_MASK.
