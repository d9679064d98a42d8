"""A step under the native runtime's guards, whose replay is left to torch's compiler or to a CUDA graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.runtime.live import LiveSettings
from rltrain.runtime.native import NativeStep
from rltrain.runtime.recording import Recording
from rltrain.runtime.trace import Trace
from rltrain.runtime.views import View


@dataclass
class DelegatedProgram:
    """What the guards need of a ``Program``."""

    trace: Trace  # it keeps alive the tensors whose addresses ``run`` holds
    run: Callable[[], object]
    work: int = 0  # unknown, so checks are as rare as for the smallest step

    def repeat(self, count: int) -> None:
        for _ in range(count):
            self.run()


class DelegatedStep(NativeStep):
    def __init__(
        self, function: Callable[[], None], name: str, watch: Iterable[object], strict: bool, device: torch.device
    ) -> None:
        super().__init__(function, name, watch, strict)
        self._device = torch.empty(0, device=device).device  # with its ordinal
        self._live = LiveSettings(self._watched, self._device)

    def _prepare(self) -> Callable[[], object]:
        """Something with the function's effect, under ``_live.standing_in``. Making it has none, even if it raises."""
        raise NotImplementedError

    def _recording(self, generators: Iterable[torch.Generator] = ()) -> Recording:
        if self._device.type == "cpu":
            recording = Recording(self._function, generators)
        else:
            recording = DeviceRecording(self._function, generators, self._device)
        recording.live = self._live
        return recording

    def _replay_agrees(self, recording: Recording, expected: list[Tensor]) -> bool:
        """A graph has captured any outward operation, which so cannot be left undone for a trial."""
        return recording.held_back or super()._replay_agrees(recording, expected)

    def _build(self, trace: Trace) -> Any:
        try:
            return DelegatedProgram(trace, self._prepare())
        except Exception as error:  # the function has just run, so the fault is not its own
            reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            if self._strict:
                message = f"runtime={self.runtime} cannot replay {self.name}: {reason}. Set runtime=auto."
                raise InputError(message) from error
        log.warning("Running %s eagerly, which is slower: %s.", self.name, reason)
        self.eager = True
        self._function()
        return None


class DeviceRecording(Recording):
    """On an accelerator, nothing on the host may take part: a captured graph would keep the value of that time."""

    def __init__(
        self, function: Callable[[], None], generators: Iterable[torch.Generator], device: torch.device
    ) -> None:
        super().__init__(function, generators)
        self._device = device
        if device.type == "cuda":
            self.on_undo(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device))

    def _all_plain(self, tensors: list[Tensor]) -> bool:
        for x in tensors:
            dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized or x._is_zerotensor())
            if not dense or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                self.flag("it uses a tensor that is not a plain, dense one")
                return False
            if x.device != self._device:  # still followed, so that what it writes can be undone
                self.flag(f"it uses a tensor on {x.device}, and the run is on {self._device}")
        return True

    def _note_literal(self, tensor: Tensor) -> None:
        self.flag("it copies numbers from the host, as torch.tensor(...) does, where a buffer would hold them")

    def _follow_blanks(self, empty: list[Tensor], changed: list[Tensor]) -> None:
        """Code on the host cannot write to a device's memory unseen."""

    def _save(self, tensor: Tensor) -> tuple[View, torch.UntypedStorage]:
        view, storage = self._view(tensor), tensor.untyped_storage()
        distinct = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.strides, strict=True)]
        alias = tensor.detach().as_strided(distinct, view.strides)
        self._keep(alias)
        return view, storage
