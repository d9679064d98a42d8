"""Runs networks over a whole rollout on the run's runtime, a few rows at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rltrain.core.seeding import separate_randomness
from rltrain.core.tree import leaves, map_leaves
from rltrain.runtime import Runtime, Step


class Pass(NamedTuple):
    """A step that writes a function of ``given`` into ``result``."""

    given: dict[str, Any]
    step: Step
    result: Tensor


class Passes:
    """``rows`` at a time. Each network or method of ``loss`` is recorded once, however long the rollout is."""

    def __init__(self, runtime: Runtime, loss: nn.Module, rows: int) -> None:
        self._runtime, self._loss, self._rows = runtime, loss, rows
        self._recorded: dict[Callable[..., Tensor], Pass] = {}

    def __call__(self, function: Callable[..., Tensor], inputs: dict[str, Any]) -> Tensor:
        """``function(*inputs.values())``, for a function that treats each row by itself."""
        count, rows = len(next(leaves(inputs))[1]), self._rows
        if count <= rows:  # not worth a recording, and a hook's change before every call would make that step eager
            return function(*inputs.values())
        given, step, result = self._recorded.get(function) or self._record(function, inputs)
        results = result.new_empty(count, *result.shape[1:])
        for start in (*range(0, count - rows, rows), count - rows):  # the last overlaps, so that all have one shape
            part = slice(start, start + rows)
            map_leaves(lambda target, source, part=part: target.copy_(source[part]), given, inputs)
            step()
            results[part] = result
        return results

    def _record(self, function: Callable[..., Tensor], inputs: dict[str, Any]) -> Pass:
        given = map_leaves(lambda tensor: tensor[: self._rows].clone(), inputs)
        with separate_randomness(0):  # a resumed run makes this trial at another moment
            result = torch.empty_like(function(*given.values()))

        def run() -> None:
            result.copy_(function(*given.values()))

        step = self._runtime.step(run, name="a pass over a rollout", watch=[self._loss])
        return self._recorded.setdefault(function, Pass(given, step, result))
