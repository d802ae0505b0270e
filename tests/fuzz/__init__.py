"""Differential testing of the compiler on random graphs. docs/testing.md gives the method."""
