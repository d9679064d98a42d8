"""Runs on a Ray that rltrain has started or joined. Only the settings come from Hydra's Ray launcher."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rltrain.core.console import log
from rltrain.core.errors import InputError, import_extra
from rltrain.core.tree import without_nulls
from rltrain.distributed.cluster import connected
from rltrain.studies.executor import Ends, Order, StopRequest
from rltrain.studies.local import Config, local_cpus
from rltrain.studies.scheduled import JobLostError, ScheduledCall, ScheduledExecutor

_INIT, _REMOTE = "hydra.launcher.ray.init", "hydra.launcher.ray.remote"
_SMALLEST_STORE = 80 << 20  # bytes. Only configs pass through it, and Ray would claim a third of the memory


class RayExecutor(ScheduledExecutor):
    def __init__(self, settings: dict[str, Any], configs: Sequence[Config], stop: StopRequest) -> None:
        super().__init__(settings["ray"], configs, stop)
        self._ray = import_extra("ray", "ray-launcher")
        self.asks_for_gpu = bool(without_nulls(self.settings["remote"]).get("num_gpus", self.asks_for_gpu))
        self._connection = ExitStack()
        self._open: dict[Any, Path] = {}  # the folders, by Ray's references to the results

    def enqueue(self, orders: Sequence[Order]) -> None:
        if not self.has_begun:
            private = self._connect(without_nulls(self.settings["init"]))
            self._options = self._fitted(without_nulls(self.settings["remote"]), private)
        try:
            remote = self._ray.remote(**self._options)(_call).remote
            for order in orders:
                self._open[remote(ScheduledCall(order, self._cpus, self.stop_request))] = order.folder
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"Ray refuses {_REMOTE}: {error}") from None

    def poll(self) -> Ends:
        for reference in self._ray.wait(list(self._open), num_returns=len(self._open), timeout=0)[0]:
            try:
                end = self._ray.get(reference)
            except self._ray.exceptions.RayError as error:
                end = self._explain(error)
            yield self._open.pop(reference), end

    def withdraw(self) -> None:
        for reference in self._open:
            self._ray.cancel(reference)  # to a job that runs, this is a SIGINT

    def close(self) -> None:
        with self._connection:
            for reference in self._open:
                self._ray.cancel(reference, force=True)

    def _connect(self, options: dict[str, Any]) -> bool:
        """Return whether the Ray is a private one."""
        address = options.pop("address", None)
        if address is None:
            options.setdefault("object_store_memory", _SMALLEST_STORE)
        options.setdefault("log_to_driver", False)
        connection = connected(address and str(address), local_cpus(), f"{_INIT}.address", **options)
        try:
            self._connection.enter_context(connection)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"Ray refuses {_INIT}: {error}") from None
        return address is None

    def _fitted(self, options: dict[str, Any], private: bool) -> dict[str, Any]:
        """The options of ``ray.remote``, with the CPUs and the GPU that a job needs."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        total = int(sum(node.get("CPU", 0) for node in nodes))
        cpus = self.cpus_each(options.get("num_cpus"), f"{_REMOTE}.num_cpus", spare=total * private)
        self._cpus = math.ceil(cpus)
        needs = {"num_cpus": min(cpus, total or 1) if private else cpus, "num_gpus": int(self.asks_for_gpu)}
        options = needs | options
        wanted = {"CPU": options["num_cpus"], "GPU": options["num_gpus"], **options.get("resources", {})}
        each = ", ".join(f"{amount} {name}" for name, amount in wanted.items() if amount)
        if not any(all(node.get(name, 0) >= amount for name, amount in wanted.items()) for node in nodes):
            if private:  # the jobs would wait for ever
                fix = f"Ask for less in {_REMOTE} or with device=cpu, or join a cluster with {_INIT}.address."
                raise InputError(f"A job asks for {each}, which this machine's Ray does not have. {fix}")
            log.warning(f"No node has {each}, so the jobs wait for one that does.")
        log.info(f"Each job gets {each} on {'a private Ray' if private else 'a Ray cluster'} of {total} CPUs.")
        return options

    def _explain(self, error: Exception) -> JobLostError:
        if isinstance(error, self._ray.exceptions.RayTaskError):
            cause = f"Ray could not start it. {str(error).strip().splitlines()[-1]}"
            return JobLostError(cause, "\nEvery node needs rltrain[ray-launcher] and the sweep's folder.")
        cause = f"Ray lost the worker or the node that ran it ({type(error).__name__})."
        return JobLostError(cause, f"Resume the sweep, perhaps with a larger {_REMOTE}.max_retries.")


def _call(call: ScheduledCall) -> Any:
    return call()
