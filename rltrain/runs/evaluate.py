"""Plays a saved policy."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.core.errors import InputError
from rltrain.envs import EnvFactory, make_env
from rltrain.envs.preprocessing import PreprocessedSpaces
from rltrain.hooks.evaluation import evaluate, film
from rltrain.runs.build import build_transforms
from rltrain.runs.checkpoints import Kind
from rltrain.runs.folder import in_launch_dir, read_config
from rltrain.runs.policy import read_policy
from rltrain.transforms.arrays import parts_of


def saved_envs(config: dict[str, Any], spaces: PreprocessedSpaces) -> EnvFactory:
    """The envs to play a saved policy on. It brings its own statistics, so none are measured."""
    transforms = build_transforms(config)
    for transform in transforms:
        transform.calibration_frames = 0
    envs = make_env(**config["env"], transforms=transforms)
    # Action bounds count too: under new ones, eval would score other actions than an exported file gives.
    if envs.spaces.specs != spaces.specs or _action_bounds(envs.spaces) != _action_bounds(spaces):
        raise InputError(f"The spaces of {envs.id} have changed since this policy was trained on it.")
    return envs


def evaluate_run(
    run: Path, checkpoint: Kind, episodes: int | None, seed: int | None, video: Path | None
) -> dict[str, Any]:
    """Play a saved policy, by default on the Recorder's episodes."""
    with in_launch_dir(config := read_config(run)):
        policy, spaces = read_policy(run, config, checkpoint)
        envs, recorder = saved_envs(config, spaces), config["recorder"]
        episodes, seed = episodes or recorder["episodes"] or 10, config["seed"] if seed is None else seed
        max_steps, eager = recorder["max_steps"], config["runtime"] == "eager"
        torch.set_num_threads(1)  # one observation at a time leaves nothing to share
        if video:  # first, so that an env that cannot render is refused at once
            film(policy, envs, video, max_steps, seed, eager)
        return evaluate(policy, envs, episodes, max_steps, seed, eager)


def _action_bounds(spaces: PreprocessedSpaces) -> list[Any]:
    parts = [part for _, part in parts_of(spaces.action)]
    return [np.ravel(getattr(part, name, [])).tolist() for part in parts for name in ("low", "high", "start")]
