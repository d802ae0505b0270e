"""Turning a finished build into the files that firmware links."""
