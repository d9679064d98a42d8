"""A policy: an actor with the transforms that it was trained behind."""

from torch import Tensor, nn

from rltrain.core.devices import device_of
from rltrain.core.specs import Obs
from rltrain.core.tree import map_leaves
from rltrain.models.actors import Actor
from rltrain.transforms import Transforms


class Policy(nn.Module):
    """From raw observations to actions, with the methods of ``Actor``. It is saved, evaluated and sent to workers."""

    def __init__(self, transforms: Transforms, actor: Actor) -> None:
        super().__init__()
        self.transforms, self.actor = transforms, actor

    def initial_state(self, count: int) -> dict[str, Tensor]:
        return {name: tensor.to(device_of(self)) for name, tensor in self.actor.initial_state(count).items()}

    def act(self, obs: Obs, first: Tensor, state: dict[str, Tensor], explore: bool) -> Tensor:
        return self.actor.act(self.prepare(obs), first.to(device_of(self)), state, explore)

    def forward(self, obs: Obs) -> Tensor:
        return self.actor(self.prepare(obs))

    def explore(self, obs: Obs, first: Tensor, state: dict[str, Tensor]) -> Tensor:
        return self.act(obs, first, state, explore=True)

    def prepare(self, obs: Obs) -> Obs:
        """Stored observations as the networks take them: on their device, and after the transforms."""
        device = device_of(self)
        return self.transforms.observation(map_leaves(lambda tensor: tensor.to(device), obs))
