"""Boolean masks that broadcast to the scores."""

import itertools

import pytest
import torch

from support.backends import CPU
from support.cases import check, check_same
from support.features import D64, DENSE, dense_mask, on_kernels
from support.strides import GRID_STRIDES

each_tiling = on_kernels(DENSE)
one_tiling = on_kernels(DENSE, where=lambda backend: backend == D64)

PATTERNS = [*map("".join, itertools.product("B1", "H1", "Q1", "K1")), "HQK", "QK", "K", ""]


@each_tiling
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.one_gpu_case_in(3)
def test_every_broadcast_pattern(backend, pattern):
    case = backend.case((3, 150), (3, 203), heads=(4, 2))
    check(case.but(mask=dense_mask(case, pattern)))


@each_tiling
@pytest.mark.parametrize("block", [64, 128, 200])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.one_gpu_case_in(3)
def test_tiles_that_are_hidden_visible_or_mixed(backend, block, causal):
    case = backend.case((2, 640), (2, 768), heads=(2, 1), causal=causal, lse_gradient=True)
    check(case.but(mask=dense_mask(case, block=block)))


@each_tiling
@pytest.mark.parametrize("usual", [False, True])
@pytest.mark.one_gpu_case_in(2)
def test_one_element_decides_a_tile(backend, usual):
    case = backend.case((1, 385), (1, 513), heads=(4, 4))
    mask = torch.full((4, 385, 513), usual, device=backend.device)
    for head, (i, j) in enumerate([(0, 0), (127, 255), (200, 301), (384, 512)]):
        mask[head, i, j] = not usual
        # Seen or not, this key then decides its row.
        case.k[0, j, head] = case.q[0, i, head] * 1.5
    check(case.but(mask=mask))


@each_tiling
@pytest.mark.parametrize("strides", GRID_STRIDES)
@pytest.mark.one_gpu_case_in(3)
def test_any_strides(backend, strides):
    case = backend.case((2, 272), (2, 320))
    mask = dense_mask(case, block=128)
    check_same(case.but(mask=mask), case.but(mask=GRID_STRIDES[strides](mask)))


@one_tiling
@pytest.mark.parametrize("pattern", ["11QK", "BH1K", "BHQ1"])
def test_expanded_masks(backend, pattern):
    case = backend.case((2, 150), (2, 200))
    mask = dense_mask(case, pattern).expand(2, 2, 150, 200)
    check_same(case.but(mask=mask.contiguous()), case.but(mask=mask))


@on_kernels(DENSE, cpu=[CPU.but(deterministic=True)])
def test_keys_and_values_expanded_over_heads(backend):
    case = backend.case((2, 289), (2, 289), heads=(3, 3))
    case = case.but(mask=dense_mask(case, "B1QK"))
    k, v = (tensor[:, :, :1].expand_as(tensor) for tensor in (case.k, case.v))
    check_same(case.but(k=k.contiguous(), v=v.contiguous()), case.but(k=k, v=v))


@each_tiling
@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.one_gpu_case_in(2)
def test_positions_count_from_each_sequences_start(backend, layout):
    if layout == "packed":
        case = backend.packed([300, 0, 131, 9], [270, 9, 333, 0], heads=(4, 2), window=(200, 50))
    else:
        case = backend.case((3, 300), (3, 400), seqlens_q=[300, 9, 131], starts_k=[3, 399, 200])
    check(case.but(mask=dense_mask(case, block=100)).with_padding(torch.nan))
