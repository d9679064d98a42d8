"""A policy: an actor with the transforms that it was trained behind."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.devices import device_of
from rltrain.core.frames import FrameField
from rltrain.core.specs import Obs, Specs
from rltrain.core.tree import KeyPath, leaves, map_leaves
from rltrain.models.actors import Actor
from rltrain.models.encoder import Encoder
from rltrain.models.memory import ENV_REWARD, Recollection, memories_in, with_past
from rltrain.models.modes import in_mode
from rltrain.transforms import Transforms


class Policy(nn.Module):
    """From raw observations to actions, with the methods of ``Actor``. It is saved, evaluated and sent to workers."""

    def __init__(self, transforms: Transforms, actor: Actor) -> None:
        super().__init__()
        self.transforms, self.actor = transforms, actor
        self.recollection = Recollection(memories) if (memories := memories_in(actor)) else None

    @property
    def is_stateful(self) -> bool:
        """Whether it must see every step of an episode."""
        return self.actor.is_stateful or self.recollection is not None

    @property
    def frame_fields(self) -> Mapping[str, FrameField]:
        """The entries of its state that each frame keeps, as ``act`` left them."""
        own = {"memory": FrameField((sum(self.recollection.sizes),), step=None)} if self.recollection else {}
        return {**self.actor.frame_fields, **own}

    def initial_state(self, count: int) -> dict[str, Tensor]:
        """What the actor remembers for ``count`` envs, on the policy's device."""
        state = self.actor.initial_state(count) | (self.recollection.initial_state(count) if self.recollection else {})
        return {name: tensor.to(device_of(self)) for name, tensor in state.items()}

    def act(self, obs: Obs, first: Tensor, state: dict[str, Tensor], explore: bool) -> Tensor:
        """One step's actions. ``first`` marks the envs that begin an episode, and ``state`` changes in place."""
        device = device_of(self)  # once, since finding it takes as long as a small network
        obs, first = self.prepare(obs, device), first.to(device)
        if self.recollection is None:
            return self.actor.act(obs, first, state, explore)
        step = self.recollection.step(state, first, self.transforms.reward)
        action = self.actor.act(with_past(obs, step), first, state, explore)
        self.recollection.advance(state, step, obs, action)
        return action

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


def copied_fields(policy: Policy) -> Mapping[str, str]:
    """The fields that each frame keeps a copy of, by the copy's name."""
    memories = policy.recollection.memories if policy.recollection else ()
    return {ENV_REWARD: "reward"} if any(memory.settings.last_reward for memory in memories) else {}


def fed_back(policy: Policy, state: Mapping[str, Tensor], frames: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pairs of an entry of ``state`` and the field of ``frames`` to copy into it after each step of the envs."""
    names = ("action", "reward") if policy.recollection else ()
    return [(state[f"last_{name}"], frames[name]) for name in names if f"last_{name}" in state]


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
