"""Index tensors that differ among ranks, or that are out of range, never give plausible numbers."""

import contextlib
import random
from unittest import mock

import pytest
import torch

import foveal
from foveal.distributed import Sharding, _stripes, attention
from foveal.distributed._digests import digests
from foveal.distributed._index_ranges import in_range
from support import features, ranks
from support.backends import gpu_only
from support.cases import differentiate

THREADS, LENGTH = ranks.Threads(), 24
each_strategy = pytest.mark.parametrize("strategy", ["ring", "all_to_all"])


def unchecked(backend):
    """Makes the CPU treat index values as a GPU does."""
    patch = mock.patch("foveal._runtime._indices.host_checks", lambda device: False)
    return contextlib.nullcontext() if backend.is_gpu else patch


def own_results(link, cases, strategy):
    sharding = Sharding(LENGTH, strategy=strategy, group=link)
    case = ranks.sharded(cases[link.rank], sharding)
    return differentiate(case, lambda *inputs, **options: attention(*inputs, sharding=sharding, **options))


def variant(backend, name, n):
    """Calls for two values of n differ only in the values of the option `name`."""
    if name.startswith("cu_"):
        case = backend.packed([10, 14], [10, 14], (4, 2))
        return case.but(**{name: backend.indices([0, n, LENGTH])})
    case = features.with_sinks(backend.case((1, LENGTH), (1, LENGTH), (4, 2), causal=True))
    if name == "column_mask":
        mask = foveal.masks.documents(lengths=[n, LENGTH - n], causal=True)
        return case.but(column_mask=mask.to(backend.device))
    if name == "mask":
        return case.but(mask=(torch.arange(LENGTH, device=backend.device) != n).expand(LENGTH, -1))
    return case.but(**{name: backend.indices([n])})


@each_strategy
@pytest.mark.parametrize(
    "name",
    ["cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "starts_k", "align", "column_mask", "mask"],
)
def test_ranks_whose_values_differ(backend, strategy, name, monkeypatch):
    usual, other = variant(backend, name, 10), variant(backend, name, 11)
    with unchecked(backend):
        # The first call of a configuration is compared in another way than the later ones.
        with mock.patch("foveal.distributed._agreement._agreed_digests", set()):
            for _ in range(2):
                for results in THREADS.run(3, own_results, [usual, usual, other], strategy):
                    assert all(x.isnan().all() for x in results.values())
        ranks.check(THREADS, 3, strategy, usual)

    def refused(link):
        with pytest.raises(ValueError, match=f"{name} holds other values on rank 2 than on rank 0"):
            own_results(link, [usual, usual, other], strategy)

    monkeypatch.setenv("FOVEAL_CHECK", "1")
    THREADS.run(3, refused)


def test_a_digest_goes_by_values_and_their_places(backend):
    def digest(name, x):
        return tuple(digests({name: x.to(backend.device)}, backend.device).tolist())

    values = torch.tensor([3, 5, 7, 9])
    assert digest("seqlens_k", values) == digest("seqlens_k", values.int().repeat_interleave(2)[::2])
    changed = [values, values.flip(0), values + torch.tensor([1, -2, 1, 0]), values + 2**32]
    assert len({digest("seqlens_k", x) for x in changed}) == len(changed)
    masks = torch.eye(35, dtype=torch.bool).view(35, 5, 7)
    assert len({digest("mask", x) for x in masks}) == len(masks)
    assert digest("mask", masks[3]) == digest("mask", masks[3].T.contiguous().T)


@pytest.mark.parametrize("name", ["seqlens_q", "seqlens_k", "starts_k"])
def test_the_ring_does_not_round_a_bad_length_into_range(backend, name):
    """Only one rank's share of -1 is negative. With that clamped too, only the whole call shows the fault."""
    case = backend.case((1, LENGTH), (1, LENGTH), (4, 2), **{name: [-1]})
    restate = _stripes._Side.options_on

    def clamped(side, rank):
        return {key: value.clamp(min=0) for key, value in restate(side, rank).items()}

    with unchecked(backend), mock.patch.object(_stripes._Side, "options_on", clamped):
        for results in THREADS.run(3, own_results, [case] * 3, "ring"):
            assert all(x.isnan().all() for x in results.values())


@gpu_only
@each_strategy
def test_a_sequence_that_runs_past_the_rows_is_nan(backend, strategy):
    case = backend.packed([10, 14], [10, 14], (4, 2)).but(cu_seqlens_k=backend.indices([0, 10, LENGTH + 1]))
    for results in THREADS.run(3, ranks.both_passes, case, strategy):
        assert results["out"][10:].isnan().all()


def test_the_device_accepts_exactly_what_the_cpu_does():
    draw, verdicts = random.Random(0), []

    def counts(size, most):
        wild = [-1, 9, 2**63 - 1, -(2**63)]
        return [draw.choice(wild) if draw.random() < 0.04 else draw.randint(0, most) for _ in range(size)]

    for _ in range(1500):
        lists, with_backward, options = {}, draw.random() < 0.5, {}
        for side in "qk":
            if draw.random() < 0.6:
                lists[f"cu_seqlens_{side}"] = sorted(counts(3, 8), reverse=draw.random() < 0.1)
        for name, most in ("seqlens_q", 3), ("seqlens_k", 3), ("starts_k", 2):
            if draw.random() < 0.35:
                lists[name] = counts(2, most)
        indices = {name: torch.tensor(values) for name, values in lists.items()}
        if "cu_seqlens_k" in lists and draw.random() < 0.3:
            options["column_mask"] = foveal.masks.ColumnMask(torch.zeros(1, 1, 3, 4, dtype=torch.int32))
        q, k = (torch.ones(*([] if f"cu_seqlens_{side}" in lists else [2]), 8, 1, 4) for side in "qk")
        try:
            out = foveal.attention(q.requires_grad_(), k, k, **indices, **options)
            if with_backward:
                out.sum().backward()
            verdicts.append(True)
        except ValueError:
            verdicts.append(False)
        valid = in_range(indices | {name: mask.hidden for name, mask in options.items()}, 8, with_backward)
        assert (valid is None or bool(valid)) == verdicts[-1], lists
    assert 0.25 < sum(verdicts) / len(verdicts) < 0.75
