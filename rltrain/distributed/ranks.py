"""The processes that train one run together, and the few ways in which they talk."""

import itertools
import os
import secrets
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rltrain.core.errors import InputError, PauseError, RLTrainError, RunError
from rltrain.distributed.torchrun import Place, read_place
from rltrain.runtime.outward import outward_operation

T = TypeVar("T")

_operation_numbers = itertools.count()


class RankLostError(RunError):
    pass


class Ranks:
    """Every rank must make the same calls in the same order. For a single one, they all cost nothing."""

    def __init__(self, place: Place = Place(), store: Any = None) -> None:  # noqa: B008 - it is frozen
        self.place, self._store = place, store
        self.rank, self.count, self.is_first = place.rank, place.count, place.rank == 0
        self._lost: RankLostError | None = None

    def gather(self, value: T) -> list[T]:
        """Each rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            with self._talking():
                dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        return self.gather(value if self.is_first else None)[0]  # type: ignore[return-value]

    def first_given(self, value: T) -> T:
        """The first value that is true, such as a reason to stop. It is quick where none is."""
        if self.count == 1:
            return value
        given = torch.tensor(int(bool(value)))
        with self._talking():
            dist.all_reduce(given)
        return next(filter(None, self.gather(value))) if given else value

    def all_equal(self, text: str) -> bool:
        checksum = zlib.crc32(text.encode())
        bounds = torch.tensor([checksum, -checksum])
        if self.count > 1:
            with self._talking():
                dist.all_reduce(bounds, dist.ReduceOp.MAX)
        return not bounds.sum()

    def mean(self, tensors: list[Tensor]) -> list[Tensor]:
        """Over the ranks, each laid out in memory as it was. A step may call it, on any runtime."""
        if self.count == 1:
            return tensors
        means = _mean_operation(self)(torch.cat([tensor.flatten() for tensor in tensors]))
        pieces = means.split([tensor.numel() for tensor in tensors])
        return [torch.empty_like(like).copy_(flat.view(like.shape)) for like, flat in zip(tensors, pieces, strict=True)]

    def joined(self, tensor: Tensor) -> Tensor:
        """``[time, env]`` values with the envs of all ranks, in the ranks' order."""
        if self.count == 1:
            return tensor
        own = (tensor if tensor.is_cuda else tensor.cpu()).detach().contiguous()  # NCCL goes from GPU to GPU
        parts = [torch.empty_like(own) for _ in range(self.count)]
        with self._talking():
            dist.all_gather([part.view(torch.uint8) for part in parts], own.view(torch.uint8))
        return torch.cat(parts, dim=1).to(tensor.device)

    @torch.no_grad()
    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            dense = tensor.detach().contiguous()
            with self._talking():
                dist.broadcast(dense, src=0)
            tensor.copy_(dense)

    @contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave the block at once, and if it raises on one, it raises on all."""
        try:
            yield
        except Exception as error:
            if self.count > 1 and not self._lost:
                known = isinstance(error, RLTrainError | PauseError)
                self.first_given(error if known else RunError(f"Rank {self.rank} failed: {_summary(error)}"))
            raise
        if theirs := self.first_given(None):
            raise theirs

    def leave_word(self, error: BaseException) -> None:
        """For the others, who will only see a closed connection."""
        if not self._lost:
            with suppress(RuntimeError):
                self._store.compare_set("fault", "", f"Rank {self.rank} failed: {_summary(error)}")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if self._lost:
            raise self._lost
        try:
            yield
        except RuntimeError as error:
            self._lost = RankLostError(self._why_lost(error))
            raise self._lost from error

    def _why_lost(self, error: RuntimeError) -> str:
        with suppress(RuntimeError):
            if self._store.check(["fault"]):
                return str(self._store.get("fault").decode())
        if "timed out" in str(error).lower():
            return "Another rank is stuck: it gave no answer within rank_timeout. If it is just slow, raise that."
        return "Another rank has ended, or its machine is gone. Look at torchrun's report of the first failure."


ALONE = Ranks()


@contextmanager
def joined_ranks(timeout: float) -> Iterator[Ranks]:
    """The ranks of torchrun's job, or this process alone. One that is silent for ``timeout`` seconds is lost."""
    if (place := read_place()).count == 1:
        yield ALONE
        return
    if dist.is_initialized():
        raise InputError("rltrain makes the process group itself. Leave out torch.distributed.init_process_group.")
    wait = timedelta(seconds=timeout)
    # NCCL connects only once a tensor on a GPU is sent, so a run on the CPU never needs it.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    try:
        shared = dist.PrefixStore("rltrain", next(dist.rendezvous("env://", timeout=wait))[0])
        store = dist.PrefixStore(_meet(shared, place, timeout), shared)
        with _new_threads_wait_their_turn():
            dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.count, timeout=wait)
    except (RuntimeError, ValueError) as error:
        raise RunError(f"Rank {place.rank} cannot join the others: {_summary(error)}") from error
    ranks = Ranks(place, store)
    try:
        yield ranks
    except Exception as error:
        ranks.leave_word(error)
        raise
    finally:
        dist.destroy_process_group()


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """With no core to spare, gloo's network thread would preempt a thread and then spin for a lock that it holds."""
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):  # only Linux has this policy, which a new thread inherits
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield


def _meet(store: dist.Store, place: Place, timeout: float) -> str:
    """Agree on a new prefix for keys. torchrun's store outlives a restart, which its agents do not count alike."""
    token = secrets.token_hex(8)
    if place.rank:
        store.set(f"hello/{place.rank}", token)
        prefix = store.get(f"welcome/{token}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    deadline = time.monotonic() + timeout
    while store.add(f"{token}/arrived", 0) < place.count - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not all of them have started within rank_timeout")
        for hello in (f"hello/{rank}" for rank in range(1, place.count)):
            if store.check([hello]):  # perhaps an old one, which nobody waits on
                store.set(f"welcome/{store.get(hello).decode()}", token)
        time.sleep(0.01)
    return token


@cache
def _mean_operation(ranks: Ranks) -> Any:
    def average(flat: Tensor) -> None:
        with ranks._talking():
            dist.all_reduce(flat)
        flat.div_(ranks.count)

    return outward_operation(f"mean_over_ranks_{next(_operation_numbers)}", average)


def _summary(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, RLTrainError) else f"{type(error).__name__}: {line}"
