"""foveal.compat.flex against PyTorch's FlexAttention."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as theirs

import foveal
from foveal.compat import flex
from support.accuracy import Expected
from support.cases import differentiate

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without torch.compile", "ignore:return_lse is deprecated"
)

BATCH, HEADS, LENGTH = 2, 2, 256
LISTS = "kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def gym():
    return pytest.importorskip("attn_gym")


def inputs(queries=LENGTH, keys=LENGTH, heads=(HEADS, HEADS), batches=(BATCH, BATCH)):
    shapes = (batches[0], heads[0], queries), *[(batches[1], heads[1], keys)] * 2
    return [torch.randn(*shape, 16, requires_grad=True) for shape in shapes]


def eager_flex(q, k, v, score_mod=None, block_mask=None, scale=None, enable_gqa=False):
    """PyTorch's own unfused implementation. Its public entry refuses gradients on the CPU, and is slow."""
    from torch._higher_order_ops.flex_attention import math_attention

    assert enable_gqa or q.shape[1] == k.shape[1]
    mask = theirs._create_empty_block_mask(q, k) if block_mask is None else block_mask
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out, lse, largest = math_attention(q, k, v, score_mod or theirs._identity, mask.as_tuple(), scale, {})
    return out, lse * math.log(2), largest * math.log(2)


def assert_same(actual, expected, learned):
    """Tuples of results, and their gradients."""
    torch.testing.assert_close(actual, expected)
    weights = [torch.randn(x.shape) for x in actual]
    actual, expected = (
        torch.autograd.grad(x, learned, weights, retain_graph=True) for x in (actual, expected)
    )
    for ours, reference in zip(actual, expected, strict=True):
        # A gradient is a sum of terms of its largest entry's size, each rounded to float32.
        torch.testing.assert_close(ours, reference, rtol=0, atol=1e-5 * reference.abs().max().item())


def check(tensors, learned=(), **options):
    out = flex.flex_attention(*tensors, **options)
    assert_same((out,), eager_flex(*tensors, **options)[:1], [*tensors, *learned])


def assert_same_lists(ours, reference):
    assert (ours.seq_lengths, ours.BLOCK_SIZE) == (reference.seq_lengths, reference.BLOCK_SIZE)
    assert ours.mask_mod is reference.mask_mod
    for name in *LISTS, *[f"full_{name}" for name in LISTS]:
        torch.testing.assert_close(getattr(ours, name), getattr(reference, name), msg=name)


def causal(b, h, i, j):
    return i >= j


def striped(b, h, i, j):
    return (j // 64 % 3 != h) & (j <= i + 100 * b)


def softcap(score, b, h, i, j):
    return 3 * torch.tanh(score / 3) + (h + b) * (j - i) / 256


OFFSETS = torch.tensor([0, 70, 71, 200, 256])
TILES = torch.rand(BATCH, HEADS, 4, 4, generator=torch.Generator().manual_seed(0)).argsort()[..., :2]
TILE_SIZES = torch.tensor([64, 9, 64, 40])

# Each generator's arguments.
GYM_MASKS = {
    "batchify_mask_mod": lambda masks: (masks.causal_mask, 100),
    "generate_block_diffusion_mask": lambda masks: (128, 16),
    "generate_dilated_sliding_window": lambda masks: (40, 3),
    "generate_doc_mask_mod": lambda masks: (masks.generate_prefix_lm_mask(9), OFFSETS),
    "generate_packed_causal_doc_mask_mod": lambda masks: (OFFSETS,),
    "generate_vision_cross_attention_mask_mod": lambda masks: (torch.tensor([[5, 140], [100, 250]]), 128),
    "generate_global_sliding_window": lambda masks: (20, torch.arange(LENGTH) % 200 == 7),
    "generate_jetspec_training_mask_mod": lambda masks: (70, 24),
    "generate_jetspec_tree_causal_mask_mod": lambda masks: (
        30,
        masks.build_tree_ancestor_matrix([-1, *[node // 3 for node in range(LENGTH - 1)]], "cpu"),
    ),
    "generate_natten": lambda masks: (16, 16, 5, 3),
    "generate_tiled_natten": lambda masks: (16, 16, 5, 3, 4, 8),
    "generate_morton_natten": lambda masks: (16, 16, 5, 3),
    "generate_prefix_lm_mask": lambda masks: (90,),
    "generate_shared_prefix_mask_mod": lambda masks: (OFFSETS, torch.tensor([0, 0, 2, 0])),
    "generate_sliding_window": lambda masks: (150,),
    "generate_sta_mask_mod_2d": lambda masks: ((12, 20), (8, 12), (4, 4), 9),
    "generate_sta_mask_mod_3d": lambda masks: ((6, 4, 10), (2, 4, 6), (2, 2, 2), 9),
    "generate_spatial_head_mask_mod": lambda masks: (16, 6, 40, 2, True, 32),
    "generate_temporal_head_mask_mod": lambda masks: (16, 6, 40, 2),
    "generate_vsa_mask_mod": lambda masks: (TILES, 64, TILE_SIZES),
}


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def indices(count, *shape):
    return torch.randint(count, (BATCH, LENGTH, LENGTH, *shape), dtype=torch.int32)


GYM_SCORES = {
    "generate_activation_score_mod": lambda: (F.gelu,),
    "generate_activation_score_mod-relu": lambda: (F.relu, 0.5),
    "generate_alibi_bias": lambda: (HEADS,),
    "generate_graphormer_spatial_bias": lambda: (learned(HEADS, 6), indices(6)),
    "generate_graphormer_edge_bias": lambda: (learned(HEADS, 3, 5), indices(5, 3), indices(4)),
    "generate_mla_rope_score_mod": lambda: (
        # PyTorch has no gradient for a row.
        *(torch.randn(BATCH, heads, LENGTH, 8) for heads in (HEADS, 1)),
        HEADS,
        0.25,
    ),
    "generate_sandwich_bias": lambda: (HEADS, LENGTH, 16),
    "generate_tanh_softcap": lambda: (2,),
    "generate_tanh_softcap-approximate": lambda: (2, True),
}


def test_all_of_attention_gym_is_covered(gym):
    generators = {name for module in (gym.masks, gym.mods) for name in dir(module) if "generate_" in name}
    assert generators <= {*GYM_MASKS, *GYM_SCORES}


@pytest.mark.parametrize("name", GYM_MASKS)
def test_attention_gyms_masks(gym, name):
    function = getattr(gym.masks, name)(*GYM_MASKS[name](gym.masks))
    arguments = function, BATCH, HEADS, LENGTH, LENGTH, "cpu", 64
    mask = flex.create_block_mask(*arguments)
    assert_same_lists(mask, theirs.create_block_mask(*arguments))
    check(inputs(), block_mask=mask)


@pytest.mark.parametrize("name", GYM_SCORES)
def test_attention_gyms_score_functions(gym, name):
    arguments = GYM_SCORES[name]()
    # That registration only serves Inductor, and would load all of it.
    with mock.patch.object(gym.mods.softcapping, "_register_tanh_approx_lowering"):
        function = getattr(gym.mods, name.partition("-")[0])(*arguments)
    tables = [x for x in arguments if getattr(x, "requires_grad", False)]
    check(inputs(), tables, score_mod=function)


def test_attention_gyms_rotary_rows_learn_as_more_channels_would(gym):
    q, k, v = inputs(70, 90, heads=(HEADS, 1))
    rotary = learned(BATCH, HEADS, 70, 8), learned(BATCH, 1, 90, 8)
    function = gym.mods.generate_mla_rope_score_mod(*rotary, HEADS, 0.25)
    out = flex.flex_attention(q, k, v, function, scale=0.25, enable_gqa=True)
    wide = torch.cat([q, rotary[0]], -1), torch.cat([k, rotary[1]], -1)
    assert_same((out,), eager_flex(*wide, v, scale=0.25, enable_gqa=True)[:1], [q, k, v, *rotary])


@pytest.mark.parametrize("full", [False, True])
def test_attention_gyms_ready_causal_lists(gym, full):
    mask = gym.masks.causal.create_causal_block_mask_fast(None, None, 200, 300, "cpu", 64, full)
    check(inputs(200, 300), block_mask=mask)


@pytest.mark.parametrize("sizes", [None, TILE_SIZES])
@pytest.mark.parametrize("key_block", [None, 32])
def test_attention_gyms_ready_video_lists(gym, sizes, key_block):
    if key_block is None:
        mask = gym.masks.create_vsa_block_mask(TILES, 64, 4, sizes)
    else:
        mask = gym.masks.create_vsa_flash_block_mask(TILES, 64, 4, key_block, sizes)
    function = gym.masks.generate_vsa_mask_mod(TILES, 64, sizes)
    check_dense(inputs(), mask, theirs.create_mask(function, BATCH, HEADS, LENGTH, LENGTH, "cpu"))


def test_results_are_those_of_the_public_function():
    q, k, v = (x.detach() for x in inputs(70, 90, heads=(4, 2)))
    options = {"block_mask": flex.create_block_mask(striped, BATCH, 4, 70, 90, "cpu"), "enable_gqa": True}
    for query in q, q.transpose(1, 2).contiguous().transpose(1, 2):
        for returns in {}, {"return_lse": True}, {"return_aux": flex.AuxRequest(lse=True)}:
            actual, expected = (
                module.flex_attention(query, k, v, softcap, **options, **returns) for module in (flex, theirs)
            )
            if "return_aux" in returns:
                assert actual[1].max_scores is expected[1].max_scores is None
                actual, expected = (actual[0], actual[1].lse), (expected[0], expected[1].lse)
            torch.testing.assert_close(actual, expected)
        assert actual[0].stride() == expected[0].stride()


@pytest.mark.parametrize("lse", [False, True])
@pytest.mark.parametrize("max_scores", [False, True])
def test_return_aux(lse, max_scores):
    tensors, mask = inputs(), flex.create_block_mask(causal, None, None, LENGTH, LENGTH, "cpu")
    out, aux = flex.flex_attention(*tensors, softcap, mask, return_aux=flex.AuxRequest(lse, max_scores))
    expected = eager_flex(*tensors, softcap, mask)
    assert (aux.lse is not None, aux.max_scores is not None) == (lse, max_scores)
    assert_same((out, aux.lse)[: 1 + lse], expected[: 1 + lse], tensors)
    if max_scores:
        torch.testing.assert_close(aux.max_scores, expected[2])


@pytest.mark.parametrize(
    "shapes", [{"heads": (6, 2)}, {"batches": (2, 1)}, {"heads": (4, 1), "batches": (2, 1)}], ids=str
)
def test_gqa_and_a_broadcast_batch(shapes):
    tensors = inputs(130, 200, **shapes)
    mask = flex.create_block_mask(striped, BATCH, tensors[0].shape[1], 130, 200, "cpu", 64)
    check(tensors, score_mod=softcap, block_mask=mask, scale=0.4, enable_gqa=True)


@pytest.mark.parametrize("size", [64, 128, (64, 192), 48, (1, 64)], ids=str)
@pytest.mark.parametrize("lengths", [(256, 384), (200, 300), (1, 130)], ids=str)
def test_create_block_mask_gives_pytorchs_lists(size, lengths):
    for arguments in (
        (striped, 2, 3, *lengths, "cpu", size),
        (flex.noop_mask, None, None, *lengths, "cpu", size),
    ):
        mask = flex.create_block_mask(*arguments)
        assert_same_lists(mask, theirs.create_block_mask(*arguments))
        check(inputs(*lengths, heads=(3, 3)), block_mask=mask)


def test_and_masks_and_or_masks():
    function = flex.or_masks(flex.and_masks(causal, striped), lambda b, h, i, j: j == 3, flex.or_masks())
    check(inputs(), block_mask=flex.create_block_mask(function, BATCH, HEADS, LENGTH, LENGTH, "cpu"))


def check_dense(tensors, mask, visible):
    """Unfused FlexAttention ignores a mask's lists, so it gets them as a function."""
    visible = visible.expand(*tensors[0].shape[:3], -1)
    lengths = visible.shape[2:]
    whole = theirs.create_block_mask(lambda b, h, i, j: visible[b, h, i, j], 1, 1, *lengths, "cpu")
    out = flex.flex_attention(*tensors, block_mask=mask)
    assert_same((out,), eager_flex(*tensors, block_mask=whole)[:1], tensors)


def checkered(b, h, i, j):
    return (i + j) % 2 == 0


def hand_built(planes, sides, full, function, lengths=(200, 300), device="cpu"):
    """A mask of random blocks, and what compiled FlexAttention makes of it."""
    blocks = [-(-length // side) for length, side in zip(lengths, sides, strict=True)]
    kinds = torch.randint(3 if full else 2, (*planes, *blocks))
    lists = []
    for kind in (1, 2)[: 1 + full]:
        # In any order, and followed by blocks that are not in use.
        order = ((kinds == kind) + torch.rand(kinds.shape)).argsort(descending=True)
        lists += [(kinds == kind).sum(-1).int().to(device), order.int().to(device)]
    mask = flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=sides, mask_mod=function, seq_lengths=lengths)
    i, j = torch.arange(lengths[0])[:, None], torch.arange(lengths[1])
    kinds = kinds[..., i // sides[0], j // sides[1]]
    return mask, (kinds == 2) | (kinds == 1) & (True if function is None else function(0, 0, i, j))


@pytest.mark.parametrize("function", [None, checkered])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("planes", "sides"),
    [((2, 2), (64, 64)), ((1, 2), (128, 64)), ((), (64, 128)), ((2, 1), (48, 20)), ((), (1, 64))],
    ids=str,
)
def test_hand_built_masks(planes, sides, full, function):
    check_dense(inputs(200, 300), *hand_built(planes, sides, full, function))


def test_a_hand_built_mask_on_each_back_end(backend):
    mask, visible = hand_built((2, 2), (128, 128), True, checkered, device=backend.device)
    case = backend.case((2, 200), (2, 300), lse_gradient=True, mask=visible.to(backend.device))

    def attend(*tensors, **_options):
        out, lse = flex.flex_attention(*(x.transpose(1, 2) for x in tensors), None, mask, return_lse=True)
        return out.transpose(1, 2), lse

    Expected(case).check(differentiate(case, attend))


def test_create_block_mask_on_each_back_end(backend):
    arguments = causal, None, None, 300, 500, backend.device
    assert_same_lists(flex.create_block_mask(*arguments), theirs.create_block_mask(*arguments))


@pytest.mark.parametrize("sides", [(64, 64), (48, 48)], ids=str)
def test_sequences_and_heads_are_taken_modulo_the_masks(sides):
    mask, visible = hand_built((3, 2), sides, True, checkered)
    check_dense(inputs(200, 300, heads=(4, 4)), mask, visible[:2].repeat(1, 2, 1, 1))


@pytest.mark.parametrize("size", [64, 48])
def test_a_sliced_mask(size):
    tensors, whole = inputs(size, 384), flex.create_block_mask(striped, BATCH, HEADS, 384, 384, "cpu", size)
    mask = whole[:, :, 2]
    mask.seq_lengths = 384, 384
    with pytest.raises(ValueError, match="made for 384 queries and 384 keys"):
        flex.flex_attention(*tensors, block_mask=mask)
    with pytest.raises(ValueError, match=f"block_mask has 1 blocks of {size} queries, but 384 queries make"):
        flex.flex_attention(*inputs(384, 384), block_mask=mask)
    mask.seq_lengths = size, 384
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex.flex_attention(*tensors, block_mask=mask)
    mask.mask_mod = lambda b, h, i, j: striped(b, h, i + 2 * size, j)
    visible = theirs.create_mask(striped, BATCH, HEADS, 384, 384, "cpu")
    check_dense(tensors, mask, visible[:, :, 2 * size : 3 * size])


def test_foveals_own_block_mask():
    mask = foveal.masks.from_function(striped, LENGTH, batch=BATCH, heads=HEADS)
    check_dense(inputs(), mask, theirs.create_mask(striped, BATCH, HEADS, LENGTH, LENGTH, "cpu"))


def test_a_mask_of_one_endless_block_serves_any_length():
    tensors = inputs(70, 90)
    mask = theirs._create_empty_block_mask(*tensors[:2])
    check(tensors, block_mask=mask)
    mask.mask_mod = causal
    check(tensors, block_mask=mask)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": None}, TypeError, "query has type NoneType"),
        ({"key": torch.ones(2, 9, 16)}, ValueError, r"key has shape \[2, 9, 16\]; it must be \[B, H, S, D\]"),
        ({"query": torch.ones(2, 4, 9, 16)}, ValueError, "4 heads and key 2; pass enable_gqa=True"),
        ({"query": torch.ones(2, 3, 9, 16), "enable_gqa": True}, ValueError, "heads"),
        ({"query": torch.ones(3, 2, 9, 16)}, ValueError, "must have shape"),
        ({"return_lse": True, "return_aux": flex.AuxRequest()}, ValueError, "both given"),
        ({"block_mask": causal}, TypeError, "block_mask has type function; make one with create_block_mask"),
        ({"score_mod": causal}, TypeError, "score_mod cannot be traced: .*takes 4 positional arguments"),
    ],
)
def test_bad_arguments_of_flex_attention(changes, error, message):
    with pytest.raises(error, match=message):
        flex.flex_attention(**dict(zip(("query", "key", "value"), inputs(9, 9), strict=True)) | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask_mod": softcap}, TypeError, "mask_mod cannot be traced"),
        ({"H": -1}, ValueError, "H must be at least 0"),
        ({"KV_LEN": 9.0}, TypeError, "KV_LEN must be an int"),
        ({"BLOCK_SIZE": 0}, ValueError, "BLOCK_SIZE must be at least 1"),
        ({"BLOCK_SIZE": (64,)}, ValueError, r"BLOCK_SIZE must be an int or \(queries, keys\)"),
    ],
)
def test_bad_arguments_of_create_block_mask(changes, error, message):
    arguments = {"mask_mod": causal, "B": None, "H": None, "Q_LEN": 9, "KV_LEN": 9, "device": "cpu"}
    with pytest.raises(error, match=message):
        flex.create_block_mask(**arguments | changes)
