import pytest
import torch

torch.set_num_threads(1)  # The tests run in parallel, one to a core.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
