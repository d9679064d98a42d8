"""A sweep's folder and its table. Each job's folder holds its config from the start, so none is composed again."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rltrain.core.console import log, table
from rltrain.core.errors import InputError
from rltrain.core.scoring import MEAN_RETURN, score_of_run
from rltrain.runs.folder import OUTPUT, as_typed, read_config, read_json, summary_so_far, write_config, write_json
from rltrain.runs.offline import unit_of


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

    def take_back(self) -> None:
        """Remove the files of a job that never trained."""
        for name in ("config.yaml", "job.json", "summary.json", "train.log", OUTPUT, ".lock"):
            (self.folder / name).unlink(missing_ok=True)

    def __str__(self) -> str:
        return " ".join([f"#{self.number}", *(f"{key}={value}" for key, value in self.swept.items())])

    def subdir(self, sweep: Path) -> str:
        return os.path.relpath(self.folder, sweep)

    def config(self) -> dict[str, Any]:
        """Empty if it cannot be read, which the job reports itself."""
        with suppress(InputError):
            return read_config(self.folder)
        return {}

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


def show_table(sweep: Path, jobs: Sequence[Job]) -> None:
    keys, unit = list({key: None for job in jobs for key in job.swept}), unit_of(job.config() for job in jobs)
    rows = [["job", *keys, "status", unit, "score", "folder"]]
    summaries = [job.summary() for job in jobs]
    for job, summary in zip(jobs, summaries, strict=True):
        values, score = [str(job.swept.get(key, "-")) for key in keys], score_of_run(summary)
        early = summary.get("stopped_by") not in (None, "total_frames")
        status = f"{summary['status']} ({summary['stopped_by']})" if early else summary["status"]
        result = [status, f"{summary['frames']:,}", "-" if score is None else f"{score:.5g}"]
        rows.append([f"#{job.number}", *values, *result, as_typed(job.folder)])
    log.info("\n" + table(rows, to_the_right=[rows[0].index(unit), rows[0].index("score")]))
    if (metrics := {summary["metric"] for summary in summaries if summary.get("metric")}) - {MEAN_RETURN}:
        log.info(f"The score is {' or '.join(sorted(metrics))}.")
    statuses, shown = {summary["status"] for summary in summaries}, as_typed(sweep)
    steps = [f"rltrain report {shown}"] * ("finished" in statuses)
    steps += [f"rltrain resume {shown}  # tries the failed jobs again"] * ("failed" in statuses)
    steps += [f"tensorboard --logdir {shown}"] * any((job.folder / "tensorboard").exists() for job in jobs)
    if steps:
        log.info("\nNext: " + "\n      ".join(steps))
