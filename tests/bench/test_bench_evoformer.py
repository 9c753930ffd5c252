import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from foveal._cli.bench.cases import evoformer
from foveal._cli.bench.cases.case import PHASES
from foveal._cli.bench.cases.catalogue import CASES
from foveal._cli.bench.cases.evoformer import RowMemory, Rows, RowThroughput
from foveal._cli.bench.measuring import timing
from foveal.compat import cuequivariance

SMALL = Rows(rows=5, length=70, heads=2, device="cpu")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)


def test_both_contenders_pass_the_check_and_figures_count_every_pair(monkeypatch):
    monkeypatch.setattr(
        "foveal._cli.bench.measuring.race.time_interleaved", lambda calls, _: dict.fromkeys(calls, 1e-12)
    )
    rows = RowThroughput(SMALL).measure("small", PHASES, ["cudnn", "plain"])
    assert [(row.failures, row.values) for row in rows] == [
        ({}, dict.fromkeys(["foveal", "plain"], pytest.approx(factor * 32 * 2 * 5 * 70 * 70)))
        for factor in (4, 10)
    ]


def test_cuequivariance_gets_what_it_need_not_copy_and_passes_the_check(monkeypatch):
    def triangle_attention(q, k, v, bias, mask):
        assert all(x.is_contiguous() for x in (q, k, v, bias, mask))
        assert (q.dtype, bias.dtype, mask.dtype) == (torch.bfloat16, torch.float32, torch.bool)
        out = cuequivariance.triangle_attention(q, k, v, bias, mask)
        if out.requires_grad:
            out.register_hook(lambda grad: contiguous_gradients.add(grad.is_contiguous()))
        return out

    contiguous_gradients = set()
    module = SimpleNamespace(triangle_attention=triangle_attention)
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", module)
    rows = RowThroughput(SMALL).measure("small", PHASES, ["cuequivariance"])
    assert [(row.failures, list(row.values)) for row in rows] == [({}, ["foveal", "cuequivariance"])] * 2
    assert contiguous_gradients == {True}


def test_the_drop_in_module_is_not_timed_as_cuequivariance(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", cuequivariance)
    [row] = RowThroughput(SMALL).measure("small", ["fwd"], ["cuequivariance"])
    assert "foveal's own drop-in module" in row.failures["cuequivariance"]


def without_the_key_bias(key_bias, *tensors):
    return evoformer._foveal(torch.zeros_like(key_bias), *tensors)


def with_the_pair_bias_transposed(key_bias, q, k, v, pair_bias):
    return evoformer._foveal(key_bias, q, k, v, pair_bias.mT)


def with_a_row_left_out_of_the_pair_gradient(key_bias, q, k, v, pair_bias):
    by_row = torch.cat([pair_bias.detach() if row == 2 else pair_bias for row in range(q.shape[1])], 1)
    return evoformer._foveal(key_bias, q, k, v, by_row)


@pytest.mark.parametrize(
    ("attend", "wrong"),
    [
        (without_the_key_bias, ["out", "dq"]),
        (with_the_pair_bias_transposed, ["out", "dq"]),
        (with_a_row_left_out_of_the_pair_gradient, ["dpair"]),
    ],
)
def test_the_check_notices(attend, wrong, monkeypatch):
    monkeypatch.setitem(evoformer.CONTENDERS, "foveal", attend)
    errors = [row.error for row in RowThroughput(SMALL).measure("small", PHASES, []) if row.error]
    assert [error.partition(" is off by")[0] for error in errors] == [f"WrongResultError: {x}" for x in wrong]


def test_a_name_describes_its_workload():
    workload = replace(CASES["evo/n512-l384-h8-d32"].workload, device="cpu")
    assert (workload.rows, workload.length, workload.heads, workload.head_size) == (512, 384, 8, 32)
    assert (workload.key_bias() < -9e8).float().mean() == pytest.approx(0.1, abs=0.01)
    assert CASES["memory/evo-l768"].workload == CASES["evo/n768-l768-h4-d32"].workload


@pytest.mark.gpu
def test_gpu_cases_run_beside_plain_pytorch():
    workload = Rows(rows=16, length=256)
    for row in RowThroughput(workload).measure("small", PHASES, ["plain"]):
        assert (row.failures, list(row.values)) == ({}, ["foveal", "plain"])
    for row in RowMemory(workload).measure("small", PHASES, ["plain"]):
        assert 0 < row.values["foveal"] < row.values["plain"]
