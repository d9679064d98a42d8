"""Gives a trainer that is put together in Python the same folder as a run of the command."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, ParamSpec

from rltrain.collectors import make_collector
from rltrain.core.console import explain, log
from rltrain.core.errors import InputError
from rltrain.core.origins import arguments_now, has_its_layers, origin_of, unbound
from rltrain.core.scoring import budget_key
from rltrain.core.settings import checked, parameters_of
from rltrain.core.specs import Specs
from rltrain.datasets.dataset import as_dataset
from rltrain.envs import make_env
from rltrain.hooks.recorder import Recorder
from rltrain.losses import Loss
from rltrain.replay import make_replay_buffer
from rltrain.runs.assembly import NOT_SETTINGS, assemble_trainer
from rltrain.runs.folder import locked, read_config
from rltrain.runs.objects import as_saved, by_label
from rltrain.runs.record import describe_start, open_train_log, recorded
from rltrain.trainer import Hook, Trainer
from rltrain.trainer.optimizers import check_optimizer

P = ParamSpec("P")
Arguments = Mapping[str, Any]  # of make_trainer


def _with_record(assemble: Callable[P, Trainer]) -> Callable[P, Trainer]:
    @functools.wraps(assemble, assigned=("__doc__", "__annotations__"))
    def make_trainer(*args: P.args, **kwargs: P.kwargs) -> Trainer:
        call = inspect.signature(assemble).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        envs = given["collector"].envs if given["collector"] is not None else given["envs"]
        if given["folder"] is None or envs is None:
            return assemble(*args, **kwargs)
        if given["dataset"] is not None:  # once, since it may be an iterator
            given["dataset"] = as_dataset(given["dataset"])
        given, config = dict(given), as_saved(_config_of(given, envs), envs.id)
        call.arguments["config"] = config
        trainer = assemble(*call.args, **call.kwargs)
        trainer.changes.count_all()  # the user may have set some by hand since the parts were made
        trainer.around_training = functools.partial(_keeping_record, config, given, list(trainer.hooks))
        return trainer

    make_trainer.__qualname__ = "make_trainer"
    return checked(make_trainer)


make_trainer = _with_record(assemble_trainer)


def _config_of(given: Arguments, envs: Any) -> dict[str, Any]:
    """The config that makes these arguments of ``make_trainer``. Parts that no maker made stay objects in it."""
    env = _settings_of(envs, make_env) or {"id": envs}
    env["id"], keywords = unbound(env["id"])
    env["kwargs"] = {**keywords, **(env.get("kwargs") or {})}
    env.pop("transforms", None)
    agents = env.pop("agents", None)
    env["id"] = env["id"] if envs.is_playable else None
    trainer = {key: value for key, value in given.items() if key not in NOT_SETTINGS}
    trainer["total_frames"] = trainer["total_updates"] or trainer["total_frames"]
    trainer["hooks"] = by_label(given["hooks"])
    sections = {}
    for name, maker in ("collector", make_collector), ("replay_buffer", make_replay_buffer), ("recorder", Recorder):
        sections[name] = _settings_of(given[name], maker, without=("envs", "actor", "runtime"))
        if given[name] is not None and sections[name] is None:
            trainer[name] = given[name]
        elif given[name] is not None and sections[name]["seed"] == given["seed"]:
            del sections[name]["seed"]
    if sections["recorder"]:
        sections["recorder"]["env"] = given["recorder"].env or None
    if sections["collector"]:
        sections["collector"]["frames_per_batch"] = given["collector"].frames_per_batch
    return {
        "name": f"{given['loss'].title.lower()}_{envs.id}",
        "seed": given["seed"],
        "device": "auto",
        "runtime": "auto",
        "threads": "auto",
        "env": env,
        "transforms": by_label(envs.transforms.given, lowercase=True),
        **_loss_sections(given["loss"]),
        **({"agents": dict(agents)} if agents else {}),
        "dataset": given["dataset"] and given["dataset"].section(),
        "optimizer": check_optimizer(given["optimizer"]),
        **sections,
        "recorder": sections["recorder"] or _defaults_of(Recorder) | {"episodes": 0, "interval": 0},
        "trainer": trainer | ({"sampler": given["sampler"]} if given["sampler"] else {}),
        "logger": by_label(given["loggers"], lowercase=True),
        **({"user_config": dict(given["config"])} if given["config"] else {}),
        **({"ranks": count} if (count := given["ranks"].count) > 1 else {}),
        "launch_dir": str(Path.cwd()),
    }


def _settings_of(part: Any, maker: Callable[..., Any], without: tuple[str, ...] = ()) -> Any:
    if (origin := origin_of(part)) is None or origin.target is not maker:
        return None
    settings = dict.fromkeys(parameters_of(maker)[0]) | _defaults_of(maker) | (arguments_now(part) or origin.arguments)
    return {key: value for key, value in settings.items() if key not in without}


def _defaults_of(target: Callable[..., Any]) -> dict[str, Any]:
    """Those that are plain values. They are written out, as the command does, so that reports can compare runs."""
    defaults = {name: parameter.default for name, parameter in parameters_of(target)[0].items()}
    return {
        name: [] if value == () else value
        for name, value in defaults.items()
        if isinstance(value, int | float | str | None) or (isinstance(value, tuple) and not value)
    }


def _loss_sections(loss: Loss) -> dict[str, Any]:
    origin = origin_of(loss)
    specs, *others = list(parameters_of(origin.target)[0] if origin else ()) or [""]
    if not origin or not isinstance(origin.arguments.get(specs), Specs) or not has_its_layers(loss):
        return {"loss": {"_target_": loss}, "model": None}  # it was given its networks, or a layer was replaced
    settings = _defaults_of(origin.target) | origin.arguments
    settings = {key: value for key, value in settings.items() if key != specs and (key != "seed" or key in others)}
    # A subclass stands for the maker that is derived from it.
    target = type(loss) if origin.target.__qualname__ == type(loss).__qualname__ else origin.target
    network, keywords = unbound(settings.pop(others[0], None) if others else None)
    if not loss.targets():  # a config refuses them
        settings = {key: value for key, value in settings.items() if key not in ("tau", "target_interval")}
    sections = {"loss": {"_target_": target, **settings}, "model": network and {"_target_": network, **keywords}}
    if memory := origin.arguments[specs].memory:
        own = {key: value for key, value in vars(memory).items() if key != "cell"}
        sections["memory"] = {"_target_": memory.cell.func, **own, **memory.cell.keywords}
    return sections


@contextmanager
def _keeping_record(config: dict[str, Any], given: Arguments, hooks: list[Hook], trainer: Trainer) -> Iterator[None]:
    """Checkpoints hold ``config`` itself. ``hooks`` are those that the trainer was made with."""
    folder = trainer.folder
    assert folder is not None
    if not trainer.frames:  # the parts may have been changed since the trainer was made
        added = [hook for hook in trainer.hooks if not any(hook is known for known in hooks)]
        config.clear()
        config |= as_saved(_config_of({**given, "hooks": [*given["hooks"], *added]}, trainer.envs), trainer.envs.id)
        config |= {"device": str(trainer.learner.device), "runtime": trainer.runtime.name}
    config["trainer"] |= {"total_frames": trainer.total_frames, budget_key(config["trainer"]): trainer.total_frames}
    if not trainer.ranks.is_first:
        yield
        return
    if foreign := _files_of_another_program(folder):
        log.warning(f"{folder} has a {foreign} of its own, so eval, resume and load_policy cannot open this run.")
        yield
        return
    with locked(folder), closing(open_train_log(folder)) as file:

        def copy(record: logging.LogRecord) -> bool:  # as a filter, it leaves the caller's own logging as it is
            file.handle(record)
            return True

        def note(level: str, text: str) -> None:
            copy(logging.makeLogRecord({"levelname": level, "msg": text}))

        note("INFO", describe_start(trainer, config["seed"]))
        log.addFilter(copy)
        try:
            with recorded(trainer, config):
                yield
        except BaseException as error:
            note("ERROR", f"The run did not finish. {explain(error)}")
            raise
        finally:
            log.removeFilter(copy)


def _files_of_another_program(folder: Path) -> str:
    try:
        read_config(folder)
    except InputError:
        return " and a ".join(name for name in ("config.yaml", "summary.json") if (folder / name).exists())
    return ""
