"""Dtypes, head sizes, lengths, heads and score ranges, against the reference."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import foveal
from support.accuracy import Expected
from support.backends import (
    BF16,
    CPU,
    FP16,
    FP32,
    GPU,
    GPU_BACKEND,
    GPU_TILINGS,
    Backend,
    cpu_only,
    each_dtype,
    each_tiling,
    on,
)
from support.cases import GRADIENTS, check, run
from support.features import KERNELS, on_pairs, with_features

UNEQUAL_SIZES = [(192, 128), (64, 128), (128, 64), (64, 256), (256, 64), (24, 40)]
GPU_VARIANTS = dict.fromkeys(
    [
        *GPU_TILINGS,
        *(Backend(GPU_BACKEND, BF16, size) for size in range(16, 257, 16)),
        *(Backend(GPU_BACKEND, BF16, *sizes) for sizes in UNEQUAL_SIZES),
        *(Backend(GPU_BACKEND, FP16, size) for size in (20, 256)),
        *(Backend(GPU_BACKEND, BF16, size, deterministic=True) for size in (8, 72, 128, 160)),
        Backend(GPU_BACKEND, BF16, 192, 128, deterministic=True),
        Backend(GPU_BACKEND, BF16, 64, 256, deterministic=True),
        *(Backend(GPU_BACKEND, BF16, size) for size in (1, 8, 20, 33, 72, 100, 255)),
    ]
)
TILE_EDGES = [
    edge + offset for edge in (32, 64, 80, 96, 112, 128, 160, 176, 192, 256, 384) for offset in (-1, 0, 1)
]


# These two come first so that parallel workers each compile different kernels, which later tests then share.
@on_pairs(KERNELS)
def test_each_combination_of_features(backend, features):
    cases = [
        backend.case((2, 200), (2, 264), heads=(4, 2), lse_gradient=True),
        backend.packed([300, 3, 65], [281, 70, 7], causal=True),
    ]
    for seed, case in enumerate(cases):
        check(with_features(case, features, seed).with_padding(torch.nan))


@on(*GPU_VARIANTS, *(CPU.but(head_size=size, value_size=value_size) for size, value_size in UNEQUAL_SIZES))
def test_head_sizes(backend):
    check(backend.case((1, 384), (1, 384), heads=(1, 1)))
    check(backend.case((2, 333), (2, 421), heads=(4, 2), causal=True))
    check(backend.packed([200, 3, 65], [201, 70, 7], window=(90, 20)).with_padding(torch.nan))


@cpu_only
@pytest.mark.parametrize(
    "dtype", [FP32, *(pytest.param(x, marks=pytest.mark.slow) for x in (FP16, BF16))], ids=str
)
def test_every_head_size(backend, dtype):
    for size in range(1, 257):
        value_size = size if dtype == FP32 else 257 - size
        check(
            backend.but(dtype=dtype, head_size=size, value_size=value_size).case(
                (1, 9), (1, 19), heads=(1, 1), seed=size
            )
        )


@on(CPU.but(dtype=FP16), CPU.but(dtype=BF16), *GPU_TILINGS[:3], GPU_TILINGS[3])
def test_fp32_output(backend):
    case = backend.case((2, 210), (2, 300), heads=(4, 2), causal=True, seqlens_q=[210, 77], out_dtype=FP32)
    out = check(case)["out"][0]
    assert (out != out.to(backend.dtype)).float().mean() > 0.9, "the output went through the narrow dtype"


@on(CPU, GPU, GPU_TILINGS[4])
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-30, 0.01, 1, 3.0])
def test_scale(backend, scale):
    check(backend.case((2, 150), (2, 270), scale=scale, causal=True, seqlens_k=[270, 100], lse_gradient=True))


def test_defaults(backend):
    case = backend.case((2, 70), (2, 90))
    Expected(case).check({"out": foveal.attention(*case.inputs)})


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
def test_dtypes(backend, causal):
    check(backend.case((2, 300), (2, 300), causal=causal))


@each_tiling
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.one_gpu_case_in(2)
def test_lengths_round_tile_edges(backend, causal):
    for length in TILE_EDGES:
        check(backend.case((1, length), (1, length), heads=(1, 1), causal=causal))


@each_tiling
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (1, 2), (2, 1), (1, 700), (700, 1), (3, 129), (129, 3), (193, 511), (511, 193)],
)
@pytest.mark.one_gpu_case_in(2)
def test_unequal_lengths(backend, queries, keys):
    check(backend.case((2, queries), (2, keys)))


@each_tiling
@pytest.mark.parametrize("heads", [(4, 2), (6, 2), (7, 1), (16, 1), (5, 5)], ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_grouped_heads(backend, heads):
    check(backend.case((2, 135), (2, 200), heads, causal=True))


@on(*GPU_TILINGS)
@pytest.mark.parametrize(
    ("rows", "heads", "fewer_heads", "options"),
    [
        pytest.param((1, 2500), (24, 24), (13, 13), {}, id="full"),
        pytest.param((2, 2100), (16, 4), (8, 2), {"causal": True}, id="causal-grouped"),
        pytest.param((1, 3001), (20, 1), (11, 1), {"window": (700, 100)}, id="window-one-key-head"),
        pytest.param((40, 197), (12, 12), (4, 4), {}, id="short"),
    ],
)
@pytest.mark.one_gpu_case_in(2)
def test_blocks_take_several_tiles_each(backend, rows, heads, fewer_heads, options):
    """There are about twice as many tiles as an H100 has SMs, or more."""
    check(backend.case(rows, rows, heads if backend.head_size < 256 else fewer_heads, **options))


@on(CPU)
@pytest.mark.parametrize("causal", [False, True])
def test_long_sums(backend, causal):
    check(backend.case((1, 1500), (1, 1700), heads=(1, 1), causal=causal))


@each_tiling
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("ramp", ["slow", "steep", "steps", "fp16-limit", "bf16-limit", "last-key"])
@pytest.mark.one_gpu_case_in(2)
def test_scores_that_keep_growing(backend, ramp, causal):
    """The running maximum moves in every tile, by less or more than makes a lazy kernel rescale."""
    case = backend.case((1, 200), (1, 1100), scale=0.125, causal=causal)
    position = torch.linspace(0, 1, 1100, device=backend.device)
    # The top is at 0, where plain PyTorch is accurate and so the rule is tight.
    scores = {
        "slow": 20 * (position - 1),
        "steep": 300 * (position - 1),
        "steps": 5.5 * ((position * 6).ceil() - 6),
        # Each rise is just short of what moves the maximum, so P is as large as it gets.
        "fp16-limit": 9.5 * ((position * 3).ceil() - 3),
        "bf16-limit": 21.0 * ((position * 3).ceil() - 3),
        "last-key": -100.0 * (position < 1),
    }[ramp]
    # Neighbouring rows rise, fall and stay level, so that the rows of one warp disagree about rescaling.
    kind = torch.arange(200, device=backend.device) % 3
    for channel, along_keys in enumerate((scores, scores.flip(0))):
        case.q[..., channel] = 8.0 * (kind == channel)[:, None]
        case.k[..., channel] = along_keys[:, None]
    check(case)


@on(CPU.but(dtype=FP16), GPU, GPU_TILINGS[4])
def test_peaked_fp16_outputs_are_within_the_bound_that_xformers_sets(backend):
    batch = 12 if backend.is_gpu else 1
    q, k, v = (3 * x for x in backend.case((batch, 512), (batch, 512), heads=(16, 16)).inputs)
    exact = scaled_dot_product_attention(*(x.double().transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    torch.testing.assert_close(foveal.attention(q, k, v).double(), exact, atol=4e-3, rtol=4e-4)


@each_dtype
def test_inputs_with_a_large_mean(backend):
    case = backend.case((1, 260), (1, 390), causal=True)
    check(case.but(k=case.k + 3, v=case.v + 20))


@each_tiling
def test_lse_gradient(backend):
    check(backend.case((2, 200), (2, 150), heads=(4, 2), causal=True, lse_gradient=True))
    check(backend.packed([70, 0, 200], [90, 5, 130], lse_gradient=True))


def test_gradient_through_the_lse_alone(backend):
    case = backend.case((2, 100), (2, 150), lse_gradient=True)
    inputs = [tensor.detach().requires_grad_() for tensor in case.inputs]
    _, lse = foveal.attention(*inputs, return_lse=True)
    grads = torch.autograd.grad(lse, inputs, case.grad_lse)
    Expected(case.but(grad_out=torch.zeros_like(case.grad_out))).check(
        dict(zip(GRADIENTS, grads, strict=True))
    )


def test_asking_for_the_lse_leaves_the_output_alone(backend):
    case = backend.case((2, 100), (2, 150), causal=True)
    assert torch.equal(foveal.attention(*case.inputs, causal=True), run(case)["out"])


@each_tiling
@pytest.mark.parametrize(
    ("queries", "keys", "heads"), [(9000, 77, (2, 2)), (1100, 1100, (8, 1))], ids=["cross", "mqa"]
)
def test_too_few_key_tiles_to_fill_the_gpu(backend, queries, keys, heads):
    """The backward then splits each key tile's queries among several blocks."""
    case = backend.case((1, queries), (1, keys), heads=heads, causal=queries == keys)
    check(case)
    check(case.but(seqlens_k=torch.tensor([keys - 9], device=backend.device)))
