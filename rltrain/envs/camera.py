"""Films an env as it is stepped."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from rltrain.core.errors import InputError
from rltrain.envs.rendering import RENDER_FIX, Offscreen, first_frame, warn_of_blank_frames
from rltrain.envs.vector import OneRow, first_image

_USUAL_FPS, _HIGHEST_FPS, _ATARI_FPS = 30, 60, 60


class StepCounter(Offscreen):
    """Sits inside every other layer, so it counts the steps that a frame skip hides."""

    def __init__(self, env: gym.Env | VectorEnv) -> None:
        super().__init__(_FirstRow(env) if isinstance(env, VectorEnv) else env)
        self.count = 0
        self.before_step: Callable[[], None] = lambda: None

    def step(self, action: Any) -> Any:
        self.before_step()
        self.count += 1
        return self.env.step(action)


class Camera(gym.Wrapper):
    """Sits outside every other layer, so it sees what wrappers draw. ``steps`` is the innermost layer of ``env``.

    A step is drawn as late as it can be, when every wrapper that hears of it has done so.
    """

    def __init__(self, env: gym.Env, steps: StepCounter, name: str) -> None:
        super().__init__(env)
        self._steps, self._name, self._frames, self._is_blank = steps, name, 0, True

    @property
    def fps(self) -> Fraction:
        """A frame for each step, or for every few of them if they are quicker than a screen."""
        rate = _steps_per_second(self.env)
        return rate / math.ceil(rate / _HIGHEST_FPS)

    def roll(self, write: Callable[[np.ndarray], None], fps: Fraction) -> None:
        """Film the next episode, so that ``fps`` frames a second play in the env's own time."""
        self._write, self._frames_per_step = write, fps / _steps_per_second(self.env)

    def reset(self, **options: Any) -> Any:
        result, self._frames = self.env.reset(**options), 0
        self._steps.count, self._steps.before_step = 0, self._catch_up  # only now, since a reset may take steps
        self._catch_up()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._catch_up()
        if any(result[2:4]) and self._last_drawn != self._steps.count:  # how it ended
            self._write(self._picture())
        return result

    def warn_if_blank(self) -> None:
        if self._is_blank:
            warn_of_blank_frames(self._name, "the video shows nothing")

    def _catch_up(self) -> None:
        if owed := 1 + math.floor(self._steps.count * self._frames_per_step) - self._frames:
            picture, self._last_drawn = self._picture(), self._steps.count
            self._frames += owed
            for _ in range(owed):
                self._write(picture)

    def _picture(self) -> np.ndarray:
        frame = self.render() if self._frames else first_frame(self, self._name)
        if not isinstance(frame, np.ndarray):
            mode = self.render_mode
            raise InputError(f"{self._name} renders {type(frame).__name__} with render_mode={mode!r}. {RENDER_FIX}")
        image = frame[..., None] if frame.ndim == 2 else frame
        if image.dtype != np.uint8 or image.shape[2:] not in [(1,), (3,), (4,)] or not image.size:
            raise InputError(f"{self._name} renders {frame.dtype} of shape {frame.shape}. {RENDER_FIX}")
        image = image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3]
        if not self._frames:
            self._colour = image[0, 0].copy()
        self._is_blank = self._is_blank and bool((image == self._colour).all())
        return image


class _FirstRow(OneRow):
    def __init__(self, vector: VectorEnv) -> None:
        super().__init__(vector, row=0)
        self.metadata, self.render_mode = vector.metadata, vector.render_mode

    def render(self) -> Any:
        return first_image(self._vector)


def _steps_per_second(env: gym.Env) -> Fraction:
    core: Any = env.unwrapped
    if "ale" in vars(core):  # its render_fps is 30 whatever it skips
        rate = _ATARI_FPS / np.mean(core._frameskip)
    elif type(core).__name__ == "DmControlCompatibilityV0":  # its render_fps holds milliseconds
        rate = 1 / core.dt
    else:
        rate = env.metadata.get("render_fps") or _USUAL_FPS
    return Fraction(float(rate)).limit_denominator(1000)
