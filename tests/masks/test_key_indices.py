"""key_indices: each query sees only the keys that it names."""

import math
import os

import pytest
import torch
from hypothesis import strategies as st

import foveal
from foveal._attention import _explicit
from support import drawing
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP32, GPU, Backend, cpu_only, cpu_threads, each_dtype, gpu_only, on
from support.caches import E5M2, FP8, KINDS, cached, each_fp8_backend, on_kinds, paged, quantised
from support.cases import FORWARD, GRADIENTS, check, check_same, differentiate, run
from support.features import EVERYTHING, EVERYTHING_ELSE, with_features, with_sinks
from support.hard_inputs import HARD_INPUTS, with_peaks
from support.key_indices import CPU_LATENT, GPU_LATENT, indexed, latent, with_unnamed_keys_spoilt
from support.strides import STRIDES


def judge(case):
    """`check`, less its second run on a GPU with long padding, since lengths choose no kernel here."""
    results = run(case)
    Expected(case).check(results)
    return results


def small(backend, count=40, **options):
    return indexed(backend.case((2, 9), (2, 70), (6, 2), **options), count)


@each_dtype
@pytest.mark.parametrize("count", [0, 1, 33, 150])
def test_any_count_of_entries(backend, count):
    judge(small(backend, count, lse_gradient=True))


@pytest.mark.parametrize("heads", [(3, 3), (17, 1), (80, 2), (130, 1)], ids=str)
@pytest.mark.parametrize("shared", [False, True], ids=["own-lists", "one-list"])
def test_any_group_of_heads(backend, heads, shared):
    judge(with_sinks(indexed(backend.case((2, 3), (2, 50), heads), 37, shared=shared)))


@on(
    *(
        base.but(dtype=dtype, head_size=size, value_size=value)
        for base in (CPU, Backend("sm80", BF16, 64))
        for dtype, size, value in [(BF16, 20, 36), (BF16, 320, None), (FP32, 40, None), (FP32, 576, 512)]
    )
)
def test_head_sizes(backend):
    case = indexed(backend.case((1, 4), (1, 60), (4, 2)), 45)
    if backend.is_gpu and backend.head_size == 576 and os.environ.get("FOVEAL_SMALL_SHARED_MEMORY") == "1":
        with pytest.raises(ValueError, match="bytes of shared memory"):
            judge(case)
    else:
        judge(case)


@on(CPU_LATENT, GPU_LATENT)
def test_latent_heads(backend):
    judge(latent(with_peaks(indexed(backend.case((1, 5), (1, 90), (64, 1), causal=True), 70))))


@on(CPU.but(dtype=BF16), GPU)
@pytest.mark.parametrize("inputs", HARD_INPUTS)
def test_hard_inputs(backend, inputs):
    judge(HARD_INPUTS[inputs](indexed(backend.case((1, 20), (1, 100), (8, 2)), 90)))


def test_a_list_longer_than_a_chunk_of_the_sum(backend):
    case = indexed(backend.case((1, 1), (1, 300), (2, 1)), 2500)
    judge(case.but(v=case.v + 1))


def test_naming_every_key_once_is_plain_attention(backend):
    case = backend.case((2, 9), (2, 70), (6, 2), causal=True)
    every_key = torch.randperm(70, generator=torch.Generator().manual_seed(0)).to(backend.device)
    Expected(case).check(run(case.but(key_indices=every_key.expand(2, 9, 1, 70))))


def test_a_repeated_index_counts_twice(backend):
    case = backend.case((1, 1), (1, 2), (1, 1), key_indices=[[[[0, 1, 1]]]])
    out, lse = foveal.attention(case.q * 0, case.k, case.v, return_lse=True, **case.options)
    torch.testing.assert_close(
        out[0, 0], (case.v[0, 0].float() + 2 * case.v[0, 1].float()).div(3).to(out.dtype)
    )
    assert lse.item() == pytest.approx(math.log(3))


@cpu_only
@pytest.mark.parametrize("count", [28, 300])
def test_one_key_named_many_times_keeps_float32s_accuracy(backend, count):
    for seed in range(30):
        case = backend.but(head_size=1).case((1, 1), (1, 1 + seed % 2), (1, 1), seed=seed)
        judge(with_sinks(indexed(case, count, seed=seed), seed))


LAYOUTS = {
    "packed": lambda backend: backend.packed([5, 0, 3, 4], [40, 9, 0, 70], (4, 2), causal=True),
    "padded": lambda backend: backend.case(
        (3, 6), (3, 60), (4, 2), seqlens_q=[6, 0, 2], starts_k=[7, 0, 20], seqlens_k=[50, 60, 11]
    ),
    "window": lambda backend: backend.case((2, 9), (2, 70), (4, 2), window=(30, 2), align=40),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    judge(with_sinks(indexed(LAYOUTS[layout](backend), 40)).with_padding(math.nan))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_keys_that_no_index_names_are_padding(backend, layout):
    case = indexed(LAYOUTS[layout](backend), 5)
    spoilt = with_unnamed_keys_spoilt(case)
    assert spoilt.k.isnan().float().mean() > 0.3
    Expected(case).check(run(spoilt))


@pytest.mark.parametrize("features", [EVERYTHING, EVERYTHING_ELSE], ids=["everything", "everything-else"])
@pytest.mark.parametrize("seed", range(3))
def test_every_feature(backend, features, seed):
    case = backend.packed([9, 4], [70, 33], (4, 2)) if seed == 0 else small(backend, lse_gradient=True)
    judge(indexed(with_features(case, features, seed), 40))


@pytest.mark.parametrize("calls", [drawing.cases, drawing.steps], ids=["training", "serving"])
def test_drawn_calls(backend, calls):
    features = st.none() if backend.is_gpu else drawing.ANY_FEATURES
    drawn = features.flatmap(lambda each: calls(backend, each))
    named = st.builds(indexed, drawn, st.integers(0, 90), shared=st.booleans())
    drawing.check_drawn(named, calls.__name__, 12 if backend.is_gpu else 60, backend.is_gpu, judge)


def test_a_sink_sums_its_gradient_over_many_queries():
    case = CPU.but(head_size=2).case(
        (2, 282), (2, 10), (2, 1), lse_gradient=True, sinks=torch.tensor([3.6, 1.5])
    )
    judge(indexed(case, 0, shared=False))


def test_a_named_key_in_a_tile_that_a_mask_hides_whole(backend):
    case = backend.case((1, 2), (1, 20_000), (1, 1), key_indices=[[[[0, 19_999, 9_000, 1]]] * 2])
    judge(case.but(mask=torch.arange(20_000, device=backend.device) < 2))


@on_kinds("padded", "paged", "paged-fp8")
@pytest.mark.parametrize("queries", [1, [3, 0, 7]], ids=["decode", "mixed"])
def test_caches(backend, kind, queries):
    check(KINDS[kind](indexed(cached(backend, queries, [300, 0, 41]), 50)))


@each_fp8_backend
def test_scales_for_each_token(backend):
    case = quantised(paged(indexed(cached(backend, 2, [90, 41]), 50)), dtype=E5M2)
    scales = (0.5 + torch.rand(2, *case.k.shape[:-1], 1, generator=torch.Generator().manual_seed(0))) / 32
    k_scale, v_scale = scales.to(backend.device)
    check(case.but(k_scale=k_scale, v_scale=v_scale))


def test_a_page_that_no_index_reaches_need_not_exist(backend):
    case = paged(cached(backend, 1, [64], key_indices=[[[[3, 50, 15, 48]]]]))
    table = case.options["page_table"].clone()
    table[0, 1:3] = -1
    assert_identical(run(case.but(page_table=table)), check(case))


@pytest.mark.parametrize("strides", STRIDES)
def test_any_strides_give_the_same_bits(backend, strides):
    case, arrange = small(backend), STRIDES[strides]
    twin = case.but(
        **{name: arrange(x) for name, x in zip("qkv", case.inputs, strict=True)},
        key_indices=case.options["key_indices"].long().transpose(1, 3).contiguous().transpose(1, 3),
    )
    assert_identical(judge(twin), run(case), (*FORWARD, "dq"))


def test_a_query_has_the_same_bits_in_training_and_alone(backend):
    case = with_peaks(small(backend))
    whole, own = run(case), case.options["key_indices"][1:, 4:5]
    alone = foveal.attention(case.q[1:, 4:5], case.k[1:], case.v[1:], key_indices=own)
    assert torch.equal(alone, whole["out"][1:, 4:5])


@on(CPU_LATENT, GPU_LATENT)
def test_a_view_of_k_gives_the_bits_of_a_copy(backend):
    case = latent(indexed(backend.case((1, 1), (1, 200), (64, 1), out_dtype=FP32), 128)).forward_only()
    assert_identical(run(case), run(case.but(v=case.v.clone())))


def test_entries_after_the_last_key_change_no_bit(backend):
    case = indexed(backend.case((1, 1), (1, 1100), (16, 1), out_dtype=FP32), 1100).forward_only()
    longer = torch.nn.functional.pad(case.options["key_indices"], (0, 1000), value=-1)
    assert_identical(run(case.but(key_indices=longer)), judge(case))


@cpu_only
def test_the_cpus_backward_repeats_when_threads_share_a_key_head(backend):
    case = indexed(backend.but(deterministic=True).case((1, 300), (1, 200), (4, 1)), 100)
    with cpu_threads(4):
        check_same(case, case)


@gpu_only
def test_a_gpu_refuses_a_deterministic_backward(backend):
    case = small(backend).but(deterministic=True)
    judge(case.forward_only())
    with pytest.raises(ValueError, match=r"deterministic is set.*key_indices"):
        differentiate(case)


def past_the_end(backend):
    case = indexed(backend.case((3, 4), (3, 50), (4, 2), seqlens_k=[50, 30, 50]), 20)
    faulty = case.options["key_indices"].long()
    faulty[1, 2, 1, 7] = 30
    return case, case.but(key_indices=faulty)


def without_a_page(backend):
    case = paged(cached(backend, 4, [50, 30, 50], key_indices=[[[[20, 3]]] * 4] * 3))
    table = case.options["page_table"].clone()
    table[1, 1] = -1
    return case, case.but(page_table=table)


each_fault = pytest.mark.parametrize(
    ("make", "message"),
    [
        (past_the_end, "key_indices names key 30 for query 2 of sequence 1.* 30 keys"),
        (without_a_page, r"page_table\[1, 1\] is -1"),
    ],
    ids=["past-the-end", "without-a-page"],
)


@each_fault
def test_a_fault_is_named(backend, monkeypatch, make, message):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        run(make(backend)[1])


@gpu_only
@each_fault
def test_a_gpu_gives_nan_for_the_sequence_at_fault(backend, make, message):
    clean, faulty = map(run, make(backend))
    for name in {*FORWARD, *GRADIENTS} & clean.keys():
        assert faulty[name][1].isnan().all(), name
        torch.testing.assert_close(faulty[name][::2], clean[name][::2])


@on(CPU_LATENT, GPU_LATENT)
@pytest.mark.parametrize("scales", [FP32, torch.uint8], ids=["fp32", "e8m0"])
def test_mixed_keys_are_read_as_their_product(backend, scales):
    case = paged(indexed(cached(backend, 2, [90, 41], (20, 1)), 50))
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(120, 124, (*case.k.shape[:-1], 4), generator=generator).to(backend.device)
    factors = torch.exp2(exponents - 127.0) * (1.3 if scales is FP32 else 1)
    narrow, tail = (32 * case.k[..., :512]).to(FP8), case.k[..., 512:]
    k = torch.cat(((narrow.float() * factors.repeat_interleave(128, -1)).to(BF16), tail), -1)
    pieces = narrow, factors if scales is FP32 else exponents.to(scales), tail
    shapes = (x.new_zeros(()).expand_as(x) for x in (case.k, case.v))
    out, lse, _ = _explicit.forward(case.q, *shapes, mixed_keys=pieces, **case.options)
    assert_identical({"out": out, "lse": lse}, check(latent(case.but(k=k))))


@cpu_only
def test_it_compiles_whole_and_maps(backend):
    case = small(backend)
    compiled = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")
    assert_identical(differentiate(case, compiled), judge(case))
    torch.compiler.reset()
    samples = (x[:, None] for x in (*case.inputs, case.options["key_indices"]))
    mapped = torch.vmap(lambda q, k, v, named: foveal.attention(q, k, v, key_indices=named))(*samples)
    assert torch.equal(mapped[:, 0], run(case)["out"])
