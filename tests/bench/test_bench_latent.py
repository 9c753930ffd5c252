"""The `wide`, `latent` and `topk` cases."""

import functools
from dataclasses import replace

import pytest
import torch

import foveal
from foveal._attention import _explicit
from foveal._cli.bench.cases import serving
from foveal._cli.bench.cases.case import PHASES
from foveal._cli.bench.cases.catalogue import CASES, select
from foveal._cli.bench.cases.neighbours import case_of
from foveal._cli.bench.measuring import contenders, timing
from foveal._cli.bench.workloads import top_k
from foveal._cli.bench.workloads.step import Step
from foveal._cli.bench.workloads.top_k import TopK

# The unit, and the FLOPs or bytes of each pass.
FIGURES = {
    "wide/b2-s8192-h8x2-d512-causal": ("TFLOP/s", [n * 512 * 16 * 8192**2 / 2 for n in (4, 10)]),
    "wide/b2-s8192-h8x8-d320-causal": ("TFLOP/s", [n * 320 * 16 * 8192**2 / 2 for n in (4, 10)]),
    "latent/b128-n4096-h128-q1": ("TFLOP/s", [2 * 128 * 4096 * 128 * (576 + 512)]),
    "latent/b64-n8192-h128-q2": ("TFLOP/s", [2 * 64 * (8191 + 8192) * 128 * (576 + 512)]),
    "latent/b128-n4096-h16-q1": ("GB/s", [128 * 4096 * 576 * 2]),
    "topk/prefill-h128": ("TFLOP/s", [2 * 4096 * 2048 * 128 * (576 + 512)]),
    "topk/train-h64": ("TFLOP/s", [2 * 8192 * 2048 * 64 * n for n in (576 + 512, 3 * 576 + 2 * 512)]),
    "topk/decode-fp8-h128": ("TFLOP/s", [2 * 256 * 2048 * 128 * (576 + 512)]),
}


def shrunk(name):
    """The case's own workload, with fewer tokens and heads."""
    w = CASES[name].workload
    few_keys = w.top_k and replace(w.top_k, count=24)
    w = replace(w, lengths=(90, 90), heads=max(4, w.kv_heads), top_k=few_keys, device="cpu")
    return replace(w, queries=(min(w.queries[0], 20),) * 2) if isinstance(w, Step) else w


TRAIN, PREFILL, FLASH_MLA = map(shrunk, ["topk/train-h64", "topk/prefill-h128", "topk/decode-fp8-h128"])
SMALL = {name: shrunk(name) for name in FIGURES} | {
    "latent-fp8": replace(shrunk("latent/b64-n8192-h128-q2"), fp8=True),
    "packed-training": replace(TRAIN, lengths=(5, 70, 31), packed=True, top_k=TopK(24)),
    "mixed": replace(PREFILL, queries=(30, 1, 1), lengths=(40, 90, 0), page_size=16, top_k=TopK(24)),
    "sinks-fp8": replace(PREFILL, head_size=512, sinks=True, fp8=True),
    "ragged-flash-mla": replace(FLASH_MLA, queries=(2, 2, 2), lengths=(9, 150, 0), top_k=TopK(24)),
}


@pytest.fixture(autouse=True)
def _one_call(monkeypatch):
    for name, value in {"PAUSE_SECONDS": 0, "ROUNDS": 1, "CALLS_PER_ROUND": 1}.items():
        monkeypatch.setattr(timing, name, value)


def errors(workload):
    return [row.error for row in case_of(workload).measure("small", PHASES, [])]


def test_the_groups_hold_these_cases():
    assert list(select(["wide/*", "latent/*", "topk/*"])) == list(FIGURES)


@pytest.mark.parametrize("name", FIGURES)
def test_a_case_has_its_unit_passes_and_count(name, monkeypatch):
    case, (unit, amounts) = CASES[name], FIGURES[name]
    monkeypatch.setattr(type(case), "checked_calls", lambda _: lambda *_: None)
    monkeypatch.setattr("foveal._cli.bench.measuring.race.time_interleaved", lambda *_: {"foveal": 1})
    rows = [(row.phase, row.unit, row.values["foveal"]) for row in case.measure(name, PHASES, [])]
    figures = [amount / (1e9 if unit == "GB/s" else 1e12) for amount in amounts]
    assert rows == [(phase, unit, figure) for phase, figure in zip(PHASES, figures, strict=False)]


@pytest.mark.parametrize("name", FIGURES)
def test_a_case_can_be_precompiled_for_hoppers_wide_kernels(name, monkeypatch):
    monkeypatch.setattr(_explicit, "compile_all", lambda sources, _: sources)
    case = CASES[name]
    for phase in PHASES:
        entries = [entry for entry, _ in case.workload.compile_kernels(phase)]
        assert any(entry.startswith("foveal_wide") for entry in entries) == (phase in case.phases)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SMALL)
def test_foveal_passes_the_check(name, device):
    assert set(errors(replace(SMALL[name], device=device))) == {None}


@pytest.mark.parametrize("workload", [TRAIN, PREFILL], ids=["training", "step"])
def test_peers_decline_lists_of_keys(workload):
    [row] = case_of(workload).measure("small", ["fwd"], ["sdpa"])
    assert "lists of keys" in row.failures["sdpa"]


@pytest.mark.parametrize("name", ["topk/prefill-h128", "topk/train-h64", "packed-training", "mixed"])
def test_the_check_notices_one_key_that_is_left_out(name, monkeypatch):
    options = SMALL[name].options()
    options["key_indices"][..., -1] = -1
    for table in serving.CONTENDERS, contenders.CONTENDERS:
        monkeypatch.setitem(table, "foveal", lambda _: functools.partial(foveal.attention, **options))
    assert all("is off by" in error for error in errors(SMALL[name]))


def test_the_check_notices_values_that_add_nothing_to_the_gradient_of_k(monkeypatch):
    attend = contenders.CONTENDERS["foveal"](TRAIN)
    monkeypatch.setitem(contenders.CONTENDERS, "foveal", lambda _: lambda q, k, v: attend(q, k, v.detach()))
    forward, backward = errors(TRAIN)
    assert forward is None
    assert "dk of sequence 0" in backward


def test_the_check_notices_scales_of_the_fp8_rows_that_are_misread(monkeypatch):
    def misreading(q, cache, *arguments, **options):
        assert (cache.shape[1:], cache.dtype) == ((64, 1, 656), torch.uint8)
        cache = cache.clone()
        cache[..., 512:528] = cache[..., 512:528].roll(4, -1)
        return real(q, cache, *arguments, **options)

    real = serving.flash_mla_with_kvcache
    monkeypatch.setattr(serving, "flash_mla_with_kvcache", misreading)
    assert "is off by" in errors(FLASH_MLA)[0]


@pytest.mark.parametrize("name", [name for name, w in SMALL.items() if w.latent])
def test_latent_values_lie_in_the_keys_and_the_scores_counted_are_those_weighed(name):
    workload = SMALL[name]
    if isinstance(workload, Step):
        workload = Step(**vars(workload) | {"sinks": False})
    q, k, v = workload.inputs()[:3]
    assert (v.data_ptr(), v.shape[-1]) == (k.data_ptr(), 512)
    _, lse = foveal.attention(torch.zeros_like(q), k, v, return_lse=True, **workload.options())
    assert workload.scores() == lse.exp().round().sum()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(50, 50), (30, 40), (3, 200), (4, 9), (1, 0), (0, 7)])
def test_a_list_names_different_keys_that_its_query_may_see(causal, queries, keys, monkeypatch):
    monkeypatch.setattr(top_k, "DRAWS_AT_A_TIME", 400)
    lists = TopK(16, causal).lists(queries, keys, "cpu")
    for query, row in enumerate(lists.tolist()):
        allowed, named = range(keys - queries + query + 1 if causal else keys), set(row) - {-1}
        assert len(named) == 16 - row.count(-1) == min(16, len(allowed))
        assert named <= set(allowed)
    assert TopK(16, causal).pairs(queries, keys) == (lists >= 0).sum()


def test_lists_are_unsorted_even_and_differ_by_query_and_sequence():
    lists = replace(PREFILL, queries=(90, 90)).options()["key_indices"].flatten(0, 2)
    assert len(lists.sort().values.unique(dim=0)) == 180
    assert 0.4 < (lists.diff() > 0).float().mean() < 0.6
    times_named = lists.flatten().bincount(minlength=90)  # 48 on average, with a deviation of 6
    assert 24 < times_named.min() <= times_named.max() < 72


def test_the_bytes_moved_count_a_latent_key_once_and_only_if_it_is_named():
    query = 4 * (576 + 512) * 2 + 24 * 4  # with its output and its list
    assert replace(PREFILL, queries=(1, 1)).bytes_moved() == 2 * (query + 24 * 576 * 2)
    assert replace(FLASH_MLA, queries=(1, 1)).bytes_moved() == 2 * (query + 24 * 656)
    assert replace(FLASH_MLA, lengths=(9, 9)).bytes_moved() == 2 * (2 * query + 9 * 656)
    assert TRAIN.bytes_moved("fwd") == 180 * (query + 576 * 2)
    assert TRAIN.bytes_moved("bwd") == 180 * (2 * query - 24 * 4 + 2 * 576 * 2)
