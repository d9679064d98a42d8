"""Finds an env's attributes and methods behind its wrappers."""

import inspect
import pickle
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import reduce
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorWrapper

from rltrain.core.changes import is_plain
from rltrain.core.errors import InputError, suggest
from rltrain.core.seeding import generator_state, is_generator
from rltrain.envs.repairs import wrapped_by

Place = tuple[int, str]  # a layer, counted from the outside, and a dotted name in it

_ABSENT = object()
_LARGEST_WATCHED = 10_000  # items, since an env's data may be large and is looked at around every call
_ADAPTED = ("_vector", "gym_env", "_env", "inner")  # where rltrain's adapters and shimmy hold what they adapt


class Access:
    """A name belongs to the outermost layer that has it, as in Gymnasium. A dot leads on into that attribute."""

    def __init__(self, env: Any) -> None:
        found = list(_layers(env))
        self._layers = [layer for layer in found if not type(layer).__module__.startswith("rltrain.")] or found[-1:]

    def find(self, name: str) -> Place:
        head, *rest = name.split(".")
        # Statically, because some wrappers forward what they are asked for, and would keep what they are given.
        holders = [inspect.getattr_static(layer, head, _ABSENT) is not _ABSENT for layer in self._layers]
        if not any(holders) and not hasattr(self._layers[-1], head):
            _refuse(type(self._layers[-1]).__name__, head, self._layers)
        depth = holders.index(True) if any(holders) else len(holders) - 1
        owner, path = self._layers[depth], [head, *rest]
        for length in range(1, len(path)):
            if not hasattr(owner := getattr(owner, path[length - 1]), path[length]):
                _refuse(".".join(path[:length]), path[length], [owner])
        return depth, name

    def get(self, place: Place) -> Any:
        return getattr(*self._owner(place))

    def set(self, place: Place, value: Any) -> None:
        try:
            setattr(*self._owner(place), value)
        except AttributeError as error:
            raise InputError(f"The env's {place[1]} cannot be set: {error}.") from None

    def call(self, place: Place, arguments: Iterable[Any], keywords: dict[str, Any]) -> Any:
        found = self.get(place)
        if not callable(found) and (arguments or keywords):
            raise InputError(f"The env's {place[1]} is no method. To change it, use envs.set('{place[1]}', value).")
        return found(*arguments, **keywords) if callable(found) else found

    def scan(self) -> dict[Place, bytes] | None:
        """The plain attributes of each layer and of the objects that it holds, pickled. None if they cannot be seen."""
        values = {}
        for depth, layer in enumerate(self._layers):
            for name, value in vars(layer).items():
                values[depth, name] = value
                if is_generator(value):
                    values[depth, f"the state of {name}"] = generator_state(value)
                elif not callable(value) and not any(value is each for each in self._layers):
                    values |= {(depth, f"{name}.{key}"): held for key, held in getattr(value, "__dict__", {}).items()}
            shared = {name: value for kind in type(layer).__mro__[::-1] for name, value in vars(kind).items()}
            values = {(depth, name): value for name, value in shared.items() if name[:2] != "__"} | values
        return {place: pickle.dumps(value) for place, value in values.items() if _is_watched(value)}

    def holds(self, place: Place) -> bool:
        """Whether a place of a scan is the layer's own attribute, and not its class's or a generator's state."""
        return place[1].partition(".")[0] in vars(self._layers[place[0]])

    def _owner(self, place: Place) -> tuple[Any, str]:
        *path, last = place[1].split(".")
        return reduce(getattr, path, self._layers[place[0]]), last


class AsyncMember(Access):
    """One env of an AsyncVectorEnv, which lives in a process of Gymnasium's."""

    def __init__(self, vector: AsyncVectorEnv, row: int) -> None:
        self._vector, self._row = vector, row

    def find(self, name: str) -> Place:
        if not self._ask("has_wrapper_attr", name):  # an error in that process would end it
            with closing(self._vector.env_fns[self._row]()) as alike:
                Access(alike).find(name)
            raise InputError(f"An AsyncVectorEnv cannot reach '{name}'. Name an attribute of the env, with no dot.")
        return 0, name

    def get(self, place: Place) -> Any:
        return self._ask("get_wrapper_attr", place[1])

    def set(self, place: Place, value: Any) -> None:
        self._ask("set_wrapper_attr", place[1], value)

    def call(self, place: Place, arguments: Iterable[Any], keywords: dict[str, Any]) -> Any:
        return self._ask(place[1], *arguments, **keywords)

    def scan(self) -> None:
        return None

    def _ask(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        pipe = self._vector.parent_pipes[self._row]
        pipe.send(("_call", (method, arguments, keywords)))
        result, succeeded = pipe.recv()
        self._vector._raise_if_errors([succeeded or row != self._row for row in range(self._vector.num_envs)])
        return result


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if (inner := wrapped_by(env)) is not None:
        yield from _layers(inner)
    elif type(env).__module__.startswith(("rltrain.", "shimmy.")):
        for name in (name for name in _ADAPTED if name in vars(env)):
            yield from _layers(vars(env)[name])


def _is_watched(value: Any) -> bool:
    size = len(value) if isinstance(value, list | tuple | dict) else value.size if isinstance(value, np.ndarray) else 1
    return size <= _LARGEST_WATCHED and is_plain(value)


def _refuse(owner: str, name: str, layers: list[Any]) -> NoReturn:
    known = {each for layer in layers for each in dir(layer) if name[:1] == "_" or each[0] != "_"}
    own = known - {*dir(gym.Wrapper), *dir(VectorWrapper), "env"}
    hint = suggest(name, known)
    hint = hint if hint.startswith("Did") or not own else suggest(name, own)
    raise InputError(f"{owner} has no attribute '{name}'. {hint}")
