"""One layer's attention and its writes to the cache. Outside CUDA graphs, host time counts here."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import foveal
from foveal.compat.vllm import NAME
from foveal.compat.vllm._metadata import FovealMetadata
from foveal.compat.vllm._spans import attend_within

# By vLLM's kv_cache_dtype. None is the model's dtype.
CACHE_DTYPES: dict[str, Any] = {
    "auto": None,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}

# Fewer are bound by reading the cache, so rounding them to fp8 would gain nothing.
_FEWEST_FP8_QUERIES = 128


class FovealImpl(AttentionImpl[FovealMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | Tensor | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **others: Any,
    ) -> None:
        if others:
            raise NotImplementedError(f"{NAME} does not apply {', '.join(others)}; choose another back end")
        # Some models name their back end themselves, and then vLLM has checked nothing.
        if kv_cache_dtype not in CACHE_DTYPES:
            raise ValueError(f"kv_cache_dtype is {kv_cache_dtype!r}; {NAME} takes {list(CACHE_DTYPES)}")
        # vLLM reads these.
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._is_fp8 = self._has_cache and kv_cache_dtype.startswith("fp8")
        self._takes_fp8_queries = self._is_fp8 and CACHE_DTYPES[kv_cache_dtype] == torch.float8_e4m3fn
        # vLLM then gives each step's queries in both forms. Only Hopper multiplies in fp8.
        self.supports_quant_query_input = self.requires_unquantized_query = (
            self._takes_fp8_queries
            and head_size <= 256
            and not envs.VLLM_BATCH_INVARIANT
            and current_platform.is_device_capability(90)
        )
        # vLLM clears an attribute of this name when it frees the cache.
        self._kv_view_cache: tuple[Tensor, Tensor, Tensor] | None = None
        self._slopes_to_upload = None
        if alibi_slopes is not None:
            self._slopes_to_upload = torch.as_tensor(alibi_slopes, dtype=torch.float32, device="cpu")

        # Each keyword costs host time, so a call gets only those in use.
        options = {
            "scale": self.scale,
            # A causal call ignores the right side.
            "window": None if sliding_window is None else (sliding_window - 1,) * 2,
            "softcap": logits_soft_cap or None,
            "alibi_distance": "sqrt" if use_alibi_sqrt and alibi_slopes is not None else None,
            # The model's own parameter and not a copy, since weights are loaded later, and may be again.
            "sinks": sinks,
            "batch_invariant": envs.VLLM_BATCH_INVARIANT or None,
        }
        self._options: dict[str, Any] = {name: x for name, x in options.items() if x is not None}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._has_cache:
            return
        _, k_cache, v_cache = self._views(kv_cache)
        # Rows that pad a graph may have no slot.
        if (tokens := slot_mapping.shape[0]) != key.shape[0]:
            key, value = key[:tokens], value[:tokens]
        scales = _scales(layer) if self._is_fp8 else {}
        foveal.append_kv(k_cache, v_cache, key, value, slots=slot_mapping, **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FovealMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
        unquantized_query: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            name = "output_block_scale" if output_scale is None else "output_scale"
            raise NotImplementedError(f"{name} is given, but {NAME} does not quantise its output")
        if query.dtype.itemsize == 1 and not self._takes_fp8_queries:
            raise TypeError(f"query has dtype {query.dtype}, which {NAME} takes only with an e4m3 cache")
        if self._slopes_to_upload is not None:
            # Not while the model is built: vLLM's deep sleep discards what was allocated then.
            self._options["alibi_slopes"] = self._slopes_to_upload.to(query.device)
            self._slopes_to_upload = None
        step, options = attn_metadata, self._options
        if step is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        starts = step.query_start_loc
        if not self._has_cache:
            foveal.attention(
                query, key, value, cu_seqlens_q=starts, cu_seqlens_k=starts, out=output, **options
            )
            return output

        _, k, v = self._views(kv_cache)
        if self._is_fp8:
            options = options | _scales(layer)
            if unquantized_query is not None and step.most_queries < _FEWEST_FP8_QUERIES:
                query = unquantized_query
            elif query.dtype.itemsize == 1:
                options["q_scale"] = layer._q_scale
        q, out, shape = query, output, step.uniform_shape
        # Padded queries save a GPU its search for sequences with many.
        if shape is not None and shape[0] * shape[1] == query.shape[0]:
            q, out = torch.unflatten(query, 0, shape), torch.unflatten(output, 0, shape)
            call = {"page_table": step.block_table, **options}
        else:  # Rows that no request owns are padding, so nothing needs slicing.
            call = {"page_table": step.block_table, "cu_seqlens_q": starts, **options}

        causal, lengths = step.causal, step.seq_lens
        if isinstance(causal, bool):
            foveal.attention(q, k, v, seqlens_k=lengths, causal=causal, out=out, **call)
        else:
            # Each call gives the other's requests no keys, and so zeros.
            causal_lengths = torch.where(causal != 0, lengths, 0)
            foveal.attention(q, k, v, seqlens_k=causal_lengths, causal=True, out=out, **call)
            out += foveal.attention(q, k, v, seqlens_k=lengths - causal_lengths, out_dtype=out.dtype, **call)
        if step.spans is not None and layer.use_mm_prefix:
            attend_within(step.spans, query, k, v, output, options, layer.mm_prefix_clamp_sliding_window)
        return output

    def _views(self, kv_cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """vLLM's [pages, Hk, page_size, D + Dv], with its keys and its values as foveal takes them."""
        views = self._kv_view_cache
        if views is None or views[0] is not kv_cache:
            pages = kv_cache.transpose(1, 2)
            if self._is_fp8:  # vLLM allocates it as bytes.
                pages = pages.view(CACHE_DTYPES[self.kv_cache_dtype])
            views = self._kv_view_cache = kv_cache, pages[..., : self.head_size], pages[..., self.head_size :]
        return views


def _scales(layer: Any) -> dict[str, Any]:
    """One number or one for each key head. Loading weights may replace the tensors."""
    return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
