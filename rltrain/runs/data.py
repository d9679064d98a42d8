"""Gives a run its dataset: for all of each batch, or for a share of it."""

from dataclasses import replace

from rltrain.core.console import log
from rltrain.core.devices import device_of
from rltrain.core.errors import InputError
from rltrain.core.frames import Schema
from rltrain.core.scoring import MEAN_RETURN, VALIDATION_LOSS
from rltrain.datasets import Dataset
from rltrain.datasets.loading import LoadedDataset, load_dataset, show_to_transforms
from rltrain.datasets.validation import Validation
from rltrain.distributed.ranks import ALONE
from rltrain.envs import EnvFactory
from rltrain.hooks.recorder import Recorder
from rltrain.losses import Loss
from rltrain.replay import ReplayBuffer
from rltrain.replay.make import replay_sampler
from rltrain.trainer.learner import Learner


def require_suitable(dataset: Dataset | None, loss: Loss, has_collector: bool) -> None:
    """Before the data are read, which may take long."""
    if loss.needs_next_action and (dataset is None or has_collector):
        raise InputError(
            f"{loss.title} needs each step's next action, which only a dataset gives. Train it on a dataset with no "
            "dataset.share, and go on from there with another loss and trainer.init_from."
        )
    if dataset is None:
        return
    if loss.on_policy:
        raise InputError(
            f"{loss.title} learns from fresh rollouts only, and not from a dataset. Use loss=bc or loss=iql, "
            "and go on from there with trainer.init_from."
        )
    if has_collector and dataset.share is None:
        raise InputError("Beside a collector, a dataset needs its share of each batch, as in Dataset(data, share=0.5).")
    if not has_collector and dataset.share is not None:
        raise InputError(
            f"dataset.share={dataset.share} leaves the rest to a collector, and there is none. Set it to null."
        )
    if not has_collector and not loss.is_offline and type(loss).__module__.startswith("rltrain."):
        log.warning(
            f"{loss.title} will train on the dataset alone, where it overrates the actions that the data lack. "
            "Use an offline loss such as loss=iql, or set dataset.share=0.5 to collect frames too."
        )


def plan_validation(recorder: Recorder, dataset: Dataset, envs: EnvFactory) -> None:
    """Before the data are read, so that the Recorder can refuse a wrong metric at once."""
    recorder.validates = dataset.held_out_share(envs) > 0
    if not envs.is_playable and recorder.metric == MEAN_RETURN:
        recorder.metric, recorder.goal = VALIDATION_LOSS, "min"


def take_in(
    dataset: Dataset | None, envs: EnvFactory, loss: Loss, schema: Schema, replay: ReplayBuffer | None, seed: int
) -> LoadedDataset | None:
    """Its buffers are made like ``replay``, and the transforms get its statistics."""
    if dataset is None or dataset.share == 0:
        return None
    if dataset.share is None and replay is not None and len(replay):
        raise InputError("An offline run learns from its dataset alone, so the frames in replay_buffer would be lost.")
    loaded = load_dataset(dataset, envs, loss, schema, replay, seed)
    show_to_transforms(loaded.training.ring, envs.transforms, device_of(loss), calibrate=dataset.share is None)
    return loaded


def validation_on(
    held_out: ReplayBuffer, learner: Learner, envs: EnvFactory, batch_size: int, schema: Schema
) -> Validation:
    sampler = replay_sampler(learner.loss, held_out, batch_size)
    sampler.setup(replace(learner.sampler.context, schema=schema, ranks=ALONE))
    return Validation(sampler, held_out, envs.specs.action)
