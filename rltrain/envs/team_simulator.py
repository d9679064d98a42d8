"""What the batched simulators with several agents share: each agent's tensors become those of the joint spaces."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rltrain.core.team import GROUPS, NEW, PLAYED, PRESENT, RETURN, REWARD, STATE, TERMINATED, TRUNCATED
from rltrain.core.tree import leaf_at, map_leaves
from rltrain.envs.lineup import Lineup
from rltrain.envs.simulator import Simulator
from rltrain.transforms.arrays import MASK_KEY


class TeamSimulator(Simulator):
    """All agents are there when an episode starts. Flags and rewards are ``[env, agent]``, in the lineup's order."""

    def __init__(self, lineup: Lineup, num_envs: int, device: torch.device) -> None:
        self.lineup, self.num_envs, self.device = lineup, num_envs, device
        self.observation_space, self.action_space = lineup.observation_space, lineup.action_space
        self.frame_fields = lineup.frame_fields
        self._everyone = torch.ones(num_envs, len(lineup.names), dtype=torch.bool, device=device)
        self._returns = torch.zeros(self._everyone.shape, device=device)

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns = state["returns"].to(self.device, copy=True)

    def _joint(self, seen: Mapping[str, Any], present: Tensor, new: Tensor, state: Tensor | None = None) -> Any:
        """The joint observation, from each agent's by its name."""
        groups = self.lineup.team.groups
        stacked = {
            group.name: map_leaves(lambda *own: torch.stack(own, 1), *(seen[name] for name in group.agents))
            for group in groups
        }
        obs = {GROUPS: stacked, PRESENT: present, NEW: new, STATE: state}
        if any(group.specs.action.mask is not None for group in groups):
            masks = []
            for group in groups:
                action, absent = group.specs.action, ~present[:, group.places, None]
                legal = ~absent if action.mask is None else leaf_at(stacked[group.name], action.mask).flatten(2) != 0
                masks.append((legal | absent).expand(-1, -1, sum(action.choices)).flatten(1))
            obs[MASK_KEY] = torch.cat(masks, 1)
        return obs

    def _pay(self, rewards: Tensor, terminated: Tensor, truncated: Tensor, ended: Tensor) -> dict[str, Tensor]:
        """The agents' frame fields. ``ended`` says which envs' episodes are over."""
        returns = self._returns + rewards
        self._returns = returns.masked_fill(ended[:, None], 0)
        return {REWARD: rewards, TERMINATED: terminated, TRUNCATED: truncated, RETURN: returns, PLAYED: self._everyone}
