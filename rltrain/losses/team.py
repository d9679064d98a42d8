"""Trains several agents with a single agent's loss for each group, which sees only rows of agents that were present."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.core.specs import Obs, Specs
from rltrain.core.team import ACTIONS, LEARNS, PRESENT, REWARD, STATE, TERMINATED, TRUNCATED, AgentGroup
from rltrain.core.tree import map_leaves, without_keys
from rltrain.losses.loss import Batch, Loss, Objective, frozen_copy
from rltrain.models import ValueCritic, in_mode
from rltrain.models.joint_memory import JointMemory, with_own_past
from rltrain.models.memory import memories_in
from rltrain.models.team import TeamActor
from rltrain.models.views import (
    FrameCritic,
    JointAction,
    JointState,
    agent_specs,
    entries_read,
    flat_rows,
    for_each,
    joint_action,
    own_actions,
    own_obs,
    own_values,
    state_width,
)

_OBSERVED = ("obs", "next_obs")
_OF_THE_CLASS = ("on_policy", "needs_rewards", "needs_next_action", "is_offline", "rollout_frames", "built_from")


def make_team(specs: Specs, make: Callable[[Specs], Loss]) -> "Team":
    """``make`` makes one group's loss."""
    assert specs.team is not None
    members = [make(agent_specs(specs, group, on_policy=True)) for group in specs.team.groups]
    if not members[0].on_policy and STATE in entries_read(members[0]):  # which only making one can show
        members = [make(agent_specs(specs, group, on_policy=False)) for group in specs.team.groups]
    kind: type[Team] = members[0].team_class or Team
    return kind(specs, members)


class Team(Loss):
    """Its settings are those of its ``members``, and setting one sets it in all."""

    actor: TeamActor

    def __init__(self, specs: Specs, members: Sequence[Loss]) -> None:
        nn.Module.__init__(self)
        assert specs.team is not None
        first, self._team = members[0], specs.team
        self._groups, self._reads = specs.team.groups, [entries_read(member) for member in members]
        self._require_supported(specs, members)
        self._observed: dict[str, dict[str, str]] = {}  # by group: the prepared fields that hold obs or next_obs
        self.members: Any = nn.ModuleList(members)
        opponents = [frozen_copy(member.actor) for member in members] if specs.team.self_play else []
        self.actor = TeamActor(specs, [member.actor for member in members], opponents)
        self.actor.rollout_frames = first.rollout_frames if first.on_policy else None  # type: ignore[assignment]
        self.state = JointState(specs) if self._reads_state() else None
        self.actions = JointAction(specs) if any(ACTIONS in each for each in self._reads) else None
        self.joint_memories = dict(self.actor.joint_memories)
        for group, member in zip(self._groups, members, strict=True):
            width = agent_specs(specs, group, first.on_policy).obs[STATE].width  # type: ignore[index, union-attr]
            if STATE in entries_read(member) and width < state_width(specs):
                member.state_summary = nn.Linear(state_width(specs), width)
            critic = getattr(member, "critic", None)
            if type(critic) is ValueCritic and entries_read(critic) == {STATE} and not memories_in(member):
                member.critic = FrameCritic(critic)
            for memory in (each for each in memories_in(member) if each not in self.joint_memories):
                self.joint_memories[memory] = JointMemory(memory, group, specs.action, self._observe)
        settings = {name: value for name, value in vars(first).items() if name[0] != "_"}
        vars(self).update(settings | {name: getattr(first, name) for name in _OF_THE_CLASS})

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and not isinstance(value, nn.Module) and "gamma" in vars(self):
            for member in self.members:
                setattr(member, name, value)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        with suppress(AttributeError):
            return super().__getattr__(name)
        raise AttributeError(f"The loss of several agents has no '{name}'. Each group's networks are in its members.")

    @property
    def lr(self) -> float:
        """A member may have changed its own."""
        if len(rates := {member.lr for member in self.members}) > 1:
            raise InputError("All groups have one loss.lr. Scale a group's with loss.lr_scales, by its objectives.")
        return float(*rates)

    @lr.setter
    def lr(self, rate: float) -> None:
        vars(self)["lr"] = rate

    @property
    def title(self) -> str:
        return "MA" * (STATE in self._reads[0]) + str(self.members[0].title)

    def objectives(self) -> list[Objective]:
        return [
            replace(
                each,
                name=self._tag(each.name, group),
                function=partial(self._value, each, group),
                trains=_with_summary(each.trains, member),
            )
            for group, member in zip(self._groups, self.members, strict=True)
            for each in member.objectives()
        ]

    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        return [pair for member in self.members for pair in member.targets()]

    def has_drifted(self, epoch_mean: Callable[[str], float]) -> bool:
        verdicts = []
        for group, member in zip(self._groups, self.members, strict=True):
            with suppress(KeyError):  # a group that was absent has logged nothing
                verdicts.append(member.has_drifted(lambda tag, group=group: epoch_mean(self._tag(tag, group))))
        return any(verdicts)

    def prepare(self, rollout: Batch) -> dict[str, Any]:
        """Each member prepares its agents' frames as one long column, in which each stretch is ``done`` at its end."""
        (steps, envs), prepared = rollout.done.shape, dict[str, Any]()
        joint = Batch(**flat_rows(_fields_of(rollout) | {role: getattr(rollout, role) for role in _OBSERVED}))
        episodes = (rollout.done.cumsum(0) - rollout.done.long()).flatten()
        for group, member in zip(self._groups, self.members, strict=True):
            valid, columns = self._valid(joint, group), envs * len(group.agents)
            column, step = valid.view(steps, columns).T.nonzero(as_tuple=True)
            places = step * columns + column if len(step) else step.new_zeros(1)
            stretch = places % columns * steps + for_each(episodes, group)[places]
            own = self._batch_of(joint, group, places[:, None])
            own.done = own.terminated | own.truncated | (stretch != stretch.roll(-1))[:, None]
            own.over_rows, given = rollout.over_rows, {role: getattr(own, role) for role in _OBSERVED}
            fields = member.prepare(own)
            if len(step):
                self._pass_on_metrics(own, rollout, group)
            roles = {name: role for name in fields for role in given if fields[name] is given[role]}
            self._observed[group.name] = roles

            def in_frames(rows: Tensor, places: Tensor = places, count: int = len(valid)) -> Tensor:
                whole = rows.new_zeros(count, *rows.shape[2:]).index_copy_(0, places, rows[:, 0])
                return whole.unflatten(0, (steps, envs, -1))

            others = {name: field for name, field in fields.items() if name not in roles}
            prepared[group.name] = map_leaves(in_frames, others)
        observed = {role for each in self._observed.values() for role in each.values()} | {"obs"}
        kept = [*sorted(observed), *[LEARNS] * hasattr(rollout, LEARNS)]
        return {name: getattr(rollout, name) for name in kept} | {"prepared": prepared}

    def _value(self, objective: Objective, group: AgentGroup, batch: Batch) -> Tensor:
        if not hasattr(batch, "of_groups"):  # for all at once, before any objective has moved the weights
            batch.of_groups = {each.name: self._minibatch(batch, each) for each in self._groups}
        own, has_rows = batch.of_groups[group.name]
        value = objective.function(own)
        self._pass_on_metrics(own, batch, group)
        if has_rows is None:
            return value
        tags = *own.metrics, f"loss/{objective.name}", f"grad_norm/{objective.name}"
        batch.metric_counts = getattr(batch, "metric_counts", {}) | {self._tag(tag, group): has_rows for tag in tags}
        return value * has_rows

    def _minibatch(self, batch: Batch, group: AgentGroup) -> tuple[Batch, Tensor | None]:
        """Rows of present agents take the places of the others, so that shapes stay fixed and no loss needs a mask."""
        places = has_rows = None
        if not self._team.is_fixed or self._team.self_play:
            valid = self._valid(batch, group)
            places, has_rows = _round_and_round(
                valid, len(batch.obs[PRESENT]) if self._team.takes_turns else len(valid)
            )
        if not self.on_policy:
            return self._batch_of(batch, group, places), has_rows
        observed = {
            name: self._rows_of(getattr(batch, role), group, places)
            for name, role in self._observed[group.name].items()
        }
        if isinstance(getattr(self.members[self._groups.index(group)], "critic", None), FrameCritic):
            states = self._state_for(batch.obs, group)
            frames = for_each(torch.arange(len(states), device=states.device), group)
            observed["obs"][FrameCritic.FRAMES] = states, _pick(frames, places)
        return Batch(**_pick(flat_rows(batch.prepared[group.name]), places), **observed), has_rows

    def _batch_of(self, joint: Batch, group: AgentGroup, places: Tensor | None) -> Batch:
        terminated, over = own_values(getattr(joint, TERMINATED), group), joint.terminated | joint.truncated
        fields = {
            "action": own_actions(joint.action, group),
            "reward": own_values(getattr(joint, REWARD), group),
            "terminated": terminated,
            "truncated": own_values(getattr(joint, TRUNCATED), group) | (for_each(over, group) & ~terminated),
            "discount": self.gamma * (1 - terminated.float()),
        }
        others = without_keys(_fields_of(joint), [*fields, REWARD, TERMINATED, TRUNCATED, LEARNS, "target_action"])
        fields |= {name: for_each(values, group) for name, values in others.items()}  # such as a sampler's weight
        now, then = self._others_actions(joint, group)
        obs, next_obs = self._rows_of(joint.obs, group, places, now), self._rows_of(joint.next_obs, group, places, then)
        return Batch(**_pick(fields, places), obs=obs, next_obs=next_obs)

    def _others_actions(self, joint: Batch, group: AgentGroup) -> tuple[Tensor | None, Tensor | None]:
        """Those that were taken, and those that their targets would take next, as in MADDPG (Lowe et al., 2017)."""
        if self.actions is None:
            return None, None
        if not hasattr(joint, "target_action"):
            with torch.no_grad(), in_mode(self, training=False):
                pairs = zip(self._groups, self.members, strict=True)
                actions = [member.target_action(own_obs(joint.next_obs, each)) for each, member in pairs]
            joint.target_action = joint_action(actions, self._team)
        now = self.actions(joint.action, joint.obs[PRESENT], group)
        return now, self.actions(joint.target_action, goes_on(joint), group)

    def _rows_of(self, obs: Obs, group: AgentGroup, places: Tensor | None, actions: Tensor | None = None) -> Obs:
        rows = _pick(self._observe(obs, group) | ({} if actions is None else {ACTIONS: actions}), places)
        return with_own_past(rows, places, obs, self.joint_memories, group, keep=places is not None and places.ndim > 1)

    def _observe(self, obs: Obs, group: AgentGroup) -> dict[str, Any]:
        rows = own_obs(obs, group, reads := self._reads[self._groups.index(group)])
        return rows | ({STATE: for_each(self._state_for(obs, group), group)} if STATE in reads else {})

    def _state_for(self, obs: Obs, group: AgentGroup) -> Tensor:
        assert self.state is not None
        summary = getattr(self.members[self._groups.index(group)], "state_summary", None)
        return summary(self.state(obs)) if summary else self.state(obs)

    def _valid(self, joint: Batch, group: AgentGroup) -> Tensor:
        present = own_values(joint.obs[PRESENT], group) != 0
        return present & own_values(getattr(joint, LEARNS), group) if hasattr(joint, LEARNS) else present

    def _tag(self, tag: str, group: AgentGroup) -> str:
        return f"{tag}/{group.name}" if len(self._groups) > 1 else tag

    def _pass_on_metrics(self, own: Batch, joint: Batch, group: AgentGroup) -> None:
        joint.metrics |= {self._tag(tag, group): value for tag, value in own.metrics.items()}

    def _reads_state(self) -> bool:
        return any(STATE in each for each in self._reads)

    def _require_supported(self, specs: Specs, members: Sequence[Loss]) -> None:
        first, team, reads = members[0], self._team, set().union(*self._reads)
        has_memory = any(map(memories_in, members))
        refusals = {
            "An agent acts on its own observation, so loss.actor_keys cannot name state or actions.": (
                entries_read(first.actor) & {STATE, ACTIONS}
            ),
            f"{first.title} has no Q-critics, so loss.critic_keys cannot name actions.": ACTIONS in reads
            and first.on_policy,
            "A central critic needs agents that act at once, and these take turns. Use loss=ppo or loss=dqn.": (
                team.takes_turns and (reads & {STATE, ACTIONS} or first.team_class)
            ),
            "A critic that reads the others' actions cannot have a memory. Use loss=mappo or loss=qmix with one.": (
                ACTIONS in reads and has_memory
            ),
            "memory is not supported where agents take turns or learn by self-play. Use memory=none.": (
                has_memory and (team.takes_turns or team.self_play)
            ),
            "memory.last_reward is not supported with several agents.": specs.memory and specs.memory.last_reward,
            f"{type(first.actor).__name__} adds frame fields, which is not supported with several agents.": (
                first.actor.frame_fields
            ),
        }
        for refusal in (refusal for refusal, applies in refusals.items() if applies):
            raise InputError(refusal)


def _fields_of(batch: Batch) -> dict[str, Tensor]:
    return {name: value for name, value in vars(batch).items() if isinstance(value, Tensor) and value.ndim}


def _with_summary(trained: nn.Module | nn.Parameter, member: Loss) -> nn.Module | nn.Parameter:
    """The layer that sums the state up is trained with whatever reads it."""
    if isinstance(trained, nn.Module) and hasattr(member, "state_summary") and STATE in entries_read(trained):
        return nn.ModuleList([trained, member.get_submodule("state_summary")])
    return trained


def goes_on(joint: Batch) -> Tensor:
    """``[batch, agent]``: 1 for each agent that has a future after this step, also where it is only cut short."""
    return torch.maximum(joint.obs[PRESENT] * (1 - getattr(joint, TERMINATED).float()), joint.next_obs[PRESENT])


def _round_and_round(valid: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``count`` places of valid rows, from the first again when they run out, and 0 if there are none or else 1."""
    so_far = valid.cumsum(0)
    total = so_far[-1].clamp(min=1)
    places = torch.searchsorted(so_far, torch.arange(count, device=valid.device) % total + 1)
    return places.clamp(max=len(valid) - 1), (so_far[-1] > 0).float()


def _pick(rows: Any, places: Tensor | None) -> Any:
    if places is None:
        return rows
    return map_leaves(lambda tensor: tensor.index_select(0, places.flatten()).unflatten(0, places.shape), rows)
