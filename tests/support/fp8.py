"""Cases with fp8 queries, and the bound that they are held to."""

import math

import torch

import foveal
from support import reference
from support.accuracy import Expected
from support.backends import BF16
from support.caches import FP8
from support.cases import poisoned_allocations

# What rounding to e4m3 can change a weight by, as a share of the rounded one.
WEIGHT_ERROR = 1 / 15


def _drawn(case, pattern, draw):
    """A scale for q, k and v each. "token" gives q one for each row and head."""
    queries, _ = reference.layouts(case.q, case.k, case.options)
    sizes = {"1": 1, "B": len(queries.lengths), "H": case.k.shape[-2]}
    by_head = [sizes[letter] for letter in ("BH" if pattern == "token" else pattern)]
    of_q = (*case.q.shape[:-1], 1) if pattern == "token" else by_head
    return {
        f"{name}_scale": draw(shape).to(case.q.device)
        for name, shape in zip("qkv", (of_q, by_head, by_head), strict=True)
    }


def in_fp8(case, pattern="token", seed=0):
    """The case's values, roughly, in e4m3 with scales of any size."""
    generator = torch.Generator().manual_seed(seed)
    scales = _drawn(case, pattern, lambda shape: (0.5 + torch.rand(shape, generator=generator)) / 64)
    q, k, v = ((64 * x.float()).clamp(-448, 448).to(FP8) for x in case.inputs)
    return case.forward_only().but(q=q, k=k, v=v, **scales)


def with_exact_weights(case, pattern="token", seed=0):
    """Every weight is a power of two, which e4m3 holds. So the ordinary rule applies."""
    generator = torch.Generator().manual_seed(seed)
    scales = _drawn(case, pattern, lambda shape: torch.randint(2, shape, generator=generator) / 8 - 1 / 16)
    # q and k are -1, 0 or 1, and about two products of a pair's are not 0. NaN stays NaN.
    share = min(math.sqrt(2 / case.q.shape[-1]), 0.5)
    cut = torch.special.ndtri(torch.tensor(1 - share / 2)).item()
    q, k = ((16 * (x.float() / cut).trunc().clamp(-1, 1)).to(FP8) for x in (case.q, case.k))
    v = (16 * case.v.float()).to(FP8)
    return case.forward_only().but(q=q, k=k, v=v, scale=math.log(2), **scales)


def widened(case):
    """The same call with its queries' real values in bf16."""
    scale = torch.as_tensor(case.options.get("q_scale", 1.0), device=case.q.device)
    if scale.dim() <= 2:
        queries, _ = reference.layouts(case.q, case.k, case.options)
        batch, key_heads = len(queries.lengths), case.k.shape[-2]
        by_head = scale.expand(batch, key_heads).repeat_interleave(case.q.shape[-2] // key_heads, 1)
        scale = queries.scatter(by_head[:, :, None, None].expand(-1, -1, queries.longest, 1))
    return case.but(q=(case.q.float() * scale).to(BF16), q_scale=None)


def run(case):
    with poisoned_allocations():
        out, lse = foveal.attention(*case.inputs, return_lse=True, **case.options)
    assert out.dtype == (case.options.get("out_dtype") or BF16)
    return {"out": out, "lse": lse}


def check_exact(case):
    """For `with_exact_weights`."""
    __tracebackhide__ = True
    results = run(case)
    Expected(widened(case)).check(results)
    return results


def check(case):
    """The ordinary rule, and what rounding each weight and each product of a score may add to it."""
    __tracebackhide__ = True
    twin, results = widened(case), run(case)
    expected = Expected(twin)
    out, lse = expected.targets["out"], expected.targets["lse"]
    v_scale = torch.as_tensor(twin.options.get("v_scale", 1.0)).abs()
    mean_size = Expected(twin.but(v=twin.v.float().abs().to(FP8), v_scale=v_scale)).targets["out"].exact
    out.allowed += WEIGHT_ERROR * (mean_size + out.exact.abs())
    lse.allowed += WEIGHT_ERROR * ~lse.empty
    expected.check(results)
    # That bound is for errors that all point one way. They do not.
    assert (results["out"] - out.exact).norm() <= 0.035 * out.exact.norm()
    return results
