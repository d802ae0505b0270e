"""TOSA in the forms that Ethos-U NPUs run, and run fast"""

from armpipe import api

from . import strides, sums


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    return [*strides.REWRITES, *sums.REWRITES]
