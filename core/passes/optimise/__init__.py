"""Rewrites of the TOSA graph that hold for every operator and target."""
