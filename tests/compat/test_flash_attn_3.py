"""foveal.compat.flash_attn_3 and foveal.compat.flash_attn.cute."""

import inspect
import math
from unittest import mock

import pytest
import torch

import foveal
from foveal.compat import flash_attn_3 as fa3
from foveal.compat.flash_attn import cute
from support import fp8, reference
from support.accuracy import Expected
from support.backends import BF16, GPU_BACKEND, Backend, cpu_only, on
from support.caches import FP8, cached, each_fp8_backend, paged, quantised
from support.cases import check, differentiate, nan_like
from support.drop_ins import check_drop_in, gradient_and_joins
from support.rotary import rotated, tables

# The library's arguments, and what they mean.
OPTIONS = {
    "plain": ({}, {}),
    "peaked": ({"causal": True, "softmax_scale": 2.0}, {"causal": True, "scale": 2.0}),
    "window": ({"window_size": (5, -1), "softcap": 1.5}, {"window": (5, None), "softcap": 1.5}),
    "hints": ({"num_splits": 4, "pack_gqa": True, "deterministic": True}, {}),
}


def layouts(backend, **options):
    """Padded, packed and mixed sequences, of which some are empty or have more queries than keys."""
    used = {"seqlens_q": [30, 0, 5, 9], "seqlens_k": [12, 3, 31, 0]}
    starts = backend.indices([0, 33, 33, 40])
    cases = [
        backend.case((2, 20), (2, 47), (4, 2), **options),
        backend.case((2, 33), (2, 20), (4, 2), **options),
        backend.case((2, 1), (2, 20), (4, 2), **options),
        backend.case((4, 33), (4, 40), (4, 2), **used, **options),
        backend.case((40,), (40,), (4, 2), cu_seqlens_q=starts, cu_seqlens_k=starts, **options),
        backend.case((40,), (3, 38), (4, 2), cu_seqlens_q=starts, **options),
        backend.packed([33, 2, 7, 9], [20, 3, 40, 1], (4, 2), **options),
        backend.packed([33, 2, 7, 9], [20, 3, 40, 1], (4, 2), **used, **options),
    ]
    return [case.with_padding(math.nan) for case in cases]


def sequences(case):
    names = {"cu_seqlens_q": "cu_seqlens_q", "cu_seqlens_k": "cu_seqlens_k"}
    names |= {"seqused_q": "seqlens_q", "seqused_k": "seqlens_k"}
    return {theirs: case.options.get(ours) for theirs, ours in names.items()}


def attend_3(case, *qkv, **options):
    given = sequences(case)
    if all(x is None for x in given.values()):
        return fa3.flash_attn_func(*qkv, **options, return_attn_probs=True)
    longest = {"max_seqlen_q": 33, "max_seqlen_k": 47}
    return fa3.flash_attn_varlen_func(*qkv, **given, **longest, **options, return_attn_probs=True)


def attend_4(case, *qkv, **options):
    given = sequences(case)
    if all(x is None for x in given.values()):
        return cute.flash_attn_func(*qkv, **options, return_lse=True)
    return cute.flash_attn_varlen_func(*qkv, **given, **options, return_lse=True)


def with_chunks(case, size):
    """The same case with the chunks written out as a dense mask."""
    queries, keys = (rows.lengths for rows in reference.layouts(case.q, case.k, case.options))
    i, j = (torch.arange(100, device=keys.device).view(shape) for shape in [(-1, 1), (1, -1)])
    mask = (i + (keys - queries).view(-1, 1, 1, 1)) // size == j // size
    rows = case.q.shape[1] if case.q.dim() == 4 else None
    columns = case.k.shape[1] if case.k.dim() == 4 and "page_table" not in case.options else None
    return case.but(mask=mask[..., :rows, :columns])


@cpu_only
@pytest.mark.parametrize("attend", [attend_3, attend_4])
@pytest.mark.parametrize("name", OPTIONS)
def test_options_in_every_layout(backend, name, attend):
    theirs, ours = OPTIONS[name]
    for case in layouts(backend, **ours):
        check_drop_in(case, lambda *qkv, case=case: attend(case, *qkv, **theirs))


@pytest.mark.parametrize(
    ("size", "name"), [(1, "plain"), (7, "plain"), (7, "peaked"), (16, "window"), (2**40, "plain")]
)
def test_chunks(backend, size, name):
    theirs, ours = OPTIONS[name]
    for case in layouts(backend, **ours):
        check_drop_in(
            with_chunks(case, size),
            lambda *qkv, case=case: attend_3(case, *qkv, attention_chunk=size, **theirs),
        )


@pytest.mark.parametrize("queries", [1, 3, [1, 3]], ids=str)
def test_pages_before_the_first_chunk_may_be_freed(backend, queries):
    case = with_chunks(paged(cached(backend, queries, [45, 20]), 4), 8)
    table = case.options["page_table"].clone()
    table[0, :10], table[1, :4] = -1, 2**31 - 1
    out = fa3.flash_attn_with_kvcache(
        *case.inputs,
        cache_seqlens=case.options["seqlens_k"],
        cu_seqlens_q=case.options.get("cu_seqlens_q"),
        page_table=table,
        causal=True,
        attention_chunk=8,
    )
    Expected(case).check({"out": out})


def test_chunks_refuse_a_longest_length_that_is_too_small():
    x, starts = torch.ones(20, 1, 8), torch.tensor([0, 20])
    with pytest.raises(ValueError, match="20"):
        fa3.flash_attn_varlen_func(x, x, x, starts, starts, 5, 20, attention_chunk=4)


def with_qv(case):
    """A case whose keys end in their values, and whose queries end in qv."""
    return case.but(q=torch.cat([case.q, case.q.flip(-1)], -1), k=torch.cat([case.k, case.v], -1))


@pytest.mark.parametrize("attend", [attend_3, attend_4])
def test_qv(backend, attend):
    for plain in layouts(backend, causal=True)[::3]:
        case = with_qv(plain)
        # Views of one tensor, which autograd must still tell apart.
        q, qv, k, v = leaves = [y.detach().requires_grad_() for x in (case.q, case.k) for y in x.chunk(2, -1)]
        out, lse = attend(case, q, k, v, qv=qv, causal=True)
        dq, dqv, dk, dv = torch.autograd.grad(out, leaves, case.grad_out)
        lse = lse.mT if attend is attend_4 else lse
        Expected(case).check({"out": out, "lse": lse, "dq": torch.cat([dq, dqv], -1)})
        joined = check(case)
        as_key, as_value = joined["dk"].chunk(2, -1)
        rounding = 8 * torch.finfo(backend.dtype).eps
        torch.testing.assert_close([dk, dv], [as_key, as_value + joined["dv"]], rtol=rounding, atol=rounding)


@pytest.mark.parametrize("memory", ["k-first", "v-first", "apart"])
@pytest.mark.parametrize("pages", [False, True])
def test_qv_reads_a_cache(backend, memory, pages):
    case = cached(backend, 2, [30, 9], (8, 1))
    plain = paged(case, 4) if pages else case
    case = with_qv(plain)
    k, v = {
        "k-first": case.k.chunk(2, -1),
        "v-first": torch.cat([plain.v, plain.k], -1).chunk(2, -1)[::-1],
        "apart": (plain.k, plain.v),
    }[memory]
    q, qv = case.q.chunk(2, -1)
    table = case.options.get("page_table")
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        out = fa3.flash_attn_with_kvcache(
            q, k, v, qv=qv, cache_seqlens=case.options["seqlens_k"], page_table=table, causal=True
        )
    Expected(case).check({"out": out})
    keys = spy.call_args.args[1]
    assert (keys.untyped_storage() is k.untyped_storage()) == (memory != "apart")
    if pages and memory == "apart":
        assert len(keys) == table.numel() < len(k)


@on(*(Backend(name, BF16, 576, 512) for name in ("cpu", GPU_BACKEND)))
@pytest.mark.parametrize("scale", [None, 0.4], ids=["flat", "peaked"])
def test_qv_at_deepseeks_sizes(backend, scale):
    case = paged(cached(backend, 2, [70, 9], (8, 1), scale=scale))
    (qv, q), (v, k) = (x.split((512, 64), -1) for x in (case.q, case.k))
    pages = {"cache_seqlens": case.options["seqlens_k"], "page_table": case.options["page_table"]}
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, **pages, softmax_scale=scale, causal=True)
    Expected(case.but(v=v)).check({"out": out})
    assert {x.data_ptr() for x in spy.call_args.args[1:]} == {case.k.data_ptr()}


@pytest.mark.parametrize("page", [-1, 3, 9])
def test_qv_does_not_hide_a_page_outside_the_pool(page):
    q, pool = torch.ones(1, 1, 1, 8), torch.ones(3, 4, 1, 8)
    with pytest.raises(ValueError, match="page_table"):
        fa3.flash_attn_with_kvcache(q, pool, pool.clone(), qv=q, page_table=torch.tensor([[2, page]]))


@cpu_only
@pytest.mark.parametrize("size", [24, 512])
def test_flash_attention_4_with_qv_alone(backend, size):
    case = backend.but(head_size=size).case((2, 3), (2, 9), (4, 1))
    case = case.but(k=case.v).forward_only()
    out, lse = cute.flash_attn_func(None, None, case.v, case.q, return_lse=True)
    Expected(case).check({"out": out, "lse": lse.mT})
    assert torch.equal(cute.flash_attn_func(*case.inputs, return_lse=True)[1], lse if size == 512 else lse.mT)


def test_flash_attention_4_learns_sinks_and_differentiates_the_lse(backend):
    sinks = torch.tensor([-1.0, 0.0, 1.0, 3.0], device=backend.device)
    case = backend.case((2, 20), (2, 33), (4, 2), window=(None, 3), sinks=sinks, lse_gradient=True)

    def attend(*qkv, sinks, **_):
        return cute.flash_attn_func(*qkv, window_size=(None, 3), learnable_sink=sinks, softcap=None)

    Expected(case).check(differentiate(case, attend))
    assert attend(*case.inputs, sinks=sinks)[1] is None


def test_flash_attention_4_reads_pages(backend):
    case = paged(cached(backend, [3, 1], [30, 9]))
    out, _ = cute.flash_attn_varlen_func(
        *case.inputs, **sequences(case), page_table=case.options["page_table"], causal=True
    )
    Expected(case).check({"out": out})


def test_qkvpacked(backend):
    case = backend.case((2, 20), (2, 20), (4, 2), causal=True)
    check_drop_in(
        case, lambda *qkv: fa3.flash_attn_qkvpacked_func(torch.cat(qkv, 2), None, True, num_heads_q=4)
    )
    case = backend.case((2, 20), (2, 20))
    qkv = torch.stack(case.inputs, 2).requires_grad_()
    grad, joins = gradient_and_joins(fa3.flash_attn_qkvpacked_func(qkv), qkv, case.grad_out)
    assert not joins
    Expected(case).check(dict(zip(["dq", "dk", "dv"], grad.unbind(2), strict=True)))


def through_private_forward(q, k_cache, v_cache, k, v, **given):
    names = {"cache_seqlens": "seqused_k", "cache_batch_idx": "kv_batch_idx", "cache_leftpad": "leftpad_k"}
    names["rotary_seqlens"] = "seqlens_rotary"
    del given["return_softmax_lse"]
    arguments = {names.get(name, name): value for name, value in given.items()}
    return fa3.flash_attn_interface._flash_attn_forward(q, k_cache, v_cache, k, v, **arguments)


@pytest.mark.parametrize("function", [fa3.flash_attn_with_kvcache, through_private_forward])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"attention_chunk": 4}], ids=str)
@pytest.mark.parametrize("rotary", [None, "lengths", "own"])
@pytest.mark.parametrize(("queries", "new"), [(2, 2), ([3, 1], [3, 1]), ([1, 2], 3), (2, [0, 3])], ids=str)
def test_kvcache(backend, queries, new, rotary, mask, function):
    def side(counts):
        if isinstance(counts, int):
            return (2, counts), None, [counts] * 2
        return (sum(counts),), backend.indices([0, counts[0], sum(counts)]), counts

    (q_rows, cu_q, q_counts), (k_rows, cu_new, new_counts) = side(queries), side(new)
    step, pool = backend.case(q_rows, k_rows, (4, 2)), backend.case((3, 1), (3, 16), (4, 2), seed=1)
    ends, rows, pads = [5, 11], [2, 0], [2, 1]
    firsts, turns = [7, 3] if rotary == "own" else ends, tables(16, 8, backend.device)

    def by_sequence(x, counts, advance=None):
        parts = x.flatten(0, -3).split(counts)
        if rotary is None or advance is None:
            return parts
        steps = [torch.arange(count, device=x.device) * advance for count in counts]
        return [rotated(parts[b], *turns, firsts[b] + steps[b], True) for b in range(2)]

    q = torch.cat(by_sequence(step.q, q_counts, bool(mask))).view(step.q.shape)
    caches = pool.k.clone(), pool.v.clone()
    tokens = by_sequence(step.k, new_counts, True), by_sequence(step.v, new_counts)
    for cache, parts in zip(caches, tokens, strict=True):
        for row, end, part in zip(rows, ends, parts, strict=True):
            cache[row, end : end + len(part)] = part

    out, lse, *_ = function(
        *(step.q, pool.k, pool.v, step.k, step.v),
        **dict(zip(["rotary_cos", "rotary_sin"], turns if rotary else (), strict=False)),
        cache_seqlens=backend.indices(ends),
        cache_batch_idx=backend.indices(rows),
        cache_leftpad=backend.indices(pads, torch.int64),
        cu_seqlens_q=cu_q,
        cu_seqlens_k_new=cu_q if queries == new else cu_new,
        rotary_seqlens=backend.indices(firsts) if rotary == "own" else None,
        return_softmax_lse=True,
        **mask,
    )
    torch.testing.assert_close((pool.k, pool.v), caches)
    lengths = backend.indices(ends) + backend.indices(new_counts) - backend.indices(pads)
    case = step.but(q=q, k=pool.k[rows], v=pool.v[rows], starts_k=backend.indices(pads), seqlens_k=lengths)
    case = case.but(
        causal="causal" in mask, **({} if cu_q is None else {"cu_seqlens_q": cu_q})
    ).forward_only()
    Expected(with_chunks(case, 4) if "attention_chunk" in mask else case).check({"out": out, "lse": lse})


@each_fp8_backend
def test_descales_serve_an_fp8_cache_and_its_new_tokens(backend):
    case = quantised(cached(backend, 1, [30, 30]))
    scales = case.options["k_scale"], case.options["v_scale"]
    new = [
        x[:, 29:30].float() * scale[:, None, :, None]
        for x, scale in zip(case.inputs[1:], scales, strict=True)
    ]
    caches = case.k.clone(), case.v.clone()
    for cache in caches:
        cache.view(torch.uint8)[:, 29] = 0
    out = fa3.flash_attn_with_kvcache(
        case.q, *caches, *new, cache_seqlens=29, k_descale=scales[0], v_descale=scales[1]
    )
    Expected(case).check({"out": out})


@each_fp8_backend
def test_descales_serve_fp8_queries(backend):
    case = fp8.in_fp8(backend.case((2, 200), (2, 200), (4, 2), causal=True), "BH")
    descales = {f"{name}_descale": case.options[f"{name}_scale"] for name in "qkv"}
    expected = fp8.check(case)["out"]
    assert torch.equal(fa3.flash_attn_func(*case.inputs, causal=True, **descales), expected)
    assert torch.equal(fa3.flash_attn_with_kvcache(*case.inputs, causal=True, **descales), expected)
    qkv = torch.cat([x.view(torch.uint8) for x in case.inputs], 2).view(FP8)
    assert torch.equal(fa3.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=4, **descales), expected)


def test_asking_for_fixed_splits_asks_for_batch_invariance():
    x, table = torch.ones(2, 4, 2, 8), torch.tensor([[0], [1]])
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        for splits in 0, 1:
            fa3.flash_attn_with_kvcache(x, x, x, num_splits=splits)
            fa3.flash_attn_interface._flash_attn_forward(x, x, x, page_table=table, num_splits=splits)
            cute.flash_attn_varlen_func(x, x, x, seqlen_k_per_split=256 if splits else None)
    assert [call.kwargs.get("batch_invariant", False) for call in spy.call_args_list] == [False] * 3 + [
        True
    ] * 3


def test_scheduler_metadata_may_be_passed_on(backend):
    case = cached(backend, 1, [30, 9])
    lengths = case.options["seqlens_k"]
    metadata = fa3.get_scheduler_metadata(2, 1, 35, 8, 2, backend.head_size, lengths, causal=True)
    out = fa3.flash_attn_with_kvcache(*case.inputs, cache_seqlens=lengths, scheduler_metadata=metadata)
    Expected(case).check({"out": out})


def test_combine(backend):
    case = backend.case((2, 5), (2, 40), (4, 2)).forward_only()
    parts = [
        foveal.attention(case.q, case.k[:, keys], case.v[:, keys], out_dtype=torch.float32, return_lse=True)
        for keys in (slice(0), slice(9), slice(9, None))
    ]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    buffer = nan_like(case.q)
    out, lse = fa3.flash_attn_combine(outs, lses.mT, buffer, backend.dtype)
    assert out is buffer
    Expected(case).check({"out": out, "lse": lse.mT})
    assert fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.bfloat16)[0].dtype == torch.bfloat16


def test_the_order_of_the_arguments():
    descales, band = "q_descale k_descale v_descale", "window_size attention_chunk softcap"
    options = f"softmax_scale causal qv {descales} {band} num_splits pack_gqa deterministic sm_margin"
    packed, used = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k", "seqused_q seqused_k"
    scores = "softmax_scale causal window_size learnable_sink softcap num_splits pack_gqa deterministic"
    for function, names in {
        fa3.flash_attn_func: f"q k v {options} return_attn_probs",
        fa3.flash_attn_varlen_func: f"q k v {packed} {used} {options} return_attn_probs",
        fa3.flash_attn_qkvpacked_func: f"qkv softmax_scale causal {descales} {band} deterministic "
        "num_heads_q sm_margin return_attn_probs",
        fa3.flash_attn_with_kvcache: "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens "
        "cache_batch_idx cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens "
        f"{descales} softmax_scale causal {band} rotary_interleaved scheduler_metadata num_splits pack_gqa "
        "sm_margin return_softmax_lse",
        cute.flash_attn_func: f"q k v qv gather_kv_indices {scores}",
        cute.flash_attn_varlen_func: f"q k v qv {packed} min_seqlen_k {used} gather_kv_indices page_table "
        f"{scores}",
    }.items():
        assert list(inspect.signature(function).parameters)[: len(names.split())] == names.split()


X, WIDE = torch.zeros(2, 4, 2, 8), torch.zeros(2, 4, 2, 576)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: fa3.flash_attn_with_kvcache(*[X.to(FP8)] * 3, X, X, None, X[0, :, 0], X[0, :, 0], 0),
            "rotary_cos is given, but q has dtype torch.float8_e4m3fn",
        ),
        (lambda: cute.flash_attn_func(*[X.to(FP8)] * 3), "q has dtype torch.float8_e4m3fn"),
        (lambda: fa3.flash_attn_func(X, X, X, q_descale=X), "q_descale is given, but q has dtype"),
        (lambda: fa3.flash_attn_func(X, X, X, v_descale=X), "v_descale is given, but v has dtype"),
        (lambda: fa3.flash_attn_func(X, X, WIDE, qv=WIDE), "qv has head size 576, which with q's makes 584"),
        (lambda: fa3.flash_attn_func(*[WIDE.repeat(1, 1, 1, 2)] * 3), "q has shape .* must be from 1 to 576"),
        (lambda: fa3.flash_attn_func(X, X, X, qv=X[:1]), "qv has shape"),
        (lambda: fa3.flash_attn_func(X, X, X, qv=X.half()), "qv has dtype torch.float16"),
        (lambda: fa3.flash_attn_func(X, X.to(FP8), X.to(FP8), qv=X), "qv is given, but k has dtype"),
        (lambda: fa3.flash_attn_func(X, X, X, attention_chunk=1.5), "attention_chunk is 1.5"),
        (lambda: fa3.flash_attn_func(X, X, X, causal="no"), "causal is 'no'"),
        (lambda: fa3.flash_attn_varlen_func(X, X, X, *[None] * 4, X), "seqused_q has shape"),
        (lambda: fa3.flash_attn_qkvpacked_func(X), "qkv has shape"),
        (lambda: fa3.flash_attn_with_kvcache(X, X, X, cu_seqlens_k_new=X), "k is None"),
        (lambda: fa3.flash_attn_combine(X[None], X[None, ..., 0], X.half()), "out has dtype torch.float16"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("function", [cute.flash_attn_func, cute.flash_attn_varlen_func])
def test_flash_attention_4_refuses_each_of_its_own_objects_by_name(function):
    parameters = inspect.signature(function).parameters
    names = [name for name, x in parameters.items() if x.annotation is None]
    assert {"score_mod", "mask_mod", "block_sparse_tensors", "gather_kv_indices", "scales"} < set(names)
    for name in names:
        with pytest.raises(ValueError, match=f"^{name} is given"):
            function(X, X, X, **{name: X})


def test_a_refusal_leaves_the_cache_alone():
    caches, new = (X.clone(), WIDE.clone()), (X + 1, WIDE + 1)
    with pytest.raises(ValueError, match="qv has head size"):
        fa3.flash_attn_with_kvcache(X, *caches, *new, WIDE, cache_seqlens=0)
    with pytest.raises(
        ValueError, match="rotary_cos has 6 positions, but rotary_seqlens puts keys at 0 to 6"
    ):
        fa3.flash_attn_with_kvcache(
            X, *caches, *new, None, *tables(6, 4), 0, rotary_seqlens=torch.tensor([0, 3])
        )
    assert not any(cache.any() for cache in caches)


@pytest.mark.slow
@pytest.mark.xdist_group("compiler")
@cpu_only
def test_compiles_whole(backend):
    case = layouts(backend, causal=True)[-1]

    def attend(q, k, v):
        return attend_3(case, q, k, v, qv=q.flip(-1), causal=True, attention_chunk=7)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    out, lse = compiled(*case.inputs)
    Expected(with_chunks(with_qv(case), 7)).check({"out": out, "lse": lse})
    torch.compiler.reset()
