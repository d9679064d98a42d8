"""Finds the arrays of an observation by key, and changes them one by one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from rltrain.core.errors import InputError, RunError, suggest
from rltrain.core.transfers import as_array
from rltrain.core.tree import leaf_at
from rltrain.transforms.transform import Preprocessing, name_of

MASK_KEY = "action_mask"

Place = tuple[Any, ...]  # the Dict keys and Tuple indices that lead to an array
Change = Callable[[np.ndarray], np.ndarray]

_ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class ArrayPreprocessing(Preprocessing):
    """Changes the arrays under ``keys`` (such as ``camera.left``), or without keys all that suit it."""

    def __init__(self, keys: Sequence[str] | None) -> None:
        super().__init__()
        self.keys = keys

    def suits(self, space: Space) -> bool:
        """Whether an array of this space is changed when no keys are given."""
        return isinstance(space, spaces.Box)

    def change(self, array: np.ndarray) -> np.ndarray:
        """The changed array. Raises ValueError, with the reason, for one that it cannot change."""
        raise NotImplementedError

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        return ChangeArrays(env, self.choose(env.observation_space), self.change, name_of(self))

    def choose(self, space: Space) -> list[Place]:
        """The places of the arrays to change."""
        parts = {place: part for place, part in parts_of(space) if not is_mask(place)}
        if self.keys is not None:
            return places_under(self.keys, list(parts), name_of(self))
        if chosen := [place for place, part in parts.items() if self.suits(part)]:
            return chosen
        raise InputError(
            f"The transform {name_of(self)} finds nothing to change in {' '.join(str(space).split())[:200]}. "
            "Remove it, name its keys, or get images with env.from_pixels=true."
        )


class ChangeArrays(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, places: list[Place], change: Change, name: str) -> None:
        super().__init__(env)
        self._change = change
        self._inputs = {place: leaf_at(env.observation_space, place) for place in places}

        def change_space(place: Place, space: Space) -> Space:
            try:
                return _changed_space(space, change) if place in places else space
            except ValueError as error:
                raise InputError(f"The transform {name} cannot change {shown(place)}, {space}: {error}.") from None

        self.observation_space = map_parts(change_space, env.observation_space)

    def observation(self, observation: Any) -> Any:
        for place, space in self._inputs.items():
            observation = _replace(observation, place, self.changed(place, _read_array(observation, place, space)))
        return observation

    def changed(self, place: Place, array: np.ndarray) -> np.ndarray:
        return self._change(array)


def parts_of(space: Space, place: Place = ()) -> Iterator[tuple[Place, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from parts_of(part, (*place, key))
    else:
        yield place, space


def arrange(space: Space, parts: Iterator[Any]) -> Any:
    """A value for each of its ``parts_of``, in the dicts and tuples of the space."""
    if not hasattr(space, "spaces"):  # quicker than asking about the abstract classes below
        return next(parts)
    if isinstance(space, spaces.Dict):
        return {key: arrange(part, parts) for key, part in space.spaces.items()}
    return tuple(arrange(part, parts) for part in space.spaces) if isinstance(space, spaces.Tuple) else next(parts)


def map_parts(function: Callable[[Place, Space], Space], space: Space, place: Place = ()) -> Space:
    """The space with ``function(place, part)`` for each of its ``parts_of``."""
    if isinstance(space, spaces.Dict):  # from pairs, which keep their order
        return spaces.Dict([(key, map_parts(function, part, (*place, key))) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map_parts(function, part, (*place, key)) for key, part in enumerate(space.spaces))
    return function(place, space)


def places_under(keys: Sequence[str], places: Sequence[Place], name: str) -> list[Place]:
    """The places that the keys name, directly or through a parent."""
    names = {place: {_dotted(place[:depth]) for depth in range(1, len(place) + 1)} for place in places}
    known = set().union(*names.values())
    if not keys:
        raise InputError(f"The transform {name} has an empty list of keys. Name at least one.")
    for key in keys:
        if key not in known:
            hint = suggest(key, known) if known else "It is a single array."
            raise InputError(f"The transform {name} finds no '{key}' in the observation. {hint}")
    return [place for place in places if names[place].intersection(keys)]


def is_mask(place: Place) -> bool:
    """A mask of legal actions describes the present step, so no transform changes or drops it."""
    return place[-1:] == (MASK_KEY,)


def is_array(space: Space) -> bool:
    return isinstance(space, _ARRAY_SPACES)


def without_foreign_parts(space: Space) -> Space:
    """The space with a stand-in for each part that is no array, such as text that ``select_keys`` goes on to drop."""
    return map_parts(lambda place, part: part if is_array(part) else spaces.Discrete(1), space)


def shown(place: Place) -> str:
    return _dotted(("observation", *place))


def read_part(observation: Any, place: Place) -> Any:
    try:
        return leaf_at(observation, place)
    except (LookupError, TypeError):
        raise RunError(f"{shown(place)} is in the env's space but not in its observation.") from None


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))


def _read_array(observation: Any, place: Place, space: Any) -> np.ndarray:
    array = as_array(read_part(observation, place))
    if array.shape != space.shape:
        if not array.size == np.prod(space.shape) == 1:
            raise RunError(f"{shown(place)} has shape {array.shape} where the env's space has {space.shape}.")
        array = array.reshape(space.shape)
    if array.dtype == space.dtype:
        return array
    if array.dtype.kind not in "biuf" or (space.dtype.kind != "f" and (array.astype(space.dtype) != array).any()):
        raise RunError(f"{shown(place)} holds values that do not fit the {space.dtype} of the env's space.")
    return array.astype(space.dtype)


def _changed_space(space: Any, change: Change) -> Space:
    if not is_array(space):
        raise ValueError("it is not an array")
    shape = change(np.zeros(space.shape, space.dtype)).shape
    if isinstance(space, spaces.Box):
        bound = partial(np.full, shape, dtype=space.dtype)
        return spaces.Box(bound(space.low.min()), bound(space.high.max()), dtype=space.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(shape)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return spaces.MultiDiscrete(change(np.asarray(counts)), start=change(np.asarray(space.start)))


def _replace(tree: Any, place: Place, value: Any) -> Any:
    """A copy of the path to ``place``, which leaves the env's own dicts as they are."""
    if not place:
        return value
    copy: Any = list(tree) if isinstance(tree, tuple | list) else dict(tree)
    copy[place[0]] = _replace(tree[place[0]], place[1:], value)
    return tuple(copy) if isinstance(copy, list) else copy
