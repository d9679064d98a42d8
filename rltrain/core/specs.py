"""What observations and actions look like to the networks."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch

from rltrain.core.tree import KeyPath, Tree, map_leaves

if TYPE_CHECKING:
    from rltrain.core.team import TeamSpecs
    from rltrain.models.encoder import Features
    from rltrain.models.memory import MemorySettings

Obs: TypeAlias = Any  # a tensor, or nested dicts of tensors for Dict and Tuple spaces; batch dimensions come first


@dataclass(frozen=True)
class Field:
    """One array of an observation.

    ``numbers`` and ``bits`` are float32, and only numbers are normalised. ``choices`` are int64 and reach a network
    one-hot: element i lies in ``range(starts[i], starts[i] + counts[i])``. An ``image`` is uint8.
    """

    kind: Literal["numbers", "bits", "choices", "image"]
    shape: tuple[int, ...]
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return {"choices": torch.int64, "image": torch.uint8}.get(self.kind, torch.float32)

    @property
    def width(self) -> int:
        """How many inputs it makes when flattened."""
        return sum(self.counts) if self.kind == "choices" else math.prod(self.shape)


def height_axis(shape: tuple[int, ...]) -> int:
    """Where an image's height is. Its width comes next, and every other axis holds channels or stacked frames."""
    return max(range(len(shape) - 1), key=lambda axis: (min(shape[axis : axis + 2]), axis))


@dataclass(frozen=True)
class ActionSpec:
    """Every action is one float32 vector: ``continuous`` numbers in [-1, 1], then an index for each of ``choices``."""

    continuous: int = 0
    choices: tuple[int, ...] = ()
    mask: KeyPath | None = None  # the field of the observation with a bit for each option of each choice: 1 if legal

    @property
    def size(self) -> int:
        return self.continuous + len(self.choices)


@dataclass(frozen=True)
class Specs:
    obs: Tree[Field]
    action: ActionSpec
    # The entries of the observation that each reads unless the loss names others, as a simulator's groups. None: all.
    actor_keys: tuple[str, ...] | None = field(default=None, compare=False)
    critic_keys: tuple[str, ...] | None = field(default=None, compare=False)
    memory: "MemorySettings | None" = field(default=None, compare=False)  # what ``with_memory`` was given
    team: "TeamSpecs | None" = field(default=None, compare=False)  # with several agents, whose spaces are joint

    def remembering(self, encoder: "Features") -> "Features":
        """The encoder with the memory that these specs ask for, unless it has one."""
        return encoder if self.memory is None else self.memory.around(encoder, self.action)

    def zero_obs(self, *batch_shape: int) -> Obs:
        return map_leaves(lambda each: torch.zeros(*batch_shape, *each.shape, dtype=each.dtype), self.obs)
