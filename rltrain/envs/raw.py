"""Reads raw observations that a caller hands in, one or a batch, into the tensors that training would have stored."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import arrays
from rltrain.core.specs import Obs
from rltrain.core.transfers import as_array
from rltrain.envs.observations import BadOutputError
from rltrain.envs.preprocessing import PreprocessedSpaces, Preprocessor
from rltrain.transforms import Transform


class RawReader:
    """Follows the episodes of ``count`` envs, each with a frame stack of its own."""

    def __init__(self, env_spaces: PreprocessedSpaces, transforms: Iterable[Transform], count: int) -> None:
        self._spaces = env_spaces
        first = Preprocessor(env_spaces, transforms)
        self.remembers, self._needs_mask = first.remembers, first.needs_mask
        others = (Preprocessor(env_spaces, transforms) if self.remembers else first for _ in range(count - 1))
        self._preprocessors = [first, *others]
        self._latest: list[Any] = [None] * count  # of each env: its raw observation and mask, and what they became
        self._obs = env_spaces.specs.zero_obs(count)
        self._arrays = arrays(self._obs)
        self._writer = env_spaces.reader.writer(self._arrays)

    def reset(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._preprocessors[row].reset()
            self._latest[row] = None

    def read(self, observations: Sequence[Any], masks: Sequence[Any] | None, advance: bool) -> Obs:
        """Unless they ``advance`` the episodes, the observations leave no trace. The next call reuses the tensors."""
        if self._needs_mask and masks is None:
            raise InputError("This policy was trained with env.action_mask=true. Call policy(obs, action_mask=mask).")
        if masks is not None and not self._needs_mask:
            raise InputError("This policy was trained without env.action_mask=true, so it takes no action_mask.")
        try:
            for row, obs in enumerate(observations):
                self._writer.write(row, self._preprocess(row, obs, None if masks is None else masks[row], advance))
        except (BadOutputError, RunError) as fault:
            amount = "one observation" if len(observations) == 1 else "observations"
            reason = str(fault).removesuffix(".")
            raise InputError(f"The policy takes {amount} of {self._spaces.raw}, but {reason}.") from None
        if invalid := self._writer.first_invalid() or self._spaces.first_stuck(self._arrays):
            raise InputError(f"The policy cannot act{f' on row {invalid[0]}' * (len(observations) > 1)}: {invalid[1]}.")
        return self._obs

    def _preprocess(self, row: int, obs: Any, mask: Any, advance: bool) -> Any:
        preprocessor, latest = self._preprocessors[row], self._latest[row]
        if not self.remembers:
            return preprocessor(obs, mask)
        if advance:
            obs, mask = copy.deepcopy((obs, mask))  # an env may reuse its arrays
            self._latest[row] = (obs, mask), (processed := preprocessor(obs, mask))
            return processed
        if latest is not None and _equal(latest[0], (obs, mask)):  # it is in the stack already
            return latest[1]
        return copy.deepcopy(preprocessor)(obs, mask)


def is_batch(space: Space, value: Any) -> bool:
    """Whether ``value`` holds several of the space's elements, in a list or stacked."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        verdicts = [is_batch(part, value[key]) for key, part in space.items() if key in value]
        return bool(verdicts) and all(verdicts)
    if isinstance(space, spaces.Dict | spaces.Tuple) and not isinstance(value, list | tuple | np.ndarray):
        return False
    if isinstance(space, spaces.Tuple):
        return all(map(is_batch, space.spaces, value))
    try:
        return isinstance(space, spaces.Dict) or as_array(value).ndim > len(space.shape or ())
    except ValueError:  # ragged, as a list of tuples can be
        return True


def unstack(space: Space | None, batch: Any, name: str) -> list[Any]:
    """The rows of a list, or of arrays that are stacked as a vector env stacks them."""
    try:
        if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
            parts = {key: unstack(part, batch[key], name) for key, part in space.items() if key in batch}
            return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
        if isinstance(space, spaces.Tuple) and isinstance(batch, tuple):
            columns = [unstack(part, column, name) for part, column in zip(space.spaces, batch, strict=False)]
            return list(zip(*columns, strict=True))
        return list(batch)
    except (TypeError, ValueError):
        raise InputError(f"Give a batch of {name} as a list, or as arrays with the same number of rows.") from None


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return all(_equal(first[key], second[key]) for key in first if key in second)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return all(map(_equal, first, second))
    return np.array_equal(as_array(first), as_array(second))
