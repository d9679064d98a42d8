"""Reads an observation space into fields, and an env's observations into their arrays."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rltrain.core.errors import InputError
from rltrain.core.specs import Field, height_axis
from rltrain.core.transfers import as_array
from rltrain.core.tree import KeyPath, Tree, leaf_at, leaves
from rltrain.envs.resolution import Resolution
from rltrain.runtime.shortcuts import squares_are_finite
from rltrain.transforms.arrays import MASK_KEY, is_array, parts_of

_SMALLEST_IMAGE_SIDE = 8


class BadOutputError(Exception):
    """An env returned what it must not. The batch that catches this adds which env, and when."""


def field_name(path: KeyPath) -> str:
    return ".".join(("observation", *path))


class ObservationReader:
    def __init__(self, space: Space) -> None:
        _refuse_foreign_parts(space)
        self.space, self.fields = space, _read_space(space)
        self.resolutions = {path: Resolution(field_name(path)) for path, _ in leaves(self.fields)}

    def describe(self) -> str:
        return "; ".join(_describe(path, field) for path, field in leaves(self.fields))

    def writer(self, arrays: Any) -> "ObservationWriter":
        return ObservationWriter(self, arrays)

    def first_invalid(self, arrays: Any) -> tuple[int, str] | None:
        return _first_invalid((path, (), field, leaf_at(arrays, path)) for path, field in leaves(self.fields))


class ObservationWriter:
    """Copies observations into the rows of preallocated arrays, so that an env may reuse its own."""

    def __init__(self, reader: ObservationReader, arrays: Any) -> None:
        # A field's path is all text, while the env's own keys may be numbers.
        keys = {tuple(map(str, place)): place for place, _ in parts_of(reader.space)}
        self.arrays, self._resolutions = arrays, reader.resolutions
        self._targets = [(path, keys[path], field, leaf_at(arrays, path)) for path, field in leaves(reader.fields)]

    def write(self, row: int, obs: Any) -> None:
        for path, keys, field, array in self._targets:
            try:
                value = leaf_at(obs, keys) if keys else obs
            except (LookupError, TypeError):
                raise BadOutputError(f"{field_name(path)} is in the space but not in the observation") from None
            if type(value) is not np.ndarray or value.shape != field.shape or value.dtype != array.dtype:
                value = _conform(value, path, field)
                if field.kind == "numbers":
                    self._resolutions[path].watch(value)
            array[row] = value

    def first_invalid(self) -> tuple[int, str] | None:
        return _first_invalid(self._targets)

    def shortcut_targets(self) -> tuple[tuple[Any, np.ndarray, bool], ...]:
        """As ``write_step`` takes them. Values in float64 must pass through ``write`` while they are watched."""
        return tuple((keys, array, self._resolutions[path].is_done) for path, keys, _, array in self._targets)


def _first_invalid(targets: Iterable[tuple[KeyPath, Any, Field, np.ndarray]]) -> tuple[int, str] | None:
    """The row and the fault of the first value that no network should see. One check serves all rows."""
    for path, _, field, array in targets:
        if field.kind == "choices":
            index = array.reshape(len(array), -1) - field.starts
            wrong, fault = (index < 0) | (index >= field.counts), "outside its space"
        elif field.kind != "image" and not squares_are_finite(array):
            wrong, fault = ~np.isfinite(array.reshape(len(array), -1)), "not finite"
        else:
            continue
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            return int(row), f"{field_name(path)} holds {array[row].flat[column]}, which is {fault}"
    return None


def choice_ranges(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The number of options and the first option, for each element."""
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(counts).tolist()), tuple(np.ravel(space.start).tolist())


def _refuse_foreign_parts(space: Space) -> None:
    """Those such as text, if the observation has others to go on with."""
    parts = {".".join(map(str, place)): part for place, part in parts_of(space)}
    kept = [name for name, part in parts.items() if is_array(part)]
    for name in (name for name in parts if kept and name not in kept):
        raise InputError(
            f"The space of {field_name((name,))}, a {type(parts[name]).__name__}, is not supported. "
            f"Drop it with: transforms=select_keys 'transforms.select_keys.keys=[{','.join(kept)}]'"
        )


def _read_space(space: Space, path: KeyPath = ()) -> Tree[Field]:
    if isinstance(space, spaces.Dict | spaces.Tuple) and space.spaces:
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return {str(key): _read_space(part, (*path, str(key))) for key, part in parts}
    if isinstance(space, spaces.Box) and space.low.size:
        is_bits = space.dtype.kind == "b" or path[-1:] == (MASK_KEY,)
        return Field("bits" if is_bits else "image" if _is_image(space) else "numbers", space.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Field("choices", space.shape or (), *choice_ranges(space))
    if isinstance(space, spaces.MultiBinary):
        return Field("bits", space.shape)
    raise InputError(
        f"The space of {field_name(path)}, {space}, is not supported. "
        "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them, with at least one element."
    )


def _is_image(space: spaces.Box) -> bool:
    if space.dtype != np.uint8 or not 2 <= len(space.shape) <= 4 or space.high.min() < 255:
        return False
    height = height_axis(space.shape)
    return min(space.shape[height : height + 2]) >= _SMALLEST_IMAGE_SIDE


def _describe(path: KeyPath, field: Field) -> str:
    reading = f"{field.width} one-hot inputs" if field.kind == "choices" else f"{field.width} {field.kind}"
    if field.kind == "image":
        height = height_axis(field.shape)
        rows, columns = field.shape[height : height + 2]
        reading = f"a {rows}x{columns} image with {field.width // (rows * columns)} channels"
    return f"{'.'.join(path)}: {reading}" if path else reading


def _conform(value: Any, path: KeyPath, field: Field) -> np.ndarray:
    """Accept lists, Python numbers and other dtypes, but nothing that assignment would broadcast or round."""
    try:
        array = as_array(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise BadOutputError(f"{field_name(path)} is a {type(value).__name__} where its space has numbers")
    if array.shape != field.shape and not array.size == math.prod(field.shape) == 1:
        raise BadOutputError(f"{field_name(path)} has shape {array.shape} where its space has {field.shape}")
    if not field.dtype.is_floating_point and array.dtype.kind == "f" and (array != np.round(array)).any():
        raise BadOutputError(f"{field_name(path)} holds fractions where its space has whole numbers")
    if field.kind == "image" and (array.min() < 0 or array.max() > 255):
        raise BadOutputError(f"{field_name(path)} holds values outside 0 to 255 where its space has uint8")
    return array.reshape(field.shape)
