"""Runs samples from torch's own databases of operators and modules under ``runtime=auto``, and compares with eager.

The tests take a few. ``scripts/differential`` takes all of them.
"""

import argparse
import copy
import logging.handlers
import random
import re
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from itertools import islice

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from rltrain.runtime import Runtime

_CALLS = 4  # the first two record, and the others only replay
_MOST_SAMPLES = 200
# Their results are whatever was in the memory.
_UNDEFINED = ("empty", "resize_", "resize_as_", "as_strided")

# The database seeds its random operators at each call, which would make every such step eager.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def cases(seed, samples, dtype=torch.float32):
    """By name, a function that gives ``samples`` cases: a module or function, and its arguments."""

    def some(inputs):
        torch.manual_seed(seed)
        found = list(islice(inputs(), _MOST_SAMPLES))
        return random.Random(seed).sample(found, min(samples, len(found)))

    def of_operator(op):
        gradients = op.supports_autograd and dtype.is_floating_point
        for each in some(lambda: op.sample_inputs("cpu", dtype, requires_grad=gradients)):
            yield op.op, [each.input, *each.args], each.kwargs

    def of_module(info, training):
        settings = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
        for each in some(lambda: info.module_inputs_func(info, **settings)):
            module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
            yield module.train(training), each.forward_input.args, each.forward_input.kwargs

    usable = [op for op in common_methods_invocations.op_db if op.supports_dtype(dtype, "cpu")]
    operators = {op.full_name: op for op in usable if not any(word in op.name for word in _UNDEFINED)}
    modules = {f"{info.name}-{mode}": (info, mode == "train") for info in module_db for mode in ("train", "eval")}
    return (
        {name: lambda op=op: of_operator(op) for name, op in operators.items()},
        {name: lambda given=given: of_module(*given) for name, given in modules.items() if dtype.is_floating_point},
    )


def compare(function, args, kwargs):
    """Raises if the runtimes differ. Returns why the step ran eagerly, or None, or False if torch cannot run it."""
    with warnings.catch_warnings(action="ignore"), _messages() as messages:
        try:
            expected = _play("eager", function, args, kwargs)
        except Exception:
            return False
        found = _play("auto", function, args, kwargs)
    for ours, theirs in zip(found, expected, strict=True):
        finite = theirs[theirs.isfinite()] if theirs.is_floating_point() else torch.zeros(0)
        scale = max([1.0, *finite.abs().flatten().topk(min(1, finite.numel())).values.tolist()])
        tolerance = {"rtol": 1e-3, "atol": 1e-4 * scale} if theirs.is_floating_point() or theirs.is_complex() else {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
    # Going eager for this reason would hide a wrong kernel.
    assert not any("other results" in message for message in messages), messages
    return messages[0] if messages else None


def _play(runtime, function, args, kwargs):
    """The results and gradients of several calls. The inputs change before those that only replay."""
    torch.manual_seed(0)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (args, kwargs)
    )
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    watched = [function := copy.deepcopy(function)] if isinstance(function, torch.nn.Module) else []

    def results():
        outputs = [x for x in tree_leaves(function(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        sources = [x for x in (*inputs, *(x for each in watched for x in each.parameters())) if x.requires_grad]
        losses = [(x * x).sum() for x in outputs if x.requires_grad and x.is_floating_point()]
        gradients = torch.autograd.grad(losses, sources, allow_unused=True) if losses and sources else ()
        return [x.detach().to_dense() for x in (*outputs, *gradients) if x is not None]

    def step():
        for out, result in zip(outs, results(), strict=True):
            out.copy_(result)

    outs, seen = [torch.zeros(x.shape, dtype=x.dtype) for x in results()], []
    step = Runtime(runtime).repeated(step, name="it", watch=watched)
    for call in range(_CALLS):
        for x in inputs if call >= 2 else ():
            if x.is_floating_point():
                x.detach().mul_(0.9)  # which keeps it within most domains
        step(1)
        seen += [x.clone() for x in (*outs, *(x for each in watched for x in each.buffers()))]
    return seen


@contextmanager
def _messages():
    handler, log = logging.handlers.BufferingHandler(100), logging.getLogger("rltrain")
    log.addHandler(handler)
    try:
        yield (messages := [])
    finally:
        messages += [record.getMessage() for record in handler.buffer]
        log.removeHandler(handler)


def main():
    parser = argparse.ArgumentParser("scripts/differential", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=3, help="for each operator and module (default: 3)")
    parser.add_argument("--only", default="", help="a part of the names to run, or a regular expression")
    parser.add_argument("--dtype", default="float32", help="of the samples (default: float32)")
    options, counts = parser.parse_args(), Counter()
    dtype = getattr(torch, options.dtype)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name, make in (each for kind in cases(options.seed, options.samples, dtype) for each in kind.items()):
        for case in make() if re.search(options.only, name) else ():
            try:
                reason = compare(*case)
            except Exception as error:
                print(f"DIFFERS {name}: {error!r:.500}")
                counts["differ"] += 1
            else:
                counts["not runnable" if reason is False else "eager" if reason else "native"] += 1
                if reason:
                    print(f"eager {name}: {reason}")
    print(dict(counts))
    sys.exit(counts["differ"] > 0)


if __name__ == "__main__":
    main()
