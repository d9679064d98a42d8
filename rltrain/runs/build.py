"""From a checked config to objects."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from rltrain.collectors import make_collector
from rltrain.core.console import log
from rltrain.core.conversion import convert_arguments
from rltrain.core.devices import allowed_cpus
from rltrain.core.errors import InputError
from rltrain.core.imports import locate
from rltrain.core.isolation import HOOKS, standard_switches
from rltrain.core.seeding import derive_seed, seed_globals
from rltrain.core.specs import Specs
from rltrain.distributed.ranks import ALONE, Ranks
from rltrain.envs import EnvFactory, make_env
from rltrain.hooks.recorder import Recorder
from rltrain.loggers import Logger
from rltrain.losses import Loss
from rltrain.models import has_images
from rltrain.models.precision import set_precision
from rltrain.replay import make_replay_buffer
from rltrain.runs.assembly import make_trainer
from rltrain.runs.ranks import choose_device
from rltrain.runtime import Runtime, set_threads
from rltrain.trainer import Hook, Trainer
from rltrain.transforms import Transform

T = TypeVar("T")
Config = Mapping[str, Any]


@standard_switches()
def build_trainer(config: Config, folder: Path, ranks: Ranks = ALONE) -> Trainer:
    """Everything that a run needs. Nothing is written yet, so a mistake found here leaves no trace."""
    seed, device = config["seed"], choose_device(config["device"], ranks)
    seed_globals(seed)
    runtime = Runtime(config["runtime"], device)
    loggers = build_all(config["logger"], "logger", Logger)
    envs = build_envs(config)
    envs.batches = ranks.count
    choose_threads(config, envs, runtime)
    loss = build_loss(config, envs.specs).to(device)
    set_precision(loss, config.get("precision", "float32"))
    if not ranks.is_first:  # the same first weights, but experience of its own
        seed_globals(seed := derive_seed(seed, "rank", ranks.rank))
    replay_buffer = config["replay_buffer"] and make_replay_buffer(envs, seed=seed, **config["replay_buffer"])
    sampler = config["trainer"].get("sampler")
    with HOOKS:
        hooks = build_all(config["trainer"]["hooks"], "trainer.hooks", Hook)
    with ExitStack() as on_failure:
        collector = make_collector(envs, loss.actor, seed=seed, runtime=runtime, **config["collector"])
        on_failure.callback(collector.close)
        trainer = make_trainer(
            collector,
            loss,
            **{**config["trainer"], "hooks": hooks, "sampler": sampler and _bind(sampler, "trainer.sampler")},
            replay_buffer=replay_buffer,
            recorder=Recorder(seed=seed, **config["recorder"]),
            loggers=loggers,
            folder=folder,
            config=config,
            seed=seed,
            ranks=ranks,
        )
        on_failure.pop_all()
    return trainer


def choose_threads(config: Config, envs: EnvFactory, runtime: Runtime) -> None:
    """torch's own threads change its sums and crawl on a busy machine, so it gets several only when asked to."""
    threads = config["threads"]
    set_threads(threads)
    convolves = has_images(envs.specs)
    torch_does_the_work = convolves or runtime.name != "native"
    torch.set_num_threads(threads if threads != "auto" and torch_does_the_work else 1)
    if convolves and threads == "auto" and allowed_cpus() > 1 and runtime.name == "native":
        log.info(f"Convolutions run on one thread. If the machine is free, threads={allowed_cpus()} is faster.")


def build_envs(config: Config) -> EnvFactory:
    return make_env(**copy.deepcopy(config["env"]), transforms=build_transforms(config))


def build_transforms(config: Config) -> list[Transform]:
    return build_all(config["transforms"], "transforms", Transform)


def build_loss(config: Config, specs: Specs) -> Loss:
    return _build(config["loss"], "loss", Loss, specs, _bind(config["model"], "model"))


def build_all(entries: Config, key: str, kind: Any) -> list[Any]:
    return [_build(entry, f"{key}.{name}", kind) for name, entry in entries.items()]


def _bind(section: Config, key: str) -> partial[Any]:
    settings = copy.deepcopy(dict(section))  # a hook may use up a list, and the config is saved with each checkpoint
    target = locate(settings.pop("_target_"))
    return partial(target, **convert_arguments(target, settings, f"{key}."))


def _build(section: Config, key: str, kind: type[T], *arguments: Any) -> T:
    made = _bind(section, key)(*arguments)
    if not isinstance(made, kind):
        raise InputError(f"{key}._target_={section['_target_']} made a {type(made).__name__}, not a {kind.__name__}.")
    return made
