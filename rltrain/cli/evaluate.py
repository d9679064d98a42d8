"""``rltrain eval``: play a saved policy."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from rltrain.core.errors import InputError
from rltrain.core.files import require_writable
from rltrain.core.settings import Count, Whole, check_value
from rltrain.core.startup import import_libraries
from rltrain.runs.folder import read_config


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rltrain eval", description="Play a saved policy's deterministic actions.")
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--episodes", metavar="N", help="how many to play (default: as the run's Recorder, or 10)")
    parser.add_argument("--seed", metavar="S", help="chooses the episodes (default: the run's seed)")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last", help="which policy (default: last)")
    parser.add_argument("--video", metavar="FILE", type=Path, help="also film the first episode, as .mp4 or .gif")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)
    episodes = check_value(options.episodes, Count | None, "--episodes")
    seed = check_value(options.seed, Whole | None, "--seed")
    video = options.video and _check_video(options.video.expanduser())
    read_config(run := options.run.resolve())
    import_libraries()  # only now, since --help and a mistyped folder need not wait for torch
    from rltrain.runs.evaluate import evaluate_run

    with redirect_stdout(sys.stderr):  # whatever an env prints must not spoil the result
        result = evaluate_run(run, options.checkpoint, episodes, seed, video)
    if options.json:
        print(json.dumps(result))
    else:
        print(
            f"Score: {result['return_mean']:.5g} +/- {result['return_std']:.3g} over {len(result['returns'])} episodes "
            f"(from {min(result['returns']):.5g} to {max(result['returns']):.5g}, {options.checkpoint} checkpoint)"
        )
        for name, value in result.items():
            if name.startswith("info/"):
                print(f"{name}: {value:.5g}")
        if video:
            print(f"Video: {options.video}")


def _check_video(file: Path) -> Path:
    """The absolute path, since the env is played from the folder that the run was launched in."""
    if file.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"--video {file} must name a file that ends in .mp4 or .gif.")
    require_writable(file, "--video")
    return file.absolute()
