"""Finds the agent that a call names, in a run with several."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from gymnasium.spaces import Dict

from rltrain.core.errors import InputError, suggest
from rltrain.core.team import ACTIONS, OWN, STATE
from rltrain.envs.preprocessing import PreprocessedSpaces
from rltrain.envs.spaces import Spaces
from rltrain.losses import Loss
from rltrain.models import Policy
from rltrain.models.solo import place_of, solo_policy
from rltrain.models.views import entries_read
from rltrain.transforms.arrays import MASK_KEY

A = TypeVar("A")


class Roster(Generic[A]):
    """``members`` has what ``make`` makes of each agent's own policy, spaces and loss. With one agent it is empty."""

    def __init__(
        self,
        policy: Policy,
        spaces: Spaces,
        loss: Callable[[], Loss],
        make: Callable[[Policy, PreprocessedSpaces, Callable[[], Loss]], A],
    ) -> None:
        self._spaces = spaces.lineup.spaces if spaces.lineup else {}
        self.members: dict[str, A] = {}
        for name, own in self._spaces.items():
            assert spaces.specs.team is not None
            plain = PreprocessedSpaces(own.observation, own.action, own.observation, [], [])
            of_group = partial(_loss_of_group, loss, place_of(spaces.specs.team, name)[0])
            self.members[name] = make(solo_policy(policy, spaces.specs.team, name), plain, of_group)

    def find(self, agent: Any) -> A | None:
        """None in a run with one agent."""
        if not self.members:
            if agent is not None:
                raise InputError(f"This policy was trained on an env with one agent. Leave out agent={agent!r}.")
            return None
        if agent is None:
            example = next(iter(self.members))
            raise InputError(
                f"This policy is for {len(self.members)} agents. Say which is meant, as agent='{example}'."
            )
        if str(agent) not in self.members:
            raise InputError(f"There is no agent {agent!r}. {suggest(str(agent), self.members)}")
        return self.members[str(agent)]

    def masked(self, agent: Any, obs: Any, mask: Any) -> Any:
        """One observation or a batch as training stored it, where a mask from the infos became an entry of it."""
        space = self._spaces[str(agent)].observation
        is_pair = isinstance(space, Dict) and space.keys() == {OWN, MASK_KEY}
        one = obs[0] if isinstance(obs, list | tuple) and obs else obs
        lacks_mask = is_pair and not (isinstance(one, Mapping) and MASK_KEY in one)
        if lacks_mask and mask is None:
            raise InputError(f"The agent {agent} needs its mask. Pass the one from its info as action_mask=.")
        if mask is not None and not lacks_mask:
            raise InputError(f"The agent {agent} takes no action_mask beside its observation. Leave it out.")
        return {OWN: obs, MASK_KEY: mask} if lacks_mask else obs


def _loss_of_group(team: Callable[[], Loss], number: int) -> Loss:
    loss: Any = team().get_submodule(f"members.{number}")
    if entries_read(loss) & {STATE, ACTIONS}:
        raise InputError("This run has a central critic, which reads more than one agent sees. So it gives no values.")
    return loss
