"""The one wrapper that runs a hot step by any runtime."""

import importlib
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TYPE_CHECKING, cast

import torch

from rltrain.core.console import log
from rltrain.core.errors import InputError, suggest
from rltrain.runtime import fused, self_check

if TYPE_CHECKING:
    from rltrain.runtime.cudagraph import GraphStep
    from rltrain.runtime.native import NativeStep

Step = Callable[[], None]
"""A function without arguments that reads and writes tensors in place."""

NAMES = ("auto", "eager", "native", "compile", "cudagraph")

_AUTOMATIC = {"cpu": "native", "cuda": "cudagraph"}
_CPU, _CUDA = {"cpu": "the CPU"}, {"cuda": "CUDA"}
_DEVICES = {"native": _CPU, "cudagraph": _CUDA, "compile": _CPU | _CUDA}

_HOW_TO_BUILD = "Install a C compiler (GCC or Clang), then in your clone of rltrain run: pip install ."


class Runtime:
    """Turns functions into steps that run by the chosen means.

    `eager` calls the function. The others record it, and refuse a function that they cannot replay: `native` replays
    it in C, `cudagraph` as a CUDA graph, and `compile` as code from torch's compiler. `auto` is native on a CPU and
    cudagraph on CUDA wherever that works, and eager elsewhere.
    """

    def __init__(self, name: str = "auto", device: torch.device | str = "cpu") -> None:
        if name not in NAMES:
            raise InputError(f"Unknown runtime '{name}'. {suggest(name, NAMES)}")
        self.requested, self.device = name, torch.device(device)
        self._means = _AUTOMATIC.get(self.device.type, "eager") if name == "auto" else name
        if name in _DEVICES and self.device.type not in _DEVICES[name]:
            places = " and ".join(_DEVICES[name].values())
            raise InputError(f"runtime={name} runs on {places} only, and the device is {device}. Set runtime=auto.")
        if self._means != "eager" and not _has_extension():  # every replay's guards are in it
            if name != "auto":
                raise InputError(f"runtime={name} needs rltrain's C extension, which is not built. {_HOW_TO_BUILD}")
            _warn_once(f"rltrain's C extension is not built, so it runs eagerly, several times slower. {_HOW_TO_BUILD}")
            self._means = "eager"
        if fault := fused.FAULT or (self._means != "eager" and self_check.find_fault()):
            if name not in ("auto", "eager"):
                raise InputError(f"runtime={name} cannot run: {_what_has_changed(fault)}, or set runtime=auto.")
            _warn_once(f"rltrain runs eagerly, several times slower: {_what_has_changed(fault)}.")
            self._means = "eager"
        self._steps: list[NativeStep] = []

    @property
    def name(self) -> str:
        """What really ran, which is "eager" if the runtime or any of its steps fell back."""
        return "eager" if any(step.eager for step in self._steps) else self._means

    def step(self, function: Step, *, name: str, watch: Iterable[object] = ()) -> Step:
        """Wrap a function of fixed shapes that reads and writes tensors in place, on this runtime's device.

        A change to anything that can be reached from `watch` takes effect on the next call. Messages use `name`.
        """
        if self._means == "eager":
            return function
        self._steps.append(self._step_class()(function, name, watch, self.requested != "auto"))
        return self._steps[-1].run

    def repeated(self, function: Step, *, name: str, watch: Iterable[object] = ()) -> Callable[[int], None]:
        """Like `step`, but what it returns takes a count, and has the effect of calling the function that many times.

        The native runtime makes all the passes in C if it leaves no operation to torch.
        The results do not depend on how the passes are split among calls.
        """
        if self._means == "eager":
            return partial(_call_repeatedly, function)
        self.step(function, name=name, watch=watch)
        return self._steps[-1].repeat

    def replays(self, step: Callable[..., None]) -> bool:
        """Whether a step that this runtime has made is replayed. One that has fallen back to eager is not."""
        return any(step in (each.run, each.repeat) and not each.eager for each in self._steps)

    def eager_step(self, function: Step, *, name: str, obstacle: str) -> Step:
        """For a function that is known to be beyond a replay: it is reported or refused as any other such step is."""
        if self._means != "eager" and not any(step.eager and step.name == name for step in self._steps):
            self.step(function, name=name)
            self._steps[-1].give_up(obstacle)
        return function

    def on_host(self) -> "Runtime":
        """The runtime for those steps of the run that stay on the CPU."""
        return self if self.device.type == "cpu" else Runtime("eager" if self._means == "eager" else "auto")

    def release_graphs(self) -> None:
        """NCCL cannot shut down while a CUDA graph holds one of its operations. A later call captures again."""
        for step in self._steps if self._means == "cudagraph" else ():
            cast("GraphStep", step).release()

    def left_to_torch(self) -> dict[str, list[str]]:
        """For each step that is being replayed natively, the ATen operations in it that have no kernel, in order."""
        operations: dict[str, list[str]] = {}
        for step in self._steps:
            if step.program and self._means == "native":
                operations.setdefault(step.name, []).extend(step.program.left_to_torch)
        return operations

    def _step_class(self) -> Callable[..., "NativeStep"]:
        """Imported late: all need the extension, and the compiler takes seconds to import."""
        if self._means == "compile":
            from rltrain.runtime.compiled import CompiledStep

            return partial(CompiledStep, device=self.device)
        if self._means == "cudagraph":
            from rltrain.runtime.cudagraph import GraphStep

            return partial(GraphStep, device=self.device)
        from rltrain.runtime.native import NativeStep

        return NativeStep


def _call_repeatedly(function: Step, count: int) -> None:
    for _ in range(count):
        function()


def _has_extension() -> bool:
    try:
        importlib.import_module("rltrain.runtime._native")
    except ImportError:
        return False
    return True


def _what_has_changed(fault: Exception) -> str:
    cause = str(fault).strip().partition("\n")[0].rstrip(".") or type(fault).__name__
    return f"private calls of torch {torch.__version__} have changed ({cause}). Install the torch of constraints.txt"


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
