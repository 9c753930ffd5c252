"""Parts for merge, and their result by the formula in float64 on the CPU.

A GPU compiles a kernel for each dtype and count of parts, and for whether rows are aligned vectors.
"""

import math
from dataclasses import dataclass

import torch

import foveal
from support.backends import FP32


@dataclass
class Parts:
    outs: list
    lses: list
    grad_out: torch.Tensor
    grad_lse: torch.Tensor


def random_parts(backend, count=3, rows=(2, 9), heads=3, empty=0.3, seed=0):
    """Rows are (B, S) or (total,). A share of each part's rows is empty, and their out is NaN."""
    generator = torch.Generator().manual_seed(seed)
    outs = torch.randn(count + 1, *rows, heads, backend.head_size, generator=generator)
    lses = 3 * torch.randn(count + 1, *rows[:-1], heads, rows[-1], generator=generator)
    is_empty = torch.rand(lses[1:].shape, generator=generator) < empty
    lses[1:][is_empty] = -math.inf
    outs[1:][is_empty.mT] = math.nan
    grad_out, *outs = (out.to(backend.device, backend.dtype, copy=True) for out in outs)
    grad_lse, *lses = (lse.to(backend.device, copy=True) for lse in lses)
    return Parts(outs, lses, grad_out, grad_lse)


def formula(outs, lses):
    outs, lses = torch.stack(outs), torch.stack(lses).mT[..., None]
    empty = lses.isneginf()
    top = lses.detach().amax(0).nan_to_num(neginf=0)
    weights = (lses - top).exp()
    total = weights.sum(0).masked_fill(empty.all(0), 1)
    out = (weights * outs.masked_fill(empty, 0)).sum(0) / total
    return out, (top + total.log()).masked_fill(empty.all(0), -math.inf)[..., 0].mT


def both_passes(merge, parts):
    outs, lses = ([tensor.detach().requires_grad_() for tensor in side] for side in (parts.outs, parts.lses))
    out, lse = merge(outs, lses)
    grads = torch.autograd.grad((out, lse), outs + lses, (parts.grad_out, parts.grad_lse))
    return {
        "out": out.detach(),
        "lse": lse.detach(),
        "grad_outs": torch.stack(grads[: len(outs)]),
        "grad_lses": torch.stack(grads[len(outs) :]),
    }


def assert_merged(parts, results):
    """Each result is float32 arithmetic, rounded once to its dtype."""
    __tracebackhide__ = True
    outs, lses, grads = (
        [tensor.cpu().double() for tensor in tensors]
        for tensors in (parts.outs, parts.lses, (parts.grad_out, parts.grad_lse))
    )
    exact = both_passes(formula, Parts(outs, lses, *grads))
    for name, found in results.items():
        assert found.dtype == (parts.outs[0].dtype if "out" in name else FP32), name
        torch.testing.assert_close(
            found.cpu().double(),
            exact[name],
            rtol=torch.finfo(found.dtype).eps / 2 + 2**-22,
            # The gradient of an lse sums over a row's channels.
            atol=2e-5 if name == "grad_lses" else 3e-6,
            msg=f"{name}: {{}}".format,
        )


def check_merge(parts, merge=foveal.merge):
    __tracebackhide__ = True
    assert_merged(parts, both_passes(merge, parts))
