"""Index tensors are not trusted. The CPU and FOVEAL_CHECK=1 name the fault; else a GPU stays in bounds."""

import random

import pytest
import torch

import foveal
from foveal import _explicit
from support.accuracy import Expected, assert_identical
from support.backends import each_gpu_backward, gpu_only
from support.caches import KINDS, cached, on_kinds, paged
from support.cases import GRADIENTS, check, run
from support.explicit import both_passes, workspace_bytes
from support.features import D64, DENSE, column_mask, dense_mask, normal, on_kernels, with_sinks
from support.strides import Guarded

CUTS = [0, 20, 50, 90]
PACKED = ((90,), (90,), {"cu_seqlens_q": CUTS, "cu_seqlens_k": CUTS})
PADDED = ((3, 40), (3, 50), {})


@pytest.fixture
def _checked(monkeypatch, backend):
    if backend.is_gpu:
        monkeypatch.setenv("FOVEAL_CHECK", "1")


def shared_keys(backend):
    cuts = {"cu_seqlens_q": [0, 140, 200], "cu_seqlens_k": [0, 100, 300], "seqlens_k": [150, 200]}
    return backend.case((200,), (300,), **cuts)


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize(
    ("layout", "fault", "message"),
    [
        (PACKED, {"cu_seqlens_q": [0, 20, 50, 91]}, r"cu_seqlens_q\[3\] is 91.* 90"),
        (PACKED, {"cu_seqlens_k": [-1, 20, 50, 90]}, r"cu_seqlens_k\[0\] is -1"),
        (PACKED, {"cu_seqlens_q": [0, 50, 20, 90]}, r"cu_seqlens_q\[2\] is 20.*decrease"),
        (PACKED, {"cu_seqlens_k": [0, 50, 20, 90]}, r"cu_seqlens_k\[2\] is 20.*decrease"),
        (PACKED, {"seqlens_q": [21, 30, 40]}, r"seqlens_q.*overlap"),
        (PACKED, {"seqlens_k": [20, 30, 41]}, r"seqlens_k\[2\] is 41.* 40"),
        (PACKED, {"starts_k": [0, 31, 0]}, r"starts_k\[1\] is 31.* 30"),
        (PADDED, {"seqlens_q": [40, 41, 0]}, r"seqlens_q\[1\] is 41.* 40"),
        (PADDED, {"seqlens_k": [50, 0, -3]}, r"seqlens_k\[2\] is -3"),
        (PADDED, {"starts_k": [-1, 0, 0]}, r"starts_k\[0\] is -1"),
        (PADDED, {"starts_k": [0, 10, 0], "seqlens_k": [50, 41, 50]}, r"seqlens_k\[1\] is 41.* 40"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_faults_are_named(backend, layout, fault, message):
    query_rows, key_rows, indices = layout
    case = backend.case(query_rows, key_rows, **indices | fault)
    with pytest.raises(ValueError, match=message):
        foveal.attention(*case.inputs, **case.options)


@pytest.mark.usefixtures("_checked")
def test_int64_indices_are_not_truncated(backend):
    case = backend.case((2, 40), (2, 50), seqlens_k=backend.indices([50, 2**32 + 5], torch.int64))
    with pytest.raises(ValueError, match=rf"seqlens_k\[1\] is {2**32 + 5}"):
        foveal.attention(*case.inputs, **case.options)


@pytest.mark.usefixtures("_checked")
def test_good_indices_pass_the_check(backend):
    lengths = backend.indices([50, 999, 0, -999, 7], torch.int64)[::2]
    check(backend.case((90,), (3, 50), cu_seqlens_q=CUTS, seqlens_k=lengths, starts_k=[0, 50, 43]))


@pytest.mark.usefixtures("_checked")
def test_backward_through_shared_keys_is_refused(backend):
    check(shared_keys(backend), backward=False)
    with pytest.raises(ValueError, match=r"cu_seqlens_k and seqlens_k.*overlap"):
        run(shared_keys(backend))


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize("name", ["mask", "bias", "column_mask"])
def test_a_packed_sequence_longer_than_its_mask_or_bias_is_named(backend, name):
    make = {"mask": dense_mask, "bias": lambda case: normal(case, "QK"), "column_mask": column_mask}[name]
    option = make(backend.case((2, 60), (2, 39)))
    case = backend.packed([20, 30], [40, 9], **{name: option})
    with pytest.raises(ValueError, match=rf"{name} covers 39 .* 40 .*sequence 0"):
        foveal.attention(*case.inputs, **case.options)


@pytest.mark.usefixtures("_checked")
@pytest.mark.parametrize("page", [-1, 18, 2**32 + 1])
def test_a_page_outside_the_pool_is_named(backend, page):
    case = paged(cached(backend, 1, [70, 33, 0]))
    assert len(case.k) == 18
    check(case)
    table = case.options["page_table"].long()
    table[1, 2] = page
    with pytest.raises(ValueError, match=rf"page_table\[1, 2\] is {page}\b.* 18"):
        run(case.but(page_table=table))


@pytest.mark.usefixtures("_checked")
def test_a_length_beyond_the_page_table_is_named(backend):
    case = paged(cached(backend, 1, [70, 80], capacity=80))
    with pytest.raises(ValueError, match=r"seqlens_k\[1\] is 81.* 80"):
        run(case.but(seqlens_k=backend.indices([70, 81])))


@on_kinds("paged", "paged-fp8", fp32=True, cpu=False)
@pytest.mark.parametrize("queries", [2, 150], ids=["decode", "prefill"])
def test_unchecked_pages_outside_the_pool_hold_hidden_keys(backend, kind, queries):
    case = KINDS[kind](cached(backend, queries, [2100, 300, 200, 150]))
    table, pool = case.options["page_table"].long(), len(case.k)
    table[0, [0, 7, 131]] = backend.indices([-1, pool, 2**32 + 1], torch.int64)
    table[0, 40:100], table[1, 2:], table[2] = 2**31 - 1, -(2**40), pool
    # A read outside the pool would bring NaN into the output.
    k, v = (Guarded(cache, torch.nan).tensor for cache in (case.k, case.v))
    results = check(case.but(k=k, v=v, page_table=table))
    assert torch.equal(results["out"][3], run(case)["out"][3])


@on_kinds("paged", cpu=False)
@pytest.mark.parametrize("queries", [2, 150], ids=["decode", "prefill"])
def test_unchecked_pages_of_an_empty_pool(backend, kind, queries):
    case = KINDS[kind](cached(backend, queries, [300, 20]))
    assert not check(case.but(k=case.k[:0], v=case.v[:0]))["out"].any()


@on_kinds("padded", "paged", "paged-fp8", cpu=False)
@pytest.mark.parametrize("queries", [2, 150], ids=["decode", "prefill"])
def test_an_unchecked_length_stays_within_its_own_cache(backend, kind, queries):
    case = KINDS[kind](cached(backend, queries, [320, 0, 320, 170, 320], capacity=320))
    wild = backend.indices([321, -1, 2**32 + 5, 170, 2**31 - 1], torch.int64)
    assert_identical(run(case.but(seqlens_k=wild)), check(case))


@on_kinds("padded", "paged", cpu=False)
def test_garbage_indices_into_a_cache_touch_nothing_outside_the_tensors(backend, kind):
    draw = random.Random(kind)

    def garbage(count, most):
        extremes = [-(2**31), 2**31 - 1, -1, 0, most, most + 1, 2**30]
        values = [
            draw.choice(extremes) if draw.random() < 0.3 else draw.randrange(most) for _ in range(count)
        ]
        return backend.indices(values)

    clean = KINDS[kind](cached(backend, [3, 100, 1, 16], [1600] * 4, capacity=1600)).with_padding(0)
    clean = clean.but(**{name: Guarded(getattr(clean, name), torch.nan).tensor for name in ("q", "k", "v")})
    for trial in range(12):
        indices = {name: garbage(4, 1600) for name in ("seqlens_k", "starts_k", "align")[: 1 + trial % 3]}
        if trial % 2:
            indices |= {"cu_seqlens_q": garbage(5, 120), "max_seqlen_q": draw.choice([None, 1])}
        if kind == "paged":
            indices["page_table"] = garbage(400, len(clean.k)).view(4, 100)
        case, out = clean.but(**indices), Guarded(torch.zeros_like(clean.q), 7)
        _explicit.forward(*case.inputs, out=out.tensor, **case.options)
        assert out.intact(), case
        assert out.tensor.isfinite().all() or (trial % 2 and out.tensor.isnan().all()), case
    check(clean)


@on_kernels(DENSE, cpu=[], where=lambda backend: backend == D64)
def test_unchecked_packed_sequences_stop_at_the_end_of_the_mask(backend):
    case = backend.packed([300, 70], [90, 400], mask=dense_mask(backend.case((2, 140), (2, 200))))
    cut = case.but(seqlens_q=backend.indices([140, 70]), seqlens_k=backend.indices([90, 200]))
    Expected(cut).check(run(case))


@each_gpu_backward
@pytest.mark.parametrize("long", [False, True], ids=["short", "long"])
def test_unchecked_backward_through_shared_keys_gives_nan(backend, long):
    case = shared_keys(backend).lengthened() if long else shared_keys(backend)
    grads = tuple(torch.zeros_like(tensor) for tensor in case.inputs)
    results = both_passes(case, grads=grads)
    for name in GRADIENTS:
        assert results[name].isnan().all(), name


@each_gpu_backward
@pytest.mark.parametrize("sinks", [False, True])
def test_unchecked_overlapping_queries_give_nan(backend, sinks):
    case = backend.case((1024,), (3, 50), cu_seqlens_q=[0, 1024, 0, 1024])
    for name, result in run(with_sinks(case) if sinks else case).items():
        assert result.isnan().all(), name


@each_gpu_backward
def test_unchecked_lengths_stop_at_the_end_of_the_tensor(backend):
    def case(**indices):
        wide = {name: backend.indices(values, torch.int64) for name, values in indices.items()}
        return backend.case((4, 300), (4, 200), causal=True, **wide)

    wild = case(
        seqlens_q=[301, -1, 2**40, 70], seqlens_k=[2**32 + 5, 9, -(2**40), 201], starts_k=[0, 0, 0, 50]
    )
    tame = case(seqlens_q=[300, 0, 300, 70], seqlens_k=[200, 9, 0, 150], starts_k=[0, 0, 0, 50])
    Expected(tame).check(run(wild))


@gpu_only
def test_the_check_is_read_on_each_call(backend, monkeypatch):
    case = backend.case((2, 40), (2, 50), seqlens_k=[50, 51])
    run(case)
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match="seqlens_k"):
        run(case)
    monkeypatch.delenv("FOVEAL_CHECK")
    run(case)


@each_gpu_backward
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("packed", ["", "q", "k", "qk"])
@pytest.mark.one_gpu_case_in(2)
def test_garbage_indices_touch_nothing_outside_the_tensors(backend, packed, dtype):
    batch, rows = 4, 1300
    draw = random.Random(packed)
    extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, -1, 0, rows, rows + 1, 2**30]

    def garbage(count):
        values = [
            draw.choice(extremes) if draw.random() < 0.4 else draw.randrange(rows) for _ in range(count)
        ]
        return backend.indices(values, dtype)

    shapes = [(rows,) if side in packed else (batch, rows) for side in "qk"]
    clean = backend.case(*shapes, heads=(4, 2))
    # A read outside an input would bring NaN into the output.
    clean = clean.but(**{name: Guarded(getattr(clean, name), torch.nan).tensor for name in ("q", "k", "v")})
    for trial in range(12):
        indices = {f"cu_seqlens_{side}": garbage(batch + 1) for side in packed}
        indices |= {
            name: garbage(batch)
            for name in ("seqlens_q", "seqlens_k", "starts_k", "align")
            if draw.random() < 0.6
        }
        case = clean.but(causal=trial % 2 == 0, **indices)
        templates = dict(zip(("out", *GRADIENTS), (case.grad_out, *case.inputs), strict=True))
        buffers = {name: Guarded(torch.zeros_like(tensor), 7) for name, tensor in templates.items()}
        scratch = torch.zeros(workspace_bytes(case), dtype=torch.uint8, device=backend.device)
        buffers["workspace"] = Guarded(scratch, 0xA5)
        out, *grads, workspace = (buffer.tensor for buffer in buffers.values())
        both_passes(case, out=out, grads=tuple(grads), workspace=workspace)
        assert [name for name, buffer in buffers.items() if not buffer.intact()] == [], case
        assert out.isfinite().all() or ("q" in packed and out.isnan().all()), case
    check(backend.packed([140, 9], [70, 200]))
