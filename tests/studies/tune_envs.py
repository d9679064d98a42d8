"""Envs and hooks for studies whose right results are known."""

import logging
import os
import signal
import time
from pathlib import Path

import numpy as np

import rltrain
from rltrain.core.devices import allowed_cpus
from tests.toy_envs import Toy


class Hill(Toy):
    """Scores -(x - 3)^2 whatever the policy does, and ``luck`` more on seed 0, or less on any other.

    While the file ``slump`` exists, it scores 100 less.
    """

    def __init__(self, x=0.0, fault="none", luck=0, run_seed=0):
        super().__init__(length=1)
        self.score, self.fault = -((x - 3) ** 2) + (-luck if run_seed else luck), fault
        self.score -= 100 * Path("slump").exists()

    def reward(self, action):
        if self.fault == "raise":
            raise ZeroDivisionError("the user's own mistake")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return np.nan if self.fault == "nan" else self.score


class Witness(rltrain.Hook):
    """Waits until ``at_once`` runs have started."""

    runs = 0

    def __init__(self, at_once):
        self.at_once = at_once

    def on_start(self, trainer):
        Witness.runs += 1
        print("chatter")
        logging.getLogger("rltrain").warning("a word of advice")
        (trainer.folder / "witness").write_text(f"run {Witness.runs} of its process, on {allowed_cpus()} CPUs")
        while len(list(trainer.folder.parents[1].glob("*/*/witness"))) < self.at_once:
            time.sleep(0.01)


class StopTheStudy(rltrain.Hook):
    """Signals the study in mid-run, if a file named stop-TRIAL holds a signal's name."""

    def on_batch(self, trainer, batch):
        if trainer.frames >= 128 and (file := Path(f"stop-{trainer.folder.parent.name}")).exists():
            number = signal.Signals[file.read_text()]
            file.unlink()
            if number == signal.SIGTERM:  # as a scheduler does it: to every process
                signal.raise_signal(number)
            os.kill(os.getppid(), number)
            while not trainer.signals.received:
                time.sleep(0.01)
            time.sleep(0.3)  # for the study's own request to stop, which must not count as a second signal


class Valley(Hill):
    """Its info has a cost, which is lowest at x = -4, far from the best return."""

    def __init__(self, x=0.0):
        super().__init__(x)
        self.cost = (x + 4) ** 2

    def step(self, action):
        return *super().step(action)[:4], {"cost": self.cost}
