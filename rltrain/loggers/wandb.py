"""Weights & Biases."""

import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rltrain.core.errors import RunError, import_extra
from rltrain.core.files import replace_text
from rltrain.loggers.logger import Logger


class WandbLogger(Logger):
    """Logs to Weights & Biases. A setting left at None comes from wandb's environment variables or defaults."""

    def __init__(
        self,
        project: str | None = "rltrain",
        entity: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        self._wandb = import_extra("wandb", "wandb")
        tags = list(dict.fromkeys(filter(None, [*os.environ.get("WANDB_TAGS", "").split(","), *tags])))
        self._options = {"project": project, "entity": entity, "group": group, "tags": tags, "mode": mode}

    def open(self, folder: Path, config: Mapping[str, Any], frames: int) -> None:
        id_file = folder / "wandb" / "run-id"
        if not (resumed := id_file.exists()):
            id_file.parent.mkdir(exist_ok=True)
            replace_text(id_file, secrets.token_hex(6))
        try:
            self._run = self._wandb.init(
                id=id_file.read_text(),
                resume="allow" if resumed else None,
                allow_val_change=True,
                dir=folder,
                name=os.environ.get("WANDB_NAME") or f"{config.get('name', 'run')}/{folder.name}",
                config=dict(config),
                reinit="create_new",  # calls of rltrain.train share a process, and must not share a run
                settings=self._wandb.Settings(console="off", quiet=True),
                **self._options,
            )
        except self._wandb.Error as error:
            raise RunError(
                f"wandb did not start: {error} Run wandb login, or set logger.wandb.mode=offline."
            ) from error
        # An axis of our own, because wandb drops whatever comes with a step below its last.
        self._run.define_metric("*", step_metric="frames")

    def log(self, frames: int, values: Mapping[str, float]) -> None:
        self._run.log({"frames": frames, **values})

    def log_video(self, frames: int, tag: str, file: Path) -> None:
        self._run.log({"frames": frames, tag: self._wandb.Video(str(file), f"Frame {frames:,}", format="mp4")})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
