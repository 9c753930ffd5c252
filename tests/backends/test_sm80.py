"""What only the sm80 back end does on a GPU: float32 in both passes, and heads wider than 256.

FOVEAL_TEST_GPU_BACKEND=sm80 runs the rest of the suite on it too.
"""

import torch

import foveal
from support.backends import BF16, CPU, FP16, FP32, Backend, on
from support.cases import check, run
from support.features import COLUMNS, EVERYTHING, with_features

SM80 = Backend("sm80", FP32, 64)


def wide(backend):
    sizes = [(BF16, 512, None), (BF16, 576, 512), (FP16, 264, 40), (BF16, 64, 300), (FP32, 576, None)]
    return [backend.but(dtype=dtype, head_size=size, value_size=value) for dtype, size, value in sizes]


@on(
    *(SM80.but(dtype=BF16, head_size=size) for size in (64, 80, 128, 160, 256)),
    *(SM80.but(dtype=FP16, head_size=size, value_size=value) for size, value in ((192, 128), (64, 256))),
    SM80.but(dtype=BF16, head_size=256, deterministic=True),
    *(SM80.but(head_size=size) for size in (20, 64, 80, 128, 160, 256)),
    SM80.but(head_size=128, deterministic=True),
    *wide(SM80),
    *wide(CPU),
)
def test_head_sizes(backend):
    check(backend.case((2, 333), (2, 421), heads=(4, 2), causal=True, lse_gradient=True))
    check(backend.packed([200, 3, 65], [201, 70, 7], window=(90, 20)).with_padding(torch.nan))
    check(backend.case((2, 1), (2, 700), heads=(4, 2), seqlens_k=[700, 33]).with_padding(torch.nan))


@on(
    SM80,
    SM80.but(dtype=FP16),
    SM80.but(dtype=BF16, head_size=192),
    SM80.but(dtype=BF16, head_size=320, deterministic=True),
    CPU.but(head_size=320),
)
def test_every_feature(backend):
    check(with_features(backend.case((2, 200), (2, 264), heads=(4, 2), lse_gradient=True), EVERYTHING, 0))


@on(SM80, *(SM80.but(dtype=BF16, head_size=size) for size in (128, 256)))
def test_walks_longer_than_the_list_of_steps(backend):
    """The few key tiles are split among blocks as well."""
    for queries, keys in ((70, 9000), (9000, 70)):
        case = backend.case((1, queries), (1, keys), heads=(2, 1))
        check(case)
        check(with_features(case, COLUMNS, 0))


@on(SM80)
def test_a_wide_softcap_keeps_float32s_accuracy(backend):
    for queries in (2, 150):
        case = backend.case((4, queries), (4, 40), softcap=50.0)
        check(case)
        check(case.forward_only())


@on(SM80)
def test_a_nan_with_every_bit_set_is_not_rounded_away(backend):
    case = backend.case((1, 150), (1, 150))
    case.v.view(torch.int32)[0, 7, 0, 3] = 0x7FFFFFFF
    poisoned = foveal.attention(*case.inputs).isnan()
    assert poisoned[0, :, 0, 3].all()
    assert poisoned.sum() == 150


@on(SM80)
def test_tf32_follows_pytorchs_switch(backend):
    case = backend.case((1, 200), (1, 300))
    exact = check(case)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        rounded = run(case)
    finally:
        matmul.fp32_precision = before
    for name, result in rounded.items():
        error = (result - exact[name]).abs().max()
        assert 1e-5 < error < 5e-3, name
