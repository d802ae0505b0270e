"""A model of a window as a stream: each call takes the newest steps, and keeps each layer's history as state."""

from .rebuilding import Stream, as_stream

__all__ = ["Stream", "as_stream"]
