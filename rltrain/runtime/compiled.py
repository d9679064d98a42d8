"""Replays a step as the code that Inductor, the back end of ``torch.compile``, makes of its ATen operations.

Dynamo, the front end, is left out: it runs what it cannot follow eagerly, as it does all after a few recompilations.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch._inductor
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from rltrain.core.console import log
from rltrain.runtime.delegated import DelegatedStep
from rltrain.runtime.fused import Plain
from rltrain.runtime.outward import rehearsing

_OPTIONS = {
    "fallback_random": True,  # torch's own draws, from the generators that a checkpoint saves
    "compile_threads": 1,  # a pool of compiling processes would outlive the run
}


class CompiledStep(DelegatedStep):
    runtime = "compile"

    def _prepare(self) -> Callable[[], object]:
        log.info("Compiling %s.", self.name)
        trial = self._recording()
        try:
            trial.run()  # only so that its undo also takes back the next run, which writes to the same places
            # The recording has shown that any value that is read is only checked.
            with rehearsing(), self._live.standing_in():
                module = make_fx(self._function, _DECOMPOSITIONS, _error_on_data_dependent_ops=False)()
        finally:
            trial.undo()
        inputs = _take_tensors_out(module)
        with torch.no_grad(), torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            return partial(torch._inductor.compile(module, list(inputs), _OPTIONS), *inputs)


def _take_tensors_out(module: GraphModule) -> list[Tensor]:
    """Make inputs of the tensors that the graph holds, which the compiler would take for constants."""
    graph = module.graph
    graph.output_node().args = ((),)
    graph.eliminate_dead_code()
    inputs: dict[Tensor, Node] = {}
    first = next(iter(graph.nodes))
    held = [(node, attrgetter(node.target)(module)) for node in graph.find_nodes(op="get_attr")]
    with graph.inserting_before(first):
        for node, tensor in held:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"it passes a {type(tensor).__name__} to an operation")
            if tensor not in inputs:
                inputs[tensor] = graph.placeholder(f"input_{len(inputs)}")
            node.replace_all_uses_with(inputs[tensor])
    for node, _ in held:
        graph.erase_node(node)
    graph.set_codegen(torch.fx.CodeGen())
    module.recompile()
    return [tensor.detach() for tensor in inputs]


def _adam(*tensors: list[Tensor], lr: Tensor, beta1: float, beta2: float, eps: float, **options: Any) -> Any:
    """The compiler does not know the fused kernel with its rate in a tensor."""
    if any(value is not None and (isinstance(value, Tensor) or value) for value in options.values()):
        return NotImplemented
    *moved, _, steps = tensors
    Plain.adam_(*moved, steps, lr=lr, beta1=beta1, beta2=beta2, eps=eps)
    return None


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {torch.ops.aten._fused_adam_.tensor_lr: _adam}
