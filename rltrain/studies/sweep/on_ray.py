"""Hydra's Ray launcher, on a Ray that rltrain has started or joined. The plugin's own ``ray.init`` is never reached."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from rltrain.core.errors import InputError, RunError, import_extra
from rltrain.distributed.cluster import connected
from rltrain.studies.sweep.folder import Job
from rltrain.studies.sweep.queue import Ended, Queue

log = logging.getLogger("rltrain")

TARGET = "hydra_plugins.hydra_ray_launcher.ray_launcher.RayLauncher"
AWS_TARGET = "hydra_plugins.hydra_ray_launcher.ray_aws_launcher.RayAWSLauncher"
AWS_REFUSAL = (
    "hydra/launcher=ray_aws is not supported: its machines would not see the sweep's folder. Start the cluster with "
    "'ray up', and on its head node use hydra/launcher=ray hydra.launcher.ray.init.address=auto."
)

_INIT, _REMOTE = "hydra.launcher.ray.init", "hydra.launcher.ray.remote"
_SMALLEST_STORE = 80 << 20  # bytes. Only configs pass through it, and Ray would claim a third of the memory


class RayQueue(Queue):
    def __init__(self, launcher: Any, jobs: Sequence[Job]) -> None:
        super().__init__(launcher, jobs)
        self._ray = import_extra("ray", "ray-launcher")
        self._connection = ExitStack()
        self._open: dict[Any, Job] = {}  # by Ray's reference to its result

    def submit(self) -> None:
        from hydra_plugins.hydra_ray_launcher._launcher_util import launch_job_on_ray

        settings: Any = OmegaConf.to_container(self.launcher.ray_cfg, resolve=True)
        private = self._connect(_given(settings["init"]))
        options = OmegaConf.create(self._fitted(_given(settings["remote"]), private))
        context, state = self.launcher.hydra_context, Singleton.get_state()
        for job in self.jobs:
            config = context.config_loader.load_sweep_config(self.launcher.config, [job.subdir(self.sweep)])
            config.hydra.job.id, config.hydra.job.num = str(job.number), job.number
            try:
                self._open[launch_job_on_ray(context, options, config, self.task, state)] = job
            except (TypeError, ValueError) as error:
                raise InputError(f"Ray refuses {_REMOTE}: {error}") from None

    def ended(self) -> Ended:
        for reference in self._ray.wait(list(self._open), num_returns=len(self._open), timeout=0)[0]:
            job = self._open.pop(reference)
            try:
                yield job, self._ray.get(reference)
            except self._ray.exceptions.RayError as error:
                yield job, RunError(self._explain(error))

    def withdraw(self) -> None:
        for reference in self._open:
            self._ray.cancel(reference)  # to a job that runs, this is a SIGINT

    def close(self) -> None:
        with self._connection:
            for reference in self._open:
                self._ray.cancel(reference, force=True)

    def _connect(self, options: dict[str, Any]) -> bool:
        """Return whether the Ray is a private one."""
        from rltrain.core.devices import allowed_cpus

        address = options.pop("address", None)
        if address is None:
            options.setdefault("object_store_memory", _SMALLEST_STORE)
        options.setdefault("log_to_driver", False)
        connection = connected(address and str(address), allowed_cpus(), f"{_INIT}.address", **options)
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
        self.task.cpus = math.ceil(cpus)
        options = {"num_cpus": min(cpus, total or 1) if private else cpus, "num_gpus": int(self.needs_gpu), **options}
        wanted = {"CPU": options["num_cpus"], "GPU": options["num_gpus"], **options.get("resources", {})}
        each = ", ".join(f"{amount} {name}" for name, amount in wanted.items() if amount)
        if not any(all(node.get(name, 0) >= amount for name, amount in wanted.items()) for node in nodes):
            if private:  # the jobs would wait for ever
                fix = f"Ask for less in {_REMOTE} or with device=cpu, or join a cluster with {_INIT}.address."
                raise InputError(f"A job asks for {each}, which this machine's Ray does not have. {fix}")
            log.warning(f"No node has {each}, so the jobs wait for one that does.")
        log.info(f"Each job gets {each} on {'a private Ray' if private else 'a Ray cluster'} of {total} CPUs.")
        return options

    def _explain(self, error: Exception) -> str:
        if isinstance(error, self._ray.exceptions.RayTaskError):
            cause = str(error).strip().splitlines()[-1]
            return f"Ray could not start it. {cause}\nEvery node needs rltrain[ray-launcher] and the sweep's folder."
        fix = f"Resume the sweep, perhaps with a larger {_REMOTE}.max_retries."
        return f"Ray lost the worker or the node that ran it ({type(error).__name__}). {fix}"


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}
