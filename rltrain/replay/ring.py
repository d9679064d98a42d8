"""The latest frames of a run, and the transitions that can be read from them."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.frames import FrameField, Schema, arrays, learned_from, zero_frames
from rltrain.core.transfers import to_host
from rltrain.core.tree import KeyPath, leaf_at, leaves, map_leaves, map_with_paths
from rltrain.replay.images import ImagePool, Layout
from rltrain.replay.resident import ResidentFrames
from rltrain.replay.storage import Storage
from rltrain.runtime.shortcuts import put_rows, take_rows

Columns: TypeAlias = dict[KeyPath, np.ndarray]

INDEX, WEIGHT = ("index",), ("weight",)
_REWARD, _STEPS, _TERMINATED, _TRUNCATED = ("reward",), ("steps",), ("terminated",), ("truncated",)
_ALIGNMENT = 64
_TRIAL_FRAMES, _TRIAL_STEPS = 1000, 100  # enough to tell how many new pictures a frame brings


def columns_of(frames: TensorDict) -> Columns:
    return dict(leaves(arrays(frames)))


def fix_columns(rollout: TensorDict) -> None:
    """For a rollout on the host that is filled again and again: its tensors become arrays once, and may not change."""
    vars(rollout.lock_())["_columns"] = columns_of(rollout)


def fixed_columns(rollout: TensorDict) -> Columns | None:
    return vars(rollout).get("_columns")


class Ring:
    """Frames are numbered as they come. Frame f lies in row ``f % size``, and its env's next is ``f + num_envs``.

    ``rows`` holds every field as the env gave it, but for images, of which it holds slots in an ``ImagePool``. With
    frames that are ``resident`` on a device, it is up to date only after ``fetch``.
    """

    def __init__(self, schema: Schema, num_envs: int, size: int, n_step: int, storage: Storage) -> None:
        self.num_envs, self.size, self.n_step, self.added = num_envs, size, n_step, 0
        self._strides, self._storage, self.gone = num_envs * np.arange(n_step), storage, False
        self._trial = max(_TRIAL_FRAMES, _TRIAL_STEPS * num_envs)
        self.schema: Schema = {}
        self.rows = TensorDict(batch_size=[size])
        self._pools: dict[KeyPath, ImagePool] = {}
        self.resident: ResidentFrames | None = None
        self.extend(schema)

    def extend(self, schema: Schema) -> None:
        """Make room for those of the fields that are learned from and are not stored yet."""
        if not (new := {name: tree for name, tree in learned_from(schema).items() if name not in self.schema}):
            return
        if self.added:
            raise InputError(f"The replay buffer holds frames without '{next(iter(new))}'. Start with an empty one.")
        size, images = (
            self.size,
            {path: field for path, field in leaves(new.get("obs", {})) if field.dtype == torch.uint8},
        )
        layouts = {path: Layout.of(field.shape) for path, field in images.items()}
        wanted = {path: ((size, *leaf.shape), leaf.dtype) for path, leaf in columns_of(zero_frames(new)).items()}
        for path, layout in layouts.items():
            wanted["obs", *path] = wanted["next_obs", *path] = (size, layout.count), np.dtype(np.int64)
            wanted["pictures", *path] = layout.pool_shape(size, self.num_envs), np.dtype(np.uint8)
        made = _allocate_together(wanted, self._storage)
        self.rows.update(map_with_paths(lambda path, _: torch.from_numpy(made[path]), new))
        for path, layout in layouts.items():
            obs, next_obs, pictures = (made[key, *path] for key in ("obs", "next_obs", "pictures"))
            self._pools[path] = ImagePool(layout, obs, next_obs, pictures, self._storage)
        self.schema = {**self.schema, **new}
        self._fitting: Columns | None = None  # the latest rollout's, which need no second check if they are fixed
        self._fields, self._columns = dict(leaves(self.schema)), columns_of(self.rows)
        self.summed = [path[0] for path, field in self._fields.items() if field.step == "sum"]
        self._pool_of = {(key, *path): pool for path, pool in self._pools.items() for key in ("obs", "next_obs")}
        self._plain = [(path, column) for path, column in self._columns.items() if path not in self._pool_of]
        self._plain_by_step = {
            step: [(path, column) for path, column in self._plain if self._fields[path].step == step]
            for step in ("first", "last")
        }

    def __len__(self) -> int:
        return min(self.added, self.size)

    @property
    def oldest(self) -> int:
        """The number of the oldest frame that is still held."""
        return max(0, self.added - self.size)

    @property
    def is_plain(self) -> bool:
        """Whether ``rows`` holds the frames themselves, in memory."""
        return not (self._pools or self._storage.holds_files)

    def stretches(self, first: int, stop: int) -> Iterator[tuple[slice, slice]]:
        """The rows of these frames, each with their places among them: one stretch, or two where the ring wraps."""
        frame = max(first, stop - self.size)  # any earlier frames are overwritten by the later ones
        while frame < stop:
            row = frame % self.size
            length = min(stop - frame, self.size - row)
            yield slice(row, row + length), slice(frame - first, frame - first + length)
            frame += length

    def along(self, frames: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The frames that lie ``steps`` after ``frames`` in their envs. After an env's newest comes its oldest."""
        oldest = self.oldest + (frames - self.oldest) % self.num_envs
        held = (self.added - 1 - oldest) // self.num_envs + 1
        return oldest + ((frames - oldest) // self.num_envs + steps) % held * self.num_envs

    def add(self, rollout: TensorDict) -> None:
        if (columns := fixed_columns(rollout)) and columns is self._fitting:
            count = self._add_on_host(columns)
        else:
            count, self._fitting = self._add_tensors(self._read(rollout)), columns
        self.added += count
        if self.added - count < self._trial <= self.added < self.size:
            for pool in self._pools.values():
                pool.plan(self.added)

    def fetch(self) -> None:
        """Bring ``rows`` up to date."""
        if self.resident:
            self.resident.fetch()

    def cut(self, envs: Collection[int]) -> None:
        """Mark the latest frame of each of ``envs`` as truncated."""
        frames = self.added - self.num_envs + np.fromiter(envs, np.int64)
        rows = frames[frames >= self.oldest] % self.size
        self._columns[_TRUNCATED][rows] = True
        if self.resident:
            self.resident.cut(rows)

    def zero_transitions(self, count: int) -> TensorDict:
        """What ``gather`` fills in, with room for their ``index`` and ``weight``."""
        fields = {**self.schema, "index": FrameField(dtype=torch.int64), "weight": FrameField()}
        if self.n_step > 1:
            summed = {name: self._fields[name,] for name in self.summed}
            fields |= {name: replace(field, shape=(self.n_step, *field.shape)) for name, field in summed.items()}
            fields["steps"] = FrameField(dtype=torch.int64)
        return zero_frames(fields, count)

    def gather(self, frames: np.ndarray, out: Columns) -> None:
        """Write the transitions that start at ``frames``."""
        self.fetch()
        first = last = frames % self.size
        if self.n_step > 1:
            last = self._follow(frames, out)
            _take(self._plain_by_step["first"], out, first)
            _take(self._plain_by_step["last"], out, last)
        else:
            _take(self._plain, out, first)
        for path, pool in self._pool_of.items():
            pool.gather(self._columns[path].take(first if path[0] == "obs" else last, 0), out[path])

    def take(self, path: KeyPath, frames: np.ndarray) -> np.ndarray:
        """One field of these frames, as the env gave it."""
        self.fetch()
        stored = self._columns[path].take(frames % self.size, 0)
        if path not in self._pool_of:
            return stored
        self._pool_of[path].gather(stored, images := np.empty((len(frames), *self._fields[path].shape), np.uint8))
        return images

    def frames(self, frames: np.ndarray) -> TensorDict:
        """All their fields."""
        fields = map_with_paths(lambda path, _: torch.from_numpy(self.take(path, frames)), self.schema)
        return TensorDict(fields, batch_size=[len(frames)])

    def state_dict(self) -> dict[str, Any]:
        self.fetch()
        return {
            "settings": self._settings(),
            "added": self.added,
            "rows": map_leaves(lambda column: column[: len(self)], self.rows),
            "images": [pool.state_dict() for pool in self._pools.values()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._settings().items():
            if state["settings"][name] != value:
                raise InputError(f"The saved replay buffer has {name}={state['settings'][name]}, and this has {value}.")
        self.added = state["added"]
        if self.resident:
            self.resident.on_device, self.resident.on_host = 0, self.added
        for path, column in self._columns.items():
            column[: len(self)] = np.asarray(leaf_at(state["rows"], path))
        for pool, saved in zip(self._pools.values(), state["images"], strict=True):
            pool.load_state_dict(saved, len(self))

    def close(self) -> None:
        """Files close with the last view of them. Closing them outright would leave such views dangling."""
        if self._storage.holds_files and not self.gone:
            del self.rows, self._columns, self._pools, self._pool_of, self._plain, self._plain_by_step
            self.gone = True

    def _settings(self) -> dict[str, int]:
        return {"size": self.size, "num_envs": self.num_envs, "n_step": self.n_step}

    def _read(self, rollout: TensorDict) -> dict[KeyPath, Tensor]:
        """The stored fields of a rollout."""
        batch_shape = tuple(rollout.batch_size)
        if batch_shape[-1:] != (self.num_envs,):
            raise InputError(f"Replay takes rollouts of shape [time, {self.num_envs}], not {list(batch_shape)}.")
        source, given = {}, dict(rollout.items())  # which is far quicker to index
        for path, field in self._fields.items():
            try:
                source[path] = tensor = leaf_at(given, path)
            except KeyError:
                tensor = None
            if tensor is None or tensor.shape != (*batch_shape, *field.shape):
                raise InputError(f"The rollout needs '{'.'.join(path)}' with shape {[*batch_shape, *field.shape]}.")
        return source

    def _add_tensors(self, source: dict[KeyPath, Tensor]) -> int:
        """Returns the number of frames, as does ``_add_on_host``."""
        reward = source[_REWARD]
        if self.resident and reward.device == self.resident.device:
            count = reward.numel()
            flat = {path: tensor.reshape(count, *self._fields[path].shape) for path, tensor in source.items()}
            self.resident.add(flat, count)
            return count
        on_host = source if reward.is_cpu else to_host(source)
        return self._add_on_host({path: tensor.numpy() for path, tensor in on_host.items()})

    def _add_on_host(self, source: Columns) -> int:
        count = source[_REWARD].size
        if self.resident:
            self.resident.fetch()
            self.resident.on_host += count
        if not self._pools and put_rows(self._plain, source, self.added % self.size):
            return count
        source = {path: source[path].reshape(count, *field.shape) for path, field in self._fields.items()}
        for rows, part in self.stretches(self.added, self.added + count):
            for path, column in self._plain:
                column[rows] = source[path][part]
            for path, pool in self._pools.items():  # compared and kept as bytes, so nothing else would convert them
                obs, next_obs = (source[key, *path][part].astype(np.uint8, copy=False) for key in ("obs", "next_obs"))
                pool.add(range(rows.start, rows.stop), self.num_envs, obs, next_obs)
        return count

    def _follow(self, frames: np.ndarray, out: Columns) -> np.ndarray:
        """Write what is summed, for up to ``n_step`` steps from each frame, and return the rows of the last ones."""
        chains = frames[:, None] + self._strides
        rows = chains % self.size
        stops = self._columns[_TERMINATED].take(rows) | self._columns[_TRUNCATED].take(rows)
        stops |= chains >= self.added - self.num_envs  # its successor has not come yet
        stops[:, -1] = True
        further = stops.argmax(1)
        reach = further * self.num_envs
        np.add(further, 1, out=out[_STEPS])
        for name in self.summed:
            self._columns[name,].take(rows, 0, out[name,], "clip")
            out[name,][self._strides > reach[:, None]] = 0
        return (frames + reach) % self.size


class FixedRing(Ring):
    """Holds a dataset, which fills it. A checkpoint keeps none of its rows, since a resumed run reads it anew."""

    def add(self, rollout: TensorDict) -> None:
        if self.added == self.size:
            raise InputError("A dataset is never overwritten. To add frames beside it, set dataset.share.")
        super().add(rollout)

    def cut(self, envs: Collection[int]) -> None:
        """Its episodes are whole."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to restore."""


def _take(columns: list[tuple[KeyPath, np.ndarray]], out: Columns, rows: np.ndarray) -> None:
    if not take_rows(columns, out, rows):
        for path, column in columns:  # clipping never applies, but numpy's default mode would copy everything twice
            column.take(rows, 0, out[path], "clip")


def _allocate_together(wanted: Mapping[KeyPath, tuple[tuple[int, ...], np.dtype]], storage: Storage) -> Columns:
    """One allocation, so that a refusal states the whole need, and any number of fields takes one file."""
    places, end = {}, 0
    for path, (shape, dtype) in wanted.items():
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + math.prod(shape) * dtype.itemsize
        places[path] = slice(start, end)
    block = storage.allocate(end)
    return {path: block[places[path]].view(dtype).reshape(shape) for path, (shape, dtype) in wanted.items()}
