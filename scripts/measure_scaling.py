"""Measures the Ray table of docs/scaling.md. Run it on a quiet machine: python scripts/measure_scaling.py"""

import json
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import rltrain
from rltrain.core.changes import Changes
from rltrain.distributed.cluster import connected

HERE = Path(__file__).resolve()
WORKERS = (1, 2, 4, 6, 8)
WARM_UP, TIMED = 3, 10  # iterations
# With the steps of each worker's one env in a batch.
LOSSES = {
    "PPO": (128, ["loss=ppo"]),
    "SAC": (64, ["loss=sac", "trainer.updates_per_frame=0.0625", "collector.init_random_frames=0"]),
}


class Waiting(gym.Env):
    """HalfCheetah's sizes. A step takes 5 ms and no CPU, like a call to a simulator elsewhere."""

    observation_space = gym.spaces.Box(-1, 1, (17,))
    action_space = gym.spaces.Box(-1, 1, (6,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        time.sleep(0.005)
        return self.observe(), float(action[0]), False, False, {}

    def observe(self):
        return self.np_random.uniform(-1, 1, 17).astype(np.float32)


class Stopwatch(rltrain.Hook):
    """Leaves the means over the timed iterations in the run's folder."""

    def on_start(self, trainer):
        self.marks, self.collecting = [], 0.0
        collect = trainer.collector.collect

        def timed_collect():
            start = time.process_time()  # of all threads, so Ray's own count and waiting does not
            rollout = collect()
            self.collecting += time.process_time() - start
            return rollout

        trainer.collector.collect = timed_collect

    def on_batch(self, trainer, batch):
        self.frame_bytes = batch.bytes()

    def on_iteration_end(self, trainer):
        spent = time.perf_counter(), self.collecting, trainer.timers.seconds["update"]
        self.marks.append([trainer.frames, trainer.updates, *spent])
        if len(self.marks) == WARM_UP + TIMED:
            trainer.stop()

    def on_end(self, trainer):
        means = np.subtract(self.marks[-1], self.marks[WARM_UP - 1]) / TIMED
        result = dict(zip(("frames", "updates", "seconds", "collecting", "updating"), means, strict=True))
        weight_bytes = sum(tensor.nbytes for tensor in Changes({"policy": trainer.policy}).scan()[1].values())
        result |= {"frame_bytes": self.frame_bytes, "weight_bytes": weight_bytes}
        (trainer.folder / "timed.json").write_text(json.dumps(result))


def measure(*overrides: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        quiet = "logger=none", "recorder.episodes=0", "trainer.progress=false", "trainer.checkpoint_interval=0"
        own = f"env.id={HERE}:Waiting", f"+trainer.hooks.watch._target_={HERE}:Stopwatch", f"hydra.run.dir={folder}"
        rltrain.train([*overrides, *quiet, *own, "threads=1"])
        return json.loads(Path(folder, "timed.json").read_text())


def ray_table() -> list[str]:
    lines = [
        "| Loss | Workers | Frames/s | Of linear | Frames, kB | Weights, kB | Exchanging, ms | Updating, ms |",
        "|---|---|---|---|---|---|---|---|",
    ]
    with connected(None, max(WORKERS), "the address"):
        for name, (steps, loss) in LOSSES.items():
            rates = {}
            for count in WORKERS:
                sizes = f"env.num_envs={count}", f"collector.frames_per_batch={steps * count}"
                timed = measure(*loss, *sizes, "collector=ray", f"collector.num_workers={count}")
                rates[count] = timed["frames"] / timed["seconds"]
                lines.append(
                    f"| {name} | {count} | {rates[count]:,.0f} | {rates[count] / rates[1] / count:.0%} "
                    f"| {timed['frame_bytes'] / 1e3:.0f} | {timed['weight_bytes'] / 1e3:.0f} "
                    f"| {timed['collecting'] * 1e3:.1f} | {timed['updating'] * 1e3:.0f} |"
                )
    return lines


if __name__ == "__main__":
    print("", *ray_table(), sep="\n")
