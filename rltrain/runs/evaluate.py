"""Plays a saved policy, on the Recorder's env or on another."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.settings import Count, Whole, check_settings, check_value, checked, parameters_of, suggest_key
from rltrain.core.tree import ABSENT, keys_of, value_at
from rltrain.envs import EnvFactory
from rltrain.envs.held_out import errors_naming, lay_over, make_held_out, read_changes
from rltrain.hooks.evaluation import evaluate, film
from rltrain.hooks.matches import Match, Side, as_scored, require_same_game, require_two_players
from rltrain.hooks.recorder import Recorder
from rltrain.hooks.tags import info_for
from rltrain.hooks.watching import watch
from rltrain.models import Policy
from rltrain.runs.check import config_root
from rltrain.runs.checkpoints import Kind
from rltrain.runs.folder import in_launch_dir, read_config
from rltrain.runs.objects import (
    FOR_ACTING,
    FOR_PLAYING,
    by_keys,
    open_config,
    saying_how_to_find_code,
    set_value,
    with_objects,
)
from rltrain.runs.policy import Saved, read_saved_policy

Changes = Mapping[str, Any]  # values by dotted key

_PLAYING = ("episodes", "max_steps", "stochastic", "metric")  # of the Recorder's settings
_HONOURED = (
    "env",
    "recorder.env",
    *(f"recorder.{key}" for key in _PLAYING),
    "transforms",
    "seed",
    "runtime",
    "launch_dir",
)


class Play(NamedTuple):
    """A saved policy, the envs for it, and how it is to be played."""

    policy: Policy
    envs: EnvFactory
    env_settings: dict[str, Any]
    episodes: int
    max_steps: int
    seed: int
    eager: bool
    exploring_at: int | None


@checked
def evaluate_run(
    run: Path,
    changes: Changes | None = None,
    *,
    checkpoint: Kind = "last",
    episodes: Count | None = None,
    seed: Whole | None = None,
    stochastic: bool | None = None,
    render: bool = False,
    video: Path | None = None,
    opponent: str | Path | None = None,
) -> dict[str, Any]:
    """Play a saved policy, by default as the run's Recorder does. Nothing in ``run`` is written.

    The values of ``changes`` may be any objects. Those under ``env`` win over both ``env`` and ``recorder.env``.
    ``opponent`` is another run's folder, or the string "random".
    """
    other = None if opponent in (None, "random") else _read_opponent(Path(str(opponent)), checkpoint)
    with open_play(run, changes, checkpoint, episodes, seed, stochastic) as play:
        policy, envs, how = _playing(play, opponent, other), play.envs, (play.max_steps, play.seed, play.eager)
        if video:  # first, so that an env that cannot render is refused at once
            film(policy, envs, video, *how, exploring_at=play.exploring_at, episodes=play.episodes)
        if render:
            watch(policy, envs, play.episodes, *how, play.exploring_at)
        result = evaluate(policy, envs, play.episodes, *how, exploring_at=play.exploring_at)
    returns = result["returns"]
    if other and play.exploring_at is None and len(returns) > 2 and returns[2:] == returns[:-2]:
        log.warning(
            "Each seat always had the same result. In a game without chance, two deterministic policies play the same "
            "two games over and over. To vary them, add --stochastic."
        )
    return result


def _read_opponent(run: Path, checkpoint: Kind) -> Saved:
    with open_config(run := run.expanduser().resolve(), {}, FOR_ACTING) as config:
        return read_saved_policy(run, config, checkpoint)


def _playing(play: Play, opponent: str | Path | None, other: Saved | None) -> Policy:
    own = Side(play.policy, play.envs.spaces, play.exploring_at)
    if opponent is None:
        return as_scored(own)
    require_two_players(own.spaces)
    if other is None:
        return Match(own, None)
    require_same_game(own.spaces, other.spaces, opponent)
    return Match(own, Side(other.policy, other.spaces, None if play.exploring_at is None else other.frames))


@contextmanager
def open_play(
    run: Path,
    changes: Changes | None,
    checkpoint: Kind,
    episodes: int | None,
    seed: int | None,
    stochastic: bool | None,
) -> Iterator[Play]:
    """What is None is as the run's Recorder has it. Inside, the current folder is the one that the env expects."""
    run = run.resolve()
    saved, here, changes = read_config(run), Path.cwd(), by_keys(changes or {})
    _refuse_idle_changes(changes, saved)
    changes, given = _parted(_with_launch_dir(changes, saved))
    with in_launch_dir(changes), ExitStack() as stack:
        config = with_objects(_without_replaced_objects(saved, changes, given), changes, FOR_PLAYING)
        with saying_how_to_find_code({key: config.get(key) for key in FOR_ACTING}):
            policy, spaces, frames, _ = read_saved_policy(run, config, checkpoint)
        own_seed = {"seed": check_value(config["seed"], Whole, "seed")}
        recorder = Recorder(**own_seed | check_settings(Recorder, config["recorder"], "recorder."))
        settings, layers = config["env"], [recorder.env, given]
        if not isinstance(given.get("id", ""), str):  # the caller's own code expects the caller's folder
            settings, layers[0] = _with_paths_from(Path.cwd(), [settings, recorder.env])
            stack.enter_context(chdir(here))
        played = lay_over(settings, *layers)
        naming = errors_naming("recorder.env") if recorder.env and not given else nullcontext()
        with saying_how_to_find_code({"env": played}), naming:
            more_info = info_for(recorder.metric, played.get("log_info"))[1]
            envs = make_held_out(settings, [*layers, more_info], policy.transforms, spaces)
        runtime = check_value(config["runtime"], parameters_of(config_root)[0]["runtime"].annotation, "runtime")
        explores = recorder.stochastic if stochastic is None else stochastic
        exploring_at = frames if explores else None
        episodes = episodes or recorder.episodes or 10
        how = recorder.max_steps, recorder.seed if seed is None else seed, runtime == "eager"
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # one observation at a time leaves nothing to share
        yield Play(policy, envs, played, episodes, *how, exploring_at)


def _refuse_idle_changes(changes: Changes, saved: Changes) -> None:
    """The policy is trained, so beside how it is played only the places of its code and its objects can change."""
    for key, value in changes.items():
        is_code = (
            key.endswith("._target_")
            or ".py:" in str(value)
            or not isinstance(value, str | int | float | list | dict | None)
        )
        if (is_code and key.partition(".")[0] in FOR_ACTING) or f"{key}.".startswith(tuple(f"{k}." for k in _HONOURED)):
            continue
        hint = "" if key in keys_of(saved) else f"{suggest_key(key, keys_of(saved) | set(_HONOURED))} "
        raise InputError(
            f"{key} has no effect on an evaluation. {hint * hint.startswith('Did')}It takes changes to "
            f"{', '.join(_HONOURED)} and the _target_ of the policy's own code."
        )


def _with_launch_dir(changes: Changes, saved: Changes) -> dict[str, Any]:
    """The env is played in the run's launch folder, while a path that is typed now starts from the current one."""
    launch_dir = Path(str(changes.get("launch_dir", saved["launch_dir"]))).resolve()
    if "launch_dir" in changes and not launch_dir.is_dir():
        raise InputError(f"launch_dir={launch_dir} is not a folder. Give the one that holds the run's own files.")
    anchored = changes if launch_dir == Path.cwd() else _with_paths_from(Path.cwd(), dict(changes))
    return {**anchored, "launch_dir": str(launch_dir)}


def _with_paths_from(folder: Path, value: Any) -> Any:
    """Makes absolute what names something in ``folder``. A plain word may be anything, so it needs a dot or a slash."""
    if type(value) is dict:
        return {key: _with_paths_from(folder, each) for key, each in value.items()}
    if type(value) is list:
        return [_with_paths_from(folder, each) for each in value]
    if isinstance(value, Path):
        return folder / value
    if isinstance(value, str) and re.search(r"\w.*[./]|[./].*\w", value):
        file = value.rpartition(":")[0] if ".py:" in value else value
        return os.path.join(folder, value) if os.path.exists(folder / file) else value  # noqa: PTH110, PTH118
    return value


def _parted(changes: Changes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The changes to other sections, and those to ``env`` as a section of their own."""
    others, nested = dict(changes), dict[str, Any]()
    for key in (key for key in changes if key.partition(".")[0] == "env"):
        set_value(nested, key, others.pop(key))
    return others, read_changes(nested.get("env"), "env")


def _without_replaced_objects(saved: Changes, changes: Changes, given: Changes) -> dict[str, Any]:
    """An object of the env that a later layer replaces is neither imported nor asked for."""
    held_out = read_changes(with_objects(saved, changes, needed=())["recorder"].get("env"))

    def is_replaced(key: str) -> bool:
        section, found, inside = f"{key}.".partition("env.")
        layers = {"": [held_out, given], "recorder.": [given]}.get(section, []) if found else []
        return any(_replaces(layer, inside.rstrip(".") or "id") for layer in layers)

    return {**saved, "objects": {key: kind for key, kind in saved.get("objects", {}).items() if not is_replaced(key)}}


def _replaces(layer: Changes, key: str) -> bool:
    if key.startswith("kwargs.") and not isinstance(env := layer.get("id", ""), str | list):
        parameters, takes_any = parameters_of(env) if callable(env) else ({}, False)
        if key.split(".")[1] not in parameters and not takes_any:
            return True
    return value_at(layer, key) is not ABSENT
