"""Running the file itself, in ONNX Runtime."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from armpipe import api

from .walking import OnnxTranslator

_ONLY_FATAL = 4  # ONNX Runtime's log level. It raises its errors too.


def runner(proto: onnx.ModelProto, names: Sequence[str], walk: OnnxTranslator) -> api.Runner:
    """A custom operator is cut out, so that its inputs are outputs and its outputs inputs. Each takes one more run."""
    outputs = [port.name for port in proto.graph.output]
    custom, unknown = [node for node in proto.graph.node if node.output[0] in walk.custom], {}
    proto = copy.deepcopy(proto) if custom else proto
    for node in custom:
        proto.graph.node.remove(node)
        known = {port.name for port in proto.graph.output}
        proto.graph.output.extend(map(helper.make_empty_tensor_value_info, set(filter(None, node.input)) - known))
        for name, x in zip(node.output, walk.custom[node.output[0]][1], strict=False):
            unknown[name] = np.zeros(x.shape, x.dtype.numpy)
            kind = helper.np_dtype_to_tensor_dtype(x.dtype.numpy)
            proto.graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
    options = onnxruntime.SessionOptions()
    # Its optimiser gives QDQ models integer kernels that differ from one CPU to the next.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(inputs: Sequence[api.Array], state: dict[str, api.Array]) -> list[api.Array]:
        given = unknown | dict(zip(names, inputs, strict=True))
        for node in custom:
            wanted = list(dict.fromkeys(filter(None, node.input)))
            values = dict(zip(wanted, session.run(wanted, given), strict=False))
            results = walk.g.computed(walk.custom[node.output[0]][0], list(map(values.get, node.input)))
            given |= zip(node.output, results, strict=False)
        return list(session.run(outputs, given))

    return run
