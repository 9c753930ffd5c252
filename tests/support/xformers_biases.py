"""One of each of xFormers' bias classes, built from either its `attn_bias` module or foveal's."""

import torch

QUERIES, KEYS = [3, 1, 6], [5, 4, 7]
ROWS, PADDING, PAGE_SIZE = 10, 8, 4
GAPPY_STARTS = [2, 8, 17, 24]
PAGES = torch.tensor([[4, 1], [0, 5], [3, 2]], dtype=torch.int32)
ADDEND = torch.linspace(-2, 2, ROWS * 16).view(1, 1, ROWS, 16)


def _plain(module):
    return module.BlockDiagonalMask.from_seqlens(QUERIES, KEYS, device=PAGES.device)


def _padded(kind):
    return kind.from_seqlens(QUERIES, PADDING, KEYS, device=PAGES.device)


def _gappy(kind):
    return kind.from_seqlens(QUERIES, GAPPY_STARTS, KEYS, device=PAGES.device)


def _paged_gappy(module, kind):
    return _gappy(module.BlockDiagonalGappyKeysMask).make_paged(PAGES, PAGE_SIZE, PADDING, kind)


# Each takes the module and the class of its name.
_BUILDERS = {
    "LowerTriangularMask": lambda m, kind: kind(),
    "LowerTriangularMaskWithTensorBias": lambda m, kind: m.LowerTriangularMask().add_bias(ADDEND),
    "LowerTriangularFromBottomRightMask": lambda m, kind: kind(),
    "LowerTriangularFromBottomRightLocalAttentionMask": (
        lambda m, kind: m.LowerTriangularFromBottomRightMask().make_local_attention(3)
    ),
    "LocalAttentionFromBottomRightMask": lambda m, kind: kind(window_left=2, window_right=1),
    "BlockDiagonalMask": lambda m, kind: _plain(m),
    "BlockDiagonalCausalMask": lambda m, kind: _plain(m).make_causal(),
    "BlockDiagonalCausalFromBottomRightMask": lambda m, kind: _plain(m).make_causal_from_bottomright(),
    "BlockDiagonalCausalLocalAttentionMask": (
        lambda m, kind: _plain(m).make_causal_from_bottomright().make_local_attention(2)
    ),
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": (
        lambda m, kind: _plain(m).make_local_attention_from_bottomright(2)
    ),
    "BlockDiagonalPaddedKeysMask": lambda m, kind: _padded(kind),
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": lambda m, kind: _padded(kind),
    "BlockDiagonalLocalAttentionPaddedKeysMask": (
        lambda m, kind: _padded(m.BlockDiagonalPaddedKeysMask).make_local_attention(2, 1)
    ),
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": (
        lambda m, kind: kind.from_seqlens_local(QUERIES, PADDING, KEYS, 2)
    ),
    "BlockDiagonalGappyKeysMask": lambda m, kind: _gappy(kind),
    "BlockDiagonalCausalWithOffsetGappyKeysMask": lambda m, kind: _gappy(kind),
    "PagedBlockDiagonalPaddedKeysMask": lambda m, kind: kind.from_seqlens(QUERIES, KEYS, PAGES, PAGE_SIZE),
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask": (
        lambda m, kind: _padded(m.BlockDiagonalPaddedKeysMask).make_paged(PAGES, PAGE_SIZE, kind)
    ),
    "PagedBlockDiagonalGappyKeysMask": _paged_gappy,
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask": _paged_gappy,
}
NAMES = list(_BUILDERS)


def build(module, name):
    """The bias, and how many rows of keys it is for."""
    bias = _BUILDERS[name](module, getattr(module, name))
    assert type(bias).__name__ == name
    return bias, 24 if "Keys" in name else 16
