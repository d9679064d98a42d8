"""A step that is recorded once and then replayed, with the guards that keep the replay true to the code."""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.runtime.agreement import replay_agrees
from rltrain.runtime.draws import unlike_draws
from rltrain.runtime.garbage import collection_paused
from rltrain.runtime.live import LiveSettings
from rltrain.runtime.program import Program
from rltrain.runtime.recording import Recording, source_of
from rltrain.runtime.signals import handlers_deferred
from rltrain.runtime.trace import Trace
from rltrain.runtime.uses import Uses
from rltrain.runtime.watch import Snapshot

_RESTLESS_CALLS = 10  # recording again on this many calls in a row makes a step eager, or earns a warning
_CHECKING_SHARE = 0.01  # of a step's time, in the long run
# Rough costs, counted in multiplications.
_WORK_TO_RECORD_A_CALL = 10_000_000
_WORK_TO_REPLAY_A_CALL = 2_000
_REPLAYS_IN_A_CHECK = 5  # the eager run, the copies and the replay that it is compared with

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
        self._uses, self._live = Uses(), LiveSettings(self._watched)
        self._before: Snapshot | None = None  # the surroundings at the last check, which seldom change until the next
        self._adopt(Snapshot((), None, self._uses))

    def run(self) -> None:
        if self.eager or _active_dispatch_modes():  # a step that calls this one must see its operations
            self._function()
            return
        self._calls += 1
        if not (self._calls < self._next_check and self._unchanged()):
            self._refresh()
        if self.program:  # if not, the step has just gone eager, and the recording was this call
            self.program.run()

    def repeat(self, count: int) -> None:
        """As `count` calls of `run`. No Python code runs between two passes, so only the first needs the guards."""
        while count > 0:
            self.run()
            count -= 1
            if self.program and not _active_dispatch_modes():
                passes = min(count, self._next_check - self._calls - 1)
                if self._changed_at == self._calls:  # so that a change before the next call counts as one in a row
                    self._changed_at += passes
                self._calls, count = self._calls + passes, count - passes
                self.program.repeat(passes)

    def _refresh(self) -> None:
        """Record if this is the first call, something watched has changed, or a check is due."""
        if self.program and not self._unchanged():
            self._snapshot.accept_live_settings()
            self._adopt(self._snapshot)
            if not self._unchanged():
                self._look_into_change(self.program)
            if self.program:
                self._live.refresh()
        if self.eager or (self._calls == 1 and _has_lazy_weights(self._watched)):  # those are made by a first call
            self._function()
        elif self.program is None or self._calls >= self._next_check:
            with handlers_deferred(), collection_paused():  # which would scan a long trace again and again
                self._record()

    def _look_into_change(self, program: Program) -> None:
        snapshot = self._take_snapshot(program.trace)
        if change := self._snapshot.first_difference(snapshot):
            self.program = None
            self._mind_restlessness(change)
        else:  # something was replaced by its equal
            self._adopt(snapshot)

    def _record(self) -> None:
        self._next_check = 0  # if anything raises, the next call comes back here
        before = self._before if self.program and self._before and self._before.checker()() else self._surroundings()
        self._before = before if self.program else None
        recording = self._recording(before.generators)
        uses = Uses()
        recording.uses = None if self.program else uses  # a check runs the same code again
        self._release_memory()
        try:
            recording.run()
        except Exception as error:
            if not self._live.has_tensors:
                raise
            recording.flag(repr(error))
        effect = None if recording.obstacle else self._python_effect(recording, before, uses)
        if self._live.has_tensors and (recording.obstacle or effect or self._live.is_written(recording.written)):
            self._record_with_floats(recording, before)
            return
        known, self._uses = len(self._uses.own_code), self._uses | uses
        # Code that has run for the first time may have changed state that was not known to matter.
        ran_new_code = len(self._uses.own_code) > known
        snapshot = self._snapshot if self.program else self._take_snapshot(recording.trace)
        obstacle = recording.obstacle or effect or self._unvouched(snapshot) or self._surprise(recording)
        if obstacle and not self._strict and not recording.held_back:
            self.give_up(obstacle)  # the recording stands as this call
            return

        # Even the first call is replayed, so that a run's bits do not depend on when it was recorded.
        expected = [tensor.clone() for tensor in recording.written]
        recording.undo()
        if not obstacle:
            self.program = self.program or self._build(recording.trace)
            if self.program is None:
                return
            self._release_memory()
            # The comparison may run the function again, with effects that only the next check can know of.
            once = self._surroundings() if ran_new_code else None
            if not self._replay_agrees(recording, expected):
                obstacle = f"its replay gives other results than the function itself ({self._where()})"
            if once and not once.checker()():
                once.restore()
        if obstacle:
            before.restore()
            self.give_up(obstacle)
            self._function()
            return
        assert self.program is not None
        self._adopt(snapshot)
        self._next_check = self._calls + (1 if ran_new_code else min(7 * self._calls - 6, _longest_gap(self.program)))

    def _release_memory(self) -> None:
        """So that an eager run and a replay do not both add to the process's peak."""
        if isinstance(self.program, Program):
            self.program.arena.release()

    def _record_with_floats(self, recording: Recording, before: Snapshot) -> None:
        """For a function that cannot take a tensor in place of a moving setting. Each change then costs a recording."""
        recording.undo()
        before.restore()
        self._live.give_up_tensors()
        self.program = None
        self._record()

    def give_up(self, obstacle: str) -> None:
        if self._strict:
            raise InputError(
                f"runtime={self.runtime} cannot replay {self.name}: {obstacle}. Change that, or set runtime=auto."
            )
        log.warning("Running %s eagerly, which is slower: %s.", self.name, obstacle)
        self.eager, self.program = True, None

    def _recording(self, generators: Iterable[torch.Generator]) -> Recording:
        return Recording(self._function, generators, self._live)

    def _build(self, trace: Trace) -> Program | None:
        """A subclass may return None, once it has gone eager and made the call itself."""
        return Program(trace, untouched=unlike_draws(trace))

    def _replay_agrees(self, recording: Recording, expected: list[Tensor]) -> bool:
        assert self.program is not None
        return replay_agrees(recording, expected, self.program.run)

    def _python_effect(self, recording: Recording, before: Snapshot, uses: Uses) -> str | None:
        """What the function does to Python state, which a replay would leave undone."""
        if before.checker()():
            return None
        after = self._surroundings()
        change = before.first_difference(after)
        if change and after.only_adds_to(before):
            change = self._lasting(change, recording, uses)
        return change and f"it changes {change} ({self._where(change, uses)})"

    def _lasting(self, change: str, first: Recording, uses: Uses) -> str | None:
        """None if a second run does as the first did and changes nothing more, as when a cache has been filled."""
        after = self._surroundings(uses)  # with what the first run has shown to matter
        second, settled = self._recording(after.generators), False
        with suppress(Exception):  # this run is only a trial; a real one would raise in its own time
            second.run()
            settled = not (second.obstacle or second.trace.first_difference(first.trace))
        second.undo()
        if again := after.first_difference(self._surroundings(uses)):
            after.restore()
        return again or (None if settled else change)

    def _surprise(self, recording: Recording) -> str | None:
        if self.program and (where := recording.trace.first_difference(self.program.trace)):
            return f"a check on call {self._calls} found it changed by state that is not watched ({where})"
        return None

    def _unvouched(self, snapshot: Snapshot) -> str | None:
        if snapshot.unvouched is None:
            return None
        path, kind = snapshot.unvouched
        return f"it uses {path}, a {kind} whose state cannot be watched ({self._where(path)})"

    def _where(self, path: str = "", uses: Uses | None = None) -> str:
        return (self._uses | (uses or Uses())).where(path) or source_of(self._function)

    def _surroundings(self, uses: Uses | None = None) -> Snapshot:
        """What the function might change as it runs."""
        return Snapshot(self._watched, self._function, self._uses | (uses or Uses()), streams=True)

    def _take_snapshot(self, trace: Trace) -> Snapshot:
        snapshot = Snapshot(self._watched, self._function, self._uses, self._live.free(self._uses))
        snapshot.probe("torch's grad mode", operator.call, torch.is_grad_enabled)
        for tensor in trace.tensors.values():  # watched or not, C must never be left with a stale address
            snapshot.include("a tensor that it uses", tensor)
        return snapshot

    def _adopt(self, snapshot: Snapshot) -> None:
        self._snapshot, self._unchanged = snapshot, snapshot.checker()

    def _mind_restlessness(self, change: str) -> None:
        if self._restless_calls == _RESTLESS_CALLS:
            return
        self._restless_calls = self._restless_calls + 1 if self._changed_at == self._calls - 1 else 1
        self._changed_at = self._calls
        if self._restless_calls == _RESTLESS_CALLS:
            cause = f"{change} keeps changing, and a tensor could hold it ({self._where(change)})"
            if self._strict:
                log.warning("Recording %s on every call, which is slow: %s.", self.name, cause)
            else:
                self.give_up(cause)


def _has_lazy_weights(roots: Iterable[object]) -> bool:
    modules = [root for root in roots if isinstance(root, torch.nn.Module)]
    return any(map(torch.nn.parameter.is_lazy, (x for one in modules for x in (*one.parameters(), *one.buffers()))))


def _longest_gap(program: Program) -> int:
    """The calls between checks that hold their cost to a small share of the time. It never looks at a clock."""
    calls = len(program.trace.calls) + 30  # the snapshots cost about this many
    recording_in_replays = _WORK_TO_RECORD_A_CALL * calls / (program.work + _WORK_TO_REPLAY_A_CALL * calls)
    return round((recording_in_replays + _REPLAYS_IN_A_CHECK) / _CHECKING_SHARE)
