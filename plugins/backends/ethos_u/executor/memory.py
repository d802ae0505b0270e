"""The regions that a stream addresses. Every access passes through here, and is checked."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import StreamError

Integers = NDArray[Any]
BYTE = np.dtype(np.uint8)

WEIGHTS, RESIDENT = 0, 3  # The second is for those that firmware has copied into SRAM.
INTERNAL = -1  # The NPU's own memory, which no region register can name.


class Touch(NamedTuple):
    region: int
    address: int
    view: Integers  # Of the first sample.
    writes: bool


class Regions:
    """Each region has a row for each sample, or one row for all."""

    def __init__(self, regions: Mapping[int, NDArray[np.uint8]], internal_bytes: int) -> None:
        for number, region in regions.items():
            if region.ndim != 2 or region.dtype != BYTE or not region.flags.c_contiguous:
                raise ValueError(f"region {number} must be a contiguous uint8 array of [samples, bytes]")
        if len({len(region) for number, region in regions.items() if number not in (WEIGHTS, RESIDENT)}) > 1:
            raise ValueError("the regions differ in their number of samples")
        self.largest = max((region.shape[1] for region in regions.values()), default=0)
        noise = np.random.default_rng(0).integers(0, 256, (1, internal_bytes), np.uint8)
        self._regions = {**regions, INTERNAL: noise}
        self.touches: list[Touch] | None = None  # They are noted here if it is a list.

    def view(
        self,
        region: int,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: np.dtype[Any] = BYTE,
        writing: bool = False,
    ) -> Integers:
        """Memory as an array of [samples, *shape]. Strides are in bytes."""
        access = "writes" if writing else "reads"
        if region not in self._regions:
            raise StreamError(f"it {access} region {region}, which does not exist")
        if writing and region == WEIGHTS:
            raise StreamError("it writes to region 0, which holds the weights")
        rows = self._regions[region]
        start, stop, count = address, address + dtype.itemsize, dtype.itemsize
        for size, stride in zip(shape, strides, strict=True):
            count *= size
            if stride < 0:
                start += (size - 1) * stride
            else:
                stop += (size - 1) * stride
        if not count:
            raise StreamError(f"it {access} no bytes at all")
        samples, limit = rows.shape
        if start < 0 or stop > limit:
            where = "the internal memory" if region == INTERNAL else f"region {region}"
            raise StreamError(f"it {access} out of bounds: bytes {start} to {stop} of {where}, which has {limit}")
        if count > limit:
            raise StreamError(f"it {access} {count} bytes of a region that has {limit}")
        view: Integers = np.ndarray((samples, *shape), dtype, rows.data, address, (limit, *strides))
        if self.touches is not None:
            self.touches.append(Touch(region, address, view[0], writing))
        return view

    def constant(self, region: int, address: int, length: int, what: str) -> Integers:
        """Bytes that come from the weights, at first or second hand, and so are the same for every sample."""
        return shared(self.view(region, address, (length,), (1,)), what)


def shared(rows: Integers, what: str) -> Integers:
    if len(rows) > 1 and (rows[1:] != rows[0]).any():
        raise StreamError(f"it reads {what} from memory that holds no constants")
    row: Integers = rows[0]
    return row
