"""The hardware of a run: its device, CPUs and memory."""

import operator
import os
import re
from functools import cache, partial

import torch

from rltrain.core import cgroups
from rltrain.core.errors import InputError, suggest

_cpu_limit: int | None = None
_memory_shares = 1
_cpu_quotas = cache(cgroups.cpu_limits)  # the CPUs are counted all through a run


def resolve_device(name: str) -> torch.device:
    """An accelerator gets its ordinal, so that it compares equal to the device of the tensors on it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:[0-9]{1,9})?", name):
        raise InputError(f"device={name} is not a device. {suggest(name, ['auto', 'cpu', 'cuda', 'cuda:0', 'mps'])}")
    if name == "cpu":
        return torch.device("cpu")
    kind, _, ordinal = name.partition(":")
    backend = getattr(torch.backends, kind)
    count = getattr(torch, kind).device_count() if getattr(torch, kind).is_available() else 0
    if int(ordinal or 0) >= count:
        if count:
            raise InputError(f"device={name}: torch sees only {', '.join(f'{kind}:{n}' for n in range(count))}.")
        why = "" if backend.is_built() else f", since torch {torch.__version__} was built without {kind.upper()}"
        raise InputError(f"device={name}: torch sees no such device on this machine{why}. Use device=cpu.")
    return torch.device(kind, torch.cuda.current_device() if name == "cuda" else int(ordinal or 0))


def use_gpu(ordinal: int) -> None:
    """Make a plain "cuda" mean that GPU, from the first use of CUDA on. Starting CUDA now would take memory there."""
    getattr(torch.cuda, "_lazy_call", operator.call)(partial(torch.cuda.set_device, ordinal))


def take_turn_of_gpus(seat: int) -> None:
    """For one of several runs on this machine, which are numbered from 0."""
    if seat and (count := torch.cuda.device_count()):
        use_gpu(seat % count)


def gpu_in_use() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def device_of(module: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


def free_memory(device: torch.device) -> int:
    """The bytes that are free on an accelerator, or 0 where it has no memory of its own."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has instructions for products in bfloat16."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def allowed_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, _cpu_limit or count, *_cpu_quotas())


def limit_cpus(count: int) -> None:
    """For a process that shares the machine. It is not pinned, so the system is still free to place it."""
    global _cpu_limit
    _cpu_limit = count


def share_memory(count: int) -> None:
    """For one of ``count`` processes on this machine that all need as much."""
    global _memory_shares
    _memory_shares = count


def memory_limit() -> int:
    """The bytes of memory that this process may use: the machine's, or its container's or job's if less."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *cgroups.memory_limits()]) // _memory_shares


def require_memory(needed: int, setting: str, fix: str) -> None:
    if needed > (limit := memory_limit()):
        has = f"{limit / 1e9:,.1f} GB" + f" for each of its {_memory_shares} ranks" * (_memory_shares > 1)
        raise InputError(f"{setting} needs {needed / 1e9:,.1f} GB of memory, and this machine has {has}. {fix}")
