"""Compares long sums with results in float64."""

import torch

from rltrain.runtime import _native
from rltrain.runtime.program import Program
from tests.runtime.replaying import record


def assert_close_on_any_threads(function, inputs, expected):
    """On every instruction set, the results are as close as rounding allows, with the same bits on any threads."""
    outs = [torch.empty(x.shape) for x in expected]

    def step():
        for out, result in zip(outs, function(*inputs), strict=True):
            out.copy_(result.detach())

    trace = record(step)
    for instruction_set in _native.instruction_sets():
        program = Program(trace, instruction_set)
        program.run_on(1)
        alone = [out.clone() for out in outs]
        for found, wanted in zip(alone, expected, strict=True):
            torch.testing.assert_close(found.double(), wanted.detach(), rtol=0, atol=1e-5 * wanted.abs().max().item())
        for threads in (2, 3):
            for out in outs:
                out.fill_(77)
            program.run_on(threads)
            assert all(map(torch.equal, outs, alone))
    return program
