"""A sweep's folder. Each job is a run's folder with its config from the start, so nothing is ever composed again."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rltrain.core.errors import InputError
from rltrain.runs.folder import OUTPUT, read_json, summary_so_far, write_config, write_json

log = logging.getLogger("rltrain")

SUBMITIT = ".submitit"


@dataclass
class Job:
    folder: Path
    number: int
    swept: dict[str, float | str]  # the values that make it differ from the other jobs, by key
    overrides: list[str]
    env: dict[str, str]  # from hydra.job.env_set

    @classmethod
    def read(cls, folder: Path) -> "Job":
        try:
            return cls(folder, **read_json(folder / "job.json"))
        except TypeError:
            raise InputError(f"{folder / 'job.json'} is damaged. Restore it from a copy.") from None

    def write(self, config: Mapping[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_config(self.folder, config)
        write_json(self.folder / "job.json", {key: value for key, value in asdict(self).items() if key != "folder"})

    def __str__(self) -> str:
        return " ".join([f"#{self.number}", *(f"{key}={value}" for key, value in self.swept.items())])

    def subdir(self, sweep: Path) -> str:
        return os.path.relpath(self.folder, sweep)

    def summary(self) -> dict[str, Any]:
        return summary_so_far(self.folder)


def is_sweep(folder: Path) -> bool:
    return (folder / "sweep.json").is_file()


def write_jobs(sweep: Path, jobs: Sequence[Job]) -> None:
    write_json(sweep / "sweep.json", {"jobs": [job.subdir(sweep) for job in jobs]})


def read_jobs(sweep: Path) -> list[Job]:
    names = read_json(sweep / "sweep.json").get("jobs")
    if not isinstance(names, list):
        raise InputError(f"{sweep / 'sweep.json'} is damaged. Restore it from a copy.")
    folders = [(sweep / str(name)).resolve() for name in names]
    for gone in (folder for folder in folders if not folder.exists()):
        log.warning(f"{gone} is gone, so that job is left out.")
    return [Job.read(folder) for folder in folders if folder.exists()]


def take_back(sweep: Path, jobs: Sequence[Job]) -> None:
    """Remove the files of a sweep that never trained."""
    for job in jobs:
        for name in ("config.yaml", "job.json", "summary.json", "train.log", OUTPUT, ".lock"):
            (job.folder / name).unlink(missing_ok=True)
    for name in ("sweep.json", ".lock"):
        (sweep / name).unlink(missing_ok=True)
    shutil.rmtree(sweep / SUBMITIT, ignore_errors=True)
