"""Films the first episode of an evaluation, by playing it again on an env of its own that renders."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rltrain.core.seeding import separate_randomness
from rltrain.envs import EnvBatch, EnvFactory
from rltrain.envs.batch import EnvLoop
from rltrain.envs.camera import Camera, StepCounter
from rltrain.hooks.evaluation import episode_seed, evaluating_player, globals_seed, play_round
from rltrain.loggers.video import video_file
from rltrain.models import Policy


def film(
    policy: Policy,
    envs: EnvFactory,
    file: Path,
    max_steps: int,
    seed: int,
    eager: bool = False,
    before_step: Callable[[], None] = lambda: None,
) -> None:
    """Several tasks follow one another. The policy and the generators are left as they were."""
    with separate_randomness(globals_seed(seed)), ExitStack() as finish:
        fps: Fraction | None = None
        for row in _first_row_of_each_task(envs):
            batch, camera = _open(envs, row)
            with closing(batch):
                if fps is None:
                    write = finish.enter_context(video_file(file, fps := camera.fps))
                player = evaluating_player(policy, batch, eager)
                player.reset([episode_seed(seed, row)])
                camera.roll(write, fps)
                play_round(player, max_steps, before_step)


def require_filmable(envs: EnvFactory) -> None:
    """Draw and encode one frame of each task."""
    with separate_randomness(0), tempfile.TemporaryDirectory() as scratch:
        for row in _first_row_of_each_task(envs):
            batch, camera = _open(envs, row)
            with closing(batch), video_file(Path(scratch, "trial.mp4"), camera.fps) as write:
                batch.reset([0])
                camera.roll(write, camera.fps)


def _first_row_of_each_task(envs: EnvFactory) -> list[int]:
    tasks = envs.evaluation_tasks
    return [tasks.index(task) for task in dict.fromkeys(tasks)]


def _open(envs: EnvFactory, row: int) -> tuple[EnvBatch, Camera]:
    counters = []

    def count_steps(env: gym.Env | VectorEnv) -> StepCounter:
        counters.append(StepCounter(env))
        return counters[0]

    loop = envs.open_for_filming(row, count_steps)
    assert isinstance(loop, EnvLoop)
    camera = Camera(loop.envs[0], counters[0], f"The env {envs.evaluation_tasks[row]}")
    return EnvLoop([camera], loop.names, loop.spaces, loop.frames, 1), camera
