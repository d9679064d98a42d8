"""One measurement: a fresh process, pinned to its cores."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.environment import ROOT, cpus
from benchmarks.probes import MARK

Result = dict[str, Any]


class MeasurementError(Exception):
    pass


@dataclass(frozen=True)
class Command:
    arguments: list[str]  # Python's. SEED and FOLDER in them are filled in for each process
    in_peers_venv: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    cores: int = 1
    copies: int = 1  # processes that run side by side on those cores
    gpu: bool = False  # otherwise any GPU is hidden


def measure(command: Command, seed: int, peers_python: Path, build: Command | None = None) -> list[Result]:
    """What each copy reported, with its ``seconds`` from launch to exit and its peak ``megabytes``."""
    if len(cpus()) < command.cores:
        raise MeasurementError(f"It needs {command.cores} cores.")

    def in_a_new_folder(_: int) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            if build:
                _run(build, seed, peers_python, folder)
            return _run(command, seed, peers_python, folder)

    with ThreadPoolExecutor(command.copies) as pool:
        return list(pool.map(in_a_new_folder, range(command.copies)))


def _run(command: Command, seed: int, peers_python: Path, folder: str) -> Result:
    python = peers_python if command.in_peers_venv else Path(sys.executable)
    os.sched_setaffinity(0, cpus()[-command.cores :])  # of this thread alone, and the process inherits it
    # This checkout's rltrain comes first, whichever one is installed.
    path = os.pathsep.join(filter(None, [str(ROOT / "scripts"), str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, **command.variables}
    if not command.gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or start-up would include compiling Python source
    with tempfile.TemporaryFile("w+") as output:
        arguments = [each.replace("SEED", str(seed)).replace("FOLDER", f"{folder}/run") for each in command.arguments]
        start = time.monotonic()
        process = subprocess.Popen([python, *arguments], env=variables, cwd=folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        lines = output.read().splitlines()
    reports = [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]
    if process.returncode or not reports:
        fault = f"It exited with {process.returncode}" if process.returncode else "It ended without a measurement"
        raise MeasurementError("\n    ".join([f"{fault}:", *lines[-15:]]))
    result = reports[-1]
    result["reported_after"] = result.pop("clock") - start
    return result | {"seconds": seconds, "megabytes": usage.ru_maxrss * 1024 / 1e6}
