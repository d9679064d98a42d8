"""Cells: one step, many steps at once, and both on the native runtime."""

import pytest
import torch
from torch import nn

from rltrain.models.cells import CELLS, GRU, LSTM, make_cell
from tests.runtime.replaying import assert_replays, record

TORCHS = {"GRUCell": nn.GRUCell, "LSTMCell": nn.LSTMCell, "RNNCell": nn.RNNCell}


def example(kind, steps=6, batch=3):
    """A cell whose biases are not 0, and what its ``unroll`` takes."""
    torch.manual_seed(0)
    cell = make_cell(kind, 5, 7)
    for parameter in cell.parameters():
        nn.init.normal_(parameter, std=0.4)
    return cell, torch.randn(steps, batch, 5), torch.rand(steps, batch) < 0.3, torch.randn(batch, cell.state_size)


def step_by_step(cell, inputs, first, state):
    states = []
    for step, resets in zip(inputs, first, strict=True):
        states.append(state := cell(step, state * ~resets[:, None]))
    return torch.stack(states)


def with_gradients(unroll, cell, inputs, first, start):
    inputs, start = inputs.detach().requires_grad_(), start.detach().requires_grad_()
    states = unroll(cell, inputs, first, start)
    return states, *torch.autograd.grad(states.sin().sum(), [inputs, start, *cell.parameters()])


@pytest.mark.parametrize(("kind", "torchs"), [(GRU, nn.GRUCell), (LSTM, nn.LSTMCell)])
def test_a_gated_cell_computes_what_torchs_does_with_the_same_weights(kind, torchs):
    cell, inputs, first, start = example(kind)
    other = make_cell(torchs, 5, 7).double()
    other.module.load_state_dict(cell.double().state_dict())
    arguments = inputs.double(), first, start.double()
    torch.testing.assert_close(*(with_gradients(step_by_step, each, *arguments) for each in (cell, other)))


@pytest.mark.parametrize("name", CELLS | TORCHS)
def test_unrolling_agrees_with_single_steps(name):
    cell, inputs, first, start = example((CELLS | TORCHS)[name])
    arguments = cell.double(), inputs.double(), first, start.double()
    torch.testing.assert_close(with_gradients(type(cell).unroll, *arguments), with_gradients(step_by_step, *arguments))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", CELLS | TORCHS)
def test_nothing_is_left_to_torch(name, batch):
    cell, *arguments = example((CELLS | TORCHS)[name], steps=3, batch=batch)

    def function(inputs, first, start):
        return cell(inputs[0], start), *with_gradients(type(cell).unroll, cell, inputs, first, start)

    assert_replays(function, *arguments, atol=2e-5)


@pytest.mark.parametrize("name", CELLS)
def test_a_long_sequence_takes_no_more_operations_than_a_short_one(name):
    def operations(steps):
        arguments, total = example(CELLS[name], steps), torch.zeros(())

        def step():
            total.copy_(sum(x.detach().sum() for x in with_gradients(CELLS[name].unroll, *arguments)))

        return len(record(step).calls)

    assert operations(128) == operations(2)


def test_a_subclass_that_changes_the_step_is_unrolled_by_that_step():
    class Halved(GRU):
        def forward(self, inputs, state):
            return super().forward(inputs, state) / 2

    cell, *arguments = example(Halved)
    torch.testing.assert_close(cell.unroll(*arguments), step_by_step(cell, *arguments))


@pytest.mark.parametrize("size", [1, 3, 9])
def test_the_linear_memory_holds_the_last_steps_of_its_episode_exactly(size):
    cell = CELLS["linear"](1, size)
    nn.init.ones_(cell.weight)
    inputs, first = torch.arange(1.0, 8).view(7, 1, 1), torch.arange(7).view(7, 1) == 5
    episodes = [[1], [1, 2], [1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 4, 5], [6], [6, 7]]
    for unroll in (type(cell).unroll, step_by_step):
        states = unroll(cell, inputs, first, torch.zeros(1, size))
        assert states[:, 0].tolist() == [([0] * size + seen)[-size:] for seen in episodes]


@pytest.mark.parametrize(("dim", "size", "step"), [(0, 2, 1), (1, 3, 2), (-1, 1, 3), (-2, 7, 1)])
def test_the_gradient_of_windows_along_any_dimension_runs_natively(dim, size, step):
    def gradient(x):
        return torch.autograd.grad((x := x.detach().requires_grad_()).unfold(dim, size, step).sin().sum(), x)

    assert_replays(gradient, torch.randn(4, 7, 5))
