"""Differential testing of the compiler on random graphs. CONTRIBUTING.md gives the method."""
