"""Completes the transitions of agents that take turns."""

from collections.abc import Collection
from typing import Any

import numpy as np
from tensordict import TensorDict

from rltrain.core.frames import arrays
from rltrain.core.team import GROUPS, LEARNS, PRESENT, TERMINATED, TRUNCATED, TeamSpecs
from rltrain.core.tree import leaves
from rltrain.replay.sampler import Sampler


class TurnSampler(Sampler):
    """A move's reward and successor come at the player's next turn, or at its end. So its observation and action are
    moved to that frame, in which it then counts as present.
    """

    def __init__(self, inner: Sampler, team: TeamSpecs) -> None:
        super().__init__(inner)
        self._team = team
        self._waiting: np.ndarray | None = None  # by env and agent: whether a move has not been completed
        self._moves: list[np.ndarray] = []  # each of ``_columns`` at that move

    def add(self, rollout: TensorDict) -> None:
        rollout = rollout.clone()
        frames = arrays(rollout)
        acted, columns = frames["obs"][PRESENT] != 0, self._columns(frames)
        if self._waiting is None:
            self._waiting, self._moves = np.zeros_like(acted[0]), [np.zeros_like(column[0]) for column, _ in columns]
        completes = (frames["next_obs"][PRESENT] != 0) | frames[TERMINATED] | frames[TRUNCATED]
        over, time = frames["terminated"] | frames["truncated"], np.arange(len(acted))[:, None, None]
        # For each agent at each step, when it last moved: -1 for an earlier rollout.
        latest = np.maximum.accumulate(np.where(acted, time, -1))
        settled = np.maximum.accumulate(np.where(completes | over[..., None], time, -2))
        before = np.concatenate([np.full_like(settled[:1], -2), settled[:-1]])
        is_open = (latest > before) & ((latest >= 0) | self._waiting)
        self._waiting = is_open[-1] & (settled[-1] < len(acted) - 1)
        for (column, owners), move in zip(columns, self._moves, strict=True):
            source = latest[..., owners].reshape(*column.shape[:3], *[1] * (column.ndim - 3)) + 1
            column[...] = np.take_along_axis(np.concatenate([move[None], column]), source, 0)
            move[...] = column[-1]
        frames["obs"][PRESENT][...] = is_open & completes
        super().add(rollout)

    def end_episodes(self, envs: Collection[int]) -> None:
        if self._waiting is not None:
            self._waiting[list(envs)] = False
        super().end_episodes(envs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waiting": self._waiting, "moves": self._moves}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._waiting = None if state["waiting"] is None else np.array(state["waiting"])
        self._moves = [np.array(move) for move in state["moves"]]

    def _columns(self, frames: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        """What belongs to a move, as ``[time, env, place, ...]`` arrays, each with the agent that has each place."""
        agents, owners = np.arange(len(self._team.agents)), np.zeros(frames["action"].shape[-1], np.int64)
        columns = [(frames["action"], owners), *([(frames[LEARNS], agents)] if LEARNS in frames else [])]
        for group in self._team.groups:
            owners[group.continuous] = agents[group.places].repeat(group.specs.action.continuous)
            owners[group.choices] = agents[group.places].repeat(len(group.specs.action.choices))
            columns += [(column, agents[group.places]) for _, column in leaves(frames["obs"][GROUPS][group.name])]
        return columns
