"""The lower-level forms that norms and attention take in a program that has been decomposed"""

from typing import Any

from armpipe import api

Optional = api.Node | None


def statistics(b: api.Builder, x: api.Node, axes: list[int], eps: float, keepdim: bool) -> list[api.Node]:
    """The mean and the reciprocal deviation, which only training reads as a rule."""
    variance, mean = b.aten("aten.var_mean.correction", x, axes, correction=0, keepdim=keepdim)
    return [mean, b.op("RSQRT", b.add(variance, eps))]


def lower_layer_norm(
    b: api.Builder, x: api.Node, normalized_shape: list[int], weight: Optional, bias: Optional, eps: float
) -> list[api.Node]:
    y = b.aten("layer_norm", x, normalized_shape, weight, bias, eps)
    return [y, *statistics(b, x, list(range(-len(normalized_shape), 0)), eps, keepdim=True)]


def lower_group_norm(
    b: api.Builder, x: api.Node, weight: Optional, bias: Optional, group: int, eps: float, **_: object
) -> list[api.Node]:
    y = b.aten("group_norm", x, group, weight, bias, eps)
    return [y, *statistics(b, b.reshape(x, (x.shape[0], group, -1)), [2], eps, keepdim=False)]


def lower_batch_norm(
    b: api.Builder,
    x: api.Node,
    weight: Optional,
    bias: Optional,
    eps: float,
    running_mean: Optional = None,
    running_var: Optional = None,
    training: bool = False,
    **_: object,
) -> list[api.Node]:
    y = b.aten("batch_norm", x, weight, bias, running_mean, running_var, training, 0.0, eps, False)
    unused = [b.full([0], 0)] * 2
    return [y, *(statistics(b, x, [0, *range(2, x.rank)], eps, keepdim=False) if training else unused)]


def refuse_training(b: api.Builder, **_: object) -> api.Node:
    """These forms update the running statistics."""
    raise api.ArmpipeError("a batch norm is in training mode; call model.eval() before torch.export.export")


def lower_safe_softmax(b: api.Builder, x: api.Node, dim: int, dtype: api.DType | None) -> api.Node:
    """A line that is masked throughout gives zeros."""
    x = b.cast(x, dtype or x.dtype)
    shares: api.Node = b.aten("softmax", x, dim)
    if b.target.quantised:
        return shares
    return b.select(b.equal(b.reduce("MAX", x, dim), -float("inf")), 0, shares)


def lower_multi_head_attention(
    b: api.Builder,
    query: api.Node,
    key: api.Node,
    value: api.Node,
    num_head: int,
    qkv_weight: api.Node,
    qkv_bias: api.Node,
    proj_weight: api.Node,
    proj_bias: api.Node,
    mask: Optional,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
    **_: object,
) -> list[api.Node]:
    """The fused form of nn.MultiheadAttention. Its mask is set where a key is to be ignored."""
    batch = query.shape[0]
    parts = zip((query, key, value), b.aten("chunk", qkv_weight, 3), b.aten("chunk", qkv_bias, 3), strict=True)
    q, k, v = (b.move_axis(b.reshape(b.linear(*part), (*part[0].shape[:2], num_head, -1)), 2, 1) for part in parts)
    scores = b.mul(b.matmul(q, b.move_axis(k, -1, -2)), q.shape[-1] ** -0.5)
    if mask:
        mask = b.cast(b.reshape(mask, (batch, 1, 1, -1)) if mask_type == 1 else mask, api.DType.BOOL)
        scores = b.select(mask, -float("inf"), scores)
    heads = b.aten("scaled_dot_product_attention", q, k, v, mask and b.logical_not(mask))
    weights = b.aten("softmax", scores, -1)
    y = b.linear(b.reshape(b.move_axis(heads, 1, 2), query.shape), proj_weight, proj_bias)
    return [y, b.mean(weights, 1, keepdim=False) if average_attn_weights else weights]


def lower_encoder_layer(
    b: api.Builder, src: api.Node, num_heads: int, use_gelu: bool, norm_first: bool, eps: float, **given: Any
) -> api.Node:
    """The fused form of nn.TransformerEncoderLayer."""

    def attend(x: api.Node) -> api.Node:
        names = ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias", "mask", "mask_type")
        return lower_multi_head_attention(b, x, x, x, num_heads, **{name: given[name] for name in names})[0]

    def feed_forward(x: api.Node) -> api.Node:
        hidden = b.aten("gelu" if use_gelu else "relu", b.linear(x, given["ffn_weight_1"], given["ffn_bias_1"]))
        return b.linear(hidden, given["ffn_weight_2"], given["ffn_bias_2"])

    x = src
    for n, block in enumerate((attend, feed_forward), start=1):
        norm = ([x.shape[-1]], given[f"norm_weight_{n}"], given[f"norm_bias_{n}"], eps)
        x = b.add(x, block(b.aten("layer_norm", x, *norm) if norm_first else x))
        x = x if norm_first else b.aten("layer_norm", x, *norm)
    return x


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    batch_norms = api.aten("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
    updating = api.aten("_native_batch_norm_legit_functional _batch_norm_with_update_functional")
    return [
        api.Visitor("aten.native_layer_norm", lower_layer_norm, types=api.FLOATS),
        api.Visitor("aten.native_group_norm", lower_group_norm, types=api.FLOATS),
        api.Visitor(batch_norms, lower_batch_norm, types=api.FLOATS),
        api.Visitor(updating, refuse_training),
        api.Visitor("aten._safe_softmax", lower_safe_softmax),
        api.Visitor("aten._native_multi_head_attention", lower_multi_head_attention, types=api.FLOATS),
        api.Visitor("aten._transformer_encoder_layer_fwd", lower_encoder_layer, types=api.FLOATS),
    ]
