"""Sorts an env's agents into groups, and gives the joint spaces in which the env looks like a single agent's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from rltrain.core.errors import InputError, suggest
from rltrain.core.settings import Count, Fraction, check_settings
from rltrain.core.specs import Field
from rltrain.core.team import GROUPS, NEW, PRESENT, STATE, AgentGroup, SelfPlay, TeamSpecs, agent_fields
from rltrain.envs.actions import limit_actions
from rltrain.envs.spaces import Spaces, space_from_data, space_to_data
from rltrain.transforms.arrays import MASK_KEY

_MOST_AGENTS = 1000


@dataclass(frozen=True)
class AgentSettings:
    """The config's ``agents`` section."""

    groups: Mapping[str, Sequence[str]] | None = None
    share: bool = True
    index: bool = True
    state: bool = False
    self_play: Literal["auto"] | bool = "auto"
    pool_size: Count = 20
    snapshot_interval: Count = 10_000
    latest_share: Fraction = 0.5

    @classmethod
    def of(cls, section: Mapping[str, Any] | None) -> "AgentSettings":
        return cls(**check_settings(cls, section or {}, "agents."))


@dataclass
class Casting:
    """What an adapter is given. The first to be made finds the ``lineup``, which may cost its env a reset."""

    settings: AgentSettings = AgentSettings()
    action_limit: float | None = None
    lineup: "Lineup | None" = None

    def cast(
        self,
        agents: Mapping[str, tuple[Space, Space]],
        state: Space | None = None,
        takes_turns: bool = False,
        is_fixed: bool = False,
    ) -> "Lineup":
        """``agents`` has each one's observation and action spaces. ``state`` is needed only with ``settings.state``."""
        limited = {name: (obs, limit_actions(action, self.action_limit)) for name, (obs, action) in agents.items()}
        self.lineup = Lineup(limited, self.settings, state if self.settings.state else None, takes_turns, is_fixed)
        return self.lineup


class Lineup:
    """``names`` lists the agents group by group, which is their order in every joint array."""

    def __init__(
        self,
        agents: Mapping[str, tuple[Space, Space]],
        settings: AgentSettings,
        state: Space | None,
        takes_turns: bool,
        is_fixed: bool,
    ) -> None:
        if not 0 < len(agents) <= _MOST_AGENTS:
            raise InputError(f"An env may have 1 to {_MOST_AGENTS:,} agents, and this one has {len(agents):,}.")
        self.settings, self.state_space = settings, state
        self.spaces = {name: _spaces_of(name, *pair) for name, pair in agents.items()}
        is_pair = len(agents) == 2 and are_alike(*self.spaces.values())
        plays_itself = takes_turns and is_pair if settings.self_play == "auto" else settings.self_play
        if plays_itself and len(agents) != 2:
            raise InputError(f"agents.self_play=true is for two players, and this env has {len(agents)}.")
        members = self._sort(as_one=bool(plays_itself and is_pair))
        self.names = [name for names in members.values() for name in names]
        pool = SelfPlay(settings.pool_size, settings.snapshot_interval, settings.latest_share) if plays_itself else None
        self.team = TeamSpecs(self._place(members), takes_turns, is_fixed, settings.index, pool)
        self.frame_fields = agent_fields(len(self.names))
        self.action_space = spaces.Dict([(name, self.spaces[name].action) for name in self.names])
        self.observation_space = self._joint_observation()

    def describe(self) -> list[str]:
        lines = [f"{len(self.names)} agents {'take turns' if self.team.takes_turns else 'act at once'}."]
        for group in self.team.groups:
            shown = group.agents if len(group.agents) <= 4 else (*group.agents[:2], "...", group.agents[-1])
            shares = ", with one policy" + " that is told each one's index" * self.team.tells_index
            lines.append(f"Group {group.name}: {', '.join(shown)}{shares * (len(shown) > 1)}")
            lines += [f"  {line}" for line in self.spaces[group.agents[0]].describe()]
        if self.settings.state:
            source = "all observations" if self.state_space is None else "the env's state()"
            lines.append(f"The state for central critics is {source}.")
        if self.team.self_play:
            lines.append("They learn by self-play, and are scored against random play. See agents.self_play.")
        return lines

    def to_data(self) -> dict[str, Any]:
        return {
            "agents": [(name, own.to_data()) for name, own in self.spaces.items()],
            "settings": asdict(self.settings),
            "state": None if self.state_space is None else space_to_data(self.state_space),
            "takes_turns": self.team.takes_turns,
            "is_fixed": self.team.is_fixed,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Lineup":
        agents = {
            name: (space_from_data(own["observation"]), space_from_data(own["action"])) for name, own in data["agents"]
        }
        state = data["state"] and space_from_data(data["state"])
        return cls(agents, AgentSettings(**data["settings"]), state, data["takes_turns"], data["is_fixed"])

    def _sort(self, as_one: bool) -> dict[str, list[str]]:
        groups = self._given_groups()
        found: dict[str, list[str]] = {}
        placed = {name for names in groups.values() for name in names}
        stems = {name: _stem(name) if self.settings.share else name for name in self.spaces if name not in placed}
        if as_one and self.settings.share and len(set(stems.values())) == 2:  # such as white and black
            stems = dict.fromkeys(stems, "players")
        for name, stem in stems.items():
            like = (key for key, (first, *_) in found.items() if stems[first] == stem and self._like(first, name))
            label = next(like, None) or _unused(
                _label(name if _label(stem) in groups | found else stem), groups | found
            )
            found.setdefault(label, []).append(name)
        return groups | found

    def _given_groups(self) -> dict[str, list[str]]:
        given, seen = self.settings.groups or {}, set()
        if given and not self.settings.share:
            raise InputError("agents.share=false gives each agent its own policy, and agents.groups shares. Set one.")
        for group, names in given.items():
            if not names or _label(str(group)) != str(group):
                raise InputError(f"agents.groups.{group} needs a name of letters, digits and _, and a list of agents.")
            for name in names:
                if name not in self.spaces:
                    raise InputError(f"agents.groups.{group}: there is no agent '{name}'. {suggest(name, self.spaces)}")
                if name in seen:
                    raise InputError(f"agents.groups lists {name} twice.")
                if not self._like(names[0], name):
                    raise InputError(
                        f"agents.groups.{group}: {names[0]} and {name} have other spaces, so they cannot share."
                    )
                seen.add(name)
        return {str(group): list(names) for group, names in given.items()}

    def _like(self, first: str, second: str) -> bool:
        return are_alike(self.spaces[first], self.spaces[second])

    def _place(self, members: Mapping[str, list[str]]) -> tuple[AgentGroup, ...]:
        groups, ends = [], [0, 0, sum(own.specs.action.continuous for own in self.spaces.values())]
        for label, names in members.items():
            specs = self.spaces[names[0]].specs
            widths = 1, specs.action.continuous, len(specs.action.choices)
            places = [slice(end, end + len(names) * width) for end, width in zip(ends, widths, strict=True)]
            groups.append(AgentGroup(label, tuple(names), specs, *places))
            ends = [place.stop for place in places]
        return tuple(groups)

    def _joint_observation(self) -> spaces.Dict:
        groups, count = self.team.groups, len(self.names)
        entries: list[tuple[str, Space]] = []
        if any(group.specs.action.mask is not None for group in groups):  # first, so that it is taken for the mask
            options = sum(sum(self.spaces[name].specs.action.choices) for name in self.names)
            entries.append((MASK_KEY, spaces.MultiBinary(options)))
        entries.append(
            (GROUPS, spaces.Dict([(each.name, _stacked(each.specs.obs, len(each.agents))) for each in groups]))
        )
        entries += [(key, spaces.MultiBinary(count)) for key in (PRESENT, NEW)]
        return spaces.Dict(entries + ([] if self.state_space is None else [(STATE, self.state_space)]))


def _spaces_of(name: str, observation: Space, action: Space) -> Spaces:
    try:
        return Spaces(observation, action)
    except InputError as error:
        raise InputError(f"The agent {name}: {str(error).partition(' Drop it')[0]}") from None


def are_alike(first: Spaces, second: Spaces) -> bool:
    """The bounds of observations may differ, since no network reads them."""
    return first.specs == second.specs and first.action == second.action


def _stem(name: str) -> str:
    return re.sub(r"[\W_]*\d+$", "", name) or "agents"


def _label(name: str) -> str:
    """Safe in a tag, a file's name and a frame's key."""
    return re.sub(r"\W+", "_", name)


def _unused(label: str, taken: Mapping[str, Any]) -> str:
    return _unused(f"{label}_", taken) if label in taken else label


def _stacked(fields: Any, count: int) -> Space:
    if not isinstance(fields, Field):
        return spaces.Dict([(key, _stacked(part, count)) for key, part in fields.items()])
    shape = (count, *fields.shape)
    if fields.kind == "choices":
        return spaces.MultiDiscrete(np.resize(fields.counts, shape), start=np.resize(fields.starts, shape))
    if fields.kind == "bits":
        return spaces.MultiBinary(shape)
    return spaces.Box(0, 255, shape, np.uint8) if fields.kind == "image" else spaces.Box(-np.inf, np.inf, shape)
