"""The operator in PyTorch."""

import torch


@torch.library.custom_op("example::space_shift", mutates_args=())
def space_shift(x: torch.Tensor, step: int) -> torch.Tensor:
    """Of an NCHW tensor, move half of the channels down by `step` rows and the rest right, filling with zeros."""
    half, (height, width) = x.shape[1] // 2, x.shape[2:]
    moved = torch.nn.functional.pad(x[:, :half], (0, 0, step, 0)), torch.nn.functional.pad(x[:, half:], (step, 0))
    return torch.cat([part[:, :, :height, :width] for part in moved], 1)


@space_shift.register_fake
def _(x: torch.Tensor, step: int) -> torch.Tensor:
    return x.new_empty(x.shape)
