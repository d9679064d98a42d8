"""``rltrain collect``: write a dataset from a run."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from rltrain.config.overrides import as_changes
from rltrain.core.settings import Count, Whole, check_value
from rltrain.core.startup import import_libraries
from rltrain.runs.folder import read_config


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rltrain collect", description="Write a Minari dataset, by playing a run's policy or from its replay buffer."
    )
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to the env, as for rltrain eval")
    parser.add_argument("--output", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    parser.add_argument(
        "--episodes",
        metavar="N",
        help="how many to play (default: as the run's Recorder, or 10), or the latest N of the replay (default: all)",
    )
    parser.add_argument("--replay", action="store_true", help="read the last checkpoint's replay buffer")
    parser.add_argument(
        "--stochastic",
        action=argparse.BooleanOptionalAction,
        help="draw actions as training did (default: as the run's Recorder)",
    )
    parser.add_argument("--seed", metavar="S", help="play the episodes of rltrain eval --seed S (default: others)")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last", help="which policy (default: last)")
    options = parser.parse_intermixed_args(arguments)
    counts = {
        "episodes": check_value(options.episodes, Count | None, "--episodes"),
        "seed": check_value(options.seed, Whole | None, "--seed"),
    }
    read_config(run := options.run.resolve())
    changes = as_changes(options.overrides)
    import_libraries()  # only now, since --help and a mistyped folder need not wait for torch
    from rltrain.runs.collect import collect_run

    how = {name: getattr(options, name) for name in ("checkpoint", "stochastic", "replay")}
    with redirect_stdout(sys.stderr):  # whatever an env prints must not spoil the result
        result = collect_run(run, options.output.expanduser(), changes, **counts, **how)
    print(
        f"Wrote {result['episodes']:,} episodes ({result['frames']:,} frames) with a return of "
        f"{result['return_mean']:.5g} +/- {result['return_std']:.3g} to {options.output}"
    )
