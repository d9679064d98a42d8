"""The settings that shape a policy, which a new run needs if it is to start from that policy's weights."""

import json
import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rltrain.core.tree import by_dotted_key
from rltrain.core.yaml_file import read_saved
from rltrain.runs.offline import is_offline

Config = Mapping[str, Any]

_OF_LOSS = ("tanh_mean", "dueling", "image_encoder", "encoders", "actor_keys", "critic_keys", "critic_model")
_OF_REWARDS = (".rewards", ".gamma")  # keys of a transform on which no action depends


def run_around(checkpoint: Path) -> Path | None:
    """None for a checkpoint that was copied on its own."""
    around = checkpoint.resolve().parent
    return around.parent if around.name == "checkpoints" else None


def config_of(source: Path) -> dict[str, Any] | None:
    """That of a run, given its folder or one of its checkpoints."""
    with suppress(OSError, yaml.YAMLError):
        if isinstance(config := read_saved((run_around(source) or source) / "config.yaml"), dict):
            return config
    return None


def inherit(settings: dict[str, Any], source: Any, chosen: Collection[str]) -> list[str]:
    """If ``source`` is an offline run, lay its policy's settings over these, but for the groups that the user has
    ``chosen``. An offline loss and an online one have other defaults, so the weights would hardly ever fit otherwise.

    Returns the keys that changed.
    """
    theirs = config_of(Path(source).expanduser()) if isinstance(source, str) else None
    if not theirs or not is_offline(theirs):
        return []
    needed = {key: value for key, value in needed_settings(theirs, settings).items() if key not in chosen}
    for key, value in needed.items():
        section, _, name = key.rpartition(".")
        (settings[section] if section else settings)[name] = value
    return list(needed)


def needed_settings(theirs: Config, ours: Config) -> dict[str, Any]:
    """By dotted key, those of ``theirs`` in which ``ours`` differ. A transform that both have stays as it is here."""
    their_loss, our_loss, our_transforms = (
        theirs.get("loss") or {},
        ours.get("loss") or {},
        ours.get("transforms") or {},
    )
    needed = {f"loss.{key}": their_loss[key] for key in _OF_LOSS if their_loss.get(key) not in (None, {})}
    if "shared_trunk" not in their_loss:  # which only PPO has
        needed["loss.shared_trunk"] = False
    needed = {key: value for key, value in needed.items() if our_loss.get(key.removeprefix("loss."), value) != value}
    if theirs.get("model") and theirs["model"] != ours.get("model"):
        needed["model"] = theirs["model"]
    if (memory := theirs.get("memory") or {"_target_": None})["_target_"] != (ours.get("memory") or {}).get("_target_"):
        needed["memory"] = memory
    if list(transforms := theirs.get("transforms") or {}) != list(our_transforms):
        needed["transforms"] = {name: our_transforms.get(name, entry) for name, entry in transforms.items()}
    return needed


def overrides_to_match(theirs: Config, ours: Config) -> str:
    """What to add to the command of ``ours``, as typed in a shell."""
    needed = needed_settings(theirs, ours)
    lines = [f"{key}={_spell(value)}" for key, value in needed.items() if key.startswith("loss.")]
    for section in ("model", "memory", "transforms"):
        there, here = theirs.get(section) or {}, ours.get(section) or {}
        if section == "transforms" and section in needed:
            lines += ["transforms=none", *(f"transforms.{name}={_spell(one)}" for name, one in needed[section].items())]
        elif section in needed and there.get("_target_") != here.get("_target_"):
            lines.append(f"+{section}={_spell(there)}" if there else f"{section}=none")
        else:
            there, here = by_dotted_key({section: there}), by_dotted_key({section: here})
            differing = [key for key in here if there.get(key, here[key]) != here[key]]
            lines += [f"{key}={_spell(there[key])}" for key in differing if not key.endswith(_OF_REWARDS)]
    return shlex.join(lines)


def _spell(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_spell(part)}' for key, part in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    return value if isinstance(value, str) and re.fullmatch(r"[a-zA-Z][\w.]*", value) else json.dumps(value)
