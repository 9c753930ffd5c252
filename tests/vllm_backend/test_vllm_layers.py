"""The back end's own classes, against the fp64 reference."""

import math
import weakref
from unittest import mock

import pytest
import torch

import foveal
from support.accuracy import Expected
from support.backends import BF16, CPU, FP16, FP32, GPU, on
from support.caches import FP8
from support.hard_inputs import with_peaks
from support.vllm_steps import BACKEND, HEADS, Layer, config, padded, reasons

# Each request's queries, and its keys once they are appended.
STEPS = {
    "mixed": ([1, 70, 4, 1, 33], [130, 70, 17, 1, 300]),
    "decode": ([1, 1, 1], [200, 16, 33]),
    "drafts": ([4, 4, 4], [200, 4, 33]),
    # With two rows of padding, it has as many as two requests of three queries.
    "uneven": ([3, 1], [50, 90]),
}
SLOPES = [2.0 ** -(head + 1) for head in range(HEADS[0])]
each_step = pytest.mark.parametrize("step", STEPS)
in_16_bits = on(CPU.but(dtype=BF16), GPU.but(dtype=BF16))


def case_of(backend, step, **options):
    queries, lengths = STEPS[step] if isinstance(step, str) else step
    return with_peaks(backend.packed(queries, lengths, HEADS, **{"causal": True} | options)).forward_only()


def judge(case, out):
    Expected(case).check({"out": out})


def spelled_twice(backend, feature):
    """In vLLM's arguments, and in the reference's."""
    slopes = torch.tensor(SLOPES, device=backend.device)
    sinks = torch.linspace(-2, 12, HEADS[0]).to(backend.device, backend.dtype)
    return {
        "scale": ({"scale": 0.07}, {"scale": 0.07}),
        "window": ({"sliding_window": 20}, {"window": (19, None)}),
        "softcap": ({"logits_soft_cap": 3.0}, {"softcap": 3.0}),
        "sinks": ({"sinks": sinks}, {"sinks": sinks}),
        "alibi": ({"alibi_slopes": SLOPES}, {"alibi_slopes": slopes}),
        "alibi-sqrt": (
            {"alibi_slopes": SLOPES, "use_alibi_sqrt": True},
            {"alibi_slopes": slopes, "alibi_distance": "sqrt"},
        ),
    }[feature]


@pytest.mark.parametrize("step", ["mixed", "drafts"])
@pytest.mark.parametrize("feature", ["scale", "window", "softcap", "sinks", "alibi", "alibi-sqrt"])
def test_each_feature(backend, feature, step):
    arguments, options = spelled_twice(backend, feature)
    case = case_of(backend, step, **options)
    judge(case, Layer(backend, **arguments).step(case))


@each_step
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("heads_first", [False, True])
def test_each_kind_of_step_and_layout(backend, step, padding, heads_first):
    case = case_of(backend, step)
    judge(case, Layer(backend, heads_first=heads_first, logits_soft_cap=0).step(case, padding))


@pytest.mark.parametrize("sizes", [(192, 128), (576, 512)], ids=str)
def test_values_with_a_head_size_of_their_own(backend, sizes):
    backend = backend.but(head_size=sizes[0], value_size=sizes[1])
    case = case_of(backend, "mixed")
    assert BACKEND.supports_head_size_v(*sizes)
    judge(case, Layer(backend).step(case))


def test_pages_that_vllm_freed_behind_the_window(backend):
    case, layer = case_of(backend, ([1, 5], [200, 100]), window=(19, None)), Layer(backend, sliding_window=20)
    queries, lengths, k, v = layer.write_history(case)
    common = layer.common(queries, lengths)
    common.block_table_tensor[0, :11] = common.block_table_tensor[1, :4] = 0
    layer.write(k, v, common.slot_mapping)
    judge(case, layer.attend(case.q, k, v, layer.builder.build(0, common)))


@in_16_bits
@pytest.mark.parametrize("step", ["mixed", "decode"])
@pytest.mark.parametrize(
    ("name", "dtype", "scales"),
    [
        ("fp8", torch.float8_e4m3fn, [0.03, 0.05]),
        ("fp8_e4m3", torch.float8_e4m3fn, [[0.03], [0.05]]),
        ("fp8_e4m3", torch.float8_e4m3fn, [[0.04, 0.09], [0.05, 0.03]]),
        ("fp8_e5m2", torch.float8_e5m2, [0.03, 0.05]),
    ],
)
def test_fp8_caches(backend, step, name, dtype, scales):
    case, layer = case_of(backend, step), Layer(backend, kv_cache_dtype=name)
    layer._k_scale, layer._v_scale = k_scale, v_scale = torch.tensor(scales, device=backend.device)
    k, v = ((x.float() / by.view(-1, 1)).to(dtype) for x, by in ((case.k, k_scale), (case.v, v_scale)))
    # The layer gets values that round to those, so that no tie can go either way.
    k_given, v_given = ((x.float() * by.view(-1, 1)).to(BF16) for x, by in ((k, k_scale), (v, v_scale)))
    judge(case.but(k=k, v=v, k_scale=k_scale, v_scale=v_scale), layer.step(case.but(k=k_given, v=v_given)))


@in_16_bits
@pytest.mark.parametrize("queries", [[1, 200, 3], [1, 100, 3]], ids=["prompt", "short"])
def test_only_steps_with_prompts_take_their_queries_in_fp8(backend, queries):
    case, layer = case_of(backend, (queries, [70, 300, 9])), Layer(backend, kv_cache_dtype="fp8")
    scales = torch.tensor([[0.2, 0.1], [0.03125] * 2, [0.0625] * 2], device=backend.device)
    layer._q_scale, layer._k_scale, layer._v_scale = scales
    q8, k8, v8 = (
        (x / by.repeat_interleave(x.shape[1] // 2)[:, None]).to(FP8)
        for x, by in zip(case.inputs, scales, strict=True)
    )
    _, lengths, *new = layer.write_history(case)
    common = layer.common(queries, lengths)
    layer.write(*new, common.slot_mapping)
    out = layer.attend(q8, *new, layer.builder.build(0, common), unquantized_query=case.q)
    rounded = case.but(k=k8, v=v8, k_scale=scales[1], v_scale=scales[2])
    if max(queries) < 128:
        return judge(rounded, out)
    expected = foveal.attention(q8, k8, v8, q_scale=scales[0], **rounded.options).float()
    unrounded = foveal.attention(*rounded.inputs, **rounded.options).float()
    # Hopper's rounding of the weights goes by tiles, and is smaller than that of the queries.
    assert (out - expected).norm() < 0.8 * (out - unrounded).norm()
    assert (out - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("is_hopper", "dtype", "asks"),
    [(True, "fp8", True), (False, "fp8", False), (True, "fp8_e5m2", False), (True, "auto", False)],
)
def test_it_asks_for_fp8_queries_where_they_are_faster(is_hopper, dtype, asks):
    with mock.patch("foveal.compat.vllm._impl.current_platform") as platform:
        platform.is_device_capability.return_value = is_hopper
        impl = Layer(CPU, kv_cache_dtype=dtype).impl
    assert impl.supports_quant_query_input == impl.requires_unquantized_query == asks


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("kind", ["encoder", "encoder_only"])
def test_encoders_read_no_cache(backend, kind, window):
    lengths = [5, 70, 1, 33]
    case = case_of(backend, (lengths, lengths), causal=False, window=window and (window - 1, window - 1))
    layer = Layer(backend, attn_type=kind, sliding_window=window, kv_cache_dtype="fp8")
    layer.kv_cache = torch.tensor([])
    judge(case, layer.step(case, padding=3))


def test_cross_attention_has_no_new_keys_after_the_first_step(backend):
    case, layer = (
        case_of(backend, ([4, 1], [2, 150]), causal=False),
        Layer(backend, attn_type="encoder_decoder"),
    )
    layer.write(case.k, case.v, layer.slots([0, 0], [2, 150]))
    metadata = layer.builder.build(0, layer.common([4, 1], [2, 150], causal=False))
    judge(case, layer.attend(case.q, None, None, metadata))


def positions(backend, step):
    """Of each request's queries, [B, Sq, 1], and of the keys."""
    queries, lengths = STEPS[step]
    first = torch.tensor(lengths) - torch.tensor(queries)
    i = first[:, None, None] + torch.arange(max(queries))[:, None]
    return i.to(backend.device), torch.arange(max(lengths), device=backend.device)


@pytest.mark.parametrize("step", ["mixed", "drafts"])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("flags", ["none", "some"])
def test_requests_that_are_not_causal(backend, step, window, flags):
    i, j = positions(backend, step)
    causal = backend.indices([flags == "some" and b % 2 == 0 for b in range(len(i))], torch.bool)
    visible = ((j <= i) | ~causal[:, None, None]) & ((i - j).abs() < (window or math.inf))
    arguments, options = spelled_twice(backend, "sinks")
    case = case_of(backend, step, causal=False, mask=visible[:, None], **options)
    layer = Layer(backend, sliding_window=window, **arguments)
    judge(case, layer.step(case, causal=causal if flags == "some" else False))


@pytest.mark.parametrize(("window", "clamped"), [(None, False), (50, False), (9, False), (9, True)])
def test_two_way_spans(backend, window, clamped):
    # Spans that are cached, whole, partly cached, cut off by the chunk's end and yet to come.
    ranges = {0: [(3, 40)], 1: [(0, 9), (10, 12), (30, 60)], 2: [], 4: [(250, 275), (290, 310), (320, 330)]}
    i, j = positions(backend, "mixed")
    near, within = i - j < (window or math.inf), torch.zeros_like(j <= i)
    for b, spans in ranges.items():
        for first, last in spans:
            within[b] |= (first <= i[b]) & (i[b] <= last) & (first <= j) & (j <= last)
    visible = ((j <= i) & near) | (within & near if clamped else within)
    arguments, options = spelled_twice(backend, "alibi")
    case = case_of(backend, "mixed", causal=False, mask=visible[:, None], **options)
    layer = Layer(backend, sliding_window=window, settings=config(spans=True), **arguments)
    layer.mm_prefix_clamp_sliding_window = clamped
    judge(case, layer.step(case, padding=2, mm_req_doc_ranges=ranges))


def test_a_layer_may_stay_causal_beside_spans(backend):
    case, layer = case_of(backend, "mixed"), Layer(backend, settings=config(spans=True))
    layer.use_mm_prefix = False
    judge(case, layer.step(case, mm_req_doc_ranges={1: [(0, 60)]}))


def test_a_model_with_spans_keeps_prompts_out_of_graphs():
    support = BACKEND.get_builder_cls().get_cudagraph_support
    assert [support(config(spans=spans), None).name for spans in (False, True)] == ["ALWAYS", "UNIFORM_BATCH"]


def captured(backend, run):
    """A function that replays `run`. The CPU runs it again, with the metadata of the capture."""
    if not backend.is_gpu:
        return run
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()

    def replay():
        graph.replay()
        return out

    return replay


@in_16_bits
@pytest.mark.parametrize(
    ("settings", "dummy", "replays"),
    [
        ({}, [1, 1, 1], [([1, 1, 1], [300, 16, 33]), ([1], [17])]),
        ({}, [4, 4, 4], [([4, 4, 4], [300, 4, 33]), ([4, 4], [17, 90])]),
        ({"adaptive": True}, [4, 4, 4], [([2, 4, 1], [300, 4, 33])]),
        ({"graphs": "FULL"}, [4], [([3], [4])]),
        ({"graphs": "FULL"}, [20] * 5, [([1, 70, 4], [130, 70, 17]), ([1] * 5, [9, 300, 1, 16, 64])]),
    ],
    ids=["decode", "drafts", "adaptive-drafts", "mixed-one-request", "mixed"],
)
def test_a_graph_serves_other_batches(backend, settings, dummy, replays):
    arguments, options = spelled_twice(backend, "sinks")
    layer = Layer(backend, settings=config(**settings), **arguments)
    common, blank = layer.common(dummy, dummy), case_of(backend, (dummy, dummy))
    common.slot_mapping.fill_(-1)
    metadata = layer.builder.build_for_cudagraph_capture(common)

    def run():
        layer.write(blank.k, blank.v, common.slot_mapping)
        return layer.attend(*blank.inputs, metadata)

    replay = captured(backend, run)
    for step in replays:
        case = case_of(backend, step, **options)
        queries, lengths, *new = layer.write_history(case)
        idle = [0] * (len(dummy) - len(queries))
        now = layer.common(queries + idle, lengths + idle)
        common.query_start_loc.copy_(now.query_start_loc)
        common.seq_lens.copy_(now.seq_lens)
        common.slot_mapping.copy_(padded(now.slot_mapping, sum(dummy), -1))
        for buffer, x in zip(blank.inputs, (case.q, *new), strict=True):
            buffer.copy_(padded(x, sum(dummy), math.nan))
        judge(case, replay()[: sum(queries)])


@pytest.mark.parametrize("step", ["mixed", "decode"])
def test_batch_invariant_mode(backend, step, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    attention, flags = foveal.attention, []

    def spy(*inputs, **options):
        flags.append(options.get("batch_invariant"))
        return attention(*inputs, **options)

    # Bits that agree by luck would not show that the option was passed.
    monkeypatch.setattr(foveal, "attention", spy)
    case = case_of(backend, step)
    (queries, *_), (keys, *_) = STEPS[step]
    alone = case_of(backend, ([queries], [keys])).but(q=case.q[:queries], k=case.k[:keys], v=case.v[:keys])
    assert torch.equal(Layer(backend).step(alone), Layer(backend).step(case)[:queries])
    assert flags == [True, True]


def test_weights_that_are_loaded_again(backend):
    sinks = torch.nn.Parameter(torch.zeros(HEADS[0], dtype=backend.dtype, device=backend.device))
    layer = Layer(backend, sinks=sinks)
    layer.step(case_of(backend, "decode"))
    case = case_of(backend, "decode", **spelled_twice(backend, "sinks")[1])
    sinks.data.copy_(case.options["sinks"])
    judge(case, layer.step(case))


def test_a_new_cache_replaces_the_old(backend):
    case, layer = case_of(backend, "decode"), Layer(backend)
    layer.step(case)
    layer.new_cache()
    judge(case, layer.step(case))
    assert int(layer.kv_cache.isfinite().sum()) == case.k.numel() + case.v.numel()


def test_vllm_can_free_the_cache():
    from vllm.v1.worker.utils import clear_layer_kv_caches

    layer = Layer(CPU)
    layer.step(case_of(CPU, "decode"))
    memory = weakref.ref(layer.kv_cache.untyped_storage())
    clear_layer_kv_caches([layer])
    assert memory() is None


def test_the_run_that_measures_memory_has_no_cache(backend):
    case, layer = case_of(backend, "decode"), Layer(backend)
    layer.kv_cache = torch.tensor([])
    assert layer.attend(*case.inputs, None).eq(0).all()


def test_what_vllm_may_ask_for():
    wanted = "has_sink has_sliding_window use_mm_prefix use_per_head_quant_scales use_non_causal"
    wanted += " use_batch_invariant use_kv_connector use_adaptive_verification"
    for kind in "decoder", "encoder", "encoder_only", "encoder_decoder":
        assert reasons(attn_type=kind, kv_cache_dtype="fp8_e5m2", **dict.fromkeys(wanted.split(), True)) == []
    assert reasons(head_size=576, dtype=FP32, block_size=528, capability=(8, 0)) == []
    assert reasons(dtype=FP16, kv_cache_dtype="float16") == []


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"head_size": 577}, "head_size"),
        ({"block_size": 8}, "block_size"),
        ({"capability": (7, 5)}, "compute capability"),
        ({"kv_cache_dtype": "fp8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "kv_cache_dtype is 'float16' in a torch.bfloat16 model"),
        ({"kv_cache_dtype": "fp8", "dtype": FP32}, "kv_cache_dtype is 'fp8' in a torch.float32 model"),
        ({"use_sparse": True}, "sparse"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"use_rswa": True}, "R-SWA"),
    ],
    ids=str,
)
def test_what_vllm_is_refused(asked, named):
    (reason,) = reasons(**asked)
    assert named in reason


def test_what_a_layer_refuses():
    with pytest.raises(NotImplementedError, match="dual_chunk_attention_config"):
        Layer(CPU, dual_chunk_attention_config={"chunk_size": 8})
    with pytest.raises(ValueError, match="kv_cache_dtype is 'nvfp4'"):
        Layer(CPU, kv_cache_dtype="nvfp4")
    q, k, v = case_of(CPU, "decode").inputs
    for name in "output_scale", "output_block_scale":
        with pytest.raises(NotImplementedError, match=name):
            Layer(CPU).attend(q, k, v, None, **{name: torch.ones(())})
    with pytest.raises(TypeError, match=r"query has dtype torch\.float8_e4m3fn"):
        Layer(CPU).attend(q.to(torch.float8_e4m3fn), k, v, None)
