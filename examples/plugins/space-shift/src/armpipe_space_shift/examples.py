"""What `armpipe check-plugin space-shift` tries."""

import torch

from armpipe.testing import Example

from .ops import space_shift

IMAGE = torch.linspace(-2, 2, 120).reshape(1, 5, 4, 6)
EXAMPLES = [Example(torch.ops.example.space_shift, IMAGE, 1), Example(space_shift, IMAGE, 4, declined=True)]
