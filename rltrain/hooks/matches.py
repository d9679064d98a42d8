"""Sets a policy against an opponent in a game of two players, with the seats taken in turn."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.core.devices import device_of
from rltrain.core.errors import InputError
from rltrain.core.specs import Obs
from rltrain.core.team import GROUPS, NEW
from rltrain.core.tree import map_leaves, under_prefix
from rltrain.envs import Spaces
from rltrain.envs.lineup import are_alike
from rltrain.models import Policy, RandomActor
from rltrain.models.actors import Actor, annealing_clock
from rltrain.models.solo import place_of, solo_policy
from rltrain.transforms import Transforms

RATES = ("win_rate", "draw_rate", "loss_rate")
OWN_SEAT = "own_seat"  # the entry of a match's state that marks the policy's seat in the present game
_MOST_SNAPSHOTS = 4  # that one evaluation plays, since each costs a new env and a recording


class Side(NamedTuple):
    """A policy with the spaces that it was trained on, which say how it groups the players."""

    policy: Policy
    spaces: Spaces
    exploring_at: int | None  # the count of frames at which it explores, or None for its deterministic actions


class Match(Policy):
    """Acts for both players, in envs with the spaces of ``own``. Without an ``opponent``, the other plays at random.

    ``own`` has the first seat in the games with even numbers, which are dealt out to the envs in turn.
    """

    def __init__(self, own: Side, opponent: Side | None) -> None:
        super().__init__(Transforms(), Actor())
        specs = own.spaces.specs
        assert specs.team is not None
        self._team, self._random = specs.team, RandomActor(specs.action)
        self._places = [place_of(specs.team, agent) for agent in specs.team.agents]
        sides = [own, *[opponent] * bool(opponent)]
        self.sides: Any = nn.ModuleList(_BothSeats(side, specs.team.agents) for side in sides if side)
        actions = [specs.team.groups[number].specs.action for number, _ in self._places]
        self._continuous = [action.continuous for action in actions]
        widths = self._continuous + [len(action.choices) for action in actions]
        self._seats = [seat % 2 for seat, width in enumerate(widths) for _ in range(width)]  # by column of the action

    def initial_state(self, count: int) -> dict[str, Tensor]:
        # Each env's next game is ``count`` further on, so with an odd count every start swaps the seats.
        is_second = (torch.arange(count) + count) % 2 == 1
        state = {OWN_SEAT: torch.stack([~is_second, is_second], dim=1), "seats": torch.tensor(self._seats)}
        for number, side in enumerate(self.sides):
            state |= {f"{number}/{key}": value for key, value in side.initial_state(count).items()}
        return {key: value.to(device_of(self)) for key, value in state.items()}

    def act(self, obs: Obs, first: Tensor, state: dict[str, Tensor], explore: bool) -> Tensor:
        """Each side explores or not by itself."""
        if len(first) % 2:
            state[OWN_SEAT].copy_(torch.where(first[:, None], ~state[OWN_SEAT], state[OWN_SEAT]))
        seen = [
            map_leaves(lambda stacked, index=index: stacked[:, index], obs[GROUPS][self._team.groups[number].name])
            for number, index in self._places
        ]
        own, *other = (
            self._joined(side.act(seen, obs[NEW] != 0, under_prefix(f"{number}/", state)))
            for number, side in enumerate(self.sides)
        )
        theirs = other[0] if other else self._random.explore(obs, first, {})
        return torch.where(state[OWN_SEAT].index_select(1, state["seats"]), own, theirs)

    def _joined(self, actions: list[Tensor]) -> Tensor:
        pairs = list(zip(actions, self._continuous, strict=True))
        parts = [action[:, :split] for action, split in pairs] + [action[:, split:] for action, split in pairs]
        return torch.cat([part for part in parts if part.shape[1]], dim=1)


class _BothSeats(nn.Module):
    """What one side would do in each seat."""

    def __init__(self, side: Side, agents: list[str]) -> None:
        super().__init__()
        team, self._exploring_at = side.spaces.specs.team, side.exploring_at
        assert team is not None
        self.seats: Any = nn.ModuleList(solo_policy(side.policy, team, agent) for agent in agents)

    def initial_state(self, count: int) -> dict[str, Tensor]:
        state = dict[str, Tensor]()
        for seat, policy in enumerate(self.seats):
            if (clock := annealing_clock(own := policy.initial_state(count))) is not None:
                clock.fill_(self._exploring_at or 0)
            state |= {f"{seat}/{key}": value for key, value in own.items()}
        return state

    def act(self, seen: list[Obs], new: Tensor, state: Mapping[str, Tensor]) -> list[Tensor]:
        return [
            policy.act(seen[seat], new[:, seat], under_prefix(f"{seat}/", state), self._exploring_at is not None)
            for seat, policy in enumerate(self.seats)
        ]


def as_scored(side: Side) -> Policy:
    """After self-play, the policy against random play: against itself it would score 0 in any zero-sum game."""
    team = side.spaces.specs.team
    return Match(side, None) if team and team.self_play else side.policy


def against_snapshots(own: Side, snapshots: Mapping[int, Any], frames: int) -> Iterator[Match]:
    """Some from all over the run so far. They explore as in training, or every game would be the same."""
    earlier = sorted(count for count in snapshots if count < frames)
    for place in np.linspace(len(earlier) - 1, 0, min(len(earlier), _MOST_SNAPSHOTS)).round():
        opponent = copy.deepcopy(own.policy)
        opponent.get_submodule("actor.members").load_state_dict(snapshots[earlier[int(place)]])
        yield Match(own, Side(opponent, own.spaces, frames))


def require_two_players(spaces: Spaces) -> None:
    if (count := len(spaces.lineup.names) if spaces.lineup else 1) != 2:
        raise InputError(f"An opponent needs a game of two players, and this run's env has {count}. Leave it out.")


def require_same_game(own: Spaces, theirs: Spaces, opponent: object) -> None:
    """The runs may group the players differently, and only one need have recorded the env's state."""
    assert own.lineup is not None
    here, there = own.lineup.spaces, theirs.lineup.spaces if theirs.lineup else {}
    if here.keys() != there.keys():
        difference = f"it plays {' and '.join(there) or 'alone'}, and this run {' and '.join(here)}"
    elif unlike := [name for name, one in here.items() if not are_alike(one, there[name])]:
        difference = f"{unlike[0]} has other spaces there"
    else:
        return
    raise InputError(f"The opponent {opponent} was trained on another game: {difference}.")


def rates(own: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """From each game's two returns."""
    return {
        name: float(share.mean())
        for name, share in zip(RATES, (own > theirs, own == theirs, own < theirs), strict=True)
    }
