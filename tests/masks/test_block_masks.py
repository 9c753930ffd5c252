"""mask_mod, and lists of blocks, in both passes. test_block_mask_objects.py has the builders."""

import math

import pytest
import torch

from foveal import masks
from support.accuracy import Expected
from support.backends import BF16, CPU, GPU_BACKEND, Backend, on
from support.caches import cached, paged
from support.cases import check, run
from support.features import BLOCKS, D64, D128, MASK_MOD, grid_shape, on_kernels, with_features
from support.functions import block_lists, seeded
from support.key_indices import indexed

WIDE = CPU.but(dtype=BF16, head_size=320), Backend(GPU_BACKEND, BF16, 320)


def with_blocks(case, block_size, pattern="BH", seed=0, heads=None):
    batch, query_heads, *lengths = grid_shape(case, pattern + "QK")
    return case.but(
        block_mask=block_lists((batch, heads or query_heads, *lengths), block_size, case.q.device, seed)
    )


@on_kernels(MASK_MOD)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.one_gpu_case_in(2)
def test_a_function_alone(backend, causal):
    check(with_features(backend.case((2, 700), (2, 650), (4, 2), causal=causal, lse_gradient=True), MASK_MOD))


@on(CPU, D64)
@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_a_functions_positions_count_from_each_sequences_start(backend, layout):
    if layout == "packed":
        case = backend.packed([400, 0, 131, 9, 260], [370, 9, 333, 0, 260], (4, 2), window=(300, 50))
    else:
        case = backend.case((3, 300), (3, 400), (4, 2), seqlens_q=[300, 9, 131], starts_k=[3, 399, 200])
    check(with_features(case, MASK_MOD).with_padding(math.nan))


@on(CPU, D128)
@pytest.mark.parametrize("block_size", [64, 128, (192, 64), (64, 256)], ids=str)
def test_blocks_that_were_classified_before(backend, block_size):
    case = with_features(backend.case((2, 700), (2, 650), (4, 2)), MASK_MOD)
    made = masks.from_function(case.options["mask_mod"], 700, 650, batch=2, heads=4, block_size=block_size)
    Expected(case).check(run(case.but(mask_mod=None, block_mask=made)))


@on(CPU, D64)
@pytest.mark.parametrize("usual", [False, True])
def test_one_pair_decides_a_block(backend, usual):
    case = backend.case((1, 385), (1, 513), (4, 4))
    grid = torch.full((4, 385, 513), usual, device=backend.device)
    for head, (i, j) in enumerate([(0, 0), (127, 255), (200, 301), (384, 512)]):
        grid[head, i, j] = not usual
        # Seen or not, this key then decides its row.
        case.k[0, j, head] = case.q[0, i, head] * 1.5
    check(case.but(mask_mod=lambda b, h, i, j: grid[h, i, j]))


def neighbourhood(device):
    return lambda b, h, i, j: (((i // 24).clamp(3, 20) - j // 24).abs() <= 3) & ((i % 24 - j % 24).abs() <= 5)


def table_of_blocks(device):
    table = seeded(device, 5, 5) > 0
    return lambda b, h, i, j: table[i // 128, j // 128] & (j <= i + 200)


def hashed(device):
    return lambda b, h, i, j: (i * 2654435761 + j // 7 * 40503 * 2**20) % 11 < 6


def circle(device):
    return lambda b, h, i, j: ((i // 24 - j // 24) ** 2 + (i % 24 - j % 24) ** 2).sqrt() <= 5


@on(CPU, D64)
@pytest.mark.parametrize("make", [neighbourhood, table_of_blocks, hashed, circle])
def test_heads_that_share_a_function_share_tiles(backend, make):
    check(backend.case((1, 576), (1, 576), (6, 2), mask_mod=make(backend.device)).forward_only())


@on(CPU, D64)
@pytest.mark.parametrize("layout", ["long", "packed-groups"])
def test_many_heads_that_share_a_function(backend, layout):
    """Hopper evaluates it once for them all, in as many of a tile's steps as it has room for."""
    if layout == "long":
        case = backend.case((1, 1300), (1, 1250), (4, 4), causal=True)
    else:
        case = backend.packed([200, 0, 131], [170, 9, 333], (8, 4))
    documents = (seeded(backend.device, 1300) > 2.7).cumsum(0)
    check(case.but(mask_mod=lambda b, h, i, j: (documents[i] == documents[j]) | ((i + 3 * j + b) % 7 == 0)))


@on_kernels(BLOCKS)
@pytest.mark.parametrize("block_size", [(64, 64), (128, 128), (64, 128), (256, 192)], ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_lists(backend, block_size):
    case = backend.case((2, 700), (2, 650), (4, 2), lse_gradient=True, causal=block_size[1] == 128)
    check(with_blocks(case, block_size, seed=sum(block_size) // 64))


@on(CPU, D64)
@pytest.mark.parametrize("heads", [1, 2, 6])
@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_lists_for_each_head_or_group_of_ragged_sequences(backend, heads, layout):
    if layout == "packed":
        case = backend.packed([400, 0, 131, 9, 260], [370, 9, 333, 0, 260], (6, 2), window=(300, 50))
    else:
        case = backend.case((3, 300), (3, 400), (6, 2), seqlens_q=[300, 9, 131], starts_k=[3, 399, 200])
    check(with_blocks(case, (64, 64), "1H" if heads == 2 else "BH", heads, heads).with_padding(math.nan))


@on(CPU, D64)
def test_a_block_of_keys_that_every_list_names(backend):
    rows = torch.arange(40, device=backend.device)
    indices = torch.stack([rows * 0, rows], 1)[None, None]
    check(backend.case((1, 2560), (1, 2560), (2, 1), block_mask=masks.blocks(indices, 64)))


@on(CPU, D64)
def test_lists_that_reach_far(backend):
    """A GPU sorts a list in windows of 4,096 tiles."""
    case = backend.case((1, 64), (1, 64 * 9000), (1, 1)).forward_only()
    named = [8999, 4096, 0, 4095, 8200]
    results = run(case.but(block_mask=masks.blocks(backend.indices([[[named]]]), 64)))
    k, v = (x.unflatten(1, (-1, 64))[:, named].flatten(1, 2) for x in (case.k, case.v))
    Expected(case.but(k=k, v=v)).check(results)


@on(CPU, D64)
@pytest.mark.parametrize("features", [MASK_MOD, BLOCKS], ids=str)
def test_decoding_from_pages(backend, features):
    check(with_features(paged(cached(backend, [1, 3, 1], [2000, 700, 0], causal=False)), features, seed=1))


@on(CPU, D64)
@pytest.mark.parametrize("block_keys", [64, 128])
def test_a_list_for_each_token(backend, block_keys):
    case = backend.packed([70, 33], [400, 130], (6, 2), causal=True)
    check(with_blocks(case, (1, block_keys), heads=2, seed=block_keys // 64))


@on(CPU, D64)
def test_a_function_and_lists_beside_key_indices(backend):
    case = with_features(indexed(backend.case((2, 80), (2, 300), (6, 2)), 70), MASK_MOD)
    check(with_blocks(case, (64, 64)))


@on(*WIDE)
def test_wide_heads(backend):
    check(with_blocks(with_features(backend.case((1, 300), (1, 330), (4, 2)), MASK_MOD), (64, 128)))
