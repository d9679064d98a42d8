"""Exports a run's policy, checks the file, and describes it."""

import importlib.metadata
from pathlib import Path
from typing import Any

import torch

from rltrain.core.errors import InputError
from rltrain.export import check
from rltrain.export.formats import FORMATS
from rltrain.export.module import ExportedPolicy
from rltrain.export.outside import outside_the_file
from rltrain.runs.checkpoints import Kind
from rltrain.runs.policy import read_policy, saved_envs

_LOOKS_LARGE = 1e-3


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
