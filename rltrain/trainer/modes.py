"""Which layers learn in eval mode, and how an on-policy actor's running statistics move all the same."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rltrain.core.devices import device_of
from rltrain.core.transfers import upload
from rltrain.core.tree import leaves, map_leaves
from rltrain.losses import Batch, Loss
from rltrain.models import Policy
from rltrain.models.modes import layers_with_statistics
from rltrain.transforms.transform import overrides

_ROWS_AT_ONCE = 1024  # bounds the memory that a pass over a whole rollout takes


def layers_in_eval_mode(loss: Loss, batch: Batch) -> dict[str, set[nn.Module]]:
    """By objective. Statistics move only in the one that trains their layer. Dropout stays on, for DroQ's targets.

    An on-policy actor learns wholly in the mode that it acted in, or the ratio of probabilities would not start at 1.
    """
    objectives, keeping = loss.objectives(), set(layers_with_statistics(loss))
    acting = _layers([loss.actor] if loss.on_policy else [])
    if not keeping or _has_one_row(batch):  # which has no variance
        return {each.name: keeping | acting for each in objectives}
    keeping &= _layers([each.trains for each in objectives] + [target for target, _ in loss.targets()])
    return {each.name: keeping - (_layers([each.trains]) - _layers([each.excludes])) | acting for each in objectives}


def keeps_statistics(policy: Policy) -> bool:
    """Whether a transform or a layer of the policy learns from the rollout itself."""
    return any(overrides(each, "update") for each in policy.transforms) or bool(layers_with_statistics(policy))


@torch.no_grad()
def move_statistics(policy: Policy, rollout: TensorDict) -> None:
    """Show the rollout to the policy in train mode."""
    rows = rollout.numel()
    if rows > 1 and any(layer.training for layer in layers_with_statistics(policy)):
        obs, device = map_leaves(lambda tensor: tensor.flatten(0, 1), rollout["obs"]), device_of(policy)
        pieces = math.ceil(rows / _ROWS_AT_ONCE)
        for piece, first in enumerate(torch.ones(rows, dtype=torch.bool, device=device).tensor_split(pieces)):
            chosen = map_leaves(lambda tensor, piece=piece: upload(tensor.tensor_split(pieces)[piece], device), obs)
            policy.act(chosen, first, policy.initial_state(len(first)), explore=False)


def _layers(roots: Sequence[object]) -> set[nn.Module]:
    return {layer for root in roots if isinstance(root, nn.Module) for layer in root.modules()}


def _has_one_row(batch: Batch) -> bool:
    return all(len(value) == 1 for _, value in leaves(vars(batch)) if isinstance(value, Tensor) and value.ndim)
