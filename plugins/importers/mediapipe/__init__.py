"""MediaPipe's custom operator for TFLite files"""

import struct

from armpipe import api

SAME = 1  # As TFLite's C structs number paddings.


def transposed_with_bias(
    g: api.Aten, x: api.Node, weight: api.Node, bias: api.Node, *, custom_options: bytes
) -> api.Node:
    padding, across, down = struct.unpack_from("<3i", custom_options)
    y = g.conv_transpose2d(g.movedim(x, -1, 1), g.permute(weight, [3, 0, 1, 2]), bias, [down, across])
    for axis, step in ((1, down), (2, across)) if padding == SAME else ():
        spare = max(weight.shape[axis] - (x.shape[axis] - 1) % step - 1, 0)
        y = g.narrow(y, axis + 1, spare // 2, y.shape[axis + 1] - spare)
    return g.movedim(y, 1, -1)


@api.hookimpl
def armpipe_importers() -> list[api.Translation]:
    return [api.Translation("TFLite", "Convolution2DTransposeBias", transposed_with_bias)]
