"""Kills runs at random moments, resumes them, and checks that each ends exactly like a run left alone.

Every other kill is aimed at a checkpoint that is being written. With --length, it instead checks that memory and open
files stay flat over a run that many times the usual length.
"""

import argparse
import hashlib
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import safetensors.numpy

COMMAND = [sys.executable, "-m", "rltrain"]
COMMON = "env.num_envs=2 model.hidden_sizes=[32,32] loss.lr_schedule=linear recorder.episodes=2 transforms=vecnorm"
RUNS = [
    "loss=ppo env.id=CartPole-v1 collector.frames_per_batch=256 trainer.total_frames=10240 "
    "trainer.checkpoint_interval=512 recorder.interval=2048",
    "loss=sac env.id=Pendulum-v1 collector=parallel collector.frames_per_batch=20 collector.init_random_frames=300 "
    "replay_buffer=prioritized replay_buffer.storage=memmap replay_buffer.size=1000 replay_buffer.n_step=3 "
    "replay_buffer.prefetch=2 trainer.batch_size=64 trainer.total_frames=2000 trainer.checkpoint_interval=100 "
    "trainer.log_interval=200 recorder.interval=500",
]


def start(*arguments: object) -> Popen:
    return Popen([*COMMAND, *map(str, arguments)], stdout=DEVNULL, stderr=PIPE)


def finish(process: Popen) -> None:
    errors = process.communicate(timeout=600)[1].decode()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, process.args))} exited with {process.returncode}:\n{errors}")


def wait_for(process: Popen, folder: Path, pattern: str) -> None:
    while process.poll() is None and not any(folder.glob(pattern)):
        time.sleep(0.0002)


def outcome(folder: Path) -> tuple[str, list[dict]]:
    """A digest of the final weights, optimisers and statistics, and the learning curve."""
    frames = json.loads((folder / "summary.json").read_text())["frames"]
    tensors = safetensors.numpy.load_file(max(folder.glob(f"checkpoints/last-{frames}*")) / "training.safetensors")
    weights = b"".join(tensors[name].tobytes() for name in sorted(tensors) if name.startswith("training/learner/"))
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curve = [{tag: row[tag] for tag in row if tag != "seconds" and not tag.startswith("time/")} for row in rows]
    assert weights
    return hashlib.sha256(weights).hexdigest(), curve


def soak(kills: int, seed: int, scratch: Path) -> bool:
    generator, references, identical, during_save = random.Random(seed), [], 0, 0
    for index, overrides in enumerate(RUNS):
        folder = scratch / f"undisturbed-{index}"
        finish(start(*f"{COMMON} {overrides}".split(), f"hydra.run.dir={folder}"))
        seconds = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["seconds"]
        references.append((outcome(folder), seconds))
    done = 0
    while done < kills:
        index, aimed, folder = done // 2 % len(RUNS), done % 2 == 1, scratch / "killed"
        shutil.rmtree(folder, ignore_errors=True)
        expected, seconds = references[index]
        process = start(*f"{COMMON} {RUNS[index]}".split(), f"hydra.run.dir={folder}")
        wait_for(process, folder, "metrics.jsonl")
        time.sleep(generator.uniform(0, seconds))
        if aimed:
            wait_for(process, folder, "checkpoints/.*.draft")
        how = signal.SIGKILL if aimed else generator.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        process.send_signal(how)
        process.communicate(timeout=600)
        summary = folder / "summary.json"
        if summary.exists() and json.loads(summary.read_text())["status"] == "finished":
            continue  # the run was quicker than the kill
        in_save = any(folder.glob("checkpoints/.*"))
        finish(start("resume", folder))
        same = outcome(folder) == expected
        done, identical, during_save = done + 1, identical + same, during_save + in_save
        print(
            f"{done}: run {index}, {how.name}{' in a save' * in_save}: {'identical' if same else 'DIFFERENT'}",
            flush=True,
        )
    print(f"{identical} of {kills} identical; {during_save} were killed in a save")
    return identical == kills


def stays_flat(length: int, scratch: Path) -> bool:
    """Compares the last quarter of a long run with its second, by when replay is full. Reads Linux's /proc."""
    flat = True
    for recipe, frames, *more in (
        ("ppo_pendulum", 100_000, "trainer.checkpoint_interval=20000"),
        ("sac_pendulum", 12_000, "trainer.checkpoint_interval=2000", "replay_buffer.size=10000"),
    ):
        folder = scratch / recipe
        process = start(
            f"+experiment={recipe}", f"trainer.total_frames={frames * length}", f"hydra.run.dir={folder}", *more
        )
        wait_for(process, folder, "metrics.jsonl")
        megabytes, files = [], []
        while process.poll() is None and not (folder / "summary.json").exists():
            megabytes.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 / 1e6)
            files.append(len(list(Path(f"/proc/{process.pid}/fd").iterdir())))
            time.sleep(0.2)
        finish(process)
        early, late = slice(len(files) // 4, len(files) // 2), slice(-(len(files) // 4), None)
        memory, handles = (max(megabytes[early]), max(megabytes[late])), (min(files[early]), min(files[late]))
        print(f"{recipe} x {length}: {memory[0]:.0f} to {memory[1]:.0f} MB, {handles[0]} to {handles[1]} open files")
        flat = flat and memory[1] - memory[0] < 10 and handles[1] <= handles[0]
    return flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--length", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sys.exit(
            not (stays_flat(options.length, folder) if options.length else soak(options.kills, options.seed, folder))
        )


if __name__ == "__main__":
    main()
