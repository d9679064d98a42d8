"""The loop that drives every executor, a trial's own pruning, and calls in child processes."""

import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from rltrain.core.errors import Interrupted
from rltrain.studies.executor import Allotment, Executor, Order, StopRequest, drive
from rltrain.studies.local import RunningCall
from rltrain.studies.tune.training import LOOKED_AT, TrialPruning, read_notes


class InProcess(Executor):
    """Makes one call at each poll, the oldest."""

    pause = 0

    def __init__(self, at_once):
        self.at_once, self.open, self.batches, self.stops = at_once, [], [], []

    def submit(self, orders):
        self.open += orders
        self.batches.append([order.folder.name for order in orders])

    def poll(self):
        order = self.open.pop(0)
        yield order.folder, order.call(Allotment())

    def stop(self, number):
        self.stops.append(number)

    def close(self):
        pass


def work(ends, **results):
    for name, result in results.items():
        ends[name] = yield Order(Path(name), lambda _, result=result: result)


def test_a_work_keeps_its_place_until_it_is_done_and_what_is_due_together_is_one_batch():
    executor, ends = InProcess(at_once=2), {}
    drive(executor, [work(ends, a1=1, a2=2), work(ends), work(ends, b=3), work(ends, c=4)], StopRequest(Path()))
    assert executor.batches == [["a1", "b"], ["a2"], ["c"]]
    assert (ends, executor.stops) == ({"a1": 1, "a2": 2, "b": 3, "c": 4}, [])


def test_a_signal_to_one_run_stops_the_others_and_starts_nothing_more():
    executor, ends, stop = InProcess(at_once=2), {}, StopRequest(Path())
    drive(executor, [work(ends, a1=Interrupted(15, ""), a2=2), work(ends, b=Interrupted(2, "")), work(ends, c=4)], stop)
    assert (executor.batches, executor.stops, list(ends)) == ([["a1", "b"]], [15], ["a1", "b"])
    assert StopRequest(Path()).signal_number() == 15  # as another machine sees it


def pruned_at(scores, bars, earlier=()):
    """The frames at which a run of 1,000, evaluated every 100, is stopped. Each is a new hook's, as after a resume."""
    for frames, score in scores.items():
        evaluation = {"frames": frames, "return_mean": score}
        trainer = SimpleNamespace(frames=frames, evaluation=evaluation, done=False, folder=Path(), stopped_by=None)
        TrialPruning(bars, list(earlier), interval=100, total_frames=1000).on_iteration_end(trainer)
        if trainer.stopped_by == "pruning":
            return frames
    return None


def test_only_the_first_evaluation_of_a_quarter_counts_and_it_is_judged_by_the_mean_over_the_seeds():
    scores = {400: -99.0, 500: 2.0, 600: -99.0, 790: -99.0, 810: 0.0}  # 790 is the evaluation that was due at 700
    assert pruned_at(scores, bars={2: 3.0, 3: 3.0}, earlier=[4.0]) == 810
    assert read_notes(Path(LOOKED_AT)) == {"2": [3.0, False], "3": [2.0, True]}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_new_interpreter_has_its_environment_from_the_start_and_can_fork_workers_without_the_compiler():
    def facts():
        at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
        return b"JOB=7" in at_start, threading.active_count(), {"tensordict", "torch._dynamo"} & set(sys.modules)

    with closing(RunningCall(facts, {"JOB": "7"}, fresh=True)) as call:
        assert call.wait() == (True, 1, {"tensordict"})
