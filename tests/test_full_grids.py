"""Calls that fill a GPU several times over. Each block then takes many items, in ways of their own."""

import pytest
import torch

from support.backends import GPU_TILINGS, on
from support.cases import check
from support.features import D64, D128

each_fused_backward = on(D64, D128)


@on(D64, D128)
@pytest.mark.parametrize("keys", [77, 257, 197])
def test_key_tiles_that_suit_the_length(backend, keys):
    check(backend.case((15, 200), (15, keys), heads=(12, 4)))


@on(*GPU_TILINGS[:3])
@pytest.mark.parametrize("batch", [3, 5, 9])
def test_causal_tiles_of_every_cost(backend, batch):
    """A few rounds of them are dealt out, and more are claimed."""
    check(backend.case((batch, 700), (batch, 650), heads=(12, 12), causal=True))


@on(*GPU_TILINGS[:3])
def test_long_short_and_empty_items_in_turn(backend):
    keys = [(700, 0, 1, 130, 0, 0, 256)[index % 7] for index in range(40)]
    check(backend.case((40, 150), (40, 700), heads=(6, 2), seqlens_k=keys).with_padding(torch.nan))


@each_fused_backward
def test_a_causal_grid_whose_first_keys_would_finish_last(backend):
    check(backend.case((1, 1600), (1, 1600), heads=(24, 8), causal=True))
