"""``rltrain resume``: continue a run or a sweep as if nothing had happened."""

import argparse
from pathlib import Path

from rltrain.config.overrides import apply_overrides
from rltrain.core.startup import import_libraries
from rltrain.distributed.torchrun import require_one_rank
from rltrain.runs.folder import read_config
from rltrain.studies.sweep.folder import is_sweep
from rltrain.studies.tune.plan import require_no_study


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rltrain resume", description="Continue a run from its last whole checkpoint, or a sweep's unfinished jobs."
    )
    parser.add_argument("run", type=Path, help="the folder of the run or the sweep")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="a larger trainer.total_frames or total_updates, or changes to loss.lr, stops, the device, logging and "
        "the recorder",
    )
    options = parser.parse_args(arguments)
    require_no_study(folder := options.run.resolve())
    if is_sweep(folder):
        from rltrain.studies.sweep.start import resume_sweep

        require_one_rank("A sweep")
        resume_sweep(folder, options.overrides)
    else:
        wanted = apply_overrides(read_config(folder), options.overrides)
        import_libraries()  # only now, since --help and a mistyped folder need not wait for torch
        from rltrain.runs.run import Run

        Run(folder).resume(wanted, overrides=options.overrides)
