"""The ways to multiply matrices: by tiles, by dot products, and skipping the zeros of the left side."""

import itertools
import math
import random

import pytest
import torch

from rltrain.runtime import _native
from rltrain.runtime.program import Program
from tests.runtime.precise import assert_close_on_any_threads
from tests.runtime.replaying import assert_replays, record


def mostly_zero(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.1)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_and_layouts(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    rows, columns = (
        chance.choice([chance.randint(1, 17), chance.randint(1, 300), 16 * chance.randint(1, 17)]) for _ in range(2)
    )
    depth = chance.choice([chance.randint(1, 17), chance.randint(18, 300), chance.randint(300, 1300)])
    a, b = chance.choice([torch.randn, mostly_zero])(rows, depth), torch.randn(depth, columns)
    inputs = a, b, a.T.contiguous().T, b.T.contiguous().T, torch.randn(columns), torch.randn(rows, columns)

    def function(a, b, a_by_columns, b_by_columns, bias, other):
        for x, y in itertools.product((a, a_by_columns), (b, b_by_columns)):
            yield from (x @ y, torch.addmm(bias, x, y).relu(), torch.addmm(other, x, y) * other)
            yield torch.ops.aten.threshold_backward(x @ y, other, 0)

    assert not assert_close_on_any_threads(function, inputs, [*function(*(x.double() for x in inputs))]).left_to_torch


@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(32, 128, 128), (259, 203, 131), (70, 144, 600), (33, 256, 130)]
)
@pytest.mark.parametrize("layout", ["plain", "transposed", "spaced"])
def test_every_layout_and_ragged_edge(rows, columns, depth, layout):
    def laid_out(make, height, width):
        if layout == "transposed":
            return make(width, height).T
        return make(height, 2 * width)[:, ::2] if layout == "spaced" else make(height, width)

    def function(a, b, c, bias):
        return a @ b, torch.addmm(bias, a, b).relu(), (a @ b) * c.contiguous(), c.clone().addmm_(a, b), c.addmm(a, b)

    a, b = laid_out(mostly_zero, rows, depth), laid_out(torch.randn, depth, columns)
    assert_replays(function, a, b, laid_out(torch.randn, rows, columns), torch.randn(columns), atol=1e-4)


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
def test_zero_times_what_is_not_finite_is_still_nan(odd):
    a, b = mostly_zero(40, 150), torch.randn(150, 130)
    a[9] = 0
    a[3, 7] = b[70, 5] = b[149, 129] = odd
    assert_replays(torch.mm, a, b, atol=1e-4)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("columns", [80, 96, 112, 256])  # strips of 5 to 8 units
def test_skipping_zeros_changes_no_bit(instruction_set, columns):
    a, b, bias = mostly_zero(64, 300), torch.randn(300, columns), torch.randn(columns)
    whole, by_few_rows = torch.empty(64, columns), torch.empty(64, columns)

    def step():
        torch.addmm(bias, a, b, out=whole)
        for rows, out in zip(a.split(8), by_few_rows.split(8), strict=True):  # too few to skip anything
            torch.addmm(bias, rows, b, out=out)

    Program(record(step), instruction_set).run()
    assert torch.equal(whole, by_few_rows)
