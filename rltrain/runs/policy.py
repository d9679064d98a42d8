"""Opens the policy that a run saved."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import arrays
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import separate_randomness
from rltrain.core.settings import checked
from rltrain.envs import EnvFactory, make_env
from rltrain.envs.observations import BadOutputError
from rltrain.envs.preprocessing import PreprocessedSpaces, Preprocessor
from rltrain.hooks.evaluation import evaluate, film
from rltrain.models import Policy
from rltrain.runs.build import build_loss, build_transforms
from rltrain.runs.check import check_config
from rltrain.runs.checkpoints import Kind, find_checkpoint
from rltrain.runs.folder import in_launch_dir, read_config
from rltrain.runs.storage import read_checkpoint
from rltrain.transforms import Transforms
from rltrain.transforms.arrays import parts_of


def read_policy(run: Path, config: dict[str, Any], checkpoint: Kind) -> tuple[Policy, PreprocessedSpaces]:
    """On the CPU, for evaluation. No env is made, and no hook or logger is imported."""
    saved = read_checkpoint(find_checkpoint(run, checkpoint), "policy")
    config = check_config(config | {"logger": None, "trainer": config["trainer"] | {"hooks": None}})
    spaces = PreprocessedSpaces.from_data(saved["spaces"])
    with standard_switches(), separate_randomness(0):  # making the networks must not move the caller's generators
        transforms = Transforms(build_transforms(config))
        policy = Policy(transforms, build_loss(config, transforms.setup(spaces.specs)).actor)
    try:
        policy.load_state_dict(saved["state"])
    except RuntimeError as error:
        raise InputError(f"The saved policy no longer fits the code that {run}/config.yaml names. {error}") from None
    return policy.eval(), spaces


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


class SavedPolicy:
    """Call it with one raw observation of the env, and get the deterministic action that the env takes.

    It applies the transforms named in ``preprocessing`` itself, outside its torch module. Those in ``env_changes``
    act on the env, such as a frame skip, and are the caller's to apply.
    """

    def __init__(self, policy: Policy, spaces: PreprocessedSpaces) -> None:
        self._policy, self._spaces = policy, spaces
        self.preprocessing, self.env_changes = spaces.steps, spaces.env_changes
        self._preprocess = Preprocessor(spaces, policy.transforms)
        self._obs = spaces.specs.zero_obs(1)
        self._arrays = arrays(self._obs)
        self._writer = spaces.reader.writer(self._arrays)
        self._first, self._state = torch.ones(1, dtype=torch.bool), policy.initial_state(1)

    def reset(self) -> None:
        """Call this before each episode, to empty the stack of earlier frames and the actor's memory."""
        self._first.fill_(True)
        self._preprocess.reset()

    @torch.no_grad()
    def __call__(self, obs: Any, action_mask: Any = None) -> Any:
        if self._preprocess.needs_mask and action_mask is None:
            raise InputError("This policy was trained with env.action_mask=true. Call policy(obs, action_mask=mask).")
        if action_mask is not None and not self._preprocess.needs_mask:
            raise InputError("This policy was trained without env.action_mask=true, so it takes no action_mask.")
        try:
            self._writer.write(0, self._preprocess(obs, action_mask))
        except (BadOutputError, RunError) as fault:
            reason = str(fault).removesuffix(".")
            raise InputError(f"The policy takes one observation of {self._spaces.raw}, but {reason}.") from None
        if invalid := self._writer.first_invalid() or self._spaces.first_stuck(self._arrays):
            raise InputError(f"The policy cannot act: {invalid[1]}.")
        action = self._policy.act(self._obs, self._first, self._state, explore=False)
        self._first.fill_(False)
        return self._spaces.decode_actions(action.numpy())[0]


@checked
def load_policy(run: str | Path, checkpoint: Kind = "last") -> SavedPolicy:
    """A callable from one raw env observation to the deterministic action that the env takes."""
    folder = Path(run).resolve()
    with in_launch_dir(config := read_config(folder)):
        return SavedPolicy(*read_policy(folder, config, checkpoint))
