"""TOSA in the forms that Ethos-U NPUs run, and run fast"""

from armpipe import api

from . import integers, lookups, resizes, sizes, strides, sums, windows


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    return [rule for module in (integers, lookups, resizes, sizes, strides, sums, windows) for rule in module.REWRITES]


@api.hookimpl
def armpipe_support_checks() -> list[api.SupportCheck]:
    return [*integers.CHECKS, *lookups.CHECKS, *sizes.CHECKS]
