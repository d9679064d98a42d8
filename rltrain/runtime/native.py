"""A step that is recorded once and then replayed, with the guards that keep the replay true to the code."""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.runtime.program import Program
from rltrain.runtime.recording import Recording, source_of
from rltrain.runtime.trace import Trace
from rltrain.runtime.watch import Snapshot, Surroundings

_RESTLESS_CALLS = 10  # recording again on this many calls in a row earns a warning
_CHECKING_SHARE = 0.01  # of a step's time, in the long run
# Rough costs, counted in multiplications.
_WORK_TO_RECORD_A_CALL = 4_000_000
_WORK_TO_REPLAY_A_CALL = 2_000
_EAGER_SLOWDOWN = 3

_active_dispatch_modes = torch._C._len_torch_dispatch_stack


class NativeStep:
    """`run` has the effect of `function`. Where a replay would not, the step goes eager or, if strict, raises."""

    runtime = "native"

    def __init__(self, function: Callable[[], None], name: str, watch: Iterable[object], strict: bool) -> None:
        self.name, self.eager = name, False
        self.program: Program | None = None
        self._function, self._watched, self._strict = function, list(watch), strict
        self._calls = self._next_check = 0
        self._changed_at = self._restless_calls = 0
        self._adopt(Snapshot(()))

    def run(self) -> None:
        if self.eager or _active_dispatch_modes():  # a step that calls this one must see its operations
            self._function()
            return
        self._calls += 1
        if not (self._calls < self._next_check and self._unchanged()):
            self._refresh()
        if self.program:  # if not, the step has just gone eager, and the recording was this call
            self.program.run()

    def _refresh(self) -> None:
        """Record if this is the first call, something watched has changed, or a check is due."""
        if self.program and not self._unchanged():
            snapshot = self._take_snapshot(self.program)
            if change := self._snapshot.first_difference(snapshot):
                self._warn_if_restless(change)
                self.program = None
            else:  # something was replaced by its equal
                self._adopt(snapshot)
        if self.program is None or self._calls >= self._next_check:
            self._record()

    def _record(self) -> None:
        self._next_check = 0  # if anything raises, the next call comes back here
        before = Surroundings(self._function, self._watched)
        recording = self._recording(before.generators)
        recording.run()
        obstacle = recording.obstacle or self._python_effect(recording, before) or self._surprise(recording)
        if obstacle and not self._strict:
            log.warning("Running %s eagerly, which is slower: %s.", self.name, obstacle)
            self.eager, self.program = True, None
            if recording.held_back:
                recording.undo()
                before.restore()
                self._function()
            return

        # Even the first call is replayed, so that a run's bits do not depend on when it was recorded.
        recording.undo()
        if obstacle:
            before.restore()
            advice = "Change that, or set runtime=auto."
            raise InputError(f"runtime={self.runtime} cannot replay {self.name}: {obstacle}. {advice}")
        if self.program is None:
            self.program = self._build(recording.trace)
            if self.program is None:
                return
            self._adopt(self._take_snapshot(self.program))
        self._next_check = self._calls + min(7 * self._calls - 6, _longest_gap(self.program))

    def _recording(self, generators: Iterable[torch.Generator]) -> Recording:
        return Recording(self._function, generators)

    def _build(self, trace: Trace) -> Program | None:
        """A subclass may return None, once it has gone eager and made the call itself."""
        return Program(trace)

    def _python_effect(self, recording: Recording, before: Surroundings) -> str | None:
        """What the function does to Python state, which a replay would leave undone."""
        if before.checker()():
            return None
        after = Surroundings(self._function, self._watched)
        change = before.first_difference(after)
        if change is None or (after.only_adds_to(before) and self._has_settled(recording, after)):
            return None
        return f"it changes {change} ({source_of(self._function)})"

    def _has_settled(self, first: Recording, after: Surroundings) -> bool:
        """Whether a second run does as the first did and adds nothing more, as when a cache has been filled."""
        second, settled = self._recording(after.generators), False
        with suppress(Exception):  # this run is only a trial; a real one would raise in its own time
            second.run()
            settled = not (second.obstacle or second.trace.first_difference(first.trace))
        second.undo()
        if after.first_difference(Surroundings(self._function, self._watched)):
            after.restore()
            return False
        return settled

    def _surprise(self, recording: Recording) -> str | None:
        if self.program and (where := recording.trace.first_difference(self.program.trace)):
            return f"a check on call {self._calls} found it changed by state that is not watched ({where})"
        return None

    def _take_snapshot(self, program: Program) -> Snapshot:
        snapshot = Snapshot(self._watched)
        snapshot.probe("torch's grad mode", operator.call, torch.is_grad_enabled)
        for tensor in program.trace.tensors.values():  # watched or not, C must never be left with a stale address
            snapshot.include("a tensor that it uses", tensor)
        return snapshot

    def _adopt(self, snapshot: Snapshot) -> None:
        self._snapshot, self._unchanged = snapshot, snapshot.checker()

    def _warn_if_restless(self, change: str) -> None:
        if self._restless_calls == _RESTLESS_CALLS:
            return
        self._restless_calls = self._restless_calls + 1 if self._changed_at == self._calls - 1 else 1
        self._changed_at = self._calls
        if self._restless_calls == _RESTLESS_CALLS:
            advice = "Keep it in a tensor, or set runtime=eager."
            log.warning("Recording %s on every call, which is slow: %s keeps changing. %s", self.name, change, advice)


def _longest_gap(program: Program) -> int:
    """The calls between checks that hold their cost to a small share of the time. It never looks at a clock."""
    calls = len(program.trace.calls) + 30  # the snapshots cost about this many
    check_in_replays = _WORK_TO_RECORD_A_CALL * calls / (program.work + _WORK_TO_REPLAY_A_CALL * calls)
    return round((check_in_replays + _EAGER_SLOWDOWN) / _CHECKING_SHARE)
