"""Masks that `foveal.attention` takes as `column_mask` or `block_mask`, and functions that build them."""

from foveal.masks._block_mask import BlockMask
from foveal.masks._blocks import blocks, from_function
from foveal.masks._column_mask import ColumnMask
from foveal.masks._dense import from_dense
from foveal.masks._documents import documents, prefix_lm, shared_prompt, two_way_spans
from foveal.masks._flashmask import from_flashmask
from foveal.masks._local import chunks, global_window, sink_window
from foveal.masks._runs import ids_from_lengths, ids_from_positions
from foveal.masks._tree import token_tree

__all__ = [
    "BlockMask",
    "ColumnMask",
    "blocks",
    "chunks",
    "documents",
    "from_dense",
    "from_flashmask",
    "from_function",
    "global_window",
    "ids_from_lengths",
    "ids_from_positions",
    "prefix_lm",
    "shared_prompt",
    "sink_window",
    "token_tree",
    "two_way_spans",
]
