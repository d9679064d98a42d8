"""``env.log_info`` for all envs of a simulator at once."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rltrain.envs.info import LoggedInfo, look_up

_FOLDS: dict[str, Any] = {"sum": torch.add, "mean": torch.add, "min": torch.minimum, "max": torch.maximum}


class TensorTally:
    """What ``Tally`` does for one env. ``rows`` gets each env's episode so far."""

    def __init__(self, wanted: LoggedInfo, rows: Tensor) -> None:
        self._wanted, self._rows, self._has_ended = wanted, rows, False
        self._given, self._values, self._counts = (rows.new_zeros(len(wanted), len(rows)) for _ in range(3))

    def sums(self) -> dict[str, Tensor]:
        """By name, so that a resumed run may log other keys."""
        kinds = {"values": self._values, "counts": self._counts}
        names = [column.name for column in self._wanted.columns]
        return {f"{name} {kind}": rows[place] for kind, rows in kinds.items() for place, name in enumerate(names)}

    def receive(self, info: Mapping[str, Any]) -> None:
        for given, (key, _) in zip(self._given, self._wanted.columns, strict=True):
            if not self._is_numbers(value := look_up(info, key)):
                given.fill_(math.nan)
                continue
            given.copy_(value.reshape(-1))
            parent, dot, name = key.rpartition(".")
            for mask in {f"_{key}", f"{parent}{dot}_{name}"}:
                if isinstance(given_by := look_up(info, mask), Tensor) and given_by.dtype == torch.bool:
                    given.copy_(torch.where(given_by, given, math.nan))

    def add(self, ended: Tensor) -> None:
        for place, (_, reduction) in enumerate(self._wanted.columns):
            given, so_far, count = self._given[place], self._values[place], self._counts[place]
            folded = torch.where(count > 0, _FOLDS[reduction](so_far, given), given) if reduction in _FOLDS else given
            is_number = given - given == 0
            so_far.copy_(torch.where(is_number, folded, so_far))
            count.add_(is_number)
            shown = so_far / count if reduction == "mean" else so_far
            shown = (shown != 0).to(shown) if reduction == "rate" else shown
            self._rows[:, place].copy_(torch.where(count > 0, shown, math.nan))
            count.copy_(torch.where(ended, 0, count))

    def warn_of_absent_keys(self, steps: Any, last_info: Mapping[str, Any]) -> None:
        """As the first episodes end, among these ``[time, env]`` frames."""
        if self._has_ended or not (ended := steps["episode_length"] > 0).any():
            return
        self._has_ended = True
        absent = steps["episode_info"][ended].isnan().all(0).tolist()
        for (key, _), is_absent in zip(self._wanted.columns, absent, strict=True):
            if is_absent and (value := look_up(last_info, key)) is not None:
                self._wanted.warn_of_value(key, value[0] if isinstance(value, Tensor) and value.ndim else value)
            elif is_absent and self._wanted.is_first("episode", key):
                self._wanted.warn_of_absent(key, last_info)

    def _is_numbers(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.numel() == len(self._rows)
