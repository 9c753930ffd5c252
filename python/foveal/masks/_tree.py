"""The mask of a tree of tokens."""

import torch
from torch import Tensor

from foveal.masks._arguments import NO_END, Integers, as_rows, check_count, require
from foveal.masks._column_mask import ColumnMask
from foveal.masks._intervals import seen_by


def token_tree(parents: Integers, *, cached_tokens: int = 0) -> ColumnMask:
    """A token sees itself, its ancestors and all cached tokens.

    Args:
        parents: [tokens] or [batch, tokens]: the index of each token's parent, or -1 for a root. The order
            must be depth first, so that each token is followed at once by all its descendants.
        cached_tokens: keys that come before the tree and are not queries.
    """
    parent = as_rows("parents", parents)
    check_count("cached_tokens", cached_tokens)
    count = parent.shape[1]
    token = torch.arange(count, device=parent.device).expand_as(parent)
    require((parent >= -1) & (parent < token), "each of parents must be -1 or an earlier index", parent)
    is_child = parent >= 0
    parent_or_self = parent.minimum(token).where(is_child, token)
    end = _last_descendants(parent_or_self, token) + 1
    # The subtrees are intervals exactly if each interval is as long as its root's children make it.
    size = end - token
    expected_size = torch.ones_like(size).scatter_add(1, parent_or_self, size * is_child)
    require(
        size == expected_size,
        "parents must be in depth-first order, with each token followed at once by all its descendants",
        parent,
    )
    end = torch.nn.functional.pad(end + cached_tokens, (cached_tokens, 0), value=NO_END)
    return seen_by(None, end, query_length=count)


def _last_descendants(parent_or_self: Tensor, token: Tensor) -> Tensor:
    """Follows each token's chain of last children to its end, doubling the distance at every step."""
    last = token.contiguous().scatter_reduce(1, parent_or_self, token, "amax")
    distance = 1
    while distance < token.shape[1]:
        last, distance = last.gather(1, last), 2 * distance
    return last
