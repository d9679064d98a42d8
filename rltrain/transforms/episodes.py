"""Changes how episodes run: their pace, their start and their end."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import TERMINATED_WITHOUT_RESET, declared_fields
from rltrain.core.settings import Count, Whole, checked
from rltrain.core.transfers import as_array
from rltrain.transforms.transform import Transform

_NOOP_ATTEMPTS = 100


class FrameSkip(Transform):
    """Repeats each action for ``frames`` steps, or to the episode's end, and sums the rewards.

    ``max_pool`` shows the brighter of the last two frames, for games that draw an object in every other one only.
    """

    hides_steps = sums_rewards = True

    @checked
    def __init__(self, frames: Count = 4, max_pool: bool = False) -> None:
        super().__init__()
        self.frames, self.max_pool = frames, max_pool

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        if self.max_pool and not isinstance(env.observation_space, spaces.Box):
            raise InputError("The transform frame_skip can max_pool a Box observation only. Set max_pool=false.")
        _stop_atari_skipping(env.unwrapped)
        return _RepeatActions(env, self.frames, self.max_pool)


def _stop_atari_skipping(game: Any) -> None:
    """Most Atari ids skip frames by themselves. The two skips would multiply, so ours takes the place of theirs."""
    if "ale" not in vars(game) or vars(game).get("_frameskip", 1) == 1:
        return
    if game.spec is not None and game.spec.kwargs.get("frameskip") != gym.spec(game.spec.id).kwargs.get("frameskip"):
        raise InputError("env.kwargs.frameskip and frame_skip would both repeat actions. Remove the first.")
    game._frameskip = 1


class _RepeatActions(gym.Wrapper):
    def __init__(self, env: gym.Env, frames: int, max_pool: bool) -> None:
        super().__init__(env)
        self._frames, self._max_pool = frames, max_pool
        self._summed = [name for name, field in declared_fields(env).items() if getattr(field, "step", None) == "sum"]

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        previous, sums = None, dict[str, Any]()
        for left in reversed(range(self._frames)):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total = total + (reward if isinstance(reward, float | int) else as_array(reward))
            if self._summed:
                sums = {name: np.add(sums.get(name, 0), as_array(info[name])) for name in self._summed if name in info}
            if terminated or truncated or (info and info.get(TERMINATED_WITHOUT_RESET)):
                break
            if left == 1 and self._max_pool:
                previous = as_array(obs).copy()  # a copy, since the env may reuse its array
        pooled = obs if previous is None or left else np.maximum(previous, as_array(obs))
        return pooled, total, terminated, truncated, info | sums if sums else info


class NoopStart(Transform):
    """Starts each episode with 1 to ``max_steps`` steps of the action zero, whose rewards do not count."""

    hides_steps = True

    @checked
    def __init__(self, max_steps: Whole = 30) -> None:
        super().__init__()
        self.max_steps = max_steps

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        return _StartIdle(env, self.max_steps) if self.max_steps else env


class _StartIdle(gym.Wrapper):
    def __init__(self, env: gym.Env, max_steps: int) -> None:
        super().__init__(env)
        space: Any = env.action_space
        self._max_steps = max_steps
        self._noop = None if space.shape is None else np.zeros(space.shape, space.dtype)[()]
        if self._noop is None or not space.contains(np.asarray(self._noop)):
            raise InputError(f"The transform noop_start plays the action zero, which {space} does not hold. Remove it.")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        for attempt in range(_NOOP_ATTEMPTS):
            obs, info = self.env.reset(seed=None if attempt else seed, options=options)
            # random() is the one draw that dm_control's old kind of generator shares with Gymnasium's.
            for _ in range(1 + int(self.np_random.random() * self._max_steps)):
                obs, _, terminated, truncated, info = self.env.step(self._noop)
                if terminated or truncated:
                    break
            else:
                return obs, info
        raise RunError(f"{_NOOP_ATTEMPTS} episodes in a row ended during noop_start. Lower its max_steps.")


class StepLimit(Transform):
    """Truncates episodes. After ``frame_skip`` it counts the agent's steps, and before it the env's."""

    @checked
    def __init__(self, max_steps: Count = 1000) -> None:
        super().__init__()
        self.max_steps = max_steps

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        return gym.wrappers.TimeLimit(env, self.max_steps)


class LifeLoss(Transform):
    """Makes a lost life the end of an episode for learning, while the game and its reported return go on."""

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        return _MarkLostLives(env) if training else env


class _MarkLostLives(gym.Wrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.lives = 0

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        if "lives" not in info:
            raise InputError("The transform life_loss reads info['lives'], which this env does not give. Remove it.")
        self.lives = int(info["lives"])
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self.lives = self.lives, int(info["lives"])
        # Some games show 0 lives for a few frames before they end, which would make two ends of one.
        lost = 0 < self.lives < before
        return obs, reward, terminated, truncated, {**info, TERMINATED_WITHOUT_RESET: True} if lost else info
