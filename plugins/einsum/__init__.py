"""torch.einsum, as a chain of matrix products"""

import math
from collections import Counter

from armpipe import api

Term = tuple[api.Node, str]  # A tensor, and a letter for each of its axes.
BATCH = "0123456789"  # Letters for the axes of an ellipsis, which line up from the right.


def arranged(b: api.Builder, term: Term, *groups: str) -> api.Node:
    """The tensor with one axis for each group of letters."""
    x, letters = term
    sizes = [math.prod(x.shape[letters.index(letter)] for letter in group) for group in groups]
    return b.reshape(b.transpose(x, map(letters.index, "".join(groups))), sizes)


def simplified(b: api.Builder, term: Term, needed: str) -> Term:
    """The term without axes of size 1, repeated letters, or letters that nothing else needs."""
    x, letters = term
    letters = "".join(letter for letter, size in zip(letters, x.shape, strict=True) if size != 1)
    x = b.reshape(x, [size for size in x.shape if size != 1])
    while twice := next((letter for letter in letters if letters.count(letter) > 1), None):
        x = b.aten("diagonal", x, 0, letters.index(twice), letters.rindex(twice))
        letters = "".join(letters.replace(twice, "", 1).rsplit(twice, 1)) + twice
    if spare := [axis for axis, letter in enumerate(letters) if letter not in needed]:
        x = b.reduce("SUM", x, spare, keepdim=False)
    return x, "".join(letter for letter in letters if letter in needed)


def contracted(b: api.Builder, left: Term, right: Term, needed: str) -> Term:
    right = simplified(b, right, needed + left[1])
    left = simplified(b, left, needed + right[1])
    right = simplified(b, right, needed + left[1])
    shared = [letter for letter in left[1] if letter in right[1]]
    batch, summed = ("".join(letter for letter in shared if (letter in needed) == kept) for kept in (True, False))
    rows, columns = ("".join(letter for letter in letters if letter not in shared) for _, letters in (left, right))
    x, y = arranged(b, left, batch, rows, summed), arranged(b, right, batch, summed, columns)
    sizes = dict(zip(left[1] + right[1], left[0].shape + right[0].shape, strict=True))
    letters = batch + rows + columns
    return b.reshape(b.matmul(x, y) if summed else b.mul(x, y), [sizes[letter] for letter in letters]), letters


def lower_einsum(b: api.Builder, equation: str, tensors: list[api.Node], path: list[int] | None) -> api.Node:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [
        (x, letters.replace("...", BATCH[len(BATCH) - (x.rank - len(letters) + 3) :]))
        for x, letters in zip(tensors, given.split(","), strict=True)
    ]
    counts = Counter("".join(letters for _, letters in terms))
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1 and letter not in BATCH))
    wanted = wanted.replace("...", "".join(letter for letter in BATCH if letter in counts))
    result = terms[0]
    for done, term in enumerate(terms[1:], start=2):
        result = contracted(b, result, term, wanted + "".join(letters for _, letters in terms[done:]))
    result = simplified(b, result, wanted)
    return arranged(b, result, *(letter if letter in result[1] else "" for letter in wanted))


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor("aten.einsum", lower_einsum)]
