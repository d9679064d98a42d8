"""The kernels that loop over time, against torch's own cells in float64."""

import pytest
import torch

from rltrain.core.errors import InputError
from rltrain.runtime.recurrences import GRURecurrence, LSTMRecurrence
from tests.runtime.precise import assert_close_on_any_threads
from tests.runtime.replaying import assert_replays

KINDS = {"gru": (GRURecurrence, 3, 1), "lstm": (LSTMRecurrence, 4, 2)}


def torchs_step(name, given, state, weight, bias):
    """Torch's cells take ``given`` as their input, through an identity."""
    identity, zeros = torch.eye(len(weight), dtype=weight.dtype), torch.zeros_like(bias)
    if name == "gru":
        return torch.gru_cell(given, state, identity, weight, zeros, bias)
    return torch.cat(torch.lstm_cell(given, state.chunk(2, dim=1), identity, weight, zeros, bias), dim=1)


def by_torch(name, first, grad, *inputs):
    given, state, weight, bias = inputs = [x.detach().double().requires_grad_() for x in inputs]
    states = []
    for step, resets in zip(given, first, strict=True):
        states.append(state := torchs_step(name, step, state * ~resets[:, None], weight, bias))
    states = torch.stack(states)
    return [states, *torch.autograd.grad(states, inputs, grad.double())]


def by_rltrain(name, first, grad, *inputs):
    given, *others = inputs = [x.detach().requires_grad_() for x in inputs]
    states = KINDS[name][0].unroll(given, first, *others)
    return [states, *torch.autograd.grad(states, inputs, grad)]


def example(name, steps, batch, size):
    """The resets, the gradient of the states, what is given, the start, the weight and the bias."""
    torch.manual_seed(0)
    sums, state = (size * count for count in KINDS[name][1:])
    first = torch.rand(steps, batch) < 0.2
    shapes = (steps, batch, state), (steps, batch, sums), (batch, state), (sums, size), (sums,)
    grad, given, start, weight, bias = map(torch.randn, shapes)
    return first, grad, given, start, weight * 0.8 * size**-0.5, bias


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (3, 2, 1), (7, 1, 5), (1, 9, 16), (16, 4, 64), (33, 11, 23), (3, 205, 37), (2, 7, 270)],
    ids=str,
)
def test_states_and_gradients_are_those_of_torchs_cells(name, shape):
    first, *floats = inputs = example(name, *shape)
    expected = by_torch(name, *inputs)
    torch.testing.assert_close(by_rltrain(name, first, *(x.double() for x in floats)), expected)
    program = assert_close_on_any_threads(lambda *inputs: by_rltrain(name, *inputs), inputs, expected)
    assert not program.left_to_torch


@pytest.mark.parametrize("name", KINDS)
def test_operands_may_have_any_strides(name):
    def spread(x):
        """With its dimensions in the opposite order in memory, and gaps."""
        backwards = list(reversed(range(x.ndim)))
        return torch.stack([x.permute(backwards)] * 2, dim=-1)[..., 1].permute(backwards)

    first, grad, *others = map(spread, example(name, 5, 6, 7))
    assert_replays(lambda *inputs: by_rltrain(name, *inputs), first, grad[0, 0].expand_as(grad), *others, atol=2e-5)


@pytest.mark.parametrize("name", KINDS)
def test_not_even_a_nan_crosses_the_start_of_an_episode(name):
    def unroll(*inputs):
        return KINDS[name][0].unroll(*inputs)[2:]

    first, _, given, *others = example(name, 4, 3, 5)
    first[2], given[:2] = True, torch.nan
    assert unroll(given, first, *others).isfinite().all()
    assert_replays(unroll, given, first, *others)


def test_another_type_is_left_to_torch():
    first, *floats = example("gru", 3, 2, 4)

    def gradient_of_given(first, grad, given, *others):
        given = given.detach().requires_grad_()
        return torch.autograd.grad(GRURecurrence.unroll(given, first, *others), given, grad)

    inputs = [first, *(x.double() for x in floats)]
    assert_replays(gradient_of_given, *inputs, left_to_torch=["recur", "recur_backward"])


def test_a_second_derivative_is_refused():
    first, _, given, *others = example("gru", 3, 2, 4)
    states = GRURecurrence.unroll(given.requires_grad_(), first, *others)
    with pytest.raises(InputError, match="no second derivative"):
        torch.autograd.grad(states.sum(), given, create_graph=True)
