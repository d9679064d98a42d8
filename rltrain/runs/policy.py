"""Opens the policy that a run saved."""

from pathlib import Path
from typing import Any

import torch

from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import arrays
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import separate_randomness
from rltrain.core.settings import checked
from rltrain.envs.observations import BadOutputError
from rltrain.envs.preprocessing import PreprocessedSpaces, Preprocessor
from rltrain.models import Policy
from rltrain.runs.build import build_loss, build_transforms
from rltrain.runs.check import check_config
from rltrain.runs.checkpoints import Kind, find_checkpoint
from rltrain.runs.folder import in_launch_dir, read_config
from rltrain.runs.storage import read_checkpoint
from rltrain.transforms import Transforms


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
