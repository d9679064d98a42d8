"""The machine, and the two Python environments that are compared on it."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"
PEERS = {
    "stable-baselines3": "2.9.2",
    "sbx-rl": "0.28.0",
    "jax": "0.10.2",
    "jaxlib": "0.10.2",
    "flax": "0.12.8",
    "optax": "0.2.9",
    "torchrl": "0.15.0",
    "rejax": "0.1.3",
    "gymnax": "0.0.9",
}
SHARED = ("torch", "tensordict", "numpy", "gymnasium", "mujoco")  # the peers get rltrain's own versions of these


def install_peers() -> None:
    shared = [f"{name}=={version(name).partition('+')[0]}" for name in SHARED]
    wanted = [*shared, "gymnasium[mujoco]", *(f"{name}=={pinned}" for name, pinned in PEERS.items())]
    folder = PEERS_PYTHON.parents[1]
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_text().split() == wanted:
        return
    print(f"Installing the peers into {folder.name} ...", flush=True)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    for requirements in (wanted[:1], wanted):  # torch first, or a peer's range could bring in another build
        subprocess.run([PEERS_PYTHON, "-m", "pip", "install", "--quiet", *requirements], check=True)
    theirs = _output(PEERS_PYTHON, "-c", "from importlib.metadata import version; print(version('torch'))")
    if theirs != version("torch"):
        sys.exit(f"The peers got torch {theirs}. Install {version('torch')} into {folder.name}, and run this again.")
    subprocess.run([PEERS_PYTHON, "-P", "-W", "ignore", Path(__file__).with_name("rebuild_torchrl.py")], check=True)
    stamp.write_text("\n".join(wanted))


def cpus() -> list[int]:
    """One logical CPU of each core that this process may use, so that two of them never share a core."""
    cores = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else cpu, cpu)
    return list(cores.values())


def vector_instructions() -> str:
    flags = _cpu_info("flags").split()
    return "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else platform.machine()


def describe() -> dict[str, str]:
    return {
        "CPU": f"{_cpu_info('model name')}, {vector_instructions()}, {len(cpus())} cores",
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Every side": ", ".join(f"{name} {version(name)}" for name in SHARED),
        "Peers": ", ".join(f"{name} {pinned}" for name, pinned in PEERS.items()),
    }


def commit() -> str:
    return _output("git", "-C", ROOT, "rev-parse", "--short", "HEAD") or "unknown"


def _cpu_info(key: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "unknown")


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()
