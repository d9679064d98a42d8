"""A Gymnasium VectorEnv, in numpy or in torch, as a Simulator: every step is a real transition of every env."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from rltrain.core.console import log
from rltrain.core.errors import InputError, RunError
from rltrain.core.transfers import to_numpy
from rltrain.core.tree import leaf_at, map_leaves
from rltrain.envs.access import Access, AsyncMember
from rltrain.envs.conventions import (
    autoreset_mode,
    device_of_observation,
    is_gymnasiums,
    is_one_instance,
)
from rltrain.envs.masks import MaskInObservation
from rltrain.envs.observations import field_name
from rltrain.envs.relay import Relay
from rltrain.envs.repairs import allow_partial_resets, cancel_autoresets
from rltrain.envs.simulator import Simulator, Transitions
from rltrain.envs.vector_info import FINAL_KEYS, as_tensor, by_key, is_by_row, read_info, row_of_info, where, with_final
from rltrain.transforms.arrays import MASK_KEY, arrange, is_array, parts_of

Parts = list[Any]  # of an observation, in the order of its space, each with a row for each env. The mask comes last.

_CPU = torch.device("cpu")


class VectorSimulator(Simulator):
    """An env that gives tensors is given tensors. With ``action_mask``, the info's mask joins the observation.

    The info is passed on only if ``whole_info`` asks for it. ``device`` is where its tensors are, if not on the CPU.
    """

    def __init__(
        self, vector: VectorEnv, action_mask: bool = False, whole_info: bool = False, device: torch.device | None = None
    ) -> None:
        self._set_up(vector.single_observation_space, vector.single_action_space, action_mask, whole_info)
        self.vector, self.num_envs, self._name = vector, vector.num_envs, type(vector.unwrapped).__name__
        self.device, self.one_instance = device or _CPU, bool(is_one_instance(vector))
        self.gives_final_observations = vector.metadata.get("final_obs", True)
        self.render_fps = vector.metadata.get("render_fps") or self.render_fps
        if isinstance(vector.unwrapped, SyncVectorEnv):
            self._undo.callback(setattr, vector.unwrapped, "autoreset_mode", vector.unwrapped.autoreset_mode)
            # Its own same-step reset does not copy the final observation, which an env may go on to overwrite.
            vector.unwrapped.autoreset_mode = AutoresetMode.DISABLED
        self._resets_in_step = autoreset_mode(vector) == AutoresetMode.SAME_STEP
        allow_partial_resets(vector, self._undo)

    def _set_up(self, observations: gym.Space, actions: gym.Space, action_mask: bool, whole_info: bool) -> None:
        self._relay, self._whole_info = Relay(observations, actions), whole_info
        self._masking = MaskInObservation(self._relay) if action_mask else None
        self.observation_space, self.action_space = (self._masking or self._relay).observation_space, actions
        self._spaces = [(place, part, is_array(part)) for place, part in parts_of(observations)]
        self._names = {place: field_name(tuple(map(str, place))) for place, _, _ in self._spaces}
        self._undo = ExitStack()  # since the vector env may be the user's own instance
        self._resets_in_step = self._has_ended = False
        self._acts_on: torch.device | None = None  # where it takes its actions, unless that is in numpy

    def reset(self, seeds: Sequence[int]) -> Any:
        obs, info = self._reset(seeds)
        parts = self._read(obs, by_key(info), self.num_envs, needs_mask=True)
        self._acts_on = device_of_observation(self._relay.observation_space, obs)
        if self._acts_on and self._acts_on.type != self.device.type:
            log.warning(f"{self._name} gives tensors on {self._acts_on}. Set its attribute device to keep them there.")
        return self._show(parts)

    def step(self, action: Any) -> Transitions:
        obs, *outcomes, extras = self.vector.step(map_space(self._hand_over, self.action_space, action))
        reward, terminated, truncated = map(self._column, outcomes, ("reward", "terminated", "truncated"))
        terminated, truncated, info = terminated.bool(), truncated.bool(), by_key(extras)
        ended = terminated | truncated
        values = read_info(info, self.num_envs, self.device) if self._whole_info else {}
        if self._resets_in_step:
            starts = self._read(obs, info, self.num_envs, needs_mask=True)
            successors = self._successors(starts, info, ended)
            if self._whole_info and "final_info" in info:
                values = with_final(values, read_info(by_key(info["final_info"]), self.num_envs, self.device), ended)
        else:
            starts = successors = self._read(obs, info, self.num_envs, needs_mask=~ended if self._masking else False)
            if _any(ended):  # the reset may change the env's own arrays
                successors, values = list(map(_copy, successors)), map_leaves(_copy, values)
                reward, terminated, truncated = reward.clone(), terminated.clone(), truncated.clone()
                starts = self._restart(ended, successors)
        next_obs = arrange(self.observation_space, iter(successors))
        return Transitions(next_obs, reward, terminated, truncated, self._show(starts), values)

    def accesses(self) -> list[Access]:
        """One for each env where it holds single envs, or else one for all."""
        inner = self.vector.unwrapped
        if isinstance(inner, AsyncVectorEnv):
            return [AsyncMember(inner, row) for row in range(inner.num_envs)]
        return list(map(Access, inner.envs if isinstance(inner, SyncVectorEnv) else [self.vector]))

    def render(self) -> Any:
        return first_image(self.vector)

    def close(self) -> None:
        self._undo.close()
        self.vector.close()

    def _reset(self, seeds: Sequence[int]) -> Any:
        seed: Any = list(seeds) if is_gymnasiums(self.vector) else seeds[0]  # the interface promises only one
        return self.vector.reset(seed=seed)

    def _restart(self, ended: Tensor, now: Parts) -> Parts:
        """Reset the envs that ended, with their ``next_seeds`` if each can have its own."""
        is_own = not is_gymnasiums(self.vector)
        mask: Any = ended.to(self._acts_on, copy=True) if self._acts_on and is_own else to_numpy(ended).copy()
        cancel_autoresets(self.vector.unwrapped, mask)
        seeded: dict[str, Any] = {"seed": self.next_seeds} if self.next_seeds and not is_own else {}
        obs, info = self.vector.reset(**seeded, options={"reset_mask": mask})
        starts = self._read(obs, by_key(info), self.num_envs, needs_mask=ended)
        for row in (self._differ(starts, now, tolerance=1e-5) & ~ended).nonzero() if is_own else ():
            raise RunError(
                f"The vector env changed env {int(row)}, which options['reset_mask'] told it to leave. "
                "With autoreset disabled, its reset() must honour that mask."
            )
        return [where(ended, start, part) for start, part in zip(starts, now, strict=True)]

    def _successors(self, starts: Parts, info: Mapping[str, Any], ended: Tensor) -> Parts:
        """Where the env has reset already. The last observation stands in for a final one that it does not give."""
        final = next((info[key] for key in FINAL_KEYS if key in info), None)
        if is_by_row(final):
            final = self._stack_finals(final, starts, ended)
        finals = self._before if final is None else self._read(final, by_key(info.get("final_info", {})), self.num_envs)
        # Asking whether any has ended waits for a GPU, so there it is asked only up to the first end.
        if not (self._has_ended and self._acts_on):
            if not _any(ended):
                return starts
            self._check_finals(None if final is None else finals, starts, ended)
        return [where(ended, last, start) for last, start in zip(finals, starts, strict=True)]

    def _stack_finals(self, rows: Any, starts: Parts, ended: Tensor) -> Any:
        """Gymnasium gives an observation for each env that ended, and None for the others."""
        parts = list(map(_copy, starts[: len(self._spaces)]))
        for row in ended.nonzero()[:, 0].tolist():
            for part, (place, space, is_numbers) in zip(parts, self._spaces, strict=True):
                value = leaf_at(rows[row], place)
                part[row] = self._numbers(value, space.shape or (), "info['final_obs']") if is_numbers else value
        return arrange(self._relay.observation_space, iter(parts))

    def _check_finals(self, finals: Parts | None, starts: Parts, ended: Tensor) -> None:
        if finals is None and self.gives_final_observations and not self._acts_on:
            raise RunError(
                "The vector env resets in the same step but gives no info['final_obs'] to learn from. Add it, or set "
                "its metadata['final_obs'] = False."
            )
        if finals is None and self.gives_final_observations:
            warn_of_no_finals(self._name)
        elif finals and not self._has_ended and not (self._differ(finals, starts, tolerance=0) & ended).any():
            log.warning(
                "The vector env's info['final_obs'] equals the next episode's first observation. If the env reuses "
                "one array, its reset has overwritten it: return copies, or use the autoreset mode DISABLED."
            )
        self._has_ended = True

    def _differ(self, first: Parts, second: Parts, tolerance: float) -> Tensor:
        """For each env, whether its observations do."""
        same = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        for one, other, (_, _, is_numbers) in zip(first, second, self._spaces, strict=False):
            if is_numbers:
                close = torch.isclose(one.float(), other.float(), tolerance, tolerance, equal_nan=True)
                same &= close.reshape(self.num_envs, -1).all(1)
        return ~same

    def _show(self, parts: Parts) -> Any:
        may_stand_in = self._resets_in_step and (self._acts_on or not self.gives_final_observations)
        self._before = list(map(_copy, parts)) if may_stand_in else parts  # the env may write over its own
        return arrange(self.observation_space, iter(parts))

    def _read(self, obs: Any, info: Mapping[str, Any], count: int, needs_mask: Tensor | bool = False) -> Parts:
        parts = []
        for place, space, is_numbers in self._spaces:
            name = self._names[place]
            try:
                value = leaf_at(obs, place)
            except (LookupError, TypeError):
                raise self._error(f"{name} is in the space but not in the observation") from None
            parts.append(self._numbers(value, (count, *(space.shape or ())), name) if is_numbers else list(value))
        return [*parts, self._read_mask(info, count, needs_mask)] if self._masking else parts

    def _read_mask(self, info: Mapping[str, Any], count: int, needed: Tensor | bool) -> Tensor:
        """An env that gives none may take any action, which is true only of one that has ended."""
        assert self._masking
        shape = count, *self._masking.observation_space[MASK_KEY].shape  # type: ignore[index]
        masks, given = info.get(MASK_KEY, [None] * count), info.get(f"_{MASK_KEY}")
        if is_by_row(masks) or isinstance(masks, tuple):
            given = [mask is not None for mask in masks] if given is None else given
            masks = [
                self._flat_mask(mask) if has else np.ones(shape[1], bool)
                for mask, has in zip(masks, given, strict=True)
            ]
        legal = self._numbers(masks, shape, f"info['{MASK_KEY}']", any_layout=True) != 0
        if given is None:
            return legal
        missing = ~self._column(given, f"info['_{MASK_KEY}']", count).bool()
        if (missing & needed).any():
            raise InputError(f"env.action_mask=true, but the vector env gives no info['{MASK_KEY}'].")
        return legal | missing[:, None]

    def _flat_mask(self, mask: Any) -> Any:
        assert self._masking
        self._relay.on_reset = None, {MASK_KEY: mask}
        return self._masking.reset()[0][MASK_KEY]

    def _column(self, values: Any, name: str, count: int | None = None) -> Tensor:
        return self._numbers(values, (count or self.num_envs,), name, any_layout=True)

    def _numbers(self, value: Any, shape: tuple[int, ...], name: str, any_layout: bool = False) -> Tensor:
        if (tensor := as_tensor(value, self.device)) is None:
            raise self._error(f"{name} is a {type(value).__name__} where numbers are needed")
        if tensor.shape == shape:
            return tensor
        if tensor.numel() != math.prod(shape) or not (any_layout or math.prod(shape[1:]) == 1):
            raise self._error(f"{name} has shape {tuple(tensor.shape)} where {shape} is needed")
        return tensor.reshape(shape)

    def _hand_over(self, space: gym.Space, action: Tensor) -> Any:
        """A copy, since an env may keep it or change it."""
        return action.to(self._acts_on, copy=True) if self._acts_on else to_numpy(action).astype(space.dtype)

    def _error(self, fault: str) -> RunError:
        return RunError(f"The vector env {self._name}: {fault}. Fix the env.")


class OneRow(gym.Env):
    """One env of a vector env that is all its own, so that resetting all of them disturbs no other episode."""

    def __init__(self, vector: VectorEnv, row: int, whole_info: bool = False) -> None:
        self._vector, self._row, self._whole_info = vector, row, whole_info
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        obs, info = self._vector.reset(seed=int(self.np_random.integers(2**30)))
        self._acts_on = device_of_observation(self.observation_space, obs)
        return map_space(self._own, self.observation_space, obs), self._mask_in(by_key(info))

    def step(self, action: Any) -> Any:
        count, space = self._vector.num_envs, self.action_space
        actions = stack_actions(space, [action] * count)
        if device := self._acts_on:
            actions = map_space(lambda _, part: as_tensor(part, device), space, actions)
        obs, *outcomes, info = self._vector.step(actions)
        values = map_leaves(on_host, read_info(by_key(info), count, _CPU)) if self._whole_info else {}
        info = self._mask_in(by_key(info)) | row_of_info(values, self._row)
        return map_space(self._own, self.observation_space, obs), *(self._own(None, each) for each in outcomes), info

    def close(self) -> None:
        self._vector.close()

    def _own(self, space: Any, rows: Any) -> Any:
        return on_host(rows)[self._row]

    def _mask_in(self, info: Mapping[str, Any]) -> dict[str, Any]:
        given = MASK_KEY in info and (f"_{MASK_KEY}" not in info or info[f"_{MASK_KEY}"][self._row])
        return {MASK_KEY: copy.copy(self._own(None, info[MASK_KEY]))} if given else {}


@cache  # each evaluation opens the env again
def warn_of_no_finals(name: str) -> None:
    log.warning(
        f"{name} gives no info['final_obs'], so a truncated episode bootstraps from the observation before its last. "
        "In Isaac Lab, set cfg.compute_final_obs = True."
    )


def stack_actions(space: gym.Space, actions: Sequence[Any]) -> Any:
    batch: Any = create_empty_array(space, len(actions))
    return concatenate(space, actions, batch)


def first_image(vector: VectorEnv) -> Any:
    images: Any = on_host(vector.render())
    return on_host(images[0] if isinstance(images, list | tuple) or np.ndim(images) == 4 else images)


def on_host(value: Any) -> Any:
    return to_numpy(value) if isinstance(value, Tensor) else value


def map_space(function: Callable[[Any, Any], Any], space: gym.Space, value: Any) -> Any:
    """``function(part, its value)`` for each part of the space, in the space's dicts and tuples."""
    if not hasattr(space, "spaces"):
        return function(space, value)
    return arrange(space, (function(part, leaf_at(value, place)) for place, part in parts_of(space)))


def _any(flags: Tensor) -> bool:
    return bool(np.count_nonzero(flags.numpy()) if flags.is_cpu else flags.any())  # torch takes microseconds to start


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)
