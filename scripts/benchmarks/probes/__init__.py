"""What runs inside a measured process. A module imports one library only, so that no side pays for another's."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MARK = "measured: "


def report(**values: Any) -> None:
    """Pass values to the process that started this one."""
    print(f"\n{MARK}{json.dumps({**values, 'clock': time.monotonic()})}", flush=True)


@dataclass(frozen=True)
class Workload:
    """Training that every side does alike. The rate is taken over ``frames``, after ``warm_up`` frames."""

    algorithm: str
    env_id: str
    width: int  # of both hidden layers. On Atari, of the Nature CNN's features, which the heads read directly
    batch_size: int
    frames_per_batch: int
    warm_up: int
    frames: int
    num_envs: int = 1
    random_frames: int = 0  # a part of the warm-up

    @property
    def atari(self) -> bool:
        return "NoFrameskip" in self.env_id


class Counters(NamedTuple):
    """A side's own counts at one moment: of frames, and of each optimiser's steps."""

    frames: int
    steps: list[int]
    clock: float


def report_training(
    start: Counters, end: Counters, parameters: list[Any], batch_size: int, unmatched: Sequence[str] = (), **more: Any
) -> None:
    """``parameters`` are the arrays that the optimisers train. ``unmatched`` counts are reported, but not compared."""
    steps = [after - before for before, after in zip(start.steps, end.steps, strict=True)]
    work = {
        "frames": end.frames - start.frames,
        "critic steps": max(steps),
        "actor steps": min(steps),
        "batch": batch_size,
        "parameters": sum(len(parameter.reshape(-1)) for parameter in parameters),
        "type": "/".join(sorted({str(parameter.dtype).removeprefix("torch.") for parameter in parameters})),
    }
    more |= {name: work.pop(name) for name in unmatched}
    report(rate=work["frames"] / (end.clock - start.clock), work=work, **more)
