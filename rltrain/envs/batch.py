"""Several envs stepped as one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from tensordict import TensorDict

from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import TERMINATED_WITHOUT_RESET, arrays
from rltrain.core.isolation import ENVS
from rltrain.core.seeding import global_random_state
from rltrain.core.transfers import as_array
from rltrain.core.tree import leaf_at, leaves, map_leaves
from rltrain.envs.faults import action_error, env_error
from rltrain.envs.journal import Answer, Request
from rltrain.envs.observations import BadOutputError, ObservationWriter
from rltrain.envs.repairs import layers
from rltrain.envs.restore import LONGEST_LOG, EpisodeLog
from rltrain.envs.spaces import Spaces
from rltrain.runtime.shortcuts import copy_into_row, is_moderate, squares_are_finite, write_step

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_OUTCOMES = "reward", "terminated", "truncated", "episode_return", "episode_length"
_RESULTS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}


class EnvBatch(ABC):
    """Reads and writes one row of ``frames`` for each env, in place, and owns the resets.

    ``step`` reads ``action`` and fills in the rest. Afterwards ``next_obs`` is the true successor and ``obs`` is
    what to act on next: the same, or the start of a new episode.
    """

    frames: TensorDict
    # An evaluation's seed for each env's next episode, or None if it needs no more. An env that can be seeded or left
    # to rest apart from the others is.
    next_seeds: list[int | None] | None = None
    reset_makes_new_envs = False
    is_borrowed = False  # it steps a user's instance, which closing gives back without the changes of ``reach``

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> None:
        """Start an episode in each env, with its seed."""

    @abstractmethod
    def step(self) -> None:
        """Take each env's ``action``, and reset the envs whose episodes end."""

    @abstractmethod
    def close(self) -> None:
        """Close the envs, except an instance that the user gave."""

    def reach(self, requests: Sequence[Request]) -> list[Answer]:
        """Hand each env its request from ``envs.call``, ``get`` or ``set``."""
        raise InputError(f"envs.call, get and set cannot reach the envs of {type(self).__name__}.")

    def restore_changes(self, changes: Sequence[Sequence[Request]]) -> None:  # noqa: B027 - none without `reach`
        """Make these, a list for each env, the only changes that the envs have had. A ``reset`` must follow."""

    def check(self) -> None:  # noqa: B027 - without workers, a fault is raised where it happens
        """Raise the fault of a worker that steps some of the envs."""

    def state_dict(self) -> list[Any]:
        """One entry for each env, from which ``load_state_dict`` continues its episode in a new process."""
        return [None] * len(self.frames)

    def load_state_dict(self, states: list[Any], seeds: Sequence[int]) -> dict[int, str]:
        """Continue the episodes. An env that cannot is reset with its seed, and returned by row with the reason."""
        self.reset(seeds)
        return dict.fromkeys(range(len(seeds)), "this kind of env cannot be restored")


class EnvLoop(EnvBatch):
    """Single Gymnasium envs in a plain loop, which is faster than ``SyncVectorEnv``.

    ``names`` identify the envs in errors. ``frames_per_step`` counts the envs of other batches in the same run too.
    ``info_fields`` are the fields of ``frames`` that are filled in from each step's info.
    """

    def __init__(
        self,
        envs: Sequence[gym.Env],
        names: Sequence[str],
        spaces: Spaces,
        frames: TensorDict,
        frames_per_step: int,
        info_fields: Sequence[str] = (),
    ) -> None:
        self.envs, self.names, self.spaces, self.frames = envs, names, spaces, frames
        self._frames_per_step, self._steps = frames_per_step, 0
        self._arrays = arrays(frames)
        self._obs, self._next_obs = (spaces.reader.writer(self._arrays[key]) for key in ("obs", "next_obs"))
        self._successors = [(now, leaf_at(self._arrays["next_obs"], path)) for path, now in leaves(self._arrays["obs"])]
        self._info_fields = {name: self._arrays[name] for name in info_fields}
        self._chosen, self._decode = self._arrays["action"], spaces.decode_actions.decode
        self._has_mask = spaces.specs.action.mask is not None
        self._may_use_torch = any(map(_may_use_torch, envs))
        for layer in () if self._may_use_torch else (layer for env in envs for layer in layers(env)):
            # Once vars() has been taken, Python 3.11 is slower to find an object's attributes than in a new dict.
            layer.__dict__ = dict(vars(layer).items())
        self._logs, self._playing = [EpisodeLog(env) for env in envs], list(range(len(envs)))
        self._action_logs = tuple((log.actions, row.data) for log, row in zip(self._logs, self._chosen, strict=True))
        self._columns: Any = (*map(self._arrays.get, _OUTCOMES), np.zeros(len(envs)), np.zeros(len(envs), np.int64))
        # A memoryview takes a number several times as fast as the array behind it.
        *self._outcomes, self._returns, self._lengths = (column.data for column in self._columns)
        self._moves = tuple((obs[None], next_obs) for obs, next_obs in self._successors)
        self._plan_shortcut()

    @ENVS
    def reset(self, seeds: Sequence[int]) -> None:
        self._playing = list(range(len(self.envs)))
        for row, seed in enumerate(seeds):
            self._start_episode(row, seed)
        self._check(self._obs)
        self._check_mask()

    def check_actions(self) -> None:
        """Those for the next step."""
        if not squares_are_finite(self._chosen):
            raise action_error(self.names[0], (self._steps + 1) * self._frames_per_step)

    def step(self, is_isolated: bool = False) -> None:
        # Isolation, and each call of a Python function, shows beside Gymnasium's fastest envs.
        if self._may_use_torch and not is_isolated:
            with ENVS:
                EnvLoop.step(self, is_isolated=True)
            return
        if not is_moderate(self._chosen):
            self.check_actions()
        actions, ended, is_checked = self._decode(self._chosen), [], True
        self._steps += 1
        for row in self._playing:
            result = self.envs[row].step(actions[row])
            has_ended = write_step(self._plan, row, result)
            if has_ended is None:
                has_ended, is_checked = self._write_step(row, result), False
            if has_ended:
                ended.append(row)
        if not is_checked:
            self._check(self._next_obs)
            if ended:  # now and then
                self._plan_shortcut()
        if ended and self.next_seeds:
            for row in [row for row in ended if self.next_seeds[row] is None]:
                ended.remove(row)
                self._rest(row)
        copy_into_row(self._moves, 0)
        if ended:
            for row in ended:
                self._start_episode(row, self.next_seeds[row] if self.next_seeds else None)
            self._check(self._obs)
        if self._has_mask:
            self._check_mask()

    @ENVS
    def close(self) -> None:
        if self.is_borrowed:
            self.restore_changes([[]] * len(self.envs))
        for env in self.envs:
            env.close()

    @ENVS
    def reach(self, requests: Sequence[Request]) -> list[Answer]:
        return list(map(EpisodeLog.answer, self._logs, requests, self._lengths))

    @ENVS
    def restore_changes(self, changes: Sequence[Sequence[Request]]) -> None:
        for log, own in zip(self._logs, changes, strict=True):
            log.journal.rewind({"earlier": own})

    @ENVS
    def state_dict(self) -> list[Any]:
        return [
            {
                "steps": self._steps,
                "obs": map_leaves(lambda array, row=row: np.array(array[row]), self._arrays["obs"]),
                "return": self._returns[row],
                "length": self._lengths[row],
                "log": log.state_dict(),
            }
            for row, log in enumerate(self._logs)
        ]

    @ENVS
    def load_state_dict(self, states: list[Any], seeds: Sequence[int]) -> dict[int, str]:
        fresh, is_new = {}, not self._steps
        for row, (state, log) in enumerate(zip(states, self._logs, strict=True)):
            self._steps = state["steps"]
            unsaved = log.journal.rewind(state["log"].get("changes"))
            log.find_generators()
            obstacle = self._load_episode(row, state) if log.saves_itself else self._rebuild_episode(row, state)
            log.journal.catch_up()
            log.load_wrappers(state["log"])
            log.journal.repeat(unsaved if is_new else (), self._lengths[row])
            log.find_generators()
            if obstacle:
                fresh[row] = obstacle
                self._start_episode(row, seeds[row])
        return fresh

    def _load_episode(self, row: int, state: dict[str, Any]) -> str | None:
        if state["log"]["own"] is None:
            return "it had no state_dict when it was saved"
        self._logs[row].journal.catch_up()
        self._logs[row].load_own_state(state["log"])
        for path, obs in leaves(self._arrays["obs"]):
            obs[row] = leaf_at(state["obs"], path)
        self._returns[row], self._lengths[row] = state["return"], state["length"]
        return None

    def _rebuild_episode(self, row: int, state: dict[str, Any]) -> str | None:
        before = global_random_state()
        obstacle = self._replay_episode(row, state)
        if not _same(before, global_random_state()):  # what it drew need not show in the episode so far
            return "it draws from a global generator rather than self.np_random, and it has no state_dict"
        return obstacle

    def _replay_episode(self, row: int, state: dict[str, Any]) -> str | None:
        """Take the episode's actions again. Returns why that did not lead to the saved moment, if it did not."""
        log, differs = self._logs[row], "replaying its episode gave another result, and it has no state_dict"
        if state["length"] > LONGEST_LOG:
            return f"its episode is longer than the {LONGEST_LOG:,} steps that are kept, and it has no state_dict"
        log.rewind(state["log"])
        self._start_episode(row, state["log"]["seed"])
        for action in state["log"]["actions"].reshape(-1, self.spaces.specs.action.size):
            log.journal.catch_up(self._lengths[row])
            self._chosen[row] = action
            try:
                if self._write_step(row, self.envs[row].step(self.spaces.decode_actions(action[None])[0])):
                    return differs
            except Exception as error:  # an env that has gone another way may well refuse the old actions
                return f"replaying its episode raised {error!r}, and it has no state_dict"
            for obs, next_obs in self._successors:
                obs[row] = next_obs[row]
        log.journal.catch_up()
        reached = [self._returns[row], [obs[row] for obs, _ in self._successors], log.generator_states()]
        saved = [state["return"], [leaf_at(state["obs"], path) for path, _ in leaves(self._arrays["obs"])]]
        return None if _same(reached, [*saved, state["log"]["generators"]]) else differs

    def _plan_shortcut(self) -> None:
        targets = None if self._info_fields else self._next_obs.shortcut_targets()
        self._plan = targets, self._columns, TERMINATED_WITHOUT_RESET, self._action_logs, LONGEST_LOG

    def _write_step(self, row: int, result: Any) -> bool:
        """Returns whether the episode has ended. ``write_step`` is a shortcut for this and the check that follows."""
        rewards, terminations, truncations, returns, lengths = self._outcomes
        try:
            obs, reward, terminated, truncated, info = _unpack(result, "step")
            self._next_obs.write(row, obs)
            reward = read_reward(reward)
            if self._info_fields:
                self._write_info(row, info or {})
        except BadOutputError as fault:
            raise self._error(row, str(fault)) from None
        rewards[row], truncations[row] = reward, bool(truncated)
        terminations[row] = bool(terminated or (info and info.get(TERMINATED_WITHOUT_RESET)))
        if self._lengths[row] < LONGEST_LOG:
            self._logs[row].actions.extend(self._chosen[row].tobytes())
        self._returns[row] += reward
        self._lengths[row] += 1
        ended = bool(terminated or truncated)
        returns[row], lengths[row] = self._returns[row], self._lengths[row] if ended else 0
        return ended

    def _write_info(self, row: int, info: Mapping[str, Any]) -> None:
        for name, column in self._info_fields.items():
            value = info.get(name)
            if type(value) is np.ndarray and value.dtype == column.dtype and value.shape == column.shape[1:]:
                column[row] = value
                if value.dtype.kind == "b" or (value.dtype == np.float32 and squares_are_finite(value)):
                    continue
            value = as_array(value)
            if fits := value.shape == column.shape[1:] and value.dtype.kind in "biuf":
                with np.errstate(all="ignore"):
                    column[row] = value
            if not (fits and np.all(np.isfinite(column[row]) if column.dtype.kind == "f" else column[row] == value)):
                wanted = f"finite numbers of shape {list(column.shape[1:])} that {column.dtype} can hold"
                raise BadOutputError(f"info['{name}'] is {info.get(name)!r}, and its frame field needs {wanted}")

    def _start_episode(self, row: int, seed: int | None) -> None:
        result = self._logs[row].reset(seed)
        try:
            self._obs.write(row, _unpack(result, "reset")[0])
        except BadOutputError as fault:
            raise self._error(row, str(fault)) from None
        self._returns[row], self._lengths[row] = 0.0, 0

    def _rest(self, row: int) -> None:
        """Step it no more. It goes on showing what it was last acted on, since a final mask may allow nothing."""
        self._playing.remove(row)
        for obs, next_obs in self._successors:
            next_obs[row] = obs[row]

    def _check(self, written: ObservationWriter) -> None:
        if invalid := written.first_invalid():
            raise self._error(*self.spaces.first_invalid(written.arrays) or invalid)

    def _check_mask(self) -> None:
        if stuck := self.spaces.first_stuck(self._arrays["obs"]):
            raise self._error(*stuck)

    def _error(self, row: int, fault: str) -> RunError:
        return env_error(self.names[row], self._steps * self._frames_per_step, fault)


def _may_use_torch(env: Any) -> bool:
    module = type(env).__module__
    if isinstance(env, gym.Wrapper):
        return not module.startswith(("gymnasium.wrappers.common", "rltrain.")) or _may_use_torch(env.env)
    if module.startswith("rltrain.") and hasattr(env, "inner"):
        return not all(type(layer).__module__.startswith(("pettingzoo.", "mpe2.")) for layer in layers(env.inner))
    return not module.startswith("gymnasium.envs.")


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return first == second if isinstance(first, int) else bool(np.array_equal(first, second))


def _unpack(result: Any, method: str) -> Any:
    if not isinstance(result, (tuple, list)) or len(result) != len(_RESULTS[method]):
        raise BadOutputError(f"{method}() must return ({', '.join(_RESULTS[method])}), as Gymnasium defines it")
    return result


def read_reward(reward: Any) -> float:
    if not isinstance(reward, (float, int, np.floating)):
        array = as_array(reward)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise BadOutputError(f"the reward is {reward!r}, where one number is needed")
        reward = array.item()
    if not math.fabs(reward) <= _LARGEST_FLOAT32:
        raise BadOutputError(f"the reward is {reward}, which is not finite in float32")
    return float(reward)
