"""The mask of a tree of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.masks._arguments import (
    NO_END,
    Integers,
    as_rows,
    check_count,
    check_query_length,
    choose_device,
    move,
    per_sequence,
    require,
)
from foveal.masks._column_mask import ColumnMask
from foveal.masks._intervals import seen_by


def token_tree(
    parents: Integers,
    *,
    cached_tokens: int | Tensor | Sequence[int] = 0,
    key_length: int | None = None,
    query_length: int | None = None,
) -> ColumnMask:
    """A token sees itself, its ancestors and all cached tokens.

    Args:
        parents: [tokens] or [batch, tokens]: the index of each token's parent, or -1 for a root. The order
            must be depth first, so that each token is followed at once by all its descendants.
        cached_tokens: keys that come before the tree and are not queries: an int, or [batch].
        key_length: the keys that the mask covers, such as a cache's capacity. No query sees those after its
            tree. It is needed unless `cached_tokens` is an int.
        query_length: if given, only this many of the tree's last tokens are queries.
    """
    end = move(_subtree_ends(as_rows("parents", parents)), choose_device(None, parents, cached_tokens))
    cached, count = per_sequence("cached_tokens", cached_tokens, end, "parents"), end.shape[1]
    queries = count if query_length is None else query_length
    check_query_length(queries, count, "tokens in the tree")
    if key_length is None:
        if isinstance(cached, Tensor):
            raise ValueError(
                "key_length is needed unless cached_tokens is an int; give the keys that the cache can hold"
            )
        return seen_by(None, pad(end + cached, (cached, 0), value=NO_END), query_length=queries)
    check_count("key_length", key_length)
    if not isinstance(cached, Tensor) and key_length < cached + count:
        raise ValueError(
            f"key_length must cover {cached} cached tokens and a tree of {count}, not {key_length}"
        )
    # Each key's place in its tree. The mask has no causal edge, whose place would depend on the lengths.
    token = torch.arange(key_length, device=end.device)[None] - cached
    end = pad(end, (1, 1), value=NO_END).take_along_dim(token.clamp(-1, count) + 1, 1)
    skipped = count - queries
    # Its rows are the tree's and not the keys', so a call may leave the last ones out.
    return ColumnMask(seen_by(token - skipped, end - skipped).hidden)


def _subtree_ends(parent: Tensor) -> Tensor:
    """For each token, the index after its last descendant."""
    token = torch.arange(parent.shape[1], device=parent.device).expand_as(parent)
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
    return end


def _last_descendants(parent_or_self: Tensor, token: Tensor) -> Tensor:
    """Follows each token's chain of last children to its end, doubling the distance at every step."""
    last = token.contiguous().scatter_reduce(1, parent_or_self, token, "amax")
    distance = 1
    while distance < token.shape[1]:
        last, distance = last.gather(1, last), 2 * distance
    return last
