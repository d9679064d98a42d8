"""Joins a Ray cluster, or starts a private Ray that talks to nothing beyond this machine."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rltrain.core.console import log
from rltrain.core.errors import InputError, import_extra
from rltrain.core.signals import StopSignals, blocked

_LOOPBACK = "127.0.0.1"
_TOKEN = secrets.token_hex(32)  # keeps the machine's other users out of a private Ray. Ray reads it once in a process
_ANSWER_SECONDS = 5.0
_MISSES = 3  # in a row, after which the head counts as lost
_LONGEST_TEMPORARY_PATH = 20  # Ray adds some 80 characters, and a socket's path holds 107

_heads_heard: set[str] = set()


@contextmanager
def connected(address: str | None, cpus: int, setting: str, **options: Any) -> Iterator[None]:
    """Be connected to the cluster at ``address``, or with None to a private Ray of ``cpus`` CPUs.

    Errors blame ``setting`` for the address, and ``options`` go to ``ray.init``. A connection that the process has
    already is used as it is, and kept.
    """
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        if address is not None:
            log.info(f"This process is connected to a Ray already, which takes the place of {setting}={address}.")
        yield
        return
    options = {"logging_level": logging.ERROR, **options}
    with ExitStack() as cleanup:
        cleanup.enter_context(_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        folder = cleanup.enter_context(_temporary_folder())
        if address is None:
            cleanup.enter_context(_environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}))
        cleanup.callback(ray.shutdown)
        # Ray puts the current folder first on its workers' path, where a random.py would replace a library's import.
        names_folders = {"working_dir", "py_modules"} & set(options.get("runtime_env") or ())
        with _sigterm_kept(), chdir(Path.cwd() if names_folders else folder):
            if address is None:
                _start(ray, folder, {"num_cpus": cpus, **options})
            else:
                _join(ray, address, setting, options)
        cleanup.callback((ended := threading.Event()).set)
        threading.Thread(target=_watch_head, args=(ray.get_runtime_context().gcs_address, ended), daemon=True).start()
        yield


def _start(ray: Any, folder: Path, options: dict[str, Any]) -> None:
    """Whatever its usage statistics say, Ray asks the clouds' metadata addresses unless its home holds this file."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    private = {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),  # which would move with the home
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps the loopback address for the outward one
        "RAY_worker_niceness": "0",  # or on a busy machine the workers starve, and with them whoever waits
    }
    runtime_env = dict(options.get("runtime_env") or {})
    runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}  # for the user's code
    fixed = {
        "address": "local",
        "include_dashboard": False,
        "runtime_env": runtime_env,
        "resources": {"TPU": 0, **(options.get("resources") or {})},  # Ray would ask a metadata address about them
        "_node_ip_address": _LOOPBACK,
        "_temp_dir": str(folder),
    }
    constants = ray._private.ray_constants  # it has read that variable when it was imported
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        # Or a signal to the whole process group would end Ray before the run has saved.
        with _environment(private), blocked([signal.SIGTERM, signal.SIGHUP]):
            ray.init(**options | fixed)
    finally:
        constants.ENABLE_RAY_CLUSTER = before


def _join(ray: Any, address: str, setting: str, options: dict[str, Any]) -> None:
    fix = "Give the HOST:PORT that 'ray start --head' printed, or null for a private Ray."
    if address != "auto":
        _require_listener(address, f"{setting}={address}", fix)
    try:
        ray.init(address, **options)
    except (ConnectionError, RuntimeError) as error:
        raise InputError(f"{setting}={address}: Ray cannot join it. {str(error).strip()}\n{fix}") from None


def head_is_silent(address: str) -> bool:
    """Whether it has stopped answering. One that is behind a proxy never began to."""
    try:
        _require_listener(address, address, "")
    except InputError:
        return address in _heads_heard
    _heads_heard.add(address)
    return False


def _watch_head(address: str, ended: threading.Event) -> None:
    """Ray ends a process that has lost the head for a minute, with no warning. That leaves time to save first."""
    pause, misses = float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60)) / 20, 0  # noqa: SIM112
    while (misses := misses + 1 if head_is_silent(address) else 0) < _MISSES:
        if ended.wait(pause):
            return
    log.warning(f"Ray's head node at {address} is gone, so this command saves and stops as on a SIGTERM.")
    StopSignals.ask_to_stop()


def _require_listener(address: str, blamed: str, fix: str) -> None:
    """Ray itself would keep trying for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"{blamed} is neither HOST:PORT nor auto. {fix}")
    try:
        socket.create_connection((host, port), _ANSWER_SECONDS).close()
    except OSError as error:
        raise InputError(f"{blamed} does not answer: {error.strerror or error}. {fix}") from None


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _sigterm_kept() -> Iterator[None]:
    """Ray's own handler exits without saving."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
