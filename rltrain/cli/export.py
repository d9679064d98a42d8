"""``rltrain export``: write a saved policy as one file that runs without rltrain."""

import argparse
import importlib.metadata
import logging
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rltrain.core.errors import InputError, import_extra
from rltrain.core.files import require_writable, write_output
from rltrain.core.startup import import_libraries
from rltrain.runs.folder import in_launch_dir, read_config

log = logging.getLogger("rltrain")

_FORMATS = ("onnx", "pt2")
_LOOKS_LARGE = 1e-3


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rltrain export",
        description="Write a saved policy as one file, from a batch of the env's observations to its actions.",
    )
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--format", choices=_FORMATS, help="pt2 is torch.export's (default: FILE's suffix, or onnx)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: RUN/policy.onnx or RUN/policy.pt2")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last", help="which policy (default: last)")
    options = parser.parse_args(arguments)
    run = options.run.resolve()
    config, kind = read_config(run), _choose_format(options.format, options.output)
    output = (options.output or options.run / f"policy.{kind}").expanduser()
    _check_output(output, kind)
    if kind == "onnx":
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "export")
    import_libraries()  # only now, since --help and a mistyped argument need not wait for torch
    with redirect_stdout(sys.stderr), in_launch_dir(config):  # whatever an env prints is no part of the result
        content, lines = _export(run, config, options.checkpoint, kind)
    write_output(output, content)
    log.info("\n".join([f"Wrote {output} ({len(content) / 1000:,.0f} kB, {options.checkpoint} checkpoint)", *lines]))


def _choose_format(given: str | None, output: Path | None) -> str:
    if output is None:
        return given or "onnx"
    if (suffix := _suffix(output)) not in _FORMATS:
        if given is None:
            raise InputError(f"--output {output} names no format. Give a file that ends in .onnx or .pt2.")
        return given
    if given not in (None, suffix):
        raise InputError(f"--format {given} does not fit --output {output}. End the name in .{given}.")
    return suffix


def _suffix(file: Path) -> str:
    return file.suffix.lower().removeprefix(".")


def _check_output(output: Path, kind: str) -> None:
    require_writable(output, "--output")
    if os.path.lexists(output) and _suffix(output) != kind:
        raise InputError(f"{output} exists, and only a .{kind} file is replaced. Choose another --output.")


def _export(run: Path, config: dict[str, Any], checkpoint: Any, kind: str) -> tuple[bytes, list[str]]:
    """The file's content, once it has passed the check, and what the user should know about it."""
    import torch

    from rltrain.export import check
    from rltrain.export.formats import FORMATS
    from rltrain.export.module import ExportedPolicy
    from rltrain.export.outside import outside_the_file
    from rltrain.runs.policy import read_policy, require_unchanged_spaces, saved_envs

    torch.set_num_threads(1)  # the batches are too small to share
    policy, spaces = read_policy(run, config, checkpoint)
    envs = saved_envs(config)
    require_unchanged_spaces(envs, spaces)
    module = ExportedPolicy(policy, spaces).eval().requires_grad_(False)
    metadata = {
        "version": importlib.metadata.version("rltrain"),
        "env": envs.id,
        "checkpoint": checkpoint,
        "inputs": [port.to_data() for port in module.inputs],
        "outputs": [port.to_data() for port in module.outputs],
        **outside_the_file(spaces, envs.transforms, config),
    }
    content = FORMATS[kind].write(module, metadata)
    play, obs = FORMATS[kind].load(module, content), check.real_observations(policy, envs, config["seed"])
    agreement = check.compare(play, module, policy, spaces, obs)
    lines = [
        *_describe(metadata),
        f"Largest difference from the policy's actions: {agreement.largest_difference:.3g}, over {check.OBSERVATIONS} "
        f"observations of {envs.id} in batches of {', '.join(map(str, check.BATCH_SIZES))}",
    ]
    if agreement.close_calls:
        lines.append(f"On {agreement.close_calls} of them rounding alone changes the policy's action, as at a tie.")
    elif agreement.largest_difference > _LOOKS_LARGE:
        lines.append("That is rounding: it is small beside the action's bounds.")
    return content, lines


def _describe(metadata: dict[str, Any]) -> list[str]:
    lines = [
        f"{title} {port['name']}: {port['dtype']} [{', '.join(map(str, port['shape']))}]"
        for title, key in (("Input ", "inputs"), ("Output", "outputs"))
        for port in metadata[key]
    ]
    raw = f" of shape {metadata['raw_shape']}" if metadata["raw_shape"] else ""
    outside = [
        f"Outside the file, for you to apply to {target}: {', '.join(map(_as_call, metadata[key]))}"
        for target, key in (("the env", "env_changes"), (f"each observation{raw}", "preprocessing"))
        if metadata[key]
    ]
    return lines + (outside or ["No preprocessing stays outside the file."])


def _as_call(step: dict[str, Any]) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in step["settings"].items() if value is not None)
    return step["name"] + (f"({settings})" if settings else "")
