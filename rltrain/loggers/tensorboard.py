"""TensorBoard: scalars, videos, the config as text, and the settings for the HParams page."""

import io
import json
import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from PIL import Image
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from rltrain.core.files import append_whole
from rltrain.core.tree import by_dotted_key
from rltrain.loggers.event_files import columns_summary, event_record, settings_summary, size_up_to, text_summary
from rltrain.loggers.logger import Logger
from rltrain.loggers.video import preview

_SCORES = ("eval/return_mean", "train/return")  # the metrics of the HParams page


class TensorBoardLogger(Logger):
    """Writes TensorBoard's event files. It uses no thread, so ``log`` either has written its values or raises."""

    def open(self, folder: Path, config: Mapping[str, Any], frames: int) -> None:
        (folder / "tensorboard").mkdir(exist_ok=True)
        earlier = sorted((folder / "tensorboard").glob("events.out.tfevents.*"))
        for file in earlier:
            os.truncate(file, size_up_to(file, frames))
        self._path = folder / "tensorboard" / f"events.out.tfevents.{len(earlier):06}.rltrain"
        self._write(file_version="brain.Event:2")
        # Tells a server that has already read the events which were just cut off to forget them.
        self._write(step=frames + 1 if earlier else 0, session_log=SessionLog(status=SessionLog.START))
        text = textwrap.indent(yaml.safe_dump(dict(config), sort_keys=False), "    ")
        self._write(step=frames, summary=text_summary("config", text))
        if not frames or not earlier:
            for summary in _hparams_summaries(folder, config):
                self._write(summary=summary)

    def log(self, frames: int, values: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=frames, summary=Summary(value=scalars))

    def log_video(self, frames: int, tag: str, file: Path) -> None:
        """TensorBoard plays no video, but its Images page shows an animated GIF."""
        gif = preview(file)
        width, height = Image.open(io.BytesIO(gif)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._write(step=frames, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def _write(self, **fields: Any) -> None:
        append_whole(self._path, event_record(**fields))


def _hparams_summaries(folder: Path, config: Mapping[str, Any]) -> list[Summary]:
    """A sweep's job names the swept keys as the columns. Otherwise TensorBoard puts those that differ first."""
    flat = by_dotted_key(config)
    settings = {key: value if isinstance(value, int | float | str) else str(value) for key, value in flat.items()}
    job = json.loads(file.read_bytes()) if (file := folder / "job.json").exists() else {}
    if not (swept := job.get("swept")):
        return [settings_summary(settings)]
    return [settings_summary(settings | swept, f"#{job['number']} {folder}"), columns_summary(swept, _SCORES)]
