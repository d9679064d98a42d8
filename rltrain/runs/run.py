"""One training run, from a resolved config to a finished folder."""

import logging
import logging.handlers
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rltrain.core.console import exit_is_a_fault, explain, log, logging_to
from rltrain.core.errors import InputError, Interrupted, RunError
from rltrain.core.imports import code_from
from rltrain.distributed.ranks import Ranks
from rltrain.distributed.torchrun import label_of_rank
from rltrain.hooks.stopping import how_to_go_on, why_it_cannot_go_on
from rltrain.runs.build import Config, build_trainer
from rltrain.runs.check import check_config
from rltrain.runs.checkpoints import take_resume_point
from rltrain.runs.folder import (
    as_typed,
    cause_of,
    in_launch_dir,
    read_config,
    require_unused,
    write_config,
    write_summary,
)
from rltrain.runs.ranks import first_ranks_folder, locked_by_first, require_as_many, resume_command, taking_part
from rltrain.runs.resuming import require_allowed_changes, say_what_is_restored
from rltrain.runtime import get_threads, set_threads
from rltrain.trainer import Trainer
from rltrain.trainer.trainer import require_no_checkpoints

Build = Callable[[Config, Path, Ranks, bool], Trainer]


class Result(NamedTuple):
    summary: dict[str, Any]
    folder: Path


def _as_launched(config: Config, ranks: int, launch_dir: Path) -> dict[str, Any]:
    if config.get("ranks", ranks) != ranks:
        raise InputError(f"ranks={config['ranks']} is torchrun's to set. Give it --nproc-per-node {config['ranks']}.")
    settings = {key: value for key, value in config.items() if key not in ("ranks", "launch_dir")}
    return settings | ({"ranks": ranks} if ranks > 1 else {}) | {"launch_dir": str(launch_dir)}


class _TrainLog(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk gets one clear error elsewhere, rather than a traceback for each line."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def open_train_log(folder: Path) -> logging.Handler:
    file = _TrainLog(folder / "train.log", encoding="utf-8")
    file.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {label_of_rank()}%(message)s"))
    return file


class Run:
    """Trains into ``folder``, and keeps its ``config.yaml``, ``train.log`` and ``summary.json``.

    ``hints`` tell the user what to type next. A sweep gives its own, and may ``build`` the trainer in its own way.
    """

    def __init__(self, folder: Path, hints: bool = True, build: Build = build_trainer) -> None:
        self.folder, self._hints, self._build = folder, hints, build

    def start(self, config: Config, launch_dir: Path) -> Result:
        """Train a new run. The user's own files are found from ``launch_dir``."""
        with self._session(config) as ranks:
            config, self.folder = ranks.from_first(config), first_ranks_folder(self.folder, ranks)
            self._shown = as_typed(self.folder)
            self._cleanup.enter_context(code_from(launch_dir))
            with ranks.together():
                require_unused(self.folder)
                require_no_checkpoints(self.folder)
                config = _as_launched(check_config(config), ranks.count, launch_dir)
                trainer = self._cleanup.enter_context(closing(self._build(config, self.folder, ranks, False)))
            self._cleanup.enter_context(locked_by_first(self.folder, ranks))
            with ranks.together():
                require_unused(self.folder)  # again, now that no other process can take it
            return Result(self._train(trainer, config), self.folder)

    def resume(self, wanted: Config | None = None, chdir: bool = True) -> None:
        """Go on from the last whole checkpoint, with ``wanted`` in place of the saved config if that is allowed.

        Without ``chdir``, relative paths start from the current folder and not from where the run was launched.
        """
        before, self._shown = read_config(self.folder), as_typed(self.folder)
        wanted = wanted or before
        place = in_launch_dir(wanted) if chdir else code_from(Path(wanted["launch_dir"]))
        with self._session(wanted) as ranks, locked_by_first(self.folder, ranks), place, exit_is_a_fault():
            require_as_many(before, ranks, self._shown)
            config = check_config(ranks.from_first(wanted))
            require_allowed_changes(before, config, "")
            if (saved := take_resume_point(self.folder, ranks)) is not None:
                require_allowed_changes(saved["config"], before, f" It was changed in {self.folder / 'config.yaml'}.")
                ended = saved["finished"] and (self.folder / "summary.json").exists()
                if why := ranks.from_first(ended and why_it_cannot_go_on(saved, config["trainer"])):
                    log.info(why)
                    return
            elif (self.folder / "train.log").exists():  # or else it is a sweep's job that never started
                log.warning("The run stopped before its first checkpoint, so it starts again from frame 0.")
            was_on_gpu = saved is not None and saved.get("device", "cuda") == "cuda"  # without it, auto took any GPU
            with closing(self._build(config, self.folder, ranks, was_on_gpu)) as trainer:
                if saved is not None:
                    say_what_is_restored(trainer, config, saved)
                self._train(trainer, config, saved)

    @contextmanager
    def _session(self, config: Config) -> Iterator[Ranks]:
        # Holds what is said before the folder may be written, and passes each line straight on afterwards.
        self._train_log = logging.handlers.MemoryHandler(capacity=1)
        with taking_part(config) as ranks, ExitStack() as self._cleanup, logging_to(self._train_log):
            self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            self._cleanup.callback(set_threads, get_threads())
            yield ranks

    def _train(self, trainer: Trainer, config: Config, saved: dict[str, Any] | None = None) -> dict[str, Any]:
        if trainer.ranks.is_first:
            write_config(self.folder, config)
            (self.folder / "summary.json").unlink(missing_ok=True)  # after a kill, it would tell an old story
        self._train_log.setTarget(self._cleanup.enter_context(closing(open_train_log(self.folder))))
        if not trainer.ranks.is_first:
            return {"status": "finished", **trainer.train(saved)}
        self._announce(trainer, config)
        try:
            summary = {"status": "finished", **trainer.train(saved)}
            summary = write_summary(self._follow(trainer), summary)
        except BaseException as error:
            self._record_failure(trainer, error)
            raise
        self._conclude(summary, config)
        if trainer.signals.received:  # too late to matter to this run, but a sweep must stop
            raise Interrupted(trainer.signals.received, f"{trainer.signals.received.name} came as the run finished.")
        return summary

    def _follow(self, trainer: Trainer) -> Path:
        """The folder may have been moved while the run trained."""
        self.folder = trainer.folder or self.folder
        self._shown = as_typed(self.folder)
        return self.folder

    def _announce(self, trainer: Trainer, config: Config) -> None:
        envs, ranks = trainer.envs, trainer.ranks.count
        on_each = f" in each of {ranks} ranks" * (ranks > 1)
        log.info(
            f"Training {trainer.loss.title} on {envs.num_envs} x {envs.id}{on_each} for "
            f"{trainer.total_frames:,} frames (seed {config['seed']}, {trainer.learner.device}, "
            f"{trainer.runtime.name} runtime) into {self._shown}"
        )
        for line in envs.spaces.describe():
            log.info(line)

    def _record_failure(self, trainer: Trainer, error: BaseException) -> None:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        cause = cause_of(error)
        with suppress(RunError):  # the first fault is the one to report
            write_summary(self._follow(trainer), {"status": status, "cause": cause, **trainer.summary()})
        if isinstance(error, Interrupted) and self._hints:
            error.message += f" Continue with: {resume_command(trainer.ranks.count)} {self._shown}"
        log.error(f"The run {'failed' if status == 'failed' else 'was interrupted'}. {explain(error)}")

    def _conclude(self, summary: Mapping[str, Any], config: Config) -> None:
        log.info("Finished {frames:,} frames in {train_seconds:.1f} s ({fps:,.0f} frames/s)".format_map(summary))
        if summary["eval_return_mean"] is not None:
            log.info(f"Score: {summary['eval_return_mean']:.5g} +/- {summary['eval_return_std']:.3g} an episode")
        if not self._hints:
            return
        log.info(f"Folder: {self._shown}")
        log.info(f"Next: rltrain eval {self._shown} --episodes 100")
        further = how_to_go_on(summary, config["trainer"]["total_frames"])
        log.info(f"      {resume_command(config.get('ranks', 1))} {self._shown} {further}")
        if "tensorboard" in config["logger"]:
            log.info(f"      tensorboard --logdir {self._shown}")
