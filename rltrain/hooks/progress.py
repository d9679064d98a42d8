"""Progress on the console: a bar on a terminal or in a notebook, plain lines elsewhere."""

import sys
from contextlib import suppress
from datetime import timedelta
from html import escape
from time import perf_counter

from rltrain.core.console import in_notebook, log
from rltrain.core.scoring import MEAN_RETURN
from rltrain.hooks.logbook import Logbook
from rltrain.hooks.stopping import Stopping
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer


class Progress(Hook):
    """Reports frames, frames a second, time left and returns, at most every ``period`` seconds."""

    period = 5.0

    def __init__(self, logbook: Logbook, stopping: Stopping) -> None:
        self._latest, self._stopping = logbook.latest, stopping

    def on_start(self, trainer: Trainer) -> None:
        self._marks = [(perf_counter(), trainer.frames)]

    def on_iteration_end(self, trainer: Trainer) -> None:
        if perf_counter() - self._marks[-1][0] >= self.period and not trainer.done:
            self._report(trainer)

    def on_end(self, trainer: Trainer) -> None:
        self._report(trainer)

    def show(self, frames: int, text: str) -> None:
        log.info(text)

    def _report(self, trainer: Trainer) -> None:
        # The rate of the last while, since warm-up frames are far quicker than the ones still to come.
        now = perf_counter()
        self._marks = [*(mark for mark in self._marks[:-1] if now - mark[0] < 10), self._marks[-1]]
        rate = (trainer.frames - self._marks[0][1]) / (now - self._marks[0][0])
        self._marks.append((now, trainer.frames))
        left = 0 if trainer.done or not rate else (trainer.total_frames - trainer.frames) / rate
        left = max(0, min(left, self._stopping.seconds_left))
        parts = [
            f"{trainer.frames:,}/{trainer.total_frames:,} {trainer.unit}s",
            f"{rate:,.0f} {trainer.unit}s/s",
            f"{timedelta(seconds=round(left))} left",
        ]
        metric = trainer.evaluation.get("metric", MEAN_RETURN)
        for label, tag in (("return", "train/return"), (metric.removesuffix("/return_mean"), metric)):
            if tag in self._latest:
                parts.append(f"{label} {self._latest[tag]:.4g}")
        self.show(trainer.frames, "  ".join(parts))


class ProgressBar(Progress):
    period = 0.2

    def on_start(self, trainer: Trainer) -> None:
        from rich import progress, table  # slow to import, and only a terminal needs it

        super().on_start(trainer)
        text = progress.TextColumn("{task.description}", table_column=table.Column(no_wrap=True))
        # Drawn from the training thread, which a refresh thread would only contend with.
        self._bar = progress.Progress(progress.BarColumn(None), text, auto_refresh=False)
        self._task = self._bar.add_task("", total=trainer.total_frames, completed=trainer.frames)
        self._bar.start()

    def show(self, frames: int, text: str) -> None:
        with suppress(OSError):  # the terminal has closed
            self._bar.update(self._task, completed=frames, description=text, refresh=True)

    def close(self, trainer: Trainer) -> None:
        with suppress(OSError):
            self._bar.stop()


class NotebookBar(Progress):
    """One output that is updated in place, which needs no widget extension."""

    period = 0.5

    def on_start(self, trainer: Trainer) -> None:
        super().on_start(trainer)
        self._total = trainer.total_frames
        self._output = sys.modules["IPython.display"].DisplayHandle()
        self._output.display(self._bar(trainer.frames, ""), raw=True)

    def show(self, frames: int, text: str) -> None:
        self._output.update(self._bar(frames, text), raw=True)

    def _bar(self, frames: int, text: str) -> dict[str, str]:
        html = f'<progress value="{frames}" max="{self._total}"></progress> {escape(text)}'
        return {"text/html": html, "text/plain": text}


def make_progress(logbook: Logbook, stopping: Stopping) -> Progress:
    return (NotebookBar if in_notebook() else ProgressBar if sys.stdout.isatty() else Progress)(logbook, stopping)
