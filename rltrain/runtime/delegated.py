"""A step under the native runtime's guards, whose replay is left to torch's compiler or to a CUDA graph."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from rltrain.core.errors import InputError
from rltrain.runtime.device_recorder import DeviceRecording
from rltrain.runtime.native import NativeStep
from rltrain.runtime.recording import Recording
from rltrain.runtime.trace import Trace

log = logging.getLogger("rltrain")


@dataclass
class Replay:
    """What the guards need of a ``Program``."""

    trace: Trace  # it keeps alive the tensors whose addresses ``run`` holds
    run: Callable[[], object]
    work: int = 0  # unknown, so checks are as rare as for the smallest step


class DelegatedStep(NativeStep):
    def __init__(
        self, function: Callable[[], None], name: str, watch: Iterable[object], strict: bool, device: torch.device
    ) -> None:
        super().__init__(function, name, watch, strict)
        self._device = torch.empty(0, device=device).device  # with its ordinal

    def _prepare(self) -> Callable[[], object]:
        """Something with the function's effect. Making it has none, even if it raises."""
        raise NotImplementedError

    def _recording(self, generators: Iterable[torch.Generator] = ()) -> Recording:
        if self._device.type == "cpu":
            return Recording(self._function, generators)
        return DeviceRecording(self._function, generators, self._device)

    def _build(self, trace: Trace) -> Any:
        try:
            return Replay(trace, self._prepare())
        except Exception as error:  # the function has just run, so the fault is not its own
            reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if self._strict:
                message = f"runtime={self.runtime} cannot replay {self.name}: {reason}. Set runtime=auto."
                raise InputError(message) from error
        log.warning("Running %s eagerly, which is slower: %s.", self.name, reason)
        self.eager = True
        self._function()
        return None
