"""From episodes in the env's units to the frames that a collector would have stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDict

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.frames import Schema, arrays, learned_from, zero_frames
from rltrain.core.tree import KeyPath, leaf_at, leaves, map_leaves, map_with_paths
from rltrain.datasets.blocks import ACTIONS, FIELDS, OBSERVATIONS, REWARDS, Block
from rltrain.envs import EnvFactory
from rltrain.envs.observations import BadOutputError
from rltrain.envs.preprocessing import ACTION_MASK, Preprocessor, preprocessing_of
from rltrain.envs.relay import Relay
from rltrain.models.memory import ENV_REWARD
from rltrain.transforms.arrays import arrange, parts_of
from rltrain.transforms.transform import name_of

NEXT_ACTION, HAS_NEXT_ACTION = "next_action", "has_next_action"
_FIX = "Choose the env, and any wrappers and transforms, that the data were recorded with."
_BYTES_AT_ONCE = 2**23


class Converter:
    def __init__(self, envs: EnvFactory, schema: Schema) -> None:
        self._spaces, self._schema = envs.spaces, learned_from(schema)
        self._steps = preprocessing_of(envs.spaces, envs.transforms)
        self._most_rows = max(1, _BYTES_AT_ONCE // zero_frames(self._schema, 1).bytes())
        self._entry: tuple[Space, Preprocessor | None] | None = None
        self._clipped, self._first_clipped = 0, ""

    def check(self, block: Block) -> None:
        """Refuse data whose entries and shapes are not the env's."""
        self._entry = self._entry or self._find_entry(block)
        if misfit := _misfit(block, ACTIONS, self._spaces.action):
            raise InputError(f"{block.names[0]} does not fit the env: {misfit}.")

    def frames(self, block: Block, terminated: np.ndarray, *selections: np.ndarray) -> Iterator[tuple[int, TensorDict]]:
        """``[time, 1]`` frames, each piece with the place of its selection, which is a flag for each step.

        ``terminated`` has a flag for each episode. Where a selection leaves off, an episode is truncated.
        """
        self.check(block)
        obs, action = self._observations(block), self._actions(block)
        episode = np.repeat(np.arange(len(block.lengths)), block.lengths)
        seen, is_last = np.arange(len(action)) + episode, np.diff(episode, append=-1) != 0
        self._require_legal(block, obs, seen, action)
        rewards = block.columns.get((REWARDS,), np.zeros(len(action)))
        steps = {name: self._field(block, name) for name in self._schema.keys() - _KNOWN}
        steps |= {"action": action, "reward": rewards, ENV_REWARD: rewards, "terminated": is_last & terminated[episode]}
        steps |= {NEXT_ACTION: np.roll(action, -1, 0) * ~is_last[:, None], HAS_NEXT_ACTION: ~is_last}
        for place, chosen in enumerate(selections):
            steps["truncated"] = (is_last | ~np.roll(chosen, -1)) & ~steps["terminated"]
            all_rows = np.flatnonzero(chosen)
            for start in range(0, len(all_rows), self._most_rows):
                rows = all_rows[start : start + self._most_rows]
                fields = {name: steps[name][rows] for name in self._schema if name in steps}
                fields |= {"obs": _take(obs, seen[rows]), "next_obs": _take(obs, seen[rows] + 1)}
                yield place, TensorDict(map_leaves(_as_tensor, self._schema, fields), batch_size=[len(rows), 1])

    def warn_of_clipping(self) -> None:
        if self._clipped:
            log.warning(
                f"{self._clipped:,} actions lie outside {self._spaces.action} and were clipped. "
                f"The first: {self._first_clipped} A dataset holds actions in the env's own units."
            )

    def _find_entry(self, block: Block) -> tuple[Space, Preprocessor | None]:
        """Data may have been preprocessed in part, so they enter at the first point whose space they fit."""
        spaces, misfits, space = self._spaces, list[str](), self._spaces.raw
        for done, step in enumerate(self._steps if ACTION_MASK not in spaces.steps else ()):
            if not (misfit := _misfit(block, OBSERVATIONS, space)):
                self._say_skipped(self._steps[:done])
                return space, Preprocessor.between(space, spaces.action, self._steps[done:])
            misfits.append(misfit)
            space = step.wrap(Relay(space, spaces.action), training=False).observation_space
        if misfit := _misfit(block, OBSERVATIONS, spaces.observation):
            raise InputError(f"{block.names[0]} does not fit the env: {[*misfits, misfit][0]}. {_FIX}")
        self._say_skipped(self._steps)
        return spaces.observation, None

    @staticmethod
    def _say_skipped(steps: list[Any]) -> None:
        if steps:
            log.info(f"By their shape, the data's observations have passed {', '.join(map(name_of, steps))} already.")

    def _observations(self, block: Block) -> Any:
        assert self._entry is not None
        space, preprocess = self._entry
        parts, reader = _parts(block, OBSERVATIONS, space), self._spaces.reader
        for (place, member), part in zip(parts_of(space), parts.values(), strict=True):
            if member.dtype is not None and member.dtype.kind != "f" and part.dtype != member.dtype:
                changed = (part.astype(member.dtype) != part).reshape(len(part), -1)
                for row, column in np.argwhere(changed)[:1]:
                    name = ".".join(map(str, (OBSERVATIONS, *place)))
                    fault = f"{name} holds {part[row].flat[column]:g}, where the env's space has {member.dtype}"
                    raise block.refusal(OBSERVATIONS, row, fault)
        if preprocess is None:
            obs = map_with_paths(lambda path, _: parts[path], reader.fields)
        else:
            obs = arrays(self._spaces.specs.zero_obs(count := len(block.lengths) + int(block.lengths.sum())))
            write, firsts = reader.writer(obs).write, set((block.starts + np.arange(len(block.starts))).tolist())
            for row in range(count):
                if row in firsts:
                    preprocess.reset()
                try:
                    write(row, preprocess(arrange(space, (part[row] for part in parts.values()))))
                except BadOutputError as fault:
                    raise block.refusal(OBSERVATIONS, row, str(fault)) from None
        obs = map_leaves(lambda field, part: torch.as_tensor(part).to(field.dtype).numpy(), reader.fields, obs)
        if invalid := reader.first_invalid(obs):
            raise block.refusal(OBSERVATIONS, *invalid)
        return obs

    def _actions(self, block: Block) -> np.ndarray:
        decoder, given = self._spaces.decode_actions, _parts(block, ACTIONS, self._spaces.action)
        encoded = np.empty((block.lengths.sum(), decoder.spec.size), np.float32)
        clipped = np.zeros(len(encoded), bool)
        for (path, values), part in zip(given.items(), decoder.parts, strict=True):
            encoded[:, part.columns], inside = part.encode(values := values.reshape(len(encoded), -1).astype(float))
            for row, column in np.argwhere(~inside)[:1]:
                fault = f"{'.'.join((ACTIONS, *path))} holds {values[row, column]:g}"
                if part.columns.start >= decoder.spec.continuous:
                    raise block.refusal(ACTIONS, row, f"{fault}, which is none of {self._spaces.action}")
                self._first_clipped = self._first_clipped or str(block.refusal(ACTIONS, row, fault))
            clipped |= ~inside.all(1)
        self._clipped += int(clipped.sum())
        return encoded

    def _require_legal(self, block: Block, obs: Any, seen: np.ndarray, action: np.ndarray) -> None:
        spec = self._spaces.specs.action
        if spec.mask is not None:
            options = action[:, spec.continuous :].astype(np.int64) + np.cumsum([0, *spec.choices[:-1]])
            masks = leaf_at(obs, spec.mask)[seen].reshape(len(seen), -1)
            for row, _ in np.argwhere(np.take_along_axis(masks, options, 1) == 0)[:1]:
                raise block.refusal(ACTIONS, row, "the action is one that its action_mask forbids")

    def _field(self, block: Block, name: str) -> np.ndarray:
        shape, column = dict(leaves(self._schema))[name,].shape, block.columns.get((FIELDS, name))
        if column is None or column.shape[1:] != shape:
            raise InputError(
                f"This run's frames have the field '{name}' with shape {list(shape)}, and {block.names[0]} has not. "
                "Give it in each Episode's fields, or declare it with step=None, for hooks only."
            )
        return column


_KNOWN = {"obs", "next_obs", "action", "reward", "terminated", "truncated", ENV_REWARD, NEXT_ACTION, HAS_NEXT_ACTION}


def _misfit(block: Block, name: str, space: Space) -> str | None:
    """Axes of length 1 may come and go, and entries that the space lacks are left out."""
    given = block.under(name)
    for place, part in parts_of(space):
        path = tuple(map(str, place))
        shown = ".".join((name, *path))
        if path not in given:
            return f"the env has {shown}, and the data have {', '.join('.'.join((name, *each)) for each in given)}"
        if _squeezed(shape := given[path].shape[1:]) != _squeezed(part.shape or ()):
            return f"its {shown} have shape {shape}, and the env's {part.shape}"
    return None


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _parts(block: Block, name: str, space: Space) -> dict[KeyPath, np.ndarray]:
    """In the order and the shapes of the space's parts."""
    shapes = {tuple(map(str, place)): part.shape or () for place, part in parts_of(space)}
    return {path: block.columns[name, *path].reshape(-1, *shape) for path, shape in shapes.items()}


def _take(tree: Any, rows: np.ndarray) -> Any:
    return map_leaves(lambda column: column.take(rows, 0), tree)


def _as_tensor(field: Any, rows: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(rows).to(field.dtype)[:, None]
