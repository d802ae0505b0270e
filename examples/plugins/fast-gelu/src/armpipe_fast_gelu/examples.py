"""What `armpipe check-plugin fast-gelu` tries."""

import torch
from torch.nn.functional import gelu

from armpipe.testing import Example

X = torch.linspace(-4, 4, 64).reshape(4, 16)
EXAMPLES = [Example(gelu, X, min_sqnr=38), Example(gelu, X, approximate="tanh")]
