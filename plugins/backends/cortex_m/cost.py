"""Counts of instructions, and the cycles that a Cortex-M55 takes for them. docs/speed.md has the method."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    instructions: float = 0
    cycles: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.instructions + other.instructions, self.cycles + other.cycles)

    def __mul__(self, times: float) -> "Work":
        return Work(self.instructions * times, self.cycles * times)


GATHER = Work(0, 6)  # What a load from four scattered addresses is taken to wait, beyond a plain one.


def scalar(instructions: float) -> Work:
    return Work(instructions, instructions)


def vector_loop(memory: float, arithmetic: float, others: float = 0) -> Work:
    """One turn. A vector instruction takes two cycles, accesses alternate with arithmetic, and the branch is free."""
    return Work(memory + arithmetic + others + 1, 2 * max(memory, arithmetic) + others)


def compiled_loop(memory: float, arithmetic: float, others: float = 0) -> Work:
    """One turn in the compiler's order, which is taken to win half of the overlap."""
    return vector_loop(memory, arithmetic, others) + Work(0, min(memory, arithmetic))
