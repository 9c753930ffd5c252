"""foveal as an attention implementation of Hugging Face's transformers 5."""

from transformers import AttentionInterface, AttentionMaskInterface

from foveal.compat.transformers._attention import attention
from foveal.compat.transformers._masks import make_mask
from foveal.compat.transformers._positions import hand_on_positions

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="foveal"` work. Calling it again does nothing."""
    AttentionInterface.register("foveal", attention)
    AttentionMaskInterface.register("foveal", make_mask)
    hand_on_positions()
