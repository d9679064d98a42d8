"""Turns the policy's actions into the env's, and back."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rltrain.core.errors import InputError
from rltrain.core.specs import ActionSpec
from rltrain.core.transfers import as_array
from rltrain.core.tree import leaf_at
from rltrain.envs.observations import choice_ranges
from rltrain.runtime.shortcuts import scale_to_bounds
from rltrain.transforms.arrays import map_parts, parts_of

_UNBOUNDED = 1e12  # bounds beyond this stand for infinity, as the largest float32 often does
_COUNTED = spaces.Discrete | spaces.MultiDiscrete

Decode = Callable[[np.ndarray], Sequence[Any]]


class ActionDecoder:
    """Maps ``[env, ActionSpec.size]`` arrays to one action for each env, always inside the space."""

    def __init__(self, space: Space) -> None:
        self.spec = ActionSpec()  # grows as the parts of the space take their columns
        self._space, self._decode = space, self._plan(space)

    def __call__(self, actions: np.ndarray) -> Sequence[Any]:
        return self._decode(actions)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActionDecoder, (self._space,)

    def describe(self) -> str:
        parts = [f"{self.spec.continuous} continuous, scaled from [-1, 1] to the bounds"] * bool(self.spec.continuous)
        parts += [f"a choice among {' x '.join(map(str, self.spec.choices))}"] * bool(self.spec.choices)
        return " and ".join(parts)

    def _plan(self, space: Space) -> Decode:
        if isinstance(space, spaces.Dict) and space.spaces:
            parts = {key: self._plan(part) for key, part in space.spaces.items()}
            return lambda actions: [dict(zip(parts, row, strict=True)) for row in _rows(list(parts.values()), actions)]
        if isinstance(space, spaces.Tuple) and space.spaces:
            members = [self._plan(part) for part in space.spaces]
            return lambda actions: _rows(members, actions)
        if isinstance(space, spaces.Box) and space.low.size:
            return self._plan_box(space)
        if isinstance(space, _COUNTED):
            return self._plan_choices(space, *choice_ranges(space))
        if isinstance(space, spaces.MultiBinary):
            return self._plan_choices(space, (2,) * math.prod(space.shape), (0,))
        raise InputError(
            f"The action space {space} is not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them, with at least one element."
        )

    def _plan_box(self, space: spaces.Box) -> Decode:
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        if not (np.abs([low, high]) < _UNBOUNDED).all():
            raise InputError(
                f"The action space {space} is unbounded, so [-1, 1] cannot be scaled to it. "
                "Give it finite bounds, or set env.action_limit to the largest action that makes sense."
            )
        centre, radius = (high + low) / 2, (high - low) / 2
        columns = slice(self.spec.continuous, self.spec.continuous + low.size)
        self.spec = ActionSpec(columns.stop, self.spec.choices)
        dtype, shape, table = space.dtype, space.shape, np.stack([radius, centre, low, high], axis=1)

        def decode(actions: np.ndarray) -> Any:
            decoded = np.empty((len(actions), *shape), dtype)  # a new one, since an env may keep its action
            if not scale_to_bounds(actions, columns.start, table, decoded):
                scaled = (actions[:, columns] * radius + centre).clip(low, high).reshape(decoded.shape)
                decoded[...] = scaled if dtype.kind == "f" else np.rint(scaled)
            return decoded

        return decode if space.shape else lambda actions: [np.asarray(action) for action in decode(actions)]

    def _plan_choices(self, space: Space, counts: tuple[int, ...], starts: tuple[int, ...]) -> Decode:
        before = len(self.spec.choices)
        self.spec = ActionSpec(self.spec.continuous, self.spec.choices + counts)

        def decode(actions: np.ndarray) -> Any:
            first = self.spec.continuous + before  # the choices follow all continuous columns, later parts' too
            if not space.shape:
                return [int(index) + starts[0] for index in actions[:, first].tolist()]
            chosen = actions[:, first : first + len(counts)].astype(np.int64) + starts
            return chosen.astype(space.dtype).reshape(-1, *space.shape)

        return decode


def _rows(parts: list[Decode], actions: np.ndarray) -> list[tuple[Any, ...]]:
    return list(zip(*(decode(actions) for decode in parts), strict=True))


def encode_actions(space: Space, actions: Sequence[Any]) -> np.ndarray:
    """The inverse of ``ActionDecoder``. An action outside the space is refused, since no network was trained on it."""
    continuous, choices = [], []
    for place, part in parts_of(space):
        name = ".".join(map(str, ("action", *place)))
        try:
            values = np.array([as_array(leaf_at(action, place)).ravel() for action in actions], np.float64)
            values = values.reshape(len(actions), math.prod(part.shape or ()))
        except (LookupError, TypeError, ValueError):
            raise InputError(f"The {name} must be an element of {part}.") from None
        if isinstance(part, spaces.Box):
            low, high = part.low.astype(np.float64).ravel(), part.high.astype(np.float64).ravel()
            rounding = 1e-6 * np.maximum(abs(low), abs(high))
            inside = (low - rounding <= values) & (values <= high + rounding)
            continuous.append(((2 * values - high - low) / np.where(high > low, high - low, 1)).clip(-1, 1))
        else:
            counts, starts = choice_ranges(part) if isinstance(part, _COUNTED) else ((2,), (0,))
            choices.append(index := values - starts)
            inside = (index == index.round()) & (index >= 0) & (index < counts)
        if not inside.all():
            raise InputError(f"The {name} holds {values[~inside][0]:g}, which is outside {part}.")
    return np.concatenate(continuous + choices, axis=1).astype(np.float32)


def arrange_choices(space: Space, values: Iterator[Any]) -> Any:
    """One of ``values`` for each choice, arranged as the space is: a list for several, and None for a Box."""
    if isinstance(space, spaces.Dict):
        return {key: arrange_choices(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(arrange_choices(part, values) for part in space)
    if isinstance(space, spaces.Box):
        return None
    return [next(values) for _ in range(math.prod(space.shape))] if space.shape else next(values)


def limit_actions(space: Space, limit: float | None) -> Space:
    """The space with each missing bound replaced by ``limit``."""
    return map_parts(lambda place, part: _limit_box(part, limit), space)


def _limit_box(space: Space, limit: float | None) -> Space:
    if limit is None or not isinstance(space, spaces.Box):
        return space
    low = np.where(space.low <= -_UNBOUNDED, -limit, space.low)
    high = np.where(space.high >= _UNBOUNDED, limit, space.high)
    if (low > high).any():
        raise InputError(f"env.action_limit={limit} lies outside the action space {space}. Raise it.")
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype.type)
