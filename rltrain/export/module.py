"""A policy in the env's own terms, as one torch module that can be exported."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rltrain.core.specs import Obs
from rltrain.core.tree import leaf_at, map_with_paths
from rltrain.envs.preprocessing import ACTION_MASK, PreprocessedSpaces
from rltrain.export.state import PackedState
from rltrain.models import Policy
from rltrain.models.policy import without_fields
from rltrain.models.solo import unread_entries
from rltrain.transforms.arrays import MASK_KEY, Place, parts_of


class Port(NamedTuple):
    """An input or output of the file: a batch of one array of a space."""

    name: str
    place: Place
    space: Any

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(map(str, self.place))

    @property
    def dtype(self) -> np.dtype:
        dtype = np.dtype(self.space.dtype)
        return np.dtype(np.float64) if dtype.type is np.longdouble else dtype  # which neither runtime has

    def zeros(self, rows: int) -> Tensor:
        return torch.from_numpy(np.zeros((rows, *self.space.shape), self.dtype))

    def to_data(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype.name, "shape": ["batch", *self.space.shape]}


class ExportedPolicy(nn.Module):
    """From a batch of observations to the env's actions. Each is a tensor, or a dict by name if it has parts."""

    def __init__(self, policy: Policy, env_spaces: PreprocessedSpaces) -> None:
        super().__init__()
        self._names: set[str] = set()
        unread, (inputs, self.actions) = unread_entries(policy, env_spaces.specs), _ports(env_spaces, self._names)
        self.policy, self.fields = policy, without_fields(env_spaces.specs.obs, unread)
        self.observations = [port for port in inputs if port.path not in unread]
        self.inputs, self.outputs = self.observations, self.actions
        self.decoders, number, choice = nn.ModuleList(), 0, env_spaces.specs.action.continuous
        for port in self.actions:
            size = math.prod(port.space.shape)
            if isinstance(port.space, spaces.Box):
                self.decoders.append(_Scale(port, slice(number, number := number + size)))
            else:
                self.decoders.append(_Offset(port, slice(choice, choice := choice + size)))

    def forward(self, observation: Any) -> Any:
        return self._decoded(self.policy(self._stored(observation)))

    def arguments(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Those of ``forward``, from a value for each input."""
        count = len(self.observations)
        return _pack(self.observations, inputs[:count]), *inputs[count:]

    def results(self, returned: Any) -> list[Tensor]:
        """A tensor for each output, from what ``forward`` returns."""
        return _unpack(self.actions, returned)

    def input_arrays(self, obs: Obs) -> list[np.ndarray]:
        """Stored observations, back in the types of the env's space."""
        return [leaf_at(obs, port.path).numpy().astype(port.dtype) for port in self.observations]

    def _stored(self, observation: Any) -> Obs:
        parts = _unpack(self.observations, observation)
        given = dict(zip((port.path for port in self.observations), parts, strict=True))
        return map_with_paths(lambda path, field: given[path].to(field.dtype), self.fields)

    def _decoded(self, action: Tensor) -> Any:
        return _pack(self.actions, [decode(action) for decode in self.decoders])


class StatefulExport(ExportedPolicy):
    """It also takes the policy's state, and any reward that the policy reads, and returns the next state."""

    def __init__(self, policy: Policy, env_spaces: PreprocessedSpaces) -> None:
        super().__init__(policy, env_spaces)
        self.state = PackedState(policy)

        def port(name: str, *shape: int) -> Port:
            return Port(free_name(name, self._names), (), spaces.Box(-np.inf, np.inf, shape))

        before, after = port("state", self.state.width), port("next_state", self.state.width)
        reward = [port("reward")] if self.state.takes_reward else []
        self.inputs, self.outputs = [*self.observations, before, *reward], [*self.actions, after]
        self.roles = {"input": before.name, "output": after.name, "reward": reward[0].name if reward else None}

    def forward(self, observation: Any, state: Tensor, reward: Tensor | None = None) -> Any:  # type: ignore[override]
        first, entries = self.state.begin(state)
        entries |= {} if reward is None else {"last_reward": reward}
        action = self.policy.act(self._stored(observation), first, entries, explore=False)
        return self._decoded(action), self.state.pack(entries, first)

    def results(self, returned: Any) -> list[Tensor]:
        return [*super().results(returned[0]), returned[1]]


def _pack(ports: Sequence[Port], values: Sequence[Any]) -> Any:
    return {port.name: value for port, value in zip(ports, values, strict=True)} if ports[0].place else values[0]


def _unpack(ports: Sequence[Port], packed: Any) -> list[Any]:
    return [packed[port.name] for port in ports] if ports[0].place else [packed]


class _Decoder(nn.Module):
    """Makes one output from its columns of the policy's action vector."""

    def __init__(self, port: Port, columns: slice) -> None:
        super().__init__()
        self.columns, self.shape, self.dtype = columns, port.space.shape, port.zeros(0).dtype

    def forward(self, action: Tensor) -> Tensor:
        return self.decode(action[:, self.columns]).to(self.dtype).reshape(-1, *self.shape)

    def decode(self, columns: Tensor) -> Tensor:
        raise NotImplementedError


class _Scale(_Decoder):
    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, port: Port, columns: slice) -> None:
        super().__init__(port, columns)
        low, high = (bound.astype(np.float64).ravel() for bound in (port.space.low, port.space.high))
        # Many runtimes lack float64, so only bounds that float32 may not hold get it.
        exact = torch.float32 if np.can_cast(port.dtype, np.float32) else torch.float64
        for name, values in {"low": low, "high": high, "centre": (high + low) / 2, "radius": (high - low) / 2}.items():
            self.register_buffer(name, torch.tensor(values, dtype=exact))

    def decode(self, columns: Tensor) -> Tensor:
        scaled = (columns.to(self.low.dtype) * self.radius + self.centre).maximum(self.low).minimum(self.high)
        return scaled if self.dtype.is_floating_point else scaled.round()


class _Offset(_Decoder):
    start: Tensor

    def __init__(self, port: Port, columns: slice) -> None:
        super().__init__(port, columns)
        self.register_buffer("start", torch.tensor(np.ravel(getattr(port.space, "start", 0)).astype(np.int64)))

    def decode(self, columns: Tensor) -> Tensor:
        return columns.long() + self.start


def free_name(name: str, taken: set[str]) -> str:
    """An observation may well have a key "action" or "state". The name is added to those ``taken``."""
    while not name or name in taken:
        name += "_"
    taken.add(name)
    return name


def _ports(env_spaces: PreprocessedSpaces, taken: set[str]) -> tuple[list[Port], list[Port]]:
    def port(words: Place, place: Place, space: Any) -> Port:
        return Port(free_name(".".join(map(str, words)), taken), place, space)

    seen: Any = env_spaces.observation
    # env.action_mask puts the observation under a key of its own, which the env's user never sees.
    own = ("observation",) if ACTION_MASK in env_spaces.steps else ()
    prefix = () if isinstance(leaf_at(seen, own), spaces.Dict) else ("observation",)
    inputs = [
        port(place if place == (MASK_KEY,) else prefix + place[len(own) :], place, space)
        for place, space in parts_of(seen)
    ]
    return inputs, [port(("action", *place), place, space) for place, space in parts_of(env_spaces.action)]
