"""Plays whole episodes with a policy, to score them or to film the first."""

import copy
import tempfile
from collections.abc import Callable, Iterable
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
from rltrain.core.isolation import standard_switches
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


@standard_switches()
def evaluate(
    policy: Policy,
    envs: EnvFactory,
    episodes: int,
    max_steps: int,
    seed: int,
    eager: bool = False,
    before_step: Callable[[], None] = lambda: None,
    exploring_at: int | None = None,
) -> dict[str, Any]:
    """Raw returns on new envs, and on episodes that depend on ``seed`` alone. The policy and the generators are left
    as they were. With several tasks, ``episodes`` is rounded up so that each is played equally often.
    """
    tasks = envs.evaluation_tasks
    with separate_randomness(globals_seed(seed)), closing(envs.open_for_evaluation()) as batch:
        # Equally many for each env: taking whichever end first would favour short episodes.
        numbers = range(episodes + -episodes % len(tasks))
        player = evaluating_player(policy, batch, eager, exploring_at)
        played = play_episodes(player, seed, numbers, max_steps, before_step)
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


def evaluating_player(policy: Policy, batch: EnvBatch, eager: bool, exploring_at: int | None = None) -> Player:
    """Plays a copy of the policy: its deterministic actions, or as it explores at that count of a run's frames."""
    runtime = Runtime("eager" if eager else "auto", device_of(policy))
    player = Player(batch, copy.deepcopy(policy).eval(), runtime, explore=exploring_at is not None)
    if exploring_at is not None and (clock := player.state.get("frames")) is not None and clock.ndim == 0:
        clock.fill_(exploring_at)  # or annealed noise would be as strong as at the start
    return player


def play_episodes(
    player: Player, seed: int, numbers: range, max_steps: int, before_step: Callable[[], None]
) -> list[Episode]:
    """The episodes with these numbers, which are dealt out to the envs in turn.

    An env plays its share back to back, with one reset for each: it may take its next scenario at every reset.
    """
    batch, frames = player.batch, arrays(player.batch.frames)
    returns, lengths = frames["episode_return"], frames["episode_length"]
    width, steps = len(returns), 0
    info = frames.get("episode_info", np.zeros((width, 0)))
    upcoming = [numbers.start + row * numbers.step for row in range(width)]
    batch.next_seeds = next_seeds = list[int | None]([None] * width)
    playing: dict[int, tuple[int, int]] = {}  # by row: the episode's number, and the step at which it is cut
    played: dict[int, Episode] = {}

    def begin(rows: Iterable[int]) -> None:
        for row in rows:
            if upcoming[row] in numbers:
                playing[row] = upcoming[row], steps + max_steps
                upcoming[row] += width * numbers.step
                next_seeds[row] = episode_seed(seed, upcoming[row]) if upcoming[row] in numbers else None

    while len(played) < len(numbers):
        if not playing:  # at the start, and after episodes that were cut
            player.reset([episode_seed(seed, number) for number in upcoming])
            begin(range(width))
        before_step()
        player.step()
        steps += 1
        for row in [row for row, (_, last) in playing.items() if lengths[row] or steps == last]:
            length = int(lengths[row])
            played[playing.pop(row)[0]] = Episode(
                float(returns[row]), length or max_steps, length > 0, info[row].copy()
            )
        if not batch.reset_makes_new_envs:  # those have no place to keep, and are seeded only all together
            begin(lengths.nonzero()[0].tolist())
    return [played[number] for number in numbers]


@standard_switches()
def film(
    policy: Policy,
    envs: EnvFactory,
    file: Path,
    max_steps: int,
    seed: int,
    eager: bool = False,
    before_step: Callable[[], None] = lambda: None,
    exploring_at: int | None = None,
) -> None:
    """Plays the first episode of an evaluation again, on an env of its own that renders. Tasks follow one another."""
    with separate_randomness(globals_seed(seed)), ExitStack() as finish:
        fps: Fraction | None = None
        for row in first_row_of_each_task(envs):
            batch, camera = open_with_camera(envs, row)
            with closing(batch):
                if fps is None:
                    write = finish.enter_context(video_file(file, fps := camera.fps))
                player = evaluating_player(policy, batch, eager, exploring_at)
                camera.roll(write, fps)
                play_episodes(player, seed, range(row, row + 1), max_steps, before_step)
                camera.warn_if_blank()


def require_filmable(envs: EnvFactory) -> None:
    """Draw and encode one frame of each task."""
    with separate_randomness(0), tempfile.TemporaryDirectory() as scratch:
        for row in first_row_of_each_task(envs):
            batch, camera = open_with_camera(envs, row)
            with closing(batch), video_file(Path(scratch, "trial.mp4"), camera.fps) as write:
                camera.roll(write, camera.fps)
                batch.reset([0])


def first_row_of_each_task(envs: EnvFactory) -> list[int]:
    tasks = envs.evaluation_tasks
    return [tasks.index(task) for task in dict.fromkeys(tasks)]


def open_with_camera(envs: EnvFactory, row: int) -> tuple[EnvBatch, Camera]:
    counters = []

    def count_steps(env: gym.Env | VectorEnv) -> StepCounter:
        counters.append(StepCounter(env))
        return counters[0]

    loop = envs.open_for_filming(row, count_steps)
    assert isinstance(loop, EnvLoop)
    camera = Camera(loop.envs[0], counters[0], f"The env {envs.evaluation_tasks[row]}")
    return EnvLoop([camera], loop.names, loop.spaces, loop.frames, 1), camera
