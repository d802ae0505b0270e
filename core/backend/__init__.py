"""The tools that take our TOSA further."""
