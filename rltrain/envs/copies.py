"""Copies of an env instance, for evaluation and for workers. They live in memory and are never stored."""

import io
import pickle
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv

from rltrain.envs.conventions import is_one_instance


class EnvSnapshot:
    """The env as it is now. Raises whatever keeps it from being copied.

    Unlike ``deepcopy``, it keeps closures and views of arrays tied to the copy. Gymnasium's simulators pickle only
    their constructor's arguments, so they are copied by their attributes. Where that fails, as for Box2D, a copy is
    ``rebuilt`` by the constructor.
    """

    def __init__(self, env: Any) -> None:
        if is_one_instance(env):
            raise TypeError("a process can hold only one")
        try:
            self._take(env, rebuilt=False)
        except Exception:
            self._take(env, rebuilt=True)

    def copy(self) -> Any:
        return _Reader(self._pickled, self._shared).load()

    def _take(self, env: Any, rebuilt: bool) -> None:
        writer = _Writer(file := io.BytesIO(), rebuilt)
        writer.dump(env)
        self._pickled, self._shared, self.rebuilt = file.getvalue(), writer.shared, rebuilt


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, rebuilds: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._rebuilds, self.shared = rebuilds, list[Any]()

    def persistent_id(self, value: Any) -> int | None:
        """Code is shared with the original, so it need not be importable. So is a file that is mapped to be read."""
        is_code = isinstance(value, type | ModuleType) or (isinstance(value, FunctionType) and not _closed_over(value))
        if is_code or (isinstance(value, np.memmap) and not value.flags.writeable):
            self.shared.append(value)
            return len(self.shared) - 1
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            cells = value.__closure__ or ()
            empty = _with_cells(value, *(CellType() for _ in cells))
            return _with_cells, (empty, *cells), (value.__defaults__, vars(value)), None, None, _fill_function
        if isinstance(value, CellType):  # filled afterwards, since it may lead back to its function
            return _new_cell, (), _contents(value), None, None, _fill_cell
        if type(value) is np.ndarray and value.base is not None:
            return _reduce_view(value)
        if isinstance(value, EzPickle) and not self._rebuilds:
            return object.__new__, (type(value),), vars(value), None, None, _fill_attributes
        if isinstance(value, AsyncVectorEnv) and self._rebuilds:
            settings = {name: getattr(value, name) for name in _ASYNC_SETTINGS if hasattr(value, name)}
            return partial(AsyncVectorEnv, **settings), (value.env_fns,)
        if isinstance(value, Connection):  # the copy would share its descriptor, and close it
            raise TypeError("it holds a connection to another process")
        return NotImplemented


_ASYNC_SETTINGS = ("shared_memory", "copy", "context", "daemon", "worker", "observation_mode", "autoreset_mode")


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, place: int) -> Any:
        return self._shared[place]


def _reduce_view(view: np.ndarray) -> Any:
    """An env may write to its state through a slice that it keeps."""
    base: Any = view.base
    if type(base).__name__ == "PyCapsule":
        raise TypeError("it holds a view of a simulator's memory")
    if type(base) is not np.ndarray or not base.flags.forc or base.dtype.hasobject or not view.size:
        return NotImplemented
    return np.ndarray, (view.shape, view.dtype, base, view.ctypes.data - base.ctypes.data, view.strides)


def _closed_over(function: FunctionType) -> bool:
    return any(map(_contents, function.__closure__ or ()))


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # it is empty
        return [cell.cell_contents]
    return []


def _with_cells(function: FunctionType, *cells: CellType) -> FunctionType:
    made = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _fill_function(function: FunctionType, state: tuple[Any, dict[str, Any]]) -> None:
    function.__defaults__, function.__dict__ = state


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]


def _fill_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    vars(owner).update(attributes)
