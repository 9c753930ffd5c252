"""BlockMask and its two builders."""

import copy
import io
import pickle

import pytest
import torch
from torch.profiler import profile
from torch.utils import _pytree as pytree

import foveal
from foveal import masks
from support.backends import CPU

QUERIES, KEYS = 200, 300
DOCUMENTS = torch.arange(KEYS) // torch.tensor([[70], [130]])
LISTS = torch.tensor([[0, 3, -1], [4, 1, 1], [-1, -1, -1], [2, 9, 0]])[None, None]


def causal(b, h, i, j):
    return i >= j


def by_document(b, h, i, j):
    return (DOCUMENTS[b, i] == DOCUMENTS[b, j]) & (j <= i + 40.5 * h)


def dense(function, batch=1, heads=1, queries=QUERIES, keys=KEYS):
    sizes = batch, heads, queries, keys
    return function(*torch.meshgrid(*map(torch.arange, sizes), indexing="ij"))


def dense_lists(indices, sides, counts=None, queries=QUERIES, keys=KEYS):
    if counts is not None:
        indices = indices.where(torch.arange(indices.shape[3]) < counts[..., None], -1)
    named = (indices[..., None] == torch.arange(keys) // sides[1]).any(3)
    return named[:, :, torch.arange(queries) // sides[0]]


def drawn(visible, block):
    squares = [rows.split(block, 1) for rows in visible.split(block)]
    return "\n".join(" ".join("#" if x.all() else "+" if x.any() else "." for x in row) for row in squares)


def random_lists(sides):
    generator, rows = torch.Generator().manual_seed(0), -(-QUERIES // sides[0])
    indices = torch.randint(-1, 6, (2, 2, rows, 3), generator=generator)
    counts = torch.randint(0, 4, (2, 2, rows), generator=generator, dtype=torch.int32)
    return masks.blocks(indices, sides, counts=counts), dense_lists(indices, sides, counts)


def classified(size):
    mask = masks.from_function(by_document, QUERIES, KEYS, batch=2, heads=2, block_size=size)
    return mask, dense(by_document, 2, 2)


KINDS = {
    "function": lambda: classified(64),
    "function-oblong": lambda: classified((128, 192)),
    "lists": lambda: random_lists((64, 64)),
    "lists-oblong": lambda: random_lists((128, 64)),
    "lists-by-token": lambda: random_lists((1, 64)),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def attend(queries=QUERIES, keys=KEYS, batch=2, heads=(2, 2), **options):
    return foveal.attention(*CPU.case((batch, queries), (batch, keys), heads).inputs, **options)


@each_kind
def test_to_dense_density_and_picture(kind):
    mask, visible = KINDS[kind]()
    assert torch.equal(mask.to_dense(QUERIES, KEYS), visible)
    assert mask.density(QUERIES, KEYS) == pytest.approx(visible.double().mean().item(), rel=1e-12)
    assert mask.picture(QUERIES, KEYS, batch=1, size=10) == drawn(visible[1, 0], 30)
    assert mask.picture(QUERIES, KEYS, head=1, size=75) == drawn(visible[0, 1], 4)


def test_a_mask_shows_itself_on_its_device(backend):
    mask = masks.from_function(causal, QUERIES, KEYS, device=backend.device)
    assert torch.equal(mask.to_dense().cpu(), dense(causal))
    assert mask.picture(size=10) == drawn(dense(causal)[0, 0], 30)


def test_a_small_picture_has_a_symbol_for_each_pair():
    assert masks.from_function(causal, 3, 4).picture() == "# . . .\n# # . .\n# # # ."


def test_default_lengths_and_block_size():
    function, lists = masks.from_function(causal, 70), masks.blocks(LISTS, (128, 64))
    assert (function.block_size, lists.block_size) == ((128, 128), (128, 64))
    assert torch.equal(function.to_dense(), dense(causal, queries=70, keys=70))
    assert torch.equal(lists.to_dense(), dense_lists(LISTS, (128, 64), queries=512, keys=640))


@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 5), (5, 0)])
def test_empty_lengths(queries, keys):
    lists = torch.zeros(1, 1, -(-queries // 64), min(keys, 1), dtype=torch.int32)
    for mask in masks.from_function(causal, queries, keys), masks.blocks(lists, 64):
        assert mask.to_dense(queries, keys).shape == (1, 1, queries, keys)
        assert (mask.density(queries, keys), mask.picture(queries, keys)) == (0, "")
        assert torch.equal(attend(queries, keys, block_mask=mask), torch.zeros(2, queries, 2, CPU.head_size))


def test_an_empty_batch():
    mask = masks.from_function(by_document, QUERIES, KEYS, batch=0, heads=2)
    assert (mask.to_dense().shape, mask.density()) == ((0, 2, QUERIES, KEYS), 0)
    assert attend(batch=0, block_mask=mask).shape == (0, QUERIES, 2, CPU.head_size)


def through_torch_save(mask):
    file = io.BytesIO()
    torch.save(mask, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_a_dumped_pytree(mask):
    leaves, structure = pytree.tree_flatten(mask)
    loaded = pytree.treespec_loads(pytree.treespec_dumps(structure))
    assert loaded == structure
    return pytree.tree_unflatten([leaf.clone() for leaf in leaves], loaded)


@each_kind
@pytest.mark.parametrize(
    "copied",
    [
        lambda mask: pickle.loads(pickle.dumps(mask)),
        copy.deepcopy,
        through_torch_save,
        through_a_dumped_pytree,
    ],
)
def test_copies(kind, copied):
    mask, visible = KINDS[kind]()
    torch.testing.assert_close(attend(block_mask=copied(mask)), attend(mask=visible))


@each_kind
def test_to_moves_every_tensor_and_leaves_the_original(kind):
    mask, _ = KINDS[kind]()
    moved = mask.to("meta")
    assert [leaf.device.type for leaf in pytree.tree_leaves([moved, mask])] == ["meta"] * 2 + ["cpu"] * 2
    with pytest.raises(ValueError, match="meta"):
        attend(block_mask=moved)


def test_from_function_keeps_a_snapshot():
    documents, reach = DOCUMENTS[0].clone(), 20

    def function(b, h, i, j):
        return (documents[i] == documents[j]) & (j <= i + reach)

    mask, visible = masks.from_function(function, QUERIES, KEYS), dense(function)
    documents.zero_()
    reach = 0
    assert torch.equal(mask.to_dense(), visible)


def test_a_snapshot_does_not_write_out_an_expanded_tensor():
    wide = DOCUMENTS[0].expand(1 << 20, KEYS)
    mask = masks.from_function(lambda b, h, i, j: wide[i, j] == 1, QUERIES, KEYS)
    assert max(leaf.untyped_storage().nbytes() for leaf in pytree.tree_leaves(mask)) == 8 * KEYS
    assert torch.equal(mask.to_dense()[0, 0], wide[:QUERIES] == 1)


def test_blocks_refers_to_its_tensors():
    indices = LISTS.clone()
    mask = masks.blocks(indices, 64)
    indices[0, 0, 2, 0] = 1
    assert torch.equal(mask.to_dense(QUERIES, KEYS), dense_lists(indices, (64, 64)))


def test_a_million_tokens_take_a_byte_for_each_block():
    length = 1 << 20
    with profile(profile_memory=True) as profiled:
        mask = masks.from_function(lambda b, h, i, j: (i >= j) & (i - j < 1500), length, block_size=512)
    (classes,) = pytree.tree_leaves(mask)
    assert max(event.cpu_memory_usage for event in profiled.events()) == classes.nbytes == 2048**2
    behind = torch.arange(2048)[:, None] - torch.arange(2048)
    assert torch.equal(classes[0, 0], ((behind >= 0) & (behind <= 3)).byte() + (behind == 1))


@each_kind
def test_block_mask_and_mask_mod_both_apply(kind):
    (mask, visible), keep = KINDS[kind](), torch.arange(KEYS) % 7 > 1

    def function(b, h, i, j):
        return keep[j] & (j + 3 * b >= 0.25 * i) | (h == 1)

    expected = attend(mask=visible & dense(function, 2, 2))
    torch.testing.assert_close(attend(block_mask=mask, mask_mod=function), expected)


def test_mask_mod_may_read_what_the_block_mask_was_not_made_for():
    def function(b, h, i, j):
        return j % 3 != b + h

    actual = attend(block_mask=masks.from_function(causal, QUERIES, KEYS), mask_mod=function)
    torch.testing.assert_close(actual, attend(mask=dense(causal) & dense(function, 2, 2)))


@pytest.mark.parametrize("mask_mod", [None, lambda b, h, i, j: j >= 0])
def test_packed_sequences_take_any_lengths_that_cover_them(mask_mod):
    case = CPU.packed([70, 0, 150], [90, 3, 200])
    mask = masks.from_function(causal, QUERIES, KEYS)
    actual = foveal.attention(*case.inputs, block_mask=mask, mask_mod=mask_mod, **case.options)
    expected = foveal.attention(*case.inputs, causal=True, align="top_left", **case.options)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": LISTS.tolist()}, TypeError, "indices must be an int32 or int64 tensor, not list"),
        (
            {"indices": LISTS.float()},
            TypeError,
            "indices must be an int32 or int64 tensor, not torch.float32",
        ),
        ({"indices": LISTS[0]}, ValueError, r"indices must be \[batch, heads, query blocks, n\]"),
        ({"counts": LISTS}, ValueError, r"counts must be \[1, 1, 4\], like indices"),
        ({"counts": LISTS[..., 0] > 0}, TypeError, "counts must be an int32 or int64 tensor"),
        ({"block_size": 96}, ValueError, "block_size must be in multiples of 64, or have 1 query, not 96"),
        ({"block_size": 1}, ValueError, "block_size must be in multiples of 64"),
        ({"block_size": (2, 64)}, ValueError, "block_size must be in multiples of 64"),
        ({"block_size": 0}, ValueError, "block_size must be at least 1"),
        ({"block_size": 64.0}, TypeError, "block_size must be an int"),
        ({"block_size": (64, 64, 64)}, ValueError, r"block_size must be an int or \(queries, keys\)"),
    ],
)
def test_bad_arguments_of_blocks(changes, error, message):
    with pytest.raises(error, match=message):
        masks.blocks(**{"indices": LISTS, "block_size": 64} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask_mod": None}, TypeError, "mask_mod has type NoneType; it must be a function"),
        ({"mask_mod": lambda b, h, i, j: i > j or j == 0}, TypeError, "it branches on a traced value"),
        ({"query_length": -1}, ValueError, "query_length must be at least 0"),
        ({"key_length": 2.0}, TypeError, "key_length must be an int"),
        ({"query_length": 2**31, "key_length": 1}, ValueError, "a length of 2147483648"),
        ({"batch": None}, TypeError, "batch must be an int"),
        ({"heads": -2}, ValueError, "heads must be at least 0"),
        ({"block_size": (1, 64)}, ValueError, r"block_size must be in multiples of 64, not \(1, 64\)"),
    ],
)
def test_bad_arguments_of_from_function(changes, error, message):
    with pytest.raises(error, match=message):
        masks.from_function(**{"mask_mod": causal, "query_length": 9} | changes)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch": 1}, "batch must be less than 1"),
        ({"head": -1}, "head must be at least 0"),
        ({"size": 0}, "size must be at least 1"),
        ({"key_length": -1}, "key_length must be at least 0"),
        ({"query_length": 10}, "made for 9 queries"),
    ],
)
def test_bad_arguments_of_picture(keywords, message):
    with pytest.raises(ValueError, match=message):
        masks.from_function(causal, 9).picture(**keywords)


@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: masks.from_function(causal, 199, KEYS), "made for 199 queries, but the call has 200"),
        (lambda: masks.from_function(causal, QUERIES), "made for 200 keys, but the call has 300"),
        (lambda: masks.blocks(LISTS, 128), "has 4 blocks of 128 queries, but 200 queries make 2"),
        (lambda: masks.blocks(LISTS.expand(3, 1, 4, 3), 64), r"has shape \[3, 1, 4, 3\], but must"),
        (lambda: masks.blocks(LISTS.expand(1, 3, 4, 3), 64), r"has shape \[1, 3, 4, 3\], but must"),
        (lambda: masks.blocks(torch.zeros(1, 4, QUERIES, 1).int(), (1, 64)), "one list for each key head"),
    ],
)
def test_a_mask_that_does_not_fit_the_call(build, message, mask_mod):
    with pytest.raises(ValueError, match=f"block_mask .*{message}"):
        attend(heads=(4, 2), block_mask=build(), mask_mod=mask_mod)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"heads": 4}, "reads b, and was classified for 1 sequences, but the call has 2"),
        ({"batch": 2}, "reads h, and was classified for 1 heads, but the call has 4"),
        ({"batch": 2, "heads": 2}, "reads h, and was classified for 2 heads, but the call has 4"),
    ],
)
def test_a_function_must_be_classified_for_what_it_reads(sizes, message):
    with pytest.raises(ValueError, match=message):
        attend(heads=(4, 2), block_mask=masks.from_function(by_document, QUERIES, KEYS, **sizes))


@pytest.mark.parametrize("mask_mod", [None, causal])
def test_block_mask_must_be_a_block_mask(mask_mod):
    with pytest.raises(
        TypeError, match=r"block_mask has type torch.Tensor; it must be a foveal.masks.BlockMask"
    ):
        attend(block_mask=LISTS, mask_mod=mask_mod)


def test_entries_past_a_count_do_not_widen_the_default_length():
    indices = torch.tensor([[[[1, 9], [0, 7]]]])
    mask = masks.blocks(indices, 64, counts=torch.ones(1, 1, 2, dtype=torch.int32))
    assert mask.to_dense().shape == (1, 1, 128, 128)
    assert mask.density() == 0.5
