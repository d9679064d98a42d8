"""The contract of a logger, and the one that every run has: ``metrics.jsonl``."""

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rltrain.core.files import append_whole
from rltrain.core.origins import Remembered


class Logger(Remembered, ABC):
    """Receives a run's metrics. Every logger gets the same tags, and none may write anything before ``open``."""

    @abstractmethod
    def open(self, folder: Path, config: Mapping[str, Any], frames: int) -> None:
        """Start logging. ``frames`` is 0, or where a resumed run continues: all after that will be logged again."""

    @abstractmethod
    def log(self, frames: int, values: Mapping[str, float]) -> None:
        """Record the metrics in ``values``, by tag, at this frame count."""

    def log_video(self, frames: int, tag: str, file: Path) -> None:
        """Record an MP4 file from the run's folder. It is called after the ``log`` of the same frame count."""

    def close(self, failed: bool) -> None:
        """Stop logging, however the run ended."""


class JsonLinesLogger(Logger):
    """Writes ``metrics.jsonl``, with one JSON object for each call of ``log``. Every run's folder has one."""

    def open(self, folder: Path, config: Mapping[str, Any], frames: int) -> None:
        self._path = folder / "metrics.jsonl"
        self._path.touch()
        os.truncate(self._path, _size_up_to(self._path, frames))

    def log(self, frames: int, values: Mapping[str, float]) -> None:
        finite = {tag: value if math.isfinite(value) else None for tag, value in values.items()}  # JSON has no NaN
        append_whole(self._path, json.dumps({"frames": frames, **finite}).encode() + b"\n")


def _size_up_to(path: Path, frames: int) -> int:
    """Where the last whole line with at most ``frames`` ends."""
    size = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if line.endswith(b"\n") and json.loads(line)["frames"] <= frames:
                    size = file.tell()
            except (ValueError, KeyError, TypeError):
                continue
    return size
