"""Collects in Ray actors, on this machine or a cluster, and replaces those that are lost."""

import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from rltrain.collectors.ahead import MAX_LAG, ActorState, AheadCollector, Collecting, Delivery
from rltrain.collectors.collector import Setup
from rltrain.core.changes import Values
from rltrain.core.console import log
from rltrain.core.errors import InputError, RunError, import_extra
from rltrain.core.frames import Schema, arrays, zero_frames
from rltrain.core.seeding import derive_seed
from rltrain.core.transfers import to_numpy
from rltrain.core.tree import map_leaves
from rltrain.distributed.cluster import connected
from rltrain.distributed.remote import LostError, Remote
from rltrain.distributed.shipping import Packed, UserFiles, pack, unpack
from rltrain.distributed.workers import CLOSING_SECONDS, PATIENT_SECONDS, log_relay, name_worker
from rltrain.envs.journal import Answer, Request

_LEAST_PLACING_SECONDS = 60.0
_SECONDS_TO_FIND_A_CPU = 10.0  # for a replacement, which then shares one


@dataclass(frozen=True)
class RaySettings:
    count: int
    timeout: float
    address: str | None = None
    max_restarts: int = 3
    resources: Mapping[str, float] = field(default_factory=dict)  # besides a CPU, unless they name another number
    files: Sequence[str] = ()


class RayCollector(AheadCollector):
    """The weights of an order stay in the object store until its frames are back, for a replacement to play again."""

    kind = "ray"

    def __init__(self, setup: Setup, settings: RaySettings, seed: int, max_lag: int = MAX_LAG) -> None:
        super().__init__(setup, settings.count, max_lag, seed)
        self.settings, self._ray = settings, import_extra("ray", "ray")
        self.workers: list[Remote] = []
        self._names = [name_worker(number, share) for number, share in enumerate(self.shares)]
        self._orders, self._relay_log, self._resources = deque[Any](), log_relay(), {"CPU": 1, **settings.resources}
        self._replaced = set[int]()  # the workers that were replaced since the last delivery
        self._open()

    def warm_up_with_policy(self) -> None:
        self._policy_warms_up = True
        self._call_each(lambda number: self.workers[number].ask("warm_up_with_policy"))

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"collector/restarts": sum(self._restarts)}

    def _stop_workers(self) -> None:
        self._orders.clear()
        self._cleanup.close()

    def _start_episodes(self, seed: int) -> None:
        self._call_each(partial(self._ask_for_episodes, seed=seed))

    def _order(self, weights: Values, attributes: Values, rollouts: int) -> None:
        if not self.workers:
            raise RunError("The collector's workers are closed. Make a new collector.")
        stored = self._ray.put((map_leaves(to_numpy, weights), attributes))
        for _ in range(rollouts):
            self._orders.append(stored)
            for worker in self.workers:
                worker.ask("collect", stored)

    def _ask_envs(self, requests: list[list[Request]]) -> list[list[Answer]]:
        for worker, own in zip(self.workers, requests, strict=True):
            worker.ask("reach", own)
        return [self._answer_or_replace(number, ask_again=("reach", own)) for number, own in enumerate(requests)]

    def _receive(self) -> Delivery:
        answers = [self._answer_or_replace(number) for number in range(len(self.shares))]
        restarted, self._replaced = [env for number in sorted(self._replaced) for env in self.shares[number]], set()
        self._orders.popleft()
        columns, actor_states = zip(*answers, strict=True)
        frames = map_leaves(lambda *parts: torch.from_numpy(np.concatenate(parts, axis=1)), *columns)
        copies = [map_leaves(np.array, own) for own in actor_states]  # which hold nothing in the store
        return Delivery(frames, copies, restarted)

    def _start_workers(self) -> None:
        settings, self._restarts = self.settings, [0] * len(self.shares)
        self._replaced.clear()
        files = UserFiles.gather(settings.files)
        jobs = [_Sending(self._workers_setup, share, self.seed, self.schema, self.shape[0]) for share in self.shares]
        self._jobs = list(map(pack, jobs))
        with ExitStack() as cleanup:
            cpus = int(np.ceil(settings.count * self._resources["CPU"]))
            cleanup.enter_context(connected(settings.address, cpus, "collector.address"))
            cleanup.callback(self._end_workers)
            self._files = self._ray.put(files)
            self._place_workers()
            self._call_each(self._ask_to_open)
            self._cleanup = cleanup.pop_all()

    def _place_workers(self) -> None:
        self.workers += [self._new_worker(self._resources) for _ in self.shares]
        for number, worker in enumerate(self.workers):
            with self._failing_as(number):
                if not worker.is_placed(within=max(self.settings.timeout, _LEAST_PLACING_SECONDS)):
                    raise InputError(f"{self._no_room()} Lower collector.num_workers or collector.resources.")

    def _new_worker(self, resources: Mapping[str, float]) -> Remote:
        return Remote(resources, lambda: self.while_waiting())

    def _ask_to_open(self, number: int) -> None:
        self.workers[number].start(_arrive, self._jobs[number], self._files, timeout=self.settings.timeout)

    def _ask_for_episodes(self, number: int, seed: int) -> None:
        self.workers[number].ask("start_episodes", seed, *self._position(number))

    def _call_each(self, ask: Callable[[int], None]) -> None:
        for number in range(len(self.workers)):
            ask(number)
        for number in range(len(self.workers)):
            self._answer_or_replace(number, setting_up=True)

    def _answer_or_replace(self, number: int, setting_up: bool = False, ask_again: tuple[Any, ...] = ()) -> Any:
        """A replacement is set up in full, and is then given the open orders or the call to ``ask_again``."""
        lost = None
        while True:
            with self._failing_as(number):
                try:
                    if lost:
                        self._replace(number, lost)
                        if setting_up:
                            return None
                        self._replaced.add(number)
                        if ask_again:
                            self.workers[number].ask(*ask_again)
                    return self._answer(number)
                except LostError as error:
                    lost = error

    def _answer(self, number: int) -> Any:
        # A stuck env ends its own worker much sooner. This is for a process that does nothing at all.
        within = max(self.settings.timeout * (self.shape[0] + 1), PATIENT_SECONDS)
        return self.workers[number].answer(within, self._relay_log)

    def _replace(self, number: int, cause: LostError) -> None:
        limit, resources = self.settings.max_restarts, self._resources
        self.workers[number].kill()
        if self._restarts[number] == limit:
            raise RunError(
                f"{cause}, and collector.max_restarts={limit} replacements are used up. "
                "Look for a crash in the env or for a step that outlasts collector.timeout, then use rltrain resume."
            )
        self._restarts[number] += 1
        log.warning(
            f"{self._names[number]} was lost at frame {self._frames:,}: {cause}. "
            f"Replacement {self._restarts[number]} of {limit} starts fresh episodes."
        )
        self.workers[number] = self._new_worker(resources)
        if not self.workers[number].is_placed(within=_SECONDS_TO_FIND_A_CPU):
            log.warning(f"The cluster has no free CPU for {self._names[number]}, so it shares one.")
            self.workers[number].kill()
            self.workers[number] = self._new_worker({**resources, "CPU": 0})
            if not self.workers[number].is_placed(within=max(self.settings.timeout, _LEAST_PLACING_SECONDS)):
                raise RunError(f"{self._no_room()} Add a node, then use rltrain resume.")
        self._catch_up(number)

    def _catch_up(self, number: int) -> None:
        worker = self.workers[number]
        self._ask_to_open(number)
        self._answer(number)
        if self._policy_warms_up:
            worker.ask("warm_up_with_policy")
            self._answer(number)
        self._ask_for_episodes(number, derive_seed(self.seed, "replacement", self._frames + self._restarts[number]))
        self._answer(number)
        for stored in self._orders:
            worker.ask("collect", stored)

    def _no_room(self) -> str:
        free = self._ray.available_resources()
        needs = (f"{amount:g} {name} ({free.get(name, 0):g} free)" for name, amount in self._resources.items())
        return f"Ray finds no node for it with {' and '.join(needs)}."

    @contextmanager
    def _failing_as(self, number: int) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError, LostError) as error:
            kind = InputError if isinstance(error, InputError) else RunError
            lacks_a_file = self.settings.address and re.search("FileNotFoundError|ModuleNotFoundError", str(error))
            hint = "\nIf its node lacks a file or folder of yours, name that in collector.files." * bool(lacks_a_file)
            raise kind(f"{self._names[number]} failed: {error}{hint}") from None

    def _end_workers(self) -> None:
        workers, self.workers = self.workers, []
        deadline = time.monotonic() + CLOSING_SECONDS
        for worker in workers:
            worker.close_soon()
        for worker in workers:
            worker.kill(after=deadline - time.monotonic())


@dataclass
class _Sending(Collecting):
    schema: Schema
    steps: int
    copies: Path | None = None  # the folder that holds the user's files, if they were sent

    def open(self, report_progress: Callable[[], None]) -> None:
        self._columns = arrays(zero_frames(self.schema, self.steps, len(self.indices)))
        super().open(report_progress)

    def collect(self, stored: tuple[Values, Values]) -> tuple[Any, ActorState]:
        values, attributes = stored
        weights = map_leaves(torch.tensor, values)  # copies, since the store's are read-only
        return self._columns, self.play(weights, attributes, self._columns)

    def close(self) -> None:
        super().close()
        if self.copies:
            shutil.rmtree(self.copies, ignore_errors=True)


def _arrive(packed: Packed, files: UserFiles) -> Any:
    torch.set_num_threads(1)
    threadpool_limits(1)
    moved = files.settle()
    job = unpack(packed, moved)
    job.copies = moved.get(Path("/"))
    return job
