"""Tensors that worker processes share with the learner."""

import math
import os
import shutil
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.tree import map_leaves

_ALIGNMENT = 64  # a cache line


@dataclass(frozen=True)
class _Place:
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


class SharedTensors:
    """Zeros shaped like the tree ``example`` behind ``batch_shape``, for every process that inherits ``descriptor``.

    They lie in a file with no name, so nothing is left however the processes end, and /dev/shm's size is no limit.
    """

    def __init__(self, example: Any, *batch_shape: int) -> None:
        self._size = _ALIGNMENT

        def place(tensor: Tensor) -> _Place:
            placed = _Place(self._size, (*batch_shape, *tensor.shape), tensor.dtype)
            self._size = math.ceil(placed.stop / _ALIGNMENT) * _ALIGNMENT
            return placed

        self._places = map_leaves(place, example)
        self.descriptor = _nameless_file(self._size)

    def map(self) -> Any:
        """The tensors, as plain dicts. They outlive the descriptor and hold no open file."""
        memory = torch.from_file(f"/dev/fd/{self.descriptor}", shared=True, size=self._size, dtype=torch.uint8).numpy()

        def view(place: _Place) -> Tensor:
            # Through numpy, so that each has a storage of its own, as separately made tensors do.
            return torch.from_numpy(memory[place.start : place.stop]).view(place.dtype).view(place.shape)

        return map_leaves(
            lambda place: view(place) if place.stop > place.start else torch.zeros(place.shape, dtype=place.dtype),
            self._places,
        )

    def __enter__(self) -> "SharedTensors":
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self.descriptor)


def _nameless_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("rltrain")
    else:
        folder = tempfile.gettempdir()
        if size > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"The workers need {size / 1e6:,.0f} MB of shared memory, and {folder} has {free / 1e6:,.0f} MB free. "
                "Lower collector.frames_per_batch or env.num_envs, or set TMPDIR to a larger disk."
            )
        descriptor, name = tempfile.mkstemp()
        os.unlink(name)  # noqa: PTH108
    os.ftruncate(descriptor, size)
    return descriptor
