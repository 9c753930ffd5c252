"""Index tensors are not trusted. The CPU and FOVEAL_CHECK=1 name the fault.

Otherwise a GPU stays in bounds, and gives NaN for the sequence at fault.
"""

import random

import pytest
import torch

import foveal
from foveal._attention import _explicit
from support.backends import each_gpu_backward, gpu_only
from support.caches import KINDS, cached, on_kinds, paged
from support.cases import FORWARD, GRADIENTS, check, run
from support.explicit import both_passes, workspace_bytes
from support.features import D64, DENSE, column_mask, dense_mask, normal, on_kernels, with_sinks
from support.strides import Guarded

CUTS = [0, 20, 50, 90]
PACKED = ((90,), (90,), {"cu_seqlens_q": CUTS, "cu_seqlens_k": CUTS})
PADDED = ((3, 40), (3, 50), {})
# Lies around the inputs, where a read outside them would bring it into the output.
FAR = 6e4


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


def assert_spoilt(results, clean, spoilt, names=FORWARD):
    """`spoilt` says which entries of a padded batch are NaN throughout. The others are as in `clean`."""
    __tracebackhide__ = True
    for name in names:
        for entry, is_spoilt in enumerate(spoilt):
            if is_spoilt:
                assert results[name][entry].isnan().all(), (name, entry)
            else:
                torch.testing.assert_close(results[name][entry], clean[name][entry], rtol=0, atol=2**-7)


each_query_count = pytest.mark.parametrize("queries", [1, 2, 150], ids=["decode", "drafts", "prefill"])


@on_kinds("paged", "paged-fp8", fp32=True, cpu=False)
@each_query_count
def test_unchecked_pages_outside_the_pool_give_nan(backend, kind, queries):
    case = KINDS[kind](cached(backend, queries, [2100, 300, 200, 150, 2100, 2100]))
    table, pool = case.options["page_table"].long(), len(case.k)
    table[0, 7], table[1, 2:], table[2], table[4, 131], table[5, 0] = -1, -(2**40), pool, 2**32 + 1, 2**31 - 1
    assert_spoilt(run(case.but(page_table=table)), check(case), [1, 1, 1, 0, 1, 1])


@on_kinds("paged", cpu=False)
@each_query_count
def test_unchecked_pages_of_an_empty_pool(backend, kind, queries):
    case = KINDS[kind](cached(backend, queries, [300, 0]))
    assert_spoilt(run(case.but(k=case.k[:0], v=case.v[:0])), check(case), [1, 0])


@on_kinds("padded", "paged", "paged-fp8", cpu=False)
@each_query_count
def test_unchecked_lengths_beyond_a_cache_give_nan(backend, kind, queries):
    case = KINDS[kind](cached(backend, queries, [320, 0, 320, 170, 320], capacity=320))
    wild = backend.indices([321, -1, 2**32 + 5, 170, 2**31 - 1], torch.int64)
    assert_spoilt(run(case.but(seqlens_k=wild)), check(case), [1, 1, 1, 0, 1])


@on_kinds("padded", "paged", cpu=False)
def test_one_fault_in_a_mixed_batch(backend, kind):
    """The decode kernel and the forward kernel each serve some of these sequences."""
    queries = [1, 200, 1, 150]
    case = KINDS[kind](cached(backend, queries, [320] * 4, capacity=320))
    clean = check(case)["out"].split(queries)
    for fault in range(4):
        lengths = backend.indices([321 if batch == fault else 320 for batch in range(4)])
        out = run(case.but(seqlens_k=lengths))["out"].split(queries)
        assert_spoilt({"out": out}, {"out": clean}, [batch == fault for batch in range(4)], ["out"])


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
    clean = clean.but(**{name: Guarded(getattr(clean, name), FAR).tensor for name in ("q", "k", "v")})
    for trial in range(12):
        indices = {name: garbage(4, 1600) for name in ("seqlens_k", "starts_k", "align")[: 1 + trial % 3]}
        if trial % 2:
            indices |= {"cu_seqlens_q": garbage(5, 120), "max_seqlen_q": draw.choice([None, 1])}
        if kind == "paged":
            indices["page_table"] = garbage(400, len(clean.k)).view(4, 100)
        case, out = clean.but(**indices), Guarded(torch.zeros_like(clean.q), 7)
        _explicit.forward(*case.inputs, out=out.tensor, **case.options)
        assert out.intact(), case
        assert not (out.tensor.abs() > 10).any(), case
    check(clean)


@on_kernels(DENSE, cpu=[], where=lambda backend: backend == D64)
def test_unchecked_packed_sequences_longer_than_the_mask_give_nan(backend):
    queries, keys = [300, 70, 140], [90, 400, 200]
    results = run(backend.packed(queries, keys, mask=dense_mask(backend.case((3, 140), (3, 200)))))
    for name, lengths in {"out": queries, "dq": queries, "dk": keys, "dv": keys}.items():
        *cut, whole = results[name].split(lengths)
        assert torch.cat(cut).isnan().all(), name
        assert whole.isfinite().all(), name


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
@pytest.mark.parametrize(
    "fault",
    [
        {"seqlens_q": [301, 70, -1, 2**40]},
        {"seqlens_k": [2**32 + 5, 9, -(2**40), 201]},
        {"starts_k": [-1, 50, 201, 2**32]},
        {"starts_k": [1, 50, 0, 100], "seqlens_k": [200, 150, -1, 101]},
    ],
    ids="-".join,
)
def test_unchecked_lengths_beyond_the_tensor_give_nan(backend, fault):
    def results(indices):
        wide = {name: backend.indices(values, torch.int64) for name, values in indices.items()}
        return run(with_sinks(backend.case((4, 300), (4, 200), causal=True)).but(**wide))

    wild, tame = results(fault), results({name: values[1:2] * 4 for name, values in fault.items()})
    assert_spoilt(wild, tame, [1, 0, 1, 1], FORWARD + GRADIENTS)
    assert wild["dsinks"].isnan().all()
    assert tame["dsinks"].isfinite().all()


@each_gpu_backward
@pytest.mark.parametrize("side", "qk")
def test_an_unchecked_boundary_beyond_the_tensor_gives_nan(backend, side):
    case = backend.packed([40, 60], [40, 60])
    results, clean = run(case.but(**{f"cu_seqlens_{side}": backend.indices([0, 40, 130])})), run(case)
    halves = [{name: each[name].split([40, 60]) for name in ("out", *GRADIENTS)} for each in (results, clean)]
    assert_spoilt(*halves, [0, 1], ("out", *GRADIENTS))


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
    clean = clean.but(**{name: Guarded(getattr(clean, name), FAR).tensor for name in ("q", "k", "v")})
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
        assert not (out.abs() > 10).any(), case
    check(backend.packed([140, 9], [70, 200]))
