"""A policy in the env's own terms, as one torch module that can be exported."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rltrain.core.tree import leaf_at, map_with_paths
from rltrain.envs.preprocessing import ACTION_MASK, PreprocessedSpaces
from rltrain.models import Policy
from rltrain.models.policy import unread_fields, without_fields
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
        unread, (inputs, self.outputs) = unread_fields(policy, env_spaces.specs), _ports(env_spaces)
        self.policy, self.fields = policy, without_fields(env_spaces.specs.obs, unread)
        self.inputs = [port for port in inputs if port.path not in unread]
        self.decoders, number, choice = nn.ModuleList(), 0, env_spaces.specs.action.continuous
        for port in self.outputs:
            size = math.prod(port.space.shape)
            if isinstance(port.space, spaces.Box):
                self.decoders.append(_Scale(port, slice(number, number := number + size)))
            else:
                self.decoders.append(_Offset(port, slice(choice, choice := choice + size)))

    def forward(self, observation: Any) -> Any:
        given = dict(zip((port.path for port in self.inputs), unpack(self.inputs, observation), strict=True))
        action = self.policy(map_with_paths(lambda path, field: given[path].to(field.dtype), self.fields))
        return pack(self.outputs, [decode(action) for decode in self.decoders])

    def input_arrays(self, obs: Any) -> list[np.ndarray]:
        """Stored observations, back in the types of the env's space."""
        return [leaf_at(obs, port.path).numpy().astype(port.dtype) for port in self.inputs]


def pack(ports: Sequence[Port], values: Sequence[Any]) -> Any:
    return {port.name: value for port, value in zip(ports, values, strict=True)} if ports[0].place else values[0]


def unpack(ports: Sequence[Port], packed: Any) -> list[Any]:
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


def _ports(env_spaces: PreprocessedSpaces) -> tuple[list[Port], list[Port]]:
    taken: set[str] = set()

    def port(words: Place, place: Place, space: Any) -> Port:
        name = ".".join(map(str, words))
        while not name or name in taken:  # an observation may well have a key "action"
            name += "_"
        taken.add(name)
        return Port(name, place, space)

    seen: Any = env_spaces.observation
    # env.action_mask puts the observation under a key of its own, which the env's user never sees.
    own = ("observation",) if ACTION_MASK in env_spaces.steps else ()
    prefix = () if isinstance(leaf_at(seen, own), spaces.Dict) else ("observation",)
    inputs = [
        port(place if place == (MASK_KEY,) else prefix + place[len(own) :], place, space)
        for place, space in parts_of(seen)
    ]
    return inputs, [port(("action", *place), place, space) for place, space in parts_of(env_spaces.action)]
