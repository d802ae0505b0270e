"""The one graph type that every stage shares, and the driver that rewrites it."""
