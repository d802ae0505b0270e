"""What the campaign has found, shrunk. The faults of Vela's that it found are in test_npu_limits.py."""

import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import helpers
from armpipe import ArmpipeError
from fuzz.campaign import checked
from fuzz.checks import Fault, check
from fuzz.methods import check_methods
from helpers import FP, NPUS, U55, U85

FINDINGS = tomllib.loads(Path(__file__).with_name("findings.toml").read_text())


def case(seed):
    cause = FINDINGS[seed].get("cause")
    marks = [pytest.mark.xfail(raises=(Fault, ArmpipeError), strict=True, reason=cause)] if cause else []
    return pytest.param(FINDINGS[seed], marks=marks, id=seed)


@pytest.mark.parametrize("finding", list(map(case, FINDINGS)))
def test_a_finding(finding):
    checked(finding["script"], **finding["options"])


# Each result lies so far past its grid that TOSA would leave a single RESCALE undefined.
SATURATING = [
    """v0 = given(0, [1, 3], 6e6, 2e6)
outputs = [aten.gru_cell(v0, v0, fixed(1, [9, 3], 1.0, 0), fixed(2, [9, 3], 1.0, 0), None, fixed(3, [9], 1e4, 0))]""",
    """v0 = given(0, [4, 8], 1e4, 0)
v1, v2 = aten.linear(v0, fixed(1, [3, 8], 1e3, 0)), aten.mul(v0, aten.flip(v0, [0]))
outputs = [aten.clamp(v1, -1e-3, 1e-3), aten.clamp(v2, -1e-3, 1e-3)]""",
    """v0 = given(0, [4, 8], 1.0, 0)
outputs = [aten.tanh(aten.sub(given(1, [4, 8], 1.0, 0), aten.cumsum(aten.mul(v0, 1e8), 1)))]""",
]


@pytest.mark.parametrize("script", SATURATING, ids=range(len(SATURATING)))
@pytest.mark.parametrize(("target", "activations"), [(U55, "int16"), (U85, "int8")])
def test_a_huge_factor_saturates(script, target, activations):
    check(script, target, effort=0, activations=activations)


def test_a_padded_pool_with_a_long_stride_and_few_windows_runs_on_the_u55():
    script = """v0 = given(0, [1, 9, 1, 16], 1.0, 0)
outputs = [aten.avg_pool2d(v0, [2, 1], [3, 5], [0, 0], True), aten.max_pool2d(v0, [1, 9], [5, 4], [0, 4])]"""
    assert not check(script, U55, effort=0).build.report["cpu_ops"]


def test_weights_may_be_reversed_along_an_axis_of_one():
    script = """v0 = given(0, [4, 1, 1], 1.0, 0)
outputs = [aten.conv_transpose1d(v0, fixed(1, [1, 1, 3], 0.5, 0), None, [2], [0], [1], 1, [2])]"""
    check(script, U55, effort=0)


@pytest.mark.parametrize("target", [FP, U55])
def test_what_reads_only_the_constant_part_of_a_tensor_is_folded(target):
    script = """v0 = given(0, [1, 3], 1.0, 0)
v1 = aten.slice(aten.cat([fixed(1, [2, 3], 1.0, 0), v0]), 0, 0, 2)
outputs = [aten.hardsigmoid(v1), aten.add(v0, aten.softmax(aten.linear(v1, fixed(2, [3, 3], 1.0, 0)), 1))]"""
    check(script, target)


def test_a_causal_mask_holds_against_large_scores():
    script = """v0 = given(0, [6, 6, 4], 1e4, 4e3)
outputs = [aten.scaled_dot_product_attention(v0, v0, v0, None, 0.0, True)]"""
    check(script, FP)


def test_wrapping_what_was_cropped_away_is_declined():
    build = helpers.compiled(lambda x: F.pad(x, (-1, 1), "circular"), helpers.normal(2, 3, 1), target=FP)
    assert "crops away" in build.report["cpu_layers"][0]["reason"]


@pytest.mark.parametrize("target", NPUS)
def test_a_wide_average_of_noise_is_not_rounded_to_its_inputs_step(target):
    helpers.check(lambda x: F.avg_pool2d(x, 8), helpers.normal(1, 4, 16, 16), target=target, db=35, effort=0)


def test_a_copy_may_run_on_into_the_padding_behind_a_state():
    script = """v0 = given(664, [1, 5, 5, 1, 2], 3.0, 24)
v1 = aten.linear(v0, fixed(7812, [2, 2], 1.5, 0.0), None)
outputs = [v1]"""
    build = check_methods(script, "ethos-u85-128", memory_mode="Sram_Only", effort=0).build
    assert build.report["verification"]["verified"]


def test_a_function_that_keeps_turning_is_not_tabled_by_octaves():
    x = helpers.normal(17, 4) * 8
    helpers.check(lambda x: (x.sin().abs() + 0.01).log(), x, target=U85, activations="int16", db=20)


def test_operators_that_vela_refuses_only_together_are_kept_apart():
    script = """v0 = given(0, [1, 2, 99, 4], 1.0, 0)
outputs = [aten.flip(aten.conv2d(v0, fixed(1, [2, 2, 3, 3], 0.5, 0.0), None, [1, 2], [1, 2], [1, 2], 1), [0, 1, 3])]"""
    assert not check(script, "ethos-u85-1024", effort=0).build.report["cpu_ops"]


def test_a_wide_padded_average_needs_no_repair_on_the_u85():
    script = """v0 = given(0, [1, 7, 2, 17], 1.0, 0)
outputs = [aten.constant_pad_nd(aten.avg_pool2d(v0, [1, 9], [1, 2], [0, 4], False, False), [0, 1])]"""
    assert check(script, U85, effort=0).build.report["verification"]["repairs"] == []


@pytest.mark.parametrize("target", [FP, U85])
def test_a_convolution_that_reads_only_padding_is_its_bias(target):
    script = """v0 = given(0, [2, 6, 3, 12], 1e4, 0)
outputs = [aten.conv2d(v0, fixed(1, [6, 1, 1, 2], 50.0, 0), fixed(2, [6], 1.0, 0), [5, 2], [2, 1], [3, 1], 6)]"""
    check(script, target)


def test_a_finer_table_adds_nothing_past_its_end():
    script = """v0 = given(0, [16, 30], 2.43, 0.43)
outputs = [aten.mul(v0, aten.to.dtype(aten.ge(v0, 1.0), torch.float32))]"""
    check(script, U55, effort=0, activations="int16")


def test_one_dilated_window_needs_no_repair_on_the_u85():
    script = """v0 = given(0, [1, 6, 2, 3], 1.0, 0)
outputs = [aten.conv2d(v0, fixed(1, [8, 6, 5, 5], 0.5, 0), None, [2, 2], [10, 2], [5, 1])]"""
    assert check(script, U85, effort=0, activations="int16").build.report["verification"]["repairs"] == []


def test_a_logarithm_of_powers_far_below_their_peak_is_tabled_by_octaves():
    x = helpers.normal(4, 64) * torch.logspace(-2.5, 0, 64)
    helpers.check(lambda x: (x.square().sum(0) + 1e-7).log(), x, target=U85, activations="int16", db=45)


def test_a_table_by_octaves_spends_its_knots_on_the_octaves_that_16_bits_have():
    script = """v0 = given(8224, [2, 1, 3, 2], 3.0, 0)
outputs = [aten.log(aten.add.Tensor(aten.abs(v0), 0.01))]"""
    check(script, U55, effort=0, activations="int16")


def test_a_sine_over_hundreds_of_radians_in_16_bits():
    script = """v0 = aten.abs(given(6441, [4, 4], 1000, -333))
outputs = [aten.slice(aten.sin(aten.cat([v0, given(6788, [4, 3], 1.0, -2)], -1)), 0, 2, 3, 1)]"""
    check(script, U85, effort=0, activations="int16")


@pytest.mark.parametrize("target", NPUS)
def test_a_periodic_function_is_reduced_to_one_turn(target):
    x = helpers.normal(4, 64) * 20
    helpers.check(lambda x: (3 * x + 1).cos().square(), x, target=target, activations="int16", db=40)


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize(
    "cleared", [torch.nan_to_num, lambda y: torch.where(y.isnan(), 0.0, y)], ids=["nan_to_num", "isnan"]
)
def test_a_row_that_is_wholly_masked_loses_its_nan_though_calibration_had_none(target, cleared):
    def attention(scores, kept):
        return cleared((scores + torch.where(kept, 0.0, -torch.inf)).softmax(-1))

    scores, kept = helpers.normal(4, 8), (helpers.normal(4, 8) > 0) | (torch.arange(8) == 0)
    build = helpers.compiled(attention, scores, kept, target=target)
    fresh, kept = helpers.normal(4, 8, samples=len(kept)), kept & (torch.arange(4) != 2)[:, None]
    (actual,) = build.run((fresh, kept), stream=True)
    torch.testing.assert_close(torch.from_numpy(actual), attention(fresh, kept), rtol=0, atol=0.05)


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_clamp_far_narrower_than_its_shared_operand_gives_its_bounds(activations):
    x = helpers.normal(4, 16).sign() * 1e4 + helpers.normal(4, 16) * 1e3
    helpers.check(lambda x: (x.flip(0), x.clamp(-1, 1)), x, target=U55, activations=activations)
