"""BenchMARL's MAPPO on a task of VMAS."""

import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(sys.prefix) / "benchmarl"))  # with the TorchRL that it needs

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.callback import Callback
from benchmarl.models import MlpConfig

from benchmarks.probes import Counters, Workload, report_training

torch.distributions.Distribution.set_default_validate_args(False)


class CounterReader(Callback):
    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, Counters] = {}

    def on_train_end(self, training_td: Any, group: str) -> None:
        frames, optimisers = self.experiment.total_frames, self.experiment.optimizers[group].values()
        steps = [int(next(iter(each.state.values()))["step"]) for each in optimisers]
        self.read[frames] = Counters(frames, steps, time.perf_counter())
        self.parameters = [parameter for each in optimisers for parameter in each.state]


def train(seed: int, epochs: int, **workload: Any) -> None:
    work, config, model = Workload(**workload), ExperimentConfig.get_from_yaml(), MlpConfig.get_from_yaml()
    model.num_cells = [work.width] * 2
    config.max_n_frames, config.adam_extra_kwargs = work.warm_up + work.frames, {"fused": True}
    config.on_policy_n_envs_per_worker = work.num_envs
    config.on_policy_collected_frames_per_batch = work.frames_per_batch
    config.on_policy_n_minibatch_iters, config.on_policy_minibatch_size = epochs, work.batch_size
    config.evaluation, config.render, config.loggers, config.create_json = False, False, [], False
    config.save_folder = "."
    task, reader = VmasTask[work.env_id.upper()].get_from_yaml(), CounterReader()
    Experiment(task, MappoConfig.get_from_yaml(), model, seed, config, callbacks=[reader]).run()
    counters = reader.read[work.warm_up], reader.read[config.max_n_frames]
    # Its actor has an output for the spread of each action, where rltrain's has one number.
    report_training(*counters, reader.parameters, work.batch_size, unmatched=["parameters"])
