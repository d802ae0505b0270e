"""Other forms of the same integer arithmetic. Most are kept only where Vela finds them faster."""

from armpipe import api

from . import convolutions, copies, residuals, strips, transposes


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    return [
        *transposes.AS_CONVOLUTIONS,
        *convolutions.REWRITES,
        *copies.REWRITES,
        *transposes.REWRITES,
        *residuals.REWRITES,
        *strips.REWRITES,
    ]
