"""The system around an NPU."""

from .driver import driver_definitions
from .system import VelaBoard, describe_board

__all__ = ["VelaBoard", "describe_board", "driver_definitions"]
