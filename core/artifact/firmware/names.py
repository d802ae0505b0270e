"""Users' names in firmware."""

import re


def identifier(name: str) -> str:
    """A name that serves in C and for a file, whatever the user typed."""
    word = "_".join(re.findall("[A-Za-z0-9]+", name))[:64].rstrip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")
