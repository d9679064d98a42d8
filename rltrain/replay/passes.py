"""Runs networks over a whole rollout on the run's runtime, a few rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.seeding import separate_randomness
from rltrain.core.tree import leaves, map_leaves
from rltrain.runtime import Runtime


class Passes:
    """``rows`` at a time. Each function of ``loss`` is recorded once, however long the rollout is."""

    def __init__(self, runtime: Runtime, loss: nn.Module, rows: int) -> None:
        self._runtime, self._loss, self._rows = runtime, loss, rows
        self._steps: dict[Callable[..., Tensor], tuple[Any, Callable[[], None], Tensor]] = {}

    def __call__(self, function: Callable[..., Tensor], inputs: dict[str, Any]) -> Tensor:
        """``function(*inputs.values())``, for a function that treats each row by itself."""
        count = len(next(leaves(inputs))[1])
        rows = min(count, self._rows)
        if function not in self._steps:
            self._record(function, map_leaves(lambda tensor: tensor[:rows].clone(), inputs))
        given, step, result = self._steps[function]
        results = result.new_empty(count, *result.shape[1:])
        for start in (*range(0, count - rows, rows), count - rows):  # the last overlaps, so that all have one shape
            part = slice(start, start + rows)
            map_leaves(lambda target, source, part=part: target.copy_(source[part]), given, inputs)
            step()
            results[part] = result
        return results

    def _record(self, function: Callable[..., Tensor], given: dict[str, Any]) -> None:
        with separate_randomness(0):  # a resumed run makes this trial at another moment
            result = torch.empty_like(function(*given.values()))

        def run() -> None:
            result.copy_(function(*given.values()))

        self._steps[function] = given, self._runtime.step(run, name="a pass over a rollout", watch=[self._loss]), result
