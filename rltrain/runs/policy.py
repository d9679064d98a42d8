"""Opens the policy that a run saved."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from rltrain.core.errors import InputError
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import separate_randomness
from rltrain.core.settings import checked
from rltrain.envs.preprocessing import PreprocessedSpaces
from rltrain.losses import Loss
from rltrain.models import Policy
from rltrain.runs.build import build_loss, build_transforms
from rltrain.runs.check import check_policy
from rltrain.runs.checkpoints import Kind, find_checkpoint, frames_of
from rltrain.runs.objects import FOR_ACTING, by_keys, given_objects, open_config
from rltrain.runs.storage import read_checkpoint
from rltrain.trainer.agent import Agent
from rltrain.transforms.team import set_up


class Saved(NamedTuple):
    policy: Policy
    spaces: PreprocessedSpaces
    frames: int  # the run's count when it was saved, by which exploration is annealed
    read_loss: Callable[[], Loss]  # with its critics, which acting does not need


def read_saved_policy(run: Path, config: dict[str, Any], checkpoint: Kind) -> Saved:
    """On the CPU, for evaluation. No env is made, and no hook or logger is imported."""
    folder = find_checkpoint(run, checkpoint)
    manifest, saved = _manifest(folder), read_checkpoint(folder, "policy")
    config = copy.deepcopy(check_policy(config))  # a part that was given as an object stays the caller's
    spaces = PreprocessedSpaces.from_data(saved["spaces"])
    with standard_switches(), separate_randomness(0):  # making the networks must not move the caller's generators
        transforms, specs = set_up(build_transforms(config), spaces.specs)
        loss = build_loss(config, specs)
    policy = Policy(transforms, loss.actor)
    _load(policy, saved["state"], run)
    for name, value in saved.get("noise", {}).items():
        setattr(loss, name, value)
    return Saved(policy.eval(), spaces, frames_of(folder), _Critics(loss, folder, manifest))


@checked
def load_policy(
    run: str | Path,
    checkpoint: Kind = "last",
    *,
    network: Callable[..., Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Agent:
    """Load the agent that a run saved, on the CPU. It takes raw observations and gives the env's own actions.

    ``run`` is the run's folder. ``checkpoint`` is "last", or "best" for the policy that evaluated best.
    ``network``, and ``overrides`` by dotted key, give what the run could not save by name, or code that has moved.
    """
    folder = Path(run).resolve()
    with open_config(folder, by_keys(overrides or {}) | given_objects(network=network), FOR_ACTING) as config:
        saved = read_saved_policy(folder, config, checkpoint)
    frames = partial(int, saved.frames)  # no lambda, so that the agent can be pickled
    return Agent(saved.policy, saved.spaces, saved.read_loss, frames)


@dataclass
class _Critics:
    """Reads them into the loss at the first question that needs them."""

    loss: Loss
    folder: Path
    manifest: bytes
    are_read: bool = False

    def __call__(self) -> Loss:
        if not self.are_read:
            _read_critics(self.loss, self.folder, self.manifest)
            self.are_read = True
        return self.loss


def _read_critics(loss: Loss, folder: Path, manifest: bytes) -> None:
    if _manifest(folder) != manifest:
        raise InputError(f"The critics are in {folder}, which has been replaced or removed. Load the policy again.")
    if (folder / "loss.json").exists():
        state = read_checkpoint(folder, "loss")
    elif (folder / "training.json").exists():
        state = read_checkpoint(folder, "training", mapped="learning")["learner"]["loss"]
    else:
        raise InputError(
            f"{folder} holds the policy without its critics, so it gives no values. Copy the whole checkpoint, "
            'or load checkpoint="last": the best checkpoint of an older run has none.'
        )
    _load(loss, state, folder.parents[1])
    loss.eval()


def _manifest(folder: Path) -> bytes:
    """It holds the checksums, so it tells one checkpoint from a later one of the same name."""
    file = folder / "checkpoint.json"
    return file.read_bytes() if file.exists() else b""


def _load(module: nn.Module, state: dict[str, Any], run: Path) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"The saved policy no longer fits the code that {run}/config.yaml names. {error}") from None
