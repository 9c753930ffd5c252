"""Masks that `foveal.attention` takes as `column_mask`, and functions that build them."""

from foveal.masks._column_mask import ColumnMask
from foveal.masks._flashmask import from_flashmask

__all__ = ["ColumnMask", "from_flashmask"]
