"""Reads the settings that name entries of an observation: ``encoders``, ``actor_keys`` and ``critic_keys``."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError, suggest
from rltrain.core.imports import locate
from rltrain.core.settings import check_settings
from rltrain.core.specs import Specs
from rltrain.core.tree import KeyPath, leaves

Encoders: TypeAlias = Mapping[str, Any] | None
Keys: TypeAlias = Sequence[str] | None

CONV = "conv"  # the name of the default convolutional encoder
_WHOLE = "observation"  # the key of a plain array, and the one under which env.action_mask puts the env's own


class EntryEncoder(NamedTuple):
    """One of ``loss.encoders``."""

    setting: str  # its key in the config, for messages
    target: Callable[..., nn.Module] | None  # None for the default
    arguments: dict[str, Any]
    layout: str

    def make(self, shape: Sequence[int], default: Callable[..., nn.Module]) -> nn.Module:
        target = self.target or default
        function, bound = (target.func, target.keywords) if isinstance(target, partial) else (target, {})
        prefix = f"{self.setting}."
        try:
            sizes = inspect.signature(target).bind_partial(*shape).arguments.keys()
        except TypeError:
            sizes = None
        if sizes is None or sizes & self.arguments.keys():
            raise InputError(
                f"{self.setting} is called with the shape of its input, {tuple(shape)}, which its first parameters "
                f"must take. To give it another shape, set {prefix}layout to flat or keep."
            )
        arguments = convert_arguments(function, check_settings(function, bound | self.arguments, prefix, sizes), prefix)
        return target(*shape, **arguments)


def paths_named(specs: Specs, keys: Keys, setting: str) -> list[KeyPath]:
    """The fields that the keys name, directly or through a parent, in the observation's order. None names all."""
    names = {path: _names(path) for path, _ in leaves(specs.obs)}
    if keys is None:
        return list(names)
    if not keys:
        raise InputError(f"{setting} is empty. Name at least one entry of the observation, or set it to null for all.")
    known = set().union(*names.values())
    for key in (key for key in map(str, keys) if key not in known):
        hint = suggest(key, known - {_WHOLE}) if known != {_WHOLE} else f"It is one array, whose key is '{_WHOLE}'."
        raise InputError(f"{setting}: the observation has no entry '{key}'. {hint}")
    return [path for path in names if names[path].intersection(map(str, keys))]


def read_encoders(specs: Specs, encoders: Encoders) -> dict[KeyPath, EntryEncoder]:
    """By field. A key that names an array wins over one that names its parent."""
    chosen: dict[KeyPath, EntryEncoder] = {}
    for key, entry in sorted(_by_dotted_key(encoders or {}), key=lambda item: (item[0] != _WHOLE, len(item[0]))):
        paths = paths_named(specs, [key], "loss.encoders")
        chosen |= dict.fromkeys(paths, _read_entry(entry, f"loss.encoders.{key}"))
    return chosen


def see_the_same(specs: Specs, encoders: Encoders, actor_keys: Keys, critic_keys: Keys) -> bool:
    """Whether the actor and the critics read the same entries, and so may share layers. It checks the keys too."""
    actor, critic = (
        paths_named(specs, specs.actor_keys if actor_keys is None else actor_keys, "loss.actor_keys"),
        paths_named(specs, specs.critic_keys if critic_keys is None else critic_keys, "loss.critic_keys"),
    )
    entries = read_encoders(specs, encoders)
    used = {entry.setting for path, entry in entries.items() if path in actor + critic}
    for setting in (entry.setting for entry in entries.values() if entry.setting not in used):
        raise InputError(f"{setting} would have no effect: loss.actor_keys and loss.critic_keys both leave it out.")
    if actor != critic and specs.memory and specs.memory.shared:
        raise InputError("memory.shared=true needs the same loss.actor_keys and loss.critic_keys. Set it to false.")
    return actor == critic


def _names(path: KeyPath) -> set[str]:
    """Its own and those of its parents, with or without the key that env.action_mask adds."""
    spellings = path or (_WHOLE,), path[1:] if path[:1] == (_WHOLE,) else ()
    return {".".join(each[: depth + 1]) for each in spellings for depth in range(len(each))}


def _by_dotted_key(encoders: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config nests the key ``camera.left``. An entry that is null is switched off."""
    for key, entry in encoders.items():
        if isinstance(entry, Mapping) and "_target_" not in entry:
            yield from _by_dotted_key(entry, f"{prefix}{key}.")
        elif entry is not None:
            yield f"{prefix}{key}", entry


def _read_entry(entry: Any, setting: str) -> EntryEncoder:
    arguments = dict(entry) if isinstance(entry, Mapping) else {"_target_": entry}
    target, layout = arguments.pop("_target_"), str(arguments.pop("layout", "auto"))
    if target == CONV:
        return EntryEncoder(setting, None, arguments, layout)
    try:
        target = locate(target) if isinstance(target, str) else target
    except InputError as error:
        raise InputError(f"{setting}: {error} The default convolutional encoder is '{CONV}'.") from None
    if not callable(target) or isinstance(target, nn.Module):
        raise InputError(f"{setting} must be '{CONV}', or a class or function that makes a module, not {target!r}.")
    return EntryEncoder(setting, target, arguments, layout)
