"""From PyTorch's operators to TOSA, and the rewrites of TOSA."""
