"""foveal.merge joins results over disjoint keys, in both passes."""

import math
from dataclasses import replace

import pytest
import torch

import foveal
from support.accuracy import Expected
from support.backends import CPU, FP32, each_dtype, gpu_only
from support.cases import differentiate, poisoned_allocations
from support.merging import assert_merged, both_passes, check_merge, random_parts
from support.strides import GRID_STRIDES, STRIDES

each_packing = pytest.mark.parametrize("rows", [(2, 9), (70,)], ids=["padded", "packed"])


def forward(parts):
    return dict(zip(("out", "lse"), foveal.merge(parts.outs, parts.lses), strict=True))


@each_dtype
@each_packing
def test_both_passes(backend, rows):
    check_merge(random_parts(backend, rows=rows))


@pytest.mark.parametrize("count", [2, 16, 17])
def test_counts_of_parts(backend, count):
    check_merge(random_parts(backend, count))


def test_more_groups_of_parts_than_one_kernel_takes():
    check_merge(random_parts(CPU.but(dtype=torch.bfloat16), 16 * 16 + 1))


@pytest.mark.parametrize("head_size", [1, 7, 512])
def test_head_sizes(backend, head_size):
    parts = random_parts(backend.but(head_size=head_size))
    assert_merged(parts, forward(parts))


def test_many_rows(backend):
    parts = random_parts(backend.but(head_size=8), rows=(3, 7001))
    assert_merged(parts, forward(parts))


@pytest.mark.parametrize(("rows", "heads"), [((0, 4), 2), ((2, 0), 2), ((0,), 2), ((2, 4), 0)])
def test_zero_sizes(backend, rows, heads):
    check_merge(random_parts(backend, rows=rows, heads=heads))


@pytest.mark.parametrize("garbage", [0.0, 6e4, math.inf, math.nan])
def test_one_part_among_empty_ones_keeps_its_bits(backend, garbage):
    parts = random_parts(backend, empty=0)
    parts.outs[1][..., 0] = -0.0
    for index in (0, 2):
        parts.outs[index].fill_(garbage)
        parts.lses[index].fill_(-math.inf)
    results = both_passes(foveal.merge, parts)
    assert torch.equal(results["out"].view(torch.uint8), parts.outs[1].view(torch.uint8))
    assert torch.equal(results["lse"], parts.lses[1])
    for name, grad in (("grad_outs", parts.grad_out), ("grad_lses", parts.grad_lse)):
        assert torch.equal(results[name], torch.stack([0 * grad, grad, 0 * grad]))


def test_rows_that_are_empty_in_every_part(backend):
    parts = random_parts(backend, empty=1)
    with poisoned_allocations():
        results = both_passes(foveal.merge, replace(parts, grad_out=parts.grad_out * math.nan))
    assert results.pop("lse").isneginf().all()
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.parametrize("shift", [-3e38, -1e9, -200, 200, 1e6, 3e38])
def test_lses_of_any_size(backend, shift):
    parts = random_parts(backend)
    check_merge(replace(parts, lses=[lse + shift for lse in parts.lses]))


@pytest.mark.parametrize("part", range(3))
def test_nan_in_an_lse_spoils_its_row_alone(backend, part):
    parts = random_parts(backend, empty=0)
    parts.lses[part][1, 2, 5] = math.nan
    out, lse = foveal.merge(parts.outs, parts.lses)
    assert torch.equal(lse.isnan(), parts.lses[part].isnan())
    assert torch.equal(out.isnan(), lse.isnan().mT[..., None].expand_as(out))


@pytest.mark.parametrize("layout", STRIDES)
def test_strides(backend, layout):
    parts = random_parts(backend)
    plain = forward(parts)
    parts.outs[0], parts.grad_out = STRIDES[layout](parts.outs[0]), STRIDES[layout](parts.grad_out)
    parts.lses[:2] = (
        GRID_STRIDES["transposed"](parts.lses[0]),
        GRID_STRIDES["every-second-key"](parts.lses[1]),
    )
    check_merge(parts)
    for name, tensor in forward(parts).items():
        assert tensor.is_contiguous()
        assert torch.equal(tensor, plain[name])


def test_expanded_and_repeated_parts(backend):
    parts = random_parts(backend, empty=0)
    parts.outs[0], parts.lses[0] = (side[0][:1].expand_as(side[0]) for side in (parts.outs, parts.lses))
    parts.outs[2], parts.lses[2] = parts.outs[1], parts.lses[1]
    check_merge(parts)


def test_offsets_beyond_32_bits(backend):
    parts = random_parts(backend.but(dtype=torch.float16), rows=(3, 4))
    out, stride = parts.outs[1], 2**30 + 64
    memory = out.new_empty(2 * stride + out[0].numel())
    parts.outs[1] = memory.as_strided(out.shape, (stride, *out.stride()[1:])).copy_(out)
    assert_merged(parts, forward(parts))


def test_attention_in_pieces_is_attention(backend):
    """The first queries see no key of the later pieces."""

    def in_pieces(q, k, v, **options):
        pieces = [
            foveal.attention(q, k[:, first : first + 40], v[:, first : first + 40], align=-first, **options)
            for first in (0, 40, 80)
        ]
        return foveal.merge(*zip(*pieces, strict=True))

    case = backend.case((2, 100), (2, 100), heads=(4, 2), causal=True, lse_gradient=True)
    Expected(case).check(differentiate(case, in_pieces))


def test_only_some_tensors_require_grad():
    parts = random_parts(CPU)
    wanted = both_passes(foveal.merge, replace(parts, grad_lse=0 * parts.grad_lse))["grad_lses"][1]
    parts.lses[1].requires_grad_()
    forward(parts)["out"].backward(parts.grad_out)
    assert torch.equal(parts.lses[1].grad, wanted)


def test_autocast_changes_nothing(backend):
    parts = random_parts(backend)
    with torch.autocast(backend.device.type, torch.bfloat16):
        results = both_passes(foveal.merge, parts)
    assert_merged(parts, results)


def with_last(tensors, change):
    return [*tensors[:-1], change(tensors[-1])]


REFUSALS = {
    "outs has type Tensor": (TypeError, lambda outs, lses: (torch.stack(outs), lses)),
    "lses has type NoneType": (TypeError, lambda outs, lses: (outs, None)),
    r"lses\[2\] has type float": (TypeError, lambda outs, lses: (outs, [*lses[:2], 0.0])),
    r"outs\[2\] has dtype .*float16": (
        TypeError,
        lambda outs, lses: (with_last(outs, torch.Tensor.half), lses),
    ),
    r"outs\[0\] has dtype torch.float64": (TypeError, lambda outs, lses: ([x.double() for x in outs], lses)),
    r"lses\[0\] has dtype float16": (TypeError, lambda outs, lses: (outs, [x.half() for x in lses])),
    "outs holds 0 parts": (ValueError, lambda outs, lses: ([], [])),
    "outs holds 3 parts and lses 2": (ValueError, lambda outs, lses: (outs, lses[:2])),
    r"outs\[2\] has shape \[1, 9": (ValueError, lambda outs, lses: (with_last(outs, lambda x: x[:1]), lses)),
    r"outs\[17\] has shape": (
        ValueError,
        lambda outs, lses: (with_last(6 * outs, lambda x: x[:1]), 6 * lses),
    ),
    r"outs\[0\] has shape \[3, 24\]": (ValueError, lambda outs, lses: ([x[0, 0] for x in outs], lses)),
    r"lses\[0\] has shape .*\[B, H, S\]": (ValueError, lambda outs, lses: (outs, [x.mT for x in lses])),
    r"lses\[2\] .*on meta": (ValueError, lambda outs, lses: (outs, with_last(lses, lambda x: x.to("meta")))),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, requires_grad):
    error, change = REFUSALS[message]
    parts = random_parts(CPU)
    with pytest.raises(error, match=message):
        foveal.merge(*change([out.requires_grad_(requires_grad) for out in parts.outs], parts.lses))


def test_forward_mode_is_refused():
    parts = random_parts(CPU)
    with torch.autograd.forward_ad.dual_level():
        parts.outs[1] = torch.autograd.forward_ad.make_dual(parts.outs[1], parts.grad_out)
        with pytest.raises(NotImplementedError, match=r"foveal\.merge has no forward-mode"):
            forward(parts)


def test_meta_tensors_give_shapes_and_dtypes():
    out, lse = (
        torch.empty(2, 9, 4, 5, dtype=torch.float16, device="meta"),
        torch.empty(2, 4, 9, device="meta"),
    )
    merged = foveal.merge([out, out], [lse, lse])
    assert [(x.shape, x.dtype) for x in merged] == [(out.shape, torch.float16), (lse.shape, FP32)]


@gpu_only
def test_a_graph_replay_reads_new_parts(backend):
    parts, new = random_parts(backend), random_parts(backend, seed=1)
    both_passes(foveal.merge, parts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(foveal.merge, parts)
    for tensor, values in zip(parts.outs + parts.lses, new.outs + new.lses, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_merged(parts, results)
