import itertools
from dataclasses import replace

import pytest
import torch

from foveal._cli.bench.cases import ring
from foveal._cli.bench.cases.case import PHASES
from foveal._cli.bench.cases.ring import RingShares, Split
from foveal._cli.bench.workloads.workload import dense
from foveal.distributed._stripes import Stripes

SMALL = Split(replace(dense(1, 256, 4, 2, 32, causal=True), dtype=torch.float16, device="cpu"), 4)


def figures(phase):
    rows = list(RingShares(SMALL).measure("small", [phase], []))
    assert [row.failures for row in rows] == [{}] * len(rows)
    return {row.case.removeprefix("small:"): row.values["foveal"] for row in rows}


@pytest.mark.parametrize(("phase", "blocks"), [("fwd", 3), ("bwd", 3 + 2 * 3)])
def test_rows_give_each_share_and_the_bytes_sent(phase, blocks, monkeypatch):
    seconds = itertools.cycle([9, 1, 2, 4, 3])

    def clock(call):
        call()
        return next(seconds) / 1e3

    monkeypatch.setattr(ring, "wall_seconds", clock)
    shares = {"rank0": 1, "rank1": 2, "rank2": 4, "rank3": 3}
    block_bytes = 2 * 64 * 2 * 32 * 2
    assert figures(phase) == pytest.approx(
        shares | {"slowest": 4, "sum": 10, "single": 9, "sent": blocks * block_bytes / 2**20}
    )


def test_the_check_notices_a_diagonal_that_is_off_by_one(monkeypatch):
    monkeypatch.setattr(Stripes, "_bands", lambda self, owner: [{"causal": True, "align": 0}])
    errors = [row.error.partition(":")[0] for row in RingShares(SMALL).measure("small", PHASES, [])]
    assert errors == ["WrongResultError"] * 2
