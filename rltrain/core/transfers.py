"""Moves batches between the host and a device."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rltrain.core.tree import leaves, map_leaves

K = TypeVar("K")

_WITH_FLOAT64 = ("cpu", "cuda")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` on ``device``. CUDA is not waited for, and yet the original may be refilled at once."""
    if device.type == "cuda" and tensor.is_cpu:
        return _pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)
    return _moved(tensor, device)


def upload_into(target: Tensor, tensor: Tensor) -> None:
    """Like ``upload``, into memory that is on the device already."""
    if target.is_cuda:
        target.copy_(_pinned_like(tensor).copy_(tensor), non_blocking=True)
    else:
        target.copy_(tensor.to(target.dtype))


def to_numpy(tensor: Tensor) -> np.ndarray:
    """From any device. bfloat16 is widened, since numpy has no such type."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def to_host(tensors: dict[K, Tensor]) -> dict[K, Tensor]:
    """Tensors of one device, in a single transfer, since each waits for the device."""
    widest_first = sorted(tensors, key=lambda key: -tensors[key].element_size())  # so each is aligned in the block
    parts = [tensors[key].detach().reshape(-1).contiguous().view(torch.uint8) for key in widest_first]
    arrived = dict(zip(widest_first, torch.cat(parts).cpu().split(list(map(len, parts))), strict=True))
    return {key: arrived[key].view(like.dtype).reshape(like.shape) for key, like in tensors.items()}


def widened(tensor: Tensor) -> Tensor:
    """In the most precise type that its device has, for sums."""
    return tensor.double() if tensor.device.type in _WITH_FLOAT64 else tensor.float()


def as_array(value: Any) -> np.ndarray:
    """``np.asarray`` for what an env returns, which may hold tensors that need grad."""
    try:
        return np.asarray(value)
    except RuntimeError:
        with torch.no_grad():
            return np.asarray(value)


class Mirror:
    """A tree of host tensors, and ``tensors`` that stand for them in a step. On the CPU they are the same ones."""

    def __init__(self, host: Any, device: torch.device) -> None:
        self.tensors = map_leaves(lambda tensor: _moved(tensor, device), host)
        pairs = zip(leaves(host), leaves(self.tensors), strict=True)
        self._pairs = [(original, twin) for (_, original), (_, twin) in pairs if twin is not original]

    def upload(self) -> None:
        for original, twin in self._pairs:
            upload_into(twin, original)

    def download(self) -> None:
        """Waits for the device."""
        for original, twin in self._pairs:
            original.copy_(_pinned_like(twin).copy_(twin) if twin.is_cuda else twin.cpu())


def between(inputs: Mirror, step: Callable[[], None], outputs: Mirror) -> Callable[[], None]:
    """``step``, reading from the host and writing to it."""

    def run() -> None:
        inputs.upload()
        step()
        outputs.download()

    return run if inputs._pairs or outputs._pairs else step


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    narrow = tensor.dtype == torch.float64 and device.type not in _WITH_FLOAT64
    return (tensor.float() if narrow else tensor).to(device)


def _pinned_like(tensor: Tensor) -> Tensor:
    """A new block each time: torch's pinned allocator hands one out again only after the copies from it are done."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
