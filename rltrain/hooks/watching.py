"""Plays episodes live, for a person to watch."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.core.console import log
from rltrain.core.errors import InputError, import_extra
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import separate_randomness
from rltrain.envs import EnvBatch, EnvFactory
from rltrain.envs.camera import Camera, StepCounter
from rltrain.envs.preprocessing import FROM_PIXELS
from rltrain.hooks.evaluation import (
    evaluating_player,
    first_row_of_each_task,
    globals_seed,
    open_with_camera,
    play_episodes,
    shoot_episode,
)
from rltrain.models import Policy

_WINDOW = 512  # smaller images are enlarged up to this many pixels a side


class _WindowClosedError(Exception):
    pass


@standard_switches()
def watch(
    policy: Policy, envs: EnvFactory, episodes: int, max_steps: int, seed: int, eager: bool, exploring_at: int | None
) -> None:
    """Plays the episodes of an evaluation on envs of their own that render. Tasks follow one another."""
    if not (_has_display() or os.environ.get("SDL_VIDEODRIVER")):
        log.warning("There is no display, so no window can show. To get a file instead, use --video.")
    rows = first_row_of_each_task(envs)
    with separate_randomness(globals_seed(seed)), suppress(_WindowClosedError):
        if envs.films_as_batch:  # only its first env shows, so the episodes take turns there
            with ExitStack() as finish:
                batch, camera = _shown_in_a_window(envs, 0, finish)
                player = evaluating_player(policy, batch, eager, exploring_at)
                for number in range(episodes):
                    shoot_episode(camera, player, seed, number, max_steps, lambda: None)
            return
        for row in rows:
            with ExitStack() as finish:
                batch = _showing_itself(envs, row, finish) or _shown_in_a_window(envs, row, finish)[0]
                numbers = range(row, max(episodes, len(rows)), len(rows))
                player = evaluating_player(policy, batch, eager, exploring_at)
                play_episodes(player, seed, numbers, max_steps, lambda: None)


def _has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def _showing_itself(envs: EnvFactory, row: int, finish: ExitStack) -> EnvBatch | None:
    """With render_mode="human". None for an env that can only give images, or whose policy needs them."""
    made: list[_Human] = []

    def remember(env: Any) -> gym.Env:
        made.append(_Human(env))
        return made[0]

    if FROM_PIXELS in envs.spaces.env_changes:
        return None
    with suppress(InputError):
        batch = envs.open_for_filming(row, remember, render_mode="human")
        modes = made[0].metadata.get("render_modes", ())
        if made[0].render_mode == "human" and ("human" in modes or "rgb_array" not in modes):
            return finish.enter_context(closing(batch))
        batch.close()
    return None


class _Human(StepCounter):
    """In this mode Gymnasium's envs draw each step by themselves. Many others wait for a call of ``render``."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if self._is_mujoco and not _has_display():  # its viewer would abort the process
            raise InputError("MuJoCo cannot open a window without a display.")

    def step(self, action: Any) -> Any:
        core: Any = self.unwrapped
        render, calls = core.render, []

        def counted(*args: Any, **kwargs: Any) -> Any:
            calls.append(True)
            return render(*args, **kwargs)

        core.render = counted
        try:
            result = super().step(action)
        finally:
            vars(core).pop("render")
        if not calls:
            with suppress(NotImplementedError):
                self.render()
        return result


def _shown_in_a_window(envs: EnvFactory, row: int, finish: ExitStack) -> tuple[EnvBatch, Camera]:
    batch, camera = open_with_camera(envs, row)
    camera.roll(finish.enter_context(_window(envs.evaluation_tasks[row], float(camera.fps))), camera.fps)
    return finish.enter_context(closing(batch)), camera  # before the window, whose end takes OpenGL down with it


@contextmanager
def _window(title: str, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    pygame = import_extra("pygame", "render")
    pygame.display.init()
    pygame.display.set_caption(title)
    clock = pygame.time.Clock()

    def show(image: np.ndarray) -> None:
        surface = pygame.surfarray.make_surface(image.swapaxes(0, 1))
        surface = pygame.transform.scale_by(surface, max(1, _WINDOW // max(surface.get_size())))
        (pygame.display.get_surface() or pygame.display.set_mode(surface.get_size())).blit(surface, (0, 0))
        pygame.display.flip()
        clock.tick(fps)
        if pygame.event.get(pygame.QUIT):
            raise _WindowClosedError

    try:
        yield show
    finally:
        pygame.display.quit()
