"""The arguments of one call, and ways to run it and judge it."""

import contextlib
import math

import torch
from torch.nn.functional import pad

import foveal
from support import reference
from support.accuracy import Expected, assert_identical

FORWARD = ("out", "lse")
GRADIENTS = ("dq", "dk", "dv")

# Sequences with this many queries get the GPU's kernels for long sequences.
LONG = 2048


class Case:
    def __init__(self, q, k, v, grad_out, grad_lse, options):
        self.q, self.k, self.v = q, k, v
        self.grad_out, self.grad_lse = grad_out, grad_lse
        self.options = options

    @property
    def inputs(self):
        return self.q, self.k, self.v

    def but(self, **changes):
        """A copy with some tensors or options changed."""
        tensors = {name: changes.pop(name) for name in vars(self) if name in changes}
        return Case(**vars(self) | {"options": self.options | changes} | tensors)

    def with_padding(self, value):
        """A copy with `value` in every row that no sequence uses, the incoming gradients' rows included."""
        queries, keys = (rows.padding() for rows in reference.layouts(self.q, self.k, self.options))
        lse_padding = reference.rows_as_lse(queries)
        return self.but(
            q=self.q.masked_fill(queries, value),
            k=self.k.masked_fill(keys, value),
            v=self.v.masked_fill(keys, value),
            grad_out=self.grad_out.masked_fill(queries, value),
            grad_lse=None if self.grad_lse is None else self.grad_lse.masked_fill(lse_padding, value),
        )

    def lengthened(self):
        """A copy with padding rows after the queries, so that the sequences look long to the planner."""
        options = self.options
        if "cu_seqlens_q" in options:
            extra = LONG * (len(options["cu_seqlens_q"]) - 1)
        else:
            extra = LONG
            options = {
                "seqlens_q": self.q.new_full(self.q.shape[:1], self.q.shape[1], dtype=torch.int32)
            } | options
        q, grad_out = (pad(tensor, (0, 0, 0, 0, 0, extra)) for tensor in (self.q, self.grad_out))
        grad_lse = None if self.grad_lse is None else pad(self.grad_lse, (0, extra))
        return Case(q, self.k, self.v, grad_out, grad_lse, options)

    def __repr__(self):
        tensors = [
            f"{name} {list(tensor.shape)}" + ("" if tensor.is_contiguous() else f" strides {tensor.stride()}")
            for name, tensor in vars(self).items()
            if isinstance(tensor, torch.Tensor)
        ]
        options = [
            f"{name}={value[:16].tolist() if isinstance(value, torch.Tensor) else value}"
            for name, value in self.options.items()
        ]
        return ", ".join([str(self.q.dtype), *tensors, *options])


@contextlib.contextmanager
def poisoned_allocations():
    """New tensors hold NaN, and byte buffers 0xFF, so an element that is never written shows.

    This is a side effect of PyTorch's deterministic mode, which is why every case states `deterministic`.
    """
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


def differentiate(case, attend=None):
    """Both passes through the public call, or through `attend` in its place."""
    inputs = [tensor.detach().requires_grad_() for tensor in case.inputs]
    out, lse = (attend or foveal.attention)(*inputs, return_lse=True, **case.options)
    if case.grad_lse is None:
        grads = torch.autograd.grad(out, inputs, case.grad_out)
    else:
        grads = torch.autograd.grad((out, lse), inputs, (case.grad_out, case.grad_lse))
    return dict(zip(FORWARD + GRADIENTS, (out.detach(), lse.detach(), *grads), strict=True))


def run(case, backward=True):
    with poisoned_allocations():
        if backward:
            results = differentiate(case)
        else:
            outputs = foveal.attention(*case.inputs, return_lse=True, **case.options)
            results = dict(zip(FORWARD, outputs, strict=True))
    dtypes = {"out": case.options.get("out_dtype") or case.q.dtype, "lse": torch.float32}
    for name, tensor in results.items():
        assert (tensor.dtype, tensor.device) == (dtypes.get(name, case.q.dtype), case.q.device), name
    return results


def check(case, backward=True):
    """Runs the case, applies the accuracy rule and returns the results.

    A GPU chooses its kernels by length, so there a small case also runs on those for long sequences.
    """
    __tracebackhide__ = True
    expected = Expected(case)
    results = run(case, backward)
    expected.check(results)
    if case.q.is_cuda and case.q.numel() and expected.sequence_count * case.q.shape[-2] <= 64:
        rows = case.q.shape[-3]
        longer = run(case.lengthened(), backward)
        longer |= {name: longer[name][..., :rows, :, :] for name in ("out", "dq") if name in longer}
        expected.check(longer | {"lse": longer["lse"][..., :rows]}, "with padding that makes it look long")
    return results


def check_same(case, twin):
    """`twin` is `case` in another form, so it is as accurate, and equal wherever results are repeatable."""
    __tracebackhide__ = True
    results = check(twin)
    assert_identical(results, run(case), repeatable(case))


def repeatable(case):
    return FORWARD + GRADIENTS if case.options["deterministic"] else FORWARD


def nan_like(tensor, dtype=None):
    return torch.full(tensor.shape, math.nan, dtype=dtype or tensor.dtype, device=tensor.device)
