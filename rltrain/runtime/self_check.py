"""Whether this torch's private parts still do what recording and replaying count on."""

from functools import cache

import torch

from rltrain.runtime.cpu import instruction_set


@cache
def find_fault() -> Exception | None:
    """The recorder is first imported here, since it reads some of those parts as it loads."""
    try:
        _replay_an_example()
    except Exception as error:
        instruction_set()  # a wrong one is the user's to mend
        return error
    return None


@torch.inference_mode(False)
@torch.enable_grad()
def _replay_an_example() -> None:
    """It has a backward pass, an operation that arrives whole and one that is left to torch."""
    from rltrain.runtime.native import NativeStep

    weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)

    def grow() -> None:
        (gradient,) = torch.autograd.grad(weight.square().sum(), weight)
        with torch.inference_mode():
            zero = torch.nn.functional.linear(weight.frac(), weight)
        weight.detach().add_(gradient + zero)

    step = NativeStep(grow, "an example", [weight], strict=True)
    for _ in range(3):
        step.run()
    if weight.item() != 27:
        raise ValueError("a replay gives other results")
