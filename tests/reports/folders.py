"""Run folders with chosen scores, from the config that a real run wrote."""

import copy
import json
from pathlib import Path

import yaml

from rltrain.reports.report import Report
from rltrain.reports.runs import read_runs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
CONFIGS = {loss: yaml.safe_load((FIXTURES / loss / "config.yaml").read_text()) for loss in ("ppo", "sac")}


def write_run(folder, score=1.0, *, seed=0, loss="ppo", changes=(), lines=None, status="finished", **summary):
    """``changes`` go by dotted key. With ``status=None`` there is no summary."""
    config = copy.deepcopy(CONFIGS[loss])
    for key, value in {"seed": seed, "name": "run", "env.id": "Toy-v0", **dict(changes)}.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False))
    lines = evaluations({100: 0.0, 200: score}) if lines is None else lines
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if status:
        (folder / "summary.json").write_text(json.dumps({"status": status, "eval_return_mean": score, **summary}))
    return folder


def write_group(folder, scores, **options):
    return [write_run(f"{folder}/{seed}", score, seed=seed, **options) for seed, score in enumerate(scores)]


def evaluations(by_frames, fps=100, tag="eval/return_mean"):
    return [{"frames": frames, "seconds": frames / fps, tag: value} for frames, value in by_frames.items()]


def report_of(*folders):
    return Report.of(read_runs([Path(folder) for folder in folders]))
