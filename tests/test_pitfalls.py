"""Where PyTorch, TOSA and integers part ways."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import FP, INT, NPUS, U55, U85, Function, check, normal

TARGETS = [FP, *NPUS]


def uniform(low, high, *shape):
    return torch.empty(32, *shape).uniform_(low, high)


def side_by_side(*layers):
    return Function(lambda *given: [layer(given[-1]) for layer in given[:-1]], *layers)


def trained(norm):
    for values in (*norm.parameters(), norm.running_mean, norm.running_var):
        if values is not None:
            nn.init.uniform_(values, 0.5, 1.5)
    return norm


def test_in_place_forms_give_the_same_build():
    mask, x = torch.rand(16) > 0.5, normal(16)
    plain = check(lambda x: (x * 2).relu().add(x).masked_fill(mask, 1), x, target=U85)
    in_place = check(lambda x: (x * 2).relu_().add_(x).masked_fill_(mask, 1), x, target=U85)
    assert (plain.run((x,))[0] == in_place.run((x,))[0]).all()


@pytest.mark.parametrize("target", NPUS)
def test_a_shared_weight_meets_inputs_of_unlike_scales(target):
    model = Function(lambda f, x: [f(x), f(x * 50), F.linear(x, f.weight.t())], nn.Linear(16, 16))
    check(model, normal(1, 16), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_batch_norm_anywhere_and_optional_pieces_absent(target):
    model = side_by_side(
        nn.Sequential(nn.Flatten(), nn.Linear(64, 8, bias=False), trained(nn.BatchNorm1d(8))),
        trained(nn.BatchNorm2d(4, affine=False)),
        trained(nn.BatchNorm2d(4, track_running_stats=False)),
        nn.LayerNorm(4, elementwise_affine=False),
        Function(lambda x: [F.max_pool2d(x, 2), F.avg_pool2d(x, 2)]),
    )
    check(model, normal(2, 4, 4, 4), target=target, db=None if target == FP else 25)


@pytest.mark.parametrize("target", [FP, U85])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_element_order_survives_any_layout(layout, target):
    def model(conv, linear, x):
        y = conv(x.contiguous(memory_format=layout))
        return y.flatten(1), y.reshape(1, 5, -1), linear(y.flatten(1)), F.adaptive_avg_pool2d(y, 1)

    model = Function(model, nn.Conv2d(3, 4, 3), nn.Linear(60, 8)).to(memory_format=layout)
    check(model, uniform(0, 1, 1, 3, 5, 7), target=target)


def test_wide_types_are_narrowed_only_where_they_fit():
    ids = torch.randint(9, (4, 5))
    check(lambda i, x: [i * 1000, x * 2], ids, normal(5, samples=4).double(), target=FP)
    (layer,) = check(lambda i: i < 2**40, ids, target=FP, whole=False).report["cpu_layers"]
    assert "does not fit int32" in layer["reason"]


@pytest.mark.parametrize("target", TARGETS)
def test_what_an_average_counts(target):
    def model(x):
        padded = [F.avg_pool2d(x, 3, 2, 1, ceil, count) for ceil in (False, True) for count in (False, True)]
        dropped = F.avg_pool2d(x, 2, 3, 1, ceil_mode=True), F.max_pool2d(-x, 2, 3, 1, ceil_mode=True)
        return padded, dropped, F.avg_pool2d(x, 3, 2, 1, True, divisor_override=5), F.adaptive_avg_pool2d(x, (3, 5))

    check(model, uniform(0.5, 1, 1, 4, 8, 7), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_windows_that_do_not_fit_their_stride(target):
    model = side_by_side(
        nn.Conv2d(3, 4, 3, 3), nn.MaxPool2d(3, 2), nn.ConvTranspose2d(3, 2, 3, 2), nn.Conv2d(3, 2, 1, 5)
    )
    check(model, normal(1, 3, 8, 10), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_resizes_read_where_pytorch_reads(target):
    def model(x):
        nearest = [F.interpolate(x[..., :5, :5], scale_factor=factor) for factor in (1.7, 2.1, 0.5)]
        sizes = [(size, corners) for size in (2, 64) for corners in (False, True)]
        return nearest, [F.interpolate(x, size, mode="bilinear", align_corners=corners) for size, corners in sizes]

    check(model, normal(1, 2, 32, 32), target=target, unseen=(normal(1, 2, 32, 32, samples=16),))


@pytest.mark.parametrize("target", TARGETS)
def test_ranks_scalars_on_the_left_and_alpha(target):
    def model(x, y):
        return x + y, 1 - x, 2 / y, torch.add(x, y, alpha=3), torch.sub(y, x, alpha=0.5), torch.rsub(x, y, alpha=2)

    check(model, normal(2, 3, 8), uniform(1, 2, 8), target=target)


@pytest.mark.parametrize("target", NPUS)
def test_unlike_ranges_do_not_share_a_scale(target):
    def model(large, small):
        return torch.maximum(large, small), torch.minimum(-large, small), large + small, torch.cat([small, small * 3])

    check(model, uniform(-100, 0, 64), uniform(0, 1, 64), target=target)


@pytest.mark.parametrize("target", [INT, U55])
def test_clamps_and_padding_know_the_zero_point(target):
    def model(conv, x):
        y = conv(x)
        return torch.cat([y.relu(), y], 1), torch.cat([F.relu6(y * 4), x - 4], 1), F.max_pool2d(-x, 3, 1, 1)

    check(Function(model, nn.Conv2d(4, 4, 3, padding=1)), uniform(1, 3, 1, 4, 6, 6), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_padding_with_minus_infinity_sets_no_scale(target):
    def model(x):
        return F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2), F.max_pool2d(x, 3, 2, 1, dilation=2)

    check(model, uniform(-2, -1, 1, 4, 12, 12), target=target)


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("fill", [-torch.inf, -1e9])
def test_masked_positions_are_zero_and_set_no_scale(fill, target):
    x, mask = normal(4, 16), torch.arange(16) >= torch.randint(4, 16, (32, 4, 1))
    build = check(lambda x, mask: x.masked_fill(mask, fill).softmax(-1), x, mask, target=target)
    assert not build.run((x[:2], mask[:2]))[0][mask[:2].numpy()].any()


@pytest.mark.parametrize("target", NPUS)
def test_dead_channels_and_tiny_weights(target):
    linear = nn.Linear(16, 8).requires_grad_(False)
    linear.weight[0], linear.weight[1], linear.bias[1] = 0, 1e-12, 1
    check(linear, normal(1, 16), target=target)
