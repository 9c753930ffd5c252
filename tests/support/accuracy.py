"""The accuracy rule.

Against the fp64 reference, no element of the output may be further off than twice the largest error of plain
PyTorch in the same dtype (gradients: three times), plus that element's rounding floor. In 16 bits, the floor
is at most one rounding of the result's largest value. Only a gradient that all but vanishes is also allowed
fp32's rounding of its terms. The LSE must be within 1e-3 plus 1e-6 relative. Rows with huge scores are judged
apart, against fp32. Rows that see no key and keys that no row sees have exact results, and so have bias
entries that no row sees. NaN never passes.
"""

import math
from dataclasses import dataclass

import torch

from support import reference

PLAIN_ERROR_FACTORS = {"out": 2, "dq": 3, "dk": 3, "dv": 3}
SUMMED_GRADIENT_FACTOR = 3
LSE_ABSOLUTE, LSE_RELATIVE = 1e-3, 1e-6

# A gradient all but vanishes if its largest value is under this share of its largest sum of terms.
VANISHING = 2**-6

ROW_AXES = ("outer batch", "batch", "row", "head", "channel")
GRID_AXES = ("outer batch", "batch", "head", "query", "key")

# Heads are taken a few at a time to keep each fp64 score matrix near this many elements, and a long cache
# within a few times as many.
_ELEMENTS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 23}


def rounding_floors(q, k, v, grad_out, batch, exact, dtype, summed):
    """What rounding alone can cost each element, for which plain PyTorch's luck is no guide on small inputs.

    A fused kernel has to round P, dS and O to the inputs' dtype, each by at most eps / 2 of its size, and to
    sum dot products in fp32, which costs about fp32's eps times the sum of the terms' sizes. The floor gives
    each of those errors a whole eps and carries them to the result to first order, as a root sum of squares.
    `Expected` adds one more eps of the result, for rounding the result itself.

    It follows that dQ and dK have a floor even where they are exactly 0 (a row with one key), because
    dS = P * (dP - rowsum(dO * O)) is formed from the rounded O. That error is common to a row's keys, so it
    adds up along them in full. The slope of a softcap, 1 - tanh^2, is only good to an absolute eps.

    `summed` maps the names of bias and sink gradients to the shapes that they are summed to.
    """
    eps, eps32 = torch.finfo(dtype).eps, torch.finfo(torch.float32).eps

    def through(errors, matrix):
        return (errors.square() @ matrix.square()).sqrt()

    scale, kept = abs(batch.scale), exact.weights_after_dropout
    score_size = ((q.abs() @ k.abs().mT) * exact.visible).amax(-1, keepdim=True) * scale
    # Huge rows get no such allowance: the reference has already rounded their scores to fp32.
    relative = row_relative = eps + eps32 * score_size.masked_fill(exact.huge, 0)
    for addend in batch.addends():
        relative = relative + eps32 * torch.where(exact.visible & ~exact.huge, addend.double().abs(), 0)
    weights_error = relative * kept
    out_floor = through(weights_error, v)
    if grad_out is None:
        return {"out": out_floor}

    row_sum_error = (grad_out * (out_floor + eps * exact.out.abs())).norm(dim=-1, keepdim=True)
    row_sum_error += eps32 * (grad_out.abs() * (kept @ v.abs())).sum(-1, keepdim=True)
    grad_scores_error = relative * exact.grad_scores.abs()
    sloped_weights = exact.weights * abs(exact.function_slope)
    capped_weights = sloped_weights * exact.softcap_slope
    floors = {
        "out": out_floor,
        "dq": scale * (through(grad_scores_error, k) + row_sum_error * (capped_weights @ k).abs()),
        "dk": scale * through((grad_scores_error + row_sum_error * capped_weights).mT, q),
        "dv": through(weights_error.mT, grad_out),
    }
    for name, shape in summed.items():
        if name == "dsinks":
            error = row_relative * exact.grad_sink_by_row.abs() + row_sum_error * exact.sink_weight
        elif shape[-1] == 1:
            error = grad_scores_error.norm(dim=-1, keepdim=True) + row_sum_error * sloped_weights.sum(
                -1, keepdim=True
            )
        else:
            error = grad_scores_error + row_sum_error * sloped_weights
        floors[name] = reference.sum_like(error.square(), shape).sqrt()
    if exact.grad_captured:
        # Autograd gives no root sum of squares, but the same errors with random signs add up to about that.
        signs = (
            torch.randn(row_sum_error.shape, generator=torch.Generator().manual_seed(0)).sign().to(q.device)
        )
        for index, error in enumerate(
            exact.pull_back(signs * (grad_scores_error + row_sum_error * exact.weights))
        ):
            floors[f"dcaptured{index}"] = _largest(error.abs()).expand(1, 1, 1, error.numel())
    return floors


def term_sizes(q, k, v, grad_out, grad_lse, batch, exact, summed):
    """What each element of a gradient would be if none of its terms cancelled.

    dS = P * (dP - delta) is exactly 0 in a row with one key, where plain PyTorch subtracts a number from
    itself. A fused kernel sums dP and delta apart, each with fp32's rounding.
    """
    products = exact.weights_after_dropout * (grad_out.abs() @ v.abs().mT)
    delta = products.sum(-1, keepdim=True) + grad_lse.abs()
    grad_scores = products + exact.weights * delta
    scale = abs(batch.scale)
    sizes = {
        "dq": scale * grad_scores @ k.abs(),
        "dk": scale * grad_scores.mT @ q.abs(),
        "dv": exact.weights_after_dropout.mT @ grad_out.abs(),
    }
    for name, shape in summed.items():
        sizes[name] = reference.sum_like(
            exact.sink_weight * delta if name == "dsinks" else grad_scores, shape
        )
    if exact.grad_captured:
        sizes |= {name: size.abs() for name, size in _by_captured_name(exact.pull_back(grad_scores)).items()}
    return sizes


def _by_captured_name(tensors):
    return {f"dcaptured{index}": tensor.reshape(1, 1, 1, -1) for index, tensor in enumerate(tensors)}


def capped(floor, value, dtype, term_size=None):
    """In float32, plain PyTorch's whole error is a few roundings, and by luck often less than one."""
    if dtype.itemsize > 2:
        return floor
    number, largest = torch.finfo(dtype), _largest(value.abs())
    cap = number.eps * largest.clamp(min=number.tiny)
    if term_size is not None:
        vanishes = largest < VANISHING * _largest(term_size)
        cap = cap + vanishes * torch.finfo(torch.float32).eps * term_size
    return floor.minimum(cap)


@dataclass
class Target:
    """What one result is judged by. All broadcast to [B,S,H,C] or [total,H,C], or else to [B,H,Sq,Sk]."""

    exact: torch.Tensor
    allowed: torch.Tensor
    plain_error: torch.Tensor
    empty: torch.Tensor
    axes: tuple = ROW_AXES


class Expected:
    """The reference results of a case, and how far from them each element may be."""

    def __init__(self, case, keep=None):
        """`keep` is dropout's mask, for a case with no rng_state."""
        self.description = repr(case)
        queries, keys = reference.layouts(case.q, case.k, case.options)
        self.sequence_count = len(queries.lengths)
        self._learned = case.learned()
        batch = reference.Batch.of(case.q, queries, keys, case.options, keep)
        exact, plain, floors, sizes = _evaluate(case, queries, keys, batch)

        self.top_score = queries.scatter(exact["top_score"], -math.inf)
        huge = queries.scatter(exact["huge"], False)
        empty_queries = self.top_score.isneginf()
        unseen_keys = keys.scatter(exact["viewers"] == 0, True)
        number = torch.finfo(case.q.dtype)

        sinks = batch.sinks.view(-1, 1)
        lse = queries.scatter(exact["lse"], sinks)
        allowed = (LSE_ABSOLUTE + LSE_RELATIVE * lse.abs()).masked_fill(lse.isneginf(), 0)
        plain_error = _distance(queries.scatter(plain["lse"], sinks), lse)
        self.targets = {"lse": Target(lse, allowed, plain_error, empty_queries)}
        for name in _judged_by_plain_error(case):
            factor, by_query = PLAIN_ERROR_FACTORS[name], name in ("out", "dq")
            rows, empty = (queries, empty_queries) if by_query else (keys, unseen_keys)
            value = rows.scatter(exact[name])
            plain_error = _distance(rows.scatter(plain[name]), value)
            yardstick = _largest(plain_error)
            if by_query:
                yardstick = torch.where(huge, _largest(plain_error * huge), _largest(plain_error * ~huge))
            floor = rows.scatter(floors[name]) + number.eps * value.abs().clamp(min=number.tiny)
            apart = huge if by_query else torch.zeros_like(empty)
            size = rows.scatter(sizes[name]) * ~apart if name in sizes else None
            floor = torch.where(apart, floor, capped(floor, value * ~apart, case.q.dtype, size))
            allowed = (factor * yardstick + floor).masked_fill(empty, 0)
            self.targets[name] = Target(value, allowed, plain_error, empty)

        for name, tensor in self._learned.items():
            value, number = exact[name], torch.finfo(tensor.dtype)
            plain_error = _distance(plain[name].to(tensor.dtype), value)
            floor = floors[name] + number.eps * value.abs().clamp(min=number.tiny)
            floor = capped(floor, value, case.q.dtype, sizes[name])
            unused = exact[f"{name} terms"] == 0
            allowed = (SUMMED_GRADIENT_FACTOR * _largest(plain_error) + floor).masked_fill(unused, 0)
            self.targets[name] = Target(value, allowed, plain_error, unused, GRID_AXES)

    def check(self, results, remark=""):
        """Applies the rule to `results`, which maps some of the names in `targets` to tensors."""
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
            headline = "; ".join(
                f"{name} wrong at {_locate(mask, self.targets[name].axes, most_ranges=2)}"
                for (name, mask), bad in zip(wrong.items(), failed, strict=True)
                if bad
            )
            raise AssertionError("\n".join([headline, f"{self.description} {remark}", *lines]))

    def largest_error(self, name, tensor):
        return _largest(_distance(self._as_rows(name, tensor), self.targets[name].exact)).item()

    def _as_rows(self, name, tensor):
        rows = reference.lse_as_rows(tensor) if name == "lse" else tensor
        if name in self._learned and tensor.shape == self._learned[name].shape:
            rows = tensor.reshape(self.targets[name].exact.shape)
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
            place = _locate(differs, ROW_AXES if name in ("lse", *PLAIN_ERROR_FACTORS) else GRID_AXES)
            lines.append(f"{name}: {_count(differs)} differ, by up to {largest:.3g}, at {place}")
    if lines:
        raise AssertionError("\n".join(lines))


def _judged_by_plain_error(case):
    return tuple(PLAIN_ERROR_FACTORS) if case.has_backward else ("out",)


def _evaluate(case, queries, keys, batch):
    """The reference, plain PyTorch, the floors and the term sizes. Each maps names to dense tensors."""
    query_heads, key_heads = case.q.shape[-2], case.k.shape[-2]
    q, grad_out = queries.gather(case.q), queries.gather(case.grad_out) if case.has_backward else None
    k = reference.real_values(case.k, keys, case.options.get("k_scale"))
    v = reference.real_values(case.v, keys, case.options.get("v_scale"))
    key_head_of = torch.arange(query_heads, device=q.device) // (query_heads // key_heads)
    grad_lse = torch.zeros_like(q[..., :1])
    if case.grad_lse is not None:
        grad_lse = queries.gather(reference.lse_as_rows(case.grad_lse))

    shapes = {
        name: reference.four_axes((*tensor.shape, 1, 1) if name == "dsinks" else tensor.shape)
        for name, tensor in case.learned().items()
        if not name.startswith("dcaptured")
    }
    # Sums over heads come last, so until then that axis may have any size but 1.
    by_head = {name: (shape[0], None, *shape[2:]) for name, shape in shapes.items()}

    def results(terms):
        parts = {name: getattr(terms, name) for name in ("lse", *_judged_by_plain_error(case))}
        for name, shape in by_head.items():
            grad = terms.grad_sink_by_row if name == "dsinks" else terms.grad_scores
            parts[name] = reference.sum_like(grad, shape)
        return parts | _by_captured_name(terms.grad_captured)

    def usage(terms):
        parts = {"top_score": terms.top_score, "huge": terms.huge, "viewers": terms.visible.sum(2)[..., None]}
        for name, shape in by_head.items():
            used = torch.ones_like(terms.lse) if name == "dsinks" else terms.visible
            parts[f"{name} terms"] = reference.sum_like(used.int(), shape)
        return parts

    chunks = []
    step = max(
        1, _ELEMENTS_AT_ONCE[q.device.type] // max(1, batch.visible[:, :1].numel(), k[:, :1].numel() // 4)
    )
    for first in range(0, query_heads, step):
        heads = slice(first, first + step)
        inputs = [x.double() for x in (q[:, heads], k[:, key_head_of[heads]], v[:, key_head_of[heads]])]
        inputs.append(grad_out[:, heads].double() if case.has_backward else None)
        part = batch.of_heads(heads)
        plain = results(reference.formula(*inputs, grad_lse[:, heads], part, case.q.dtype))
        terms = reference.formula(*inputs, grad_lse[:, heads], part, torch.float64)
        floors = rounding_floors(*inputs, part, terms, case.q.dtype, by_head)
        sizes = term_sizes(*inputs, grad_lse[:, heads], part, terms, by_head) if case.has_backward else {}
        chunks.append((results(terms) | usage(terms), plain, floors, sizes))
    exact, plain, floors, sizes = (
        {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]} if parts[1:] else parts[0]
        for parts in zip(*chunks, strict=True)
    )

    def over_heads(tensor, heads):
        return tensor.unflatten(1, (heads, query_heads // heads))

    exact["viewers"] = over_heads(exact["viewers"], key_heads).sum(2)
    summed = {"dk": key_heads, "dv": key_heads} if case.has_backward else {}
    for name, heads in (summed | {n: s[1] for n, s in shapes.items()}).items():
        exact[name] = over_heads(exact[name], heads).sum(2)
        plain[name] = over_heads(plain[name], heads).sum(2)
        floors[name] = over_heads(floors[name], heads).norm(dim=2)
        sizes[name] = over_heads(sizes[name], heads).sum(2)
        if name in shapes:
            exact[f"{name} terms"] = over_heads(exact[f"{name} terms"], heads).sum(2)
        else:
            plain[name] = plain[name].to(case.q.dtype)
    for name in case.learned().keys() - shapes.keys():
        for parts in exact, plain, sizes:
            parts[name] = parts[name].sum(1, keepdim=True)
        floors[name] = floors[name].norm(dim=1, keepdim=True)
        exact[f"{name} terms"] = torch.ones_like(exact[name])
    return exact, plain, floors, sizes


def _distance(a, b):
    """|a - b|, but 0 between equal infinities."""
    return (a - b).abs().masked_fill(a == b, 0)


def _largest(tensor):
    return tensor.max() if tensor.numel() else tensor.new_zeros(())


def _report(name, value, target, wrong):
    error = _distance(value, target.exact)
    excess = (error / target.allowed).nan_to_num(nan=0, posinf=1e300).masked_fill(~wrong, -1)
    worst = tuple(index.item() for index in torch.unravel_index(excess.argmax(), excess.shape))
    lines = [
        f"{name}: {_count(wrong)} wrong, at {_locate(wrong, target.axes)}",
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
        f"  {int(mask.sum())} of them {kind}, at {_locate(mask, target.axes)}"
        for kind, condition in kinds.items()
        if (mask := wrong & condition).any()
    ]
    return "\n".join(lines)


def _count(mask):
    return f"{int(mask.sum())} of {mask.numel()} elements"


def _locate(mask, axes, most_ranges=10):
    """Such as "batch 1, row 64-127,192, head all, channel 0-7"."""
    places = []
    mask = torch.atleast_1d(mask)
    for axis, name in enumerate(axes[-mask.ndim :]):
        hit = mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1).cpu()
        edges = torch.nn.functional.pad(hit.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
        ranges = [str(begin) if end == begin + 1 else f"{begin}-{end - 1}" for begin, end in edges]
        if len(ranges) > most_ranges:
            ranges[most_ranges - 1 : -1] = ["..."]
        places.append(f"{name} {'all' if hit.all() else ','.join(ranges)}")
    return ", ".join(places)
