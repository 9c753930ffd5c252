"""The classes for latent attention, against the fp64 reference. The engine's tests cover the projections."""

import math
from types import SimpleNamespace

import pytest
import torch

import foveal
from support.accuracy import Expected
from support.backends import BF16, CPU, GPU, on
from support.hard_inputs import with_peaks
from support.vllm_steps import HEADS, LATENT_BACKEND, RANK, LatentLayer, config, padded, reasons

wide = {"dtype": BF16, "head_size": RANK + 64, "value_size": RANK}
pytestmark = on(CPU.but(**wide), GPU.but(**wide))

# Each request's queries, and its keys once they are appended.
STEPS = {
    "decode": ([1, 1, 1], [200, 16, 33]),
    "drafts": ([4, 4, 4], [200, 4, 33]),
    "chunks": ([1, 3, 70], [130, 17, 90]),
    # With two rows of padding, it has as many as two requests of three queries.
    "uneven": ([3, 1], [50, 90]),
}


def case_of(backend, queries, lengths):
    case = with_peaks(backend.packed(queries, lengths, (HEADS[0], 1), causal=True, scale=LatentLayer.scale))
    return case.but(v=case.k[..., :RANK]).forward_only()


def judge(case, out):
    Expected(case).check({"out": out})


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("padding", [0, 2])
def test_each_kind_of_step(backend, step, padding):
    case = case_of(backend, *STEPS[step])
    judge(case, LatentLayer(backend).step(case, padding))


def test_keys_with_no_rotary_channels(backend):
    backend = backend.but(head_size=RANK)
    case = case_of(backend, *STEPS["chunks"])
    judge(case, LatentLayer(backend).step(case))


@pytest.mark.parametrize("step", ["decode", "chunks"])
def test_an_fp8_cache(backend, step):
    case, layer = case_of(backend, *STEPS[step]), LatentLayer(backend, kv_cache_dtype="fp8")
    scale = layer._k_scale
    k = (case.k.float() / scale).to(torch.float8_e4m3fn)
    # The layer gets values that round to those, so that no tie can go either way.
    out = layer.step(case.but(k=(k.float() * scale).to(BF16)))
    judge(case.but(k=k, v=k[..., :RANK], k_scale=scale, v_scale=scale), out)


@pytest.mark.parametrize(
    ("adaptive", "dummy", "step"),
    [(False, [1, 1, 1], ([1, 1], [300, 17])), (True, [4, 4, 4], ([2, 4, 1], [300, 4, 33]))],
)
def test_the_metadata_of_a_graph_serves_other_batches(backend, adaptive, dummy, step):
    case, layer = case_of(backend, *step), LatentLayer(backend, settings=config(adaptive=adaptive))
    common = layer.common(dummy, dummy)
    metadata = layer.builder.build_for_cudagraph_capture(common)
    queries, lengths, k, v = layer.write_history(case)
    idle = [0] * (len(dummy) - len(queries))
    now = layer.common(queries + idle, lengths + idle)
    common.query_start_loc.copy_(now.query_start_loc)
    common.seq_lens.copy_(now.seq_lens)
    layer.write(k, v, now.slot_mapping)
    judge(case, layer.attend(padded(case.q, sum(dummy), math.nan), k, v, metadata)[: sum(queries)])


def test_expanded_prompts_and_their_cached_keys(backend):
    queries, lengths = [130, 140], [150, 300]
    expanded = backend.but(head_size=192, value_size=128)
    case = with_peaks(expanded.packed(queries, lengths, (4, 4), causal=True, scale=LatentLayer.scale))
    layer = LatentLayer(backend)
    prompts = layer.builder.build(0, layer.common(queries, lengths)).prefill
    (chunk,) = prompts.chunked_context.chunks
    old = torch.cat([torch.arange(end) < end - n for n, end in zip(queries, lengths, strict=True)])
    # In float32, so that the two parts are rounded only once.
    q, k, v = (x.float() for x in case.inputs)
    out = q.new_empty(len(q), 4, 128)
    parts = (
        prompts.prefill_backend.run_prefill_new_tokens(q, k[~old], v[~old], return_softmax_lse=True),
        prompts.prefill_backend.run_prefill_context_chunk(chunk, q, k[old], v[old], out=out),
    )
    assert prompts.prefill_backend.get_name() == "FOVEAL_MLA"
    assert parts[1][0] is out
    judge(case.forward_only(), foveal.merge(*zip(*parts, strict=True))[0].to(BF16))


def test_what_is_refused(backend):
    def refusals(**asked):
        return str(reasons(LATENT_BACKEND, **{"use_mla": True, "head_size": 576} | asked))

    assert refusals(kv_cache_dtype="fp8", use_adaptive_verification=True) == "[]"
    assert "take --attention-backend FOVEAL_MLA" in str(reasons(use_mla=True))
    assert "take --attention-backend FOVEAL'" in refusals(use_mla=False)
    for dtype in "fp8_e5m2", "fp8_ds_mla", "float16":
        assert "kv_cache_dtype" in refusals(kv_cache_dtype=dtype)
    flags = "use_sparse use_dcp use_pcp use_batch_invariant use_non_causal has_sink has_sliding_window"
    for flag in flags.split():
        assert "not supported" in refusals(**{flag: True}), flag
    for name, value in {"sliding_window": 8, "logits_soft_cap": 3.0, "alibi_slopes": [1.0]}.items():
        with pytest.raises(NotImplementedError, match=name):
            LatentLayer(backend, **{name: value})
    with pytest.raises(ValueError, match="kv_cache_dtype is 'fp8_ds_mla'"):
        LatentLayer(backend, kv_cache_dtype="fp8_ds_mla")
    settings = config()
    settings.attention_config = SimpleNamespace(use_prefill_query_quantization=True)
    with pytest.raises(ValueError, match="use_prefill_query_quantization is set"):
        LatentLayer(backend, settings=settings)
