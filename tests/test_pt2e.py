"""Models that torchao has quantised keep their scales."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import armpipe
from armpipe.pt2e import Quantizer
from helpers import FP, INT, NPUS, U85, Function, normal

pytestmark = pytest.mark.filterwarnings("ignore")
decomposed = torch.ops.quantized_decomposed


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.ReLU6())
        self.grouped = nn.Conv2d(8, 8, 1, groups=2)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x), 2)
        x = torch.cat([torch.relu(x + self.grouped(self.depthwise(x))), nn.functional.hardswish(x)], 1)
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def calibrated(model, x, **choices):
    prepared = prepare_pt2e(torch.export.export(model.eval(), (x[0],)).module(), Quantizer(**choices))
    for sample in x:
        prepared(sample)
    return torch.export.export(convert_pt2e(prepared), (x[0],))


def scales(program):
    return [node.args[1:3] for node in program.graph.nodes if node.target is decomposed.quantize_per_tensor.default]


def codes_apart(build, program, x):
    module = program.module()
    wanted = torch.stack([module(sample) for sample in x]).detach().numpy()
    return np.rint(np.abs(build.run(x)[0] - wanted) / scales(program)[-1][0])


@pytest.fixture(scope="module")
def trained():
    """The converted program, with the prepared model before and after training, and the losses."""
    torch.manual_seed(0)
    x = normal(4, 3, 8, 8, samples=40)
    labels = (x[:, :, 0].mean((2, 3)) > 0).long()
    prepared = prepare_qat_pt2e(torch.export.export(Cnn(), (x[0],)).module(), Quantizer(training=True))
    before, optimiser = copy.deepcopy(prepared.state_dict()), torch.optim.Adam(prepared.parameters(), 0.01)
    for batch, wanted in zip(x, labels, strict=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(prepared(batch), wanted).backward()
        optimiser.step()
    after = copy.deepcopy(prepared.state_dict())
    converted = pt2e.move_exported_model_to_eval(convert_pt2e(prepared))
    return torch.export.export(converted, (x[0],)), before, after


def test_training_moves_every_weight_and_the_batch_norms_statistics(trained):
    _, before, after = trained
    live = [name for name in before if name.endswith((".weight", "running_mean", "running_var"))]
    assert len(live) == 10
    assert not [name for name in live if torch.equal(before[name], after[name])]


@pytest.mark.parametrize("target", NPUS)
def test_a_trained_cnn_is_within_one_code_of_torch(trained, target):
    program = trained[0]
    build = armpipe.compile(program, target=target, effort=0, strict=True)
    ports = [*build.report["inputs"], *build.report["outputs"]]
    assert [(port["scale"], port["zero_point"]) for port in ports] == [scales(program)[0], scales(program)[-1]]
    apart = codes_apart(build, program, normal(4, 3, 8, 8, samples=16))
    assert apart.max() <= 1
    assert apart.mean() < 0.1


@pytest.mark.parametrize("choices", [{}, {"activations": "int16"}, {"weights": "int4", "per_channel": False}], ids=str)
def test_a_calibrated_model_keeps_its_scales(choices):
    shared = nn.Conv2d(4, 4, 3, padding=1)
    model = nn.Sequential(nn.ConvTranspose2d(3, 4, 2, 2), nn.ReLU(), shared, shared, nn.Flatten(), nn.Linear(144, 8))
    x = normal(1, 3, 3, 3, samples=8)
    program = calibrated(model, x, **choices)
    build = armpipe.compile(program, target=U85, effort=0, strict=True)
    assert build.report["outputs"][0]["dtype"] == choices.get("activations", "int8")
    # A 48-bit sum is rescaled by a multiplier of 15 bits, which alone can be worth a code of 16.
    assert codes_apart(build, program, x).max() <= (3 if "activations" in choices else 1)


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.AdaptiveAvgPool2d(1),
        lambda: nn.AdaptiveAvgPool2d(2),
        lambda: nn.AvgPool2d(3, 1, 1),
        lambda: nn.Conv2d(4, 8, 4, 4),
        lambda: nn.Conv2d(4, 4, 5, 4, groups=4),
    ],
    ids=["mean", "adaptive pool", "padded pool", "long stride", "depthwise long stride"],
)
def test_layers_that_an_npu_does_its_own_way_are_within_one_code(layer, target):
    x = normal(1, 4, 12, 12, samples=4)
    program = calibrated(nn.Sequential(nn.Tanh(), layer()), x)
    assert codes_apart(armpipe.compile(program, target=target, effort=0, strict=True), program, x).max() <= 1


def test_a_saved_model_needs_neither_torchao_nor_data(trained, tmp_path):
    torch.export.save(trained[0], tmp_path / "model.pt2")
    script = "import sys; sys.modules['torchao'] = None; from armpipe.cli import main; main()"
    arguments = ["compile", tmp_path / "model.pt2", "--target", INT, "--strict", "-o", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert codes_apart(armpipe.Build.load(tmp_path / "out"), trained[0], normal(4, 3, 8, 8, samples=2)).max() <= 1


def test_layers_left_in_float_are_named_and_need_data():
    x = normal(2, 8, samples=8)
    program = calibrated(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)), x, leave=["1"])
    with pytest.raises(armpipe.ArmpipeError, match=r"needs calibration data.*no scale is given for.*aten.linear"):
        armpipe.compile(program, target=INT)
    assert codes_apart(armpipe.compile(program, target=INT, calibration=x), program, x).max() <= 2
    assert codes_apart(armpipe.compile(program, target=FP, strict=True), program, x).max() <= 1
    with pytest.raises(armpipe.ArmpipeError, match="matches no module"):
        calibrated(nn.Linear(8, 8), x, leave=["head"])


def unsigned(x, scale, zero_point):
    grid = scale, zero_point, 0, 255, torch.uint8
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid)


def fake_weights(layer, x):
    steps = torch.linspace(0.003, 0.01, 8)
    weight = torch.fake_quantize_per_channel_affine(
        layer.weight, steps, torch.zeros(8, dtype=torch.int32), 0, -128, 127
    )
    y = nn.functional.linear(unsigned(x, 0.03, 120), weight) * torch.linspace(-1, 2, 8)
    return torch.fake_quantize_per_tensor_affine(y, 0.05, 3, -20, 20)


def test_unsigned_codes_narrow_ranges_and_fake_quantisation():
    model, x = Function(fake_weights, nn.Linear(8, 8)).eval(), normal(4, 8, samples=8)
    build = armpipe.compile(model, (x[0],), target=INT, strict=True)
    assert (build.report["inputs"][0]["scale"], build.report["inputs"][0]["zero_point"]) == (0.03, -8)
    np.testing.assert_allclose(build.run(x)[0], model(x).detach(), atol=1e-6)


def test_codes_that_change_between_quantize_and_dequantize_are_not_taken_for_a_pair():
    def model(x):
        codes = decomposed.quantize_per_tensor(x, 0.05, 2, -100, 100, torch.int8)
        return decomposed.dequantize_per_tensor(codes + 5, 0.05, 2, -128, 127, torch.int8), codes

    x = normal(4, 8, samples=8)
    values, codes = armpipe.compile(Function(model), (x[0],), target=INT, calibration=x, strict=True).run(x)
    np.testing.assert_array_equal(codes, model(x)[1])
    np.testing.assert_allclose(values, model(x)[0], atol=1e-6)


def test_weights_with_a_zero_point_are_not_clipped():
    codes, x = torch.randint(-128, 128, (8, 8), dtype=torch.int8), normal(4, 8, samples=8)
    model = Function(lambda x: x @ decomposed.dequantize_per_tensor(codes, 0.01, 100, -128, 127, torch.int8))
    assert armpipe.compile(model, (x[0],), target=INT, calibration=x).report["accuracy"]["sqnr_db"] > 30
