"""A row's bits depend only on what it sees: not on other queries, and not on hidden keys."""

import pytest
import torch

from support import evoformer
from support.accuracy import assert_identical
from support.backends import CPU, FP16, GPU, GPU_TILINGS, on
from support.caches import GPU_FP32, cached, paged
from support.cases import run
from support.features import D64, D128, DROPOUT, EVERYTHING, FULL_BIAS, on_pairs, with_features

# Each makes a warp take another of its branches: the maximum moves, scores are negative, or they are huge.
NEIGHBOURS = {
    "peaked": lambda q: 6 * q.flip(-1),
    "level": torch.zeros_like,
    "negative": lambda q: torch.full_like(q, -3),
    "huge": lambda q: 2000 * q.flip(-1),
    "nan": lambda q: torch.full_like(q, torch.nan),
}


def even_rows(results):
    rows = {name: results[name][..., ::2, :, :] for name in {"out", "dq"} & results.keys()}
    return rows | ({"lse": results["lse"][..., ::2]} if "lse" in results else {})


def check_neighbours(case, run=run):
    """Replaces the odd rows of q. K gets a mean, so that a negative query has only negative scores."""
    __tracebackhide__ = True
    if not case.options["deterministic"] and run is not evoformer.run:
        case = case.forward_only()
    case = case.but(q=3 * case.q, k=case.k + 1)
    first = even_rows(run(case))
    for neighbours in NEIGHBOURS.values():
        q = case.q.clone()
        q[..., 1::2, :, :] = neighbours(q[..., 1::2, :, :])
        assert_identical(even_rows(run(case.but(q=q))), first)


@on(CPU.but(deterministic=True), CPU.but(dtype=FP16), *GPU_TILINGS, GPU_FP32)
@pytest.mark.parametrize("causal", [False, True])
def test_other_queries(backend, causal):
    length = 4500 if backend.is_gpu else 300
    check_neighbours(backend.case((1, length), (1, length), causal=causal))


@on_pairs([FULL_BIAS, DROPOUT, EVERYTHING], where=lambda backend: backend in (D64, D128))
def test_other_queries_beside_features(backend, features):
    check_neighbours(with_features(backend.case((2, 300), (2, 704)), features))


def test_other_queries_in_decoding(backend):
    check_neighbours(paged(cached(backend, 4, [3000, 70, 900])))


@evoformer.on_variants(evoformer.USUAL, evoformer.BOTH_LEARNED)
def test_other_queries_in_evoformer(backend, biases):
    check_neighbours(evoformer.rows_case(backend, biases, lengths=(300, 300)), evoformer.run)


@on(CPU, GPU, *GPU_TILINGS[1:3])
@pytest.mark.parametrize("factor", [0, -1, 50])
def test_later_tokens(backend, factor):
    case = backend.case((1, 1500), (1, 1500), causal=True).forward_only()
    case = case.but(q=4 * case.q)
    changed = {name: getattr(case, name).clone() for name in "qkv"}
    for tensor in changed.values():
        tensor[:, 1003:] *= factor
    a, b = (run(each) for each in (case, case.but(**changed)))
    assert torch.equal(a["out"][:, :1003], b["out"][:, :1003])
    assert torch.equal(a["lse"][..., :1003], b["lse"][..., :1003])
