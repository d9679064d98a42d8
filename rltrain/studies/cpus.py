"""How the runs of a sweep or a study share the CPUs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from rltrain.core.console import log
from rltrain.distributed.process import THREAD_VARIABLES

Config = Mapping[str, Any]


def local_cpus() -> int:
    from rltrain.core.devices import allowed_cpus  # only now, since it needs torch

    return allowed_cpus()


def cpus_needed(configs: Sequence[Config]) -> int:
    """By the job that needs the most."""
    return max(sum(_threads_and_workers(config, share=0)) for config in configs)


def jobs_at_once(asked: int, configs: Sequence[Config], cpus: int) -> int:
    """As many as fit, unless ``asked`` is a count. As in joblib, -1 stands for all CPUs and -2 for all but one."""
    needed = cpus_needed(configs)
    if asked < 0:
        asked = max(1, (cpus + 1 + asked) // needed)
    count = min(asked, len(configs))
    if len(configs) > 1:
        log.info(f"Jobs at once: {count}. Each needs {needed} of the {cpus} CPUs, for its threads and workers.")
    if count > 1 and count * needed > cpus:
        log.warning("The jobs will slow each other. Leave out hydra.launcher.n_jobs to run as many as fit.")
    return count


def limit_library_threads(share: int) -> None:
    """Those of numpy, and of what the user's code goes on to load."""
    for name in THREAD_VARIABLES:
        os.environ.setdefault(name, str(share))
    for pool in ThreadpoolController().select(user_api="blas").lib_controllers:
        pool.set_num_threads(min(pool.num_threads, share))


@contextmanager
def keep_within(share: int | None, config: Config) -> Iterator[None]:
    """Around the building of a job, which counts the CPUs for its workers. Its learner counts them as it trains."""
    from rltrain.core.devices import limit_cpus

    if share is None:
        yield
        return
    threads, workers = _threads_and_workers(config, share)
    limit_cpus(workers if config["collector"].get("kind") == "parallel" else threads + workers)
    yield
    limit_cpus(max(threads, share - workers))


def _threads_and_workers(config: Config, share: int) -> tuple[int, int]:
    """The least threads that the learner needs, and the workers: as they are set, or else what is left of ``share``."""
    collector, threads = config["collector"], _count(config["threads"]) or 1
    if collector.get("kind", "sync") == "sync" or collector.get("address"):  # a cluster has CPUs of its own
        return threads, 0
    workers = _count(collector.get("num_workers")) or max(1, share - threads)
    return threads, min(workers, _count(config["env"].get("num_envs")) or workers)


def _count(value: object) -> int | None:
    return value if isinstance(value, int) else None
