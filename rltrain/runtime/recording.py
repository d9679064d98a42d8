"""Runs a function once, for real, and notes its ATen calls, how to undo them, and why a replay might be wrong."""

import gc
import math
import operator
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import TorchDispatchMode

from rltrain.runtime import _native
from rltrain.runtime.live import LiveFloat, LiveSettings
from rltrain.runtime.outward import rehearsing
from rltrain.runtime.trace import Call, Schema, Stream, Trace, flatten, instances_in, map_arguments, schema_of
from rltrain.runtime.uses import Uses
from rltrain.runtime.views import Buffer, View

aten = torch.ops.aten
_storage_identity = torch._C._storage_address  # type: ignore[attr-defined]

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, np.__file__, __file__))

# Ways to reach a tensor's values, or to rebind it, that never pass through ATen.
_UNSEEN: dict[Any, str] = {
    Tensor.tolist: "it reads a tensor's values with .tolist()",
    Tensor.numpy: "it hands a tensor to numpy",
    Tensor.__array__: "it hands a tensor to numpy",
    Tensor.__dlpack__: "it hands a tensor to another library",
    Tensor.__repr__: "it prints a tensor",
    Tensor.apply_: "it calls Python on each element of a tensor",
    Tensor.map_: "it calls Python on each element of a tensor",
    torch._pack_padded_sequence: "the shape of a packed sequence depends on a tensor's values",
    Tensor.data.__set__: "it assigns to a tensor's .data",  # type: ignore[attr-defined]
}
_READS_VALUE = "it reads a tensor's value, as .item() or a branch on a tensor does"
_UNSEEN |= dict.fromkeys((Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__), _READS_VALUE)
_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Recording:
    """One run of a function. It is never cut short, so it can stand as an ordinary call if it cannot be replayed."""

    def __init__(
        self, function: Callable[[], None], generators: Iterable[torch.Generator] = (), live: LiveSettings | None = None
    ) -> None:
        self.trace, self.function, self.live = Trace(), function, live or LiveSettings(())
        self.uses: Uses | None = None  # given one, it notes the Python code that runs, which is slow
        self.written: list[Tensor] = []  # the caller's memory that it writes to
        self.given_a_list_of_tensors = False  # the torch function that is running was
        self.obstacle: str | None = None  # the first reason that a replay could be wrong
        self.held_back = False  # an outward operation, without which it cannot stand as an ordinary call
        self.checking_indices = False  # inside one_hot, whose reads of values are harmless
        self._undo: list[Callable[[], Any]] = []
        self._buffers: dict[int, Buffer] = {}  # by the identity of the storage
        self._storages: dict[Buffer, StorageWeakRef] = {}  # these keep an identity from being reused
        self._generator_states: dict[Stream, Tensor] = {}
        self._blanks: dict[Buffer, Tensor] = {}  # the bytes of tensors that were made empty, as the calls left them
        self._where = source_of(function)
        for generator in (torch.default_generator, *generators):
            self._follow(Stream.of(generator))

    def run(self) -> None:
        noting = self.uses.noting() if self.uses else nullcontext()
        with rehearsing() as rehearsal, self.live.standing_in(), _FunctionMode(self), _DispatchMode(self), noting:
            self.function()
        self.held_back = rehearsal.held_back
        for stream in self._generator_states:
            self._follow(stream)
        written_at = {view.buffer: call.where for call in self.trace.calls for view in call.writes}
        self._check_temporaries_are_gone(written_at)
        self._check_buffers_are_apart(written_at)

    def undo(self) -> None:
        """Put tensors and generators back as they were before the run. It also takes back a replay."""
        with torch.no_grad():
            for action in reversed(self._undo):
                action()

    def flag(self, reason: str, where: str | None = None) -> None:
        self.obstacle = self.obstacle or f"{reason} ({where or _user_line() or self._where})"

    def on_undo(self, action: Callable[[], Any]) -> None:
        self._undo.append(action)

    def dispatch(self, op: Any, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one ATen call and note it."""
        inputs = instances_in([args, kwargs], Tensor)
        if op.namespace == "profiler" or not self._all_plain(inputs):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            self._note_literal(args[0])
            return op(*args, **kwargs)

        for tensor in inputs:
            self._meet(tensor, temporary=False)
        if op.is_view:
            return op(*args, **kwargs)
        self._require_no_unseen_writes(inputs)
        named = dict(zip(schema.arguments, args, strict=False)) | kwargs
        changed = instances_in([named.get(name) for name in schema.changed_arguments], Tensor)
        saved = [(x, *self._save(x)) for x in changed if not self._buffer(x).temporary]
        stream = Stream.of(named.get("generator") or torch.default_generator) if schema.is_random else None
        if stream:
            self._follow(stream)

        result = op(*args, **kwargs)

        if stream:
            self._generator_states[stream] = stream.generator.get_state()
        results = flatten(result)
        outputs = instances_in(results, Tensor)
        if not self._all_plain(outputs):
            return result
        new = [tensor for tensor in outputs if self._meet(tensor, temporary=True)]
        for tensor, view, storage in saved:
            if self._view(tensor) != view:
                self.flag("it changes the shape or memory of a tensor that outlives it")
                self.on_undo(partial(setattr, tensor, "data", view.on(storage)))
        if "inplace_view" in schema.tags or (outputs and not new and not changed):
            if new:
                self.flag("it points a tensor at a raw storage")
            return result  # only another view of the same memory
        if self._depends_on_values(op, schema, args, result):
            return result
        self._follow_blanks(new if schema.name in _EMPTY else [], changed)
        views = {id(tensor): self._view(tensor) for tensor in outputs + changed}
        self._note(op, args, kwargs, [views.get(id(x)) for x in results], [views[id(x)] for x in new + changed])
        return result

    def _note(self, op: Any, args: Any, kwargs: Any, results: list[View | None], writes: list[View]) -> None:
        args, kwargs = map_arguments([args, kwargs], self._describe)
        where = _user_line() or self._where
        self.trace.calls.append(Call(op, args, kwargs, results, writes, torch.is_grad_enabled(), where))

    def _describe(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._view(argument)
        if isinstance(argument, torch.Generator):
            return Stream.of(argument)
        is_nan = isinstance(argument, float) and math.isnan(argument)
        return math.nan if is_nan else argument  # one NaN object, so that equal recordings compare equal

    def _view(self, tensor: Tensor) -> View:
        offset = int(tensor.storage_offset())
        return View(self._buffer(tensor), tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def _buffer(self, tensor: Tensor) -> Buffer:
        return self._buffers[_storage_identity(tensor)]

    def _meet(self, tensor: Tensor, temporary: bool) -> bool:
        """Give the tensor's storage a buffer, and say whether it was new."""
        if _storage_identity(tensor) in self._buffers:
            return False
        storage = tensor.untyped_storage()
        buffer = Buffer(len(self._buffers), None if temporary else storage.data_ptr())
        self._buffers[storage._cdata], self._storages[buffer] = buffer, StorageWeakRef(storage)
        if not temporary:
            self.trace.tensors[buffer] = tensor
        return True

    def _save(self, tensor: Tensor) -> tuple[View, torch.UntypedStorage]:
        """Keep the values that are about to be overwritten, and say where they lie."""
        view, storage = self._view(tensor), tensor.untyped_storage()
        distinct = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.strides, strict=True)]
        alias = view.strided(distinct, view.strides).on(storage)
        self._keep(alias)
        return view, storage

    def _keep(self, alias: Tensor) -> None:
        self.written.append(alias)
        self.on_undo(partial(alias.copy_, alias.clone()))

    def _follow_blanks(self, empty: list[Tensor], changed: list[Tensor]) -> None:
        """TorchScript and extensions fill an empty tensor without ATen. All bits set, which is NaN, makes that show."""
        for tensor in empty:
            self._blanks[self._buffer(tensor)] = _bytes_of(tensor).fill_(255)
        for tensor in empty + changed:
            if (buffer := self._buffer(tensor)) in self._blanks:
                self._blanks[buffer] = _bytes_of(tensor).clone()

    def _require_no_unseen_writes(self, inputs: list[Tensor]) -> None:
        for tensor in inputs if self._blanks else ():
            left = self._blanks.get(self._buffer(tensor))
            if left is not None and not torch.equal(left, _bytes_of(tensor)):
                self.flag("it fills a tensor outside torch's operations, as TorchScript does for torch.tensor(...)")

    def _note_literal(self, tensor: Tensor) -> None:
        """torch.tensor(...) fills its memory outside ATen, so a replay copies the same bytes in."""
        storage = tensor.untyped_storage()
        if not storage.resizable():
            self.flag("it makes a tensor from a numpy array")
        elif self.given_a_list_of_tensors:
            self.flag("it reads tensors' values into a new tensor, where torch.stack would not")
        elif self._meet(tensor, temporary=True):
            view = self._view(tensor)
            content = bytes(_bytes_of(tensor).tolist())
            constant = View(Buffer(-1, content=content), view.dtype, view.shape, view.strides, view.offset)
            self._note(aten.clone.default, [constant], {}, [view], [view])

    def _follow(self, stream: Stream) -> None:
        """Check that nothing but the recorded draws has moved a generator."""
        state = stream.generator.get_state()
        if stream not in self._generator_states:
            self._generator_states[stream] = state
            self.on_undo(partial(stream.generator.set_state, state))
        elif not torch.equal(state, self._generator_states[stream]):
            self.flag("it seeds or sets a random generator")

    def _all_plain(self, tensors: list[Tensor]) -> bool:
        for x in tensors:
            dense = x.is_cpu and x.layout == torch.strided and not (x.is_nested or x.is_quantized)
            lazy = x.is_conj() or x.is_neg() or x._is_zerotensor()
            if not dense or lazy or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                self.flag("it uses a tensor that is not a plain, dense one on the CPU")
                return False
        return True

    def _depends_on_values(self, op: Any, schema: Schema, args: tuple[Any, ...], result: Any) -> bool:
        """Whether a call lets tensor values steer Python. Reads that only validate are no obstacle."""
        if op is aten._local_scalar_dense.default:
            last = self.trace.calls[-1] if self.trace.calls else None
            if result is True and last and last.name == "_is_all_true" and last.results == [self._view(args[0])]:
                self._note(aten._assert_async.default, args, {}, [], [])  # torch.distributions checks an argument
            elif not self.checking_indices:
                self.flag(_READS_VALUE)
        elif "data_dependent_output" in schema.tags:
            self.flag(f"it reads a tensor's values with {schema.name}")
        elif "dynamic_output_shape" in schema.tags and not _indexes_by_position(op, args):
            self.flag(f"the shape that {schema.name} returns depends on a tensor's values")
        else:
            return False
        return True

    def _check_temporaries_are_gone(self, written_at: dict[Buffer, str]) -> None:
        kept = [buffer for buffer, storage in self._storages.items() if buffer.temporary and not storage.expired()]
        if kept and not self.obstacle:
            gc.collect()  # perhaps only a reference cycle holds them
        for buffer in kept:
            if not self._storages[buffer].expired():
                self.flag("it keeps a new tensor where it could write into an old one", written_at.get(buffer))

    def _check_buffers_are_apart(self, written_at: dict[Buffer, str]) -> None:
        """The passes take different buffers to be different memory, which tensors from numpy need not be."""
        spans = sorted(
            (buffer.address or 0, x.untyped_storage().nbytes(), buffer) for buffer, x in self.trace.tensors.items()
        )
        for index, (start, size, low) in enumerate(spans):
            for address, _, high in spans[index + 1 :]:
                if address >= start + size:
                    break
                if where := written_at.get(low) or written_at.get(high):
                    self.flag("it writes to memory that two separately made tensors share", where)


class _DispatchMode(TorchDispatchMode):
    """Sees every ATen call, those of the backward pass included."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = schema_of(op)
        with torch._C.DisableTorchFunction():
            if schema.is_composite:  # under inference_mode, `linear` and its like arrive whole
                with self:
                    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
            # ATen calls none of the user's code, and Python is twice as slow while that is being noted.
            call = _native.call_untraced if op.namespace == "aten" else operator.call
            return call(self.recording.dispatch, op, schema, args, kwargs or {})


class _FunctionMode(TorchFunctionMode):
    """Sees the Python calls that the dispatch mode cannot."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs := kwargs or {}).values()]
        if function in _INDEXING and isinstance(args[1], tuple):
            given[1:2] = args[1]  # the tuple only separates the dimensions
        listed = flatten([each for each in given if isinstance(each, (list, tuple))])
        kinds = set(map(type, given + listed))
        if LiveFloat in kinds:
            args, kwargs = self.recording.live.with_cells(function, args, kwargs)
        if reason := _UNSEEN.get(function):
            self.recording.flag(reason)
            if function.__name__ == "__set__":
                self.recording.on_undo(partial(setattr, args[0], "data", args[0].data))
        elif any(issubclass(kind, np.ndarray) for kind in kinds):
            self.recording.flag("it makes a tensor from a numpy array")
        elif function in (torch.tensor_split, Tensor.tensor_split) and len(instances_in([args, kwargs], Tensor)) > 1:
            self.recording.flag("it splits a tensor at places that another tensor holds")
        elif function in _BACKWARD_PASSES:
            with self:  # stay on, for hooks and custom backward functions
                return redispatch_function(function, types, args, kwargs)
        elif function is torch.nn.functional.one_hot:
            # Given the number of classes, it reads values only to check them, and the scatter kernel does that too.
            self.recording.checking_indices = (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0
        self.recording.given_a_list_of_tensors = any(issubclass(kind, Tensor) for kind in set(map(type, listed)))
        try:
            return function(*args, **kwargs)
        finally:
            self.recording.checking_indices = self.recording.given_a_list_of_tensors = False


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _indexes_by_position(op: Any, args: tuple[Any, ...]) -> bool:
    return op is aten.index.Tensor and all(
        x.dtype not in (torch.bool, torch.uint8) for x in instances_in(args[1], Tensor)
    )


def _user_line() -> str | None:
    """The innermost line of the recorded function that is not in a library."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Recording.run.__code__:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def source_of(function: Any) -> str:
    """The file and line where a function is defined."""
    while inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
        function = inner
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(function).__name__
