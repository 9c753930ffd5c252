"""The bias classes of foveal.compat.xformers, against xFormers' own where it is installed."""

import dataclasses
import inspect

import pytest
import torch

from foveal.compat import xformers
from foveal.compat.xformers.ops.fmha import attn_bias as ours
from support.xformers_biases import KEYS, NAMES, PAGE_SIZE, PAGES, QUERIES, ROWS, build


def original(test):
    """Importing xFormers loads PyTorch's compiler, so these share a worker with its tests."""
    return pytest.mark.slow(pytest.mark.xdist_group("compiler")(test))


@pytest.fixture
def theirs():
    return pytest.importorskip("xformers.ops.fmha.attn_bias")


def contents(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if hasattr(value, "__dict__"):
        return type(value).__name__, {name: contents(field) for name, field in vars(value).items()}
    return value


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@original
def test_every_class_is_there(theirs):
    def public(module):
        return {name for name in vars(module) if "Mask" in name}

    assert public(theirs) == public(ours) == set(NAMES)
    assert [kind.__name__ for kind in ours.VARLEN_BIASES] == [kind.__name__ for kind in theirs.VARLEN_BIASES]


@original
@pytest.mark.parametrize("name", NAMES)
def test_a_bias_is_like_the_original(theirs, name):
    (bias, columns), (expected, _) = build(ours, name), build(theirs, name)
    for shape, dtype in ((2, 3, ROWS, columns), torch.bfloat16), ((1, 1, ROWS, columns), torch.float32):
        torch.testing.assert_close(
            bias.materialize(shape, dtype), expected.materialize(shape, dtype), rtol=0, atol=0
        )
    if "Paged" in name and "Gappy" in name:
        # The last start means nothing, and the original leaves another number on the device than on the host.
        expected.k_seqinfo.seqstart[-1] = -1
    assert contents(bias) == contents(bias.to("cpu")) == contents(expected)

    kind, their_kind = type(bias), type(expected)
    assert [issubclass(kind, getattr(ours, other)) for other in NAMES] == [
        issubclass(their_kind, getattr(theirs, other)) for other in NAMES
    ]
    if dataclasses.is_dataclass(their_kind):
        assert parameters(kind) == parameters(their_kind)
    for method, function in inspect.getmembers(their_kind, inspect.isroutine):
        if not method.startswith("_"):
            assert parameters(getattr(kind, method)) == parameters(function), method


@original
@pytest.mark.parametrize("name", [name for name in NAMES if "Block" not in name and "Tensor" not in name])
def test_more_queries_than_keys_like_the_original(theirs, name):
    assert torch.equal(build(ours, name)[0].materialize((9, 4)), build(theirs, name)[0].materialize((9, 4)))


@original
def test_tensor_lists_like_the_original(theirs):
    queries, keys = ([torch.randn(2, rows, 3), torch.randn(1, 4, 3)] for rows in (2, 5))
    results = []
    for module in ours, theirs:
        bias, q, k, v = module.BlockDiagonalMask.from_tensor_lists_qkv(queries, keys, keys)
        own, joined = module.BlockDiagonalMask.from_tensor_list(keys)
        parts = *bias.split_queries(q), *bias.split_kv(k), *own.make_causal().split(joined)
        results.append([contents(x) for x in (bias, q, k, v, own, joined, *parts)])
    assert results[0] == results[1]


@original
def test_the_functions_extend_the_originals_signatures(theirs):
    fmha = pytest.importorskip("xformers.ops.fmha")
    for name in set(xformers.__all__) - {"ops"}:
        expected = parameters(getattr(fmha, name))
        assert parameters(getattr(xformers, name))[: len(expected)] == expected, name


@original
def test_the_originals_biases_are_refused_by_name(theirs):
    x = torch.zeros(1, 4, 8)
    with pytest.raises(NotImplementedError, match=r"must come from foveal\.compat\.xformers"):
        xformers.memory_efficient_attention(x, x, x, theirs.LowerTriangularMask())


def test_paged_gappy_from_seqlens_is_what_make_paged_gives():
    kind = ours.PagedBlockDiagonalGappyKeysMask
    bias = kind.from_seqlens(QUERIES, [2, 0, 1], KEYS, PAGES, PAGE_SIZE)
    assert contents(bias) == contents(build(ours, kind.__name__)[0])


def test_updates_in_place_keep_the_tensors():
    kind = ours.BlockDiagonalCausalWithOffsetPaddedKeysMask
    bias = kind.from_seqlens([2, 1], 8, [3, 4], device="cpu")
    tensors = bias.q_seqinfo.seqstart, bias.k_seqinfo.seqlen
    bias.q_seqinfo.from_seqlens_inplace([1, 2])
    bias.k_seqinfo.from_seqlens_padded_inplace([8, 2])
    assert [x.tolist() for x in tensors] == [[0, 1, 3], [8, 2]]
    assert torch.equal(bias.materialize((3, 16)), kind.from_seqlens([1, 2], 8, [8, 2]).materialize((3, 16)))


def test_to_moves_every_tensor_and_keeps_sharing():
    bias = ours.BlockDiagonalMask.from_seqlens([2, 3], device="cpu").to("meta")
    assert bias.q_seqinfo is bias.k_seqinfo
    assert bias.q_seqinfo.seqstart.is_meta
    paged = build(ours, "PagedBlockDiagonalPaddedKeysMask")[0].to("meta")
    assert paged.block_tables.is_meta
    assert paged.k_seqinfo.seqlen.is_meta


PLAIN = ours.BlockDiagonalMask.from_seqlens(QUERIES, KEYS, device="cpu")
GAPPY = ours.BlockDiagonalGappyKeysMask


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PLAIN.make_local_attention(0), "window_size is 0"),
        (lambda: ours.LocalAttentionFromBottomRightMask(1, -1), "window_right is -1"),
        (lambda: PLAIN.from_seqlens([1, 2], [1]), "q_seqlen has 2 entries"),
        (lambda: PLAIN.from_seqlens([1, -2]), "q_seqlen holds -2"),
        (lambda: PLAIN.split(torch.zeros(1, ROWS)), "use split_queries"),
        (lambda: PLAIN.split_kv(torch.zeros(1, ROWS)), r"must be \[1, 16"),
        (lambda: PLAIN.materialize((ROWS, 15)), "spans 16 keys"),
        (lambda: PLAIN.q_seqinfo.from_seqlens_inplace([1]), "must have 3"),
        (lambda: ours.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5]), "leaves room for 4"),
        (lambda: GAPPY.from_seqlens([1], [0], [5]), "kv_seqstarts has 1 entries"),
        (lambda: build(ours, GAPPY.__name__)[0].make_paged(PAGES, 3, 8, None), "multiple of page_size"),
        (lambda: ours.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1], [1], PAGES, 4), "block_tables has"),
        (lambda: ours.PagedBlockDiagonalGappyKeysMask.from_seqlens([1], [4], [5], PAGES[:1], 4), "9 slots"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
