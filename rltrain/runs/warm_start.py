"""Starts a new run from the networks and statistics of another."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.specs import Specs
from rltrain.core.tree import by_dotted_key, leaves
from rltrain.core.yaml_file import read_saved
from rltrain.envs import EnvFactory, Spaces
from rltrain.envs.observations import field_name
from rltrain.losses import Loss
from rltrain.models.noise import EpsilonGreedy
from rltrain.runs.checkpoints import Kind, find_checkpoint, frames_of, list_checkpoints
from rltrain.runs.storage import read_checkpoint
from rltrain.transforms import Transforms
from rltrain.transforms.transform import name_of

State = dict[str, Any]


class _MisfitError(Exception):
    """The saved policy cannot be this run's. The message says where they part."""


def take_weights(source: Path, kind: Kind, loss: Loss, envs: EnvFactory, config: Mapping[str, Any]) -> None:
    """From a run, or one checkpoint of it. The policy must fit, and any other network is taken if it does."""
    checkpoint = _find(source, kind)
    around, policy = checkpoint.resolve().parent, read_checkpoint(checkpoint, "policy")
    run = around.parent if around.name == "checkpoints" else None  # a checkpoint may have been copied on its own
    changes = _changed_settings(run, config, loss) if config else {}  # a trainer that was made in Python has none
    actor = _under("actor", policy["state"])
    try:
        _require_same_spaces(Spaces.from_data(policy["spaces"]), envs.spaces)
        if misfit := _misfit(actor, loss.actor, "actor"):
            raise _MisfitError(misfit)
        if "model.activation" in changes:
            raise _MisfitError("the same weights make another policy with another activation")
        statistics = _load_statistics(_under("transforms.members", policy["state"]), envs.transforms)
    except _MisfitError as misfit:
        differences = f" The runs differ in {', '.join(changes.values())}." if changes else ""
        raise InputError(f"trainer.init_from={source} does not fit this run: {misfit}.{differences}") from None
    whole = _nearest_whole(checkpoint, run)
    saved = read_checkpoint(whole, "training", mapped="learning")["learner"]["loss"] if whole else {}
    taken, left = _load_other_networks(saved, loss, with_targets=whole == checkpoint)
    loss.actor.load_state_dict(actor)  # last, since it may share an encoder with a critic from another moment
    for target, followed in loss.targets():
        if not any(target is getattr(loss, name) for name in taken):
            target.load_state_dict(followed.state_dict())

    borrowed = f" from {whole.name}" if whole and taken and whole != checkpoint else ""
    parts = ["actor", *(f"{name}'s statistics" for name in statistics), *(name + borrowed for name in taken)]
    log.info(f"Starting from {checkpoint}: {', '.join(parts)}. Optimisers, replay, schedules and counts are new.")
    for name, reason in left.items():
        log.warning(f"The {name} starts anew: {reason if whole else 'only a last checkpoint holds it'}.")
    if changes:
        log.warning(f"The weights fit, but were trained with other settings: {', '.join(changes.values())}.")
    _warn_of_random_start(loss.actor)


def _warn_of_random_start(actor: nn.Module) -> None:
    for noise in actor.modules():
        if isinstance(noise, EpsilonGreedy) and noise.epsilon > noise.final_epsilon:
            log.warning(
                f"Exploration starts anew too, so {noise.epsilon:.0%} of the first actions are random. "
                f"To act on what was learned, set loss.epsilon={noise.final_epsilon:g}."
            )


def _find(source: Path, kind: Kind) -> Path:
    if (source / "checkpoint.json").is_file():
        return source
    if kind == "last" and list_checkpoints(source, "best") and not list_checkpoints(source, "last"):
        raise InputError(f"trainer.init_from={source} has only a 'best' checkpoint. Set trainer.init_checkpoint=best.")
    if (source / "checkpoints").is_dir() or (source / "config.yaml").is_file():
        return find_checkpoint(source, kind, ("policy", "training") if kind == "last" else ("policy",))
    inside = sorted(source.glob("*/checkpoints"))
    hint = f"Did you mean {inside[-1].parent}?" if inside else "Give the folder that rltrain named at that run's start."
    raise InputError(f"trainer.init_from={source} is not the folder of a run or of a checkpoint. {hint}")


def _nearest_whole(checkpoint: Path, run: Path | None) -> Path | None:
    """A best checkpoint has no training state. A critic from near it serves far better than an untrained one."""
    if (checkpoint / "training.json").exists():
        return checkpoint
    others = list_checkpoints(run, "last") if run and re.fullmatch(r"best-\d+", checkpoint.name) else []
    return min(others, key=lambda other: abs(frames_of(other) - frames_of(checkpoint)), default=None)


def _changed_settings(run: Path | None, config: Mapping[str, Any], loss: Loss) -> dict[str, str]:
    """By key, a phrase for each difference in what gives the weights their meaning."""
    with suppress(OSError, yaml.YAMLError):
        if run and isinstance(theirs := read_saved(run / "config.yaml"), dict):
            there, here = _meaning(theirs, loss), _meaning(config, loss)
            changed = [key for key in here if key in there and there[key] != here[key]]
            return {key: f"{key} ({there[key]} there, {here[key]} here)" for key in changed}
    log.warning("The checkpoint comes without its run's config.yaml. Make sure that model.activation is as it was.")
    return {}


def _meaning(config: Mapping[str, Any], loss: Loss) -> dict[str, Any]:
    sections = {name: config.get(name) or {} for name in ("model", "memory", "transforms")}
    of_loss = "_target_", "alpha", *loss.built_from  # what SAC learns is a factor of alpha
    return {
        **{f"loss.{key}": value for key, value in config.get("loss", {}).items() if key in of_loss},
        "transforms": f"[{','.join(map(str, sections['transforms']))}]",
        **by_dotted_key(sections),
    }


def _require_same_spaces(there: Spaces, here: Spaces) -> None:
    if there.specs.action != here.specs.action:
        raise _MisfitError(f"the action space is {there.action} there and {here.action} here")
    if _fields(there.specs) != _fields(here.specs):
        raise _MisfitError(f"it observes {_describe(there.specs)} there, and {_describe(here.specs)} here")
    if there.action != here.action:
        log.warning(f"The policy's actions were scaled to {there.action}, and are now scaled to {here.action}.")


def _fields(specs: Specs) -> list[Any]:
    """In order, which is that of a network's inputs."""
    return list(leaves(specs.obs))


def _describe(specs: Specs) -> str:
    return ", ".join(
        f"{field_name(path)} ({field.kind} {list(field.counts or field.shape)})" for path, field in _fields(specs)
    )


def _load_statistics(saved: State, transforms: Transforms) -> list[str]:
    """The transforms that keep any are paired in order, so others may come and go."""
    places = dict.fromkeys(key.partition(".")[0] for key in saved)
    theirs, ours = [_under(place, saved) for place in places], [each for each in transforms if each.state_dict()]
    if len(theirs) != len(ours):
        raise _MisfitError(f"{len(theirs)} of its transforms keep statistics, and {len(ours)} here")
    for state, transform in zip(theirs, ours, strict=True):
        if misfit := _misfit(state, transform, name_of(transform)):
            raise _MisfitError(misfit)
        transform.load_state_dict(state)
    return [name_of(transform) for transform in ours]


def _load_other_networks(saved: State, loss: Loss, with_targets: bool) -> tuple[list[str], dict[str, str]]:
    """Returns the names of those that were taken, and why each of the others was not."""
    taken, left = [], {}
    targets = [target for target, _ in loss.targets()]
    for name, network in loss.named_children():
        is_target = any(network is target for target in targets)
        if network is loss.actor or not network.state_dict() or (is_target and not with_targets):
            continue
        if not (misfit := _misfit(state := _under(name, saved), network, name)):
            network.load_state_dict(state)
            taken.append(name)
        elif not is_target:  # which follows its network either way
            left[name] = misfit
    for name, parameter in _learned_scalars(loss):
        if name in saved and saved[name].shape == parameter.shape:
            parameter.detach().copy_(saved[name])
            taken.append(name)
    return taken, left


def _learned_scalars(loss: Loss) -> Iterator[tuple[str, nn.Parameter]]:
    """Such as SAC's temperature, unless this run's config fixes it."""
    trained = {parameter for objective in loss.objectives() for parameter in objective.parameters()}
    return ((name, parameter) for name, parameter in loss.named_parameters(recurse=False) if parameter in trained)


def _misfit(saved: State, module: nn.Module, name: str) -> str | None:
    there, here = _shapes(saved), _shapes(module.state_dict())
    for key in here | there:
        if there.get(key) != here.get(key):
            return f"{name}.{key} is {there.get(key, 'absent')} there and {here.get(key, 'absent')} here"
    return None


def _shapes(state: State) -> dict[str, str]:
    return {key: str(list(value.shape)) if isinstance(value, Tensor) else "kept" for key, value in state.items()}


def _under(prefix: str, state: State) -> State:
    return {key.removeprefix(f"{prefix}."): value for key, value in state.items() if key.startswith(f"{prefix}.")}
