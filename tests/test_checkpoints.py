"""Checkpoints from torchao's `quantize_`, PT2E's reference representation, and parameters in training."""

import io
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.quantization.granularity import PerAxis, PerGroup
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import armpipe
from armpipe.pt2e import Quantizer
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe.tosa import reader
from helpers import FP, U55, U85, check, expected, normal

# Each with whether its weights keep their integers, and whether it quantises activations dynamically.
CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig, True, False),
    "int8 dynamic": (ao.Int8DynamicActivationInt8WeightConfig, True, True),
    "int8 by group": (lambda: ao.Int8WeightOnlyConfig(granularity=PerGroup(16)), False, False),
    "int4": (lambda: ao.IntxWeightOnlyConfig(torch.int4, PerAxis(0)), True, False),
    "int4 by group": (lambda: ao.IntxWeightOnlyConfig(torch.int4, PerGroup(16)), False, False),
    "int4 by group dynamic": (lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(16)), False, True),
}


def checkpoint(config):
    model = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 16)).eval()
    ao.quantize_(model, config)
    return model


@pytest.mark.parametrize("name", CONFIGS)
def test_a_checkpoint_keeps_its_integers_or_says_that_it_cannot(name):
    config, is_kept, is_dynamic = CONFIGS[name]
    model = checkpoint(config())
    build = check(model, normal(2, 32, samples=64), target=U55)
    notices = " ".join(build.report["notices"])
    assert ("quantised again" not in notices, "dynamically" in notices) == (is_kept, is_dynamic)
    graph = reader.read(build.files[build.report["partitions"][0]["tosa"]])
    weights = [node.inputs[1].value for node in graph.nodes() if node.op == "tosa.CONV2D"]
    for layer, codes in zip(model[::2], weights, strict=True):
        assert np.array_equal(codes.ravel(), layer.weight.qdata.ravel()) == is_kept


@pytest.mark.parametrize(("name", "target"), [("int8", FP), ("int4 by group dynamic", U85)])
def test_a_saved_checkpoint_is_read(name, target, tmp_path):
    model, x = checkpoint(CONFIGS[name][0]()), normal(2, 32)
    torch.export.save(torch.export.export(model, (x[0],)), tmp_path / "m.pt2")
    build = armpipe.compile(tmp_path / "m.pt2", target=target, calibration=(x,), strict=True)
    assert sqnr(expected(model, x)[0], build.run((x,))[0]) > (100 if target == FP else 30)


def test_a_saved_subclass_runs_nothing_that_it_names(tmp_path):
    class Saves:
        def __reduce__(self):
            return torch.save, (1, str(tmp_path / "mark"))

    torch.export.save(
        torch.export.export(checkpoint(ao.Int8WeightOnlyConfig()), (torch.ones(2, 32),)), tmp_path / "m.pt2"
    )
    torch.save(Saves(), payload := io.BytesIO())
    with zipfile.ZipFile(tmp_path / "m.pt2") as good, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, payload.getvalue() if name.endswith("/weight_0") else good.read(name))
    with pytest.raises(armpipe.ArmpipeError, match="pickled object"):
        armpipe.compile(tmp_path / "bad.pt2", target=FP)
    assert not (tmp_path / "mark").exists()


def test_the_reference_representation_is_refused_with_advice():
    x = normal(2, 8)
    prepared = prepare_pt2e(torch.export.export(nn.Linear(8, 4).eval(), (x[0],)).module(), Quantizer(per_channel=False))
    prepared(x[0])
    exported = torch.export.export(convert_pt2e(prepared, use_reference_representation=True), (x[0],))
    with pytest.raises(armpipe.ArmpipeError, match="leave use_reference_representation out"):
        armpipe.compile(exported, target=U55, calibration=(x,))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.gain


def test_a_parameter_outgrows_its_first_range_in_training():
    prepared = prepare_qat_pt2e(torch.export.export(Gain(), (torch.ones(64),)).module(), Quantizer(training=True))
    optimiser = torch.optim.Adam(prepared.parameters(), 0.02)
    for x in normal(64, samples=300):
        optimiser.zero_grad()
        (prepared(x) - 2 * x).square().mean().backward()
        optimiser.step()
    assert prepared.gain.item() == pytest.approx(2, abs=0.03)
