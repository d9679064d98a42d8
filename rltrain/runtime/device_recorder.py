"""The recorder, for a step whose tensors are on an accelerator."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from rltrain.runtime.recording import Recording
from rltrain.runtime.views import View


class DeviceRecording(Recording):
    """Nothing on the host may take part: a captured graph would keep the value that it had at the time."""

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

    def _save(self, tensor: Tensor) -> tuple[View, torch.UntypedStorage]:
        view, storage = self._view(tensor), tensor.untyped_storage()
        distinct = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.strides, strict=True)]
        alias = tensor.detach().as_strided(distinct, view.strides)
        self.on_undo(partial(alias.copy_, alias.clone()))
        return view, storage
