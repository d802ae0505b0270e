"""Ports for unlike scales in one tensor: a scale for each channel, or an output in parts."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from armpipe import ArmpipeError, Build
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import FP, NPUS, U55, Function, compiled, expected, firmware_of, normal

UNITS, LEVELS = torch.tensor([500.0, 0.5, 20.0, 0.01]), torch.tensor([0.0, 1013.0, 20.0, 0.0])


def detector():
    def head(boxes, scores, x):
        return torch.cat([boxes(x).sigmoid() * 640, scores(x).sigmoid()], 1), x.relu()

    return Function(head, nn.Conv2d(8, 4, 1), nn.Conv2d(8, 3, 1))


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("cure", [{"split_outputs": True}, {"io_scales": "channel", "io_layout": "nhwc"}])
def test_scores_beside_boxes_keep_their_accuracy_in_int8(target, cure, tmp_path):
    model, unseen = detector(), normal(1, 8, 5, 5, samples=8)
    compiled(model, normal(1, 8, 5, 5), target=target, **cure).save(tmp_path)
    build = Build.load(tmp_path)
    assert {port["dtype"] for port in build.report["outputs"]} == {"int8"} and not build.report["notices"]
    (want, _), (got, other) = expected(model, unseen), build.run(unseen, stream=True)
    assert min(sqnr(want[:, :, :4], got[:, :, :4]), sqnr(want[:, :, 4:], got[:, :, 4:])) > 35
    assert other.shape == unseen.shape and torch.equal(build(unseen[0])[0], torch.from_numpy(got[0]))
    boxes = [x[:, :, :4] - want[:, :, :4].mean((0, 1, 3, 4), keepdims=True) for x in (want, got)]
    assert build.evaluate(unseen, model=model)["worst_part"]["sqnr_db"] == pytest.approx(sqnr(*boxes), abs=0.5)


def test_parts_are_ports_of_their_own_in_every_format():
    build = compiled(detector(), normal(1, 8, 5, 5), target=U55, split_outputs=True, emit="c,tflite,pte", name="m")
    ports = [(port["name"], port["shape"][1], port.get("part_along")) for port in build.report["outputs"]]
    assert ports == [("output_0_0_4", 4, 1), ("output_0_4_7", 3, 1), ("output_1", 8, None)]
    assert b"M_OUTPUT_0_4_7_SCALE " in build.files["m.h"]


def sensors():
    return Function(lambda f, x: f((x - LEVELS) / UNITS) * UNITS + LEVELS, nn.Linear(4, 4))


def test_the_header_has_each_channels_scale_and_offset():
    model, x = sensors(), normal(1, 4, samples=128) * UNITS + LEVELS
    build = compiled(model, x, target=U55, io_scales="channel", emit="c", name="m")
    header = build.files["m.h"].decode()

    def real(port, elements):
        lists = (re.search(rf"M_{port}_{key} {{(.*)}}", header)[1].split(",") for key in ("SCALES", "OFFSETS"))
        scales, offsets = (
            np.array([float.fromhex(x.strip("f ()")) if "0x" in x else float(x.strip("f ()")) for x in each])
            for each in lists
        )
        return torch.tensor(elements * scales + offsets, dtype=torch.float32)

    (given,), (returned,) = firmware_of(build).golden(32)
    want, got = expected(model, real("INPUT_INPUTS_0", given))[0], real("OUTPUT", returned).numpy()
    assert min(sqnr(want[..., i] - float(LEVELS[i]), got[..., i] - float(LEVELS[i])) for i in range(4)) > 30
    assert "M_OUTPUT_SCALE " not in header and "M_OUTPUT_SCALE_AXIS 1" in header
    for refusing in ("tflite", "pte-float"):
        with pytest.raises(ArmpipeError, match="one scale for each port"):
            build.emit(refusing)


def test_alike_channels_keep_one_scale_and_floats_have_none():
    report = compiled(nn.Linear(8, 8), normal(1, 8, samples=128), target=U55, io_scales="channel").report
    assert not any("channels" in port for port in (*report["inputs"], *report["outputs"]))
    with pytest.raises(ArmpipeError, match="no scales to choose"):
        compiled(nn.Linear(8, 8), normal(1, 8), target=FP, split_outputs=True)
