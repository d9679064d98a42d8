"""Turns the policy's actions into the env's, and back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.specs import ActionSpec
from rltrain.core.transfers import as_array
from rltrain.core.tree import leaf_at
from rltrain.envs.observations import choice_ranges
from rltrain.runtime.shortcuts import scale_to_bounds
from rltrain.transforms.arrays import arrange, is_array, map_parts, parts_of

_UNBOUNDED = 1e12  # bounds beyond this stand for infinity, as the largest float32 often does


class _Numbers:
    """A Box, in the columns from ``first`` on."""

    def __init__(self, space: Any, first: int) -> None:
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        if not (np.abs([low, high]) < _UNBOUNDED).all():
            raise InputError(
                f"The action space {space} is unbounded, so [-1, 1] cannot be scaled to it. "
                "Give it finite bounds, or set env.action_limit to the largest action that makes sense."
            )
        self.shape, self.dtype, self.columns = space.shape, space.dtype, slice(first, first + low.size)
        self.table = np.stack([(high - low) / 2, (high + low) / 2, low, high], axis=1)

    def decode(self, actions: np.ndarray) -> Any:
        decoded = np.empty((len(actions), *self.shape), self.dtype)  # a new one, since an env may keep its action
        if not scale_to_bounds(actions, self.columns.start, self.table, decoded):
            radius, centre, low, high = self.table.T
            scaled = (actions[:, self.columns] * radius + centre).clip(low, high).reshape(decoded.shape)
            decoded[...] = scaled if self.dtype.kind == "f" else np.rint(scaled)
        return decoded if self.shape else list(map(np.asarray, decoded))

    def decode_tensor(self, values: Tensor, table: Tensor) -> Tensor:
        radius, centre, low, high = table
        values = torch.minimum(torch.maximum(values.to(table.dtype) * radius + centre, low), high)
        return values if self.dtype.kind == "f" else values.round()

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The columns, and which of the values lie in the space."""
        low, high = self.table.T[2:]
        rounding = 1e-6 * np.maximum(abs(low), abs(high))
        inside = (low - rounding <= values) & (values <= high + rounding)
        return ((2 * values - high - low) / np.where(high > low, high - low, 1)).clip(-1, 1), inside


class _Choices:
    """A Discrete, MultiDiscrete or MultiBinary, with the methods of ``_Numbers``. Its ``table`` holds the starts."""

    def __init__(self, space: Any, first: int) -> None:
        size, is_binary = math.prod(space.shape), isinstance(space, spaces.MultiBinary)
        self.counts, self._starts = ((2,) * size, (0,) * size) if is_binary else choice_ranges(space)
        self.shape, self.dtype, self.columns = space.shape, space.dtype, slice(first, first + size)
        self.table = np.array(self._starts, np.int64)

    def decode(self, actions: np.ndarray) -> Any:
        if not self.shape:
            return [int(index) + self._starts[0] for index in actions[:, self.columns.start].tolist()]
        return (actions[:, self.columns].astype(np.int64) + self.table).astype(self.dtype).reshape(-1, *self.shape)

    def decode_tensor(self, values: Tensor, table: Tensor) -> Tensor:
        return values.long() + table if any(self._starts) else values

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index = values - self.table
        return index, (index == index.round()) & (index >= 0) & (index < self.counts)


class ActionDecoder:
    """Maps ``[env, ActionSpec.size]`` arrays to one action for each env, always inside the space."""

    def __init__(self, space: Space) -> None:
        _require_supported(space)
        members = [member for _, member in parts_of(space)]
        continuous = sum(member.low.size for member in members if isinstance(member, spaces.Box))
        self.space, self.parts, columns = space, list[_Numbers | _Choices](), {_Numbers: 0, _Choices: continuous}
        for member in members:
            kind = _Numbers if isinstance(member, spaces.Box) else _Choices
            self.parts.append(kind(member, columns[kind]))
            columns[kind] = self.parts[-1].columns.stop
        choices = (count for part in self.parts if isinstance(part, _Choices) for count in part.counts)
        self.spec = ActionSpec(continuous, tuple(choices))
        self.decode = self.parts[0].decode if is_array(space) else self._decode_parts

    def __call__(self, actions: np.ndarray) -> Sequence[Any]:
        return self.decode(actions)

    def describe(self) -> str:
        parts = [f"{self.spec.continuous} continuous, scaled from [-1, 1] to the bounds"] * bool(self.spec.continuous)
        parts += [f"a choice among {' x '.join(map(str, self.spec.choices))}"] * bool(self.spec.choices)
        return " and ".join(parts)

    def _decode_parts(self, actions: np.ndarray) -> Sequence[Any]:
        rows = zip(*(part.decode(actions) for part in self.parts), strict=True)
        return [arrange(self.space, iter(row)) for row in rows]


class TensorActions:
    """Decodes in torch, for all envs at once and on their device. With a ``precision`` of float64 the bits agree."""

    def __init__(self, decoder: ActionDecoder, device: torch.device, precision: torch.dtype = torch.float32) -> None:
        self.size, self._space, self._parts = decoder.spec.size, decoder.space, decoder.parts
        self._dtypes = [torch.from_numpy(np.zeros(0, part.dtype)).dtype for part in self._parts]
        tables = (torch.from_numpy(part.table.T.copy()) for part in self._parts)
        self._tables = [(table.to(precision) if table.is_floating_point() else table).to(device) for table in tables]

    def __call__(self, actions: Tensor) -> Any:
        decoded = (
            part.decode_tensor(actions[:, part.columns], table).to(dtype).reshape(-1, *part.shape)
            for part, table, dtype in zip(self._parts, self._tables, self._dtypes, strict=True)
        )
        return arrange(self._space, decoded)


def _require_supported(space: Any) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple) and space.spaces:
        for member in space.values() if isinstance(space, spaces.Dict) else space:
            _require_supported(member)
    elif not is_array(space) or (isinstance(space, spaces.Box) and not space.low.size):
        raise InputError(
            f"The action space {space} is not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them, with at least one element."
        )


def encode_actions(space: Space, actions: Sequence[Any]) -> np.ndarray:
    """The inverse of ``ActionDecoder``. An action outside the space is refused, since no network was trained on it."""
    decoder = ActionDecoder(space)
    encoded = np.empty((len(actions), decoder.spec.size), np.float32)
    for (place, member), part in zip(parts_of(space), decoder.parts, strict=True):
        name = ".".join(map(str, ("action", *place)))
        try:
            values = np.array([as_array(leaf_at(action, place)).ravel() for action in actions], np.float64)
            values = values.reshape(len(actions), math.prod(part.shape))
        except (LookupError, TypeError, ValueError):
            raise InputError(f"The {name} must be an element of {member}.") from None
        columns, inside = part.encode(values)
        if not inside.all():
            raise InputError(f"The {name} holds {values[~inside][0]:g}, which is outside {member}.")
        encoded[:, part.columns] = columns
    return encoded


def arrange_choices(space: Space, values: Iterator[Any]) -> Any:
    """One of ``values`` for each choice, arranged as the space is: a list for several, and None for a Box."""

    def take(part: Any) -> Any:
        if isinstance(part, spaces.Box):
            return None
        return [next(values) for _ in range(math.prod(part.shape))] if part.shape else next(values)

    return arrange(space, (take(part) for _, part in parts_of(space)))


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
