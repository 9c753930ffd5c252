"""Sums over very many keys or queries do not drift, although tensor cores truncate as they accumulate.

Positive terms show a drift best, so most results here are known in closed form.
"""

import pytest
import torch

import foveal
from support.backends import CPU, FP16, FP32, GPU, GPU_TILINGS, on
from support.caches import GPU_FP32
from support.cases import check, differentiate, run
from support.functions import ScoreMod, seeded
from support.hard_inputs import with_means
from support.key_indices import indexed

pytestmark = pytest.mark.xdist_group("long-rows")
CPU_FP16 = CPU.but(dtype=FP16, head_size=16)


def normal(backend, rows, seed, heads=1):
    generator = torch.Generator(backend.device).manual_seed(seed)
    return torch.randn(
        1, rows, heads, backend.head_size, generator=generator, device=backend.device, dtype=backend.dtype
    )


def assert_near(tensor, value, dtype, roundings=1):
    """In float32, the bound is that of the three-product form that a GPU uses for it."""
    __tracebackhide__ = True
    spacing = 2**-17 if dtype is FP32 else torch.finfo(dtype).eps
    assert (tensor.double() / value - 1).abs().max().item() <= roundings * spacing / 2


@on(CPU_FP16, CPU, *GPU_TILINGS[:3], GPU_FP32)
@pytest.mark.parametrize("queries", [1, 20_000], ids=["decode", "prefill"])
def test_a_mean_of_ones(backend, queries):
    keys = 1 << 20
    if not backend.is_gpu or backend.dtype is FP32:
        queries = min(queries, 200)
    k = normal(backend, keys, 0)
    out = foveal.attention(normal(backend, queries, 1) / 4, k, torch.ones_like(k), out_dtype=FP32)
    assert_near(out, 1, FP32 if backend.dtype is FP32 else FP16)


@on(GPU.but(head_size=256), GPU.but(head_size=136), GPU.but(head_size=192, value_size=128))
def test_a_carry_and_a_result_that_share_half_a_stage(backend):
    """On Hopper, most blocks take a second item, whose carry follows the first one's result."""
    check(with_means(backend.case((2, 2100), (2, 3300), (6, 6))).forward_only())


@on(GPU)
def test_a_cache_that_one_block_walks_alone(backend):
    """So many sequences fill the GPU that none is split."""
    k = normal(backend, 1 << 20, 0).expand(600, -1, -1, -1)
    q = normal(backend, 600, 1).transpose(0, 1) / 4
    assert_near(foveal.attention(q, k, torch.ones_like(k[:1]).expand_as(k), out_dtype=FP32), 1, FP16)


@on(CPU_FP16, GPU, GPU_TILINGS[4])
@pytest.mark.parametrize("heads", [1, 16], ids=["one-head", "grouped"])
def test_key_gradients_over_many_queries(backend, heads):
    """Scores are 0, so P = 1 / keys. Half of the values are 1 and half are -1, so dS = +-P * dO."""
    rows, keys = ((1 << 20) // heads, 1 << 15) if backend.is_gpu else ((1 << 17) // heads, 64)
    case = backend.case((1, 1), (1, keys), heads=(1, 1), scale=1.0)
    q = torch.zeros(1, rows, heads, backend.head_size, dtype=backend.dtype, device=backend.device)
    grad_out = q.clone()
    q[..., 0], case.k[..., 0] = 1 + normal(backend, rows, 0, heads)[..., 0].abs(), 0
    grad_out[..., 0] = (1 + normal(backend, rows, 1, heads)[..., 0].abs()) * (keys / 2**12)
    case.v[:, ::2, :, 0], case.v[:, 1::2, :, 0] = 1, -1
    results = differentiate(case.but(q=q, grad_out=grad_out))

    terms = grad_out[..., 0].double() / keys
    assert_near(results["dv"][..., 0], terms.sum(), FP16, roundings=2)
    assert_near(results["dk"][..., 0].abs(), (terms * q[..., 0]).sum(), FP16, roundings=2)


@on(CPU_FP16, GPU, GPU_TILINGS[4])
def test_query_gradients_over_many_keys(backend):
    """Scores are 0, and the sign of a key's channel is that of its dS, so all terms of dQ are positive."""
    rows, keys = (20_000, 1 << 20) if backend.is_gpu else (16, 1 << 18)
    case = backend.case((1, rows), (1, 1), heads=(1, 1), scale=1.0)
    k = torch.zeros(1, keys, 1, backend.head_size, dtype=backend.dtype, device=backend.device)
    v, grad_out = k.clone(), torch.zeros_like(case.q)
    v[:, ::2, :, 0], v[:, 1::2, :, 0], grad_out[..., 0] = 1, -1, 1024
    k[..., 0] = v[..., 0] * (1 + normal(backend, keys, 0)[..., 0].abs())
    results = differentiate(case.but(q=torch.zeros_like(case.q), k=k, v=v, grad_out=grad_out))
    assert_near(results["dq"][..., 0], 1024 * k[..., 0].double().abs().mean(), FP16, roundings=2)


def halved(score, b, h, i, j):
    return score / 2


# Query heads, queries, keys, and the keys that each query names.
LONG_AXES = {"queries": (1, 20_000, 32, 32), "scores": (1, 1000, 1000, 200), "heads": (512, 8, 8, 8)}


@on(CPU.but(head_size=4), GPU_FP32.but(name="sm80", head_size=8))
@pytest.mark.parametrize("long_axis", LONG_AXES)
@pytest.mark.parametrize("axes", ["11", "1K", "Q1", "QK"])
@pytest.mark.parametrize("kind", ["plain", "function", "indexed", "indexed-function"])
def test_float32_gradients_of_many_terms(backend, long_axis, axes, kind):
    """A bias, the sinks and one key head collect terms from everywhere, and most terms are positive."""
    heads, queries, keys, named = LONG_AXES[long_axis]
    case = backend.case((1, queries), (1, keys), (heads, 1), lse_gradient=True)
    case = case.but(
        grad_out=case.grad_out + 1,
        grad_lse=case.grad_lse.abs() + 1,
        bias=seeded(backend.device, 1, 1, queries if "Q" in axes else 1, keys if "K" in axes else 1),
        sinks=seeded(backend.device, heads, seed=1),
        score_mod=ScoreMod(halved) if "function" in kind else None,
    )
    if backend.is_gpu and "function" in kind:
        # These have a known exception; see Accuracy in docs/api.md.
        case = case.but(frozen=("dsinks", "dbias0") if axes[1] == "1" else ("dsinks",))
    check(indexed(case, named) if "indexed" in kind else case)


@on(*GPU_TILINGS)
def test_several_chunks_against_the_reference(backend):
    """The row maximum moves between chunks, so the carries must be rescaled."""
    case = with_means(backend.case((1, 200), (1, 35_000), heads=(1, 1)))
    case.q[:, ::3, :, 0], case.q[:, 1::3, :, 0] = 8, -8
    case.k[..., 0] = torch.linspace(-15, 15, 35_000)[:, None]
    check(case)
    check(backend.case((1, 35_000), (1, 200), heads=(2, 1)))


@on(*GPU_TILINGS[:3])
def test_lengths_round_the_ends_of_chunks(backend):
    """Row i sees i + 1 keys, and value j is j + 1."""
    case = backend.case((1, 9000), (1, 9000), heads=(1, 1), causal=True, out_dtype=FP32)
    position = torch.arange(1, 9001, device=backend.device)
    v = position[None, :, None, None].to(backend.dtype).expand_as(case.v).contiguous()
    out = run(case.but(q=torch.zeros_like(case.q), v=v), backward=False)["out"]
    assert_near(out, v.double().cumsum(1) / position[:, None, None], FP16)
