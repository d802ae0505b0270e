"""A model of a window as a stream: each call takes the newest steps, and keeps each layer's history as state."""

from .rebuilding import StreamingGraph, as_stream

__all__ = ["StreamingGraph", "as_stream"]
