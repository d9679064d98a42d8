"""Envs, hooks and losses that the runs of these tests name."""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import rltrain
from rltrain.losses.ddpg import DDPGLoss


class Tagged(gym.Env):
    """Observes its process and its step count, and never ends. A file named like a fault makes that happen once."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, faults="", seconds=0.0):
        self.faults, self.seconds = Path(faults), seconds

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        time.sleep(self.seconds)
        if self.count == 13:
            if self.takes("hang"):
                time.sleep(1000)
            if self.takes("crash") or (self.faults / "always").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            for learner in self.faults.glob("terminate-*"):
                os.kill(int(learner.name.partition("-")[2]), signal.SIGTERM)
                time.sleep(1000)
            if self.takes("raise"):
                raise ValueError("the gearbox broke")
        return self.observe(), 1.0, False, False, {}

    def observe(self):
        return np.array([os.getpid(), self.count], np.float32)

    def takes(self, fault):
        try:
            (self.faults / fault).unlink()
        except FileNotFoundError:
            return False
        return True


class Signalling(Tagged):
    """Its info names the rank. In rank 0's own process, where only evaluations step it, it sends a SIGTERM."""

    def step(self, action):
        if self.count == 0 and os.getsid(0) == os.getpid():
            os.kill(os.getpid(), signal.SIGTERM)
        return *super().step(action)[:4], {"rank": int(os.environ["RANK"])}


class Witness(rltrain.Hook):
    """Writes a line for each iteration into a file of its rank's, and acts at frame ``at`` on rank ``rank``."""

    def __init__(self, act: str = "", at: int = 0, rank: int = 1, nudge: bool = False):
        self.act, self.at, self.rank, self.nudge = act, at, rank, nudge

    def on_start(self, trainer):
        with torch.no_grad():
            next(trainer.loss.parameters()).add_(0.1 * trainer.rank * self.nudge)

    def on_batch(self, trainer, batch):
        self.obs = batch["obs"].tolist()
        trainer.log("rank", trainer.rank)

    def on_iteration_end(self, trainer):
        state = trainer.loss.state_dict()
        digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state.values())).hexdigest()
        line = {"frames": trainer.frames, "updates": trainer.updates, "weights": digest, "obs": self.obs}
        with Path(f"seen-{trainer.rank}.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
        if (order := Path(f"die-{trainer.rank}")).exists():
            order.unlink()
            self.die(trainer)
        if (trainer.frames, trainer.rank) == (self.at, self.rank) and not Path("acted").exists():
            Path("acted").touch()
            getattr(self, self.act)(trainer)

    def stop(self, trainer):
        trainer.stop()

    def terminate(self, trainer):
        os.kill(os.getpid(), signal.SIGTERM)

    def die(self, trainer):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self, trainer):
        time.sleep(1000)

    def fail(self, trainer):
        raise ValueError("the gearbox broke")

    def change_the_epochs(self, trainer):
        trainer.learning.epochs = 1

    def force_a_recording(self, trainer):
        trainer.loss.actor._note = "anything new makes the runtime record again"


def seen(rank):
    return [json.loads(line) for line in Path(f"seen-{rank}.jsonl").read_text().splitlines()]


class Peeking(DDPGLoss):
    """It reads a value, so it cannot be replayed."""

    def actor_loss(self, batch):
        loss = super().actor_loss(batch)
        return loss if loss.item() < 1e9 else torch.zeros_like(loss)
