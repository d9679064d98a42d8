"""Starts a sweep, new or resumed. All its jobs are checked and written down before the first is launched."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from hydra.conf import HydraConf
from hydra.core.override_parser.types import ChoiceSweep, Glob, Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobRuntime, env_override
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.compose import own_hydra_state
from rltrain.config.internals import Callbacks, Hydra
from rltrain.config.interpolation import as_if_launched, refuse_if_too_large, to_plain
from rltrain.config.loader import Loader
from rltrain.config.overrides import apply_overrides, as_changes, read_overrides
from rltrain.core.console import divert_log, log, show_message
from rltrain.core.errors import InputError
from rltrain.core.files import replace_text
from rltrain.core.limits import MAX_JOBS, TooLargeError
from rltrain.core.scoring import SEEDS_FOR_VERDICT, budget_key, scoring_terms
from rltrain.core.yaml_file import read_saved
from rltrain.runs.folder import as_typed, in_launch_dir, locked, missing_folders, read_config, write_config
from rltrain.runs.resuming import require_allowed_changes, require_own_budget_key
from rltrain.studies.launchers import change_launcher, is_about_launcher, require_at_rest, take_back
from rltrain.studies.local import ProcessDiedError, call_in_own_process
from rltrain.studies.sweep.folder import Job, is_sweep, read_jobs, write_jobs
from rltrain.studies.sweep.launch import JobLauncher

Config = dict[str, Any]


def run_sweep(loader: Loader, config_name: str, overrides: Sequence[Override]) -> None:
    counts = [_count_values(override, loader) for override in overrides]
    if 0 in counts:
        raise InputError(f"{overrides[counts.index(0)].input_line} gives no values, so the sweep has no jobs.")
    if math.prod(counts) > MAX_JOBS:
        raise TooLargeError("The sweep", f"more than {MAX_JOBS:,} jobs")
    lines = [*(str(override.input_line) for override in overrides), "hydra.mode=MULTIRUN"]
    config = Hydra("rltrain", loader).compose_config(config_name, lines, RunMode.MULTIRUN, with_log_configuration=True)
    with as_if_launched(config):
        folder = Path(config.hydra.sweep.dir).resolve()
    config.hydra.sweep.dir = str(folder)
    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=config_name)
    fixed = {override.key_or_group for override in overrides if not override.is_sweep_override()}
    _NewSweep(loader, JobLauncher(folder, config, callbacks), fixed).run(callbacks)
    callbacks.on_multirun_end(config=config, config_name=config_name)


def _count_values(override: Override, loader: Loader) -> int:
    value: Any = override.value()
    if isinstance(value, Glob):
        return len(value.filter(loader.get_group_options(override.key_or_group)))
    if isinstance(value, RangeSweep):
        return sum(1 for _ in islice(value.range(), MAX_JOBS + 1))
    return len(value.list) if isinstance(value, ChoiceSweep) else 1


def _shown(override: Override) -> float | str:
    value: Any = override.value()
    return value if type(value) in (int, float, str) else override.get_value_element_as_str()


def _give_each_key_one_type(jobs: Sequence[Job]) -> None:
    """TensorBoard cannot show a column with both numbers and text, as of ``threads=auto,2``."""
    textual = {key for job in jobs for key, value in job.swept.items() if isinstance(value, str)}
    for job in jobs:
        job.swept = {key: str(value) if key in textual else value for key, value in job.swept.items()}


def _point_out_few_seeds(jobs: Sequence[Job]) -> None:
    """Before the jobs run, since afterwards the report could only call the comparison inconclusive."""
    seeds = len({job.swept.get("seed") for job in jobs})
    if seeds < min(SEEDS_FOR_VERDICT, len(jobs)):
        log.info(
            f"Each setting runs on {seeds} seed{'s' * (seeds > 1)}, and a verdict of rltrain report takes "
            "four seeds, as with seed=0,1,2,3."
        )


class _NewSweep:
    """Stands between Hydra's sweeper, which takes it for the launcher, and the real one."""

    def __init__(self, loader: Loader, launcher: JobLauncher, fixed_keys: set[str]) -> None:
        self._loader, self._launcher, self._fixed_keys = loader, launcher, fixed_keys
        self._folder, self._config = launcher.folder, launcher.config
        self._jobs: list[Job] = []

    def run(self, callbacks: Callbacks) -> None:
        with self._given_to_sweepers():
            sweeper: Any = Plugins.instance().instantiate_sweeper(
                hydra_context=HydraContext(self._loader, callbacks),
                task_function=self._launcher.task,
                config=self._config,
            )
        if type(sweeper).__name__ == "BasicSweeper":  # by name, since Hydra imports its plugins a second time
            sweeper.max_batch_size = None  # all jobs are written down at the start, and JobLauncher makes the batches
            sweeper.validate_batch_is_legal = lambda batch: None  # launch composes each anyway
        self._require_unused()
        self._made = missing_folders(self._folder)
        with locked(self._folder), self._launcher.closing_with_table(self._jobs):
            self._require_unused()  # again, now that no other process can take it
            settings = self._folder / "multirun.yaml"  # which a sweeper writes before it proposes a job
            before = settings.read_bytes() if settings.is_file() else None
            try:
                sweeper.sweep(arguments=OmegaConf.to_container(self._config.hydra.overrides.task))
            finally:
                if all(self._was_refused(job) for job in self._jobs):
                    self._take_back(before)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        planned = [self._plan(list(lines), len(self._jobs) + place) for place, lines in enumerate(job_overrides)]
        jobs, configs = [job for job, _ in planned], []
        self._require_own_folders(jobs)
        _give_each_key_one_type(jobs)
        for job, checked in zip(jobs, check_jobs([config for _, config in planned]), strict=True):
            if isinstance(checked, InputError):
                self._plan(job.overrides, job.number)  # so that the loader knows which file set the wrong key
                raise checked
            configs.append(checked)
        if not self._jobs:
            log.info(f"Sweep: {as_typed(self._folder)}")
            _point_out_few_seeds(jobs)
            replace_text(self._folder / "multirun.yaml", OmegaConf.to_yaml(self._config))
        for job, config in zip(jobs, configs, strict=True):
            self._made |= missing_folders(job.folder)
            job.write(config)
        self._jobs += jobs
        write_jobs(self._folder, self._jobs)
        return self._launcher.launch(jobs)

    def _plan(self, lines: list[str], number: int) -> tuple[Job, dict[str, Any]]:
        config: DictConfig = self._loader.load_sweep_config(self._config, lines)
        hydra = config.hydra
        hydra.sweep.dir, hydra.job.id, hydra.job.num = str(self._folder), str(number), number
        with as_if_launched(config, number):
            folder, env = (self._folder / hydra.sweep.subdir).resolve(), dict(hydra.job.env_set)
        swept = {
            one.key_or_group: _shown(one) for one in read_overrides(lines) if one.key_or_group not in self._fixed_keys
        }
        with as_if_launched(config, number, folder), env_override(env):
            return Job(folder, number, swept, lines, env), to_plain(config) | {"launch_dir": hydra.runtime.cwd}

    def _was_refused(self, job: Job) -> bool:
        if self._launcher.refused and job.summary()["status"] == "not started":
            return True
        return self._launcher.failures.get(job.number) == 2 and not (job.folder / "metrics.jsonl").exists()

    def _take_back(self, settings_before: bytes | None) -> None:
        """Leave the folder as it was."""
        while self._jobs:
            self._jobs.pop().take_back()
        for name in ("sweep.json", "multirun.yaml"):
            (self._folder / name).unlink(missing_ok=True)
        if settings_before is not None:
            (self._folder / "multirun.yaml").write_bytes(settings_before)
        take_back(self._folder, self._made)

    def _require_unused(self) -> None:
        if is_sweep(self._folder) or (self._folder / "config.yaml").exists():
            raise InputError(
                f"{self._folder} holds a {'sweep' if is_sweep(self._folder) else 'run'} already. Continue it with "
                f"'rltrain resume {as_typed(self._folder)}', or set another hydra.sweep.dir."
            )

    def _require_own_folders(self, jobs: Sequence[Job]) -> None:
        taken = {self._folder, *(job.folder for job in self._jobs)}
        for job in jobs:
            if job.folder in taken or (job.folder / "config.yaml").exists() or (job.folder / "checkpoints").exists():
                raise InputError(
                    f"Job #{job.number} needs a folder of its own, and {job.folder} is taken. Set another "
                    "hydra.sweep.dir, or put ${hydra.job.num} into hydra.sweep.subdir."
                )
            taken.add(job.folder)

    @contextmanager
    def _given_to_sweepers(self) -> Iterator[None]:
        """Every sweeper asks Hydra for its launcher, and some keep it where it cannot be exchanged afterwards."""
        overridden = vars(Plugins.instance())
        overridden["instantiate_launcher"] = lambda *_, **__: self
        try:
            yield
        finally:
            del overridden["instantiate_launcher"]


def check_jobs(configs: Sequence[Config]) -> Sequence[Config | InputError]:
    """Each config checked, or what is wrong with it.

    Checking imports the user's code, which must not get into the process that every job is forked from.
    """
    try:
        return list(call_in_own_process(partial(_check_all, configs)))
    except ProcessDiedError:  # the job whose code did that will do it again
        return configs


def _check_all(configs: Sequence[Config]) -> list[Config | InputError]:
    divert_log(cache(show_message))  # each message once, since the jobs are much alike
    return [_check(config) for config in configs]


def _check(config: Config) -> Config | InputError:
    from rltrain.runs.check import check_config

    try:
        with in_launch_dir(config):
            return check_config(config)
    except InputError as error:
        return InputError(str(error))
    except (Exception, SystemExit):  # in the user's own code, which the job meets again and shows with its traceback
        return config


def resume_sweep(folder: Path, overrides: Sequence[str]) -> None:
    """Run the jobs that have not finished, through the launcher that the sweep had."""
    with own_hydra_state(), locked(folder):
        jobs = read_jobs(folder)
        JobRuntime().set("name", "rltrain")
        cut_off = {f"Job {job}": job.folder for job in jobs if job.summary()["status"] == "cut off"}
        require_at_rest(folder, cut_off, "sweep")
        of_launcher = [each for each in overrides if is_about_launcher(each)]
        config = _hydra_config(folder, of_launcher)
        launcher = JobLauncher(folder, config, Callbacks())
        _change(jobs, [each for each in overrides if each not in of_launcher])
        if due := [job for job in jobs if job.summary()["status"] != "finished"]:
            log.info(f"Resuming {len(due)} of the {len(jobs)} jobs in {as_typed(folder)}")
        else:
            ends = {_what_ended(job) for job in jobs}
            log.info(f"Every job has finished. To go on, raise {' and '.join(sorted(f'trainer.{e}' for e in ends))}.")
        with launcher.closing_with_table(jobs):
            launcher.launch(due)


def _what_ended(job: Job) -> str:
    """The key of ``trainer`` to raise, for the job to go on."""
    stop = job.summary().get("stopped_by")
    return budget_key(job.config().get("trainer", {})) if stop in (None, "hook", "total_frames") else str(stop)


def _hydra_config(folder: Path, overrides: Sequence[str]) -> DictConfig:
    file = folder / "multirun.yaml"
    try:
        typed = OmegaConf.structured(HydraConf)  # Hydra insists on that, though it adds keys of its own
        OmegaConf.set_struct(typed, False)
        config = OmegaConf.merge({"hydra": typed}, read_saved(file) or {})
        _ = config.hydra.launcher._target_  # a file that was cut short has none
    except (OSError, TypeError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}. Restore it from a copy.") from None
    assert isinstance(config, DictConfig)
    refuse_if_too_large(config)
    config.hydra.sweep.dir = str(folder)  # it may have moved
    change_launcher(config, overrides, "sweep")
    return config


def _change(jobs: Sequence[Job], overrides: Sequence[str]) -> None:
    """All jobs or none, and before any runs, so that the changes hold if this resume is cut off too."""
    if not overrides:
        return
    before = [read_config(job.folder) for job in jobs]
    if "loss.lr" in as_changes(overrides) and len({str(config["loss"].get("lr")) for config in before}) > 1:
        raise InputError("The jobs of this sweep differ in loss.lr. To change it, resume a single job's folder.")
    wanted = [apply_overrides(old, overrides) for old in before]
    for old, asked in zip(before, wanted, strict=True):
        require_own_budget_key(old["trainer"], asked["trainer"])
    after, changes = check_jobs(wanted), []
    for job, old, new in zip(jobs, before, after, strict=True):
        if isinstance(new, InputError):
            raise new
        require_allowed_changes(old, new, f" That is in job #{job.number}.")
        changes.append((job, new, _goes_on(job.summary(), old, new)))
    for job, new, goes_on in changes:
        with locked(job.folder):
            if goes_on:
                (job.folder / "summary.json").unlink()
            write_config(job.folder, new)  # of a job that stays finished too, or it would differ from its fellows


def _goes_on(summary: Mapping[str, Any], old: Config, new: Config) -> bool:
    """Whether a job has finished, and what ended it changes between these configs."""
    end = summary["stopped_by"] if summary.get("stopped_by") in old["trainer"] else "total_frames"
    keys = [end, "min_improvement"] if end == "patience" else [end]
    moved = any(new["trainer"].get(key) != old["trainer"].get(key) for key in keys)
    rescored = end in ("target_return", "patience") and scoring_terms(old["recorder"]) != scoring_terms(new["recorder"])
    return summary["status"] == "finished" and (moved or rescored)
