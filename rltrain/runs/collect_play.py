"""Plays a saved policy and keeps its episodes, with the observations as the env gave them."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.collectors.player import Player
from rltrain.core.console import log
from rltrain.core.errors import RunError
from rltrain.core.frames import tensors
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import separate_randomness
from rltrain.core.transfers import as_array, to_numpy
from rltrain.core.tree import map_leaves
from rltrain.datasets import Episode
from rltrain.datasets.episode import as_tree
from rltrain.envs.preprocessing import ACTION_MASK, PreprocessedSpaces
from rltrain.hooks.evaluation import episode_seed, evaluating_player, globals_seed, open_for
from rltrain.runs.evaluate import Play
from rltrain.transforms import Preprocessing, Transform, Transforms
from rltrain.transforms.arrays import arrange, is_array, parts_of, read_part, shown

_MOST_AT_ONCE = 64  # episodes that a simulator plays side by side, and that are therefore in memory
_OUTCOMES = ("action", "reward", "terminated", "episode_length")


def played_space(spaces: PreprocessedSpaces) -> gym.Space:
    """That of the episodes' observations. A mask from the env's info is only in the stored ones."""
    return spaces.observation if ACTION_MASK in spaces.steps else spaces.raw


def played_episodes(play: Play) -> Generator[Episode, None, None]:
    """In the order in which they end. Actions are as frames hold them."""
    envs, tapping = play.envs, _Tapping()
    if ACTION_MASK not in envs.spaces.steps:
        members = list(envs.transforms)
        first = next((place for place, each in enumerate(members) if isinstance(each, Preprocessing)), len(members))
        envs.use_transforms(Transforms([*members[:first], tapping, *members[first:]]))
    with (
        standard_switches(),
        separate_randomness(globals_seed(play.seed)),
        closing(open_for(envs, min(play.episodes, _MOST_AT_ONCE))) as batch,
    ):
        yield from _play(evaluating_player(play.policy, batch, play.eager, play.exploring_at), tapping.taps, play)


def _play(player: Player, taps: list["_RawTap"], play: Play) -> Iterator[Episode]:
    """The episodes are dealt out to the envs and seeded as in an evaluation. No env is left to rest after its share,
    since it would hide its final observation.
    """
    batch, width, cut = player.batch, len(player.first), 0
    frames = tensors(batch.frames)
    upcoming = list(range(width))  # the number of each env's next episode
    batch.next_seeds = seeds = [episode_seed(play.seed, number) for number in upcoming]  # type: ignore[assignment]
    tapes: dict[int, _Tape] = {}

    def seen(key: str, row: int) -> Any:
        if taps:
            return taps[row].obs if key == "obs" else taps[row].next_obs
        return map_leaves(lambda rows: to_numpy(rows[row]).copy(), frames[key])

    def begin(row: int) -> None:
        if upcoming[row] < play.episodes:
            tapes[row] = _Tape([seen("obs", row)])
            upcoming[row] += width
            seeds[row] = episode_seed(play.seed, upcoming[row])

    while tapes or min(upcoming) < play.episodes:
        if not tapes:  # at the start, and after episodes that were cut
            player.reset(list(seeds))
            for row in range(width):
                begin(row)
        for tap in taps:
            tap.was_reset = False
        player.step()
        actions, rewards, terminated, lengths = (to_numpy(frames[key]).copy() for key in _OUTCOMES)
        for row, tape in list(tapes.items()):
            tape.add(actions[row], rewards[row], seen("next_obs", row))
            is_over = lengths[row] or tape.age == play.max_steps
            if is_over or terminated[row]:  # an env may terminate and play on, as when it takes one life
                yield tape.take(bool(terminated[row]))
            if is_over:
                cut += not lengths[row]
                del tapes[row]
        for row in () if batch.reset_makes_new_envs else np.flatnonzero(lengths).tolist():
            begin(row)
    if cut:
        log.warning(f"{cut} of {play.episodes} episodes were truncated at recorder.max_steps={play.max_steps}.")


@dataclass
class _Tape:
    observations: list[Any]
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    age: int = 0

    def add(self, action: np.ndarray, reward: float, next_obs: Any) -> None:
        self.actions.append(action)
        self.rewards.append(reward)
        self.observations.append(next_obs)
        self.age += 1

    def take(self, terminated: bool) -> Episode:
        observations = map_leaves(lambda *rows: np.array(rows), *self.observations)
        episode = Episode(observations, np.array(self.actions), np.array(self.rewards), terminated)
        self.observations, self.actions, self.rewards = self.observations[-1:], [], []
        return episode


class _Tapping(Transform):
    """Puts a tap on each env. A simulator without preprocessing gets none, and its frames are raw."""

    def __init__(self) -> None:
        super().__init__()
        self.taps: list[_RawTap] = []

    def wrap(self, env: gym.Env, training: bool) -> gym.Env:
        self.taps.append(_RawTap(env))
        return self.taps[-1]


class _RawTap(gym.Wrapper):
    """Keeps copies of the latest observation, and of the latest before a reset, like the fields of a frame."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._space, self._parts = env.observation_space, list(parts_of(env.observation_space))
        self.obs = self.next_obs = None
        self.was_reset = False

    def reset(self, **options: Any) -> Any:
        self.was_reset = True
        return self._keep(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._keep(self.env.step(action))

    def _keep(self, result: Any) -> Any:
        self.obs = as_tree(arrange(self._space, (_copy(result[0], *part) for part in self._parts)))
        self.next_obs = self.next_obs if self.was_reset else self.obs
        return result


def _copy(obs: Any, place: Any, space: Any) -> Any:
    """A part that is no array, such as text, has a stand-in of zero in the raw space."""
    try:
        return as_array(read_part(obs, place)).reshape(space.shape).copy() if is_array(space) else 0
    except ValueError:
        raise RunError(f"{shown(place)} does not have the shape {space.shape} of the env's space.") from None
