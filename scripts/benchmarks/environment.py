"""The machine, and the two Python environments that are compared on it."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"
PEERS = {
    "stable-baselines3": "2.9.2",
    "sb3-contrib": "2.9.2",
    "sbx-rl": "0.28.0",
    "jax": "0.10.2",
    "jaxlib": "0.10.2",
    "flax": "0.12.8",
    "optax": "0.2.9",
    "torchrl": "0.15.0",
    "rejax": "0.1.3",
    "gymnax": "0.0.9",
    "rltools": "2.2.1",
    "mkl": "2026.2.2",  # RLtools' BLAS
    "mkl-include": "2026.2.2",
    "d3rlpy": "2.8.0",
    "vmas": "1.5.1",
    "opencv-python-headless": "5.1.0.95",  # for SB3's Atari wrappers
}
# BenchMARL needs an older TorchRL than the other rows, so these go into a folder of their own, without dependencies.
BENCHMARL = {"benchmarl": "1.5.2", "torchrl": "0.11.1", "tensordict": "0.11.0"}
SHARED = ("torch", "tensordict", "numpy", "gymnasium", "mujoco", "ale-py")  # the peers get rltrain's versions
_LIST_VERSIONS = """
import importlib.metadata, json
found = reversed(list(importlib.metadata.distributions()))  # so that the first on the path wins
print(json.dumps({str(each.name).lower().replace("_", "-"): each.version for each in found}))
"""


def install_peers() -> None:
    shared = [f"{name}=={version(name).partition('+')[0]}" for name in SHARED]
    wanted = [*shared, "gymnasium[mujoco]", *_pins(PEERS), "hydra-core", "importlib-metadata", "orjson"]
    folder = PEERS_PYTHON.parents[1]
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_text().split() == wanted + _pins(BENCHMARL):
        return
    print(f"Installing the peers into {folder.name} ...", flush=True)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    for requirements in (wanted[:1], wanted):  # torch first, or a peer's range could bring in another build
        subprocess.run([PEERS_PYTHON, "-m", "pip", "install", "--quiet", *requirements], check=True)
    theirs = _versions(PEERS_PYTHON)["torch"]
    if theirs != version("torch"):
        sys.exit(f"The peers got torch {theirs}. Install {version('torch')} into {folder.name}, and run this again.")
    subprocess.run([PEERS_PYTHON, "-P", "-W", "ignore", Path(__file__).with_name("rebuild_torchrl.py")], check=True)
    apart = ["--no-deps", "--upgrade", "--target", folder / "benchmarl", *_pins(BENCHMARL)]
    subprocess.run([PEERS_PYTHON, "-m", "pip", "install", "--quiet", *apart], check=True)
    stamp.write_text("\n".join(wanted + _pins(BENCHMARL)))


def cpus() -> list[int]:
    """One logical CPU of each core that this process may use, so that two of them never share a core."""
    cores = {}
    for number in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else number, number)
    return list(cores.values())


def vector_instructions() -> str:
    flags = _cpu_info("flags").split()
    return "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else platform.machine()


def cpu() -> str:
    return f"{_cpu_info('model name')}, {vector_instructions()}, {len(cpus())} cores"


@cache
def gpu() -> str:
    """Its name, if torch sees one. Another process asks, since a child's peak memory starts at this one's."""
    if version("torch").endswith("+cpu"):
        return ""
    return _output(sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())")


def describe(peers_python: Path | None = None) -> dict[str, str]:
    """Without ``peers_python``, the peers are those that ``install_peers`` gives."""
    ours = _versions(sys.executable)
    theirs = _versions(peers_python) if peers_python else ours | PEERS
    differing = [name for name in SHARED if theirs.get(name) != ours.get(name)]
    return {
        "CPU": cpu(),
        **({"GPU": gpu()} if gpu() else {}),
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Every side": _listed(SHARED, ours),
        "Peers": _listed([*PEERS, *differing], theirs),
    }


def commit() -> str:
    return (shutil.which("git") and _output("git", "-C", ROOT, "rev-parse", "--short", "HEAD")) or "unknown"


def _pins(versions: dict[str, str]) -> list[str]:
    return [f"{name}=={pinned}" for name, pinned in versions.items()]


def _versions(python: Path | str) -> dict[str, str]:
    return json.loads(_output(python, "-c", _LIST_VERSIONS))


def _listed(names: Iterable[str], versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {versions[name]}" for name in names if name in versions)


def _cpu_info(key: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "unknown")


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()
