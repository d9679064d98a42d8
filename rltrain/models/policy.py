"""A policy: an actor with the transforms that it was trained behind."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.devices import device_of
from rltrain.core.specs import Obs, Specs
from rltrain.core.tree import KeyPath, leaves, map_leaves
from rltrain.models.actors import Actor
from rltrain.models.encoder import Encoder
from rltrain.models.modes import in_mode
from rltrain.transforms import Transforms


class Policy(nn.Module):
    """From raw observations to actions, with the methods of ``Actor``. It is saved, evaluated and sent to workers."""

    def __init__(self, transforms: Transforms, actor: Actor) -> None:
        super().__init__()
        self.transforms, self.actor = transforms, actor

    def initial_state(self, count: int) -> dict[str, Tensor]:
        """What the actor remembers for ``count`` envs, on the policy's device."""
        return {name: tensor.to(device_of(self)) for name, tensor in self.actor.initial_state(count).items()}

    def act(self, obs: Obs, first: Tensor, state: dict[str, Tensor], explore: bool) -> Tensor:
        """One step's actions. ``first`` marks the envs that begin an episode, and ``state`` changes in place."""
        device = device_of(self)  # once, since finding it takes as long as a small network
        return self.actor.act(self.prepare(obs, device), first.to(device), state, explore)

    def forward(self, obs: Obs) -> Tensor:
        """The deterministic actions of an actor without memory."""
        return self.actor(self.prepare(obs))

    def explore(self, obs: Obs, first: Tensor, state: dict[str, Tensor]) -> Tensor:
        """The actions for collecting, with exploration noise."""
        return self.act(obs, first, state, explore=True)

    def prepare(self, obs: Obs, device: torch.device | None = None) -> Obs:
        """Stored observations as the networks take them: on their device, and after the transforms."""
        device = device or device_of(self)
        return self.transforms.observation(map_leaves(lambda tensor: tensor.to(device), obs))


@torch.no_grad()
def unread_fields(policy: Policy, specs: Specs) -> list[KeyPath]:
    """The stored fields that only critics read. Each is tried, since a transform may mix it into the actor's."""
    encoders = [module for module in policy.actor.modules() if isinstance(module, Encoder)]
    if all(encoder.reads_all for encoder in encoders):
        return []

    def features(obs: Obs) -> Tensor:
        with in_mode(policy, training=False):
            policy.act(obs, torch.ones(1, dtype=torch.bool), policy.initial_state(1), explore=False)
            return torch.cat([encoder(policy.prepare(obs)) for encoder in encoders], dim=-1)

    whole, unread = map_leaves(torch.ones_like, specs.zero_obs(1)), list[KeyPath]()
    expected = features(whole)
    for path, _ in leaves(whole):
        with suppress(Exception):  # whatever reads it fails in its own way
            if torch.equal(features(without_fields(whole, [*unread, path])), expected):
                unread.append(path)
    return unread


def without_fields(tree: Any, paths: Collection[KeyPath], at: KeyPath = ()) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    return {key: without_fields(part, paths, (*at, key)) for key, part in tree.items() if (*at, key) not in paths}
