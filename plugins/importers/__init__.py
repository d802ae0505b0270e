"""Model files other than PyTorch's own."""
