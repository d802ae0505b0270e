"""Resize: as PyTorch's interpolation where that reads the same cells, and otherwise one axis at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

from .shared import Table, along, numbers

_ROUNDINGS: dict[str, Callable[[api.Array], api.Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _places(how: str, size: int, count: int, scale: float, region: tuple[float, float]) -> api.Array:
    """Where in the input each output cell lies."""
    cells, exact = np.arange(count, dtype=np.float64), size * scale
    match how:
        case "asymmetric":
            return cells / scale
        case "tf_half_pixel_for_nn":
            return (cells + 0.5) / scale
        case "align_corners":
            if not math.isclose(exact, count, rel_tol=1e-6):
                raise api.ArmpipeError(
                    f"it aligns the corners of {exact:g} cells, which the standard and ONNX Runtime read differently; "
                    "export it with the output's size in place of a scale"
                )
            return cells * (size - 1) / (count - 1) if count > 1 else cells
        case "tf_crop_and_resize":
            shares = cells / (count - 1) if count > 1 else cells + 0.5
            return (region[0] + shares * (region[1] - region[0])) * (size - 1)
        case "pytorch_half_pixel" if count == 1:
            return cells
        case "half_pixel" | "pytorch_half_pixel":
            return (cells + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / exact) + (cells + 0.5) / scale - 0.5
    raise api.ArmpipeError(f"it has the unknown coordinates {how}")


def _shares(places: api.Array, size: int, cubic: float | None, stretch: float, excludes_outside: bool) -> api.Array:
    """The weight of each input cell in each output cell. Cells past an edge repeat it."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    api.limits.TENSOR.check("it", len(places) * max(size, 2 * reach))
    cells = np.floor(places).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    gap = np.abs(cells - places[:, None]) / stretch
    weights = (1 - gap).clip(0)
    if cubic is not None:
        near, far = ((cubic + 2) * gap - cubic - 3) * gap**2 + 1, (((gap - 5) * gap + 8) * gap - 4) * cubic
        weights = np.select([gap <= 1, gap < 2], [near, far])
    weights *= ((cells >= 0) & (cells < size)) | (not excludes_outside)
    matrix = np.zeros((len(places), size))
    np.add.at(matrix, (np.arange(len(places))[:, None], cells.clip(0, size - 1)), weights)
    return np.asarray(matrix / np.maximum(matrix.sum(1, keepdims=True), 1e-30))


def _scaled(
    g: Aten, x: Node, axes: list[int], scales: Node | None, sizes: Node | None, policy: str
) -> list[tuple[int, float]]:
    """The size and the scale of each axis."""
    own = [x.shape[axis] for axis in axes]
    if not (sizes and sizes.size):
        assert scales
        return [(int(np.float32(size) * each), float(each)) for size, each in zip(own, g.value(scales), strict=True)]
    wanted = [(count, count / size) for count, size in zip(numbers(g, sizes), own, strict=True)]
    if policy == "stretch":
        return wanted
    scale = (min if policy == "not_larger" else max)(each for _, each in wanted)
    return [(int(size * scale + 0.5), scale) for size in own]


def _as_in_torch(g: Aten, x: Node, places: dict[int, api.Array], is_nearest: bool) -> Node | None:
    if x.rank != 4 or not places.keys() <= {2, 3}:
        return None
    read = [places.get(axis, np.arange(x.shape[axis])).clip(0, x.shape[axis] - 1) for axis in (2, 3)]
    counts = [len(each) for each in read]
    sides = list(zip(x.shape[2:], counts, strict=True))
    if is_nearest:
        repeats = (np.arange(size).repeat(count // size) for size, count in sides)
        return g.upsample_nearest2d(x, counts, None) if all(map(np.array_equal, read, repeats)) else None
    for how in ("half_pixel", "align_corners"):
        theirs = (_places(how, size, count, count / size, (0, 1)).clip(0, size - 1) for size, count in sides)
        if all(np.allclose(*pair, rtol=0, atol=1e-5) for pair in zip(read, theirs, strict=True)):
            return g.upsample_bilinear2d(x, counts, how == "align_corners", None)
    return None


def resize(
    g: Aten,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    how = coordinate_transformation_mode
    if opset < 11:
        scales, how, nearest_mode = roi, "asymmetric", "floor"
    chosen = [axis % x.rank for axis in axes or range(x.rank)]
    is_cropped, is_nearest = how == "tf_crop_and_resize", mode == "nearest"
    regions = g.value(roi).reshape(2, -1).T.tolist() if roi and is_cropped else [(0, 1)] * len(chosen)
    places, stretches = {}, {}
    for axis, region, (count, scale) in zip(
        chosen, regions, _scaled(g, x, chosen, scales, sizes, keep_aspect_ratio_policy), strict=True
    ):
        api.limits.TENSOR.check("it", count)
        read = _places(how, x.shape[axis], count, scale, region)
        if not np.array_equal(read, np.arange(x.shape[axis])) and (scale != 1 or is_cropped):
            places[axis], stretches[axis] = read, max(1 / scale, 1) if antialias else 1
    cells = {axis: _ROUNDINGS[nearest_mode](read.round(6)) for axis, read in places.items()} if is_nearest else places
    is_plain = mode != "cubic" and not is_cropped and max(stretches.values(), default=1) == 1
    if places and is_plain and (y := _as_in_torch(g, x, cells, is_nearest)):
        return y
    for axis, read in places.items():
        size = x.shape[axis]
        if is_nearest:
            x = g.index_select(x, axis, g.const(cells[axis].clip(0, size - 1).astype(np.int64)))
        else:
            shares = _shares(
                read, size, cubic_coeff_a if mode == "cubic" else None, stretches[axis], bool(exclude_outside)
            )
            x = g.movedim(g.linear(g.movedim(x, axis, -1), g.const(shares, x.dtype)), -1, axis)
        if is_cropped and (is_outside := (read < 0) | (read > size - 1)).any():
            x = g.where(along(g, g.const(is_outside), axis, x.rank), g.const(extrapolation_value, x.dtype), x)
    return x


def upsample(g: Aten, x: Node, given: Node | None = None, *, mode: str = "nearest", scales: Any = None) -> Node:
    return resize(g, x, given or g.const(scales), opset=10, mode=mode)


TABLE: Table = {"Resize": resize, "Upsample": upsample}
