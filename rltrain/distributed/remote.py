"""An object that lives in a Ray actor. Calls to it are answered in order."""

import faulthandler
import importlib.metadata
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from rltrain.core.console import divert_log
from rltrain.core.errors import InputError, RunError, describe_fault, import_extra
from rltrain.core.startup import import_libraries
from rltrain.distributed.cluster import head_is_silent

_POLL_SECONDS = 0.2


class LostError(Exception):
    """The actor's process or its node is gone, or gives no answer."""


class Remote:
    """It is made once Ray has found ``resources`` for it, and ``place`` says where."""

    def __init__(self, resources: Mapping[str, float], while_waiting: Callable[[], None]) -> None:
        self._ray, self._while_waiting = import_extra("ray", "ray"), while_waiting
        while head_is_silent(self._ray.get_runtime_context().gcs_address):  # Ray would wait for it, deaf to a stop
            while_waiting()
            time.sleep(_POLL_SECONDS)
        others = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
        wanted = {"num_cpus": resources.get("CPU", 0), "num_gpus": resources.get("GPU", 0), "resources": others}
        self._actor = _actor_class().options(**wanted).remote()
        self._introduction = self._actor.introduce.remote()
        self._calls: deque[Any] = deque()
        self.place: str | None = None

    def is_placed(self, within: float) -> bool:
        if self.place is None and self._is_ready(self._introduction, within):
            self.place, version = self._get(self._introduction)
            if version != _version():
                raise InputError(f"{self.place} has rltrain {version}. Install {_version()} on every node.")
        return self.place is not None

    def start(self, make: Callable[..., Any], *arguments: Any, timeout: float) -> None:
        """The first call. It makes the object and opens it with a function that reports progress.

        From then on the actor ends itself, with a traceback, if a call reports none for ``timeout`` seconds.
        """
        self._actor.prepare.remote()
        self._calls.append(self._actor.start.remote(timeout, make, *arguments))

    def ask(self, method: str, *arguments: Any) -> None:
        """An argument that is a reference into the object store arrives as its value."""
        self._calls.append(self._actor.call.remote(method, *arguments))

    def answer(self, within: float, relay_log: Callable[[int, str], None]) -> Any:
        """To the oldest open call."""
        if not self._is_ready(self._calls[0], within):
            raise LostError(f"it gave no answer for {within:g} s")
        result, logged = self._get(self._calls.popleft())
        for level, message in logged:
            relay_log(level, message)
        if isinstance(result, InputError | RunError):
            raise result
        return result

    def close_soon(self) -> None:
        self._closing = self._actor.close.remote()

    def kill(self, after: float = 0) -> None:
        """``after`` is the most seconds to wait for ``close_soon``."""
        with suppress(self._ray.exceptions.RayError):
            if after > 0:
                self._ray.wait([self._closing], timeout=after)
            self._ray.kill(self._actor)

    def _is_ready(self, call: Any, within: float) -> bool:
        waited = 0.0  # not by the clock: a suspended run's pause is no actor's fault
        while not self._ray.wait([call], timeout=_POLL_SECONDS)[0]:
            self._while_waiting()
            if (waited := waited + _POLL_SECONDS) >= within:
                return False
        return True

    def _get(self, call: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(call)
        except errors.RayError as error:
            self._while_waiting()  # a scheduler's signal ends Ray's processes too
            if "No module named 'rltrain" in str(error):
                raise InputError(f"A node of the cluster has no rltrain. Install {_version()} on every node.") from None
            if isinstance(error, errors.OutOfMemoryError):
                raise LostError("its node ran out of memory") from error
            if isinstance(error, errors.ObjectLostError) or "node has died" in str(error):
                raise LostError("its node is gone") from error
            raise LostError("its process ended") from error


class _Host:
    """The actor. It imports no torch, so that a slow import is not taken for a full cluster."""

    def __init__(self) -> None:
        self._object: Any = None
        self._fault: Exception | None = None
        self._logged: list[tuple[int, str]] = []
        self._timeout = self._renew_at = 0.0

    def introduce(self) -> tuple[str, str]:
        return f"Process {os.getpid()} on {import_extra('ray', 'ray').util.get_node_ip_address()}", _version()

    def prepare(self) -> None:
        """A call of its own, since unpickling the arguments of ``start`` would import them the slow way."""
        import_libraries()

    def start(self, timeout: float, make: Callable[..., Any], *arguments: Any) -> Any:
        divert_log(lambda level, message: self._logged.append((level, message)))
        self._timeout = timeout

        def make_and_open() -> None:
            self._object = make(*arguments)
            self._note_progress()
            self._object.open(self._note_progress)

        return self._answer(make_and_open)

    def call(self, method: str, *arguments: Any) -> Any:
        self._note_progress()
        return self._answer(lambda: getattr(self._object, method)(*arguments))

    def close(self) -> None:
        if self._object is not None:
            self._object.close()

    def _answer(self, work: Callable[[], Any]) -> tuple[Any, list[tuple[int, str]]]:
        """A fault is the answer to all later calls too."""
        try:
            result = self._fault or work()
        except BaseException as error:
            result = self._fault = (InputError if isinstance(error, InputError) else RunError)(describe_fault(error))
        faulthandler.cancel_dump_traceback_later()
        logged, self._logged, self._renew_at = self._logged, [], 0.0
        return result, logged

    def _note_progress(self) -> None:
        """faulthandler's watchdog needs no GIL, so it also ends an env that is stuck in C."""
        if (now := time.monotonic()) > self._renew_at:
            self._renew_at = now + self._timeout / 20
            faulthandler.dump_traceback_later(self._timeout, file=sys.__stderr__ or 2, exit=True)


@cache
def _actor_class() -> Any:
    return import_extra("ray", "ray").remote(_Host)


def _version() -> str:
    return importlib.metadata.version("rltrain")
