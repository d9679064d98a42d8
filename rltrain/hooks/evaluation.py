"""Plays whole episodes with a policy's deterministic actions, to score them or to film the first."""

import copy
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from rltrain.collectors.player import Player
from rltrain.core.console import log
from rltrain.core.devices import device_of
from rltrain.core.frames import arrays
from rltrain.core.seeding import derive_seed, separate_randomness
from rltrain.envs import EnvBatch, EnvFactory
from rltrain.envs.batch import EnvLoop
from rltrain.envs.camera import Camera, StepCounter
from rltrain.loggers.video import video_file
from rltrain.models import Policy
from rltrain.runtime import Runtime


class Episode(NamedTuple):
    total: float
    length: int
    ended: bool
    info: np.ndarray  # a value for each column of env.log_info


def evaluate(
    policy: Policy,
    envs: EnvFactory,
    episodes: int,
    max_steps: int,
    seed: int,
    eager: bool = False,
    before_step: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Raw returns on new envs, and on episodes that depend on ``seed`` alone. The policy and the generators are left
    as they were. With several tasks, ``episodes`` is rounded up so that each is played equally often.
    """
    tasks = envs.evaluation_tasks
    width = len(tasks)
    played: list[Episode] = []
    with separate_randomness(globals_seed(seed)), closing(envs.open_for_evaluation()) as batch:
        player = evaluating_player(policy, batch, eager)
        # In rounds of one episode an env: taking whichever ends first would favour short episodes.
        for start in range(0, episodes, width):
            player.reset([episode_seed(seed, start + row) for row in range(width)])
            played += play_round(player, max_steps, before_step)
    several_tasks = len(set(tasks)) > 1
    counted = played if several_tasks else played[:episodes]
    returns, lengths, ended, info = map(np.array, zip(*counted, strict=True))
    if cut := int((~ended).sum()):
        log.warning(
            f"{cut} of {len(returns)} evaluation episodes had not ended at recorder.max_steps={max_steps}. "
            "Their returns cover those steps only."
        )
    task_of_episode = np.resize(tasks, len(returns))
    return {
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        **{f"return_mean/{task}": float(returns[task_of_episode == task].mean()) for task in tasks if several_tasks},
        "length_mean": float(lengths.mean()),
        "cut_episodes": cut,
        **envs.log_info.means(info, task_of_episode.tolist() if several_tasks else None),
        "returns": returns.tolist(),
    }


def episode_seed(seed: int, episode: int) -> int:
    return derive_seed(seed, "evaluation", episode)


def globals_seed(seed: int) -> int:
    return derive_seed(seed, "evaluation globals")


def evaluating_player(policy: Policy, batch: EnvBatch, eager: bool) -> Player:
    """Plays the deterministic actions of a copy of the policy."""
    runtime = Runtime("eager" if eager else "auto", device_of(policy))
    return Player(batch, copy.deepcopy(policy).eval(), runtime, explore=False)


def play_round(player: Player, max_steps: int, before_step: Callable[[], None]) -> list[Episode]:
    """Each env's first episode."""
    frames = arrays(player.batch.frames)
    returns, lengths = frames["episode_return"], frames["episode_length"]
    info = frames.get("episode_info", np.zeros((len(returns), 0)))
    episodes: dict[int, Episode] = {}
    for _ in range(max_steps):
        before_step()
        player.step()
        for row in lengths.nonzero()[0]:
            episodes.setdefault(row, Episode(float(returns[row]), int(lengths[row]), ended=True, info=info[row].copy()))
        if len(episodes) == len(returns):
            break
    return [
        episodes.get(row, Episode(float(returns[row]), max_steps, ended=False, info=info[row].copy()))
        for row in range(len(returns))
    ]


def film(
    policy: Policy,
    envs: EnvFactory,
    file: Path,
    max_steps: int,
    seed: int,
    eager: bool = False,
    before_step: Callable[[], None] = lambda: None,
) -> None:
    """Plays the first episode of an evaluation again, on an env of its own that renders. Tasks follow one another."""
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
