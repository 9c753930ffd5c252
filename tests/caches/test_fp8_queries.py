"""q, k and v in e4m3. Hopper multiplies them in fp8, and everything else widens them."""

import math

import pytest
import torch

import foveal
from support import fp8
from support.accuracy import assert_identical
from support.backends import FP16, FP32, on
from support.caches import CPU_BF16, E5M2, FP8, GPU_BF16, cached, each_fp8_backend, paged
from support.features import (
    BLOCKS,
    MASK_MOD,
    SCORE_MOD,
    Bias,
    visible_between,
    with_biases,
    with_features,
    with_sinks,
)
from support.key_indices import indexed
from support.strides import STRIDES

SIZES = [(32, 32), (64, 64), (80, 80), (128, 128), (192, 128), (160, 160), (256, 256), (320, 320)]


@each_fp8_backend
@pytest.mark.parametrize(("head_size", "value_size"), SIZES)
def test_head_sizes(backend, head_size, value_size):
    case = backend.but(head_size=head_size, value_size=value_size).case((2, 300), (2, 421), causal=True)
    fp8.check_exact(fp8.with_exact_weights(case))
    fp8.check(fp8.in_fp8(case))


LAYOUTS = {
    "long": lambda backend: backend.case((3, 1100), (3, 1100), (6, 6)),
    "grouped": lambda backend: backend.case((2, 150), (2, 333), (6, 2), causal=True),
    "packed": lambda backend: backend.packed([200, 0, 3, 140], [260, 9, 300, 77], (4, 2), causal=True),
    "padded": lambda backend: backend.case(
        (2, 300), (2, 300), seqlens_q=[300, 141], starts_k=[0, 37], seqlens_k=[250, 200]
    ),
    "window": lambda backend: backend.case((1, 200), (1, 700), window=(150, 3)),
    "split-keys": lambda backend: backend.case((1, 200), (1, 5000), (1, 1)),
    "decode": lambda backend: cached(backend, 1, [700, 0, 70]),
    "mixed": lambda backend: paged(cached(backend, [200, 1, 3], [500, 1200, 9], max_seqlen_q=4)),
    "pages-of-64": lambda backend: paged(cached(backend, 200, [900, 200]), 64),
    "pages-of-1": lambda backend: paged(cached(backend, 200, [900, 200], window=(300, 0)), 1),
}


@each_fp8_backend
@pytest.mark.parametrize("pattern", ["token", "BH"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, pattern):
    case = LAYOUTS[layout](backend)
    if "page_table" not in case.options:
        case = case.with_padding(math.nan)
    fp8.check_exact(fp8.with_exact_weights(case, pattern))


def with_columns(case):
    keys = torch.arange(case.k.shape[1], device=case.k.device)
    return case.but(column_mask=visible_between(keys - 40, keys + 170))


def with_dense_mask(case):
    visible = torch.rand(2, 1, 300, 300, generator=torch.Generator().manual_seed(0)) < 0.5
    return case.but(mask=visible.to(case.q.device))


MASKS = {
    "columns": with_columns,
    "dense": with_dense_mask,
    "function": lambda case: with_features(case, MASK_MOD),
    "blocks": lambda case: with_features(case, BLOCKS, seed=4),
    "key-indices": lambda case: indexed(case, 100),
}


@each_fp8_backend
@pytest.mark.parametrize("mask", MASKS)
def test_masks(backend, mask):
    fp8.check_exact(fp8.with_exact_weights(MASKS[mask](backend.case((2, 300), (2, 300), (4, 2)))))


TERMS = {
    "softcap": lambda case: case.but(softcap=2.0),
    "alibi": lambda case: case.but(alibi_slopes=torch.tensor([0.5, 0.1, 0.02, 0], device=case.q.device)),
    "bias": lambda case: with_biases(case, [Bias(), Bias("1K", fp32=True)], ["1H", "11"]),
    "huge-bias": lambda case: case.but(bias=torch.full((1, 300), 2.0**10, device=case.q.device)),
    "sinks": with_sinks,
    "function": lambda case: with_features(case, SCORE_MOD),
    "dropout": lambda case: case.but(dropout_p=0.25, rng_state=(1, 2)),
    "batch-invariant": lambda case: case.but(batch_invariant=True),
    "negative-scale": lambda case: case.but(scale=-0.1),
    "fp16-out": lambda case: case.but(out_dtype=FP16),
    "fp32-out": lambda case: case.but(out_dtype=FP32),
}


@each_fp8_backend
@pytest.mark.parametrize("terms", TERMS)
def test_other_options(backend, terms):
    fp8.check(fp8.in_fp8(TERMS[terms](backend.case((2, 300), (2, 300), (4, 2), causal=True))))


@each_fp8_backend
@pytest.mark.parametrize("count", [1, 2])
def test_float16_biases_lose_no_bits(backend, count):
    case = fp8.in_fp8(backend.case((2, 200), (2, 200), (4, 2)))
    biases = torch.randn(count, 200, 200, generator=torch.Generator().manual_seed(0)).to(case.q.device, FP16)
    narrow, wide = (
        foveal.attention(*case.inputs, **case.options, bias=x[0] if count == 1 else x.unbind())
        for x in (biases, biases.float())
    )
    assert torch.equal(narrow, wide)


@each_fp8_backend
@pytest.mark.parametrize("pattern", ["", "H", "B1"])
def test_scales_broadcast(backend, pattern):
    fp8.check(fp8.in_fp8(backend.case((2, 200), (2, 200), (4, 2)), pattern))


@each_fp8_backend
def test_a_scale_of_zero_and_no_scale(backend):
    case = fp8.with_exact_weights(backend.case((2, 200), (2, 200), (4, 2), causal=True))
    fp8.check_exact(case.but(q_scale=0.0))
    assert_identical(fp8.run(case.but(q_scale=None)), fp8.run(case.but(q_scale=1.0)))


@each_fp8_backend
def test_largest_scores(backend):
    case = fp8.with_exact_weights(backend.case((1, 200), (1, 700), (4, 2), causal=True))
    _, largest = foveal.attention(*case.inputs, **case.options, return_max=True)
    twin = fp8.widened(case)
    torch.testing.assert_close(largest, foveal.attention(*twin.inputs, **twin.options, return_max=True)[1])


@each_fp8_backend
@pytest.mark.parametrize("strides", STRIDES)
def test_any_strides_of_queries(backend, strides):
    case = fp8.in_fp8(backend.case((2, 200), (2, 200), (4, 2)))
    q = STRIDES[strides](case.q.view(torch.uint8)).view(FP8)
    scale = STRIDES[strides](case.options["q_scale"])
    clean = case.but(q=q.contiguous(), q_scale=scale.contiguous())
    assert_identical(fp8.run(case.but(q=q, q_scale=scale)), fp8.run(clean))


def weights_of_one_tile(backend, keys, q_scale):
    """[queries, keys]: each key's weight, beside a first key whose score is 0."""
    q, k = torch.zeros(1, len(q_scale), 1, 128), torch.zeros(1, 128, 1, 128)
    q[..., 0], k[0, 1:, 0, 0] = 1, keys
    q, k, v = (x.to(FP8).to(backend.device) for x in (q, k, torch.eye(128)[None, :, None]))
    q_scale = q_scale.view(1, -1, 1, 1).to(backend.device)
    out = foveal.attention(q, k, v, q_scale=q_scale, scale=math.log(2), out_dtype=FP32)[0, :, 0].cpu()
    return out[:, 1:] / out[:, :1]


@each_fp8_backend
def test_every_weight_is_rounded_to_a_near_e4m3(backend):
    exponents = torch.arange(13 * 256) / 256
    weights = weights_of_one_tile(backend, -1, exponents)
    assert (2 ** -exponents[:, None] / weights - 1).abs().max() <= fp8.WEIGHT_ERROR


@each_fp8_backend
def test_a_nan_key_shows_in_any_place_of_a_tile(backend):
    for place in range(32):
        keys = torch.zeros(127).index_fill(0, torch.tensor(place), math.nan)
        assert weights_of_one_tile(backend, keys, torch.ones(300)).isnan().all()


KEYS = 128_000


def attend_to_a_long_row(backend, log2_weights, v):
    """Every query has these weights. On a GPU they are so many that each block takes all the keys."""
    q = torch.zeros(1, *((1024, 33) if backend.is_gpu else (3, 1)), 128)
    k = torch.zeros(1, KEYS, 1, 128)
    q[..., 0], k[0, :, 0, 0] = 1, log2_weights
    q, k, v = (x.to(FP8).to(backend.device) for x in (q, k, v.expand(KEYS, 128)[None, :, None].contiguous()))
    out = foveal.attention(q, k, v, scale=math.log(2), out_dtype=FP32)
    exact = (k[0, :, 0, 0].double() * math.log(2)).softmax(0) @ v[0, :, 0].double()
    return out, exact.float().expand_as(out)


@each_fp8_backend
@pytest.mark.parametrize("place", [0, 61_234, KEYS - 1])
def test_a_needle(backend, place):
    generator = torch.Generator().manual_seed(place)
    log2_weights = torch.randint(-2, 3, (KEYS,), generator=generator).float()
    log2_weights[place] = 18
    out, exact = attend_to_a_long_row(backend, log2_weights, torch.randn(KEYS, 128, generator=generator) + 1)
    torch.testing.assert_close(out, exact, rtol=0, atol=5e-3)


@each_fp8_backend
@pytest.mark.parametrize("place", [0, KEYS - 1])
def test_a_long_tail_of_faint_weights(backend, place):
    """Each is far too small for e4m3 beside the heavy key, yet together they weigh an eighth as much."""
    log2_weights, v = torch.zeros(KEYS), torch.ones(KEYS, 1)
    log2_weights[place], v[place] = 20, 0
    torch.testing.assert_close(*attend_to_a_long_row(backend, log2_weights, v), rtol=3e-3, atol=0)


@each_fp8_backend
def test_a_mean_of_ones(backend):
    log2_weights = 3 * torch.randn(KEYS, generator=torch.Generator().manual_seed(0))
    out, _ = attend_to_a_long_row(backend, log2_weights, torch.ones(KEYS, 1))
    torch.testing.assert_close(out, torch.ones_like(out), rtol=1e-3, atol=0)


@on(GPU_BF16)
def test_hopper_multiplies_in_fp8_and_copies_nothing(backend):
    case = fp8.in_fp8(backend.case((2, 2048), (2, 2048), (16, 16)))
    text = foveal.explain(*case.inputs, **case.options)
    assert ("multiplies in fp8" in text) == ("copy: q" not in text) == (backend.name == "sm90")


@on(CPU_BF16)
def test_every_way_of_calling(backend):
    case = fp8.in_fp8(backend.case((2, 40), (2, 50), (4, 2), causal=True))

    def attend(q, q_scale, **more):
        return foveal.attention(q, case.k, case.v, **case.options | {"q_scale": q_scale} | more)

    arguments = case.q, case.options["q_scale"]
    expected = attend(*arguments)
    assert torch.equal(attend(*arguments, out=torch.empty_like(expected)), expected)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*arguments), expected)
    assert torch.equal(torch.vmap(attend)(*(x.expand(2, *x.shape) for x in arguments))[1], expected)
    with torch.autocast("cpu", FP16):
        assert torch.equal(attend(*arguments), expected)


X = torch.zeros(1, 4, 2, 16)
E4 = X.to(FP8)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ((E4, X.bfloat16(), X.bfloat16()), {}, TypeError, "k has dtype bfloat16.* float8_e4m3 like q"),
        ((E4, X.to(E5M2), X.to(E5M2)), {}, TypeError, "k has dtype float8_e5m2.* float8_e4m3 like q"),
        ((X.to(E5M2),) * 3, {}, TypeError, "q has dtype float8_e5m2"),
        ((X.bfloat16(), E4, E4), {"q_scale": 2.0}, ValueError, "q_scale is given, but q has dtype bfloat16"),
        ((E4,) * 3, {"q_scale": torch.ones(3)}, ValueError, r"q_scale has shape \[3\].* shape of q"),
        ((E4,) * 3, {"q_scale": torch.ones(1, 4, 2, 16)}, ValueError, "q_scale has shape"),
        (
            (E4,) * 3,
            {"out_dtype": FP8},
            TypeError,
            "out_dtype is torch.float8_e4m3fn; it must be torch.bfloat16",
        ),
        ((E4,) * 3, {"out": E4.clone()}, TypeError, "out has dtype float8_e4m3"),
        ((E4,) * 3, {"bias": torch.zeros(4, 4).double()}, TypeError, "bias .* bfloat16 or float32"),
    ],
)
def test_refusals(inputs, options, error, message):
    with pytest.raises(error, match=message):
        foveal.attention(*inputs, **options)


def test_there_is_no_backward():
    out = foveal.attention(E4.clone().requires_grad_(), E4, E4)
    with pytest.raises(ValueError, match="fp8 queries have no backward"):
        out.sum().backward()
