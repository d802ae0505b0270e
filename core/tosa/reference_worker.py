"""A worker's script for Arm's reference model, which prints with C's printf and can crash."""

from typing import Any

from tosa_tools import tosa_reference_model


def answer(tosa: bytes, inputs: list[Any]) -> tuple[list[Any], str]:
    """The outputs, and the name of the model's status."""
    try:
        outputs, status = tosa_reference_model.run(tosa, inputs)
    except Exception as error:
        return [], f"{type(error).__name__}: {error}"
    return list(outputs), status.name
