"""The function that transformers calls in each attention layer."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.utils import is_tracing

import foveal
from foveal._features import unexpanded
from foveal.compat.transformers import _viewers
from foveal.masks import ColumnMask

# Models with sparse attention leave the selection of keys to the kernel through these.
_KEY_SELECTIONS = ("indices", "block_indices")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | Tensor | None = None,
    max_length_k: int | Tensor | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] and returns [B, S, H, D]. `others` is whatever else the model's caller passed."""
    for name in _KEY_SELECTIONS:
        if others.get(name) is not None:
            raise ValueError(f"{type(module).__name__} selects keys by {name}, which foveal does not take")
    if output_attentions:
        warnings.warn('foveal keeps no attention weights; use attn_implementation="eager"', stacklevel=2)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout_p": dropout}
    biases = [] if position_bias is None else [position_bias]
    if attention_mask is None:
        reach = None if sliding_window is None else sliding_window - 1
        options["window"] = None if reach is None else (reach, reach)
        # make_mask never leaves a causal mask out, so a layer that does not say is two-way.
        options["causal"] = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    elif attention_mask.is_floating_point():
        biases.append(attention_mask)
    else:
        options.update(_mask_option(attention_mask))
    if biases:
        options["bias"] = [_as_bias(bias, q) for bias in biases]

    if cu_seq_lens_q is not None and "causal" in options and not biases:
        out = foveal.attention(
            *(x.flatten(0, 1) for x in (q, k, v)),
            cu_seqlens_q=cu_seq_lens_q,
            cu_seqlens_k=cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k,
            max_seqlen_q=_hint(max_length_q),
            max_seqlen_k=_hint(max_length_k),
            **options,
        )
        return out.unflatten(0, q.shape[:2]), None
    one_row = len(q) == 1 and q.shape[1] == k.shape[1]
    if cu_seq_lens_q is not None and not one_row:
        raise ValueError("beside a mask or a bias, cu_seq_lens_q needs a batch of 1 and no cached keys")
    # A dense mask may be the user's own, whose positions then mean something else.
    has_dense_mask = "causal" not in options and "column_mask" not in options
    if cu_seq_lens_q is not None or (one_row and not has_dense_mask):
        _separate_sequences(options, q, position_ids, cu_seq_lens_q)
    return foveal.attention(q, k, v, **options), None


def _mask_option(mask: Tensor) -> dict[str, Any]:
    if mask.dtype == torch.bool:
        return {"mask": mask}
    if not _viewers.is_packed(mask):
        raise TypeError(f"attention_mask has dtype {mask.dtype}; it must be bool or floating-point")
    return {"column_mask": ColumnMask(mask)} if mask.shape[2] else {"causal": True}


def _separate_sequences(
    options: dict[str, Any], q: Tensor, position_ids: Tensor | None, boundaries: Tensor | None
) -> None:
    """For sequences packed into one row, which transformers leaves out of the mask when it has a cache."""
    if boundaries is None and (position_ids is None or position_ids.shape != q.shape[:2]):
        return
    tokens = torch.arange(q.shape[1], device=q.device)[None]
    mask = options.get("column_mask")
    viewers = _viewers.band(tokens, None, None) if mask is None else _viewers.unpacked(mask.hidden)
    if boundaries is not None:
        sequence_ids = torch.searchsorted(boundaries.long(), tokens, right=True)
    else:
        # As in transformers' own implementations, a row with padding is one sequence whatever its positions.
        starts = (position_ids == 0) & (tokens > 0) & (viewers.first < viewers.end).all()
        if not is_tracing(starts) and not starts.any():
            return
        sequence_ids = starts.cumsum(1)
    options["column_mask"] = ColumnMask(viewers.within(_viewers.same_sequence(sequence_ids)).packed())


def _as_bias(bias: Tensor, q: Tensor) -> Tensor:
    bias = bias if bias.requires_grad else unexpanded(bias)
    return bias if bias.dtype == q.dtype else bias.float()


def _hint(length: int | Tensor | None) -> int | None:
    """Reading a tensor would synchronise, and the answer is right without it."""
    return None if isinstance(length, Tensor) else length
