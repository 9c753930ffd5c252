"""With batch_invariant, a request has the same bits alone and in any batch."""

import pytest
import torch
from torch.nn.functional import pad

from support.accuracy import assert_identical
from support.backends import boundaries, cpu_only, cpu_threads
from support.caches import FP8, cached, each_kind, paged
from support.cases import check, run
from support.features import D64, LINEAR_ALIBI, on_kernels, slopes, with_sinks

# Queries and keys of each request.
REQUESTS = [(1, 5000), (1, 130), (4, 2100), (16, 700), (17, 900), (200, 1300), (1, 0), (5, 5), (150, 150)]
QUERIES, LENGTHS = map(list, zip(*REQUESTS, strict=True))


def requests(backend, kind, **options):
    case = cached(backend, max(QUERIES), LENGTHS, (4, 1), seqlens_q=QUERIES, batch_invariant=True, **options)
    if "fp8" in kind:
        case = case.but(k=case.k.to(FP8), v=case.v.to(FP8), k_scale=0.9, v_scale=1.1)
    return with_sinks(case)


def served(case, kind, picks, *, packed=False, spare=0, **options):
    """Runs a batch of some of the case's requests, in a cache of its own, and gives each one's results."""
    queries, lengths = [QUERIES[pick] for pick in picks], [LENGTHS[pick] for pick in picks]
    q = case.q[picks, : max(queries)]
    k, v = (
        pad(cache[:, : max(lengths)].float()[picks], (0, 0, 0, 0, 0, spare)).to(cache.dtype)
        for cache in (case.k, case.v)
    )
    indices = {"seqlens_q": queries if len(set(queries)) > 1 else None, "seqlens_k": lengths}
    if packed:
        q = torch.cat([rows[:count] for rows, count in zip(q, queries, strict=True)])
        indices |= {"seqlens_q": None, "cu_seqlens_q": boundaries(queries)}
    indices = {name: x and torch.tensor(x).to(q.device) for name, x in indices.items()}
    batch = case.but(q=q, k=k, v=v, **indices | options)
    results = run(paged(batch, seed=len(picks)) if "paged" in kind else batch)
    out, lse = results["out"], results["lse"]
    if packed:
        out, lse = out.split(queries), lse.split(queries, 1)
    return [{"out": out[at][:count], "lse": lse[at][:, :count]} for at, count in enumerate(queries)]


def assert_invariant(case, kind):
    __tracebackhide__ = True
    check(paged(case) if "paged" in kind else case)
    everyone = list(range(len(REQUESTS)))
    alone = [served(case, kind, [pick])[0] for pick in everyone]
    for picks, form in [
        (everyone, {}),
        (everyone[::-1], {"packed": True}),
        (everyone, {"packed": True, "max_seqlen_q": 200, "max_seqlen_k": 5000}),
        (everyone, {"packed": True, "max_seqlen_q": 1, "max_seqlen_k": 1}),
        ([0], {"spare": 30_000}),
        ([1, 0, 6], {}),
        ([0, 2, 3], {"packed": True, "max_seqlen_q": 16}),
        ([1] * 20 + [0] * 20, {}),
        ([4, 8] * 20, {"spare": 77}),
    ]:
        for pick, results in zip(picks, served(case, kind, picks, **form), strict=True):
            try:
                assert_identical(results, alone[pick])
            except AssertionError as error:
                raise AssertionError(f"request {REQUESTS[pick]} among {picks} {form}: {error}") from None


@each_kind
def test_a_request_has_the_same_bits_in_any_batch(backend, kind):
    assert_invariant(requests(backend, kind), kind)


@on_kernels(LINEAR_ALIBI, where=lambda backend: backend == D64)
def test_with_a_window_and_alibi(backend):
    case = requests(backend, "padded", window=(1000, 0))
    assert_invariant(case.but(alibi_slopes=slopes(case) / 16), "padded")


@pytest.mark.parametrize("pick", [0, 5, 7, 8], ids=lambda pick: str(REQUESTS[pick]))
def test_a_request_needs_no_cache_to_get_its_bits(backend, pick):
    case = requests(backend, "padded")
    [plain] = served(case, "padded", [pick], seqlens_k=None)
    assert_identical(plain, served(case, "padded", [pick, 2, 4], packed=True)[0])


@cpu_only
def test_threads_that_divide_a_batch_differently_change_no_bit(backend):
    case, everyone = requests(backend, "paged"), list(range(len(REQUESTS)))
    with cpu_threads(1):
        together = served(case, "paged", everyone, packed=True)
    with cpu_threads(5):
        for pick, results in enumerate(served(case, "paged", everyone, packed=True)):
            assert_identical(results, together[pick])
            assert_identical(served(case, "paged", [pick])[0], together[pick])
