"""A column mask serves only calls whose queries are the ones that it was built for."""

from unittest import mock

import pytest
import torch
from torch.utils import _pytree

import foveal
from foveal import masks
from foveal._attention import _mask_fit
from support.accuracy import Expected
from support.backends import CPU, gpu_only

TOKENS = 12
SQUARE = masks.documents(lengths=[5, 7], causal=True)
LAST_TWO = masks.sink_window(TOKENS, sink_tokens=1, window=(2, 0), query_length=2)
X = torch.randn(1, TOKENS, 1, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("call", [foveal.attention, foveal.explain])
@pytest.mark.parametrize(
    ("mask", "queries", "advice"),
    [
        (SQUARE, 1, "12 queries and 12 keys, but the call has 1 and 12; .*query_length=1, or .*top_left"),
        (SQUARE, 13, "has 13 and 12; build one of that size"),
        (LAST_TWO, 1, "built for 2 queries and 12 keys, .*query_length=1$"),
        (LAST_TWO, 12, "query_length=12$"),
        (masks.token_tree([-1, 0, 0], cached_tokens=9), 2, "built for 3 queries"),
        (masks.from_dense(SQUARE.to_dense()), 3, "built for 12 queries"),
        (masks.from_dense(SQUARE.to_dense()[:, :, :4]), 3, "built for 4 queries .*one of that size"),
    ],
)
def test_other_shapes_are_refused(backend, call, mask, queries, advice):
    case = backend.case((1, queries), (1, TOKENS))
    with pytest.raises(ValueError, match=advice):
        call(*case.inputs, column_mask=mask.to(backend.device), causal=True)


def test_copies_remember_the_queries():
    for mask in SQUARE, LAST_TWO:
        for copy in mask.to("meta"), _pytree.tree_map(torch.clone, mask):
            assert copy.query_length == mask.query_length is not None
    assert LAST_TWO.to_dense().shape == (1, 1, 2, TOKENS)


def paged(backend, queries, lengths):
    case = backend.case((2, queries), (2, TOKENS), seqlens_k=lengths)
    return case.but(page_table=backend.indices([[0], [1]]))


def padded(backend, queries, **lengths):
    return backend.case((2, queries), (2, TOKENS), **lengths)


# In each, sequence 0 fits its mask and sequence 1 does not.
MISFITS = {
    "packed": (SQUARE, lambda backend: backend.packed([9, 2], [9, 12])),
    "paged": (SQUARE, lambda backend: paged(backend, 4, [4, 9])),
    "padded": (SQUARE, lambda backend: padded(backend, TOKENS, seqlens_q=[7, 1], seqlens_k=[7, 12])),
    "left-padded": (SQUARE, lambda backend: padded(backend, 4, starts_k=[8, 3])),
    "cache-not-full": (LAST_TWO, lambda backend: padded(backend, 2, seqlens_k=[12, 9])),
}


@pytest.mark.parametrize("name", MISFITS)
def test_other_lengths_in_use_are_refused(backend, name, monkeypatch):
    mask, make = MISFITS[name]
    case, mask = make(backend), mask.to(backend.device)
    if backend.is_gpu:
        out = foveal.attention(*case.inputs, **case.options, column_mask=mask)
        fitting, other = out.split([9, 2]) if name == "packed" else out
        assert fitting.isfinite().all()
        assert other[0].isnan().all()
        monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match=r"column_mask was built for .* but sequence 1 has"):
        foveal.attention(*case.inputs, **case.options, column_mask=mask)


@gpu_only
def test_comparing_lengths_does_not_synchronise(backend):
    case, mask = backend.packed([9, 12], [9, 12]), SQUARE.to(backend.device)
    expected = foveal.attention(*case.inputs, **case.options, column_mask=mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = foveal.attention(*case.inputs, **case.options, column_mask=mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


def test_lengths_that_the_host_may_not_read_are_spoilt_for_the_core():
    options = {"cu_seqlens_q": torch.tensor([0, 9, 11, 12]), "cu_seqlens_k": torch.tensor([0, 9, 21, 21])}
    with (
        mock.patch("foveal._runtime._indices.host_checks", return_value=False),
        mock.patch("foveal._torch.assert_async"),
    ):
        _mask_fit.enforce(SQUARE, torch.empty(12, 1, 8), torch.empty(21, 1, 8), options)
    assert options["seqlens_k"].tolist() == [9, -1, 0]


FITS = {
    "first-tokens": (SQUARE, lambda backend: padded(backend, 7, align="top_left")),
    "packed": (SQUARE, lambda backend: backend.packed([9, 0, 12], [9, 4, 12])),
    "paged": (SQUARE, lambda backend: paged(backend, 7, [7, 0])),
    "padded-keys": (SQUARE, lambda backend: padded(backend, TOKENS, seqlens_k=[7, 12])),
    "padded-queries": (SQUARE, lambda backend: padded(backend, TOKENS, seqlens_q=[7, 12])),
    "part-of-the-last": (LAST_TWO, lambda backend: padded(backend, 2, seqlens_q=[2, 1], seqlens_k=[12, 11])),
    "cross": (
        masks.from_dense(SQUARE.to_dense()[:, :, 3:7]),
        lambda backend: backend.packed([4, 1], [5, 12]),
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_calls_that_fit_get_the_masks_rows(backend, name):
    mask, make = FITS[name]
    case, mask = make(backend).forward_only(), mask.to(backend.device)
    dense = mask.to_dense() if case.q.dim() == 3 else mask.to_dense()[:, :, : case.q.shape[1]]
    out, lse = foveal.attention(*case.inputs, **case.options, column_mask=mask, return_lse=True)
    Expected(case.but(mask=dense)).check({"out": out, "lse": lse})


def test_the_core_still_names_a_wrong_shape():
    with pytest.raises(ValueError, match="column_mask has shape"):
        foveal.attention(X[:, :1], X[:, :9], X[:, :9], column_mask=SQUARE)
    with pytest.raises(ValueError, match="seqlens_k has shape"):
        foveal.attention(X, X, X, column_mask=SQUARE, seqlens_q=torch.tensor([1]), seqlens_k=torch.arange(3))


@pytest.mark.parametrize("inside", [False, True])
def test_a_compiled_call_is_held_to_its_mask_at_any_length(inside):
    def build(k, queries):
        return masks.chunks(k.shape[1], size=4, causal=True, query_length=queries)

    def attend(q, k, mask):
        return foveal.attention(q, k, k, column_mask=build(k, q.shape[1]) if inside else mask)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, (queries, keys) in enumerate([(2, 12), (3, 11), (5, 9)]):
        k = torch.randn(1, keys, 1, 8)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got = compiled(k[:, -queries:].clone(memory_format=torch.contiguous_format), k, build(k, queries))
        torch.testing.assert_close(got, foveal.attention(k, k, k, column_mask=build(k, None))[:, -queries:])


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_a_compiled_call_compares_lengths_in_use(align):
    case = paged(CPU, 7, [7, 5])
    options = case.options | {"column_mask": SQUARE, "align": align}
    torch.compiler.reset()
    compiled = torch.compile(foveal.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(*case.inputs, **options), foveal.attention(*case.inputs, **options))


def test_a_compiled_misfit_is_refused():
    torch.compiler.reset()
    compiled = torch.compile(foveal.attention, backend="aot_eager")
    with pytest.raises(RuntimeError, match="column_mask was built for other queries"):
        compiled(X[:, :1], X, X, column_mask=SQUARE, seqlens_k=torch.tensor([9]))
    with pytest.raises(ValueError, match="column_mask was built for 12 queries"):
        compiled(X[:, :1], X, X, column_mask=SQUARE)


def test_an_exported_program_takes_square_masks_of_any_length():
    class Attend(torch.nn.Module):
        def forward(self, x, mask):
            return foveal.attention(x, x, x, column_mask=mask)

    rows = torch.export.Dim("rows", max=1024)
    program = torch.export.export(Attend(), (X, SQUARE), dynamic_shapes=({1: rows}, [{2: rows}])).module()
    inputs = X[:, :7], masks.documents(lengths=[3, 4], causal=True)
    assert torch.equal(program(*inputs), Attend()(*inputs))
