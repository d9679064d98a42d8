"""The table that closes a sweep."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rltrain.core.console import table
from rltrain.runs.folder import as_typed
from rltrain.studies.sweep.folder import Job

log = logging.getLogger("rltrain")


def show_table(sweep: Path, jobs: Sequence[Job]) -> None:
    keys = list({key: None for job in jobs for key in job.swept})
    rows = [["job", *keys, "status", "frames", "score", "folder"]]
    summaries = [job.summary() for job in jobs]
    for job, summary in zip(jobs, summaries, strict=True):
        values, score = [str(job.swept.get(key, "-")) for key in keys], summary["eval_return_mean"]
        early = summary.get("stopped_by") not in (None, "total_frames")
        status = f"{summary['status']} ({summary['stopped_by']})" if early else summary["status"]
        result = [status, f"{summary['frames']:,}", "-" if score is None else f"{score:.5g}"]
        rows.append([f"#{job.number}", *values, *result, as_typed(job.folder)])
    log.info("\n" + table(rows, to_the_right=[rows[0].index("frames"), rows[0].index("score")]))
    statuses, shown = {summary["status"] for summary in summaries}, as_typed(sweep)
    steps = [f"rltrain report {shown}"] * ("finished" in statuses)
    steps += [f"rltrain resume {shown}  # tries the failed jobs again"] * ("failed" in statuses)
    steps += [f"tensorboard --logdir {shown}"] * any((job.folder / "tensorboard").exists() for job in jobs)
    if steps:
        log.info("\nNext: " + "\n      ".join(steps))
