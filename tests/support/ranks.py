"""Runs a function on every rank: of gloo processes on loopback, or of threads that share a device."""

import datetime
import functools
import io
import multiprocessing
import os
import traceback
from unittest import mock

import torch
import torch.distributed as dist

import foveal
from foveal.distributed import Sharding
from foveal.distributed._local_links import on_threads
from support.accuracy import Expected
from support.cases import differentiate, poisoned_allocations

# The smaller groups start past rank 0, so that a rank within them is not the rank in the world.
MEMBERS = {2: [1, 3], 3: [1, 2, 3], 4: [0, 1, 2, 3]}
WORLD = 4
HANG_SECONDS = 60


class Processes:
    """One world, started once. `run(size, work, ...)` gives each rank's work(group, ...)."""

    def __init__(self, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["foveal.distributed"])
        self._pipes, self._workers = [], []
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_serve, args=(rank, folder / "store", theirs), daemon=True)
            worker.start()
            theirs.close()
            self._pipes.append(ours)
            self._workers.append(worker)

    def run(self, size, work, *arguments):
        pipes = [self._pipes[rank] for rank in MEMBERS[size]]
        for pipe in pipes:
            _send(pipe, (size, work, arguments))
        results, failures = zip(*map(_receive, pipes), strict=True)
        assert not any(failures), "\n".join(filter(None, failures))
        return results

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.join()


class Threads:
    """The same, with a link in place of the group."""

    def run(self, size, work, *arguments):
        with mock.patch("foveal.distributed._sharding.link_to", lambda link: link), poisoned_allocations():
            return on_threads(size, lambda link: work(link, *arguments))


def _send(pipe, message):
    buffer = io.BytesIO()
    torch.save(message, buffer)
    pipe.send_bytes(buffer.getvalue())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=HANG_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    groups = {size: dist.new_group(MEMBERS[size], timeout) for size in (2, 3)} | {WORLD: None}
    while True:
        size, work, arguments = _receive(pipe)
        try:
            with poisoned_allocations():
                _send(pipe, (work(groups[size], *arguments), None))
        except BaseException:
            _send(pipe, (None, f"rank {rank}: {traceback.format_exc()}"))


def sharded(case, sharding):
    """This rank's rows of a case."""
    rows = {name: sharding.shard(getattr(case, name), -3) for name in ("q", "k", "v", "grad_out")}
    return case.but(**rows, grad_lse=None if case.grad_lse is None else sharding.shard(case.grad_lse, -1))


def both_passes(group, case, strategy):
    """The whole results, but for the gradients of biases and sinks, which are this rank's terms."""
    sharding = Sharding(case.q.shape[-3], strategy=strategy, group=group)
    attend = functools.partial(foveal.distributed.attention, sharding=sharding)
    results = differentiate(sharded(case, sharding), attend)
    assert results["out"].is_contiguous()
    assert results["lse"].is_contiguous()
    dims = {"lse": -1} | dict.fromkeys(("out", "dq", "dk", "dv"), -3)
    return results | {name: sharding.unshard(results[name], dim) for name, dim in dims.items()}


def check(ranks, size, strategy, case, keep=None):
    """Holds the ranks' results together to the accuracy rule of one call."""
    __tracebackhide__ = True
    by_rank = ranks.run(size, both_passes, case, strategy)
    results = by_rank[0] | {name: sum(each[name].double() for each in by_rank) for name in case.learned()}
    assert results["out"].dtype == (case.options.get("out_dtype") or case.q.dtype)
    Expected(case, keep).check(results, f"over {size} ranks by {strategy}")
    return results
