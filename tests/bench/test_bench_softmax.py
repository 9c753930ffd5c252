from dataclasses import replace

import pytest
import torch

import foveal
from foveal._cli.bench.cases import softmax
from foveal._cli.bench.cases.case import PHASES
from foveal._cli.bench.cases.catalogue import select
from foveal._cli.bench.cases.softmax import Bandwidth, Scores
from foveal._cli.bench.measuring import timing

SMALL = Scores((2, 3, 5, 200), torch.float16, "cpu")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)


def test_both_passes_run_beside_the_plain_expression(backend):
    rows = Bandwidth(replace(SMALL, device=backend.device.type)).measure("small", PHASES, ["sdpa", "plain"])
    assert [(row.failures, list(row.values)) for row in rows] == [({}, ["foveal", "plain"])] * 2


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, hidden: foveal.scaled_masked_softmax(x, hidden),
        lambda x, hidden: foveal.scaled_masked_softmax(x, hidden[:1], softmax.SCALE),
    ],
    ids=["scale", "mask"],
)
def test_the_check_notices_an_argument_that_is_misread(wrong, monkeypatch):
    monkeypatch.setitem(softmax.CONTENDERS, "foveal", lambda: wrong)
    errors = [row.error.partition(":")[0] for row in Bandwidth(SMALL).measure("small", PHASES, [])]
    assert errors == ["WrongResultError"] * 2


def test_a_figure_counts_each_tensor_once(monkeypatch):
    monkeypatch.setattr(
        "foveal._cli.bench.measuring.race.time_interleaved", lambda calls, _: dict.fromkeys(calls, 1e-9)
    )
    figures = [row.values["foveal"] for row in Bandwidth(SMALL).measure("small", PHASES, [])]
    assert figures == pytest.approx([2 * 12_000 + 2000, 3 * 12_000])


@pytest.mark.slow
def test_a_case_names_its_shape_and_compiles_both_passes():
    scores = select(["softmax/*"])["softmax/8x16x1000x1001"].workload
    assert (scores.shape, scores.mask_shape) == ((8, 16, 1000, 1001), (8, 1, 1000, 1001))
    entries = [kernel.entry for phase in PHASES for kernel in scores.compile_kernels(phase)]
    assert entries == ["foveal_softmax_forward", "foveal_softmax_backward"]
