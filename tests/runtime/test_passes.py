"""Each pass, where it applies and where it must not. `assert_replays` checks the values."""

import pytest
import torch

from rltrain.runtime.arena import place_temporaries
from rltrain.runtime.fused import many
from rltrain.runtime.instructions import Instruction
from rltrain.runtime.program import Program
from tests.runtime.replaying import assert_replays, record


def names(program):
    return [f"{x.kernel}:{x.function}" if isinstance(x, Instruction) else x.name for x in program.operations]


def test_unused_results_are_not_computed():
    def function(x):
        (x @ x).exp().cumsum(0)
        return x.neg()

    assert names(assert_replays(function, torch.randn(3, 3))) == ["map:neg"]


def test_a_write_through_a_view_is_not_dead():
    def function(x):
        y = x.clone()
        y[0].zero_()
        x[1].neg_()
        return y

    assert_replays(function, torch.randn(3, 3))


def test_unused_draws_and_checks_stay():
    x, index = torch.ones(2, 2), torch.tensor([1])
    program = Program(record(lambda: (torch.randn(2), x.index_select(0, index), torch.linalg.inv(x.triu()))))
    assert {"draw:normal_doubles", "gather:copy", "_linalg_check_errors"} <= set(names(program))


def _across_other_work(a, b, c):
    product, other = a @ b, c.exp()
    return torch.ops.aten.tanh_backward(product, other)


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda a, b, c: torch.addmm(c[0], a, b).tanh(), "tanh"),
        (lambda a, b, c: (a @ b).relu_().sum(0), "relu"),
        (lambda a, b, c: (a @ b).view(-1).sigmoid(), "sigmoid"),
        (lambda a, b, c: (a[:1] @ b.T.contiguous().T).tanh(), "tanh"),
        (_across_other_work, "tanh_backward"),
    ],
)
def test_a_product_takes_over_the_function_after_it(function, fused):
    program = assert_replays(function, torch.randn(32, 32), torch.randn(32, 32), torch.randn(32, 32), atol=1e-3)
    assert f"matmul:{fused}" in names(program)
    assert f"map:{fused}" not in names(program)


def _used_twice(a, b, c):
    product = a @ b
    return product.relu(), product


def _input_changes_between(a, b, c):
    product = a @ b
    a.neg_()
    return product.relu()


def _both_sides(a, b, c):
    product = a @ b
    return product * product


@pytest.mark.parametrize(
    "function",
    [
        _used_twice,
        _input_changes_between,
        _both_sides,
        lambda a, b, c: torch.mm(a, b, out=c).relu(),  # the caller sees the product
        lambda a, b, c: torch.tanh(a @ b, out=a),  # the result lands on an input
        lambda a, b, c: torch.mul(a @ b, c, out=c),
        lambda a, b, c: (a @ b)[:16].relu(),
        lambda a, b, c: (a @ b) * c.T,
        lambda a, b, c: (a @ b) * c[0],
        lambda a, b, c: (a @ b) > c,
        lambda a, b, c: c - a @ b,
        lambda a, b, c: (a @ b[:, :20]).relu(),  # rows that are not whole vectors
    ],
)
def test_a_product_is_left_alone_where_fusing_would_be_wrong(function):
    program = assert_replays(function, torch.randn(32, 32), torch.randn(32, 32), torch.randn(32, 32), atol=1e-3)
    assert [name for name in names(program) if name.startswith("matmul")] == ["matmul:copy"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_a_function_writes_where_its_result_is_copied_to(dtype):
    def function(x, y):
        y.copy_(y * x)
        return x.copy_(torch.where(y > 9, x, -y))

    program = assert_replays(function, *torch.arange(40, dtype=dtype).view(2, 20).clone().unbind())
    assert sum(name.endswith(":copy") for name in names(program)) == 1  # of the result


def test_the_parts_of_a_stack_are_written_in_their_places():
    program = assert_replays(lambda x: torch.stack([x.sin(), x.cos()], 1).exp(), torch.randn(20))
    assert names(program) == ["map:sin", "map:cos", "map:exp"]


def _swap(x, y):
    new_x, new_y = x + y, x - y
    x.copy_(new_x)
    return y.copy_(new_y)


@pytest.mark.parametrize(
    "function",
    [
        _swap,
        lambda x, y: x[1:].copy_(x[:-1] * 2),
        lambda x, y: x.copy_(x.T + y),
        lambda x, y: x.T.copy_(x + y),
        lambda x, y: x.copy_((x + y).T),
        lambda x, y: x.copy_(x[0] + y),
        lambda x, y: x.copy_(x[0] + y[0]),
        lambda x, y: x.copy_((y * 9).long()),
        lambda x, y: x.copy_(z := x + y) * z,
    ],
)
def test_a_copy_stays_where_writing_in_its_place_would_be_wrong(function):
    assert_replays(function, torch.randn(24, 24), torch.randn(24, 24))


@pytest.mark.parametrize(("factors", "fused"), [((), True), ((37,), False)])
def test_adam_takes_over_the_scaling_of_its_gradient(factors, fused):
    def step(parameter, mean, square, gradient, factor, age):
        many.adam_([parameter], [gradient * factor], [mean], [square], [age], lr=age / 9, beta1=0.8, beta2=0.9, eps=0.1)
        return parameter

    program = assert_replays(step, *torch.rand(4, 37), torch.rand(factors), torch.tensor(2.0))
    assert ("map:mul" not in names(program)) == fused


def arena_bytes(program):
    return max(place.stop for place in place_temporaries(program.operations).values())


def test_a_chain_works_in_one_buffer():
    program = assert_replays(lambda x: x.neg().exp().sqrt().log().tanh().abs(), torch.randn(1024))
    assert arena_bytes(program) == 4096


@pytest.mark.parametrize("other", [lambda y: y.T, lambda y: y[0], lambda y: y[0, 0]])
def test_a_result_does_not_overwrite_an_input_that_is_read_in_another_order(other):
    assert_replays(lambda x: ((y := x.exp()) + other(y)).sum(0), torch.randn(40, 40))


def test_a_replay_needs_nothing_of_an_arena_that_was_released():
    x, total = torch.ones(1 << 21), torch.zeros(())
    program = Program(record(lambda: total.add_((x * 2).sum())))
    program.run()
    program.arena.release()
    assert not any(torch.empty(0).set_(storage).any() for storage in program.arena.storages.values())
    program.run()
    assert total == 1 << 23


def test_a_temporary_keeps_its_place_while_any_view_of_it_is_needed():
    def function(x):
        tail = x.exp()[512:]
        return x.neg().tanh().abs().frac()[:512] + tail

    assert arena_bytes(assert_replays(function, torch.randn(1024), left_to_torch=["frac"])) == 3 * 4096
