"""Giving a model the raw pixels of a camera as its input."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..errors import ArmpipeError
from ..ir.dtypes import DType
from ..ir.graph import Graph, rewired
from ..tosa.evaluate import torch_type
from .importer import import_graph
from .program import Program


def channel_axis(shape: Sequence[int]) -> int:
    """Channels come first, unless only the last axis is short enough for colours."""
    return -1 if shape[-1] in (1, 3) and shape[-3] > 4 else -3


def with_image_input(program: Program, mean: Sequence[float], std: Sequence[float]) -> Program:
    """The program with uint8 pixels for its first input. The normalisation folds into the first layer."""
    from torch.fx.experimental.proxy_tensor import make_fx

    image = program.graph.inputs[0] if program.input_names else None
    if image is None or image.rank < 3 or not image.dtype.is_float:
        raise ArmpipeError("--image-mean and --image-std need a first input of floats, shaped [N,C,H,W] or [N,H,W,C]")
    axis = channel_axis(image.shape)
    if not {len(mean), len(std)} <= {1, image.shape[axis]}:
        raise ArmpipeError(
            f"--image-mean and --image-std need one number, or one for each of {image.shape[axis]} channels"
        )
    dtype = torch_type(image.dtype)
    centre, spread = (torch.tensor(values, dtype=dtype).reshape(-1, *(1,) * ~axis) for values in (mean, std))
    normalise = make_fx(lambda pixels: (pixels.to(dtype) / 255 - centre) / spread)
    pixels = replace(image, dtype=DType.UINT8)
    traced = normalise(torch.zeros(image.shape, dtype=torch.uint8))
    outputs = rewired(program.graph, {image: import_graph(traced, [pixels], "image.")[0]})
    return replace(program, graph=Graph([pixels, *program.graph.inputs[1:]], outputs), examples=None)
