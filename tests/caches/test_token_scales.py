"""An fp8 cache with a scale for each token and head."""

import math

import pytest
import torch

import foveal
from support.appending import appending, by_slots, expected, rotary_tables
from support.backends import BF16, CPU, FP16, FP32, GPU, on
from support.caches import CPU_BF16, FP8, GPU_BF16, cached, each_fp8_dtype, paged
from support.cases import check, run
from support.features import with_sinks
from support.hard_inputs import with_peaks
from support.strides import STRIDES

# The sm90 tile kernel does not take these scales, so Hopper runs the sm80 one.
SM80 = GPU_BF16.but(name="sm80")
each_backend = on(CPU_BF16, SM80)
LENGTHS = [300, 170, 151]


def by_token(case, dtype=FP8, names="kv"):
    """Tokens differ in size by up to 64 times, so that another token's scale would show. Padding's is NaN."""
    generator = torch.Generator().manual_seed(0)
    changes = {}
    for name in "kv":
        values = getattr(case, name).float()
        if name in names:
            sizes = 2 ** -(6 * torch.rand(*values.shape[:-1], 1, generator=generator)).to(values.device)
            scale = values.abs().amax(-1, keepdim=True) / torch.finfo(dtype).max
            changes |= {name: (values / scale).to(dtype), f"{name}_scale": 2 * sizes * scale}
        else:
            changes |= {name: (values * 64).to(dtype), f"{name}_scale": 1 / 64}
    return case.forward_only().but(**changes)


@each_backend
@each_fp8_dtype
@pytest.mark.parametrize("page_size", [None, 1, 16])
@pytest.mark.parametrize("queries", [1, 150, [150, 0, 3]], ids=["decode", "prefill", "mixed"])
def test_layouts(backend, fp8, page_size, queries):
    case = with_peaks(cached(backend, queries, LENGTHS))
    check(by_token(paged(case, page_size) if page_size else case, fp8))


@each_backend
def test_rows_that_only_the_decode_kernel_reads(backend):
    check(by_token(paged(cached(backend.but(head_size=72), [40, 1, 3], LENGTHS))))


@each_backend
def test_packed_keys(backend):
    """Here `total` equals B, so only the last axis tells these scales from those for each sequence."""
    check(by_token(backend.packed([2, 0, 1], [2, 0, 1], heads=(4, 2))))


@each_backend
@pytest.mark.parametrize("name", "kv")
def test_beside_a_scale_for_the_whole_cache(backend, name):
    check(by_token(paged(cached(backend, 3, LENGTHS)), names=name))


@on(CPU.but(dtype=FP16), GPU.but(name="sm80"))
def test_with_other_features(backend):
    check(by_token(with_sinks(paged(cached(backend, 40, LENGTHS, window=(99, 0), softcap=5.0)))))


@each_backend
@pytest.mark.parametrize("layout", STRIDES)
def test_strided_scales(backend, layout):
    case = by_token(paged(cached(backend, 3, LENGTHS)))
    strided = case.but(**{name: STRIDES[layout](case.options[name]) for name in ("k_scale", "v_scale")})
    assert torch.equal(run(strided)["out"], run(case)["out"])


@each_backend
def test_expanded_heads_keep_their_own_scales(backend):
    case = by_token(cached(backend, 2, LENGTHS))
    check(case.but(k=case.k[:, :, :1].expand(case.k.shape), v=case.v[:, :, :1].expand(case.v.shape)))


@pytest.mark.gpu
def test_a_call_that_names_no_back_end_finds_a_kernel():
    check(by_token(paged(cached(GPU_BF16, 1, LENGTHS))))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda scale: scale[..., 0], ValueError, r"k_scale has shape \[3, 305, 2\].*\[3, 305, 2, 1\]"),
        (lambda scale: scale[:, :9], ValueError, r"k_scale has shape \[3, 9, 2, 1\]"),
        (lambda scale: scale.requires_grad_(), ValueError, "k_scale requires grad"),
    ],
    ids=["no-last-axis", "too-few", "requires-grad"],
)
def test_attention_refuses(change, error, message):
    case = by_token(cached(CPU_BF16, 1, LENGTHS))
    with pytest.raises(error, match=message):
        run(case.but(k_scale=change(case.options["k_scale"])))


def scaled_append(backend, dtype=FP8, rotates=True):
    rotary = rotary_tables(backend, 48, 8) if rotates else None
    call = appending(backend, [0, 15, 31, 7], [19, 0, 1, 9], page_size=16, cache_dtype=dtype, rotary=rotary)
    k_scale, v_scale = torch.full((2, *call.k_cache.shape[:-1], 1), -7.0, device=backend.device)
    sizes = torch.logspace(-3, 3, len(call.k), device=backend.device)[:, None, None].to(backend.dtype)
    return call.but(k=call.k * sizes, v=call.v / sizes, k_scale=k_scale, v_scale=v_scale)


def check_scaled_append(call, append=foveal.append_kv):
    """Against the same append into float32 caches that start as NaN."""
    __tracebackhide__ = True
    unwritten = {name: torch.full(getattr(call, name).shape, math.nan) for name in ("k_cache", "v_cache")}
    real = expected(call.but(**unwritten))
    before = call.k_cache.float().cpu(), call.v_cache.float().cpu()
    call.run(append)
    for name, earlier in zip("kv", before, strict=True):
        cache, values = getattr(call, f"{name}_cache").cpu(), real[f"{name}_cache"]
        largest = torch.tensor(torch.finfo(cache.dtype).max)
        scale = (
            values.abs().amax(-1, keepdim=True).clamp(min=2**-100).div(largest.expand(*cache.shape[:-1], 1))
        )
        assert torch.equal(getattr(call, f"{name}_scale").cpu(), scale.nan_to_num(-7))
        stored = (values / scale).clamp(-largest, largest).to(cache.dtype).float()
        assert torch.equal(cache.float(), torch.where(values.isnan(), earlier, stored))


@each_fp8_dtype
@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize("addressing", [by_slots, lambda call: call], ids=["slots", "lengths"])
def test_append_fits_a_scale_to_each_token_and_head(backend, fp8, rotates, addressing):
    check_scaled_append(addressing(scaled_append(backend, fp8, rotates)))


def test_a_token_of_zeros_is_stored_as_zeros(backend):
    call = scaled_append(backend)
    call.k[3] = call.v[4] = 0
    check_scaled_append(call)
    assert not call.k_cache.float().isnan().any()


@each_backend
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_shows_in_attention(backend, bad):
    k, v, q = torch.ones(3, 1, 1, 1, 32, dtype=BF16, device=backend.device)
    caches = torch.zeros(2, *k.shape, device=backend.device).to(FP8)
    scales = dict(zip(("k_scale", "v_scale"), torch.zeros(2, 1, 1, 1, 1, device=backend.device), strict=True))
    v[..., 5] = bad
    foveal.append_kv(*caches, k, v, backend.indices([0]), **scales)
    assert foveal.attention(q, *caches, **scales)[..., 5].isnan().all()


@each_backend
def test_they_keep_small_tokens_that_one_scale_would_lose(backend):
    case = cached(backend, 1, [64], heads=(2, 2), capacity=64)
    v = case.v.clone()
    v[:, 0] *= 1e6
    hidden_first = torch.arange(64, device=backend.device) > 0
    wanted = foveal.attention(case.q, case.k, v, mask=hidden_first).float()

    def error(**scales):
        caches = torch.zeros(2, *v.shape, device=backend.device).to(FP8)
        foveal.append_kv(*caches, case.k, v, backend.indices([0]), **scales)
        return (
            foveal.attention(case.q, *caches, mask=hidden_first, **scales) - wanted
        ).norm() / wanted.norm()

    k_scale, v_scale = torch.empty(2, *v.shape[:-1], 1, device=backend.device)
    assert error(k_scale=k_scale, v_scale=v_scale) < 0.08
    assert error(k_scale=0.01, v_scale=v.abs().max().item() / 448) > 0.5


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_append_writes_the_scales(backend, compiler):
    torch.compiler.reset()
    check_scaled_append(
        scaled_append(backend), torch.compile(foveal.append_kv, fullgraph=True, backend=compiler)
    )


def test_a_write_to_the_scales_is_recorded_for_autograd():
    call = scaled_append(CPU)
    versions = call.k_scale._version
    call.run()
    assert call.k_scale._version > versions


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda call: {"k_scale": call.k_scale.half()}, TypeError, "k_scale has dtype float16"),
        (lambda call: {"v_scale": call.v_scale[..., 0]}, ValueError, r"v_scale has shape .*\[14, 16, 2, 1\]"),
        (lambda call: {"v_scale": call.k_scale}, ValueError, "v_scale shares memory with k_scale"),
        (lambda call: {"k_scale": call.k_scale[:1].expand(14, -1, -1, -1)}, ValueError, "overlaps itself"),
        (
            lambda call: {"k_cache": call.k_cache.to(FP32), "v_cache": call.v_cache.to(FP32)},
            ValueError,
            "fp8",
        ),
    ],
    ids=["half", "no-last-axis", "shared", "expanded", "not-fp8"],
)
def test_append_refuses(changes, error, message):
    call = scaled_append(CPU)
    with pytest.raises(error, match=message):
        call.but(**changes(call)).run()


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("lengths", [[40], [40, 17]], ids=str)
def test_under_vmap(page_size, lengths):
    case = cached(CPU_BF16, 2, lengths)
    case = by_token(paged(case, page_size) if page_size else case)

    def attend(q, v_scale):
        return foveal.attention(q, case.k, case.v, **case.options | {"v_scale": v_scale})

    queries, v_scale = torch.stack([case.q, -case.q, 2 * case.q]), case.options["v_scale"]
    wanted = torch.stack([attend(q, v_scale) for q in queries])
    assert torch.equal(torch.vmap(attend, (0, None))(queries, v_scale), wanted)
    scales = torch.stack([v_scale, 2 * v_scale, 4 * v_scale])
    assert torch.equal(
        torch.vmap(attend)(queries, scales), wanted * torch.tensor([1, 2, 4]).view(3, 1, 1, 1, 1)
    )
