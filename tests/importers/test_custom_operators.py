"""A package's operator, which no runtime knows."""

import struct

import numpy as np
import pytest
from onnx_files import decibels, noise, written

import armpipe
from armpipe import api
from tflite_files import Net, options


def swish(g, x, *, beta=1.0):
    return g.mul(x, g.sigmoid(g.mul(x, beta)))


class Package:
    @api.hookimpl
    def armpipe_importers(self):
        return [
            api.Translation("ONNX", "local.Swish", swish),
            api.Translation(
                "TFLite", "Swish", lambda g, x, custom_options: swish(g, x, beta=struct.unpack("<f", custom_options)[0])
            ),
        ]


def onnx_file(folder):
    graph = """m (float[1,32] x) => (float[1,32] y) {
        a = local.Swish <beta = 2.0> (x)
        b = Add (a, x)
        y = local.Swish <beta = 2.0> (b) }"""
    return written(folder, graph)


def tflite_file(folder):
    net, beta = Net(), struct.pack("<f", 2)
    x = net.input(1, 32)
    net.out("Swish", [net.op("ADD", [net.op("Swish", [x], (1, 32), beta), x], (1, 32), options("Add"))], (1, 32), beta)
    return net.save(folder / "model.tflite")


@pytest.mark.parametrize("make", [onnx_file, tflite_file])
def test_a_custom_operator_is_calibrated_and_checked(tmp_path, make):
    build = armpipe.compile(
        make(tmp_path), target="ethos-u85-256", calibration=noise(64, (1, 32), seed=2), plugins=[Package()]
    )
    (x,) = noise(4, (1, 32))
    total = x / (1 + np.exp(-2 * x)) + x
    assert decibels(total / (1 + np.exp(-2 * total)), build.run([x], stream=True)[0]) > 25
    assert build.report["accuracy"]["sqnr_db"] > 25
