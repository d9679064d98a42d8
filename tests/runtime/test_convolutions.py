"""Convolutions and their gradients, against torch in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.runtime.precise import assert_close_on_any_threads
from tests.runtime.replaying import assert_replays


def with_gradients(function):
    """Also returns the gradients of its floats, for a gradient of the result that comes last among the arguments."""

    def both(*arguments):
        *inputs, gradient = (x.detach().requires_grad_(x.is_floating_point()) for x in arguments)
        result = function(*inputs)
        return result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], gradient.detach())

    return both


def assert_right(function, *inputs):
    inputs = *inputs, torch.randn_like(function(*inputs))
    function = with_gradients(function)
    expected = list(function(*(x.to(torch.float64, memory_format=torch.contiguous_format) for x in inputs)))
    if not inputs[0].is_floating_point():
        del expected[1]  # bytes have no gradient
    program = assert_close_on_any_threads(function, inputs, expected)
    assert not any("convolution" in name for name in program.left_to_torch)
    return program


def mostly_flat(x):
    """Most patches then equal their neighbours, and the rest differ in a single term."""
    return torch.where(torch.rand(x.shape) < 3 / x[0].numel(), x, 1)


def in_some_layout(x, chance):
    order = chance.choice([range(x.ndim), [0, *range(2, x.ndim), 1], chance.sample(range(x.ndim), x.ndim)])
    stored = x.permute(*order).contiguous()
    if chance.random() < 0.2:
        stored = stored.repeat_interleave(2, -1)[..., ::2]
    return stored.movedim(tuple(range(x.ndim)), tuple(order))


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_and_layouts(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    sides = range(chance.choice([1, 2, 2, 2]))
    kernel, stride, padding = ([chance.randint(*ends) for _ in sides] for ends in ((1, 5), (1, 3), (0, 2)))
    padding, dilation = chance.choice([padding, 0]), [chance.choice([1, 1, 1, 2]) for _ in sides]
    size = [gap * (each - 1) + chance.randint(1, 20) for each, gap in zip(kernel, dilation, strict=True)]
    inputs, outputs = chance.choice([1, 3, 4, 16, 21, 32]), chance.choice([1, 5, 32, 48, 64, 80, 100, 270])
    x, weight = torch.randn(chance.randint(1, 5), inputs, *size), torch.randn(outputs, inputs, *kernel)
    kept = torch.rand(outputs, *[1 for _ in sides]) < chance.choice([0.3, 1])  # zeros for the gradient
    kept[0] = True
    x = chance.choice([x, x.relu(), mostly_flat(x)])
    x = chance.choice([x, x, (x * 50).abs().to(torch.uint8)])

    def function(x, *parameters):
        convolve = F.conv1d if len(sides) == 1 else F.conv2d
        return convolve(x / 255, *parameters, stride=stride, padding=padding, dilation=dilation) * kept

    bias = chance.choice([[], [torch.randn(outputs)]])
    assert_right(function, in_some_layout(x, chance), in_some_layout(weight, chance), *bias)


def as_function(network):
    names = [name for name, _ in network.named_parameters()]

    def function(images, *parameters):
        return torch.func.functional_call(network, dict(zip(names, parameters, strict=True)), images / 255)

    return function, *(parameter.detach() for parameter in network.parameters())


@pytest.mark.parametrize("inplace", [False, True])
def test_a_stack_of_layers_reads_the_bytes_and_makes_no_pass_over_its_feature_maps(inplace):
    layers = nn.Conv2d(4, 32, 8, 4), nn.ReLU(inplace), nn.Conv2d(32, 64, 4, 2), nn.ReLU(inplace), nn.Conv2d(64, 64, 3)
    function, *parameters = as_function(nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 3)))
    program = assert_right(function, torch.randint(256, (7, 4, 36, 44), dtype=torch.uint8), *parameters)
    whole_maps = {7 * 4 * 36 * 44, 7 * 32 * 8 * 10, 7 * 64 * 3 * 4}
    assert not [x for x in program.operations if x.kernel == "map" and math.prod(x.shape) in whole_maps]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("channels", [1, 3, 16])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_flat_background_hides_no_pixel(channels, dtype):
    images = mostly_flat(torch.randint(256, (3, channels, 24, 40), dtype=dtype))
    function, *parameters = as_function(nn.Sequential(nn.Conv2d(channels, 16, (2, 11)), Residual(nn.Conv2d(16, 16, 1))))
    assert_right(function, images, *parameters)


def test_layers_that_are_left_to_torch_lie_between_convolutions():
    block = Residual(nn.Tanh(), nn.Conv2d(8, 8, 3, padding="same"), nn.GroupNorm(2, 8))
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(3, 2, 1), block, nn.Conv2d(8, 4, 1), nn.AvgPool2d(2)
    function, *parameters = as_function(nn.Sequential(*layers))
    assert_right(function, torch.randint(256, (2, 3, 12, 12), dtype=torch.uint8), *parameters)


@pytest.mark.parametrize("changed", ["bytes", "floats", "neither"])
def test_images_are_read_as_they_were_when_they_were_scaled(changed):
    def function(images, weight):
        floats = images.float().mul(0.5) / 4
        {"bytes": images, "floats": floats[0], "neither": torch.zeros(1)}[changed].add_(1)
        return F.conv2d(floats, weight), F.conv2d(floats[1:, :, 1:].transpose(2, 3), weight)

    images = torch.randint(9, (3, 2, 10, 9), dtype=torch.uint8)
    assert_replays(function, images[1:], torch.randn(3, 2, 2, 8), atol=1e-5)


@pytest.mark.parametrize("odd", [math.nan, math.inf])
@pytest.mark.parametrize("among", range(3))
def test_zero_times_what_is_not_finite_is_still_nan(odd, among):
    x, gradient = (torch.randn(2, 64, side, side) * (torch.rand(2, 64, side, side) < 0.1) for side in (4, 3))
    inputs = x, torch.randn(64, 64, 2, 2), gradient
    inputs[among][1, 5, 1, 1] = odd
    assert_replays(with_gradients(F.conv2d), *inputs, atol=1e-4)


def test_grouped_transposed_and_float64_convolutions_are_left_to_torch():
    def function(x, weight):
        doubles = F.conv2d(x.double()[:, :2], weight.double())
        return F.conv2d(x / 255, weight, groups=2), F.conv_transpose2d(x / 255, weight), doubles

    images = torch.randint(256, (2, 4, 5, 5), dtype=torch.uint8)
    assert_replays(function, images, torch.randn(4, 2, 3, 3), left_to_torch=["convolution"] * 3)
