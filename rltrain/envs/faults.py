"""Finds what a simulator or a policy must not give, in a whole rollout at once, and says which env gave it and when."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.core.errors import RunError
from rltrain.core.transfers import to_numpy
from rltrain.core.tree import KeyPath, leaf_at, leaves, map_leaves
from rltrain.envs.observations import field_name
from rltrain.envs.spaces import Spaces
from rltrain.runtime.shortcuts import squares_are_finite

Fault = tuple[int, int, str]  # a step, counted from the last check, an env's row, and what is wrong


def env_error(name: str, frame: int, fault: str) -> RunError:
    return RunError(f"{name} at frame {frame:,}: {fault}. Fix the env.")


def action_error(name: str, frame: int) -> RunError:
    advice = "Lower loss.lr, or scale the env's observations."
    return RunError(f"The policy's action for {name} at frame {frame:,} is not finite. {advice}")


class Faults:
    def __init__(
        self,
        name: Callable[[int], str],
        spaces: Spaces,
        frames_per_step: int,
        info_fields: Sequence[str],
        count: int,
        device: torch.device,
    ) -> None:
        self.steps = 0  # that have been checked
        self.unchecked = 0  # the steps after those, where Python counts them
        self._name, self._spaces, self._frames_per_step, self._info_fields = name, spaces, frames_per_step, info_fields
        self._count, self._fields = count, dict(leaves(spaces.specs.obs))
        # For each field of whole numbers, the envs that have given it a value that it cannot hold.
        whole = [("obs", *path) for path, field in self._fields.items() if not field.dtype.is_floating_point]
        keys = whole + [("info", field) for field in info_fields]
        self._altered = {key: torch.zeros(count, dtype=torch.bool, device=device) for key in keys}

    def write(self, target: Tensor, value: Tensor, key: KeyPath) -> None:
        target.copy_(value := value if value.shape == target.shape else value.reshape(target.shape))
        if not target.dtype.is_floating_point and torch.promote_types(value.dtype, target.dtype) != target.dtype:
            self._altered[key].logical_or_((target != value).reshape(self._count, -1).any(1))

    def info_field(self, info: Mapping[str, Any], name: str, column: Tensor) -> Tensor:
        if not isinstance(value := info.get(name), Tensor) or value.shape != column.shape:
            given = f"of shape {list(value.shape[1:])}" if isinstance(value, Tensor) else repr(value)
            needs = f"its frame field needs finite numbers of shape {list(column.shape[1:])}"
            raise self._error((self.unchecked + 1, 0, f"info['{name}'] is {given}, and {needs}"))
        if (given_by := info.get(f"_{name}")) is not None:
            self._altered["info", name].logical_or_(~given_by)
        return value

    def watch_resolution(self, obs: Any, places: Mapping[KeyPath, Any]) -> None:
        for path, place in places.items():
            rows = leaf_at(obs, place)
            if rows.dtype != torch.float32 and rows.is_cpu and self._fields[path].kind == "numbers":
                self._spaces.reader.resolutions[path].watch(to_numpy(rows[0]))

    def check_start(self, obs: Any) -> None:
        for fault in (*self._alterations(0), *self._in_observations(obs, 0, to_act_on=True)):
            raise self._error(fault)

    def check_actions(self, actions: Tensor, first_step: int = 1) -> None:
        for step, row, _ in self._not_finite(actions, first_step, "action"):
            raise action_error(self._name(row), self._frame(step))

    def check(self, steps: Any, upcoming: Any, acted_on: bool) -> None:
        """``steps`` are ``[time, env]`` frames, and ``upcoming`` the observations to act on after them."""
        count = len(steps["reward"])
        if steps["reward"].is_cpu or self._seems_faulty(steps, upcoming):
            faults = [
                *self._in_observations(steps["next_obs"], 1),
                *self._not_finite(steps["reward"], 1, "the reward is {}, which is not finite in float32"),
                *(self._in_observations(steps["obs"], 0, to_act_on=True) if acted_on and count > 1 else ()),
                *self._in_observations(upcoming, count, to_act_on=True),
                *self._alterations(count),
            ]
            for name in self._info_fields:
                faults += self._not_finite(steps[name], 1, f"info['{name}'] is {{}}, which is not finite")
            first = min(faults, key=lambda fault: fault[0], default=None)
            self.check_actions(steps["action"][: first[0]] if first else steps["action"])  # whichever caused the other
            if first:
                raise self._error(first)
        self.steps, self.unchecked = self.steps + count, 0

    def _seems_faulty(self, steps: Any, upcoming: Any) -> bool:
        """Asked on the device, so that sound frames need not come to the host."""
        action, signs = self._spaces.specs.action, [altered.any() for altered in self._altered.values()]
        signs += [~steps[key].isfinite().all() for key in ("action", "reward", *self._info_fields)]
        for obs in steps["obs"], steps["next_obs"], upcoming:
            for path, field in self._fields.items():
                values = leaf_at(obs, path)
                if field.kind == "choices":
                    starts, counts = torch.tensor([field.starts, field.counts]).to(values.device)
                    index = values.reshape(-1, len(counts)) - starts
                    signs.append(((index < 0) | (index >= counts)).any())
                elif field.kind != "image":
                    signs.append(~values.isfinite().all())
                if path == action.mask and obs is not steps["next_obs"]:
                    options = values.reshape(-1, field.width).split(action.choices, dim=1)
                    signs += [~legal.any(1).all() for legal in options]
        return bool(torch.stack(signs).any())

    def _in_observations(self, obs: Any, first_step: int, to_act_on: bool = False) -> Iterator[Fault]:
        """A final observation's mask may allow nothing."""
        flat = map_leaves(lambda field, rows: to_numpy(rows).reshape(-1, *field.shape), self._spaces.specs.obs, obs)
        for found in self._spaces.first_invalid(flat), to_act_on and self._spaces.first_stuck(flat):
            if found:
                yield first_step + found[0] // self._count, found[0] % self._count, found[1]

    def _not_finite(self, steps: Tensor, first_step: int, fault: str) -> Iterator[Fault]:
        values = to_numpy(steps)
        if not squares_are_finite(values):
            for place in np.argwhere(~np.isfinite(values))[:1]:
                yield first_step + int(place[0]), int(place[1]), fault.format(values[tuple(place)])

    def _alterations(self, step: int) -> Iterator[Fault]:
        for (source, *path), altered in self._altered.items():
            for row in np.flatnonzero(to_numpy(altered))[:1]:
                if source == "info":
                    yield step, int(row), f"info['{path[0]}'] was absent, or a value that its frame field cannot hold"
                else:
                    space = "0 to 255" if self._fields[tuple(path)].kind == "image" else "its space"
                    yield step, int(row), f"{field_name(tuple(path))} has held fractions, or values outside {space}"

    def _frame(self, step: int) -> int:
        return (self.steps + step) * self._frames_per_step

    def _error(self, fault: Fault) -> RunError:
        return env_error(self._name(fault[1]), self._frame(fault[0]), fault[2])
