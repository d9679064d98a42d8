"""One training run, from a resolved config to a finished folder."""

import logging
import logging.handlers
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rltrain.core.changes import is_plain
from rltrain.core.console import exit_is_a_fault, explain, in_notebook, log, logging_to
from rltrain.core.errors import InputError, Interrupted, RunError
from rltrain.core.imports import code_from
from rltrain.core.scoring import MEAN_RETURN
from rltrain.distributed.ranks import Ranks
from rltrain.hooks.stopping import how_to_go_on, why_it_cannot_go_on
from rltrain.runs.build import Config, build_trainer
from rltrain.runs.check import check_config
from rltrain.runs.checkpoints import list_checkpoints, take_resume_point
from rltrain.runs.folder import (
    as_typed,
    in_launch_dir,
    read_config,
    read_json,
    require_unused,
    summary_so_far,
)
from rltrain.runs.objects import (
    FOR_PLAYING,
    as_arguments,
    as_saved,
    comparable,
    placeholders_in,
    saying_how_to_find_code,
    with_objects,
)
from rltrain.runs.ranks import first_ranks_folder, locked_by_first, require_as_many, resume_command, taking_part
from rltrain.runs.record import describe_start, open_train_log, recorded
from rltrain.runs.resuming import (
    require_allowed_changes,
    require_own_budget_key,
    say_what_is_restored,
    take_new_learning_rate,
)
from rltrain.runtime import get_threads, set_threads
from rltrain.trainer import Trainer
from rltrain.trainer.trainer import require_no_checkpoints

Build = Callable[[Config, Path, Ranks, bool], Trainer]


class Result(NamedTuple):
    """What ``train`` and ``resume`` return: the contents of ``summary.json``, and the run's folder."""

    summary: dict[str, Any]
    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)  # so that it can be passed wherever its folder can


def _of_first_rank(config: Config, ranks: Ranks) -> Config:
    """Each rank has composed its own, with its own clock. Objects cannot be sent, so those stay each rank's."""
    return ranks.from_first(config) if is_plain(config) else config


def _as_launched(config: Config, ranks: int, launch_dir: Path) -> dict[str, Any]:
    if config.get("ranks", ranks) != ranks:
        raise InputError(f"ranks={config['ranks']} is torchrun's to set. Give it --nproc-per-node {config['ranks']}.")
    settings = {key: value for key, value in config.items() if key not in ("ranks", "launch_dir")}
    return settings | ({"ranks": ranks} if ranks > 1 else {}) | {"launch_dir": str(launch_dir)}


class Run:
    """Trains into ``folder``, and keeps its ``config.yaml``, ``train.log`` and ``summary.json``.

    ``hints`` tell the user what to type next. A sweep gives its own, and may ``build`` the trainer in its own way.
    """

    def __init__(self, folder: Path, hints: bool = True, build: Build = build_trainer) -> None:
        self.folder, self._hints, self._build = folder, hints, build

    def start(self, config: Config, launch_dir: Path) -> Result:
        """Train a new run. The user's own files are found from ``launch_dir``."""
        with self._session(config) as ranks:
            config, self.folder = _of_first_rank(config, ranks), first_ranks_folder(self.folder, ranks)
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

    def resume(
        self,
        wanted: Config | None = None,
        chdir: bool = True,
        objects: Config | None = None,
        overrides: Sequence[str] = (),
    ) -> Result:
        """Go on from the last whole checkpoint, with ``wanted`` in place of the saved config if that is allowed.

        It holds the typed ``overrides`` already, and ``objects`` go into it by their dotted keys.
        Without ``chdir``, relative paths start from the current folder and not from where the run was launched.
        """
        before, self._shown = read_config(self.folder), as_typed(self.folder)
        wanted, objects = wanted or before, objects or {}
        place = in_launch_dir(wanted) if chdir else code_from(Path(wanted["launch_dir"]))
        asked_for_rate = any(re.match(r"\+*loss\.lr=", override) for override in overrides)
        with self._session(wanted) as ranks, locked_by_first(self.folder, ranks), place, exit_is_a_fault():
            self._cleanup.enter_context(saying_how_to_find_code({}))
            require_as_many(before, ranks, self._shown)
            require_own_budget_key(before["trainer"], wanted["trainer"])
            config = check_config(with_objects(ranks.from_first(wanted), objects))
            after = as_saved(config)
            # Hooks may come and go, and one from Python is taken as it is.
            hooks = set(before["trainer"].get("hooks") or ()) ^ set(after["trainer"]["hooks"])
            free = [f"trainer.hooks.{name}" for name in hooks] + [key for key in objects if "trainer.hooks." in key]
            require_allowed_changes(*comparable(before, after, free), "")
            if (saved := take_resume_point(self.folder, ranks)) is not None:
                where = f" It was changed in {self.folder / 'config.yaml'}."
                require_allowed_changes(*comparable(saved["config"], before, ["trainer.hooks"]), where)
                ended = saved["finished"] and (self.folder / "summary.json").exists()
                if why := ranks.from_first(ended and why_it_cannot_go_on(saved, config["trainer"], config["recorder"])):
                    log.info(why)
                    return Result(summary_so_far(self.folder), self.folder)
            else:
                self._mind_starting_again()
            was_on_gpu = saved is not None and saved.get("device", "cuda") == "cuda"  # without it, auto took any GPU
            with closing(self._build(config, self.folder, ranks, was_on_gpu)) as trainer:
                if saved is not None:
                    trainer.require_same_data(saved)  # before anything is written
                    take_new_learning_rate(config, saved, asked_for_rate)
                    say_what_is_restored(trainer, config, saved)
                return Result(self._train(trainer, config, saved), self.folder)

    def _mind_starting_again(self) -> None:
        """That would replace the best checkpoint, which is right only if no last one was ever saved."""
        has_started, summary = (self.folder / "train.log").exists(), summary_so_far(self.folder)
        was_saved = summary["status"] == "finished" or summary.get("cause", "").startswith("Stopped by")
        if list_checkpoints(self.folder, "best") and (was_saved or not has_started):
            raise InputError(
                f"The last checkpoint of {self._shown} is missing. Restore it from a copy, or start a new run with "
                f"trainer.init_from={self._shown} trainer.init_checkpoint=best."
            )
        if has_started:  # or else it is a sweep's job that never did
            log.warning("The run stopped before its first checkpoint, so it starts again from frame 0.")

    @contextmanager
    def _session(self, config: Config) -> Iterator[Ranks]:
        # Holds what is said before the folder may be written, and passes each line straight on afterwards.
        self._train_log = logging.handlers.MemoryHandler(capacity=1)
        with taking_part(config) as ranks, ExitStack() as self._cleanup, logging_to(self._train_log):
            self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            self._cleanup.callback(set_threads, get_threads())
            yield ranks

    def _train(self, trainer: Trainer, config: Config, saved: dict[str, Any] | None = None) -> dict[str, Any]:
        config = as_saved(config, trainer.envs.id)
        try:
            with recorded(trainer, config) if trainer.ranks.is_first else nullcontext():
                self._train_log.setTarget(self._cleanup.enter_context(closing(open_train_log(self.folder))))
                self._announce(trainer, config)
                summary = trainer.train(saved)
        except BaseException as error:
            if trainer.ranks.is_first:
                self._explain_failure(trainer, config, error)
            raise
        if not trainer.ranks.is_first:
            return {"status": "finished", **summary}
        self._follow(trainer)
        self._conclude(summary := read_json(self.folder / "summary.json"), config, trainer.unit)
        if trainer.signals.received:  # too late to matter to this run, but a sweep must stop
            raise Interrupted(trainer.signals.received, f"{trainer.signals.received.name} came as the run finished.")
        return summary

    def _follow(self, trainer: Trainer) -> None:
        """The folder may have been moved while the run trained."""
        self.folder = trainer.folder or self.folder
        self._shown = as_typed(self.folder)

    def _announce(self, trainer: Trainer, config: Config) -> None:
        log.info(f"{describe_start(trainer, config['seed'])} into {self._shown}")
        for line in trainer.envs.spaces.describe():
            log.info(line)

    def _explain_failure(self, trainer: Trainer, config: Config, error: BaseException) -> None:
        with suppress(RunError):  # the first fault is the one to report
            self._follow(trainer)
        if isinstance(error, Interrupted) and self._hints:
            error.folder = self.folder
            error.message += f" Continue with: {self._how_to_resume(config)}"
        log.error(
            f"The run {'was interrupted' if isinstance(error, KeyboardInterrupt) else 'failed'}. {explain(error)}"
        )

    def _conclude(self, summary: Mapping[str, Any], config: Config, unit: str) -> None:
        log.info("Finished {frames:,} {0}s in {train_seconds:.1f} s ({fps:,.0f} {0}s/s)".format(unit, **summary))
        if summary["eval_return_mean"] is not None:
            log.info(f"Score: {summary['eval_return_mean']:.5g} +/- {summary['eval_return_std']:.3g} an episode")
        if summary["metric"] not in (None, MEAN_RETURN):
            last, best = ("none" if summary[key] is None else f"{summary[key]:.5g}" for key in ("score", "best_score"))
            log.info(
                f"{summary['metric']}: {last}, and {best} at the best checkpoint ({unit} {summary['best_frames']:,})"
            )
        if not self._hints:
            return
        log.info(f"Folder: {self._shown}")
        if config["env"]["id"] is None:
            log.info(f"Next: rltrain export {self._shown}")
        elif _is_for_python(config):
            objects = as_arguments(placeholders_in(config, FOR_PLAYING))
            log.info(f"Next: {self._as_call('evaluate', objects, 'episodes=100')}")
        else:
            log.info(f"Next: rltrain eval {self._shown} --episodes 100")
        log.info(f"      {self._how_to_resume(config, how_to_go_on(summary, config['trainer']))}")
        if "tensorboard" in config["logger"]:
            log.info(f"      tensorboard --logdir {self._shown}")

    def _how_to_resume(self, config: Config, override: str = "") -> str:
        if _is_for_python(config):
            return self._as_call("resume", as_arguments(placeholders_in(config), override))
        return f"{resume_command(config.get('ranks', 1))} {self._shown} {override}".rstrip()

    def _as_call(self, function: str, *arguments: str) -> str:
        return f"rltrain.{function}({', '.join(filter(None, [repr(shlex.split(self._shown)[0]), *arguments]))})"


def _is_for_python(config: Config) -> bool:
    """Whether to tell the user of functions rather than commands."""
    return in_notebook() or bool(placeholders_in(config))
