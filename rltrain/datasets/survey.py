"""What a first pass over a dataset finds: its size, returns, ranges and hash, and the spaces that these suggest."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from rltrain.core.errors import InputError
from rltrain.core.tree import KeyPath
from rltrain.datasets.blocks import ACTIONS, OBSERVATIONS, REWARDS, UNTOLD, Block

ActionKind = Literal["auto", "discrete", "continuous"]

_MOST_OPTIONS = 1000  # whole numbers that span more are hardly choices


class Survey:
    """``lengths``, ``returns``, ``terminated`` and ``has_final`` have an element for each episode."""

    def __init__(self, blocks: Iterable[Block], name: str) -> None:
        self.name, self._ranges = name, dict[KeyPath, tuple[np.ndarray, np.ndarray]]()
        self._kinds: dict[KeyPath, tuple[tuple[int, ...], np.dtype]] = {}
        self._has_fractions: set[KeyPath] = set()
        parts, hashes = defaultdict[str, list[np.ndarray]](list), defaultdict[KeyPath, Any](hashlib.sha256)
        for block in blocks:
            self._stated = block.spaces
            endings = {"lengths": block.lengths, "terminated": block.terminated, "has_final": block.has_final}
            for key, values in endings.items():
                parts[key].append(values)
            if (rewards := block.columns.get((REWARDS,))) is not None:
                parts["returns"].append(np.add.reduceat(rewards, block.starts, dtype=np.float64))
            # A hash for each column, of the values as they are stored, so that nothing depends on blocks or file types.
            for path, column in (block.columns | {(key,): values for key, values in endings.items()}).items():
                is_image = column.dtype == np.uint8 and column.ndim > 2
                hashes[path].update(np.ascontiguousarray(column, np.uint8 if is_image else "<f4").data)
            self._measure(block)
        if not parts:
            raise InputError(f"{name} holds no episode with a step in it.")
        self.lengths, self.terminated, self.has_final = (np.concatenate(parts[key]) for key in endings)
        self.returns = np.concatenate(parts["returns"]) if "returns" in parts else None
        self.digest = hashlib.sha256(b"".join(hashes[path].digest() for path in sorted(hashes))).hexdigest()

    def describe(self) -> str:
        count, ended = len(self.lengths), (self.terminated == 1).sum()
        endings = "" if UNTOLD in self.terminated else f" ({ended:,} terminated)"
        read = f"Read {count:,} episode{'s' * (count > 1)}{endings} and {self.lengths.sum():,} frames from {self.name}"
        if self.returns is None:
            return f"{read}, without rewards."
        mean, low, high, best = self.returns.mean(), *np.quantile(self.returns, [0, 1, 0.9])
        return f"{read}. Returns: {mean:.5g} on average, from {low:.5g} to {high:.5g}, and a tenth above {best:.5g}."

    def time_limit(self, of_env: int | None) -> int | None:
        """The env's, if it fits the data. Or else the longest episodes show one, if there are several."""
        longest = int(self.lengths.max())
        if of_env is not None and longest <= of_env:
            return of_env
        return longest if (self.lengths == longest).sum() > 1 else None

    def terminations(self, time_limit: int | None) -> np.ndarray:
        """For each episode, whether it ended in a final state."""
        return np.where(self.terminated == UNTOLD, self.lengths != time_limit, self.terminated == 1)

    def spaces(self, actions: ActionKind, action_limit: float | None) -> tuple[Space, Space]:
        """Of the observations and the actions, for a run without an env."""
        if self._stated is not None and actions == "auto":
            return self._stated
        observations = {path[1:]: _observation_space(*kind) for path, kind in self._under(OBSERVATIONS)}
        moves = {path[1:]: self._action_space(path, actions, action_limit) for path, _ in self._under(ACTIONS)}
        return self._stated[0] if self._stated else _arranged(observations), _arranged(moves)

    def _under(self, name: str) -> list[tuple[KeyPath, Any]]:
        return [(path, kind) for path, kind in self._kinds.items() if path[0] == name]

    def _measure(self, block: Block) -> None:
        for path, column in block.columns.items():
            dtype = np.result_type(column.dtype, self._kinds.get(path, ((), column.dtype))[1])
            self._kinds[path] = column.shape[1:], dtype
            if path[0] == ACTIONS:
                low, high = self._ranges.get(path, (column[0], column[0]))
                self._ranges[path] = np.minimum(low, column.min(0)), np.maximum(high, column.max(0))
                if column.dtype.kind == "f" and (column % 1).any():
                    self._has_fractions.add(path)

    def _action_space(self, path: KeyPath, kind: ActionKind, limit: float | None) -> Space:
        low, high = (np.atleast_1d(bound).astype(np.float64) for bound in self._ranges[path])
        name = f"The {'.'.join(path)} of {self.name}"
        if kind == "continuous" or (kind == "auto" and self._kinds[path][1].kind == "f"):
            low, high = (low, high) if limit is None else (np.full_like(low, -limit), np.full_like(high, limit))
            return spaces.Box(low.astype(np.float32), high.astype(np.float32))
        if path in self._has_fractions:
            raise InputError(f"{name} hold fractions, so they are no choices. Remove dataset.actions=discrete.")
        start, counts = low.astype(np.int64), (high - low + 1).astype(np.int64)
        if counts.max() > _MOST_OPTIONS:
            raise InputError(
                f"{name} are whole numbers from {low.min():g} to {high.max():g}, which makes more than "
                f"{_MOST_OPTIONS:,} choices. Set dataset.actions=continuous, or give the env as env.id."
            )
        if counts.size == 1:
            return spaces.Discrete(counts.item(), start=start.item())
        return spaces.MultiDiscrete(counts, start=start)


def _observation_space(shape: tuple[int, ...], dtype: np.dtype) -> Space:
    if dtype == np.uint8:
        return spaces.Box(0, 255, shape or (1,), np.uint8)
    return spaces.MultiBinary(shape or (1,)) if dtype.kind == "b" else spaces.Box(-np.inf, np.inf, shape or (1,))


def _arranged(parts: dict[KeyPath, Space]) -> Space:
    """With sorted keys, as a Dict that an env makes from a plain dict has them."""
    if () in parts:
        return parts[()]
    keys = dict.fromkeys(path[0] for path in parts)
    return spaces.Dict({key: _arranged({path[1:]: parts[path] for path in parts if path[0] == key}) for key in keys})
