"""The accuracy rule.

Against the fp64 reference, no element of the output may be further off than twice the largest error of plain
PyTorch in the same dtype (gradients: three times), plus that element's rounding floor. The LSE must be within
1e-3 plus 1e-6 relative. Rows with huge scores are judged apart, against fp32. Rows that see no key and keys
that no row sees have exact results. NaN never passes.
"""

import math
from dataclasses import dataclass

import torch

from support import reference

PLAIN_ERROR_FACTORS = {"out": 2, "dq": 3, "dk": 3, "dv": 3}
LSE_ABSOLUTE, LSE_RELATIVE = 1e-3, 1e-6

# Heads are taken a few at a time to keep each fp64 score matrix near this many elements.
_SCORES_AT_ONCE = 1 << 23


def rounding_floors(q, k, v, grad_out, visible, scale, exact, dtype):
    """What rounding alone can cost each element, for which plain PyTorch's luck is no guide on small inputs.

    A fused kernel has to round P, dS and O to the inputs' dtype, each by at most eps / 2 of its size, and to
    sum dot products in fp32, which costs about fp32's eps times the sum of the terms' sizes. The floor gives
    each of those errors a whole eps and carries them to the result to first order, as a root sum of squares.
    `Expected` adds one more eps of the result, for rounding the result itself.

    It follows that dQ and dK have a floor even where they are exactly 0 (a row with one key), because
    dS = P * (dP - rowsum(dO * O)) is formed from the rounded O.
    """
    eps, eps32 = torch.finfo(dtype).eps, torch.finfo(torch.float32).eps

    def through(errors, matrix):
        return (errors.square() @ matrix.square()).sqrt()

    score_size = ((q.abs() @ k.abs().mT) * visible).amax(-1, keepdim=True) * abs(scale)
    # Huge rows get no such allowance: the reference has already rounded their scores to fp32.
    relative = eps + eps32 * score_size.masked_fill(exact.huge, 0)
    weights_error = relative * exact.weights
    out_floor = through(weights_error, v)

    row_sum_error = (grad_out * (out_floor + eps * exact.out.abs())).norm(dim=-1, keepdim=True)
    row_sum_error += eps32 * (grad_out.abs() * (exact.weights @ v.abs())).sum(-1, keepdim=True)
    grad_scores_error = relative * exact.grad_scores.abs()
    return {
        "out": out_floor,
        "dq": abs(scale) * (through(grad_scores_error, k) + row_sum_error * (exact.weights @ k).abs()),
        "dk": abs(scale) * through((grad_scores_error + row_sum_error * exact.weights).mT, q),
        "dv": through(weights_error.mT, grad_out),
    }


@dataclass
class Target:
    """What one result is judged by. All are shaped, or broadcast, like [B,S,H,C] or [total,H,C]."""

    exact: torch.Tensor
    allowed: torch.Tensor
    plain_error: torch.Tensor
    empty: torch.Tensor


class Expected:
    """The reference results of a case, and how far from them each element may be."""

    def __init__(self, case):
        self.description = repr(case)
        queries, keys = reference.layouts(case.q, case.k, case.options)
        self.sequence_count = len(queries.lengths)
        visible = reference.visibility(queries, keys, case.options)
        exact, plain, floors = _evaluate(case, queries, keys, visible)

        self.top_score = queries.scatter(exact["top_score"], -math.inf)
        huge = queries.scatter(exact["huge"], False)
        empty_queries = queries.scatter(~visible.any(-1, keepdim=True), True)
        unseen_keys = keys.scatter(~visible.mT.any(-1, keepdim=True), True)
        number = torch.finfo(case.q.dtype)

        lse = queries.scatter(exact["lse"], -math.inf)
        allowed = (LSE_ABSOLUTE + LSE_RELATIVE * lse.abs()).masked_fill(empty_queries, 0)
        plain_error = _distance(queries.scatter(plain["lse"], -math.inf), lse)
        self.targets = {"lse": Target(lse, allowed, plain_error, empty_queries)}
        for name, factor in PLAIN_ERROR_FACTORS.items():
            by_query = name in ("out", "dq")
            rows, empty = (queries, empty_queries) if by_query else (keys, unseen_keys)
            value = rows.scatter(exact[name])
            plain_error = _distance(rows.scatter(plain[name]), value)
            yardstick = _largest(plain_error)
            if by_query:
                yardstick = torch.where(huge, _largest(plain_error * huge), _largest(plain_error * ~huge))
            floor = rows.scatter(floors[name]) + number.eps * value.abs().clamp(min=number.tiny)
            allowed = (factor * yardstick + floor).masked_fill(empty, 0)
            self.targets[name] = Target(value, allowed, plain_error, empty)

    def check(self, results, remark=""):
        """Applies the rule to `results`, which maps some of out, lse, dq, dk and dv to tensors."""
        __tracebackhide__ = True
        assert results, "nothing to check"
        values = {name: self._as_rows(name, tensor) for name, tensor in results.items()}
        wrong = {}
        for name, value in values.items():
            target = self.targets[name]
            # Comparisons with NaN are false, so NaN is wrong. So is a bound that plain PyTorch overflowed.
            wrong[name] = ~((_distance(value, target.exact) <= target.allowed) & target.allowed.isfinite())
        failed = torch.stack([mask.any() for mask in wrong.values()]).tolist()
        if any(failed):
            lines = [
                _report(name, values[name], self.targets[name], wrong[name]) if bad else f"{name}: right"
                for name, bad in zip(wrong, failed, strict=True)
            ]
            raise AssertionError(
                "\n".join([_headline(wrong, failed), f"{self.description} {remark}", *lines])
            )

    def largest_error(self, name, tensor):
        return _largest(_distance(self._as_rows(name, tensor), self.targets[name].exact)).item()

    def _as_rows(self, name, tensor):
        rows = reference.lse_as_rows(tensor) if name == "lse" else tensor
        assert rows.shape == self.targets[name].exact.shape, f"{name} has shape {tuple(tensor.shape)}"
        return rows.detach().double()


def assert_identical(first, second, names=None):
    """The named results, or all of them, have equal values. NaN never passes."""
    __tracebackhide__ = True
    lines = []
    for name in names or first:
        a, b = (reference.lse_as_rows(r[name]) if name == "lse" else r[name] for r in (first, second))
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        if (differs := a != b).any():
            largest = _distance(a.double(), b.double()).max().item()
            lines.append(f"{name}: {_count(differs)} differ, by up to {largest:.3g}, at {_locate(differs)}")
    if lines:
        raise AssertionError("\n".join(lines))


def _evaluate(case, queries, keys, visible):
    """The reference, plain PyTorch and the floors, each as a mapping from names to dense tensors."""
    query_heads, key_heads = case.q.shape[-2], case.k.shape[-2]
    group = query_heads // key_heads
    scale = reference.scale_of(case.q, case.options)
    q, grad_out = (queries.gather(tensor) for tensor in (case.q, case.grad_out))
    k, v = (keys.gather(tensor).repeat_interleave(group, 1) for tensor in (case.k, case.v))
    grad_lse = torch.zeros_like(q[..., :1])
    if case.grad_lse is not None:
        grad_lse = queries.gather(reference.lse_as_rows(case.grad_lse))

    exact, plain, floors = {}, {}, {}

    def keep(whole, heads, parts, names):
        for name in names:
            part = parts[name]
            if name not in whole:
                whole[name] = part.new_empty(len(part), query_heads, *part.shape[2:])
            whole[name][:, heads] = part

    step = max(1, _SCORES_AT_ONCE // max(1, visible.numel()))
    for first in range(0, query_heads, step):
        heads = slice(first, first + step)
        inputs = [tensor[:, heads].double() for tensor in (q, k, v, grad_out)]
        terms = reference.formula(*inputs, grad_lse[:, heads], visible, scale, case.q.dtype)
        keep(plain, heads, vars(terms), ("lse", *PLAIN_ERROR_FACTORS))
        terms = reference.formula(*inputs, grad_lse[:, heads], visible, scale, torch.float64)
        keep(exact, heads, vars(terms), ("lse", "top_score", "huge", *PLAIN_ERROR_FACTORS))
        keep(
            floors, heads, rounding_floors(*inputs, visible, scale, terms, case.q.dtype), PLAIN_ERROR_FACTORS
        )

    for name in ("dk", "dv"):
        exact[name] = exact[name].unflatten(1, (key_heads, group)).sum(2)
        plain[name] = plain[name].unflatten(1, (key_heads, group)).sum(2).to(case.q.dtype)
        floors[name] = floors[name].unflatten(1, (key_heads, group)).norm(dim=2)
    return exact, plain, floors


def _distance(a, b):
    """|a - b|, but 0 between equal infinities."""
    return (a - b).abs().masked_fill(a == b, 0)


def _largest(tensor):
    return tensor.max() if tensor.numel() else tensor.new_zeros(())


def _headline(wrong, failed):
    return "; ".join(
        f"{name} wrong at {_locate(mask, most_ranges=2)}"
        for (name, mask), bad in zip(wrong.items(), failed, strict=True)
        if bad
    )


def _report(name, value, target, wrong):
    error = _distance(value, target.exact)
    excess = (error / target.allowed).nan_to_num(nan=0, posinf=1e300).masked_fill(~wrong, -1)
    worst = tuple(index.item() for index in torch.unravel_index(excess.argmax(), excess.shape))
    lines = [
        f"{name}: {_count(wrong)} wrong, at {_locate(wrong)}",
        f"  largest finite error {error.nan_to_num(nan=0, posinf=0).max():.3g},"
        f" plain PyTorch's {target.plain_error.max():.3g}",
        f"  worst at {list(worst)}: got {value[worst]:.6g}, expected {target.exact[worst]:.6g}"
        f" within {target.allowed[worst]:.3g}",
    ]
    kinds = {
        "NaN": value.isnan(),
        "infinite": value.isinf(),
        "exactly 0": value == 0,
        "in padding or empty rows": target.empty,
    }
    lines += [
        f"  {int(mask.sum())} of them {kind}, at {_locate(mask)}"
        for kind, condition in kinds.items()
        if (mask := wrong & condition).any()
    ]
    return "\n".join(lines)


def _count(mask):
    return f"{int(mask.sum())} of {mask.numel()} elements"


def _locate(mask, most_ranges=10):
    """Such as "batch 1, row 64-127,192, head all, channel 0-7"."""
    places = []
    for axis, name in enumerate(("outer batch", "batch", "row", "head", "channel")[-mask.ndim :]):
        hit = mask.movedim(axis, 0).flatten(1).any(1).cpu()
        edges = torch.nn.functional.pad(hit.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
        ranges = [str(begin) if end == begin + 1 else f"{begin}-{end - 1}" for begin, end in edges]
        if len(ranges) > most_ranges:
            ranges[most_ranges - 1 : -1] = ["..."]
        places.append(f"{name} {'all' if hit.all() else ','.join(ranges)}")
    return ", ".join(places)
