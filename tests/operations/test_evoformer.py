"""What evoformer_attention computes, on every back end."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import foveal
from support.accuracy import assert_identical
from support.backends import BF16, FP16, FP32, GPU_BACKEND, cpu_only
from support.cases import GRADIENTS
from support.evoformer import (
    BOTH_LEARNED,
    D16,
    D48_FP32_PAIR_FIRST,
    D64,
    D80,
    DETERMINISTIC,
    KEY,
    KEY_ALONE,
    KEY_LEARNED,
    MASKED,
    NO_BIAS,
    NONE_LEARNED,
    PAIR,
    PAIR_ALONE,
    USUAL,
    check,
    differentiate,
    explain,
    judge,
    on_variants,
    rows_case,
    run,
)
from support.features import Bias
from support.strides import GRID_STRIDES, STRIDES, restride

each_backward = on_variants(BOTH_LEARNED, DETERMINISTIC)
each_range = on_variants(BOTH_LEARNED, USUAL, DETERMINISTIC, D48_FP32_PAIR_FIRST)
each_wide_range = on_variants(USUAL, DETERMINISTIC, D48_FP32_PAIR_FIRST)

# Each orders the axes of [B,N,L,H,D] in memory, outermost first.
VIEWS = {"ending-node": (0, 2, 1, 3, 4), "heads-first": (0, 1, 3, 2, 4), "rows-first": (1, 0, 2, 3, 4)}
ROW_TENSORS = ("q", "k", "v", "grad_out")


def bias_of_kind(case, biases, kind):
    return case.biases[[bias.axes for bias in biases].index(kind.axes)]


@each_backward
@pytest.mark.parametrize("length", [2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 192, 257, 300])
@pytest.mark.one_gpu_case_in(2)
def test_lengths(backend, biases, length):
    check(rows_case(backend, biases, (1, 3), (length, length)))


@on_variants(BOTH_LEARNED)
@pytest.mark.parametrize("lengths", [(1, 1), (1, 70), (70, 1)], ids=str)
def test_one_query_or_one_key(backend, biases, lengths):
    check(rows_case(backend, biases, lengths=lengths))


@each_backward
@pytest.mark.parametrize(
    "lengths", [(3, 300), (300, 3), (129, 64), (64, 129), (200, 136), (17, 520)], ids=str
)
@pytest.mark.one_gpu_case_in(2)
def test_unequal_lengths(backend, biases, lengths):
    check(rows_case(backend, biases, (1, 3), lengths))


@each_backward
@pytest.mark.parametrize("leading", [(1, 2), (3, 2), (2, 3), (1, 5), (3, 5), (2, 9), (1, 37)], ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_rows_and_batches(backend, biases, leading):
    check(rows_case(backend, biases, leading, (72, 136), heads=3))


@on_variants(BOTH_LEARNED)
@pytest.mark.parametrize("leading", [(), (1, 1), (3, 1)], ids=str)
def test_a_single_row(backend, biases, leading):
    check(rows_case(backend, biases, leading, (150, 150), heads=3))


@on_variants(
    *(replace(D16, head_size=size) for size in (8, 16)),
    *(replace(BOTH_LEARNED, head_size=size) for size in (20, 24, 32)),
    D48_FP32_PAIR_FIRST,
    D64,
    D80,
)
def test_head_sizes(backend, biases):
    check(rows_case(backend, biases, (2, 3), (140, 200)))
    check(rows_case(backend, biases, (1, 2), (67, 67), heads=3, scale=0.4))


@on_variants(NO_BIAS, KEY_ALONE, PAIR_ALONE, USUAL, KEY_LEARNED, NONE_LEARNED)
def test_which_biases_are_given_and_learned(backend, biases):
    check(rows_case(backend, biases, (2, 3), (140, 200)))
    check(rows_case(backend, biases, (1, 5), (67, 67)))


@cpu_only
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize("fp32", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("kinds", [(KEY, PAIR), (PAIR, KEY)], ids=["key-first", "pair-first"])
def test_each_order_and_dtype_of_the_biases(backend, dtype, fp32, kinds):
    biases = [replace(kind, fp32=wide) for kind, wide in zip(kinds, fp32, strict=True)]
    check(rows_case(backend.but(dtype=dtype), biases, lengths=(20, 30)))


@on_variants(BOTH_LEARNED)
def test_each_subset_of_gradients(backend, biases):
    case = rows_case(backend, biases, (1, 3))
    tensors = dict(zip((*GRADIENTS, "dbias0", "dbias1"), (*case.inputs, *case.biases), strict=True))
    subsets = [subset for size in range(6) for subset in itertools.combinations(tensors, size)]
    for subset in subsets:
        # That would be one more variant to compile, and USUAL covers it.
        if backend.is_gpu and "dbias1" in subset and "dbias0" not in subset:
            continue
        leaves = {name: tensor.detach().requires_grad_(name in subset) for name, tensor in tensors.items()}
        q, k, v, *given = leaves.values()
        out = foveal.evoformer_attention(q, k, v, given)
        assert out.requires_grad == bool(subset)
        if subset:
            out.backward(case.grad_out)
        judge(case, {"out": out} | {name: leaves[name].grad for name in subset})


@each_backward
@pytest.mark.parametrize(
    "patterns",
    [
        (None, "B11QK"),
        (None, "11HQK"),
        (None, "QK"),
        ("BNH1K", None),
        ("B111K", None),
        ("NH1K", "HQK"),
        ("K", "B11QK"),
    ],
    ids=str,
)
@pytest.mark.one_gpu_case_in(2)
def test_other_broadcasts(backend, biases, patterns):
    check(rows_case(backend, biases, (2, 5), (72, 136), heads=3, patterns=patterns))


@on_variants(BOTH_LEARNED)
def test_a_pair_bias_for_each_row_of_a_transposed_view(backend, biases):
    case = rows_case(backend, biases, patterns=(None, "BNHQK"))
    check(case.but(q=restride(case.q, VIEWS["ending-node"])))


@on_variants(BOTH_LEARNED, USUAL, D48_FP32_PAIR_FIRST)
@pytest.mark.parametrize("order", [(0, 1, 3, 4, 2), (0, 1, 4, 3, 2)], ids=["starting-node", "ending-node"])
@pytest.mark.one_gpu_case_in(2)
def test_a_pair_bias_projected_with_heads_last(backend, biases, order):
    case = rows_case(backend, biases, lengths=(136, 136), heads=4)
    check(case.with_biases(lambda bias: restride(bias, order)))


@on_variants(BOTH_LEARNED, replace(D16, head_size=8), D48_FP32_PAIR_FIRST)
@pytest.mark.parametrize("view", VIEWS)
def test_views_with_nan_around_them_are_read_in_place(backend, biases, view):
    case = rows_case(backend, biases, (2, 3), (70, 130))
    margins = {-4: 1, -3: 3, -2: 1, -1: 8}
    case = case.but(
        **{
            name: restride(getattr(case, name), VIEWS[view], margins=margins, offset=64)
            for name in ROW_TENSORS
        }
    ).with_biases(lambda bias: restride(bias, margins={-4: 1, -2: 2, -1: 6}, offset=16))
    assert "copies of nothing" in explain(case)
    check(case)


@on_variants(BOTH_LEARNED)
@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.one_gpu_case_in(2)
def test_any_strides_of_the_rows(backend, biases, strides):
    case = rows_case(backend, biases)
    results = check(case.but(**{name: STRIDES[strides](getattr(case, name)) for name in ROW_TENSORS}))
    assert_identical(results, run(case), ["out"])


@on_variants(BOTH_LEARNED, D48_FP32_PAIR_FIRST)
@pytest.mark.parametrize("strides", GRID_STRIDES)
@pytest.mark.one_gpu_case_in(2)
def test_any_strides_of_the_biases(backend, biases, strides):
    case = rows_case(backend, biases, lengths=(72, 136))
    assert_identical(check(case.with_biases(GRID_STRIDES[strides])), run(case), ["out"])


@on_variants(BOTH_LEARNED)
def test_expanded_keys_and_gradient(backend, biases):
    """As in global attention, whose heads share k and v, and as `out.sum().backward()` gives."""
    case = rows_case(backend, biases)
    k, v = (tensor[:, :1, :, :1].expand_as(tensor) for tensor in (case.k, case.v))
    check(case.but(k=k, v=v, grad_out=case.q.new_ones(()).expand_as(case.q)))


@on_variants(BOTH_LEARNED)
def test_nan_in_one_row_stays_out_of_the_others(backend, biases):
    """A kernel that reads past a row's end reads the next row's start."""
    case = rows_case(backend, biases, (1, 5), (70, 70))
    for tensor in (*case.inputs, case.grad_out, case.biases[0]):
        tensor[:, 1::2] = torch.nan
    results = run(case)
    del results["dbias1"]
    others = case.but(**{name: getattr(case, name)[:, ::2] for name in ROW_TENSORS})
    judge(
        others.with_biases(lambda bias: bias[:, ::2]),
        {name: tensor[:, ::2] for name, tensor in results.items()},
    )


@each_range
@pytest.mark.parametrize("fill", ["-1e4", "-1e9", "lowest", "-inf"])
def test_padded_rows(backend, biases, fill):
    """Row 1 is all padding, row 2 has only its last keys and row 3 only its first."""
    case = rows_case(backend, biases, (1, 5), (140, 200))
    key_bias = bias_of_kind(case, biases, KEY).zero_()
    # Through fp32, so that fp16 turns -1e9 into -inf.
    value = key_bias.new_tensor(
        torch.finfo(key_bias.dtype).min if fill == "lowest" else float(fill), dtype=FP32
    )
    value = value.to(key_bias.dtype)
    key_bias[:, 1] = key_bias[:, 2, ..., :190] = key_bias[:, 3, ..., 3:] = value
    results = check(case)
    if value.isinf():
        assert not any(results[name][:, 1].any() for name in ("out", *GRADIENTS))
    elif value <= 0.9 * MASKED:
        # One float for the maximum and the log-sum together would make dv too large by the key count.
        eps = torch.finfo(backend.dtype).eps
        assert (results["out"] - case.v.double().mean(2, keepdim=True))[:, 1].abs().max() <= eps
        assert (results["dv"] - case.grad_out.double().sum(2, keepdim=True) / 200)[
            :, 1
        ].abs().max() <= 2 * eps


def padded_protein(backend, biases, fill, live):
    """Only the `live` keys of 330 are unmasked, and the last three rows of seven are all padding."""
    case = rows_case(backend, biases, (2, 7), (200, 330))
    key_bias = bias_of_kind(case, biases, KEY)
    kept = key_bias[:, :4, ..., live].clamp(min=-3)
    key_bias.copy_(torch.tensor(fill))
    key_bias[:, :4, ..., live] = kept
    return case


@on_variants(BOTH_LEARNED, USUAL, DETERMINISTIC, replace(D48_FP32_PAIR_FIRST, head_size=24))
@pytest.mark.parametrize("fill", [-1e4, MASKED])
@pytest.mark.parametrize("live", [slice(130), slice(140, 250), slice(1, None, 300)], ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_whole_tiles_of_padding(backend, biases, fill, live):
    check(padded_protein(backend, biases, fill, live))


@on_variants(USUAL, backends=[GPU_BACKEND])
def test_hopper_never_reads_the_values_of_dead_tiles(backend, biases):
    case = padded_protein(backend, biases, MASKED, slice(100))
    expected = run(case)
    case.v[:, :4, 128:] = torch.nan
    results = run(case)
    skipped = [torch.equal(results[name][:, :4], expected[name][:, :4]) for name in ("out", "dq")]
    assert skipped == [backend.name == "sm90"] * 2


@on_variants(BOTH_LEARNED, USUAL)
@pytest.mark.parametrize("source", ["product", "pair-bias-up", "pair-bias-down"])
def test_a_mask_is_only_a_bias(backend, biases, source):
    """Something else overcomes it for query 70, so its tile must not be skipped."""
    case = padded_protein(backend, biases, -8192, slice(100))
    pair_bias = case.biases[1]
    if source == "product":
        case.q[..., 0] = case.k[..., 0] = 0
        case.q[:, :, 70, :, 0] = case.k[:, :, 300, :, 0] = 240
    elif source == "pair-bias-up":
        pair_bias[..., 70, 300] = 16384
    else:
        pair_bias[..., 70, :300] = pair_bias[..., 70, 301:] = -16384
    assert torch.equal(check(case)["out"][:, :, 70], case.v[:, :, 300])


@on_variants(USUAL)
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(BF16).min])
def test_no_finite_key_overcomes_the_lowest_masks(backend, biases, fill):
    case = rows_case(backend, biases, (1, 3))
    case.biases[0][..., 5] = fill
    case.k[:, :, 5] = 0
    expected = run(case)
    case.k[:, :, 5] = 1e35
    torch.testing.assert_close(run(case), expected, rtol=2**-7, atol=0.02)


@each_range
def test_the_pair_bias_hides_keys_and_whole_queries(backend, biases):
    case = rows_case(backend, biases, (1, 3), (140, 200))
    pair_bias = bias_of_kind(case, biases, PAIR)
    lowest = torch.finfo(pair_bias.dtype).min
    pair_bias[..., 5, :] = pair_bias[..., 64:70, :150] = pair_bias[..., 0, :, 7] = -torch.inf
    pair_bias[..., 130, :] = pair_bias[..., 20:30, :150] = lowest
    pair_bias[..., 139, :] = -lowest
    results = check(case)
    assert not results["out"][:, :, 5].any()
    assert not results["dq"][:, :, 5].any()


@each_wide_range
def test_two_lowest_floats_add_up_to_an_empty_row(backend, biases):
    case = rows_case(backend, biases, (1, 3))
    key_bias, pair_bias = (bias_of_kind(case, biases, kind) for kind in (KEY, PAIR))
    key_bias[:, 1] = pair_bias[..., 5, :] = torch.finfo(key_bias.dtype).min
    assert not check(case)["out"][:, 1, 5].any()


@each_wide_range
def test_the_biases_are_added_in_order(backend, biases):
    """The first rounds the dot product away, and the second takes the first away again."""
    case = rows_case(backend, biases, (1, 3))
    case.biases[0].fill_(2.0**40)
    case.biases[1].fill_(-(2.0**40))
    error = run(case)["out"] - case.v.double().mean(2, keepdim=True)
    assert error.abs().max() <= torch.finfo(backend.dtype).eps


@each_wide_range
@pytest.mark.parametrize("key_sign", [1, -1])
def test_equal_huge_logits_share_the_weight(backend, biases, key_sign):
    case = rows_case(backend, biases, (1, 3), (70, 150), scale=0.25).with_biases(torch.zeros_like)
    check(case.but(q=torch.full_like(case.q, 2.0**14), k=torch.full_like(case.k, key_sign * 2.0**14)))


@each_wide_range
def test_huge_logits_pick_one_key(backend, biases):
    case = rows_case(backend, biases, (1, 3), (70, 150))
    bias_of_kind(case, biases, KEY).clamp_(min=-3)
    chosen = torch.arange(70, device=backend.device) * 7 % 150
    k = torch.where(case.k < 0, -(2.0**12), 2.0**12).to(backend.dtype)
    assert torch.equal(check(case.but(q=k[:, :, chosen], k=k))["out"], case.v[:, :, chosen])


@on_variants(BOTH_LEARNED, USUAL)
@pytest.mark.parametrize("source", ["product", "key-bias", "pair-bias"])
@pytest.mark.parametrize("ramp", ["slow", "steep", "steps", "last-key"])
@pytest.mark.one_gpu_case_in(2)
def test_a_maximum_that_keeps_growing(backend, biases, source, ramp):
    """It moves in every tile, by less or more than a kernel may let it lag."""
    case = rows_case(backend, biases, (1, 3), (70, 600), heads=1, scale=0.125)
    position = torch.linspace(0, 1, 600, device=backend.device)
    # The top is at 0, where plain PyTorch is accurate and so the rule is tight.
    rising = {
        "slow": 20 * (position - 1),
        "steep": 300 * (position - 1),
        "steps": 5.5 * ((position * 6).ceil() - 6),
        "last-key": -200.0 * (position < 1),
    }[ramp]
    # Neighbouring queries, or rows, rise, fall and stay level.
    ramps = torch.stack([rising, rising.flip(0), 0 * rising])
    kind = torch.arange(70, device=backend.device) % 3
    key_bias, pair_bias = case.biases
    if source == "product":
        for channel in range(2):
            case.q[..., channel] = 8.0 * (kind == channel)[:, None]
            case.k[..., channel] = ramps[channel, :, None]
    elif source == "key-bias":
        key_bias.copy_(ramps[:, None, None])
    else:
        pair_bias += ramps[kind]
    check(case)


@on_variants(BOTH_LEARNED, USUAL)
@pytest.mark.parametrize("offset", [-26, -32, 70, 75, 100, -100, 3000, -3000])
@pytest.mark.one_gpu_case_in(2)
def test_an_offset_on_all_of_a_row_changes_nothing(backend, biases, offset):
    """Plain PyTorch rounds such scores coarsely, so they are held to the call without the offset."""
    case = rows_case(backend, biases, (1, 3), (70, 200))
    key_bias, pair_bias = case.biases
    key_bias.zero_()
    shifted = key_bias.clone()
    shifted[:, 1] = offset
    judge(case, run(case.but(bias=(shifted, pair_bias))))


@on_variants(USUAL, replace(D48_FP32_PAIR_FIRST, head_size=24), replace(USUAL, head_size=8))
def test_a_row_with_extreme_scores_changes_no_bit_of_the_others(backend, biases):
    """Hopper does such rows again, with another kernel."""
    case = rows_case(backend, biases, (2, 5), (200, 150))
    before = check(case)["out"]
    with torch.no_grad():
        assert torch.equal(foveal.evoformer_attention(*case.inputs, case.biases), before)
    extreme = torch.rand(case.q.shape[:-1], generator=torch.Generator().manual_seed(0)) < 0.1
    case.q[extreme] *= 64
    assert torch.equal(check(case)["out"][~extreme], before[~extreme])


@on_variants(replace(USUAL, head_size=12))
def test_channels_past_an_odd_head_size_are_never_read(backend, biases):
    case = rows_case(backend, biases, (1, 3))
    case.biases[1][..., ::2, :] -= 40
    check(case.but(**{name: restride(getattr(case, name), margins={-1: 4}) for name in "qkv"}))


@on_variants(USUAL)
@pytest.mark.parametrize(("offset", "size"), [(60, 1e30), (-20, 1e-20)])
def test_values_at_the_ends_of_the_range(backend, biases, offset, size):
    case = rows_case(backend, biases, (1, 3), (70, 200))
    case.biases[0].fill_(offset)
    out = foveal.evoformer_attention(case.q, case.k, torch.full_like(case.v, size), case.biases)
    torch.testing.assert_close(out, torch.full_like(out, size), rtol=2**-7, atol=0)


@on_variants(USUAL, backends=[GPU_BACKEND])
@pytest.mark.parametrize("kernel", ["hopper_forward", "hopper_dq", "hopper_dkdv"])
def test_hopper_has_kernels_of_its_own(backend, biases, kernel):
    assert (kernel in explain(rows_case(backend, biases))) == (backend.name == "sm90")


@on_variants(DETERMINISTIC)
@pytest.mark.parametrize("patterns", [None, ("B111K", "QK")], ids=["usual", "shared-further"])
def test_the_deterministic_switch_makes_every_gradient_repeatable(backend, biases, patterns):
    """Many rows add to each element of the pair bias's gradient, and many tiles to the others'."""
    rows, length = (40, 300) if backend.is_gpu else (9, 130)
    case = rows_case(backend, biases, (2, rows), (length, length), heads=2, patterns=patterns)
    first = check(case)
    for _ in range(3):
        assert_identical(run(case), first)


@on_variants(USUAL, BOTH_LEARNED, backends=[GPU_BACKEND])
def test_more_work_than_blocks(backend, biases):
    case = rows_case(backend, biases, (1, 150), (200, 200), heads=4)
    assert_identical(check(case), run(case), ["out"])


@on_variants(USUAL, backends=[GPU_BACKEND])
def test_a_long_protein(backend, biases):
    """Its last row lies beyond 2 GiB."""
    length, generator = 3000, torch.Generator(backend.device).manual_seed(0)
    x, *given = (
        torch.randn(shape, generator=generator, dtype=BF16, device=backend.device)
        for shape in [(1, length, length, 4, 32), (1, length, 1, 1, length), (1, 1, 4, length, length)]
    )
    out = foveal.evoformer_attention(x, x, x, given, scale=0.05)
    rows, queries = slice(None, None, length - 1), slice(-70, None)
    part = rows_case(backend, biases, scale=0.05).forward_only()
    part = part.but(q=x[:, rows, queries], k=x[:, rows], v=x[:, rows])
    judge(part.but(bias=(given[0][:, rows], given[1][..., queries, :])), {"out": out[:, rows, queries]})


@on_variants(USUAL, backends=[GPU_BACKEND])
def test_graph_replays_read_new_values(backend, biases):
    case = rows_case(backend, biases, lengths=(70, 70))
    case = case.but(q=restride(case.q, VIEWS["ending-node"]))
    differentiate(case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = differentiate(case)
    for _ in range(2):
        for tensor in (*case.inputs, case.grad_out, *case.biases):
            tensor.copy_(tensor.roll(1, -1))
        for tensor in results.values():
            tensor.fill_(torch.nan)
        graph.replay()
        judge(case, results)


def drawn_case(backend, biases, draw):
    """Any shapes, broadcasts and strides that keep the kinds of the biases and more than one row."""

    def length():
        return draw.choice(
            [draw.randint(2, 20), draw.randint(21, 200), 64 * draw.randint(1, 3) + draw.randint(-1, 1)]
        )

    def pattern(bias):
        axes = ["B1", "N1" if bias.axes == KEY.axes else "1", "H1"]
        return "".join(map(draw.choice, axes)) + bias.axes

    case = rows_case(
        backend,
        biases,
        leading=(draw.randint(1, 3), draw.randint(2, 6)),
        lengths=(length(), length()),
        heads=draw.randint(1, 3),
        patterns=list(map(pattern, biases)),
        seed=draw.randrange(10_000),
        scale=draw.choice([None, draw.uniform(0.01, 0.5)]),
    )
    views = [lambda tensor, order=order: restride(tensor, order) for order in VIEWS.values()]
    layouts = [torch.clone, *views, *STRIDES.values()]
    case = case.but(**{name: draw.choice(layouts)(getattr(case, name)) for name in ROW_TENSORS})
    return case.with_biases(lambda bias: draw.choice([torch.clone, *GRID_STRIDES.values()])(bias))


@on_variants(BOTH_LEARNED, USUAL, DETERMINISTIC, D16, D48_FP32_PAIR_FIRST, D64)
def test_any_shapes_and_strides(backend, biases):
    draw = random.Random(str(backend))
    for _ in range(6):
        check(drawn_case(backend, biases, draw))


@cpu_only
def test_any_dtypes_head_sizes_and_biases(backend):
    draw = random.Random(0)
    for _ in range(30):
        biases = [
            Bias(draw.choice(["QK", "1K", "Q1", "11"]), fp32=draw.random() < 0.3, frozen=draw.random() < 0.3)
            for _ in range(draw.randint(0, 2))
        ]
        variant = backend.but(dtype=draw.choice([FP16, BF16, FP32]), head_size=draw.randint(1, 80))
        check(drawn_case(variant, biases, draw))
