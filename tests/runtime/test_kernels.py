"""Each kernel and rule against torch, on every instruction set of this processor."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rltrain.runtime import _native
from rltrain.runtime.program import Program
from tests.runtime.replaying import assert_replays, record

aten = torch.ops.aten
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 30.0, -30.0, 200.0, -200.0]


def cases(count):
    """Gives a test a seeded random source. Drawing whole tensors from one seed is far faster than value by value."""
    repeat = settings(max_examples=count, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    return lambda test: repeat(given(source=st.integers(0, 2**32).map(Source))(test))


class Source:
    def __init__(self, seed):
        self.seed, self.rng = seed, np.random.default_rng(seed)

    def __repr__(self):
        return f"Source({self.seed})"

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, least_rank=0, empty=True):
        shape = [self.pick([1, 2, 3, 5]) for _ in range(self.rng.integers(least_rank, 4))]
        if shape:
            shape[self.rng.integers(len(shape))] = self.pick([0] * empty + [1, 4, 7, 8, 16, 17, 33, 64, 131, 600])
        return shape

    def broadcast(self, shape):
        return [self.pick([size, size, 1]) for size in shape[self.pick([0, 0, 0, 1, 3]) :]]

    def tensor(self, shape, special=False, dtype=torch.float32):
        """Random values in a random layout: plain, or permuted, spaced out and offset."""
        rank, plain = len(shape), self.pick([True, False])
        order = np.arange(rank) if plain else self.rng.permutation(rank)
        steps = [1 if plain else self.pick([1, 1, 2]) for _ in shape]
        outer = [shape[dim] * step + (not plain) for dim, step in zip(order, steps, strict=True)]
        values = self.rng.normal(size=outer)
        if special:
            values = np.where(self.rng.random(outer) < special, self.rng.choice(SPECIAL, outer), values)
        x = torch.tensor(values)
        x = x.to(dtype) if dtype.is_floating_point else x > 0 if dtype == torch.bool else (x.abs() * 50).to(dtype)
        return x[tuple(slice(int(not plain), None, step) for step in steps)].permute(np.argsort(order).tolist())

    def indices(self, shape, limit):
        return self.tensor(shape, dtype=torch.int64).remainder_(limit)


def with_gradients(function):
    """The function's result and the gradients of its float inputs. The last argument is the result's gradient."""

    def both(*arguments):
        *inputs, upstream = arguments
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        result = function(*inputs)
        return result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], upstream)

    return both


def assert_replays_with_gradients(source, function, *inputs, **tolerance):
    assert_replays(with_gradients(function), *inputs, source.tensor(function(*inputs).shape), **tolerance)


UNARY = {
    "neg abs sign": lambda x: (-x, x.abs(), x.sign(), x.sgn()),
    "roots": lambda x: (x.sqrt(), x.rsqrt(), x.reciprocal()),
    "pow": lambda x: [x**exponent for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2)],
    "exp log": lambda x: (x.exp(), x.log(), x.log1p()),
    "numbers": lambda x: (x + 2, 2 - x, x * 0.3, x / 3, 3 / x, x * 1e39, x + math.nan),
    "clamp": lambda x: (x.clamp(-0.5, 0.7), x.clamp(min=0), x.clamp_max(0.1), x.clamp_min(1), x.clamp(1, -1)),
    "compare": lambda x: (x > 0, x >= 1, x < 0, x <= -1, x == 1, x != 0, x.isnan()),
    "activations": lambda x: (x.relu(), x.tanh(), x.sigmoid(), F.silu(x), F.elu(x, 0.7), F.leaky_relu(x, 0.2)),
    "softplus": lambda x: (F.softplus(x), F.softplus(x, 2, 3)),
    "in place": lambda x: x.mul_(2).tanh_().add_(x).pow_(3).clamp_(max=2),
    "fill": lambda x: (torch.zeros_like(x), x.new_ones(3), torch.full_like(x, 2.5), x.clone().fill_(-1), x.zero_()),
}


@pytest.mark.parametrize("name", UNARY)
@cases(8)
def test_unary(name, source):
    assert_replays(UNARY[name], source.tensor(source.shape(), special=0.3))


TERNARY = {
    "arithmetic": lambda x, y, z: (x + y, x - y, x * z, y / z, x.add(y, alpha=3), x.sub(z, alpha=0.5)),
    "extremes": lambda x, y, z: (torch.minimum(x, y), torch.maximum(z, x), x.clamp(y, z)),
    "compare": lambda x, y, z: (x < y, x <= y, x > z, x >= z, x == y, y != z),
    "logic": lambda x, y, z: ((x > 0) & (y > 0), (x > 0) | (z > 0), ~(x > 0), (x > 0).logical_and(y > 0), x * (z > 0)),
    "choose": lambda x, y, z: (torch.where(z > 0, x, y), torch.where(z > 0, 1.0, y), x.masked_fill(y > 0, 3)),
    "products": lambda x, y, z: (x.addcmul(y, z, value=0.5), x.addcdiv(y, z, value=2)),
    "lerp": lambda x, y, z: (x.lerp(y, 0.005), x.lerp(y, 1.0), x.lerp(y, z.sigmoid())),
    "in place": lambda x, y, z: x.add_(y).mul_(z).copy_(y),
    "out": lambda x, y, z: torch.sub(y, x, out=x),
    "relu and tanh slopes": lambda x, y, z: (aten.threshold_backward(x, y, 0), aten.tanh_backward(x, z)),
}


@pytest.mark.parametrize("name", TERNARY)
@cases(8)
def test_broadcasting(name, source):
    shape = source.shape()
    inputs = [source.tensor(each, special=0.2) for each in (shape, source.broadcast(shape), source.broadcast(shape))]
    assert_replays(TERNARY[name], *inputs, atol=2e-5)


@pytest.mark.parametrize(
    "function",
    [F.relu, F.tanh, F.sigmoid, F.silu, F.gelu, F.elu, F.leaky_relu, F.softplus, lambda x: F.softplus(x, 2, 1), abs],
)
@cases(4)
def test_activation_gradients(function, source):
    assert_replays_with_gradients(source, function, 3 * source.tensor(source.shape()))


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [(torch.exp, 1e-30, 87), (torch.tanh, 1e-30, 50), (torch.sigmoid, 1e-30, 80), (torch.log, 2e-38, 3e38)]
    + [(function, 1e-30, 80) for function in (torch.log1p, F.elu, F.softplus)],
)
def test_functions_are_accurate_over_their_range(function, low, high):
    sizes = torch.cat([torch.logspace(math.log10(low), math.log10(high), 5000), torch.linspace(0.01, 12, 20000)])
    x = torch.cat([sizes, -sizes])
    out = torch.empty_like(x)
    trace = record(lambda: out.copy_(function(x)))
    for instruction_set in _native.instruction_sets():
        Program(trace, instruction_set).run()
        torch.testing.assert_close(out.double(), function(x.double()), rtol=4e-7, atol=0, equal_nan=True)


def test_tanh_saturates_exactly_and_exp_overflows_where_torch_does():
    assert_replays(torch.tanh, torch.tensor([10, -10, 1e30, -math.inf, 0]), rtol=0, atol=0)
    assert_replays(torch.exp, torch.tensor([88.7, 88.8, 1e30, -1e30]), atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float64], ids=str)
@cases(5)
def test_casts_and_copies(dtype, source):
    x = source.tensor(source.shape(), dtype=dtype)
    assert_replays(lambda x: (x.float(), x.contiguous(), torch.ones_like(x), torch.stack([x, x], -1)), x)


def test_integers_keep_every_bit():
    large = torch.tensor([2**53 + 1, -(2**40) - 1, 3])
    assert_replays(lambda x: (x.clone(), x > 3, x == 3, torch.full_like(x, 2**60 + 1)), large)
    assert_replays(lambda x: (x + 1, x == 2**53, x.int()), large)
    assert_replays(lambda x: (x.long(), x.bool(), (x > 0).long()), torch.tensor([-2.7, 0.0, 0.9, 3e12]))


REDUCTIONS = {
    "sum mean": lambda x, dims, keep: (x.sum(dims, keep), x.mean(dims, keep), x.sum(), x.mean()),
    "norm": lambda x, dims, keep: (torch.linalg.vector_norm(x, 2, dims, keep), *torch._foreach_norm([x, x * 2])),
    "count": lambda x, dims, keep: ((x > 0).sum(dims, keep), (x > -2).all(dims, keep), (x > 0).float().mean()),
    "logsumexp": lambda x, dims, keep: x.logsumexp(dims, keep),
    "spread": lambda x, dims, keep: (x.var(dims, keepdim=keep), x.std(dims, correction=0, keepdim=keep), x.std()),
    "extremes": lambda x, dims, keep: (x.amax(dims, keep), x.amin(dims, keep), x.max(), x.min()),
    "places": lambda x, dims, keep: (x.argmax(dims[0], keep), x.argmin(), *x.max(dims[0]), *x.min(dims[0], keep)),
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", REDUCTIONS)
@cases(15)
def test_reductions(name, source):
    shape = source.shape(least_rank=1, empty=name not in ("extremes", "places"))
    dims = (source.rng.permutation(len(shape))[: source.pick([1, 1, 2, 3])] - source.pick([0, len(shape)])).tolist()
    x, keep = source.tensor(shape, special=source.pick([0, 0.05])), source.pick([True, False])
    assert_replays(lambda x: REDUCTIONS[name](x, dims, keep), x, atol=1e-4)


def test_the_first_of_equal_extremes_is_chosen():
    assert_replays(lambda x: (x.argmax(1), x.argmin(1)), torch.tensor([[1.0, 2, 2, 1], [0, math.nan, 5, math.nan]]))


def test_a_long_sum_stays_accurate():
    assert_replays(lambda x: (x.sum(), x.view(-1, 16).sum(0)), torch.full((2**20,), 0.1), rtol=5e-6)


SIZES = [1, 1, 2, 3, 5, 6, 7, 12, 16, 17, 23, 32, 64, 65, 130, 256, 300]


@cases(120)
def test_matrix_products(source):
    rows, depth, columns = (source.pick([0, *SIZES, *SIZES]) for _ in range(3))
    batch, special = source.pick([[], [], [1], [3]]), source.pick([0, 0, 0.001])
    a, b = source.tensor([*batch, rows, depth], special), source.tensor([*batch, depth, columns], special)
    a = a[:1].expand_as(a) if source.pick([True, False, False]) else a
    addend = source.tensor(source.broadcast([*batch, rows, columns]))
    plain, added = (torch.bmm, torch.baddbmm) if batch else (torch.mm, torch.addmm)

    def products(addend, a, b):
        return plain(a, b), added(addend, a, b).relu(), plain(b.mT, a.mT)

    assert_replays(products, addend, a, b, atol=1e-3 if special else 1e-4)


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_products_larger_than_a_block(transposed):
    a, b = (
        torch.randn(size[::-1]).T if flip else torch.randn(size)
        for size, flip in zip([(47, 600), (600, 272)], transposed, strict=True)
    )
    assert_replays(lambda c, a, b: ((a @ b * c).clone(), c.addmm_(a, b)), torch.randn(47, 272), a, b, atol=5e-4)


LAYERS = {
    "softmax": lambda x, dim: x.softmax(dim),
    "log_softmax": lambda x, dim: x.log_softmax(dim),
    "amin": lambda x, dim: x.amin(dim),
    "min": lambda x, dim: x.min(dim).values,
    "slices": lambda x, dim: x[1::2].sum() + x[-1] * x[-3:].sum(0),
    "chunks": lambda x, dim: torch.cat([*reversed(x.chunk(2, dim)), x], dim),
    "stack": lambda x, dim: torch.stack([x, x.square()], dim),
    "mse": lambda x, dim: F.mse_loss(x, x.tanh()) + F.mse_loss(x, -x, reduction="none"),
}


@pytest.mark.parametrize("name", LAYERS)
@cases(6)
def test_layers_and_their_gradients(name, source):
    shape = source.shape(least_rank=1, empty=False)
    dim = int(source.rng.integers(-len(shape), len(shape)))
    assert_replays_with_gradients(source, lambda x: LAYERS[name](x, dim), source.tensor(shape), atol=2e-4)


def test_softmax_of_masked_and_invalid_rows():
    x = torch.tensor([[0, -math.inf, 1], [-math.inf] * 3, [math.inf, 0, 0], [math.nan, 0, 0], [1e30, 0, -1e30]])
    assert_replays(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), x)


@cases(10)
def test_layer_norm(source):
    shape = [*source.shape(empty=False)[:2], source.pick([5, 16, 37])]
    normalised = shape[-source.pick([1, 2]) :]
    affine = [source.tensor(normalised) for _ in range(source.pick([0, 1, 2]))]
    assert_replays_with_gradients(
        source, lambda x, *affine: F.layer_norm(x, normalised, *affine), source.tensor(shape), *affine, atol=2e-4
    )


@pytest.mark.slow
@cases(25)
def test_indexing(source):
    shape = source.shape(least_rank=1, empty=False)
    dim, count = int(source.rng.integers(len(shape))), source.pick([0, 1, 4, 19])
    index = source.indices([count if i == dim else source.pick([size, 1]) for i, size in enumerate(shape)], shape[dim])
    rows = source.indices([count], shape[dim])
    assert_replays_with_gradients(source, lambda x, index: x.gather(dim, index), source.tensor(shape), index)
    assert_replays_with_gradients(source, lambda x, rows: x.index_select(dim, rows), source.tensor(shape), rows)

    def others(x, index, rows):
        return x.index_select(dim, rows), x[(*[slice(None)] * dim, rows)], x.scatter(dim, index, 1)

    x = source.tensor(shape, dtype=source.pick([torch.uint8, torch.int64, torch.float32]))
    assert_replays(others, x, index, rows)


def test_negative_indices_count_from_the_end_in_brackets():
    assert_replays(lambda x, rows: x[rows], torch.randn(4, 3), torch.tensor([-1, -4, 2]))


@pytest.mark.parametrize("bad", [4, -5, 2**62, -(2**63)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.gather(0, i[:, None]),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x[i],
        lambda x, i: x[i, i % 3],
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.index_copy(0, i, x[:2]),
        lambda x, i: x.scatter(0, i[:, None], 1.0),
        lambda x, i: x.scatter_add(0, i[:, None], x),
    ],
)
def test_an_index_out_of_bounds_raises_as_in_torch(function, bad):
    x, index = torch.randn(4, 3), torch.tensor([0, 3])
    program = Program(record(lambda: function(x, index)))
    assert program.left_to_torch == []
    index[1] = bad
    with pytest.raises((IndexError, RuntimeError)) as in_torch:
        function(x, index)
    with pytest.raises(in_torch.type, match=rf"index {bad} is out of bounds .* size 4 \(.*test_kernels.py:\d+\)"):
        program.run()


TYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64]
EXACT = {"rtol": 0, "atol": 0}


def extremes(dtype):
    """Every pair of some telling numbers, as two tensors."""
    limits = torch.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 31, 64, limits.max // 3, limits.max]
    return torch.cartesian_prod(*[torch.tensor([n for n in numbers if n >= limits.min], dtype=dtype)] * 2).unbind(1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64], ids=str)
def test_integer_arithmetic_is_exact_and_wraps_around(dtype):
    def arithmetic(x, y):
        sums = (
            x + y,
            x - y,
            x * y,
            x.add(y, alpha=3),
            5 - x,
            -x,
            x.abs(),
            x.sign(),
            x**2,
            x**3,
            x.clone().add_(y.long()),
        )
        choices = x.minimum(y), x.maximum(y), x.clamp(2, 7), x.clamp(min=y), torch.where(x < y, x, 3), x.floor()
        bits = x & y, x | 5, x ^ y, ~x, x << y, x >> y, x.logical_xor(y), x.masked_fill(x == y, 9)
        return *sums, *choices, *bits, x <= y, x > y, x != 7, x >= 2.5, x * y[-1].long()

    def division(x, y):
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // 3, x % 3, 7 % y

    x, y = extremes(dtype)
    assert_replays(arithmetic, x, y)
    usable = (y != 0) & ((x != torch.iinfo(dtype).min) | (y.long() != -1))  # on which torch itself may trap
    assert_replays(division, x[usable], y[usable])


@pytest.mark.parametrize("function", [torch.floor_divide, torch.remainder, torch.fmod])
def test_an_integer_divided_by_zero_raises_as_in_torch(function):
    x, y = torch.full((20000,), -(2**63)), torch.ones(20000, dtype=torch.int64)
    program = Program(record(lambda: function(x, y)))
    y.fill_(-1)
    program.run_on(2)
    y[-1] = 0
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError \(.*test_kernels.py:\d+\)"):
        program.run_on(2)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_conversion(dtype):
    numbers = [0, 1, 2.5, 200, 255] if dtype.is_floating_point else [0, 1, -3, 256, 2**24 + 1, 2**40, 2**53 + 2**29 + 1]
    assert_replays(lambda x: [x.to(other) for other in TYPES], torch.tensor(numbers).to(dtype), **EXACT)


def test_mixed_types_are_promoted_as_in_torch():
    def mixed(flag, byte, whole, single, double):
        numbers = double + single, single * double[0], whole * 0.1, whole / 7, byte + whole, flag + 1, whole - double
        in_place = double.add_(flag), single.add_(double), whole.mul_(flag), byte.add_(whole)
        return *numbers, *in_place, single == double, double > 0.1, torch.where(flag, whole, double), double * 0.1

    source = Source(0)
    assert_replays(mixed, *(source.tensor([37], dtype=dtype) for dtype in TYPES if dtype != torch.int32), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rounding_and_remainders_are_exact(dtype):
    numbers = [*SPECIAL, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 0.1, -0.3, math.pi, 2**23 - 0.5, 2**23 + 1, -3e9, 1e-9]
    x, y = torch.cartesian_prod(*[torch.tensor(numbers, dtype=dtype)] * 2).unbind(1)

    def rounding(x, y):
        results = [x.floor(), x.ceil(), x.round(), x.trunc(), x.fmod(y), x % y, x % math.tau, x.nan_to_num(2)]
        results += [x // y, x.div(y, rounding_mode="trunc")]
        return *results, *(1 / result for result in results[:5]), x.isfinite(), x.isinf()  # 1 / x shows a zero's sign

    assert_replays(lambda x, y: [each.clamp(-1e30, 1e30) for each in rounding(x, y)[:-2]], x, y, **EXACT)
    assert_replays(lambda x, y: rounding(x, y)[-2:], x, y, **EXACT)


@pytest.mark.parametrize("function", [torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan])
def test_trigonometry_is_accurate_for_any_float(function):
    near_zeros = torch.arange(70000) * (math.pi / 2)
    sizes = torch.cat([torch.logspace(-30, 38, 5000), torch.linspace(0, 1, 5000), near_zeros, torch.tensor(SPECIAL)])
    x = torch.cat([sizes, -sizes])
    out = torch.empty_like(x)
    trace = record(lambda: out.copy_(function(x)))
    for instruction_set in _native.instruction_sets():
        program = Program(trace, instruction_set)
        program.run()
        assert program.left_to_torch == []
        torch.testing.assert_close(out.double(), function(x.double()), rtol=4e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_of_simulators(dtype):
    def functions(x, y):
        angles = x.atan2(y), x.sin(), x.cos(), x.tan(), x.asin(), x.acos(), x.atan(), x.hypot(y)
        return *angles, x**y, x**1.5, 2**x, x.expm1(), x.log2(), x.log10(), x.atanh(), x.erf(), x.exp(), x.sqrt()

    values = torch.tensor([*SPECIAL[:9], 0.3, -0.7, 2.5], dtype=dtype)
    x, y = torch.cartesian_prod(values, values).unbind(1)
    assert_replays(functions, x, y, rtol=4 * torch.finfo(dtype).eps, atol=1e-37)

    edges = torch.tensor([-1, 0, 0.3, 30], dtype=dtype)
    assert_replays(
        lambda x, edges: [torch.bucketize(x, edges, right=r) for r in (False, True)], x.clone(), edges, **EXACT
    )

    def statistics(x):
        norms = x.norm(dim=1), x.norm(1), x.norm(math.inf, 0), torch.linalg.cross(x[:, :3], x[:1, 4:])
        return *norms, x.mean(0), x.std(), x.logsumexp(1), x @ x[0], x[0] @ x[1], x.sinh(), x.cosh(), F.hardtanh(x)

    assert_replays(statistics, Source(0).tensor([5, 7], dtype=dtype))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@cases(3)
def test_reducing_and_rearranging_any_type(dtype, source):
    shape = source.shape(least_rank=1, empty=False)
    dim = int(source.rng.integers(-len(shape), len(shape)))

    def rearranged(x):
        sums = x.sum(dim), x.sum(), x.cumsum(dim), x.amax(dim), x.min(), *x.max(dim), x.count_nonzero(dim)
        truths = (x > 0).any(dim), (x > 0).any(), x.bool().all(dim), x[..., :2].prod(-1)
        moved = x.roll(2, dim), x.contiguous().roll(-1), x.flip(dim), x[..., :1].repeat(2, *[1] * (x.ndim - 1), 3)
        return *sums, *truths, *moved, F.pad(x, (1, 2)), torch.arange(2, 9, 3), torch.eye(2), torch.full((2,), 7)

    assert_replays(rearranged, source.tensor(shape, dtype=dtype), atol=1e-4)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_indexing_by_several_tensors(dtype):
    source = Source(TYPES.index(dtype))
    i, j = torch.tensor([3, -4, 1]), torch.tensor([[-1], [2]], dtype=torch.int32)

    def read(x, i, j):
        return x[i, j], x[:, i, j], x[i, :, j], x[j], x[:, j], x[i, i, i], F.one_hot(i + 4, 8), F.embedding(j + 1, x[0])

    def write(x, i, j, mask):
        y = x.clone()
        y[i, j] = x[0, 0]
        y[:, i] = x[:, :3]
        y[mask] = 1
        y[:, :, 0][mask[:, 0]] = x[1, :, 1]
        if dtype in (torch.int64, torch.float32, torch.float64):
            y.index_put_((i * 0, j), x[2, 2], accumulate=True)
        return x.index_copy_(0, i[2:], y[:1]), y

    x = source.tensor([4, 5, 6], dtype=dtype)
    assert_replays(read, x, i, j, **EXACT)
    assert_replays(write, x, i, j, source.tensor([4, 5], dtype=torch.bool), **EXACT)


DRAWS = {
    "uniform": lambda x: (torch.rand(700), torch.rand_like(x), torch.rand(3, dtype=torch.float64)),
    "integers": lambda x: (
        *(torch.randint(5, (9,)), torch.randint(-3, 2**40, (9,)), torch.randint_like(x, 2, 7), torch.randperm(11)),
        x.clone().random_(4),
    ),
    "coins": lambda x: (torch.bernoulli(x), torch.bernoulli(x.double()), (x > 0).contiguous().bernoulli_(0.3)),
    "waits": lambda x: (x.contiguous().geometric_(0.2), torch.empty(50, dtype=torch.int64).geometric_(0.01)),
    "choices": lambda x: (torch.multinomial(x, 1), torch.distributions.Categorical(x).sample()),
    "scaled": lambda x: (x.clone().uniform_(-0.3, 1.9), x.T[::2].uniform_(2, 5), torch.empty(9).exponential_(2)),
    "few normal": lambda x: (torch.randn(3), torch.randn(4, dtype=torch.float64), x.T.normal_(1, 2), torch.randn(2)),
    "many normal": lambda x: (torch.randn(16), torch.randn(1000), torch.randn_like(x), torch.normal(2, 3, (33,))),
    "normal around": lambda x: (torch.normal(x, 2), torch.normal(1, x), torch.distributions.Normal(x, x[0]).sample()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_torchs_and_leave_its_generator_as_torch_does(name):
    tolerance = {"rtol": 1e-6, "atol": 5e-6} if "normal" in name or name == "scaled" else EXACT
    assert_replays(DRAWS[name], torch.rand(7, 5), **tolerance)


@pytest.mark.parametrize("bad", [-0.5, math.nan])
@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.normal(0, x), lambda x: torch.multinomial(x, 1)])
def test_a_draw_refuses_what_torch_refuses(draw, bad):
    x = torch.rand(3)
    program = Program(record(lambda: draw(x)))
    x[1] = bad
    with pytest.raises(RuntimeError):
        draw(x)
    with pytest.raises(RuntimeError, match=r"expects .*test_kernels.py:\d+"):
        program.run()


def adam(parameter, grad, mean, square, step, lr, **options):
    options = {
        "beta1": 0.8,
        "beta2": 0.99,
        "weight_decay": 0,
        "eps": 1e-3,
        "amsgrad": False,
        "maximize": False,
    } | options
    torch._fused_adam_([parameter], [grad], [mean], [square], [], [step.add_(1)], lr=lr, **options)
    return parameter


@cases(12)
def test_adam(source):
    shape = source.shape()
    parameter, grad, mean, square = (source.tensor(shape, special=0.02).contiguous() for _ in range(4))
    step = torch.tensor(source.pick([0.0, 3.0, 5000.0]))
    assert_replays(adam, parameter, grad, mean, square.abs(), step, torch.tensor(0.1))


@pytest.mark.parametrize("options", [{"weight_decay": 0.1}, {"maximize": True}])
def test_adam_with_other_options_is_left_to_torch(options):
    inputs = [*torch.rand(4, 9), torch.tensor(0.0)]
    assert_replays(lambda *inputs: adam(*inputs, 0.1, **options), *inputs, left_to_torch=["_fused_adam_"])


@cases(5)
def test_foreach(source):
    def update(x, y, u, v, scale):
        torch._foreach_lerp_([x, y], [u, v], 0.25)
        torch._foreach_mul_([x, y], scale)
        torch._foreach_copy_([u, v], torch._foreach_add([x, y], [1.0, 2.0]))
        return x, y

    shapes = [source.shape(), source.shape()]
    assert_replays(update, *map(source.tensor, shapes * 2), source.tensor([]))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x[:, 1:].copy_(x[:, :-1]), "copy_"),
        (lambda x: x.round(decimals=1), "round"),
        (lambda x: x.to(torch.uint8) + 300, "add"),
        (lambda x: torch.addmm(x, x, x, beta=2), "addmm"),
        (lambda x: F.gelu(x, approximate="tanh"), "gelu"),
        (lambda x: torch.linalg.vector_norm(x, 3), "linalg_vector_norm"),
        (lambda x: x.view(2, 2, 2, 2, 2, 2).permute(5, 3, 1, 4, 2, 0).contiguous(), "clone"),  # too many dimensions
    ],
)
def test_what_the_kernels_do_not_cover_is_left_to_torch(function, name):
    assert_replays(function, torch.randn(8, 8), left_to_torch=[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_a_step_moves_between_the_columns_of_one_tensor_in_c(dtype):
    def move(x):
        x[:, 0] += x[:, 1]
        x[:, 4] = x[:, 0]
        x[:, 2:4] *= x[:, :2]
        return x[:, 1:].copy_(x[:, :-1])  # these share elements

    assert_replays(move, torch.arange(100, dtype=dtype).view(20, 5), left_to_torch=["copy_"], **EXACT)


def test_filling_a_broadcast_tensor_writes_one_element():
    assert_replays(lambda x: x[:1].expand(40).fill_(3), torch.randn(50))


def test_long_rows_that_are_broadcast_or_spaced_out():
    x, row, column = torch.randn(3, 5, 656)[..., :640], torch.randn(640), torch.randn(5, 1)
    assert_replays(lambda x, row, column: x.add_(torch.where(row > 0, column, x * row)), x, row, column)


def test_separate_parts_of_one_buffer_run_in_c():
    assert_replays(lambda x: x[:4].add_(x[4:]).mul_(x[:4]), torch.randn(8, 9))


def test_results_do_not_depend_on_alignment():
    values, results = torch.randn(37 * 50), []
    for shift in range(5):
        x, out = torch.empty(shift + len(values))[shift:].copy_(values).view(37, 50), torch.empty(37 + shift)[shift:]
        Program(record(lambda x=x, out=out: out.copy_((x.tanh() @ x.T).sum(1) + x.sum() + x.std(1)))).run()
        results.append(out)
    assert all(torch.equal(result, results[0]) for result in results)
