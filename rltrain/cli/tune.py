"""``rltrain tune``: search for good settings with Optuna, check the winner, and write it as an experiment."""

import argparse
import secrets
from datetime import datetime
from pathlib import Path

from rltrain.config.internals import config_folder
from rltrain.core.errors import InputError, import_extra
from rltrain.core.settings import Count, check_value
from rltrain.core.startup import import_libraries
from rltrain.distributed.torchrun import require_one_rank
from rltrain.studies.launchers import is_about_launcher
from rltrain.studies.tune.plan import DATABASE, Plan, make_plan

_COUNTS = ("trials", "seeds", "check_seeds")


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    require_one_rank("A study")
    given = {name: check_value(getattr(options, name), Count | None, _flag(name)) for name in _COUNTS}
    counts = {name: count for name, count in given.items() if count is not None}
    jobs = check_value(options.jobs, Count | None, "--jobs")
    folder = _study_to_continue(options)
    import_extra("optuna", "tune")
    plan = None if folder else make_plan(options.overrides, config_folder(options.config_dir), options.space)
    import_libraries()  # only now, since --help and a mistyped argument need not wait for torch
    from rltrain.studies.tune.session import tune

    launcher = options.overrides[1:] if folder else []
    tune(folder or options.output or _new_folder(), plan, counts, jobs, launcher, options.dry_run)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rltrain tune",
        usage="%(prog)s key=value... [hydra/launcher=NAME] [flags]\n"
        "       %(prog)s STUDY [hydra/launcher=NAME] [--trials N] [--check-seeds N] [--jobs N]",
        description="Search for good settings, check the best on fresh seeds, and write it as an experiment.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="the starting setting, as for a run. Its keys stay fixed")
    add("--space", type=Path, metavar="FILE", help="what to search (default: the loss's own space)")
    add("--trials", metavar="N", help=f"settings to try in all, the starting one included (default: {Plan.trials})")
    add("--seeds", metavar="N", help=f"runs of each setting (default: {Plan.seeds})")
    add("--check-seeds", metavar="N", help=f"fresh seeds to check the winner on (default: {Plan.check_seeds})")
    add("--jobs", metavar="N", help="runs at once, as far as they fit on the CPUs or on a cluster (default: 1)")
    add("--output", type=Path, metavar="DIR", help="the study's folder (default: a new one in outputs/studies)")
    add("--config-dir", "-cd", metavar="DIR", help="also use your own configs in this folder")
    add("--dry-run", action="store_true", help="check the setting and the space, and show what would be searched")
    return parser


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _study_to_continue(options: argparse.Namespace) -> Path | None:
    words = options.overrides
    if all(map(is_about_launcher, words)):
        raise InputError("Give a setting to start from, such as +experiment=ppo_pendulum, or a study's folder.")
    folder = Path(words[0])
    if not (folder / DATABASE).is_file():
        if "=" in words[0] or words[0].startswith("~"):
            return None
        raise InputError(f"'{words[0]}' is neither key=value nor a study's folder, which holds a {DATABASE}.")
    settings = [word for word in words[1:] if not is_about_launcher(word)]
    if extra := [*settings, *(_flag(name) for name in ("space", "output", "config_dir") if getattr(options, name))]:
        raise InputError(f"A study keeps its setting, space and folder, so it takes no {extra[0]}. Start a new one.")
    return folder


def _new_folder() -> Path:
    return Path("outputs", "studies", f"{datetime.now():%Y-%m-%d_%H-%M-%S}-{secrets.token_hex(3)}")
