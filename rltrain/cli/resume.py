"""``rltrain resume``: continue a run or a sweep as if nothing had happened."""

import argparse
from pathlib import Path

from rltrain.config.changes import apply_overrides
from rltrain.core.errors import InputError
from rltrain.core.startup import import_libraries
from rltrain.distributed.torchrun import require_one_rank
from rltrain.runs.folder import as_typed, read_config
from rltrain.studies.sweep.folder import is_sweep
from rltrain.studies.tune.plan import DATABASE


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rltrain resume", description="Continue a run from its last whole checkpoint, or a sweep's unfinished jobs."
    )
    parser.add_argument("run", type=Path, help="the folder of the run or the sweep")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="a larger trainer.total_frames, or changes to stops, the device, logging, checkpoints and the recorder",
    )
    options = parser.parse_args(arguments)
    _refuse_a_study(folder := options.run.resolve())
    if is_sweep(folder):
        from rltrain.studies.sweep.resume import resume_sweep

        require_one_rank("A sweep")
        resume_sweep(folder, options.overrides)
    else:
        wanted = apply_overrides(read_config(folder), options.overrides)
        import_libraries()  # only now, since --help and a mistyped folder need not wait for torch
        from rltrain.runs.run import Run

        Run(folder).resume(wanted)


def _refuse_a_study(folder: Path) -> None:
    for study in (each for each in [folder, *folder.parents[:3]] if (each / DATABASE).is_file()):
        if folder == study or folder.relative_to(study).parts[0] in ("trials", "check"):
            shown, what = as_typed(folder), "is a study" if folder == study else "belongs to a study"
            further = f", or train on from this run's weights in a new one with trainer.init_from={shown}"
            raise InputError(
                f"{shown} {what}. Continue the study with 'rltrain tune {as_typed(study)}'"
                f"{further * (folder / 'config.yaml').exists()}."
            )
