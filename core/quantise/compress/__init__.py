"""Post-training compression: 2:4 pruning, channel pruning and low-rank factors, each with a refit."""
