"""Writes and runs the two kinds of exported file."""

import io
import json
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rltrain.core.errors import InputError
from rltrain.export.module import ExportedPolicy

Run = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]  # from a file's inputs to its outputs

METADATA_KEY = "rltrain"
_OPSET = 18  # the oldest that torch writes, and so the one that most runtimes read
_TRACED_ROWS = 3  # torch would take a batch of 0 or 1 for a constant
_NOT_THE_USERS = (
    sysconfig.get_path("stdlib"),
    str(Path(torch.__file__).parents[1]),
    str(Path(__file__).parents[1]),
    "<",
)


class Format(NamedTuple):
    write: Callable[[ExportedPolicy, dict[str, Any]], bytes]
    load: Callable[[ExportedPolicy, bytes], Run]


def _write_pt2(module: ExportedPolicy, metadata: dict[str, Any]) -> bytes:
    program, file = _trace(module), io.BytesIO()
    with _explained("be saved by torch.export", "Use torch's own operations."):
        torch.export.save(program, file, extra_files={METADATA_KEY: json.dumps(metadata)})
    return file.getvalue()


def _load_pt2(module: ExportedPolicy, content: bytes) -> Run:
    with _explained("be loaded by torch.export", "Use torch's own operations."):
        loaded = torch.export.load(io.BytesIO(content)).module()

    @torch.no_grad()
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        returned = loaded(*module.arguments([torch.tensor(array) for array in inputs]))
        return [tensor.numpy() for tensor in module.results(returned)]

    return run


def _write_onnx(module: ExportedPolicy, metadata: dict[str, Any]) -> bytes:
    program = _trace(module)
    with _explained("be written as ONNX", "Try --format pt2, which has all of torch's operations."):
        converted = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
        assert converted is not None
        graph = converted.model.graph
        ports = dict(zip([*graph.inputs, *graph.outputs], module.inputs + module.outputs, strict=True))
        _name_ports(graph, {value: port.name for value, port in ports.items()})
        converted.rename_axes({graph.inputs[0].shape[0].value: "batch"})  # type: ignore[index, union-attr, dict-item]
        converted.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
        content: bytes = converted.model_proto.SerializeToString()
    return content


def _name_ports(graph: Any, names: dict[Any, str]) -> None:
    """ONNX has one set of names for all values, so an inner one must give way to a key such as ``linear``."""
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    taken = {value.name for value in inner} | set(names.values())
    for value in inner:
        if value.name in names.values():
            name = value.name
            while name in taken:
                name += "_"
            taken.add(name)
            value.name = name
    for value, name in names.items():
        value.name = name


def _load_onnx(module: ExportedPolicy, content: bytes) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1  # its errors are raised as well as logged
    with _explained("be run by onnxruntime", "Try --format pt2, which has all of torch's operations."):
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    names, outputs = [port.name for port in module.inputs], [port.name for port in module.outputs]
    return lambda inputs: session.run(outputs, dict(zip(names, inputs, strict=True)))


FORMATS = {"onnx": Format(_write_onnx, _load_onnx), "pt2": Format(_write_pt2, _load_pt2)}


def _trace(module: ExportedPolicy) -> torch.export.ExportedProgram:
    example = module.arguments([port.zeros(_TRACED_ROWS) for port in module.inputs])
    free = module.arguments([{0: torch.export.Dim("batch")}] * len(module.inputs))
    fix = (
        "A network or transform must be plain torch that takes any batch size: no numpy, .item(), len(tensor) or "
        "branch on a tensor's values. rltrain.load_policy runs the policy as it is."
    )
    with _explained("be traced by torch.export", fix):
        program = torch.export.export(module, example, dynamic_shapes=free)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # the paths of this machine have no place in a file that is passed on
    return program


@contextmanager
def _explained(failed_to: str, fix: str) -> Iterator[None]:
    """The exporters print, warn and log pages. The user gets nothing, or the cause of a failure and its place."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        raise InputError(f"The policy cannot {failed_to}{_cause(error)}\n{fix}") from error
    finally:
        logging.disable(disabled)


def _cause(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    while error.__cause__ is not None:
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    place = f" at {own[-1].filename}:{own[-1].lineno} ({own[-1].line})" if own else ""
    first_line = str(error).strip().partition("\n")[0]
    if first_line.startswith("Constraints violated"):  # the only one that is set
        return f"{place}: its code fixes the batch size."
    return f"{place}: {first_line[:300] or type(error).__name__}"
