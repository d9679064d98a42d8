"""Which instruction set the kernels use, and on how many threads. Results do not depend on the threads."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Literal

from rltrain.core.devices import allowed_cpus
from rltrain.core.errors import InputError

Threads = int | Literal["auto"]

_MOST_AUTO_THREADS = 4
_PAYING_SHARE = 0.85  # of its time alone, which a step must beat when it is shared
_SHORTEST_ALONE, _LONGEST_ALONE = 0.01, 4.0  # seconds
_SHARED_TURN = 0.02  # seconds
_TURNS_BETWEEN_TIMINGS = 200

_threads: Threads = 1
_VARIABLE = "RLTRAIN_INSTRUCTION_SET"


def set_threads(count: Threads) -> None:
    """Set the threads of native steps in this process: a count, or "auto" for free cores wherever they pay."""
    global _threads
    if count != "auto" and not (type(count) is int and count >= 1):
        raise InputError(f"threads must be auto or a whole number from 1 up, not {count!r}.")
    _threads = count


def get_threads() -> Threads:
    """What `set_threads` was last given. It is 1 at first, and in a forked process."""
    return _threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: set_threads(1))


@dataclass
class _Turn:
    """Some calls in a row on the same number of threads."""

    threads: int
    seconds_left: float
    times: list[float] = field(default_factory=list)


class Pacer:
    """Runs one step on the threads that are set. Under `auto`, it times turns alone and shared, and keeps the faster.

    Timing the whole step sees every reason that threads may not pay: busy cores, hyperthreads, quotas, torch's pool.
    """

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self._clock, self._turn = clock, _Turn(1, _SHORTEST_ALONE)
        self._best_alone, self._rest, self._paid_turns = math.inf, _SHORTEST_ALONE, 0

    def run(self, run_on: Callable[[int], None], passes: int = 1) -> None:
        if _threads != "auto":
            run_on(_threads)
            return
        turn, start = self._turn, self._clock()
        run_on(turn.threads)
        seconds = self._clock() - start
        turn.times.append(seconds / passes)
        turn.seconds_left -= seconds
        if turn.seconds_left <= 0 and len(turn.times) > 1:
            self._turn = self._turn_after(turn)

    def _turn_after(self, turn: _Turn) -> _Turn:
        if turn.threads == 1:
            self._best_alone, self._paid_turns = min(turn.times), 0
            return _Turn(min(allowed_cpus(), _MOST_AUTO_THREADS), _SHARED_TURN)
        if sum(turn.times) / len(turn.times) > _PAYING_SHARE * self._best_alone:  # the mean, since stalls count
            rest, self._rest = self._rest, min(4 * self._rest, _LONGEST_ALONE)
            return _Turn(1, rest)
        self._paid_turns, self._rest = self._paid_turns + 1, max(self._rest / 2, _SHORTEST_ALONE)
        if self._paid_turns == _TURNS_BETWEEN_TIMINGS:
            return _Turn(1, _SHORTEST_ALONE)
        return _Turn(turn.threads, _SHARED_TURN)


def instruction_set() -> str:
    """The one that RLTRAIN_INSTRUCTION_SET names, or else the fastest. It needs the extension."""
    from rltrain.runtime import _native

    available = _native.instruction_sets()
    chosen = os.environ.get(_VARIABLE) or available[0]
    if chosen not in available:
        raise InputError(f"{_VARIABLE} is {chosen}, and this processor has only: {', '.join(available)}.")
    return chosen
