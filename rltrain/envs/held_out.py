"""Envs for a policy that was trained on others: their settings, laid over the training envs', and their making."""

import copy
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from rltrain.core.console import log
from rltrain.core.errors import InputError, suggest
from rltrain.core.origins import unbound
from rltrain.core.seeding import separate_randomness
from rltrain.core.settings import check_settings, parameters_of
from rltrain.envs.actions import encode_actions
from rltrain.envs.factory import EnvFactory, make_env
from rltrain.envs.preprocessing import PreprocessedSpaces
from rltrain.envs.spaces import Spaces
from rltrain.transforms import Transforms
from rltrain.transforms.arrays import parts_of

Settings = Mapping[str, Any]  # arguments of make_env


def read_changes(env: Any, section: str = "recorder.env") -> dict[str, Any]:
    """Changes to an env's settings, with their keys checked. Anything but a mapping of them is another ``id``."""
    if isinstance(env, EnvFactory):
        raise InputError(f"{section} takes what differs from the training envs, such as {{'kwargs': {{'level': 2}}}}.")
    changes = {} if env is None else dict(env) if isinstance(env, Mapping) else {"id": env}
    known = parameters_of(make_env)[0].keys() - {"transforms", "agents"}
    for key in changes.keys() - known:
        near = suggest(key, known).replace("mean '", f"mean '{section}.")
        hint = near if near.startswith("Did") else f"For an argument of the env, write {section}.kwargs.{key}."
        raise InputError(f"{section}.{key} is not a setting of an env. {hint}")
    maker, keywords = unbound(changes.get("id"))  # they are given anew, and so win over the training env's arguments
    return changes | {"id": maker, "kwargs": {**keywords, **(changes.get("kwargs") or {})}} if keywords else changes


def lay_over(settings: Settings, *layers: Settings) -> dict[str, Any]:
    """A new ``id`` or argument holds for every task, also for one that had its own."""
    merged = dict(settings)
    for changes in filter(None, layers):
        common = {key: changes[key] for key in ("id", "kwargs") if key in changes}
        if common and isinstance(tasks := merged.get("tasks"), Mapping):
            merged["tasks"] = {name: task and _merged(task, common, add=False) for name, task in tasks.items()}
        if "tasks" in changes or not isinstance(changes.get("id", ""), str):
            merged["num_envs"] = 1  # an evaluation makes one env of each task, and the old count may not fit
        merged = _merged(merged, changes)
    return merged


def _merged(old: Any, new: Any, add: bool = True) -> Any:
    """As on the command line: a mapping adds to another or names places in a list, and an empty one clears."""
    if not (isinstance(new, Mapping) and new):
        return new
    if isinstance(old, list) and new.keys() <= set(map(str, range(len(old)))):
        return list(_merged({str(place): each for place, each in enumerate(old)}, new).values())
    if isinstance(old, Mapping):
        return {**old, **{key: _merged(old.get(key), new[key], add) for key in new if add or key in old}}
    return new


def make_held_out(settings: Settings, layers: Sequence[Settings], transforms: Transforms, spaces: Spaces) -> EnvFactory:
    """Envs for the policy that has these ``transforms`` and ``spaces``. Its statistics and the generators stay."""
    stand_ins = copy.deepcopy(transforms.given)  # making envs sets their transforms up anew
    for transform in stand_ins:
        transform.calibration_frames = 0
    layered = lay_over(settings, *layers)
    if layered.get("id") is None:
        raise InputError("This run was trained on a dataset alone, so it has no env to play. Add env.id=ID.")
    merged = check_settings(make_env, layered, "env.") | {"transforms": stand_ins}
    merged["agents"] = vars(spaces.lineup.settings) if spaces.lineup else None
    inherited = _inherited_arguments([settings, *layers])
    with separate_randomness(0):
        envs = _make_with_what_it_takes(_minding_bound_arguments(merged, inherited), inherited)
    if settings.get("id") is None:
        _keep_to_actions_of(spaces, envs)
    if difference := _difference(envs.spaces, spaces):
        if keys := ", ".join(dict.fromkeys(f"env.{key}" for each in layers for key in each if key != "log_info")):
            raise InputError(f"With {keys}, {envs.id} has other spaces than the policy's: {difference}.")
        raise InputError(f"The spaces of {envs.id} have changed since this policy was trained on it: {difference}.")
    envs.use_transforms(transforms)
    return envs


def _keep_to_actions_of(trained: Spaces, envs: EnvFactory) -> None:
    """A policy that took its action space from data keeps it in an env that allows all of those actions."""
    spec, own = trained.specs.action, envs.spaces
    extremes = [[-1] * spec.continuous + [0] * len(spec.choices), [1] * spec.continuous + [n - 1 for n in spec.choices]]
    with suppress(InputError):
        encode_actions(own.action, trained.decode_actions(np.array(extremes, np.float32)))
        if (spec.continuous, spec.size) == (own.specs.action.continuous, own.specs.action.size):
            envs.spaces = PreprocessedSpaces(own.observation, trained.action, own.raw, own.env_changes, own.steps)


def _inherited_arguments(layers: Sequence[Settings]) -> set[str]:
    """The names of those that were given to an earlier ``id`` than the last, and not again."""
    own, inherited = set[str](), set[str]()
    for layer in layers:
        if "id" in layer:
            own, inherited = set(), inherited | own
        own.update(kwargs if isinstance(kwargs := layer.get("kwargs"), Mapping) else ())
    return inherited - own


def _minding_bound_arguments(settings: Settings, inherited: set[str]) -> Settings:
    """A partial's keywords win over ``inherited`` arguments. A function's default may or may not be meant to."""
    kwargs = dict(settings.get("kwargs") or {})
    for maker in settings["id"] if isinstance(settings["id"], list) else [settings["id"]]:
        own = parameters_of(maker)[0] if inspect.isfunction(maker) else {}
        for key in inherited & kwargs.keys():
            if key in getattr(maker, "keywords", ()):
                del kwargs[key]
            elif key in own and own[key].default is not own[key].empty and repr(own[key].default) != repr(kwargs[key]):
                log.warning(
                    f"The evaluation env gets the training env's {key}={kwargs[key]!r:.60}, not its function's default "
                    f"of {own[key].default!r:.60}. To choose, give {key} among its kwargs."
                )
    return {**settings, "kwargs": kwargs}


def _make_with_what_it_takes(settings: Settings, inherited: set[str]) -> EnvFactory:
    """Another env keeps those of the ``inherited`` arguments that it takes. Only making it shows which."""
    try:
        return make_env(**settings)
    except InputError as error:
        refused = re.match(r"env\.kwargs\.(\S+) is not an argument", str(error))
        if not refused or refused[1] not in inherited:
            raise
    log.info(f"The evaluation env does not take the training env's argument {refused[1]}: left out.")
    kwargs = {key: value for key, value in settings["kwargs"].items() if key != refused[1]}
    return _make_with_what_it_takes({**settings, "kwargs": kwargs}, inherited - {refused[1]})


def _difference(found: Spaces, trained: Spaces) -> str | None:
    if found.specs.obs != trained.specs.obs:
        return f"its observations are {found.reader.describe()}, not {trained.reader.describe()}"
    # Action bounds count too: under new ones, the score would be of other actions than an exported file gives.
    if found.specs != trained.specs or _action_bounds(found) != _action_bounds(trained):
        return f"its actions are {found.action}, not {trained.action}"
    return None


def _action_bounds(spaces: Spaces) -> list[Any]:
    parts = [part for _, part in parts_of(spaces.action)]
    return [np.ravel(getattr(part, name, [])).tolist() for part in parts for name in ("low", "high", "start")]


@contextmanager
def errors_naming(section: str) -> Iterator[None]:
    """Errors about an env name the keys of ``env``. A user who followed them would change the training envs."""
    try:
        yield
    except InputError as error:
        keys = "|".join(parameters_of(make_env)[0])
        error.args = (re.sub(rf"(?<![\w./])env(?=\.({keys})\b)", section, str(error)),)
        raise
