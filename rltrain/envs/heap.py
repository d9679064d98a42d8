"""Reads and writes the state of a simulator that keeps it in the attributes of many Python objects."""

from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from inspect import isroutine
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PLAIN = (type(None), bool, int, float, str, np.number, np.bool_)
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, dict, set, frozenset)}
_FIXED = (type, Enum, ModuleType, torch.device, torch.dtype, range)


class UnseenStateError(Exception):
    """Some state is of a kind that cannot be read, or put back."""


class Heap:
    """All that the ``roots`` lead to. Its objects are those that are there now, each known by a path from a root.

    Nothing is pickled, so a saved state holds an object as its path, and another process finds its own by that.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots, self._objects = roots, dict[str, Any]()
        for path, value in _reachable(roots):
            if isinstance(value, Enum):
                self._objects |= {f"{type(value).__name__}:{each.name}": each for each in type(value)}
            elif _is_fixed(value) or _has_attributes(value):
                self._objects[path] = value

    def save(self) -> dict[str, Any]:
        paths, places, held = {id(each): path for path, each in self._objects.items()}, dict[Any, int](), list[Any]()

        def hold(identity: Any, content: Any) -> int:
            """What several attributes share is saved once, and shared again when it is loaded."""
            if identity not in places:
                places[identity] = len(held)
                held.append(content)
            return places[identity]

        def encode(value: Any) -> Any:
            if isinstance(value, _PLAIN):
                return value
            if id(value) in paths:
                return ["object", paths[id(value)]]
            if type(value) is Tensor:
                memory = value.new_empty(0).set_(value.untyped_storage())
                place = hold((memory.data_ptr(), memory.dtype), memory.clone())
                return ["tensor", place, list(value.shape), list(value.stride()), value.storage_offset()]
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                return ["array", hold(id(value), value.copy())]
            if type(value) not in _CONTAINERS.values():
                raise UnseenStateError(type(value).__name__)
            items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
            return [type(value).__name__, hold(id(value), list(map(encode, items)))]

        owners = {path: each for path, each in self._objects.items() if _has_attributes(each)}
        return {"owners": {path: encode(vars(each)) for path, each in owners.items()}, "held": held}

    def load(self, state: Mapping[str, Any], device: torch.device) -> None:
        made: dict[int, Any] = {}

        def make(kind: str, content: Any) -> Any:
            if kind in ("tensor", "array"):
                return content.to(device, copy=True) if kind == "tensor" else content.copy()
            items = list(map(decode, content))
            return dict(zip(items[::2], items[1::2], strict=True)) if kind == "dict" else _CONTAINERS[kind](items)

        def decode(code: Any) -> Any:
            if isinstance(code, _PLAIN):
                return code
            kind, place, *layout = code
            if kind == "object":
                return self._objects[place]
            if place not in made:
                made[place] = make(kind, state["held"][place])
            return made[place].as_strided(*layout) if layout else made[place]

        try:
            loaded = [(self._objects[path], decode(code)) for path, code in state["owners"].items()]
        except KeyError as path:
            raise UnseenStateError(f"it no longer has {path}") from None
        for owner, attributes in loaded:
            vars(owner).update(attributes)

    def mark(self) -> "Mark":
        return Mark([value for _, value in _reachable(self._roots)])


class Mark:
    """The state at one moment, to which some envs or all can be put back."""

    def __init__(self, values: list[Any]) -> None:
        self._entries, self._tensors, self._arrays = list[Any](), dict[int, Any](), list[Any]()
        for value in values:
            if isinstance(value, Tensor):
                self._tensors[id(value)] = value, value._version, value.clone()
            elif isinstance(value, np.ndarray):
                self._arrays.append((value, value.copy()))
            elif not _is_fixed(value):
                live = vars(value) if _has_attributes(value) else value
                if type(live) not in _CONTAINERS.values():
                    raise UnseenStateError(type(value).__name__)
                if isinstance(live, list | dict | set):
                    self._entries.append((live, live.copy()))

    def restore_rows(self, kept: Tensor) -> None:
        """Undo the changes to the envs that are ``kept``. Raises before it begins if any is not one env's own."""
        replaced = [(live, key, old[key]) for live, old in self._entries for key in _changed_keys(live, old)]
        written = [(now, old) for now, version, old in self._tensors.values() if now._version != version]
        pairs = written + [(live[key], old) for live, key, old in replaced]
        if not all(_has_rows(len(kept), *pair) for pair in pairs) or not all(
            np.array_equal(*it) for it in self._arrays
        ):
            raise UnseenStateError("a change that is not one env's own")

        def merge(now: Tensor, old: Tensor) -> Tensor:
            return torch.where(kept.view(-1, *[1] * (now.ndim - 1)), old, now)

        merged = {(id(live[key]), id(old)): merge(live[key], self._tensors[id(old)][2]) for live, key, old in replaced}
        for now, old in written:
            now.copy_(merge(now, old))
        for live, key, old in replaced:
            live[key] = merged[id(live[key]), id(old)]

    def restore(self) -> None:
        for live, old in self._entries:
            live.clear()
            (live.extend if isinstance(live, list) else live.update)(old)
        for now, version, old in self._tensors.values():
            if now._version != version:
                now.copy_(old)
        for now, old in self._arrays:
            if now.flags.writeable:
                now[...] = old


def _reachable(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value that is not plain, once, by its shortest path."""
    waiting, seen = deque(roots.items()), {id(root) for root in roots.values()}
    while waiting:
        yield (found := waiting.popleft())
        path, value = found
        for key, part in _parts(value):
            if not isinstance(part, _PLAIN) and id(part) not in seen:
                seen.add(id(part))
                waiting.append((f"{path}.{key}", part))


def _parts(value: Any) -> Any:
    if isinstance(value, dict):
        return ((key if isinstance(key, str) else place, part) for place, (key, part) in enumerate(value.items()))
    if isinstance(value, list | tuple):
        return enumerate(value)
    return vars(value).items() if _has_attributes(value) else ()


def _is_fixed(value: Any) -> bool:
    if isinstance(value, set):
        return bool(value) and all(isinstance(member, type) for member in value)
    return isinstance(value, _FIXED) or (callable(value) and isroutine(value))


def _has_attributes(value: Any) -> bool:
    """And no state but those, as a generator or a subclass of dict has."""
    return type(value).__new__ is object.__new__ and hasattr(value, "__dict__") and not _is_fixed(value)


def _changed_keys(live: Any, old: Any) -> list[Any]:
    if len(live) != len(old) or (isinstance(live, set) and live != old):
        raise UnseenStateError("a change that is not one env's own")
    pairs = old.items() if isinstance(old, dict) else enumerate(old) if isinstance(old, list) else ()
    now = live.get if isinstance(live, dict) else list(live).__getitem__
    return [key for key, was in pairs if (new := now(key)) is not was and not _are_equal(new, was)]


def _are_equal(first: Any, second: Any) -> bool:
    return isinstance(first, _PLAIN) and isinstance(second, _PLAIN) and bool(first == second)


def _has_rows(count: int, now: Any, old: Any) -> bool:
    """Whether both are tensors whose first axis, and no other, can be that of the envs."""
    are_alike = isinstance(now, Tensor) and isinstance(old, Tensor) and now.shape == old.shape
    return are_alike and now.shape[:1] == (count,) and count not in now.shape[1:]
