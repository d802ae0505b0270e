"""Small ONNX files, from ONNX's own text form."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser


def written(folder, graph, opset=17, name="model.onnx", **weights):
    """A weight that is given as a shape is noise."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {graph}')
    random = np.random.default_rng(0)
    for key, given in weights.items():
        values = random.normal(0, 0.4, given).astype(np.float32) if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(numpy_helper.from_array(values, key))
    onnx.save(model, folder / name)
    return folder / name


def noise(count, *shapes, seed=1):
    random = np.random.default_rng(seed)
    return [random.normal(size=(count, *shape)).astype(np.float32) for shape in shapes]


def session(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    return onnxruntime.InferenceSession(path, options)


def in_runtime(path, columns):
    runtime = session(path)
    names = [port.name for port in runtime.get_inputs()]
    rows = [runtime.run(None, dict(zip(names, map(np.asarray, x), strict=True))) for x in zip(*columns, strict=True)]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def decibels(want, got):
    return 10 * np.log10(np.square(want).sum() / max(np.square(want - got).sum(), 1e-30))
