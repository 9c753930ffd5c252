import json
from dataclasses import replace

import pytest
import torch

from foveal._cli._main import main
from foveal._cli.bench.cases import serving
from foveal._cli.bench.cases.case import PHASES
from foveal._cli.bench.cases.catalogue import CASES, select
from foveal._cli.bench.cases.neighbours import Neighbours, Side
from foveal._cli.bench.cases.serving import CASCADE, Serving
from foveal._cli.bench.cases.throughput import Throughput
from foveal._cli.bench.measuring import timing
from foveal._cli.bench.workloads.step import Step
from foveal._cli.bench.workloads.workload import dense

ON_CPU = {"dtype": torch.float32, "device": "cpu"}
DECODE = Step(queries=(1, 1, 1), lengths=(70, 70, 70), heads=4, kv_heads=2, head_size=16, **ON_CPU)
TRAINING = replace(dense(2, 48, 4, 2, 16, causal=True), **ON_CPU)


def side(step, contender="foveal", **changes):
    return Side(Serving(replace(step, **changes)), contender)


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)


@pytest.fixture
def three_times_as_long(monkeypatch):
    seconds = {"foveal": 6e-6, "neighbour": 2e-6}
    monkeypatch.setattr(
        "foveal._cli.bench.measuring.race.time_interleaved",
        lambda calls, _: {name: seconds[name] for name in calls},
    )


def test_the_report_gives_the_time_over_the_neighbours(three_times_as_long, monkeypatch, tmp_path):
    packed = replace(TRAINING, packed=True)
    monkeypatch.setitem(
        CASES, "small/train", Neighbours(Side(Throughput(packed)), Side(Throughput(TRAINING)))
    )
    monkeypatch.setitem(CASES, "small/decode", Neighbours(side(DECODE, page_size=1), side(DECODE, "sdpa")))
    assert main(["bench", "small/*", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [(row["case"], row["phase"]) for row in rows] == [
        ("small/train", "fwd"),
        ("small/train", "bwd"),
        ("small/decode", "fwd"),
    ]
    assert (tmp_path / "bench.md").read_text().count("2.0 | 3.000 neighbour") == 3


def test_time_for_each_byte(three_times_as_long):
    [row] = Neighbours(side(DECODE, head_size=8), side(DECODE), per_byte=True).measure("small", PHASES, [])
    assert row.ratio() == (pytest.approx(6), "neighbour")


def test_a_wrong_neighbour_fails_the_run_only_if_it_is_foveal(monkeypatch):
    def wrong_without_pages(step, right=serving.CONTENDERS["foveal"]):
        return right(step) if step.page_size else lambda q, k, v: q

    for contender in "foveal", "sdpa":
        monkeypatch.setitem(serving.CONTENDERS, contender, wrong_without_pages)
    [ours], [theirs] = (
        Neighbours(side(DECODE, page_size=16), side(DECODE, contender)).measure("small", PHASES, [])
        for contender in ("foveal", "sdpa")
    )
    assert ours.error.startswith("in the neighbour: WrongResultError")
    assert (theirs.error, list(theirs.values)) == (None, ["foveal"])


def test_the_cascade_equals_the_plain_call():
    step = replace(DECODE, lengths=(33, 70, 48), page_size=16, shared_pages=2)
    [row] = Neighbours(side(step, CASCADE), side(step)).measure("small", PHASES, [])
    assert (row.failures, list(row.values)) == ({}, ["foveal", "neighbour"])


def test_a_wrong_hint_is_for_the_queries_alone():
    options = CASES["cliff/hint-of-1"].ours.case.workload.options("cpu")
    assert (options["max_seqlen_q"], options["max_seqlen_k"]) == (1, 2048)


def test_every_cliff_differs_from_its_neighbour():
    assert all(case.ours != case.neighbour for case in select(["cliff/*"]).values())


@pytest.mark.gpu
def test_a_call_runs_beside_streams_that_hold_sms():
    case = Throughput(dense(2, 256, 2, 2, 128, causal=True))
    [row] = Neighbours(Side(case, held_sms=4), Side(case)).measure("small", ["fwd"], [])
    assert (row.failures, list(row.values)) == ({}, ["foveal", "neighbour"])
