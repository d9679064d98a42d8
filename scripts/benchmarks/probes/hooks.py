"""rltrain is measured as the command that users run, with one of these hooks added."""

import copy
import os
import resource
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

import rltrain
from benchmarks.probes import Counters, report, report_training
from benchmarks.probes.score import Judge
from rltrain.runtime import set_threads
from rltrain.trainer import Trainer


class SteadyRate(rltrain.Hook):
    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.more: dict[str, float] = {}

    def on_start(self, trainer: Trainer) -> None:
        self.on_iteration_end(trainer)  # for a start at 0

    def on_iteration_end(self, trainer: Trainer) -> None:
        if trainer.rank > 0:
            return
        if trainer.frames == self.start:
            self.first, self.updating = _counters(trainer), trainer.timers.seconds["update"]
        elif trainer.frames == self.end:
            report_training(
                self.first,
                _counters(trainer),
                [parameter for objective in trainer.loss.objectives() for parameter in objective.parameters()],
                trainer.learning.batch_size * int(os.environ.get("WORLD_SIZE", 1)),  # ranks join their batches
                update_seconds=trainer.timers.seconds["update"] - self.updating,
                runtime=trainer.runtime.name,
                **self.more,
            )
            trainer.stop()


class BesideSimulator(SteadyRate):
    """Also reports the time that is spent inside VMAS, and the peak memory before the first rollout."""

    def on_start(self, trainer: Trainer) -> None:
        from vmas.simulator.environment import Environment

        def timed(method: Callable) -> Callable:
            def call(*arguments: object, **keywords: object) -> object:
                began = time.perf_counter()
                result = method(*arguments, **keywords)
                self.more["simulator_seconds"] += (time.perf_counter() - began) * hasattr(self, "first")
                return result

            return call

        for name in ("step", "reset", "reset_at", "get_from_scenario"):
            setattr(Environment, name, timed(getattr(Environment, name)))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        self.more = {"simulator_seconds": 0, "megabytes_before": megabytes}
        super().on_start(trainer)


class ThreadTurns(rltrain.Hook):
    """Gives ``threads=auto`` the even seconds of the machine's clock and one thread the odd, alike in every process."""

    def __init__(self, start: int, seconds: int) -> None:
        self.start, self.seconds = start, seconds
        self.frames, self.spent = Counter[str | int](), Counter[str | int]()
        self.last: tuple[str | int, int, float] | None = None

    def on_iteration_end(self, trainer: Trainer) -> None:
        if self.last:
            threads, frames, clock = self.last
            self.frames[threads] += trainer.frames - frames
            self.spent[threads] += time.monotonic() - clock
        if self.spent.total() >= self.seconds:
            report(auto=self.frames["auto"] / self.spent["auto"], one=self.frames[1] / self.spent[1])
            trainer.stop()
        elif trainer.frames >= self.start:
            threads = 1 if int(time.monotonic()) % 2 else "auto"
            set_threads(threads)
            self.last = threads, trainer.frames, time.monotonic()


class StopAtScore(rltrain.Hook):
    def __init__(self, target: float, interval: int) -> None:
        self.judge, self.interval = Judge(target), interval

    def on_iteration_end(self, trainer: Trainer) -> None:
        if not trainer.every(self.interval):
            return
        policy = copy.deepcopy(trainer.policy).eval()

        @torch.no_grad()
        def act(obs: np.ndarray) -> np.ndarray:
            return np.asarray(trainer.collector.envs.spaces.decode_actions(policy(torch.from_numpy(obs)).numpy()))

        if self.judge.passes(act, trainer.frames):
            trainer.stop()


class StopAtOnce(rltrain.Hook):
    def on_iteration_end(self, trainer: Trainer) -> None:
        report()
        trainer.stop()


def _counters(trainer: Trainer) -> Counters:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    steps = [int(trainer.learner.optimiser(objective.name).steps) for objective in trainer.loss.objectives()]
    return Counters(trainer.frames, steps, time.perf_counter())
