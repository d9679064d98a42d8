"""Renders envs without a display, and makes the frames their observations."""

import copy
import functools
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rltrain.core.console import log
from rltrain.core.errors import InputError, RLTrainError, brief_fault, missing_extra
from rltrain.core.seeding import separate_randomness
from rltrain.transforms.arrays import is_mask, parts_of

RENDER_FIX = (
    "To give frames, an env takes the argument render_mode, and with 'rgb_array' its render() returns a uint8 image of "
    "height x width x 3."
)
_BLANK_STEPS = 100
_GL_FIX = "Install EGL or OSMesa (Debian: apt-get install libegl1 libgl1-mesa-dri) and unset MUJOCO_GL."
_GL_TRIAL = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"
# pygame would greet the user, look for a sound card, and swallow the signals that stop a run.
_QUIET_PYGAME = {
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",
}


def choose_gl() -> None:
    """On Linux with no display, set MUJOCO_GL to a back end that works, unless the user has set it."""
    if _is_headless() and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = _working_gl()


def _is_headless() -> bool:
    return sys.platform == "linux" and not os.environ.get("DISPLAY")


@functools.cache
def _working_gl() -> str:
    # Each in a process of its own: PyOpenGL keeps the first back end that it tries, and a bad driver may crash.
    for backend in ("egl", "osmesa"):
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _GL_TRIAL], env=os.environ | {"MUJOCO_GL": backend}, capture_output=True
        )
        if trial.returncode == 0:
            return backend
    return "disable"


def keep_gl_contexts_apart() -> None:
    """Gymnasium's MuJoCo envs draw into the context of whichever was made last, and so blacken each other's frames.

    That also hits an env that renders its own observations, so it is mended in the viewer and not in a wrapper.
    """
    if module := sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering"):
        _use_own_context(module.OffScreenViewer)


@functools.cache
def _use_own_context(viewer_class: Any) -> None:
    render, close = viewer_class.render, viewer_class.close

    def render_in_own_context(viewer: Any, *arguments: Any, **keywords: Any) -> Any:
        viewer.make_context_current()
        return render(viewer, *arguments, **keywords)

    def close_in_own_context(viewer: Any) -> None:
        # Left to the garbage collector, this would delete the buffers of whichever env is drawing then.
        if buffers := vars(viewer).pop("con", None):
            viewer.make_context_current()
            buffers.free()
        close(viewer)

    viewer_class.render, viewer_class.close = render_in_own_context, close_in_own_context


class Offscreen(gym.Wrapper):
    """Makes ``render()`` give the right RGB frame with no display."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._is_mujoco = any(hasattr(env.unwrapped, name) for name in ("mujoco_renderer", "physics"))
        if self._is_mujoco:
            choose_gl()
            if os.environ.get("MUJOCO_GL") == "disable":
                raise InputError(f"MuJoCo has no way to render here (MUJOCO_GL=disable). {_GL_FIX}")
        for name, value in _QUIET_PYGAME.items():
            os.environ.setdefault(name, value)
        if _is_headless():
            # What SDL falls back on by itself, so other envs of this process draw as they would have.
            os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")

    def render(self) -> Any:
        try:
            return self.env.render()
        except gym.error.DependencyNotInstalled as error:
            raise missing_extra("pygame", "render") if "pygame" in str(error) else InputError(str(error)) from None
        except Exception as error:
            if not self._is_mujoco:
                raise
            backend = os.environ.get("MUJOCO_GL", "")
            raise InputError(f"MuJoCo cannot render with MUJOCO_GL={backend}: {error} {_GL_FIX}") from error


def first_frame(env: gym.Env, name: str) -> Any:
    """An env that fails here cannot render at all, which needs no traceback."""
    try:
        return env.render()
    except RLTrainError:
        raise
    except NotImplementedError:
        raise InputError(f"{name} has no render(). {RENDER_FIX}") from None
    except Exception as error:
        raise InputError(f"{name} cannot render: {brief_fault(error)}. {RENDER_FIX}") from error


def warn_of_blank_frames(name: str, consequence: str) -> None:
    dummy = os.environ.get("SDL_VIDEODRIVER") == "dummy"
    fix = "Unset SDL_VIDEODRIVER: some envs draw nothing with 'dummy'." if dummy else "Check its render()."
    log.warning(f"{name} draws frames of one colour throughout, so {consequence}. {fix}")


class Pixels(gym.ObservationWrapper):
    """Without the ``space`` of its frames, it resets the env to draw one."""

    def __init__(self, env: gym.Env, space: gym.Space | None = None) -> None:
        super().__init__(Offscreen(env))
        if any(is_mask(place) for place, _ in parts_of(env.observation_space)):
            raise InputError(
                "env.from_pixels=true would drop the observation's action_mask. "
                "Let the env give it in its info instead, and set env.action_mask=true."
            )
        self.observation_space = self._measure() if space is None else space

    def observation(self, observation: Any) -> Any:
        return self.env.render()

    def stays_blank(self) -> bool:
        """Whether random play shows one colour alone. Most envs are cleared by their first frame."""
        actions = copy.deepcopy(self.action_space)
        actions.seed(0)
        with separate_randomness(0), suppress(Exception):  # an env may refuse a random action
            frame = self.observation(None)
            colour = np.copy(frame[0, 0])
            for _ in range(_BLANK_STEPS):
                if (frame != colour).any():
                    return False
                frame, _, terminated, truncated, _ = self.step(actions.sample())
                if (terminated or truncated) and (frame == colour).all():
                    frame, _ = self.reset()
            return True
        return False

    def _measure(self) -> spaces.Box:
        self.env.reset(seed=0)
        frame = first_frame(self.env, "With env.from_pixels=true, the env")
        if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim in (2, 3)):
            raise InputError(
                "env.from_pixels=true needs an env whose render() returns a uint8 image with render_mode='rgb_array', "
                f"and this one gives {getattr(frame, 'dtype', type(frame).__name__)}."
            )
        return spaces.Box(0, 255, frame.shape, np.uint8)
