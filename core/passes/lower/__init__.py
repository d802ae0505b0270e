"""From ATen to TOSA over real numbers, and the split between the target and the CPU."""
