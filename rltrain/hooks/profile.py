"""``trainer.profile=true``: where a run's time goes."""

from collections import Counter
from time import perf_counter

from rltrain.collectors.sync import SyncCollector
from rltrain.core.console import log
from rltrain.trainer.hook import Hook
from rltrain.trainer.metrics import Timers
from rltrain.trainer.trainer import Trainer


class Profile(Hook):
    """Times each env step and each update, which costs a little, and reports however the run ends."""

    def on_start(self, trainer: Trainer) -> None:
        self._inner = Timers()
        self._inner.measure("updating", trainer.learner, "update")
        if isinstance(trainer.collector, SyncCollector):
            self._inner.measure("envs", trainer.collector.batch, "step")
        self._start, self._before = perf_counter(), Counter(trainer.timers.seconds)
        self._frames_before = trainer.frames

    def close(self, trainer: Trainer) -> None:
        total, frames = perf_counter() - self._start, trainer.frames - self._frames_before
        if not frames:
            return
        log.info(f"Profile of {frames:,} {trainer.unit}s in {total:.2f} s:")
        for activity, seconds in self._seconds(trainer, total).items():
            each = f"{seconds / frames * 1e6:10.1f} us {'a frame' if trainer.collector else 'an update'}"
            log.info(f"  {activity:22}{seconds:9.2f} s {seconds / total:6.1%} {each}")
        if not (left := trainer.runtime.left_to_torch()):
            log.info("No step ran on the native runtime.")
        for step, operations in left.items():
            log.info(f"Left to torch in {step}: {', '.join(dict.fromkeys(operations)) or 'nothing'}")

    def _seconds(self, trainer: Trainer, total: float) -> dict[str, float]:
        outer = {name: trainer.timers.seconds[name] - self._before[name] for name in ("collect", "update", "evaluate")}
        envs, updating = self._inner.seconds["envs"], self._inner.seconds["updating"]
        if isinstance(trainer.collector, SyncCollector):
            collecting = {"envs": envs, "acting": outer["collect"] - envs}
        else:
            collecting = {"waiting for workers": outer["collect"]} if trainer.collector else {}
        return {
            **collecting,
            "sampling": outer["update"] - updating,  # with storing, GAE and the transforms' statistics
            "updating": updating,
            "hooks: evaluation": outer["evaluate"],
            "hooks: other": total - sum(outer.values()),
        }
