"""Operators that torch's own decompositions are known to lower, named here so that `list-ops` shows them"""

from armpipe import api

NAMES = """
    addcdiv addcmul addr atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors column_stack cosine_similarity
    cross deg2rad diag diag_embed diff dist dot dsplit dstack flipud heaviside hsplit hstack isclose isneginf isposinf
    kron lerp logaddexp mv outer rad2deg ravel renorm rot90 sinc take_along_dim tensordot tile trace vsplit vstack xlogy
"""


def leave_to_torch(b: api.Builder, **_: object) -> None:
    """A rewrite that never applies, where a visitor would stand in the way of another plugin's."""


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    return [api.Rewrite(api.aten(NAMES), leave_to_torch)]
