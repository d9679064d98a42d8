"""Gives an encoder a memory, and observations the past that it reads.

A loss sees flat rows of observations, with a memory as without. Their ``Past`` travels on their tensors, so the loss
only passes them on, and a network that has no memory reads them as ever.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError, suggest
from rltrain.core.imports import locate
from rltrain.core.settings import Count, Rule, Whole, check_settings, checked, parameters_of
from rltrain.core.specs import ActionSpec, Field, Obs, Specs
from rltrain.core.tree import leaves, map_leaves
from rltrain.models.cells import CELLS, make_cell
from rltrain.models.encoder import Encoded, Features, OneHot

ENV_REWARD = "env_reward"  # the frame field with the reward that a memory reads, which no hook has shaped
_AT_MOST_4096 = Rule(lambda value: value <= 4096, "at most 4,096")


@checked
def with_memory(
    specs: Specs,
    cell: str | Callable[..., nn.Module] = "gru",
    *,
    size: Annotated[Count, _AT_MOST_4096] = 64,
    sequence_length: Annotated[Count, _AT_MOST_4096] | None = None,
    burn_in: Annotated[Whole, _AT_MOST_4096] | None = None,
    last_action: bool = True,
    last_reward: bool = False,
    skip: bool = True,
    shared: bool = False,
    **cell_settings: Any,
) -> Specs:
    """The specs from which any loss makes its networks with a memory, as in ``make_sac_loss(with_memory(specs))``.

    ``cell`` is "gru", "lstm", "linear", or a class of your own, which is called with its number of inputs, ``size``
    and the remaining keywords. It reads the encoded observation and, if asked for, the ``last_action`` and the
    ``last_reward``. With ``skip``, the network after it gets these as well as its output. The actor and the critics
    have a memory each, unless it is ``shared``.

    An update learns from sequences of ``sequence_length`` steps. Off-policy, ``burn_in`` earlier steps come first,
    which only fill the memory.
    """
    if not isinstance(specs, Specs):
        raise InputError(f"with_memory takes envs.specs first, not a {type(specs).__name__}.")
    if isinstance(cell, nn.Module) or not (isinstance(cell, str) or callable(cell)):
        raise InputError(f"A cell is given by its name or class, since each network makes its own, and not as {cell}.")
    if isinstance(cell, str) and cell.isidentifier() and cell not in CELLS:
        raise InputError(f"There is no memory '{cell}'. {suggest(cell, CELLS)}")
    kind = (CELLS.get(cell) or locate(cell)) if isinstance(cell, str) else cell
    arguments = check_settings(kind, cell_settings, "memory.", list(parameters_of(kind)[0])[:2])
    bound = partial(kind, **convert_arguments(kind, arguments, "memory."))
    settings = MemorySettings(bound, size, sequence_length, burn_in, last_action, last_reward, skip, shared)
    return replace(specs, memory=settings)


@dataclass(frozen=True)
class MemorySettings:
    cell: partial[Any]
    size: int
    sequence_length: int | None
    burn_in: int | None
    last_action: bool
    last_reward: bool
    skip: bool
    shared: bool

    def around(self, encoder: Features, action: ActionSpec) -> Features:
        return encoder if memories_in(encoder) else Memory(encoder, action, self)


class Last(NamedTuple):
    """The step before each row's observation. Where that is the ``first`` of an episode, there was none."""

    action: Tensor
    reward: Tensor  # after the transforms
    first: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Last":
        return Last(*map(function, self))


class Memory(Features):
    """An encoder, and a cell that reads its features step by step."""

    def __init__(self, encoder: Features, action: ActionSpec, settings: MemorySettings) -> None:
        super().__init__()
        self.encoder, self.action, self.settings = encoder, action, settings
        choices = Field("choices", (len(action.choices),), action.choices, (0,) * len(action.choices))
        self.one_hot = OneHot(choices) if action.choices else None
        action_width = action.continuous + choices.width
        self.input_size = encoder.width + action_width * settings.last_action + settings.last_reward
        self.cell = make_cell(settings.cell, self.input_size, settings.size)
        self.width = self.cell.size + self.input_size * settings.skip

    def encode(self, obs: Obs) -> Tensor:
        return past_of(obs).recall(self, _bare(obs))

    def once(self, obs: Obs) -> Obs:
        if isinstance(past := past_of(obs), Sequences):  # another memory may read the same encoder
            obs = with_past(_bare(obs), replace(past, obs=self.encoder.once(past.obs)))
        return super().once(obs)

    def for_sharing(self) -> Features:
        return self if self.settings.shared else Memory(self.encoder, self.action, self.settings)

    def inputs(self, encoded: Tensor, last: Last) -> Tensor:
        """What the cell reads, for flat rows."""
        parts = []
        if self.settings.last_action:
            continuous, choices = last.action.split([self.action.continuous, len(self.action.choices)], dim=1)
            parts += [continuous.clamp(-1, 1)] if self.action.continuous else []  # as the env got it
            parts += [self.one_hot(choices)] if self.one_hot else []
        if self.settings.last_reward:
            parts.append(last.reward[:, None])
        return torch.cat([encoded, *(torch.where(last.first[:, None], 0.0, x) for x in parts)], dim=1)

    def features(self, inputs: Tensor, state: Tensor) -> Tensor:
        output = state[:, : self.cell.size]
        return torch.cat([output, inputs], dim=1) if self.settings.skip else output


def memories_in(module: nn.Module) -> list[Memory]:
    if (joint := getattr(module, "joint_memories", None)) is not None:  # of several agents
        return list(joint.values())
    return [each for each in module.modules() if isinstance(each, Memory)]


class Past:
    """What came before some rows of observations."""

    def recall(self, memory: Memory, obs: Obs) -> Tensor:
        """The memory's features, once it has read this past and then ``obs``."""
        raise NotImplementedError


@dataclass
class OneStep(Past):
    """Each row is one step on from a known state. ``after`` keeps the new state of each memory that has taken it."""

    before: Callable[[Memory], Tensor]
    last: Last
    after: dict[Memory, Tensor] = field(default_factory=dict)

    def recall(self, memory: Memory, obs: Obs) -> Tensor:
        inputs = memory.inputs(memory.encoder(obs), self.last)
        before = torch.where(self.last.first[:, None], 0.0, self.before(memory))
        state = self.after[memory] = memory.cell(inputs, before)
        return memory.features(inputs, state)


@dataclass
class Sequences(Past):
    """``count`` sequences as flat rows, one step after the other. The observations are those in ``rows``.

    A memory that has no state in ``start`` begins from 0.
    """

    obs: Obs
    last: Last
    count: int
    rows: slice
    start: Mapping[Memory, Tensor]

    def recall(self, memory: Memory, obs: Obs) -> Tensor:
        inputs, states = self._unroll(memory)
        return memory.features(inputs[self.rows], states[self.rows])

    def successors(self, places: Tensor, action: Tensor, reward: Tensor) -> OneStep:
        """The past of the observations that follow the rows at ``places``, even if an episode ends there."""
        last = Last(action, reward, torch.zeros_like(reward, dtype=torch.bool))
        return OneStep(lambda memory: self._unroll(memory)[1].index_select(0, places), last)

    def _unroll(self, memory: Memory) -> tuple[Tensor, Tensor]:
        inputs = memory.inputs(memory.encoder(self.obs), self.last)
        start = self.start[memory] if memory in self.start else inputs.new_zeros(self.count, memory.cell.state_size)
        steps, first = (each.unflatten(0, (-1, self.count)) for each in (inputs, self.last.first))
        return inputs, memory.cell.unroll(steps, first, start).flatten(0, 1)


@dataclass
class Placed(Past):
    """Which ``frames`` of a larger set some observations are, whose features ``look_up`` knows."""

    look_up: Callable[[Memory, Obs, Tensor], Tensor]
    frames: Tensor

    def recall(self, memory: Memory, obs: Obs) -> Tensor:
        return self.look_up(memory, obs, self.frames.flatten())


def with_past(obs: Obs, past: Past) -> Obs:
    def marked(tensor: Tensor) -> Tensor:
        vars(view := tensor.view_as(tensor))["past"] = past
        return view

    return map_leaves(marked, obs)


def past_of(obs: Obs) -> Past:
    pasts = [getattr(tensor, "past", None) for _, tensor in leaves(_bare(obs))]
    if any(past is None for past in pasts):
        raise InputError(
            "A network with a memory was given observations without their past. In a loss or a sampler, pass batch.obs "
            "and batch.next_obs on as they are, and change them only by a transform. To act, use an agent, such as "
            "trainer.agent, or policy.act."
        )
    assert pasts[0] is not None
    return pasts[0]


def _bare(obs: Obs) -> Obs:
    return _bare(obs.obs) if isinstance(obs, Encoded) else obs


class Recollection:
    """Lays the states of some memories side by side, and keeps them from one step of an episode to the next."""

    def __init__(self, memories: list[Memory]) -> None:
        self.memories, self.sizes = memories, [memory.cell.state_size for memory in memories]

    def initial_state(self, count: int) -> dict[str, Tensor]:
        """Whoever steps the env writes its ``last_reward``, and ``last_action`` if it replaces the policy's."""
        state = {"memory": torch.zeros(count, sum(self.sizes))}
        for memory in self.memories:
            state |= {"last_action": torch.zeros(count, memory.action.size)} if memory.settings.last_action else {}
            state |= {"last_reward": torch.zeros(count)} if memory.settings.last_reward else {}
        return state

    def split(self, states: Tensor) -> dict[Memory, Tensor]:
        return dict(zip(self.memories, states.split(self.sizes, dim=-1), strict=True))

    def step(self, state: Mapping[str, Tensor], first: Tensor, scale: Callable[[Tensor], Tensor]) -> OneStep:
        """The past of the next observation. ``scale`` is what the transforms do to a reward."""
        reward = scale(state["last_reward"]) if "last_reward" in state else first  # a stand-in, which nothing reads
        return OneStep(self.split(state["memory"]).__getitem__, Last(state.get("last_action", first), reward, first))

    def advance(self, state: Mapping[str, Tensor], step: OneStep, obs: Obs, action: Tensor) -> None:
        """Write the state that follows ``obs`` and ``action``."""
        for memory in (memory for memory in self.memories if memory not in step.after):
            step.recall(memory, obs)
        state["memory"].copy_(torch.cat([step.after[memory] for memory in self.memories], dim=1))
        if "last_action" in state:
            state["last_action"].copy_(action)
