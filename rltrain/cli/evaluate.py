"""``rltrain eval``: play a saved policy."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from rltrain.config.overrides import as_changes
from rltrain.core.settings import Count, Whole, check_value
from rltrain.core.startup import import_libraries
from rltrain.runs.folder import read_config
from rltrain.runs.video_file import check_video_file


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rltrain eval", description="Play a saved policy, as the run's Recorder did.")
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="another env with the same spaces, as env.kwargs.x=1 or env.id=ID",
    )
    parser.add_argument("--episodes", metavar="N", help="how many to play (default: as the run's Recorder, or 10)")
    parser.add_argument("--seed", metavar="S", help="chooses the episodes (default: the run's seed)")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last", help="which policy (default: last)")
    parser.add_argument(
        "--stochastic",
        action=argparse.BooleanOptionalAction,
        help="draw actions as training did (default: as the run's Recorder)",
    )
    parser.add_argument(
        "--opponent",
        metavar="RUN",
        help="in a game of two: another run's folder, or 'random' (the default after self-play)",
    )
    parser.add_argument("--render", action="store_true", help="show the episodes live")
    parser.add_argument("--video", metavar="FILE", type=Path, help="also film the first episode, as .mp4 or .gif")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    episodes = check_value(options.episodes, Count | None, "--episodes")
    seed = check_value(options.seed, Whole | None, "--seed")
    video = options.video and check_video_file(options.video, "--video")
    read_config(run := options.run.resolve())
    changes = as_changes(options.overrides)
    import_libraries()  # only now, since --help and a mistyped folder need not wait for torch
    from rltrain.runs.evaluate import evaluate_run

    with redirect_stdout(sys.stderr):  # whatever an env prints must not spoil the result
        result = evaluate_run(
            run,
            changes,
            checkpoint=options.checkpoint,
            episodes=episodes,
            seed=seed,
            stochastic=options.stochastic,
            render=options.render,
            video=video,
            opponent=options.opponent,
        )
    if options.json:
        print(json.dumps(result))
    else:
        print(
            f"Score: {result['return_mean']:.5g} +/- {result['return_std']:.3g} over {len(result['returns'])} episodes "
            f"(from {min(result['returns']):.5g} to {max(result['returns']):.5g}, {options.checkpoint} checkpoint)"
        )
        for name, value in result.items():
            if name.startswith(("info/", "return_mean/")) or name.endswith("_rate"):
                print(f"{name}: {value:.5g}")
        if video:
            print(f"Video: {options.video}")
