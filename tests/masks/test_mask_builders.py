"""Each builder against a dense mask written from its definition, one (query, key) pair at a time."""

import dataclasses
import doctest
import io
import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree

import foveal
from foveal import masks
from foveal.masks import ColumnMask

LENGTH = 23
seeded = pytest.mark.parametrize("seed", range(8))
both_ways = pytest.mark.parametrize("causal", [False, True])
both_alignments = pytest.mark.parametrize("align", ["top_left", "bottom_right"])
any_window = pytest.mark.parametrize("window", [(0, 0), (3, 1), (None, 2), (2, None), (2**70, 2**70)])


def assert_shows(mask, sees, *, batch=1, queries=LENGTH, keys=LENGTH):
    expected = [[[bool(sees(b, i, j)) for j in range(keys)] for i in range(queries)] for b in range(batch)]
    assert mask.to_dense(queries)[:, 0].tolist() == expected


def in_window(window, i, j):
    left, right = window
    return (left is None or i - j <= left) and (right is None or j - i <= right)


def draw_lengths(rng, total=LENGTH):
    cuts = sorted(rng.choices(range(total + 1), k=rng.randrange(5)))
    return [end - start for start, end in itertools.pairwise([0, *cuts, total])]


def repeat(values, lengths):
    return [value for value, length in zip(values, lengths, strict=False) for _ in range(length)]


def draw_documents(rng, batch=3):
    """Rows of ids below 5, in runs but in no order."""
    return [repeat(rng.sample(range(5), 5), draw_lengths(rng)) for _ in range(batch)]


def draw_parts(rng, document_ids):
    """0 may come back, and other ids only in another document."""
    return [
        part
        for _, tokens in itertools.groupby(document_ids)
        for part in repeat(rng.sample([0, 0, 1, 2, 3], 5), draw_lengths(rng, len(list(tokens))))
    ]


def offset(ids, token):
    return token - ids.index(ids[token])


@seeded
@both_ways
def test_documents_from_each_form(seed, causal):
    rng = random.Random(seed)
    lengths = [draw_lengths(rng) for _ in range(3)]
    ids = [repeat(rng.sample(range(-9, 9), 5), row) for row in lengths]
    positions = [[p for length in row for p in range(length)] for row in lengths]
    for form in {"lengths": lengths}, {"ids": ids}, {"position_ids": torch.tensor(positions).int()}:
        mask = masks.documents(**form, causal=causal)
        assert mask.causal == causal
        assert_shows(mask, lambda b, i, j: ids[b][i] == ids[b][j] and (j <= i or not causal), batch=3)


def test_tokens_left_over_form_one_more_document():
    assert masks.ids_from_lengths([[2, 0, 1], [1]], 4).tolist() == [[0, 0, 2, -1], [0, -1, -1, -1]]
    assert masks.ids_from_lengths(torch.tensor([[1, 1], [1, 2]])).tolist() == [[0, 1, -1], [0, 1, 1]]
    mask = masks.documents(lengths=[2], length=5, causal=False)
    assert_shows(mask, lambda _, i, j: (i < 2) == (j < 2), queries=5, keys=5)


def test_any_break_in_positions_starts_a_document():
    assert masks.ids_from_positions([7, 8, 0, 0, 1, 5, 6]).tolist() == [[0, 0, 1, 2, 2, 3, 3]]


@both_ways
def test_ids_are_refused_or_else_right(causal):
    for ids in itertools.product(range(3), repeat=5):
        if len(list(itertools.groupby(ids))) > len(set(ids)):
            with pytest.raises(ValueError, match="equal ids must be next to each other"):
                masks.documents(ids=ids, causal=causal)
        else:
            mask = masks.documents(ids=ids, causal=causal)
            assert_shows(
                mask, lambda _, i, j, d=ids: d[i] == d[j] and (j <= i or not causal), queries=5, keys=5
            )


def test_prefix_lm():
    prefixes = [0, 7, LENGTH, 99]
    mask = masks.prefix_lm(LENGTH, prefix_lengths=prefixes)
    assert_shows(mask, lambda b, i, j: j <= i or j < prefixes[b], batch=4)
    for prefix in 7, torch.tensor(7):
        assert_shows(masks.prefix_lm(LENGTH, prefix_lengths=prefix), lambda _, i, j: j <= i or j < 7)


@seeded
def test_prefix_lm_in_documents(seed):
    rng = random.Random(seed)
    ids = [[value - 1 for value in row] for row in draw_documents(rng)]
    table = [rng.choices(range(6), k=4) for _ in ids]
    for given, prefixes in (table, table), (table[0], [table[0]] * 3), (2, [[2] * 4] * 3):

        def sees(b, i, j, prefixes=prefixes):
            in_prefix = ids[b][j] >= 0 and offset(ids[b], j) < prefixes[b][ids[b][j]]
            return ids[b][i] == ids[b][j] and (j <= i or in_prefix)

        assert_shows(masks.prefix_lm(prefix_lengths=given, document_ids=ids), sees, batch=3)


@seeded
@pytest.mark.parametrize("packed", [False, True])
def test_shared_prompts_and_two_way_spans(seed, packed):
    rng = random.Random(seed)
    ids = draw_documents(rng) if packed else [[0] * LENGTH] * 3
    parts = [draw_parts(rng, row) for row in ids]
    document_ids = torch.tensor(ids) if packed else None
    assert_shows(
        masks.shared_prompt(parts, document_ids=document_ids),
        lambda b, i, j: ids[b][i] == ids[b][j] and j <= i and parts[b][j] in (0, parts[b][i]),
        batch=3,
    )
    assert_shows(
        masks.two_way_spans(parts, document_ids=document_ids),
        lambda b, i, j: ids[b][i] == ids[b][j] and (j <= i or parts[b][i] == parts[b][j] != 0),
        batch=3,
    )


@seeded
def test_each_run_of_true_is_a_span(seed):
    rng = random.Random(seed)
    flags, ids = rng.choices([False, True], k=LENGTH), draw_documents(rng)
    assert_shows(
        masks.two_way_spans(flags, document_ids=ids),
        lambda b, i, j: ids[b][i] == ids[b][j] and (j <= i or all(flags[i : j + 1])),
        batch=3,
    )


@any_window
@pytest.mark.parametrize("queries", [LENGTH, 4])
def test_sink_window(window, queries):
    sinks, ids, skipped = [0, 2, 99], draw_documents(random.Random(0)), LENGTH - queries
    options = {"window": window, "query_length": queries if skipped else None}
    assert_shows(
        masks.sink_window(LENGTH, sink_tokens=sinks, **options),
        lambda b, i, j: j <= i + skipped and (j < sinks[b] or in_window(window, i + skipped, j)),
        batch=3,
        queries=queries,
    )

    def sees(b, query, j):
        i = query + skipped
        return ids[b][i] == ids[b][j] and j <= i and (offset(ids[b], j) < 2 or in_window(window, i, j))

    assert_shows(
        masks.sink_window(sink_tokens=2, document_ids=ids, **options), sees, batch=3, queries=queries
    )


@any_window
def test_global_window(window):
    counts = [0, 3, 99]
    mask = masks.global_window(LENGTH, global_tokens=torch.tensor(counts), window=window)
    assert_shows(mask, lambda b, i, j: min(i, j) < counts[b] or in_window(window, i, j), batch=3)


@both_ways
@pytest.mark.parametrize("size", [1, 5, 2**70])
@pytest.mark.parametrize("queries", [LENGTH, 7])
def test_chunks(causal, size, queries):
    skipped = LENGTH - queries
    options = {"size": size, "causal": causal, "query_length": queries if skipped else None}
    packed = draw_documents(random.Random(1))
    for ids, given in ([[0] * LENGTH], None), (packed, packed):

        def sees(b, query, j, ids=ids):
            i, row = query + skipped, ids[b]
            together = row[i] == row[j] and offset(row, i) // size == offset(row, j) // size
            return together and (j <= i or not causal)

        assert_shows(
            masks.chunks(LENGTH, document_ids=given, **options), sees, batch=len(ids), queries=queries
        )


def lineage(parents, token):
    return [] if token < 0 else [token, *lineage(parents, parents[token])]


def test_every_small_tree():
    for parents in itertools.product(*(range(-1, token) for token in range(6))):
        mask = masks.token_tree(parents)
        assert_shows(mask, lambda _, i, j, p=parents: j in lineage(p, i), queries=6, keys=6)
        depth_first = all(parents[token] in (-1, *lineage(parents, token - 1)) for token in range(6))
        assert (mask.ranks is None) == depth_first


@pytest.mark.parametrize("key_length", [None, 90])
@pytest.mark.parametrize("queries", [70, 9, 1])
def test_the_last_tokens_of_trees_in_any_order(queries, key_length):
    rng = random.Random(0)
    trees = [[rng.randrange(max(token - reach, -1), token) for token in range(70)] for reach in (1, 2, 5, 70)]
    mask = masks.token_tree(trees, cached_tokens=5, key_length=key_length, query_length=queries)

    def sees(b, i, j):
        return j < 5 or j - 5 in lineage(trees[b], 70 - queries + i)

    assert_shows(mask, sees, batch=4, queries=queries, keys=key_length or 75)
    # The chain keeps the kernels' fast test, though it shares a mask with the others.
    assert mask.ranks is None or mask.ranks[0, 0] < 0


def test_deep_trees_after_cached_tokens():
    rng, chain, branching = random.Random(0), list(range(-1, 69)), [-1]
    for token in range(69):
        branching.append(rng.choice(lineage(branching, token)[:3]))
    trees = [chain, branching]
    mask = masks.token_tree(trees, cached_tokens=5)
    assert_shows(mask, lambda b, i, j: j < 5 or j - 5 in lineage(trees[b], i), batch=2, queries=70, keys=75)


@pytest.mark.parametrize("trees", [[[-1, 0, 1, 0]], [[-1, 0, 1, 0], [-1, -1, 1, 1], [-1, 0, 0, 0]]], ids=str)
@pytest.mark.parametrize("cached", [3, [3], [0, 8, 10], torch.tensor([5, 0, 2], dtype=torch.int32)], ids=str)
def test_trees_after_caches_of_different_lengths(trees, cached):
    counts = torch.as_tensor(cached).view(-1).tolist()

    def sees(b, i, j):
        token = j - counts[b % len(counts)]
        return token < 0 or token in lineage(trees[b % len(trees)], i)

    mask = masks.token_tree(trees, cached_tokens=cached, key_length=12)
    assert_shows(mask, sees, batch=max(len(trees), len(counts)), queries=4, keys=12)


FLASHMASK_HIDES = {
    (True, 1): lambda i, r0: i >= r0,
    (True, 2): lambda i, r0, r1: r0 <= i < r1,
    (False, 2): lambda i, r0, r1: i >= r0 or i < r1,
    (False, 4): lambda i, r0, r1, r2, r3: r0 <= i < r1 or r2 <= i < r3,
}


@both_alignments
@pytest.mark.parametrize(("causal", "n"), FLASHMASK_HIDES)
@pytest.mark.parametrize("queries", [9, 30])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_flashmask_encodings(align, causal, n, queries, dtype):
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(-2, queries + 3, (n, 2, 1, LENGTH), generator=generator, dtype=dtype).movedim(
        0, 3
    )
    indices[0, 0, 0, -1] = torch.iinfo(dtype).max
    rows, shift = indices[:, 0].tolist(), LENGTH - queries if align == "bottom_right" else 0
    assert_shows(
        masks.from_flashmask(indices, causal=causal, align=align),
        lambda b, i, j: not (causal and j > i + shift) and not FLASHMASK_HIDES[causal, n](i, *rows[b][j]),
        batch=2,
        queries=queries,
    )


def draw_mask(causal, align, queries):
    generator = torch.Generator().manual_seed(queries)
    return ColumnMask(
        torch.randint(-3, queries + 4, (2, 3, LENGTH, 4), generator=generator).int(), causal, align
    )


@both_ways
@both_alignments
@pytest.mark.parametrize("queries", [1, 9, LENGTH, 40])
def test_density_pictures_and_from_dense_agree_with_to_dense(causal, align, queries):
    mask = draw_mask(causal, align, queries)
    dense = mask.to_dense(queries)
    assert mask.density(queries) == int(dense.sum()) / dense.numel()
    assert torch.equal(masks.from_dense(dense, causal=causal, align=align).to_dense(queries), dense)
    for size, block in (40, 1), (8, 5 if queries == 40 else 3):
        blocks = [rows.split(block, dim=1) for rows in dense[1, 2].split(block)]
        expected = [["#" if x.all() else "+" if x.any() else "." for x in row] for row in blocks]
        picture = mask.picture(queries, batch=1, head=2, size=size)
        assert [line.split() for line in picture.splitlines()] == expected


def test_density_and_pictures_need_no_dense_mask():
    length = 1 << 20
    mask = masks.documents(lengths=[length // 2] * 2, causal=True)
    assert mask.density() == (length // 2 + 1) / (2 * length)
    assert mask.picture(size=2) == "+ .\n. +"


def test_from_dense_takes_every_column_of_two_runs_and_no_other():
    for column in itertools.product([False, True], repeat=7):
        dense = torch.ones(7, 4, dtype=torch.bool)
        dense[:, 2:] = torch.tensor(column)[:, None]
        if sum(not visible for visible, _ in itertools.groupby(column)) <= 2:
            assert torch.equal(masks.from_dense(dense).to_dense(7)[0, 0], dense)
        else:
            with pytest.raises(ValueError, match="column 2 of mask is hidden from more than two runs"):
                masks.from_dense(dense)


def test_from_dense_lets_one_row_serve_every_query():
    padding = torch.tensor([[0, 1, 1, 1, 0, 0], [1, 1, 0, 1, 1, 1]]).bool().view(2, 1, 1, 6)
    assert torch.equal(masks.from_dense(padding).to_dense(9), padding.expand(2, 1, 9, 6))


def test_rows_may_be_tensors_and_counts_numpy_integers():
    for rows in [[3], [2]], [[3, 1], [2]]:
        ids = masks.ids_from_lengths(list(map(torch.tensor, rows)), np.int64(6))
        assert torch.equal(ids, masks.ids_from_lengths(rows, 6))
        for as_row in torch.tensor, np.array:
            assert torch.equal(masks.ids_from_lengths(list(map(as_row, rows))), masks.ids_from_lengths(rows))


def test_a_tree_must_fit_its_keys():
    with pytest.raises(ValueError, match="key_length must cover 4 cached tokens and a tree of 3, not 6"):
        masks.token_tree([-1, 0, 0], cached_tokens=4, key_length=6)


def test_from_dense_names_the_batch_and_head():
    dense = torch.ones(2, 3, 8, 8, dtype=torch.bool).tril()
    dense[1, 2, [4, 6], 1] = False
    with pytest.raises(ValueError, match=r"column 1 of mask \(batch 1, head 2\).*causal=True"):
        masks.from_dense(dense)
    assert torch.equal(masks.from_dense(dense, causal=True).to_dense(), dense)


def examples(device="cpu"):
    """Each builder with its tensor arguments and its other ones, for 64 tokens."""
    lengths = torch.tensor([[21, 30, 13], [40, 0, 19]])
    ids, token = masks.ids_from_lengths(lengths, 64), torch.arange(64)
    parts, counts = token // 9 % 8, torch.tensor([5, 9])
    calls = {
        "lengths": (masks.documents, {"lengths": lengths, "length": 64, "causal": False}),
        "ids": (masks.documents, {"ids": ids, "causal": True}),
        "positions": (masks.documents, {"position_ids": token % 27, "causal": False}),
        "prefix": (masks.prefix_lm, {"length": 64, "prefix_lengths": counts}),
        "prefixes": (masks.prefix_lm, {"prefix_lengths": lengths // 2, "document_ids": ids}),
        "answers": (masks.shared_prompt, {"answer_ids": parts, "document_ids": ids}),
        "spans": (masks.two_way_spans, {"span_ids": parts % 2 == 1, "document_ids": ids}),
        "sinks": (masks.sink_window, {"sink_tokens": counts, "window": (6, 0), "document_ids": ids}),
        "global": (masks.global_window, {"length": 64, "global_tokens": counts, "window": (6, 3)}),
        "chunks": (masks.chunks, {"size": 10, "causal": False, "document_ids": ids}),
        "tree": (masks.token_tree, {"parents": torch.where(token % 20 == 1, 0, token - 1)}),
        "trees": (
            masks.token_tree,
            {
                "parents": torch.where(token % 20 == 1, 0, token - 1),
                "cached_tokens": counts,
                "key_length": 64,
            },
        ),
        "flashmask": (
            masks.from_flashmask,
            {"indices": torch.stack((token + 9, token - 4), 1).int()[None, None], "causal": False},
        ),
        "dense": (masks.from_dense, {"mask": (token[:, None] - token).abs() < 7}),
    }
    return _pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), calls)


EXAMPLES = examples()


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("queries", [0, 1, 13, 64])
def test_query_length_keeps_the_last_rows(name, queries):
    build, arguments = EXAMPLES[name]
    mask, whole = build(**arguments, query_length=queries), build(**arguments).to_dense()
    assert torch.equal(mask.to_dense(queries), whole[:, :, 64 - queries :])
    with pytest.raises(ValueError, match=r"query_length must be at most the number of .*, 64, not 65"):
        build(**arguments, query_length=65)


@pytest.mark.parametrize("name", EXAMPLES)
def test_attention_gives_the_last_tokens_their_own_rows(backend, name):
    build, arguments = EXAMPLES[name]
    zeros = torch.zeros(2, 64, 1, 64, dtype=backend.dtype, device=backend.device)
    identity = torch.eye(64).to(zeros)[:, None].expand_as(zeros)
    mask = build(**arguments, query_length=5).to(backend.device)
    weights = foveal.attention(zeros[:, -5:], zeros, identity, column_mask=mask).transpose(1, 2).cpu()
    assert torch.equal(weights > 0, build(**arguments).to_dense()[:, :, -5:].expand_as(weights))


@pytest.mark.parametrize("name", EXAMPLES)
def test_hidden_tiles_are_hidden_through_one_slot(name):
    build, arguments = EXAMPLES[name]
    mask = build(**arguments)
    dense, seen = mask.to_dense(), 0
    for b, i, j in itertools.product(range(len(dense)), range(0, 64, 4), range(0, 64, 4)):
        if not dense[b, 0, i : i + 4, j : j + 4].any() and not (mask.causal and j > i):
            begins, ends = mask.hidden[b, 0, j : j + 4].view(4, 2, 2).unbind(2)
            assert ((begins <= i) & (ends >= i + 4)).all(0).any(), (b, i, j)
            seen += 1
    assert seen > 0


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "dense"])
def test_builders_read_no_values_from_a_device(name):
    build, arguments = examples("meta")[name]
    mask = build(**arguments)
    assert (mask.hidden.device.type, mask.hidden.shape[2]) == ("meta", 64)


def test_lists_and_ints_follow_the_device():
    ids = torch.zeros(8, dtype=torch.int32, device="meta")
    assert masks.prefix_lm(prefix_lengths=[2], document_ids=ids).hidden.is_meta
    assert masks.shared_prompt(ids, document_ids=[0] * 8).hidden.is_meta
    assert masks.token_tree([-1, 0], cached_tokens=ids, key_length=4).hidden.is_meta
    assert masks.chunks(8, size=2, causal=True, device="meta").hidden.is_meta
    assert masks.chunks(8, size=2, causal=True).to("meta").hidden.is_meta
    with pytest.raises(ValueError, match="sink_tokens must not be negative"):
        masks.sink_window(8, sink_tokens=[-1], window=(1, 0), device="meta")


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXAMPLES)
def test_builders_can_be_captured_in_a_cuda_graph(name):
    build, arguments = examples("cuda")[name]
    expected = build(**EXAMPLES[name][1]).hidden
    assert torch.equal(build(**arguments).hidden.cpu(), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = build(**arguments)
    graph.replay()
    assert torch.equal(mask.hidden.cpu(), expected)


@pytest.mark.parametrize("name", EXAMPLES)
def test_builders_trace_into_one_graph(name):
    build, arguments = EXAMPLES[name]
    torch.compiler.reset()
    mask, expected = (
        torch.compile(build, fullgraph=True, backend="aot_eager")(**arguments),
        build(**arguments),
    )
    assert torch.equal(mask.hidden, expected.hidden)
    if expected.ranks is None and mask.ranks is not None:
        # A traced builder cannot know that a tree is depth first, so its ranks say so.
        assert (mask.ranks < 0).all()
        mask = dataclasses.replace(mask, ranks=None)
    assert _pytree.tree_structure(mask) == _pytree.tree_structure(expected)


def test_lists_trace_too():
    def build():
        return masks.documents(lengths=[[2, 3], [4]], causal=True).to_dense()

    assert torch.equal(torch.compile(build, fullgraph=True, backend="eager")(), build())


def test_a_compiled_builder_still_refuses():
    torch.compiler.reset()
    build = torch.compile(masks.documents, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="equal ids must be next to each other"):
        build(ids=torch.tensor([0, 1, 0]), causal=True)


def test_a_mask_is_a_pytree():
    mask = draw_mask(True, "bottom_right", 5)
    (leaf,), spec = _pytree.tree_flatten(mask)
    assert leaf is mask.hidden
    assert _pytree.treespec_loads(_pytree.treespec_dumps(spec)) == spec
    mapped = _pytree.tree_map(lambda x: x.shape, mask)
    assert (mapped.hidden, mapped.causal, mapped.align) == (leaf.shape, True, "bottom_right")


def test_ranks_move_with_their_mask():
    mask = masks.token_tree([-1, 0, 0, 1])
    assert mask.ranks.tolist() == [[0, 1, 3, 2]]
    assert mask.to("meta").ranks.is_meta
    assert torch.equal(_pytree.tree_map(torch.clone, mask).to_dense(), mask.to_dense())


def test_empty_masks():
    for mask in (
        masks.documents(lengths=[], causal=True),
        masks.documents(ids=[], causal=False),
        masks.shared_prompt([]),
        masks.token_tree([]),
        masks.from_dense(torch.ones(0, 0, dtype=torch.bool)),
    ):
        assert (mask.to_dense().shape, mask.density(), mask.picture()) == ((1, 1, 0, 0), 0, "")


INDICES = torch.zeros(1, 1, 3, 4, dtype=torch.int32)
REFUSALS = [
    (
        lambda: ColumnMask(INDICES.float()),
        TypeError,
        "hidden must be an int32 or int64 tensor, not torch.float32",
    ),
    (lambda: ColumnMask(INDICES[0]), ValueError, "hidden must be [batch, heads, keys, 4], not [1, 3, 4]"),
    (lambda: ColumnMask(INDICES, 1), TypeError, "causal must be True or False, not 1"),
    (lambda: ColumnMask(INDICES, align="top"), ValueError, "or 'bottom_right', not 'top'"),
    (lambda: ColumnMask(INDICES, query_length="all"), ValueError, "an int, 'square' or None, not 'all'"),
    (lambda: ColumnMask(INDICES, query_length=1.0), TypeError, "query_length must be an int, not float"),
    (lambda: ColumnMask(INDICES).density(-1), ValueError, "query_length must be at least 0, not -1"),
    (lambda: ColumnMask(INDICES).picture(head=1), ValueError, "head must be less than 1"),
    (lambda: masks.from_flashmask(INDICES, causal=True), ValueError, "1 or 2], not [1, 1, 3, 4]"),
    (lambda: masks.from_flashmask(INDICES[..., :1], causal=False), ValueError, "2 or 4], not [1, 1, 3, 1]"),
    (lambda: masks.from_flashmask(INDICES.float(), causal=False), TypeError, "not torch.float32"),
    (lambda: masks.documents(causal=True), TypeError, "exactly one of"),
    (lambda: masks.documents(lengths=[1], ids=[1], causal=True), TypeError, "exactly one of"),
    (lambda: masks.documents(lengths=[2, -1], causal=True), ValueError, "negative; found -1 at index 1"),
    (lambda: masks.documents(lengths=[2, 3], length=4, causal=True), ValueError, "exceed length; found 5"),
    (lambda: masks.documents(lengths=[1.5], causal=True), TypeError, "lengths must hold integers"),
    (lambda: masks.documents(lengths=["1"], causal=True), TypeError, "lengths must be a list of numbers"),
    (lambda: masks.documents(lengths=3, causal=True), TypeError, "a tensor or a list, not int"),
    (lambda: masks.documents(ids=[[0], [0, 1]], causal=True), ValueError, "rows of ids must be equally long"),
    (lambda: masks.documents(ids=INDICES, causal=True), ValueError, "ids must be [n] or [batch, n]"),
    (lambda: masks.documents(ids=[0], length=2, causal=True), ValueError, "tokens in a row, 1, not 2"),
    (lambda: masks.documents(ids=[[0] * 3, [4, 1, 4]], causal=True), ValueError, "4 at index 2 of row 1"),
    (lambda: masks.prefix_lm(prefix_lengths=1), TypeError, "give length or document_ids"),
    (lambda: masks.prefix_lm(4, prefix_lengths=[[1]]), ValueError, "must be an int or [batch]"),
    (lambda: masks.prefix_lm(prefix_lengths=[1], document_ids=[0, 1]), ValueError, "found 1 at index 1"),
    (lambda: masks.shared_prompt([0, 1, 2, 1]), ValueError, "next to each other; found 1 at index 3"),
    (lambda: masks.shared_prompt([0, 1], document_ids=[0]), ValueError, "1 tokens in a row; it must have 2"),
    (lambda: masks.shared_prompt([[0]] * 2, document_ids=[[0]] * 3), ValueError, "batch size 2 and"),
    (lambda: masks.two_way_spans([1, 0, 1]), ValueError, "equal span_ids other than 0"),
    (lambda: masks.two_way_spans([-1, 0, 0]), ValueError, "span_ids must be 0 outside spans"),
    (lambda: masks.sink_window(4, sink_tokens=1, window=2), TypeError, "window must be (left, right)"),
    (lambda: masks.sink_window(4, sink_tokens=1, window=(-1, 0)), ValueError, "left side must be at least 0"),
    (lambda: masks.global_window(4, global_tokens=1.0, window=(1, 1)), TypeError, "an int, not float"),
    (lambda: masks.chunks(4, size=0, causal=True), ValueError, "size must be at least 1, not 0"),
    (lambda: masks.chunks(4, size=2, causal=True, query_length=5), ValueError, "keys, 4, not 5"),
    (lambda: masks.token_tree([-1, 1]), ValueError, "an earlier index; found 1 at index 1"),
    (lambda: masks.token_tree([-2]), ValueError, "an earlier index; found -2 at index 0"),
    (lambda: masks.token_tree([-1], cached_tokens=[3, 4]), ValueError, "key_length is needed unless"),
    (lambda: masks.token_tree([-1], key_length=-1), ValueError, "key_length must be at least 0, not -1"),
    (lambda: masks.token_tree([-1], cached_tokens=[-3], key_length=4), ValueError, "must not be negative"),
    (lambda: masks.token_tree([[-1]] * 3, cached_tokens=[1, 2], key_length=4), ValueError, "2 and parents 3"),
    (lambda: masks.from_dense(torch.zeros(2, 2)), TypeError, "mask must hold bools"),
    (lambda: masks.from_dense([True]), ValueError, "queries, keys], not [1]"),
    (
        lambda: masks.from_dense([[True] * 2] * 2, causal=True),
        ValueError,
        "column 1 of mask is visible above",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_refusals(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize("name", EXAMPLES)
def test_attention_applies_what_to_dense_shows(name):
    build, arguments = EXAMPLES[name]
    mask = build(**arguments)
    zeros, identity = torch.zeros(2, 64, 1, 64), torch.eye(64)[:, None].expand(2, 64, 1, 64)
    weights = foveal.attention(zeros, zeros, identity, column_mask=mask).transpose(1, 2)
    assert torch.equal(weights > 0, mask.to_dense().expand_as(weights))


def test_one_global_window_serves_sequences_packed_by_offsets():
    starts, zeros = torch.tensor([0, 9, 14]), torch.zeros(14, 1, 14)
    mask = masks.global_window(9, global_tokens=1, window=(1, 1))
    weights = foveal.attention(
        zeros, zeros, torch.eye(14)[:, None], cu_seqlens_q=starts, cu_seqlens_k=starts, column_mask=mask
    )
    dense = mask.to_dense()[0, 0]
    assert torch.equal(weights[:, 0] > 0, torch.block_diag(dense, dense[:5, :5]))


def test_the_page_shows_what_the_code_prints():
    page = (Path(__file__).parents[2] / "docs" / "masks.md").read_text()
    examples = doctest.DocTestParser().get_doctest(page.replace("```", "\n"), {}, "masks.md", None, 0)
    report = io.StringIO()
    assert doctest.DocTestRunner().run(examples, out=report.write).failed == 0, report.getvalue()
    shown = "".join(example.source for example in examples.examples)
    # Only builders make a BlockMask.
    assert [name for name in masks.__all__ if f"masks.{name}(" not in shown] == ["BlockMask"]
