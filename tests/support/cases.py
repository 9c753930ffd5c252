"""The arguments of one call, and ways to run it and judge it."""

import contextlib
import math

import torch
from torch.nn.functional import pad

import foveal
from support import reference
from support.accuracy import Expected, assert_identical
from support.functions import ScoreMod, with_rows_for

FORWARD = ("out", "lse")
GRADIENTS = ("dq", "dk", "dv")

# Sequences with this many queries get the GPU's kernels for long sequences.
LONG = 2048


class Case:
    def __init__(self, q, k, v, grad_out, grad_lse, options, frozen=()):
        """Biases and sinks get gradients, named dbias0, dbias1 and dsinks, unless those are `frozen`.

        So do the tensors of a ScoreMod, as dcaptured0 and so on. With no `grad_out`, the case is a forward
        pass alone.
        """
        self.q, self.k, self.v = q, k, v
        self.grad_out, self.grad_lse = grad_out, grad_lse
        self.options, self.frozen = options, frozen

    @property
    def inputs(self):
        return self.q, self.k, self.v

    @property
    def has_backward(self):
        return self.grad_out is not None

    @property
    def biases(self):
        return reference.biases_of(self.options)

    def tensors(self):
        """q, k, v and the options that are tensors."""
        return [*self.inputs, *(x for x in self.options.values() if isinstance(x, torch.Tensor))]

    def learned(self):
        """The options' tensors that get a gradient, by the name of that gradient."""
        if not self.has_backward:
            return {}
        tensors = {f"dbias{index}": bias for index, bias in enumerate(self.biases)}
        tensors["dsinks"] = self.options.get("sinks")
        if isinstance(score_mod := self.options.get("score_mod"), ScoreMod):
            tensors |= {f"dcaptured{index}": x for index, x in enumerate(score_mod.tensors)}
        return {name: x for name, x in tensors.items() if x is not None and name not in self.frozen}

    def with_biases(self, change):
        """A copy with change(bias) for each bias."""
        bias = self.options.get("bias")
        if bias is None:
            return self
        return self.but(
            bias=change(bias) if isinstance(bias, torch.Tensor) else type(bias)(map(change, bias))
        )

    def with_leaves(self):
        """A copy in which whatever gets a gradient is a new leaf that requires one."""
        learned = self.learned()
        wanted = iter(f"dbias{index}" in learned for index in range(2))
        case = self.with_biases(lambda bias: bias.detach().requires_grad_(next(wanted)))
        tensors = dict(zip("qkv", self.inputs, strict=True))
        if "dcaptured0" in learned:
            case = case.but(
                score_mod=self.options["score_mod"].with_tensors(lambda x: x.detach().requires_grad_())
            )
        if "dsinks" in learned:
            tensors["sinks"] = learned["dsinks"]
        return case.but(**{name: tensor.detach().requires_grad_() for name, tensor in tensors.items()})

    def but(self, **changes):
        """A copy with some tensors or options changed."""
        tensors = {name: changes.pop(name) for name in vars(self) if name in changes}
        return Case(**vars(self) | {"options": self.options | changes} | tensors)

    def forward_only(self):
        return self.but(grad_out=None, grad_lse=None)

    def with_padding(self, value):
        """A copy with `value` in every row and bias entry that no sequence uses, gradients' rows too."""
        layouts = reference.layouts(self.q, self.k, self.options)
        queries, keys = (rows.padding() for rows in layouts)
        lse_padding = reference.rows_as_lse(queries)

        def padded(bias):
            uses = reference.sum_like(reference.in_use(*layouts).int(), bias.shape)
            return torch.where(uses == 0, value, bias).reshape(bias.shape)

        # masked_fill does not take fp8.
        k, v = (cache.float().masked_fill(keys, value).to(cache.dtype) for cache in (self.k, self.v))
        return self.with_biases(padded).but(
            q=self.q.masked_fill(queries, value),
            k=k,
            v=v,
            grad_out=self.grad_out.masked_fill(queries, value) if self.has_backward else None,
            grad_lse=None if self.grad_lse is None else self.grad_lse.masked_fill(lse_padding, value),
        )

    def lengthened(self):
        """A copy with padding rows after the queries, so that the sequences look long to the planner."""
        if "cu_seqlens_q" in self.options:
            case, extra = self, LONG * (len(self.options["cu_seqlens_q"]) - 1)
        else:
            extra = LONG

            def longer(grid):
                if grid is None or reference.four_axes(grid.shape)[2] == 1:
                    return grid
                return pad(grid, (0, 0, 0, extra), value=math.nan if grid.is_floating_point() else True)

            case = self.with_biases(longer).but(mask=longer(self.options.get("mask")))
            if (blocks := self.options.get("block_mask")) is not None:
                case = case.but(block_mask=with_rows_for(blocks, self.q.shape[1] + extra))
            if "seqlens_q" not in self.options:
                case = case.but(
                    seqlens_q=self.q.new_full(self.q.shape[:1], self.q.shape[1], dtype=torch.int32)
                )
        q, grad_out = (pad(tensor, (0, 0, 0, 0, 0, extra)) for tensor in (self.q, self.grad_out))
        grad_lse = None if self.grad_lse is None else pad(self.grad_lse, (0, extra))
        if (named := self.options.get("key_indices")) is not None:
            case = case.but(key_indices=pad(named, (0, 0, 0, 0, 0, extra)))
        return case.but(q=q, grad_out=grad_out, grad_lse=grad_lse)

    def __repr__(self):
        tensors = [f"{name} {_layout(x)}" for name, x in vars(self).items() if isinstance(x, torch.Tensor)]
        options = [f"{name}={_summary(value)}" for name, value in self.options.items() if value is not None]
        return ", ".join(
            [
                *dict.fromkeys(str(x.dtype) for x in self.inputs),
                *tensors,
                *options,
                *(f"no {name}" for name in self.frozen),
            ]
        )


def _layout(tensor):
    return str(list(tensor.shape)) + ("" if tensor.is_contiguous() else f" strides {tensor.stride()}")


def _summary(value):
    if isinstance(value, torch.Tensor):
        return str(value[:16].tolist()) if value.ndim == 1 else f"{value.dtype} {_layout(value)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_summary, value))})"
    if hasattr(value, "hidden"):
        return _summary((value.hidden, value.causal, value.align))
    return str(value)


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
    case = case.with_leaves()
    leaves = dict(zip(GRADIENTS, case.inputs, strict=True)) | case.learned()
    out, lse = (attend or foveal.attention)(*case.inputs, return_lse=True, **case.options)
    if case.grad_lse is None:
        grads = torch.autograd.grad(out, list(leaves.values()), case.grad_out)
    else:
        grads = torch.autograd.grad((out, lse), list(leaves.values()), (case.grad_out, case.grad_lse))
    return dict(zip((*FORWARD, *leaves), (out.detach(), lse.detach(), *grads), strict=True))


def run(case, backward=True):
    with poisoned_allocations():
        if backward and case.has_backward:
            results = differentiate(case)
        else:
            outputs = foveal.attention(*case.inputs, return_lse=True, **case.options)
            results = dict(zip(FORWARD, outputs, strict=True))
    dtypes = {"out": case.options.get("out_dtype") or case.q.dtype, "lse": torch.float32}
    dtypes |= {name: tensor.dtype for name, tensor in case.learned().items()}
    for name, tensor in results.items():
        assert (tensor.dtype, tensor.device) == (dtypes.get(name, case.q.dtype), case.q.device), name
    return results


def check(case, backward=True):
    """Runs the case, applies the accuracy rule and returns the results.

    A GPU chooses its training kernels by length, so there a small case also runs on those for long sequences.
    """
    __tracebackhide__ = True
    expected = Expected(case)
    results = run(case, backward)
    expected.check(results)
    if (
        case.q.is_cuda
        and case.has_backward
        and case.q.numel()
        and expected.sequence_count * case.q.shape[-2] <= 64
    ):
        rows = case.q.shape[-3]
        longer = run(case.lengthened(), backward)
        longer |= {name: longer[name][..., :rows, :, :] for name in ("out", "dq") if name in longer}
        for name in {"dbias0", "dbias1"} & longer.keys():
            if longer[name].shape != results[name].shape:
                assert not longer[name][..., rows:, :].any(), f"{name} is not 0 in padding"
                longer[name] = longer[name][..., :rows, :]
        expected.check(longer | {"lse": longer["lse"][..., :rows]}, "with padding that makes it look long")
    return results


def check_same(case, twin):
    """`twin` is `case` in another form, so it is as accurate, and equal wherever results are repeatable."""
    __tracebackhide__ = True
    results = check(twin)
    assert_identical(results, run(case), repeatable(case))


def repeatable(case):
    both = case.has_backward and case.options["deterministic"]
    return (*FORWARD, *GRADIENTS, *case.learned()) if both else FORWARD


def nan_like(tensor, dtype=None):
    return torch.full(tensor.shape, math.nan, dtype=dtype or tensor.dtype, device=tensor.device)
