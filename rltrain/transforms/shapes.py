"""Rearranges observations without changing a value: axes, keys and stacks of frames."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from rltrain.core.settings import Count, checked
from rltrain.core.tree import leaf_at
from rltrain.transforms.arrays import (
    ArrayPreprocessing,
    ChangeArrays,
    Place,
    is_array,
    is_mask,
    map_parts,
    parts_of,
    places_under,
    read_part,
)
from rltrain.transforms.transform import Preprocessing, name_of


class Unsqueeze(ArrayPreprocessing):
    """Adds an axis of length 1."""

    @checked
    def __init__(self, axis: int = 0, keys: Sequence[str] | None = None) -> None:
        super().__init__(keys)
        self.axis = axis

    def change(self, array: np.ndarray) -> np.ndarray:
        return np.expand_dims(array, self.axis)


class Flatten(ArrayPreprocessing):
    """Merges the axes from ``first_axis`` to ``last_axis``, both included."""

    @checked
    def __init__(self, first_axis: int = 0, last_axis: int = -1, keys: Sequence[str] | None = None) -> None:
        super().__init__(keys)
        self.first_axis, self.last_axis = first_axis, last_axis

    def change(self, array: np.ndarray) -> np.ndarray:
        shape = array.shape or (1,)
        first, last = (axis + len(shape) if axis < 0 else axis for axis in (self.first_axis, self.last_axis))
        if not 0 <= first <= last < len(shape):
            raise ValueError(f"it has no axes from {self.first_axis} to {self.last_axis}")
        return array.reshape(*shape[:first], -1, *shape[last + 1 :])


class SelectIndices(ArrayPreprocessing):
    """Keeps the elements at these ``indices`` of the last axis, as when a task's velocities are to be hidden."""

    @checked
    def __init__(self, indices: Sequence[int], keys: Sequence[str] | None = None) -> None:
        super().__init__(keys)
        self.indices = list(indices)

    def change(self, array: np.ndarray) -> np.ndarray:
        count = array.shape[-1] if array.ndim else 0
        if not self.indices or not all(-count <= index < count for index in self.indices):
            raise ValueError(f"indices must name some of its {count} elements, counted from 0, not {self.indices}")
        return array.take(self.indices, -1)


class OneHotEncode(ArrayPreprocessing):
    """Reads whole numbers, such as the cells of a grid, as codes below ``classes``, which networks get one-hot."""

    @checked
    def __init__(self, classes: Count, keys: Sequence[str] | None = None) -> None:
        super().__init__(keys)
        self.classes = classes

    def suits(self, space: Space) -> bool:
        return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer)

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        places = self.choose(env.observation_space)

        def as_choices(place: Place, part: Any) -> Space:
            return spaces.MultiDiscrete(np.full(part.shape, self.classes)) if place in places else part

        space = map_parts(as_choices, env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda obs: obs, space)


class FrameStack(ArrayPreprocessing):
    """The last ``frames`` values on a new leading axis, oldest first. An episode's first value fills the stack."""

    remembers = True

    @checked
    def __init__(self, frames: Count = 4, keys: Sequence[str] | None = None) -> None:
        super().__init__(keys)
        self.frames = frames

    def suits(self, space: Space) -> bool:
        return is_array(space)

    def change(self, array: np.ndarray) -> np.ndarray:
        return np.stack([array] * self.frames)

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        return _StackArrays(env, self.choose(env.observation_space), self.change, name_of(self))


class _StackArrays(ChangeArrays):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.stacks: dict[str, np.ndarray] = {}

    def reset(self, **options: Any) -> Any:
        self.stacks = {}
        return super().reset(**options)

    def changed(self, place: Place, array: np.ndarray) -> np.ndarray:
        key = str(place)
        before = self.stacks.get(key)
        self.stacks[key] = super().changed(place, array) if before is None else np.concatenate([before[1:], [array]])
        return self.stacks[key]


class SelectKeys(Preprocessing):
    """Keeps these parts of a Dict or Tuple observation, and any mask of legal actions."""

    @checked
    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__()
        self.keys = keys

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        places = [place for place, _ in parts_of(env.observation_space)]
        named = places_under(self.keys, places, name_of(self))
        kept = [place for place in places if place in named or is_mask(place)]
        space = _as_space(_gather(kept, leaf_at, env.observation_space))
        return gym.wrappers.TransformObservation(env, partial(_gather, kept, read_part), space)


def _gather(places: list[Place], read: Any, source: Any) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for place in places:
        branch = tree
        for key in place[:-1]:
            branch = branch.setdefault(str(key), {})
        branch[str(place[-1])] = read(source, place)
    return tree


def _as_space(tree: Any) -> Space:
    return spaces.Dict([(key, _as_space(part)) for key, part in tree.items()]) if isinstance(tree, dict) else tree
