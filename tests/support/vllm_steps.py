"""Drives the vLLM back end's classes as vLLM's model runner does, on the tensors of a packed case."""

import math
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from support.backends import boundaries

# On this platform vLLM loads none of its compiled kernels. The classes still take tensors on a GPU.
with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1"):
    pytest.importorskip("vllm")
    from vllm.config import AttentionConfig, CUDAGraphMode
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from foveal.compat.vllm import register

    register()
    BACKEND = AttentionBackendEnum["FOVEAL"].get_class()
    LATENT_BACKEND = AttentionBackendEnum["FOVEAL_MLA"].get_class()

HEADS, RANK = (8, 2), 512
PAGE, PAGES_EACH, MOST_REQUESTS = 16, 20, 6


def config(graphs="FULL_AND_PIECEWISE", drafts=3, adaptive=False, spans=False):
    """The parts of a VllmConfig that the builder reads. The engine's tests give it real ones."""
    speculation = SimpleNamespace(
        num_speculative_tokens=drafts, max_num_new_slots_for_drafting=0, enable_adaptive_verification=adaptive
    )
    return SimpleNamespace(
        compilation_config=SimpleNamespace(cudagraph_mode=CUDAGraphMode[graphs]),
        speculative_config=speculation,
        model_config=SimpleNamespace(is_mm_prefix_lm=spans),
        attention_config=AttentionConfig(),
    )


def reasons(kind=BACKEND, capability=(9, 0), **changes):
    """Why vLLM would refuse a back end."""
    asked = AttentionSelectorConfig(128, torch.bfloat16, "auto", 16)._asdict()
    return kind.validate_configuration(**asked | changes, device_capability=DeviceCapability(*capability))


class Layer:
    """An attention layer with its cache, whose pages are shuffled and hold NaN until they are written."""

    # Page 0 is vLLM's null page, which no request owns.
    table = 1 + torch.randperm(MOST_REQUESTS * PAGES_EACH, generator=torch.Generator().manual_seed(0))
    table = table.view(-1, PAGES_EACH)

    def __init__(self, backend, *, heads_first=False, scale=None, settings=None, **arguments):
        self.backend = backend
        size = backend.head_size
        self.impl = BACKEND.get_impl_cls()(HEADS[0], size, scale or size**-0.5, HEADS[1], **arguments)
        self.builder = BACKEND.get_builder_cls()(None, ["layer"], settings or config(), backend.device)
        self.use_mm_prefix, self.mm_prefix_clamp_sliding_window = True, False
        self.heads_first = heads_first
        self.new_cache()

    def new_cache(self):
        backend, pages = self.backend, MOST_REQUESTS * PAGES_EACH
        rows = (HEADS[1], PAGE) if self.heads_first else (PAGE, HEADS[1])
        filler, dtype = (255, torch.uint8) if "fp8" in self.impl.kv_cache_dtype else (math.nan, backend.dtype)
        shape = (1 + pages, *rows, backend.head_size + (backend.value_size or backend.head_size))
        memory = torch.full(shape, filler, dtype=dtype, device=backend.device)
        self.kv_cache = memory if self.heads_first else memory.transpose(1, 2)

    def slots(self, starts, ends):
        """Of the tokens from each request's start to its end."""
        slots = [
            pages[token // PAGE] * PAGE + token % PAGE
            for pages, start, end in zip(self.table.tolist(), starts, ends, strict=False)
            for token in range(start, end)
        ]
        return self.backend.indices(slots, torch.int64)

    def common(self, queries, lengths, **fields):
        starts = boundaries(queries)
        return CommonAttentionMetadata(
            query_start_loc=self.backend.indices(starts),
            query_start_loc_cpu=torch.tensor(starts, dtype=torch.int32),
            seq_lens=self.backend.indices(lengths),
            seq_lens_cpu_upper_bound=torch.tensor(lengths, dtype=torch.int32),
            num_reqs=len(queries),
            num_actual_tokens=starts[-1],
            max_query_len=max(queries),
            max_seq_len=max(lengths),
            block_table_tensor=self.backend.indices(self.table[: len(queries)].tolist()),
            slot_mapping=self.slots([end - n for n, end in zip(queries, lengths, strict=True)], lengths),
            **fields,
        )

    def write_history(self, case):
        """Caches the keys before the case's queries. Returns the step's lengths, keys and values."""
        queries, lengths = (case.options[f"cu_seqlens_{side}"].diff().tolist() for side in "qk")
        cached = [end - n for n, end in zip(queries, lengths, strict=True)]
        is_old = torch.cat([torch.arange(end) < old for old, end in zip(cached, lengths, strict=True)])
        self.write(case.k[is_old], case.v[is_old], self.slots([0] * len(cached), cached))
        return queries, lengths, case.k[~is_old], case.v[~is_old]

    def write(self, k, v, slots):
        self.impl.do_kv_cache_update(self, k, v, self.kv_cache, slots)

    def attend(self, q, k, v, metadata, **arguments):
        shape = *q.shape[:2], self.backend.value_size or self.backend.head_size
        out = q.new_full(shape, math.nan, dtype=arguments.get("unquantized_query", q).dtype)
        self.impl.forward(self, q, k, v, self.kv_cache, metadata, output=out, **arguments)
        return out

    @torch.inference_mode()
    def step(self, case, padding=0, **fields):
        """The case's result. `padding` rows of NaN, with no slots, follow the tokens."""
        queries, lengths, *new = self.write_history(case)
        common = self.common(queries, lengths, **fields)
        q, k, v = (padded(x, len(x) + padding, math.nan) for x in (case.q, *new))
        self.write(k, v, common.slot_mapping)
        return self.attend(q, k, v, self.builder.build(0, common))[: len(case.q)]


class LatentLayer(Layer):
    """Takes queries and gives results in the latent's space. It is also the layer that the builder reads."""

    num_heads, scale = HEADS[0], 0.07
    q_lora_rank, kv_lora_rank, qk_nope_head_dim, v_head_dim = None, RANK, 128, 128

    def __init__(self, backend, *, settings=None, **arguments):
        self.backend, self.qk_rope_head_dim = backend, backend.head_size - RANK
        self._k_scale = torch.tensor(0.03, device=backend.device)
        self.prefill_backend = mock.Mock()
        sizes = "num_heads scale q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
        unused = "alibi_slopes sliding_window logits_soft_cap kv_sharing_target_layer_name kv_b_proj"
        given = {name: getattr(self, name) for name in sizes.split()} | dict.fromkeys(unused.split())
        given |= {"head_size": backend.head_size, "num_kv_heads": 1, "qk_head_dim": 192}
        given |= {"kv_cache_dtype": "auto", "attn_type": "decoder"}
        settings = self.completed(settings or config())
        with mock.patch.object(mla_attention, "get_current_vllm_config", lambda: settings):
            self.impl = LATENT_BACKEND.get_impl_cls()(**given | arguments)
        spec = SimpleNamespace(block_size=PAGE, dcp_sharded=False)
        self.builder = LATENT_BACKEND.get_builder_cls()(spec, ["layer"], settings, backend.device)
        is_fp8 = "fp8" in self.impl.kv_cache_dtype
        filler, dtype = (255, torch.uint8) if is_fp8 else (math.nan, backend.dtype)
        shape = 1 + self.table.numel(), PAGE, backend.head_size
        self.kv_cache = torch.full(shape, filler, dtype=dtype, device=backend.device)

    def completed(self, settings):
        settings.parallel_config = SimpleNamespace(
            decode_context_parallel_size=1, prefill_context_parallel_size=1, cp_kv_cache_interleave_size=1
        )
        settings.scheduler_config = SimpleNamespace(max_num_seqs=MOST_REQUESTS)
        settings.cache_config = SimpleNamespace(block_size=PAGE, cache_dtype="auto")
        settings.compilation_config.static_forward_context = {"layer": self}
        settings.model_config = SimpleNamespace(
            dtype=self.backend.dtype,
            max_model_len=PAGE * PAGES_EACH,
            get_head_size=lambda: self.backend.head_size,
            get_num_attention_heads=lambda parallel_config: self.num_heads,
        )
        return settings

    def write(self, k, v, slots):
        parts = k[:, 0, :RANK], k[..., RANK:]
        self.impl.do_kv_cache_update(*parts, self.kv_cache, slots, self.impl.kv_cache_dtype, self._k_scale)

    def attend(self, q, k, v, metadata):
        is_fp8 = self.kv_cache.dtype == torch.uint8
        cache = self.kv_cache.view(torch.float8_e4m3fn) if is_fp8 else self.kv_cache
        return self.impl.forward_mqa((q[..., :RANK], q[..., RANK:]), cache, metadata, self)[0]


def padded(x, rows, filler):
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), filler)])
