"""Casts, and the operators that change nothing at inference"""

from armpipe import api


def lower_to(b: api.Builder, x: api.Node, dtype: api.DType | None = None, other: api.Node | None = None) -> api.Node:
    return b.cast(x, dtype or (other or x).dtype)


def lower_copy(b: api.Builder, x: api.Node, src: api.Node) -> api.Node:
    return b.expand(b.cast(src, x.dtype), x.shape)


def lower_dropout(b: api.Builder, x: api.Node, p: float, train: bool) -> api.Node:
    if train and p:
        raise api.ArmpipeError("a dropout layer is in training mode; call model.eval() before torch.export.export")
    return x


def lower_native_dropout(b: api.Builder, x: api.Node, p: float, train: bool | None) -> list[api.Node]:
    return [lower_dropout(b, x, p, train is not False), b.full(x.shape, True, api.DType.BOOL)]


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    unchanged = "alias alias_copy clone contiguous detach detach_copy lift_fresh_copy positive"
    return [
        api.Visitor(api.aten(f"to _to_copy type_as {unchanged}"), lower_to),
        api.Visitor("aten.copy", lower_copy),
        api.Visitor(api.aten("dropout feature_dropout alpha_dropout feature_alpha_dropout"), lower_dropout),
        api.Visitor("aten.native_dropout", lower_native_dropout),
    ]
