"""foveal.distributed in real processes, which talk through gloo on loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import foveal
from foveal.distributed import Sharding, attention
from support import features, ranks
from support.accuracy import assert_identical
from support.backends import BF16, CPU
from support.cases import differentiate

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gloo")]

ROOT = Path(__file__).parents[2]
each_size = pytest.mark.parametrize("size", [2, 3, 4])
each_strategy = pytest.mark.parametrize("strategy", ["ring", "all_to_all"])


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    world = ranks.Processes(tmp_path_factory.mktemp("gloo"))
    yield world
    world.close()


def square(length, heads=(4, 2), backend=CPU, **options):
    return backend.case((2, length), (2, length), heads, **options)


def packed(lengths, **options):
    case = CPU.packed(lengths, lengths, (4, 2), **options)
    return case.but(cu_seqlens_k=case.options["cu_seqlens_q"])


def learned_terms():
    case = square(37, softcap=5.0, lse_gradient=True)
    case = features.with_biases(case, [features.Bias(), features.Bias("1K")], ["1H", "B1"])
    return features.with_sinks(case.but(mask=features.dense_mask(case, "QK")))


def loud_last_row():
    """A strategy that pads, or drops a remainder, would be far off."""
    case = square(7)
    case.v[:, -1] = 100
    return case


CASES = {
    "two-way": lambda: square(48, heads=(12, 12)),
    "causal-uneven": lambda: square(131, causal=True, lse_gradient=True),
    "seven-rows": loud_last_row,
    "fewer-rows-than-ranks": lambda: square(1, causal=True),
    "no-rows": lambda: square(0, causal=True),
    "window": lambda: square(101, window=(18, 5)),
    "narrow-window": lambda: square(50, causal=True, window=(1, None)),
    "packed": lambda: packed([33, 1, 0, 70, 2], causal=True, window=(20, None), max_seqlen_q=70),
    "documents": lambda: square(90, column_mask=foveal.masks.documents(lengths=[40, 3, 47], causal=True)),
    "columns": lambda: (case := square(77)).but(column_mask=features.column_mask(case, 2, 2)),
    "padded": lambda: square(45, causal=True, seqlens_q=[45, 9], seqlens_k=[30, 22]).with_padding(torch.nan),
    "one-key-head": lambda: square(41, heads=(6, 1), causal=True),
    "one-head": lambda: square(23, heads=(1, 1), causal=True),
    "bf16": lambda: square(99, backend=CPU.but(dtype=BF16, value_size=40), causal=True),
    "fp32-out": lambda: square(30, backend=CPU.but(dtype=BF16), out_dtype=torch.float32),
    "learned-terms": learned_terms,
}


@each_size
@each_strategy
@pytest.mark.parametrize("name", CASES)
def test_the_ranks_match_one_process(processes, size, strategy, name):
    ranks.check(processes, size, strategy, CASES[name]())


@each_size
def test_all_to_all_has_the_bits_of_one_process_with_dropout_and_alibi(processes, size):
    case = features.with_dropout(square(53, heads=(8, 4), causal=True, deterministic=True))
    case = case.but(alibi_slopes=features.slopes(case, "BH"))
    assert_identical(ranks.check(processes, size, "all_to_all", case), differentiate(case))


def round_trips(group, strategy):
    sharding = Sharding(11, strategy=strategy, group=group)
    tokens = torch.arange(22).view(2, 11)
    assert torch.equal(sharding.shard(tokens)[0], sharding.positions())
    for whole in tokens, tokens.short(), tokens % 3 == 0, tokens * 1j:
        assert torch.equal(sharding.unshard(sharding.shard(whole)), whole)
        assert torch.equal(sharding.unshard(sharding.shard(whole.T, 0), dim=-2), whole.T)
    x = torch.ones(2, 11, requires_grad=True)
    (sharding.unshard(sharding.shard(x)) * tokens).sum().backward()
    return sharding.positions(), x.grad


@each_size
@each_strategy
def test_shards_cover_each_row_once(processes, size, strategy):
    positions, grads = zip(*processes.run(size, round_trips, strategy), strict=True)
    assert sorted(torch.cat(positions).tolist()) == list(range(11))
    assert {len(each) for each in positions} == {11 // size, 11 // size + 1}
    assert torch.equal(sum(grads), torch.arange(22.0).view(2, 11))


def on_a_mesh(_, cases):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "data"))
    with pytest.raises(ValueError, match="mesh of 2 dimensions"):
        Sharding(8, group=mesh)
    return ranks.both_passes(mesh["context"], cases[mesh.get_local_rank("data")], "ring")


def test_each_row_of_a_mesh_has_its_own_sequence(processes):
    cases = square(20, causal=True), square(33, seed=1)
    for rank, results in enumerate(processes.run(4, on_a_mesh, cases)):
        torch.testing.assert_close(results, differentiate(cases[rank % 2]))


def wrapped(group, case, strategy):
    sharding = Sharding(case.q.shape[1], strategy=strategy, group=group)
    case = ranks.sharded(case, sharding)

    def attend(q, k, v, **options):
        return attention(q * 2, k, v, sharding=sharding, **options)

    def under_autocast(*inputs, **options):
        with torch.autocast("cpu"):
            return attend(*inputs, **options)

    def transposed(*inputs, **options):
        return attend(*(x.transpose(0, 2).contiguous().transpose(0, 2) for x in inputs), **options)

    plain = differentiate(case, attend)
    for twin in (
        lambda *inputs, **options: checkpoint(attend, *inputs, use_reentrant=False, **options),
        torch.compile(attend, backend="aot_eager"),
        transposed,
    ):
        assert_identical(differentiate(case, twin), plain)
    narrow = differentiate(case, lambda *inputs, **options: attend(*(x.to(BF16) for x in inputs), **options))
    assert_identical(differentiate(case, under_autocast), narrow)


@each_strategy
def test_checkpoints_compile_strides_and_autocast(processes, strategy):
    processes.run(2, wrapped, features.with_dropout(square(21, causal=True)), strategy)


def call(group, length=12, strategy="ring", rows=None, heads=2, dtype=None, grad=False, **options):
    sharding = Sharding(length, strategy=strategy, group=group)
    x = torch.ones(1, rows or len(sharding.positions()), heads, 8, dtype=dtype, requires_grad=grad)
    return attention(x, x, x, sharding=sharding, **options)


def complaint_of(work):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
        work()
    return str(caught.value)


def last_rank_differs(group, changes):
    call(group)  # Having agreed once must not let a rank skip the check.
    complaint = complaint_of(lambda: call(group, **(changes if dist.get_rank(group) == 2 else {})))
    assert torch.equal(call(group), torch.ones(1, 4, 2, 8))
    return complaint


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"length": 15}, "length is 12 on rank 0 and 15 on rank 2"),
        ({"strategy": "all_to_all"}, "strategy is ring on rank 0 and all_to_all on rank 2"),
        ({"heads": 4}, r"q is torch.float32 \[1, 12, 2, 8\] on rank 0 and torch.float32 \[1, 12, 4, 8\]"),
        ({"dtype": BF16}, "k is torch.float32 .* and torch.bfloat16"),
        ({"causal": True}, "disagree: causal is not given on rank 0 and True on rank 2$"),
        ({"window": (3, 0)}, r"window is not given on rank 0 and \(3, 0\) on rank 2"),
        ({"sinks": torch.ones(2)}, r"sinks is not given on rank 0 and a tensor of shape \[2\]"),
        ({"return_lse": True}, "return_lse is False on rank 0 and True"),
        ({"grad": True}, "requires_grad is False on rank 0 and True"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_ranks_that_disagree_all_raise(processes, changes, message):
    complaints = processes.run(3, last_rank_differs, changes)
    assert re.search(message, complaints[0])
    assert all(complaint.startswith("the ranks' calls disagree") for complaint in complaints)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": 5}, "q has shape [1, 5, 2, 8]; its size along axis 1 must be 4, rank 2's share of 12 rows"),
        ({"softcap": -1.0}, "softcap is -1"),
        ({"seqlens_k": torch.tensor([13])}, "seqlens_k[0] is 13"),
    ],
    ids=["rows", "option", "index"],
)
def test_one_ranks_refusal_reaches_the_others(processes, changes, message):
    *others, own = processes.run(3, last_rank_differs, changes)
    assert own.startswith(message)
    assert others == [f"rank 2 refused its arguments: {own}"] * 2


def with_own_lengths(group, strategy):
    def attend(length):
        return call(group, strategy=strategy, seqlens_k=torch.tensor([length]))

    attend(9)
    return complaint_of(lambda: attend(8 if dist.get_rank(group) == 2 else 9))


@each_strategy
def test_index_values_that_differ_raise_on_every_rank(processes, strategy):
    for complaint in processes.run(3, with_own_lengths, strategy):
        assert "seqlens_k holds other values on rank 2 than on rank 0" in complaint


def out_of_step(group):
    out, is_first = call(group, grad=True), dist.get_rank(group) == 0
    return (
        complaint_of(out.sum().backward if is_first else lambda: call(group, grad=True)),
        complaint_of(lambda: Sharding(12, group=group).unshard(torch.ones(2 if is_first else 3, 6))),
    )


def test_a_missed_backward_and_unlike_shards_raise(processes):
    backward, unshard = processes.run(2, out_of_step)[0]
    assert "the call is attention's backward on rank 0 and attention on rank 1" in backward
    assert "x is torch.float32 [2, 12] on rank 0 and torch.float32 [3, 12] on rank 1" in unshard


def checked_as_on_a_gpu(group):
    is_first = dist.get_rank(group) == 0
    with mock.patch("foveal._runtime._indices.host_checks", lambda device: False):
        for scale in 0.51, 0.52:
            call(group, scale=scale)
        with mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError("the host has read")):
            call(group, scale=0.51)
        return [
            complaint_of(lambda s=scale: call(group, scale=0.51 if is_first else s)) for scale in (0.52, 0.53)
        ]


def test_a_known_call_is_checked_without_reading_the_device(processes):
    first, second = processes.run(2, checked_as_on_a_gpu)
    assert [*first, second[0]] == ["foveal.distributed: the ranks' calls disagree"] * 3
    assert "rank 0 repeats an earlier one, but rank 1 has" in second[1]


def test_calls_that_differ_only_in_spelling_agree(processes):
    processes.run(2, spelt_differently)


def spelt_differently(group):
    spellings = {"window": [3, 0], "causal": False, "max_seqlen_q": 5, "bias": None}, {"window": (3, 0)}
    assert torch.equal(call(group, **spellings[dist.get_rank(group)]), torch.ones(1, 6, 2, 8))


def the_guide(_, examples):
    names = {}
    for example in examples:
        exec(example, names)
        assert names["out"].isfinite().all(), example


def test_the_examples_in_the_guide_run(processes):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.DOTALL)
    assert examples
    processes.run(4, the_guide, examples)


@pytest.mark.timeout(150)
def test_the_example_passes_its_check_under_torchrun(backend):
    """NCCL takes one rank for each GPU."""
    size, device = 1 if backend.is_gpu else 2, backend.device.type
    torchrun = f"-m torch.distributed.run --nproc-per-node {size} --local-addr 127.0.0.1 --rdzv-backend c10d"
    example = f"examples/context_parallel.py --device {device} --length 201 --steps 2 --check"
    result = subprocess.run(
        [sys.executable, *torchrun.split(), "--rdzv-endpoint", "127.0.0.1:0", *example.split()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "step 2" in result.stdout
    assert "from one process" in result.stdout
