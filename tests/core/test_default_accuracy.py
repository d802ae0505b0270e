"""With no flags, a build keeps its task on inputs that it has not seen, or fails."""

import tomllib
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armpipe
from armpipe import ArmpipeError
from armpipe.report.summary import summary
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import INT, NPUS, U55, U85, Function, as_module, cli, compiled, expected, normal

each_npu = pytest.mark.parametrize("target", NPUS)


def default(model, *columns, target=U55, **options):
    return compiled(model, *columns, target=target, min_sqnr=None, **options)


def results(model, draw, target, count=32, unseen=100):
    """The default build, and the model's and the executed stream's first output for fresh samples."""
    build, fresh = default(model, *draw(count), target=target), draw(unseen)
    return build, expected(model, *fresh)[0], build.run(fresh, stream=True)[0]


def noise(*shape):
    return lambda count: (normal(*shape, samples=count),)


def mlp(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def about_mean(want, got):
    return sqnr(want - want.mean(0), got - want.mean(0))


def kept(want, got):
    return np.mean(want.argmax(-1) == got.argmax(-1))


def ports(build):
    return [port["dtype"] for port in build.report["inputs"] + build.report["outputs"]]


@each_npu
@pytest.mark.parametrize("filler", [-1e9, -torch.inf, -1e4])
def test_a_masks_filler_sets_no_scale(target, filler):
    def draw(count):
        return normal(1, 16, samples=count), (torch.rand(count, 1, 10) < 0.3) & (torch.arange(10) > 0)

    _, want, got = results(Function(lambda f, x, m: f(x).masked_fill(m, filler), mlp(16, 32, 10)), draw, target)
    assert kept(want, got) >= 0.93 and sqnr(want[want > filler], got[want > filler]) > 25
    assert got[want <= filler].max() < got[want > filler].min() - 7


@each_npu
def test_logits_are_judged_without_their_offset(target):
    model = mlp(16, 32, 10)
    model[-1].bias.data -= 40
    build, want, got = results(model, noise(1, 16), target)
    assert kept(want, got) >= 0.93 and ports(build) == ["int8", "int16"]


@each_npu
@pytest.mark.parametrize(("level", "has_offset"), [(1013, False), (500_000, True)])
def test_a_regression_is_judged_about_its_mean(target, level, has_offset):
    build, want, got = results(Function(lambda f, x: f(x) * 8 + level, nn.Linear(16, 2)), noise(1, 16), target)
    assert about_mean(want, got) > 25 and ("channels" in build.report["outputs"][0]) == has_offset
    assert build.report["outputs"][0]["shape"] == [1, 2]


@each_npu
def test_parts_are_where_the_model_scales_them(target):
    gains = torch.tensor([1, 1, 1 / 300, 1 / 300])
    _, want, got = results(Function(lambda f, x: f(x).sigmoid() * gains, nn.Linear(16, 4)), noise(1, 16), target)
    assert min(sqnr(want[..., i], got[..., i]) for i in range(4)) > 25


@each_npu
def test_boxes_keep_their_scores_in_one_port(target):
    model = Function(
        lambda f, g, x: torch.cat([f(x).sigmoid() * 640, g(x).sigmoid()], 1), nn.Linear(16, 4), nn.Linear(16, 8)
    )
    build, want, got = results(model, noise(1, 16), target)
    assert sqnr(want[..., 4:], got[..., 4:]) > 25 and ports(build) == ["int8", "int16"]
    assert "8 bits" not in summary(build.report) and not build.report["notices"]


@each_npu
def test_an_anomaly_score_has_room_for_faults(target):
    model = Function(lambda f, x: (f(x) - x).square().mean(-1), mlp(32, 8, 32))
    build, faulty = default(model, normal(1, 32, samples=64), target=target), 1.42 * normal(1, 32, samples=100)
    assert sqnr(expected(model, faulty)[0], build.run(faulty, stream=True)[0]) > 20


@each_npu
def test_a_reciprocal_is_judged_by_its_relative_error(target):
    model = Function(lambda f, x: 1 / (0.01 + 10 * (3 * f(x)).sigmoid()), nn.Conv2d(4, 1, 3))
    _, want, got = results(model, noise(1, 4, 12, 12), target, unseen=16)
    assert np.sqrt(np.mean(np.square(got / want - 1))) < 0.056


@each_npu
def test_ties_make_no_false_peaks(target):
    def peaks(f, x):
        heat = f(F.interpolate(x, scale_factor=4, mode="bilinear")).sigmoid()
        return heat * (F.max_pool2d(heat, 3, 1, 1) == heat)

    _, want, got = results(Function(peaks, nn.Conv2d(2, 2, 5)), noise(1, 2, 5, 5), target, unseen=16)
    assert np.mean((want > 0) != (got > 0)) < 0.1 * np.mean(want > 0)


@each_npu
def test_one_sample_counts_once(target):
    model, fresh = mlp(16, 32, 8), normal(1, 16, samples=100)
    build = default(model, normal(1, 16, samples=1).expand(32, 1, 16), target=target)
    assert not build.report["accuracy"]["held_out"] and "means little" in build.report["notices"][0]
    assert sqnr(expected(model, fresh)[0], build.run(fresh, stream=True)[0]) > 25


def test_the_figure_holds_on_fresh_data():
    excess = []
    for seed in range(8):
        torch.manual_seed(seed)
        model, fresh = mlp(16, 64, 64, 12), normal(1, 16, samples=300)
        build = default(model, normal(1, 16), target=INT)
        (want,), (got,) = expected(model, fresh), build.run(fresh)
        excess.append(build.report["accuracy"]["sqnr_db"] - sqnr(want - want.mean(), got - want.mean()))
    assert np.mean(excess) < 3 and "±" in summary(build.report)


@each_npu
def test_raw_sensors_get_a_scale_for_each(target):
    units, levels = torch.tensor([500.0, 0.5, 20.0, 0.002]), torch.tensor([0.0, 101325.0, 20.0, 0.0])
    model = Function(lambda f, x: f((x - levels) / units), nn.Linear(4, 12))
    _, want, got = results(model, lambda count: (normal(1, 4, samples=count) * units + levels,), target, count=64)
    assert sqnr(want, got) > 25


@each_npu
def test_a_branch_that_is_not_taken_sets_no_scale(target):
    def gain(f, x):
        return torch.where(x.abs().amax() > 0.1, f(x / x.abs().amax()), f(x))

    def draw(count):
        return (normal(1, 64, samples=count) * (torch.arange(count) % 3 > 0)[:, None, None],)

    assert sqnr(*results(Function(gain, nn.Linear(64, 16)), draw, target)[1:]) > 25


@each_npu
def test_whole_numbers_pixels_and_sound_stay_exact(target):
    def draw(count):
        return normal(1, 64, samples=count), torch.randint(5, (count, 1, 64)).float()

    assert sqnr(*results(lambda x, grade: torch.cat([x * (grade > i) for i in range(4)]), draw, target)[1:]) > 30
    (port,) = default(nn.Conv2d(3, 4, 3), torch.randint(200, (8, 1, 3, 8, 8)) / 255, target=target).report["inputs"]
    assert (port["dtype"], port["scale"], port["zero_point"]) == ("int8", 1 / 255, -128)
    model, sound = nn.Conv1d(1, 8, 32, 16, bias=False), (normal(1, 1, 256, samples=48) * 2000).round() / 32768
    build, quiet = default(model, sound[:32], target=target), (sound[32:] * 3276.8).round() / 32768
    assert [build.report["inputs"][0][key] for key in ("dtype", "scale")] == ["int16", 2**-15]
    assert sqnr(expected(model, quiet)[0], build.run(quiet, stream=True)[0]) > 18


def test_ports_with_a_scale_for_each_channel_leave_room_for_unseen_values():
    spread, usual = torch.tensor([0.1, 0.1, 200, 200, 0.5]), torch.tensor([0, 9.81, 0, 0, 1013])
    decibels = []
    for seed in range(6):
        x = torch.randn(332, 1, 5, generator=torch.Generator().manual_seed(seed)) * spread + usual
        build = compiled(lambda x: (x - usual) / spread, x[:32], target=INT, io_scales="channel")
        decibels.append(sqnr(((x[32:] - usual) / spread).numpy(), build.run(x[32:])[0]))
    assert np.mean(decibels) > 30


class Running(nn.Module):
    def __init__(self, update, result=lambda h, x: h + 0, dtype=torch.float32):
        super().__init__()
        self.update, self.result = update, result
        self.register_buffer("h", torch.zeros(1, 4, dtype=dtype))

    def forward(self, x):
        self.h.copy_(self.update(self.h, x))
        return self.result(self.h, x)


@each_npu
@pytest.mark.parametrize(
    "make",
    [
        lambda: Running(lambda h, x: 0.99 * h + 0.01 * x),
        lambda: Running(lambda h, x: 0.998 * h + 0.002 * x),
        lambda: Running(lambda h, x: (h + 1).clamp(max=900), lambda h, x: x * h / 900),
        lambda: Running(lambda h, x: h + 1, lambda h, x: x * (h % 5), torch.int32),
        lambda: Running(lambda h, x: torch.maximum(0.999 * h, x.abs()), lambda h, x: x / (h + 0.1)),
        lambda: Running(lambda h, x: (h + 0.125) % 4, lambda h, x: x * (h * torch.pi / 2).sin()),
    ],
)
def test_state_holds_long_after_calibration_ends(target, make):
    build, long = default(make(), normal(1, 4) + 1, target=target, effort=0), normal(1, 4, samples=1200) + 1
    assert sqnr(expected(make(), long)[0][-200:], build.run(long)[0][-200:]) > 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_state_that_grows_without_end_is_refused_unless_the_firmware_resets_it(dtype):
    model, x = Running(lambda h, x: h + 1, lambda h, x: x + h / 10, dtype), normal(1, 4)
    with pytest.raises(ArmpipeError, match=r"The state h grows without end.*several sequences"):
        default(model, x)
    build = armpipe.compile(model, (x[0],), target=U55, calibration={"x": x, "sequence": np.arange(32) // 8})
    assert sqnr(expected(model, x[:8])[0], build.run(x[:8], stream=True)[0]) > 25


@each_npu
@pytest.mark.parametrize("is_bounded", [True, False], ids=["behind a tanh", "read as it is"])
def test_a_cell_that_counts_up_saturates_only_where_no_output_misses_it(target, is_bounded):
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cells", torch.zeros(1, 32))

        def forward(self, x):
            is_counter = torch.arange(32) == 0
            self.cells.copy_(self.cells * torch.where(is_counter, 1, 0.9) + x / 10 + 25.0 * is_counter)
            return self.cells.tanh() if is_bounded else self.cells[:, :1] / 1e3 + x[:, :1]

    seen, fresh = normal(1, 32, samples=240), normal(1, 32, samples=400 if is_bounded else 100)
    calibration = {"x": seen, "sequence": np.arange(240) // 120}
    build = armpipe.compile(Cells(), (seen[0],), target=target, calibration=calibration)
    assert any("cells saturates" in notice for notice in build.report["notices"]) == is_bounded
    assert sqnr(expected(Cells(), fresh)[0], build.run(fresh, stream=True)[0]) > 25


def cancelling(offset=200):
    """A large offset takes the codes of a tensor, and then cancels."""

    def cancel(first, second, x):
        y = first(x)
        return second(y - y.flip(0))

    first = nn.Linear(8, 8)
    first.bias.data += offset
    return Function(cancel, first, nn.Linear(8, 8, bias=False))


@each_npu
def test_layers_are_widened_behind_ports_that_work_and_the_recipe_repeats(target):
    model, x = cancelling(), normal(4, 8)
    build, fresh = default(model, x, target=target), normal(4, 8)
    search = build.report["search"]
    assert sqnr(expected(model, fresh)[0], build.run(fresh, stream=True)[0]) > 25 and ports(build) == ["int8"] * 2
    assert search["before"] < 15 and f"cycles (+{build.report['cycles'] - search['cycles_before']:,})" in summary(
        build.report
    )
    again = default(model, x, target=target, recipe=tomllib.loads(build.files["recipe.toml"].decode()))
    assert again.files == build.files


def test_the_price_of_widening_leaves_out_what_weights_in_sram_save():
    model, x = cancelling(), normal(4, 8)
    in_flash, in_sram = (default(model, x, target=None, board="himax-we2", sram_weights=size) for size in (0, None))
    more = in_flash.report["cycles"] - in_flash.report["search"]["cycles_before"]
    assert in_sram.report["cycles"] < in_flash.report["cycles"]
    assert f"cycles ({more:+,}) with the weights in flash" in summary(in_sram.report)


@pytest.mark.parametrize("choice", [{"activations": "int8"}, {"recipe": {"operators": {"*": {"activations": "int8"}}}}])
def test_precisions_that_were_chosen_stay(choice):
    report = default(cancelling(50), normal(4, 8), **choice).report
    assert report["search"] is None and report["accuracy"]["sqnr_db"] < 22


def test_a_ruined_build_fails_and_leaves_the_earlier_one(tmp_path):
    model, x = as_module(cancelling(2000)), normal(4, 8)
    torch.export.save(torch.export.export(model, (x[0],)), tmp_path / "m.pt2")
    np.save(tmp_path / "x.npy", x.numpy())
    compiled(model, x, target=U55).save(tmp_path / "out")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    flags = ["--calibration", "x.npy", "--activations", "int8", "--emit", "c", "-o", "out"]
    done = cli("compile", "m.pt2", "--target", U55, *flags, cwd=tmp_path)
    assert done.returncode == 1 and "would not do its task" in done.stderr and "layers.0" in done.stderr
    assert "--activations int16" in done.stderr and "Traceback" not in done.stderr
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
    recipe = tomllib.loads(before["recipe.toml"].decode())
    assert default(model, x, recipe=recipe).report["accuracy"]["sqnr_db"] < 10
    assert armpipe.compile(model, (x[0],), target=U55, random_calibration=True).report["search"] is None


def test_what_16_bits_cannot_mend_is_refused_without_advice_to_try_them():
    with pytest.raises(ArmpipeError, match="16 bits do not mend it") as raised:
        default(cancelling(1e6), normal(4, 8))
    assert "--activations" not in str(raised.value)


@each_npu
def test_the_search_widens_the_weights_that_bound_it_and_no_others(target):
    exact, layer = nn.Linear(32, 32), nn.Linear(32, 32)
    exact.weight.data = torch.randint(-1, 2, (32, 32)).float()
    model, fresh = nn.Sequential(exact, layer), normal(8, 32, samples=4)
    build = compiled(model, normal(8, 32), target=target, min_sqnr=60)
    calls = tomllib.loads(build.files["recipe.toml"].decode())["calls"]
    assert {name: settings.get("weights") for name, settings in calls.items()} == {"linear": None, "linear_1": "int16"}
    assert sqnr(expected(model, fresh)[0], build.run(fresh, stream=True)[0]) > 59
    assert build.report["verification"]["repairs"] == []


def test_16_bits_are_not_bounded_by_equalised_channels_that_meet_relu6():
    first, second = nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 1, groups=8)
    first.weight.data *= torch.logspace(1, 0, 8)[:, None, None, None]
    model, x = nn.Sequential(first, nn.ReLU6(), second), normal(1, 4, 4, 4)
    build = compiled(model, x, target=U85, activations="int16", weights="int16")
    louder = x.clamp(-2, 2) * 2
    torch.testing.assert_close(
        torch.from_numpy(build.run(louder, stream=True)[0]), torch.vmap(model)(louder), atol=0.01, rtol=0
    )
