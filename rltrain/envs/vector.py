"""Steps a Gymnasium VectorEnv densely: every frame is a real transition, whatever the env's autoreset mode."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.console import log
from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import TERMINATED_WITHOUT_RESET
from rltrain.core.isolation import ENVS
from rltrain.core.transfers import as_array, to_numpy
from rltrain.envs.access import Access, AsyncMember
from rltrain.envs.batch import EnvBatch, EnvLoop
from rltrain.envs.journal import Answer, Journal, Request
from rltrain.envs.relay import Relay
from rltrain.envs.repairs import allow_partial_resets, cancel_autoresets
from rltrain.envs.spaces import Spaces
from rltrain.transforms.arrays import MASK_KEY

Start = tuple[Any, dict[str, Any]]  # one env's observation and info

_NOT_TO_LOG = ("final_obs", "final_info", MASK_KEY, TERMINATED_WITHOUT_RESET)


def autoreset_mode(vector: VectorEnv) -> AutoresetMode:
    # The attribute comes first, because Gymnasium's own vector envs write their mode into metadata that they share.
    mode = getattr(vector.unwrapped, "autoreset_mode", None) or vector.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InputError(
            f"The vector env {type(vector.unwrapped).__name__} does not say when it resets. "
            "Set its metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None


def can_stay_dense(vector: VectorEnv) -> bool:
    """Not if it spends a step on each reset, and cannot be told to reset one env at once instead."""
    return autoreset_mode(vector) != AutoresetMode.NEXT_STEP or _is_gymnasiums(vector)


class RowSimulator:
    """The calls that ``VectorBatch`` makes, as a Gymnasium VectorEnv answers them."""

    reset_makes_new_envs = False

    def __init__(self, vector: VectorEnv) -> None:
        self.vector = vector
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        self._undo = ExitStack()  # since the vector env may be the user's own instance
        if isinstance(vector.unwrapped, SyncVectorEnv):
            self._undo.callback(setattr, vector.unwrapped, "autoreset_mode", vector.unwrapped.autoreset_mode)
            # Its own same-step reset does not copy the final observation, which an env may go on to overwrite.
            vector.unwrapped.autoreset_mode = AutoresetMode.DISABLED
        self.resets_in_step = autoreset_mode(vector) == AutoresetMode.SAME_STEP
        allow_partial_resets(vector, self._undo)

    def reset(self, seeds: Sequence[int]) -> list[Start]:
        seed: Any = list(seeds) if _is_gymnasiums(self.vector) else seeds[0]  # the interface promises only one
        return self.split(*self.vector.reset(seed=seed), len(seeds))

    def restart(self, ended: np.ndarray, now: list[Start], seeds: list[int | None] | None) -> list[Start]:
        """Reset the envs that ended, with their ``seeds`` if each can have its own, and return their starts."""
        cancel_autoresets(self.vector.unwrapped, ended)
        seeded: dict[str, Any] = {"seed": seeds} if seeds and _is_gymnasiums(self.vector) else {}
        starts = self.split(*self.vector.reset(**seeded, options={"reset_mask": ended.copy()}), len(ended))
        if not _is_gymnasiums(self.vector):
            for row in np.flatnonzero(~ended):
                if not data_equivalence(starts[row][0], now[row][0]):
                    raise RunError(
                        f"The vector env changed env {row}, which options['reset_mask'] told it to leave. "
                        "With autoreset disabled, its reset() must honour that mask."
                    )
        return [starts[row] for row in np.flatnonzero(ended)]

    def accesses(self) -> list[Access]:
        """One for each env where it holds single envs, or else one for all."""
        inner = self.vector.unwrapped
        if isinstance(inner, AsyncVectorEnv):
            return [AsyncMember(inner, row) for row in range(inner.num_envs)]
        return list(map(Access, inner.envs if isinstance(inner, SyncVectorEnv) else [self.vector]))

    def split(self, obs: Any, info: Mapping[str, Any], rows: int) -> list[Start]:
        return [(_row_of(self.observation_space, obs, row), _info_of(info, row)) for row in range(rows)]

    def close(self) -> None:
        self._undo.close()
        self.vector.close()


class VectorBatch(EnvBatch):
    """Hands each row of the simulator's results to a relay, so that they are wrapped and checked as single envs are.

    Of an info, a relay gets only the mask, unless ``whole_info`` asks for what there is to log or to store.
    """

    def __init__(
        self,
        simulator: RowSimulator,
        wrap: Callable[[gym.Env, int], gym.Env],
        names: Sequence[str],
        spaces: Spaces,
        frames: TensorDict,
        frames_per_step: int,
        info_fields: Sequence[str],
        whole_info: bool,
    ) -> None:
        self.simulator, self.spaces, self.frames, self._whole_info = simulator, spaces, frames, whole_info
        self._relays = [Relay(simulator.observation_space, simulator.action_space) for _ in names]
        envs = [wrap(relay, row) for row, relay in enumerate(self._relays)]
        self._loop = EnvLoop(envs, names, spaces, frames, frames_per_step, info_fields)
        self._actions = frames["action"].numpy()
        self._journals, self._is_new = list(map(Journal, simulator.accesses())), True
        self._first_end, self.reset_makes_new_envs = True, simulator.reset_makes_new_envs

    @ENVS
    def reset(self, seeds: Sequence[int]) -> None:
        for relay, start in zip(self._relays, self.simulator.reset(seeds), strict=True):
            relay.on_reset = start
        self._loop.reset(seeds)

    @ENVS
    def step(self) -> None:
        simulator, self._is_new = self.simulator, False
        actions = _stack(simulator.action_space, self.spaces.decode_actions(self._actions))
        obs, rewards, terminated, truncated, info = simulator.vector.step(actions)
        # Lists, because the env may clear its own arrays when it resets.
        outcomes = [as_array(rewards).tolist(), *(np.ravel(flags).tolist() for flags in (terminated, truncated))]
        ended = np.logical_or(outcomes[1], outcomes[2])
        rows = np.flatnonzero(ended).tolist()
        obs = copy.deepcopy(_row_of(simulator.observation_space, obs, slice(None))) if rows else obs
        now = simulator.split(obs, info, len(ended))
        to_log = self._values_to_log(info, ended) if self._whole_info else []  # before a reset can change them
        if simulator.resets_in_step:
            for row in rows:
                start, now[row] = now[row], _final(simulator.observation_space, info, row)
                self._relays[row].on_reset = start
                self._watch_finals(now[row][0], start[0])
        elif rows:
            for row, start in zip(rows, simulator.restart(ended, now, self.next_seeds), strict=True):
                self._relays[row].on_reset = start
        for (_, row_info), values in zip(now, to_log, strict=False):
            row_info.update(values)
        for relay, (successor, row_info), *outcome in zip(self._relays, now, *outcomes, strict=True):
            relay.on_step = (successor, *outcome, row_info)
        self._loop.step()

    @ENVS
    def close(self) -> None:
        self.simulator.close()

    @ENVS
    def reach(self, requests: Sequence[Request]) -> list[Answer]:
        if len(self._journals) == len(requests):
            return list(map(Journal.answer, self._journals, requests))
        if not self._journals:
            refusal = "envs.call, get and set cannot reach envpool's envs, which run in C++. Use env.backend=gymnasium."
        elif any(request is not requests[0] for request in requests):
            refusal = "This vector env has one set of attributes for all its envs. Set one value, such as an array."
        else:
            return [self._journals[0].answer(requests[0])] * len(requests)
        return [Answer(fault=InputError(refusal))] * len(requests)

    @ENVS
    def restore_changes(self, changes: Sequence[Sequence[Request]]) -> None:
        for journal, own in zip(self._journals, changes, strict=False):
            journal.rewind({"earlier": own})

    def state_dict(self) -> list[Any]:
        changes = [journal.state_dict() for journal in self._journals]
        return changes + [None] * (len(self.frames) - len(changes))

    @ENVS
    def load_state_dict(self, states: list[Any], seeds: Sequence[int]) -> dict[int, str]:
        for journal, state in zip(self._journals, states, strict=False):
            unsaved = journal.rewind(state)
            journal.repeat(unsaved if self._is_new else ())
        return super().load_state_dict(states, seeds)

    def _values_to_log(self, info: Any, ended: np.ndarray) -> list[dict[str, Any]]:
        """Where an env has been reset already, its step's own info is in ``final_info``, if there is one."""
        final = info["final_info"] if self.simulator.resets_in_step and "final_info" in info else info
        return [_values_of(final if over else info, row) for row, over in enumerate(ended)]

    def _watch_finals(self, final: Any, start: Any) -> None:
        if self._first_end and data_equivalence(final, start, exact=True):
            log.warning(
                "The vector env's info['final_obs'] equals the next episode's first observation. If the env reuses "
                "one array, its reset has overwritten it: return copies, or use the autoreset mode DISABLED."
            )
        self._first_end = False


class OneRow(gym.Env):
    """One env of a vector env that is all its own, so that resetting all of them disturbs no other episode."""

    def __init__(self, vector: VectorEnv, row: int, whole_info: bool = False) -> None:
        self._vector, self._row, self._whole_info = vector, row, whole_info
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        obs, info = self._vector.reset(seed=int(self.np_random.integers(2**30)))
        return _row_of(self.observation_space, obs, self._row), _info_of(info, self._row)

    def step(self, action: Any) -> Any:
        obs, *outcomes, info = self._vector.step(_stack(self.action_space, [action] * self._vector.num_envs))
        outcome = [as_array(values)[self._row] for values in outcomes]
        row_info = _info_of(info, self._row) | (_values_of(info, self._row) if self._whole_info else {})
        return _row_of(self.observation_space, obs, self._row), *outcome, row_info

    def close(self) -> None:
        self._vector.close()


def _is_gymnasiums(vector: VectorEnv) -> bool:
    """These two take a seed for each env, and honour ``reset_mask`` in every mode."""
    return isinstance(vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def _stack(space: gym.Space, actions: Sequence[Any]) -> Any:
    if isinstance(space, Dict | Tuple):
        batch: Any = create_empty_array(space, len(actions))
        return concatenate(space, actions, batch)
    return np.asarray(actions, space.dtype)


def _row_of(space: gym.Space, batch: Any, row: int | slice) -> Any:
    if isinstance(space, Dict):
        return {key: _row_of(part, batch[key], row) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_row_of(part, batch[place], row) for place, part in enumerate(space.spaces))
    return to_numpy(batch)[row] if isinstance(batch, Tensor) else batch[row]


def _info_of(info: Mapping[str, Any], row: int) -> dict[str, Any]:
    """The mask, which is all that training reads. ``_action_mask`` says which envs gave one."""
    given = MASK_KEY in info and (f"_{MASK_KEY}" not in info or info[f"_{MASK_KEY}"][row])
    return {MASK_KEY: copy.copy(info[MASK_KEY][row])} if given else {}


def _values_of(info: Any, row: int) -> dict[str, Any]:
    """What one env gave, nested dicts included. A value that has no rows is every env's."""
    if not isinstance(info, Mapping):  # a dict for each env
        return {key: value for key, value in (info[row] or {}).items() if key not in _NOT_TO_LOG}
    values = {}
    for key, value in info.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_mask or key in _NOT_TO_LOG or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(value, Mapping):
            values[key] = _values_of(value, row)
        else:
            has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            values[key] = _detached(value[row]) if has_rows and row < len(value) else value
    return values


def _detached(value: Any) -> Any:
    """An array or a tensor may be a view of what the env goes on to change."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value


def _final(space: gym.Space, info: Mapping[str, Any], row: int) -> Start:
    if "final_obs" not in info:
        raise RunError("The vector env resets in the same step but gives no info['final_obs'] to learn from. Add it.")
    final = info["final_obs"]
    obs = _row_of(space, final, row) if isinstance(final, Mapping | tuple) else final[row]
    return to_numpy(obs) if isinstance(obs, Tensor) else obs, _info_of(info.get("final_info", {}), row)
