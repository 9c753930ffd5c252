"""S_dmask, which shows FlashAttention's tests the softmax and the dropout of a call."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal._attention import _autocast, _materialise
from foveal._attention._options import Options

# The keys that share a maximum. Both lengths are also padded to a multiple of it.
TILE = 128


@torch.no_grad()
def signed_exponentials(q: Tensor, k: Tensor, options: Options) -> Tensor:
    """exp(score - m), negative where dropped.

    m is the row's largest score in the key's tile and all later ones, as FlashAttention's running maximum
    goes from the last tile to the first.
    """
    q, k = _autocast.cast(q), _autocast.cast(k)
    weights = _materialise.probabilities(q, k, **options)
    kept = _materialise.keep_mask(weights.shape, options["dropout_p"], options["rng_state"], q.device)
    rows, keys = weights.shape[2:]
    tiles = pad(weights.where(kept, -weights), (0, -keys % TILE, 0, -rows % TILE))
    tiles = tiles.unflatten(3, (tiles.shape[3] // TILE, TILE))
    # A ratio of two probabilities is the exponential of their scores' difference.
    largest = tiles.abs().amax(4, keepdim=True).flip(3).cummax(3).values.flip(3)
    return tiles.div_(largest.where(largest > 0, 1)).flatten(3).to(q.dtype)
