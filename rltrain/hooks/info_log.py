"""The hook that logs what ``env.log_info`` asks for."""

from collections import Counter
from typing import Any

import numpy as np
from tensordict import TensorDict

from rltrain.core.console import log
from rltrain.envs import EnvFactory
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer


class InfoLog(Hook):
    state_key = "InfoLog"

    def __init__(self, envs: EnvFactory) -> None:
        self._wanted, self._tasks = envs.log_info, envs.tasks if len(set(envs.tasks)) > 1 else None
        # Episodes since the last line that count as 0 if their key turns up before the next: a first success is not
        # a success rate of 1.
        self._zeros, self._line = Counter[str](), 0

    def on_batch(self, trainer: Trainer, batch: TensorDict) -> None:
        ended = batch["episode_length"].numpy().nonzero()
        # Rank 0 counts everyone's episodes: a key that one rank has seen makes zeros count on all.
        for envs, info in trainer.ranks.gather((ended[1], batch["episode_info"].numpy()[ended])):
            if len(envs) and trainer.ranks.is_first:
                self._count(trainer, envs, info)

    def _count(self, trainer: Trainer, envs: np.ndarray, info: np.ndarray) -> None:
        if self._line != trainer.metrics.frames:
            self._zeros, self._line = Counter(), trainer.metrics.frames
        tasks = self._tasks and [self._tasks[env] for env in envs]
        for name, (total, count) in self._wanted.totals(info, tasks).items():
            if name in self._wanted.given:
                trainer.metrics.add(f"train/{name}", total, count + self._zeros.pop(name, 0))
            else:
                self._zeros[name] += count

    def on_end(self, trainer: Trainer) -> None:
        columns = self._wanted.columns if trainer.ranks.is_first else []
        for key in dict.fromkeys(column.key for column in columns if column.name not in self._wanted.given):
            log.warning(f"env.log_info: no episode ended with a number for info '{key}', so it was never logged.")
        scores = trainer.evaluation
        if shown := [f"{column.name} {scores[column.name]:.4g}" for column in columns if column.name in scores]:
            log.info(f"In the last evaluation: {', '.join(shown)}")

    def state_dict(self) -> dict[str, Any]:
        return {"given": sorted(self._wanted.given), "zeros": self._zeros, "line": self._line}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._wanted.given, self._zeros, self._line = set(state["given"]), Counter(state["zeros"]), state["line"]
