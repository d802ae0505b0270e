"""A residual sum whose shortcut has fewer channels, as in BlazeFace and the first ResNets."""

from armpipe import api


def add_only_where_both_are(b: api.Builder, node: api.Node) -> api.Node | None:
    """relu(pad(x, channels) + conv(y)) -> concat(relu(x + conv'(y)), relu(conv''(y))). A pad is a slow copy."""
    total = node.inputs[0] if node.op == "tosa.CLAMP" else node
    if total.op != "tosa.ADD" or not total.dtype.is_float:
        return None
    readers = [user.op for user in b.users(total)]
    if (readers == ["tosa.CLAMP"]) != (node.op == "tosa.CLAMP"):
        return None
    for padded, conv in (total.inputs, total.inputs[::-1]):
        if padded.op != "tosa.PAD" or conv.op != "tosa.CONV2D" or padded.shape != conv.shape or not b.used_once(conv):
            continue
        (x,), (*others, (before, _)) = padded.inputs, padded.attrs["padding"]
        if padded.attrs["value"] or any(map(any, others)) or not all(each.is_constant for each in conv.inputs[1:]):
            continue
        parts = []
        for at, (start, stop) in enumerate(api.pairs([0, before, before, *[before + x.shape[3]] * 2, conv.shape[3]])):
            if start < stop:
                part = b.like(conv, conv.inputs[0], *(b.slice(each, 0, start, stop) for each in conv.inputs[1:]))
                part = b.like(total, x, part) if at == 1 else part
                parts.append(part if node is total else b.like(node, part))
        return b.concat(parts, 3)
    return None


REWRITES = [api.Rewrite(("tosa.ADD", "tosa.CLAMP"), add_only_where_both_are, targets=(api.ETHOS_U,), priority=200)]
