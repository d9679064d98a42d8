"""Takes each group's actor out of a policy of several agents, with observations to check its file on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Dict, Discrete

from rltrain.core.specs import Obs
from rltrain.core.team import GROUPS, INDEX, NEW, OWN, PRESENT, AgentGroup
from rltrain.core.tree import map_leaves
from rltrain.envs.preprocessing import PreprocessedSpaces
from rltrain.export.module import free_name
from rltrain.export.samples import OBSERVATIONS, EpisodeSteps
from rltrain.models import Policy
from rltrain.models.solo import parts_of_group, solo_policy
from rltrain.models.views import entries_read
from rltrain.transforms import Transform, Transforms


class GroupPolicy(NamedTuple):
    """A plain policy. Its observations are one agent's, with the entry ``index_key`` if it must know which agent."""

    group: AgentGroup
    policy: Policy
    spaces: PreprocessedSpaces
    index_key: str | None

    def acts_in(self, joint: EpisodeSteps) -> bool:
        return bool(joint.obs[PRESENT][:, self.group.places].any())

    def samples_in(self, joint: EpisodeSteps) -> EpisodeSteps | Obs:
        """The steps at which its agents were present, agent after agent. Without a state, only the observations."""
        parts, places = [], range(self.group.places.start, self.group.places.stop)
        for index, place in enumerate(places):
            rows = joint.obs[PRESENT][:, place].nonzero()[: 2 * OBSERVATIONS // len(places) + 1, 0]
            obs = map_leaves(lambda stacked, at=(rows, index): stacked[at], joint.obs[GROUPS][self.group.name])
            if self.index_key:
                obs = {**(obs if isinstance(obs, dict) else {OWN: obs}), self.index_key: torch.full_like(rows, index)}
            parts.append({"obs": obs, "first": joint.obs[NEW][rows, place] != 0, "reward": joint.reward[rows]})
        steps = EpisodeSteps(**map_leaves(lambda *each: torch.cat(each), *parts))
        return steps if self.policy.is_stateful else steps.obs


def group_policies(policy: Policy, spaces: PreprocessedSpaces) -> Iterator[GroupPolicy]:
    assert spaces.lineup is not None
    for number, group in enumerate((team := spaces.lineup.team).groups):
        own, (transforms, actor) = spaces.lineup.spaces[group.agents[0]], parts_of_group(policy, number)
        seen: Any = own.observation
        # An actor without rltrain's encoders may read anything.
        if len(group.agents) > 1 and INDEX in (entries_read(actor) or [INDEX]):
            entries = dict(seen.spaces) if isinstance(seen, Dict) else {OWN: seen}
            index = free_name(INDEX, set(entries))
            alone = Policy(Transforms([_WithIndex(transforms, index, isinstance(seen, Dict))]), actor)
            seen = Dict([*entries.items(), (index, Discrete(len(group.agents)))])
        else:
            alone, index = solo_policy(policy, team, group.agents[0]), None
        yield GroupPolicy(group, alone, PreprocessedSpaces(seen, own.action, seen, [], []), index)


class _WithIndex(Transform):
    def __init__(self, transforms: Transforms, index: str, has_entries: bool) -> None:
        super().__init__()
        self.transforms, self._index, self._has_entries = transforms, index, has_entries

    def observation(self, obs: Any) -> Obs:
        own = {key: part for key, part in obs.items() if key != self._index} if self._has_entries else obs[OWN]
        return {OWN: self.transforms.observation(own), INDEX: obs[self._index]}
