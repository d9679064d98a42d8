"""The slow part of starting: importing torch and what stands on it."""

import gc
import importlib
from functools import cache

_COMPILER_HINTS = ("allow_in_graph", "assume_constant_result")


@cache
def import_libraries() -> None:
    """Import them out of sight of the garbage collector, which would scan all their objects again and again."""
    gc.disable()
    try:
        _import_tensordict_without_the_compiler()
        importlib.import_module("rltrain.runs.run")
        gc.freeze()
    finally:
        gc.enable()


def _import_tensordict_without_the_compiler() -> None:
    """tensordict marks four of its helpers for ``torch.compile``, and the first mark imports the whole compiler.

    That takes as long as importing torch, and no runtime compiles a TensorDict, so the marks are left off.
    """
    compiler = importlib.import_module("torch.compiler")
    hints = {name: getattr(compiler, name) for name in _COMPILER_HINTS}
    vars(compiler).update(dict.fromkeys(hints, lambda function: function))
    try:
        importlib.import_module("tensordict")
    finally:
        vars(compiler).update(hints)
