"""Exports a run's policy, checks the file, and describes it."""

import importlib.metadata
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from rltrain.core.errors import InputError
from rltrain.core.settings import parameters_of
from rltrain.envs.preprocessing import ACTION_MASK, PreprocessedSpaces, with_pixel_defaults
from rltrain.envs.wrappers import configured, wrapper_name
from rltrain.export import check
from rltrain.export.formats import FORMATS
from rltrain.export.module import ExportedPolicy
from rltrain.runs.checkpoints import Kind
from rltrain.runs.policy import read_policy, saved_envs
from rltrain.transforms import Transform
from rltrain.transforms.transform import name_of, overrides

_LOOKS_LARGE = 1e-3
_NOT_TO_APPLY = (ACTION_MASK, "life_loss")  # one is an input of the file, and the other acts in training only


def export_run(run: Path, config: dict[str, Any], checkpoint: Kind, kind: str) -> tuple[bytes, list[str]]:
    """The file's content, once it has passed the check, and what the user should know about it."""
    torch.set_num_threads(1)  # the batches are too small to share
    policy, spaces = read_policy(run, config, checkpoint)
    if policy.actor.is_stateful:
        raise InputError(
            f"{type(policy.actor).__name__} keeps state between steps, and an exported file cannot. "
            "Use rltrain.load_policy."
        )
    envs = saved_envs(config, spaces)
    module = ExportedPolicy(policy, spaces).eval().requires_grad_(False)
    metadata = {
        "version": importlib.metadata.version("rltrain"),
        "env": envs.id,
        "checkpoint": checkpoint,
        "inputs": [port.to_data() for port in module.inputs],
        "outputs": [port.to_data() for port in module.outputs],
        **outside_the_file(spaces, envs.transforms, config),
    }
    content = FORMATS[kind].write(module, metadata)
    play, obs = FORMATS[kind].load(module, content), check.real_observations(policy, envs, config["seed"])
    agreement = check.compare(play, module, policy, spaces, obs)
    lines = [
        *_describe(metadata),
        f"Largest difference from the policy's actions: {agreement.largest_difference:.3g}, over {check.OBSERVATIONS} "
        f"observations of {envs.id} in batches of {', '.join(map(str, check.BATCH_SIZES))}",
    ]
    if agreement.close_calls:
        lines.append(f"On {agreement.close_calls} of them rounding alone changes the policy's action, as at a tie.")
    elif agreement.largest_difference > _LOOKS_LARGE:
        lines.append("That is rounding: it is small beside the action's bounds.")
    return content, lines


def _describe(metadata: dict[str, Any]) -> list[str]:
    lines = [
        f"{title} {port['name']}: {port['dtype']} [{', '.join(map(str, port['shape']))}]"
        for title, key in (("Input ", "inputs"), ("Output", "outputs"))
        for port in metadata[key]
    ]
    raw = f" of shape {metadata['raw_shape']}" if metadata["raw_shape"] else ""
    outside = [
        f"Outside the file, for you to apply to {target}: {', '.join(map(_as_call, metadata[key]))}"
        for target, key in (("the env", "env_changes"), (f"each observation{raw}", "preprocessing"))
        if metadata[key]
    ]
    return lines + (outside or ["No preprocessing stays outside the file."])


def _as_call(step: dict[str, Any]) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in step["settings"].items() if value is not None)
    return step["name"] + (f"({settings})" if settings else "")


def outside_the_file(
    spaces: PreprocessedSpaces, transforms: Iterable[Transform], config: Mapping[str, Any]
) -> dict[str, Any]:
    settings: dict[str, deque[dict[str, Any]]] = defaultdict(deque)  # in order, since a name may come twice
    for entry in config["env"]["wrappers"]:
        settings[wrapper_name(entry)].append(configured(entry))
    applied = with_pixel_defaults(transforms, config["env"]["from_pixels"])
    for transform, entry in zip_longest(applied, config["transforms"].values()):
        if overrides(transform, "wrap"):
            settings[name_of(transform)].append(_settings_of(transform, entry))

    def steps(names: list[str]) -> list[dict[str, Any]]:
        return [
            {"name": name, "settings": settings[name].popleft() if settings[name] else {}}
            for name in names
            if name not in _NOT_TO_APPLY
        ]

    return {
        "env_changes": steps(spaces.env_changes),
        "raw_shape": None if spaces.raw.shape is None else list(spaces.raw.shape),
        "preprocessing": steps(spaces.steps),
    }


def _settings_of(transform: Transform, entry: Any) -> dict[str, Any]:
    """Ours keep each setting as an attribute, defaults included. Of a user's, only the config is known."""
    if type(transform).__module__.startswith("rltrain."):
        return {key: getattr(transform, key) for key in parameters_of(type(transform))[0]}
    return configured(entry)
