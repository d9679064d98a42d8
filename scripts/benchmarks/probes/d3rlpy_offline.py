"""d3rlpy's TD3+BC and IQL, on a file of probes/data.py."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import d3rlpy
import h5py
import torch
from torch import nn

from benchmarks.probes import Counters, Workload, report_training

torch.distributions.Distribution.set_default_validate_args(False)


@dataclass
class FusedAdam(d3rlpy.optimizers.AdamFactory):
    def create_optimizer(self, named_modules: Iterable[tuple[str, nn.Module]], lr: float) -> torch.optim.Adam:
        return torch.optim.Adam(super().create_optimizer(named_modules, lr).param_groups[0]["params"], lr, fused=True)


def train(seed: int, path: str, **workload: Any) -> None:
    work = Workload(**workload)
    d3rlpy.seed(seed)
    with h5py.File(path) as file:
        dataset = d3rlpy.dataset.MDPDataset(**{name: rows[:] for name, rows in file.items()})
    encoder = d3rlpy.models.VectorEncoderFactory([work.width] * 2)
    config, more = {
        "td3_bc": (d3rlpy.algos.TD3PlusBCConfig, {}),
        "iql": (d3rlpy.algos.IQLConfig, {"value_encoder_factory": encoder}),
    }[work.algorithm]
    model = config(
        batch_size=work.batch_size,
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        actor_optim_factory=FusedAdam(),
        critic_optim_factory=FusedAdam(),
        **more,
    ).create()
    counters, updates = [], work.warm_up + work.frames

    def optimisers() -> list[torch.optim.Optimizer]:
        return [model.impl.modules.critic_optim.optim, model.impl.modules.actor_optim.optim]

    def read_counters(_model: object, _epoch: int, update: int) -> None:
        if update in (work.warm_up, updates):
            steps = [int(next(iter(each.state.values()))["step"]) for each in optimisers()]
            counters.append(Counters(update, steps, time.perf_counter()))

    silent = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    model.fit(dataset, updates, n_steps_per_epoch=updates, callback=read_counters, **silent)
    report_training(*counters, [parameter for each in optimisers() for parameter in each.state], model.batch_size)
