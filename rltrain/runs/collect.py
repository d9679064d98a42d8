"""Makes a dataset from a run: by playing its policy, or from its replay buffer."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.imports import import_source
from rltrain.core.seeding import derive_seed
from rltrain.core.settings import Count, Whole, checked
from rltrain.core.tree import leaf_at, leaves, map_leaves
from rltrain.datasets import Episode
from rltrain.datasets.episode import as_tree
from rltrain.datasets.formats.minari_writer import require_unused, write_minari
from rltrain.envs.backends import register_family
from rltrain.envs.preprocessing import PreprocessedSpaces, Preprocessor
from rltrain.runs.build import build_transforms
from rltrain.runs.checkpoints import Kind, find_checkpoint
from rltrain.runs.collect_play import played_episodes, played_space
from rltrain.runs.collect_replay import replayed_episodes
from rltrain.runs.evaluate import Changes, open_play
from rltrain.runs.folder import read_config
from rltrain.runs.objects import open_config
from rltrain.runs.storage import read_checkpoint
from rltrain.transforms.arrays import arrange, parts_of

_REPORT_PERIOD = 5.0  # seconds


@checked
def collect_run(
    run: Path,
    output: Path,
    changes: Changes | None = None,
    *,
    checkpoint: Kind = "last",
    episodes: Count | None = None,
    seed: Whole | None = None,
    stochastic: bool | None = None,
    replay: bool = False,
) -> dict[str, Any]:
    """Write a Minari dataset into the folder ``output``. Nothing in ``run`` is written."""
    run, output = run.resolve(), output.resolve()
    require_unused(output)
    if replay:
        given = {"--seed": seed is not None, "--stochastic": stochastic, "--checkpoint best": checkpoint == "best"}
        for name in (*(name for name, is_given in given.items() if is_given), *(changes or ())):
            raise InputError(f"{name} has no effect with --replay, which plays nothing. Leave out one of the two.")
        return _collect_replay(run, output, episodes)
    with open_play(run, changes, checkpoint, episodes, seed, stochastic) as play:
        _require_one_agent(play.envs.spaces)
        if seed is None:  # or a run that learns from the data would be evaluated on the very same starts
            play = play._replace(seed=derive_seed(play.seed, "dataset"))
        spaces, how = play.envs.spaces, "deterministic" if play.exploring_at is None else "stochastic"
        with closing(played_episodes(play)) as played:
            source = f"the {how} policy of the {checkpoint} checkpoint of {run.name}"
            return _write(output, played, played_space(spaces), spaces, play.env_settings, source)


def _collect_replay(run: Path, output: Path, latest: int | None) -> dict[str, Any]:
    config, folder = read_config(run), find_checkpoint(run, "last", ("policy", "training"))
    spaces = PreprocessedSpaces.from_data(read_checkpoint(folder, "policy")["spaces"])
    _require_one_agent(spaces)
    episodes = replayed_episodes(folder, spaces, latest)
    if spaces.steps and _shapes(spaces.raw) == _shapes(spaces.observation):
        _refuse_a_second_preprocessing(run, spaces, first := next(episodes))
        episodes = chain([first], episodes)
    return _write(output, episodes, spaces.observation, spaces, config["env"], f"the replay buffer of {run.name}")


def _require_one_agent(spaces: PreprocessedSpaces) -> None:
    if spaces.lineup:
        raise InputError("rltrain collect is not supported with several agents: a dataset holds one agent's episodes.")


def _shapes(space: gym.Space) -> dict[Any, Any]:
    return {place: part.shape for place, part in parts_of(space)}


def _refuse_a_second_preprocessing(run: Path, spaces: PreprocessedSpaces, episode: Episode) -> None:
    """A run would take these observations for raw ones, which is harmless only if preprocessing leaves them alone."""
    with open_config(run, {}, ("transforms",)) as config:
        preprocess = Preprocessor(spaces, build_transforms(config))
    for step in range(len(episode.rewards)):
        stored = map_leaves(lambda rows, step=step: rows[step], episode.observations)
        parts = (leaf_at(stored, tuple(map(str, place))).astype(part.dtype) for place, part in parts_of(spaces.raw))
        again = as_tree(preprocess(arrange(spaces.raw, parts)))
        if not all(np.array_equal(values, leaf_at(again, path)) for path, values in leaves(stored)):
            raise InputError(
                f"The replay buffer of {run} holds observations after {', '.join(spaces.steps)}. They have the shape "
                "of raw ones, so a run on them would preprocess them twice. Leave out --replay to play the policy."
            )


def _write(
    output: Path,
    episodes: Iterator[Episode],
    observation_space: gym.Space,
    spaces: PreprocessedSpaces,
    env_settings: Mapping[str, Any],
    source: str,
) -> dict[str, Any]:
    returns, lengths = list[float](), list[int]()

    def in_the_envs_units() -> Iterator[Episode]:
        due = perf_counter() + _REPORT_PERIOD
        for episode in episodes:
            parts = (np.asarray(part.decode(episode.actions)) for part in spaces.decode_actions.parts)
            yield replace(episode, actions=arrange(spaces.action, parts))
            returns.append(float(episode.rewards.sum(dtype=np.float64)))
            lengths.append(len(episode.rewards))
            if perf_counter() > due:
                log.info(f"{len(returns):,} episodes, {sum(lengths):,} frames")
                due = perf_counter() + _REPORT_PERIOD

    is_plain = not spaces.env_changes and (not spaces.steps or observation_space is spaces.raw)
    spec = _registered_spec(env_settings) if is_plain else None
    description = f"Collected by rltrain from {source}."
    write_minari(output, in_the_envs_units(), observation_space, spaces.action, spec, description)
    counts = {"folder": output, "episodes": len(returns), "frames": sum(lengths)}
    return counts | {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns)), "returns": returns}


def _registered_spec(env: Mapping[str, Any]) -> EnvSpec | None:
    """The spec from which Gymnasium makes the env of these settings, if there is one that JSON can hold."""
    if not isinstance(env["id"], str) or env.get("tasks") or env.get("backend") not in ("auto", "gymnasium", "tensor"):
        return None
    module, _, name = env["id"].rpartition(":")
    with suppress(InputError, KeyError, TypeError, ValueError):
        if module:  # a replay buffer is read without making the env, which would have registered it
            import_source(module)
        register_family(name)
        spec = gym.registry[name]
        limit = env.get("max_episode_steps") or spec.max_episode_steps
        spec = replace(spec, kwargs=spec.kwargs | dict(env.get("kwargs") or {}), max_episode_steps=limit)
        return EnvSpec.from_json(spec.to_json())
    return None
