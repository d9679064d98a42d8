"""Plays whole episodes with a policy, to score them or to film the first."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from rltrain.collectors.player import Player
from rltrain.core.console import log
from rltrain.core.devices import device_of
from rltrain.core.errors import InputError
from rltrain.core.isolation import ENVS, standard_switches
from rltrain.core.seeding import derive_seed, separate_randomness
from rltrain.core.team import PLAYED, RETURN, TeamSpecs, group_returns
from rltrain.core.transfers import to_numpy
from rltrain.envs import EnvBatch, EnvFactory
from rltrain.envs.batch import EnvLoop
from rltrain.envs.camera import Camera, StepCounter
from rltrain.envs.simulator import Simulator
from rltrain.envs.tensor_simulator import TensorSimulator
from rltrain.hooks.matches import OWN_SEAT, rates
from rltrain.loggers.video import video_file
from rltrain.models import Policy
from rltrain.models.actors import annealing_clock
from rltrain.runtime import Runtime

_MOST_AT_ONCE = 1024  # episodes that are played side by side, where the batch's size is rltrain's to choose


class Episodes(NamedTuple):
    """A row for each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    ended: np.ndarray
    info: np.ndarray  # a value for each column of env.log_info
    agents: np.ndarray  # by agent: its return, whether it played, and whether the evaluated policy had its seat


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
    with separate_randomness(globals_seed(seed)), closing(open_for(envs, episodes)) as batch:
        # Each env has its share from the start: taking whichever end first would favour short episodes.
        numbers = range(episodes if envs.gives_tensors else episodes + -episodes % len(tasks))
        player = evaluating_player(policy, batch, eager, exploring_at)
        played = play_episodes(player, seed, numbers, max_steps, before_step)
    several_tasks = len(set(tasks)) > 1
    returns, lengths, ended, info, agents = played if several_tasks else (each[:episodes] for each in played)
    returns, of_agents = _scores_of_agents(team, returns, agents) if (team := envs.specs.team) else (returns, {})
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
        **of_agents,
        "length_mean": float(lengths.mean()),
        "cut_episodes": cut,
        **envs.log_info.means(info, task_of_episode.tolist() if several_tasks else None),
        "returns": returns.tolist(),
    }


def _scores_of_agents(team: TeamSpecs, means: np.ndarray, agents: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    """The returns that count, which in a match are those of the policy's own seat, and the further results."""
    returns, played, own = agents[:, 0], agents[:, 1] != 0, agents[:, 2] != 0
    by_group = group_returns(team, returns * own, played & own)
    groups = {f"return_mean/{name}": float(each.mean()) for name, each in by_group}
    return (means, groups) if own.all() else (returns[own], groups | rates(returns[own], returns[~own]))


def open_for(envs: EnvFactory, episodes: int, render: bool = False) -> EnvBatch:
    return envs.open_for_evaluation(min(episodes, _MOST_AT_ONCE), render)


def episode_seed(seed: int, episode: int) -> int:
    return derive_seed(seed, "evaluation", episode)


def globals_seed(seed: int) -> int:
    return derive_seed(seed, "evaluation globals")


def evaluating_player(policy: Policy, batch: EnvBatch, eager: bool, exploring_at: int | None = None) -> Player:
    """Plays a copy of the policy: its deterministic actions, or as it explores at that count of a run's frames."""
    runtime = Runtime("eager" if eager else "auto", device_of(policy))
    player = Player(batch, copy.deepcopy(policy).eval(), runtime, explore=exploring_at is not None)
    if exploring_at is not None and (clock := annealing_clock(player.state)) is not None:
        clock.fill_(exploring_at)  # or annealed noise would be as strong as at the start
    return player


def play_episodes(
    player: Player, seed: int, numbers: range, max_steps: int, before_step: Callable[[], None]
) -> Episodes:
    """The episodes with these numbers, which are dealt out to the envs in turn.

    An env plays its share back to back, with one reset for each: it may take its next scenario at every reset.
    """
    batch, count, steps = player.batch, len(numbers), 0
    width, has_info = len(batch.frames), "episode_info" in batch.frames
    lengths_now, returns_now = (_reader(batch.frames[key]) for key in ("episode_length", "episode_return"))
    info_now = _reader(batch.frames["episode_info"]) if has_info else lambda: np.zeros((width, 0))
    agents_now = _agents_reader(player)
    tables = (np.zeros((count, *now().shape[1:])) for now in (info_now, agents_now))
    played = Episodes(np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool), *tables)
    seeds = np.array([episode_seed(seed, number) for number in numbers], object)
    # By env: the place in ``numbers`` of its next episode and of its present one, and the step at which that is cut.
    upcoming, playing, deadlines = np.arange(width), np.zeros(width, np.int64), np.full(width, np.inf)
    batch.next_seeds = next_seeds = list[int | None]([None] * width)

    def seeds_of_upcoming(otherwise: Any) -> list[Any]:
        return list(np.where(upcoming < count, seeds[upcoming % count], otherwise))

    def begin(rows: np.ndarray) -> None:
        if (rows := rows & (upcoming < count)).any():
            playing[rows], deadlines[rows] = upcoming[rows], steps + max_steps
            upcoming[rows] += width
            next_seeds[:] = seeds_of_upcoming(None)

    deadline = np.inf
    while deadline < np.inf or upcoming.min() < count:
        if deadline == np.inf:  # at the start, and after episodes that were cut
            player.reset(seeds_of_upcoming(upcoming))  # an env with nothing to play takes any seed
            begin(np.ones(width, bool))
            deadline = deadlines.min()
        before_step()
        player.step()
        steps += 1
        if np.count_nonzero(lengths := lengths_now()) or steps == deadline:
            ended = lengths > 0
            over = (deadlines == steps) | (ended & (deadlines < np.inf))
            results = returns_now(), np.where(ended, lengths, max_steps), ended, info_now(), agents_now()
            for column, values in zip(played, results, strict=True):
                column[playing[over]] = values[over]
            deadlines[over] = np.inf
            if not batch.reset_makes_new_envs:  # those have no place to keep, and are seeded only all together
                begin(ended)
            deadline = deadlines.min()
    return played


def _agents_reader(player: Player) -> Callable[[], np.ndarray]:
    if RETURN not in (frames := player.batch.frames):
        return partial(np.zeros, (len(frames), 0))
    fields = frames[RETURN], frames[PLAYED], player.state.get(OWN_SEAT, frames[PLAYED].new_ones(frames[PLAYED].shape))
    return lambda: np.stack(list(map(to_numpy, fields)), axis=1)


def _reader(field: Tensor) -> Callable[[], np.ndarray]:
    """Gives the present values of a field that is changed in place."""
    view = field.numpy() if field.is_cpu else None
    return lambda: to_numpy(field) if view is None else view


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
    episodes: int = 1,
) -> None:
    """Plays the first of an evaluation's ``episodes`` again, on an env of its own that renders. Tasks take turns."""
    with separate_randomness(globals_seed(seed)), ExitStack() as finish:
        fps: Fraction | None = None
        for row in first_row_of_each_task(envs):
            batch, camera = open_with_camera(envs, row, episodes)
            with closing(batch):
                if fps is None:
                    write = finish.enter_context(video_file(file, fps := camera.fps))
                player = evaluating_player(policy, batch, eager, exploring_at)
                camera.roll(write, fps)
                shoot_episode(camera, player, seed, row, max_steps, before_step)
                camera.warn_if_blank()


def require_filmable(envs: EnvFactory) -> None:
    """Draw and encode one frame of each task."""
    with separate_randomness(0), tempfile.TemporaryDirectory() as scratch:
        for row in first_row_of_each_task(envs):
            batch, camera = open_with_camera(envs, row)
            with closing(batch), video_file(Path(scratch, "trial.mp4"), camera.fps) as write:
                camera.roll(write, camera.fps)
                batch.reset(range(len(batch.frames)))
                if envs.films_as_batch:
                    camera.reset()


def first_row_of_each_task(envs: EnvFactory) -> list[int]:
    tasks = envs.evaluation_tasks
    return [tasks.index(task) for task in dict.fromkeys(tasks)]


def open_with_camera(envs: EnvFactory, row: int, episodes: int = 1) -> tuple[EnvBatch, Camera]:
    if envs.films_as_batch:  # as large as the evaluation's, since an env's random draws depend on the batch's size
        batch: Any = open_for(envs, episodes, render=not envs.one_instance)
        steps = StepCounter(_FirstEnv(batch.simulator, envs.id))
        return batch, Camera(steps, steps, f"The env {envs.id}")
    counters = []

    def count_steps(env: gym.Env | VectorEnv) -> StepCounter:
        counters.append(StepCounter(env))
        return counters[0]

    loop = envs.open_for_filming(row, count_steps)
    assert isinstance(loop, EnvLoop)
    camera = Camera(loop.envs[0], counters[0], f"The env {envs.evaluation_tasks[row]}")
    return EnvLoop([camera], loop.names, loop.spaces, loop.frames, 1), camera


def shoot_episode(
    camera: Camera, player: Player, seed: int, number: int, max_steps: int, before_step: Callable[[], None]
) -> None:
    """Play one episode in front of a camera that is rolling."""
    numbers, first = range(number, number + 1), camera.unwrapped
    if not isinstance(first, _FirstEnv):  # the batch steps through the camera
        play_episodes(player, seed, numbers, max_steps, before_step)
        return
    shots: Iterator[Callable[[], object]] = chain([camera.reset], repeat(partial(camera.step, None)))

    def shoot() -> None:
        before_step()
        next(shots)()

    # Other simulators show the next episode by now.
    if not play_episodes(player, seed, numbers, max_steps, shoot).ended[0] or first.shows_final_states:
        shoot()


class _FirstEnv(gym.Env):
    """Shows a camera the first env of a simulator that is stepped from elsewhere."""

    def __init__(self, simulator: Simulator, name: str) -> None:
        self._simulator, self._name, self.render_mode = simulator, name, "rgb_array"
        self.metadata = {"render_fps": getattr(simulator, "render_fps", None)}
        self.shows_final_states = isinstance(simulator, TensorSimulator)

    def reset(self, **options: Any) -> Any:
        return None, {}

    def step(self, action: Any) -> Any:
        return None, 0.0, False, False, {}

    @ENVS
    def render(self) -> Any:
        if (image := self._simulator.render()) is None:
            fix = "It cannot be filmed or watched."
            if isinstance(self._simulator, TensorSimulator):
                fix = "Give it a render(state) that returns a uint8 image of height x width x 3."
            elif self._simulator.one_instance:
                fix = "It cannot be made again in another mode, so add env.kwargs.render_mode=rgb_array."
            raise InputError(f"The env {self._name} gives no image. {fix}")
        return to_numpy(image) if isinstance(image, Tensor) else image
