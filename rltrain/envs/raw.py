"""Reads raw observations that a caller hands in, one or a batch, into the tensors that training would have stored."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import arrays
from rltrain.core.specs import Obs
from rltrain.core.transfers import as_array
from rltrain.core.tree import KeyPath, leaves
from rltrain.envs.observations import BadOutputError, choice_ranges
from rltrain.envs.preprocessing import PreprocessedSpaces, Preprocessor
from rltrain.transforms import Transform
from rltrain.transforms.arrays import Place, parts_of, shown

Use = Literal["act", "ask actor", "ask critics"]

_FAR = 1e4  # for an infinite bound


class StandIns:
    """Fills in the entries of a raw observation that only critics read, so that a caller may leave them out."""

    def __init__(
        self, env_spaces: PreprocessedSpaces, transforms: Iterable[Transform], unread: Collection[KeyPath]
    ) -> None:
        self._raw = env_spaces.raw
        self._values: dict[Place, Any] = {}
        if not unread:
            return
        highest = {place: _extreme(part, high=True) for place, part in parts_of(self._raw)}

        def read_by_actor(values: dict[Place, Any]) -> dict[KeyPath, Any]:
            preprocess, stored = Preprocessor(env_spaces, transforms), arrays(env_spaces.specs.zero_obs(1))
            mask = np.ones(sum(env_spaces.specs.action.choices))
            env_spaces.reader.writer(stored).write(0, preprocess(_completed(self._raw, None, values, []), mask))
            return {path: array for path, array in leaves(stored) if path not in unread}

        for place, part in parts_of(self._raw):  # each is tried, since preprocessing may rename or mix entries
            with suppress(Exception):
                if _equal(read_by_actor(highest), read_by_actor(highest | {place: _extreme(part, high=False)})):
                    self._values[place] = highest[place]

    def complete(self, obs: Any) -> tuple[Any, list[Place]]:
        """The observation with stand-ins, and their places."""
        filled: list[Place] = []
        return _completed(self._raw, obs, self._values, filled) if self._values else obs, filled


class RawReader:
    """Follows the episodes of ``count`` envs, each with a frame stack of its own.

    It ``remembers`` their latest observations if there is such a stack, or if the networks have a memory.
    """

    def __init__(
        self,
        env_spaces: PreprocessedSpaces,
        transforms: Iterable[Transform],
        stand_ins: StandIns,
        count: int,
        has_memory: bool,
    ) -> None:
        self._spaces, self._stand_ins = env_spaces, stand_ins
        self._earlier_stand_ins: dict[int, list[Place]] = {}  # by row, in this episode
        first = Preprocessor(env_spaces, transforms)
        self.remembers, self._needs_mask = first.remembers or has_memory, first.needs_mask
        others = (Preprocessor(env_spaces, transforms) if first.remembers else first for _ in range(count - 1))
        self._preprocessors = [first, *others]
        self._latest: list[Any] = [None] * count  # of each env: its raw observation and mask, and what they became
        self._obs = env_spaces.specs.zero_obs(count)
        self._arrays = arrays(self._obs)
        self._writer = env_spaces.reader.writer(self._arrays)

    def reset(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._preprocessors[row].reset()
            self._latest[row] = None
            self._earlier_stand_ins.pop(row, None)

    def repeated(self, observations: Sequence[Any], masks: Sequence[Any] | None) -> list[bool]:
        """For each row, whether it equals the one that was just acted on."""
        given = zip(observations, [None] * len(observations) if masks is None else masks, strict=True)
        return [latest is not None and _equal(latest[0], now) for latest, now in zip(self._latest, given, strict=True)]

    def read(
        self, observations: Sequence[Any], masks: Sequence[Any] | None, use: Use, repeated: Sequence[bool] = ()
    ) -> Obs:
        """Only to act advances the episodes. A question is about the next step, but for its ``repeated`` rows.

        The next call reuses the tensors.
        """
        if self._needs_mask and masks is None:
            raise InputError("This policy was trained with env.action_mask=true. Call policy(obs, action_mask=mask).")
        if masks is not None and not self._needs_mask:
            raise InputError("This policy was trained without env.action_mask=true, so it takes no action_mask.")
        advances, seen = self.remembers and use == "act", []
        try:
            for row, obs in enumerate(observations):
                given = obs, None if masks is None else masks[row]
                given = copy.deepcopy(given) if advances else given  # an env may reuse its arrays
                seen.append((given, self._preprocess(row, *given, use, is_repeated=bool(repeated) and repeated[row])))
                self._writer.write(row, seen[-1][1])
        except (BadOutputError, RunError) as fault:
            amount = "one observation" if len(observations) == 1 else "observations"
            reason = str(fault).removesuffix(".")
            raise InputError(f"The policy takes {amount} of {self._spaces.raw}, but {reason}.") from None
        if invalid := self._writer.first_invalid() or self._spaces.first_stuck(self._arrays):
            raise InputError(f"The policy cannot act{f' on row {invalid[0]}' * (len(observations) > 1)}: {invalid[1]}.")
        self._latest = seen if advances else self._latest
        return self._obs

    def _preprocess(self, row: int, obs: Any, mask: Any, use: Use, is_repeated: bool) -> Any:
        whole, filled = self._stand_ins.complete(obs)
        if use == "ask critics" and (missing := filled or self._earlier_stand_ins.get(row)):
            where = "" if filled else ", in every observation of the episode, for its frame stack or memory"
            raise InputError(f"The policy acts without {shown(missing[0])}, but a value needs it{where}.")
        if is_repeated:  # it is in the stack already
            return self._latest[row][1]
        if filled and self.remembers and use == "act":
            self._earlier_stand_ins[row] = filled
        preprocessor = self._preprocessors[row]
        return (copy.deepcopy(preprocessor) if preprocessor.remembers and use != "act" else preprocessor)(whole, mask)


def is_batch(space: Space, value: Any) -> bool:
    """Whether ``value`` holds several of the space's elements, in a list or stacked."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        verdicts = [is_batch(part, value[key]) for key, part in space.items() if value.get(key) is not None]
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
            parts = {key: unstack(part, batch[key], name) for key, part in space.items() if batch.get(key) is not None}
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


def _completed(space: Space, value: Any, stand_ins: Mapping[Place, Any], filled: list[Place], at: Place = ()) -> Any:
    """An entry that is absent or None gets its stand-in, if it has one, and its place is added to ``filled``."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping | None):
        given = {} if value is None else value
        parts = {key: _completed(space[key], given.get(key), stand_ins, filled, (*at, key)) for key in space}
        return {**given, **{key: part for key, part in parts.items() if part is not None}}
    if isinstance(space, spaces.Tuple) and isinstance(value, tuple | list | None):
        listed = dict(enumerate(value or ()))
        return tuple(_completed(part, listed.get(key), stand_ins, filled, (*at, key)) for key, part in enumerate(space))
    if value is None and at in stand_ins:
        filled.append(at)
        return stand_ins[at]
    return value


def _extreme(space: Any, high: bool) -> np.ndarray:
    """One of two elements of an array's space that differ wherever they can."""
    if isinstance(space, spaces.Box):
        return np.clip(np.float64(space.high if high else space.low), -_FAR, _FAR).astype(space.dtype)
    counts, starts = ((2,), (0,)) if isinstance(space, spaces.MultiBinary) else choice_ranges(space)
    return np.resize(np.add(starts, np.subtract(counts, 1) * high), space.shape).astype(space.dtype)
