"""What all layers of one step share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)

from foveal.compat.vllm._spans import Spans, scheduled_spans


# vLLM's wrappers for cross and chunked attention add attributes, so this has no slots.
@dataclass
class FovealMetadata:
    """The tensors are vLLM's own buffers, which it updates in place between replays of a CUDA graph."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    # A flag, or one for each request.
    causal: bool | Tensor
    # (requests, queries of each), if all have the same few, in this step and in any replay of it.
    uniform_shape: tuple[int, int] | None
    spans: Spans | None
    most_queries: int


def most_uniform_queries(vllm_config: VllmConfig) -> int:
    """Mixed graphs and adaptive verification run uneven batches under the metadata of a uniform one."""
    graphs, drafts = vllm_config.compilation_config.cudagraph_mode, vllm_config.speculative_config
    may_be_uneven = graphs.mixed_mode() == CUDAGraphMode.FULL or (
        drafts is not None and drafts.enable_adaptive_verification
    )
    return 0 if may_be_uneven else max_decode_query_len(vllm_config)


def uniform_shape(starts: Tensor, longest: int, limit: int) -> tuple[int, int] | None:
    """`starts` is the host's copy of the requests' boundaries."""
    requests = starts.shape[0] - 1
    return (requests, longest) if 0 < longest <= limit and int(starts[-1]) == requests * longest else None


class FovealMetadataBuilder(AttentionMetadataBuilder[FovealMetadata]):
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._most_uniform_queries = most_uniform_queries(vllm_config)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        # A prompt's two-way spans add calls, which a graph would lack.
        if vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> FovealMetadata:
        step = common_attn_metadata
        return FovealMetadata(
            step.query_start_loc,
            step.seq_lens,
            step.block_table_tensor,
            step.causal,
            uniform_shape(step.query_start_loc_cpu, int(step.max_query_len), self._most_uniform_queries),
            scheduled_spans(step) if step.mm_req_doc_ranges else None,
            int(step.max_query_len),
        )

    def update_draft_decode_metadata(self, metadata: FovealMetadata) -> None:
        """Nothing is derived from the lengths on the host, so nothing goes stale between draft steps."""
