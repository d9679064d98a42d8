"""Reads the episodes in a checkpoint's replay buffers, which stay in their files."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.core.errors import InputError
from rltrain.core.tree import KeyPath, leaf_at, leaves, map_leaves, map_with_paths
from rltrain.datasets import Episode
from rltrain.envs.spaces import Spaces
from rltrain.replay.images import Layout
from rltrain.runs.storage import read_checkpoint

_BYTES_AT_ONCE = 2**25


def replayed_episodes(checkpoint: Path, spaces: Spaces, latest: int | None) -> Iterator[Episode]:
    """Those of all ranks, in the order in which they ended. Observations and actions are as frames hold them."""
    listed = json.loads((checkpoint / "checkpoint.json").read_bytes())["sha256"]  # so that a lost file is missed
    parts = dict.fromkeys(Path(name).stem for name in listed if name.startswith("training"))
    states = (read_checkpoint(checkpoint, part, mapped="learning")["learning"] for part in parts)
    rings = [_SavedRing(ring, spaces) for state in states for ring in _rings_in(state)]
    found = sorted(((ring, frames) for ring in rings for frames in ring.episodes()), key=lambda each: each[1][-1])
    if not found:
        raise InputError(
            f"{checkpoint} holds no replay buffer: only an off-policy run that plays an env saves one. "
            "Leave out --replay to play its policy."
        )
    return (ring.read(frames) for ring, frames in found[-(latest or len(found)) :])


def _rings_in(state: Any) -> Iterator[Mapping[str, Any]]:
    """At any depth, since samplers wrap each other."""
    if isinstance(state, Mapping):
        if state.keys() >= {"settings", "added", "rows"}:
            yield state
        else:
            yield from (ring for inner in state.values() for ring in _rings_in(inner))


class _SavedRing:
    """What ``Ring.state_dict`` gave. Frame f lies in row ``f % size``, and its env's next is ``f + num_envs``."""

    def __init__(self, state: Mapping[str, Any], spaces: Spaces) -> None:
        self._size, self._num_envs = state["settings"]["size"], state["settings"]["num_envs"]
        self._held = range(max(0, state["added"] - self._size), state["added"])
        self._rows = map_leaves(np.asarray, state["rows"])
        shapes = {path: field.shape for path, field in leaves(spaces.specs.obs) if field.dtype == torch.uint8}
        pools = zip(shapes.items(), state["images"], strict=True)
        self._pools = {path: (shape, pool["pictures"]) for (path, shape), pool in pools}

    def episodes(self) -> Iterator[range]:
        """The frames of each. An env's first may have lost its start, and its last may not have ended yet."""
        starts = {frame % self._num_envs: frame for frame in self._held[: self._num_envs]}
        for last in (np.flatnonzero(self._ends()) + self._held.start).tolist():
            yield range(starts[last % self._num_envs], last + 1, self._num_envs)
            starts[last % self._num_envs] = last + self._num_envs

    def read(self, frames: range) -> Episode:
        rows, stored = self._rows_of(frames), self._rows

        def observations(path: KeyPath, column: np.ndarray) -> np.ndarray:
            seen = np.concatenate([column[rows], leaf_at(stored["next_obs"], path)[rows[-1:]]])
            return _images(seen, *self._pools[path]) if path in self._pools else seen

        terminated = bool(stored["terminated"][rows[-1]])
        return Episode(
            map_with_paths(observations, stored["obs"]), stored["action"][rows], stored["reward"][rows], terminated
        )

    def _ends(self) -> np.ndarray:
        """For each frame, whether it has a flag, or its env's next frame is missing or does not continue it."""
        rows, width = self._rows_of(self._held), self._num_envs
        ends = (self._rows["terminated"] | self._rows["truncated"])[rows]
        ends[-width:] = True
        for path, obs in leaves(self._rows["obs"]):  # an image that continues another has the same slots
            successors, step = leaf_at(self._rows["next_obs"], path), 1 + _BYTES_AT_ONCE // max(1, obs[:1].nbytes)
            for start in range(0, len(rows) - width, step):
                now = rows[:-width][start : start + step]
                differs = successors[now] != obs[(now + width) % self._size]
                ends[start : start + len(now)] |= differs.reshape(len(now), -1).any(1)
        return ends

    def _rows_of(self, frames: range) -> np.ndarray:
        return np.arange(frames.start, frames.stop, frames.step) % self._size


def _images(slots: np.ndarray, shape: tuple[int, ...], segments: list[Any]) -> np.ndarray:
    """The images that ``[image, picture]`` slots of an ``ImagePool`` stand for."""
    images = np.empty((len(slots), *shape), np.uint8)
    pictures = Layout.of(shape).pictures(images)
    slots = slots.reshape(pictures.shape[:3])
    for segment in map(np.asarray, segments):
        inside = (slots >= 0) & (slots < len(segment))
        pictures[inside] = segment[slots[inside]].reshape(-1, *pictures.shape[3:])
        slots = slots - len(segment)
    return images
