"""From what users have, a PyTorch program and sample data, to a graph and arrays."""
