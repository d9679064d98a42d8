"""Trains recipes on several seeds, and prints each final policy's mean return over 100 episodes."""

import argparse
import contextlib
import io
import statistics
import tempfile

import rltrain

RECIPES = [f"{loss}_pendulum" for loss in ("ppo", "ddpg", "td3", "sac", "tqc", "redq", "droq")]
RECIPES += ["ppo_cartpole", "dqn_cartpole", "ppo_pendulum_tensor", "ppo_cartpole_tensor", "ppo_snake"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every run")
    options = parser.parse_args()
    for recipe in options.recipes:
        summaries = []
        for seed in options.seeds:
            overrides = [f"+experiment={recipe}", f"seed={seed}", "recorder.interval=0", "recorder.episodes=100"]
            overrides += ["threads=1", *options.set]
            with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
                summaries.append(rltrain.train([*overrides, f"hydra.run.dir={scratch}"]).summary)
        means = [summary["eval_return_mean"] for summary in summaries]
        scores = ", ".join(f"{mean:.{2 if abs(mean) < 10 else 0}f}" for mean in means)
        seconds = statistics.median(summary["train_seconds"] for summary in summaries)
        print(f"| `{recipe}` | {summaries[0]['frames']:,} | {scores} | {seconds:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
