"""An env's two spaces, as rltrain reads them."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces

from rltrain.core.errors import InputError
from rltrain.core.specs import ActionSpec, Specs
from rltrain.core.team import GROUPS, PRESENT
from rltrain.core.tree import KeyPath, leaf_at, leaves, map_leaves
from rltrain.envs.actions import ActionDecoder
from rltrain.envs.observations import ObservationReader, field_name
from rltrain.transforms.arrays import MASK_KEY

if TYPE_CHECKING:
    from rltrain.envs.lineup import Lineup


class Spaces:
    """An env's ``observation`` and ``action`` spaces, and the ``specs`` that networks are built from."""

    lineup: "Lineup | None" = None  # the agents, if these are the joint spaces of several

    def __init__(self, observation: Space, action: Space) -> None:
        self.observation, self.action = observation, action
        self.reader, self.decode_actions = ObservationReader(observation), ActionDecoder(action)
        spec = self.decode_actions.spec
        self.specs = Specs(self.reader.fields, replace(spec, mask=_find_mask(self.reader, spec)))

    def set_groups(self, actor: Sequence[str] | None, critic: Sequence[str] | None) -> None:
        """Name the entries of the observation that the actor and the critic read by default. None stands for all."""
        if actor or critic:
            entries = self.specs.obs if isinstance(self.specs.obs, dict) else ["observation"]
            self.specs = replace(self.specs, actor_keys=tuple(actor or entries), critic_keys=tuple(critic or entries))

    def set_lineup(self, lineup: "Lineup") -> None:
        """Say whose joint spaces these are."""
        self.lineup, self.specs = lineup, replace(self.specs, team=lineup.team)

    def describe(self) -> list[str]:
        """Lines that say how each space is read."""
        if self.lineup:
            return self.lineup.describe()
        return [
            f"Observations: {_brief(self.observation)}, read as {self.reader.describe()}",
            f"Actions: {_brief(self.action)}, read as {self.decode_actions.describe()}"
            + (f", limited by {field_name(self.specs.action.mask)}" if self.specs.action.mask else ""),
        ]

    def first_invalid(self, obs: Any) -> tuple[int, str] | None:
        """The row and the fault of the first observation that holds a value that no network should see."""
        found = self.reader.first_invalid(obs)
        return found and self._blame(found, obs, Spaces.first_invalid)

    def first_stuck(self, obs: Any) -> tuple[int, str] | None:
        """The row and the fault of the first observation whose mask leaves some choice no option."""
        action = self.specs.action
        if action.mask is not None:
            legal = leaf_at(obs, action.mask).reshape(-1, sum(action.choices)) != 0
            for row, _ in np.argwhere(~np.logical_or.reduceat(legal, np.cumsum([0, *action.choices[:-1]]), axis=1)):
                found = int(row), f"{field_name(action.mask)} leaves no legal action"
                return self._blame(found, obs, Spaces.first_stuck, only_present=True)
        return None

    def _blame(self, found: tuple[int, str], obs: Any, check: Any, only_present: bool = False) -> tuple[int, str]:
        """A fault of a joint observation, told of the agent whose own observation has it."""
        row = found[0]
        for group in self.lineup.team.groups if self.lineup else ():
            for place, name in enumerate(group.agents):
                own = map_leaves(itemgetter((row, slice(place, place + 1))), obs[GROUPS][group.name])
                counts = not only_present or obs[PRESENT][row, group.places][place]
                if counts and self.lineup and (fault := check(self.lineup.spaces[name], own)):
                    return row, f"for the agent {name}, {fault[1]}"
        return found

    def to_data(self) -> dict[str, Any]:
        """Plain data and arrays, from which a saved policy is rebuilt without its env."""
        actor, critic = self.specs.actor_keys, self.specs.critic_keys
        groups = {"groups": [list(actor), list(critic)]} if actor and critic else {}
        groups |= {"lineup": self.lineup.to_data()} if self.lineup else {}  # type: ignore[dict-item]
        return {"observation": space_to_data(self.observation), "action": space_to_data(self.action), **groups}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Spaces":
        """The inverse of ``to_data``."""
        return cls(space_from_data(data["observation"]), space_from_data(data["action"]))


def _find_mask(reader: ObservationReader, action: ActionSpec) -> KeyPath | None:
    for path, field in leaves(reader.fields):
        if path[-1:] == (MASK_KEY,) and action.choices:
            if field.kind != "bits" or field.width != sum(action.choices):
                raise InputError(
                    f"{field_name(path)} must be a Box or MultiBinary with one element for each of the "
                    f"{sum(action.choices)} options of the action space."
                )
            return path
    return None


def _brief(space: Space) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 80 else f"{type(space).__name__}{space.shape or ''}"


def space_to_data(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [(key, space_to_data(part)) for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [space_to_data(part) for part in space.spaces]}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": space.shape}
    assert isinstance(space, spaces.Discrete)
    return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}


def space_from_data(data: dict[str, Any]) -> Space:
    match data["type"]:
        case "Box":
            return spaces.Box(data["low"], data["high"], dtype=data["low"].dtype.type)
        case "Dict":  # from pairs, which keep their order
            return spaces.Dict([(key, space_from_data(part)) for key, part in data["parts"]])
        case "Tuple":
            return spaces.Tuple(map(space_from_data, data["parts"]))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype=data["nvec"].dtype.type, start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
    return spaces.Discrete(data["n"], start=data["start"])
