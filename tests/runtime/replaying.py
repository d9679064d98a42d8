"""Replays functions of tensors, to compare them with torch."""

import torch

from rltrain.runtime import _native
from rltrain.runtime.program import Program
from rltrain.runtime.recording import Recording


def record(function):
    recording = Recording(function)
    recording.run()
    recording.undo()
    assert recording.obstacle is None
    return recording.trace


def twin(x):
    """A copy with the same strides and offset."""
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def whole_storage(x):
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())


def as_list(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def assert_replays(function, *inputs, left_to_torch=(), rtol=2e-5, atol=2e-6):
    """On every instruction set, the results are torch's, and so is all of the memory around the inputs."""
    reference = [twin(x) for x in inputs]
    draws = torch.get_rng_state()
    expected = [x.detach() for x in as_list(function(*reference))]
    after_draws = torch.get_rng_state()
    arguments = [twin(x) for x in inputs]
    outs = [torch.empty(x.shape, dtype=x.dtype) for x in expected]

    def step():
        for out, result in zip(outs, as_list(function(*arguments)), strict=True):
            out.copy_(result.detach())

    trace = record(step)
    for instruction_set in _native.instruction_sets():
        program = Program(trace, instruction_set)
        assert program.left_to_torch == list(left_to_torch), program.left_to_torch
        for _ in range(2):  # the second run finds the first one's leavings in its temporaries
            for argument, x in zip(arguments, inputs, strict=True):
                argument.untyped_storage().copy_(x.untyped_storage())
            for out in outs:
                out.fill_(77)
            torch.set_rng_state(draws)
            program.run()
        assert torch.equal(torch.get_rng_state(), after_draws)
        found, wanted = [*outs, *map(whole_storage, arguments)], [*expected, *map(whole_storage, reference)]
        for actual, value in zip(found, wanted, strict=True):
            tolerance = {"rtol": rtol, "atol": atol} if value.is_floating_point() else {}
            torch.testing.assert_close(actual, value, equal_nan=True, **tolerance)
    return program
