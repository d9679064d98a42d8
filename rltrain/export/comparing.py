"""Compares what an exported file gives with what the policy gives."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rltrain.core.errors import RunError
from rltrain.core.specs import Obs
from rltrain.core.tree import leaf_at, map_leaves
from rltrain.envs.spaces import Spaces
from rltrain.export.formats import Run
from rltrain.export.module import ExportedPolicy, Port, StatefulExport
from rltrain.export.samples import OBSERVATIONS, EpisodeSteps
from rltrain.models import Policy

BATCH_SIZES = (1, 2, 17, OBSERVATIONS)
_TOLERANCE = 1e-5  # of the distance between an action's bounds, or of the size of a state
_NUDGE, _NUDGES = 1e-6, 32  # how far weights are moved to learn what rounding can do, and how often at most


class Agreement(NamedTuple):
    largest_difference: float  # in the env's units
    close_calls: int  # observations where the file is beyond the tolerance, but rounding moves the policy as far


class FileComparison:
    """Rows of the file's inputs. The policy acts as in ``load_policy``: row by row, and decoded by numpy."""

    causes = "Look for a network or transform that draws random numbers, keeps state or mixes the rows of a batch."

    def __init__(self, run: Run, module: ExportedPolicy, spaces: Spaces, obs: Obs) -> None:
        self._run, self._module, self._spaces, self._obs = run, module, spaces, obs
        self._inputs = module.input_arrays(obs)
        self.count = len(self._inputs[0])
        self._names = [f"'{port.name}'" for port in module.actions for _ in range(port.zeros(1).numel())]
        self._actions = slice(len(self._names))  # their columns

    @torch.no_grad()
    def agreement(self) -> Agreement:
        """Raises RunError if they disagree."""
        policy, all_rows = self._module.policy, range(self.count)
        expected = self._expected(policy, all_rows)
        given = np.stack([self._given(size) for size in BATCH_SIZES])
        difference, tolerance = np.abs(given - expected), self._tolerance(expected)
        low, high = expected - tolerance, expected + tolerance

        def wrong(rows: Any = slice(None)) -> np.ndarray:
            return ~((low[rows] <= given[:, rows]) & (given[:, rows] <= high[rows]))  # so that NaN is wrong

        def worst() -> tuple[Any, ...]:
            return np.unravel_index(np.where(wrong(), difference, -1).argmax(), given.shape)

        def is_rounding(rows: np.ndarray) -> bool:
            generator = torch.Generator().manual_seed(0)
            for _ in range(_NUDGES):
                if len(rows := rows[wrong(rows).any(axis=(0, 2))]):
                    nudged = self._expected(_nudged(policy, generator), rows.tolist())
                    low[rows] = np.fmin(low[rows], nudged - tolerance[rows])
                    high[rows] = np.fmax(high[rows], nudged + tolerance[rows])
            return not wrong(rows).any()

        # Two options may be all but tied, and no actor need show its scores. So the policy itself is asked what
        # rounding can do to its action, unless it gives another answer each time anyway.
        close_calls = int(wrong()[..., self._actions].any(axis=(0, 2)).sum())
        if wrong().any() and not (
            np.array_equal(expected[::-1], self._expected(policy, all_rows[::-1]))
            and is_rounding(np.array([worst()[1]]))  # alone at first, so that a wrong file fails quickly
            and is_rounding(np.array(all_rows))
        ):
            batch, row, column = worst()
            raise RunError(
                f"The file disagrees with the policy on {wrong().any(axis=(0, 2)).sum()} of {self.count} observations. "
                f"The largest difference is {difference[batch, row, column]:.3g}: at batch size {BATCH_SIZES[batch]}, "
                f"{self._names[column]} is {given[batch, row, column]:.7g} where the policy gives "
                f"{expected[row, column]:.7g}.\n{self.causes}"
            )
        return Agreement(float(difference[..., self._actions].max()), close_calls)

    def _expected(self, policy: Policy, rows: Sequence[int]) -> np.ndarray:
        return self._decoded([policy(_row(self._obs, row)) for row in rows])

    def _decoded(self, chosen: list[Tensor]) -> np.ndarray:
        actions = self._spaces.decode_actions(torch.cat(chosen).numpy())
        return _columns(
            [np.array([leaf_at(action, port.place) for action in actions]) for port in self._module.actions]
        )

    def _given(self, size: int) -> np.ndarray:
        batches = ([array[start : start + size] for array in self._inputs] for start in range(0, self.count, size))
        return np.concatenate([self._as_columns(self._outputs(batch)) for batch in batches])

    def _outputs(self, batch: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        try:
            outputs = self._run(batch)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise RunError(f"The file fails on a batch of {len(batch[0])}: {reason}") from error
        for port, output in zip(self._module.outputs, outputs, strict=True):
            if (output.dtype, output.shape) != (port.dtype, shape := (len(batch[0]), *port.space.shape)):
                raise RunError(f"The file's '{port.name}' is {output.dtype} {output.shape}, not {port.dtype} {shape}.")
        return outputs

    def _as_columns(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return _columns(outputs)

    def _tolerance(self, expected: np.ndarray) -> np.ndarray:
        return _columns([_tolerance(port)[None] for port in self._module.actions]).repeat(self.count, axis=0)


class StatefulComparison(FileComparison):
    """The file plays the episodes with its own state, and each of its steps becomes a row, state included.

    The policy plays along, and takes over the values of the file's state after each step. So every step is compared
    from the same state, and neither rounding nor an action at a tie carries over into later ones.
    """

    causes = f"{FileComparison.causes} An actor's own state must start anew with each episode, and fit into float32."

    @torch.no_grad()
    def __init__(self, run: Run, module: StatefulExport, spaces: Spaces, steps: EpisodeSteps) -> None:
        super().__init__(run, module, spaces, steps.obs)
        self._layout, self._first = module.state, steps.first
        packed = np.zeros((self.count + 1, module.state.width), np.float32)  # before each step
        self._inputs += [packed[:-1], *[steps.reward.numpy()] * module.state.takes_reward]
        self._states: list[dict[str, Tensor]] = []  # the policy's, likewise
        state = module.policy.initial_state(1)
        for row in range(self.count):
            if steps.first[row]:
                packed[row] = 0
            self._states.append(state | ({"last_reward": _row(steps.reward, row)} if module.state.takes_reward else {}))
            packed[row + 1] = self._outputs([array[row : row + 1] for array in self._inputs])[-1][0]
            state = self._step(module.policy, row)[1] | module.state.unpack(torch.from_numpy(packed[row + 1][None]))
        self._entries = dict(zip(module.state.entries, module.state.as_rows(state), strict=True))
        for name, entry in self._entries.items():
            self._names += [f"'{name}' in '{module.outputs[-1].name}'"] * entry.shape[1]

    def _step(self, policy: Policy, row: int) -> tuple[Tensor, dict[str, Tensor]]:
        state = map_leaves(Tensor.clone, self._states[row])
        return policy.act(_row(self._obs, row), _row(self._first, row), state, explore=False), state

    def _expected(self, policy: Policy, rows: Sequence[int]) -> np.ndarray:
        actions, states = zip(*(self._step(policy, row) for row in rows), strict=True)
        entries = map(np.concatenate, zip(*map(self._numbers, states), strict=True))
        return _columns([self._decoded(list(actions)), *entries])

    def _as_columns(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return _columns([*outputs[:-1], *self._numbers(self._layout.unpack(torch.from_numpy(outputs[-1])))])

    def _numbers(self, state: Mapping[str, Tensor]) -> list[np.ndarray]:
        return [entry.double().numpy().clip(-1e300, 1e300) for entry in self._layout.as_rows(state)]  # inf - inf is NaN

    def _tolerance(self, expected: np.ndarray) -> np.ndarray:
        parts, column = [super()._tolerance(expected)], self._actions.stop
        for entry in self._entries.values():
            values = np.abs(expected[:, column : (column := column + entry.shape[1])])
            size = 1 + values.max(axis=1, keepdims=True, initial=0, where=values < 1e300)
            parts.append(np.broadcast_to(_TOLERANCE * size * entry.is_floating_point(), values.shape))
        return _columns(parts)


def _row(tree: Any, row: int) -> Any:
    return map_leaves(lambda field: field[row : row + 1], tree)


def _columns(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The parts of a batch of actions, side by side."""
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float64)


def _tolerance(port: Port) -> np.ndarray:
    space: Any = port.space
    if not isinstance(space, Box):
        return np.zeros(space.shape)
    # Narrow bounds far from zero leave few numbers between them.
    step = np.spacing(np.maximum(abs(space.low), abs(space.high))) if port.dtype.kind == "f" else 0
    return np.asarray(_TOLERANCE * (space.high.astype(np.float64) - space.low) + step)


@torch.no_grad()
def _nudged(policy: Policy, generator: torch.Generator) -> Policy:
    nudged = copy.deepcopy(policy)
    for weights in nudged.parameters():
        weights.add_(_NUDGE * (1 + weights.abs()) * torch.randn(weights.shape, generator=generator))
    return nudged
