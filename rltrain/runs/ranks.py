"""This process's part in a run that torchrun has started several processes for."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from rltrain.core.console import labelled_output, log
from rltrain.core.devices import allowed_cpus, limit_cpus, resolve_device, share_memory, use_gpu
from rltrain.core.errors import InputError
from rltrain.core.settings import Positive, check_value
from rltrain.distributed.ranks import Ranks, joined_ranks
from rltrain.distributed.torchrun import label_of_rank
from rltrain.runs.folder import locked

RANK_TIMEOUT = 1800.0


@contextmanager
def taking_part(config: Mapping[str, Any]) -> Iterator[Ranks]:
    """Rank 0 alone tells the news. The others' warnings and prints bear their rank."""
    timeout = check_value(config.get("rank_timeout", RANK_TIMEOUT), Positive, "rank_timeout")
    with joined_ranks(timeout) as ranks, ExitStack() as cleanup:
        if ranks.count > 1:
            cleanup.callback(limit_cpus, allowed_cpus())
            limit_cpus(max(1, allowed_cpus() // ranks.place.local_count))
            cleanup.callback(share_memory, 1)
            share_memory(ranks.place.local_count)
        if not ranks.is_first:
            cleanup.enter_context(labelled_output(label_of_rank()))
            log.addFilter(_is_a_warning)
            cleanup.callback(log.removeFilter, _is_a_warning)
        yield ranks


def _is_a_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def first_ranks_folder(own: Path, ranks: Ranks) -> Path:
    """Hydra has made each rank a folder of its own."""
    folder = ranks.from_first(own)
    if folder != own and own != Path.cwd():
        with suppress(OSError):
            own.rmdir()
    return folder


@contextmanager
def locked_by_first(folder: Path, ranks: Ranks) -> Iterator[None]:
    with ExitStack() as cleanup:
        with ranks.together():
            if ranks.is_first:
                cleanup.enter_context(locked(folder))
        with ranks.together():
            if not (folder / ".lock").exists():
                raise InputError(
                    f"Rank {ranks.rank} cannot see {folder}, where each rank saves its share of a checkpoint. "
                    "Set hydra.run.dir to a folder on a disk that all machines share."
                )
        yield


def resume_command(ranks: int) -> str:
    return (
        f"torchrun --standalone --nproc-per-node {ranks} --no-python rltrain resume" if ranks > 1 else "rltrain resume"
    )


def require_as_many(config: Mapping[str, Any], ranks: Ranks, shown: str) -> None:
    if (count := config.get("ranks", 1)) != ranks.count:
        raise InputError(
            f"The run has {count} rank{'s' * (count > 1)}, not {ranks.count}. Continue it with "
            f"'{resume_command(count)} {shown}', or start a new run from its weights with trainer.init_from={shown}."
        )


def choose_device(name: str, ranks: Ranks) -> torch.device:
    """Each rank on a machine takes the GPU of its own number, since NCCL lets no two share one."""
    device, place = resolve_device(name), ranks.place
    if ranks.count == 1 and device.type == "cuda":
        use_gpu(device.index)
    if ranks.count == 1 or device.type == "cpu":
        return device
    if device.type != "cuda":
        raise InputError(f"device={name} cannot average gradients over ranks. Use device=cpu or cuda.")
    if ":" in name and place.local_count > 1:
        raise InputError(f"device={name} would put all ranks on one GPU. Use device=cuda, with CUDA_VISIBLE_DEVICES.")
    if place.local_count > (gpus := torch.cuda.device_count()):
        raise InputError(
            f"This machine runs {place.local_count} ranks, and each needs one of its GPUs, of which there are {gpus}. "
            "Lower --nproc-per-node, or use device=cpu."
        )
    device = device if ":" in name else torch.device("cuda", place.local_rank)
    torch.cuda.set_device(device)
    return device
