"""Makes datasets with shipped recipes, trains on them, and prints the rows of the manual's scores for data.

Finished runs stay in the folder, so the script goes on where it was stopped.
"""

import argparse
import contextlib
import io
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import rltrain

DATA_SEED = 1000
# The run that gives each dataset, and how it is collected.
DATASETS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "pendulum": (["+experiment=sac_pendulum", "trainer.total_frames=6000"], {"replay": True}),
    "hopper": (["+experiment=sac_hopper", "trainer.total_frames=150000"], {"replay": True}),
    "pointmaze": (["+experiment=sac_her_pointmaze"], {"episodes": 10}),
}
LAST = ["recorder.interval=0", "recorder.episodes=100"]
# Until nine episodes in ten reach the goal.
SOLVED = ["recorder.interval=1000", "recorder.episodes=100", "recorder.metric=eval/info/success_max"]
SOLVED += ["trainer.target_return=0.9"]
OFFLINE = ("bc", "td3_bc", "rebrac", "iql")
# By name: the dataset, and the overrides.
ROWS: dict[str, tuple[str | None, list[str]]] = {
    **{
        f"{loss}_{env}": (env, [f"+experiment={loss}_{env}", *LAST])
        for env in ("pendulum", "hopper")
        for loss in OFFLINE
    },
    "rlpd_pointmaze": ("pointmaze", ["+experiment=rlpd_pointmaze", *SOLVED]),
    "rlpd_pointmaze_alone": (None, ["+experiment=rlpd_pointmaze", "dataset=none", *SOLVED]),
    "sac_her_pandareach": (None, ["+experiment=sac_her_pandareach", *LAST]),
    "sac_her_pointmaze": (None, ["+experiment=sac_her_pointmaze", *LAST, "recorder.metric=eval/info/success_max"]),
}


def trained(folder: Path, overrides: list[str]) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()):
        if list(folder.glob("checkpoints/last-*")):
            return rltrain.resume(folder).summary
        shutil.rmtree(folder, ignore_errors=True)
        return rltrain.train([*overrides, "threads=1", "logger=none"], folder=folder).summary


def dataset(folder: Path, name: str) -> Path:
    (overrides, how), run, output = DATASETS[name], folder / f"{name}-source", folder / name
    if not (note := folder / f"{name}.json").exists():
        trained(run, [*overrides, f"seed={DATA_SEED}"])
        shutil.rmtree(output, ignore_errors=True)
        made = rltrain.collect(run, output=output, **how)
        best = float(np.quantile(made["returns"], 0.9))
        note.write_text(
            json.dumps({key: made[key] for key in ("episodes", "frames", "return_mean")} | {"top_tenth": best})
        )
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"of {', '.join(ROWS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--folder", type=Path, default=Path("outputs/score_data"))
    options = parser.parse_args()
    for row in options.rows:
        data, overrides = ROWS[row]
        given = [f"dataset.path={dataset(options.folder.resolve(), data)}"] if data else []
        runs = [
            trained(options.folder / f"{row}-{seed}", [*overrides, *given, f"seed={seed}"]) for seed in options.seeds
        ]
        scores, frames = ([f"{run[key]:,.{2 * (abs(run[key]) < 10)}f}" for run in runs] for key in ("score", "frames"))
        budget = frames[0] if len(set(frames)) == 1 else ", ".join(frames)
        print(f"| `{row}` | {budget} | {', '.join(scores)} |", flush=True)
    for note in sorted(options.folder.glob("*.json")):
        print(f"{note.stem}: {note.read_text()}")


if __name__ == "__main__":
    main()
