"""Prioritized experience replay, in its proportional form (Schaul et al., 2016)."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import arrays
from rltrain.core.transfers import Mirror
from rltrain.losses import Batch
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.replay_sampler import ReplaySampler
from rltrain.replay.ring import INDEX, WEIGHT, Columns, Ring
from rltrain.replay.sampler import Sampler, SamplerContext

# Each level costs a few numpy calls whatever its width, so the tree is wide and shallow.
_CHILDREN = 16
_MOST_ROOTS = 4096
_MOST_UNSUMMED = 64
_ALMOST_ONE = 1 - 2**-52


class SumTree:
    """A node is always summed anew from its children, so no rounding builds up and the leaves fix every bit."""

    BYTES_PER_LEAF = 9

    def __init__(self, size: int) -> None:
        depth, roots = 0, size
        while roots > _MOST_ROOTS:
            depth, roots = depth + 1, -(-roots // _CHILDREN)
        self._levels = [np.zeros(roots * _CHILDREN**level) for level in range(depth, -1, -1)]  # from the leaves up
        self._families = [level.reshape(-1, _CHILDREN) for level in self._levels[:-1]]
        self.leaves = self._levels[0][:size]
        self._unsummed: list[np.ndarray] = []  # summed at the next draw, so that new frames and errors share a pass

    def set(self, leaves: np.ndarray, masses: np.ndarray | float) -> None:
        """A leaf that is named twice keeps the later mass."""
        self.leaves[leaves] = masses
        self._unsummed.append(leaves)
        if len(self._unsummed) > _MOST_UNSUMMED:
            self._sum_up()

    def reset(self, masses: np.ndarray) -> None:
        """Give the first leaves these masses, and the others none."""
        self.leaves[: len(masses)], self.leaves[len(masses) :] = masses, 0
        for families, parents in zip(self._families, self._levels[1:], strict=True):
            families.sum(1, out=parents)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves at these fractions of the total mass, 0 and 1 included. Never one without mass."""
        self._sum_up()
        masses = self._levels[-1]
        ends = _running_sums(masses)
        rest = np.minimum(fractions, _ALMOST_ONE) * ends[-1]
        nodes = chosen = ends.searchsorted(rest, "right")
        starts = np.arange(0, len(nodes) * _CHILDREN, _CHILDREN)
        for families in reversed(self._families):
            rest -= ends.take(chosen) - masses.take(chosen)
            masses = families.take(nodes, 0)
            ends = _running_sums(masses)
            # Rounding may have carried it just outside the family.
            rest = np.minimum(np.maximum(rest, 0.0), ends[:, -1] * _ALMOST_ONE)
            child = (ends > rest[:, None]).argmax(1)
            nodes, chosen = nodes * _CHILDREN + child, starts + child
        return nodes

    def _sum_up(self) -> None:
        if self._unsummed:
            nodes = np.concatenate(self._unsummed)
            self._unsummed.clear()
            for families, parents in zip(self._families, self._levels[1:], strict=True):
                nodes //= _CHILDREN
                parents[nodes] = families.take(nodes, 0).sum(1)


def _running_sums(masses: np.ndarray) -> np.ndarray:
    """Along the last axis. torch adds in the same order as numpy, several times as fast."""
    return torch.from_numpy(masses).cumsum(-1).numpy()


class PrioritizedBuffer(ReplayBuffer):
    """Draws a frame in proportion to its priority, ``(|error| + eps) ** alpha``. A new one gets the highest so far.

    The ``weight`` of a row is its probability to the power ``-beta``, over the largest of these in its sample.
    """

    def __init__(
        self,
        ring: Ring,
        generator: np.random.Generator,
        prefetch: int,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        final_beta: float = 1.0,
        eps: float = 1e-6,
    ) -> None:
        super().__init__(ring, generator, prefetch)
        self.alpha, self.beta, self.eps = alpha, beta, eps
        self.first_beta, self.final_beta = beta, final_beta
        self._tree, self._highest = SumTree(self.size), 1.0

    @property
    def priorities(self) -> np.ndarray:
        """A copy of the priorities, in the order of the rows of ``storage``."""
        return self._tree.leaves[: len(self)].copy()

    def anneal(self, progress: float) -> None:
        """Move ``beta`` linearly from its first value, at ``progress`` 0, to ``final_beta``, at 1."""
        self.beta = self.first_beta + (self.final_beta - self.first_beta) * min(progress, 1.0)

    def add(self, rollout: TensorDict) -> None:
        before = self.added
        super().add(rollout)
        self._tree.set(np.arange(max(before, self.ring.oldest), self.added) % self.size, self._highest)

    def update_priorities(self, index: Tensor | np.ndarray, errors: Tensor | np.ndarray) -> None:
        """Give the frames of a sample's ``index`` their new errors. Any that were overwritten since are left out."""
        index, errors = _flat(index), _flat(errors)
        if len(index) != len(errors) or not len(index) or index.max() >= self.added:
            raise InputError("update_priorities takes the index of a sample, and one error for each of its rows.")
        if not np.isfinite(errors).all():
            row = np.isfinite(errors).argmin()
            raise RunError(
                f"The error of replayed frame {index[row]:,} became {errors[row]}, which cannot be a priority. "
                "Lower loss.lr, or scale the env's rewards and observations."
            )
        priorities = (np.abs(errors, dtype=np.float64) + self.eps) ** self.alpha
        if index.min() < self.ring.oldest:
            held = index >= self.ring.oldest
            index, priorities = index[held], priorities[held]
        self._tree.set(index % self.size, priorities)
        self._highest = float(priorities.max(initial=self._highest))

    def state_dict(self) -> dict[str, Any]:
        own = {"priorities": self._tree.leaves[: len(self)], "highest": self._highest, "beta": self.beta}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._tree.reset(np.asarray(state["priorities"]))
        self._highest, self.beta = state["highest"], state["beta"]

    def draw(self, sample: Columns) -> None:
        count, oldest = len(sample[INDEX]), self.ring.oldest
        # One draw from each of `count` equal parts of the mass, as in the paper.
        rows = self._tree.find((np.arange(count) + self._generator.random(count)) / count)
        priorities = self._tree.leaves.take(rows)
        sample[INDEX][:] = oldest + (rows - oldest) % self.size
        sample[WEIGHT][:] = (priorities.min() / priorities) ** self.beta

    def _weigh_sequences(self, index: np.ndarray) -> np.ndarray:
        """Any of its frames may have been the one drawn, so a sequence's chance follows their mean priority."""
        priorities = self._tree.leaves.take(index % self.size).mean(0)
        return (priorities.min() / priorities) ** self.beta


class PrioritySampler(Sampler):
    """Turns the errors that the loss leaves in ``batch.priority`` into the priorities of the buffer inside."""

    inner: ReplaySampler

    def setup(self, context: SamplerContext) -> None:
        super().setup(context)
        assert isinstance(self.inner.buffer, PrioritizedBuffer)
        self._buffer, self._index = self.inner.buffer, self.inner.sample["index"].numpy()
        results = {"errors": torch.zeros(len(self._index)), "given": torch.zeros((), dtype=torch.bool)}
        self._host, self._results = arrays(results), Mirror(results, context.device)
        self._silent_updates = 0

    def plan(self, frames: int, progress: float) -> list[int]:
        self._buffer.anneal(progress)
        self.context.log("replay/beta", self._buffer.beta)
        return self.inner.plan(frames, progress)

    def write_back(self, batch: Batch) -> None:
        errors, given = self._results.tensors.values()
        given.fill_(hasattr(batch, "priority"))  # the objective that sets it may not be due
        if hasattr(batch, "priority"):
            if batch.priority.numel() != len(errors):
                raise InputError(
                    f"batch.priority needs one error for each of {len(errors)} rows, "
                    f"and has shape {list(batch.priority.shape)}."
                )
            errors.copy_(batch.priority.detach().flatten())

    def settle(self) -> None:
        self._results.download()  # the next draw depends on them
        self._silent_updates = 0 if self._host["given"] else self._silent_updates + 1
        if not self._silent_updates:
            self._buffer.update_priorities(self._index, self._host["errors"])
        elif all(self._silent_updates >= objective.interval for objective in self.context.loss.objectives()):
            raise InputError(
                f"replay_buffer=prioritized needs each row's error, and {type(self.context.loss).__name__} gives none. "
                "Use td_loss, or set batch.priority in an objective, or use replay_buffer=uniform."
            )


def _flat(values: Tensor | np.ndarray) -> np.ndarray:
    return (values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)).ravel()
