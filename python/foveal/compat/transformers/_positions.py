"""Gets to `make_mask` the positions that a model gives to transformers' mask builders.

transformers drops them when there is a cache or padding, and some models, such as Llama 4, give them to
nothing else. No public hook sees them, so this wraps the private function that all those builders call.
"""

from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

_preprocess = masking_utils._preprocess_mask_arguments


class Queries(NamedTuple):
    """Stands in for `q_offset`, which the builders only pass on."""

    offset: int | Tensor
    positions: Tensor


def hand_on_positions() -> None:
    masking_utils._preprocess_mask_arguments = _preprocess_with_positions


def _preprocess_with_positions(*arguments: Any, **keywords: Any) -> Any:
    results: Any = _preprocess(*arguments, **keywords)
    # The builders pass (config, embeddings, padding, cache, positions, ...). Models use keywords.
    if len(arguments) < 5 or arguments[4] is None or arguments[0]._attn_implementation != "foveal":
        return results
    *others, q_offset, kv_offset = results
    return *others, Queries(q_offset, arguments[4]), kv_offset
