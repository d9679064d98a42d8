"""The commands' work, from Python."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rltrain.config.compose import Settings, as_overrides, compose_run
from rltrain.config.overrides import apply_overrides, as_changes
from rltrain.core.console import console_logging
from rltrain.core.settings import checked
from rltrain.datasets.dataset import given_settings
from rltrain.runs.collect import collect_run
from rltrain.runs.evaluate import evaluate_run
from rltrain.runs.folder import read_config
from rltrain.runs.objects import by_keys, given_objects, set_value
from rltrain.runs.run import Result, Run
from rltrain.runs.video_file import check_video_file
from rltrain.trainer import Hook, Trainer

Hooks = Sequence[Hook | Callable[[Trainer], object]]


@checked
def train(
    overrides: Settings = (),
    *,
    env: Any = None,
    network: Callable[..., Any] | None = None,
    hooks: Hooks = (),
    dataset: Any = None,
    folder: str | Path | None = None,
) -> Result:
    """Train as the ``rltrain`` command does, and return the summary and the run's folder.

    ``overrides`` is a dict of settings, with dotted keys or nested, or a list of the command's arguments.
    ``env`` is anything that ``make_env`` takes: a name, a class, a factory, an instance or a vector env.
    ``network`` is called with ``(in_features, out_features)`` for the actor and for each critic.
    A function in ``hooks`` is called with the trainer after each iteration.
    ``dataset`` is a ``Dataset``, any iterable of episodes or a dict of arrays.
    ``folder`` is where the run goes, by default a new one under ``outputs``.
    """
    arguments, objects = as_overrides(overrides)
    more_arguments, more_objects = as_overrides(_objects(env, network, hooks, dataset))
    with console_logging():
        config, default_folder = compose_run([*arguments, *more_arguments])
        for key, value in (objects | more_objects).items():
            set_value(config, key, value)
        return Run(Path(folder or default_folder).expanduser().resolve()).start(config, Path.cwd())


@checked
def resume(
    run: str | Path,
    overrides: Settings = (),
    *,
    env: Any = None,
    network: Callable[..., Any] | None = None,
    hooks: Hooks = (),
    dataset: Any = None,
) -> Result:
    """Continue a run from its last checkpoint, as ``rltrain resume`` does, and return the summary and the folder.

    ``overrides`` may raise ``trainer.total_frames``, and change ``loss.lr``, evaluation, logging and the device.
    Give ``env``, ``network``, ``hooks`` and ``dataset`` again where the run could not save them by name.
    """
    folder = Path(run).expanduser().resolve()
    arguments, objects = as_overrides(overrides)
    arguments = [argument for argument in arguments if argument.partition("=")[0].lstrip("+") not in objects]
    with console_logging():
        wanted = apply_overrides(read_config(folder), arguments)
        return Run(folder).resume(wanted, objects=objects | _objects(env, network, hooks, dataset), overrides=arguments)


@checked
def evaluate(
    run: str | Path,
    overrides: Settings = (),
    *,
    env: Any = None,
    network: Callable[..., Any] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    checkpoint: Literal["last", "best"] = "last",
    stochastic: bool | None = None,
    render: bool = False,
    video: str | Path | None = None,
    opponent: str | Path | None = None,
) -> dict[str, Any]:
    """Play a run's saved policy, as ``rltrain eval`` does, and return ``return_mean``, ``return_std``, ``returns``,
    ``length_mean`` and what ``env.log_info`` or ``recorder.metric`` asks for. The run's folder is only read.

    ``overrides`` change the env, as in ``{"env.kwargs.prices": "test.csv"}``, and ``env`` is another one with the same
    spaces. Without them it plays the env of the run's Recorder, whose ``episodes``, ``seed`` and ``stochastic`` are
    the defaults too. ``render`` shows the episodes live, and ``video`` names an .mp4 or .gif file for the first.
    Give ``env`` and ``network`` again where the run could not save them by name.

    In a game of two players, ``opponent`` is another run's folder, or "random", which is the default after self-play.
    The returns are then those of the policy's own seat, beside ``win_rate``, ``draw_rate`` and ``loss_rate``.
    """
    changes = _changes(overrides, env, network)
    with console_logging():
        return evaluate_run(
            Path(run).expanduser(),
            changes,
            checkpoint=checkpoint,
            episodes=episodes,
            seed=seed,
            stochastic=stochastic,
            render=render,
            video=None if video is None else check_video_file(Path(video), "video"),
            opponent=opponent,
        )


@checked
def collect(
    run: str | Path,
    overrides: Settings = (),
    *,
    output: str | Path,
    env: Any = None,
    network: Callable[..., Any] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    checkpoint: Literal["last", "best"] = "last",
    stochastic: bool | None = None,
    replay: bool = False,
) -> dict[str, Any]:
    """Write a Minari dataset into the new folder ``output``, as ``rltrain collect`` does, and return its ``folder``,
    ``episodes``, ``frames``, ``return_mean``, ``return_std`` and ``returns``. The run's folder is only read.

    It plays the run's policy, with the arguments of ``evaluate``. Without a ``seed`` the episodes are others than those
    of an evaluation. With ``replay`` it reads the last checkpoint's replay buffer, or its latest ``episodes``.
    """
    changes = _changes(overrides, env, network)
    with console_logging():
        return collect_run(
            Path(run).expanduser(),
            Path(output).expanduser(),
            changes,
            checkpoint=checkpoint,
            episodes=episodes,
            seed=seed,
            stochastic=stochastic,
            replay=replay,
        )


def _changes(overrides: Settings, env: Any, network: Any) -> dict[str, Any]:
    changes = overrides if isinstance(overrides, Mapping) else as_changes(as_overrides(overrides)[0])
    return by_keys(changes) | given_objects(env, network)


def _objects(env: Any, network: Any, hooks: Hooks, dataset: Any) -> dict[str, Any]:
    return given_objects(env, network, hooks) | ({} if dataset is None else dict(given_settings(dataset)))
