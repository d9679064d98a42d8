"""A policy to act with and to question, in the env's own terms."""

import copy
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from operator import getitem
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from rltrain.core.devices import device_of
from rltrain.core.errors import InputError
from rltrain.core.isolation import Isolation
from rltrain.core.seeding import derive_seed, separate_randomness
from rltrain.core.specs import Obs
from rltrain.core.transfers import as_array
from rltrain.envs.actions import arrange_choices, encode_actions
from rltrain.envs.preprocessing import PreprocessedSpaces
from rltrain.envs.raw import RawReader, StandIns, Use, is_batch, unstack
from rltrain.losses import Loss
from rltrain.models import Policy, in_mode
from rltrain.models.actors import annealing_clock
from rltrain.models.memory import with_past
from rltrain.models.solo import unread_entries
from rltrain.trainer.history import History
from rltrain.trainer.roster import Roster

if TYPE_CHECKING:
    from rltrain.trainer.trainer import Trainer


class Agent:
    """Takes raw observations of the env, and gives the env's own actions, their probabilities and their values.

    ``load_policy`` returns one, and ``trainer.agent`` is one with the weights of the moment. It applies the transforms
    named in ``preprocessing`` itself. Those in ``env_changes`` act on the env, such as a frame skip, and are yours to
    apply. After training with ``env.action_mask=true``, every call also takes the ``action_mask``. After
    training with ``memory.last_reward=true``, it takes the env's ``reward`` for the previous step, if there was one.

    Calling it, or ``batch``, is a step of an episode: it advances any frame stack and memory. The other methods are
    questions, which change nothing, and take one observation or a batch.

    After a run with several agents, each call names its ``agent`` and takes that agent's own observation, with the
    ``action_mask`` if the env gives one in its infos. Each agent has a memory of its own.
    """

    def __init__(
        self,
        policy: Policy,
        spaces: PreprocessedSpaces,
        loss: Callable[[], Loss],
        frames: Callable[[], int],
        guard: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._policy, self._spaces, self._loss, self._frames, self._guard = policy, spaces, loss, frames, guard
        self.preprocessing, self.env_changes = spaces.steps, spaces.env_changes
        self._roster: Roster[Agent] = Roster(policy, spaces, loss, partial(Agent, frames=frames, guard=guard))
        if self._roster.members:  # they do all the work
            return
        with guard():
            self._stand_ins = StandIns(spaces, policy.transforms, unread_entries(policy, spaces.specs))
        self._batch: _Episodes | None = None
        self._single = self._episodes_of_batch(1)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts new episodes, and that of a trainer's agent keeps the weights of this moment."""
        frames = partial(int, self._frames())
        if self._guard is nullcontext:
            return Agent, (self._policy, self._spaces, self._loss, frames)
        policy, loss = copy.deepcopy((self._policy, self._loss()))
        return Agent, (policy.eval(), self._spaces, partial(getitem, [loss.eval()], 0), frames)

    def reset(self, agent: Any = None) -> None:
        """Call this before each episode, to empty the frame stack and the memory: of all agents, or of ``agent``."""
        if members := self._roster.members.values() if agent is None else [self._roster.find(agent)]:
            for member in filter(None, members):
                member.reset()
            return
        self._single.reset([0])
        self._batch = None

    def __call__(
        self, obs: Any, action_mask: Any = None, *, deterministic: bool = True, reward: Any = None, agent: Any = None
    ) -> Any:
        """The action for one observation. With ``deterministic=False`` it is drawn as training draws it."""
        if member := self._roster.find(agent):
            return member(self._roster.masked(agent, obs, action_mask), deterministic=deterministic)
        return self._act(self._single, [obs], None if action_mask is None else [action_mask], reward, deterministic)[0]

    def batch(
        self,
        observations: Any,
        action_mask: Any = None,
        *,
        deterministic: bool = True,
        first: Any = None,
        reward: Any = None,
        agent: Any = None,
    ) -> Any:
        """The actions for a list of observations, or for stacked ones, stacked as a vector env takes them.

        Each row is an env with a frame stack and a memory of its own. ``first`` has a flag for each row, which is
        true where the observation begins an episode.
        """
        if member := self._roster.find(agent):
            observations = self._roster.masked(agent, observations, action_mask)
            return member.batch(observations, deterministic=deterministic, first=first)
        rows, masks = self._rows(observations, action_mask)
        self._batch = episodes = self._episodes_of_batch(len(rows))
        if first is not None:
            if np.shape(first) != (len(rows),):
                raise InputError(f"first must have one flag for each of the {len(rows)} observations.")
            episodes.reset(np.flatnonzero(first).tolist())
        actions, space = self._act(episodes, rows, masks, reward, deterministic), self._spaces.action
        stacked: Any = create_empty_array(space, len(rows))
        return concatenate(space, actions, stacked)

    @torch.no_grad()
    def value(self, obs: Any, action_mask: Any = None, *, reward: Any = None, agent: Any = None) -> Any:
        """The discounted return that the critics expect, in the env's units: a float, or an array for a batch.

        An algorithm with Q-values gives that of its deterministic action.
        """
        if member := self._roster.find(agent):
            return member.value(self._roster.masked(agent, obs, action_mask))
        loss = self._loss()
        with self._guard():
            values = loss.estimate_value(self._look(obs, action_mask, reward, "ask critics"))
        if values is None:
            raise InputError(f"{loss.title} gives no values. A loss of your own needs the method estimate_value.")
        return self._in_env_units(values, obs)

    @torch.no_grad()
    def q_value(self, obs: Any, action: Any, action_mask: Any = None, *, reward: Any = None, agent: Any = None) -> Any:
        """The discounted return that the critics expect after ``action``, which is given as the env takes it.

        It is their mean, in the env's units: a float, or an array for a batch with an action for each observation.
        """
        if member := self._roster.find(agent):
            return member.q_value(self._roster.masked(agent, obs, action_mask), action)
        loss, space = self._loss(), self._spaces.action
        actions = [action]
        if is_batch(self._spaces.raw, obs):
            actions, count = unstack(space, action, "actions"), len(unstack(self._spaces.raw, obs, "observations"))
            if len(actions) != count:
                raise InputError(f"q_value needs an action for each of the {count} observations, not {len(actions)}.")
        with self._guard():
            seen = self._look(obs, action_mask, reward, "ask critics")
            values = loss.estimate_q_value(seen, torch.from_numpy(encode_actions(space, actions)).to(device_of(loss)))
        if values is None:
            raise InputError(
                f"{loss.title} learns no Q-values. Ask for value(obs), or give a loss of your own estimate_q_value."
            )
        return self._in_env_units(values, obs)

    @torch.no_grad()
    def probabilities(self, obs: Any, action_mask: Any = None, *, reward: Any = None, agent: Any = None) -> Any:
        """The probability of each discrete option, as an array whose first element is for the space's ``start``.

        Several choices give a list of such arrays, and a Dict or Tuple gives the same structure, with None for a Box.
        For a batch, each array has a row for each observation.
        """
        if member := self._roster.find(agent):
            return member.probabilities(self._roster.masked(agent, obs, action_mask))
        actor = self._policy.actor
        if not self._spaces.specs.action.choices:
            raise InputError("Continuous actions have no probabilities. Draw some with deterministic=False.")
        if actor.is_stateful:  # unlike a memory, its own state reaches only its ``act``
            raise InputError(f"{type(actor).__name__} keeps state, so an observation alone gives no probabilities.")
        with self._guard():
            choices = actor.probabilities(self._look(obs, action_mask, reward, "ask actor"))
        if choices is None:
            raise InputError(f"{type(actor).__name__} learns no probabilities. For DQN, ask for q_value(obs, action).")
        rows = slice(None) if is_batch(self._spaces.raw, obs) else 0
        return arrange_choices(self._spaces.action, (each[rows].numpy(force=True) for each in choices))

    @torch.no_grad()
    def _act(
        self, episodes: "_Episodes", rows: list[Any], masks: list[Any] | None, reward: Any, deterministic: bool
    ) -> Any:
        if not deterministic and (clock := annealing_clock(episodes.state)) is not None:
            clock.fill_(self._frames())
        with self._guard():
            actions = episodes.act(rows, masks, reward, explore=not deterministic)
        return self._spaces.decode_actions(actions.cpu().numpy())

    def _look(self, obs: Any, mask: Any, reward: Any, use: Use) -> Obs:
        """What the networks see of one observation or a batch, with no step taken."""
        if is_batch(self._spaces.raw, obs):
            rows, masks = self._rows(obs, mask)
            episodes = self._episodes_of_batch(len(rows))
        else:
            episodes, rows, masks = self._single, [obs], None if mask is None else [mask]
        return episodes.look(rows, masks, reward, use)

    def _rows(self, observations: Any, mask: Any) -> tuple[list[Any], list[Any] | None]:
        rows = unstack(self._spaces.raw, observations, "observations")
        masks = None if mask is None else unstack(None, mask, "masks")
        if not rows or (masks is not None and len(masks) != len(rows)):
            raise InputError("A batch needs at least one observation, and any action_mask needs a row for each.")
        return rows, masks

    def _episodes_of_batch(self, count: int) -> "_Episodes":
        if self._batch is not None and (followed := len(self._batch.first)) == count:
            return self._batch
        if self._batch is not None and (self._batch.reader.remembers or self._policy.is_stateful):
            raise InputError(
                f"The policy is in the episodes of {followed} envs, and this batch has {count}. Call reset() first."
            )
        with self._guard():
            return _Episodes(self._policy, self._spaces, self._stand_ins, count)

    def _in_env_units(self, values: Tensor, obs: Any) -> Any:
        values = self._policy.transforms.unscale(values)
        return values.numpy(force=True) if is_batch(self._spaces.raw, obs) else values.item()


class _Episodes:
    """What an agent keeps between the steps of ``count`` envs."""

    def __init__(self, policy: Policy, spaces: PreprocessedSpaces, stand_ins: StandIns, count: int) -> None:
        self._policy, memory = policy, policy.recollection
        self.reader = RawReader(spaces, policy.transforms, stand_ins, count, has_memory=memory is not None)
        self.first, self.state = torch.ones(count, dtype=torch.bool), policy.initial_state(count)
        self._history = memory and History(policy, memory, spaces.specs.zero_obs(count), count)
        self._reads_reward = memory is not None and "last_reward" in self.state

    def reset(self, rows: Sequence[int]) -> None:
        self.first[rows] = True
        self.reader.reset(rows)
        if self._history:
            self._history.reset(rows)

    def act(self, rows: list[Any], masks: list[Any] | None, reward: Any, explore: bool) -> Tensor:
        rewarded = self._rewarded(reward, needed=~self.first) if self._reads_reward else {}
        obs = self.reader.read(rows, masks, "act")
        self.state |= rewarded  # only now, so that a call that is refused changes nothing
        if self._history:
            self._history.add(obs, self.first, self.state)
        actions = self._policy.act(obs, self.first, self.state, explore)
        self.first.fill_(False)
        return actions

    def look(self, rows: list[Any], masks: list[Any] | None, reward: Any, use: Use) -> Obs:
        """A row that is given just as it was for the latest action stands for that step, and any other for the next."""
        repeated, rewarded = self.reader.repeated(rows, masks), {}
        if self._reads_reward:
            again = torch.tensor(repeated)
            rewarded = self._rewarded(reward, needed=~self.first & ~again)
            if reward is not None:
                repeated = (again & (rewarded["last_reward"] == self.state["last_reward"]).cpu()).tolist()
        obs = self._policy.prepare(self.reader.read(rows, masks, use, repeated))
        return with_past(obs, self._history.past(self.first, self.state | rewarded, repeated)) if self._history else obs

    def _rewarded(self, reward: Any, needed: Tensor) -> dict[str, Tensor]:
        """The entry of the state that holds ``reward``. It may be None if it is ``needed`` in no row."""
        count, device = len(self.first), self.state["last_reward"].device
        if reward is None and needed.any():
            raise InputError(
                "This policy was trained with memory.last_reward=true. After an episode's first step, pass the env's "
                "reward for the previous step, as in policy(obs, reward=reward). Call reset() before each episode."
            )
        with suppress(TypeError, ValueError):
            values = np.zeros(count) if reward is None else as_array(reward).astype(np.float64).reshape(count)
            if (rewards := torch.tensor(values, dtype=torch.float32)).isfinite().all():
                return {"last_reward": rewards.to(device)}
        wanted = "one finite number" + f" for each of the {count} observations" * (count > 1)
        raise InputError(f"reward must be {wanted}, not {reprlib.repr(reward)}.")


def live_agent(trainer: "Trainer") -> Agent:
    """It shares the trainer's networks, and leaves their modes and the run's generators as it found them."""
    run_seed, own, frames, calls = torch.initial_seed(), Isolation(), -1, 0

    @contextmanager
    def guard() -> Iterator[None]:
        nonlocal frames, calls
        # Counted from the start of each iteration, so that a resumed run draws the same.
        frames, calls = trainer.frames, calls + 1 if frames == trainer.frames else 0
        own.seed(seed := derive_seed(run_seed, f"agent at {frames}", calls))
        # The quick isolation does not cover the generator of MPS.
        on_mps = separate_randomness(seed) if trainer.learner.device.type == "mps" else nullcontext()
        with own, on_mps, torch.no_grad(), in_mode(trainer.loss, False), in_mode(trainer.policy, False):
            yield

    agent = Agent(trainer.policy, trainer.envs.spaces, lambda: trainer.loss, lambda: trainer.frames, guard)
    frames = -1  # making it does not count, since a resumed run makes it later
    return agent
