"""Small TFLite files, written with the schema's own classes, and their outputs in TFLite's runtimes."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

SAME, VALID = 0, 1


def options(kind, **fields):
    made = getattr(schema, f"{kind}OptionsT")()
    for key, value in fields.items():
        assert hasattr(made, key), key
        setattr(made, key, value)
    return made


class Net:
    """With a type of codes, an activation gets a scale of its own, near `scale`, unless it is made `like` another."""

    def __init__(self, dtype="float32", seed=0):
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(seed)
        self.model = schema.ModelT()
        self.model.version, self.model.buffers = 3, [schema.BufferT()]
        self.model.operatorCodes, self.model.subgraphs, self.model.signatureDefs = [], [], []
        self.subgraph()

    def subgraph(self):
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.model.subgraphs.append(self.graph)

    def sign(self, key):
        signature = schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = key, self.model.subgraphs.index(self.graph)
        signature.inputs, signature.outputs = (
            [schema.TensorMapT(f"{stem}{at}", index) for at, index in enumerate(ports)]
            for stem, ports in (("x", self.graph.inputs), ("y", self.graph.outputs))
        )
        self.model.signatureDefs.append(signature)

    def tensor(self, shape, dtype=None, scale=0.05, zero=None, like=None, axis=0, name=None):
        tensor, dtype = schema.TensorT(), np.dtype(dtype or self.dtype) if dtype != "resource" else dtype
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, str(dtype).upper())
        tensor.name = name or f"t{len(self.graph.tensors)}"
        if like is not None:
            tensor.quantization = self.graph.tensors[like].quantization
        elif str(dtype) in ("int8", "uint8", "int16") or zero is not None:
            if zero is None:
                scale *= self.random.uniform(0.6, 1.6) / (256 if dtype == "int16" else 1)
                zero = 0 if dtype == "int16" else self.random.integers(-30, 30) + 128 * (dtype == "uint8")
            tensor.quantization = given = schema.QuantizationParametersT()
            given.scale, given.quantizedDimension = np.float32(scale).reshape(-1), axis
            given.zeroPoint = np.full(len(given.scale), zero, np.int64)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *shape, **given):
        self.graph.inputs.append(self.tensor(shape, **given))
        return self.graph.inputs[-1]

    def const(self, values, dtype="int32", **given):
        values = np.asarray(values, dtype)
        index, buffer = self.tensor(values.shape, dtype, **given), schema.BufferT()
        buffer.data, self.graph.tensors[index].buffer = (
            np.frombuffer(values.tobytes(), np.uint8),
            len(self.model.buffers),
        )
        self.model.buffers.append(buffer)
        return index

    def noise(self, *shape):
        if self.dtype.kind == "f":
            return self.const(self.random.normal(size=shape), self.dtype)
        return self.const(self.random.integers(*limits(self.dtype), shape, endpoint=True), self.dtype)

    def weights(self, x, shape, axis=0, per_channel=True):
        """And their bias."""
        count, size = shape[axis], (np.prod(shape) / shape[axis]) ** -0.5
        if self.dtype.kind == "f":
            return self.const(self.random.normal(0, size, shape), self.dtype), self.noise(count)
        is_unsigned = self.dtype == "uint8"
        scales = np.float32(self.random.uniform(0.5, 1, count if per_channel and not is_unsigned else 1) * size / 64)
        codes = self.random.integers(-127, 128, shape) + 128 * is_unsigned
        weight = self.const(codes, "uint8" if is_unsigned else "int8", scale=scales, zero=101 * is_unsigned, axis=axis)
        step, kind = scales * self.graph.tensors[x].quantization.scale, "int64" if self.dtype == "int16" else "int32"
        return weight, self.const(self.random.integers(-3000, 3000, count), kind, scale=step, zero=0)

    def call(self, op, inputs, outputs, given=None):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = op if code.builtinCode == schema.BuiltinOperator.CUSTOM else None
        operator.opcodeIndex, operator.inputs, operator.outputs = len(self.model.operatorCodes), inputs, outputs
        if isinstance(given, bytes):
            operator.customOptions = list(given)
        elif given:
            operator.builtinOptions = given
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(given).__name__[:-1])
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)

    def op(self, op, inputs, shape, given=None, **form):
        self.call(op, inputs, [result := self.tensor(shape, **form)], given)
        return result

    def out(self, op, *args, **form):
        self.graph.outputs.append(self.op(op, *args, **{"name": f"{op}_{len(self.graph.outputs)}"} | form))
        return self.graph.outputs[-1]

    def handle(self, name):
        return self.op("VAR_HANDLE", [], (), options("VarHandle", sharedName=name, container=""), dtype="resource")

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def limits(dtype):
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def samples(path, count=3, seed=1):
    random, columns = np.random.default_rng(seed), []
    for port in Interpreter(str(path)).get_input_details():
        shape, dtype = (count, *port["shape"]), np.dtype(port["dtype"])
        values = (
            random.normal(size=shape) if dtype.kind == "f" else random.integers(*limits(dtype), shape, endpoint=True)
        )
        columns.append(values.astype(dtype))
    return columns


def in_litert(path, columns, kernels=OpResolverType.BUILTIN_REF):
    interpreter, rows = Interpreter(str(path), experimental_op_resolver_type=kernels), []
    interpreter.allocate_tensors()
    for sample in zip(*columns, strict=True):
        for port, x in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(port["index"], x)
        interpreter.invoke()
        rows.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return [np.stack(column) for column in zip(*rows, strict=True)]


def in_micro(path, columns):
    runtime = pytest.importorskip("tflite_micro", reason="it is built for Linux on x86-64 only").runtime
    interpreter, rows = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=8 << 20), []
    for sample in zip(*columns, strict=True):
        for index, x in enumerate(sample):
            interpreter.set_input(x, index)
        interpreter.invoke()
        count = schema.Model.GetRootAs(path.read_bytes()).Subgraphs(0).OutputsLength()
        rows.append([interpreter.get_output(index).copy() for index in range(count)])
    return [np.stack(column) for column in zip(*rows, strict=True)]
