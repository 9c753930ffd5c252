"""What the tests of the drop-in modules share."""

import contextlib
import math

import torch

from support.accuracy import Expected
from support.cases import GRADIENTS, poisoned_allocations


def check_drop_in(case, attend, keep=None):
    """Judges both passes of `attend(q, k, v)`, which returns out or (out, lse), by the case's reference."""
    __tracebackhide__ = True
    leaves = [x.detach().requires_grad_(case.has_backward) for x in case.inputs]
    # Poison comes with PyTorch's deterministic mode, for which a GPU would compile other kernels.
    with contextlib.nullcontext() if case.q.is_cuda else poisoned_allocations():
        returned = attend(*leaves)
        results = dict(
            zip(("out", "lse"), returned if isinstance(returned, tuple) else [returned], strict=False)
        )
        if case.has_backward:
            results |= zip(GRADIENTS, torch.autograd.grad(results["out"], leaves, case.grad_out), strict=True)
    Expected(case, keep).check(results)
    return results


def lowered(lse):
    """From the convention in which an empty row has +inf, and so no row has -inf."""
    assert not lse.isneginf().any()
    return lse.masked_fill(lse == math.inf, -math.inf)


def gradient_and_joins(out, packed, grad_out):
    """The gradient of `packed`, and the operations with which the backward joined or copied tensors."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        (grad,) = torch.autograd.grad(out, packed, grad_out)
    return grad, {event.name for event in profile.events()} & {"aten::cat", "aten::stack", "aten::copy_"}
