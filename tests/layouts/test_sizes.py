"""No size is a cliff: not zero, not the limits of a grid, not offsets beyond 32 bits."""

import pytest
import torch

import foveal
from support.accuracy import Expected
from support.backends import BF16, CPU, GPU, GPU_TILINGS, each_backward, on
from support.cases import Case, check, check_same, run
from support.explicit import workspace_bytes
from support.features import D64, D128, DENSE, EVERYTHING, FROZEN_BIAS, on_kernels, on_pairs, with_features

# These need up to 35 GB of GPU memory each, so one worker runs them in turn.
needs_much_memory = pytest.mark.xdist_group("memory")
each_bf16_backward = on(GPU_TILINGS[1], GPU_TILINGS[1].but(deterministic=True))


def large_case(backend, shape, **options):
    """q, k, v and grad_out are views of one buffer, one entry of the first axis apart."""
    generator = torch.Generator(backend.device).manual_seed(0)
    count = shape[0]
    memory = torch.randn(
        count + 3, *shape[1:], dtype=backend.dtype, device=backend.device, generator=generator
    )
    tensors = [memory[first : first + count] for first in range(4)]
    return Case(*tensors, None, {"deterministic": backend.deterministic} | options)


def check_entries(case, results, entries):
    """Judges some batch entries by the reference for those entries alone."""
    __tracebackhide__ = True
    alone = case.but(**{name: getattr(case, name)[entries] for name in ("q", "k", "v", "grad_out")})
    Expected(alone).check({name: tensor[entries] for name, tensor in results.items()})


def check_last_rows(case):
    """Only the last rows get a gradient, so they decide dK and dV."""
    __tracebackhide__ = True
    last = slice(-40, None)
    case.grad_out[:, : last.start] = 0
    results = run(case)
    results |= {
        "out": results["out"][:, last],
        "lse": results["lse"][..., last],
        "dq": results["dq"][:, last],
    }
    grids = {name: case.options[name][last] for name in ("mask", "bias") if name in case.options}
    Expected(case.but(q=case.q[:, last], grad_out=case.grad_out[:, last], **grids)).check(results)


@each_backward
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 150), (2, 150, 0), (2, 0, 0)])
def test_zero_sizes(backend, batch, queries, keys, causal):
    check(backend.case((batch, queries), (batch, keys), heads=(4, 2), causal=causal, lse_gradient=True))


@on_kernels(EVERYTHING, where=lambda backend: backend == D64)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 150), (2, 150, 0)])
def test_zero_sizes_with_features(backend, batch, queries, keys):
    case = backend.case((batch, queries), (batch, keys), heads=(4, 2), lse_gradient=True)
    check(with_features(case, EVERYTHING))


@on_kernels(EVERYTHING, cpu=[CPU.but(head_size=2)], where=lambda backend: backend == D64)
@pytest.mark.parametrize("many", ["sequences", "heads"])
@pytest.mark.xdist_group("grid with features")
def test_features_with_more_than_a_grid_axis_holds(backend, many):
    batch, heads = (65_540, 1) if many == "sequences" else (1, 65_540)
    check(with_features(backend.case((batch, 3), (batch, 4), heads=(heads, heads)), EVERYTHING, seed=1))


@each_backward
def test_zero_sizes_with_index_tensors(backend):
    check(backend.packed([], []))
    check(backend.packed([0, 0], [0, 0]))
    check(backend.case((0, 5), (0, 7), seqlens_q=[], seqlens_k=[]))


@each_backward
@pytest.mark.parametrize("key_heads", [0, 2])
def test_no_query_heads(backend, key_heads):
    results = run(backend.case((2, 5), (2, 7), heads=(0, key_heads)))
    assert results["out"].shape == (2, 5, 0, backend.head_size)
    assert results["lse"].shape == (2, 0, 5)
    assert not results["dk"].any()
    assert not results["dv"].any()


@on(
    CPU.but(head_size=2),
    GPU.but(dtype=BF16, head_size=16),
    GPU.but(dtype=BF16, head_size=8, deterministic=True),
)
@pytest.mark.parametrize("many", ["sequences", "packed-sequences", "heads", "grouped-heads"])
@pytest.mark.xdist_group("grid")
def test_more_than_a_grid_axis_holds(backend, many):
    count, length = 65_540, 16 if backend.is_gpu else 3
    if many == "sequences":
        check(backend.case((count, length), (count, length), heads=(1, 1)))
    elif many == "packed-sequences":
        lengths = [1 + index % length for index in range(count)]
        check(backend.packed(lengths, lengths, heads=(1, 1), causal=True))
    else:
        check(backend.case((1, length), (1, length), heads=(count, count if many == "heads" else count // 4)))


@on(CPU.but(dtype=BF16), GPU)
@pytest.mark.parametrize("axis", range(3), ids=["batch", "rows", "heads"])
@needs_much_memory
def test_strides_that_reach_past_2_31_elements(backend, axis):
    case = backend.case((3, 3), (3, 3), heads=(3, 3))
    strides = list(case.q.stride())
    strides[axis] = 2**30 + 1024
    # Only the pages in use are ever touched.
    memory = torch.empty(2**31 + 2**16, dtype=backend.dtype, device=backend.device)
    views = {
        name: memory.as_strided(case.q.shape, strides, 4096 * slot).copy_(getattr(case, name))
        for slot, name in enumerate(("q", "k", "v", "grad_out"))
    }
    check_same(case, case.but(**views))


@on(GPU.but(dtype=BF16, head_size=72), GPU.but(dtype=BF16, head_size=72, deterministic=True))
@needs_much_memory
def test_scratch_offsets_past_32_bits(backend):
    case = large_case(backend, (28_800, 15, 16, 72))
    check_entries(case, run(case), [0, 14_400, 28_799])


@each_bf16_backward
@needs_much_memory
def test_dense_tensors_past_2_31_elements(backend):
    case = large_case(backend, (2052, 512, 16, 128), causal=True)
    check_entries(case, run(case), [0, 1024, 2047, 2048, 2051])


@each_bf16_backward
@needs_much_memory
def test_packed_tensors_past_2_31_elements(backend):
    dense = large_case(backend, (3520, 300, 16, 128), causal=True)
    cuts = torch.arange(3521, dtype=torch.int32, device=backend.device) * 300
    rows = {name: getattr(dense, name).flatten(0, 1) for name in ("q", "k", "v", "grad_out")}
    packed = run(dense.but(**rows, cu_seqlens_q=cuts, cu_seqlens_k=cuts))
    results = {"lse": packed.pop("lse").unflatten(1, (3520, 300)).transpose(0, 1)}
    results |= {name: tensor.unflatten(0, (3520, 300)) for name, tensor in packed.items()}
    check_entries(dense, results, [0, 1747, 3495, 3519])


@each_bf16_backward
@needs_much_memory
def test_one_very_long_sequence(backend):
    """Its scores would not fit in the GPU."""
    check_last_rows(backend.case((1, 200_000), (1, 200_000), heads=(1, 1), causal=True))


@on_pairs([DENSE, FROZEN_BIAS], cpu=[], where=lambda backend: backend == D128)
@needs_much_memory
def test_mask_and_bias_offsets_past_32_bits(backend, features):
    length = 73_728
    case = backend.case((1, length), (1, length), heads=(1, 1))
    values = torch.randn(2 * length, generator=torch.Generator().manual_seed(0)).to(backend.device)
    values = values > 0 if features.dense else values.to(backend.dtype)
    # Each row is the one before it, moved by a key.
    grid = values.as_strided((length, length), (1, 1)).contiguous()
    check_last_rows(case.but(mask=grid) if features.dense else case.but(bias=grid, frozen=("dbias0",)))


@each_backward
def test_empty_sequences_take_little_workspace(backend):
    def workspace(empty):
        lengths = [100] * 10 + [0] * empty
        return workspace_bytes(backend.packed(lengths, lengths, heads=(8, 8), causal=True))

    inputs = 3 * 1000 * 8 * backend.head_size * backend.dtype.itemsize
    assert workspace(50_000) - workspace(0) < 2 * inputs + 16 * 50_000


def test_more_rows_than_the_limit_are_refused_at_once(backend):
    case = backend.case((1, 1), (1, 1), heads=(1, 1))
    k = case.k.expand(1, 2**31, 1, -1)
    with pytest.raises(ValueError, match=rf"\bk\b.*{2**31}.*{2**29}"):
        foveal.attention(case.q, k, k)
